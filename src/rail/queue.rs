//! The side of a fabric that sends and receives messages.

use std::io;
use std::os::fd::AsFd;

use arrayvec::ArrayVec;

use super::error::Fault;
use crate::pool::Buffer;
use crate::ring::{Chain, RingId, Stale, WrId};
use crate::wire::Tag;

/// Why a buffer was lent to one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// For a message to this inbound connection, on its own receive queue.
    Message(Tag),
    /// To send a reply on this inbound connection.
    SentReply(Tag),
    /// For a reply to this ring.
    AwaitedReply(RingId),
}

/// One entry of a completion queue.
#[derive(Debug)]
pub enum Completion {
    /// A send has ended, in the device's words if it failed.
    Sent(WrId, Result<(), &'static str>),
    /// The connection that left this request untaken has room again.
    Writable(WrId),
    /// A message, on the shared receive queue.
    Received(Buffer),
    /// A buffer of that queue whose message was cut off.
    Flushed(Buffer),
    /// A buffer that was lent to one connection.
    Returned {
        /// Why.
        purpose: Purpose,
        /// The buffer, with what it has received.
        buffer: Buffer,
        /// False if the connection has failed or was halted.
        is_ok: bool,
    },
    /// A completion that named no posted buffer.
    Stale(Stale),
}

/// The most completions that one poll takes.
pub const BATCH: usize = 64;

/// The result of one poll.
pub type Completions = ArrayVec<Completion, BATCH>;

/// One worker's completion queue and receive queues. No method blocks or allocates per message.
///
/// A buffer that is lent to one connection stays with the queue even if its post fails, as the
/// device may have it. It comes back as [`Completion::Returned`], or else from [`Self::reclaim`].
pub trait Queue {
    /// What it sends on.
    type Connection;
    /// A worker's hold on an inbound connection, which cannot be destroyed while this exists.
    type Inlet;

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

    /// Lends a ring's connection a buffer for its next reply.
    fn await_reply(
        &mut self,
        connection: &mut Self::Connection,
        ring: RingId,
        buffer: Buffer,
    ) -> io::Result<()>;

    /// Why a ring's connection has given back that buffer with no reply in it.
    fn cause_of_end(_connection: &Self::Connection) -> Fault {
        Fault::Closed
    }

    /// Begins to receive from a connection that is about to be accepted.
    fn open_inlet(&mut self, _inlet: &Self::Inlet) -> io::Result<()> {
        Ok(())
    }

    /// Lends an inbound connection a buffer that holds a reply. It has one at a time.
    fn post_reply(&mut self, inlet: &Self::Inlet, tag: Tag, reply: Buffer) -> io::Result<()>;

    /// Lends an inbound connection a buffer for its own receive queue.
    fn post_own(&mut self, _inlet: &Self::Inlet, _tag: Tag, _buffer: Buffer) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Takes back the buffers of connections that were destroyed before they had returned them.
    /// Each may yet have a completion in the queue.
    fn reclaim(&mut self) -> Vec<(Purpose, Buffer)> {
        Vec::new()
    }

    /// Posts to the shared receive queue. After an error, `buffers` has those that were not taken.
    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()>;

    /// Fills `out`, which is empty. True if nothing was left behind.
    fn poll(&mut self, out: &mut Completions) -> io::Result<bool>;

    /// How many buffers the shared receive queue holds.
    fn posted(&self) -> usize;

    /// How many of those a later one has overtaken. `None` if this fabric cannot lose any.
    fn overtaken(&self) -> Option<usize> {
        None
    }

    /// Replaces the shared receive queue, which no connection uses any more, and returns its buffers.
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
