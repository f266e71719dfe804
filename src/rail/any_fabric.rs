//! One type for both fabrics, so that a link can have tcp rails and verbs rails at the same time.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use super::tcp::Tcp;
// In a build without verbs, this stand-in type is never constructed.
#[cfg(not(feature = "verbs"))]
use super::tcp::Tcp as Verbs;
#[cfg(feature = "verbs")]
use super::verbs::Verbs;
use super::{
    Adapter, Attachment, BufferRole, Completions, ConnId, ConnectionParams, Fabric, FabricEvent,
    FabricKind, FabricParams, Fault, HostFabric, Notify, OpenError, Origin, Queue, SharedBuffer,
};
use crate::pool::Buffer;
use crate::ring::{Chain, QueuePair, RingId};
use crate::wire::Tag;

/// A fabric, queue or connection of either kind.
pub enum TcpOrVerbs<T, V> {
    /// The tcp kind.
    Tcp(T),
    /// The verbs kind.
    Verbs(V),
}

/// The fabric of a rail in the daemon.
pub type AnyFabric = TcpOrVerbs<Tcp, Verbs>;
/// A worker's side of an [`AnyFabric`].
pub type AnyQueue = TcpOrVerbs<<Tcp as HostFabric>::Queue, <Verbs as HostFabric>::Queue>;

/// Evaluates the same expression for either variant.
///
/// The second form takes a queue and a connection. Their variants always match, because a
/// connection is only given to a queue of its own rail.
macro_rules! dispatch {
    ($dispatch:expr, $it:ident => $action:expr) => {
        match $dispatch {
            TcpOrVerbs::Tcp($it) => $action,
            TcpOrVerbs::Verbs($it) => $action,
        }
    };
    ($queue:expr, $connection:expr, ($it:ident, $its:ident) => $action:expr) => {
        match ($queue, $connection) {
            (TcpOrVerbs::Tcp($it), TcpOrVerbs::Tcp($its)) => $action,
            (TcpOrVerbs::Verbs($it), TcpOrVerbs::Verbs($its)) => $action,
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    };
}

fn wrap<Q>(queues: Vec<Attachment<Q>>, variant: fn(Q) -> AnyQueue) -> Vec<Attachment<AnyQueue>> {
    queues
        .into_iter()
        .map(|it| Attachment { queue: variant(it.queue), rail_buffers: it.rail_buffers })
        .collect()
}

impl AnyFabric {
    /// Listens at `local`, and creates a queue for each worker.
    pub fn open(
        kind: FabricKind,
        local: SocketAddr,
        plan: &FabricParams,
    ) -> Result<(Self, Vec<Attachment<AnyQueue>>), OpenError> {
        match kind {
            FabricKind::Tcp => {
                let (fabric, queues) = Tcp::open(local, plan)?;
                Ok((Self::Tcp(fabric), wrap(queues, TcpOrVerbs::Tcp)))
            }
            FabricKind::Verbs if cfg!(feature = "verbs") => {
                let (fabric, queues) = Verbs::open(local, plan)?;
                Ok((Self::Verbs(fabric), wrap(queues, TcpOrVerbs::Verbs)))
            }
            FabricKind::Verbs => Err(OpenError::NoDevice(local.ip())),
        }
    }

    /// See [`HostFabric::descriptors`].
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        dispatch!(self, fabric => fabric.descriptors())
    }

    /// See [`HostFabric::adapter`].
    pub fn adapter(&self) -> Option<&Adapter> {
        dispatch!(self, fabric => fabric.adapter())
    }

    /// See [`HostFabric::port_is_up`].
    pub fn port_is_up(&self) -> bool {
        dispatch!(self, fabric => fabric.port_is_up())
    }

    /// See [`HostFabric::has_unwatched_devices`].
    pub fn has_unwatched_devices() -> bool {
        Verbs::has_unwatched_devices()
    }

    /// See [`HostFabric::close_removed_devices`].
    pub fn close_removed_devices() -> bool {
        Verbs::close_removed_devices()
    }
}

/// Opens the RDMA device that has the address `local`, and returns how a rail would use it.
///
/// `plan` should have no workers, so that no memory is locked.
pub fn try_adapter(local: IpAddr, plan: &FabricParams) -> Result<Adapter, OpenError> {
    let (fabric, _) = AnyFabric::open(FabricKind::Verbs, (local, 0).into(), plan)?;
    fabric.adapter().cloned().ok_or(OpenError::NoDevice(local))
}

impl<T: Fabric, V: Fabric> Fabric for TcpOrVerbs<T, V> {
    type Connection = TcpOrVerbs<T::Connection, V::Connection>;
    type InboundHandle = TcpOrVerbs<T::InboundHandle, V::InboundHandle>;

    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        params: ConnectionParams,
    ) -> Result<(), Fault> {
        dispatch!(self, fabric => fabric.connect(id, to, request, params))
    }

    fn prepare(
        &mut self,
        id: ConnId,
        reply: Vec<u8>,
        params: ConnectionParams,
    ) -> Result<Self::InboundHandle, Fault> {
        match self {
            Self::Tcp(fabric) => fabric.prepare(id, reply, params).map(TcpOrVerbs::Tcp),
            Self::Verbs(fabric) => fabric.prepare(id, reply, params).map(TcpOrVerbs::Verbs),
        }
    }

    fn accept(&mut self, id: ConnId) -> Result<(), Fault> {
        dispatch!(self, fabric => fabric.accept(id))
    }

    fn confirm(&mut self, id: ConnId) {
        dispatch!(self, fabric => fabric.confirm(id));
    }

    fn reject(&mut self, id: ConnId, reply: &[u8]) {
        dispatch!(self, fabric => fabric.reject(id, reply));
    }

    fn halt(&mut self, id: ConnId) {
        dispatch!(self, fabric => fabric.halt(id));
    }

    fn take(&mut self, id: ConnId) -> Option<Self::Connection> {
        match self {
            Self::Tcp(fabric) => fabric.take(id).map(TcpOrVerbs::Tcp),
            Self::Verbs(fabric) => fabric.take(id).map(TcpOrVerbs::Verbs),
        }
    }

    fn event(&mut self) -> Option<FabricEvent> {
        dispatch!(self, fabric => fabric.event())
    }

    fn deadline(&self) -> Option<Instant> {
        dispatch!(self, fabric => fabric.deadline())
    }
}

impl<T: QueuePair, V: QueuePair> QueuePair for TcpOrVerbs<T, V> {
    fn halt(&mut self) {
        dispatch!(self, connection => connection.halt());
    }

    fn destroy(self) -> Result<(), (Self, io::Error)> {
        match self {
            Self::Tcp(it) => it.destroy().map_err(|(it, error)| (Self::Tcp(it), error)),
            Self::Verbs(it) => it.destroy().map_err(|(it, error)| (Self::Verbs(it), error)),
        }
    }

    fn is_drained(&self, sends_are_polled: bool) -> bool {
        dispatch!(self, connection => connection.is_drained(sends_are_polled))
    }
}

impl<T: Queue, V: Queue> Queue for TcpOrVerbs<T, V> {
    type Connection = TcpOrVerbs<T::Connection, V::Connection>;
    type InboundHandle = TcpOrVerbs<T::InboundHandle, V::InboundHandle>;

    #[inline]
    fn post_send(
        &mut self,
        connection: &mut Self::Connection,
        chain: &Chain<'_, SharedBuffer>,
    ) -> io::Result<usize> {
        dispatch!(self, connection, (queue, connection) => queue.post_send(connection, chain))
    }

    fn await_reply(
        &mut self,
        connection: &mut Self::Connection,
        ring: RingId,
        buffer: Buffer,
    ) -> io::Result<()> {
        dispatch!(self, connection, (queue, connection) => queue.await_reply(connection, ring, buffer))
    }

    fn cause_of_end(connection: &Self::Connection) -> Fault {
        match connection {
            TcpOrVerbs::Tcp(connection) => T::cause_of_end(connection),
            TcpOrVerbs::Verbs(connection) => V::cause_of_end(connection),
        }
    }

    fn origin(inbound: &Self::InboundHandle) -> Origin {
        match inbound {
            TcpOrVerbs::Tcp(inbound) => T::origin(inbound),
            TcpOrVerbs::Verbs(inbound) => V::origin(inbound),
        }
    }

    fn start_receiving(&mut self, inbound: &Self::InboundHandle) -> io::Result<()> {
        dispatch!(self, inbound, (queue, inbound) => queue.start_receiving(inbound))
    }

    fn post_reply(
        &mut self,
        inbound: &Self::InboundHandle,
        tag: Tag,
        reply: Buffer,
    ) -> io::Result<()> {
        dispatch!(self, inbound, (queue, inbound) => queue.post_reply(inbound, tag, reply))
    }

    #[inline]
    fn post_own(
        &mut self,
        inbound: &Self::InboundHandle,
        tag: Tag,
        buffer: Buffer,
    ) -> io::Result<()> {
        dispatch!(self, inbound, (queue, inbound) => queue.post_own(inbound, tag, buffer))
    }

    fn reclaim(&mut self) -> Vec<(BufferRole, Buffer)> {
        dispatch!(self, queue => queue.reclaim())
    }

    #[inline]
    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        dispatch!(self, queue => queue.post_receive(buffers))
    }

    #[inline]
    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        dispatch!(self, queue => queue.poll(out))
    }

    #[inline]
    fn posted(&self) -> usize {
        dispatch!(self, queue => queue.posted())
    }

    fn overtaken(&self) -> Option<usize> {
        dispatch!(self, queue => queue.overtaken())
    }

    fn rebuild(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        dispatch!(self, queue => queue.rebuild(buffers))
    }
}

impl<T: Notify, V: Notify> Notify for TcpOrVerbs<T, V> {
    fn arm(&mut self) -> io::Result<bool> {
        dispatch!(self, queue => queue.arm())
    }

    fn acknowledge(&mut self) {
        dispatch!(self, queue => queue.acknowledge());
    }
}

impl<T: AsFd, V: AsFd> AsFd for TcpOrVerbs<T, V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        dispatch!(self, queue => queue.as_fd())
    }
}
