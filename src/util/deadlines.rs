//! Timers that are kept in order, so that finding the next takes no scan.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Instant;

/// A set of timers, with at most one deadline for each key. They are kept sorted, so finding the
/// next one needs no scan.
pub struct Deadlines<K> {
    by_key: BTreeMap<K, Instant>,
    by_time: BTreeSet<(Instant, K)>,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Copy + Ord> Deadlines<K> {
    /// Sets the deadline of a key, and replaces any previous one.
    pub fn set(&mut self, key: K, at: Instant) {
        self.cancel(key);
        self.by_key.insert(key, at);
        self.by_time.insert((at, key));
    }

    /// Sets the deadline of a key, unless the key already has an earlier one.
    pub(crate) fn set_by(&mut self, key: K, latest: Instant) {
        self.set(key, self.by_key.get(&key).map_or(latest, |&at| at.min(latest)));
    }

    /// Removes the deadline of a key. Returns false if it had none.
    pub fn cancel(&mut self, key: K) -> bool {
        self.by_key.remove(&key).is_some_and(|at| self.by_time.remove(&(at, key)))
    }

    /// The earliest deadline.
    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(at, _)| at)
    }

    /// Removes and returns the key with the earliest deadline, if that deadline has passed.
    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        let &(_, key) = self.by_time.first().filter(|&&(at, _)| at <= now)?;
        self.cancel(key);
        Some(key)
    }

    pub(crate) fn lowest_key_in(&self, keys: RangeInclusive<K>) -> Option<K> {
        self.by_key.range(keys).next().map(|(&key, _)| key)
    }

    pub(crate) fn oldest(&self) -> Option<K> {
        self.by_time.first().map(|&(_, key)| key)
    }

    pub(crate) fn len(&self) -> usize {
        self.by_key.len()
    }
}

/// The earliest of several optional deadlines.
pub fn earliest<const N: usize>(deadlines: [Option<Instant>; N]) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}
