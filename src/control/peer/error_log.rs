//! Records and logs the errors of peers and outsiders, and counts refusals. An *outsider* is an
//! endpoint that is not a peer.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::error::PeerError;
use crate::control::context::Context;
use crate::control::output::Notice;
use crate::util::timers::Throttle;
use crate::wire::Refusal;
pub use crate::worker::counters::Refusals;

/// The limit on outsiders whose last error is remembered, and how long it is shown.
const MAX_OUTSIDERS: usize = 256;
const OUTSIDER_LIFE: Duration = Duration::from_mins(5);
/// An error that recurs within this time is not reported again.
const RECURRING: Duration = Duration::from_mins(1);

/// The last error of a peer or an outsider.
#[derive(Debug)]
pub struct RecordedError {
    /// What went wrong.
    pub error: PeerError,
    /// When it last happened.
    pub at: Instant,
}

/// The endpoint that an error is about.
pub enum ErrorSubject<'a> {
    /// A peer's primary endpoint, and the field that holds its last error.
    Peer(SocketAddr, &'a mut Option<RecordedError>),
    /// An endpoint that is not a peer.
    Outsider(SocketAddr),
}

#[derive(Default)]
pub struct ErrorLog {
    refusals: Refusals,
    outsiders: BTreeMap<SocketAddr, RecordedError>,
    lines: Throttle<10, 5000>,
}

impl ErrorLog {
    pub fn refusals(&self) -> Refusals {
        self.refusals
    }

    pub fn count_neighbours_full(&mut self) {
        self.refusals.neighbours_full += 1;
    }

    pub fn count_peers_full(&mut self) {
        self.refusals.peers_full += 1;
    }

    /// Logs a warning about a peer, subject to a rate limit that all peers share.
    pub fn warn(&mut self, endpoint: SocketAddr, what: impl Display, now: Instant) {
        if self.lines.allows(now) {
            tracing::warn!(peer = %endpoint, "{what}");
        }
    }

    fn remember_outsider(&mut self, endpoint: SocketAddr, error: PeerError, now: Instant) {
        self.outsiders.insert(endpoint, RecordedError { error, at: now });
        if self.outsiders.len() > MAX_OUTSIDERS
            && let Some((&oldest, _)) = self.outsiders.iter().min_by_key(|(_, last)| last.at)
        {
            self.outsiders.remove(&oldest);
        }
    }

    /// Forgets the error of an endpoint that has become a peer.
    pub fn forget_outsider(&mut self, endpoint: SocketAddr) {
        self.outsiders.remove(&endpoint);
    }

    pub fn outsiders(&self, now: Instant) -> impl Iterator<Item = (SocketAddr, &RecordedError)> {
        let recent = self.outsiders.iter().filter(move |(_, last)| now - last.at < OUTSIDER_LIFE);
        recent.map(|(&endpoint, error)| (endpoint, error))
    }
}

impl Context {
    /// Stores an error as its subject's last. The error is also logged and sent to monitors, unless
    /// it is a recurrence of the previous one.
    pub fn record_error(&mut self, subject: ErrorSubject, error: PeerError) {
        let Self { errors, output, now, .. } = self;
        if let PeerError::Duplicate(..) = error {
            errors.refusals.duplicate += 1;
        }
        let (endpoint, before) = match &subject {
            ErrorSubject::Peer(endpoint, last) => (*endpoint, last.as_ref()),
            ErrorSubject::Outsider(endpoint) => (*endpoint, errors.outsiders.get(endpoint)),
        };
        if before
            .is_none_or(|last| last.error.code() != error.code() || *now - last.at >= RECURRING)
        {
            errors.warn(endpoint, &error, *now);
            output.notify(Notice::Fault(endpoint, error.code(), error.to_string()));
        }
        match subject {
            ErrorSubject::Peer(_, last) => *last = Some(RecordedError { error, at: *now }),
            ErrorSubject::Outsider(_) => errors.remember_outsider(endpoint, error, *now),
        }
    }

    /// Counts and records that this link has refused an endpoint. Temporary refusals are ignored.
    pub fn record_refusal(
        &mut self,
        subject: ErrorSubject,
        refusal: Refusal,
        their_network_id: u32,
    ) {
        let counts = &mut self.errors.refusals;
        let (count, error) = match refusal {
            Refusal::Unlisted => (&mut counts.unlisted, PeerError::Unlisted),
            Refusal::Version => (&mut counts.version, PeerError::Version),
            Refusal::NetworkId(_) => {
                (&mut counts.network_id, PeerError::NetworkId(their_network_id))
            }
            Refusal::Key => (&mut counts.key, PeerError::Key),
            Refusal::Mode => (&mut counts.mode, PeerError::Mode),
            Refusal::Encryption => (&mut counts.encrypt, PeerError::Encryption),
            Refusal::Certificate(fault) => (&mut counts.certificate, PeerError::Certificate(fault)),
            _ => return,
        };
        *count += 1;
        self.record_error(subject, error);
    }

    /// Counts and records that this link has refused an endpoint because a worker has no room for
    /// another connection.
    pub fn record_no_room(&mut self, subject: ErrorSubject) {
        self.errors.refusals.connections_full += 1;
        self.record_error(subject, PeerError::NoRoom);
    }
}
