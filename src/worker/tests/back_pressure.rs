//! When a full ring pauses the worker, and for how long.

use std::time::{Duration, Instant};

use super::rig::{Qp, Rig};
use crate::rail::PeerId;
use crate::worker::Loss;
use crate::worker::tx::back_pressure::{BURST, MAX_PAUSE, PauseBudget, SHARE};

#[test]
fn back_pressure_loses_nothing_of_a_burst_that_overfills_a_ring() {
    let mut rig = Rig::new(2);
    rig.offer(&[1; 100]);
    let mut sent = 0;
    for _ in 0..50 {
        rig.run();
        rig.now += Duration::from_millis(1);
        sent += rig.complete();
    }
    assert_eq!(rig.dropped(Loss::RingFull), 0, "a full ring dropped what it could have waited for");
    assert_eq!(sent, 100);
}

#[test]
fn back_pressure_ends_after_100_ms_and_begins_again_once_the_ring_has_moved() {
    let mut rig = Rig::new(2);
    rig.offer(&[1; 10]);
    let state = |rig: &mut Rig| {
        rig.run();
        (rig.unread(), rig.dropped(Loss::RingFull))
    };
    rig.wait(Duration::from_millis(99));
    assert_eq!(state(&mut rig), (7, 0));
    rig.wait(Duration::from_millis(1));
    assert_eq!(state(&mut rig), (0, 8));
    rig.offer(&[1]);
    assert_eq!(state(&mut rig), (0, 9));

    rig.complete_all();
    rig.offer(&[1; 10]);
    assert_eq!(state(&mut rig), (7, 9));
}

#[test]
fn back_pressure_bridges_a_change_of_ring_and_ends_if_no_new_ring_comes() {
    for does_come in [true, false] {
        let mut rig = Rig::new(128);
        rig.run();
        rig.destroy(1, rig.rings[1]);
        rig.offer(&[1; 100]);
        rig.run();
        assert_eq!((rig.unread(), rig.dropped(Loss::WaitFull)), (67, 0));
        if does_come {
            rig.connect(1, rig.keeper.open(Qp, 128).unwrap());
        } else {
            rig.now += MAX_PAUSE;
        }
        rig.run();
        assert_eq!(rig.unread(), 0);
        // The 32 packets that waited in the backlog fill four messages.
        let expected = if does_come { (4 + 68, 0) } else { (0, 68) };
        assert_eq!((rig.complete_all(), rig.dropped(Loss::WaitFull)), expected);
    }
}

#[test]
fn a_single_peer_may_pause_the_worker_for_100_ms_before_the_device_must_be_emptied() {
    let (mut budget, mut now) = (PauseBudget::default(), Instant::now());
    for tenths_left in (1..=10).rev() {
        budget.note_destination(PeerId(1), now);
        assert_eq!(budget.allowance(now), MAX_PAUSE * tenths_left / 10);
        now += MAX_PAUSE / 10;
        budget.spend(now);
    }
    assert_eq!(budget.allowance(now), Duration::ZERO);
    budget.note_device_empty();
    assert_eq!(budget.allowance(now), MAX_PAUSE);
}

#[test]
fn with_another_peer_active_pauses_take_a_bounded_share() {
    let (mut budget, start) = (PauseBudget::default(), Instant::now());
    let (mut now, mut paused) = (start, Duration::ZERO);
    for _ in 0..10_000 {
        budget.note_destination(PeerId(1), now);
        budget.note_destination(PeerId(2), now);
        let pause = budget.allowance(now);
        paused += pause;
        now += pause;
        budget.spend(now);
        now += Duration::from_micros(100);
    }
    assert!(paused > BURST && paused <= BURST + (now - start) / SHARE, "{paused:?}");
}
