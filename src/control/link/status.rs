//! Read-only views of the link's neighbours, peers and connections.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::Link;
use crate::control::connect::InboundView;
use crate::control::neighbour::{NeighbourState, NeighbourView};
use crate::control::paths::PathView;
use crate::control::peer::{Peer, RecordedError, Refusals};
use crate::rail::{PeerId, RailId};
use crate::wire::MAX_LISTED;

/// How many connections a link has, in any state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnectionCounts {
    /// The connections that the link has initiated, including pings.
    pub outbound: usize,
    /// The connections that other hosts have initiated.
    pub inbound: usize,
}

impl ConnectionCounts {
    /// The connections in both directions.
    pub fn total(self) -> usize {
        self.outbound + self.inbound
    }
}

impl Link {
    /// The number of prefixes that are routed through the link.
    pub fn route_count(&self) -> usize {
        self.discovery.routes().count()
    }

    /// How many handshakes, datagrams and addresses the link has refused, by reason.
    pub fn refusals(&self) -> Refusals {
        self.cx.errors.refusals()
    }

    /// The numbers of outbound and of inbound connections, in any state.
    pub fn connections(&self) -> ConnectionCounts {
        ConnectionCounts {
            outbound: self.outbound.len() + self.pings.len() + self.cx.lingering.len(),
            inbound: self.inbound.len(),
        }
    }

    /// Whether any connection, in any state, uses this rail.
    pub fn has_connections_on(&self, rail: RailId) -> bool {
        self.outbound.has_any_on(rail)
            || self.cx.lingering.has_any_on(rail)
            || self.pings.first_on(rail).is_some()
            || self.inbound.has_any_on(rail)
    }

    /// The number of neighbours, not counting addresses that are still being resolved.
    pub fn neighbour_count(&self) -> usize {
        self.neighbours.len()
    }

    /// Every neighbour in order of address, followed by the addresses that are being resolved.
    pub fn neighbours(&self, now: Instant) -> impl Iterator<Item = NeighbourView> {
        let state = NeighbourState::Incomplete;
        let incomplete =
            move |dst| NeighbourView { dst, lladdr: None, others: Box::default(), state };
        self.neighbours.views(now).chain(self.discovery.unresolved().map(incomplete))
    }

    /// The neighbour with this address.
    pub fn neighbour(&self, dst: IpAddr, now: Instant) -> Option<NeighbourView> {
        self.neighbours.view(dst, now)
    }

    /// The number of peers.
    pub fn peer_count(&self) -> usize {
        self.peers.len()
    }

    /// The peer with this id.
    pub fn peer(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id)
    }

    /// Every peer, in the order of their endpoints.
    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter()
    }

    /// The local rail, the worker and the QP of each established connection from a peer.
    pub fn inbound_of(&self, peer: &Peer) -> impl Iterator<Item = InboundView> {
        self.inbound.established_of(peer.id())
    }

    /// Whether all of a peer's connections are encrypted. Returns `None` if it has no connection.
    pub fn is_encrypted(&self, peer: &Peer) -> Option<bool> {
        peer.sessions().chain(self.inbound.sessions_of(peer.id())).map(|it| it.is_encrypted).min()
    }

    /// The addresses of a peer's neighbours, up to as many as one discovery reply lists.
    pub fn addresses_of(&self, peer: &Peer) -> Vec<IpAddr> {
        let entries = [peer.id()].into_iter().chain(self.peers.entries_merged_into(peer.id()));
        let all = entries.flat_map(|id| self.neighbours.addresses_of(id));
        let mut addresses: Vec<_> = all.take(MAX_LISTED).filter(|&it| peer.may_own(it)).collect();
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }

    /// Whether a permanent neighbour or the `peer` setting names a peer.
    pub fn is_listed(&self, peer: &Peer) -> bool {
        self.neighbours.is_listed(peer.endpoint)
    }

    /// The paths to a peer.
    pub fn paths_of(&self, peer: &Peer) -> Vec<PathView> {
        peer.path_views(&self.cx.rails)
    }

    /// The endpoints that are not peers, and that recently refused this link or were refused by it.
    /// Each comes with its last error and the time of that error.
    pub fn refused_endpoints(
        &self,
        now: Instant,
    ) -> impl Iterator<Item = (SocketAddr, &RecordedError)> {
        self.cx.errors.outsiders(now)
    }

    /// The total work done so far, in the units by which slices are measured.
    #[cfg(test)]
    pub(crate) fn work(&self) -> u64 {
        self.cx.output.work()
    }

    /// The peer whose primary endpoint this is.
    pub fn peer_known_as(&self, endpoint: SocketAddr) -> Option<PeerId> {
        self.peers.known_as(endpoint)
    }
}
