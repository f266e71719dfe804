//! Deadlines and rate limits. The caller passes in the time, so nothing here reads a clock.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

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
    pub(crate) fn set_if_earlier(&mut self, key: K, latest: Instant) {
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

/// A rate limiter. It allows a burst of `BURST` events, and then one event every `MILLISECONDS`.
#[derive(Default)]
pub struct Throttle<const BURST: u32, const MILLISECONDS: u64> {
    /// The time at which the whole burst will be available again.
    refilled_at: Option<Instant>,
}

impl<const BURST: u32, const MILLISECONDS: u64> Throttle<BURST, MILLISECONDS> {
    /// Whether one more event is allowed at `now`. If so, the event is counted.
    pub fn allows(&mut self, now: Instant) -> bool {
        let interval = Duration::from_millis(MILLISECONDS);
        let refilled_at = self.refilled_at.map_or(now, |until| until.max(now)) + interval;
        let allowed = refilled_at <= now + interval * BURST;
        if allowed {
            self.refilled_at = Some(refilled_at);
        }
        allowed
    }

    /// The time from which one more event is allowed. `None` means any time.
    pub fn next_allowed(&self) -> Option<Instant> {
        let interval = Duration::from_millis(MILLISECONDS);
        (self.refilled_at? + interval).checked_sub(interval * BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_burst_and_then_one_in_each_interval() {
        let (mut throttle, start) = (Throttle::<10, 5000>::default(), Instant::now());
        let lines = (0..=60_000).filter(|&ms| throttle.allows(start + Duration::from_millis(ms)));
        assert_eq!(lines.count(), 10 + 12);
        assert_eq!(throttle.next_allowed(), Some(start + Duration::from_secs(65)));
    }
}
