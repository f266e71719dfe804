//! The side of a fabric that sends and receives messages.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::pool::{Buffer, Region};
use crate::ring::{Chain, Kind, ReceiveSlots, Stale, WrId};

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
    ///
    /// Only a ring can make a chain. A request of the caller's own could have the `wr_id` of a
    /// receive, and its completion would then free a buffer that the device may still write:
    ///
    /// ```compile_fail,E0308
    /// use ibtun::ring::{Kind, Request, WrId};
    /// fn forge<Q: ibtun::fabric::Queue>(
    ///     queue: &mut Q,
    ///     connection: &mut Q::Connection,
    ///     buffer: &ibtun::pool::Buffer,
    /// ) {
    ///     let wr_id = WrId::new(Kind::Receive, 0, 0);
    ///     let _ = queue.post_send(connection, &[Request { wr_id, buffer, signalled: true }]);
    /// }
    /// ```
    fn post_send(
        &mut self,
        connection: &mut Self::Connection,
        chain: &Chain<'_, Buffer>,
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
    /// If the old one cannot be destroyed, its buffers are lost for good.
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
