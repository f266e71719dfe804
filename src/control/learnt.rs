//! What a link has learnt from its peers, in the form in which it is saved for the next daemon.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::neighbours::{LearntKey, Neighbours};
use super::peers::Peers;
use super::sweep::Sweep;
use crate::rail::PeerId;
use crate::util::deadlines::Deadlines;
use crate::wire::{End, Mac};

/// All that a link knows and that its settings do not say.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LearntState {
    /// The link's own name, by which its peers recognise it at any endpoint.
    pub node: u128,
    /// The network in which this was learnt.
    pub network_id: u32,
    /// A fingerprint of each key that the link accepted then. `None` stands for no key.
    pub keys: Vec<Option<Mac>>,
    /// The peers that have greeted or have answered discovery.
    pub peers: Vec<LearntPeer>,
    /// Each learnt neighbour, with the endpoint of its peer.
    pub neighbours: Vec<(IpAddr, SocketAddr)>,
}

/// What is known about one peer.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LearntPeer {
    /// The endpoint that it is known by.
    pub endpoint: SocketAddr,
    /// The name in its last greeting.
    pub node: Option<u128>,
    /// The ends in that greeting.
    pub ends: Vec<End>,
    /// The other endpoints from which it has answered discovery.
    pub heard: Vec<SocketAddr>,
    /// For a member, the edition and the lowest address of its last answer.
    pub answer: Option<(u32, Option<IpAddr>)>,
    /// Whether it is known not to be a second endpoint of another peer.
    pub is_confirmed: bool,
    /// Whether it has a connection in either direction.
    pub is_connected: bool,
}

/// A copy of the learnt state that is being made, a slice at a time.
pub struct Snapshot {
    /// What has been copied so far.
    pub state: LearntState,
    peers: Sweep<PeerId>,
    neighbours: Sweep<LearntKey>,
}

impl Snapshot {
    pub(super) fn new(state: LearntState, now: Instant) -> Self {
        let (mut peers, mut neighbours) = (Sweep::default(), Sweep::default());
        peers.start(now);
        neighbours.start(now);
        Self { state, peers, neighbours }
    }

    pub(super) fn next_peer(&mut self, peers: &Peers) -> Option<PeerId> {
        self.peers.next(|range| peers.first_in(range))
    }

    pub(super) fn next_neighbour(&mut self, neighbours: &Neighbours) -> Option<LearntKey> {
        self.neighbours.next(|range| neighbours.first_learnt_in(range))
    }
}

/// What is left to do after the learnt state has been restored.
#[derive(Default)]
pub struct Restored {
    /// The peers that were not admitted. They may yet be listed, once their host names resolve.
    pub unlisted: BTreeMap<SocketAddr, LearntPeer>,
    /// The peers to connect to as soon as the link is up. That ends their back-off.
    pub to_greet: Deadlines<PeerId>,
    /// When each of those is removed, unless it has a reason to stay by then.
    pub to_check: Deadlines<PeerId>,
}
