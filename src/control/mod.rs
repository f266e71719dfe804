//! The control plane's state machine, which decides when every peer, connection and ring is created
//! and destroyed. It does no I/O and keeps no time of its own: the caller says what happened and
//! when, and receives [`Action`]s to carry out.
//!
//! [`Link`] is the entry point. No call does work in proportion to the size of a table: timers are
//! kept sorted, and a job that must visit a whole table does one bounded slice per call.
//!
//! | Part | Job |
//! |---|---|
//! | `link/` | Hands each command, report and event to the parts that it concerns |
//! | `peer/` | The table of peers, and their errors |
//! | `connect/` | Outbound and inbound connections, their handshakes, reconnects and pings |
//! | `paths/` | The local rails, the choice of a path to a peer, and failover |
//! | `admission/` | Who may join, and which proofs are accepted |
//! | `neighbour/` | The table of which peer has each address |
//! | `discovery/` | Finding members and their addresses by datagrams |

mod admission;
mod connect;
mod context;
mod discovery;
mod link;
mod neighbour;
mod output;
mod paths;
mod peer;
mod scan;
#[cfg(test)]
mod tests;

pub use admission::{EncryptionPolicy, Membership};
pub use connect::{ClientPing, InboundView, RingView};
pub use context::Config;
pub use discovery::{LostAddress, OwnershipTimes};
pub use link::{ConnectionCounts, LearnedRevision, LearnedState, Link, Snapshot};
pub use neighbour::{
    Lladdr, MAX_NEIGHBOURS, NeighbourError, NeighbourState, NeighbourView, check_endpoint,
    check_neighbour,
};
pub use output::{Action, Notice, Outgoing};
pub use paths::{PathState, PathTraffic, PathView};
pub use peer::{MAX_PEERS, Peer, PeerError, PeerState, PeerTerms, RecordedError, Refusals};
