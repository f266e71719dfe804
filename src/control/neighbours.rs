//! The neighbour table, and the peers that exist because of it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::{Link, Peer};
use crate::datapath::{Order, PeerId};

/// The most neighbours on one link.
pub const MAX_NEIGHBOURS: usize = 65536;
/// The most endpoints among them.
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

fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != Ipv4Addr::BROADCAST
}

impl Link {
    /// Every neighbour, with its endpoint, in order.
    pub fn neighbours(&self) -> impl Iterator<Item = (IpAddr, SocketAddr)> {
        self.neighbours.keys().filter_map(|&address| Some((address, self.neighbour(address)?)))
    }

    /// One neighbour's endpoint.
    pub fn neighbour(&self, address: IpAddr) -> Option<SocketAddr> {
        Some(self.peers.get(self.neighbours.get(&address)?)?.endpoint)
    }

    /// Every peer, in the order of their endpoints.
    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.endpoints.values().filter_map(|id| self.peers.get(id))
    }

    /// Adds, replaces or deletes a neighbour. A peer goes with its last neighbour.
    pub fn set_neighbour(
        &mut self,
        address: IpAddr,
        endpoint: Option<SocketAddr>,
        now: Instant,
    ) -> Result<(), NeighbourError> {
        let mut to = None;
        if let Some(endpoint) = endpoint {
            self.check_neighbour(address, endpoint)?;
            let known = self.endpoints.get(&endpoint).copied();
            let id = *to.insert(known.unwrap_or_else(|| self.add_peer(endpoint)));
            self.peers.entry(id).and_modify(|peer| peer.neighbours += 1);
        }
        self.point(address, to, now);
        Ok(())
    }

    /// Destroys a peer's rings. False if there is no such peer.
    pub fn reset_peer(&mut self, endpoint: SocketAddr, now: Instant) -> bool {
        self.endpoints.get(&endpoint).copied().map(|id| self.reset_paths(id, now)).is_some()
    }

    fn check_neighbour(&self, address: IpAddr, endpoint: SocketAddr) -> Result<(), NeighbourError> {
        let local = self.config.local;
        if !is_unicast(address) {
            Err(NeighbourError::NotUnicast(address))
        } else if !is_unicast(endpoint.ip()) || endpoint.port() == 0 {
            Err(NeighbourError::BadEndpoint(endpoint))
        } else if endpoint == local {
            Err(NeighbourError::Own(endpoint))
        } else if endpoint.is_ipv4() != local.is_ipv4() {
            Err(NeighbourError::Family(endpoint, local.ip()))
        } else if self.neighbours.len() >= MAX_NEIGHBOURS && !self.neighbours.contains_key(&address)
        {
            Err(NeighbourError::Full(MAX_NEIGHBOURS, "neighbours"))
        } else if self.peers.len() >= MAX_PEERS && !self.endpoints.contains_key(&endpoint) {
            Err(NeighbourError::Full(MAX_PEERS, "peers"))
        } else {
            Ok(())
        }
    }

    fn add_peer(&mut self, endpoint: SocketAddr) -> PeerId {
        self.serial += 1;
        let (id, peer) = (PeerId(self.serial), Peer::new(endpoint, self.config.queues));
        for (queue, traffic) in peer.traffic.iter().enumerate() {
            self.order(queue, Order::AddPeer(id, Arc::clone(traffic)));
        }
        self.endpoints.insert(endpoint, id);
        self.peers.insert(id, peer);
        id
    }

    fn point(&mut self, address: IpAddr, to: Option<PeerId>, now: Instant) {
        let old = match to {
            Some(id) => self.neighbours.insert(address, id),
            None => self.neighbours.remove(&address),
        };
        self.order_all(|| Order::Neighbour(address, to));
        let Some((id, peer)) = old.and_then(|id| Some((id, self.peers.get_mut(&id)?))) else {
            return;
        };
        peer.neighbours -= 1;
        if peer.neighbours == 0 {
            self.endpoints.remove(&peer.endpoint);
            peer.paths.iter_mut().for_each(|path| path.wanted = None);
            self.reset_paths(id, now);
            self.close_inbound_of(id, now);
            self.peers.remove(&id);
            self.order_all(|| Order::RemovePeer(id));
        }
    }
}
