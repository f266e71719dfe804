//! The state machine that decides every lifetime. It has no socket and no clock: it is told what
//! happened and when, and answers with [`Action`]s.

mod datagrams;
mod discovery;
mod inbound;
mod link;
mod membership;
mod neighbours;
#[cfg(test)]
mod network_tests;
mod nonces;
mod outbound;
mod peer;
mod peer_error;
mod ping;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::Duration;

use crate::datapath::{Order, PeerId};
use crate::fabric::{ConnId, Terms};
use crate::ring::RingId;
use crate::wire::Welcome;

pub use link::Link;
pub use membership::{Membership, Refusals};
pub use neighbours::{
    MAX_NEIGHBOURS, MAX_PEERS, NeighbourError, NeighbourState, NeighbourView, check_neighbour,
};
pub use peer::{Peer, PeerState, RingView};
pub use peer_error::PeerError;

/// The settings that the state machine goes by.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Where the link listens.
    pub local: SocketAddr,
    /// How many workers there are.
    pub queues: u16,
    /// The slots in each ring.
    pub txring: u16,
    /// The device's MTU.
    pub mtu: u32,
    /// The network that it belongs to.
    pub network_id: u32,
    /// The traffic class of new connections.
    pub tos: u8,
    /// How long a peer may be silent.
    pub peer_timeout: Duration,
    /// How long a ring may make no progress if the one before it stalled and the peer then answered
    /// at once. TCP needs that time to find out that the path takes only smaller packets.
    pub timeout_after_stall: Duration,
}

impl Config {
    fn terms(&self, queue: usize) -> Terms {
        Terms { queue, depth: self.txring, tos: self.tos, timeout: self.peer_timeout }
    }
}

/// One worker's way to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathId {
    /// The peer.
    pub peer: PeerId,
    /// The worker.
    pub queue: usize,
}

/// What the state machine wants done, in this order.
#[derive(Debug)]
pub enum Action {
    /// Connect to this endpoint with this request. A failure is an event like any other.
    Connect(ConnId, SocketAddr, Vec<u8>, Terms),
    /// Accept with this reply. The same holds.
    Accept(ConnId, Vec<u8>, Terms),
    /// Reject with this reply.
    Reject(ConnId, Vec<u8>),
    /// Put a ring on this connection, and answer with [`Link::opened`].
    Open(ConnId, PathId, u16),
    /// Destroy a ring, unless its worker has begun to.
    Kill(usize, RingId),
    /// Halt an inbound connection.
    Halt(ConnId),
    /// Destroy a connection that has no ring, and answer with [`Link::destroyed`].
    Destroy(ConnId),
    /// Tell a worker.
    Order(usize, Order),
}

/// What the state machine has to tell those who watch. It needs no answer.
#[derive(Debug)]
pub enum Notice {
    /// A neighbour is new, or has changed.
    Neighbour(NeighbourView),
    /// One is gone.
    NeighbourDeleted(NeighbourView),
    /// A connection has opened or closed.
    Connection {
        /// Its peer.
        endpoint: SocketAddr,
        /// Whether we receive on it.
        inbound: bool,
        /// Our worker.
        queue: usize,
        /// Whether it has opened.
        open: bool,
    },
    /// Something new is wrong with an endpoint: its code, and the words for it.
    Fault(SocketAddr, &'static str, String),
    /// The end of [`Link::ping`] with this ticket, to this endpoint.
    Pinged(u64, SocketAddr, Result<Welcome, PeerError>),
}
