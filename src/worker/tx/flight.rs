//! How many of a ring's messages may be below it, with the adapter or the socket.
//!
//! Nothing can pass a message once it is down there. So the limit is what the path carries in a short
//! time, and the rest is held in the ring. That is found by timing one message after another.

use std::time::{Duration, Instant};

/// How long a message may wait below the ring, beyond twice the path's own delay.
const TARGET: Duration = Duration::from_millis(1);
/// It may also wait this many times the path's delay, up to a bound. Where a slow CPU does the adapter's
/// work, even a lone message takes long, and several at once cost much less each.
const DELAYS: u32 = 48;
const LONGEST_DELAYS: Duration = Duration::from_millis(25);
/// A message that is later than that by this much has met a slow path, and not a busy scheduler.
const VERY_LATE: Duration = Duration::from_millis(10);
/// The limit of a new ring.
const FIRST_LIMIT: u32 = 8;

/// The messages that were below the ring at one moment.
#[derive(Clone, Copy)]
struct Timing {
    tail: u64,
    depth: u32,
    since: Instant,
    /// The worker's longest round since then.
    round: Duration,
}

pub(super) struct Flight {
    limit: u32,
    /// The least time that any message has taken.
    path_delay: Option<Duration>,
    timing: Option<Timing>,
}

impl Flight {
    /// `path_delay` is the time that a message of the handshake took, which is small and goes alone.
    /// Without it, the first message with frames is timed instead.
    pub(super) fn new(path_delay: Option<Duration>) -> Self {
        Self { limit: FIRST_LIMIT, path_delay, timing: None }
    }

    /// How many more may follow `depth` messages.
    #[inline]
    pub(super) fn room(&self, depth: u32) -> u32 {
        self.limit.saturating_sub(depth)
    }

    /// Whether it must be told of the ring's tail in every round.
    #[inline]
    pub(super) fn is_timing(&self) -> bool {
        self.timing.is_some()
    }

    /// Notes that a message has just gone below the ring, as the last of `depth` from `tail` on.
    #[inline]
    pub(super) fn note_post(&mut self, tail: u64, depth: u32, now: Instant) {
        // One that is alone waits for nothing, and so tells little.
        if self.timing.is_none() && (depth > 1 || self.limit == 1 || self.path_delay.is_none()) {
            self.timing = Some(Timing { tail, depth, since: now, round: Duration::ZERO });
        }
    }

    /// Notes how long the worker's last round took. It sees no completion within one, so the path must
    /// have enough to carry meanwhile.
    #[inline]
    pub(super) fn note_round(&mut self, round: Duration) {
        if let Some(timing) = &mut self.timing {
            timing.round = timing.round.max(round);
        }
    }

    #[inline]
    pub(super) fn note_tail(&mut self, tail: u64, now: Instant) {
        if let Some(timing) = self.timing.filter(|timing| tail > timing.tail) {
            let completed = u32::try_from(tail - timing.tail).unwrap_or(u32::MAX);
            self.learn(timing, completed.min(timing.depth), now - timing.since);
        }
    }

    fn learn(&mut self, Timing { depth, round, .. }: Timing, completed: u32, time: Duration) {
        let Some(path_delay) = self.path_delay else {
            *self = Self::new(Some(time));
            return;
        };
        // Only the last of them went down at the start of this time.
        let path_delay = if completed == depth { path_delay.min(time) } else { path_delay };
        self.path_delay = Some(path_delay);
        let allowed = 2 * (path_delay + round) + TARGET;
        let allowed = allowed.max(LONGEST_DELAYS.min(DELAYS * path_delay));
        let carried = u128::from(completed) * allowed.as_nanos() / time.as_nanos().max(1);
        let carried = u32::try_from(carried).unwrap_or(u32::MAX);
        // With two, the path has one to carry while the completion of the other is handled.
        self.limit = if time > allowed + VERY_LATE {
            carried.max(if time > 8 * allowed * completed { 1 } else { 2 })
        } else if completed < depth {
            return;
        } else if time > allowed {
            carried.max(self.limit / 2).max(2)
        } else {
            carried.clamp(depth + 1, 2 * depth).max(self.limit)
        };
        self.timing = None;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Keeps a ring of 128 full on a path with these microseconds for each message, and of delay.
    /// Gives the limit at the end.
    fn settle(flight: &mut Flight, each: u64, delay: u64) -> u32 {
        let (each, delay) = (Duration::from_micros(each), Duration::from_micros(delay));
        let (mut now, mut completions) = (Instant::now(), VecDeque::new());
        flight.timing = None;
        // The first message is small, and goes alone.
        flight.note_post(0, 1, now);
        flight.note_tail(1, now + delay);
        let mut is_free = now;
        for tail in 1..3000 {
            let depth = u32::try_from(completions.len()).unwrap();
            let more = flight.room(depth).min(128 - depth);
            for _ in 0..more {
                is_free = is_free.max(now) + each;
                completions.push_back(is_free + delay);
            }
            if more > 0 {
                flight.note_post(tail, depth + more, now);
            }
            now = completions.pop_front().unwrap();
            flight.note_tail(tail + 1, now);
        }
        flight.limit
    }

    #[test]
    fn the_limit_follows_the_rate_of_the_path_down_and_up_again() {
        let flight = &mut Flight::new(None);
        assert_eq!(settle(flight, 26_000, 20), 1);
        assert_eq!(settle(flight, 2000, 20), 2);
        assert!((19..=21).contains(&settle(flight, 52, 20)));
        assert!(settle(flight, 5, 20) >= 128);
    }

    #[test]
    fn a_slow_cpu_is_given_batches_unless_its_wire_is_slower_still() {
        // The times of Soft-RoCE in emulated guests on two hosts, and then of a wire of 20 Mbit/s.
        assert!((12..=16).contains(&settle(&mut Flight::new(None), 1100, 300)));
        assert!((7..=12).contains(&settle(&mut Flight::new(None), 2500, 1400)));
        assert_eq!(settle(&mut Flight::new(None), 26_000, 1400), 2);
    }

    #[test]
    fn a_long_path_is_kept_full() {
        // It holds 40 messages.
        assert!((41..=90).contains(&settle(&mut Flight::new(None), 500, 20_000)));
    }
}
