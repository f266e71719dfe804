//! A test harness: one link with very many peers, which the test simulates.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use crate::control::output::{Outgoing, SLICE};
use crate::control::{Action, Config, Link, Membership};
use crate::rail::PeerId;
use crate::rail::{ConnId, FabricEvent, FabricKind, RailId};
use crate::rail::{LaneId, RailInfo, RailState};
use crate::ring::{self, Progress, RingId};
use crate::wire::{
    Datagram, DatagramBody, Greeted, Greeting, Hello, Key, Refusal, Reply, Tag, VERSION, Welcome,
};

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
    link.set_rail(RailId::default(), Some(rail), Instant::now());
    link
}

/// The greeting of a peer that names no rails.
pub fn greeting() -> Greeted {
    Greeted { greeting: Greeting::new(1, 1), ends: Vec::new(), credit: None, is_encrypted: false }
}

pub fn welcome() -> Vec<u8> {
    Reply(Ok(Welcome { version: VERSION, tag: Tag(1), mtu: 1500, mac: [0; 16] })).emit()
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
pub fn open_to_all(discover: bool, keys: &[Key]) -> Membership {
    let allow = vec!["198.18.0.0/15".parse().unwrap()];
    Membership {
        discover,
        allow,
        keys: keys.iter().copied().map(Some).collect(),
        seeds: Vec::new(),
        ..Membership::default()
    }
}

pub struct Fleet {
    pub link: Link,
    pub now: Instant,
    /// The link's output that the test has not taken yet.
    pub actions: Vec<Action>,
    pub datagrams: Vec<Outgoing>,
    /// The cursors of every ring.
    pub progress: Progress,
    ring: RingId,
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
            progress: Progress::default(),
            ring: ring::table::<(), ()>(1).0.open((), 2).unwrap(),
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
        self.actions.extend(std::iter::from_fn(|| self.link.next_action()));
        self.datagrams.extend(std::iter::from_fn(|| self.link.next_datagram()));
        let notices = std::iter::from_fn(|| self.link.next_notice()).count();
        let output = (self.actions.len() + self.datagrams.len() - output_before + notices) as u64;
        let work = self.link.work() - work_before;
        assert!(work.max(output) <= MOST_WORK, "{work} visits and {output} outputs in one call");
    }

    pub fn event(&mut self, event: FabricEvent) {
        self.call(|link, now| link.handle_event(event, now));
    }

    pub fn is_due(&self) -> bool {
        self.link.deadline().is_some_and(|at| at <= self.now)
    }

    pub fn advance(&mut self) {
        let progress = self.progress;
        let rings_read = std::cell::Cell::new(0);
        self.call(|link, now| {
            link.advance(now, |_, _| {
                rings_read.set(rings_read.get() + 1);
                Some(progress)
            });
        });
        assert!(rings_read.get() <= SLICE);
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

    /// The peer accepts an attempt, which gets its ring.
    pub fn accept(&mut self, id: ConnId) {
        self.event(FabricEvent::Established(id, welcome(), None));
        let Some(Action::Open(_, lane, _)) = self.actions.pop() else { panic!("not opened") };
        let ring = self.ring;
        self.call(|link, now| link.ring_opened(lane, Some(ring), now));
        self.call(|link, now| link.outbound_greeted(lane, ring, &greeting(), now));
    }

    pub fn open(&mut self, lane: LaneId) {
        self.call(|link, now| link.connection_wanted(lane, now));
        let Some(Action::Connect(id, ..)) = self.actions.pop() else { panic!("no connect") };
        self.accept(id);
    }

    /// Peer `n` connects to the link, and answers its challenge if there is a key.
    pub fn connect_from(&mut self, n: u32, key: Option<Key>) -> Result<ConnId, Refusal> {
        let mut hello = Hello::new(4755, 0, 1500, 0);
        hello.proof.salt = key.is_some().into();
        let id = match (self.request(n, &hello), key) {
            (Err(Refusal::Challenge(nonce)), Some(key)) => {
                self.request(n, &hello.signed(&key, [endpoint(n), config().local], nonce))
            }
            (outcome, _) => outcome,
        }?;
        self.event(FabricEvent::Established(id, Vec::new(), None));
        Ok(id)
    }

    fn request(&mut self, n: u32, hello: &Hello) -> Result<ConnId, Refusal> {
        self.arrivals += 1;
        let id = ConnId::inbound(self.arrivals);
        self.event(FabricEvent::Request(id, endpoint(n).ip(), hello.emit()));
        let Some(Action::Accept(_, reply, _) | Action::Reject(_, reply)) = self.actions.pop()
        else {
            panic!("no reply")
        };
        Reply::parse(&reply).unwrap().0.map(|_| id)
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
