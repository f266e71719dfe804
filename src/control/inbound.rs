//! Connections that we receive on: their handshake deadline, and the order of their teardown.
//!
//! A shared receive queue loses buffers unless a connection is halted, reports its last receive,
//! has its completions drained and only then is destroyed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::action::{Action, Notice};
use super::admission::{KeyId, Request};
use super::context::Context;
use super::outbox::Outbox;
use super::peer::Peer;
use super::rails::affinity_of;
use super::sweep::Sweep;
use super::watchdog::IdleTimer;
use crate::rail::PeerId;
use crate::rail::{Circuit, ConnId, RailId};
use crate::util::deadlines::{Deadlines, earliest};
use crate::wire::{
    Encryption, Mac, PING_QUEUE, PROBE_QUEUE, Refusal, Reply, Tag, VERSION, Welcome,
};
use crate::worker::{Admitted, Order, Traffic};

/// The most connections that have yet to say who they are. One more replaces the oldest.
pub const MAX_STRANGERS: usize = 1024;
/// The most connections from one peer, closing ones included.
pub const MAX_PER_PEER: usize = 256;

/// A rail, and a worker on it.
pub type Place = (RailId, usize);

/// The states, in the order in which a connection goes through them.
enum InboundState {
    /// It has until its timer to finish the handshake.
    Accepted,
    Established {
        circuit: Option<Circuit>,
        idle: IdleTimer,
    },
    /// It has yet to report its last receive. If it never does, the rail reports that for it.
    Halted,
    Draining,
    Destroying,
}

struct Connection {
    peer: PeerId,
    /// The endpoint that its peer is known by, and the one that it comes from.
    endpoint: SocketAddr,
    from: SocketAddr,
    sender_queue: u16,
    /// Our worker, and its counters for the peer.
    queue: usize,
    traffic: Arc<Traffic>,
    tag: Tag,
    proved: KeyId,
    is_encrypted: bool,
    state: InboundState,
}

impl Connection {
    fn notice(&self, open: bool) -> Notice {
        Notice::Connection { endpoint: self.endpoint, inbound: true, queue: self.queue, open }
    }
}

fn is_of_worker(sender_queue: u16) -> bool {
    ![PING_QUEUE, PROBE_QUEUE].contains(&sender_queue)
}

pub struct Inbound {
    /// The connections that have yet to say who they are, each with the time by which it must.
    strangers: Deadlines<ConnId>,
    admitted: BTreeMap<ConnId, Connection>,
    /// Each peer's connections, closing ones included, oldest first.
    by_peer: BTreeMap<PeerId, Vec<ConnId>>,
    by_queue: BTreeMap<Place, BTreeSet<ConnId>>,
    /// When each handshake must be over.
    timers: Deadlines<ConnId>,
    tags: BTreeSet<u32>,
    last_tag: u32,
    /// Queues that take no connection until they are rebuilt. The sweep closes those that they have.
    rebuilding: BTreeMap<Place, Sweep<ConnId>>,
    idle_check: Sweep<ConnId>,
    /// How many connections each queue of a rail has room for, closing ones included.
    limits: BTreeMap<RailId, usize>,
}

impl Inbound {
    pub fn new(last_tag: u32) -> Self {
        Self {
            strangers: Deadlines::default(),
            admitted: BTreeMap::new(),
            by_peer: BTreeMap::new(),
            by_queue: BTreeMap::new(),
            timers: Deadlines::default(),
            tags: BTreeSet::new(),
            last_tag,
            rebuilding: BTreeMap::new(),
            idle_check: Sweep::default(),
            limits: BTreeMap::new(),
        }
    }

    pub fn set_limit(&mut self, rail: RailId, limit: Option<usize>) {
        self.limits.insert(rail, limit.unwrap_or(usize::MAX));
    }

    pub fn is_full(&self, place: Place) -> bool {
        let count = self.by_queue.get(&place).map_or(0, BTreeSet::len);
        self.limits.get(&place.0).is_some_and(|&limit| count >= limit)
    }

    pub fn has_any_on(&self, rail: RailId) -> bool {
        self.admitted.range(ConnId::all_on(rail)).next().is_some()
            || self.strangers.lowest_key_in(ConnId::all_on(rail)).is_some()
    }

    /// How many connections there are, in any state.
    pub fn len(&self) -> usize {
        self.strangers.len() + self.admitted.len()
    }

    /// The peer of a connection that has been admitted.
    pub fn peer_of(&self, id: ConnId) -> Option<PeerId> {
        Some(self.admitted.get(&id)?.peer)
    }

    /// The endpoint that it comes from.
    pub fn source_of(&self, id: ConnId) -> Option<SocketAddr> {
        Some(self.admitted.get(&id)?.from)
    }

    pub fn has_peer(&self, peer: PeerId) -> bool {
        self.by_peer.contains_key(&peer)
    }

    fn of_peer(&self, peer: PeerId) -> impl Iterator<Item = (ConnId, &Connection)> {
        let ids = self.by_peer.get(&peer).into_iter().flatten();
        ids.filter_map(|id| Some((*id, self.admitted.get(id)?)))
    }

    /// A peer's established connections: our rail and queue, and the QP.
    pub fn established_of(&self, peer: PeerId) -> impl Iterator<Item = (Place, Option<Circuit>)> {
        self.of_peer(peer).filter_map(|(id, connection)| match connection.state {
            InboundState::Established { circuit, .. } => {
                Some(((id.rail(), connection.queue), circuit))
            }
            _ => None,
        })
    }

    /// Whether each of those is encrypted.
    pub fn encryption_of(&self, peer: PeerId) -> impl Iterator<Item = bool> {
        let is_open = |it: &&Connection| matches!(it.state, InboundState::Established { .. });
        self.of_peer(peer).map(|(_, it)| it).filter(is_open).map(|it| it.is_encrypted)
    }

    /// Someone has connected, and has yet to say who they are.
    pub fn arrived(&mut self, id: ConnId, cx: &mut Context, now: Instant) {
        self.strangers.set(id, now + cx.config.peer_timeout);
        if self.strangers.len() > MAX_STRANGERS
            && let Some(oldest) = self.strangers.oldest()
        {
            self.refuse(oldest, Refusal::Busy, &mut cx.outbox);
        }
    }

    /// Rejects a connection that has not been admitted.
    pub fn refuse(&mut self, id: ConnId, refusal: Refusal, outbox: &mut Outbox) {
        self.strangers.cancel(id);
        outbox.act(Action::Reject(id, Reply(Err(refusal)).emit()));
    }

    pub fn refuse_strangers(&mut self, rail: RailId, outbox: &mut Outbox) {
        while let Some(id) = self.strangers.lowest_key_in(ConnId::all_on(rail)) {
            self.refuse(id, Refusal::Busy, outbox);
        }
    }

    /// The worker that is to receive on a connection. One queue of a sender always meets the same
    /// worker, on whichever rail, and that can therefore order its connections.
    pub fn choose_queue(
        &self,
        rail: RailId,
        request: &Request,
        queues: u16,
    ) -> Result<usize, Refusal> {
        let news = request.hello.additions.rails;
        let first = news.map_or(affinity_of(request.endpoint), |news| news.affinity);
        let queue =
            (usize::from(first) + usize::from(request.hello.queue)) % usize::from(queues.max(1));
        if self.rebuilding.contains_key(&(rail, queue)) { Err(Refusal::Busy) } else { Ok(queue) }
    }

    /// Tells the worker of a connection, and then accepts it.
    pub fn admit(
        &mut self,
        id: ConnId,
        request: &Request,
        peer: &mut Peer,
        queue: usize,
        cx: &mut Context,
        now: Instant,
    ) -> Result<(), Refusal> {
        let Request { endpoint, hello, bytes, credential, is_encrypted } = *request;
        if self.by_peer.get(&peer.id()).is_some_and(|ids| ids.len() >= MAX_PER_PEER) {
            return Err(Refusal::Busy);
        }
        let traffic = Arc::clone(peer.traffic.get(queue).ok_or(Refusal::Busy)?);
        let tag = self.new_tag();
        let older = self.of_peer(peer.id()).filter(|(_, old)| old.sender_queue == hello.queue);
        let replaces =
            older.filter(|_| is_of_worker(hello.queue)).map(|(_, old)| old.tag).collect();
        let connection = Connection {
            peer: peer.id(),
            endpoint: peer.endpoint,
            from: endpoint,
            sender_queue: hello.queue,
            queue,
            traffic: Arc::clone(&traffic),
            tag,
            proved: credential.id,
            is_encrypted,
            state: InboundState::Accepted,
        };
        self.strangers.cancel(id);
        self.admitted.insert(id, connection);
        self.by_peer.entry(peer.id()).or_default().push(id);
        self.by_queue.entry((id.rail(), queue)).or_default().insert(id);
        self.timers.set(id, now + cx.config.peer_timeout);
        peer.terms = Some((VERSION, hello.mtu));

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
        cx.outbox.order(queue, Order::Admit(Box::new(admitted)));
        cx.outbox.act(Action::Accept(id, reply, cx.config.terms(queue)));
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

    /// The handshake is over, so this connection replaces the older ones from the same queue of its
    /// peer. Returns the peer, unless the connection was not waiting for this.
    pub fn established(
        &mut self,
        id: ConnId,
        circuit: Option<Circuit>,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Option<PeerId> {
        let connection = self.admitted.get_mut(&id)?;
        let InboundState::Accepted = connection.state else { return None };
        connection.state = InboundState::Established { circuit, idle: IdleTimer::new(now) };
        self.timers.cancel(id);
        outbox.notify(connection.notice(true));
        let Connection { peer, from, sender_queue, .. } = *connection;
        self.close_replaced(peer, (from, sender_queue), id, outbox);
        Some(peer)
    }

    /// Closes the connections from one queue of a peer that came before its `newest`. Pings and
    /// probes may be under way on several paths at once, so one replaces only those on its own.
    pub fn close_replaced(
        &mut self,
        peer: PeerId,
        (from, sender_queue): (SocketAddr, u16),
        newest: ConnId,
        outbox: &mut Outbox,
    ) {
        let older = self.of_peer(peer).take_while(|&(other, _)| other != newest);
        let replaced = older.filter(|(id, old)| {
            let is_on_same_path = (id.rail(), old.from) == (newest.rail(), from);
            old.sender_queue == sender_queue && (is_of_worker(sender_queue) || is_on_same_path)
        });
        for old in replaced.map(|(old, _)| old).collect::<Vec<_>>() {
            self.close(old, outbox);
        }
    }

    pub fn close_peer(&mut self, peer: PeerId, outbox: &mut Outbox) {
        for id in self.by_peer.get(&peer).cloned().unwrap_or_default() {
            self.close(id, outbox);
        }
    }

    pub fn close_peer_on(&mut self, peer: PeerId, rail: RailId, outbox: &mut Outbox) {
        let ids = self.by_peer.get(&peer).cloned().unwrap_or_default();
        for id in ids.into_iter().filter(|id| id.rail() == rail) {
            self.close(id, outbox);
        }
    }

    /// Closes those of a peer's connections whose key has been taken away, or that may no longer be in the
    /// clear.
    pub fn close_revoked(&mut self, peer: PeerId, cx: &mut Context) {
        let must_encrypt = cx.admission.membership().encryption == Encryption::On;
        let revoked = self.of_peer(peer).filter(|(_, each)| {
            !cx.admission.still_accepts(each.proved) || must_encrypt && !each.is_encrypted
        });
        for id in revoked.map(|(id, _)| id).collect::<Vec<_>>() {
            self.close(id, &mut cx.outbox);
        }
    }

    /// Begins a connection's teardown, unless that has begun.
    pub fn close(&mut self, id: ConnId, outbox: &mut Outbox) {
        if self.strangers.cancel(id) {
            return self.refuse(id, Refusal::Busy, outbox);
        }
        let Some(connection) = self.admitted.get_mut(&id) else { return };
        match connection.state {
            InboundState::Accepted => {}
            InboundState::Established { .. } => outbox.notify(connection.notice(false)),
            InboundState::Halted | InboundState::Draining | InboundState::Destroying => return,
        }
        connection.state = InboundState::Halted;
        self.timers.cancel(id);
        outbox.act(Action::Halt(id));
    }

    /// The connection is in the error state, by our doing or its own, and has let go of the queue.
    pub fn flushed(&mut self, id: ConnId, outbox: &mut Outbox) {
        if self.admitted.contains_key(&id) {
            self.close(id, outbox);
        }
        if let Some(connection) = self.admitted.get_mut(&id)
            && let InboundState::Halted = connection.state
        {
            connection.state = InboundState::Draining;
            outbox.order(connection.queue, Order::Drain(id, connection.tag));
        }
    }

    /// The worker has seen the last of a connection's completions.
    pub fn drained(&mut self, id: ConnId, outbox: &mut Outbox) {
        if let Some(connection) = self.admitted.get_mut(&id) {
            connection.state = InboundState::Destroying;
            outbox.act(Action::Destroy(id));
        }
    }

    /// Forgets a connection, and returns its peer.
    pub fn destroyed(&mut self, id: ConnId, outbox: &mut Outbox) -> Option<PeerId> {
        let Connection { peer, queue, tag, .. } = self.admitted.remove(&id)?;
        self.tags.remove(&tag.0);
        if let Some(ids) = self.by_peer.get_mut(&peer) {
            ids.retain(|&other| other != id);
            if ids.is_empty() {
                self.by_peer.remove(&peer);
            }
        }
        let queue = (id.rail(), queue);
        if let Some(ids) = self.by_queue.get_mut(&queue) {
            ids.remove(&id);
            if ids.is_empty() {
                self.by_queue.remove(&queue);
                self.rebuild_if_unused(queue, outbox);
            }
        }
        Some(peer)
    }

    /// A worker's receive queue has lost buffers: closes what uses it, and then has it rebuilt.
    pub fn leaking(&mut self, queue: Place, outbox: &mut Outbox, now: Instant) {
        if !self.rebuilding.contains_key(&queue) {
            self.rebuilding.entry(queue).or_default().start(now);
            self.rebuild_if_unused(queue, outbox);
            self.close_for_rebuild(outbox);
        }
    }

    /// A queue that is to be rebuilt takes no connection, so it becomes unused only once.
    fn rebuild_if_unused(&self, queue: Place, outbox: &mut Outbox) {
        if self.rebuilding.contains_key(&queue) && !self.by_queue.contains_key(&queue) {
            outbox.order(queue.1, Order::Rebuild(queue.0));
        }
    }

    fn close_for_rebuild(&mut self, outbox: &mut Outbox) {
        let slice = outbox.slice();
        while outbox.may_visit(slice) {
            let next = self.rebuilding.iter_mut().find_map(|(queue, sweep)| {
                sweep.next(|range| self.by_queue.get(queue)?.range(range).next().copied())
            });
            let Some(id) = next else { return };
            self.close(id, outbox);
        }
    }

    /// A worker's receive queue is new.
    pub fn rebuilt(&mut self, queue: Place) {
        self.rebuilding.remove(&queue);
    }

    /// Does a slice each of the timers that are due and of the closing of queues.
    pub fn advance(&mut self, outbox: &mut Outbox, now: Instant) {
        let slice = outbox.slice();
        while outbox.may_visit(slice) {
            if let Some(id) = self.timers.pop_due(now) {
                self.close(id, outbox);
            } else if let Some(id) = self.strangers.pop_due(now) {
                self.refuse(id, Refusal::Busy, outbox);
            } else {
                break;
            }
        }
        self.close_for_rebuild(outbox);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let closing = self.rebuilding.values().find_map(Sweep::deadline);
        earliest([self.strangers.next(), self.timers.next(), closing])
    }

    pub fn begin_idle_round(&mut self, now: Instant) {
        self.idle_check.start(now);
    }

    /// Checks a slice of the connections for the idle timeout. True if the round is over.
    pub fn check_idle(&mut self, outbox: &mut Outbox, now: Instant) -> bool {
        let slice = outbox.slice();
        while outbox.may_visit(slice) {
            let first_in = |range| self.admitted.range(range).next().map(|(&id, _)| id);
            let Some(id) = self.idle_check.next(first_in) else { return true };
            if let Some(connection) = self.admitted.get_mut(&id)
                && let InboundState::Established { idle, .. } = &mut connection.state
                && idle.has_expired(connection.traffic.rx_packets.get(), now)
            {
                self.close(id, outbox);
            }
        }
        false
    }
}
