//! The table that a worker and its control thread share: a token and a ring for each index.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

use super::slots::Slots;
use super::token::{Life, Token};
use super::wr_id::FIRST_GENERATION;
use super::{Driver, Killed, Ledger, books::Books};
use crate::counter::Counter;
use crate::rcu;
use crate::sync::{Mutex, MutexGuard, UnsafeCell};

/// One life of one ring. It is plain data, and matches nothing once that life has ended, or in
/// another table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RingId {
    pub(super) index: u16,
    pub(super) life: Life,
}

impl RingId {
    /// The index, which later rings will use again.
    pub fn index(self) -> u16 {
        self.index
    }
}

/// How far a ring has come, for a watchdog. Both numbers only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The generation of the next slot to be mapped.
    pub head: u64,
    /// The generation of the next slot to be unmapped.
    pub tail: u64,
}

impl Progress {
    /// How many slots are mapped.
    pub fn fill(self) -> u64 {
        self.head.saturating_sub(self.tail)
    }
}

pub(super) struct Ring<Q, B> {
    // First, so that a ring which is merely dropped also loses its queue before its buffers.
    pub(super) queue: Q,
    pub(super) slots: Slots<B>,
}

pub(super) struct Entry<Q, B> {
    pub(super) token: Token,
    /// Copies of the ring's cursors. They outlast it, and the next life counts on from them.
    pub(super) head: Counter,
    pub(super) tail: Counter,
    /// Who may touch this, at each point in the life of an index:
    ///
    /// | From | Until | Who |
    /// |---|---|---|
    /// | leaving the vacant list | the token is alive | [`Keeper::open`] |
    /// | the token is alive | the grace period after the kill | the driver, in a guard that saw it alive |
    /// | that grace period's end | rejoining the vacant list | the one [`Killed`] |
    pub(super) ring: UnsafeCell<Option<Box<Ring<Q, B>>>>,
}

// SAFETY: the table above gives the ring to one thread at a time, so it is only ever sent.
unsafe impl<Q: Send, B: Send> Sync for Entry<Q, B> {}

impl<Q, B> Entry<Q, B> {
    fn progress(&self) -> Progress {
        Progress { head: self.head.get(), tail: self.tail.get() }
    }
}

/// Entries are never freed or moved while a handle to the table exists.
pub(super) struct Table<Q, B> {
    pub(super) entries: Box<[Entry<Q, B>]>,
    pub(super) watcher: rcu::Watcher,
    pub(super) books: Books,
    /// Rings with a mapped slot. A statistic: it orders nothing.
    pub(super) busy: AtomicUsize,
    /// The driver never takes this lock.
    vacant: Mutex<Vec<u16>>,
}

impl<Q, B> Table<Q, B> {
    #[inline]
    pub(super) fn entry(&self, index: u16) -> Option<&Entry<Q, B>> {
        self.entries.get(usize::from(index))
    }

    pub(super) fn vacant(&self) -> MutexGuard<'_, Vec<u16>> {
        self.vacant.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes a table for up to `capacity` rings, living or dying, that complete on one thread.
///
/// `Q` is the queue pair behind a ring, and `B` what a slot keeps alive while it is mapped.
pub fn table<Q, B>(capacity: u16) -> (Keeper<Q, B>, Driver<Q, B>) {
    let entries = (0..capacity).map(|_| {
        let (head, tail) = (Counter::default(), Counter::default());
        head.set(FIRST_GENERATION);
        tail.set(FIRST_GENERATION);
        Entry { token: Token::dead(), head, tail, ring: UnsafeCell::new(None) }
    });
    let (reader, watcher) = rcu::pair();
    let table = Arc::new(Table {
        entries: entries.collect(),
        watcher,
        books: Books::default(),
        busy: AtomicUsize::new(0),
        vacant: Mutex::new((0..capacity).rev().collect()),
    });
    (Keeper(Arc::clone(&table)), Driver::new(table, reader))
}

/// The control thread's handle: it opens rings, kills them and reads the books.
pub struct Keeper<Q, B>(Arc<Table<Q, B>>);

impl<Q, B> Keeper<Q, B> {
    /// Opens a ring of `depth` slots, rounded up to a power of two, at the index that was vacated
    /// last. Gives the queue back if no index is vacant.
    pub fn open(&self, queue: Q, depth: u16) -> Result<RingId, Q> {
        let vacant = self.0.vacant().pop();
        let Some((index, entry)) = vacant.and_then(|index| Some((index, self.0.entry(index)?)))
        else {
            return Err(queue);
        };
        let ring = Box::new(Ring { queue, slots: Slots::new(index, depth, entry.head.get()) });
        // SAFETY: the index came off the vacant list and its token is dead; see `Entry::ring`.
        entry.ring.with_mut(|cell| unsafe { *cell = Some(ring) });
        Ok(RingId { index, life: entry.token.revive() })
    }

    /// Step 1 of `destroy`. `None` if someone else has killed the ring and owns its teardown.
    pub fn kill(&self, ring: RingId) -> Option<Killed<Q, B>> {
        Killed::kill(&self.0, ring)
    }

    /// A recent view of a living ring's cursors.
    pub fn progress(&self, ring: RingId) -> Option<Progress> {
        let entry = self.0.entry(ring.index)?;
        (entry.token.life() == Some(ring.life)).then(|| entry.progress())
    }

    /// The counters of all rings, past and present. They add up whenever the rings are at rest.
    pub fn ledger(&self) -> Ledger {
        self.0.books.ledger(self.0.entries.iter().map(|entry| entry.progress().fill()).sum())
    }

    /// How many rings have a mapped slot.
    pub fn busy(&self) -> usize {
        self.0.busy.load(Relaxed)
    }
}
