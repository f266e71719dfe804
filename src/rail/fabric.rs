//! The traits by which a rail's thread opens a fabric, and opens and closes connections on it.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{
    Attachment, ConnId, FabricParams, Fault, Notify, OpenError, Queue, RailConfig, ReceiveMode,
};
use crate::ring::QueuePair;

/// The parameters with which one connection is set up.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionParams {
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpInfo {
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
pub enum FabricEvent {
    /// A TCP connection has been accepted, but its request has not arrived yet.
    Arrived(ConnId),
    /// A host at this address requests a connection. The bytes are the request's private data.
    Request(ConnId, IpAddr, Vec<u8>),
    /// The handshake is complete. On an outbound connection, the bytes are the peer's reply.
    Established(ConnId, Vec<u8>, Option<QpInfo>),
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
    type InboundHandle;

    /// Starts to connect. Whatever the outcome, the caller must later [take](Self::take) the
    /// connection.
    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        params: ConnectionParams,
    ) -> Result<(), Fault>;

    /// Creates the resources for an inbound connection, which will be accepted with `reply`.
    ///
    /// This is separate from [`Self::accept`] so that the worker can post receive buffers in
    /// between. On iWARP, a first message that finds no buffer ends the connection.
    fn prepare(
        &mut self,
        id: ConnId,
        reply: Vec<u8>,
        params: ConnectionParams,
    ) -> Result<Self::InboundHandle, Fault>;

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
    fn event(&mut self) -> Option<FabricEvent>;

    /// When [`Self::event`] must be called even if no descriptor is readable.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}

/// A queue and its buffers for each worker.
type Attachments<Q> = Vec<Attachment<Q>>;

/// A fabric that the operating system provides, as opposed to a simulated one.
pub trait HostFabric: Fabric<InboundHandle: Send> + Send + Sized + 'static {
    /// A worker's side of the fabric.
    type Queue: Queue<Connection = Self::Connection, InboundHandle = Self::InboundHandle>
        + Notify
        + Send
        + 'static;

    /// Listens at `local`, and creates a queue for each worker.
    fn open(
        local: SocketAddr,
        plan: &FabricParams,
    ) -> Result<(Self, Attachments<Self::Queue>), OpenError>;

    /// The descriptors that are readable while there are events.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// The RDMA device, if the fabric has one.
    fn adapter(&self) -> Option<&Adapter> {
        None
    }

    /// Whether the RDMA device's port is up. Each change is reported as [`FabricEvent::Carrier`].
    fn port_is_up(&self) -> bool {
        true
    }

    /// Whether this process holds an RDMA device open on which no rail listens. The removal of such
    /// a device causes no event.
    fn has_unwatched_devices() -> bool {
        false
    }

    /// Closes the devices that are being removed. Returns false if only the end of the process can
    /// close them.
    fn close_removed_devices() -> bool {
        true
    }
}

/// Opens one rail's fabric, each time the rail starts.
pub trait FabricOpener {
    /// The fabric that it opens.
    type Fabric: Fabric;
    /// A worker's side of that fabric.
    type Queue: Queue<
            Connection = <Self::Fabric as Fabric>::Connection,
            InboundHandle = <Self::Fabric as Fabric>::InboundHandle,
        >;

    /// Opens the fabric. This may block for a long time.
    fn open(
        &mut self,
        site: &RailConfig,
    ) -> Result<OpenedFabric<Self::Fabric, Self::Queue>, OpenError>;
}

/// A fabric that has just been opened.
pub struct OpenedFabric<F, Q> {
    /// The fabric.
    pub fabric: F,
    /// The RDMA device, if the fabric has one.
    pub adapter: Option<Adapter>,
    /// Whether the RDMA device's port is up.
    pub port_is_up: bool,
    /// A queue and its buffers for each worker.
    pub queues: Vec<Attachment<Q>>,
}

/// The RDMA device of a running rail. The field names are JSON keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adapter {
    /// The device's name, as `rdma link` shows it.
    pub device: String,
    /// The part of rdma-core that drives the device.
    pub provider: String,
    /// InfiniBand, RoCE or iWARP.
    pub transport: String,
    /// The firmware version.
    pub firmware: String,
    /// The form of the receive queues.
    pub receive: ReceiveMode,
    /// Why that form was chosen.
    pub reason: String,
    /// Whether the buffers were registered with relaxed ordering. A device may ignore that.
    pub relaxed_ordering: bool,
    /// How much of the locked-memory limit the rail's buffers take.
    pub locked_bytes: u64,
    /// Whether the device is Soft-RoCE or software iWARP, whose QPs lock no memory.
    #[serde(default)]
    pub software: bool,
}
