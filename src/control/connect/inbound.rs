//! Inbound connections: accepting them, their handshakes, and the order of their teardown.
//!
//! A shared receive queue loses buffers unless each connection is halted, reports its last receive,
//! has its completions drained, and only then is destroyed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::idle::IdleTimer;
use super::quota::{ConnectionRequest, HandshakeQuota};
use crate::control::admission::{Session, SettingsRevision};
use crate::control::context::Context;
use crate::control::output::{Action, Notice};
use crate::control::peer::Peer;
use crate::control::scan::Scan;
use crate::rail::{ConnId, PeerId, QpInfo, RailId};
use crate::util::timers::{Deadlines, earliest};
use crate::wire::{
    Goodbye, Greeted, Handshake, Hello, Opening, PROBE_QUEUE, Proof, Refusal, Reply, Side, Tag,
    VERSION, Welcome,
};
use crate::worker::{Admitted, Answer, Authenticated, Order, StreamId};

/// The limit on connections whose request has not arrived yet. One more displaces the oldest.
pub const MAX_UNIDENTIFIED: usize = 1024;
/// The limit on connections from one peer, including those that are closing.
pub const MAX_PER_PEER: usize = 256;
/// The limit on open probes. Each may add a peer, because the command chooses its port. One more
/// displaces the oldest.
const MAX_PROBES: usize = 64;
/// A request may wait, and a handshake may take, `peer-timeout`, but no longer than this.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(10);

/// The receive side of one worker on one rail.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReceiveQueue {
    pub rail: RailId,
    pub worker: usize,
}

/// The sending side of an inbound connection.
#[derive(Clone, Copy)]
pub struct ConnectionOrigin {
    /// The endpoint that the connection comes from, which need not be the peer's primary endpoint.
    pub endpoint: SocketAddr,
    pub hello: Hello,
}

/// An established inbound connection, as `peer show` prints it.
pub struct InboundView {
    /// The local rail.
    pub rail: RailId,
    /// The local worker.
    pub queue: usize,
    /// The QP.
    pub circuit: Option<QpInfo>,
}

/// The states, in the order in which a connection goes through them.
enum InboundState {
    /// The handshake, which began under these settings, must finish before the connection's timer
    /// expires.
    Handshaking(Box<Handshake>, SettingsRevision),
    /// The handshake has failed, and the worker is saying goodbye.
    Refusing,
    Open(Box<OpenConnection>),
    /// The connection has yet to report its last receive. If it never does, the rail reports that
    /// on its behalf.
    Halted,
    Draining,
    Destroying,
}

/// A connection whose sender is authenticated.
struct OpenConnection {
    /// The peer's primary endpoint.
    endpoint: SocketAddr,
    stream: Option<StreamId>,
    session: Session,
    since: Instant,
    idle: IdleTimer,
}

struct InboundEntry {
    /// The peer that has authenticated on the connection.
    peer: Option<PeerId>,
    origin: ConnectionOrigin,
    queue: ReceiveQueue,
    tag: Tag,
    circuit: Option<QpInfo>,
    state: InboundState,
}

impl InboundEntry {
    fn open(&self) -> Option<&OpenConnection> {
        if let InboundState::Open(open) = &self.state { Some(open) } else { None }
    }

    fn notice(&self, endpoint: SocketAddr, open: bool) -> Notice {
        Notice::Connection { endpoint, inbound: true, queue: self.queue.worker, open }
    }
}

/// The connections on which this link receives.
pub struct InboundTable {
    /// The connections whose request has not arrived yet, each with its deadline for that.
    unidentified: Deadlines<ConnId>,
    quota: HandshakeQuota,
    /// The connections that have a QP.
    admitted: BTreeMap<ConnId, InboundEntry>,
    /// Each peer's connections, closing ones included, oldest first.
    by_peer: BTreeMap<PeerId, Vec<ConnId>>,
    by_queue: BTreeMap<ReceiveQueue, BTreeSet<ConnId>>,
    /// The number of open connections on each queue.
    open_counts: BTreeMap<ReceiveQueue, usize>,
    /// The deadline of each waiting request, and of each handshake.
    timers: Deadlines<ConnId>,
    /// The latest probes, oldest first. They may have been closed since.
    probes: VecDeque<ConnId>,
    tags: BTreeSet<u32>,
    last_tag: u32,
    /// The queues that take no connection until they are rebuilt, each with the scan that closes
    /// its connections.
    rebuilding: BTreeMap<ReceiveQueue, Scan<ConnId>>,
    idle_check: Scan<ConnId>,
    /// How many connections each queue of a rail has room for, including those that are closing.
    limits: BTreeMap<RailId, usize>,
}

impl InboundTable {
    pub fn new(last_tag: u32) -> Self {
        Self {
            unidentified: Deadlines::default(),
            quota: HandshakeQuota::default(),
            admitted: BTreeMap::new(),
            open_counts: BTreeMap::new(),
            by_peer: BTreeMap::new(),
            by_queue: BTreeMap::new(),
            timers: Deadlines::default(),
            probes: VecDeque::new(),
            tags: BTreeSet::new(),
            last_tag,
            rebuilding: BTreeMap::new(),
            idle_check: Scan::default(),
            limits: BTreeMap::new(),
        }
    }

    pub fn set_limit(&mut self, rail: RailId, limit: Option<usize>) {
        self.limits.insert(rail, limit.unwrap_or(usize::MAX));
    }

    pub fn has_any_on(&self, rail: RailId) -> bool {
        self.admitted.range(ConnId::all_on(rail)).next().is_some()
            || self.unidentified.lowest_key_in(ConnId::all_on(rail)).is_some()
            || self.quota.connections().any(|id| id.rail() == rail)
    }

    /// The number of connections, in any state.
    pub fn len(&self) -> usize {
        self.unidentified.len() + self.quota.waiting() + self.admitted.len()
    }

    /// Whether a connection's request has already arrived.
    pub fn has_request(&self, id: ConnId) -> bool {
        self.admitted.contains_key(&id) || self.quota.is_waiting(id)
    }

    /// The peer that has authenticated on a connection.
    pub fn peer_of(&self, id: ConnId) -> Option<PeerId> {
        self.admitted.get(&id)?.peer
    }

    /// Where a connection comes from, if it is in its handshake or open.
    pub fn origin_of(&self, id: ConnId) -> Option<ConnectionOrigin> {
        let entry = self.admitted.get(&id)?;
        matches!(entry.state, InboundState::Handshaking(..) | InboundState::Open(_))
            .then_some(entry.origin)
    }

    pub fn has_peer(&self, peer: PeerId) -> bool {
        self.by_peer.contains_key(&peer)
    }

    fn of_peer(&self, peer: PeerId) -> impl Iterator<Item = (ConnId, &InboundEntry)> {
        let ids = self.by_peer.get(&peer).into_iter().flatten();
        ids.filter_map(|id| Some((*id, self.admitted.get(id)?)))
    }

    /// A peer's open connections.
    pub fn established_of(&self, peer: PeerId) -> impl Iterator<Item = InboundView> {
        self.of_peer(peer).filter(|(_, it)| it.open().is_some()).map(|(id, it)| InboundView {
            rail: id.rail(),
            queue: it.queue.worker,
            circuit: it.circuit,
        })
    }

    /// The session of each of a peer's open connections.
    pub fn sessions_of(&self, peer: PeerId) -> impl Iterator<Item = &Session> {
        self.of_peer(peer).filter_map(|(_, it)| Some(&it.open()?.session))
    }

    /// A connection has arrived, and its request has yet to follow.
    pub fn arrived(&mut self, id: ConnId, cx: &mut Context) {
        self.unidentified.set(id, cx.now + cx.config.peer_timeout);
        if self.unidentified.len() > MAX_UNIDENTIFIED
            && let Some(oldest) = self.unidentified.oldest()
        {
            self.refuse(oldest, Refusal::Busy, cx);
        }
    }

    /// Rejects a connection that has no QP.
    pub fn refuse(&mut self, id: ConnId, refusal: Refusal, cx: &mut Context) {
        self.unidentified.cancel(id);
        self.timers.cancel(id);
        self.quota.release(id, cx.now);
        cx.output.act(Action::Reject(id, Reply(Err(refusal)).emit()));
    }

    /// Closes every connection on a rail that belongs to no peer yet.
    pub fn close_unauthenticated(&mut self, rail: RailId, cx: &mut Context) {
        while let Some(id) = self.unidentified.lowest_key_in(ConnId::all_on(rail)) {
            self.refuse(id, Refusal::Busy, cx);
        }
        let on_rail: Vec<_> = self.quota.connections().filter(|id| id.rail() == rail).collect();
        for id in on_rail {
            self.close(id, cx);
        }
    }

    /// Queues a request that has passed the early checks, until the quotas let its handshake start.
    pub fn enqueue(&mut self, request: ConnectionRequest, cx: &mut Context) {
        self.unidentified.cancel(request.id);
        self.timers.set(request.id, handshake_deadline(cx));
        if let Some(displaced) = self.quota.enqueue(request, cx.now) {
            self.refuse(displaced, Refusal::Busy, cx);
        }
    }

    /// Takes the next request whose handshake may start. The caller must admit it or refuse it.
    pub fn next_request(&mut self, cx: &Context) -> Option<ConnectionRequest> {
        let Self { quota, by_queue, limits, .. } = self;
        let room = |request: &ConnectionRequest| {
            let queue = receive_queue_for(request, cx);
            let limit = limits.get(&queue.rail).copied().unwrap_or(usize::MAX);
            (by_queue.get(&queue).map_or(0, BTreeSet::len) < limit).then_some(limit)
        };
        quota.start_next(room, cx.now)
    }

    /// Tells the worker about a connection, and then accepts it. `at` is the local endpoint.
    pub fn admit(
        &mut self,
        request: &ConnectionRequest,
        at: SocketAddr,
        cx: &mut Context,
    ) -> Result<(), Refusal> {
        let &ConnectionRequest { id, from, hello, ref bytes, .. } = request;
        let queue = receive_queue_for(request, cx);
        if self.rebuilding.contains_key(&queue) {
            return Err(Refusal::Busy);
        }
        let tag = self.unused_tag();
        let welcome =
            Welcome { version: VERSION, tag, mtu: cx.config.mtu, encrypts: cx.encrypts() };
        let reply = Reply(Ok(welcome)).emit();
        let opening = Opening { request: bytes, reply: &reply, sender: from, receiver: at };
        let handshake =
            Handshake::new(Side::Receiver, cx.admission.credentials(), &opening, cx.wall_time())
                .map_err(|_| Refusal::Key)?;
        let state = InboundState::Handshaking(Box::new(handshake), cx.admission.revision());
        let origin = ConnectionOrigin { endpoint: from, hello };
        self.admitted
            .insert(id, InboundEntry { peer: None, origin, queue, tag, circuit: None, state });
        self.tags.insert(tag.0);
        self.by_queue.entry(queue).or_default().insert(id);
        self.timers.set(id, handshake_deadline(cx));
        cx.output.order(queue.worker, Order::Admit(Admitted { id, tag }));
        cx.output.act(Action::Accept(id, reply, cx.config.terms(queue.worker)));
        Ok(())
    }

    fn unused_tag(&mut self) -> Tag {
        loop {
            self.last_tag = self.last_tag.wrapping_add(1);
            if !self.tags.contains(&self.last_tag) {
                return Tag(self.last_tag);
            }
        }
    }

    /// Records the QP of a connection that the fabric has established.
    pub fn set_circuit(&mut self, id: ConnId, circuit: Option<QpInfo>) {
        if let Some(entry) = self.admitted.get_mut(&id) {
            entry.circuit = entry.circuit.or(circuit);
        }
    }

    /// Handles a flight from the sender. Once that has brought the greeting, or an error, the caller
    /// must [open](Self::open) the connection or [refuse](Self::refuse_handshake) it.
    pub fn receive(
        &mut self,
        id: ConnId,
        flight: &[u8],
        cx: &mut Context,
    ) -> Result<Option<(Greeted, Session)>, Goodbye> {
        let Some(entry) = self.admitted.get_mut(&id) else { return Ok(None) };
        let InboundState::Handshaking(handshake, revision) = &mut entry.state else {
            return Ok(None);
        };
        let Some(greeted) = handshake.receive(flight)? else {
            let flight = handshake.next_flight(&cx.greeting(None, None));
            cx.output
                .order(entry.queue.worker, Order::Answer(id, entry.tag, Answer::Flight(flight)));
            return Ok(None);
        };
        let session = Session::new(&greeted, *revision);
        cx.admission.check_new_session(&session, cx.wall_time()).map_err(Goodbye::Refused)?;
        Ok(Some((greeted, session)))
    }

    /// Ends a handshake with a goodbye. The connection closes when that has been sent, or at its
    /// deadline.
    pub fn refuse_handshake(&mut self, id: ConnId, goodbye: Goodbye, cx: &mut Context) {
        if let Some(entry) = self.admitted.get_mut(&id)
            && let InboundState::Handshaking(..) = entry.state
        {
            entry.state = InboundState::Refusing;
            cx.output
                .order(entry.queue.worker, Order::Answer(id, entry.tag, Answer::Refuse(goodbye)));
        }
    }

    /// The stream that a connection carries. A ping or a probe carries none.
    fn stream_of(&self, id: ConnId, greeted: &Greeted) -> Option<StreamId> {
        let hello = self.admitted.get(&id)?.origin.hello;
        let (node, stream) = (greeted.greeting.node, greeted.greeting.stream);
        hello.carries_packets().then_some(StreamId { node, stream, queue: hello.queue })
    }

    /// The connections of a peer that a new one replaces. They are from the same queue, and either on
    /// the same path or of an earlier stream.
    fn replaced_by(
        &self,
        id: ConnId,
        peer: PeerId,
        stream: Option<StreamId>,
    ) -> impl Iterator<Item = (ConnId, &InboundEntry)> {
        let new = self.admitted.get(&id).map(|entry| entry.origin);
        self.of_peer(peer).filter(move |(old_id, old)| {
            new.is_some_and(|new| {
                let is_on_same_path =
                    old_id.rail() == id.rail() && old.origin.endpoint == new.endpoint;
                old.origin.hello.queue == new.hello.queue
                    && (is_on_same_path || old.open().is_none_or(|open| open.stream != stream))
            })
        })
    }

    /// Makes room to keep a connection in its receive queue. Returns false if there is none.
    ///
    /// The last place in a queue stays free for handshakes, so that a peer which has rebooted can replace
    /// its own dead connection. Once three quarters are taken, a new connection displaces a spare one.
    /// Otherwise spare connections, and those whose path has died unnoticed, could keep other streams out.
    pub fn make_room_for(
        &mut self,
        id: ConnId,
        peer: PeerId,
        greeted: &Greeted,
        cx: &mut Context,
    ) -> bool {
        let Some(queue) = self.admitted.get(&id).map(|entry| entry.queue) else { return false };
        let open = self.open_counts.get(&queue).copied().unwrap_or(0);
        let limit = self.limits.get(&queue.rail).copied().unwrap_or(usize::MAX);
        let stream = self.stream_of(id, greeted);
        let frees_a_place = |old: &InboundEntry| old.queue == queue && old.open().is_some();
        if open < limit / 4 * 3 || self.replaced_by(id, peer, stream).any(|it| frees_a_place(it.1))
        {
            return true;
        }
        let (new, is_full) = (stream.map(|stream| (peer, stream)), open + 1 >= limit);
        let Some(spare) = self.oldest_spare(queue, new, is_full) else { return !is_full };
        self.close(spare, cx);
        true
    }

    /// The oldest connection in a queue that no stream depends on. It is a ping or a probe, or its stream
    /// has another connection. `new` is the stream of the connection that is being admitted.
    ///
    /// An older connection of the stream may have died unnoticed, so it counts only if the queue is full.
    /// Otherwise the streams that have left a dead path would displace each other in turn.
    fn oldest_spare(
        &self,
        queue: ReceiveQueue,
        new: Option<(PeerId, StreamId)>,
        is_full: bool,
    ) -> Option<ConnId> {
        let has_substitute = |peer, stream, since| {
            let open = self.of_peer(peer).filter_map(|(_, entry)| entry.open());
            let counted =
                open.filter(|it| it.stream == Some(stream) && (is_full || it.since >= since));
            new == Some((peer, stream)) || counted.count() > 1
        };
        let is_spare = |id: &&ConnId| {
            let open = self.admitted.get(id).and_then(|entry| entry.peer.zip(entry.open()));
            open.is_some_and(|(peer, open)| {
                open.stream.is_none_or(|stream| has_substitute(peer, stream, open.since))
            })
        };
        self.by_queue.get(&queue)?.iter().find(is_spare).copied()
    }

    /// Makes an authenticated connection a peer's, and closes the older connections that it replaces.
    pub fn open(
        &mut self,
        id: ConnId,
        peer: &Peer,
        greeted: &Greeted,
        session: Session,
        cx: &mut Context,
    ) -> Result<(), Refusal> {
        if self.by_peer.get(&peer.id()).is_some_and(|ids| ids.len() >= MAX_PER_PEER) {
            return Err(Refusal::Busy);
        }
        let stream = self.stream_of(id, greeted);
        let older: Vec<_> = self.replaced_by(id, peer.id(), stream).map(|(id, _)| id).collect();
        let entry = self.admitted.get_mut(&id).ok_or(Refusal::Busy)?;
        let InboundState::Handshaking(handshake, _) = &mut entry.state else {
            return Err(Refusal::Busy);
        };
        let traffic = Arc::clone(peer.traffic.get(entry.queue.worker).ok_or(Refusal::Busy)?);
        let hello = entry.origin.hello;
        let messages = Arc::default();
        let authenticated = Authenticated {
            flight: handshake.next_flight(&cx.greeting(None, Some(&session.proof))),
            ciphers: handshake.ciphers(),
            peer: peer.id(),
            traffic,
            messages: Arc::clone(&messages),
            stream,
            certified: match &session.proof {
                Proof::Certificate(certificate) => Some(Arc::clone(&certificate.addresses)),
                Proof::None | Proof::Key(_) => None,
            },
        };
        let answer = Answer::Open(Box::new(authenticated));
        cx.output.order(entry.queue.worker, Order::Answer(id, entry.tag, answer));
        let idle = IdleTimer::new(messages, cx.now);
        let open = OpenConnection { endpoint: peer.endpoint, stream, session, since: cx.now, idle };
        entry.state = InboundState::Open(Box::new(open));
        entry.peer = Some(peer.id());
        cx.output.notify(entry.notice(peer.endpoint, true));
        *self.open_counts.entry(entry.queue).or_default() += 1;
        self.by_peer.entry(peer.id()).or_default().push(id);
        self.timers.cancel(id);
        self.quota.release(id, cx.now);
        if hello.queue == PROBE_QUEUE {
            self.probes.push_back(id);
        }
        let oldest_probe = (self.probes.len() > MAX_PROBES).then(|| self.probes.pop_front());
        for old in older.into_iter().chain(oldest_probe.flatten()) {
            self.close(old, cx);
        }
        Ok(())
    }

    pub fn close_peer(&mut self, peer: PeerId, cx: &mut Context) {
        for id in self.by_peer.get(&peer).cloned().unwrap_or_default() {
            self.close(id, cx);
        }
    }

    pub fn close_peer_on(&mut self, peer: PeerId, rail: RailId, cx: &mut Context) {
        let ids = self.by_peer.get(&peer).cloned().unwrap_or_default();
        for id in ids.into_iter().filter(|id| id.rail() == rail) {
            self.close(id, cx);
        }
    }

    /// Closes each of a peer's connections whose session `is_valid` rejects.
    pub fn close_invalid(
        &mut self,
        peer: PeerId,
        cx: &mut Context,
        mut is_valid: impl FnMut(&Session, &mut Context) -> bool,
    ) {
        for id in self.by_peer.get(&peer).cloned().unwrap_or_default() {
            let open = self.admitted.get(&id).and_then(InboundEntry::open);
            if open.is_some_and(|open| !is_valid(&open.session, cx)) {
                self.close(id, cx);
            }
        }
    }

    /// Begins a connection's teardown, unless it has already begun.
    pub fn close(&mut self, id: ConnId, cx: &mut Context) {
        if self.unidentified.cancel(id) || self.quota.is_waiting(id) {
            return self.refuse(id, Refusal::Busy, cx);
        }
        let Some(connection) = self.admitted.get_mut(&id) else { return };
        match &connection.state {
            InboundState::Handshaking(..) | InboundState::Refusing => {}
            InboundState::Open(open) => {
                cx.output.notify(connection.notice(open.endpoint, false));
                self.open_counts.entry(connection.queue).and_modify(|count| *count -= 1);
            }
            InboundState::Halted | InboundState::Draining | InboundState::Destroying => return,
        }
        connection.state = InboundState::Halted;
        self.timers.cancel(id);
        cx.output.act(Action::Halt(id));
    }

    /// A connection has reported its last receive. It is in the error state, whether it was halted
    /// or failed by itself, and takes no more buffers from the receive queue.
    pub fn flushed(&mut self, id: ConnId, cx: &mut Context) {
        if self.admitted.contains_key(&id) {
            self.close(id, cx);
        }
        if let Some(connection) = self.admitted.get_mut(&id)
            && let InboundState::Halted = connection.state
        {
            connection.state = InboundState::Draining;
            cx.output.order(connection.queue.worker, Order::Drain(id, connection.tag));
        }
    }

    /// The worker has polled the last completion of a connection, so it can be destroyed.
    pub fn drained(&mut self, id: ConnId, cx: &mut Context) {
        if let Some(connection) = self.admitted.get_mut(&id) {
            connection.state = InboundState::Destroying;
            cx.output.act(Action::Destroy(id));
        }
    }

    /// Forgets a connection, and returns its peer.
    pub fn destroyed(&mut self, id: ConnId, cx: &mut Context) -> Option<PeerId> {
        let InboundEntry { peer, queue, tag, .. } = self.admitted.remove(&id)?;
        self.tags.remove(&tag.0);
        self.quota.release(id, cx.now);
        if let Some(peer) = peer
            && let Some(ids) = self.by_peer.get_mut(&peer)
        {
            ids.retain(|&other| other != id);
            if ids.is_empty() {
                self.by_peer.remove(&peer);
            }
        }
        if let Some(ids) = self.by_queue.get_mut(&queue) {
            ids.remove(&id);
            if ids.is_empty() {
                self.by_queue.remove(&queue);
                self.rebuild_if_unused(queue, cx);
            }
        }
        peer
    }

    /// A receive queue has lost buffers. Closes the connections that use it, and then has it
    /// rebuilt.
    pub fn leaking(&mut self, queue: ReceiveQueue, cx: &mut Context) {
        if !self.rebuilding.contains_key(&queue) {
            self.rebuilding.entry(queue).or_default().start(cx.now);
            self.rebuild_if_unused(queue, cx);
            self.close_for_rebuild(cx);
        }
    }

    /// A queue that waits to be rebuilt takes no new connection, so the order is sent only once.
    fn rebuild_if_unused(&self, queue: ReceiveQueue, cx: &mut Context) {
        if self.rebuilding.contains_key(&queue) && !self.by_queue.contains_key(&queue) {
            cx.output.order(queue.worker, Order::Rebuild(queue.rail));
        }
    }

    fn close_for_rebuild(&mut self, cx: &mut Context) {
        let slice = cx.output.slice();
        while cx.output.may_visit(slice) {
            let next = self.rebuilding.iter_mut().find_map(|(queue, scan)| {
                scan.next(|range| self.by_queue.get(queue)?.range(range).next().copied())
            });
            let Some(id) = next else { return };
            self.close(id, cx);
        }
    }

    /// A receive queue has been rebuilt, and can take connections again.
    pub fn rebuilt(&mut self, queue: ReceiveQueue) {
        self.rebuilding.remove(&queue);
    }

    /// Does one slice of the timers that are due, and one of the closing of queues that are to be
    /// rebuilt.
    pub fn advance(&mut self, cx: &mut Context) {
        let slice = cx.output.slice();
        while cx.output.may_visit(slice) {
            if let Some(id) = self.timers.pop_due(cx.now) {
                self.close(id, cx);
            } else if let Some(id) = self.unidentified.pop_due(cx.now) {
                self.refuse(id, Refusal::Busy, cx);
            } else {
                break;
            }
        }
        self.close_for_rebuild(cx);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let closing = self.rebuilding.values().find_map(Scan::deadline);
        earliest([self.unidentified.next(), self.timers.next(), self.quota.deadline(), closing])
    }

    pub fn begin_idle_round(&mut self, now: Instant) {
        self.idle_check.start(now);
    }

    /// Checks one slice of the connections for the idle timeout. Returns true if the round is over.
    pub fn check_idle(&mut self, cx: &mut Context) -> bool {
        let slice = cx.output.slice();
        while cx.output.may_visit(slice) {
            let first_in = |range| self.admitted.range(range).next().map(|(&id, _)| id);
            let Some(id) = self.idle_check.next(first_in) else { return true };
            if let Some(connection) = self.admitted.get_mut(&id)
                && let InboundState::Open(open) = &mut connection.state
                && open.idle.has_expired(cx.now)
            {
                self.close(id, cx);
            }
        }
        false
    }
}

fn handshake_deadline(cx: &Context) -> Instant {
    cx.now + cx.config.peer_timeout.min(LONGEST_HANDSHAKE)
}

/// Chooses the worker that receives on a connection. One queue of a sender always meets the same
/// worker, on whichever rail, so that the worker can keep that queue's connections in order.
fn receive_queue_for(request: &ConnectionRequest, cx: &Context) -> ReceiveQueue {
    let Hello { affinity, queue, .. } = request.hello;
    let worker =
        (usize::from(affinity) + usize::from(queue)) % usize::from(cx.config.queues.max(1));
    ReceiveQueue { rail: request.id.rail(), worker }
}
