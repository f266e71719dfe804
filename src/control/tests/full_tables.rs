//! Tests of invariant 10. [`Fleet::call`] checks that no call does much work, and these tests check
//! that all the work is still done.

use std::collections::BTreeSet;
use std::time::Duration;

use super::fleet::{Fleet, address, config, endpoint, lane, open_to_all};
use crate::control::{Action, MAX_NEIGHBOURS, MAX_PEERS, Membership};
use crate::rail::{ConnId, RailId};
use crate::wire::{Datagram, DatagramBody, Nonce, Refusal, RequestKind};
use crate::worker::Order;

#[expect(clippy::cast_possible_truncation, reason = "it is small")]
const PEERS: u32 = MAX_PEERS as u32;
const LAST: u32 = PEERS - 1;

fn is_kill(action: &Action) -> bool {
    matches!(action, Action::Kill(..))
}

fn with_rings() -> Fleet {
    let mut fleet = Fleet::new(1, PEERS);
    for n in 0..PEERS {
        fleet.open(lane(n, 0));
    }
    fleet
}

/// A link with a ring to every peer. Both ends have these keys.
fn with_keyed_rings(keys: &[&str]) -> Fleet {
    let mut fleet = Fleet::new(1, PEERS);
    fleet.call(|link, now| link.set_membership(open_to_all(false, keys), now));
    fleet.settle();
    for n in 0..PEERS {
        fleet.open_with(lane(n, 0), keys);
    }
    assert_eq!(fleet.count(|it| matches!(it, Action::Order(_, Order::Connected(..)))), MAX_PEERS);
    fleet
}

fn connect_all(fleet: &mut Fleet, key: Option<&str>) -> BTreeSet<ConnId> {
    (0..PEERS).map(|n| fleet.connect_from(n, key).unwrap()).collect()
}

/// A link with discovery on, and its first multicast request.
fn discovering(listed: u32) -> (Fleet, Vec<u8>) {
    let mut fleet = Fleet::new(1, listed);
    fleet.call(|link, now| link.set_membership(open_to_all(true, &[]), now));
    fleet.settle();
    let request = fleet.datagrams.remove(0).bytes;
    (fleet, request)
}

/// A link whose neighbour table is full of the addresses of one member.
fn with_one_large_member() -> Fleet {
    let (mut fleet, _) = discovering(0);
    for first in (0..).step_by(64).take(MAX_NEIGHBOURS / 64) {
        fleet.call(|link, now| link.resolve_address(address(first), now));
        fleet.advance();
        let request = fleet.datagrams.pop().unwrap().bytes;
        fleet.answer(0, &request, (first..first + 64).map(address).collect());
    }
    assert_eq!(fleet.link.neighbour_count(), MAX_NEIGHBOURS);
    fleet.actions.clear();
    fleet
}

#[test]
fn going_down_and_up_at_once_ends_every_old_connection_and_no_new_one() {
    let mut fleet = with_rings();
    let old = connect_all(&mut fleet, None);
    fleet.call(|link, now| link.set_up(false, now));
    fleet.call(|link, now| link.set_up(true, now));
    assert!(fleet.link.has_pending_work() && fleet.is_due());
    fleet.connect_from(LAST, None).unwrap();
    fleet.open(lane(LAST - 1, 0));
    fleet.settle();
    assert_eq!(fleet.actions.iter().filter(|it| is_kill(it)).count(), MAX_PEERS);
    assert_eq!((fleet.halted(), fleet.link.connections().outbound), (old, 1));
}

#[test]
fn going_down_with_many_queues_is_done_in_slices_too() {
    let mut fleet = Fleet::new(64, 100);
    for n in 0..100 {
        for queue in 0..64 {
            fleet.open(lane(n, queue));
        }
    }
    fleet.call(|link, now| link.set_up(false, now));
    fleet.settle();
    assert_eq!(fleet.count(is_kill), 6400);
}

#[test]
fn a_key_that_is_revoked_and_restored_at_once_still_ends_its_connections() {
    let [old, new] = ["old", "new"];
    let mut fleet = with_keyed_rings(&[old]);
    let before = connect_all(&mut fleet, Some(old));
    fleet.actions.clear();

    fleet.call(|link, now| link.set_membership(open_to_all(false, &[new]), now));
    assert_eq!(fleet.connect_with(LAST, &[old, new]), Err(Refusal::Key));
    fleet.call(|link, now| link.set_membership(open_to_all(false, &[old]), now));
    let after = fleet.connect_from(LAST - 1, Some(old)).unwrap();
    fleet.settle();
    // The peers have proved the revoked key too, so the rings may not finish their sends.
    assert_eq!(fleet.actions.iter().filter(|it| is_kill(it)).count(), MAX_PEERS);
    assert!(!before.contains(&after));
    assert_eq!(fleet.halted(), before);
}

#[test]
fn a_new_first_key_replaces_every_ring_and_kills_none() {
    let mut fleet = with_keyed_rings(&["old", "new"]);
    fleet.call(|link, now| link.set_membership(open_to_all(false, &["new", "old"]), now));
    fleet.settle();
    let retired = fleet.actions.iter().filter_map(|action| match action {
        Action::Order(_, Order::Retire(peer, _)) => Some(*peer),
        _ => None,
    });
    assert_eq!(retired.collect::<BTreeSet<_>>().len(), MAX_PEERS);
    assert_eq!(fleet.count(is_kill), 0);
}

#[test]
fn an_outsider_is_refused_from_the_moment_of_the_change() {
    let mut fleet = Fleet::new(1, 0);
    let allow = (0..PEERS).map(|n| endpoint(n).ip().into()).collect();
    fleet.call(|link, now| link.set_membership(Membership { allow, ..Membership::default() }, now));
    let all = connect_all(&mut fleet, None);
    fleet.call(|link, now| link.set_membership(Membership::default(), now));
    assert!(fleet.link.peer_count() > MAX_PEERS / 2);
    assert_eq!(fleet.connect_from(LAST, None), Err(Refusal::Unlisted));
    fleet.settle();
    assert_eq!((fleet.halted(), fleet.link.peer_count()), (all, 0));
}

#[test]
fn the_idle_timeout_reaches_every_connection() {
    let mut fleet = with_rings();
    let inbound = connect_all(&mut fleet, None);
    fleet.pass(Duration::from_mins(6));
    assert_eq!(fleet.halted(), inbound);
}

#[test]
fn a_leaking_queue_is_rebuilt_once_the_last_of_its_connections_is_destroyed() {
    let is_rebuild = |action: &Action| matches!(action, Action::Order(0, Order::Rebuild(_)));
    let mut fleet = Fleet::new(1, PEERS);
    let all = connect_all(&mut fleet, None);
    fleet.call(|link, now| link.receive_queue_leaking(RailId::default(), 0, now));
    assert_eq!(fleet.connect_from(0, None), Err(Refusal::Busy));
    fleet.settle();
    assert_eq!(fleet.halted(), all);
    for id in all {
        assert_eq!(fleet.count(is_rebuild), 0);
        fleet.call(|link, now| link.connection_destroyed(id, now));
    }
    assert_eq!(fleet.count(is_rebuild), 1);
}

#[test]
fn a_flush_deletes_all_the_addresses_of_a_member_but_one_that_it_confirms_meanwhile() {
    let mut fleet = with_one_large_member();
    fleet.now += Duration::from_secs(1);
    fleet.advance();
    let request = fleet.datagrams.pop().unwrap().bytes;
    fleet.call(crate::control::Link::flush_neighbours);
    assert!(fleet.link.has_pending_work());
    fleet.answer(0, &request, vec![address(60_000)]);
    fleet.settle();
    let left: Vec<_> = fleet.link.neighbours(fleet.now).map(|view| view.dst).collect();
    assert_eq!(left, [address(60_000)]);
}

#[test]
fn a_member_that_loses_admission_takes_all_its_addresses_with_it() {
    let mut fleet = with_one_large_member();
    let nobody = Membership { discover: true, ..Membership::default() };
    fleet.call(|link, now| link.set_membership(nobody, now));
    assert!(fleet.link.peer_count() == 0 && fleet.link.has_pending_work());
    fleet.settle();
    let deleted = fleet.count(|it| matches!(it, Action::Order(_, Order::Neighbour(_, None))));
    assert_eq!((deleted, fleet.link.neighbour_count()), (MAX_NEIGHBOURS, 0));
}

#[test]
fn all_the_addresses_of_a_silent_member_age_out() {
    let mut fleet = with_one_large_member();
    fleet.pass(Duration::from_secs(130));
    assert_eq!((fleet.link.peer_count(), fleet.link.neighbour_count()), (0, 0));
}

#[test]
fn a_discovery_round_asks_every_seed_and_every_peer() {
    let mut fleet = Fleet::new(1, PEERS);
    let seeds = (PEERS..2 * PEERS).map(endpoint).collect();
    fleet
        .call(|link, now| link.set_membership(Membership { seeds, ..open_to_all(true, &[]) }, now));
    fleet.settle();
    let asked: BTreeSet<_> = fleet.datagrams.iter().map(|it| it.to).collect();
    assert_eq!([asked.len(), fleet.datagrams.len()], [1 + 2 * MAX_PEERS; 2]);
}

#[test]
fn resolution_sends_unicast_only_to_the_peers_that_multicast_does_not_reach() {
    let (mut fleet, request) = discovering(PEERS);
    for n in 1000..PEERS {
        fleet.answer(n, &request, Vec::new());
    }
    fleet.datagrams.clear();
    fleet.call(|link, now| link.resolve_address(address(PEERS), now));
    fleet.settle();
    let asked: Vec<_> = fleet.datagrams.iter().filter_map(|it| it.to).collect();
    assert_eq!(asked, (0..1000).map(endpoint).collect::<Vec<_>>());
}

#[test]
fn a_seed_names_every_other_member_unless_the_requester_loses_admission_meanwhile() {
    let (mut fleet, request) = discovering(0);
    for n in 0..PEERS {
        fleet.answer(n, &request, Vec::new());
    }
    let ask = |fleet: &mut Fleet, n| {
        let (purpose, nonce, payload) =
            (RequestKind::Seed, Nonce::default(), DatagramBody::Ask(None));
        let request = Datagram { purpose, network_id: 0, edition: 0, nonce, payload };
        fleet.datagrams.clear();
        fleet.call(|link, now| {
            link.handle_datagram(
                endpoint(n),
                config().local,
                &request.emit(endpoint(n), None),
                now,
            );
        });
    };
    let named = |fleet: &mut Fleet| {
        fleet.settle();
        let mut named = Vec::new();
        for bytes in fleet.datagrams.iter().map(|it| &it.bytes) {
            if let DatagramBody::Members(members) = Datagram::parse(bytes).unwrap().payload {
                named.extend(members);
            }
        }
        named.sort();
        named
    };
    ask(&mut fleet, 0);
    assert_eq!(named(&mut fleet), (1..PEERS).map(endpoint).collect::<Vec<_>>());

    ask(&mut fleet, 1);
    let allow = (2..PEERS).map(|n| endpoint(n).ip().into()).collect();
    fleet
        .call(|link, now| link.set_membership(Membership { allow, ..open_to_all(true, &[]) }, now));
    assert_eq!(named(&mut fleet).len(), 64);
}
