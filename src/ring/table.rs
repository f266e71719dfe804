//! The table that the driver and the keeper share: an entry for each index, and the slot
//! accounting.

use std::sync::PoisonError;

use super::accounting::{Accounting, Ledger};
use super::entry::Entry;
use super::slots::Slots;
use super::token::Life;
use crate::rcu::{GracePeriod, Watcher};
use crate::sync::{Mutex, MutexGuard};

/// Identifies one ring. It is plain data that can be copied freely.
///
/// An id matches nothing after its ring has been killed, even if a new ring has the same index. It
/// matches nothing in another table either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RingId {
    index: u16,
    life: Life,
}

impl RingId {
    #[inline]
    pub(super) fn new(index: u16, life: Life) -> Self {
        Self { index, life }
    }

    /// The ring's index in its table. Later rings reuse it.
    #[inline]
    pub fn index(self) -> u16 {
        self.index
    }

    #[inline]
    pub(super) fn life(self) -> Life {
        self.life
    }
}

/// Entries are never freed or moved while a handle to the table exists.
pub(super) struct Table<Q, B> {
    entries: Box<[Entry<Q, B>]>,
    watcher: Watcher,
    accounting: Accounting,
    /// The driver never takes this lock.
    vacant: Mutex<Vec<u16>>,
}

impl<Q, B> Table<Q, B> {
    /// A table whose driver enters the guards that `watcher` watches.
    pub(super) fn new(capacity: u16, watcher: Watcher) -> Self {
        Self {
            entries: (0..capacity).map(|_| Entry::vacant()).collect(),
            watcher,
            accounting: Accounting::default(),
            vacant: Mutex::new((0..capacity).rev().collect()),
        }
    }

    #[inline]
    pub(super) fn entry(&self, index: u16) -> Option<&Entry<Q, B>> {
        self.entries.get(usize::from(index))
    }

    #[inline]
    pub(super) fn accounting(&self) -> &Accounting {
        &self.accounting
    }

    pub(super) fn ledger(&self) -> Ledger {
        let in_flight = self.entries.iter().map(|entry| entry.progress().fill()).sum();
        self.accounting.ledger(in_flight)
    }

    pub(super) fn begin_grace_period(&self) -> GracePeriod {
        self.watcher.begin()
    }

    /// Removes the most recently freed index from the vacant list.
    pub(super) fn occupy(&self) -> Option<(u16, &Entry<Q, B>)> {
        let index = self.vacant().pop()?;
        Some((index, self.entry(index)?))
    }

    /// Unmaps the remaining slots of the ring at `index`, and counts them as reclaimed.
    pub(super) fn reclaim(&self, index: u16, slots: &mut Slots<B>) -> Vec<B> {
        let buffers: Vec<B> = std::iter::from_fn(|| slots.unmap()).collect();
        if !buffers.is_empty() {
            self.accounting.count_reclaimed(buffers.len() as u64);
            self.accounting.remove_busy_ring();
        }
        if let Some(entry) = self.entry(index) {
            entry.publish_tail(slots.progress().tail);
        }
        buffers
    }

    /// Puts an index back on the vacant list.
    pub(super) fn vacate(&self, index: u16) {
        self.vacant().push(index);
    }

    fn vacant(&self) -> MutexGuard<'_, Vec<u16>> {
        self.vacant.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
