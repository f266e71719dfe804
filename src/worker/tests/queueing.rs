//! A worker whose path is slower than its device.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;

use super::rig::Rig;
use crate::rail::PeerId;
use crate::wire::{self, MESSAGE_HEADER, Tag};
use crate::worker::tx::sender::queue::LONGEST_WAIT;
use crate::worker::{Forwarding, Loss, Order};

const BULK: u16 = 1;
const BIG: usize = 8000;
/// A flow number that marks a fragment, which may belong to any flow.
const FRAGMENT: u16 = 0;
/// Flows with this number or a higher one are multicast.
const GROUP: u16 = 100;

/// A ring on a path that takes 4 ms for each message.
struct SlowPath {
    rig: Rig,
    offered: u16,
    /// The flow and the number of each packet that has been posted.
    posted: Vec<(u16, u16)>,
}

impl SlowPath {
    /// Makes a path whose rate the worker has already measured.
    fn new() -> Self {
        let rig = Rig::with(128, Forwarding::new(None));
        let mut path = Self { rig, offered: 0, posted: Vec::new() };
        for _ in 0..4 {
            path.offer(BULK, BIG, 32);
            path.drain();
        }
        path.posted.clear();
        path
    }

    fn offer(&mut self, flow: u16, size: usize, count: usize) {
        for _ in 0..count {
            let mut payload = vec![0; size];
            payload[..2].copy_from_slice(&self.offered.to_be_bytes());
            self.offered += 1;
            let mut packet = Vec::new();
            let to = if flow < GROUP { [10, 0, 0, 1] } else { [224, 0, 0, 18] };
            let headers = etherparse::PacketBuilder::ipv4([10, 1, 0, 1], to, 64);
            headers.udp(flow, 9).write(&mut packet, &payload).unwrap();
            packet[7] = (flow == FRAGMENT).into();
            self.rig.offer_frame(packet);
        }
        self.rig.run();
        for message in self.rig.messages().iter().filter(|it| it.starts_with(&Tag(1).emit())) {
            for (packet, _) in wire::packets(&message[MESSAGE_HEADER..]) {
                let word = |at: usize| u16::from_be_bytes([packet[at], packet[at + 1]]);
                self.posted.push((word(20), word(28)));
            }
        }
    }

    /// Completes one message. Returns false if none was in flight.
    fn carry(&mut self) -> bool {
        let has_carried = self.rig.complete_oldest_after(4);
        self.offer(BULK, BIG, 0);
        has_carried
    }

    fn drain(&mut self) {
        while self.carry() {}
    }

    fn flows(&self) -> Vec<u16> {
        self.posted.iter().map(|(flow, _)| *flow).collect()
    }
}

#[test]
fn a_sparse_flow_waits_only_for_the_three_messages_in_flight() {
    let mut path = SlowPath::new();
    path.offer(BULK, BIG, 6);
    path.offer(BULK, 50, 1);
    path.offer(7, 50, 1);
    path.offer(8, 50, 1);
    path.drain();
    assert_eq!(path.flows(), [1, 1, 1, 7, 8, 1, 1, 1, 1]);
}

#[test]
fn multicast_overtakes_too_and_a_fragment_holds_up_only_its_own_hosts() {
    let mut path = SlowPath::new();
    path.offer(BULK, BIG, 4);
    path.offer(FRAGMENT, 50, 1);
    path.offer(7, 50, 1);
    path.offer(GROUP, 50, 1);
    path.drain();
    assert_eq!(path.flows(), [1, 1, 1, GROUP, 1, FRAGMENT, 7]);
}

#[test]
fn a_flow_whose_packet_is_caught_in_the_queue_gets_out_of_it_again() {
    let mut path = SlowPath::new();
    path.offer(BULK, BIG, 3);
    path.offer(7, BIG, 1);
    for _ in 0..8 {
        path.offer(BULK, BIG, 2);
        path.offer(7, 50, 1);
        path.carry();
    }
    path.drain();
    // Its nine packets have all left before half of the bulk flow's 19.
    let flows = path.flows();
    assert_eq!(flows[..18].iter().filter(|&&flow| flow == 7).count(), 9, "{flows:?}");
}

#[test]
fn sparse_flows_cannot_starve_a_bulk_one() {
    let mut path = SlowPath::new();
    path.offer(BULK, BIG, 20);
    for _ in 0..6 {
        path.offer(7, 50, 1);
        path.carry();
    }
    path.drain();
    assert_eq!(path.flows()[..12], [1, 1, 1, 7, 1, 7, 1, 7, 1, 7, 7, 1]);
}

#[test]
fn a_standing_queue_drops_bulk_and_still_lets_a_sparse_flow_overtake() {
    let mut path = SlowPath::new();
    path.offer(BULK, BIG, 100);
    for _ in 0..26 {
        path.carry();
    }
    path.offer(BULK, BIG, 100);
    assert_eq!(path.rig.dropped(Loss::RingFull), 74 + 100 - 112);
    path.offer(7, 50, 1);
    path.carry();
    assert!(path.flows().contains(&7));
}

#[test]
fn back_pressure_bridges_the_change_of_a_ring_with_a_standing_queue() {
    let mut path = SlowPath::new();
    path.offer(BULK, BIG, 100);
    for _ in 0..26 {
        path.carry();
    }
    path.rig.order(Order::Retire(PeerId(1), path.rig.ring(1)));
    path.offer(BULK, BIG, 100);
    assert_eq!(path.rig.dropped(Loss::WaitFull), 0);
}

#[test]
fn a_message_that_has_waited_too_long_behind_others_is_dropped_but_not_after_an_outage() {
    for is_outage in [false, true] {
        let mut path = SlowPath::new();
        path.offer(BULK, BIG, 100);
        path.rig.wait(if is_outage { 2 * LONGEST_WAIT } else { Duration::ZERO });
        while path.rig.complete_oldest_after(if is_outage { 4 } else { 10 }) {
            path.offer(BULK, BIG, 0);
        }
        let dropped = path.rig.dropped(Loss::RingFull);
        assert_eq!(path.posted.len() as u64 + dropped, 100);
        assert!(if is_outage { dropped == 0 } else { (45..=50).contains(&dropped) }, "{dropped}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_flow_stays_in_order_and_no_packet_overtakes_a_fragment(
        steps in prop::collection::vec(
            (prop_oneof![1 => Just(FRAGMENT), 30 => 1..5u16], 0..4usize, 1..4usize, any::<bool>()),
            0..40,
        ),
    ) {
        let mut path = SlowPath::new();
        let first = path.offered;
        for (flow, size, count, carries) in steps {
            path.offer(flow, [50, 50, 2000, BIG][size], count);
            if carries {
                path.carry();
            }
        }
        path.drain();
        prop_assert_eq!(path.posted.len(), usize::from(path.offered - first));
        let mut last = BTreeMap::new();
        for (at, &(flow, number)) in path.posted.iter().enumerate() {
            prop_assert!(last.insert(flow, number) < Some(number), "{:?}", path.posted);
            prop_assert!(flow != FRAGMENT || at == usize::from(number - first), "{:?}", path.posted);
        }
    }
}
