//! Tests of the pacing of connection attempts, on a fabric that takes time for each attempt.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::fleet::{Fleet, endpoint, lane, number, open_to_all};
use crate::control::Action;
use crate::control::connect::{RESERVED, WINDOW};
use crate::rail::LaneId;
use crate::rail::{ConnId, FabricEvent, Fault};
use crate::worker::Order;

/// The time that the fabric takes for one attempt.
const STEP: Duration = Duration::from_millis(1);
const DEAD: u32 = 8000;

#[derive(Clone, Copy)]
enum Behaviour {
    Accepts,
    Refuses,
    Silent,
}

struct Bench {
    fleet: Fleet,
    behaviours: Vec<Behaviour>,
    /// The attempts that the fabric has yet to carry out, and the most that there have been.
    fabric: VecDeque<(ConnId, u32)>,
    longest_queue: usize,
    attempts: usize,
    /// The lanes that the workers are waiting for, and the longest that any has waited.
    waiting: BTreeMap<LaneId, Instant>,
    longest_wait: Duration,
    /// The connection of each open ring.
    connected: BTreeMap<LaneId, ConnId>,
    /// Whether a lane asks for a connection again after its packets are dropped, as it does under
    /// steady traffic.
    keeps_sending: bool,
}

impl Bench {
    /// The dead peers come first, and the live ones after them.
    fn new(dead: u32, behaviour: Behaviour, live: u32) -> Self {
        let behaviours =
            (0..dead + live).map(|n| if n < dead { behaviour } else { Behaviour::Accepts });
        Self {
            fleet: Fleet::new(2, dead + live),
            behaviours: behaviours.collect(),
            fabric: VecDeque::new(),
            longest_queue: 0,
            attempts: 0,
            waiting: BTreeMap::new(),
            longest_wait: Duration::ZERO,
            connected: BTreeMap::new(),
            keeps_sending: true,
        }
    }

    fn want(&mut self, lane: LaneId) {
        self.waiting.insert(lane, self.fleet.now);
        self.fleet.call(|link, now| link.connection_wanted(lane, now));
    }

    fn broadcast(&mut self, peers: u32) {
        for n in 0..peers {
            self.want(lane(n, 0));
            self.want(lane(n, 1));
        }
    }

    fn end_wait(&mut self, lane: LaneId) {
        let since = self.waiting.remove(&lane).expect("an answer to a question");
        self.longest_wait = self.longest_wait.max(self.fleet.now - since);
    }

    fn step(&mut self) {
        let mut answered = None;
        if let Some((id, n)) = self.fabric.pop_front() {
            match self.behaviours[n as usize] {
                Behaviour::Accepts => self.fleet.accept(*answered.insert(id)),
                Behaviour::Refuses => self.fleet.event(FabricEvent::Failed(id, Fault::NoListener)),
                Behaviour::Silent => {}
            }
        }
        self.fleet.pass(STEP);
        for action in std::mem::take(&mut self.fleet.actions) {
            match action {
                Action::Connect(id, to, ..) => {
                    self.attempts += 1;
                    self.fabric.push_back((id, number(to)));
                }
                Action::Order(queue, Order::Connected(peer, ..)) => {
                    self.end_wait(LaneId { peer, queue });
                    self.connected.insert(LaneId { peer, queue }, answered.unwrap());
                }
                Action::Order(queue, Order::GiveUp(peer, _)) => {
                    self.end_wait(LaneId { peer, queue });
                    if self.keeps_sending {
                        self.want(LaneId { peer, queue });
                    }
                }
                _ => {}
            }
        }
        self.longest_queue = self.longest_queue.max(self.fabric.len());
    }

    fn run(&mut self, milliseconds: u32) {
        for _ in 0..milliseconds {
            self.step();
        }
    }

    /// Requests a connection for a lane, and returns how many milliseconds the ring takes to open.
    fn connect(&mut self, lane: LaneId) -> u32 {
        self.connected.remove(&lane);
        self.want(lane);
        self.wait_for(lane)
    }

    fn wait_for(&mut self, lane: LaneId) -> u32 {
        for waited in 0..5000 {
            if self.connected.contains_key(&lane) {
                return waited;
            }
            self.step();
        }
        panic!("{lane:?} has not connected");
    }
}

#[test]
fn a_live_peer_that_is_reset_goes_ahead_of_thousands_that_refuse_or_are_silent() {
    for behaviour in [Behaviour::Refuses, Behaviour::Silent] {
        let mut bench = Bench::new(DEAD, behaviour, 1);
        bench.connect(lane(DEAD, 0));
        bench.fleet.call(|link, now| assert!(link.reset_peer(endpoint(DEAD), now)));
        bench.broadcast(DEAD / 2);
        // The live peer's lane is neither the oldest nor the newest in the pacer's queue.
        bench.connected.clear();
        bench.want(lane(DEAD, 0));
        for n in DEAD / 2..DEAD {
            bench.want(lane(n, 0));
            bench.want(lane(n, 1));
        }
        assert!(bench.wait_for(lane(DEAD, 0)) < 50);
        for _ in 0..4 {
            bench.run(1010);
            bench.fleet.call(|link, now| assert!(link.reset_peer(endpoint(DEAD), now)));
            assert!(bench.connect(lane(DEAD, 0)) < 50);
        }
        assert!(bench.longest_queue <= WINDOW + RESERVED, "{}", bench.longest_queue);
    }
}

#[test]
fn a_first_packet_for_one_peer_does_not_wait_behind_a_broadcast_to_silent_ones() {
    let mut bench = Bench::new(DEAD, Behaviour::Silent, 1);
    bench.broadcast(DEAD);
    bench.run(500);
    assert!(bench.connect(lane(DEAD, 0)) < 150);
}

#[test]
fn retries_share_a_bounded_rate_and_wait_for_first_attempts_and_for_a_peer_that_restarts() {
    let mut bench = Bench::new(1000, Behaviour::Refuses, 2);
    let (unknown, restarting) = (lane(1000, 0), lane(1001, 0));
    bench.connect(restarting);
    bench.broadcast(1000);
    bench.run(4000);
    let before = bench.attempts;
    bench.run(2000);
    assert!((190..=210).contains(&(bench.attempts - before)), "{}", bench.attempts - before);
    assert!(bench.connect(unknown) < 10);

    bench.behaviours[1001] = Behaviour::Refuses;
    let connection = bench.connected.remove(&restarting).unwrap();
    bench.fleet.event(FabricEvent::Failed(connection, Fault::Closed));
    bench.want(restarting);
    bench.run(200);
    bench.behaviours[1001] = Behaviour::Accepts;
    assert!(bench.wait_for(restarting) < 400);
}

#[test]
fn every_retry_gets_a_turn_although_its_packets_are_given_up_meanwhile() {
    let mut bench = Bench::new(500, Behaviour::Refuses, 0);
    bench.broadcast(500);
    bench.run(4000);
    bench.behaviours[250] = Behaviour::Accepts;
    bench.run(11_000);
    assert_eq!(bench.connected.len(), 2);
}

#[test]
fn a_dead_peer_that_connects_to_us_is_tried_at_once() {
    let mut bench = Bench::new(1000, Behaviour::Refuses, 0);
    bench.broadcast(1000);
    bench.run(4000);
    bench.behaviours[500] = Behaviour::Accepts;
    bench.fleet.connect_from(500, None).unwrap();
    assert!(bench.wait_for(lane(500, 0)) < 10);
}

#[test]
fn a_thousand_live_peers_are_connected_as_fast_as_the_fabric_can_go() {
    let mut bench = Bench::new(0, Behaviour::Accepts, 1000);
    bench.broadcast(1000);
    bench.run(2002);
    assert_eq!((bench.connected.len(), bench.attempts), (2000, 2000));
    assert!(bench.longest_queue <= WINDOW + RESERVED);
}

#[test]
fn packets_are_given_up_after_about_peer_timeout_whether_or_not_their_lane_has_had_a_turn() {
    let mut bench = Bench::new(DEAD, Behaviour::Silent, 0);
    bench.keeps_sending = false;
    bench.broadcast(DEAD);
    bench.run(2990);
    assert_eq!(bench.waiting.len(), 16_000);
    bench.run(1020);
    assert!(bench.attempts < 2000 && bench.waiting.is_empty(), "{}", bench.waiting.len());
    assert!(bench.longest_wait <= Duration::from_secs(4));
}

#[test]
fn a_few_peers_that_refuse_are_retried_as_often_as_their_back_off_allows() {
    let mut bench = Bench::new(8, Behaviour::Refuses, 0);
    bench.broadcast(8);
    // The first seven back-offs take 1,270 ms at most.
    bench.run(1350);
    assert!(bench.attempts >= 8 * 16, "{}", bench.attempts);
}

#[test]
fn a_dead_peer_that_replies_to_discovery_goes_ahead_of_the_other_retries() {
    let mut bench = Bench::new(1000, Behaviour::Refuses, 0);
    bench.fleet.call(|link, now| link.set_membership(open_to_all(true, &[]), now));
    bench.fleet.settle();
    let request = bench.fleet.datagrams.remove(0).bytes;
    bench.broadcast(1000);
    bench.run(4000);
    bench.behaviours[500] = Behaviour::Accepts;
    bench.fleet.answer(500, &request, Vec::new());
    assert!(bench.wait_for(lane(500, 0)) < 50);
}
