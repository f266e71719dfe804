//! Routes with several gateways.

use std::net::IpAddr;
use std::sync::Arc;

use crate::packet::routing::{Route, RouteTarget, Routes};
use crate::rail::PeerId;
use crate::worker::{Hop, NextHops};

fn gateway(n: u8) -> IpAddr {
    [10, 9, 0, n].into()
}

fn hops_of_many_flows(next_hops: &mut NextHops) -> Vec<Hop> {
    let hop = |n| {
        let mut packet = Vec::new();
        let headers = etherparse::PacketBuilder::ipv4([10, 9, 0, 9], [10, 20, 0, n], 64);
        headers.udp(1, 2).write(&mut packet, &[]).unwrap();
        next_hops.of(&packet).unwrap()
    };
    (0..=255).map(hop).collect()
}

#[test]
fn only_the_flows_of_a_gateway_that_has_failed_move_and_they_come_back() {
    let way = RouteTarget::Hops((1..=3).map(|n| (Some(gateway(n)), 1)).collect());
    let route = Route { prefix: "10.20.0.0/16".parse().unwrap(), policy: None, metric: 0, way };
    let mut next_hops = NextHops::default();
    next_hops.set_routes(Arc::new(Routes::new(vec![route])));
    for n in 1..=3 {
        next_hops.set_neighbour(gateway(n), Some(PeerId(n.into())));
    }
    let before = hops_of_many_flows(&mut next_hops);

    next_hops.set_failed(PeerId(1), true);
    let during = hops_of_many_flows(&mut next_hops);
    for (before, during) in before.iter().zip(&during) {
        assert_eq!(*before == Hop::Peer(PeerId(1)), before != during);
    }
    for other in [2, 3] {
        assert!(during.contains(&Hop::Detour { failed: PeerId(1), via: PeerId(other) }));
    }

    // When no other gateway works, packets wait for their usual gateway.
    next_hops.set_failed(PeerId(2), true);
    next_hops.set_neighbour(gateway(3), None);
    assert_eq!(
        hops_of_many_flows(&mut next_hops).iter().find(|it| matches!(it, Hop::Detour { .. })),
        None
    );

    next_hops.set_neighbour(gateway(3), Some(PeerId(3)));
    next_hops.set_failed(PeerId(1), false);
    next_hops.set_failed(PeerId(2), false);
    assert_eq!(hops_of_many_flows(&mut next_hops), before);
}
