//! A test harness: one link with very many peers, which the test simulates.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::other_end::{Line, OtherEnd, wall_clock, with_keys};
use crate::control::output::{Outgoing, SLICE};
use crate::control::{Action, Config, Link, Membership};
use crate::rail::PeerId;
use crate::rail::{ConnId, FabricEvent, FabricKind, RailId};
use crate::rail::{LaneId, RailInfo, RailState};
use crate::wire::{Datagram, DatagramBody, Goodbye, Refusal, Reply};

/// No call may do more work than a few slices.
const MOST_WORK: u64 = 6 * SLICE;

pub fn config() -> Config {
    Config {
        local: ([192, 0, 2, 1], 4755).into(),
        mode: crate::packet::Mode::Ip,
        queues: 1,
        txring: 8,
        mtu: 65520,
        network_id: 0,
        tos: 0,
        peer_timeout: Duration::from_secs(3),
        timeout_after_stall: Duration::from_secs(3),
    }
}

/// A link with one rail, on tcp.
pub fn new_link(config: Config, seed: u128) -> Link {
    let (mut link, endpoint) = (Link::new(config, seed, Instant::now()), config.local);
    let (subnet, fabric, state) = (endpoint.ip().into(), FabricKind::Tcp, RailState::Up);
    let rail = RailInfo { endpoint, subnet, fabric, is_standby: false, speed: 1, state };
    link.set_wall_clock(wall_clock(), Instant::now());
    link.set_rail(RailId::default(), Some(rail), Instant::now());
    link
}

/// The endpoint of peer `n`.
pub fn endpoint(n: u32) -> SocketAddr {
    ((0xc612_0001 + n).to_be_bytes(), 4755).into()
}

/// The number of the peer at an endpoint.
pub fn number(endpoint: SocketAddr) -> u32 {
    let IpAddr::V4(address) = endpoint.ip() else { panic!("{endpoint}") };
    address.to_bits() - 0xc612_0001
}

/// The `n`th address inside the link.
pub fn address(n: u32) -> IpAddr {
    (0x0a00_0001 + n).to_be_bytes().into()
}

/// A lane to peer `n`, if the peers were added in order.
pub fn lane(n: u32, queue: usize) -> LaneId {
    LaneId { peer: PeerId(u64::from(n) + 1), queue }
}

/// A membership that lets every peer in.
pub fn open_to_all(discover: bool, keys: &[&str]) -> Membership {
    let allow = vec!["198.18.0.0/15".parse().unwrap()];
    Membership { discover, allow, credentials: with_keys(keys), ..Membership::default() }
}

pub struct Fleet {
    pub link: Link,
    pub now: Instant,
    /// The link's output that the test has not taken yet.
    pub actions: Vec<Action>,
    pub datagrams: Vec<Outgoing>,
    /// The cursors of every ring.
    /// The destination and the request of each attempt that the link has made.
    attempts: BTreeMap<ConnId, (SocketAddr, Vec<u8>)>,
    arrivals: u64,
}

impl Fleet {
    /// A link that is up, with this many listed peers.
    pub fn new(queues: u16, listed: u32) -> Self {
        let mut fleet = Self {
            link: new_link(Config { queues, ..config() }, 1),
            now: Instant::now(),
            actions: Vec::new(),
            datagrams: Vec::new(),
            attempts: BTreeMap::new(),
            arrivals: 0,
        };
        fleet.call(|link, now| link.set_up(true, now));
        fleet.settle();
        for n in 0..listed {
            fleet.call(|link, now| {
                link.set_neighbour(address(n), Some(endpoint(n).into()), now).unwrap();
            });
            fleet.actions.clear();
        }
        fleet
    }

    /// Makes one call into the link, and checks that its work and its output are bounded.
    pub fn call(&mut self, call: impl FnOnce(&mut Link, Instant)) {
        let work_before = self.link.work();
        let output_before = self.actions.len() + self.datagrams.len();
        call(&mut self.link, self.now);
        while let Some(action) = self.link.next_action() {
            self.record(action);
        }
        self.datagrams.extend(std::iter::from_fn(|| self.link.next_datagram()));
        let notices = std::iter::from_fn(|| self.link.next_notice()).count();
        let output = (self.actions.len() + self.datagrams.len() - output_before + notices) as u64;
        let work = self.link.work() - work_before;
        assert!(work.max(output) <= MOST_WORK, "{work} visits and {output} outputs in one call");
    }

    fn record(&mut self, action: Action) {
        if let Action::Connect(id, to, request, _) = &action {
            self.attempts.insert(*id, (*to, request.clone()));
        }
        self.actions.push(action);
    }

    pub fn event(&mut self, event: FabricEvent) {
        self.call(|link, now| link.handle_event(event, now));
    }

    pub fn is_due(&self) -> bool {
        self.link.deadline().is_some_and(|at| at <= self.now)
    }

    pub fn advance(&mut self) {
        self.call(Link::advance);
    }

    /// Lets time pass, and lets the link do everything that is due.
    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(at) = self.link.deadline().filter(|&at| at <= end) {
            self.now = self.now.max(at);
            self.advance();
        }
        self.now = end;
    }

    pub fn settle(&mut self) {
        self.pass(Duration::ZERO);
        assert!(!self.link.has_pending_work());
    }

    /// Takes the actions, and counts those of one kind.
    pub fn count(&mut self, is_counted: impl Fn(&Action) -> bool) -> usize {
        self.actions.drain(..).filter(is_counted).count()
    }

    /// Takes the actions, and returns the connections that were halted.
    pub fn halted(&mut self) -> BTreeSet<ConnId> {
        let halted = |action| if let Action::Halt(id) = action { Some(id) } else { None };
        self.actions.drain(..).filter_map(halted).collect()
    }

    /// The peer accepts an attempt, and completes its handshake without credentials.
    pub fn accept(&mut self, id: ConnId) {
        self.accept_with(id, &[]);
    }

    fn accept_with(&mut self, id: ConnId, keys: &[&str]) {
        let (to, request) = self.attempts.remove(&id).unwrap();
        let mut actions = Vec::new();
        self.call(|link, now| {
            let line = Line { link, id, local: config().local, now };
            actions = OtherEnd::at(to).with(&with_keys(keys)).accept(line, &request).actions;
        });
        for action in actions {
            self.record(action);
        }
    }

    pub fn open(&mut self, lane: LaneId) {
        self.open_with(lane, &[]);
    }

    /// Opens a ring to a peer that has these keys.
    pub fn open_with(&mut self, lane: LaneId, keys: &[&str]) {
        self.call(|link, now| link.connection_wanted(lane, now));
        let Some(Action::Connect(id, ..)) = self.actions.pop() else { panic!("no connect") };
        self.accept_with(id, keys);
    }

    /// Peer `n` connects to the link, and proves the key if it has one.
    pub fn connect_from(&mut self, n: u32, key: Option<&str>) -> Result<ConnId, Refusal> {
        self.connect_with(n, key.as_slice())
    }

    /// Peer `n` connects to the link, and proves the first of its keys. Unless the keys include the
    /// one that the link proves, it is the peer that refuses the link.
    pub fn connect_with(&mut self, n: u32, keys: &[&str]) -> Result<ConnId, Refusal> {
        self.connect(&OtherEnd::at(endpoint(n)).with(&with_keys(keys)))
    }

    pub fn connect(&mut self, other: &OtherEnd) -> Result<ConnId, Refusal> {
        let id = self.request(other);
        let reply = self.reply_to(id).expect("a reply");
        Reply::parse(&reply).unwrap().0?;
        self.greet(other, id, &reply).map(|()| id)
    }

    /// Makes a request, and does not begin its handshake.
    pub fn request(&mut self, other: &OtherEnd) -> ConnId {
        self.arrivals += 1;
        let id = ConnId::inbound(self.arrivals);
        self.event(FabricEvent::Request(id, other.endpoint.ip(), other.request()));
        id
    }

    /// The reply with which the link has accepted or rejected a request.
    pub fn reply_to(&self, request: ConnId) -> Option<Vec<u8>> {
        self.actions.iter().rev().find_map(|action| match action {
            Action::Accept(id, reply, _) | Action::Reject(id, reply) if *id == request => {
                Some(reply.clone())
            }
            _ => None,
        })
    }

    /// Makes the handshake of a request that the link has accepted.
    pub fn greet(&mut self, other: &OtherEnd, id: ConnId, reply: &[u8]) -> Result<(), Refusal> {
        let mut outcome = None;
        self.call(|link, now| {
            outcome = Some(other.greet(Line { link, id, local: config().local, now }, reply));
        });
        let outcome = outcome.unwrap();
        for action in outcome.actions {
            self.record(action);
        }
        match outcome.greeted {
            Ok(_) => Ok(()),
            Err(Goodbye::Refused(refusal)) => Err(refusal),
            Err(goodbye) => panic!("{goodbye}"),
        }
    }

    /// Peer `n` replies to one of the link's discovery requests, and claims these addresses.
    pub fn answer(&mut self, n: u32, request: &[u8], addresses: Vec<IpAddr>) {
        let request = Datagram::parse(request).unwrap();
        let answer = Datagram { edition: 0, payload: DatagramBody::Have(addresses), ..request };
        self.call(|link, now| {
            link.handle_datagram(endpoint(n), config().local, &answer.emit(endpoint(n), None), now);
        });
    }
}
