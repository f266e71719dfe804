//! Schedules connects and reconnects: the back-off after a failure, the wait for the pacer, the
//! connect timeout, and when waiting packets are given up.

use std::time::{Duration, Instant};

use super::connection::{Connection, ConnectionState};
use super::lane::{Queued, Wait};
use super::outbound::OutboundTable;
use crate::control::context::Context;
use crate::control::output::Notice;
use crate::control::paths::{Path, Standing};
use crate::control::peer::{Peer, PeerError, PeerTable};
use crate::rail::{ConnId, Fault, LaneId, RailId};
use crate::util::timers::earliest;
use crate::worker::{Loss, Order, Shortage};

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// The fabric takes seconds to retransmit a request, so a new attempt notices a peer's return
/// sooner. After a peer has been silent, `peer-timeout` is therefore divided among this many short
/// attempts.
const SHORT_ATTEMPTS: u32 = 3;

/// One lane's exponential back-off, with jitter.
#[derive(Default)]
pub struct Backoff {
    /// The number of failures since the peer last showed that it is reachable.
    failures: u32,
    not_before: Option<Instant>,
    /// Whether the last failure was the peer's silence.
    after_silence: bool,
}

impl Backoff {
    pub fn record_failure(&mut self, error: &PeerError, random: &mut fastrand::Rng, now: Instant) {
        let timed_out = matches!(error, PeerError::Fabric(Fault::Timeout));
        // After a timeout the lane has already waited, so only the shortest back-off applies.
        let longest = if timed_out { FIRST_BACKOFF } else { LONGEST_BACKOFF };
        let doubled = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(self.failures));
        let jitter = 0.5 + random.f64() / 2.0;
        self.not_before = Some(now + doubled.min(longest).mul_f64(jitter));
        self.failures = self.failures.saturating_add(1);
        self.after_silence = error.is_silence();
    }

    /// An attempt has been answered after its timeout, so the peer is slow rather than down.
    pub fn record_late_answer(&mut self) {
        self.after_silence = false;
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }

    pub fn has_failed(&self) -> bool {
        self.failures > 0
    }

    /// When the next attempt may start, if that is later than now.
    pub fn ends(&self, now: Instant) -> Option<Instant> {
        self.not_before.filter(|&at| at > now)
    }

    pub fn attempts_are_short(&self) -> bool {
        self.after_silence
    }

    /// How long the next attempt may take. The time that it spent in the pacer's queue is deducted,
    /// because its packets were waiting then too.
    pub fn connect_timeout(&self, peer_timeout: Duration, queued_for: Duration) -> Duration {
        let short = peer_timeout / SHORT_ATTEMPTS;
        if self.after_silence { short } else { peer_timeout.saturating_sub(queued_for).max(short) }
    }
}

impl OutboundTable {
    /// A worker has packets for a peer, and no live ring to send them on.
    pub fn wanted(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        // If the lane has a ring, the order that gives it to the worker has crossed this report.
        let Some(lane) = peer.lane(id).filter(|lane| !lane.has_ring()) else { return };
        lane.want(cx.now);
        self.schedule(peer, id, cx);
    }

    /// Schedules the next attempt of a lane that has no ring and has packets waiting. The attempt
    /// starts as soon as the back-off and the pacer allow. Every connect and reconnect is scheduled
    /// here.
    pub(super) fn schedule(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        let peer_is_alive = peer.is_alive(cx.now);
        let Some(lane) = peer.lane(id) else { return };
        let Wait::Nothing = lane.wait() else { return };
        let Some(gives_up_at) = lane.gives_up_at(cx.config.peer_timeout) else { return };
        let priority = lane.priority(peer_is_alive);
        if !cx.up {
            self.give_up(peer, id, Loss::LinkDown, cx);
        } else if !lane.connections().is_empty() {
            self.add_connection(peer, id, Shortage::Late, cx);
            cx.review_by(id.peer, cx.now);
        } else if let Some(end) = lane.backoff().ends(cx.now) {
            lane.set_wait(Wait::BackingOff);
            self.waits.set(id, end);
        } else if self.pacer.admits(priority, cx.now) {
            self.begin_attempt(peer, id, cx);
        } else {
            let ticket = lane.ticket(&mut self.pacer);
            let place = self.pacer.enqueue(id, priority, ticket, cx.now);
            lane.set_wait(Wait::Queued(Box::new(Queued { place, since: cx.now })));
            self.waits.set(id, gives_up_at);
        }
    }

    /// Schedules a lane again if it is waiting for its back-off or for the pacer.
    fn reschedule(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        let Some(lane) = peer.lane(id) else { return };
        if let Wait::BackingOff | Wait::Queued(_) = lane.wait() {
            self.close(peer, id, cx);
            self.schedule(peer, id, cx);
        }
    }

    /// Handles the failure of an attempt or a ring. If it was its lane's last connection, the lane
    /// reconnects at once if another path may work, and otherwise after its back-off.
    pub fn failed(
        &mut self,
        peer: &mut Peer,
        connection: ConnId,
        error: PeerError,
        cx: &mut Context,
    ) {
        let Some(id) = self.lane_of(connection) else { return };
        let Some(lane) = peer.lane(id) else { return };
        let gives_up = lane.gives_up_at(cx.config.peer_timeout).is_some_and(|at| at <= cx.now);
        let has_others = lane.connections().len() > 1;
        let has_other_ring =
            lane.connections().iter().any(|it| it.id != connection && it.open_ring().is_some());
        let Some(failed) = lane.connection(connection) else { return };
        let (path, is_of_path) = (failed.path, error.is_of_path(failed.open_ring().is_none()));
        if is_of_path {
            peer.fail_path(path, error.code(), cx);
        }
        // A guessed path disappears when the peer's greeting arrives, and may fail before it is closed.
        let is_gone = || path.is_gone(&peer.candidates(&cx.rails));
        let is_left = is_of_path && (peer.paths().standing(path) == Standing::Failed || is_gone());
        let can_move = is_left && (has_other_ring || peer.has_usable_path(&cx.rails));
        if gives_up || !(has_others || can_move) {
            return self.lane_failed(peer, id, error, cx);
        }
        if can_move {
            if let Some(lane) = peer.lane(id).filter(|_| !has_others) {
                lane.record_failure(&error, &mut cx.random, cx.now);
            }
            return self.reconnect_now(peer, connection, cx);
        }
        // The lane keeps its other connections, and tries this path again after its back-off.
        if let Some(lane) = peer.lane(id) {
            lane.backoff_mut().record_failure(&error, &mut cx.random, cx.now);
        }
        cx.record_error(peer.subject(), error);
        self.close_connection(peer, connection, cx);
        self.schedule(peer, id, cx);
    }

    /// Closes a lane that has no working path. Packets that have waited for `peer-timeout` are dropped.
    pub(super) fn lane_failed(
        &mut self,
        peer: &mut Peer,
        id: LaneId,
        error: PeerError,
        cx: &mut Context,
    ) {
        let Some(lane) = peer.lane(id) else { return };
        lane.record_failure(&error, &mut cx.random, cx.now);
        let is_attempt = lane.is_wanted();
        let gives_up = lane.gives_up_at(cx.config.peer_timeout).is_some_and(|at| at <= cx.now);
        // Routes do not avoid a peer that has only closed a ring, since it may accept the next one.
        if (is_attempt || error.is_silence()) && lane.set_avoided(true) {
            cx.output.order(id.queue, Order::Failed(id.peer, true));
        }
        cx.record_error(peer.subject(), error);
        if gives_up {
            self.give_up(peer, id, Loss::Unreachable, cx);
        } else {
            self.close(peer, id, cx);
            self.schedule(peer, id, cx);
        }
    }

    /// Closes a connection, and lets its lane reconnect without back-off, on whichever path is best.
    pub fn reconnect_now(&mut self, peer: &mut Peer, connection: ConnId, cx: &mut Context) {
        let Some(id) = self.close_connection(peer, connection, cx) else { return };
        if let Some(lane) = peer.lane(id) {
            lane.backoff_mut().reset();
        }
        self.schedule(peer, id, cx);
    }

    /// Closes the connections on a path that is known to be dead, unless all other paths are dead too.
    pub fn leave_path(&mut self, peer: &mut Peer, path: Path, cx: &mut Context) {
        if peer.has_usable_path(&cx.rails) {
            for id in peer.connection_ids(|connection| connection.path == path) {
                self.reconnect_now(peer, id, cx);
            }
        }
    }

    /// A ping has been answered on a path, so its slow attempts and silent rings are stuck: their
    /// packets were lost, and the fabric may take seconds to repeat them. Starts those connections again.
    pub fn repeat_stuck_connections(&mut self, peer: &mut Peer, path: Path, cx: &mut Context) {
        let is_stuck = |it: &Connection| {
            it.is_requested() && it.is_slow(cx.now)
                || it.open_ring().is_some_and(|ring| ring.is_silent)
        };
        for id in peer.connection_ids(|it| it.path == path && is_stuck(it)) {
            let lane = self.lane_of(id).and_then(|lane| peer.lane(lane));
            if lane
                .and_then(|it| it.gives_up_at(cx.config.peer_timeout))
                .is_none_or(|at| at > cx.now)
            {
                self.reconnect_now(peer, id, cx);
            }
        }
    }

    /// Closes the connections on a rail, even if their lanes have no other path.
    pub fn leave_rail(&mut self, peer: &mut Peer, rail: RailId, cx: &mut Context) {
        cx.close_timed_out(peer.id());
        for id in peer.connection_ids(|connection| connection.path.rail == rail) {
            self.reconnect_now(peer, id, cx);
        }
    }

    /// Closes a lane, and tells its worker to drop the packets that wait.
    pub(super) fn give_up(&mut self, peer: &mut Peer, id: LaneId, loss: Loss, cx: &mut Context) {
        self.close(peer, id, cx);
        if let Some(lane) = peer.lane(id) {
            lane.stop_wanting();
            cx.output.order(id.queue, Order::GiveUp(id.peer, loss));
        }
        if loss == Loss::Unreachable {
            cx.output.notify(Notice::Unreached(peer.endpoint));
        }
    }

    /// Closes every lane to a peer, and reconnects those that have packets waiting.
    pub fn reset_peer(&mut self, peer: &mut Peer, cx: &mut Context) {
        self.close_peer(peer, cx);
        for id in peer.lane_ids() {
            if let Some(lane) = peer.lane(id) {
                lane.backoff_mut().reset();
            }
            self.schedule(peer, id, cx);
        }
    }

    /// Ends the back-off of every lane to a peer, because the peer is likely to answer.
    pub fn end_backoff(&mut self, peer: &mut Peer, cx: &mut Context) {
        cx.close_timed_out(peer.id());
        for id in peer.lane_ids() {
            if let Some(lane) = peer.lane(id) {
                lane.backoff_mut().reset();
            }
            self.reschedule(peer, id, cx);
        }
    }

    /// A peer has been heard from, so its lanes move up in the pacer's queue.
    pub fn heard_from(&mut self, peer: &mut Peer, cx: &mut Context) {
        peer.record_heard(cx.now);
        for id in peer.lane_ids() {
            self.reschedule(peer, id, cx);
        }
    }

    /// The peer has answered an attempt after its timeout, so the next attempt is given more time.
    pub fn answered_late(&mut self, id: LaneId, peers: &mut PeerTable, cx: &mut Context) {
        let Some(peer) = peers.get_mut(id.peer) else { return };
        let Some(lane) = peer.lane(id) else { return };
        lane.backoff_mut().record_late_answer();
        for attempt in lane.attempts().filter(|attempt| attempt.is_requested()) {
            self.timeouts.set(attempt.id, cx.now + cx.config.peer_timeout);
        }
        self.heard_from(peer, cx);
    }

    /// Does one slice of the attempts whose turn has come, and one of the timers that are due.
    pub fn advance(&mut self, peers: &mut PeerTable, cx: &mut Context) {
        let slice = cx.output.slice();
        while cx.output.may_visit(slice)
            && let Some(id) = self.pacer.next_turn(cx.now)
        {
            if let Some(peer) = peers.get_mut(id.peer) {
                self.begin_attempt(peer, id, cx);
            }
        }
        let slice = cx.output.slice();
        while cx.output.may_visit(slice)
            && let Some(id) = self.waits.pop_due(cx.now)
        {
            let Some(peer) = peers.get_mut(id.peer) else { continue };
            if let Some(Wait::Queued(_)) = peer.lane(id).map(|lane| lane.wait()) {
                self.give_up(peer, id, Loss::Unreachable, cx);
            } else {
                self.reschedule(peer, id, cx);
            }
        }
        while cx.output.may_visit(slice)
            && let Some(id) = self.timeouts.pop_due(cx.now)
        {
            if let Some(peer) = self.lane_of(id).and_then(|lane| peers.get_mut(lane.peer)) {
                self.time_out(peer, id, cx);
            }
        }
    }

    fn time_out(&mut self, peer: &mut Peer, id: ConnId, cx: &mut Context) {
        if self.connection(peer, id).is_some_and(|connection| !connection.is_requested()) {
            return self.failed(peer, id, PeerError::Stalled, cx);
        }
        // A short attempt lingers, since a late answer shows that the peer is merely slow. With several
        // paths, the pings of the failed ones find that out.
        let lane = self.lane_of(id).and_then(|lane| peer.lane(lane));
        let is_short =
            lane.is_some_and(|it| it.backoff().attempts_are_short() && it.connections().len() == 1);
        if is_short
            && peer.candidates(&cx.rails).len() == 1
            && let Some((lane, mut connection)) = self.detach(peer, id)
        {
            connection.state = ConnectionState::TimedOut(lane);
            cx.lingering.insert(connection, cx.now + cx.config.peer_timeout);
            self.lane_failed(peer, lane, Fault::Timeout.into(), cx);
        } else {
            self.failed(peer, id, Fault::Timeout.into(), cx);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([self.waits.next(), self.timeouts.next(), self.pacer.deadline()])
    }
}
