//! What the link knows about one peer.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::PeerError;
use super::discovery::Member;
use crate::datapath::Traffic;
use crate::fabric::{Circuit, ConnId};
use crate::ring::{Progress, RingId};
use crate::wire::{Hello, Tag};

/// Another link, for as long as it is listed, answers roll calls or is connected.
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
    pub(super) paths: Vec<Path>,
    /// Its connections to us, closing ones included, oldest first.
    pub(super) inbound: Vec<ConnId>,
    /// How many permanent neighbours name it, and the learnt ones that do.
    pub(super) permanent: usize,
    pub(super) learnt: BTreeSet<IpAddr>,
    /// The link-local sources of its packets, oldest first.
    pub(super) link_local: Vec<IpAddr>,
    pub(super) member: Option<Member>,
}

/// One worker's connection to the peer, or the lack of one.
#[derive(Default)]
pub(super) struct Path {
    /// `None` while it is closed, as most are.
    pub(super) stage: Option<Box<Stage>>,
    /// Since when the worker has been waiting for an answer.
    pub(super) wanted: Option<Instant>,
    /// Failures since the last handshake, and when the next attempt may start.
    pub(super) failures: u32,
    pub(super) not_before: Option<Instant>,
    /// Whether the last failure was the peer's silence.
    pub(super) hasty: bool,
    pub(super) was_open: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    Connecting {
        id: ConnId,
        deadline: Instant,
        hello: Hello,
    },
    /// Established, and about to get its ring.
    Opening {
        id: ConnId,
        tag: Tag,
        circuit: Option<Circuit>,
    },
    /// `since` is when the ring's cursors were first seen as they were last.
    Open {
        id: ConnId,
        view: RingView,
        seen: Progress,
        since: Instant,
    },
}

impl Path {
    pub(super) fn stage(&self) -> Option<Stage> {
        self.stage.as_deref().copied()
    }
}

impl Stage {
    pub(super) fn connection(self) -> ConnId {
        let (Self::Connecting { id, .. } | Self::Opening { id, .. } | Self::Open { id, .. }) = self;
        id
    }
}

/// An open ring.
#[derive(Clone, Copy, Debug)]
pub struct RingView {
    /// Its worker.
    pub queue: usize,
    /// Its name there.
    pub ring: RingId,
    /// Its QP.
    pub circuit: Option<Circuit>,
    /// When it was opened.
    pub opened: Instant,
}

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

impl Peer {
    pub(super) fn new(endpoint: SocketAddr, queues: u16) -> Self {
        Self {
            endpoint,
            terms: None,
            last_error: None,
            reconnects: 0,
            traffic: (0..queues).map(|_| Arc::default()).collect(),
            paths: (0..queues).map(|_| Path::default()).collect(),
            inbound: Vec::new(),
            permanent: 0,
            learnt: BTreeSet::new(),
            link_local: Vec::new(),
            member: None,
        }
    }

    /// Its open rings.
    pub fn rings(&self) -> impl Iterator<Item = RingView> {
        self.paths.iter().filter_map(|path| match path.stage()? {
            Stage::Open { view, .. } => Some(view),
            _ => None,
        })
    }

    /// How sending to it stands.
    pub fn state(&self) -> PeerState {
        if self.rings().next().is_some() {
            PeerState::Connected
        } else if self.paths.iter().any(|path| path.failures > 0) {
            PeerState::Failed
        } else if self.paths.iter().any(|path| path.wanted.is_some()) {
            PeerState::Connecting
        } else {
            PeerState::Idle
        }
    }
}
