//! What carries messages between peers, behind traits that are shaped like verbs.
//!
//! The control thread holds the [`Fabric`], and each worker one [`Queue`].

mod error;
pub mod tcp;
#[cfg(feature = "verbs")]
pub mod verbs;

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;

use crate::pool::{Buffer, Region};
use crate::ring::{Kind, QueuePair, ReceiveSlots, Request, Stale, WrId};

pub use error::{Fault, OpenError};

/// The name of a connection, or of an attempt at one. It is never a pointer, and never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId(pub u64);

impl ConnId {
    /// The `n`th that the link opens.
    pub fn outbound(n: u64) -> Self {
        Self(n * 2 + 2)
    }

    /// The `n`th that arrives.
    pub fn inbound(n: u64) -> Self {
        Self(n * 2 + 1)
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
    /// Its traffic class.
    pub tos: u8,
    /// How long the peer may be silent.
    pub timeout: Duration,
}

/// What RDMA tools know a connection by. For display only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Circuit {
    /// Our QP number.
    pub qp: u32,
    /// The peer's.
    pub remote_qp: u32,
    /// The payload bytes in one RDMA packet.
    pub path_mtu: u32,
}

/// News for the control thread. Any of these may come for any connection in any state.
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
    /// A halted inbound connection will take no more receive buffers.
    Flushed(ConnId),
    /// The port has gone up or down.
    Carrier(bool),
    /// The device is gone or beyond use.
    DeviceLost,
}

/// Opens and closes connections. No method blocks.
pub trait Fabric {
    /// One connection, with all that must be destroyed along with it.
    type Connection: QueuePair + Send + 'static;

    /// Starts to connect. Whatever the outcome, the caller ends by [taking](Self::take) it.
    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        terms: Terms,
    ) -> Result<(), Fault>;

    /// Says yes to a request. Messages may complete on the queue before this returns.
    fn accept(&mut self, id: ConnId, reply: &[u8], terms: Terms) -> Result<(), Fault>;

    /// Says no to one that was never accepted, and forgets it.
    fn reject(&mut self, id: ConnId, reply: &[u8]);

    /// Halts an accepted connection. [`Event::Flushed`] usually follows.
    fn halt(&mut self, id: ConnId);

    /// Gives up a connection, to a ring or a reaper. Events for it may still come.
    fn take(&mut self, id: ConnId) -> Option<Self::Connection>;

    /// The next event, if there is one.
    fn event(&mut self) -> Option<Event>;
}

/// One entry of a completion queue.
#[derive(Debug)]
pub enum Completion {
    /// A send has ended, in the device's words if it failed.
    Sent(WrId, Result<(), &'static str>),
    /// The connection that left this request untaken has room again.
    Writable(WrId),
    /// A message.
    Received(Buffer),
    /// A receive buffer whose message was cut off.
    Flushed(Buffer),
    /// A receive completion that named no posted buffer.
    Stale(Stale),
}

impl Completion {
    /// Reads a device's entry: a length, or the words for an error. The `wr_id` tells a receive
    /// from a send, as an error has no opcode.
    #[inline]
    pub fn new(
        wr_id: WrId,
        outcome: Result<usize, &'static str>,
        posted: &mut ReceiveSlots<Buffer>,
    ) -> Self {
        if wr_id.kind() != Some(Kind::Receive) {
            return Self::Sent(wr_id, outcome.map(drop));
        }
        match (posted.complete(wr_id), outcome) {
            (Ok(mut buffer), Ok(len)) => {
                buffer.set_len(len);
                Self::Received(buffer)
            }
            (Ok(buffer), Err(_)) => Self::Flushed(buffer),
            (Err(cause), _) => Self::Stale(cause),
        }
    }
}

/// The most completions that one poll takes.
pub const BATCH: usize = 64;

/// The result of one poll.
pub type Completions = ArrayVec<Completion, BATCH>;

/// One worker's completion queue and shared receive queue. No method blocks or allocates per
/// message.
pub trait Queue {
    /// What it sends on.
    type Connection;

    /// Posts a chain of sends, and says how many were taken.
    fn post_send(
        &mut self,
        connection: &mut Self::Connection,
        chain: &[Request<'_, Buffer>],
    ) -> io::Result<usize>;

    /// Posts receive buffers. After an error, those that were not taken are still in `buffers`.
    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()>;

    /// Fills `out`, which is empty. True if nothing was left behind.
    fn poll(&mut self, out: &mut Completions) -> io::Result<bool>;

    /// How many receive buffers it holds.
    fn posted(&self) -> usize;

    /// How many of those a later one has overtaken. `None` if this fabric cannot lose any.
    fn overtaken(&self) -> Option<usize> {
        None
    }

    /// Replaces the receive queue, which no connection uses any more, and returns its buffers.
    fn rebuild(&mut self, _buffers: &mut Vec<Buffer>) -> io::Result<()> {
        Ok(())
    }
}

/// A queue whose descriptor becomes readable at the next completion, once it is armed.
pub trait Notify: AsFd {
    /// Arms it. True if it was not armed, so that it must be polled once more before sleeping.
    fn arm(&mut self) -> io::Result<bool>;

    /// Takes note that the descriptor was readable.
    fn acknowledge(&mut self);
}

/// The memory of one queue.
#[derive(Clone, Debug)]
pub struct Memory {
    /// What the device reads.
    pub transmit: Arc<Region>,
    /// What it writes.
    pub receive: Arc<Region>,
    /// How many buffers the first holds.
    pub sends: u16,
    /// How many the second.
    pub receives: u16,
}

impl Memory {
    /// The most completions that can be outstanding: a buffer is its request's credit.
    pub fn credits(&self) -> usize {
        usize::from(self.sends) + usize::from(self.receives)
    }
}

/// A fabric that the operating system provides.
pub trait System: Fabric + Sized {
    /// A worker's side of it.
    type Queue: Queue<Connection = Self::Connection> + Notify + Send + 'static;

    /// Listens at `local`, and makes a queue for each `memory`. The first event is the carrier.
    fn open(local: SocketAddr, memory: &[Memory]) -> Result<(Self, Vec<Self::Queue>), OpenError>;

    /// The descriptors that are readable while there are events.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// The RDMA device's name.
    fn device(&self) -> Option<&str>;
}

/// The locked-memory limit that buffers of this size need. Hardware also locks its queues, and this
/// allows for a few hundred connections.
pub fn locked_kibibytes(bytes: u64) -> u64 {
    bytes.div_ceil(1024) + 4096
}

/// Checks that this host has `address`.
pub fn check_local(address: IpAddr) -> Result<(), OpenError> {
    let probe = SocketAddr::new(address, 0);
    let socket = UdpSocket::bind(probe).map_err(|error| OpenError::from_bind(probe, error))?;
    // A broadcast address can be bound too, but not connected to. Nothing is sent.
    match socket.connect((address, 9)) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            Err(OpenError::NotLocal(address))
        }
        _ => Ok(()),
    }
}
