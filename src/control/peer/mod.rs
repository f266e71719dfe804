//! Peers: what the link knows about each, the table of them, and their errors.

mod error;
mod error_log;
mod identity;
mod table;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::control::admission::Session;
use crate::control::connect::{Connection, LaneControl, OpenRing, RingView};
use crate::control::context::Context;
use crate::control::output::Notice;
use crate::control::paths::{
    Candidate, Health, LocalRails, Path, PathState, PathView, Paths, Standing,
};
use crate::rail::{ConnId, LaneId, PeerId, RailId};
use crate::ring::RingId;
use crate::worker::Traffic;
use error_log::ErrorSubject;

pub use error::PeerError;
pub use error_log::{ErrorLog, RecordedError, Refusals};
pub use identity::{Certified, Identity};
pub use table::{LinkWideChange, MAX_PEERS, PeerTable};

/// A peer that was heard from within this time is assumed to be alive.
const ALIVE: Duration = Duration::from_mins(1);

/// The state of sending to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum PeerState {
    /// No ring is open, and the next packet opens one.
    Idle,
    /// The first attempt to connect is under way.
    Connecting,
    /// A ring is open.
    Connected,
    /// No ring is open, and the last attempt or connection failed.
    Failed,
    /// The endpoint is not a peer: it has refused this link, or this link has refused it.
    Refused,
}

/// What a peer has stated about itself in a handshake.
#[derive(Clone, Debug)]
pub struct PeerTerms {
    /// The protocol version.
    pub version: u8,
    /// The MTU of the peer's device.
    pub mtu: u32,
    /// The version of the peer's program.
    pub program: Arc<str>,
}

/// Another link. It is a peer while it is listed, replies to discovery, or is connected. The public
/// fields are what `peer show` prints.
pub struct Peer {
    /// The primary endpoint, by which the peer is known. The peer may have others.
    pub endpoint: SocketAddr,
    /// The peer's protocol version and MTU, from the last handshake.
    pub terms: Option<PeerTerms>,
    /// The peer's last error, and when it happened.
    pub last_error: Option<RecordedError>,
    /// The number of rings that were opened to replace earlier ones.
    pub reconnects: u64,
    /// The number of pings from the peer that were accepted.
    pub pings: u64,
    /// Each worker's counters for this peer.
    pub traffic: Vec<Arc<Traffic>>,
    id: PeerId,
    /// One lane for each worker.
    lanes: Vec<LaneControl>,
    last_heard: Option<Instant>,
    paths: Paths,
    /// `None` while no link has been met at the peer's endpoint. Only the table changes it.
    identity: Option<Identity>,
    pub(crate) certified: Option<Certified>,
    /// The only addresses that the peer may own, from the last certificate that it presented.
    pub(crate) allowed_addresses: Option<Arc<[IpAddr]>>,
    /// If this entry is a second listed endpoint of a link, the peer that stands for that link. This
    /// entry then has no connections, and is not shown.
    pub(crate) same_as: Option<PeerId>,
    /// Until when the peer is kept after a handshake, so that discovery has time to make it a member.
    pub(crate) kept_until: Option<Instant>,
    /// Whether the workers have been told that the peer has several paths.
    has_several_paths: bool,
    /// Whether sending has fallen back from verbs to tcp.
    is_on_tcp: bool,
    /// Whether the local rails have changed since the last greeting to this peer.
    is_owed_greeting: bool,
}

impl Peer {
    pub(crate) fn new(id: PeerId, endpoint: SocketAddr, queues: u16) -> Self {
        Self {
            endpoint,
            terms: None,
            last_error: None,
            reconnects: 0,
            pings: 0,
            traffic: (0..queues).map(|_| Arc::default()).collect(),
            id,
            lanes: (0..queues).map(|_| LaneControl::default()).collect(),
            last_heard: None,
            paths: Paths::default(),
            identity: None,
            certified: None,
            allowed_addresses: None,
            same_as: None,
            kept_until: None,
            has_several_paths: false,
            is_on_tcp: false,
            is_owed_greeting: false,
        }
    }

    /// The open rings to the peer.
    pub fn rings(&self) -> impl Iterator<Item = RingView> {
        self.lanes.iter().flat_map(LaneControl::rings).map(|(_, ring)| ring.view)
    }

    /// The queue, the rail and the peer's endpoint of each connection that is open or being opened.
    pub fn connection_paths(&self) -> impl Iterator<Item = (usize, RailId, SocketAddr)> {
        self.lanes.iter().enumerate().flat_map(|(queue, lane)| {
            lane.connections().iter().map(move |it| (queue, it.path.rail, it.path.to))
        })
    }

    /// The sessions of the open rings.
    pub(crate) fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.lanes.iter().flat_map(LaneControl::rings).map(|(_, ring)| &ring.session)
    }

    /// The state of sending to the peer.
    pub fn state(&self) -> PeerState {
        if self.has_ring() {
            PeerState::Connected
        } else if self.lanes.iter().any(|lane| lane.backoff().has_failed()) {
            PeerState::Failed
        } else if self.lanes.iter().any(LaneControl::is_wanted) {
            PeerState::Connecting
        } else {
            PeerState::Idle
        }
    }

    pub(crate) fn id(&self) -> PeerId {
        self.id
    }

    pub(crate) fn subject(&mut self) -> ErrorSubject<'_> {
        ErrorSubject::Peer(self.endpoint, &mut self.last_error)
    }

    pub(crate) fn has_ring(&self) -> bool {
        self.rings().next().is_some()
    }

    /// Whether packets may be in flight to the peer, or waiting for a connection to it.
    pub(crate) fn is_in_use(&self) -> bool {
        self.has_ring() || self.lanes.iter().any(LaneControl::is_wanted)
    }

    pub(crate) fn lane_ids(&self) -> impl Iterator<Item = LaneId> + use<> {
        let peer = self.id;
        (0..self.lanes.len()).map(move |queue| LaneId { peer, queue })
    }

    pub(crate) fn lane(&mut self, id: LaneId) -> Option<&mut LaneControl> {
        self.lanes.get_mut(id.queue)
    }

    pub(crate) fn lane_ref(&self, id: LaneId) -> Option<&LaneControl> {
        self.lanes.get(id.queue)
    }

    /// The connections of all lanes.
    pub(crate) fn connections_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.lanes.iter_mut().flat_map(LaneControl::connections_mut)
    }

    /// The connections of all lanes for which `is_meant` holds.
    pub(crate) fn connection_ids(
        &self,
        mut is_meant: impl FnMut(&Connection) -> bool,
    ) -> Vec<ConnId> {
        let connections = self.lanes.iter().flat_map(LaneControl::connections);
        connections.filter(|it| is_meant(it)).map(|connection| connection.id).collect()
    }

    pub(crate) fn record_heard(&mut self, now: Instant) {
        self.last_heard = Some(now);
    }

    /// Whether the peer can be expected to answer a connection request.
    pub(crate) fn is_alive(&self, now: Instant) -> bool {
        self.last_heard.is_some_and(|at| now - at < ALIVE) || self.has_ring()
    }

    /// The node id in the peer's last greeting.
    pub fn node(&self) -> Option<u128> {
        self.paths.node()
    }

    pub(crate) fn paths(&self) -> &Paths {
        &self.paths
    }

    pub(crate) fn paths_mut(&mut self) -> &mut Paths {
        &mut self.paths
    }

    pub(crate) fn candidates(&self, rails: &LocalRails) -> Vec<Candidate> {
        self.paths.candidates(rails, self.endpoint)
    }

    /// Returns the candidate paths, and forgets the state of all other paths.
    pub(crate) fn prune_paths(&mut self, rails: &LocalRails) -> Vec<Candidate> {
        let candidates = self.candidates(rails);
        self.paths.prune(&candidates);
        candidates
    }

    /// The best of these paths for a lane's next connection. The lane has none on it yet.
    pub(crate) fn choose_path<'a>(
        &self,
        id: LaneId,
        candidates: impl Iterator<Item = &'a Candidate>,
    ) -> Option<Candidate> {
        let taken: Vec<_> = self.lane_ref(id)?.connections().iter().map(|it| it.path).collect();
        let turn = usize::try_from(id.peer.0).unwrap_or(0).wrapping_add(id.queue);
        self.paths.choose(candidates, &taken, turn)
    }

    /// Whether any path is left that has not failed.
    pub(crate) fn has_usable_path(&self, rails: &LocalRails) -> bool {
        let is_left =
            |it: &Candidate| it.rail.is_up() && self.paths.standing(it.path) != Standing::Failed;
        self.candidates(rails).iter().any(is_left)
    }

    /// Returns true if the value has changed.
    pub(crate) fn set_several_paths(&mut self, has_several: bool) -> bool {
        std::mem::replace(&mut self.has_several_paths, has_several) != has_several
    }

    /// Returns true if the peer has just fallen back to tcp.
    pub(crate) fn set_on_tcp(&mut self, is_on_tcp: bool) -> bool {
        !std::mem::replace(&mut self.is_on_tcp, is_on_tcp) && is_on_tcp
    }

    pub(crate) fn is_owed_greeting(&self) -> bool {
        self.is_owed_greeting
    }

    pub(crate) fn set_owed_greeting(&mut self, is_owed: bool) {
        self.is_owed_greeting = is_owed;
    }

    pub(crate) fn note_test(&mut self, path: Path, until: Instant) {
        self.paths.change_health(path, |health| health.note_test(until));
    }

    /// Takes a path out of use. If it is the only path, nothing is recorded, because the back-off
    /// paces the retries.
    pub(crate) fn fail_path(&mut self, path: Path, cause: &'static str, cx: &mut Context) {
        let candidates = self.candidates(&cx.rails);
        let Some(candidate) = candidates.iter().find(|it| it.path == path) else { return };
        if candidates.len() == 1 {
            return;
        }
        let was_in_use = self.paths.standing(path) < Standing::Recovering;
        self.paths.change_health(path, |health| health.fail(cause, cx.now));
        let vouched = || candidates.iter().filter(|it| it.end.is_some());
        if vouched().all(|it| self.paths.standing(it.path) == Standing::Failed) {
            for it in vouched() {
                self.paths.change_health(it.path, Health::excuse);
            }
        }
        if was_in_use && candidate.end.is_some() {
            let view = self.paths.view(candidate, &candidates, std::iter::empty());
            let PathView { local, endpoint, fabric, .. } = view;
            let words =
                format_args!("the path from {local} to {endpoint} on {fabric} has failed: {cause}");
            cx.errors.warn(self.endpoint, words, cx.now);
            cx.output.notify(Notice::Path(self.endpoint, view));
        }
        cx.review_by(self.id, cx.now);
    }

    /// A handshake on a path has been answered.
    pub(crate) fn record_path_success(&mut self, path: Path, cx: &mut Context) {
        let was_held_back = self.paths.standing(path) == Standing::Recovering;
        self.paths.change_health(path, |health| health.succeed(cx.now));
        if was_held_back && self.paths.standing(path) == Standing::Good {
            self.notify_path(path, cx);
        }
    }

    /// A ring has gone silent while another ring of its lane works, or has answered again.
    pub(crate) fn set_silent(
        &mut self,
        id: LaneId,
        ring: RingId,
        is_silent: bool,
        cx: &mut Context,
    ) {
        let mut connections = self.lane(id).into_iter().flat_map(LaneControl::connections_mut);
        let path = connections.find_map(|connection| {
            connection.open_ring_mut().filter(|open| open.view.ring == ring)?.is_silent = is_silent;
            Some(connection.path)
        });
        match path {
            Some(path) if is_silent => self.fail_path(path, "silent", cx),
            Some(path) => self.use_path(path, cx),
            None => {}
        }
    }

    /// A ring on this path has begun to carry packets.
    pub(crate) fn use_path(&mut self, path: Path, cx: &mut Context) {
        // A link with one rail and a peer with one end have nothing to choose or to tell.
        if cx.rails.len() == 1 && self.candidates(&cx.rails).len() == 1 {
            return;
        }
        self.record_path_success(path, cx);
        if self.rings_on(path).filter(|ring| !ring.is_silent).count() == 1 {
            self.notify_path(path, cx);
        }
        cx.review_by(self.id, cx.now);
    }

    fn notify_path(&self, path: Path, cx: &mut Context) {
        let candidates = self.candidates(&cx.rails);
        if let Some(candidate) = candidates.iter().find(|it| it.path == path) {
            let view = self.paths.view(candidate, &candidates, self.rings_on(path));
            cx.output.notify(Notice::Path(self.endpoint, view));
        }
    }

    fn rings_on(&self, path: Path) -> impl Iterator<Item = &OpenRing> {
        let rings = self.lanes.iter().flat_map(LaneControl::rings);
        rings.filter_map(move |(its_path, ring)| (its_path == path).then_some(ring))
    }

    /// The paths to show. Guessed paths that have no ring are left out if the peer has named its
    /// ends.
    pub(crate) fn path_views(&self, rails: &LocalRails) -> Vec<PathView> {
        let mut candidates = self.candidates(rails);
        if candidates.iter().any(|it| it.end.is_some()) {
            candidates.retain(|it| it.end.is_some() || self.rings_on(it.path).next().is_some());
        }
        let view = |it: &Candidate| self.paths.view(it, &candidates, self.rings_on(it.path));
        let mut views: Vec<_> = candidates.iter().map(view).collect();
        if let ([only], PeerState::Failed) = (&mut views[..], self.state()) {
            only.state = PathState::Failed;
            only.cause = self.last_error.as_ref().map(|last| last.error.code().into());
        }
        views
    }
}
