//! A link with several rails, and a peer with an end on each.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::fleet::config;
use super::other_end::{Line, OtherEnd, Outcome, with_keys};
use crate::control::{Action, Config, Link, Membership, PathState};
use crate::rail::PeerId;
use crate::rail::{ConnId, FabricEvent, FabricKind, Fault, RailId};
use crate::rail::{LaneId, RailInfo, RailState};
use crate::ring::RingId;
use crate::wire::{Goodbye, Hello, RailEnd, Refusal, Reply};
use crate::worker::{Copies, Order, Shortage};

const LANE: LaneId = LaneId { peer: PeerId(1), queue: 0 };
const RAILS: u8 = 6;

fn endpoint(rail: u8, host: u8) -> SocketAddr {
    ([198, 18, rail, host], 4755).into()
}

fn rail(endpoint: SocketAddr) -> RailInfo {
    let subnet = ipnet::IpNet::new(endpoint.ip(), 24).unwrap();
    RailInfo {
        endpoint,
        subnet,
        fabric: FabricKind::Tcp,
        is_standby: false,
        speed: 1,
        state: RailState::Up,
    }
}

/// A link that names these endpoints as its rails. The first is its primary endpoint.
fn link_with(endpoints: &[SocketAddr]) -> OtherEnd {
    let end = |(place, &endpoint)| RailEnd {
        place,
        endpoint,
        is_tcp: true,
        is_standby: false,
        is_up: true,
        speed: 1,
    };
    let mut other = OtherEnd::at(endpoints[0]);
    other.greeting.ends = (0..).zip(endpoints).map(end).collect();
    other
}

/// Host 2, as it appears on one rail.
fn peer_on(rail: u8) -> OtherEnd {
    let endpoints: Vec<_> = (0..RAILS).map(|rail| endpoint(rail, 2)).collect();
    OtherEnd { endpoint: endpoint(rail, 2), ..link_with(&endpoints) }
}

/// The lane's connection and its ring.
struct Opened {
    id: ConnId,
    ring: RingId,
}

struct Rig {
    link: Link,
    now: Instant,
}

impl Rig {
    /// Host 1, which lists host 2 at its first end.
    fn new() -> Self {
        let timeout_after_stall = Duration::from_secs(15);
        let config = Config { local: endpoint(0, 1), timeout_after_stall, ..config() };
        let mut rig = Self { link: Link::new(config, 1, Instant::now()), now: Instant::now() };
        for id in RailId::all().take(RAILS.into()) {
            rig.link.set_rail(id, Some(rail(endpoint(id.number(), 1))), rig.now);
        }
        rig.link.set_neighbour([10, 9, 0, 2].into(), Some(endpoint(0, 2).into()), rig.now).unwrap();
        rig.link.set_up(true, rig.now);
        rig.actions();
        rig
    }

    /// What the link does without time passing.
    fn actions(&mut self) -> Vec<Action> {
        while self.link.deadline().is_some_and(|at| at <= self.now) {
            self.link.advance(self.now);
        }
        std::iter::from_fn(|| self.link.next_action()).collect()
    }

    /// The lane's attempt among those, and how long its ring may be silent.
    fn attempt(&mut self) -> Option<(ConnId, Duration)> {
        self.actions().into_iter().find_map(|action| match action {
            Action::Connect(id, _, request, terms)
                if Hello::parse(&request).unwrap().queue == 0 =>
            {
                Some((id, terms.timeout))
            }
            _ => None,
        })
    }

    fn line(&mut self, id: ConnId) -> Line<'_> {
        Line { link: &mut self.link, id, local: endpoint(id.rail().number(), 1), now: self.now }
    }

    /// Host 2 accepts an attempt or a ping.
    fn accept(&mut self, id: ConnId) -> Vec<Action> {
        let peer = peer_on(id.rail().number());
        // Without TLS, the handshake does not depend on the exact request.
        peer.accept(self.line(id), &peer.request()).actions
    }

    /// Another link connects to the rail on its own subnet.
    fn connect_from(&mut self, other: &OtherEnd, id: ConnId) -> Outcome {
        let request = FabricEvent::Request(id, other.endpoint.ip(), other.request());
        self.link.handle_event(request, self.now);
        let Some(Action::Accept(_, reply, _)) = self.actions().pop() else {
            panic!("not accepted")
        };
        let mut outcome = other.greet(self.line(id), &reply);
        outcome.actions.extend(self.actions());
        outcome
    }

    fn open(&mut self) -> Opened {
        self.link.connection_wanted(LANE, self.now);
        self.accept_attempt()
    }

    fn accept_attempt(&mut self) -> Opened {
        let (id, _) = self.attempt().unwrap();
        let ring = self.accept(id).into_iter().find_map(|action| match action {
            Action::Order(_, Order::Connected(_, opened)) => Some(opened.ring),
            _ => None,
        });
        self.actions();
        Opened { id, ring: ring.unwrap() }
    }

    /// Has an open ring fail, with packets waiting.
    fn fail_ring(&mut self, fault: Fault) {
        let id = self.open().id;
        self.link.ring_died(id, Some(fault), self.now);
        self.link.connection_wanted(LANE, self.now);
    }
}

#[test]
fn a_lane_that_one_rail_has_no_room_for_takes_another_at_once() {
    let mut rig = Rig::new();
    rig.fail_ring(Fault::Timeout);
    let (full, _) = rig.attempt().unwrap();
    rig.link.handle_event(FabricEvent::Refused(full, Reply(Err(Refusal::Busy)).emit()), rig.now);
    assert!(rig.attempt().is_some_and(|(next, _)| next.rail() != full.rail()));
}

#[test]
fn the_failure_of_a_path_that_a_greeting_has_just_withdrawn_is_no_error_of_the_peer() {
    let mut rig = Rig::new();
    rig.fail_ring(Fault::Timeout);
    let (attempt, _) = rig.attempt().unwrap();
    let mut peer = peer_on(0);
    peer.greeting.ends.retain(|end| end.place != attempt.rail().number());
    let id = ConnId::inbound(0);
    rig.link.handle_event(FabricEvent::Request(id, peer.endpoint.ip(), peer.request()), rig.now);
    let Some(Action::Accept(_, reply, _)) = rig.actions().pop() else { panic!("not accepted") };
    peer.greet(rig.line(id), &reply);
    rig.link.handle_event(FabricEvent::Failed(attempt, Fault::NoListener), rig.now);
    assert!(rig.link.peers().all(|peer| peer.last_error.is_none()));
    assert!(rig.attempt().is_some());
}

#[test]
fn a_spare_connection_makes_way_in_a_full_receive_queue_and_a_streams_last_does_not() {
    let mut rig = Rig::new();
    let ends = [endpoint(0, 2), endpoint(0, 102)];
    let [first, spare] = ends.map(|endpoint| OtherEnd { endpoint, ..link_with(&ends) });
    let [second, third] = [3, 4].map(|host| {
        let address = [10, 9, 0, host].into();
        rig.link.set_neighbour(address, Some(endpoint(0, host).into()), rig.now).unwrap();
        link_with(&[endpoint(0, host)])
    });
    rig.actions();
    for (other, number) in [(&first, 0), (&spare, 1)] {
        assert!(rig.connect_from(other, ConnId::inbound(number)).greeted.is_ok());
    }
    // The last place is kept for handshakes, so two open connections fill this queue.
    rig.link.limit_inbound(RailId::default(), Some(3));
    let Outcome { greeted, actions, .. } = rig.connect_from(&second, ConnId::inbound(2));
    assert!(greeted.is_ok(), "a spare connection kept a peer out");
    let oldest = ConnId::inbound(0);
    assert!(actions.iter().any(|action| matches!(action, Action::Halt(id) if *id == oldest)));

    rig.link.limit_inbound(RailId::default(), Some(4));
    let id = ConnId::inbound(3);
    rig.link.handle_event(FabricEvent::Request(id, third.endpoint.ip(), third.request()), rig.now);
    let Some(Action::Accept(_, reply, _)) = rig.actions().pop() else { panic!("not accepted") };
    rig.link.limit_inbound(RailId::default(), Some(3));
    assert_eq!(third.greet(rig.line(id), &reply).greeted, Err(Goodbye::Refused(Refusal::Busy)));
}

#[test]
fn a_streams_newest_connection_is_no_spare_while_the_receive_queue_has_room() {
    let (mut rig, second_rail) = (Rig::new(), RailId::all().nth(1).unwrap());
    let ends = [endpoint(1, 2), endpoint(0, 2)];
    let [old, new] = ends.map(|endpoint| OtherEnd { endpoint, ..link_with(&ends) });
    let others = [3, 4, 5, 6, 7, 8].map(|host| {
        let address = [10, 9, 0, host].into();
        rig.link.set_neighbour(address, Some(endpoint(0, host).into()), rig.now).unwrap();
        link_with(&[endpoint(0, host)])
    });
    rig.link.limit_inbound(RailId::default(), Some(8));
    rig.actions();
    assert!(rig.connect_from(&new, ConnId::inbound(0)).greeted.is_ok());
    assert!(rig.connect_from(&old, ConnId::inbound(1).on(second_rail)).greeted.is_ok());
    rig.now += Duration::from_secs(1);
    assert!(rig.connect_from(&new, ConnId::inbound(2)).greeted.is_ok());
    for (other, number) in others.iter().zip(3..) {
        let Outcome { greeted, actions, .. } = rig.connect_from(other, ConnId::inbound(number));
        let halts = actions.iter().any(|action| matches!(action, Action::Halt(_)));
        assert!(greeted.is_ok() && !halts, "a stream lost the connection that it had moved to");
    }
}

#[test]
fn a_lane_gets_one_connection_on_each_path_at_most_and_lateness_closes_none() {
    for shortage in [Shortage::Busy, Shortage::Late, Shortage::Silent] {
        let mut rig = Rig::new();
        let mut rails = BTreeSet::from([rig.open().id.rail()]);
        for _ in 0..3 * RAILS {
            rig.link.more_rings_wanted(LANE, shortage, rig.now);
            rig.link.more_rings_wanted(LANE, shortage, rig.now);
            for action in rig.actions() {
                let Action::Connect(id, ..) = action else { panic!("{action:?}") };
                assert!(rails.insert(id.rail()), "a second connection on one path");
                assert!(!rig.accept(id).iter().any(|it| matches!(it, Action::Kill(..))));
            }
        }
        assert_eq!(rails.len(), usize::from(RAILS));
    }
}

#[test]
fn a_slow_attempt_stays_while_the_next_path_is_tried_beside_it() {
    let mut rig = Rig::new();
    rig.fail_ring(Fault::Closed);
    rig.now += Duration::from_millis(10);
    let (slow, _) = rig.attempt().unwrap();
    rig.now += Duration::from_millis(199);
    assert!(rig.attempt().is_none());
    rig.now += Duration::from_millis(1);
    let [Action::Connect(next, ..)] = rig.actions()[..] else { panic!("not one more attempt") };
    assert!(next.rail() != slow.rail() && rig.link.has_connections_on(slow.rail()));
}

/// A link that has a ring on its first rail, and only one other rail.
fn open_with_two_rails() -> Rig {
    let mut rig = Rig::new();
    rig.open();
    keep_two_rails(rig)
}

/// A link with two paths to its peer, whose ring has died a moment ago with packets waiting.
fn without_a_ring_on_two_rails() -> Rig {
    let mut rig = Rig::new();
    let id = rig.open().id;
    let (mut rig, mut peer) = (keep_two_rails(rig), peer_on(1));
    peer.greeting.ends.truncate(2);
    rig.connect_from(&peer, ConnId::inbound(0).on(RailId::all().nth(1).unwrap()));
    rig.link.ring_died(id, Some(Fault::Closed), rig.now);
    rig.link.connection_wanted(LANE, rig.now);
    rig.now += Duration::from_millis(10);
    rig
}

fn keep_two_rails(mut rig: Rig) -> Rig {
    for id in RailId::all().take(RAILS.into()).skip(2) {
        rig.link.set_rail(id, None, rig.now);
    }
    rig.actions();
    rig
}

#[test]
fn a_late_lane_does_not_wait_for_an_attempt_on_a_path_of_a_worse_rank() {
    let (mut rig, second) = (open_with_two_rails(), RailId::all().nth(1).unwrap());
    let mut peer = peer_on(1);
    peer.greeting.ends.truncate(2);
    rig.connect_from(&peer, ConnId::inbound(0).on(second));

    // The path on the second rail fails, answers a ping, and is then held back.
    rig.link.more_rings_wanted(LANE, Shortage::Late, rig.now);
    let (spare, _) = rig.attempt().unwrap();
    rig.link.handle_event(FabricEvent::Failed(spare, Fault::Unreachable), rig.now);
    rig.actions();
    rig.now += Duration::from_secs(1);
    let [Action::Connect(ping, ..)] = rig.actions()[..] else { panic!("not one ping") };
    peer.accept(rig.line(ping), &peer.request());

    // The peer loses its first port, so the first rail tries to reach the second through a router.
    peer.greeting.ends.remove(0);
    let actions = rig.connect_from(&peer, ConnId::inbound(1).on(second)).actions;
    assert!(actions.iter().any(|it| matches!(it, Action::Connect(id, ..) if id.rail() != second)));
    rig.link.more_rings_wanted(LANE, Shortage::Late, rig.now);
    let rail = rig.attempt().map(|(id, _)| id.rail());
    assert_eq!(rail, Some(second), "the lane waited for the worse path");
}

#[test]
fn a_late_lane_tries_a_path_that_has_just_failed_if_it_has_answered_since() {
    let mut rig = open_with_two_rails();
    rig.link.more_rings_wanted(LANE, Shortage::Late, rig.now);
    let Opened { id: spare, ring } = rig.accept_attempt();
    for is_silent in [true, false] {
        rig.link.ring_silence(LANE, ring, is_silent, rig.now);
    }
    rig.link.ring_died(spare, None, rig.now);
    rig.actions();
    rig.link.more_rings_wanted(LANE, Shortage::Late, rig.now);
    let rail = rig.attempt().map(|(id, _)| id.rail());
    assert_eq!(rail, Some(spare.rail()), "a path that answers was not tried");
}

#[test]
fn a_spare_connection_that_is_refused_is_not_tried_again_at_once() {
    let mut rig = Rig::new();
    rig.open();
    rig.link.more_rings_wanted(LANE, Shortage::Late, rig.now);
    let (spare, _) = rig.attempt().unwrap();
    rig.link.handle_event(FabricEvent::Failed(spare, Fault::Limit), rig.now);
    rig.link.more_rings_wanted(LANE, Shortage::Late, rig.now);
    assert!(rig.attempt().is_none());
}

#[test]
fn a_lane_that_stays_late_tries_even_a_path_that_has_just_failed() {
    let mut rig = open_with_two_rails();
    let mut peer = peer_on(1);
    peer.greeting.ends.truncate(2);
    rig.connect_from(&peer, ConnId::inbound(0).on(RailId::all().nth(1).unwrap()));
    rig.link.more_rings_wanted(LANE, Shortage::Late, rig.now);
    let (spare, _) = rig.attempt().unwrap();
    rig.link.handle_event(FabricEvent::Failed(spare, Fault::Unreachable), rig.now);
    rig.now += Duration::from_millis(100);
    rig.link.more_rings_wanted(LANE, Shortage::Late, rig.now);
    assert!(rig.attempt().is_none());
    rig.link.more_rings_wanted(LANE, Shortage::StillLate, rig.now);
    assert!(rig.attempt().is_some(), "the only other path was not tried");
}

#[test]
fn a_lane_without_a_ring_soon_repeats_an_attempt_that_failed_beside_a_slow_one() {
    let mut rig = without_a_ring_on_two_rails();
    rig.attempt().unwrap();
    rig.now += Duration::from_millis(200);
    let (beside, _) = rig.attempt().unwrap();
    rig.link.handle_event(FabricEvent::Failed(beside, Fault::Unreachable), rig.now);
    rig.actions();
    rig.now += Duration::from_millis(50);
    assert!(rig.attempt().is_some(), "the lane waited for the slow attempt");
}

#[test]
fn a_lane_backs_off_from_a_peer_that_refuses_on_every_path() {
    let (mut rig, mut attempts) = (without_a_ring_on_two_rails(), 0);
    for _ in 0..1000 {
        for action in rig.actions() {
            let Action::Connect(id, ..) = action else { continue };
            rig.link.handle_event(FabricEvent::Failed(id, Fault::NoListener), rig.now);
            attempts += 1;
        }
        rig.now += Duration::from_millis(1);
    }
    assert!((4..=16).contains(&attempts), "{attempts} attempts in a second");
}

#[test]
fn a_path_is_failed_while_its_ring_is_silent_and_that_ring_stays_open() {
    let mut rig = Rig::new();
    let Opened { id, ring } = rig.open();
    for (is_silent, state) in [(true, PathState::Failed), (false, PathState::Active)] {
        rig.link.ring_silence(LANE, ring, is_silent, rig.now);
        assert!(!rig.actions().iter().any(|it| matches!(it, Action::Kill(..))));
        let paths = rig.link.paths_of(rig.link.peers().next().unwrap());
        assert_eq!(paths[id.rail().index()].state, state);
    }
}

#[test]
fn after_a_stall_tcp_has_time_to_find_the_path_mtu_on_the_next_path_too() {
    let mut rig = Rig::new();
    rig.fail_ring(Fault::Timeout);
    let (id, timeout) = rig.attempt().unwrap();
    assert!(id.rail() != RailId::default() && timeout.as_secs() == 15, "{id:?}, {timeout:?}");
}

#[test]
fn packets_for_a_dead_peer_wait_for_one_timeout_and_not_for_one_on_each_path() {
    let mut rig = Rig::new();
    rig.fail_ring(Fault::Timeout);
    let start = rig.now;
    while !rig.actions().iter().any(|it| matches!(it, Action::Order(0, Order::GiveUp(..)))) {
        rig.now = rig.link.deadline().unwrap();
    }
    assert_eq!(rig.now - start, config().peer_timeout);
}

#[test]
fn a_spare_path_through_a_router_that_has_never_worked_is_no_fault_after_its_rail_returns() {
    let mut rig = Rig::new();
    rig.open();
    let (id, endpoint) = (RailId::from_bits(RAILS), endpoint(RAILS, 1));
    for state in [RailState::Up, RailState::Down, RailState::Up] {
        rig.link.set_rail(id, Some(RailInfo { state, ..rail(endpoint) }), rig.now);
        rig.actions();
    }
    let paths = rig.link.paths_of(rig.link.peers().next().unwrap());
    let spare: Vec<_> =
        paths.iter().filter(|it| it.local == endpoint.ip()).map(|it| it.state).collect();
    assert_eq!(spare, [PathState::Standby; RAILS as usize]);
}

#[test]
fn a_member_that_names_a_listed_endpoint_gets_neither_its_packets_nor_broadcasts() {
    let mut rig = Rig::new();
    let allow = vec!["198.18.0.0/16".parse().unwrap()];
    rig.link.set_membership(Membership { allow, ..Membership::default() }, rig.now);
    let member = link_with(&[endpoint(0, 3), endpoint(0, 2)]);
    let actions = rig.connect_from(&member, ConnId::inbound(0)).actions;
    let is_asked = |it: &Action| matches!(it, Action::Connect(_, to, ..) if *to == endpoint(0, 2));
    assert!(actions.iter().any(is_asked), "{actions:?}");
    assert!(!actions.iter().any(|it| matches!(it, Action::Order(_, Order::Copies(..)))));
    let listed = rig.link.peers().next().unwrap();
    let ends: Vec<_> = rig.link.paths_of(listed).iter().map(|path| path.endpoint).collect();
    assert_eq!(ends, [endpoint(0, 2)]);
}

#[test]
fn a_refused_handshake_from_a_peers_second_endpoint_changes_none_of_its_paths() {
    let mut rig = Rig::new();
    let credentials = with_keys(&["none", "a"]);
    rig.link.set_membership(Membership { credentials, ..Membership::default() }, rig.now);
    rig.open();
    let paths = |rig: &Rig| format!("{:?}", rig.link.paths_of(rig.link.peers().next().unwrap()));
    let before = paths(&rig);

    let impostor = OtherEnd::at(endpoint(1, 2)).with(&with_keys(&["b", "a"]));
    let id = ConnId::inbound(0).on(RailId::from_bits(1));
    let Outcome { greeted, actions, .. } = rig.connect_from(&impostor, id);
    assert_eq!(greeted, Err(Goodbye::Refused(Refusal::Key)));
    assert!(!actions.iter().any(|it| matches!(it, Action::Kill(..))), "{actions:?}");
    assert_eq!(paths(&rig), before);
}

#[test]
fn a_link_that_is_listed_at_two_of_its_endpoints_is_one_peer_and_gets_each_broadcast_once() {
    let mut rig = Rig::new();
    let addresses = [[10, 9, 0, 2], [10, 9, 0, 3]].map(IpAddr::from);
    rig.link.set_neighbour(addresses[1], Some(endpoint(1, 2).into()), rig.now).unwrap();
    let lanes = [LANE, LaneId { peer: PeerId(2), queue: 0 }];
    for lane in lanes {
        rig.link.connection_wanted(lane, rig.now);
    }
    // The workers' view: who gets copies of broadcasts, and who has each address.
    let mut gets_copies = BTreeSet::from(lanes.map(|lane| lane.peer));
    let mut owners = BTreeMap::from([(addresses[0], Some(LANE.peer))]);
    let mut actions = VecDeque::from(rig.actions());
    while let Some(action) = actions.pop_front() {
        match action {
            Action::Connect(id, ..) if rig.link.has_connections_on(id.rail()) => {
                actions.extend(rig.accept(id).into_iter().chain(rig.actions()));
            }
            Action::Order(_, Order::Copies(peer, Copies::Sent)) => _ = gets_copies.insert(peer),
            Action::Order(_, Order::Copies(peer, _) | Order::RemovePeer(peer, _)) => {
                gets_copies.remove(&peer);
            }
            Action::Order(_, Order::Neighbour(dst, peer)) => _ = owners.insert(dst, peer),
            _ => {}
        }
    }
    let [peer] = rig.link.peers().collect::<Vec<_>>()[..] else { panic!("not one peer") };
    assert_eq!(rig.link.addresses_of(peer), addresses);
    assert_eq!(gets_copies, [peer.id()].into());
    assert_eq!(owners, addresses.map(|dst| (dst, Some(peer.id()))).into());
}
