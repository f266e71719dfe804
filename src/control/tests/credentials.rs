//! Tests of what keys and certificates let a peer do, and of what happens when they change.

use super::fleet::{self, Fleet, config, lane, open_to_all};
use super::lan::{Lan, endpoint, inner, member};
use super::other_end::{Line, OtherEnd, issue, ring, welcome, with_certificate, with_keys};
use crate::control::{Action, ConnectionCounts, Membership, PeerError};
use crate::rail::{ConnId, FabricEvent};
use crate::wire::{Credentials, Datagram, DatagramBody, Goodbye, Issued, Refusal};
use crate::worker::{Answer, Order};

const DAY: u64 = 86_400;

/// A link with one listed peer and these keys.
fn with_listed_peer(keys: &[&str]) -> Fleet {
    let mut fleet = Fleet::new(1, 1);
    fleet.call(|link, now| link.set_membership(open_to_all(false, keys), now));
    fleet.settle();
    fleet.actions.clear();
    fleet
}

fn peer_with_key(name: &str) -> OtherEnd {
    OtherEnd::at(fleet::endpoint(0)).with(&with_keys(&[name]))
}

/// The certificate of link `n`, for its one inner address.
fn certificate(n: usize, seconds: u64) -> Issued {
    issue(&format!("host{n}"), &[inner(n)], seconds)
}

fn certified(n: usize) -> Membership {
    member(with_certificate(&certificate(n, DAY), &[]))
}

fn without_discovery(credentials: Credentials) -> Membership {
    Membership { discover: false, ..member(credentials) }
}

/// Two links with a connection in each direction.
fn connected(certificates: [&Issued; 2]) -> Lan {
    let mut lan = Lan::new(&certificates.map(|it| without_discovery(with_certificate(it, &[]))));
    assert!(lan.connect(0, 1) && lan.connect(1, 0));
    lan
}

fn last_error(lan: &Lan) -> Option<&PeerError> {
    Some(&lan.links[0].peers().next()?.last_error.as_ref()?.error)
}

#[test]
fn a_recorded_sender_is_refused_and_does_not_replace_the_real_connection() {
    let (mut fleet, peer) = (with_listed_peer(&["a"]), peer_with_key("a"));
    let id = fleet.request(&peer);
    let reply = fleet.reply_to(id).unwrap();
    let line = Line { link: &mut fleet.link, id, local: config().local, now: fleet.now };
    let recorded = peer.greet(line, &reply);
    assert!(recorded.greeted.is_ok());

    let id = fleet.request(&peer);
    fleet.event(FabricEvent::Established(id, Vec::new(), None));
    for flight in recorded.flights {
        fleet.call(|link, now| link.flight_received(id, &flight, now));
    }
    let is_refusal =
        |it: &Action| matches!(it, Action::Order(_, Order::Answer(_, _, Answer::Refuse(_))));
    assert!(fleet.actions.iter().any(is_refusal), "{:?}", fleet.actions);
    assert!(fleet.halted().iter().all(|&halted| halted == id));
}

#[test]
fn a_recorded_receiver_gets_no_packets() {
    let (mut fleet, peer) = (with_listed_peer(&["a"]), peer_with_key("a"));
    let attempt = |fleet: &mut Fleet| -> (ConnId, Vec<u8>) {
        fleet.call(|link, now| assert!(link.reset_peer(fleet::endpoint(0), now)));
        fleet.call(|link, now| link.connection_wanted(lane(0, 0), now));
        let Some(Action::Connect(id, _, request, _)) = fleet.actions.pop() else { panic!() };
        (id, request)
    };
    let is_connected = |it: &Action| matches!(it, Action::Order(_, Order::Connected(..)));
    let (id, request) = attempt(&mut fleet);
    let line = Line { link: &mut fleet.link, id, local: config().local, now: fleet.now };
    let recorded = peer.accept(line, &request);
    assert!(recorded.actions.iter().any(is_connected));

    let (id, _) = attempt(&mut fleet);
    fleet.event(FabricEvent::Established(id, welcome(), None));
    fleet.call(|link, now| link.ring_opened(id, Some(ring()), now));
    for flight in recorded.flights {
        fleet.call(|link, now| link.flight_received(id, &flight, now));
    }
    assert!(!fleet.actions.iter().any(is_connected));
    assert_eq!(fleet.count(|it| matches!(it, Action::Order(_, Order::SendGoodbye(..)))), 1);
}

#[test]
fn a_handshake_that_was_meant_for_another_member_is_refused() {
    let (mut fleet, peer) = (with_listed_peer(&["a"]), peer_with_key("a"));
    let id = fleet.request(&peer);
    let reply = fleet.reply_to(id).unwrap();
    let line = Line { link: &mut fleet.link, id, local: fleet::endpoint(5), now: fleet.now };
    assert_eq!(peer.greet(line, &reply).greeted, Err(Goodbye::Handshake));
}

#[test]
fn any_listed_key_is_accepted_and_a_revoked_key_ends_its_connections() {
    let mut fleet = with_listed_peer(&["new", "old"]);
    let id = fleet.connect_with(0, &["old", "new"]).unwrap();
    assert_eq!(fleet.connect_from(0, None), Err(Refusal::Key));
    assert!(!fleet.halted().contains(&id));
    fleet.call(|link, now| link.set_membership(open_to_all(false, &["new"]), now));
    fleet.settle();
    assert!(fleet.halted().contains(&id));
    assert_eq!(fleet.connect_with(0, &["old", "new"]), Err(Refusal::Key));
}

#[test]
fn an_unsigned_answer_changes_no_table_until_a_handshake_has_authenticated_its_sender() {
    let mut lan = Lan::before_any_traffic(&[certified(0), certified(1)]);
    lan.loses_requests = true;
    lan.pass(5);
    let is_claim = |bytes| matches!(Datagram::parse(bytes).unwrap().payload, DatagramBody::Have(_));
    assert!(lan.recorded.iter().any(|(from, bytes)| *from == 1 && is_claim(bytes)));
    assert_eq!((lan.links[0].peer_count(), lan.links[0].neighbour_count()), (0, 0));

    lan.loses_requests = false;
    lan.pass(40);
    assert_eq!(lan.holder(inner(1)), Some(endpoint(1)));
}

#[test]
fn a_question_of_another_protocol_version_is_refused_for_its_version_and_not_for_its_key() {
    let keyed = || member(with_keys(&["one"]));
    let mut lan = Lan::before_any_traffic(&[keyed(), keyed()]);
    lan.pass(1);
    let is_question = |bytes| Datagram::parse(bytes).unwrap().payload == DatagramBody::Ask(None);
    let recorded = lan.recorded.iter().find(|(from, bytes)| *from == 1 && is_question(bytes));
    let mut question = recorded.unwrap().1.clone();
    question[7] += 1;
    lan.links[0].handle_datagram(endpoint(1), endpoint(0), &question, lan.now);
    assert!(matches!(last_error(&lan), Some(PeerError::Version)));
}

#[test]
fn a_certified_members_goodbye_counts_only_if_it_is_signed() {
    let mut lan = Lan::new(&[certified(0), certified(1)]);
    lan.pass(1);
    lan.links[1].say_goodbye(lan.now);
    let goodbyes: Vec<_> = std::iter::from_fn(|| lan.links[1].next_datagram()).collect();
    let mut hear = |strip_signature: bool| {
        for goodbye in &goodbyes {
            let unsigned = Datagram::parse(&goodbye.bytes).unwrap().emit(endpoint(1), None);
            let bytes = if strip_signature { &unsigned } else { &goodbye.bytes };
            lan.links[0].handle_datagram(endpoint(1), endpoint(0), bytes, lan.now);
        }
        lan.holder(inner(1))
    };
    assert_eq!([hear(true), hear(false)], [Some(endpoint(1)), None]);
}

#[test]
fn a_certified_peer_cannot_claim_an_address_that_is_not_in_its_certificate() {
    let mut lan = Lan::new(&[certified(0), certified(1), certified(2)]);
    lan.give(1, &[inner(1), inner(2), inner(9)]);
    lan.links[0].resolve_address(inner(9), lan.now);
    for _ in 0..40 {
        lan.pass(1);
        let holders = [1, 2, 9].map(|n| lan.holder(inner(n)));
        assert_eq!(holders, [Some(endpoint(1)), Some(endpoint(2)), None]);
    }
}

#[test]
fn a_permanent_neighbour_for_an_uncertified_address_gets_no_packets_and_the_peer_shows_why() {
    let credentials = [0, 1].map(|n| with_certificate(&certificate(n, DAY), &[]));
    let mut lan = Lan::new(&credentials.map(without_discovery));
    lan.links[0].set_neighbour(inner(9), Some(endpoint(1).into()), lan.now).unwrap();
    assert!(!lan.connect(0, 1), "the packets that waited may be for that address");
    assert!(matches!(
        lan.orders[0][..],
        [.., Order::Neighbour(dst, None), Order::GiveUp(..)] if dst == inner(9)
    ));
    assert!(lan.connect(0, 1));
    assert!(matches!(last_error(&lan), Some(PeerError::Uncertified(dst)) if *dst == inner(9)));
}

#[test]
fn connections_end_when_the_peers_certificate_expires() {
    let mut lan = connected([&certificate(0, DAY), &certificate(1, 30)]);
    // The peer does not close the connections itself, because its clock is slow.
    lan.stopped_clock = Some(1);
    lan.pass(28);
    assert_eq!(lan.links[0].connections(), ConnectionCounts { outbound: 1, inbound: 1 });
    lan.pass(4);
    assert_eq!(lan.links[0].connections().total(), 0);
    assert_eq!(last_error(&lan).map(PeerError::code), Some("expired"));
    assert!(!lan.connect(0, 1) && !lan.connect(1, 0));
}

#[test]
fn connections_outlast_the_expiry_of_a_certificate_that_was_renewed() {
    let mut lan = connected([&certificate(0, DAY), &certificate(1, 30)]);
    let renewed = with_certificate(&certificate(1, DAY), &[]);
    lan.links[1].set_membership(without_discovery(renewed), lan.now);
    lan.pass(1);
    assert!(lan.connect(0, 1) && lan.connect(1, 0), "both ends have replaced their rings");
    lan.pass(40);
    assert_eq!(lan.links[0].connections(), ConnectionCounts { outbound: 1, inbound: 1 });
    assert!(last_error(&lan).is_none());
}

#[test]
fn connections_end_when_the_peers_certificate_is_revoked_and_not_when_another_is() {
    let [own, peers, other] = [0, 1, 2].map(|n| certificate(n, DAY));
    let mut lan = connected([&own, &peers]);
    for (revoked, remaining) in [(&other, 2), (&peers, 0)] {
        lan.links[0].set_membership(without_discovery(with_certificate(&own, &[revoked])), lan.now);
        lan.pass(0);
        assert_eq!(lan.links[0].connections().total(), remaining);
    }
    assert_eq!(last_error(&lan).map(PeerError::code), Some("revoked"));
    assert!(!lan.connect(0, 1) && !lan.connect(1, 0));
}
