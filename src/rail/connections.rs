//! The side of a fabric that opens and closes connections.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::{Fault, RailId};
use crate::ring::QueuePair;

/// The name of a connection, or of an attempt at one. It is never a pointer, and never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId(pub u64);

/// Where a name has its rail: above any count, and below the bits that give a `wr_id` its kind.
const RAIL_SHIFT: u32 = 56;

impl ConnId {
    /// The `n`th that the link opens.
    pub fn outbound(n: u64) -> Self {
        Self(n * 2 + 2)
    }

    /// The `n`th that arrives.
    pub fn inbound(n: u64) -> Self {
        Self(n * 2 + 1)
    }

    /// The same on a rail other than the first. Names are in the order of their rails.
    #[must_use]
    pub fn on(self, rail: RailId) -> Self {
        Self(self.0 | u64::from(rail.number()) << RAIL_SHIFT)
    }

    /// Every name that there can be on a rail.
    pub fn all_on(rail: RailId) -> RangeInclusive<Self> {
        Self(0).on(rail)..=Self((1 << RAIL_SHIFT) - 1).on(rail)
    }

    /// Its rail.
    pub fn rail(self) -> RailId {
        let [top, ..] = self.0.to_be_bytes();
        RailId::from_bits(top)
    }

    /// Whether it is one that arrived.
    pub fn is_inbound(self) -> bool {
        self.0 % 2 == 1
    }
}

/// How to set up one connection.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The queue on which it completes.
    pub queue: usize,
    /// The most sends that are outstanding on it.
    pub depth: u16,
    /// Its traffic class. Zero leaves it to the host.
    pub tos: u8,
    /// How long the peer may be silent.
    pub timeout: Duration,
}

/// What RDMA tools know a connection by. For display only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Circuit {
    /// Our QP number.
    pub qp: u32,
    /// The peer's, which iWARP does not tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_qp: Option<u32>,
    /// The payload bytes in one RDMA packet. On iWARP that is TCP's business.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_mtu: Option<u32>,
}

/// News from a fabric. Any of these may come for any connection in any state.
#[derive(Debug)]
pub enum Event {
    /// Someone has connected and has yet to say who they are.
    Arrived(ConnId),
    /// Someone at this address asks, with these bytes, to be accepted.
    Request(ConnId, IpAddr, Vec<u8>),
    /// The handshake is over. On an outbound connection, the bytes are the peer's reply.
    Established(ConnId, Vec<u8>, Option<Circuit>),
    /// The peer said no, with these bytes.
    Refused(ConnId, Vec<u8>),
    /// The connection has failed or was closed.
    Failed(ConnId, Fault),
    /// A halted inbound connection will take no more buffers from a shared receive queue.
    Flushed(ConnId),
    /// The port has gone up or down.
    Carrier(bool),
    /// The device is gone or beyond use.
    DeviceLost,
}

/// Opens and closes connections. No method waits for a peer.
pub trait Fabric {
    /// One connection, with all that must be destroyed along with it.
    type Connection: QueuePair + Send + 'static;
    /// A worker's hold on an inbound one.
    type Inlet;

    /// Starts to connect. Whatever the outcome, the caller ends by [taking](Self::take) it.
    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        terms: Terms,
    ) -> Result<(), Fault>;

    /// Makes what a request needs in order to be accepted with this reply. The worker can then post
    /// buffers for the first message, which on iWARP must find one.
    fn prepare(&mut self, id: ConnId, reply: Vec<u8>, terms: Terms) -> Result<Self::Inlet, Fault>;

    /// Says yes to a request that is prepared. Messages may complete before this returns.
    fn accept(&mut self, id: ConnId) -> Result<(), Fault>;

    /// A message has arrived on an accepted connection. If the last packet of its handshake was lost,
    /// [`Event::Established`] follows all the same.
    fn confirm(&mut self, _id: ConnId) {}

    /// Says no to one that was never prepared, and forgets it.
    fn reject(&mut self, id: ConnId, reply: &[u8]);

    /// Halts a prepared connection. [`Event::Flushed`] usually follows.
    fn halt(&mut self, id: ConnId);

    /// Gives up a connection, to a ring or a reaper. Events for it may still come.
    fn take(&mut self, id: ConnId) -> Option<Self::Connection>;

    /// The next event, if there is one.
    fn event(&mut self) -> Option<Event>;

    /// When to ask for an event even if no descriptor says so.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}
