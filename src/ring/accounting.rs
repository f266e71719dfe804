//! Slot accounting: counts how each slot was unmapped, and why each stale completion was stale.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::counter::Counter;
use super::wr_id::Stale;

/// A snapshot of a table's slot accounting.
///
/// Each number is counted independently of the others, so [`Ledger::balances`] is a real check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    /// The total number of slots that have been mapped.
    pub posted: u64,
    /// Slots unmapped after a successful send.
    pub completed: u64,
    /// Slots unmapped by a completion with an error.
    pub failed: u64,
    /// Slots unmapped by the teardown of their ring.
    pub reclaimed: u64,
    /// Slots that are currently mapped.
    pub in_flight: u64,
    /// Completions for a ring that had been killed.
    pub dead_ring: u64,
    /// Completions for a slot that had already been unmapped.
    pub old_generation: u64,
    /// Completions whose `wr_id` matched no posted request.
    pub invalid: u64,
}

impl Ledger {
    /// Whether every slot that was mapped is accounted for exactly once.
    pub fn balances(&self) -> bool {
        self.posted == self.completed + self.failed + self.reclaimed + self.in_flight
    }
}

/// The live counters behind a [`Ledger`].
///
/// Only the driver writes a `Counter`. Any thread that destroys a ring may write the atomics. All
/// of them are statistics that order no other memory, so every access is relaxed.
#[derive(Default)]
pub(super) struct Accounting {
    posted: Counter,
    completed: Counter,
    failed: Counter,
    reclaimed: AtomicU64,
    dead_ring: Counter,
    old_generation: Counter,
    invalid: Counter,
    /// How many rings have a mapped slot.
    busy_rings: AtomicUsize,
}

impl Accounting {
    #[inline]
    pub(super) fn count_posted(&self) {
        self.posted.add(1);
    }

    #[inline]
    pub(super) fn count_completed(&self, slots: u64) {
        self.completed.add(slots);
    }

    #[inline]
    pub(super) fn count_failed(&self) {
        self.failed.add(1);
    }

    pub(super) fn count_reclaimed(&self, slots: u64) {
        self.reclaimed.fetch_add(slots, Relaxed);
    }

    pub(super) fn count_stale(&self, cause: Stale) {
        match cause {
            Stale::DeadRing => self.dead_ring.add(1),
            Stale::OldGeneration => self.old_generation.add(1),
            Stale::Invalid => self.invalid.add(1),
        }
    }

    #[inline]
    pub(super) fn add_busy_ring(&self) {
        self.busy_rings.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(super) fn remove_busy_ring(&self) {
        self.busy_rings.fetch_sub(1, Relaxed);
    }

    #[inline]
    pub(super) fn busy_rings(&self) -> usize {
        self.busy_rings.load(Relaxed)
    }

    pub(super) fn ledger(&self, in_flight: u64) -> Ledger {
        Ledger {
            posted: self.posted.get(),
            completed: self.completed.get(),
            failed: self.failed.get(),
            reclaimed: self.reclaimed.load(Relaxed),
            in_flight,
            dead_ring: self.dead_ring.get(),
            old_generation: self.old_generation.get(),
            invalid: self.invalid.get(),
        }
    }
}
