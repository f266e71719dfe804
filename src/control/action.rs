//! What the state machine answers with.

use crate::rail::LaneId;
use std::net::SocketAddr;

use super::neighbour::NeighbourView;
use super::paths::PathView;
use super::peer_error::PeerError;
use crate::rail::{ConnId, Terms};
use crate::ring::RingId;
use crate::wire::Welcome;
use crate::worker::Order;

/// What the state machine wants done, in this order.
#[derive(Debug)]
pub enum Action {
    /// Connect to this endpoint with this request. A failure is an event like any other.
    Connect(ConnId, SocketAddr, Vec<u8>, Terms),
    /// Accept with this reply, once the worker is ready. The same holds.
    Accept(ConnId, Vec<u8>, Terms),
    /// Reject with this reply.
    Reject(ConnId, Vec<u8>),
    /// Put a ring on this connection, and answer with [`opened`](super::Link::opened).
    Open(ConnId, LaneId, u16),
    /// Destroy a ring, unless its worker has begun to.
    Kill(usize, RingId),
    /// Halt an inbound connection.
    Halt(ConnId),
    /// Destroy a connection that has no ring, and answer with
    /// [`destroyed`](super::Link::destroyed).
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
    /// A path to the peer with this endpoint has come into use, has failed, or has proved steady.
    Path(SocketAddr, PathView),
    /// Something new is wrong with an endpoint: its code, and the words for it.
    Fault(SocketAddr, &'static str, String),
    /// Packets have waited in vain for a connection to the peer with this endpoint.
    Unreached(SocketAddr),
    /// The end of the [`ping`](super::Link::ping) with this ticket, to this endpoint.
    Pinged(u64, SocketAddr, Result<Welcome, PeerError>),
}
