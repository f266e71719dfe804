//! Carrying what a link has learnt over to its next daemon.
//!
//! Restored state gives no peer a right that the present settings deny it. Each peer passes the same
//! admission check as a newcomer, and each connection still needs a handshake with the present keys.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::Link;
use crate::control::learnt::{LearntPeer, LearntState, Snapshot};
use crate::control::neighbours::FRESH;
use crate::control::peer::Peer;
use crate::packet::is_link_local;
use crate::rail::PeerId;
use crate::util::deadlines::earliest;
use crate::wire::{Key, MAX_ENDS, Mac};
use crate::worker::Copies;

/// Saving.
impl Link {
    /// A value that changes whenever the learnt state may have. `None` while that state must not be
    /// saved: a link that is down has forgotten it, and after a change of settings some of it is void.
    pub fn learnt_revision(&self) -> Option<(u64, u64, usize)> {
        let (confirmations, count) = self.neighbours.learnt_revision();
        let is_valid = self.cx.up && !self.peers.is_catching_up();
        is_valid.then_some((self.revision, confirmations, count))
    }

    /// Begins a copy of the learnt state.
    pub fn begin_snapshot(&self, now: Instant) -> Snapshot {
        let state = LearntState {
            node: self.cx.node,
            network_id: self.cx.config.network_id,
            keys: self.key_fingerprints(),
            peers: Vec::new(),
            neighbours: Vec::new(),
        };
        Snapshot::new(state, now)
    }

    /// Copies one more slice. Returns true once the snapshot is complete.
    pub fn continue_snapshot(&mut self, snapshot: &mut Snapshot) -> bool {
        let slice = self.cx.outbox.slice();
        while self.cx.outbox.may_visit(slice) {
            if let Some(id) = snapshot.next_peer(&self.peers) {
                let learnt = self.peers.get(id).and_then(|peer| self.learnt_about(peer));
                snapshot.state.peers.extend(learnt);
            } else if let Some(key) = snapshot.next_neighbour(&self.neighbours) {
                let address = self.neighbours.learnt(key).map(|learnt| learnt.address);
                let entry = address.and_then(|it| Some((it, self.neighbours.learnt_from(it)?)));
                snapshot.state.neighbours.extend(entry);
            } else {
                return true;
            }
        }
        false
    }

    fn learnt_about(&self, peer: &Peer) -> Option<LearntPeer> {
        let answer = self.discovery.last_answer(peer.endpoint);
        (answer.is_some() || peer.node().is_some()).then(|| LearntPeer {
            endpoint: peer.endpoint,
            node: peer.node(),
            ends: peer.paths().ends().into(),
            heard: peer.paths().heard().into(),
            answer,
            is_confirmed: self.peers.is_confirmed(peer.id()),
            is_connected: peer.has_ring() || self.inbound.has_peer(peer.id()),
        })
    }

    fn key_fingerprints(&self) -> Vec<Option<Mac>> {
        let fingerprint = |key: Key| key.sign(&[b"fingerprint in the learnt state"]);
        self.cx.admission.membership().accepted().iter().map(|key| key.map(fingerprint)).collect()
    }
}

/// Restoring.
impl Link {
    /// Takes what an earlier daemon had learnt. The link must have its settings and its listed peers.
    /// This takes as long as the tables are large, so it is only for the start.
    pub fn restore(&mut self, state: LearntState, now: Instant) {
        self.cx.node = state.node;
        // The same changes make a running link forget its members.
        let is_same_network = state.network_id == self.cx.config.network_id
            && self.key_fingerprints().iter().any(|key| state.keys.contains(key));
        let keeps_members = is_same_network && self.cx.admission.membership().discover;
        for mut learnt in state.peers {
            learnt.answer = learnt.answer.filter(|_| keeps_members);
            learnt.is_connected &= is_same_network;
            match self.readmit(&learnt) {
                Some(id) => self.restore_peer(id, learnt, now),
                None => _ = self.restored.unlisted.insert(learnt.endpoint, learnt),
            }
        }
        if is_same_network {
            for (address, endpoint) in state.neighbours {
                self.restore_neighbour(address, endpoint, now);
            }
        }
    }

    /// The peer that is known by this endpoint.
    pub fn peer_known_as(&self, endpoint: SocketAddr) -> Option<PeerId> {
        self.peers.known_as(endpoint)
    }

    fn readmit(&mut self, learnt: &LearntPeer) -> Option<PeerId> {
        let endpoint = learnt.endpoint;
        if self.neighbours.is_listed(endpoint) {
            return self.peers.known_as(endpoint);
        }
        // The settings may now list the same link by another of its endpoints.
        let mut endpoints = learnt.ends.iter().map(|end| end.endpoint).chain([endpoint]);
        let is_admitted = (learnt.answer.is_some() || learnt.is_connected)
            && self.cx.admission.may_join(endpoint, false)
            && self.cx.check_other(endpoint).is_ok()
            && endpoints.all(|it| self.peers.id_at(it).is_none());
        is_admitted.then(|| self.add_peer(endpoint).ok())?
    }

    /// Restores a peer that has been listed only after the start.
    pub(super) fn restore_listed_peer(&mut self, id: PeerId, endpoint: SocketAddr, now: Instant) {
        let learnt = self.restored.unlisted.remove(&endpoint);
        let has_greeted = self.peers.get(id).is_some_and(|peer| peer.node().is_some());
        if let Some(learnt) = learnt.filter(|_| !has_greeted) {
            // The keys may have changed since the start, so it must answer discovery again.
            self.restore_peer(id, LearntPeer { answer: None, ..learnt }, now);
        }
    }

    fn restore_peer(&mut self, id: PeerId, learnt: LearntPeer, now: Instant) {
        let LearntPeer { endpoint, node, mut ends, heard, answer, is_confirmed, is_connected } =
            learnt;
        let Some(peer) = self.peers.get_mut(id) else { return };
        ends.retain(|end| self.cx.check_other(end.endpoint).is_ok());
        ends.truncate(MAX_ENDS);
        if let Some(node) = node {
            peer.paths_mut().set_greeting(node, ends.clone());
        }
        for other in heard.into_iter().filter(|&other| self.cx.check_other(other).is_ok()) {
            peer.paths_mut().add_heard(other);
        }
        self.peers.update_aliases(id, &mut self.cx);
        if let Some(mut review) = self.review(id, now) {
            review.lose_ends(|place| ends.iter().any(|end| end.place == place && !end.is_up));
        }
        if let Some(answer) = answer {
            self.discovery.restore_member(endpoint, answer, stale_time(now));
        }
        let copies = if is_confirmed { Copies::Sent } else { Copies::Held };
        self.peers.raise_copies(id, copies, &mut self.cx.outbox);
        if is_connected {
            self.restored.to_greet.set(id, now);
        }
    }

    fn restore_neighbour(&mut self, address: IpAddr, endpoint: SocketAddr, now: Instant) {
        let Self { peers, neighbours, discovery, cx, .. } = self;
        let Some(peer) = peers.known_as(endpoint).and_then(|id| peers.get(id)) else { return };
        if discovery.is_member(endpoint) {
            neighbours.learn(address, peer, cx, stale_time(now));
        } else if is_link_local(address) {
            discovery.heard_link_local(peer, address, neighbours, cx, now);
        }
    }

    /// Does a slice each of the greetings and the checks that follow a restore.
    pub(super) fn advance_restored(&mut self, now: Instant) {
        let slice = self.cx.outbox.slice();
        while self.cx.up
            && let Some(id) = self.restored.to_greet.pop_due(now)
        {
            self.ask_for_greeting(id, now);
            self.restored.to_check.set(id, now + self.cx.config.peer_timeout);
            if !self.cx.outbox.may_visit(slice) {
                return;
            }
        }
        while let Some(id) = self.restored.to_check.pop_due(now) {
            self.remove_peer_if_unused(id, now);
            if !self.cx.outbox.may_visit(slice) {
                return;
            }
        }
    }

    pub(super) fn restored_deadline(&self) -> Option<Instant> {
        let greeting = self.restored.to_greet.next().filter(|_| self.cx.up);
        earliest([greeting, self.restored.to_check.next()])
    }
}

/// When a restored entry counts as last confirmed. It is stale until its peer answers, and it expires
/// like any other entry if the peer does not.
fn stale_time(now: Instant) -> Instant {
    now.checked_sub(FRESH).unwrap_or(now)
}
