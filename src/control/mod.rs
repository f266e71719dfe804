//! The state machine that decides every lifetime. It has no socket and no clock: it is told what
//! happened and when, and answers with [`Action`]s.
//!
//! [`Link`] hands each event to the part that it concerns. No call does work in proportion to a
//! table: timers are kept in order, and whatever must visit a whole table goes a slice at a time.

mod action;
mod admission;
mod backoff;
mod changes;
mod config;
mod context;
mod discovery;
mod error_log;
mod failover;
mod inbound;
mod lane;
mod learnt;
mod link;
mod lladdr;
mod neighbour;
mod neighbours;
mod nonces;
mod outbound;
mod outbox;
mod overdue;
mod pacing;
mod paths;
mod peer;
mod peer_error;
mod peers;
mod ping;
mod rails;
mod sweep;
#[cfg(test)]
mod tests;
mod twins;
mod watchdog;

pub use action::{Action, Notice};
pub use admission::Membership;
pub use config::Config;
pub use discovery::Tenures;
pub use error_log::Refusals;
pub use lane::RingView;
pub use learnt::{LearntState, Snapshot};
pub use link::Link;
pub use lladdr::Lladdr;
pub use neighbour::{
    NeighbourError, NeighbourState, NeighbourView, check_endpoint, check_neighbour,
};
pub use neighbours::MAX_NEIGHBOURS;
pub use outbox::Outgoing;
pub use paths::{PathState, PathView};
pub use peer::{Peer, PeerState};
pub use peer_error::PeerError;
pub use peers::MAX_PEERS;
