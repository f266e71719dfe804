//! A limit on log lines that peers can cause.

use std::time::{Duration, Instant};

const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(5);

/// Allows a burst, and after it one line in each interval.
#[derive(Default)]
pub(super) struct Throttle {
    /// When the lines so far will have been paid for.
    paid_until: Option<Instant>,
}

impl Throttle {
    pub(super) fn allows(&mut self, now: Instant) -> bool {
        let paid_until = self.paid_until.map_or(now, |until| until.max(now)) + INTERVAL;
        let allowed = paid_until <= now + INTERVAL * BURST;
        if allowed {
            self.paid_until = Some(paid_until);
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_burst_and_then_a_line_in_each_interval() {
        let (mut throttle, start) = (Throttle::default(), Instant::now());
        let lines = (0..=60_000).filter(|&ms| throttle.allows(start + Duration::from_millis(ms)));
        assert_eq!(lines.count(), 10 + 12);
    }
}
