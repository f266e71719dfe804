//! The quotas for inbound connections that are not authenticated yet, and the queue of the requests
//! that wait for a place.
//!
//! A stranger gets a QP and costs a signature before it can be refused. So only a few handshakes run
//! at once, and the endpoints of known peers have a quota that strangers cannot use up.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use crate::rail::ConnId;
use crate::util::timers::Throttle;
use crate::wire::Hello;

/// The most handshakes at once from one source, from all known peers, and from all unknown sources.
const MAX_PER_SOURCE: usize = 8;
const MAX_KNOWN: usize = 128;
const MAX_UNKNOWN: usize = 32;
/// The most requests that wait. One more displaces the last in the queue.
const MAX_WAITING: usize = 1024;

/// Whose quota a connection counts against.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// An endpoint of a peer.
    Peer(SocketAddr),
    /// Any other sender. It chooses its own port number, so only its address counts.
    Unknown(IpAddr),
}

impl Source {
    fn is_unknown(self) -> bool {
        matches!(self, Self::Unknown(_))
    }
}

/// A connection request that has passed the early checks.
pub struct ConnectionRequest {
    pub id: ConnId,
    /// The sender's address, with the port number in its request.
    pub from: SocketAddr,
    pub source: Source,
    pub hello: Hello,
    /// The request as it was received.
    pub bytes: Vec<u8>,
}

/// A request's place in the queue. Known peers go first. Each source's first request then goes before
/// any source's second, so a flood from a few addresses does not delay a newcomer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    is_unknown: bool,
    /// How many connections the source already had.
    rank: usize,
    serial: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Load {
    waiting: usize,
    running: usize,
}

#[derive(Default)]
pub struct HandshakeQuota {
    waiting: BTreeMap<Position, ConnectionRequest>,
    positions: BTreeMap<ConnId, Position>,
    last_serial: u64,
    /// The connections that have a QP and are not authenticated, including those that are closing.
    running: BTreeMap<ConnId, Source>,
    running_unknown: usize,
    loads: BTreeMap<Source, Load>,
    /// Limits the CPU time that unknown sources can make the control thread spend on TLS.
    rate: Throttle<256, 2>,
    /// When a waiting request may be able to start.
    retry_at: Option<Instant>,
}

impl HandshakeQuota {
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_waiting(&self, id: ConnId) -> bool {
        self.positions.contains_key(&id)
    }

    /// Every connection that is waiting or is not authenticated. The quotas bound their number.
    pub fn connections(&self) -> impl Iterator<Item = ConnId> {
        self.positions.keys().chain(self.running.keys()).copied()
    }

    /// Adds a request to the queue. If the queue is then too long, returns the request to refuse.
    pub fn enqueue(&mut self, request: ConnectionRequest, now: Instant) -> Option<ConnId> {
        let load = self.loads.entry(request.source).or_default();
        self.last_serial += 1;
        let position = Position {
            is_unknown: request.source.is_unknown(),
            rank: load.waiting + load.running,
            serial: self.last_serial,
        };
        load.waiting += 1;
        self.positions.insert(request.id, position);
        self.waiting.insert(position, request);
        self.retry_at = Some(now);
        let (_, last) = self.waiting.last_key_value()?;
        (self.waiting.len() > MAX_WAITING).then_some(last.id)
    }

    /// Takes the first request that may start, and counts it as running. `room` says how many
    /// connections the request's receive queue can hold, or is `None` if that queue is full.
    pub fn start_next(
        &mut self,
        room: impl Fn(&ConnectionRequest) -> Option<usize>,
        now: Instant,
    ) -> Option<ConnectionRequest> {
        self.retry_at.filter(|&at| at <= now)?;
        let is_throttled = self.rate.next_allowed().is_some_and(|at| at > now);
        let running_known = self.running.len() - self.running_unknown;
        let may_start = |request: &&ConnectionRequest| {
            let running = self.loads.get(&request.source).map_or(0, |load| load.running);
            running < MAX_PER_SOURCE
                && room(request).is_some_and(|capacity| match request.source {
                    Source::Peer(_) => running_known < MAX_KNOWN,
                    Source::Unknown(_) => {
                        self.running_unknown < (capacity / 8).clamp(1, MAX_UNKNOWN)
                            && !(is_throttled && request.hello.uses_tls)
                    }
                })
        };
        let mut ready = self.waiting.iter().filter(|(_, request)| may_start(request));
        let Some((&first, &ConnectionRequest { source, .. })) = ready.next() else {
            let is_held_back = is_throttled && !self.waiting.is_empty();
            self.retry_at = self.rate.next_allowed().filter(|_| is_held_back);
            return None;
        };
        // A source's turn goes to its newest request. The sender may have given up the older ones, and
        // each of those would hold a place until its deadline, while the next grew stale too.
        let of_source = ready.filter(|(_, request)| request.source == source).map(|(&at, _)| at);
        let newest = of_source.chain([first]).max_by_key(|position| position.serial)?;
        let request = self.dequeue(self.waiting.get(&newest)?.id)?;
        if let Some(passed) = self.waiting.remove(&first) {
            let position = Position { rank: newest.rank, ..first };
            self.positions.insert(passed.id, position);
            self.waiting.insert(position, passed);
        }
        if request.source.is_unknown() {
            self.running_unknown += 1;
            if request.hello.uses_tls {
                self.rate.allows(now);
            }
        }
        self.loads.entry(request.source).or_default().running += 1;
        self.running.insert(request.id, request.source);
        Some(request)
    }

    fn dequeue(&mut self, id: ConnId) -> Option<ConnectionRequest> {
        let request = self.waiting.remove(&self.positions.remove(&id)?)?;
        self.change_load(request.source, |load| load.waiting -= 1);
        Some(request)
    }

    /// Frees the place of a connection that is authenticated, refused or destroyed. The end of any
    /// connection may also have made room in a receive queue.
    pub fn release(&mut self, id: ConnId, now: Instant) {
        self.dequeue(id);
        if let Some(source) = self.running.remove(&id) {
            self.running_unknown -= usize::from(source.is_unknown());
            self.change_load(source, |load| load.running -= 1);
        }
        self.retry_at = (!self.waiting.is_empty()).then_some(now);
    }

    fn change_load(&mut self, source: Source, change: impl FnOnce(&mut Load)) {
        if let Some(load) = self.loads.get_mut(&source) {
            change(load);
            if *load == Load::default() {
                self.loads.remove(&source);
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.retry_at
    }
}
