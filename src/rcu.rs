//! A minimal form of RCU (read-copy-update): guards for one reading thread, and grace periods that
//! any thread can poll.
//!
//! The reader uses shared objects only while it holds a [`Guard`]. To free an object, another
//! thread first makes it unreachable, and then starts a [`GracePeriod`]. Once that has elapsed, the
//! reader cannot be using the object. Neither side ever blocks.
//!
//! The reader publishes a counter, its *phase*, which is odd inside a guard and even outside, and
//! never repeats. A grace period records the phase at its start. It has elapsed if that phase was
//! even, or once the phase has changed.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicU64, fence};

type Phase = CachePadded<AtomicU64>;

/// The handle of the one reading thread, which enters guards.
pub struct Reader {
    phase: Arc<Phase>,
    entries: u64,
}

/// Proof that the reader is inside a critical section. Do not sleep while holding it, because grace
/// periods wait until it is dropped.
pub struct Guard<'a> {
    phase: &'a Phase,
    outside: u64,
}

/// The handle with which other threads start grace periods.
pub struct Watcher(Arc<Phase>);

/// A period that ends when the reader drops the guard that it held at the start. If the reader held
/// no guard, the period is over at once.
pub struct GracePeriod {
    phase: Arc<Phase>,
    start: u64,
}

/// Creates a reader, and the watcher for its guards.
pub fn pair() -> (Reader, Watcher) {
    let phase = Arc::new(Phase::new(AtomicU64::new(0)));
    let watcher = Watcher(Arc::clone(&phase));
    (Reader { phase, entries: 0 }, watcher)
}

impl Reader {
    /// Enters a critical section.
    #[inline]
    pub fn enter(&mut self) -> Guard<'_> {
        // The phase is computed from a private count, so it is odd even if an earlier guard was
        // leaked.
        self.entries += 1;
        let outside = self.entries * 2;
        // Pairs with the load in `GracePeriod::has_elapsed`. It must be a release like the store in
        // `Guard::drop`, because a watcher may see this value without seeing the even one before
        // it.
        self.phase.store(outside - 1, Release);
        // Pairs with the fence in `Watcher::begin`. Either the watcher sees that we are inside the
        // guard, or we see everything that it stored before it loaded the phase.
        fence(SeqCst);
        Guard { phase: &self.phase, outside }
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        // Pairs with the loads in `Watcher::begin` and `GracePeriod::has_elapsed`, and publishes
        // everything that was written inside the guard.
        self.phase.store(self.outside, Release);
    }
}

impl Watcher {
    /// Starts a grace period. Any guard that the period does not wait for sees everything that the
    /// caller has stored so far.
    pub fn begin(&self) -> GracePeriod {
        // Pairs with the fence in `Reader::enter`.
        fence(SeqCst);
        // Pairs with the store in `Guard::drop`, in case the reader is already outside its guard.
        let start = self.0.load(Acquire);
        GracePeriod { phase: Arc::clone(&self.0), start }
    }
}

impl GracePeriod {
    /// Whether the grace period is over. This never blocks.
    pub fn has_elapsed(&self) -> bool {
        // Pairs with the stores in `Reader::enter` and `Guard::drop`.
        self.start.is_multiple_of(2) || self.phase.load(Acquire) != self.start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_is_outside_delays_nothing() {
        let (mut reader, watcher) = pair();
        drop(reader.enter());
        assert!(watcher.begin().has_elapsed());
    }

    #[test]
    fn a_grace_period_waits_for_the_current_guard_and_not_the_next() {
        let (mut reader, watcher) = pair();
        let guard = reader.enter();
        let grace = watcher.begin();
        assert!(!grace.has_elapsed());
        drop(guard);
        let _next = reader.enter();
        assert!(grace.has_elapsed());
    }

    #[test]
    fn a_forgotten_guard_does_not_hide_the_next() {
        let (mut reader, watcher) = pair();
        std::mem::forget(reader.enter());
        let _guard = reader.enter();
        assert!(!watcher.begin().has_elapsed());
    }
}
