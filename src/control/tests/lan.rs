//! A test harness: a few links whose datagrams and connections are carried by function calls.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fleet::{config, new_link};
use super::other_end::wall_clock;
use crate::control::{Action, Config, Link, Membership, Outgoing};
use crate::packet::routing::{Route, RouteTarget, Routes};
use crate::rail::{ConnId, FabricEvent, Fault, LaneId};
use crate::ring::{self, RingId};
use crate::wire::Credentials;
use crate::worker::{Answer, Order};

pub fn endpoint(n: usize) -> SocketAddr {
    ([192, 0, 2, u8::try_from(n + 1).unwrap()], 4755).into()
}

pub fn inner(n: usize) -> IpAddr {
    [10, 9, 0, u8::try_from(n + 1).unwrap()].into()
}

/// A membership with discovery that allows the whole subnet.
pub fn member(credentials: Credentials) -> Membership {
    let allow = vec!["192.0.2.0/24".parse().unwrap()];
    Membership { discover: true, allow, credentials, ..Membership::default() }
}

/// One end of a connection: the number of a link, and that link's id for the connection.
#[derive(Clone, Copy, PartialEq, Eq)]
struct End(usize, ConnId);

struct Connection {
    sender: End,
    receiver: End,
    ring: Option<RingId>,
}

pub struct Lan {
    pub links: Vec<Link>,
    pub now: Instant,
    /// A link whose datagrams and requests are lost in both directions.
    pub silent: Option<usize>,
    /// Whether every request for a connection is lost.
    pub loses_requests: bool,
    /// A link whose wall clock stands still.
    pub stopped_clock: Option<usize>,
    /// Every datagram so far, with its sender.
    pub recorded: Vec<(usize, Vec<u8>)>,
    /// For each link, the orders that have nothing to do with carrying connections.
    pub orders: Vec<Vec<Order>>,
    start: Instant,
    connections: Vec<Connection>,
    unused_rings: Vec<RingId>,
}

impl Lan {
    pub fn new(memberships: &[Membership]) -> Self {
        let mut lan = Self::before_any_traffic(memberships);
        lan.pass(0);
        lan
    }

    /// Link `n` has the endpoint and the inner address with that number.
    pub fn before_any_traffic(memberships: &[Membership]) -> Self {
        let (rings, _) = ring::table::<(), ()>(500);
        let start = Instant::now();
        let mut lan = Self {
            links: Vec::new(),
            now: start,
            start,
            stopped_clock: None,
            silent: None,
            loses_requests: false,
            recorded: Vec::new(),
            orders: Vec::new(),
            connections: Vec::new(),
            unused_rings: (0..500).map(|_| rings.open((), 2).unwrap()).collect(),
        };
        for (n, membership) in memberships.iter().enumerate() {
            let mut link = new_link(Config { local: endpoint(n), ..config() }, n as u128);
            link.set_wall_clock(wall_clock(), lan.now);
            link.set_membership(membership.clone(), lan.now);
            link.set_up(true, lan.now);
            lan.links.push(link);
            lan.orders.push(Vec::new());
            lan.give(n, &[inner(n)]);
        }
        lan
    }

    /// Replaces the addresses of a link.
    pub fn give(&mut self, n: usize, addresses: &[IpAddr]) {
        let own = |&it: &IpAddr| Route {
            prefix: it.into(),
            policy: None,
            metric: 0,
            way: RouteTarget::Local,
        };
        self.links[n]
            .set_routes(Arc::new(Routes::new(addresses.iter().map(own).collect())), self.now);
    }

    /// Where link 0 sends packets for an address.
    pub fn holder(&self, address: IpAddr) -> Option<SocketAddr> {
        self.links[0].neighbour(address, self.now)?.lladdr
    }

    /// Gives one link a packet for another, which it lists. Returns whether the packet is sent.
    pub fn connect(&mut self, from: usize, to: usize) -> bool {
        let link = &mut self.links[from];
        link.set_neighbour(inner(to), Some(endpoint(to).into()), self.now).unwrap();
        let peer = link.peer_known_as(endpoint(to)).unwrap();
        link.connection_wanted(LaneId { peer, queue: 0 }, self.now);
        self.orders[from].clear();
        self.pass(0);
        self.orders[from].iter().any(|it| matches!(it, Order::Connected(..)))
    }

    pub fn pass(&mut self, seconds: u64) {
        for tenth in 0..=seconds * 10 {
            self.now += Duration::from_millis(if tenth == 0 { 0 } else { 100 });
            for (n, link) in self.links.iter_mut().enumerate() {
                let is_stopped = self.stopped_clock == Some(n);
                let elapsed = if is_stopped { Duration::ZERO } else { self.now - self.start };
                link.set_wall_clock(wall_clock() + elapsed, self.now);
            }
            while (0..self.links.len()).any(|n| self.step(n)) {}
        }
    }

    /// Does one thing for a link. Returns false if there is nothing to do.
    fn step(&mut self, n: usize) -> bool {
        let link = &mut self.links[n];
        if let Some(action) = link.next_action() {
            self.carry_out(n, action);
        } else if let Some(datagram) = link.next_datagram() {
            self.deliver(n, datagram);
        } else if link.deadline().is_some_and(|at| at <= self.now) {
            link.advance(self.now);
        } else {
            return false;
        }
        true
    }

    fn joins(&self, one: usize, other: usize) -> bool {
        ![Some(one), Some(other)].contains(&self.silent)
    }

    fn deliver(&mut self, from: usize, Outgoing { to, bytes, .. }: Outgoing) {
        for n in 0..self.links.len() {
            if to.is_none_or(|to| to == endpoint(n)) && self.joins(from, n) {
                self.links[n].handle_datagram(endpoint(from), endpoint(n), &bytes, self.now);
            }
        }
        self.recorded.push((from, bytes));
    }

    fn other_end(&self, end: End) -> Option<End> {
        let found = self.connections.iter().find(|it| it.sender == end || it.receiver == end)?;
        Some(if found.sender == end { found.receiver } else { found.sender })
    }

    fn with_ring(&self, ring: RingId) -> (End, End) {
        let found = self.connections.iter().find(|it| it.ring == Some(ring)).unwrap();
        (found.sender, found.receiver)
    }

    fn event(&mut self, end: Option<End>, event: impl FnOnce(ConnId) -> FabricEvent) {
        if let Some(End(n, id)) = end {
            self.links[n].handle_event(event(id), self.now);
        }
    }

    fn close(&mut self, end: Option<End>) {
        self.event(end, |id| FabricEvent::Failed(id, Fault::Closed));
    }

    fn request(&mut self, sender: End, to: SocketAddr, request: Vec<u8>) {
        let target = (0..self.links.len()).find(|&n| endpoint(n) == to);
        if let Some(n) = target.filter(|&n| self.joins(sender.0, n) && !self.loses_requests) {
            let receiver = End(n, ConnId::inbound(self.connections.len() as u64));
            self.connections.push(Connection { sender, receiver, ring: None });
            let from = endpoint(sender.0).ip();
            self.event(Some(receiver), |id| FabricEvent::Request(id, from, request));
        }
    }

    /// Does what the engine and the fabric would do.
    fn carry_out(&mut self, n: usize, action: Action) {
        match action {
            Action::Connect(id, to, request, _) => self.request(End(n, id), to, request),
            Action::Accept(id, reply, _) => {
                let sender = self.other_end(End(n, id));
                self.event(sender, |id| FabricEvent::Established(id, reply, None));
                self.event(Some(End(n, id)), |id| FabricEvent::Established(id, Vec::new(), None));
            }
            Action::Reject(id, reply) => {
                self.event(self.other_end(End(n, id)), |id| FabricEvent::Refused(id, reply));
            }
            Action::Open(id, ..) => {
                let ring = self.unused_rings.pop();
                self.connections.iter_mut().find(|it| it.sender == End(n, id)).unwrap().ring = ring;
                self.links[n].ring_opened(id, ring, self.now);
            }
            Action::Kill(_, ring) => self.close(Some(self.with_ring(ring).1)),
            Action::Halt(id) => {
                self.event(Some(End(n, id)), FabricEvent::Flushed);
                self.close(self.other_end(End(n, id)));
            }
            Action::Destroy(id) => {
                self.links[n].connection_destroyed(id, self.now);
                if !id.is_inbound() {
                    self.close(self.other_end(End(n, id)));
                }
            }
            Action::Order(_, order) => self.obey(n, order),
        }
    }

    fn send_flight(&mut self, from: End, flight: &[u8]) {
        let End(n, id) = self.other_end(from).unwrap();
        self.links[n].flight_received(id, flight, self.now);
    }

    /// Does what a worker would do.
    fn obey(&mut self, n: usize, order: Order) {
        let now = self.now;
        match order {
            Order::StartHandshake(new) => self.send_flight(End(n, new.connection), &new.flight),
            Order::SendFlight(ring, flight) => self.send_flight(self.with_ring(ring).0, &flight),
            Order::SendGoodbye(ring, goodbye) => {
                let (_, End(receiver, id)) = self.with_ring(ring);
                self.links[receiver].inbound_ended(id, Some(goodbye), now);
            }
            Order::Answer(id, _, Answer::Flight(flight)) => self.send_flight(End(n, id), &flight),
            Order::Answer(id, _, Answer::Open(open)) => self.send_flight(End(n, id), &open.flight),
            Order::Answer(id, _, Answer::Refuse(goodbye)) => {
                let End(sender, outbound) = self.other_end(End(n, id)).unwrap();
                self.links[sender].ring_died(outbound, Some(Fault::Goodbye(goodbye)), now);
                self.links[n].inbound_ended(id, Some(goodbye), now);
            }
            Order::Retire(_, ring) => {
                let (End(_, id), receiver) = self.with_ring(ring);
                self.links[n].ring_died(id, None, now);
                self.close(Some(receiver));
            }
            Order::Drain(id, _) => self.links[n].inbound_drained(id),
            other => self.orders[n].push(other),
        }
    }
}
