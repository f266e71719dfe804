//! The link: its tables, its timers, and where each event goes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PeerError;
use super::discovery::Discovery;
use super::inbound::Inbounds;
use super::neighbours::Neighbour;
use super::nonces::Nonces;
use super::ping::Ping;
use super::{Action, Config, Membership, Notice, PathId, Peer, Refusals};
use crate::datapath::{Order, PeerId};
use crate::fabric::{ConnId, Event, Fault};
use crate::ring::{Progress, RingId};
use crate::routes::Routes;
use crate::throttle::Throttle;
use crate::wire::Reply;

/// How often deadlines and rings are looked at, while there are any.
const TICK: Duration = Duration::from_millis(500);
/// The same, while nothing is under way. A worker then tells when a ring has work.
const QUIET_TICK: Duration = Duration::from_secs(30);

/// A fault that recurs within this is not news.
const RECURRING: Duration = Duration::from_mins(1);

/// One link's neighbours, peers and connections.
pub struct Link {
    pub(super) config: Config,
    pub(super) up: bool,
    pub(super) membership: Membership,
    pub(super) nonces: Nonces,
    pub(super) discovery: Discovery,
    pub(super) routes: Arc<Routes>,
    pub(super) neighbours: BTreeMap<IpAddr, Neighbour>,
    pub(super) outsiders: BTreeMap<SocketAddr, (PeerError, Instant)>,
    /// How often it has said no.
    pub refusals: Refusals,
    pub(super) pings: BTreeMap<ConnId, Ping>,
    pub(super) endpoints: BTreeMap<SocketAddr, PeerId>,
    pub(super) peers: BTreeMap<PeerId, Box<Peer>>,
    pub(super) outbound: BTreeMap<ConnId, PathId>,
    /// Attempts that were given up early, and when they are closed.
    pub(super) overdue: BTreeMap<ConnId, (PathId, Instant)>,
    pub(super) inbound: Inbounds,
    /// Paths that are wanted and backing off.
    pub(super) retries: BTreeSet<(Instant, PathId)>,
    /// The source of names for peers and outbound connections.
    pub(super) serial: u64,
    pub(super) random: fastrand::Rng,
    log: Throttle<10, 5000>,
    pub(super) actions: VecDeque<Action>,
    pub(super) outbox: VecDeque<(Option<SocketAddr>, Vec<u8>)>,
    pub(super) notices: VecDeque<Notice>,
    next_tick: Option<Instant>,
}

impl Link {
    /// A link that is down and has no neighbours. The seed decides its nonces, jitter and tags,
    /// and nobody else may know it.
    pub fn new(config: Config, seed: u128) -> Self {
        let nonces = Nonces::new(seed);
        let mut random = fastrand::Rng::with_seed(nonces.at(0).check);
        Self {
            config,
            up: false,
            membership: Membership::default(),
            nonces,
            discovery: Discovery::new(random.u32(..)),
            routes: Arc::default(),
            neighbours: BTreeMap::new(),
            outsiders: BTreeMap::new(),
            refusals: Refusals::default(),
            pings: BTreeMap::new(),
            endpoints: BTreeMap::new(),
            peers: BTreeMap::new(),
            outbound: BTreeMap::new(),
            overdue: BTreeMap::new(),
            inbound: Inbounds::new(random.u32(..)),
            retries: BTreeSet::new(),
            serial: 0,
            random,
            log: Throttle::default(),
            actions: VecDeque::new(),
            outbox: VecDeque::new(),
            notices: VecDeque::new(),
            next_tick: None,
        }
    }

    /// The next thing to do.
    pub fn action(&mut self) -> Option<Action> {
        next(&mut self.actions)
    }

    /// The next thing to tell.
    pub fn notice(&mut self) -> Option<Notice> {
        next(&mut self.notices)
    }

    /// How many prefixes are routed through it.
    pub fn routes(&self) -> usize {
        self.routes.count()
    }

    /// How often it has said no.
    pub fn refusals(&self) -> Refusals {
        self.refusals
    }

    /// Whether work that a command has started has yet to be turned into actions.
    pub fn is_settling(&self) -> bool {
        false
    }

    /// The rail is about to stop: refuses every connection that has not said who it is, and ends
    /// every ping with an error.
    pub fn abandon_handshakes(&mut self, now: Instant) {
        self.refuse_strangers(now);
        while let Some(&id) = self.pings.keys().next() {
            self.end_ping(id, Err(PeerError::Abandoned), now);
        }
    }

    /// Takes new settings, for connections made from now on. A new network id ends the others.
    pub fn configure(&mut self, config: Config, now: Instant) {
        let (local, queues) = (self.config.local, self.config.queues);
        let old = std::mem::replace(&mut self.config, Config { local, queues, ..config });
        if old.network_id != config.network_id {
            self.close_all(now);
        }
    }

    /// Follows the device: it is up if it is administratively so and has carrier.
    pub fn set_up(&mut self, up: bool, now: Instant) {
        match (std::mem::replace(&mut self.up, up), up) {
            (true, false) => self.close_all(now),
            (false, true) => self.announce(now),
            _ => {}
        }
    }

    fn close_all(&mut self, now: Instant) {
        for peer in self.peers.keys().copied().collect::<Vec<_>>() {
            self.reset_paths(peer, now);
            self.close_inbound_of(peer, now);
        }
        self.forget_members(now);
        self.announce(now);
    }

    /// Takes news from the fabric, other than of its device.
    pub fn event(&mut self, event: Event, now: Instant) {
        match event {
            // To refuse a connection that is in use would destroy it out of turn.
            Event::Arrived(id) | Event::Request(id, ..) if !self.inbound.is_newcomer(id) => {}
            Event::Arrived(id) => self.arrived(id, now),
            Event::Request(id, from, request) => self.requested(id, from, &request, now),
            Event::Established(id, ..) | Event::Refused(id, _)
                if self.overdue.contains_key(&id) =>
            {
                self.answered_late(id, now);
            }
            Event::Established(id, reply, _) if self.pings.contains_key(&id) => {
                let welcome =
                    self.pings.get(&id).map(|ping| self.judge_welcome(&ping.hello, &reply));
                welcome.into_iter().for_each(|welcome| self.end_ping(id, welcome, now));
            }
            Event::Established(id, reply, circuit) => match self.outbound.get(&id) {
                Some(&path) => self.answered(path, &reply, circuit, now),
                None => self.established(id, circuit, now),
            },
            // A connection manager says no, with no reason, for a program that has just left.
            Event::Refused(id, reply) if reply.iter().all(|&byte| byte == 0) => {
                self.failed(id, Fault::Closed.into(), now);
            }
            Event::Refused(id, reply) => {
                let refusal = Reply::parse(&reply).ok().and_then(|reply| reply.0.err());
                self.failed(id, refusal.map_or(PeerError::Foreign, PeerError::Refused), now);
            }
            Event::Failed(id, fault) => self.failed(id, fault.into(), now),
            Event::Flushed(id) => self.flushed(id, now),
            Event::Carrier(_) | Event::DeviceLost => {}
        }
    }

    fn failed(&mut self, id: ConnId, fault: PeerError, now: Instant) {
        match self.outbound.get(&id) {
            Some(&path) => self.fail_path(path, fault, now),
            None if id.is_inbound() => self.close_inbound(id, now),
            None => self.end_ping(id, Err(fault), now),
        }
    }

    /// When [`Self::advance`] is due.
    pub fn deadline(&self) -> Option<Instant> {
        let retry = self.retries.first().map(|&(at, _)| at);
        [self.next_tick, retry, self.discovery.deadline()].into_iter().flatten().min()
    }

    /// Does what is due. `progress` reads a worker's ring.
    pub fn advance(&mut self, now: Instant, progress: impl Fn(usize, RingId) -> Option<Progress>) {
        while let Some(&(at, path)) = self.retries.first().filter(|&&(at, _)| at <= now) {
            self.retries.remove(&(at, path));
            self.dial(path, now);
        }
        self.advance_discovery(now);
        if self.next_tick.take_if(|at| *at <= now).is_some() {
            self.watch_outbound(now, progress);
            self.watch_inbound(now);
            self.watch_pings(now);
            // The last ring of one may have closed.
            let guests =
                self.peers.iter().filter(|(_, it)| it.permanent == 0 && it.member.is_none());
            let guests: Vec<_> = guests.map(|(&id, _)| id).collect();
            guests.into_iter().for_each(|id| self.review(id, now));
            if !(self.outbound_is_quiet() && self.inbound.is_quiet() && self.pings.is_empty()) {
                self.start_ticking(now);
            } else if self.connections() != (0, 0) {
                self.next_tick = Some(now + QUIET_TICK);
                self.order_all(|| Order::Alert);
            }
        }
    }

    /// How many connections it has, in any state: outbound, and inbound.
    pub fn connections(&self) -> (usize, usize) {
        (self.outbound.len() + self.overdue.len() + self.pings.len(), self.inbound.len())
    }

    /// Something is under way that must be watched.
    pub fn start_ticking(&mut self, now: Instant) {
        self.next_tick = Some(self.next_tick.map_or(now + TICK, |at| at.min(now + TICK)));
    }

    pub(super) fn order(&mut self, queue: usize, order: Order) {
        self.actions.push_back(Action::Order(queue, order));
    }

    pub(super) fn order_all(&mut self, order: impl Fn() -> Order) {
        (0..self.config.queues.into()).for_each(|queue| self.order(queue, order()));
    }

    /// Records a fault, and tells of it unless it is only recurring.
    pub(super) fn blame(&mut self, endpoint: SocketAddr, fault: PeerError, now: Instant) {
        let (code, words) = (fault.code(), fault.to_string());
        let before = match self.endpoints.get(&endpoint).and_then(|id| self.peers.get_mut(id)) {
            Some(peer) => peer.last_error.replace((fault, now)),
            None => self.note_outsider(endpoint, fault, now),
        };
        if before.is_none_or(|(last, at)| last.code() != code || now - at >= RECURRING) {
            if self.log.allows(now) {
                tracing::warn!(peer = %endpoint, "{words}");
            }
            self.notices.push_back(Notice::Fault(endpoint, code, words));
        }
    }

    /// Tells that a connection has opened or closed.
    pub(super) fn tell(&mut self, PathId { peer, queue }: PathId, inbound: bool, open: bool) {
        let Some(endpoint) = self.peers.get(&peer).map(|peer| peer.endpoint) else { return };
        tracing::debug!(peer = %endpoint, queue, inbound, "{}", if open { "connected" } else { "closed" });
        self.notices.push_back(Notice::Connection { endpoint, inbound, queue, open });
    }
}

/// The oldest in a queue. An empty one gives back the room that a burst took.
pub(super) fn next<T>(queue: &mut VecDeque<T>) -> Option<T> {
    if queue.is_empty() {
        queue.shrink_to(64);
    }
    queue.pop_front()
}
