//! A walk through an ordered table that can stop after any entry, while the table changes.

use std::ops::Bound;
use std::time::Instant;

/// The keys that a sweep has yet to visit, as `BTreeMap::range` takes them.
pub type Remaining<K> = (Bound<K>, Bound<K>);

pub struct Sweep<K> {
    /// When it was started. `None` while it is at rest.
    started: Option<Instant>,
    last_visited: Option<K>,
    /// Whether another pass must follow this one.
    repeats: bool,
}

impl<K> Default for Sweep<K> {
    fn default() -> Self {
        Self { started: None, last_visited: None, repeats: false }
    }
}

impl<K: Copy> Sweep<K> {
    /// Has every key visited from now on. A pass that is under way is finished first, so that
    /// frequent starts cannot keep the last keys waiting.
    pub fn start(&mut self, now: Instant) {
        self.started = Some(now);
        self.repeats = self.last_visited.is_some();
    }

    pub fn stop(&mut self) {
        *self = Self::default();
    }

    /// The next key to visit. `first_in` looks up the table's first key in a range.
    pub fn next(&mut self, first_in: impl Fn(Remaining<K>) -> Option<K>) -> Option<K> {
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

    /// A time that has come already, for as long as keys are left.
    pub fn deadline(&self) -> Option<Instant> {
        self.started
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_sweep_that_is_started_again_finishes_its_pass_and_makes_another() {
        let (table, now) = (BTreeSet::from([1, 2, 3]), Instant::now());
        let first_in = |range| table.range(range).next().copied();
        let mut sweep = Sweep::default();
        sweep.start(now);
        assert_eq!(sweep.next(first_in), Some(1));
        sweep.start(now);
        let rest: Vec<_> = std::iter::from_fn(|| sweep.next(first_in)).collect();
        assert_eq!((rest, sweep.deadline()), (vec![2, 3, 1, 2, 3], None));
    }
}
