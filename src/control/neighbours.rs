//! The neighbour table, and the lives of the peers that it points to.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::discovery::FRESH;
use super::{Link, Notice, Peer};
use crate::datapath::{Order, PeerId};
use crate::packet::is_unicast;

/// The most neighbours on one link.
pub const MAX_NEIGHBOURS: usize = 65536;
/// The most peers.
pub const MAX_PEERS: usize = 8192;

/// Why a neighbour cannot be added.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum NeighbourError {
    #[error("{0} is not the address of one host; give the peer's address inside the link")]
    NotUnicast(IpAddr),
    #[error("{0} is not the endpoint of one host; give the peer's `local` address and port")]
    BadEndpoint(SocketAddr),
    #[error("{0} is this link's own endpoint; give the peer's `local` address and port")]
    Own(SocketAddr),
    #[error("{0} cannot be reached from {1}; give both links `local` addresses of one IP version")]
    Family(SocketAddr, IpAddr),
    #[error("the link has {0} {1}, which is the limit; delete some first")]
    Full(usize, &'static str),
}

/// How a neighbour stands, in the words of `ip`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum NeighbourState {
    /// It is listed.
    Permanent,
    /// It was learnt, and its peer has lately said so again.
    Reachable,
    /// It was learnt, and is still used.
    Stale,
    /// It is being asked for.
    Incomplete,
}

/// One line of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NeighbourView {
    /// Its address inside the link.
    pub dst: IpAddr,
    /// Its peer.
    pub lladdr: Option<SocketAddr>,
    /// How it stands.
    pub state: NeighbourState,
}

#[derive(Clone, Copy)]
pub(super) struct Neighbour {
    pub(super) peer: PeerId,
    /// When its peer last said that it has the address. `None` if it is permanent.
    pub(super) confirmed: Option<Instant>,
}

/// Whether a link that listens on `local` could have this neighbour, if it had room for it.
pub fn check_neighbour(
    local: SocketAddr,
    address: IpAddr,
    endpoint: SocketAddr,
) -> Result<(), NeighbourError> {
    check_endpoint(local, endpoint)?;
    if is_unicast(address) { Ok(()) } else { Err(NeighbourError::NotUnicast(address)) }
}

/// Whether an endpoint can be that of a peer of the link that listens on `local`.
pub(super) fn check_endpoint(
    local: SocketAddr,
    endpoint: SocketAddr,
) -> Result<(), NeighbourError> {
    if !is_unicast(endpoint.ip()) || endpoint.port() == 0 {
        Err(NeighbourError::BadEndpoint(endpoint))
    } else if endpoint == local {
        Err(NeighbourError::Own(endpoint))
    } else if endpoint.is_ipv4() != local.is_ipv4() {
        Err(NeighbourError::Family(endpoint, local.ip()))
    } else {
        Ok(())
    }
}

impl Link {
    /// How many neighbours have a peer.
    pub fn neighbour_count(&self) -> usize {
        self.neighbours.len()
    }

    /// How many peers there are.
    pub fn peer_count(&self) -> usize {
        self.endpoints.len()
    }

    /// Every neighbour in order, and then the addresses that are being asked for.
    pub fn neighbours(&self, now: Instant) -> impl Iterator<Item = NeighbourView> {
        let state = NeighbourState::Incomplete;
        let asked =
            self.discovery.asked().map(move |dst| NeighbourView { dst, lladdr: None, state });
        self.neighbours.keys().filter_map(move |&dst| self.neighbour(dst, now)).chain(asked)
    }

    /// One neighbour.
    pub fn neighbour(&self, dst: IpAddr, now: Instant) -> Option<NeighbourView> {
        let Neighbour { peer, confirmed } = self.neighbours.get(&dst)?;
        let state = match confirmed {
            None => NeighbourState::Permanent,
            Some(at) if now - *at < FRESH => NeighbourState::Reachable,
            Some(_) => NeighbourState::Stale,
        };
        Some(NeighbourView { dst, lladdr: Some(self.peers.get(peer)?.endpoint), state })
    }

    /// Every peer, in the order of their endpoints.
    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.endpoints.values().filter_map(|id| Some(&**self.peers.get(id)?))
    }

    /// Adds or replaces a permanent neighbour, or deletes one of any kind.
    pub fn set_neighbour(
        &mut self,
        address: IpAddr,
        endpoint: Option<SocketAddr>,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        let mut new = None;
        if let Some(endpoint) = endpoint {
            self.check_endpoint(endpoint)?;
            self.check_address(address)?;
            new = Some(Neighbour { peer: self.peer_at(endpoint)?, confirmed: None });
        }
        if let Some(old) = self.point(address, new, now) {
            self.review(old.peer, now);
        }
        Ok(())
    }

    /// Deletes the neighbours that were learnt.
    pub fn flush_neighbours(&mut self, now: Instant) {
        let learnt: Vec<_> = self.peers.values().flat_map(|peer| &peer.learnt).copied().collect();
        learnt.into_iter().for_each(|address| _ = self.point(address, None, now));
    }

    /// Destroys a peer's rings. False if there is no such peer.
    pub fn reset_peer(&mut self, endpoint: SocketAddr, now: Instant) -> bool {
        self.endpoints.get(&endpoint).copied().map(|id| self.reset_paths(id, now)).is_some()
    }

    /// Adds or confirms a learnt neighbour, unless the address has a permanent one.
    pub(super) fn learn(&mut self, address: IpAddr, peer: PeerId, now: Instant) {
        let is_permanent = self.neighbours.get(&address).is_some_and(|it| it.confirmed.is_none());
        if !is_permanent && self.check_address(address).is_ok() {
            self.point(address, Some(Neighbour { peer, confirmed: Some(now) }), now);
        }
    }

    fn check_address(&mut self, address: IpAddr) -> Result<(), NeighbourError> {
        if !is_unicast(address) {
            return Err(NeighbourError::NotUnicast(address));
        }
        if self.neighbours.len() >= MAX_NEIGHBOURS && !self.neighbours.contains_key(&address) {
            self.refusals.neighbours_full += 1;
            return Err(NeighbourError::Full(MAX_NEIGHBOURS, "neighbours"));
        }
        Ok(())
    }

    /// The peer with this endpoint. A new one lasts only if it is given a reason to.
    pub(super) fn peer_at(&mut self, endpoint: SocketAddr) -> Result<PeerId, NeighbourError> {
        if let Some(&id) = self.endpoints.get(&endpoint) {
            return Ok(id);
        }
        if self.peers.len() >= MAX_PEERS {
            self.refusals.peers_full += 1;
            return Err(NeighbourError::Full(MAX_PEERS, "peers"));
        }
        self.serial += 1;
        let id = PeerId(self.serial);
        self.endpoints.insert(endpoint, id);
        self.peers.insert(id, Box::new(Peer::new(endpoint, self.config.queues)));
        self.outsiders.remove(&endpoint);
        self.introduce(id);
        Ok(id)
    }

    fn introduce(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get(&id) else { return };
        let order = |traffic| Order::AddPeer(id, peer.endpoint.ip(), Arc::clone(traffic));
        let orders = peer.traffic.iter().map(order).enumerate();
        self.actions.extend(orders.map(|(queue, order)| super::Action::Order(queue, order)));
    }

    /// Tells new workers of every peer, neighbour and route.
    pub fn brief_workers(&mut self) {
        self.actions.clear();
        self.peers
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.introduce(id));
        for (address, neighbour) in self.neighbours.clone() {
            self.order_all(|| Order::Neighbour(address, Some(neighbour.peer)));
        }
        let routes = Arc::clone(&self.routes);
        self.order_all(|| Order::Routes(Arc::clone(&routes)));
    }

    /// Changes one entry, and returns the old one.
    pub(super) fn point(
        &mut self,
        address: IpAddr,
        new: Option<Neighbour>,
        now: Instant,
    ) -> Option<Neighbour> {
        let before = self.neighbour(address, now);
        let old = match new {
            Some(new) => self.neighbours.insert(address, new),
            None => self.neighbours.remove(&address),
        };
        for (entry, joins) in [(old, false), (new, true)] {
            let Some(Neighbour { peer, confirmed }) = entry else { continue };
            self.peers.entry(peer).and_modify(|peer| match (confirmed, joins) {
                (None, true) => peer.permanent += 1,
                (None, false) => peer.permanent -= 1,
                (Some(_), true) => _ = peer.learnt.insert(address),
                (Some(_), false) => _ = peer.learnt.remove(&address),
            });
        }
        let to = new.map(|new| new.peer);
        if old.map(|old| old.peer) != to {
            self.discovery.stop_asking(address);
            self.order_all(|| Order::Neighbour(address, to));
        }
        match (before, self.neighbour(address, now)) {
            (_, after @ Some(view)) if before != after => {
                self.notices.push_back(Notice::Neighbour(view));
            }
            (Some(view), None) => self.notices.push_back(Notice::NeighbourDeleted(view)),
            _ => {}
        }
        old
    }

    /// Removes a peer, unless it is listed, or may join and either answers or is connected.
    pub(super) fn review(&mut self, id: PeerId, now: Instant) {
        let Some(peer) = self.peers.get(&id) else { return };
        let is_present =
            peer.member.is_some() || !peer.inbound.is_empty() || peer.rings().next().is_some();
        if peer.permanent > 0 || (is_present && self.may_join(peer.endpoint)) {
            return;
        }
        let endpoint = peer.endpoint;
        self.endpoints.remove(&endpoint);
        peer.learnt.clone().into_iter().for_each(|address| _ = self.point(address, None, now));
        self.peers
            .entry(id)
            .and_modify(|peer| peer.paths.iter_mut().for_each(|it| it.wanted = None));
        self.reset_paths(id, now);
        self.close_inbound_of(id, now);
        self.peers.remove(&id);
        self.order_all(|| Order::RemovePeer(id, endpoint.ip()));
    }
}
