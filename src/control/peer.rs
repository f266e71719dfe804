//! What the link knows about one peer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::action::Notice;
use super::context::Context;
use super::error_log::Subject;
use super::lane::{Attempt, Lane, LaneState, RingView};
use super::paths::{Candidate, Health, Path, PathState, PathView, Paths, Seat, Standing};
use super::peer_error::PeerError;
use super::rails::Rails;
use crate::rail::LaneId;
use crate::rail::PeerId;
use crate::wire::Expected;
use crate::worker::Traffic;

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
    /// The endpoint that it is known by. It may have others.
    pub endpoint: SocketAddr,
    /// Its protocol version and MTU, as of the last handshake.
    pub terms: Option<(u8, u32)>,
    /// The last thing that went wrong with it.
    pub last_error: Option<(PeerError, Instant)>,
    /// How many rings were opened to it in place of earlier ones.
    pub reconnects: u64,
    /// How many of its pings have been let in.
    pub pings: u64,
    /// Each worker's counters.
    pub traffic: Vec<Arc<Traffic>>,
    id: PeerId,
    /// One for each worker.
    lanes: Vec<Lane>,
    last_heard: Option<Instant>,
    paths: Paths,
    /// What is added to the number of a queue in our requests. It is not zero if the same link is
    /// listed as another peer too, whose connections must not be taken for ours.
    queue_offset: u16,
    /// Whether the workers watch its rings, and whether it has fallen back to tcp.
    is_watched: bool,
    is_on_tcp: bool,
    /// Whether our rails have changed since our last greeting to it.
    is_owed_greeting: bool,
}

impl Peer {
    pub(super) fn new(id: PeerId, endpoint: SocketAddr, queues: u16) -> Self {
        Self {
            endpoint,
            terms: None,
            last_error: None,
            reconnects: 0,
            pings: 0,
            traffic: (0..queues).map(|_| Arc::default()).collect(),
            id,
            lanes: (0..queues).map(|_| Lane::default()).collect(),
            last_heard: None,
            paths: Paths::default(),
            queue_offset: 0,
            is_watched: false,
            is_on_tcp: false,
            is_owed_greeting: false,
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

    pub(super) fn subject(&mut self) -> Subject<'_> {
        Subject::Peer(self.endpoint, &mut self.last_error)
    }

    pub(super) fn has_ring(&self) -> bool {
        self.rings().next().is_some()
    }

    /// Whether packets may be on their way to it, or wait for it.
    pub(super) fn is_in_use(&self) -> bool {
        self.has_ring() || self.lanes.iter().any(Lane::is_wanted)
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

/// Its paths.
impl Peer {
    /// The name that it gave in its last greeting.
    pub fn node(&self) -> Option<u128> {
        self.paths.node()
    }

    pub(super) fn paths(&self) -> &Paths {
        &self.paths
    }

    pub(super) fn paths_mut(&mut self) -> &mut Paths {
        &mut self.paths
    }

    pub(super) fn candidates(&self, rails: &Rails) -> Vec<Candidate> {
        self.paths.candidates(rails, self.endpoint)
    }

    /// The same, and forgets all others.
    pub(super) fn prune_paths(&mut self, rails: &Rails) -> Vec<Candidate> {
        let candidates = self.candidates(rails);
        self.paths.prune(&candidates);
        candidates
    }

    pub(super) fn choose_path(&self, id: LaneId, candidates: &[Candidate]) -> Option<Candidate> {
        let seat = Seat { queue: id.queue, queues: self.lanes.len(), peer: id.peer.0 };
        self.paths.choose(candidates, seat)
    }

    /// Whether a lane has a path to go to that has not failed.
    pub(super) fn has_way_out(&self, id: LaneId, rails: &Rails) -> bool {
        let next = self.choose_path(id, &self.candidates(rails));
        next.is_some_and(|next| self.paths.standing(next.path) != Standing::Failed)
    }

    /// Whom the other end of a connection must prove to be, if the endpoint does not settle that.
    pub(super) fn expected_at(&self, endpoint: SocketAddr) -> Option<Expected> {
        let expected = Expected { node: self.node().unwrap_or(0), endpoint: self.endpoint };
        (endpoint != self.endpoint && !self.paths.is_proved(endpoint)).then_some(expected)
    }

    /// What a request calls a lane.
    pub(super) fn queue_name(&self, id: LaneId) -> u16 {
        u16::try_from(id.queue).unwrap_or(0) + self.queue_offset
    }

    /// The link that it is, at its end in this place, is an older peer too.
    pub(super) fn set_twin(&mut self, place: u8) {
        self.queue_offset = (u16::from(place % 16) + 1) << 8;
    }

    /// Those that are under way.
    pub(super) fn attempts(&mut self) -> impl Iterator<Item = &mut Attempt> {
        self.lanes.iter_mut().filter_map(Lane::attempt_mut)
    }

    /// That of a lane's ring, once the peer has greeted on it.
    pub(super) fn working_path(&self, id: LaneId) -> Option<Path> {
        self.lanes.get(id.queue).filter(|lane| lane.ring().is_some() && !lane.is_wanted())?.path()
    }

    pub(super) fn has_working_path(&self) -> bool {
        self.lane_ids().any(|id| self.working_path(id).is_some())
    }

    /// How many bytes a worker has sent to it.
    pub(super) fn sent_by(&self, queue: usize) -> u64 {
        self.traffic.get(queue).map_or(0, |traffic| traffic.tx_bytes.get())
    }

    /// True if that is news.
    pub(super) fn set_watched(&mut self, is_watched: bool) -> bool {
        std::mem::replace(&mut self.is_watched, is_watched) != is_watched
    }

    /// True if it has just fallen back.
    pub(super) fn set_on_tcp(&mut self, is_on_tcp: bool) -> bool {
        !std::mem::replace(&mut self.is_on_tcp, is_on_tcp) && is_on_tcp
    }

    pub(super) fn is_owed_greeting(&self) -> bool {
        self.is_owed_greeting
    }

    pub(super) fn set_owed_greeting(&mut self, is_owed: bool) {
        self.is_owed_greeting = is_owed;
    }

    pub(super) fn note_test(&mut self, path: Path, until: Instant) {
        self.paths.change_health(path, |health| health.note_test(until));
    }

    /// Takes a path out of use. Nothing is kept for the only one, as the back-off sees to that.
    pub(super) fn fail_path(
        &mut self,
        path: Path,
        cause: &'static str,
        cx: &mut Context,
        now: Instant,
    ) {
        let candidates = self.candidates(&cx.rails);
        let Some(candidate) = candidates.iter().find(|it| it.path == path) else { return };
        if candidates.len() == 1 {
            return;
        }
        let was_in_use = self.paths.standing(path) < Standing::Recovering;
        self.paths.change_health(path, |health| health.fail(cause, now));
        let vouched = || candidates.iter().filter(|it| it.end.is_some());
        if vouched().all(|it| self.paths.standing(it.path) == Standing::Failed) {
            for it in vouched() {
                self.paths.change_health(it.path, Health::excuse);
            }
        }
        if was_in_use && candidate.end.is_some() {
            let view = self.paths.view(candidate, &candidates, None);
            let PathView { local, endpoint, fabric, .. } = view;
            let words =
                format_args!("the path from {local} to {endpoint} on {fabric} has failed: {cause}");
            cx.errors.warn(self.endpoint, words, now);
            cx.outbox.notify(Notice::Path(self.endpoint, view));
        }
        cx.review_by(self.id, now);
    }

    /// A handshake on a path has been answered.
    pub(super) fn pass_path(&mut self, path: Path, cx: &mut Context, now: Instant) {
        let was_held_back = self.paths.standing(path) == Standing::Recovering;
        self.paths.change_health(path, |health| health.succeed(now));
        if was_held_back && self.paths.standing(path) == Standing::Good {
            self.tell_of(path, cx);
        }
    }

    /// A lane's ring has begun to carry packets.
    pub(super) fn use_path(&mut self, id: LaneId, cx: &mut Context, now: Instant) {
        let Some(path) = self.working_path(id) else { return };
        // A link with one rail and a peer with one end have nothing to choose or to tell.
        if cx.rails.len() == 1 && self.candidates(&cx.rails).len() == 1 {
            return;
        }
        self.pass_path(path, cx, now);
        if self.lane_ids().all(|other| other == id || self.working_path(other) != Some(path)) {
            self.tell_of(path, cx);
        }
        cx.review_by(self.id, now);
    }

    fn tell_of(&self, path: Path, cx: &mut Context) {
        let candidates = self.candidates(&cx.rails);
        if let Some(candidate) = candidates.iter().find(|it| it.path == path) {
            let view = self.paths.view(candidate, &candidates, self.sent_on(path));
            cx.outbox.notify(Notice::Path(self.endpoint, view));
        }
    }

    /// What the rings on a path have sent, if it has any.
    fn sent_on(&self, path: Path) -> Option<u64> {
        let sent = self.lanes.iter().filter_map(|lane| match lane.state() {
            LaneState::Open(open) if open.path == path => {
                Some(self.sent_by(open.view.queue).saturating_sub(open.sent_before))
            }
            _ => None,
        });
        sent.reduce(|one, other| one + other)
    }

    /// Its paths. Those that are only guessed are left out while there are others.
    pub(super) fn path_views(&self, rails: &Rails) -> Vec<PathView> {
        let mut candidates = self.candidates(rails);
        if candidates.iter().any(|it| it.end.is_some()) {
            candidates.retain(|it| it.end.is_some() || self.sent_on(it.path).is_some());
        }
        let view = |it: &Candidate| self.paths.view(it, &candidates, self.sent_on(it.path));
        let mut views: Vec<_> = candidates.iter().map(view).collect();
        if let ([only], PeerState::Failed) = (&mut views[..], self.state()) {
            only.state = PathState::Failed;
            only.cause = self.last_error.as_ref().map(|(error, _)| error.code().into());
        }
        views
    }
}
