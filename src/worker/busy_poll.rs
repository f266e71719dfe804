//! Decides whether a worker that has run out of work spins or sleeps.
//!
//! A *gap* is the time from running out of work to having work again. Sleeping through a gap and
//! being woken costs tens of microseconds, which is most of a round trip. Spinning costs a core. So
//! by default a worker whose gaps are short tries spinning, and continues only if the traffic rate
//! then rises. The rate rises when programs wait for each other's answers, but not when they send
//! at a fixed rate.
//!
//! Checking whether the gaps become very short would be a worse test. A request and its answer may
//! each pass a worker on both hosts, and the gaps stay long until all four workers spin.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The longest gap that counts as short. It is also the longest automatic spin.
const SHORT_GAP: Duration = Duration::from_micros(400);
/// How many consecutive short gaps make one sample of the traffic rate.
const SAMPLE_GAPS: u32 = 32;
/// Spinning is worth its cost if it multiplies the rate by more than this.
const LEAST_GAIN: f64 = 1.125;
/// A gain that lasts for this many samples is not chance, so after it the worker soon tries
/// spinning again.
const BEYOND_CHANCE: u32 = 8;
/// After this many samples with spinning, the worker takes one without, in case the traffic has
/// changed.
const MOST_SPINNING_SAMPLES: u32 = 512;
/// The most samples without spinning between two unsuccessful trials.
const MOST_SLEEPING_SAMPLES: u32 = 32;
/// A round that moves this many bytes is part of a bulk transfer, which needs the CPU more than it
/// needs low latency.
const BULK_BYTES: usize = 32 << 10;

/// The `busy-poll` setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BusyPoll {
    /// The worker spins while spinning raises the traffic rate.
    #[default]
    Auto,
    /// The worker spins for this many microseconds after any work.
    #[serde(untagged)]
    Fixed(u32),
}

impl BusyPoll {
    /// How long a worker spins unconditionally.
    pub fn microseconds(self) -> u32 {
        if let Self::Fixed(microseconds) = self { microseconds } else { 0 }
    }
}

/// The traffic during a series of consecutive short gaps.
#[derive(Clone, Copy)]
struct Sample {
    since: Instant,
    gaps: u32,
    bytes: usize,
}

#[derive(Clone, Copy)]
enum Strategy {
    Sleep,
    /// The worker keeps spinning while the rate, in bytes a second, stays above `least_rate`.
    Spin {
        least_rate: f64,
    },
}

pub(super) struct BusyPoller {
    setting: BusyPoll,
    /// When the worker ran out of work, or `None` while it has work.
    idle_since: Option<Instant>,
    sample: Option<Sample>,
    strategy: Strategy,
    /// How many samples have been taken since the strategy last changed.
    samples: u32,
    /// How many samples to take without spinning before the next trial.
    backoff: u32,
}

impl BusyPoller {
    pub(super) fn new() -> Self {
        Self {
            setting: BusyPoll::Fixed(0),
            idle_since: None,
            sample: None,
            strategy: Strategy::Sleep,
            samples: 0,
            backoff: 1,
        }
    }

    pub(super) fn set(&mut self, setting: BusyPoll) {
        self.setting = setting;
    }

    /// Records a round that found work, and how many bytes it moved.
    #[inline]
    pub(super) fn note_work(&mut self, bytes: usize, now: Instant) {
        let gap = self.idle_since.take().map(|since| now - since);
        if bytes >= BULK_BYTES || gap.is_some_and(|gap| gap > SHORT_GAP) {
            self.sample = None;
            return self.stop_spinning();
        }
        let sample = self.sample.get_or_insert(Sample { since: now, gaps: 0, bytes: 0 });
        sample.gaps += u32::from(gap.is_some());
        if sample.gaps > SAMPLE_GAPS {
            let Sample { since, bytes: all, .. } = *sample;
            *sample = Sample { since: now, gaps: 1, bytes };
            self.evaluate_sample(all, now - since);
        } else {
            sample.bytes = sample.bytes.saturating_add(bytes);
        }
    }

    #[cold]
    #[expect(clippy::cast_precision_loss, reason = "a rate need not be exact")]
    fn evaluate_sample(&mut self, bytes: usize, time: Duration) {
        let rate = bytes as f64 / time.as_secs_f64();
        match self.strategy {
            Strategy::Sleep if self.samples + 1 < self.backoff => self.samples += 1,
            Strategy::Sleep => {
                self.strategy = Strategy::Spin { least_rate: rate * LEAST_GAIN };
                self.samples = 0;
            }
            Strategy::Spin { least_rate }
                if rate > least_rate && self.samples < MOST_SPINNING_SAMPLES =>
            {
                self.samples += 1;
            }
            Strategy::Spin { .. } => self.stop_spinning(),
        }
    }

    /// Stops spinning. The next trial comes later if this one brought no gain, and soon if the gain
    /// was clear.
    #[inline]
    fn stop_spinning(&mut self) {
        if let Strategy::Spin { .. } = self.strategy {
            self.backoff = match self.samples {
                0 => MOST_SLEEPING_SAMPLES.min(2 * self.backoff),
                1..BEYOND_CHANCE => self.backoff,
                _ => 1,
            };
            self.strategy = Strategy::Sleep;
            self.samples = 0;
        }
    }

    /// Records a round that found no work, and returns whether the worker should spin.
    #[inline]
    pub(super) fn should_spin(&mut self, now: Instant) -> bool {
        let idle = now - *self.idle_since.get_or_insert(now);
        match self.setting {
            BusyPoll::Auto => matches!(self.strategy, Strategy::Spin { .. }) && idle < SHORT_GAP,
            BusyPoll::Fixed(microseconds) => idle < Duration::from_micros(microseconds.into()),
        }
    }
}
