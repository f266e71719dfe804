//! What a ring's acknowledgements show of its path: the round-trip time, the rate, and how many bytes
//! should be in flight.
//!
//! Nothing can overtake a message that is in flight. So the limit is what the path carries in a short
//! time, and the rest waits in the lane's queue.

use std::time::Duration;

use crate::wire::BUFFER_SIZE;

/// How long a message may wait in flight, beyond twice the path's own delay.
const TARGET: Duration = Duration::from_millis(2);
/// The most that is added to that for slow hosts. Their answers come late or irregularly, and they work
/// through a long batch of messages much faster than through several short ones.
const MOST_HEADROOM: Duration = Duration::from_millis(20);
/// The least time after which a request counts as late.
pub const LEAST_PATIENCE: Duration = Duration::from_millis(10);
/// Fewer bytes than this say nothing about a path's rate. The limit is never lower.
const SMALL_FLIGHT: u64 = 16 << 10;
const MESSAGE: u64 = BUFFER_SIZE as u64;
const FIRST_LIMIT: u64 = 2 * MESSAGE;

/// What one acknowledgement measures.
#[derive(Clone, Copy)]
pub struct Sample {
    /// The time from the request to its answer.
    pub round_trip: Duration,
    /// The bytes that were in flight when the request was sent, including its own.
    pub bytes: u64,
    /// The time in which those bytes were acknowledged.
    pub interval: Duration,
}

pub struct Estimate {
    /// The round-trip time of a small message that waits for no other.
    delay: Duration,
    /// The smoothed round-trip time of all requests, and its mean deviation.
    round_trip: Duration,
    deviation: Duration,
    /// By how much answers come later than the delay and the rate explain.
    jitter: Duration,
    has_sample: bool,
    /// In bytes a second. It is 0 until enough has been sent to measure it.
    rate: u64,
    limit: u64,
}

impl Estimate {
    /// Starts from the round-trip time of the handshake. That includes the handshake's own work, so
    /// the first sample replaces it.
    pub fn new(handshake: Duration) -> Self {
        Self {
            delay: handshake,
            round_trip: handshake,
            deviation: handshake / 2,
            jitter: Duration::ZERO,
            has_sample: false,
            rate: 0,
            limit: FIRST_LIMIT,
        }
    }

    /// Another message may be sent while fewer bytes than this are in flight.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn rate(&self) -> u64 {
        self.rate
    }

    #[inline]
    pub fn jitter(&self) -> Duration {
        self.jitter
    }

    pub fn round_trip(&self) -> Duration {
        self.round_trip
    }

    /// How long it should take until this many bytes are acknowledged. A path whose rate is unknown
    /// is taken to be fast, so that it gets measured.
    #[inline]
    pub fn time_for(&self, bytes: u64) -> Duration {
        let nanos = bytes.saturating_mul(1_000_000_000).checked_div(self.rate).unwrap_or(0);
        self.delay + Duration::from_nanos(nanos)
    }

    /// How long a request that follows this many bytes may go unanswered before the path is late.
    pub fn patience(&self, bytes: u64) -> Duration {
        let usual = self.round_trip.max(self.time_for(bytes));
        LEAST_PATIENCE.max(2 * usual + 4 * self.deviation)
    }

    /// Starts again from a small limit, after the path has held a request up for this long. The
    /// patience grows by half at most, which is enough to learn of a path that is merely slow.
    pub fn restart(&mut self, held_up: Duration) {
        self.deviation += held_up.min(self.patience(0)) / 8;
        self.limit = self.limit.min(FIRST_LIMIT);
    }

    /// Updates the times, the rate and the limit on bytes in flight from one reply.
    pub fn learn(&mut self, sample: Sample) {
        self.learn_times(sample);
        let Sample { round_trip, bytes, interval } = sample;
        let needed = 2 * self.delay + TARGET;
        let allowed = needed + MOST_HEADROOM.min(4 * self.jitter + 8 * self.delay);
        let carried_in = |time: Duration| {
            let bytes = u128::from(bytes) * time.as_nanos() / interval.as_nanos().max(1000);
            u64::try_from(bytes).unwrap_or(u64::MAX)
        };
        // With one more message, the path has one to carry while the other is acknowledged. That is not
        // worth its delay on a path that takes several times `needed` for a message. The headroom does not
        // count here, because on such a path the other queues' messages alone make the answers irregular.
        let target = carried_in(allowed).saturating_add(MESSAGE.min(carried_in(3 * needed)));
        let has_queued = bytes >= 2 * SMALL_FLIGHT && round_trip > 2 * allowed;
        // If the path was not full, the lane had too little to send, and the path may be faster than it seems.
        let was_full = has_queued || 2 * bytes >= self.limit;
        if target > self.limit {
            self.limit = self.limit.max(target.min(2 * bytes));
        } else if was_full {
            let step = (self.limit - target) / if has_queued { 2 } else { 4 };
            self.limit = (self.limit - step).max(SMALL_FLIGHT);
        }
        if was_full {
            self.learn_rate(bytes, interval);
        } else if bytes >= SMALL_FLIGHT {
            // A flight on an empty path has also waited for the path's delay.
            self.learn_rate(bytes, interval.saturating_sub(self.delay));
        }
    }

    /// Averages the time for a byte, and not the rate. A shaper lets a burst through at once, and a
    /// few such samples would make an average of rates many times too high. One sample counts as at
    /// most four times slower than the estimate, because a lost packet may have held it up.
    fn learn_rate(&mut self, bytes: u64, time: Duration) {
        let new = u128::from(bytes) * 1_000_000_000 / time.as_nanos().max(1000);
        let (old, new) = (u128::from(self.rate), new.max((self.rate / 4).max(1).into()));
        let rate = if old == 0 { new } else { 4 * old * new / (3 * new + old) };
        self.rate = u64::try_from(rate).unwrap_or(u64::MAX);
    }

    fn learn_times(&mut self, Sample { round_trip, bytes, .. }: Sample) {
        self.delay = self.delay.min(round_trip);
        // Until the rate is known, it would explain the time of a large flight.
        if self.rate > 0 || bytes < SMALL_FLIGHT {
            self.jitter = (7 * self.jitter + round_trip.saturating_sub(self.time_for(bytes))) / 8;
        }
        // This follows a route that has become longer.
        if bytes < SMALL_FLIGHT / 4 {
            self.delay += round_trip.saturating_sub(self.delay) / 8;
        }
        if std::mem::replace(&mut self.has_sample, true) {
            self.deviation = (3 * self.deviation + self.round_trip.abs_diff(round_trip)) / 4;
            self.round_trip = (7 * self.round_trip + round_trip) / 8;
        } else {
            (self.round_trip, self.deviation) = (round_trip, round_trip / 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Keeps a path full whose messages take `each` microseconds, after a delay of `delay`. Returns
    /// how many messages are in flight at the end, and the share of the last half that it was in use.
    fn settle(estimate: &mut Estimate, each: u64, delay: u64) -> (usize, f64) {
        const MESSAGES: u32 = 2000;
        let (each, delay) = (Duration::from_micros(each), Duration::from_micros(delay));
        let (mut now, mut free_at, mut halfway) = Default::default();
        let mut flight = VecDeque::new();
        for index in 0..MESSAGES {
            while (flight.len() as u64 * MESSAGE) < estimate.limit() && flight.len() < 128 {
                free_at = Duration::max(free_at, now) + each;
                flight.push_back((now, free_at + delay, (flight.len() as u64 + 1) * MESSAGE));
            }
            let (sent, answered, bytes) = flight.pop_front().unwrap();
            now = answered;
            let round_trip = now.saturating_sub(sent);
            estimate.learn(Sample { round_trip, bytes, interval: round_trip });
            if index == MESSAGES / 2 - 1 {
                halfway = now;
            }
        }
        (flight.len() + 1, (each * MESSAGES / 2).div_duration_f64(now.saturating_sub(halfway)))
    }

    #[test]
    fn the_limit_keeps_a_path_full_with_a_short_queue_as_its_rate_changes() {
        let estimate = &mut Estimate::new(Duration::from_micros(40));
        for (each, expected) in
            [(26_000, 1..=1), (5000, 2..=2), (52, 45..=52), (5, 128..=128), (5000, 2..=2)]
        {
            let (in_flight, use_of_path) = settle(estimate, each, 40);
            assert!(
                expected.contains(&in_flight) && use_of_path > 0.99,
                "{each}: {in_flight}, {use_of_path}"
            );
            let rate = MESSAGE * 1_000_000 / each;
            assert!(estimate.rate().abs_diff(rate) < rate / 20, "{each}: {}", estimate.rate());
        }
    }

    #[test]
    fn irregular_answers_do_not_put_a_second_message_on_a_slow_path() {
        let mut estimate = Estimate::new(Duration::from_micros(100));
        // Two queues share 20 Mbit/s, so that a message waits for none, one or two of the other's.
        for millis in [26, 78, 52].repeat(20) {
            let round_trip = Duration::from_millis(millis);
            estimate.learn(Sample { round_trip, bytes: MESSAGE, interval: round_trip });
        }
        assert!(estimate.limit() < MESSAGE, "a ping would wait behind {} bytes", estimate.limit());
    }

    #[test]
    fn the_bursts_that_a_shaper_lets_through_do_not_hide_its_rate() {
        let mut estimate = Estimate::new(Duration::from_micros(100));
        // At 25 MB/s, with a burst of one message.
        for (messages, micros) in [(1, 150), (3, 5400), (4, 8000)].repeat(10) {
            let round_trip = Duration::from_micros(micros);
            estimate.learn(Sample { round_trip, bytes: messages * MESSAGE, interval: round_trip });
        }
        assert!((25_000_000..60_000_000).contains(&estimate.rate()), "{}", estimate.rate());
    }

    #[test]
    fn a_long_path_is_kept_full() {
        // It holds 40 messages.
        let (in_flight, use_of_path) =
            settle(&mut Estimate::new(Duration::from_millis(20)), 500, 20_000);
        assert!(
            (41..=128).contains(&in_flight) && use_of_path > 0.99,
            "{in_flight}, {use_of_path}"
        );
    }
}
