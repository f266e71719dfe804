//! The trait by which a worker sends and receives on a fabric, and the table of its work requests.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use arrayvec::ArrayVec;

use super::{BufferCounts, Fault, SharedBuffer};
use crate::pool::Buffer;
use crate::ring::{Chain, Kind, ReceiveSlots, RingId, Stale, WrId};
use crate::wire::Tag;

/// What a buffer is for, if it is lent to one connection. A buffer is *lent* while it is posted to
/// that connection's QP outside any ring. A buffer on the shared receive queue is not lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferRole {
    /// Receives a message on this inbound connection's own receive queue.
    Message(Tag),
    /// Holds a reply that is sent on this inbound connection.
    SentReply(Tag),
    /// Receives a reply on this ring's connection.
    AwaitedReply(RingId),
}

/// Identifies the QP or the socket of an inbound connection within its rail. Unlike a tag, it is
/// not chosen by the sender. It may be reused once its connection has been drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin(pub u64);

/// What the device reports about a work request that has succeeded.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// How many bytes were received.
    pub len: usize,
    /// The QP on which the request completed.
    pub origin: Origin,
}

/// One entry of a completion queue.
#[derive(Debug)]
pub enum Completion {
    /// A send has completed. An error is the device's description of the status.
    Sent(WrId, Result<(), &'static str>),
    /// The connection did not take this request earlier, and has room for it again.
    Writable(WrId),
    /// A message has arrived on the shared receive queue, from this QP or socket.
    Received(Origin, Buffer),
    /// A buffer of the shared receive queue has come back with an error, so its message is
    /// incomplete.
    Flushed(Buffer),
    /// A buffer that was lent to one connection has completed.
    Returned {
        /// What the buffer was posted for.
        purpose: BufferRole,
        /// The buffer, with any data that it has received.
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
/// If posting a lent buffer fails, the queue still keeps the buffer, because the device may have
/// it. The buffer comes back as [`Completion::Returned`], or else from [`Self::reclaim`].
pub trait Queue {
    /// An outbound connection, on which a ring sends.
    type Connection;
    /// A worker's reference to an inbound connection. The connection cannot be destroyed while the
    /// reference exists.
    type InboundHandle;

    /// Posts a chain of sends, and returns how many of them the connection took.
    ///
    /// Only a ring can make a chain. A request built by the caller could carry the `wr_id` of a
    /// receive, and its completion would then free a buffer that the device may still write:
    ///
    /// ```compile_fail,E0308
    /// use ibtun::ring::{Kind, Request, WrId};
    /// fn forge<Q: ibtun::rail::Queue>(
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
        chain: &Chain<'_, SharedBuffer>,
    ) -> io::Result<usize>;

    /// Posts a buffer on a ring's connection to receive the next reply.
    fn await_reply(
        &mut self,
        connection: &mut Self::Connection,
        ring: RingId,
        buffer: Buffer,
    ) -> io::Result<()>;

    /// Why a ring's connection returned its reply buffer without a reply.
    fn cause_of_end(_connection: &Self::Connection) -> Fault {
        Fault::Closed
    }

    /// The origin that [`Completion::Received`] gives for the messages of an inbound connection.
    fn origin(inbound: &Self::InboundHandle) -> Origin;

    /// Starts to receive on an inbound connection that is about to be accepted.
    fn start_receiving(&mut self, _inlet: &Self::InboundHandle) -> io::Result<()> {
        Ok(())
    }

    /// Sends a reply on an inbound connection. Only one reply can be outstanding on a connection.
    fn post_reply(
        &mut self,
        inbound: &Self::InboundHandle,
        tag: Tag,
        reply: Buffer,
    ) -> io::Result<()>;

    /// Posts a buffer to an inbound connection's own receive queue.
    fn post_own(
        &mut self,
        _inlet: &Self::InboundHandle,
        _tag: Tag,
        _buffer: Buffer,
    ) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Takes back the lent buffers of connections that were destroyed before they returned them.
    /// Each buffer may still have a stale completion in the queue.
    fn reclaim(&mut self) -> Vec<(BufferRole, Buffer)> {
        Vec::new()
    }

    /// Posts buffers to the shared receive queue. After an error, `buffers` holds those that were
    /// not posted.
    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()>;

    /// Polls completions into `out`, which must be empty. Returns true if the queue is drained.
    fn poll(&mut self, out: &mut Completions) -> io::Result<bool>;

    /// How many buffers the shared receive queue holds.
    fn posted(&self) -> usize;

    /// How many of those buffers were posted before one that has already completed, and so may be
    /// lost. `None` if this fabric cannot lose buffers.
    fn overtaken(&self) -> Option<usize> {
        None
    }

    /// Replaces the shared receive queue, and adds the old queue's buffers to the list. No
    /// connection may be using it. If the old queue cannot be destroyed, its buffers are lost
    /// permanently.
    fn rebuild(&mut self, _buffers: &mut Vec<Buffer>) -> io::Result<()> {
        Ok(())
    }
}

/// A queue whose descriptor becomes readable at the next completion, once it is armed.
pub trait Notify: AsFd {
    /// Arms the queue. Returns true if it was not armed before, in which case the caller must poll
    /// once more before it sleeps.
    fn arm(&mut self) -> io::Result<bool>;

    /// Consumes the notification, after the descriptor has become readable.
    fn acknowledge(&mut self);
}

/// This bit, set in the `wr_id` of a receive, marks a work request whose buffer is lent to one QP.
const LENT: u64 = 1 << 62;

/// Counts the outstanding work requests whose buffers are lent to one QP. The QP and each of those
/// requests hold a reference to it.
#[derive(Debug, Default)]
pub struct OutstandingWrs {
    count: AtomicU32,
    is_destroyed: AtomicBool,
}

impl OutstandingWrs {
    /// Whether the completions of all of those requests have been polled.
    pub fn all_completed(&self) -> bool {
        // Pairs with the decrement in `WorkRequestTable::complete`, so the poll has ended before
        // the QP is destroyed.
        self.count.load(Acquire) == 0
    }

    /// Records that the QP has been destroyed, so the device no longer uses the remaining buffers.
    pub fn note_destroyed(&self) {
        // Pairs with the load in `WorkRequestTable::reclaim_lent`.
        self.is_destroyed.store(true, Release);
    }
}

struct LentBuffer {
    purpose: BufferRole,
    buffer: Buffer,
    outstanding: Arc<OutstandingWrs>,
}

/// The work requests of one completion queue, apart from the sends of rings.
///
/// The table owns each buffer while the device has it. It releases a buffer only for the buffer's
/// first completion, or after the queue that it was posted to has been destroyed.
pub struct WorkRequestTable {
    shared: ReceiveSlots<Buffer>,
    lent: ReceiveSlots<LentBuffer>,
}

impl WorkRequestTable {
    /// Creates a table with room for all of a worker's buffers on one rail.
    pub fn new(sizes: BufferCounts) -> Self {
        let shared = if sizes.own.is_some() { 0 } else { sizes.messages };
        let lent = sizes.messages - shared + sizes.replies();
        Self { shared: ReceiveSlots::new(shared), lent: ReceiveSlots::new(lent) }
    }

    /// The buffers on the shared receive queue.
    #[inline]
    pub fn shared(&self) -> &ReceiveSlots<Buffer> {
        &self.shared
    }

    /// The buffers on the shared receive queue, for posting more.
    #[inline]
    pub fn shared_mut(&mut self) -> &mut ReceiveSlots<Buffer> {
        &mut self.shared
    }

    /// Takes ownership of a buffer that is about to be posted to the QP that `outstanding` belongs
    /// to. Returns the `wr_id` to post it under, or `None` if the table is full.
    #[inline]
    pub fn lend(
        &mut self,
        purpose: BufferRole,
        buffer: Buffer,
        outstanding: &Arc<OutstandingWrs>,
    ) -> Option<WrId> {
        let wr_id = self
            .lent
            .map(LentBuffer { purpose, buffer, outstanding: Arc::clone(outstanding) })
            .ok()?;
        outstanding.count.fetch_add(1, Relaxed);
        Some(WrId(wr_id.0 | LENT))
    }

    /// Translates a work completion, whose error is a description of its status.
    ///
    /// The `wr_id` distinguishes a receive from a send, because a failed completion has no valid
    /// opcode.
    #[inline]
    pub fn complete(&mut self, wr_id: WrId, outcome: Result<Transfer, &'static str>) -> Completion {
        let receive = WrId(wr_id.0 & !LENT);
        if receive.kind() != Some(Kind::Receive) {
            return Completion::Sent(wr_id, outcome.map(drop));
        }
        if receive == wr_id {
            return match (self.shared.complete(wr_id), outcome) {
                (Ok(mut buffer), Ok(Transfer { len, origin })) => {
                    buffer.set_len(len);
                    Completion::Received(origin, buffer)
                }
                (Ok(buffer), Err(_)) => Completion::Flushed(buffer),
                (Err(cause), _) => Completion::Stale(cause),
            };
        }
        match self.lent.complete(receive) {
            Ok(LentBuffer { purpose, mut buffer, outstanding }) => {
                // Pairs with the load in `OutstandingWrs::all_completed`.
                outstanding.count.fetch_sub(1, Release);
                buffer.set_len(outcome.map_or(0, |transfer| transfer.len));
                Completion::Returned { purpose, buffer, is_ok: outcome.is_ok() }
            }
            Err(cause) => Completion::Stale(cause),
        }
    }

    /// Takes back the buffers that were lent to QPs that have since been destroyed.
    pub fn reclaim_lent(&mut self) -> Vec<(BufferRole, Buffer)> {
        let mut reclaimed = Vec::new();
        // Pairs with the store in `OutstandingWrs::note_destroyed`.
        let is_free = |lent: &LentBuffer| lent.outstanding.is_destroyed.load(Acquire);
        self.lent.reclaim_if(is_free, |lent| reclaimed.push((lent.purpose, lent.buffer)));
        reclaimed
    }
}
