//! The link: its tables, its timers, and where each event goes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::inbound::Inbounds;
use super::throttle::Throttle;
use super::{Action, Config, PathId, Peer};
use crate::datapath::{Order, PeerId};
use crate::fabric::{ConnId, Event, Fault};
use crate::ring::{Progress, RingId};
use crate::wire::Reply;

/// How often deadlines and rings are looked at, while there are any.
const TICK: Duration = Duration::from_millis(500);
/// The same, while nothing is under way. A worker then tells when a ring has work.
const QUIET_TICK: Duration = Duration::from_secs(30);

/// One link's neighbours, peers and connections.
pub struct Link {
    pub(super) config: Config,
    pub(super) up: bool,
    pub(super) neighbours: BTreeMap<IpAddr, PeerId>,
    pub(super) endpoints: BTreeMap<SocketAddr, PeerId>,
    pub(super) peers: BTreeMap<PeerId, Peer>,
    pub(super) outbound: BTreeMap<ConnId, PathId>,
    /// Attempts that were given up early, and when they are closed.
    pub(super) overdue: BTreeMap<ConnId, (PathId, Instant)>,
    pub(super) inbound: Inbounds,
    /// Paths that are wanted and backing off.
    pub(super) retries: BTreeSet<(Instant, PathId)>,
    /// The source of names for peers and outbound connections.
    pub(super) serial: u64,
    pub(super) random: fastrand::Rng,
    pub(super) log: Throttle,
    pub(super) actions: VecDeque<Action>,
    next_tick: Option<Instant>,
}

impl Link {
    /// A link that is down and has no neighbours. The seed decides its jitter and its tags.
    pub fn new(config: Config, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            config,
            up: false,
            neighbours: BTreeMap::new(),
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
            next_tick: None,
        }
    }

    /// The next thing to do.
    pub fn action(&mut self) -> Option<Action> {
        self.actions.pop_front()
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
        if std::mem::replace(&mut self.up, up) && !up {
            self.close_all(now);
        }
    }

    fn close_all(&mut self, now: Instant) {
        for peer in self.peers.keys().copied().collect::<Vec<_>>() {
            self.reset_paths(peer, now);
            self.close_inbound_of(peer, now);
        }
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
            Event::Established(id, reply, circuit) => match self.outbound.get(&id) {
                Some(&path) => self.answered(path, &reply, circuit, now),
                None => self.established(id, circuit, now),
            },
            // A connection manager says no, with no reason, for a program that has just left.
            Event::Refused(id, reply) if reply.iter().all(|&byte| byte == 0) => {
                self.failed(id, Fault::Closed, now);
            }
            Event::Refused(id, reply) => {
                let refusal = Reply::parse(&reply).ok().and_then(|reply| reply.0.err());
                self.failed(id, refusal.map_or(Fault::Foreign, Fault::Refused), now);
            }
            Event::Failed(id, fault) => self.failed(id, fault, now),
            Event::Flushed(id) => self.flushed(id),
            Event::Carrier(_) | Event::DeviceLost => {}
        }
    }

    fn failed(&mut self, id: ConnId, fault: Fault, now: Instant) {
        match self.outbound.get(&id) {
            Some(&path) => self.fail_path(path, fault, now),
            None => self.close_inbound(id, now),
        }
    }

    /// When [`Self::advance`] is due.
    pub fn deadline(&self) -> Option<Instant> {
        [self.next_tick, self.retries.first().map(|&(at, _)| at)].into_iter().flatten().min()
    }

    /// Does what is due. `progress` reads a worker's ring.
    pub fn advance(&mut self, now: Instant, progress: impl Fn(usize, RingId) -> Option<Progress>) {
        while let Some(&(at, path)) = self.retries.first().filter(|&&(at, _)| at <= now) {
            self.retries.remove(&(at, path));
            self.dial(path, now);
        }
        if self.next_tick.take_if(|at| *at <= now).is_some() {
            self.watch_outbound(now, progress);
            self.watch_inbound(now);
            if !(self.outbound_is_quiet() && self.inbound.is_quiet()) {
                self.start_ticking(now);
            } else if self.connections() != (0, 0) {
                self.next_tick = Some(now + QUIET_TICK);
                self.order_all(|| Order::Alert);
            }
        }
    }

    /// How many connections it has, in any state: outbound, and inbound.
    pub fn connections(&self) -> (usize, usize) {
        (self.outbound.len() + self.overdue.len(), self.inbound.len())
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

    /// Records a fault, and logs it unless the peer had the same one last.
    pub(super) fn blame(&mut self, peer: PeerId, fault: Fault, now: Instant) {
        let Some(peer) = self.peers.get_mut(&peer) else { return };
        let repeated =
            peer.last_error.as_ref().is_some_and(|(last, _)| last.code() == fault.code());
        let failing = peer.paths.iter().any(|path| path.failures > 0);
        if !(repeated && failing) && self.log.allows(now) {
            tracing::warn!(peer = %peer.endpoint, "{fault}");
        }
        peer.last_error = Some((fault, now));
    }
}
