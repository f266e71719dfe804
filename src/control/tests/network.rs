//! Tests of admission and discovery among links that are connected by function calls.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fleet::{config, greeting, new_link};
use crate::control::ClientPing;
use crate::control::{Action, Config, Link, MAX_PEERS, Membership, NeighbourState, Outgoing};
use crate::packet::routing::{Route, RouteTarget, Routes};
use crate::rail::LaneId;
use crate::rail::{ConnId, FabricEvent};
use crate::wire::{Datagram, DatagramBody, Hello, Key, Refusal, Reply, RequestKind};
use crate::worker::Order;

fn endpoint(n: usize) -> SocketAddr {
    ([192, 0, 2, u8::try_from(n + 1).unwrap()], 4755).into()
}

fn inner(n: usize) -> IpAddr {
    [10, 9, 0, u8::try_from(n + 1).unwrap()].into()
}

fn keyed(secrets: &[&str]) -> Membership {
    let key = |secret: &&str| (*secret != "none").then(|| Key::new(secret.as_bytes()));
    let keys = secrets.iter().map(key).collect();
    Membership {
        discover: true,
        allow: vec!["192.0.2.0/24".parse().unwrap()],
        keys,
        ..Membership::default()
    }
}

struct Lan {
    links: Vec<Link>,
    now: Instant,
    /// A link whose datagrams are lost in both directions.
    silent: Option<usize>,
    /// Every datagram so far, with its sender.
    recorded: Vec<(usize, Vec<u8>)>,
    arrivals: u64,
}

impl Lan {
    fn new(memberships: &[Membership]) -> Self {
        let mut lan = Self {
            links: Vec::new(),
            now: Instant::now(),
            silent: None,
            recorded: Vec::new(),
            arrivals: 0,
        };
        for (n, membership) in memberships.iter().enumerate() {
            let mut link = new_link(Config { local: endpoint(n), ..config() }, n as u128);
            link.set_membership(membership.clone(), lan.now);
            link.set_up(true, lan.now);
            lan.links.push(link);
            lan.give(n, &[inner(n)]);
        }
        lan.pass(0);
        lan
    }

    fn give(&mut self, n: usize, addresses: &[IpAddr]) {
        let own = |&it: &IpAddr| Route {
            prefix: it.into(),
            policy: None,
            metric: 0,
            way: RouteTarget::Local,
        };
        self.links[n]
            .set_routes(Arc::new(Routes::new(addresses.iter().map(own).collect())), self.now);
    }

    fn pass(&mut self, seconds: u64) {
        for tenth in 0..=seconds * 10 {
            self.now += Duration::from_millis(if tenth == 0 { 0 } else { 100 });
            for link in &mut self.links {
                while link.deadline().is_some_and(|at| at <= self.now) {
                    link.advance(self.now, |_, _| None);
                }
            }
            while let Some((from, Outgoing { to, bytes, .. })) = self
                .links
                .iter_mut()
                .enumerate()
                .find_map(|(n, link)| Some((n, link.next_datagram()?)))
            {
                for (n, link) in self.links.iter_mut().enumerate() {
                    if to.is_none_or(|to| to == endpoint(n))
                        && ![Some(n), Some(from)].contains(&self.silent)
                    {
                        link.handle_datagram(endpoint(from), endpoint(n), &bytes, self.now);
                    }
                }
                self.recorded.push((from, bytes));
            }
        }
    }

    /// Where link 0 sends packets for an address.
    fn holder(&self, address: IpAddr) -> Option<SocketAddr> {
        self.links[0].neighbour(address, self.now)?.lladdr
    }

    fn actions(&mut self, n: usize) -> Vec<Action> {
        std::iter::from_fn(|| self.links[n].next_action()).collect()
    }

    /// Link 1's connection request to link 0.
    fn request(&mut self) -> (ConnId, Vec<u8>) {
        let Some(Action::Connect(id, _, request, _)) = self.actions(1).pop() else {
            panic!("no connect")
        };
        (id, request)
    }

    /// Gives link 0 a request from link 1's address. Returns its reply and its other actions.
    fn present(&mut self, request: &[u8]) -> (Vec<u8>, Vec<Action>) {
        self.actions(0);
        self.arrivals += 1;
        let id = ConnId::inbound(self.arrivals);
        self.links[0]
            .handle_event(FabricEvent::Request(id, endpoint(1).ip(), request.into()), self.now);
        let mut actions = self.actions(0);
        let Some(Action::Accept(_, reply, _) | Action::Reject(_, reply)) = actions.pop() else {
            panic!("no reply")
        };
        (reply, actions)
    }

    /// Takes link 1 through the challenge, and returns its second request.
    fn proof(&mut self) -> (ConnId, Vec<u8>) {
        self.links[1].set_neighbour(inner(0), Some(endpoint(0).into()), self.now).unwrap();
        let peer = self.links[1].peers().next().unwrap().id();
        self.links[1].reset_peer(endpoint(0), self.now);
        self.links[1].connection_wanted(LaneId { peer, queue: 0 }, self.now);
        let (id, first) = self.request();
        let (challenge, _) = self.present(&first);
        self.links[1].handle_event(FabricEvent::Refused(id, challenge), self.now);
        self.request()
    }
}

fn verdict(reply: &[u8]) -> Option<Refusal> {
    Reply::parse(reply).unwrap().0.err()
}

#[test]
fn a_recorded_handshake_is_of_no_use_in_either_direction() {
    let mut lan = Lan::new(&[keyed(&["a"]), keyed(&["a"])]);
    let (id, proof) = lan.proof();
    let (welcome, _) = lan.present(&proof);
    lan.links[1].handle_event(FabricEvent::Established(id, welcome.clone(), None), lan.now);
    assert!(matches!(lan.actions(1)[..], [Action::Open(..)]));

    let (reply, others) = lan.present(&proof);
    assert!(matches!(verdict(&reply), Some(Refusal::Challenge(_))) && others.is_empty());
    let (id, _) = lan.proof();
    lan.links[1].handle_event(FabricEvent::Established(id, welcome, None), lan.now);
    assert!(matches!(
        lan.actions(1)[..],
        [Action::Order(_, Order::Failed(..)), Action::Destroy(_)]
    ));
}

#[test]
fn a_proof_that_is_late_or_for_an_earlier_daemon_is_challenged_again_or_refused() {
    let mut lan = Lan::new(&[keyed(&["a"]), keyed(&["a"])]);
    let (_, proof) = lan.proof();
    lan.now += Duration::from_secs(31);
    assert!(matches!(verdict(&lan.present(&proof).0), Some(Refusal::Challenge(_))));

    let mut restarted = Lan::new(&[keyed(&["a"]), keyed(&["a"])]);
    let link = &mut restarted.links[0];
    *link = new_link(config(), 99);
    link.set_membership(keyed(&["a"]), restarted.now);
    link.set_up(true, restarted.now);
    // Each ping uses a nonce, so that the restarted link has issued the proof's stamp too.
    for ticket in 0..100 {
        link.ping(
            endpoint(1),
            ClientPing { ticket, asks_back: false },
            restarted.now,
            restarted.now,
        )
        .unwrap();
    }
    assert_eq!(verdict(&restarted.present(&proof).0), Some(Refusal::Key));
}

#[test]
fn any_listed_key_is_accepted_and_a_revoked_key_ends_its_connections() {
    let mut lan = Lan::new(&[keyed(&["new", "old"]), keyed(&["old"])]);
    let (_, proof) = lan.proof();
    assert_eq!(verdict(&lan.present(&proof).0), None);
    assert_eq!(verdict(&lan.present(&Hello::new(4755, 0, 1500, 0).emit()).0), Some(Refusal::Key));
    lan.links[0].set_membership(keyed(&["new"]), lan.now);
    assert!(lan.actions(0).iter().any(|action| matches!(action, Action::Halt(_))));
    let (_, proof) = lan.proof();
    assert_eq!(verdict(&lan.present(&proof).0), Some(Refusal::Key));
}

#[test]
fn a_link_with_a_wrong_key_or_none_is_refused_and_both_ends_show_why() {
    let lan = Lan::new(&[keyed(&["a"]), keyed(&["b"]), keyed(&[])]);
    for link in &lan.links {
        let codes: Vec<_> =
            link.refused_endpoints(lan.now).map(|(_, last)| last.error.code()).collect();
        assert_eq!((link.peers().count(), codes), (0, vec!["key"; 2]));
    }
}

#[test]
fn an_address_follows_its_move_and_recorded_datagrams_do_not_move_it_back() {
    let mut lan = Lan::new(&vec![keyed(&["a"]); 3]);
    assert_eq!(lan.holder(inner(1)), Some(endpoint(1)));
    lan.silent = Some(1);
    lan.give(2, &[inner(1), inner(2)]);
    lan.pass(0);
    for wait in [0, 120] {
        lan.pass(wait);
        for (from, bytes) in lan.recorded.clone() {
            lan.links[0].handle_datagram(endpoint(from), endpoint(0), &bytes, lan.now);
        }
        assert_eq!(
            (lan.holder(inner(1)), lan.links[0].refusals().duplicate),
            (Some(endpoint(2)), 0)
        );
    }
    assert_eq!(lan.links[0].peers().count(), 1);
}

#[test]
fn a_duplicate_is_reported_by_both_holders_and_by_others_and_a_permanent_entry_wins() {
    let mut lan = Lan::new(&vec![keyed(&[]); 3]);
    lan.give(2, &[inner(1), inner(2)]);
    lan.pass(40);
    for link in &lan.links {
        let faults: Vec<_> = link.peers().filter_map(|peer| peer.last_error.as_ref()).collect();
        assert!(matches!(faults[..], [last] if last.error.to_string().contains("10.9.0.2")));
    }
    lan.links[0].set_neighbour(inner(2), Some(endpoint(7).into()), lan.now).unwrap();
    lan.pass(200);
    assert_eq!(
        (lan.holder(inner(1)), lan.holder(inner(2))),
        (Some(endpoint(2)), Some(endpoint(7)))
    );
}

#[test]
fn an_entry_lasts_while_its_member_answers_however_many_it_has_and_then_ages_out() {
    let mut lan = Lan::new(&vec![keyed(&[]); 2]);
    lan.give(1, &(100..200).map(inner).collect::<Vec<_>>());
    lan.links[0].resolve_address(inner(199), lan.now);
    lan.pass(600);
    assert_eq!((lan.holder(inner(1)), lan.holder(inner(199))), (None, Some(endpoint(1))));
    lan.give(1, &(100..199).map(inner).collect::<Vec<_>>());
    lan.pass(130);
    assert_eq!(lan.holder(inner(199)), None, "an address that no answer has room for");
    lan.silent = Some(1);
    lan.pass(40);
    assert_eq!(lan.links[0].neighbour(inner(100), lan.now).unwrap().state, NeighbourState::Stale);
    lan.pass(90);
    assert_eq!((lan.links[0].neighbours(lan.now).count(), lan.links[0].peers().count()), (0, 0));
}

#[test]
fn an_address_that_nobody_has_is_given_up_after_three_seconds_and_a_scan_asks_at_a_bounded_rate() {
    let mut lan = Lan::new(&vec![keyed(&[]); 2]);
    let (before, now) = (lan.recorded.len(), lan.now);
    for n in 0..4096_u32 {
        lan.links[0].resolve_address(n.to_be_bytes().into(), now);
    }
    let given_up = |lan: &mut Lan, seconds| {
        lan.pass(seconds);
        let is_it = |it: &&Action| matches!(it, Action::Order(_, Order::Unresolvable(_)));
        lan.actions(0).iter().filter(is_it).count()
    };
    assert_eq!([2, 1].map(|seconds| given_up(&mut lan, seconds)), [0, 4096]);
    assert!(
        (4048..4100).contains(&(lan.recorded.len() - before)),
        "{}",
        lan.recorded.len() - before
    );
}

#[test]
fn an_allowed_endpoint_beyond_the_limit_on_peers_gets_a_counted_refusal() {
    let mut lan = Lan::new(&[Membership { discover: false, ..keyed(&[]) }]);
    let mut verdicts =
        (1..).map(|port| verdict(&lan.present(&Hello::new(port, 0, 1500, 0).emit()).0));
    assert_eq!(verdicts.position(|verdict| verdict == Some(Refusal::Busy)), Some(MAX_PEERS));
    assert_eq!(lan.links[0].refusals().peers_full, 1);
}

#[test]
fn a_replayed_request_gets_the_list_of_members_once_a_second() {
    let seeded = Membership { seeds: vec![endpoint(0)], ..keyed(&["a"]) };
    let mut lan = Lan::new(&[keyed(&["a"]), seeded, keyed(&["a"])]);
    let parse = |bytes: &[u8]| Datagram::parse(bytes).unwrap();
    let is_it =
        |(from, bytes): &(usize, Vec<u8>)| *from == 1 && parse(bytes).purpose == RequestKind::Seed;
    let (_, request) = lan.recorded.iter().find(|it| is_it(it)).unwrap().clone();
    for tenth in 0..30 {
        let now = lan.now + Duration::from_millis(5000 + 100 * tenth);
        lan.links[0].handle_datagram(endpoint(1), endpoint(0), &request, now);
    }
    let said = std::iter::from_fn(|| lan.links[0].next_datagram());
    assert_eq!(
        said.filter(|it| matches!(parse(&it.bytes).payload, DatagramBody::Members(_))).count(),
        3
    );
}

#[test]
fn an_allowed_peer_lasts_while_it_is_sent_to() {
    let mut lan = Lan::new(&[Membership { discover: false, ..keyed(&[]) }]);
    let (welcome, now) = (lan.present(&Hello::new(4755, 0, 1500, 0).emit()).0, lan.now);
    let link = &mut lan.links[0];
    let lane = LaneId { peer: link.peers().next().unwrap().id(), queue: 0 };
    link.connection_wanted(lane, now);
    let Some(Action::Connect(id, ..)) = link.next_action() else { panic!("no connect") };
    link.handle_event(FabricEvent::Established(id, welcome, None), now);
    let ring = crate::ring::table::<(), ()>(1).0.open((), 2).unwrap();
    link.ring_opened(lane, Some(ring), now);
    link.outbound_greeted(lane, ring, &greeting(), now);
    link.connection_destroyed(ConnId::inbound(1), now);
    lan.pass(60);
    assert_eq!(lan.links[0].peers().count(), 1);
    lan.links[0].ring_died(lane, ring, None, lan.now);
    lan.pass(31);
    assert_eq!(lan.links[0].peers().count(), 0);
}

#[test]
fn a_link_local_source_is_learned_again_after_a_flush_until_newer_ones_have_replaced_it() {
    let mut lan = Lan::new(&[Membership::default()]);
    let source = |n| IpAddr::from([0xfe80, 0, 0, 0, 0, 0, 0, n]);
    let (link, now) = (&mut lan.links[0], lan.now);
    link.set_neighbour(inner(1), Some(endpoint(1).into()), now).unwrap();
    let peer = link.peers().next().unwrap().id();
    for n in 1..=5 {
        link.link_local_source_seen(peer, source(n), now);
    }
    assert_eq!(link.neighbour_count(), 1 + 4);
    link.flush_neighbours(now);
    assert_eq!(link.neighbour_count(), 1);
    link.resolve_address(source(1), now);
    link.resolve_address(source(2), now);
    assert_eq!((lan.holder(source(1)), lan.holder(source(2))), (None, Some(endpoint(1))));
}

#[test]
fn a_goodbye_needs_the_key_and_a_recorded_one_does_not_remove_the_next_daemon() {
    let mut lan = Lan::new(&[keyed(&["a"]), keyed(&["a"])]);
    lan.links[1].say_goodbye(lan.now);
    let goodbye = lan.links[1].next_datagram().unwrap().bytes;
    let hear = |lan: &mut Lan, bytes: &[u8]| {
        lan.links[0].handle_datagram(endpoint(1), endpoint(0), bytes, lan.now);
        lan.links[0].peer_count()
    };
    let forged = Datagram::parse(&goodbye).unwrap().emit(endpoint(1), Some(&Key::new(b"b")));
    assert_eq!([hear(&mut lan, &forged), hear(&mut lan, &goodbye)], [1, 0]);

    lan.links[1] = new_link(Config { local: endpoint(1), ..config() }, 77);
    lan.links[1].set_membership(keyed(&["a"]), lan.now);
    lan.links[1].set_up(true, lan.now);
    lan.pass(0);
    assert_eq!(hear(&mut lan, &goodbye), 1);
}

#[test]
fn an_optional_key_does_not_replace_allow() {
    let members = |secrets| {
        let membership = Membership { allow: Vec::new(), ..keyed(secrets) };
        Lan::new(&[membership.clone(), membership]).links[0].peer_count()
    };
    assert_eq!([members(&["a"]), members(&["a", "none"]), members(&["none", "a"])], [1, 0, 0]);
}
