//! The source addresses that a peer with a certificate may use.

use std::net::IpAddr;
use std::sync::Arc;

use super::rig::{Rig, authenticated};
use crate::packet::routing::{Action, Lookup, Route, RouteTarget, Routes, Rule, Scope};
use crate::packet::{Checksum, IcmpReason, Offload, Offloads, build_icmp_error};
use crate::rail::PeerId;
use crate::wire::{Tag, frame_header};
use crate::worker::{Authenticated, BusyPoll, Loss, Order, Tuning};

const TAG: Tag = Tag(1);

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn route(prefix: &str, way: RouteTarget) -> Route {
    Route { prefix: prefix.parse().unwrap(), policy: None, metric: 0, way }
}

fn via(gateways: &[&str]) -> RouteTarget {
    RouteTarget::Hops(gateways.iter().map(|gateway| (Some(address(gateway)), 1)).collect())
}

/// A worker with a connection from peer 1. The address 10.0.0.N belongs to peer N.
fn certified_rig() -> Rig {
    let mut rig = Rig::new(2);
    let certified = Some(["10.0.0.1", "10.0.0.200", "fd00::1"].map(address).into());
    rig.admit_as(TAG, Authenticated { certified, ..authenticated(PeerId(1), TAG) });
    rig.order(Order::Routes(Arc::new(Routes::new(vec![
        route("10.5.0.0/16", via(&["10.0.0.1"])),
        route("10.5.5.0/24", via(&["10.0.0.2"])),
        route("10.6.0.0/16", via(&["10.0.0.2", "10.0.0.1", "10.0.0.3"])),
        route("10.7.0.0/16", via(&["10.0.0.200"])),
        route("10.5.0.9/32", RouteTarget::Local),
        route("fe80::9/128", RouteTarget::Local),
    ]))));
    rig.order(Order::Neighbour(address("fe80::1"), Some(PeerId(1))));
    rig.order(Order::Neighbour(address("fe80::2"), Some(PeerId(2))));
    rig
}

fn packet(source: &str, destination: &str) -> Vec<u8> {
    let headers = match (address(source), address(destination)) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            etherparse::PacketBuilder::ipv4(from.octets(), to.octets(), 64)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            etherparse::PacketBuilder::ipv6(from.octets(), to.octets(), 64)
        }
        _ => panic!("the families differ"),
    };
    let mut packet = Vec::new();
    headers.udp(1, 2).write(&mut packet, &[0; 1400]).unwrap();
    packet
}

fn accepts_with(rig: &mut Rig, packet: &[u8], offload: Offload) -> bool {
    let before = rig.dropped(Loss::WrongSource);
    let writes = rig.receive(TAG, &[&frame_header(packet.len(), offload)[..], packet].concat());
    assert_eq!(rig.dropped(Loss::WrongSource) - before, u64::from(writes == 0));
    writes == 1
}

fn accepts_from(rig: &mut Rig, source: &str) -> bool {
    let destination = if address(source).is_ipv4() { "10.5.0.9" } else { "fd00::9" };
    accepts_with(rig, &packet(source, destination), Offload::default())
}

fn tuning(mtu: u16, source_check: bool) -> Order {
    let (offloads, busy_poll) = (Offloads::NONE, BusyPoll::Auto);
    let underlay = Vec::new();
    Order::Configure(Tuning { offloads, merges: offloads, mtu, busy_poll, underlay, source_check })
}

#[test]
fn a_source_must_be_in_the_certificate_or_be_routed_to_its_peer() {
    let mut rig = certified_rig();
    for source in ["10.0.0.1", "fd00::1", "10.5.1.1", "10.6.0.1", "10.7.0.1", "0.0.0.0", "::"] {
        assert!(accepts_from(&mut rig, source), "{source}");
    }
    for source in ["10.0.0.2", "10.0.0.99", "fd00::2", "10.5.5.1", "10.5.0.9"] {
        assert!(!accepts_from(&mut rig, source), "a forged source was accepted: {source}");
    }
}

#[test]
fn the_reverse_lookup_follows_routing_rules() {
    let mut rig = certified_rig();
    let main = Rule::main(false);
    let Action::Lookup(lookup) = main.action else { panic!("the main rule is a lookup") };
    let mut first =
        Rule { priority: 1, action: Action::Lookup(Lookup { table: 7, ..lookup }), ..main.clone() };
    first.selector.from = Some("10.5.0.9/32".parse().unwrap());
    let policy = Some(Scope { table: 7, source: None, tos: 0 });
    let routes = vec![
        Route { policy, ..route("10.8.0.0/16", via(&["10.0.0.1"])) },
        route("10.8.0.0/16", via(&["10.0.0.2"])),
    ];
    rig.order(Order::Routes(Arc::new(Routes::with_rules(routes, &[first, main]))));
    let accepts = |to| accepts_with(&mut rig, &packet("10.8.0.1", to), Offload::default());
    assert_eq!(["10.5.0.9", "10.5.0.10"].map(accepts), [true, false]);
}

#[test]
fn a_link_local_source_must_be_neither_ours_nor_another_peers() {
    let mut rig = certified_rig();
    assert_eq!(["fe80::2", "fe80::9"].map(|it| accepts_from(&mut rig, it)), [false; 2]);
    assert!(rig.reports().is_empty(), "a forged source was learned");
    assert_eq!(["fe80::1", "fe80::3"].map(|it| accepts_from(&mut rig, it)), [true; 2]);
}

#[test]
fn an_icmp_error_from_any_router_is_accepted_if_its_packet_was_routed_to_the_peer() {
    let mut rig = certified_rig();
    let accepts = |destination| {
        let about = packet("10.5.0.9", destination);
        let mut error = build_icmp_error(&about, IcmpReason::TooBig(1280)).unwrap();
        error[12..16].copy_from_slice(&[198, 51, 100, 1]);
        accepts_with(&mut rig, &error, Offload::default())
    };
    let destinations = ["10.0.0.1", "10.5.1.1", "10.0.0.2", "10.5.5.1"];
    assert_eq!(destinations.map(accepts), [true, true, false, false]);
}

#[test]
fn a_checksum_may_not_be_written_over_the_source() {
    let mut rig = certified_rig();
    let accepts = |(start, offset)| {
        let offload = Offload { checksum: Some(Checksum { start, offset }), segments: None };
        accepts_with(&mut rig, &packet("10.0.0.1", "10.5.0.9"), offload)
    };
    assert_eq!([(20, 6), (8, 6)].map(accepts), [true, false]);
}

#[test]
fn a_forged_packet_that_is_too_big_gets_no_icmp_error() {
    let mut rig = certified_rig();
    rig.order(tuning(1280, true));
    assert!(!accepts_from(&mut rig, "10.0.0.2"));
    assert_eq!(rig.complete_all(), 0);
}

#[test]
fn nothing_is_checked_without_a_certificate_or_with_the_setting_off() {
    let mut rig = certified_rig();
    rig.order(tuning(u16::MAX, false));
    assert!(accepts_from(&mut rig, "10.0.0.2"));
    let mut rig = Rig::new(2);
    rig.admit(TAG);
    assert!(accepts_from(&mut rig, "10.0.0.2"));
}
