//! A link with several rails, and a peer with an end on each.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::fleet::{config, greeting, welcome};
use crate::control::{Action, Config, Link, Membership, PathState};
use crate::rail::PeerId;
use crate::rail::{ConnId, FabricEvent, FabricKind, Fault, RailId};
use crate::rail::{LaneId, RailInfo, RailState};
use crate::ring::{self, RingId};
use crate::wire::{Greeted, Hello, RailEnd, Refusal, Reply};
use crate::worker::Order;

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

fn greeting_with(endpoints: impl IntoIterator<Item = SocketAddr>) -> Greeted {
    let end = |(place, endpoint)| RailEnd {
        place,
        endpoint,
        is_tcp: true,
        is_standby: false,
        is_up: true,
        speed: 1,
    };
    Greeted { ends: (0..).zip(endpoints).map(end).collect(), ..greeting() }
}

fn asked(action: &Action) -> Option<ConnId> {
    if let Action::Connect(id, ..) = *action { Some(id) } else { None }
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
            self.link.advance(self.now, |_, _| None);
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

    fn open(&mut self) -> RingId {
        self.link.connection_wanted(LANE, self.now);
        let (id, _) = self.attempt().unwrap();
        self.link.handle_event(FabricEvent::Established(id, welcome(), None), self.now);
        let ring = ring::table::<(), ()>(1).0.open((), 2).unwrap();
        self.link.ring_opened(LANE, Some(ring), self.now);
        self.link.outbound_greeted(
            LANE,
            ring,
            &greeting_with((0..RAILS).map(|rail| endpoint(rail, 2))),
            self.now,
        );
        self.actions();
        ring
    }

    /// Has an open ring fail, with packets waiting.
    fn fail_ring(&mut self, fault: Fault) {
        let ring = self.open();
        self.link.ring_died(LANE, ring, Some(fault), self.now);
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
fn a_silent_path_is_left_before_the_timeout_though_the_first_to_be_asked_are_silent_too() {
    let mut rig = Rig::new();
    let (suspect, start) = (rig.open(), rig.now);
    rig.link.path_suspected(LANE, suspect, start);
    let silent: Vec<_> = rig.actions().iter().filter_map(asked).map(ConnId::rail).collect();
    assert_eq!(silent.len(), 4);
    loop {
        rig.now = rig.link.deadline().unwrap();
        assert!(rig.now - start < config().peer_timeout);
        let actions = rig.actions();
        if actions.iter().any(|it| matches!(it, Action::Kill(..))) {
            break;
        }
        for id in actions.iter().filter_map(asked).filter(|id| !silent.contains(&id.rail())) {
            rig.link.handle_event(FabricEvent::Established(id, welcome(), None), rig.now);
        }
    }
    assert_eq!(rig.now - start, Duration::from_secs(1));
}

#[test]
fn no_path_is_blamed_for_a_moment_in_which_all_were_silent() {
    let mut rig = Rig::new();
    let (suspect, start) = (rig.open(), rig.now);
    rig.link.path_suspected(LANE, suspect, start);
    rig.actions();
    while let Some(at) = rig.link.deadline().filter(|&at| at < start + config().peer_timeout) {
        rig.now = at;
        for id in rig.actions().iter().filter_map(asked) {
            rig.link.handle_event(FabricEvent::Established(id, welcome(), None), rig.now);
        }
        let paths = rig.link.paths_of(rig.link.peers().next().unwrap());
        assert!(paths.iter().all(|it| it.state != PathState::Failed), "{paths:?}");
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
    let (id, from) = (ConnId::inbound(0), endpoint(0, 3));
    rig.link.handle_event(
        FabricEvent::Request(id, from.ip(), Hello::new(4755, 0, 1500, 0).emit()),
        rig.now,
    );
    rig.link.handle_event(FabricEvent::Established(id, Vec::new(), None), rig.now);
    rig.link.inbound_greeted(id, &greeting_with([from, endpoint(0, 2)]), rig.now);

    let actions = rig.actions();
    let is_asked = |it: &Action| matches!(it, Action::Connect(_, to, ..) if *to == endpoint(0, 2));
    assert!(actions.iter().any(is_asked), "{actions:?}");
    assert!(!actions.iter().any(|it| matches!(it, Action::Order(_, Order::Copies(..)))));
    let listed = rig.link.peers().next().unwrap();
    let ends: Vec<_> = rig.link.paths_of(listed).iter().map(|path| path.endpoint).collect();
    assert_eq!(ends, [endpoint(0, 2)]);
}
