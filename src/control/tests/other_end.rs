//! A test harness: plays the other end of a link's handshakes, and the worker that carries them.

use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use crate::control::{Action, Link};
use crate::rail::{ConnId, FabricEvent};
use crate::ring::{self, RingId};
use crate::wire::{
    Authority, Credentials, Goodbye, Greeted, Greeting, Handshake, Hello, Issued, Opening, Proof,
    Reply, SharedKey, Side, Tag, TlsFiles, VERSION, Welcome,
};
use crate::worker::{Answer, Order};

/// The wall clock at the start of every test.
pub fn wall_clock() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_hours(500_000)
}

static AUTHORITY: LazyLock<Authority> = LazyLock::new(|| Authority::new(wall_clock()).unwrap());

pub fn key(name: &str) -> SharedKey {
    SharedKey::from_bytes(blake3::hash(name.as_bytes()).into())
}

/// The credentials of a key file with these lines.
pub fn with_keys(lines: &[&str]) -> Credentials {
    Credentials::from_keys(lines.iter().map(|&it| (it != "none").then(|| key(it))).collect())
}

/// Issues a certificate that is valid for this many seconds.
pub fn issue(name: &str, addresses: &[IpAddr], seconds: u64) -> Issued {
    AUTHORITY.issue(name, addresses, wall_clock(), Duration::from_secs(seconds)).unwrap()
}

/// The credentials of a link that presents `own`, and refuses the `revoked` certificates.
pub fn with_certificate(own: &Issued, revoked: &[&Issued]) -> Credentials {
    let serials: Vec<_> = revoked.iter().map(|it| it.serial.clone()).collect();
    let files = TlsFiles {
        ca: Some(AUTHORITY.certificate_pem().into()),
        crl: Some(AUTHORITY.revocation_list(&serials, wall_clock()).unwrap().into()),
        cert: Some(own.cert_pem.as_bytes().into()),
        key: Some(own.key_pem.as_bytes().into()),
    };
    Credentials::new(Vec::new(), files).unwrap()
}

pub fn welcome() -> Vec<u8> {
    Reply(Ok(Welcome { version: VERSION, tag: Tag(1), mtu: 1500, encrypts: false })).emit()
}

/// A ring id that differs from all earlier ones.
pub fn ring() -> RingId {
    ring::table::<(), ()>(1).0.open((), 2).unwrap()
}

pub fn take_actions(link: &mut Link) -> Vec<Action> {
    std::iter::from_fn(|| link.next_action()).collect()
}

/// The link's side of one connection.
pub struct Line<'a> {
    pub link: &'a mut Link,
    pub id: ConnId,
    /// The endpoint of the link's rail.
    pub local: SocketAddr,
    pub now: Instant,
}

/// How a handshake has ended.
pub struct Outcome {
    /// What the other end has learned about the link, or why either end gave up.
    pub greeted: Result<Greeted, Goodbye>,
    /// Everything that the link did, apart from sending flights.
    pub actions: Vec<Action>,
    /// The flights that the other end has sent.
    pub flights: Vec<Vec<u8>>,
}

#[derive(Clone)]
pub struct OtherEnd {
    pub endpoint: SocketAddr,
    pub credentials: Credentials,
    pub greeting: Greeting,
}

impl OtherEnd {
    /// A link without credentials that names no rails. Each endpoint has its own node id.
    pub fn at(endpoint: SocketAddr) -> Self {
        let IpAddr::V4(address) = endpoint.ip() else { panic!("{endpoint}") };
        let node = u128::from(address.to_bits()) << 16 | u128::from(endpoint.port());
        Self { endpoint, credentials: Credentials::default(), greeting: Greeting::new(node, 1) }
    }

    pub fn with(self, credentials: &Credentials) -> Self {
        Self { credentials: credentials.clone(), ..self }
    }

    /// The request for a connection from the first queue.
    pub fn request(&self) -> Vec<u8> {
        let uses_tls = self.credentials.own_proof() != Proof::None;
        Hello { uses_tls, ..Hello::new(self.endpoint.port(), 0, 1500, 0) }.emit()
    }

    /// Accepts the link's attempt, which was made with `request`, and answers its flights.
    pub fn accept(&self, line: Line, request: &[u8]) -> Outcome {
        let (Line { link, id, local, now }, reply) = (line, welcome());
        link.handle_event(FabricEvent::Established(id, reply.clone(), None), now);
        let mut actions = take_actions(link);
        let open = actions.iter().position(|it| matches!(it, Action::Open(..)));
        actions.remove(open.expect("the link opens a ring"));
        link.ring_opened(id, Some(ring()), now);

        let opening = Opening { request, reply: &reply, sender: local, receiver: self.endpoint };
        let mut handshake = self.begin(Side::Receiver, &opening);
        let mut flights = Vec::new();
        let greeted = loop {
            match take_flight(link, &mut actions).and_then(|flight| handshake.receive(&flight)) {
                Err(goodbye) => break Err(goodbye),
                Ok(greeted) => {
                    let flight = handshake.next_flight(&self.greeting);
                    link.flight_received(id, &flight, now);
                    flights.push(flight);
                    if let Some(greeted) = greeted {
                        break Ok(greeted);
                    }
                }
            }
        };
        actions.extend(take_actions(link));
        Outcome { greeted, actions, flights }
    }

    /// Makes the handshake of a connection whose request the link has accepted with `reply`.
    pub fn greet(&self, line: Line, reply: &[u8]) -> Outcome {
        let (Line { link, id, local, now }, request) = (line, self.request());
        link.handle_event(FabricEvent::Established(id, Vec::new(), None), now);
        let opening = Opening { request: &request, reply, sender: self.endpoint, receiver: local };
        let (mut handshake, mut actions) = (self.begin(Side::Sender, &opening), Vec::new());
        let mut flights = Vec::new();
        loop {
            let flight = handshake.next_flight(&self.greeting);
            link.flight_received(id, &flight, now);
            flights.push(flight);
            let step = take_flight(link, &mut actions).and_then(|it| handshake.receive(&it));
            if let Some(greeted) = step.transpose() {
                return Outcome { greeted, actions, flights };
            }
        }
    }

    fn begin(&self, side: Side, opening: &Opening) -> Handshake {
        Handshake::new(side, &self.credentials, opening, wall_clock()).unwrap()
    }
}

/// Takes the link's actions. Returns the flight or the goodbye among them, and adds the rest to
/// `others`.
fn take_flight(link: &mut Link, others: &mut Vec<Action>) -> Result<Vec<u8>, Goodbye> {
    let mut flight = None;
    for action in take_actions(link) {
        flight = Some(match action {
            Action::Order(_, Order::StartHandshake(new)) => Ok(new.flight),
            Action::Order(
                _,
                Order::SendFlight(_, flight) | Order::Answer(_, _, Answer::Flight(flight)),
            ) => Ok(flight),
            Action::Order(_, Order::Answer(_, _, Answer::Open(open))) => Ok(open.flight),
            Action::Order(
                _,
                Order::SendGoodbye(_, goodbye) | Order::Answer(_, _, Answer::Refuse(goodbye)),
            ) => Err(goodbye),
            other => {
                others.push(other);
                continue;
            }
        });
    }
    flight.unwrap_or_else(|| panic!("the link has sent no flight: {others:?}"))
}
