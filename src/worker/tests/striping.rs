//! A lane with several rings: which ring gets a message, and when a message is retransmitted.

use std::time::Duration;

use super::rig::{Mock, PEER_TIMEOUT, PEERS, Qp, Rig};
use crate::rail::{Fault, PeerId};
use crate::ring::RingId;
use crate::wire::{Goodbye, count_frames};
use crate::worker::{Loss, Order, Report, SendBuffers, Shortage};

const PEER: PeerId = PeerId(1);

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Gives peer 1 another ring.
fn add_ring(rig: &mut Rig, rank: u8) -> RingId {
    let id = rig.keeper.open(Qp, 128).unwrap();
    rig.connect_with_rank(1, id, rank);
    id
}

/// A rig whose peer 1 has two rings of the same rank. The lane prefers the first.
fn with_two_rings() -> (Rig, [RingId; 2]) {
    let mut rig = Rig::new(128);
    rig.send(&[1]);
    rig.complete_all();
    rig.wait(millis(5));
    let rings = [rig.ring(1), add_ring(&mut rig, 0)];
    (rig, rings)
}

/// A rig whose peer 1 has lost its only ring, with one message unacknowledged.
fn with_a_dead_ring() -> Rig {
    let mut rig = Rig::new(128);
    rig.send(&[1]);
    rig.destroy(1, rig.ring(1));
    rig
}

fn cut(rig: &Rig, id: RingId) {
    rig.mock.0.borrow_mut().cut.insert(id.index());
}

fn mend(rig: &mut Rig) {
    rig.mock.0.borrow_mut().cut.clear();
    rig.complete_all();
}

fn numbers_on(rig: &Rig, id: RingId) -> Vec<u64> {
    rig.in_transit(id).iter().map(|trailer| trailer.sequence).collect()
}

fn retransmissions(rig: &Rig) -> u64 {
    rig.worker.counters().replayed.get()
}

fn buffers_in_use(rig: &mut Rig) -> u64 {
    rig.run();
    u64::from(SendBuffers::count(128)) - rig.worker.counters().tx_free.get()
}

/// The faults of the rings that have been killed since the last call.
fn kills(rig: &Rig) -> Vec<Option<Fault>> {
    let fault = |report: Report<Mock>| {
        if let Report::Killed(_, fault) = report { Some(fault) } else { None }
    };
    rig.reports().into_iter().filter_map(fault).collect()
}

#[test]
fn a_buffer_is_free_only_once_its_send_has_completed_and_its_message_is_acknowledged() {
    let mut rig = Rig::new(128);
    rig.mock.0.borrow_mut().completes_at_once = true;
    rig.send(&[1]);
    assert_eq!(buffers_in_use(&mut rig), 1, "a completion counted as delivery");
    rig.complete();
    rig.wait(millis(5));
    assert_eq!(buffers_in_use(&mut rig), 0);

    let (mut rig, [first, _]) = with_two_rings();
    cut(&rig, first);
    rig.send(&[1]);
    rig.wait(millis(50));
    rig.complete_all();
    rig.wait(millis(5));
    assert_eq!(rig.in_transit(first).len(), 1);
    assert!(buffers_in_use(&mut rig) > 0, "an acknowledgement freed a buffer that is still posted");
    mend(&mut rig);
    assert_eq!(buffers_in_use(&mut rig), 0);
}

#[test]
fn a_lane_with_one_path_asks_for_few_replies_and_for_no_other_ring() {
    let mut rig = Rig::new(128);
    rig.order(Order::SeveralPaths(PEER, false));
    let mut requests = 0;
    for _ in 0..100 {
        rig.offer_small_packet(1);
        rig.wait(millis(5));
        requests += rig.in_transit(rig.ring(1)).iter().filter(|it| it.wants_reply).count();
        rig.complete();
    }
    assert!((9..=10).contains(&requests) && rig.reports().is_empty(), "{requests}");
}

#[test]
fn a_lane_stays_on_one_ring_while_that_is_enough_and_uses_the_other_when_it_is_full() {
    let (mut rig, [first, second]) = with_two_rings();
    rig.send(&[1; 8]);
    assert_eq!((rig.in_transit(first).len(), rig.in_transit(second).len()), (8, 0));
    rig.send(&[1; 40]);
    assert_eq!((rig.in_transit(first).len(), rig.in_transit(second).len()), (17, 17));
}

#[test]
fn a_lane_moves_to_a_ring_whose_round_trips_are_much_shorter() {
    let (mut rig, [first, second]) = with_two_rings();
    rig.offer_small_packet(1);
    rig.wait(millis(8));
    rig.complete_all();
    rig.send(&[1]);
    assert_eq!((rig.in_transit(first).len(), rig.in_transit(second).len()), (0, 1));
}

#[test]
fn messages_overtake_each_other_only_within_the_receivers_window() {
    let (mut rig, [first, second]) = with_two_rings();
    rig.mock.0.borrow_mut().window = Some(20 * 8100);
    rig.wait(Duration::from_secs(1));
    rig.send(&[1]);
    rig.complete_all();
    rig.send(&[1; 40]);
    assert_eq!((rig.in_transit(first).len(), rig.in_transit(second).len()), (17, 3));

    let mut rig = Rig::new(128);
    rig.mock.0.borrow_mut().window = Some(0);
    rig.warm_up(1);
    assert_eq!(rig.send(&[1; 40]), 40, "one ring needs no window");
}

#[test]
fn a_late_ring_asks_for_another_and_only_its_missing_messages_are_retransmitted_there() {
    let mut rig = Rig::new(128);
    let first = rig.ring(1);
    rig.send(&[1; 3]);
    rig.complete_all();
    rig.wait(millis(10));
    cut(&rig, first);
    rig.send(&[1; 2]);
    rig.wait(millis(20));
    assert!(matches!(rig.reports()[..], [Report::MoreRingsWanted(PEER, Shortage::Late)]));
    let second = add_ring(&mut rig, 0);
    rig.wait(millis(5));
    assert_eq!(numbers_on(&rig, second), [3, 4]);
    assert!(rig.in_transit(second).iter().all(|trailer| trailer.is_retransmission));
    rig.complete_all();

    rig.wait(Duration::from_secs(1));
    assert!(matches!(rig.reports()[..], [Report::Silence(PEER, id, true)] if id == first));
    mend(&mut rig);
    assert!(matches!(rig.reports()[..], [Report::Silence(PEER, id, false)] if id == first));
    assert_eq!(retransmissions(&rig), 2);
}

#[test]
fn a_receiver_that_resumes_has_time_to_answer_on_each_ring_before_any_is_silent() {
    let (mut rig, [first, second]) = with_two_rings();
    cut(&rig, first);
    cut(&rig, second);
    rig.send(&[1]);
    rig.wait(Duration::from_secs(1));
    rig.mock.0.borrow_mut().cut.remove(&second.index());
    rig.complete_all();
    rig.wait(millis(50));
    assert!(retransmissions(&rig) > 0);
    let is_silence = |report: &Report<Mock>| matches!(report, Report::Silence(..));
    assert!(!rig.reports().iter().any(is_silence), "a slow path was declared failed");
}

#[test]
fn a_late_lane_repeats_its_request_often_at_first_and_seldom_later() {
    let mut rig = Rig::new(128);
    cut(&rig, rig.ring(1));
    rig.send(&[1]);
    let mut requests_in = |time| {
        rig.wait(time);
        let is_request = |it: &&Report<Mock>| matches!(it, Report::MoreRingsWanted(PEER, _));
        rig.reports().iter().filter(is_request).count()
    };
    requests_in(millis(200));
    for _ in 0..3 {
        assert!(requests_in(millis(100)) > 0, "a request that was refused is not repeated");
    }
    requests_in(millis(1500));
    assert_eq!(requests_in(millis(1000)), 2);
}

#[test]
fn a_packet_for_a_ring_that_became_late_while_idle_asks_for_another_ring_at_once() {
    let mut rig = Rig::new(128);
    cut(&rig, rig.ring(1));
    rig.wait(Duration::from_secs(6));
    assert!(rig.reports().is_empty());
    rig.send(&[1]);
    rig.wait(millis(1));
    assert!(matches!(rig.reports()[..], [Report::MoreRingsWanted(PEER, _)]));
}

#[test]
fn lanes_that_are_stuck_on_a_failed_path_leave_buffers_for_their_recovery() {
    let mut rig = Rig::new(8);
    for &ring in &rig.rings {
        cut(&rig, ring);
    }
    rig.send(&(0..PEERS).collect::<Vec<_>>());
    let second = add_ring(&mut rig, 0);
    rig.wait(millis(50));
    assert_eq!(numbers_on(&rig, second), [0]);
}

#[test]
fn retransmissions_leave_buffers_for_other_lanes_and_still_finish() {
    let mut rig = Rig::new(8);
    cut(&rig, rig.ring(1));
    rig.send(&[1; 8]);
    rig.wait(millis(20));
    let second = add_ring(&mut rig, 0);
    rig.wait(millis(5));
    assert!(!numbers_on(&rig, second).is_empty());
    rig.send(&[2]);
    assert_eq!(numbers_on(&rig, rig.ring(2)), [0], "retransmissions took the whole pool");
    rig.complete_all();
    assert_eq!(retransmissions(&rig), 8);
}

#[test]
fn a_slow_answer_does_not_postpone_the_next_timeout() {
    let mut rig = Rig::new(128);
    for _ in 0..3 {
        rig.send(&[1; 16]);
        rig.wait(millis(4500));
        rig.complete_all();
    }
    rig.send(&[1]);
    rig.wait(PEER_TIMEOUT + millis(10));
    assert!(matches!(kills(&rig)[..], [Some(Fault::Stalled)]));
}

#[test]
fn a_receiver_that_has_stopped_causes_no_retransmission_and_loses_no_ring() {
    let (mut rig, rings) = with_two_rings();
    for ring in rings {
        cut(&rig, ring);
    }
    rig.send(&[1; 8]);
    rig.wait(Duration::from_secs(2));
    mend(&mut rig);
    rig.wait(Duration::from_secs(1));
    assert!(kills(&rig).is_empty());
    assert_eq!((retransmissions(&rig), buffers_in_use(&mut rig)), (0, 0));
}

#[test]
fn a_message_is_never_sent_twice_on_one_ring() {
    let (mut rig, [first, second]) = with_two_rings();
    cut(&rig, first);
    rig.send(&[1]);
    rig.wait(millis(50));
    rig.destroy(1, second);
    rig.wait(Duration::from_secs(1));
    assert_eq!((numbers_on(&rig, first), retransmissions(&rig)), (vec![1], 1));
}

#[test]
fn a_ring_that_was_abandoned_rests_and_longer_each_time() {
    let (mut rig, [first, _]) = with_two_rings();
    let rests = [(); 3].map(|()| {
        cut(&rig, first);
        rig.send(&[1]);
        rig.wait(millis(50));
        rig.complete_all();
        rig.wait(millis(50));
        mend(&mut rig);
        // The second ring takes 6 ms for each round trip, so the first is used as soon as it may be.
        let is_used = |_: &u32| {
            rig.offer_small_packet(1);
            rig.wait(millis(6));
            let is_used = !rig.in_transit(first).is_empty();
            rig.complete_all();
            is_used
        };
        let rest = (0..200).find(is_used).expect("the ring is never used again");
        for _ in 0..50 {
            rig.wait(millis(6));
            rig.offer_small_packet(1);
            rig.complete_all();
        }
        rest
    });
    assert!(rests[0] >= 10 && rests[2] > 3 * rests[0], "{rests:?}");
}

#[test]
fn a_ring_of_a_worse_rank_is_used_only_while_the_other_is_abandoned() {
    let mut rig = Rig::new(128);
    let (first, standby) = (rig.ring(1), add_ring(&mut rig, 4));
    cut(&rig, first);
    rig.send(&[1; 40]);
    rig.wait(millis(100));
    assert!(rig.in_transit(standby).is_empty());
    rig.wait(millis(100));
    assert_eq!(rig.complete_all(), 40);
    mend(&mut rig);
    rig.send(&[1]);
    assert_eq!(numbers_on(&rig, first), [40]);
}

#[test]
fn a_dead_rings_messages_wait_for_the_next_ring_without_their_buffers() {
    let mut rig = Rig::new(128);
    rig.send(&[1; 3]);
    rig.destroy(1, rig.ring(1));
    assert_eq!(buffers_in_use(&mut rig), 0);
    assert!(matches!(rig.reports()[..], [Report::RingWanted(PEER)]));
    let next = add_ring(&mut rig, 0);
    assert_eq!(numbers_on(&rig, next), [0, 1, 2]);
    assert_eq!(rig.messages()[0].len(), 4 + 24 + 8028);
}

#[test]
fn a_lane_whose_ring_has_died_buffers_as_much_as_one_whose_ring_is_late() {
    let mut rig = with_a_dead_ring();
    rig.send(&[1; 100]);
    rig.wait(millis(300));
    assert_eq!(rig.dropped(Loss::WaitFull), 0, "only the backlog took packets");
    add_ring(&mut rig, 0);
    rig.run();
    rig.complete_all();
    let sent: u64 = rig.messages().iter().map(|message| count_frames(&message[4..])).sum();
    assert_eq!(sent, 101);
}

#[test]
fn a_pause_outlasts_the_end_of_an_outage() {
    let mut rig = with_a_dead_ring();
    for _ in 0..2 {
        rig.send(&[1]);
        rig.wait(millis(150));
    }
    rig.offer(&[1; 2000]);
    rig.run();
    add_ring(&mut rig, 0);
    rig.run();
    assert!(rig.unread() > 0, "the outage made the queue standing");
    rig.complete_all();
    assert_eq!((rig.unread(), rig.dropped(Loss::RingFull), rig.dropped(Loss::WaitFull)), (0, 0, 0));
}

#[test]
fn frames_that_were_queued_during_an_outage_move_with_the_backlog() {
    let mut rig = with_a_dead_ring();
    rig.send(&[1; 3]);
    rig.order(Order::MoveBacklog { from: PEER, to: PeerId(2) });
    rig.run();
    assert_eq!(rig.in_transit(rig.ring(2)).len(), 1, "three frames make one batch");
    assert_eq!(rig.messages().last().unwrap().len(), 4 + 3 * (24 + 8028));
}

#[test]
fn messages_that_are_given_up_are_counted_and_the_receiver_is_told_to_skip_them() {
    for is_poison in [false, true] {
        let mut rig = Rig::new(128);
        rig.send(&[1; 3]);
        rig.destroy(1, rig.ring(1));
        if is_poison {
            let next = add_ring(&mut rig, 0);
            rig.wait(Duration::from_secs(2));
            rig.destroy(1, next);
        } else {
            rig.order(Order::GiveUp(PEER, Loss::Unreachable));
        }
        rig.run();
        assert_eq!((rig.dropped(Loss::Teardown), rig.worker.counters().waiting.get()), (3, 0));
        let next = add_ring(&mut rig, 0);
        rig.send(&[1]);
        assert!(matches!(rig.in_transit(next)[..], [it] if it.sequence == 3 && it.is_oldest));
    }
}

#[test]
fn a_ring_is_killed_after_peer_timeout_even_if_it_is_idle() {
    for (packets, test_after) in [(1, Duration::ZERO), (0, Duration::from_secs(5))] {
        let mut rig = Rig::new(128);
        cut(&rig, rig.ring(1));
        rig.send(&vec![1; packets]);
        rig.wait((test_after + PEER_TIMEOUT).saturating_sub(millis(10)));
        assert!(kills(&rig).is_empty());
        rig.wait(millis(20));
        assert!(matches!(kills(&rig)[..], [Some(Fault::Stalled)]));
    }
}

#[test]
fn a_peer_that_receives_messages_and_never_acknowledges_them_loses_its_ring() {
    let mut rig = Rig::new(128);
    rig.mock.0.borrow_mut().withholds = true;
    rig.send(&[1]);
    rig.complete();
    rig.wait(Duration::from_secs(1));
    assert!(matches!(kills(&rig)[..], [Some(Fault::Goodbye(Goodbye::Protocol))]));
}

#[test]
fn a_busy_lane_asks_for_more_rings_and_a_quiet_one_closes_them_one_by_one() {
    let mut rig = Rig::new(128);
    rig.send(&[1; 10]);
    rig.complete_all();
    assert!(rig.reports().is_empty());
    rig.warm_up(1);
    assert!(matches!(rig.reports()[..], [Report::MoreRingsWanted(PEER, Shortage::Busy)]));
    add_ring(&mut rig, 0);
    rig.wait(Duration::from_secs(6));
    assert!(kills(&rig).is_empty());
    rig.wait(Duration::from_secs(100));
    assert!(matches!(kills(&rig)[..], [None]));
    rig.wait(Duration::from_secs(20));
    assert_eq!(kills(&rig).len(), rig.rings.len());
    assert_eq!(rig.run(), None);
}
