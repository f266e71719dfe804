//! Tests of admission and discovery among links that are connected by function calls.

use std::net::IpAddr;
use std::time::Duration;

use super::fleet::{self, Fleet, config, new_link, open_to_all};
use super::lan::{Lan, endpoint, inner, member};
use super::other_end::{OtherEnd, key, with_keys};
use crate::control::{Action, Config, MAX_PEERS, Membership, NeighbourState};
use crate::rail::LaneId;
use crate::wire::{Datagram, DatagramBody, Refusal, RequestKind};
use crate::worker::Order;

fn keyed(lines: &[&str]) -> Membership {
    member(with_keys(lines))
}

/// A link that has no peers, and allows any.
fn open_link() -> Fleet {
    let mut fleet = Fleet::new(1, 0);
    fleet.call(|link, now| link.set_membership(open_to_all(false, &[]), now));
    fleet.settle();
    fleet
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
        lan.orders[0].drain(..).filter(|it| matches!(it, Order::Unresolvable(_))).count()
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
    let mut fleet = open_link();
    let mut outcomes = (1..).map(|port| {
        fleet.actions.clear();
        fleet.connect(&OtherEnd::at((fleet::endpoint(0).ip(), port).into()))
    });
    assert_eq!(outcomes.position(|outcome| outcome == Err(Refusal::Busy)), Some(MAX_PEERS));
    assert_eq!(fleet.link.refusals().peers_full, 1);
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
    let mut fleet = open_link();
    let inbound = fleet.connect_from(0, None).unwrap();
    let lane = LaneId { peer: fleet.link.peers().next().unwrap().id(), queue: 0 };
    fleet.call(|link, now| link.connection_wanted(lane, now));
    let Some(Action::Connect(id, ..)) = fleet.actions.pop() else { panic!("no connect") };
    fleet.accept(id);
    fleet.call(|link, now| link.connection_destroyed(inbound, now));
    fleet.pass(Duration::from_mins(1));
    assert_eq!(fleet.link.peers().count(), 1);
    fleet.call(|link, now| link.ring_died(id, None, now));
    fleet.pass(Duration::from_secs(31));
    assert_eq!(fleet.link.peers().count(), 0);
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
    let forged =
        Datagram::parse(&goodbye).unwrap().emit(endpoint(1), Some(&key("b").discovery_key()));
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
