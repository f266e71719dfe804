//! Applies greetings and discovery replies, which show which endpoints belong to which peer.

use std::net::SocketAddr;
use std::time::Instant;

use super::Link;
use crate::control::discovery::{Announcement, PeerUpdate, ReceivedDatagram};
use crate::control::peer::{Peer, twins};
use crate::rail::{LaneId, PeerId};
use crate::wire::Greeted;
use crate::worker::{Copies, Order};

impl Link {
    /// Handles a datagram that has arrived on the discovery socket of the local endpoint `at`. The
    /// bytes and the sender are untrusted.
    pub fn handle_datagram(
        &mut self,
        from: SocketAddr,
        at: SocketAddr,
        bytes: &[u8],
        now: Instant,
    ) {
        self.cx.now = now;
        self.apply_pending_changes_at(from);
        let Self { discovery, peers, neighbours, cx, .. } = self;
        let reply =
            match discovery.receive(&ReceivedDatagram { from, at, bytes }, peers, neighbours, cx) {
                Some(PeerUpdate::Reply(reply)) => reply,
                Some(PeerUpdate::Goodbye(member)) => return self.apply_goodbye(member),
                None => return,
            };
        self.revision += 1;
        let author = discovery.author_of(&reply).and_then(|it| peers.known_as(it));
        if author.is_some_and(|id| !self.add_heard_endpoint(id, from)) {
            return;
        }
        let Ok(id) = self.find_or_add_peer(from) else { return };
        if self.awaits_greeting(id, &reply) {
            return self.ask_for_greeting(id);
        }
        if let Some(peer) = self.peers.get_mut(id)
            && self.discovery.apply_reply(peer, &reply, &mut self.neighbours, &mut self.cx)
        {
            self.outbound.heard_from(peer, &mut self.cx);
            self.peers.raise_copies(id, Copies::Held, &mut self.cx);
        }
    }

    /// Applies the greeting that a peer has sent from its endpoint `at`.
    pub(super) fn apply_greeting(&mut self, mut id: PeerId, at: SocketAddr, greeted: &Greeted) {
        self.revision += 1;
        let mut ends = greeted.ends.clone();
        ends.retain(|end| self.cx.check_remote_endpoint(end.endpoint).is_ok());
        // A peer behind a NAT lists addresses that do not lead to it, so they are ignored.
        if ends.iter().all(|end| end.endpoint != at) {
            ends.clear();
        }
        let Some(peer) = self.peers.get_mut(id) else { return };
        let has_changed = peer.paths().ends() != ends;
        peer.paths_mut().set_greeting(greeted.greeting.node, ends.clone());
        while let Some(twins::Merge { kept, gone }) =
            twins::next_merge(&mut self.peers, &self.neighbours, id)
        {
            self.remove_twin(gone);
            id = kept;
        }
        let unproved = twins::unproved(&self.peers, &self.neighbours, id);
        if unproved.is_empty() {
            self.peers.raise_copies(id, Copies::Sent, &mut self.cx);
        }
        if let Some(peer) = self.peers.get(id) {
            self.discovery.peer_connected(peer.endpoint, &mut self.cx);
        }
        for peer in unproved {
            self.ask_for_greeting(peer);
        }
        self.peers.update_aliases(id, &mut self.cx);
        if let Some(mut review) = self.review(id).filter(|_| has_changed) {
            review.cx.review_by(id, review.cx.now);
            review.lose_ends(|place| ends.iter().any(|end| end.place == place && !end.is_up));
        }
    }

    pub(super) fn ask_for_greeting(&mut self, id: PeerId) {
        if self.peers.get(id).is_some_and(|peer| !peer.has_ring()) {
            self.connection_wanted(LaneId { peer: id, queue: 0 }, self.cx.now);
        }
    }

    /// Whether a new peer must greet before its discovery reply is applied. That is so if it claims
    /// an address of a peer that is in use: the two may be the same link, and packets sent to the
    /// new peer would overtake those that wait for the old one.
    fn awaits_greeting(&self, id: PeerId, reply: &Announcement) -> bool {
        let Some(peer) = self.peers.get(id) else { return false };
        let holders = reply.addresses().filter_map(|it| self.neighbours.learned_from(it));
        let mut holders = holders.filter_map(|it| self.peers.get(self.peers.known_as(it)?));
        !self.peers.is_confirmed(id)
            && !self.discovery.is_member(peer.endpoint)
            && holders.any(Peer::is_in_use)
    }

    /// Records that a member has replied from this endpoint. Returns false if the member has no
    /// room for another endpoint.
    fn add_heard_endpoint(&mut self, id: PeerId, endpoint: SocketAddr) -> bool {
        match self.peers.id_at(endpoint) {
            Some(holder) if holder == id || self.neighbours.is_listed(endpoint) => return true,
            // A ping from this endpoint has created a second peer for the same link.
            Some(twin) if self.peers.known_as(endpoint).is_some() => self.remove_twin(twin),
            Some(_) => return true,
            None => {}
        }
        let has_room =
            self.peers.get_mut(id).is_some_and(|peer| peer.paths_mut().add_heard(endpoint));
        self.peers.update_aliases(id, &mut self.cx);
        self.apply_pending_changes(id);
        has_room
    }

    /// A different node has greeted at an endpoint that this peer listed as its own. That node may
    /// be the same link after a restart, so the peer is removed together with its waiting packets.
    /// A peer that is listed or has a working path only loses the endpoint.
    pub(super) fn disown(&mut self, id: PeerId, endpoint: SocketAddr) {
        let Some(peer) = self.peers.get(id).filter(|peer| peer.endpoint != endpoint) else {
            return;
        };
        if self.neighbours.is_listed(peer.endpoint) || peer.has_working_path() {
            self.forget_endpoint(id, endpoint);
        } else {
            self.remove_peer(id);
        }
    }

    fn forget_endpoint(&mut self, id: PeerId, endpoint: SocketAddr) {
        if let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.endpoint != endpoint) {
            self.revision += 1;
            peer.paths_mut().disown(endpoint);
            self.peers.update_aliases(id, &mut self.cx);
        }
    }

    /// A member has announced its deletion. If it is listed, it stays a peer and only what was
    /// learned from it is deleted.
    fn apply_goodbye(&mut self, member: SocketAddr) {
        let Some(peer) = self.peers.known_as(member).and_then(|id| self.peers.get(id)) else {
            return;
        };
        if self.neighbours.is_listed(member) {
            self.discovery.forget_member(member);
            self.neighbours.purge(peer, &[], &mut self.cx);
        } else {
            self.remove_peer(peer.id());
        }
    }

    fn remove_twin(&mut self, id: PeerId) {
        self.cx.output.order_all(|| Order::Copies(id, Copies::None));
        self.remove_peer(id);
    }
}
