//! Saves what a link has learned, and restores it in the link's next daemon.
//!
//! Restored state gives a peer no right that the current settings deny it. Each peer passes the
//! same admission check as a new peer, and each connection still needs a handshake with the current
//! keys.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::Link;
use crate::control::discovery::ReplySignature;
use crate::control::neighbour::{FRESH, LearnedKey, NeighbourTable};
use crate::control::peer::{Identity, Peer, PeerTable};
use crate::control::scan::Scan;
use crate::packet::is_link_local;
use crate::rail::PeerId;
use crate::util::timers::Deadlines;
use crate::wire::{Key, MAX_ENDS, Mac, RailEnd, SharedKey};
use crate::worker::Copies;

/// Everything that a link knows beyond its settings. It is saved as JSON, so the field names must
/// not change.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LearnedState {
    /// The link's node id, by which its peers recognise it at any endpoint.
    pub node: u128,
    /// The network in which the state was learned.
    pub network_id: u32,
    /// A fingerprint of each key that the link accepted at the time, and one for certificates if it
    /// accepted those. `None` stands for no key.
    pub keys: Vec<Option<Mac>>,
    /// The peers that have greeted or have replied to discovery.
    pub peers: Vec<LearnedPeer>,
    /// Each learned neighbour, with the endpoint of its peer.
    pub neighbours: Vec<(IpAddr, SocketAddr)>,
}

/// What is saved about one peer.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LearnedPeer {
    /// The peer's primary endpoint.
    pub endpoint: SocketAddr,
    /// The node id in the peer's last greeting.
    pub node: Option<u128>,
    /// The name in the certificate that the peer presented with that greeting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The ends in that greeting.
    pub ends: Vec<RailEnd>,
    /// The other endpoints from which the peer has replied to discovery.
    pub heard: Vec<SocketAddr>,
    /// For a member, the edition and the lowest address of its last reply.
    pub answer: Option<(u32, Option<IpAddr>)>,
    /// Whether the peer is known not to be another peer under a second endpoint.
    pub is_confirmed: bool,
    /// Whether the peer has a connection in either direction.
    pub is_connected: bool,
}

/// A version of the learned state. Two revisions are equal only if the state has not changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LearnedRevision {
    peers: u64,
    last_confirmation: u64,
    neighbours: usize,
}

/// A copy of the learned state that is being made, one slice at a time.
pub struct Snapshot {
    /// What has been copied so far.
    pub state: LearnedState,
    peers: Scan<PeerId>,
    neighbours: Scan<LearnedKey>,
}

impl Snapshot {
    fn new(state: LearnedState, now: Instant) -> Self {
        let (mut peers, mut neighbours) = (Scan::default(), Scan::default());
        peers.start(now);
        neighbours.start(now);
        Self { state, peers, neighbours }
    }

    fn next_peer(&mut self, peers: &PeerTable) -> Option<PeerId> {
        self.peers.next(|range| peers.first_in(range))
    }

    fn next_neighbour(&mut self, neighbours: &NeighbourTable) -> Option<LearnedKey> {
        self.neighbours.next(|range| neighbours.first_learned_in(range))
    }
}

/// The work that is left after the learned state has been restored.
#[derive(Default)]
pub struct Restored {
    /// The peers that were not admitted. They may yet be listed, once their host names resolve.
    pub unlisted: BTreeMap<SocketAddr, LearnedPeer>,
    /// The peers to connect to as soon as the link is up. The connection ends their back-off
    /// towards this link.
    pub to_greet: Deadlines<PeerId>,
}

/// Saving the state.
impl Link {
    /// A value that changes whenever the learned state may have changed. Returns `None` while the
    /// state must not be saved: a link that is down has forgotten it, and after a change of
    /// settings part of it is invalid until every peer has had the change.
    pub fn learned_revision(&self) -> Option<LearnedRevision> {
        let is_valid = self.cx.up && !self.peers.has_pending_changes();
        is_valid.then_some(LearnedRevision {
            peers: self.revision,
            last_confirmation: self.neighbours.last_serial(),
            neighbours: self.neighbours.learned_count(),
        })
    }

    /// Begins a copy of the learned state, for [`Self::continue_snapshot`] to fill.
    pub fn begin_snapshot(&self, now: Instant) -> Snapshot {
        let state = LearnedState {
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
        let slice = self.cx.output.slice();
        while self.cx.output.may_visit(slice) {
            if let Some(id) = snapshot.next_peer(&self.peers) {
                let learned = self.peers.get(id).and_then(|peer| self.learned_about(peer));
                snapshot.state.peers.extend(learned);
            } else if let Some(key) = snapshot.next_neighbour(&self.neighbours) {
                let address = self.neighbours.learned(key).map(|learned| learned.address);
                let entry = address.and_then(|it| Some((it, self.neighbours.learned_from(it)?)));
                snapshot.state.neighbours.extend(entry);
            } else {
                return true;
            }
        }
        false
    }

    fn learned_about(&self, peer: &Peer) -> Option<LearnedPeer> {
        let answer = self.discovery.last_reply(peer.endpoint);
        (answer.is_some() || peer.node().is_some()).then(|| LearnedPeer {
            endpoint: peer.endpoint,
            node: peer.node(),
            name: peer.name().map(ToString::to_string),
            ends: peer.paths().ends().into(),
            heard: peer.paths().heard().into(),
            answer: answer.map(|it| (it.edition, it.lowest)),
            is_confirmed: self.peers.is_confirmed(peer.id()),
            is_connected: peer.has_ring() || self.inbound.has_peer(peer.id()),
        })
    }

    fn key_fingerprints(&self) -> Vec<Option<Mac>> {
        // This text is part of the saved format: changing it would invalidate every saved state.
        let fingerprint = |key: Key| key.sign(&[b"fingerprint in the learnt state"]);
        let membership = self.cx.admission.membership();
        let keys =
            membership.accepted_keys().iter().map(|key| key.as_ref().map(SharedKey::discovery_key));
        // Each peer's certificate is checked again in its next handshake, so any authority will do.
        let certificates =
            membership.credentials.has_authority().then(|| Some(Key::new(b"certificates")));
        keys.chain(certificates).map(|key| key.map(fingerprint)).collect()
    }
}

/// Restoring the state.
impl Link {
    /// Restores what the previous daemon had learned. The link must already have its settings and
    /// its listed peers. The work is proportional to the size of the tables, so call this only at
    /// the start.
    pub fn restore(&mut self, state: LearnedState, now: Instant) {
        self.cx.now = now;
        self.cx.node = state.node;
        // A running link forgets its members after the same changes of settings.
        let is_same_network = state.network_id == self.cx.config.network_id
            && self.key_fingerprints().iter().any(|key| state.keys.contains(key));
        let keeps_members = is_same_network && self.cx.admission.membership().discover;
        for mut learned in state.peers {
            learned.answer = learned.answer.filter(|_| keeps_members);
            learned.is_connected &= is_same_network;
            match self.readmit(&learned) {
                Some(id) => self.restore_peer(id, learned),
                None => _ = self.restored.unlisted.insert(learned.endpoint, learned),
            }
        }
        if is_same_network {
            for (address, endpoint) in state.neighbours {
                self.restore_neighbour(address, endpoint);
            }
        }
    }

    /// Finds or adds the peer for a saved entry, if the current settings admit it.
    fn readmit(&mut self, learned: &LearnedPeer) -> Option<PeerId> {
        let endpoint = learned.endpoint;
        if self.neighbours.is_listed(endpoint) {
            return self.peers.known_as(endpoint);
        }
        // The settings may now list the same link by another of its endpoints.
        let mut endpoints = learned.ends.iter().map(|end| end.endpoint).chain([endpoint]);
        let is_admitted = (learned.answer.is_some() || learned.is_connected)
            && self.cx.admission.may_join(endpoint, false)
            && self.cx.check_remote_endpoint(endpoint).is_ok()
            && endpoints.all(|it| self.peers.id_at(it).is_none());
        is_admitted.then(|| self.add_peer(endpoint).ok())?
    }

    /// Restores a peer that was listed only after the start, for example when its host name
    /// resolved.
    pub(super) fn restore_listed_peer(&mut self, id: PeerId, endpoint: SocketAddr) {
        let learned = self.restored.unlisted.remove(&endpoint);
        let has_greeted = self.peers.get(id).is_some_and(|peer| peer.node().is_some());
        if let Some(learned) = learned.filter(|_| !has_greeted) {
            // The keys may have changed since the start, so it must answer discovery again.
            self.restore_peer(id, LearnedPeer { answer: None, ..learned });
        }
    }

    fn restore_peer(&mut self, id: PeerId, learned: LearnedPeer) {
        let LearnedPeer {
            endpoint,
            node,
            name,
            mut ends,
            heard,
            answer,
            is_confirmed,
            is_connected,
        } = learned;
        let Some(peer) = self.peers.get_mut(id) else { return };
        ends.retain(|end| self.cx.check_remote_endpoint(end.endpoint).is_ok());
        ends.truncate(MAX_ENDS);
        if let Some(node) = node {
            peer.paths_mut().set_greeting(node, ends.clone());
        }
        for other in heard.into_iter().filter(|&other| self.cx.check_remote_endpoint(other).is_ok())
        {
            peer.paths_mut().add_heard(other);
        }
        let identity = name.map(|name| Identity::Name(name.into())).or(node.map(Identity::Node));
        if identity.as_ref().is_some_and(|identity| self.peers.with_identity(identity).is_none()) {
            self.peers.set_identity(id, identity);
        }
        self.peers.update_aliases(id, &mut self.cx);
        if let Some(mut review) = self.review(id) {
            review.lose_ends(|place| ends.iter().any(|end| end.place == place && !end.is_up));
        }
        if let Some((edition, lowest)) = answer {
            let signature = ReplySignature { edition, lowest };
            self.discovery.restore_member(endpoint, signature, stale_time(self.cx.now));
        }
        let copies = if is_confirmed { Copies::Sent } else { Copies::Held };
        self.peers.raise_copies(id, copies, &mut self.cx);
        if is_connected {
            self.restored.to_greet.set(id, self.cx.now);
        }
    }

    fn restore_neighbour(&mut self, address: IpAddr, endpoint: SocketAddr) {
        let Self { peers, neighbours, discovery, cx, .. } = self;
        let Some(peer) = peers.known_as(endpoint).and_then(|id| peers.get(id)) else { return };
        if discovery.is_member(endpoint) {
            neighbours.learn_at(address, peer, stale_time(cx.now), cx);
        } else if is_link_local(address) {
            discovery.heard_link_local(peer, address, neighbours, cx);
        }
    }

    /// Reconnects to one slice of the peers that were connected before the restart.
    pub(super) fn advance_restored(&mut self) {
        let slice = self.cx.output.slice();
        while self.cx.up
            && let Some(id) = self.restored.to_greet.pop_due(self.cx.now)
        {
            self.ask_for_greeting(id);
            self.to_check.set(id, self.cx.now + self.cx.config.peer_timeout);
            if !self.cx.output.may_visit(slice) {
                return;
            }
        }
    }

    pub(super) fn restored_deadline(&self) -> Option<Instant> {
        self.restored.to_greet.next().filter(|_| self.cx.up)
    }
}

/// The time at which a restored entry counts as last confirmed. The entry is stale until its peer
/// replies, and expires like any other entry if the peer does not.
fn stale_time(now: Instant) -> Instant {
    now.checked_sub(FRESH).unwrap_or(now)
}
