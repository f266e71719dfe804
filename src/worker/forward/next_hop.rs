//! Forwarding in IP mode: finds the next hop in the routes, and its peer in the neighbour table.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::flow_dissector::FlowDissector;
use super::routing_loop::RoutingLoopCheck;
use crate::packet::routing::{Flow, RouteTarget, Routes};
use crate::packet::{self, AddressPair};
use crate::rail::PeerId;
use crate::worker::counters::Loss;

/// Where a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    /// To this peer.
    Peer(PeerId),
    /// To another gateway of the packet's route, because the usual gateway has failed.
    Detour {
        /// The usual gateway.
        failed: PeerId,
        /// The gateway that takes the packet.
        via: PeerId,
    },
    /// To every peer.
    Everyone,
    /// To the peer that has this address, once the address has been resolved.
    Unknown(IpAddr),
    /// To the peer from which the destination MAC address was learned. With `None` the frame is
    /// flooded to every peer.
    ByMac(Option<PeerId>),
}

/// The result of the most recent lookup.
#[derive(Clone, Copy)]
struct CachedLookup<K, V> {
    key: K,
    result: V,
}

/// One worker's copy of the routes and neighbours.
#[derive(Default)]
pub struct NextHops {
    routes: Arc<Routes>,
    neighbours: FxHashMap<IpAddr, PeerId>,
    /// The peers that this worker has failed to reach.
    failed: FxHashSet<PeerId>,
    loop_check: RoutingLoopCheck,
    /// The last lookup that depended on the addresses alone. Most packets have the same addresses
    /// as the packet before.
    last: Option<CachedLookup<AddressPair, Hop>>,
    /// The last lookup that depended on routing rules.
    last_by_rules: Box<Option<CachedLookup<Flow, Result<Hop, Loss>>>>,
    dissector: FlowDissector,
    /// The source check has its own dissector, so that a peer's fragments cannot displace ours.
    received_dissector: FlowDissector,
}

impl NextHops {
    /// Finds where a packet goes.
    #[inline]
    pub fn of(&mut self, packet: &[u8]) -> Result<Hop, Loss> {
        let pair = AddressPair::of(packet).map_err(|_| Loss::Malformed)?;
        match &self.last {
            Some(last) if last.key == pair => Ok(last.result),
            _ => self.look_up(pair, packet),
        }
    }

    #[inline]
    fn look_up(&mut self, pair: AddressPair, packet: &[u8]) -> Result<Hop, Loss> {
        let (source, destination) = pair.addresses();
        if self.loop_check.is_loop(source, destination) {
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
        self.last = Some(CachedLookup { key: pair, result: hop });
        Ok(hop)
    }

    #[inline(never)]
    fn look_up_by_rules(&mut self, pair: AddressPair, packet: &[u8]) -> Result<Hop, Loss> {
        let flow = self.dissector.read(pair, packet).ok_or(Loss::Malformed)?;
        if let Some(last) = *self.last_by_rules
            && last.key == flow
        {
            return last.result;
        }
        let way = self.routes.by_rules(&flow).map_err(|_| Loss::NoGateway);
        let hop = way.map(|way| self.hop_on(way, pair));
        *self.last_by_rules = Some(CachedLookup { key: flow, result: hop });
        hop
    }

    #[expect(clippy::inline_always, reason = "a call would slow down the lookup without rules")]
    #[inline(always)]
    fn hop_on(&self, way: &RouteTarget, pair: AddressPair) -> Hop {
        let (source, destination) = pair.addresses();
        match &way.next_hop(source, destination) {
            None => Hop::Everyone,
            Some(next) => match self.neighbours.get(next) {
                Some(&peer) if self.failed.is_empty() => Hop::Peer(peer),
                _ => self.avoid_failed(way, pair, next),
            },
        }
    }

    /// Finds the hop when the `next` hop may be unresolved or may have failed. In either case
    /// another gateway of the route takes the packet, if one is working.
    #[cold]
    fn avoid_failed(&self, way: &RouteTarget, pair: AddressPair, next: &IpAddr) -> Hop {
        let (from, to) = pair.addresses();
        let working = |gateway| {
            self.neighbours.get(&gateway).copied().filter(|peer| !self.failed.contains(peer))
        };
        let detour = || working(way.fallback_next_hop(from, to, |it| working(it).is_some())?);
        match self.neighbours.get(next).copied() {
            Some(peer) if !self.failed.contains(&peer) => Hop::Peer(peer),
            Some(peer) => detour().map_or(Hop::Peer(peer), |via| Hop::Detour { failed: peer, via }),
            None => detour().map_or(Hop::Unknown(*next), Hop::Peer),
        }
    }

    /// Whether a packet is for the broadcast address of one of the link's subnets.
    pub(crate) fn is_broadcast(&self, packet: &[u8]) -> bool {
        packet::addresses(packet)
            .is_ok_and(|(_, to)| self.routes.by_destination(to) == Some(&RouteTarget::Broadcast))
    }

    pub(super) fn routes(&self) -> &Routes {
        &self.routes
    }

    pub(super) fn neighbour(&self, address: IpAddr) -> Option<PeerId> {
        self.neighbours.get(&address).copied()
    }

    /// The flow of a packet from a peer, or `None` if its headers are truncated.
    pub(super) fn read_received(&mut self, pair: AddressPair, packet: &[u8]) -> Option<Flow> {
        self.received_dissector.read(pair, packet)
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

    pub(crate) fn set_failed(&mut self, peer: PeerId, has_failed: bool) {
        self.forget_lookups();
        if has_failed {
            self.failed.insert(peer);
        } else {
            self.failed.remove(&peer);
        }
    }

    /// The loop check, for changing it. A change may invalidate the cached lookups, so they are
    /// cleared.
    pub(crate) fn loop_check(&mut self) -> &mut RoutingLoopCheck {
        self.forget_lookups();
        &mut self.loop_check
    }

    fn forget_lookups(&mut self) {
        self.last = None;
        *self.last_by_rules = None;
    }
}
