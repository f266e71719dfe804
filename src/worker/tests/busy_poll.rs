//! When an idle worker spins.

use std::time::{Duration, Instant};

use crate::worker::busy_poll::{BusyPoll, BusyPoller};

struct PollerRig {
    busy_poller: BusyPoller,
    now: Instant,
    /// How many bytes each round moves.
    bytes: usize,
}

impl PollerRig {
    fn new(setting: BusyPoll) -> Self {
        let mut busy_poller = BusyPoller::new();
        busy_poller.set(setting);
        Self { busy_poller, now: Instant::now(), bytes: 100 }
    }

    /// Lets work arrive after `gap` microseconds, and returns for how many of them the worker spun.
    fn gap(&mut self, gap: u64) -> usize {
        let spins = |&it: &u64| self.busy_poller.should_spin(self.now + Duration::from_micros(it));
        let spun = (0..gap).take_while(spins).count();
        self.now += Duration::from_micros(gap);
        self.busy_poller.note_work(self.bytes, self.now);
        spun
    }

    /// Returns in how many of these gaps the worker spins. A gap lasts `spinning` microseconds if
    /// it does, and `asleep` if not.
    fn spins_in(&mut self, gaps: usize, asleep: u64, spinning: u64) -> usize {
        let spins = |_: &usize| {
            let gap = if self.busy_poller.should_spin(self.now) { spinning } else { asleep };
            self.gap(gap) > 0
        };
        (0..gaps).filter(spins).count()
    }
}

#[test]
fn it_spins_while_that_brings_answers_sooner_and_stops_at_a_long_gap() {
    // The other workers of the round trip are still asleep, so the gain is small.
    let mut rig = PollerRig::new(BusyPoll::Auto);
    assert_eq!(rig.spins_in(33, 270, 220), 0);
    assert_eq!(rig.spins_in(1000, 270, 220), 1000);
    assert_eq!([rig.gap(5000), rig.gap(30)], [400, 0]);
}

#[test]
fn it_does_not_spin_for_the_answers_to_a_thousand_requests_a_second() {
    let mut rig = PollerRig::new(BusyPoll::Auto);
    assert!([50, 950].repeat(100).into_iter().all(|gap| rig.gap(gap) == 0));
}

#[test]
fn fixed_rate_traffic_gets_only_occasional_trials_of_spinning() {
    for gap in [30, 300] {
        let mut rig = PollerRig::new(BusyPoll::Auto);
        rig.spins_in(2000, gap, gap);
        assert_eq!(rig.spins_in(3 * 33 * 32, gap, gap), 3 * 32);
    }
}

#[test]
fn random_traffic_seldom_makes_the_worker_spin() {
    let (mut rig, mut random) = (PollerRig::new(BusyPoll::Auto), fastrand::Rng::with_seed(1));
    let spins = (0..1_000_000).filter(|_| rig.gap(random.u64(1..=20).pow(3) / 100 + 1) > 0);
    let spins = spins.count();
    assert!(spins < 100_000, "{spins}");
}

#[test]
fn spinning_that_raised_the_rate_is_soon_tried_again() {
    let mut rig = PollerRig::new(BusyPoll::Auto);
    rig.spins_in(5000, 270, 270);
    assert!(rig.spins_in(2000, 270, 60) >= 2000 - 33 * 32);
    rig.gap(5000);
    assert_eq!(rig.spins_in(100, 270, 60), 100 - 33);
}

#[test]
fn spinning_stops_when_requests_and_answers_turn_into_fixed_rate_traffic() {
    let mut rig = PollerRig::new(BusyPoll::Auto);
    rig.spins_in(1000, 270, 60);
    rig.spins_in(20_000, 60, 60);
    assert!(rig.spins_in(1000, 60, 60) <= 32);
}

#[test]
fn it_does_not_spin_in_a_bulk_transfer() {
    let mut rig = PollerRig { bytes: 65_000, ..PollerRig::new(BusyPoll::Auto) };
    assert_eq!(rig.spins_in(100, 270, 60), 0);
}

#[test]
fn a_fixed_setting_spins_that_long_after_any_work() {
    let mut rig = PollerRig::new(BusyPoll::Fixed(200));
    assert_eq!([rig.gap(5000), rig.gap(30)], [200, 30]);
    assert_eq!(PollerRig::new(BusyPoll::Fixed(0)).spins_in(100, 270, 60), 0);
}
