//! Finds the peer that a handshake was made with, and applies what the handshake has shown.
//!
//! A peer begins as an endpoint, from the settings or from discovery. The first handshake there gives
//! it an identity. From then on the identity decides: a link is the same peer at all of its endpoints,
//! and another link at one of those endpoints is not that peer.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Link;
use crate::control::admission::Session;
use crate::control::connect::OutboundTable;
use crate::control::peer::{Certified, Identity, Peer, PeerError, PeerTerms};
use crate::packet::{Mode, is_link_local};
use crate::rail::{LaneId, PeerId};
use crate::wire::{Greeted, Proof, RailEnd, Refusal, VERSION};
use crate::worker::Copies;

/// A handshake that has succeeded, in either direction.
pub(super) struct Meeting<'a> {
    /// The other link's endpoint.
    pub at: SocketAddr,
    pub greeted: &'a Greeted,
    pub session: &'a Session,
    /// The MTU of the other link's device.
    pub mtu: u32,
}

/// What the other link has said about itself.
struct Claim {
    identity: Identity,
    node: u128,
    /// The endpoint at which it was met.
    at: SocketAddr,
    ends: Vec<RailEnd>,
}

impl Claim {
    fn names(&self, endpoint: SocketAddr) -> bool {
        self.ends.iter().any(|end| end.endpoint == endpoint)
    }

    /// Whether this may be the link that a peer stood for so far, after a reboot or a change between
    /// a key and a certificate. One certificate's name never continues another's.
    fn may_continue(&self, peer: &Peer) -> bool {
        match (peer.name(), self.identity.name()) {
            (None, _) => true,
            (Some(old), Some(new)) => old == new,
            (Some(_), None) => peer.node() == Some(self.node),
        }
    }
}

impl Link {
    /// Returns the peer that a handshake was made with. With `may_add`, an unknown link becomes a peer.
    pub(super) fn meet(&mut self, meeting: &Meeting, may_add: bool) -> Result<PeerId, Refusal> {
        let &Meeting { at, greeted, .. } = meeting;
        self.revision += 1;
        let mut ends = greeted.greeting.ends.clone();
        ends.retain(|end| self.cx.check_remote_endpoint(end.endpoint).is_ok());
        // A peer behind a NAT lists addresses that do not lead to it, so they are ignored.
        if ends.iter().all(|end| end.endpoint != at) {
            ends.clear();
        }
        let claim =
            Claim { identity: Identity::of(greeted), node: greeted.greeting.node, at, ends };

        self.apply_pending_changes_at(at);
        let known = self.peer_with_identity(&claim);
        let id = match (known, self.peer_at_endpoint(&claim, known)) {
            (Some(known), Some(here)) if known != here => self.unite(known, here, &claim),
            (Some(id), _) | (None, Some(id)) => id,
            (None, None) if !may_add || !self.cx.admission.may_join(at, false) => {
                return Err(Refusal::Unlisted);
            }
            (None, None) => match self.peer_named_by(&claim) {
                Some(id) => id,
                None => self.add_peer(at).map_err(|_| Refusal::Busy)?,
            },
        };
        self.peers.set_identity(id, Some(claim.identity.clone()));
        self.apply_ends(id, &claim);
        self.apply_proof(id, meeting);
        Ok(id)
    }

    /// The peer that has the link's identity, unless the link has left that peer's endpoints.
    fn peer_with_identity(&mut self, claim: &Claim) -> Option<PeerId> {
        self.apply_pending_changes(self.peers.with_identity(&claim.identity)?);
        let id = self.peers.with_identity(&claim.identity)?;
        let peer = self.peers.get(id)?;
        let endpoint = peer.endpoint;
        if self.peers.id_at(claim.at) == Some(id) || claim.names(endpoint) {
            return Some(id);
        }
        if let Some(name) = peer.name() {
            let at = claim.at;
            let words = format_args!(
                "the certificate name {name} is now used at {at}; unless that host has moved, give \
                 each host a certificate with a name of its own"
            );
            self.cx.errors.warn(endpoint, words, self.cx.now);
            self.forget_link(id);
            self.remove_peer_if_unused(id);
        } else {
            self.separate_entries(id, &[]);
            self.peers.set_identity(id, None);
        }
        None
    }

    /// The peer at the link's endpoint, unless that peer merely listed the endpoint in a greeting and
    /// is another link.
    fn peer_at_endpoint(&mut self, claim: &Claim, known: Option<PeerId>) -> Option<PeerId> {
        if let Some(entry) = self.peers.known_as(claim.at)
            && self.peers.get(entry)?.same_as.is_some_and(|other| Some(other) != known)
        {
            self.separate(entry);
        }
        let id = self.peers.id_at(claim.at)?;
        let peer = self.peers.get(id)?;
        let may_continue = claim.may_continue(peer);
        if peer.endpoint == claim.at || peer.paths().is_proved(claim.at) {
            if !may_continue {
                self.forget_link(id);
            }
            return Some(id);
        }
        // A certified peer could have copied another link's node id, to be given that link's packets.
        let has_same_node = peer.name().is_none() && peer.node() == Some(claim.node);
        let is_same_link =
            Some(id) == known || may_continue && (has_same_node || claim.names(peer.endpoint));
        if is_same_link {
            return Some(id);
        }
        // The other link may be this peer after a reboot, so a peer that nothing else vouches for is
        // removed together with its waiting packets.
        if self.neighbours.is_listed(peer.endpoint) || peer.has_ring() || peer.name().is_some() {
            self.peers.get_mut(id)?.paths_mut().disown(claim.at);
            self.peers.update_aliases(id, &mut self.cx);
        } else {
            self.remove_peer(id);
        }
        None
    }

    /// A peer that discovery has found at another of the link's endpoints. Only links without
    /// certificates are taken at their word, and never for an endpoint that the settings list.
    fn peer_named_by(&mut self, claim: &Claim) -> Option<PeerId> {
        let is_candidate =
            |peer: &&Peer| peer.name().is_none() && !self.neighbours.is_listed(peer.endpoint);
        let ends = claim.ends.iter().filter(|_| claim.identity.name().is_none());
        let id = ends
            .filter_map(|end| self.peers.get(self.peers.known_as(end.endpoint)?))
            .find(is_candidate)?
            .id();
        self.apply_pending_changes(id);
        self.peers.get(id).map(Peer::id)
    }

    /// The link that is the peer `known` has also been met at the peer `here`. Returns the one peer
    /// that stands for it from now on, which is a listed one if there is any.
    fn unite(&mut self, known: PeerId, here: PeerId, claim: &Claim) -> PeerId {
        let listed = |id| {
            let endpoint = self.peers.get(id)?.endpoint;
            self.neighbours.is_listed(endpoint).then_some(endpoint)
        };
        match (listed(known), listed(here)) {
            (_, None) => self.replace_peer(here, known),
            (None, Some(_)) => {
                self.replace_peer(known, here);
                return here;
            }
            (Some(_), Some(endpoint)) if claim.names(endpoint) => self.merge_entry(here, known),
            // The link no longer has the endpoint by which `here` is listed.
            (Some(_), Some(_)) => {}
        }
        known
    }

    /// Removes a peer whose link is also the peer `kept`.
    pub(super) fn replace_peer(&mut self, id: PeerId, kept: PeerId) {
        self.peers.stop_copies(id, &mut self.cx);
        // If its addresses have moved to `kept` already, newer packets have gone there, and the packets
        // that still wait here would arrive after them.
        let is_outdated =
            self.cx.config.mode == Mode::Ip && self.neighbours.addresses_of(id).all(is_link_local);
        match self.peers.get_mut(id) {
            Some(peer) if is_outdated => self.outbound.discard_peer(peer, &mut self.cx),
            Some(peer) => self.outbound.hand_over(peer, kept, &mut self.cx),
            None => {}
        }
        self.remove_peer(id);
    }

    /// Makes a listed peer a mere entry, whose neighbours are reached through the peer `kept`.
    fn merge_entry(&mut self, id: PeerId, kept: PeerId) {
        self.separate_entries(id, &[]);
        self.peers.set_identity(id, None);
        self.peers.stop_copies(id, &mut self.cx);
        self.inbound.close_peer(id, &mut self.cx);
        let allowed_addresses = self.peers.get(kept).and_then(|it| it.allowed_addresses.clone());
        let Some(peer) = self.peers.get_mut(id) else { return };
        (peer.same_as, peer.allowed_addresses) = (Some(kept), allowed_addresses);
        peer.paths_mut().forget_greeting();
        self.discovery.forget_member(peer.endpoint);
        self.neighbours.purge(peer, &[], &mut self.cx);
        if self.neighbours.refresh(peer, &mut self.cx).is_some() {
            self.outbound.discard_peer(peer, &mut self.cx);
        }
        self.outbound.hand_over(peer, kept, &mut self.cx);
        self.peers.update_aliases(id, &mut self.cx);
    }

    /// Makes such an entry a peer of its own again.
    fn separate(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        let Some(other) = peer.same_as.take() else { return };
        peer.allowed_addresses = None;
        self.neighbours.refresh(peer, &mut self.cx);
        self.peers.raise_copies(id, Copies::Sent, &mut self.cx);
        self.peers.update_aliases(other, &mut self.cx);
    }

    /// Separates the entries that are merged into a peer, except those at the endpoints in `keep`.
    pub(super) fn separate_entries(&mut self, id: PeerId, keep: &[RailEnd]) {
        for entry in self.peers.entries_merged_into(id) {
            let endpoint = self.peers.get(entry).map(|peer| peer.endpoint);
            if keep.iter().all(|end| Some(end.endpoint) != endpoint) {
                self.separate(entry);
            }
        }
    }

    /// The link with a peer's certificate is not at that peer's endpoint any more. Nothing that was
    /// meant for that link, or learned from it, may pass to the next link there.
    fn forget_link(&mut self, id: PeerId) {
        self.separate_entries(id, &[]);
        self.peers.set_identity(id, None);
        self.inbound.close_peer(id, &mut self.cx);
        let Some(peer) = self.peers.get_mut(id) else { return };
        (peer.certified, peer.allowed_addresses) = (None, None);
        peer.paths_mut().forget_greeting();
        self.outbound.discard_peer(peer, &mut self.cx);
        self.discovery.forget_member(peer.endpoint);
        self.neighbours.purge(peer, &[], &mut self.cx);
        self.neighbours.refresh(peer, &mut self.cx);
        self.peers.update_aliases(id, &mut self.cx);
    }

    /// Applies the rails in a peer's greeting.
    fn apply_ends(&mut self, id: PeerId, claim: &Claim) {
        let ends = &claim.ends;
        self.separate_entries(id, ends);
        let Some(peer) = self.peers.get_mut(id) else { return };
        let has_changed = peer.paths().ends() != ends;
        peer.paths_mut().set_greeting(claim.node, ends.clone());
        self.peers.update_aliases(id, &mut self.cx);

        // Another peer at one of these endpoints is probably the same link, but only a handshake there
        // can show that. Until then a listed one may be sending this link the broadcasts.
        let mut may_get_copies = false;
        for end in ends.iter().filter(|end| end.is_up) {
            let other = self.peers.known_as(end.endpoint).and_then(|other| self.peers.get(other));
            let is_unproved = |it: &&Peer| it.id() != id && it.same_as.is_none() && !it.has_ring();
            if let Some(other) = other.filter(is_unproved).map(Peer::id) {
                may_get_copies |= self.neighbours.is_listed(end.endpoint);
                self.ask_for_greeting(other);
            }
        }
        if !may_get_copies {
            self.peers.raise_copies(id, Copies::Sent, &mut self.cx);
        }
        if let Some(mut review) = self.review(id) {
            if has_changed {
                review.cx.review_by(id, review.cx.now);
            }
            review.lose_ends(|place| ends.iter().any(|end| end.place == place && !end.is_up));
        }
    }

    /// Applies a peer's key or certificate, and the rest of its greeting.
    fn apply_proof(&mut self, id: PeerId, meeting: &Meeting) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        let greeting = &meeting.greeted.greeting;
        let program = greeting.program.as_str().into();
        peer.terms = Some(PeerTerms { version: VERSION, mtu: meeting.mtu, program });
        OutboundTable::replace_outdated_rings(peer, meeting.session, &mut self.cx);

        let old_key = peer.discovery_key();
        peer.certified = match &meeting.session.proof {
            Proof::Certificate(certificate) => Some(Certified {
                certificate: Arc::clone(certificate),
                discovery_key: greeting.discovery_key,
            }),
            Proof::None | Proof::Key(_) => None,
        };
        if peer.discovery_key().is_some_and(|key| Some(key) != old_key) {
            let until = self.cx.now + self.cx.config.peer_timeout;
            peer.kept_until = Some(until);
            self.to_check.set(id, until);
            self.discovery.keys_exchanged(meeting.at, &mut self.cx);
        } else {
            self.discovery.peer_connected(peer.endpoint, &mut self.cx);
        }
        self.apply_certified_addresses(id);
        self.schedule_expiry(id);
    }

    /// Withdraws the neighbours that a peer's certificate does not name, and restores those that it does.
    fn apply_certified_addresses(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get(id) else { return };
        let allowed = peer.certificate().map(|certificate| Arc::clone(&certificate.addresses));
        if peer.allowed_addresses == allowed {
            return;
        }
        let was_unchecked = peer.allowed_addresses.is_none();
        let mut withdrawn = None;
        for entry in self.peers.entries_merged_into(id).into_iter().chain([id]) {
            if let Some(entry) = self.peers.get_mut(entry) {
                entry.allowed_addresses.clone_from(&allowed);
                withdrawn = self.neighbours.refresh(entry, &mut self.cx).or(withdrawn);
            }
        }
        if let Some((address, peer)) = withdrawn.zip(self.peers.get_mut(id)) {
            // Packets for that address may be waiting for the peer's first connection.
            if was_unchecked {
                self.outbound.discard_peer(peer, &mut self.cx);
            }
            self.cx.record_error(peer.subject(), PeerError::Uncertified(address));
        }
    }

    /// Connects to a peer that has no ring, to learn who is at its endpoint.
    pub(super) fn ask_for_greeting(&mut self, id: PeerId) {
        if self.peers.get(id).is_some_and(|peer| !peer.has_ring()) {
            self.connection_wanted(LaneId { peer: id, queue: 0 }, self.cx.now);
        }
    }
}
