//! Which peer takes a packet.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::counters::Loss;
use super::orders::PeerId;
use crate::packet;
use crate::routes::Routes;

/// Where a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    /// To this peer.
    Peer(PeerId),
    /// To all of them.
    Everyone,
    /// To whichever turns out to have this address.
    Unknown(IpAddr),
}

/// One worker's copy of the routes and neighbours.
#[derive(Default)]
pub struct NextHops {
    routes: Arc<Routes>,
    neighbours: FxHashMap<IpAddr, PeerId>,
    /// The link's underlay address, if its own connections could be routed into the device.
    underlay: Option<IpAddr>,
    /// How many peers there are at each underlay address.
    hosts: FxHashMap<IpAddr, usize>,
    /// The last lookup. Most packets follow one like them.
    last: Option<Lookup>,
}

struct Lookup {
    source: IpAddr,
    destination: IpAddr,
    hop: Hop,
}

impl NextHops {
    /// Looks a packet up.
    #[inline]
    pub fn of(&mut self, packet: &[u8]) -> Result<Hop, Loss> {
        let (source, destination) = packet::addresses(packet).map_err(|_| Loss::Malformed)?;
        if self.underlay == Some(source) && self.hosts.contains_key(&destination) {
            return Err(Loss::Loop);
        }
        if let Some(last) = &self.last
            && last.source == source
            && last.destination == destination
        {
            return Ok(last.hop);
        }
        let is_group = destination.is_multicast() || destination == Ipv4Addr::BROADCAST;
        let next = if is_group { None } else { self.routes.next_hop(source, destination) };
        let hop = next.map_or(Hop::Everyone, |next| {
            self.neighbours.get(&next).map_or(Hop::Unknown(next), |&peer| Hop::Peer(peer))
        });
        self.last = Some(Lookup { source, destination, hop });
        Ok(hop)
    }

    /// Whether a packet is for the broadcast address of one of the link's subnets.
    pub(super) fn is_broadcast(&self, packet: &[u8]) -> bool {
        packet::addresses(packet).is_ok_and(|(from, to)| self.routes.next_hop(from, to).is_none())
    }

    /// Replaces the routes.
    pub fn set_routes(&mut self, routes: Arc<Routes>) {
        self.routes = routes;
        self.last = None;
    }

    /// Adds, replaces or deletes a neighbour.
    pub fn set_neighbour(&mut self, address: IpAddr, peer: Option<PeerId>) {
        self.last = None;
        match peer {
            Some(peer) => self.neighbours.insert(address, peer),
            None => self.neighbours.remove(&address),
        };
    }

    pub(super) fn set_underlay(&mut self, underlay: Option<IpAddr>) {
        self.underlay = underlay;
    }

    pub(super) fn add_host(&mut self, host: IpAddr) {
        *self.hosts.entry(host).or_default() += 1;
    }

    pub(super) fn remove_host(&mut self, host: IpAddr) {
        if let Some(peers @ 2..) = self.hosts.remove(&host) {
            self.hosts.insert(host, peers - 1);
        }
    }
}
