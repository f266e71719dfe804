//! What the link knows about one peer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::action::LaneId;
use super::lane::{Lane, RingView};
use super::peer_error::PeerError;
use crate::datapath::{PeerId, Traffic};

/// A peer that was heard from this recently is taken to be alive.
const ALIVE: Duration = Duration::from_mins(1);

/// How sending to a peer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum PeerState {
    /// No ring is open, and the next packet opens one.
    Idle,
    /// The first attempt is under way.
    Connecting,
    /// A ring is open.
    Connected,
    /// No ring is open, and the last attempt or connection failed.
    Failed,
    /// It is not a peer: it has refused this link, or this link has refused it.
    Refused,
}

/// Another link, for as long as it is listed, answers roll calls or is connected. The public fields
/// are what `peer show` tells of it.
pub struct Peer {
    /// Where it listens.
    pub endpoint: SocketAddr,
    /// Its protocol version and MTU, as of the last handshake.
    pub terms: Option<(u8, u32)>,
    /// The last thing that went wrong with it.
    pub last_error: Option<(PeerError, Instant)>,
    /// How many rings were opened to it in place of earlier ones.
    pub reconnects: u64,
    /// Each worker's counters.
    pub traffic: Vec<Arc<Traffic>>,
    id: PeerId,
    /// One for each worker.
    lanes: Vec<Lane>,
    last_heard: Option<Instant>,
}

impl Peer {
    pub(super) fn new(id: PeerId, endpoint: SocketAddr, queues: u16) -> Self {
        Self {
            endpoint,
            terms: None,
            last_error: None,
            reconnects: 0,
            traffic: (0..queues).map(|_| Arc::default()).collect(),
            id,
            lanes: (0..queues).map(|_| Lane::default()).collect(),
            last_heard: None,
        }
    }

    /// Its open rings.
    pub fn rings(&self) -> impl Iterator<Item = RingView> {
        self.lanes.iter().filter_map(Lane::ring)
    }

    /// How sending to it stands.
    pub fn state(&self) -> PeerState {
        if self.has_ring() {
            PeerState::Connected
        } else if self.lanes.iter().any(|lane| lane.backoff().has_failed()) {
            PeerState::Failed
        } else if self.lanes.iter().any(Lane::is_wanted) {
            PeerState::Connecting
        } else {
            PeerState::Idle
        }
    }

    pub(super) fn id(&self) -> PeerId {
        self.id
    }

    pub(super) fn has_ring(&self) -> bool {
        self.rings().next().is_some()
    }

    pub(super) fn lane_ids(&self) -> impl Iterator<Item = LaneId> + use<> {
        let peer = self.id;
        (0..self.lanes.len()).map(move |queue| LaneId { peer, queue })
    }

    pub(super) fn lane(&mut self, id: LaneId) -> Option<&mut Lane> {
        self.lanes.get_mut(id.queue)
    }

    pub(super) fn record_heard(&mut self, now: Instant) {
        self.last_heard = Some(now);
    }

    /// Whether there is reason to expect that it answers.
    pub(super) fn is_alive(&self, now: Instant) -> bool {
        self.last_heard.is_some_and(|at| now - at < ALIVE) || self.has_ring()
    }
}
