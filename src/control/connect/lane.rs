//! A lane is one worker's way to one peer. This is the state of its connection, and what is
//! remembered from its earlier connections.

use std::time::{Duration, Instant};

use super::pacing::{Pacer, Priority, QueuePosition, Ticket};
use super::reconnect::Backoff;
use super::watchdog::RingWatchdog;
use crate::control::paths::Path;
use crate::control::peer::PeerError;
use crate::rail::{ConnId, Fault, QpInfo, RailId};
use crate::ring::RingId;
use crate::wire::{Hello, Introduction, Tag};

/// An open ring.
#[derive(Clone, Copy, Debug)]
pub struct RingView {
    /// The worker that owns the ring.
    pub queue: usize,
    /// The ring's id in that worker's table.
    pub ring: RingId,
    /// The rail that the ring is on.
    pub rail: RailId,
    /// The ring's QP.
    pub circuit: Option<QpInfo>,
    /// When the ring was opened.
    pub opened: Instant,
    /// Whether the ring is encrypted. This is `None` until the peer has greeted.
    pub is_encrypted: Option<bool>,
}

/// The states, in the order in which a lane goes through them. The large ones are boxed, since most
/// lanes are closed.
#[derive(Default)]
pub enum LaneState {
    /// No packet waits.
    #[default]
    Closed,
    /// Packets wait for the back-off to end.
    BackingOff,
    /// Packets wait for the pacer to give the lane its turn.
    Queued(Box<Queued>),
    /// The request is on its way.
    Connecting(Box<Attempt>),
    /// The peer has accepted, and the connection is about to get its ring.
    Opening(Box<Accepted>),
    Open(Box<OpenRing>),
}

pub struct Queued {
    pub place: QueuePosition,
    pub since: Instant,
}

pub struct Attempt {
    pub connection: ConnId,
    pub path: Path,
    /// When the attempt counts as slow and makes its path suspect. This is `None` once it has done
    /// so.
    pub slow_at: Option<Instant>,
    pub hello: Hello,
    /// Whether it has the longer timeout that follows a stall.
    pub follows_stall: bool,
}

pub struct Accepted {
    pub connection: ConnId,
    pub path: Path,
    pub tag: Tag,
    pub introduction: Box<Introduction>,
    pub circuit: Option<QpInfo>,
    pub follows_stall: bool,
}

pub struct OpenRing {
    pub connection: ConnId,
    pub path: Path,
    pub view: RingView,
    /// The number of bytes that the worker had sent to the peer before this ring was opened.
    pub sent_before: u64,
    /// Whether the worker has been told to finish this ring, so that another can replace it.
    pub is_replaced: bool,
    pub watchdog: RingWatchdog,
    pub follows_stall: bool,
}

/// How a lane's last attempt ended.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum LastAttempt {
    /// It failed, or there has been none.
    #[default]
    NoRing,
    /// It opened a ring, and the peer greeted on it.
    Opened,
    /// It opened a ring, which then failed by the peer's silence.
    Stalled,
}

#[derive(Default)]
pub struct LaneControl {
    state: LaneState,
    /// Since when the worker has been waiting for a working ring, or for the order to drop its
    /// packets.
    wanted_since: Option<Instant>,
    backoff: Backoff,
    ticket: Option<Ticket>,
    last_attempt: LastAttempt,
    has_had_ring: bool,
    /// Whether its worker has been told that the peer has failed.
    is_avoided: bool,
}

impl LaneControl {
    pub fn state(&self) -> &LaneState {
        &self.state
    }

    /// Moves to a state, and returns the one before.
    pub fn enter(&mut self, state: LaneState) -> LaneState {
        std::mem::replace(&mut self.state, state)
    }

    pub fn ring(&self) -> Option<RingView> {
        match &self.state {
            LaneState::Open(open) => Some(open.view),
            _ => None,
        }
    }

    /// The path of the lane's attempt or ring.
    pub fn path(&self) -> Option<Path> {
        match &self.state {
            LaneState::Connecting(attempt) => Some(attempt.path),
            LaneState::Opening(accepted) => Some(accepted.path),
            LaneState::Open(open) => Some(open.path),
            LaneState::Closed | LaneState::BackingOff | LaneState::Queued(_) => None,
        }
    }

    pub fn has_ring(&self, ring: RingId) -> bool {
        self.ring().is_some_and(|view| view.ring == ring)
    }

    pub fn attempt_mut(&mut self) -> Option<&mut Attempt> {
        match &mut self.state {
            LaneState::Connecting(attempt) => Some(attempt),
            _ => None,
        }
    }

    pub fn open_ring_mut(&mut self) -> Option<&mut OpenRing> {
        match &mut self.state {
            LaneState::Open(open) => Some(open),
            _ => None,
        }
    }

    /// The worker has packets, and waits to hear of a ring or to be told to drop them.
    pub fn want(&mut self, now: Instant) {
        self.wanted_since.get_or_insert(now);
    }

    pub fn stop_wanting(&mut self) {
        self.wanted_since = None;
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted_since.is_some()
    }

    /// When the packets that wait will have waited for `peer_timeout`.
    pub fn gives_up_at(&self, peer_timeout: Duration) -> Option<Instant> {
        Some(self.wanted_since? + peer_timeout)
    }

    pub fn backoff(&self) -> &Backoff {
        &self.backoff
    }

    pub fn backoff_mut(&mut self) -> &mut Backoff {
        &mut self.backoff
    }

    /// The priority of its next attempt.
    pub fn priority(&self, peer_is_alive: bool) -> Priority {
        if self.last_attempt != LastAttempt::NoRing {
            return Priority::Working;
        }
        match (self.backoff.has_failed(), peer_is_alive) {
            (false, true) => Priority::Working,
            (false, false) => Priority::First,
            (true, true) => Priority::Recovering,
            (true, false) => Priority::Retry,
        }
    }

    pub fn ticket(&mut self, pacer: &mut Pacer) -> Ticket {
        *self.ticket.get_or_insert_with(|| pacer.new_ticket())
    }

    /// Notes that an attempt begins, and says whether it is the first since a stall.
    pub fn record_attempt(&mut self) -> bool {
        self.ticket = None;
        let follows_stall = self.last_attempt == LastAttempt::Stalled;
        if follows_stall {
            self.last_attempt = LastAttempt::Opened;
        }
        follows_stall
    }

    /// Notes that the lane has a ring. Returns true if it has had one before.
    pub fn record_ring(&mut self) -> bool {
        std::mem::replace(&mut self.has_had_ring, true)
    }

    /// Sets whether routes should avoid the peer. Returns true if the value has changed.
    pub fn set_avoided(&mut self, is_avoided: bool) -> bool {
        std::mem::replace(&mut self.is_avoided, is_avoided) != is_avoided
    }

    /// Notes that the ring can carry packets. Until then, a failure counts as a failure of the
    /// attempt.
    pub fn record_success(&mut self) {
        self.wanted_since = None;
        self.backoff.reset();
        self.last_attempt = LastAttempt::Opened;
    }

    /// Notes a failure of the ring or the attempt, which has yet to be closed.
    pub fn record_failure(&mut self, error: &PeerError, random: &mut fastrand::Rng, now: Instant) {
        self.backoff.record_failure(error, random, now);
        self.last_attempt = match (&self.state, error) {
            (LaneState::Open(_), PeerError::Stalled | PeerError::Fabric(Fault::Timeout)) => {
                LastAttempt::Stalled
            }
            (LaneState::Open(_), _) if !self.is_wanted() => LastAttempt::Opened,
            _ => LastAttempt::NoRing,
        };
    }
}
