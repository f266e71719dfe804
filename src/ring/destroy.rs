//! The five steps that destroy a ring.
//!
//! Each step consumes the type that the previous step returns, so no step can be skipped, repeated
//! or reordered. No step has to wait for a completion.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use super::slots::Slots;
use super::table::{RingId, Table};
use crate::rcu::GracePeriod;

/// The operations that teardown needs from the queue pair behind a ring.
pub trait QueuePair: Sized {
    /// Moves the queue pair to the error state. This must not block.
    fn halt(&mut self);

    /// Destroys the queue pair, and may block. After a success, the device must not touch any of
    /// its buffers again. After a failure, the queue pair is returned so that the caller can retry.
    fn destroy(self) -> Result<(), (Self, io::Error)>;

    /// Whether all of the queue pair's completions have been polled. `sends_are_polled` says
    /// whether that is true of the ring's sends.
    ///
    /// Override this if the queue pair also has other requests, such as receives, or if it never
    /// needs to be drained.
    fn is_drained(&self, sends_are_polled: bool) -> bool {
        sends_are_polled
    }
}

/// A ring after step 1 of its teardown: its token is dead, but a guard may still be using it.
///
/// Only one kill of a ring succeeds, so there is exactly one `Killed` for each ring. The next step
/// is [`Killed::halt`].
#[must_use = "the ring keeps its index, queue and buffers until it is torn down"]
pub struct Killed<Q, B> {
    table: Arc<Table<Q, B>>,
    id: RingId,
    grace: GracePeriod,
}

/// A ring after step 3 of its teardown: no guard can reach it, but the device may still be reading
/// its buffers. The next step is [`Halted::destroy`].
///
/// The buffers cannot be taken back yet, so this does not compile:
///
/// ```compile_fail,E0599
/// fn too_early<Q, B>(ring: ibtun::ring::Halted<Q, B>) {
///     ring.unmap();
/// }
/// ```
#[must_use = "the ring keeps its index until it is torn down"]
pub struct Halted<Q, B> {
    table: Arc<Table<Q, B>>,
    index: u16,
    // Declared before the slots, so that dropping a ring without a teardown drops its queue before
    // its buffers.
    queue: Q,
    slots: Slots<B>,
}

/// A ring after step 4 of its teardown: neither a guard nor the device can reach it. The last step
/// is [`Destroyed::unmap`].
#[must_use = "the ring keeps its index until it is unmapped"]
pub struct Destroyed<Q, B> {
    table: Arc<Table<Q, B>>,
    index: u16,
    slots: Slots<B>,
}

impl<Q, B> Killed<Q, B> {
    /// Step 1: kills the token. Guards that are entered after this cannot reach the ring.
    pub(super) fn kill(table: &Arc<Table<Q, B>>, id: RingId) -> Option<Self> {
        let won = table.entry(id.index())?.token().kill(id.life());
        won.then(|| Self { table: Arc::clone(table), id, grace: table.begin_grace_period() })
    }

    /// The id of the ring that was killed.
    pub fn id(&self) -> RingId {
        self.id
    }
}

impl<Q: QueuePair, B> Killed<Q, B> {
    /// Steps 2 and 3: if the grace period is over, takes the ring out of the table and halts its
    /// queue pair.
    ///
    /// This never blocks. While the driver still holds a guard from before the kill, it returns
    /// `Err(self)`, and the caller should try again later.
    pub fn halt(self) -> Result<Halted<Q, B>, Self> {
        if !self.grace.has_elapsed() {
            return Err(self);
        }
        let ring = self.table.entry(self.id.index()).and_then(|entry| {
            // SAFETY: any guard that saw the token alive has been dropped, later guards see it
            // dead, and only the winner of the kill gets here. See the table at `Entry`.
            unsafe { entry.take_ring() }
        });
        let Some((mut queue, slots)) = ring else { return Err(self) };
        queue.halt();
        Ok(Halted { table: self.table, index: self.id.index(), queue, slots })
    }
}

impl<Q: QueuePair, B> Halted<Q, B> {
    /// Whether the driver has polled the completion of every send that was posted to the queue
    /// pair.
    ///
    /// The ring is safe either way, but the RDMA provider may not be. When a destroyed queue pair's
    /// completion is polled, some providers follow a dangling pointer, and some fail the poll. So
    /// wait for this before step 4. Limit that wait, because a completion can be lost.
    ///
    /// A halted queue pair flushes its sends in order, and the last send is signalled. So the ring
    /// is drained once the completion of that send has been polled.
    pub fn is_drained(&self) -> bool {
        let has_polled = |end| self.table.entry(self.index).is_some_and(|it| it.has_polled(end));
        self.queue.is_drained(self.slots.outstanding().is_none_or(has_polled))
    }

    /// The buffers that are still mapped, oldest first. Each comes with a flag that says whether it
    /// was offered to the queue pair, and so may have been sent.
    ///
    /// The buffers are read-only, because the device may still be reading them.
    pub fn unconfirmed(&self) -> impl Iterator<Item = (&B, bool)> {
        self.slots.mapped()
    }

    /// Step 4: destroys the queue pair. This can block for seconds, so call it on a thread that may
    /// block.
    ///
    /// After a failure the ring is returned with its buffers still mapped, and the caller should
    /// try again later.
    pub fn destroy(self) -> Result<Destroyed<Q, B>, (Self, io::Error)> {
        let Self { table, index, queue, slots } = self;
        match queue.destroy() {
            Ok(()) => Ok(Destroyed { table, index, slots }),
            Err((queue, error)) => Err((Self { table, index, queue, slots }, error)),
        }
    }
}

impl<Q, B> Destroyed<Q, B> {
    /// Step 5: unmaps the remaining slots, returns their buffers, and frees the ring's index.
    ///
    /// Each of those buffers may still have a stale completion in the completion queue. That is
    /// harmless to the rings, but it takes up an entry. So drain the completion queue before
    /// posting these buffers again.
    pub fn unmap(mut self) -> Vec<B> {
        let buffers = self.table.reclaim(self.index, &mut self.slots);
        self.table.vacate(self.index);
        buffers
    }
}
