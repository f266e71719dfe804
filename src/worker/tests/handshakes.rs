//! The flights of outbound handshakes, and the hand-over of a ring to its lane.

use std::sync::Arc;

use super::rig::{PEERS, Qp, REPLY_BUFFERS, Rig, connected};
use crate::rail::{Completion, Fault, PeerId};
use crate::ring::RingId;
use crate::wire::{Goodbye, Record};
use crate::worker::{Loss, Order, Report};

/// A peer that has a lane but no ring. Its address is 10.0.0.100.
const NEW: PeerId = PeerId(100);

fn rig_with_new_peer(slots: u16) -> Rig {
    let mut rig = Rig::new(slots);
    rig.order(Order::AddPeer(NEW, [192, 0, 2, 100].into(), Arc::default()));
    rig.order(Order::Neighbour([10, 0, 0, 100].into(), Some(NEW)));
    rig.run();
    rig
}

fn start(rig: &Rig, peer: Option<PeerId>) -> RingId {
    let opened = rig.keeper.open(Qp, 2).unwrap();
    rig.start_handshake(peer, opened, 100);
    opened
}

fn count_flights(rig: &Rig) -> usize {
    rig.reports().iter().filter(|report| matches!(report, Report::Flight(..))).count()
}

#[test]
fn a_flight_in_parts_is_reported_whole_and_frames_wait_for_the_end_of_the_handshake() {
    let mut rig = rig_with_new_peer(128);
    rig.offer(&[100]);
    rig.run();
    assert!(matches!(rig.reports()[..], [Report::RingWanted(NEW)]));
    rig.mock.0.borrow_mut().answers.extend([Record::FlightPart(b"ab"), Record::Flight(b"c")]);
    let opened = start(&rig, Some(NEW));
    rig.run();
    assert!(matches!(&rig.reports()[..], [Report::Flight(_, flight)] if flight == b"abc"));
    assert_eq!(rig.complete_all(), 0);
    rig.order(connected(NEW, opened, 0));
    assert_eq!(rig.complete_all(), 1);
}

#[test]
fn a_flight_carries_the_next_sequence_number_of_its_lane() {
    let mut rig = Rig::new(128);
    rig.offer(&[1; 3]);
    assert_eq!(rig.complete_all(), 3);
    for (peer, sequence) in [(Some(PeerId(1)), 3), (None, 0)] {
        start(&rig, peer);
        rig.run();
        let trailer = rig.mock.0.borrow().last_flight_trailer.unwrap();
        assert_eq!((trailer.sequence, trailer.wants_reply), (sequence, true));
    }
}

#[test]
fn a_goodbye_kills_the_ring_and_a_lane_that_is_given_that_ring_asks_again() {
    let mut rig = rig_with_new_peer(128);
    rig.offer(&[100]);
    rig.run();
    rig.reports();
    rig.mock.0.borrow_mut().answers.push_back(Record::Goodbye(Goodbye::Identity));
    let opened = start(&rig, Some(NEW));
    rig.run();
    let reports = rig.reports();
    assert!(matches!(reports[..], [Report::Killed(_, Some(Fault::Goodbye(Goodbye::Identity)))]));
    rig.order(connected(NEW, opened, 0));
    rig.run();
    assert!(matches!(rig.reports()[..], [Report::RingWanted(NEW)]));
}

#[test]
fn a_flight_that_the_socket_declines_is_posted_when_there_is_room() {
    let mut rig = Rig::new(128);
    rig.mock.0.borrow_mut().is_full = true;
    start(&rig, None);
    rig.run();
    assert_eq!(count_flights(&rig), 0);
    {
        let traces = &mut *rig.mock.0.borrow_mut();
        traces.is_full = false;
        traces.completions.extend(traces.declined.map(Completion::Writable));
    }
    rig.run();
    assert_eq!(count_flights(&rig), 1);
}

#[test]
fn a_storm_of_handshakes_waits_for_send_buffers_and_reply_buffers() {
    let mut rig = Rig::new(2);
    let rings: Vec<_> = (0..1000).map(|_| start(&rig, None)).collect();
    // Each open ring has a buffer, and an eighth of them are left for more.
    for group in rings.chunks(REPLY_BUFFERS - REPLY_BUFFERS / 8 - usize::from(PEERS)) {
        rig.run();
        let reports = rig.reports();
        assert!(reports.iter().all(|report| matches!(report, Report::Flight(..))));
        assert_eq!(reports.len(), group.len());
        for &ring in group {
            rig.order(Order::Killed(PeerId(0), ring));
        }
    }
}

#[test]
fn busy_lanes_leave_a_buffer_for_a_handshake() {
    let mut rig = rig_with_new_peer(2);
    // The pool has 16 buffers, which is fewer than there are peers.
    rig.offer(&(0..PEERS).collect::<Vec<_>>());
    rig.run();
    assert!(rig.unread() > 0);
    start(&rig, Some(NEW));
    rig.run();
    assert_eq!(count_flights(&rig), 1);
}

#[test]
fn a_moved_backlog_is_sent_to_the_other_peer_and_its_lane_can_ask_again() {
    let mut rig = rig_with_new_peer(128);
    rig.offer(&[100]);
    rig.run();
    rig.reports();
    rig.order(Order::MoveBacklog { from: NEW, to: PeerId(2) });
    assert_eq!((rig.complete_all(), rig.messages()[0][3]), (1, 2));
    assert_eq!((rig.worker.counters().waiting.get(), rig.dropped(Loss::WaitFull)), (0, 0));
    assert!(rig.reports().is_empty());
    rig.offer(&[100]);
    rig.run();
    assert!(matches!(rig.reports()[..], [Report::RingWanted(NEW)]));
}
