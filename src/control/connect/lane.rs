//! A lane is one worker's way to one peer. This is the state of the lane: its connections, of which it
//! has at most one on each path, and what is remembered from earlier ones.

use std::time::{Duration, Instant};

use super::connection::{Connection, ConnectionState, OpenRing};
use super::pacing::{Pacer, Priority, QueuePosition, Ticket};
use super::reconnect::Backoff;
use crate::control::paths::Path;
use crate::control::peer::PeerError;
use crate::rail::{ConnId, Fault};

/// What keeps a lane that has no connection from starting one.
#[derive(Default)]
pub enum Wait {
    #[default]
    Nothing,
    BackingOff,
    /// It waits for the pacer to give it its turn. This is boxed, since most lanes wait for nothing.
    Queued(Box<Queued>),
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
    connections: Vec<Connection>,
    wait: Wait,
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
    pub fn wait(&self) -> &Wait {
        &self.wait
    }

    /// Starts another wait, and returns the one before.
    pub fn set_wait(&mut self, wait: Wait) -> Wait {
        std::mem::replace(&mut self.wait, wait)
    }

    /// The connections, whether they are open or being opened.
    pub fn connections(&self) -> &[Connection] {
        &self.connections
    }

    pub fn connections_mut(&mut self) -> &mut [Connection] {
        &mut self.connections
    }

    pub fn connection(&mut self, id: ConnId) -> Option<&mut Connection> {
        self.connections.iter_mut().find(|connection| connection.id == id)
    }

    pub fn add(&mut self, connection: Connection) {
        self.connections.reserve_exact(1);
        self.connections.push(connection);
    }

    pub fn remove(&mut self, id: ConnId) -> Option<Connection> {
        let removed = self.connections.extract_if(.., |connection| connection.id == id).last();
        self.connections.shrink_to_fit();
        removed
    }

    /// The connections that are not open yet.
    pub fn attempts(&self) -> impl Iterator<Item = &Connection> {
        self.connections.iter().filter(|connection| connection.open_ring().is_none())
    }

    /// The open rings, each with its path.
    pub fn rings(&self) -> impl Iterator<Item = (Path, &OpenRing)> {
        self.connections.iter().filter_map(|it| Some((it.path, it.open_ring()?)))
    }

    pub fn has_ring(&self) -> bool {
        self.rings().next().is_some()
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

    pub fn wanted_since(&self) -> Option<Instant> {
        self.wanted_since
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

    /// Notes a failure of the lane's last connection, which has yet to be closed.
    pub fn record_failure(&mut self, error: &PeerError, random: &mut fastrand::Rng, now: Instant) {
        self.backoff.record_failure(error, random, now);
        let is_silence = matches!(error, PeerError::Stalled | PeerError::Fabric(Fault::Timeout));
        self.last_attempt = match self.connections.first().map(|connection| &connection.state) {
            Some(ConnectionState::Handshaking(..) | ConnectionState::Open(_)) if is_silence => {
                LastAttempt::Stalled
            }
            Some(ConnectionState::Open(_)) => LastAttempt::Opened,
            _ => LastAttempt::NoRing,
        };
    }
}
