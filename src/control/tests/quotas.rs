//! Tests of the limits on inbound connections that have not completed their handshake.

use std::time::Duration;

use super::fleet::{Fleet, config, endpoint, open_to_all};
use super::other_end::{OtherEnd, with_keys};
use crate::control::Action;
use crate::rail::{ConnId, FabricEvent};
use crate::wire::{Goodbye, Refusal, Reply};

const FOR_EACH_SOURCE: usize = 8;
const FOR_STRANGERS: usize = 32;
const FOR_PEERS: usize = 128;
const WAITING: usize = 1024;
/// The number of the first endpoint that the link does not list.
const STRANGER: u32 = 1000;

fn link_with_key(listed: u32) -> Fleet {
    let mut fleet = Fleet::new(1, listed);
    fleet.call(|link, now| link.set_membership(open_to_all(false, &["a"]), now));
    fleet.settle();
    fleet.actions.clear();
    fleet
}

fn caller(n: u32) -> OtherEnd {
    OtherEnd::at(endpoint(n)).with(&with_keys(&["a"]))
}

/// Makes requests that never begin their handshake.
fn flood(fleet: &mut Fleet, sources: impl Iterator<Item = u32>, each: usize) {
    for source in sources.map(caller) {
        for _ in 0..each {
            fleet.request(&source);
        }
    }
}

/// Takes the actions, and returns the requests that were accepted.
fn accepted(fleet: &mut Fleet) -> Vec<ConnId> {
    let accepted = |action| if let Action::Accept(id, ..) = action { Some(id) } else { None };
    fleet.actions.drain(..).filter_map(accepted).collect()
}

/// Ends a handshake as if its sender had hung up.
fn hang_up(fleet: &mut Fleet, id: ConnId) {
    fleet.call(|link, now| link.inbound_ended(id, None, now));
    fleet.call(|link, now| link.connection_destroyed(id, now));
    fleet.settle();
}

#[test]
fn one_address_has_one_quota_whichever_ports_it_names() {
    let mut fleet = link_with_key(0);
    for port in 1..100 {
        let endpoint = (endpoint(STRANGER).ip(), port).into();
        fleet.request(&OtherEnd { endpoint, ..caller(STRANGER) });
    }
    assert_eq!(accepted(&mut fleet).len(), FOR_EACH_SOURCE);
    assert_eq!(fleet.link.peer_count(), 0);
}

#[test]
fn strangers_and_known_peers_have_separate_quotas() {
    let mut fleet = link_with_key(200);
    flood(&mut fleet, STRANGER..STRANGER + 200, 1);
    assert_eq!(accepted(&mut fleet).len(), FOR_STRANGERS);
    flood(&mut fleet, 0..200, 1);
    assert_eq!(accepted(&mut fleet).len(), FOR_PEERS);
}

#[test]
fn a_known_peer_connects_at_once_during_a_flood_that_has_filled_the_queue() {
    let mut fleet = link_with_key(1);
    flood(&mut fleet, STRANGER..STRANGER + 500, 4);
    let busy = Reply(Err(Refusal::Busy)).emit();
    let refused = fleet.count(|it| matches!(it, Action::Reject(_, reply) if *reply == busy));
    assert_eq!(refused, 2000 - FOR_STRANGERS - WAITING);
    assert!(fleet.connect(&caller(0)).is_ok());
}

#[test]
fn a_new_member_waits_for_one_request_of_each_flooding_source_and_not_for_all() {
    let mut fleet = link_with_key(0);
    flood(&mut fleet, STRANGER..STRANGER + 4, 500);
    let (in_progress, member) = (accepted(&mut fleet), caller(0));
    let id = fleet.request(&member);
    assert_eq!(fleet.reply_to(id), None);
    for &other in &in_progress[..5] {
        hang_up(&mut fleet, other);
    }
    let reply = fleet.reply_to(id).expect("a turn");
    assert_eq!(fleet.greet(&member, id, &reply), Ok(()));
}

#[test]
fn a_completed_handshake_makes_room_for_a_waiting_request() {
    let mut fleet = link_with_key(1);
    let ids: Vec<_> = (0..=FOR_EACH_SOURCE).map(|_| fleet.request(&caller(0))).collect();
    assert_eq!(fleet.reply_to(ids[FOR_EACH_SOURCE]), None);
    let reply = fleet.reply_to(ids[0]).unwrap();
    fleet.greet(&caller(0), ids[0], &reply).unwrap();
    fleet.settle();
    assert_eq!(accepted(&mut fleet), ids);
}

#[test]
fn a_sources_newest_request_starts_first() {
    let mut fleet = link_with_key(1);
    let ids: Vec<_> = (0..FOR_EACH_SOURCE + 3).map(|_| fleet.request(&caller(0))).collect();
    for (&running, &newest) in accepted(&mut fleet).iter().zip(ids.iter().rev()).take(3) {
        hang_up(&mut fleet, running);
        assert_eq!(accepted(&mut fleet), [newest], "a stale request took the place");
    }
}

#[test]
fn a_silent_handshake_ends_at_the_peer_timeout() {
    let (mut fleet, step) = (link_with_key(0), Duration::from_millis(1));
    let id = fleet.request(&caller(STRANGER));
    fleet.event(FabricEvent::Established(id, Vec::new(), None));
    fleet.pass(config().peer_timeout.saturating_sub(step));
    assert!(fleet.halted().is_empty());
    fleet.pass(step);
    assert_eq!(fleet.halted(), [id].into());
}

#[test]
fn strangers_begin_tls_handshakes_at_a_bounded_rate() {
    let (mut fleet, mut begun) = (link_with_key(0), 0);
    // Each handshake ends at once, so that only the rate holds requests back.
    for _ in 0..1000 {
        flood(&mut fleet, STRANGER..STRANGER + 2, 1);
        fleet.pass(Duration::from_millis(1));
        for id in accepted(&mut fleet) {
            begun += 1;
            hang_up(&mut fleet, id);
        }
    }
    assert!((700..=256 + 500).contains(&begun), "{begun}");
}

#[test]
fn a_handshake_that_is_incomplete_or_fails_replaces_no_connection() {
    let mut fleet = link_with_key(1);
    let working = fleet.connect(&caller(0)).unwrap();
    flood(&mut fleet, 0..1, 1);
    assert_eq!(fleet.connect_with(0, &["b", "a"]), Err(Refusal::Key));
    fleet.pass(Duration::from_secs(20));
    assert!(!fleet.halted().contains(&working));
}

#[test]
fn a_forged_message_ends_only_the_connection_on_which_it_arrived() {
    let mut fleet = link_with_key(2);
    let [forger, _] = [0, 1].map(|n| fleet.connect(&caller(n)).unwrap());
    fleet.call(|link, now| link.inbound_ended(forger, Some(Goodbye::Forged), now));
    fleet.settle();
    assert_eq!(fleet.halted(), [forger].into());
}
