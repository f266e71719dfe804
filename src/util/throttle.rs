//! A limit on how often something may happen.

use std::time::{Duration, Instant};

/// A rate limiter. It allows a burst of `BURST` events, and then one event every `MILLISECONDS`.
#[derive(Default)]
pub struct Throttle<const BURST: u32, const MILLISECONDS: u64> {
    /// The time at which the whole burst will be available again.
    paid_until: Option<Instant>,
}

impl<const BURST: u32, const MILLISECONDS: u64> Throttle<BURST, MILLISECONDS> {
    /// Whether one more event is allowed at `now`. If so, the event is counted.
    pub fn allows(&mut self, now: Instant) -> bool {
        let interval = Duration::from_millis(MILLISECONDS);
        let paid_until = self.paid_until.map_or(now, |until| until.max(now)) + interval;
        let allowed = paid_until <= now + interval * BURST;
        if allowed {
            self.paid_until = Some(paid_until);
        }
        allowed
    }

    /// The time from which one more event is allowed. `None` means any time.
    pub fn next_allowed(&self) -> Option<Instant> {
        let interval = Duration::from_millis(MILLISECONDS);
        (self.paid_until? + interval).checked_sub(interval * BURST)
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
