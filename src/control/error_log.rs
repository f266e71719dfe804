//! The record of what went wrong with peers and outsiders, and the counts of refusals.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::action::Notice;
use super::outbox::Outbox;
use super::peer_error::PeerError;
use crate::util::throttle::Throttle;
use crate::wire::Refusal;

/// The most endpoints that are remembered for a refusal, and for how long.
const MAX_OUTSIDERS: usize = 256;
const OUTSIDER_LIFE: Duration = Duration::from_mins(5);
/// An error that recurs within this is not reported again.
const RECURRING: Duration = Duration::from_mins(1);

/// How often the link has said no, to a handshake, a datagram or an address, by reason.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
#[expect(missing_docs, reason = "the command reference has them")]
pub struct Refusals {
    pub unlisted: u64,
    pub version: u64,
    pub network_id: u64,
    pub key: u64,
    pub mode: u64,
    pub encrypt: u64,
    pub duplicate: u64,
    pub neighbours_full: u64,
    pub peers_full: u64,
    pub connections_full: u64,
}

/// Whom an error is about.
pub enum Subject<'a> {
    /// A peer's endpoint, and its last error.
    Peer(SocketAddr, &'a mut Option<(PeerError, Instant)>),
    /// An endpoint that is not a peer.
    Outsider(SocketAddr),
}

#[derive(Default)]
pub struct ErrorLog {
    refusals: Refusals,
    outsiders: BTreeMap<SocketAddr, (PeerError, Instant)>,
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

    /// Keeps an error as its subject's last, and reports it unless it is only recurring.
    pub fn record(
        &mut self,
        subject: Subject,
        error: PeerError,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        if let PeerError::Duplicate(..) = error {
            self.refusals.duplicate += 1;
        }
        let (endpoint, before) = match &subject {
            Subject::Peer(endpoint, last) => (*endpoint, last.as_ref()),
            Subject::Outsider(endpoint) => (*endpoint, self.outsiders.get(endpoint)),
        };
        if before.is_none_or(|(last, at)| last.code() != error.code() || now - *at >= RECURRING) {
            self.warn(endpoint, &error, now);
            outbox.notify(Notice::Fault(endpoint, error.code(), error.to_string()));
        }
        match subject {
            Subject::Peer(_, last) => *last = Some((error, now)),
            Subject::Outsider(_) => self.remember_outsider(endpoint, error, now),
        }
    }

    /// Logs something about a peer, unless there have been too many such lines.
    pub fn warn(&mut self, endpoint: SocketAddr, what: impl Display, now: Instant) {
        if self.lines.allows(now) {
            tracing::warn!(peer = %endpoint, "{what}");
        }
    }

    /// Counts and records that we have refused an endpoint, if the reason is a lasting one.
    pub fn record_refusal(
        &mut self,
        subject: Subject,
        refusal: Refusal,
        their_network_id: u32,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        let counts = &mut self.refusals;
        let (count, error) = match refusal {
            Refusal::Unlisted => (&mut counts.unlisted, PeerError::Unlisted),
            Refusal::Version => (&mut counts.version, PeerError::Version),
            Refusal::NetworkId(_) => {
                (&mut counts.network_id, PeerError::NetworkId(their_network_id))
            }
            Refusal::Key => (&mut counts.key, PeerError::Key),
            Refusal::Mode => (&mut counts.mode, PeerError::Mode),
            Refusal::Encryption => (&mut counts.encrypt, PeerError::Encryption),
            _ => return,
        };
        *count += 1;
        self.record(subject, error, outbox, now);
    }

    /// Counts and records that we have refused an endpoint, as its worker has no room for it.
    pub fn record_no_room(&mut self, subject: Subject, outbox: &mut Outbox, now: Instant) {
        self.refusals.connections_full += 1;
        self.record(subject, PeerError::NoRoom, outbox, now);
    }

    fn remember_outsider(&mut self, endpoint: SocketAddr, error: PeerError, now: Instant) {
        self.outsiders.insert(endpoint, (error, now));
        if self.outsiders.len() > MAX_OUTSIDERS
            && let Some((&oldest, _)) = self.outsiders.iter().min_by_key(|(_, (_, at))| *at)
        {
            self.outsiders.remove(&oldest);
        }
    }

    /// The endpoint has become a peer.
    pub fn forget_outsider(&mut self, endpoint: SocketAddr) {
        self.outsiders.remove(&endpoint);
    }

    pub fn outsiders(
        &self,
        now: Instant,
    ) -> impl Iterator<Item = (SocketAddr, &(PeerError, Instant))> {
        let recent = self.outsiders.iter().filter(move |(_, (_, at))| now - *at < OUTSIDER_LIFE);
        recent.map(|(&endpoint, error)| (endpoint, error))
    }
}
