//! Schedules connects and reconnects: the back-off after a failure, the wait for the pacer, the
//! connect timeout, and when waiting packets are given up.

use std::time::{Duration, Instant};

use super::connection::ConnectionState;
use super::lane::{LaneState, Queued};
use super::outbound::OutboundTable;
use crate::control::context::Context;
use crate::control::output::Notice;
use crate::control::paths::{Path, Standing};
use crate::control::peer::{Peer, PeerError, PeerTable};
use crate::rail::{Fault, LaneId, RailId};
use crate::util::timers::earliest;
use crate::worker::{Loss, Order};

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
        let Some(lane) = peer.lane(id) else { return };
        lane.want(cx.now);
        self.schedule(peer, id, cx);
    }

    /// Schedules the next attempt of a lane that is closed and has packets waiting. The attempt
    /// starts as soon as the back-off and the pacer allow. Every connect and reconnect is scheduled
    /// here.
    pub(super) fn schedule(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        let peer_is_alive = peer.is_alive(cx.now);
        let Some(lane) = peer.lane(id) else { return };
        let LaneState::Closed = lane.state() else { return };
        let Some(gives_up_at) = lane.gives_up_at(cx.config.peer_timeout) else { return };
        let priority = lane.priority(peer_is_alive);
        if !cx.up {
            self.give_up(peer, id, Loss::LinkDown, cx);
        } else if let Some(end) = lane.backoff().ends(cx.now) {
            lane.enter(LaneState::BackingOff);
            self.timers.set(id, end);
        } else if self.pacer.admits(priority, cx.now) {
            self.begin_attempt(peer, id, cx);
        } else {
            let ticket = lane.ticket(&mut self.pacer);
            let place = self.pacer.enqueue(id, priority, ticket, cx.now);
            lane.enter(LaneState::Queued(Box::new(Queued { place, since: cx.now })));
            self.timers.set(id, gives_up_at);
        }
    }

    /// Schedules a lane again if it is waiting for its back-off or for the pacer.
    fn reschedule(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        let Some(lane) = peer.lane(id) else { return };
        if let LaneState::BackingOff | LaneState::Queued(_) = lane.state() {
            self.close(peer, id, cx);
            self.schedule(peer, id, cx);
        }
    }

    /// Handles the failure of a lane's attempt or ring. The lane reconnects at once if another path
    /// may work, and otherwise after its back-off. Packets that have waited for `peer-timeout` are
    /// dropped.
    pub fn failed(&mut self, peer: &mut Peer, id: LaneId, error: PeerError, cx: &mut Context) {
        let Some(lane) = peer.lane(id) else { return };
        lane.record_failure(&error, &mut cx.random, cx.now);
        let is_attempt = lane.is_wanted();
        let gives_up = lane.gives_up_at(cx.config.peer_timeout).is_some_and(|at| at <= cx.now);
        if let Some(path) = lane.path().filter(|_| error.is_of_path(is_attempt)) {
            peer.fail_path(path, error.code(), cx);
            let is_left = peer.paths().standing(path) == Standing::Failed;
            if is_left && !gives_up && peer.has_usable_path(id, &cx.rails) {
                return self.reconnect_now(peer, id, cx);
            }
        }
        let Some(lane) = peer.lane(id) else { return };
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

    /// Closes a lane, and lets it reconnect without back-off, on whichever path is best.
    pub fn reconnect_now(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        self.close(peer, id, cx);
        if let Some(lane) = peer.lane(id) {
            lane.backoff_mut().reset();
        }
        self.schedule(peer, id, cx);
    }

    /// Moves the lanes off a path that is known to be dead, unless all other paths are dead too.
    pub fn leave_path(&mut self, peer: &mut Peer, path: Path, cx: &mut Context) {
        for id in peer.lane_ids() {
            if peer.lane(id).is_some_and(|lane| lane.path() == Some(path))
                && peer.has_usable_path(id, &cx.rails)
            {
                self.reconnect_now(peer, id, cx);
            }
        }
    }

    /// A ping has been answered on a path, so the requests of the slow attempts on that path must
    /// have been lost. Starts those attempts again.
    pub fn repeat_slow_attempts(&mut self, peer: &mut Peer, path: Path, cx: &mut Context) {
        for id in peer.lane_ids() {
            let Some(lane) = peer.lane(id) else { continue };
            let has_time = lane.gives_up_at(cx.config.peer_timeout).is_some_and(|at| at > cx.now);
            if has_time
                && lane
                    .attempt_mut()
                    .is_some_and(|it| it.path == path && it.is_requested() && it.slow_at.is_none())
            {
                self.reconnect_now(peer, id, cx);
            }
        }
    }

    /// Moves the lanes off a rail, even if they have no other path.
    pub fn leave_rail(&mut self, peer: &mut Peer, rail: RailId, cx: &mut Context) {
        cx.close_timed_out(peer.id());
        for id in peer.lane_ids() {
            if peer.lane(id).and_then(|lane| lane.path()).is_some_and(|path| path.rail == rail) {
                self.reconnect_now(peer, id, cx);
            }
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
        if lane.connection().is_some_and(super::connection::Connection::is_requested) {
            self.timers.set(id, cx.now + cx.config.peer_timeout);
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
            && let Some(id) = self.timers.pop_due(cx.now)
        {
            if let Some(peer) = peers.get_mut(id.peer) {
                self.timer_expired(peer, id, cx);
            }
        }
    }

    fn timer_expired(&mut self, peer: &mut Peer, id: LaneId, cx: &mut Context) {
        let Some(lane) = peer.lane(id) else { return };
        match lane.state() {
            LaneState::BackingOff => self.reschedule(peer, id, cx),
            LaneState::Queued(_) => self.give_up(peer, id, Loss::Unreachable, cx),
            LaneState::Connected(connection) if connection.is_requested() => {
                // With several paths, an inquiry finds out whether the peer is merely slow.
                if lane.backoff().attempts_are_short()
                    && peer.candidates(&cx.rails).len() == 1
                    && let Some(lane) = peer.lane(id)
                    && let LaneState::Connected(mut connection) = lane.enter(LaneState::Closed)
                {
                    self.connections.remove(&connection.id);
                    connection.state = ConnectionState::TimedOut(id);
                    cx.lingering.insert(*connection, cx.now + cx.config.peer_timeout);
                }
                self.failed(peer, id, Fault::Timeout.into(), cx);
            }
            LaneState::Connected(_) => self.failed(peer, id, PeerError::Stalled, cx),
            LaneState::Closed => {}
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([self.timers.next(), self.pacer.deadline()])
    }
}
