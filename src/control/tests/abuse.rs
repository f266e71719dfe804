//! Tests of what a stranger, or a member that has lost its trust, can do through discovery.

use std::net::SocketAddr;

use super::lan::{Lan, endpoint, inner, member};
use super::other_end::{issue, with_certificate};
use crate::control::{Action, Membership};
use crate::wire::{Datagram, DatagramBody, RequestKind};
use crate::worker::Order;

/// The membership of link `n`, with a new certificate for these inner addresses.
fn certified(n: usize, addresses: &[usize]) -> Membership {
    let addresses: Vec<_> = addresses.iter().map(|&it| inner(it)).collect();
    member(with_certificate(&issue(&format!("host{n}"), &addresses, 86_400), &[]))
}

#[test]
fn a_discovery_key_does_not_outlast_the_certificate_that_it_was_given_for() {
    let mut lan = Lan::new(&[certified(0, &[0]), certified(1, &[1])]);
    lan.pass(2);
    lan.links[1].say_goodbye(lan.now);
    let goodbyes: Vec<_> = std::iter::from_fn(|| lan.links[1].next_datagram()).collect();
    assert!(!goodbyes.is_empty());

    lan.links[1].set_up(true, lan.now);
    lan.links[1].set_membership(certified(1, &[1]), lan.now);
    lan.pass(5);
    for goodbye in &goodbyes {
        lan.links[0].handle_datagram(endpoint(1), endpoint(0), &goodbye.bytes, lan.now);
    }
    assert_eq!(lan.holder(inner(1)), Some(endpoint(1)));
}

#[test]
fn an_idle_member_learns_of_an_address_that_a_renewal_adds() {
    let mut lan = Lan::new(&[certified(0, &[0]), certified(1, &[1])]);
    lan.pass(20);
    assert_eq!(lan.links[0].connections().total(), 0);
    lan.links[1].set_membership(certified(1, &[1, 9]), lan.now);
    lan.pass(2);
    lan.give(1, &[inner(1), inner(9)]);
    lan.pass(5);
    assert_eq!(lan.holder(inner(9)), Some(endpoint(1)));
}

#[test]
fn a_packet_for_a_withheld_address_prompts_a_look_at_the_peers_certificate() {
    let listed = |membership| Membership { discover: false, ..membership };
    let mut lan = Lan::new(&[certified(0, &[0]), certified(1, &[1])].map(listed));
    lan.links[0].set_neighbour(inner(9), Some(endpoint(1).into()), lan.now).unwrap();
    assert!(!lan.connect(0, 1));
    lan.pass(20);
    lan.silent = Some(1);
    lan.links[1].set_membership(listed(certified(1, &[1, 9])), lan.now);
    lan.pass(20);

    lan.silent = None;
    lan.orders[0].clear();
    lan.links[0].resolve_address(inner(9), lan.now);
    lan.pass(1);
    let restores = |it: &Order| matches!(it, Order::Neighbour(dst, Some(_)) if *dst == inner(9));
    assert!(lan.orders[0].iter().any(restores));
}

#[test]
fn unsigned_replies_from_many_ports_cause_few_handshakes() {
    let mut lan = Lan::new(&[certified(0, &[0])]);
    lan.pass(1);
    let question = Datagram::parse(&lan.recorded.last().unwrap().1).unwrap();
    let reply = Datagram { payload: DatagramBody::Have(Vec::new()), ..question };
    // The group is shared by all ports, so a reply to it counts only from the link's own.
    let reply = Datagram { purpose: RequestKind::Direct, ..reply };
    let link = &mut lan.links[0];
    for port in 1..=100 {
        let from = SocketAddr::new(endpoint(5).ip(), port);
        link.handle_datagram(from, endpoint(0), &reply.emit(from, None), lan.now);
    }
    link.advance(lan.now);
    let actions = std::iter::from_fn(|| link.next_action());
    assert_eq!(actions.filter(|it| matches!(it, Action::Connect(..))).count(), 8);
}
