//! The connections of the lanes: starting an attempt, handing its ring to the worker, replacing it and
//! closing it. `reconnect.rs` decides when a lane's first attempt starts, and `spare.rs` when a further one does.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::connection::Connection;
use super::lane::Wait;
use super::pacing::Pacer;
use crate::control::admission::Session;
use crate::control::context::Context;
use crate::control::output::Notice;
use crate::control::paths::{Candidate, Rank};
use crate::control::peer::{Peer, PeerError};
use crate::rail::{ConnId, FabricKind, Fault, LaneId, PeerId, QpInfo, RailId};
use crate::util::timers::Deadlines;
use crate::wire::{Proof, Refusal};
use crate::worker::{Loss, Order};

/// The connections on which this link sends.
#[derive(Default)]
pub struct OutboundTable {
    /// The lane of each connection.
    pub(super) connections: BTreeMap<ConnId, LaneId>,
    /// For each lane that waits, the end of its back-off, or the time at which its packets are dropped if
    /// the pacer has not given it its turn.
    pub(super) waits: Deadlines<LaneId>,
    /// The timeout of each attempt.
    pub(super) timeouts: Deadlines<ConnId>,
    pub(super) pacer: Pacer,
    /// Peers that have lost a ring, which may have been the only reason to keep them.
    pub(super) lost_a_ring: BTreeSet<PeerId>,
}

impl OutboundTable {
    /// The number of connections, in any state.
    pub fn len(&self) -> usize {
        self.connections.len()
    }

    pub fn has_any_on(&self, rail: RailId) -> bool {
        self.connections.range(ConnId::all_on(rail)).next().is_some()
    }

    pub fn lane_of(&self, connection: ConnId) -> Option<LaneId> {
        self.connections.get(&connection).copied()
    }

    pub fn next_peer_that_lost_a_ring(&mut self) -> Option<PeerId> {
        self.lost_a_ring.pop_first()
    }

    /// Chooses a path for a lane whose turn has come, and sends the request.
    pub(super) fn begin_attempt(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        if !cx.up {
            return self.give_up(peer, id, Loss::LinkDown, cx);
        }
        let candidates = peer.candidates(&cx.rails);
        let Some(chosen) = peer.choose_path(id, candidates.iter()) else {
            return self.lane_failed(peer, id, Fault::Unreachable.into(), cx);
        };
        if candidates.len() > 1 {
            cx.review_by(id.peer, cx.now);
        }
        self.request(peer, id, &chosen, cx);
    }

    /// Starts a connection on a path on which the lane has none.
    pub(super) fn request(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        on: &Candidate,
        cx: &mut Context,
    ) {
        let Some(lane) = peer.lane(id) else { return };
        self.waits.cancel(id);
        let queued_for = match lane.set_wait(Wait::Nothing) {
            Wait::Queued(queued) => cx.now - queued.since,
            _ => Duration::ZERO,
        };
        let follows_stall = lane.record_attempt() && on.rail.fabric == FabricKind::Tcp;
        let mut params = cx.config.terms(id.queue);
        params.timeout = cx.config.silence_timeout(follows_stall);
        let hello = cx.hello(u16::try_from(id.queue).unwrap_or(0));
        let connection = Connection::request(on.path, Some(id.peer), hello, params, cx);
        self.connections.insert(connection.id, id);
        self.pacer.attempt_started(connection.id, cx.now);
        let timeout = lane.backoff().connect_timeout(cx.config.peer_timeout, queued_for);
        self.timeouts.set(connection.id, cx.now + timeout);
        lane.add(connection);
    }

    /// A connection of one of this peer's lanes.
    pub fn connection<'p>(&self, peer: &'p mut Peer, id: ConnId) -> Option<&'p mut Connection> {
        peer.lane(self.lane_of(id)?)?.connection(id)
    }

    /// Any event for a connection frees its place in the pacer's window.
    pub fn answered(&mut self, connection: ConnId) {
        self.pacer.attempt_answered(connection);
    }

    /// The peer has accepted, with this reply.
    pub fn accepted(
        &mut self,
        peer: &mut Peer,
        id: ConnId,
        reply: &[u8],
        circuit: Option<QpInfo>,
        cx: &mut Context,
    ) {
        let Some(connection) = self.connection(peer, id).filter(|it| it.is_requested()) else {
            return;
        };
        if let Err(error) = connection.accepted(reply, circuit, cx) {
            return self.failed(peer, id, error, cx);
        }
        self.timeouts.set(id, cx.now + connection.timeout);
        peer.set_owed_greeting(false);
    }

    /// The handshake of a lane's connection has succeeded with the lane's own peer.
    pub fn established(
        &mut self,
        peer: &mut Peer,
        connection: ConnId,
        session: Session,
        cx: &mut Context,
    ) {
        if !session.is_encrypted && cx.encrypts() {
            let message = "traffic to this peer is not encrypted; both links need a key on the \
                           first line of their key files";
            cx.errors.warn(peer.endpoint, message, cx.now);
            cx.output.notify(Notice::Fault(peer.endpoint, "clear", message.into()));
        }
        let (Some(id), candidates) = (self.lane_of(connection), peer.candidates(&cx.rails)) else {
            return;
        };
        let Some(lane) = peer.lane(id) else { return };
        let is_only_ring = !lane.has_ring();
        let Some(connection) = lane.connection(connection) else { return };
        let path = connection.path;
        connection.open(session, Rank::number_of(path, &candidates), cx);
        self.timeouts.cancel(connection.id);
        lane.record_success();
        if lane.set_avoided(false) {
            cx.output.order(id.queue, Order::Failed(id.peer, false));
        }
        let is_reconnect = lane.record_ring() && is_only_ring;
        peer.reconnects += u64::from(is_reconnect);
        cx.output.notify(ring_notice(peer, id, true));
        // `busy` only asks for another attempt, and that attempt has now succeeded.
        peer.last_error.take_if(|last| matches!(last.error, PeerError::Refused(Refusal::Busy)));
        peer.use_path(path, cx);
        self.end_backoff(peer, cx);
    }

    /// A worker has killed a ring, either because of `fault` or because the ring was retired.
    pub fn ring_died(
        &mut self,
        peer: &mut Peer,
        id: ConnId,
        fault: Option<Fault>,
        cx: &mut Context,
    ) {
        if let Some(fault) = fault {
            self.failed(peer, id, fault.into(), cx);
        } else if let Some(lane) = self.close_connection(peer, id, cx) {
            self.schedule(peer, lane, cx);
        }
    }

    /// Replaces the rings that are older than what the peer has just shown in a handshake: those for
    /// which it proved another key or certificate, and those in the clear if it now encrypts.
    pub fn replace_outdated_rings(peer: &mut Peer, newest: &Session, cx: &mut Context) {
        for connection in peer.connections_mut() {
            let Some(old) = connection.open_ring().map(|open| &open.session) else { continue };
            let both_use_tls = old.proof != Proof::None && newest.proof != Proof::None;
            if both_use_tls
                && (old.proof != newest.proof || newest.is_encrypted && !old.is_encrypted)
            {
                connection.replace_ring(cx);
            }
        }
    }

    /// Closes each ring to a peer whose session `is_valid` rejects. Its packets wait for the next ring.
    pub fn close_invalid(
        &mut self,
        peer: &mut Peer,
        cx: &mut Context,
        mut is_valid: impl FnMut(&Session, &mut Context) -> bool,
    ) {
        let is_invalid =
            |it: &Connection| it.open_ring().is_some_and(|it| !is_valid(&it.session, cx));
        for id in peer.connection_ids(is_invalid) {
            self.reconnect_now(peer, id, cx);
        }
    }

    /// Ends a lane's wait, and closes its connections. If it is still wanted, the caller must schedule it.
    pub(super) fn close(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        let Some(lane) = peer.lane(id) else { return };
        self.waits.cancel(id);
        if let Wait::Queued(queued) = lane.set_wait(Wait::Nothing) {
            self.pacer.dequeue(queued.place);
        }
        let connections: Vec<_> =
            lane.connections().iter().map(|connection| connection.id).collect();
        for connection in connections {
            self.close_connection(peer, connection, cx);
        }
    }

    /// Takes a connection from its lane, without closing it.
    pub(super) fn detach(&mut self, peer: &mut Peer, id: ConnId) -> Option<(LaneId, Connection)> {
        let lane = self.connections.remove(&id)?;
        self.timeouts.cancel(id);
        Some((lane, peer.lane(lane)?.remove(id)?))
    }

    /// Closes one connection, and returns its lane, which the caller must schedule.
    pub(super) fn close_connection(
        &mut self,
        peer: &mut Peer,
        id: ConnId,
        cx: &mut Context,
    ) -> Option<LaneId> {
        let (id, connection) = self.detach(peer, id)?;
        if let Some(open) = connection.open_ring() {
            self.lost_a_ring.insert(id.peer);
            // The next ring is opened even if no packet waits.
            let is_renewed =
                open.is_replaced && (open.counters.tx_bytes.get() > 0 || peer.is_owed_greeting());
            if let Some(lane) = peer.lane(id).filter(|lane| is_renewed && !lane.has_ring()) {
                lane.want(cx.now);
            }
            peer.paths_mut().count_closed_ring(connection.path, &open.counters);
            peer.record_heard(cx.now);
            cx.output.notify(ring_notice(peer, id, false));
        }
        connection.close(cx);
        Some(id)
    }

    /// Closes every lane to a peer that is about to be removed.
    pub fn close_peer(&mut self, peer: &mut Peer, cx: &mut Context) {
        for id in peer.lane_ids() {
            self.close(peer, id, cx);
        }
        cx.close_timed_out(peer.id());
    }

    /// Tells the workers to finish and close a peer's rings, and restarts the attempts that are
    /// under way.
    pub fn retire_peer(&mut self, peer: &mut Peer, cx: &mut Context) {
        for connection in peer.connections_mut() {
            connection.replace_ring(cx);
        }
        for id in peer.connection_ids(|connection| connection.open_ring().is_none()) {
            if let Some(lane) = self.close_connection(peer, id, cx) {
                self.schedule(peer, lane, cx);
            }
        }
    }

    /// Closes every lane to a peer, and drops the packets that wait in them.
    pub fn discard_peer(&mut self, peer: &mut Peer, cx: &mut Context) {
        for id in peer.lane_ids() {
            self.give_up(peer, id, Loss::NoNeighbour, cx);
        }
    }

    /// Closes every lane to a peer, and moves the packets that wait in them to another peer.
    pub fn hand_over(&mut self, peer: &mut Peer, to: PeerId, cx: &mut Context) {
        self.close_peer(peer, cx);
        for id in peer.lane_ids() {
            if let Some(lane) = peer.lane(id) {
                lane.stop_wanting();
            }
            cx.output.order(id.queue, Order::MoveBacklog { from: id.peer, to });
        }
    }
}

fn ring_notice(peer: &Peer, id: LaneId, open: bool) -> Notice {
    Notice::Connection { endpoint: peer.endpoint, inbound: false, queue: id.queue, open }
}
