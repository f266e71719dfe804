//! The side of a fabric that opens and closes connections.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::{Fault, RailId};
use crate::ring::QueuePair;

/// Identifies a connection, or an attempt to connect. It is never a pointer, and is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId(pub u64);

/// The position of the rail's number in a [`ConnId`]. It is above any count of connections, and
/// below the bits that give a `wr_id` its kind.
const RAIL_SHIFT: u32 = 56;

impl ConnId {
    /// The id of the `n`th outbound connection on the first rail.
    pub fn outbound(n: u64) -> Self {
        Self(n * 2 + 2)
    }

    /// The id of the `n`th inbound connection on the first rail.
    pub fn inbound(n: u64) -> Self {
        Self(n * 2 + 1)
    }

    /// Moves an id from the first rail to `rail`. Ids sort by rail first.
    #[must_use]
    pub fn on(self, rail: RailId) -> Self {
        Self(self.0 | u64::from(rail.number()) << RAIL_SHIFT)
    }

    /// The range of all possible ids on a rail.
    pub fn all_on(rail: RailId) -> RangeInclusive<Self> {
        Self(0).on(rail)..=Self((1 << RAIL_SHIFT) - 1).on(rail)
    }

    /// The rail that the connection is on.
    pub fn rail(self) -> RailId {
        let [top, ..] = self.0.to_be_bytes();
        RailId::from_bits(top)
    }

    /// Whether the peer opened the connection.
    pub fn is_inbound(self) -> bool {
        self.0 % 2 == 1
    }
}

/// The parameters with which one connection is set up.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The worker whose completion queue the connection uses.
    pub queue: usize,
    /// The most sends that can be outstanding at once.
    pub depth: u16,
    /// The traffic class. Zero means the host's default.
    pub tos: u8,
    /// How long the peer may be silent before the connection fails.
    pub timeout: Duration,
}

/// The numbers by which RDMA tools identify a connection. They are only displayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Circuit {
    /// Our QP number.
    pub qp: u32,
    /// The peer's QP number, which iWARP does not report.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_qp: Option<u32>,
    /// The payload bytes in one RDMA packet. iWARP has no such value, because TCP divides the data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_mtu: Option<u32>,
}

/// An event from a fabric. Any event may arrive for any connection in any state.
#[derive(Debug)]
pub enum Event {
    /// A TCP connection has been accepted, but its request has not arrived yet.
    Arrived(ConnId),
    /// A host at this address requests a connection. The bytes are the request's private data.
    Request(ConnId, IpAddr, Vec<u8>),
    /// The handshake is complete. On an outbound connection, the bytes are the peer's reply.
    Established(ConnId, Vec<u8>, Option<Circuit>),
    /// The peer rejected the request. The bytes are its reply.
    Refused(ConnId, Vec<u8>),
    /// The connection has failed or was closed.
    Failed(ConnId, Fault),
    /// A halted inbound connection will take no more buffers from a shared receive queue.
    Flushed(ConnId),
    /// The port has gone up or down.
    Carrier(bool),
    /// The RDMA device has been removed or has failed.
    DeviceLost,
}

/// Opens and closes connections. No method waits for a peer.
pub trait Fabric {
    /// One connection, with everything that must be destroyed along with it.
    type Connection: QueuePair + Send + 'static;
    /// A worker's reference to an inbound connection.
    type Inlet;

    /// Starts to connect. Whatever the outcome, the caller must later [take](Self::take) the
    /// connection.
    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        terms: Terms,
    ) -> Result<(), Fault>;

    /// Creates the resources for an inbound connection, which will be accepted with `reply`.
    ///
    /// This is separate from [`Self::accept`] so that the worker can post receive buffers in
    /// between. On iWARP, a first message that finds no buffer ends the connection.
    fn prepare(&mut self, id: ConnId, reply: Vec<u8>, terms: Terms) -> Result<Self::Inlet, Fault>;

    /// Accepts a prepared connection. Messages may complete before this returns.
    fn accept(&mut self, id: ConnId) -> Result<(), Fault>;

    /// Tells the fabric that a message has arrived on an accepted connection. This makes sure that
    /// [`FabricEvent::Established`] follows, even if the last packet of the handshake was lost.
    fn confirm(&mut self, _id: ConnId) {}

    /// Rejects a request that was never prepared, and forgets it.
    fn reject(&mut self, id: ConnId, reply: &[u8]);

    /// Halts a prepared connection. [`FabricEvent::Flushed`] usually follows.
    fn halt(&mut self, id: ConnId);

    /// Hands a connection over to the caller, for a ring or a reaper. Events for it may still
    /// arrive.
    fn take(&mut self, id: ConnId) -> Option<Self::Connection>;

    /// The next event, if there is one.
    fn event(&mut self) -> Option<Event>;

    /// When [`Self::event`] must be called even if no descriptor is readable.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}
