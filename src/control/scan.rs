//! An incremental scan of an ordered table. It can pause after any entry, and the table may change
//! in the meantime.

use std::ops::Bound;
use std::time::Instant;

/// The keys that a scan has yet to visit, in the form that `BTreeMap::range` takes.
pub type KeyRange<K> = (Bound<K>, Bound<K>);

pub struct Scan<K> {
    /// When the scan was started, or `None` if it is not running.
    started: Option<Instant>,
    last_visited: Option<K>,
    /// Whether another pass must follow this one.
    repeats: bool,
}

impl<K> Default for Scan<K> {
    fn default() -> Self {
        Self { started: None, last_visited: None, repeats: false }
    }
}

impl<K: Copy> Scan<K> {
    /// Makes sure that every key is visited after this call. A pass that is under way is finished
    /// first, so that frequent restarts cannot starve the last keys.
    pub fn start(&mut self, now: Instant) {
        self.started = Some(now);
        self.repeats = self.last_visited.is_some();
    }

    pub fn stop(&mut self) {
        *self = Self::default();
    }

    /// Returns the next key to visit. `first_in` looks up the table's first key in a range.
    pub fn next(&mut self, first_in: impl Fn(KeyRange<K>) -> Option<K>) -> Option<K> {
        self.started?;
        let from = self.last_visited.map_or(Bound::Unbounded, Bound::Excluded);
        self.last_visited = first_in((from, Bound::Unbounded));
        if self.last_visited.is_none() && std::mem::take(&mut self.repeats) {
            self.last_visited = first_in((Bound::Unbounded, Bound::Unbounded));
        }
        if self.last_visited.is_none() {
            self.stop();
        }
        self.last_visited
    }

    pub fn is_running(&self) -> bool {
        self.started.is_some()
    }

    /// While keys are left, returns a time in the past, so that the next slice is due at once.
    pub fn deadline(&self) -> Option<Instant> {
        self.started
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_scan_that_is_started_again_finishes_its_pass_and_makes_another() {
        let (table, now) = (BTreeSet::from([1, 2, 3]), Instant::now());
        let first_in = |range| table.range(range).next().copied();
        let mut scan = Scan::default();
        scan.start(now);
        assert_eq!(scan.next(first_in), Some(1));
        scan.start(now);
        let rest: Vec<_> = std::iter::from_fn(|| scan.next(first_in)).collect();
        assert_eq!((rest, scan.deadline()), (vec![2, 3, 1, 2, 3], None));
    }
}
