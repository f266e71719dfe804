//! The connections of the lanes: starting an attempt, handing its ring to the worker, replacing it and
//! closing it. `reconnect.rs` decides when each attempt starts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::connection::{Connection, ConnectionState};
use super::lane::LaneState;
use super::pacing::Pacer;
use crate::control::admission::Session;
use crate::control::context::Context;
use crate::control::output::Notice;
use crate::control::peer::{Peer, PeerError};
use crate::control::scan::Scan;
use crate::rail::{ConnId, FabricKind, Fault, LaneId, PeerId, QpInfo, RailId};
use crate::util::timers::Deadlines;
use crate::wire::{Proof, Refusal};
use crate::worker::{Loss, Order};

/// The connections on which this link sends.
#[derive(Default)]
pub struct OutboundTable {
    /// The connection of each lane that has one.
    pub(super) connections: BTreeMap<ConnId, LaneId>,
    /// One timer for each lane. Depending on the lane's state, it marks the end of the back-off,
    /// the time at which a queued lane's packets are dropped, or the timeout of its attempt.
    pub(super) timers: Deadlines<LaneId>,
    pub(super) pacer: Pacer,
    /// The watchdog's scan of the connections.
    pub(super) watchdog: Scan<ConnId>,
    /// Whether that scan has found a ring with sends outstanding.
    pub(super) saw_work: bool,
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

    /// Chooses a path for a lane whose turn has come, and sends the request.
    pub(super) fn begin_attempt(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        if !cx.up {
            return self.give_up(peer, id, Loss::LinkDown, cx);
        }
        let candidates = peer.candidates(&cx.rails);
        let Some(chosen) = peer.choose_path(id, &candidates) else {
            return self.failed(peer, id, Fault::Unreachable.into(), cx);
        };
        if candidates.len() > 1 {
            cx.review_by(id.peer, cx.now);
        }
        let Some(lane) = peer.lane(id) else { return };
        let queued_for = match lane.state() {
            LaneState::Queued(queued) => cx.now - queued.since,
            _ => Duration::ZERO,
        };
        let follows_stall = lane.record_attempt() && chosen.rail.fabric == FabricKind::Tcp;
        let mut params = cx.config.terms(id.queue);
        params.timeout = cx.config.silence_timeout(follows_stall);
        let hello = cx.hello(u16::try_from(id.queue).unwrap_or(0));
        let connection = Connection::request(chosen.path, Some(id.peer), hello, params, cx);
        self.connections.insert(connection.id, id);
        self.pacer.attempt_started(connection.id, cx.now);
        lane.enter(LaneState::Connected(Box::new(connection)));
        self.timers
            .set(id, cx.now + lane.backoff().connect_timeout(cx.config.peer_timeout, queued_for));
    }

    /// Any event for a connection frees its place in the pacer's window.
    pub fn answered(&mut self, connection: ConnId) {
        self.pacer.attempt_answered(connection);
    }

    /// The peer has accepted, with this reply.
    pub fn accepted(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        reply: &[u8],
        circuit: Option<QpInfo>,
        cx: &mut Context,
    ) {
        let connection = peer.lane(id).and_then(|lane| lane.connection_mut());
        let Some(connection) = connection.filter(|it| it.is_requested()) else { return };
        if let Err(error) = connection.accepted(reply, circuit, cx) {
            return self.failed(peer, id, error, cx);
        }
        self.timers.set(id, cx.now + connection.timeout);
        peer.set_owed_greeting(false);
    }

    /// The handshake of a lane's connection has succeeded with the lane's own peer.
    pub fn established(&mut self, peer: &mut Peer, id: LaneId, session: Session, cx: &mut Context) {
        if !session.is_encrypted && cx.encrypts() {
            let message = "traffic to this peer is not encrypted; both links need a key on the \
                           first line of their key files";
            cx.errors.warn(peer.endpoint, message, cx.now);
            cx.output.notify(Notice::Fault(peer.endpoint, "clear", message.into()));
        }
        let sent_before = peer.sent_by(id.queue);
        let Some(lane) = peer.lane(id) else { return };
        let Some(connection) = lane.connection_mut() else { return };
        connection.open(session, sent_before, cx);
        self.timers.cancel(id);
        lane.record_success();
        if lane.set_avoided(false) {
            cx.output.order(id.queue, Order::Failed(id.peer, false));
        }
        let is_reconnect = lane.record_ring();
        peer.reconnects += u64::from(is_reconnect);
        cx.output.notify(ring_notice(peer, id, true));
        // `busy` only asks for another attempt, and that attempt has now succeeded.
        peer.last_error.take_if(|last| matches!(last.error, PeerError::Refused(Refusal::Busy)));
        peer.use_path(id, cx);
        self.end_backoff(peer, cx);
    }

    /// A worker has killed a ring, either because of `fault` or because the ring was retired.
    pub fn ring_died(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        fault: Option<Fault>,
        cx: &mut Context,
    ) {
        if let Some(fault) = fault {
            self.failed(peer, id, fault.into(), cx);
        } else {
            self.close(peer, id, cx);
            self.schedule(peer, id, cx);
        }
    }

    /// Tells the worker to finish a ring's sends and close it. If the ring was used, or the peer is
    /// owed a greeting, the next ring is opened even if no packet waits.
    pub fn replace_ring(peer: &mut Peer, id: LaneId, cx: &mut Context) {
        if let Some(open) = peer.lane(id).and_then(|lane| lane.open_ring_mut())
            && !std::mem::replace(&mut open.is_replaced, true)
        {
            cx.output.order(id.queue, Order::Replace(id.peer, open.view.ring));
        }
    }

    /// Replaces the rings that are older than what the peer has just shown in a handshake: those for
    /// which it proved another key or certificate, and those in the clear if it now encrypts. This
    /// loses no packet, whereas closing them when the old proof is withdrawn might.
    pub fn replace_outdated_rings(peer: &mut Peer, newest: &Session, cx: &mut Context) {
        for id in peer.lane_ids() {
            let Some(open) = peer.lane(id).and_then(|lane| lane.open_ring()) else { continue };
            let old = &open.session;
            let both_use_tls = old.proof != Proof::None && newest.proof != Proof::None;
            if both_use_tls
                && (old.proof != newest.proof || newest.is_encrypted && !old.is_encrypted)
            {
                Self::replace_ring(peer, id, cx);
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
        for id in peer.lane_ids() {
            let open = peer.lane(id).and_then(|lane| lane.open_ring());
            if open.is_some_and(|open| !is_valid(&open.session, cx)) {
                self.reconnect_now(peer, id, cx);
            }
        }
    }

    /// Takes a lane from any state to `Closed`. If it is still wanted, the caller must schedule it.
    pub(super) fn close(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        let Some(lane) = peer.lane(id) else { return };
        self.timers.cancel(id);
        let connection = match lane.enter(LaneState::Closed) {
            LaneState::Closed | LaneState::BackingOff => return,
            LaneState::Queued(queued) => return self.pacer.dequeue(queued.place),
            LaneState::Connected(connection) => connection,
        };
        self.connections.remove(&connection.id);
        if let ConnectionState::Open(open) = &connection.state {
            self.lost_a_ring.insert(id.peer);
            let sent = peer.sent_by(id.queue).saturating_sub(open.sent_before);
            let is_renewed = open.is_replaced && (sent > 0 || peer.is_owed_greeting());
            if let Some(lane) = peer.lane(id).filter(|_| is_renewed) {
                lane.want(cx.now);
            }
            peer.paths_mut().count_sent(connection.path, sent);
            peer.record_heard(cx.now);
            cx.output.notify(ring_notice(peer, id, false));
        }
        connection.close(cx);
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
        for id in peer.lane_ids() {
            let Some(lane) = peer.lane(id) else { continue };
            if let Some(view) = lane.ring() {
                cx.output.order(id.queue, Order::Replace(id.peer, view.ring));
            } else if lane.connection().is_some() {
                self.close(peer, id, cx);
                self.schedule(peer, id, cx);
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
