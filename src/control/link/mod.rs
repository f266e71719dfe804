//! The link: the entry point of the state machine. Each file here handles one kind of input, and
//! passes it to the parts that it concerns.

mod commands;
mod datagrams;
mod fabric_events;
mod handshakes;
mod identity;
mod learned_state;
mod peer_lifecycle;
mod revocation;
mod status;
mod timers;
mod worker_reports;

use std::time::{Instant, SystemTime};

use crate::control::admission::{Admission, Nonces};
use crate::control::connect::{IdleCheck, InboundTable, Lingering, OutboundTable, Pings};
use crate::control::context::{Config, Context, WallClock};
use crate::control::discovery::Discovery;
use crate::control::neighbour::NeighbourTable;
use crate::control::output::{Action, Notice, Outgoing, Output};
use crate::control::paths::{Failover, LocalRails};
use crate::control::peer::{ErrorLog, PeerTable};
use crate::rail::PeerId;
use crate::util::timers::Deadlines;
use learned_state::Restored;

pub use learned_state::{LearnedRevision, LearnedState, Snapshot};
pub use status::ConnectionCounts;

/// The state machine of one link: its neighbours, peers and connections.
///
/// Every method that changes the link and takes `now` stores it in the context, from which
/// the rest of the state machine reads the time.
pub struct Link {
    cx: Context,
    peers: PeerTable,
    neighbours: NeighbourTable,
    discovery: Discovery,
    outbound: OutboundTable,
    inbound: InboundTable,
    pings: Pings,
    failover: Failover,
    idle_check: IdleCheck,
    restored: Restored,
    /// When each peer that is kept only for the time being is removed, if it is still unused by then.
    to_check: Deadlines<PeerId>,
    /// When the first of each peer's certificates expires.
    expiries: Deadlines<PeerId>,
    /// Incremented whenever what has been learned about the peers may have changed.
    revision: u64,
}

impl Link {
    /// Creates a link that is down and has no rails and no neighbours. Its nonces, jitter and tags
    /// are derived from `seed`, which must therefore be secret.
    pub fn new(config: Config, seed: u128, now: Instant) -> Self {
        let mut random = fastrand::Rng::with_seed(Nonces::new(seed).at(0).check);
        Self {
            peers: PeerTable::default(),
            neighbours: NeighbourTable::default(),
            discovery: Discovery::new(random.u32(..)),
            outbound: OutboundTable::default(),
            inbound: InboundTable::new(random.u32(..)),
            pings: Pings::default(),
            failover: Failover::default(),
            idle_check: IdleCheck::default(),
            restored: Restored::default(),
            to_check: Deadlines::default(),
            expiries: Deadlines::default(),
            revision: 0,
            cx: Context {
                now,
                wall_clock: WallClock { time: SystemTime::UNIX_EPOCH, at: now },
                lingering: Lingering::default(),
                config,
                up: false,
                rails: LocalRails::default(),
                reviews: Deadlines::default(),
                node: random.u128(..),
                first_stream: random.u64(..),
                admission: Admission::new(config.local, seed),
                errors: ErrorLog::default(),
                output: Output::new(config.queues),
                random,
            },
        }
    }

    /// Takes the next action that the caller must carry out.
    pub fn next_action(&mut self) -> Option<Action> {
        self.cx.output.next_action()
    }

    /// Takes the next notification for the control socket's clients.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.cx.output.next_notice()
    }

    /// Takes the next discovery datagram to send.
    pub fn next_datagram(&mut self) -> Option<Outgoing> {
        self.cx.output.next_datagram()
    }

    /// Whether a command has started work that [`Self::advance`] has yet to turn into actions.
    pub fn has_pending_work(&self) -> bool {
        self.peers.has_pending_changes() || self.neighbours.is_purging()
    }
}
