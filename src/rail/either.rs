//! The host's two fabrics as one, so that a link can have rails on both.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use super::tcp::Tcp;
// In a build without verbs, this stand-in type is never constructed.
#[cfg(not(feature = "verbs"))]
use super::tcp::Tcp as Verbs;
#[cfg(feature = "verbs")]
use super::verbs::Verbs;
use super::{
    Adapter, Attachment, Completions, ConnId, Event, Fabric, FabricKind, Fault, HostFabric, Notify,
    OpenError, Plan, Purpose, Queue, Terms,
};
use crate::pool::Buffer;
use crate::ring::{Chain, QueuePair, RingId};
use crate::wire::Tag;

/// A fabric, queue or connection of either kind.
pub enum Either<T, V> {
    /// The tcp kind.
    Tcp(T),
    /// The verbs kind.
    Verbs(V),
}

/// The fabric of a rail in the daemon.
pub type EitherFabric = Either<Tcp, Verbs>;
/// A worker's side of an [`AnyFabric`].
pub type EitherQueue = Either<<Tcp as HostFabric>::Queue, <Verbs as HostFabric>::Queue>;

/// Evaluates the same expression for either variant.
///
/// The second form takes a queue and a connection. Their variants always match, because a
/// connection is only given to a queue of its own rail.
macro_rules! either {
    ($either:expr, $it:ident => $action:expr) => {
        match $either {
            Either::Tcp($it) => $action,
            Either::Verbs($it) => $action,
        }
    };
    ($queue:expr, $connection:expr, ($it:ident, $its:ident) => $action:expr) => {
        match ($queue, $connection) {
            (Either::Tcp($it), Either::Tcp($its)) => $action,
            (Either::Verbs($it), Either::Verbs($its)) => $action,
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    };
}

fn wrap<Q>(
    queues: Vec<Attachment<Q>>,
    variant: fn(Q) -> EitherQueue,
) -> Vec<Attachment<EitherQueue>> {
    queues.into_iter().map(|it| Attachment { queue: variant(it.queue), stock: it.stock }).collect()
}

impl EitherFabric {
    /// Listens at `local`, and creates a queue for each worker.
    pub fn open(
        kind: FabricKind,
        local: SocketAddr,
        plan: &Plan,
    ) -> Result<(Self, Vec<Attachment<EitherQueue>>), OpenError> {
        match kind {
            FabricKind::Tcp => {
                let (fabric, queues) = Tcp::open(local, plan)?;
                Ok((Self::Tcp(fabric), wrap(queues, Either::Tcp)))
            }
            FabricKind::Verbs if cfg!(feature = "verbs") => {
                let (fabric, queues) = Verbs::open(local, plan)?;
                Ok((Self::Verbs(fabric), wrap(queues, Either::Verbs)))
            }
            FabricKind::Verbs => Err(OpenError::NoDevice(local.ip())),
        }
    }

    /// See [`HostFabric::descriptors`].
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        either!(self, fabric => fabric.descriptors())
    }

    /// See [`HostFabric::adapter`].
    pub fn adapter(&self) -> Option<&Adapter> {
        either!(self, fabric => fabric.adapter())
    }

    /// See [`HostFabric::port_is_up`].
    pub fn port_is_up(&self) -> bool {
        either!(self, fabric => fabric.port_is_up())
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

impl<T: Fabric, V: Fabric> Fabric for Either<T, V> {
    type Connection = Either<T::Connection, V::Connection>;
    type Inlet = Either<T::Inlet, V::Inlet>;

    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        terms: Terms,
    ) -> Result<(), Fault> {
        either!(self, fabric => fabric.connect(id, to, request, terms))
    }

    fn prepare(&mut self, id: ConnId, reply: Vec<u8>, terms: Terms) -> Result<Self::Inlet, Fault> {
        match self {
            Self::Tcp(fabric) => fabric.prepare(id, reply, terms).map(Either::Tcp),
            Self::Verbs(fabric) => fabric.prepare(id, reply, terms).map(Either::Verbs),
        }
    }

    fn accept(&mut self, id: ConnId) -> Result<(), Fault> {
        either!(self, fabric => fabric.accept(id))
    }

    fn confirm(&mut self, id: ConnId) {
        either!(self, fabric => fabric.confirm(id));
    }

    fn reject(&mut self, id: ConnId, reply: &[u8]) {
        either!(self, fabric => fabric.reject(id, reply));
    }

    fn halt(&mut self, id: ConnId) {
        either!(self, fabric => fabric.halt(id));
    }

    fn take(&mut self, id: ConnId) -> Option<Self::Connection> {
        match self {
            Self::Tcp(fabric) => fabric.take(id).map(Either::Tcp),
            Self::Verbs(fabric) => fabric.take(id).map(Either::Verbs),
        }
    }

    fn event(&mut self) -> Option<Event> {
        either!(self, fabric => fabric.event())
    }

    fn deadline(&self) -> Option<Instant> {
        either!(self, fabric => fabric.deadline())
    }
}

impl<T: QueuePair, V: QueuePair> QueuePair for Either<T, V> {
    fn halt(&mut self) {
        either!(self, connection => connection.halt());
    }

    fn destroy(self) -> Result<(), (Self, io::Error)> {
        match self {
            Self::Tcp(it) => it.destroy().map_err(|(it, error)| (Self::Tcp(it), error)),
            Self::Verbs(it) => it.destroy().map_err(|(it, error)| (Self::Verbs(it), error)),
        }
    }

    fn is_drained(&self, sends_are_polled: bool) -> bool {
        either!(self, connection => connection.is_drained(sends_are_polled))
    }
}

impl<T: Queue, V: Queue> Queue for Either<T, V> {
    type Connection = Either<T::Connection, V::Connection>;
    type Inlet = Either<T::Inlet, V::Inlet>;

    #[inline]
    fn post_send(
        &mut self,
        connection: &mut Self::Connection,
        chain: &Chain<'_, Buffer>,
    ) -> io::Result<usize> {
        either!(self, connection, (queue, connection) => queue.post_send(connection, chain))
    }

    fn await_reply(
        &mut self,
        connection: &mut Self::Connection,
        ring: RingId,
        buffer: Buffer,
    ) -> io::Result<()> {
        either!(self, connection, (queue, connection) => queue.await_reply(connection, ring, buffer))
    }

    fn cause_of_end(connection: &Self::Connection) -> Fault {
        match connection {
            Either::Tcp(connection) => T::cause_of_end(connection),
            Either::Verbs(connection) => V::cause_of_end(connection),
        }
    }

    fn open_inlet(&mut self, inlet: &Self::Inlet) -> io::Result<()> {
        either!(self, inlet, (queue, inlet) => queue.open_inlet(inlet))
    }

    fn post_reply(&mut self, inlet: &Self::Inlet, tag: Tag, reply: Buffer) -> io::Result<()> {
        either!(self, inlet, (queue, inlet) => queue.post_reply(inlet, tag, reply))
    }

    #[inline]
    fn post_own(&mut self, inlet: &Self::Inlet, tag: Tag, buffer: Buffer) -> io::Result<()> {
        either!(self, inlet, (queue, inlet) => queue.post_own(inlet, tag, buffer))
    }

    fn reclaim(&mut self) -> Vec<(Purpose, Buffer)> {
        either!(self, queue => queue.reclaim())
    }

    #[inline]
    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        either!(self, queue => queue.post_receive(buffers))
    }

    #[inline]
    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        either!(self, queue => queue.poll(out))
    }

    #[inline]
    fn posted(&self) -> usize {
        either!(self, queue => queue.posted())
    }

    fn overtaken(&self) -> Option<usize> {
        either!(self, queue => queue.overtaken())
    }

    fn rebuild(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        either!(self, queue => queue.rebuild(buffers))
    }
}

impl<T: Notify, V: Notify> Notify for Either<T, V> {
    fn arm(&mut self) -> io::Result<bool> {
        either!(self, queue => queue.arm())
    }

    fn acknowledge(&mut self) {
        either!(self, queue => queue.acknowledge());
    }
}

impl<T: AsFd, V: AsFd> AsFd for Either<T, V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        either!(self, queue => queue.as_fd())
    }
}
