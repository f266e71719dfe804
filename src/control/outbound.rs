//! Connections that we send on. This takes each lane from state to state: back off, wait for a
//! turn, make the handshake, open a ring, watch it, and close it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::action::{Action, Notice};
use super::context::Context;
use super::lane::{Accepted, Attempt, LaneState, OpenRing, Queued, RingView};
use super::outbox::Outbox;
use super::overdue::Overdue;
use super::pacing::Pacer;
use super::paths::{Path, Standing};
use super::peer::Peer;
use super::peer_error::PeerError;
use super::peers::Peers;
use super::sweep::Sweep;
use super::watchdog::{RingHealth, Watchdog};
use crate::rail::LaneId;
use crate::rail::PeerId;
use crate::rail::{Circuit, ConnId, FabricKind, Fault, RailId};
use crate::ring::{Progress, RingId};
use crate::util::deadlines::{Deadlines, earliest};
use crate::wire::{Encryption, Nonce, Refusal};
use crate::worker::{Loss, NewRing, Order};

/// An attempt that has had no answer for this long makes its path suspect.
const SLOW_ATTEMPT: Duration = Duration::from_millis(200);

/// What one request of an attempt is made with. An attempt that is challenged makes a second.
#[derive(Clone, Copy)]
struct Dial {
    path: Path,
    slow_at: Option<Instant>,
    challenge: Option<Nonce>,
    follows_stall: bool,
    queued_for: Duration,
}

#[derive(Default)]
pub struct Outbound {
    /// The connection of each lane that has one.
    connections: BTreeMap<ConnId, LaneId>,
    /// By a lane's state: the end of its back-off, when its packets are given up if it is still
    /// queued, or its connect timeout.
    timers: Deadlines<LaneId>,
    pacer: Pacer,
    overdue: Overdue,
    /// The watchdog's round, and whether that has met a ring with work.
    watchdog: Sweep<ConnId>,
    saw_work: bool,
    /// Peers that have lost a ring, which may have been all that they were kept for.
    lost_a_ring: BTreeSet<PeerId>,
}

impl Outbound {
    /// How many connections there are, in any state.
    pub fn len(&self) -> usize {
        self.connections.len() + self.overdue.len()
    }

    pub fn has_any_on(&self, rail: RailId) -> bool {
        self.connections.range(ConnId::all_on(rail)).next().is_some()
            || self.overdue.has_any_on(rail)
    }

    pub fn lane_of(&self, connection: ConnId) -> Option<LaneId> {
        self.connections.get(&connection).copied()
    }

    /// A worker has packets for a peer, and no living ring.
    pub fn wanted(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context, now: Instant) {
        let Some(lane) = peer.lane(id) else { return };
        lane.want(now);
        self.schedule(peer, id, cx, now);
    }

    /// Has a lane that is closed and wanted connect, as soon as its back-off and the pacer allow.
    fn schedule(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context, now: Instant) {
        let peer_is_alive = peer.is_alive(now);
        let Some(lane) = peer.lane(id) else { return };
        let LaneState::Closed = lane.state() else { return };
        let Some(gives_up_at) = lane.gives_up_at(cx.config.peer_timeout) else { return };
        let priority = lane.priority(peer_is_alive);
        if !cx.up {
            self.give_up(peer, id, Loss::LinkDown, &mut cx.outbox, now);
        } else if let Some(end) = lane.backoff().ends(now) {
            lane.enter(LaneState::BackingOff);
            self.timers.set(id, end);
        } else if self.pacer.admits(priority, now) {
            self.begin_attempt(peer, id, cx, now);
        } else {
            let ticket = lane.ticket(&mut self.pacer);
            let place = self.pacer.enqueue(id, priority, ticket, now);
            lane.enter(LaneState::Queued(Box::new(Queued { place, since: now })));
            self.timers.set(id, gives_up_at);
        }
    }

    /// Schedules a lane afresh, unless it has a connection.
    fn reschedule(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context, now: Instant) {
        let Some(lane) = peer.lane(id) else { return };
        if let LaneState::BackingOff | LaneState::Queued(_) = lane.state() {
            self.close(peer, id, &mut cx.outbox, now);
            self.schedule(peer, id, cx, now);
        }
    }

    /// The lane has its turn.
    fn begin_attempt(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context, now: Instant) {
        if !cx.up {
            return self.give_up(peer, id, Loss::LinkDown, &mut cx.outbox, now);
        }
        let candidates = peer.candidates(&cx.rails);
        let Some(chosen) = peer.choose_path(id, &candidates) else {
            return self.failed(peer, id, Fault::Unreachable.into(), cx, now);
        };
        if candidates.len() > 1 {
            cx.review_by(id.peer, now);
        }
        let Some(lane) = peer.lane(id) else { return };
        let queued_for = match lane.state() {
            LaneState::Queued(queued) => now - queued.since,
            _ => Duration::ZERO,
        };
        let follows_stall = lane.record_attempt() && chosen.rail.fabric == FabricKind::Tcp;
        let dial = Dial {
            path: chosen.path,
            slow_at: Some(now + SLOW_ATTEMPT),
            challenge: None,
            follows_stall,
            queued_for,
        };
        self.connect(peer, id, dial, cx, now);
    }

    fn connect(&mut self, peer: &mut Peer, id: LaneId, dial: Dial, cx: &mut Context, now: Instant) {
        let Dial { path, slow_at, challenge, follows_stall, queued_for } = dial;
        let hello = cx.hello(path, peer.queue_name(id), challenge, now);
        let Some(lane) = peer.lane(id) else { return };
        let mut terms = cx.config.terms(id.queue);
        terms.timeout = cx.config.silence_timeout(follows_stall);
        let connection = cx.outbox.connect(path, &hello, terms);
        let attempt = Attempt { connection, path, slow_at, hello, follows_stall };
        lane.enter(LaneState::Connecting(Box::new(attempt)));
        self.connections.insert(connection, id);
        self.pacer.attempt_started(connection, now);
        self.timers
            .set(id, now + lane.backoff().connect_timeout(cx.config.peer_timeout, queued_for));
    }

    /// The fabric has news of a connection, whatever that says.
    pub fn answered(&mut self, connection: ConnId) {
        self.pacer.attempt_answered(connection);
    }

    /// The peer has accepted, with this reply.
    pub fn accepted(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        reply: &[u8],
        circuit: Option<Circuit>,
        cx: &mut Context,
        now: Instant,
    ) {
        let Some(lane) = peer.lane(id) else { return };
        let LaneState::Connecting(attempt) = lane.state() else { return };
        let Attempt { connection, path, hello, follows_stall, .. } = **attempt;
        let (welcome, key) = match cx.admission.check_welcome(&hello, reply) {
            Ok(proved) => proved,
            Err(error) => return self.failed(peer, id, error, cx, now),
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
        peer.terms = Some((welcome.version, welcome.mtu));
        cx.outbox.act(Action::Open(connection, id, cx.config.txring));
    }

    /// The connection has got its ring.
    pub fn opened(peer: &mut Peer, id: LaneId, ring: RingId, cx: &mut Context, now: Instant) {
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
            opened: now,
            is_encrypted: None,
        };
        let watchdog = Watchdog::new(now);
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
        cx.outbox.notify(ring_notice(peer, id, true));
        let new = NewRing { ring, rail: connection.rail(), tag, introduction };
        cx.outbox.order(id.queue, Order::Connected(id.peer, new));
    }

    /// The peer has greeted on a ring.
    pub fn greeted(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        (ring, is_encrypted): (RingId, bool),
        cx: &mut Context,
        now: Instant,
    ) {
        let endpoint = peer.endpoint;
        if let Some(lane) = peer.lane(id).filter(|lane| lane.has_ring(ring)) {
            if let Some(open) = lane.open_ring_mut() {
                open.view.is_encrypted = Some(is_encrypted);
            }
            if !is_encrypted && cx.admission.membership().encryption != Encryption::Off {
                let message =
                    "this peer is sent to in the clear, as both links need `encrypt` and a key";
                cx.errors.warn(endpoint, message, now);
                cx.outbox.notify(Notice::Fault(endpoint, "clear", message.into()));
            }
            lane.record_success();
            if lane.set_avoided(false) {
                cx.outbox.order(id.queue, Order::Failed(id.peer, false));
            }
            // `busy` only asks for another attempt, and that attempt has now succeeded.
            peer.last_error
                .take_if(|(error, _)| matches!(error, PeerError::Refused(Refusal::Busy)));
            peer.use_path(id, cx, now);
            self.end_backoff(peer, cx, now);
        }
    }

    /// A worker has killed a ring, for a fault or because it was retired.
    pub fn ring_died(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        ring: RingId,
        fault: Option<Fault>,
        cx: &mut Context,
        now: Instant,
    ) {
        if peer.lane(id).is_none_or(|lane| !lane.has_ring(ring)) {
            return;
        }
        if let Some(fault) = fault {
            self.failed(peer, id, fault.into(), cx, now);
        } else {
            self.close(peer, id, &mut cx.outbox, now);
            self.schedule(peer, id, cx, now);
        }
    }

    /// A lane's attempt or ring has failed.
    pub fn failed(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        error: PeerError,
        cx: &mut Context,
        now: Instant,
    ) {
        let Some(lane) = peer.lane(id) else { return };
        if let PeerError::Refused(Refusal::Challenge(nonce)) = error
            && let LaneState::Connecting(attempt) = lane.state()
            && attempt.hello.awaits_challenge()
        {
            let Attempt { path, slow_at, follows_stall, .. } = **attempt;
            let dial = Dial {
                path,
                slow_at,
                challenge: Some(nonce),
                follows_stall,
                queued_for: Duration::ZERO,
            };
            self.close(peer, id, &mut cx.outbox, now);
            return self.connect(peer, id, dial, cx, now);
        }
        lane.record_failure(&error, &mut cx.random, now);
        let is_attempt = lane.is_wanted();
        let gives_up = lane.gives_up_at(cx.config.peer_timeout).is_some_and(|at| at <= now);
        if let Some(path) = lane.path().filter(|_| error.is_of_path(is_attempt)) {
            peer.fail_path(path, error.code(), cx, now);
            let is_left = peer.paths().standing(path) == Standing::Failed;
            if is_left && !gives_up && peer.has_way_out(id, &cx.rails) {
                return self.move_on(peer, id, cx, now);
            }
        }
        let Some(lane) = peer.lane(id) else { return };
        // A peer that has merely closed a ring may well take the next.
        if (is_attempt || error.is_silence()) && lane.set_avoided(true) {
            cx.outbox.order(id.queue, Order::Failed(id.peer, true));
        }
        cx.errors.record(peer.subject(), error, &mut cx.outbox, now);
        if gives_up {
            self.give_up(peer, id, Loss::Unreachable, &mut cx.outbox, now);
        } else {
            self.close(peer, id, &mut cx.outbox, now);
            self.schedule(peer, id, cx, now);
        }
    }

    /// Closes a lane, and has it take another path at once.
    pub fn move_on(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context, now: Instant) {
        self.close(peer, id, &mut cx.outbox, now);
        if let Some(lane) = peer.lane(id) {
            lane.backoff_mut().reset();
        }
        self.schedule(peer, id, cx, now);
    }

    /// Moves the lanes off a path that is known to be dead, unless all others are too.
    pub fn leave_path(&mut self, peer: &mut Peer, path: Path, cx: &mut Context, now: Instant) {
        for id in peer.lane_ids() {
            if peer.lane(id).is_some_and(|lane| lane.path() == Some(path))
                && peer.has_way_out(id, &cx.rails)
            {
                self.move_on(peer, id, cx, now);
            }
        }
    }

    /// A ping has been answered on a path, so the requests of the slow attempts there must have
    /// been lost.
    pub fn repeat_slow_attempts(
        &mut self,
        peer: &mut Peer,
        path: Path,
        cx: &mut Context,
        now: Instant,
    ) {
        for id in peer.lane_ids() {
            let Some(lane) = peer.lane(id) else { continue };
            let has_time = lane.gives_up_at(cx.config.peer_timeout).is_some_and(|at| at > now);
            if has_time
                && lane.attempt_mut().is_some_and(|it| it.path == path && it.slow_at.is_none())
            {
                self.move_on(peer, id, cx, now);
            }
        }
    }

    /// Moves lanes off a rail, whatever else there is.
    pub fn leave_rail(&mut self, peer: &mut Peer, rail: RailId, cx: &mut Context, now: Instant) {
        self.overdue.close_peer(peer.id(), &mut cx.outbox);
        for id in peer.lane_ids() {
            if peer.lane(id).and_then(|lane| lane.path()).is_some_and(|path| path.rail == rail) {
                self.move_on(peer, id, cx, now);
            }
        }
    }

    /// Has a lane's ring finish its work and close. If it was used, or a greeting is owed, the next
    /// is opened even if no packet waits.
    pub fn replace_ring(peer: &mut Peer, id: LaneId, outbox: &mut Outbox) {
        if let Some(open) = peer.lane(id).and_then(|lane| lane.open_ring_mut())
            && !std::mem::replace(&mut open.is_replaced, true)
        {
            outbox.order(id.queue, Order::Replace(id.peer, open.view.ring));
        }
    }

    /// Has the peer greeted on a new ring, even if no packet is for it.
    pub fn greet_again(&mut self, peer: &mut Peer, cx: &mut Context, now: Instant) {
        let queue = peer.rings().next().map(|view| view.queue);
        let id = LaneId { peer: peer.id(), queue: queue.unwrap_or(0) };
        if queue.is_some() {
            peer.set_owed_greeting(true);
            Self::replace_ring(peer, id, &mut cx.outbox);
        } else {
            self.wanted(peer, id, cx, now);
        }
    }

    /// Replaces each of a peer's rings that is in the clear, now that it is known to encrypt.
    pub fn replace_clear_rings(peer: &mut Peer, outbox: &mut Outbox) {
        let clear = peer.rings().filter(|view| view.is_encrypted == Some(false));
        for queue in clear.map(|view| view.queue).collect::<Vec<_>>() {
            Self::replace_ring(peer, LaneId { peer: peer.id(), queue }, outbox);
        }
    }

    /// Closes a lane, and has its worker drop the packets that wait.
    fn give_up(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        loss: Loss,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        self.close(peer, id, outbox, now);
        if let Some(lane) = peer.lane(id) {
            lane.stop_wanting();
            outbox.order(id.queue, Order::GiveUp(id.peer, loss));
        }
        if loss == Loss::Unreachable {
            outbox.notify(Notice::Unreached(peer.endpoint));
        }
    }

    /// Takes a lane from any state to `Closed`. If it is still wanted, the caller must schedule it.
    fn close(&mut self, peer: &mut Peer, id: LaneId, outbox: &mut Outbox, now: Instant) {
        let Some(lane) = peer.lane(id) else { return };
        self.timers.cancel(id);
        match lane.enter(LaneState::Closed) {
            LaneState::Closed | LaneState::BackingOff => {}
            LaneState::Queued(queued) => self.pacer.dequeue(queued.place),
            LaneState::Connecting(attempt) => self.destroy(attempt.connection, outbox),
            LaneState::Opening(accepted) => self.destroy(accepted.connection, outbox),
            LaneState::Open(open) => {
                self.connections.remove(&open.connection);
                self.lost_a_ring.insert(id.peer);
                let sent = peer.sent_by(id.queue).saturating_sub(open.sent_before);
                let is_renewed = open.is_replaced && (sent > 0 || peer.is_owed_greeting());
                if let Some(lane) = peer.lane(id).filter(|_| is_renewed) {
                    lane.want(now);
                }
                peer.paths_mut().count_sent(open.path, sent);
                peer.record_heard(now);
                outbox.act(Action::Kill(id.queue, open.view.ring));
                outbox.notify(ring_notice(peer, id, false));
            }
        }
    }

    fn destroy(&mut self, connection: ConnId, outbox: &mut Outbox) {
        self.connections.remove(&connection);
        outbox.act(Action::Destroy(connection));
    }

    /// Closes every lane to a peer that is about to be removed.
    pub fn close_peer(&mut self, peer: &mut Peer, outbox: &mut Outbox, now: Instant) {
        for id in peer.lane_ids() {
            self.close(peer, id, outbox, now);
        }
        self.overdue.close_peer(peer.id(), outbox);
    }

    /// Closes every lane to a peer, and starts afresh on those that are wanted.
    pub fn reset_peer(&mut self, peer: &mut Peer, cx: &mut Context, now: Instant) {
        self.close_peer(peer, &mut cx.outbox, now);
        for id in peer.lane_ids() {
            if let Some(lane) = peer.lane(id) {
                lane.backoff_mut().reset();
            }
            self.schedule(peer, id, cx, now);
        }
    }

    /// Has a peer's rings finish their work and close, and starts its attempts again.
    pub fn retire_peer(&mut self, peer: &mut Peer, cx: &mut Context, now: Instant) {
        let must_encrypt = cx.admission.membership().encryption == Encryption::On;
        for id in peer.lane_ids() {
            match peer.lane(id).map(|lane| lane.state()) {
                // Its work would be finished in the clear. The next ring sends that again.
                Some(LaneState::Open(open))
                    if must_encrypt && open.view.is_encrypted != Some(true) =>
                {
                    self.move_on(peer, id, cx, now);
                }
                Some(LaneState::Open(open)) => {
                    cx.outbox.order(id.queue, Order::Replace(id.peer, open.view.ring));
                }
                Some(LaneState::Connecting(_) | LaneState::Opening(_)) => {
                    self.close(peer, id, &mut cx.outbox, now);
                    self.schedule(peer, id, cx, now);
                }
                _ => {}
            }
        }
    }

    /// Ends the back-off on every lane to a peer, as there is reason to think that it now answers.
    pub fn end_backoff(&mut self, peer: &mut Peer, cx: &mut Context, now: Instant) {
        self.overdue.close_peer(peer.id(), &mut cx.outbox);
        for id in peer.lane_ids() {
            if let Some(lane) = peer.lane(id) {
                lane.backoff_mut().reset();
            }
            self.reschedule(peer, id, cx, now);
        }
    }

    /// A peer has been heard from, so its lanes move up in the pacer's queue.
    pub fn heard_from(&mut self, peer: &mut Peer, cx: &mut Context, now: Instant) {
        peer.record_heard(now);
        for id in peer.lane_ids() {
            self.reschedule(peer, id, cx, now);
        }
    }

    /// Whether a connection is an attempt that has timed out, and has been left open.
    pub fn is_overdue(&self, connection: ConnId) -> bool {
        self.overdue.contains(connection)
    }

    /// The peer has answered an overdue attempt, so the next must have more time.
    pub fn answered_late(
        &mut self,
        connection: ConnId,
        peers: &mut Peers,
        cx: &mut Context,
        now: Instant,
    ) {
        let Some(id) = self.overdue.close(connection, &mut cx.outbox) else { return };
        let Some(peer) = peers.get_mut(id.peer) else { return };
        let Some(lane) = peer.lane(id) else { return };
        lane.backoff_mut().record_late_answer();
        if let LaneState::Connecting(_) = lane.state() {
            self.timers.set(id, now + cx.config.peer_timeout);
        }
        self.heard_from(peer, cx, now);
    }

    /// Does a slice each of the timers that are due and of the attempts whose turn has come.
    pub fn advance(&mut self, peers: &mut Peers, cx: &mut Context, now: Instant) {
        self.overdue.advance(&mut cx.outbox, now);
        let slice = cx.outbox.slice();
        while cx.outbox.may_visit(slice)
            && let Some(id) = self.pacer.next_turn(now)
        {
            if let Some(peer) = peers.get_mut(id.peer) {
                self.begin_attempt(peer, id, cx, now);
            }
        }
        let slice = cx.outbox.slice();
        while cx.outbox.may_visit(slice)
            && let Some(id) = self.timers.pop_due(now)
        {
            if let Some(peer) = peers.get_mut(id.peer) {
                self.timer_expired(peer, id, cx, now);
            }
        }
    }

    fn timer_expired(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context, now: Instant) {
        let Some(lane) = peer.lane(id) else { return };
        match lane.state() {
            LaneState::BackingOff => self.reschedule(peer, id, cx, now),
            LaneState::Queued(_) => self.give_up(peer, id, Loss::Unreachable, &mut cx.outbox, now),
            LaneState::Connecting(attempt) => {
                let connection = attempt.connection;
                // With several paths, an inquiry finds out whether the peer is merely slow.
                if lane.backoff().attempts_are_short()
                    && peer.candidates(&cx.rails).len() == 1
                    && let Some(lane) = peer.lane(id)
                {
                    self.connections.remove(&connection);
                    self.overdue.insert(connection, id, now + cx.config.peer_timeout);
                    lane.enter(LaneState::Closed);
                }
                self.failed(peer, id, Fault::Timeout.into(), cx, now);
            }
            LaneState::Closed | LaneState::Opening(_) | LaneState::Open(_) => {}
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([self.timers.next(), self.pacer.deadline(), self.overdue.deadline()])
    }

    pub fn begin_watchdog_round(&mut self, now: Instant) {
        self.saw_work = false;
        self.watchdog.start(now);
    }

    /// Checks a slice of the rings for a stall and for the idle timeout. True if the round is over.
    pub fn check_rings(
        &mut self,
        peers: &mut Peers,
        progress: impl Fn(usize, RingId) -> Option<Progress>,
        cx: &mut Context,
        now: Instant,
    ) -> bool {
        let slice = cx.outbox.slice();
        while cx.outbox.may_visit(slice) {
            let first_in = |range| self.connections.range(range).next().map(|(&key, _)| key);
            let Some(connection) = self.watchdog.next(first_in) else { return true };
            if let Some(id) = self.lane_of(connection)
                && let Some(peer) = peers.get_mut(id.peer)
            {
                self.check_ring(peer, id, &progress, cx, now);
            }
        }
        false
    }

    fn check_ring(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        progress: impl Fn(usize, RingId) -> Option<Progress>,
        cx: &mut Context,
        now: Instant,
    ) {
        let Some(lane) = peer.lane(id) else { return };
        let is_greeted = !lane.is_wanted();
        let Some(open) = lane.open_ring_mut() else { return };
        // If it is dead, its worker's report is on the way.
        let Some(current) = progress(id.queue, open.view.ring) else { return };
        let health =
            open.watchdog.check(current, cx.config.silence_timeout(open.follows_stall), now);
        self.saw_work |= open.watchdog.saw_work();
        match health {
            RingHealth::Fine => {}
            // Only the worker can know that no packet has come since.
            RingHealth::Idle if is_greeted => {
                cx.outbox.order(id.queue, Order::Retire(id.peer, open.view.ring));
            }
            RingHealth::Stalled | RingHealth::Idle => {
                self.failed(peer, id, PeerError::Stalled, cx, now);
            }
        }
    }

    /// Whether the watchdog's last round met a ring with slots mapped.
    pub fn saw_work(&self) -> bool {
        self.saw_work
    }

    pub fn next_peer_that_lost_a_ring(&mut self) -> Option<PeerId> {
        self.lost_a_ring.pop_first()
    }
}

fn ring_notice(peer: &Peer, id: LaneId, open: bool) -> Notice {
    Notice::Connection { endpoint: peer.endpoint, inbound: false, queue: id.queue, open }
}
