//! The five steps of `destroy`. Each consumes the proof of the one before, so none can be skipped,
//! repeated or reordered, and none needs a completion.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use super::slots::Slots;
use super::table::{RingId, Table};
use crate::rcu::GracePeriod;

/// What teardown needs from the queue pair behind a ring.
pub trait QueuePair: Sized {
    /// Moves it to the error state. This must not block.
    fn halt(&mut self);

    /// Destroys it, which may block. Once this succeeds, the device touches none of its buffers.
    fn destroy(self) -> Result<(), (Self, io::Error)>;

    /// Whether no completion of it is left to wait for, given whether one of the ring's sends is.
    /// A queue that has other requests too, or that need not be drained, says so here.
    fn is_drained(&self, sends_are_polled: bool) -> bool {
        sends_are_polled
    }
}

/// A ring whose token is dead. There is exactly one for each life of a ring.
#[must_use = "the ring keeps its index, queue and buffers until it is torn down"]
pub struct Killed<Q, B> {
    table: Arc<Table<Q, B>>,
    id: RingId,
    grace: GracePeriod,
}

/// A ring that no guard can reach, and whose device may still be reading its buffers.
///
/// They cannot be had yet:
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
    // Before the slots, so that a ring which is merely dropped loses its queue before its buffers.
    queue: Q,
    slots: Slots<B>,
}

/// A ring that neither a guard nor the device can reach.
#[must_use = "the ring keeps its index until it is unmapped"]
pub struct Destroyed<Q, B> {
    table: Arc<Table<Q, B>>,
    index: u16,
    slots: Slots<B>,
}

impl<Q, B> Killed<Q, B> {
    /// Step 1: kill the token. Guards entered from now on stay out of the ring.
    pub(super) fn kill(table: &Arc<Table<Q, B>>, id: RingId) -> Option<Self> {
        let won = table.entry(id.index())?.token().kill(id.life());
        won.then(|| Self { table: Arc::clone(table), id, grace: table.begin_grace_period() })
    }

    /// The ring that was killed.
    pub fn id(&self) -> RingId {
        self.id
    }
}

impl<Q: QueuePair, B> Killed<Q, B> {
    /// Steps 2 and 3: once the grace period is over, take the ring and halt its queue. Until
    /// then this gives `self` back, to be polled again. It never blocks.
    pub fn halt(self) -> Result<Halted<Q, B>, Self> {
        if !self.grace.has_elapsed() {
            return Err(self);
        }
        let ring = self.table.entry(self.id.index()).and_then(|entry| {
            // SAFETY: the guard that may have seen the token alive is gone, later ones see it
            // dead, and only the winner of the kill gets here; see `Entry`.
            unsafe { entry.take_ring() }
        });
        let Some((mut queue, slots)) = ring else { return Err(self) };
        queue.halt();
        Ok(Halted { table: self.table, index: self.id.index(), queue, slots })
    }
}

impl<Q: QueuePair, B> Halted<Q, B> {
    /// Whether the driver has seen the completion of every send that the queue was given.
    ///
    /// The ring is safe either way, but the provider may not be: some follow a pointer to the freed
    /// queue when one of its completions is polled, or fail that poll. So wait for this before
    /// step 4, and for a limited time only, since a completion can go missing.
    ///
    /// A halted queue flushes its sends in order, and the last of them is signalled. Its completion
    /// is therefore the last that there will be.
    pub fn is_drained(&self) -> bool {
        let has_polled = |end| self.table.entry(self.index).is_some_and(|it| it.has_polled(end));
        self.queue.is_drained(self.slots.outstanding().is_none_or(has_polled))
    }

    /// The buffers that are still mapped, oldest first, each with whether the queue was offered it.
    /// They can only be read, as the device may be reading them too.
    pub fn unconfirmed(&self) -> impl Iterator<Item = (&B, bool)> {
        self.slots.mapped()
    }

    /// Step 4: destroy the queue, on a thread that may block for seconds. If that fails, the
    /// buffers stay held back, and the caller tries again later.
    pub fn destroy(self) -> Result<Destroyed<Q, B>, (Self, io::Error)> {
        let Self { table, index, queue, slots } = self;
        match queue.destroy() {
            Ok(()) => Ok(Destroyed { table, index, slots }),
            Err((queue, error)) => Err((Self { table, index, queue, slots }, error)),
        }
    }
}

impl<Q, B> Destroyed<Q, B> {
    /// Step 5: unmap the slots that are still mapped, and free the index.
    ///
    /// Each may yet have a completion in the completion queue. That is harmless to the rings, but
    /// it takes up room: drain the queue before posting these buffers again.
    pub fn unmap(mut self) -> Vec<B> {
        let buffers = self.table.reclaim(self.index, &mut self.slots);
        self.table.vacate(self.index);
        buffers
    }
}
