//! What became of every slot and every stale completion.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Stale;
use crate::counter::Counter;

/// A reading of a table's counters. Each is counted on its own, so their sum is a real check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    /// Slots ever mapped.
    pub posted: u64,
    /// Slots unmapped after a successful send.
    pub completed: u64,
    /// Slots unmapped by a completion with an error.
    pub failed: u64,
    /// Slots unmapped by `destroy`.
    pub reclaimed: u64,
    /// Slots mapped now.
    pub in_flight: u64,
    /// Completions for a ring whose token was dead.
    pub dead_ring: u64,
    /// Completions for a slot that had been unmapped.
    pub old_generation: u64,
    /// Completions that named nothing.
    pub invalid: u64,
}

impl Ledger {
    /// Whether every slot that was mapped is accounted for exactly once.
    pub fn balances(&self) -> bool {
        self.posted == self.completed + self.failed + self.reclaimed + self.in_flight
    }
}

#[derive(Default)]
pub(super) struct Books {
    pub(super) posted: Counter,
    pub(super) completed: Counter,
    pub(super) failed: Counter,
    /// The driver writes the others; this one any destroying thread may.
    pub(super) reclaimed: AtomicU64,
    dead_ring: Counter,
    old_generation: Counter,
    invalid: Counter,
}

impl Books {
    pub(super) fn count(&self, cause: Stale) {
        match cause {
            Stale::DeadRing => self.dead_ring.add(1),
            Stale::OldGeneration => self.old_generation.add(1),
            Stale::Invalid => self.invalid.add(1),
        }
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
