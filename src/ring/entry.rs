//! One entry of a table: a liveness token, and the ring that the token protects.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::counter::Counter;
use super::slots::{Progress, Slots};
use super::token::Token;
use super::wr_id::{FIRST_GENERATION, WrId};
use crate::sync::{AtomicU64, UnsafeCell};

struct Ring<Q, B> {
    // Declared first, so that dropping a ring without a teardown drops its queue before its
    // buffers.
    queue: Q,
    slots: Slots<B>,
}

/// One thread at a time owns the ring of an entry:
///
/// | From | Until | Owner |
/// |---|---|---|
/// | leaving the vacant list | the token is alive | `Keeper::open` |
/// | the token is alive | the grace period after the kill | the driver, in a guard that saw it alive |
/// | that grace period's end | rejoining the vacant list | the one `Killed` |
pub(super) struct Entry<Q, B> {
    token: Token,
    /// Copies of the ring's cursors. They outlive the ring, and the next ring at this index
    /// continues from them.
    head: Counter,
    tail: Counter,
    /// One more than the newest generation whose completion the driver has polled while the token
    /// was dead.
    polled: AtomicU64,
    ring: UnsafeCell<Option<Box<Ring<Q, B>>>>,
}

// SAFETY: the table above gives the ring to one thread at a time. So the ring moves between threads
// but is never shared, and `Send` is enough.
unsafe impl<Q: Send, B: Send> Sync for Entry<Q, B> {}

impl<Q, B> Entry<Q, B> {
    pub(super) fn vacant() -> Self {
        let (head, tail) = (Counter::default(), Counter::default());
        head.set(FIRST_GENERATION);
        tail.set(FIRST_GENERATION);
        Self {
            token: Token::dead(),
            head,
            tail,
            polled: AtomicU64::new(0),
            ring: UnsafeCell::new(None),
        }
    }

    #[inline]
    pub(super) fn token(&self) -> &Token {
        &self.token
    }

    /// The cursors as the ring's owner last published them.
    pub(super) fn progress(&self) -> Progress {
        Progress { head: self.head.get(), tail: self.tail.get() }
    }

    #[inline]
    pub(super) fn publish_head(&self, head: u64) {
        self.head.set(head);
    }

    #[inline]
    pub(super) fn publish_tail(&self, tail: u64) {
        self.tail.set(tail);
    }

    /// Records a completion that found the token dead, so that the drain can be detected. Only the
    /// driver calls this.
    #[cold]
    pub(super) fn note_polled(&self, wr_id: WrId) {
        let progress = self.progress();
        let offset = wr_id.since(progress.tail);
        if offset < progress.fill() && progress.tail + offset >= self.polled.load(Relaxed) {
            // Pairs with the load in `has_polled`, so the poll has ended before the queue is
            // destroyed.
            self.polled.store(progress.tail + offset + 1, Release);
        }
    }

    /// Whether the driver has polled the completion of generation `end - 1`, or of a later one.
    pub(super) fn has_polled(&self, end: u64) -> bool {
        // Pairs with the store in `note_polled`.
        self.polled.load(Acquire) >= end
    }

    /// Stores a new ring in the entry.
    ///
    /// # Safety
    ///
    /// The caller must be the ring's owner according to the table at [`Entry`].
    pub(super) unsafe fn put_ring(&self, queue: Q, slots: Slots<B>) {
        let ring = Box::new(Ring { queue, slots });
        // SAFETY: no one but the owner touches the cell.
        self.ring.with_mut(|cell| unsafe { *cell = Some(ring) });
    }

    /// Borrows the ring.
    ///
    /// # Safety
    ///
    /// The caller must be the ring's owner for as long as the result lives, and must not have
    /// another such borrow.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that it is unique")]
    pub(super) unsafe fn borrow_ring(&self) -> Option<(&mut Q, &mut Slots<B>)> {
        // SAFETY: no one but the owner touches the cell, and it holds no other reference.
        let ring = self.ring.with_mut(|cell| unsafe { (*cell).as_deref_mut() })?;
        Some((&mut ring.queue, &mut ring.slots))
    }

    /// Removes the ring from the entry.
    ///
    /// # Safety
    ///
    /// The caller must be the ring's owner.
    pub(super) unsafe fn take_ring(&self) -> Option<(Q, Slots<B>)> {
        // SAFETY: no one but the owner touches the cell.
        let ring = self.ring.with_mut(|cell| unsafe { (*cell).take() })?;
        Some((ring.queue, ring.slots))
    }
}
