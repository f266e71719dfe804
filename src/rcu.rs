//! An RCU-like guard for one reading thread, and grace periods that any thread can poll.
//!
//! The reader publishes a phase: odd inside a guard, even outside, and never the same twice. A
//! writer first makes its object unreachable, then notes the phase. If that was even, or once it
//! has changed, no guard that could have reached the object is left.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicU64, fence};

type Phase = CachePadded<AtomicU64>;

/// The reading thread's side.
pub struct Reader {
    phase: Arc<Phase>,
    entries: u64,
}

/// Proof that the reader is inside a critical section. Do not sleep while holding it.
pub struct Guard<'a> {
    phase: &'a Phase,
    outside: u64,
}

/// The writers' side.
pub struct Watcher(Arc<Phase>);

/// The time until the guard that was held at its start, if any, has been dropped.
pub struct GracePeriod {
    phase: Arc<Phase>,
    start: u64,
}

/// Makes a reader, and the watcher that goes with it.
pub fn pair() -> (Reader, Watcher) {
    let phase = Arc::new(Phase::new(AtomicU64::new(0)));
    let watcher = Watcher(Arc::clone(&phase));
    (Reader { phase, entries: 0 }, watcher)
}

impl Reader {
    /// Enters a critical section.
    #[inline]
    pub fn enter(&mut self) -> Guard<'_> {
        // The phase comes from our own count, so it is odd even after a guard was forgotten.
        self.entries += 1;
        let outside = self.entries * 2;
        // Release, as in `Guard::drop`: a watcher may see this value without the even one before.
        self.phase.store(outside - 1, Release);
        // Pairs with the fence in `Watcher::begin`. Either the watcher sees us inside, or we see
        // what it stored before it looked.
        fence(SeqCst);
        Guard { phase: &self.phase, outside }
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        // Pairs with the load in `GracePeriod::has_elapsed`, and hands over all that we wrote.
        self.phase.store(self.outside, Release);
    }
}

impl Watcher {
    /// Starts a grace period. Guards that outlast it see all that the caller has stored so far.
    pub fn begin(&self) -> GracePeriod {
        // Pairs with the fence in `Reader::enter`.
        fence(SeqCst);
        // Pairs with the reader's stores, for the case that it is outside already.
        let start = self.0.load(Acquire);
        GracePeriod { phase: Arc::clone(&self.0), start }
    }
}

impl GracePeriod {
    /// Whether it is over. Never blocks.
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
