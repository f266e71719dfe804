//! Adds and removes peers, and applies link-wide changes to each of them.

use std::net::SocketAddr;

use super::Link;
use crate::control::neighbour::NeighbourError;
use crate::control::paths::Review;
use crate::control::peer::LinkWideChange;
use crate::rail::PeerId;

impl Link {
    /// The caller must list a new peer, connect it or make it a member. Otherwise it is removed at
    /// the next check.
    pub(super) fn find_or_add_peer(
        &mut self,
        endpoint: SocketAddr,
    ) -> Result<PeerId, NeighbourError> {
        self.peers.id_at(endpoint).map_or_else(|| self.add_peer(endpoint), Ok)
    }

    pub(super) fn add_peer(&mut self, endpoint: SocketAddr) -> Result<PeerId, NeighbourError> {
        let id = self.peers.add(endpoint, &mut self.cx)?;
        self.discovery.add_peer(endpoint);
        Ok(id)
    }

    /// Removes a peer that is not needed. A listed peer always stays. Any other peer stays only
    /// while it is admitted, and is either a member or connected.
    pub(super) fn remove_peer_if_unused(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        if self.neighbours.is_listed(peer.endpoint) {
            return;
        }
        let is_present = self.discovery.is_member(peer.endpoint)
            || self.inbound.has_peer(id)
            || peer.has_ring()
            || peer.kept_until.is_some_and(|until| until > self.cx.now);
        if !is_present || !self.cx.admission.may_join(peer.endpoint, false) {
            self.remove_peer(id);
        }
    }

    pub(super) fn remove_peer(&mut self, id: PeerId) {
        self.separate_entries(id, &[]);
        let Some(peer) = self.peers.get_mut(id) else { return };
        self.revision += 1;
        self.failover.forget(id);
        self.cx.reviews.cancel(id);
        self.expiries.cancel(id);
        self.to_check.cancel(id);
        let cx = &mut self.cx;
        self.neighbours.purge(peer, &[], cx);
        self.outbound.close_peer(peer, cx);
        self.inbound.close_peer(id, cx);
        self.discovery.remove_peer(peer);
        self.peers.remove(id, cx);
    }

    /// Removes one slice of the peers that were kept for the time being, and are still unused.
    pub(super) fn advance_checks(&mut self) {
        let slice = self.cx.output.slice();
        while self.cx.output.may_visit(slice)
            && let Some(id) = self.to_check.pop_due(self.cx.now)
        {
            self.remove_peer_if_unused(id);
        }
    }

    /// Applies the pending link-wide changes to one slice of the peers.
    pub(super) fn advance_changes(&mut self) {
        let slice = self.cx.output.slice();
        while self.cx.output.may_visit(slice)
            && let Some(id) = self.peers.next_with_pending_changes()
        {
            self.apply_pending_changes(id);
        }
    }

    pub(super) fn apply_pending_changes_at(&mut self, endpoint: SocketAddr) {
        if let Some(id) = self.peers.id_at(endpoint) {
            self.apply_pending_changes(id);
        }
    }

    /// Applies the link-wide changes that a peer has not had yet, which may remove the peer. Call
    /// this before giving the peer a connection or an address, or an earlier change would undo
    /// that.
    pub(super) fn apply_pending_changes(&mut self, id: PeerId) {
        let changes = self.peers.take_changes(id);
        if changes.is_empty() {
            return;
        }
        if changes.contains(&LinkWideChange::Membership) {
            self.check_proofs(id);
        }
        let Some(peer) = self.peers.get_mut(id) else { return };
        let cx = &mut self.cx;
        cx.output.count_lanes();
        for change in &changes {
            match change {
                LinkWideChange::Disconnect => {
                    self.outbound.reset_peer(peer, cx);
                    self.inbound.close_peer(id, cx);
                }
                LinkWideChange::RailLost(rail) => {
                    if self.inbound.has_peer(id) {
                        self.failover.announce(id, cx);
                    }
                    self.inbound.close_peer_on(id, *rail, cx);
                    let (outbound, pings) = (&mut self.outbound, &mut self.pings);
                    Review { peer, outbound, pings, cx }.lose_rail(*rail);
                }
                LinkWideChange::Ends if peer.node().is_some() => {
                    peer.set_owed_greeting(true);
                    cx.review_by(id, cx.now);
                }
                LinkWideChange::Paths if peer.has_ring() => cx.review_by(id, cx.now),
                LinkWideChange::Ends | LinkWideChange::Paths | LinkWideChange::Membership => {}
                LinkWideChange::OwnProof => {
                    self.outbound.retire_peer(peer, cx);
                    // The handshake of a ping shows the peer that its own rings are outdated too.
                    // An idle peer needs it as well, to learn the addresses in the new certificate.
                    if self.inbound.has_peer(id) || peer.certificate().is_some() {
                        self.failover.announce(id, cx);
                    }
                }
                LinkWideChange::ForgetMembers => self.discovery.forget_member(peer.endpoint),
                LinkWideChange::FlushNeighbours => self.neighbours.purge(peer, &[], cx),
            }
        }
        if changes.iter().any(|change| change.may_remove_peers()) {
            self.remove_peer_if_unused(id);
        }
        if changes.contains(&LinkWideChange::Membership)
            && let Some(peer) = self.peers.get_mut(id)
        {
            self.outbound.end_backoff(peer, &mut self.cx);
        }
    }

    pub(super) fn review(&mut self, id: PeerId) -> Option<Review<'_>> {
        let Self { peers, outbound, pings, cx, .. } = self;
        Some(Review { peer: peers.get_mut(id)?, outbound, pings, cx })
    }
}
