//! A lane is one worker's way to one peer. This is the state of the lane, and what is
//! remembered from its earlier connections.

use std::time::{Duration, Instant};

use super::connection::{Connection, ConnectionState, OpenRing, RingView};
use super::pacing::{Pacer, Priority, QueuePosition, Ticket};
use super::reconnect::Backoff;
use crate::control::paths::Path;
use crate::control::peer::PeerError;
use crate::rail::Fault;
use crate::ring::RingId;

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
    /// The lane has a connection, which is being opened or is open.
    Connected(Box<Connection>),
}

pub struct Queued {
    pub place: QueuePosition,
    pub since: Instant,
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

    pub fn connection(&self) -> Option<&Connection> {
        if let LaneState::Connected(connection) = &self.state { Some(connection) } else { None }
    }

    pub fn connection_mut(&mut self) -> Option<&mut Connection> {
        if let LaneState::Connected(connection) = &mut self.state { Some(connection) } else { None }
    }

    /// The lane's connection, if it is not open yet.
    pub fn attempt_mut(&mut self) -> Option<&mut Connection> {
        self.connection_mut().filter(|it| !matches!(it.state, ConnectionState::Open(_)))
    }

    pub fn open_ring(&self) -> Option<&OpenRing> {
        if let ConnectionState::Open(open) = &self.connection()?.state { Some(open) } else { None }
    }

    pub fn open_ring_mut(&mut self) -> Option<&mut OpenRing> {
        match &mut self.connection_mut()?.state {
            ConnectionState::Open(open) => Some(open),
            _ => None,
        }
    }

    pub fn ring(&self) -> Option<RingView> {
        Some(self.open_ring()?.view)
    }

    /// The path of the lane's connection.
    pub fn path(&self) -> Option<Path> {
        Some(self.connection()?.path)
    }

    pub fn has_ring(&self, ring: RingId) -> bool {
        self.ring().is_some_and(|view| view.ring == ring)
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
        let is_silence = matches!(error, PeerError::Stalled | PeerError::Fabric(Fault::Timeout));
        self.last_attempt = match self.connection().map(|connection| &connection.state) {
            Some(ConnectionState::Handshaking(..) | ConnectionState::Open(_)) if is_silence => {
                LastAttempt::Stalled
            }
            Some(ConnectionState::Open(_)) => LastAttempt::Opened,
            _ => LastAttempt::NoRing,
        };
    }
}
