//! Which peer takes an IP packet.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::counters::Loss;
use super::flow_reader::FlowReader;
use super::loops::LoopCheck;
use crate::packet::routing::{Flow, Routes, Way};
use crate::packet::{self, AddressPair};
use crate::rail::PeerId;

/// Where a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    /// To this peer.
    Peer(PeerId),
    /// To the second peer, since the first, which is another gateway of its route, has failed.
    Detour(PeerId, PeerId),
    /// To all of them.
    Everyone,
    /// To whichever turns out to have this address.
    Unknown(IpAddr),
    /// To the peer that its MAC address was heard from, or else to all of them.
    Station(Option<PeerId>),
}

/// One worker's copy of the routes and neighbours.
#[derive(Default)]
pub struct NextHops {
    routes: Arc<Routes>,
    neighbours: FxHashMap<IpAddr, PeerId>,
    /// The peers that this worker has failed to reach.
    failed: FxHashSet<PeerId>,
    loops: LoopCheck,
    /// The last lookup that the addresses alone decided. Most packets follow one like them.
    last: Option<(AddressPair, Hop)>,
    /// The last lookup that routing rules decided.
    last_by_rules: Box<Option<(Flow, Result<Hop, Loss>)>>,
    flows: FlowReader,
}

impl NextHops {
    /// Looks a packet up.
    #[inline]
    pub fn of(&mut self, packet: &[u8]) -> Result<Hop, Loss> {
        let pair = AddressPair::of(packet).map_err(|_| Loss::Malformed)?;
        match &self.last {
            Some((last, hop)) if *last == pair => Ok(*hop),
            _ => self.look_up(pair, packet),
        }
    }

    #[inline]
    fn look_up(&mut self, pair: AddressPair, packet: &[u8]) -> Result<Hop, Loss> {
        let (source, destination) = pair.addresses();
        if self.loops.is_loop((source, destination)) {
            return Err(Loss::Loop);
        }
        let is_group = destination.is_multicast() || destination == Ipv4Addr::BROADCAST;
        let hop = if is_group {
            Hop::Everyone
        } else if let Some(way) = self.routes.by_destination(destination) {
            self.hop_on(way, pair)
        } else {
            return self.look_up_by_rules(pair, packet);
        };
        self.last = Some((pair, hop));
        Ok(hop)
    }

    #[inline(never)]
    fn look_up_by_rules(&mut self, pair: AddressPair, packet: &[u8]) -> Result<Hop, Loss> {
        let flow = self.flows.read(pair, packet).ok_or(Loss::Malformed)?;
        if let Some((last, hop)) = *self.last_by_rules
            && last == flow
        {
            return hop;
        }
        let way = self.routes.by_rules(&flow).map_err(|_| Loss::NoGateway);
        let hop = way.map(|way| self.hop_on(way, pair));
        *self.last_by_rules = Some((flow, hop));
        hop
    }

    #[expect(clippy::inline_always, reason = "a call would slow down the lookup without rules")]
    #[inline(always)]
    fn hop_on(&self, way: &Way, pair: AddressPair) -> Hop {
        let (source, destination) = pair.addresses();
        match &way.next_hop(source, destination) {
            None => Hop::Everyone,
            Some(next) => match self.neighbours.get(next) {
                Some(&peer) if self.failed.is_empty() => Hop::Peer(peer),
                _ => self.avoid_failed(way, pair, next),
            },
        }
    }

    /// The hop for a packet whose `next` hop may be unknown or have failed. Another gateway of its
    /// route then takes it, if one works.
    #[cold]
    fn avoid_failed(&self, way: &Way, pair: AddressPair, next: &IpAddr) -> Hop {
        let (from, to) = pair.addresses();
        let working = |gateway| {
            self.neighbours.get(&gateway).copied().filter(|peer| !self.failed.contains(peer))
        };
        let detour = || working(way.detour(from, to, |it| working(it).is_some())?);
        match self.neighbours.get(next).copied() {
            Some(peer) if !self.failed.contains(&peer) => Hop::Peer(peer),
            Some(peer) => detour().map_or(Hop::Peer(peer), |other| Hop::Detour(peer, other)),
            None => detour().map_or(Hop::Unknown(*next), Hop::Peer),
        }
    }

    /// Whether a packet is for the broadcast address of one of the link's subnets.
    pub(super) fn is_broadcast(&self, packet: &[u8]) -> bool {
        packet::addresses(packet)
            .is_ok_and(|(_, to)| self.routes.by_destination(to) == Some(&Way::Broadcast))
    }

    /// Replaces the routes.
    pub fn set_routes(&mut self, routes: Arc<Routes>) {
        self.routes = routes;
        self.forget_lookups();
    }

    /// Adds, replaces or deletes a neighbour.
    pub fn set_neighbour(&mut self, address: IpAddr, peer: Option<PeerId>) {
        self.forget_lookups();
        match peer {
            Some(peer) => self.neighbours.insert(address, peer),
            None => self.neighbours.remove(&address),
        };
    }

    pub(super) fn set_failed(&mut self, peer: PeerId, has_failed: bool) {
        self.forget_lookups();
        _ = if has_failed { self.failed.insert(peer) } else { self.failed.remove(&peer) };
    }

    pub(super) fn loops(&mut self) -> &mut LoopCheck {
        self.forget_lookups();
        &mut self.loops
    }

    fn forget_lookups(&mut self) {
        self.last = None;
        *self.last_by_rules = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::routing::Route;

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
        let way = Way::Hops((1..=3).map(|n| (Some(gateway(n)), 1)).collect());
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
            assert!(during.contains(&Hop::Detour(PeerId(1), PeerId(other))));
        }

        // With no other left, packets wait for their own.
        next_hops.set_failed(PeerId(2), true);
        next_hops.set_neighbour(gateway(3), None);
        assert_eq!(
            hops_of_many_flows(&mut next_hops).iter().find(|it| matches!(it, Hop::Detour(..))),
            None
        );

        next_hops.set_neighbour(gateway(3), Some(PeerId(3)));
        next_hops.set_failed(PeerId(1), false);
        next_hops.set_failed(PeerId(2), false);
        assert_eq!(hops_of_many_flows(&mut next_hops), before);
    }
}
