//! Inbound connections: accepting them, their handshake deadline, and the order of their teardown.
//!
//! A shared receive queue loses buffers unless each connection is halted, reports its last receive,
//! has its completions drained, and only then is destroyed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::watchdog::IdleTimer;
use crate::control::admission::{CheckedRequest, KeyId};
use crate::control::context::Context;
use crate::control::output::{Action, Notice};
use crate::control::paths::affinity_of;
use crate::control::peer::{Peer, PeerTerms};
use crate::control::scan::Scan;
use crate::rail::{ConnId, PeerId, QpInfo, RailId};
use crate::util::timers::{Deadlines, earliest};
use crate::wire::{
    Encryption, Mac, PING_QUEUE, PROBE_QUEUE, Refusal, Reply, Tag, VERSION, Welcome,
};
use crate::worker::{Admitted, Order, Traffic};

/// The limit on connections whose request has not arrived yet. One more displaces the oldest.
pub const MAX_UNIDENTIFIED: usize = 1024;
/// The limit on connections from one peer, including those that are closing.
pub const MAX_PER_PEER: usize = 256;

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
    /// The queue number in the sender's request.
    pub queue: u16,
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
    /// The handshake must finish before the connection's timer expires.
    Accepted,
    Established {
        circuit: Option<QpInfo>,
        idle: IdleTimer,
    },
    /// The connection has yet to report its last receive. If it never does, the rail reports that
    /// on its behalf.
    Halted,
    Draining,
    Destroying,
}

struct InboundEntry {
    peer: PeerId,
    /// The peer's primary endpoint.
    endpoint: SocketAddr,
    origin: ConnectionOrigin,
    /// The local worker, and its counters for the peer.
    queue: usize,
    traffic: Arc<Traffic>,
    tag: Tag,
    /// The key that the peer proved.
    proved: KeyId,
    is_encrypted: bool,
    state: InboundState,
}

impl InboundEntry {
    fn notice(&self, open: bool) -> Notice {
        Notice::Connection { endpoint: self.endpoint, inbound: true, queue: self.queue, open }
    }
}

/// Whether a connection carries a worker's packets, and is not a ping or a probe.
fn is_of_worker(sender_queue: u16) -> bool {
    ![PING_QUEUE, PROBE_QUEUE].contains(&sender_queue)
}

/// The connections on which this link receives.
pub struct InboundTable {
    /// The connections whose request has not arrived yet, each with its deadline for that.
    unidentified: Deadlines<ConnId>,
    admitted: BTreeMap<ConnId, InboundEntry>,
    /// Each peer's connections, closing ones included, oldest first.
    by_peer: BTreeMap<PeerId, Vec<ConnId>>,
    by_queue: BTreeMap<ReceiveQueue, BTreeSet<ConnId>>,
    /// The deadline of each accepted connection's handshake.
    timers: Deadlines<ConnId>,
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
            admitted: BTreeMap::new(),
            by_peer: BTreeMap::new(),
            by_queue: BTreeMap::new(),
            timers: Deadlines::default(),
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

    pub fn is_full(&self, queue: ReceiveQueue) -> bool {
        let count = self.by_queue.get(&queue).map_or(0, BTreeSet::len);
        self.limits.get(&queue.rail).is_some_and(|&limit| count >= limit)
    }

    pub fn has_any_on(&self, rail: RailId) -> bool {
        self.admitted.range(ConnId::all_on(rail)).next().is_some()
            || self.unidentified.lowest_key_in(ConnId::all_on(rail)).is_some()
    }

    /// The number of connections, in any state.
    pub fn len(&self) -> usize {
        self.unidentified.len() + self.admitted.len()
    }

    /// The peer of a connection that has been admitted.
    pub fn peer_of(&self, id: ConnId) -> Option<PeerId> {
        Some(self.admitted.get(&id)?.peer)
    }

    /// The endpoint that an admitted connection comes from.
    pub fn source_of(&self, id: ConnId) -> Option<SocketAddr> {
        Some(self.admitted.get(&id)?.origin.endpoint)
    }

    pub fn has_peer(&self, peer: PeerId) -> bool {
        self.by_peer.contains_key(&peer)
    }

    fn of_peer(&self, peer: PeerId) -> impl Iterator<Item = (ConnId, &InboundEntry)> {
        let ids = self.by_peer.get(&peer).into_iter().flatten();
        ids.filter_map(|id| Some((*id, self.admitted.get(id)?)))
    }

    /// A peer's established connections.
    pub fn established_of(&self, peer: PeerId) -> impl Iterator<Item = InboundView> {
        self.of_peer(peer).filter_map(|(id, connection)| match connection.state {
            InboundState::Established { circuit, .. } => {
                Some(InboundView { rail: id.rail(), queue: connection.queue, circuit })
            }
            _ => None,
        })
    }

    /// Whether each of a peer's established connections is encrypted.
    pub fn encryption_of(&self, peer: PeerId) -> impl Iterator<Item = bool> {
        let is_open = |it: &&InboundEntry| matches!(it.state, InboundState::Established { .. });
        self.of_peer(peer).map(|(_, it)| it).filter(is_open).map(|it| it.is_encrypted)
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

    /// Rejects a connection that has not been admitted.
    pub fn refuse(&mut self, id: ConnId, refusal: Refusal, cx: &mut Context) {
        self.unidentified.cancel(id);
        cx.output.act(Action::Reject(id, Reply(Err(refusal)).emit()));
    }

    pub fn refuse_unidentified(&mut self, rail: RailId, cx: &mut Context) {
        while let Some(id) = self.unidentified.lowest_key_in(ConnId::all_on(rail)) {
            self.refuse(id, Refusal::Busy, cx);
        }
    }

    /// Chooses the worker that receives on a connection. One queue of a sender always meets the
    /// same worker, on whichever rail, so that the worker can keep that queue's connections in
    /// order.
    pub fn choose_queue(
        &self,
        rail: RailId,
        request: &CheckedRequest,
        queues: u16,
    ) -> Result<usize, Refusal> {
        let rails = request.hello.additions.rails;
        let first = rails.map_or(affinity_of(request.endpoint), |rails| rails.affinity);
        let worker =
            (usize::from(first) + usize::from(request.hello.queue)) % usize::from(queues.max(1));
        if self.rebuilding.contains_key(&ReceiveQueue { rail, worker }) {
            return Err(Refusal::Busy);
        }
        Ok(worker)
    }

    /// Tells the worker about a connection, and then accepts the connection.
    pub fn admit(
        &mut self,
        id: ConnId,
        request: &CheckedRequest,
        peer: &mut Peer,
        queue: usize,
        cx: &mut Context,
    ) -> Result<(), Refusal> {
        let CheckedRequest { endpoint, hello, bytes, credential, is_encrypted } = *request;
        if self.by_peer.get(&peer.id()).is_some_and(|ids| ids.len() >= MAX_PER_PEER) {
            return Err(Refusal::Busy);
        }
        let traffic = Arc::clone(peer.traffic.get(queue).ok_or(Refusal::Busy)?);
        let tag = self.new_tag();
        let older = self.of_peer(peer.id()).filter(|(_, old)| old.origin.queue == hello.queue);
        let replaces =
            older.filter(|_| is_of_worker(hello.queue)).map(|(_, old)| old.tag).collect();
        let connection = InboundEntry {
            peer: peer.id(),
            endpoint: peer.endpoint,
            origin: ConnectionOrigin { endpoint, queue: hello.queue },
            queue,
            traffic: Arc::clone(&traffic),
            tag,
            proved: credential.id,
            is_encrypted,
            state: InboundState::Accepted,
        };
        self.unidentified.cancel(id);
        self.admitted.insert(id, connection);
        self.by_peer.entry(peer.id()).or_default().push(id);
        self.by_queue
            .entry(ReceiveQueue { rail: id.rail(), worker: queue })
            .or_default()
            .insert(id);
        self.timers.set(id, cx.now + cx.config.peer_timeout);
        peer.terms = Some(PeerTerms { version: VERSION, mtu: hello.mtu });

        let mut welcome =
            Welcome { version: VERSION, tag, mtu: cx.config.mtu, mac: Mac::default() };
        if let Some(key) = credential.key {
            welcome = welcome.signed(&key, &hello);
        }
        let reply = Reply(Ok(welcome)).emit();
        let whom = (peer.id(), peer.expected_at(endpoint));
        let encryption = if is_encrypted { Encryption::On } else { Encryption::Off };
        let introduction = cx.introduction(whom, (credential.key, encryption), [bytes, &reply]);
        let sender_queue = hello.queue;
        let admitted =
            Admitted { id, tag, peer: peer.id(), sender_queue, traffic, replaces, introduction };
        cx.output.order(queue, Order::Admit(Box::new(admitted)));
        cx.output.act(Action::Accept(id, reply, cx.config.terms(queue)));
        Ok(())
    }

    fn new_tag(&mut self) -> Tag {
        loop {
            self.last_tag = self.last_tag.wrapping_add(1);
            if self.tags.insert(self.last_tag) {
                return Tag(self.last_tag);
            }
        }
    }

    /// The handshake has finished, so this connection replaces the older ones from the same queue
    /// of its peer. Returns the peer, or `None` if the connection was not in its handshake.
    pub fn established(
        &mut self,
        id: ConnId,
        circuit: Option<QpInfo>,
        cx: &mut Context,
    ) -> Option<PeerId> {
        let connection = self.admitted.get_mut(&id)?;
        let InboundState::Accepted = connection.state else { return None };
        connection.state = InboundState::Established { circuit, idle: IdleTimer::new(cx.now) };
        self.timers.cancel(id);
        cx.output.notify(connection.notice(true));
        let InboundEntry { peer, origin, .. } = *connection;
        self.close_replaced(peer, origin, id, cx);
        Some(peer)
    }

    /// Closes the connections from one queue of a peer that are older than `newest`. Pings and
    /// probes may run on several paths at once, so each replaces only those on its own path.
    pub fn close_replaced(
        &mut self,
        peer: PeerId,
        origin: ConnectionOrigin,
        newest: ConnId,
        cx: &mut Context,
    ) {
        let older = self.of_peer(peer).take_while(|&(other, _)| other != newest);
        let replaced = older.filter(|(id, old)| {
            let is_on_same_path =
                id.rail() == newest.rail() && old.origin.endpoint == origin.endpoint;
            old.origin.queue == origin.queue && (is_of_worker(origin.queue) || is_on_same_path)
        });
        for old in replaced.map(|(old, _)| old).collect::<Vec<_>>() {
            self.close(old, cx);
        }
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

    /// Closes each of a peer's connections whose key has been revoked, or that is unencrypted
    /// although encryption is required.
    pub fn close_revoked(&mut self, peer: PeerId, cx: &mut Context) {
        let must_encrypt = cx.admission.membership().encryption == Encryption::On;
        let revoked = self.of_peer(peer).filter(|(_, each)| {
            !cx.admission.still_accepts(each.proved) || must_encrypt && !each.is_encrypted
        });
        for id in revoked.map(|(id, _)| id).collect::<Vec<_>>() {
            self.close(id, cx);
        }
    }

    /// Begins a connection's teardown, unless it has already begun.
    pub fn close(&mut self, id: ConnId, cx: &mut Context) {
        if self.unidentified.cancel(id) {
            return self.refuse(id, Refusal::Busy, cx);
        }
        let Some(connection) = self.admitted.get_mut(&id) else { return };
        match connection.state {
            InboundState::Accepted => {}
            InboundState::Established { .. } => cx.output.notify(connection.notice(false)),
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
            cx.output.order(connection.queue, Order::Drain(id, connection.tag));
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
        if let Some(ids) = self.by_peer.get_mut(&peer) {
            ids.retain(|&other| other != id);
            if ids.is_empty() {
                self.by_peer.remove(&peer);
            }
        }
        let queue = ReceiveQueue { rail: id.rail(), worker: queue };
        if let Some(ids) = self.by_queue.get_mut(&queue) {
            ids.remove(&id);
            if ids.is_empty() {
                self.by_queue.remove(&queue);
                self.rebuild_if_unused(queue, cx);
            }
        }
        Some(peer)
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
        earliest([self.unidentified.next(), self.timers.next(), closing])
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
                && let InboundState::Established { idle, .. } = &mut connection.state
                && idle.has_expired(connection.traffic.rx_packets.get(), cx.now)
            {
                self.close(id, cx);
            }
        }
        false
    }
}
