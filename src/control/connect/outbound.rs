//! Outbound connections: the handshake, opening the ring, and closing it. `reconnect.rs` decides
//! when each attempt starts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::lane::{Accepted, Attempt, LaneState, OpenRing, RingView};
use super::pacing::Pacer;
use super::reconnect::TimedOutAttempts;
use super::watchdog::RingWatchdog;
use crate::control::context::Context;
use crate::control::output::{Action, Notice};
use crate::control::paths::Path;
use crate::control::peer::{Peer, PeerError, PeerTerms};
use crate::control::scan::Scan;
use crate::rail::{ConnId, FabricKind, Fault, LaneId, PeerId, QpInfo, RailId};
use crate::ring::RingId;
use crate::util::timers::Deadlines;
use crate::wire::{Encryption, Nonce, Refusal};
use crate::worker::{Loss, NewRing, Order};

/// An attempt that has had no answer for this long makes its path suspect.
const SLOW_ATTEMPT: Duration = Duration::from_millis(200);

/// The parameters of one connection request. An attempt that is challenged sends a second request.
#[derive(Clone, Copy)]
pub(super) struct RequestParams {
    pub path: Path,
    pub slow_at: Option<Instant>,
    pub challenge: Option<Nonce>,
    pub follows_stall: bool,
    pub queued_for: Duration,
}

/// The connections on which this link sends.
#[derive(Default)]
pub struct OutboundTable {
    /// The connection of each lane that has one.
    pub(super) connections: BTreeMap<ConnId, LaneId>,
    /// One timer for each lane. Depending on the lane's state, it marks the end of the back-off,
    /// the time at which a queued lane's packets are dropped, or the connect timeout.
    pub(super) timers: Deadlines<LaneId>,
    pub(super) pacer: Pacer,
    pub(super) timed_out: TimedOutAttempts,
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
        self.connections.len() + self.timed_out.len()
    }

    pub fn has_any_on(&self, rail: RailId) -> bool {
        self.connections.range(ConnId::all_on(rail)).next().is_some()
            || self.timed_out.has_any_on(rail)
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
        let params = RequestParams {
            path: chosen.path,
            slow_at: Some(cx.now + SLOW_ATTEMPT),
            challenge: None,
            follows_stall,
            queued_for,
        };
        self.connect(peer, id, params, cx);
    }

    pub(super) fn connect(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        params: RequestParams,
        cx: &mut Context,
    ) {
        let RequestParams { path, slow_at, challenge, follows_stall, queued_for } = params;
        let hello = cx.hello(path, peer.queue_number(id), challenge);
        let Some(lane) = peer.lane(id) else { return };
        let mut terms = cx.config.terms(id.queue);
        terms.timeout = cx.config.silence_timeout(follows_stall);
        let connection = cx.output.connect(path, &hello, terms);
        let attempt = Attempt { connection, path, slow_at, hello, follows_stall };
        lane.enter(LaneState::Connecting(Box::new(attempt)));
        self.connections.insert(connection, id);
        self.pacer.attempt_started(connection, cx.now);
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
        let Some(lane) = peer.lane(id) else { return };
        let LaneState::Connecting(attempt) = lane.state() else { return };
        let Attempt { connection, path, hello, follows_stall, .. } = **attempt;
        let (welcome, key) = match cx.admission.check_welcome(&hello, reply) {
            Ok(proved) => proved,
            Err(error) => return self.failed(peer, id, error, cx),
        };
        let expected = peer.expected_at(path.to);
        let introduction = cx.introduction(
            (id.peer, expected),
            (key, hello.additions.encryption),
            [&hello.emit(), reply],
        );
        let accepted =
            Accepted { connection, path, tag: welcome.tag, introduction, circuit, follows_stall };
        let Some(lane) = peer.lane(id) else { return };
        lane.enter(LaneState::Opening(Box::new(accepted)));
        self.timers.cancel(id);
        peer.set_owed_greeting(false);
        peer.terms = Some(PeerTerms { version: welcome.version, mtu: welcome.mtu });
        cx.output.act(Action::Open(connection, id, cx.config.txring));
    }

    /// A ring has been opened on the lane's connection.
    pub fn opened(peer: &mut Peer, id: LaneId, ring: RingId, cx: &mut Context) {
        let sent_before = peer.sent_by(id.queue);
        let Some(lane) = peer.lane(id) else { return };
        let LaneState::Opening(accepted) = lane.state() else { return };
        let Accepted { connection, path, tag, circuit, follows_stall, .. } = **accepted;
        let introduction = accepted.introduction.clone();
        let view = RingView {
            queue: id.queue,
            ring,
            rail: path.rail,
            circuit,
            opened: cx.now,
            is_encrypted: None,
        };
        let watchdog = RingWatchdog::new(cx.now);
        let open = OpenRing {
            connection,
            path,
            view,
            sent_before,
            is_replaced: false,
            watchdog,
            follows_stall,
        };
        lane.enter(LaneState::Open(Box::new(open)));
        let is_reconnect = lane.record_ring();
        peer.reconnects += u64::from(is_reconnect);
        cx.output.notify(ring_notice(peer, id, true));
        let new = NewRing { ring, rail: connection.rail(), tag, introduction };
        cx.output.order(id.queue, Order::Connected(id.peer, new));
    }

    /// The peer has greeted on a ring.
    pub fn greeted(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        ring: RingId,
        is_encrypted: bool,
        cx: &mut Context,
    ) {
        let endpoint = peer.endpoint;
        if let Some(lane) = peer.lane(id).filter(|lane| lane.has_ring(ring)) {
            if let Some(open) = lane.open_ring_mut() {
                open.view.is_encrypted = Some(is_encrypted);
            }
            if !is_encrypted && cx.admission.membership().encryption != Encryption::Off {
                let message =
                    "traffic to this peer is not encrypted; both links need `encrypt` and a key";
                cx.errors.warn(endpoint, message, cx.now);
                cx.output.notify(Notice::Fault(endpoint, "clear", message.into()));
            }
            lane.record_success();
            if lane.set_avoided(false) {
                cx.output.order(id.queue, Order::Failed(id.peer, false));
            }
            // `busy` only asks for another attempt, and that attempt has now succeeded.
            peer.last_error.take_if(|last| matches!(last.error, PeerError::Refused(Refusal::Busy)));
            peer.use_path(id, cx);
            self.end_backoff(peer, cx);
        }
    }

    /// A worker has killed a ring, either because of `fault` or because the ring was retired.
    pub fn ring_died(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        ring: RingId,
        fault: Option<Fault>,
        cx: &mut Context,
    ) {
        if peer.lane(id).is_none_or(|lane| !lane.has_ring(ring)) {
            return;
        }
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

    /// Greets the peer on a new ring, even if no packet waits for it.
    pub fn greet_again(&mut self, peer: &mut Peer, cx: &mut Context) {
        let queue = peer.rings().next().map(|view| view.queue);
        let id = LaneId { peer: peer.id(), queue: queue.unwrap_or(0) };
        if queue.is_some() {
            peer.set_owed_greeting(true);
            Self::replace_ring(peer, id, cx);
        } else {
            self.wanted(peer, id, cx);
        }
    }

    /// Replaces each unencrypted ring to a peer that has turned out to support encryption.
    pub fn replace_clear_rings(peer: &mut Peer, cx: &mut Context) {
        let clear = peer.rings().filter(|view| view.is_encrypted == Some(false));
        for queue in clear.map(|view| view.queue).collect::<Vec<_>>() {
            Self::replace_ring(peer, LaneId { peer: peer.id(), queue }, cx);
        }
    }

    /// Takes a lane from any state to `Closed`. If it is still wanted, the caller must schedule it.
    pub(super) fn close(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        let Some(lane) = peer.lane(id) else { return };
        self.timers.cancel(id);
        match lane.enter(LaneState::Closed) {
            LaneState::Closed | LaneState::BackingOff => {}
            LaneState::Queued(queued) => self.pacer.dequeue(queued.place),
            LaneState::Connecting(attempt) => self.destroy(attempt.connection, cx),
            LaneState::Opening(accepted) => self.destroy(accepted.connection, cx),
            LaneState::Open(open) => {
                self.connections.remove(&open.connection);
                self.lost_a_ring.insert(id.peer);
                let sent = peer.sent_by(id.queue).saturating_sub(open.sent_before);
                let is_renewed = open.is_replaced && (sent > 0 || peer.is_owed_greeting());
                if let Some(lane) = peer.lane(id).filter(|_| is_renewed) {
                    lane.want(cx.now);
                }
                peer.paths_mut().count_sent(open.path, sent);
                peer.record_heard(cx.now);
                cx.output.act(Action::Kill(id.queue, open.view.ring));
                cx.output.notify(ring_notice(peer, id, false));
            }
        }
    }

    fn destroy(&mut self, connection: ConnId, cx: &mut Context) {
        self.connections.remove(&connection);
        cx.output.act(Action::Destroy(connection));
    }

    /// Closes every lane to a peer that is about to be removed.
    pub fn close_peer(&mut self, peer: &mut Peer, cx: &mut Context) {
        for id in peer.lane_ids() {
            self.close(peer, id, cx);
        }
        self.timed_out.close_peer(peer.id(), cx);
    }

    /// Tells the workers to finish and close a peer's rings, and restarts the attempts that are
    /// under way.
    pub fn retire_peer(&mut self, peer: &mut Peer, cx: &mut Context) {
        let must_encrypt = cx.admission.membership().encryption == Encryption::On;
        for id in peer.lane_ids() {
            match peer.lane(id).map(|lane| lane.state()) {
                // Finishing this ring would send unencrypted messages. The next ring retransmits
                // them.
                Some(LaneState::Open(open))
                    if must_encrypt && open.view.is_encrypted != Some(true) =>
                {
                    self.reconnect_now(peer, id, cx);
                }
                Some(LaneState::Open(open)) => {
                    cx.output.order(id.queue, Order::Replace(id.peer, open.view.ring));
                }
                Some(LaneState::Connecting(_) | LaneState::Opening(_)) => {
                    self.close(peer, id, cx);
                    self.schedule(peer, id, cx);
                }
                _ => {}
            }
        }
    }
}

fn ring_notice(peer: &Peer, id: LaneId, open: bool) -> Notice {
    Notice::Connection { endpoint: peer.endpoint, inbound: false, queue: id.queue, open }
}
