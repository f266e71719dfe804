//! Whether a worker that has run out of work spins or sleeps.
//!
//! A *gap* is the time from running out of work to having some again. To sleep through one and be woken
//! costs tens of microseconds, which is most of a round trip. To spin costs a core. So by default a
//! worker whose gaps are short tries spinning, and goes on only if more traffic then comes. That is so
//! when programs wait for each other's answers, and not when they send at a fixed rate.
//!
//! Whether the gaps become very short would be a worse test. A request and its answer may each pass a
//! worker on both hosts, and the gaps stay long until all four of those spin.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The longest gap that counts as short, and so the longest spin.
const SHORT_GAP: Duration = Duration::from_micros(400);
/// How many short gaps in a row give one rate.
const SAMPLE_GAPS: u32 = 32;
/// Spinning pays if it gives this many times the rate.
const LEAST_GAIN: f64 = 1.125;
/// A gain that lasts so many samples is no accident, and is soon tried for again.
const BEYOND_CHANCE: u32 = 8;
/// After this many samples it takes one without spinning, in case the traffic has changed.
const MOST_SPINNING_SAMPLES: u32 = 512;
/// The most samples that it takes without spinning, between tries that fail.
const MOST_SLEEPING_SAMPLES: u32 = 32;
/// A round that moves this much is part of a transfer, which needs the CPU more than a quick answer.
const BULK_BYTES: usize = 32 << 10;

/// The `busy-poll` setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BusyPoll {
    /// It spins while that pays.
    #[default]
    Auto,
    /// It spins for so many microseconds after any work.
    #[serde(untagged)]
    Fixed(u32),
}

impl BusyPoll {
    /// How long a worker spins whether or not that pays.
    pub fn microseconds(self) -> u32 {
        if let Self::Fixed(microseconds) = self { microseconds } else { 0 }
    }
}

/// The traffic of consecutive short gaps.
#[derive(Clone, Copy)]
struct Sample {
    since: Instant,
    gaps: u32,
    bytes: usize,
}

#[derive(Clone, Copy)]
enum Habit {
    Sleeps,
    /// It needs so many bytes a second to go on.
    Spins {
        least_rate: f64,
    },
}

pub(super) struct Polling {
    setting: BusyPoll,
    /// When it ran out of work, unless it has some.
    idle_since: Option<Instant>,
    sample: Option<Sample>,
    habit: Habit,
    /// How many samples it has taken in this habit.
    samples: u32,
    /// How many it takes before it tries spinning.
    patience: u32,
}

impl Polling {
    pub(super) fn new() -> Self {
        let (setting, habit) = (BusyPoll::Fixed(0), Habit::Sleeps);
        Self { setting, idle_since: None, sample: None, habit, samples: 0, patience: 1 }
    }

    pub(super) fn set(&mut self, setting: BusyPoll) {
        self.setting = setting;
    }

    /// Notes a round that has found work, and moved so many bytes.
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
            self.learn(all, now - since);
        } else {
            sample.bytes = sample.bytes.saturating_add(bytes);
        }
    }

    #[cold]
    #[expect(clippy::cast_precision_loss, reason = "a rate need not be exact")]
    fn learn(&mut self, bytes: usize, time: Duration) {
        let rate = bytes as f64 / time.as_secs_f64();
        match self.habit {
            Habit::Sleeps if self.samples + 1 < self.patience => self.samples += 1,
            Habit::Sleeps => {
                (self.habit, self.samples) = (Habit::Spins { least_rate: rate * LEAST_GAIN }, 0);
            }
            Habit::Spins { least_rate }
                if rate > least_rate && self.samples < MOST_SPINNING_SAMPLES =>
            {
                self.samples += 1;
            }
            Habit::Spins { .. } => self.stop_spinning(),
        }
    }

    /// Ends any spinning. The next try comes later if that has not paid, and soon if it clearly has.
    #[inline]
    fn stop_spinning(&mut self) {
        if let Habit::Spins { .. } = self.habit {
            self.patience = match self.samples {
                0 => MOST_SLEEPING_SAMPLES.min(2 * self.patience),
                1..BEYOND_CHANCE => self.patience,
                _ => 1,
            };
            (self.habit, self.samples) = (Habit::Sleeps, 0);
        }
    }

    /// Notes a round that has found none, and says whether to spin.
    #[inline]
    pub(super) fn spins(&mut self, now: Instant) -> bool {
        let idle = now - *self.idle_since.get_or_insert(now);
        match self.setting {
            BusyPoll::Auto => matches!(self.habit, Habit::Spins { .. }) && idle < SHORT_GAP,
            BusyPoll::Fixed(microseconds) => idle < Duration::from_micros(microseconds.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Rig {
        polling: Polling,
        now: Instant,
        /// What each round moves.
        bytes: usize,
    }

    impl Rig {
        fn new(setting: BusyPoll) -> Self {
            let mut polling = Polling::new();
            polling.set(setting);
            Self { polling, now: Instant::now(), bytes: 100 }
        }

        /// Has work come after so many microseconds, and gives those that it has spun for.
        fn gap(&mut self, gap: u64) -> usize {
            let spins = |&it: &u64| self.polling.spins(self.now + Duration::from_micros(it));
            let spun = (0..gap).take_while(spins).count();
            self.now += Duration::from_micros(gap);
            self.polling.note_work(self.bytes, self.now);
            spun
        }

        /// In how many of these gaps it spins, if their length depends on that.
        fn spins_in(&mut self, gaps: usize, asleep: u64, spinning: u64) -> usize {
            let spins = |_: &usize| {
                let gap = if self.polling.spins(self.now) { spinning } else { asleep };
                self.gap(gap) > 0
            };
            (0..gaps).filter(spins).count()
        }
    }

    #[test]
    fn it_spins_while_that_brings_answers_sooner_and_stops_at_a_long_gap() {
        // The other workers of the round trip are still asleep, so the gain is small.
        let mut rig = Rig::new(BusyPoll::Auto);
        assert_eq!(rig.spins_in(33, 270, 220), 0);
        assert_eq!(rig.spins_in(1000, 270, 220), 1000);
        assert_eq!([rig.gap(5000), rig.gap(30)], [400, 0]);
    }

    #[test]
    fn it_does_not_spin_for_the_answers_to_a_thousand_requests_a_second() {
        let mut rig = Rig::new(BusyPoll::Auto);
        assert!([50, 950].repeat(100).into_iter().all(|gap| rig.gap(gap) == 0));
    }

    #[test]
    fn traffic_that_keeps_its_pace_gets_a_try_now_and_then() {
        for gap in [30, 300] {
            let mut rig = Rig::new(BusyPoll::Auto);
            rig.spins_in(2000, gap, gap);
            assert_eq!(rig.spins_in(3 * 33 * 32, gap, gap), 3 * 32);
        }
    }

    #[test]
    fn traffic_that_comes_at_random_seldom_seems_to_gain() {
        let (mut rig, mut random) = (Rig::new(BusyPoll::Auto), fastrand::Rng::with_seed(1));
        let spins = (0..1_000_000).filter(|_| rig.gap(random.u64(1..=20).pow(3) / 100 + 1) > 0);
        let spins = spins.count();
        assert!(spins < 100_000, "{spins}");
    }

    #[test]
    fn once_spinning_has_paid_it_is_soon_tried_again() {
        let mut rig = Rig::new(BusyPoll::Auto);
        rig.spins_in(5000, 270, 270);
        assert!(rig.spins_in(2000, 270, 60) >= 2000 - 33 * 32);
        rig.gap(5000);
        assert_eq!(rig.spins_in(100, 270, 60), 100 - 33);
    }

    #[test]
    fn it_notices_when_answers_give_way_to_a_faster_pace() {
        let mut rig = Rig::new(BusyPoll::Auto);
        rig.spins_in(1000, 270, 60);
        rig.spins_in(20_000, 60, 60);
        assert!(rig.spins_in(1000, 60, 60) <= 32);
    }

    #[test]
    fn it_does_not_spin_in_a_bulk_transfer() {
        let mut rig = Rig { bytes: 65_000, ..Rig::new(BusyPoll::Auto) };
        assert_eq!(rig.spins_in(100, 270, 60), 0);
    }

    #[test]
    fn a_number_is_the_spin_after_any_work() {
        let mut rig = Rig::new(BusyPoll::Fixed(200));
        assert_eq!([rig.gap(5000), rig.gap(30)], [200, 30]);
        assert_eq!(Rig::new(BusyPoll::Fixed(0)).spins_in(100, 270, 60), 0);
    }
}
