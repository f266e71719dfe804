//! Sends a message of a chosen size to a peer, to test whether the path carries messages that large.
//!
//! `peer ping` and `doctor` use this. The command opens a connection of its own, and identifies
//! itself as the link. A probe that is never answered therefore blocks none of the link's rings.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant, SystemTime};

use crate::config::{Settings, credentials};
use crate::control::{EncryptionPolicy, PeerError};
use crate::pool::{Buffer, Pool, Region};
use crate::rail::{
    AnyFabric, AnyQueue, Attachment, Completion, Completions, ConnId, ConnectionParams, Fabric,
    FabricEvent, FabricKind, FabricParams, Fault, Queue, SharedBuffer,
};
use crate::ring::{self, Driver, RingId};
use crate::util::error::Failure;
use crate::wire::{
    BUFFER_SIZE, Credentials, Goodbye, Greeting, Handshake, Hello, Opening, PROBE_QUEUE, Proof,
    RECORDS_FOLLOW, RailEnd, Record, Refusal, Reply, SEAL, SenderProtocol, Side, Tag, Welcome,
};

/// The size in bytes of a probe message without padding.
pub(super) const MIN_PROBE_SIZE: u16 = 19;
/// How often the fabric is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
const CLOSED: &str = "the peer has closed the connection";

type FabricConnection = <AnyFabric as Fabric>::Connection;

/// A path from this host to a peer.
#[derive(Clone, Copy)]
pub(super) struct ProbePath {
    pub fabric: FabricKind,
    pub local: IpAddr,
    pub to: SocketAddr,
}

/// The result of a probe that was sent.
#[derive(Clone, Copy)]
pub(super) struct ProbeOutcome {
    pub is_answered: bool,
    /// How long the peer took to complete the handshake, which comes before the probe.
    pub greeting_time: Duration,
}

/// Sends probes with a link's settings and credentials, so that the link's peers accept them.
pub(super) struct Prober<'a> {
    settings: &'a Settings,
    credentials: Credentials,
    locals: Vec<IpAddr>,
}

impl<'a> Prober<'a> {
    /// A prober for the link with these settings and these underlay addresses.
    pub(super) fn new(settings: &'a Settings, locals: Vec<IpAddr>) -> Result<Self, Failure> {
        Ok(Self { settings, credentials: credentials::read_for_probe(settings)?, locals })
    }

    /// Sends `size` bytes from this thread's namespace, and waits up to `timeout` for the answer.
    /// An error says why the probe could not be sent.
    pub(super) fn probe(
        &self,
        route: ProbePath,
        size: u16,
        timeout: Duration,
    ) -> Result<ProbeOutcome, String> {
        let (region, buffers) = Region::carve(2, BUFFER_SIZE).map_err(|error| error.to_string())?;
        let opened =
            AnyFabric::open(route.fabric, (route.local, 0).into(), &FabricParams::small(region, 2));
        let (mut fabric, mut queues) = opened.map_err(|error| error.to_string())?;
        let Attachment { queue, rail_buffers } = queues.pop().ok_or("the fabric has no queue")?;
        let Accepted { connection, tag, handshake } = self.connect(&mut fabric, route)?;

        let (keeper, driver) = ring::table(1);
        let ring = keeper.open(connection, 2).map_err(|_| "there is no room for a ring")?;
        let mut connection = ProbeConnection {
            queue,
            driver,
            ring,
            session: SenderProtocol::new(),
            tag,
            pool: Pool::new(buffers),
            replies: rail_buffers.awaited_replies,
        };
        let began = Instant::now();
        let shaken = connection.shake_hands(handshake, &self.greeting(), self.timeout());
        let outcome = shaken.and_then(|()| {
            let greeting_time = began.elapsed();
            let mut probe = RECORDS_FOLLOW.to_vec();
            let seal = if connection.session.is_encrypted() {
                u16::try_from(SEAL).unwrap_or(0)
            } else {
                0
            };
            Record::Padding(size.saturating_sub(MIN_PROBE_SIZE + seal)).emit(&mut probe);
            let mut reply = connection.exchange(&probe, timeout)?;
            if let Some(reply) = &mut reply {
                connection.session.handle_reply(reply).map_err(|goodbye| goodbye.to_string())?;
            }
            Ok(ProbeOutcome { is_answered: reply.is_some(), greeting_time })
        });
        // This thread has left the guard and has stopped polling, so teardown need not wait for a
        // grace period or drain the QP.
        if let Some(Ok(halted)) = keeper.kill(ring).map(ring::Killed::halt) {
            let _ = halted.destroy().map(ring::Destroyed::unmap);
        }
        outcome
    }

    /// How long a peer may take to answer.
    pub(super) fn timeout(&self) -> Duration {
        self.settings.ping_timeout()
    }

    /// Connects to the peer, and prepares the handshake.
    fn connect(
        &self,
        fabric: &mut AnyFabric,
        ProbePath { local, to, .. }: ProbePath,
    ) -> Result<Accepted, String> {
        let Settings { port, network_id, mtu, mode, tos, .. } = *self.settings;
        let uses_tls = self.credentials.own_proof() != Proof::None;
        let encrypts = self.settings.encryption_policy(&self.credentials) != EncryptionPolicy::Off;
        let hello = Hello {
            mode,
            uses_tls,
            encrypts: uses_tls && encrypts,
            ..Hello::new(port, network_id, mtu, PROBE_QUEUE)
        }
        .emit();
        let terms = ConnectionParams { queue: 0, depth: 2, tos, timeout: self.timeout() };
        let (connection, reply) = request(fabric, to, hello.clone(), terms)?;
        let verdict =
            Reply::parse(&reply).map_err(|_| "the service at that endpoint is not ibtun")?.0;
        let Welcome { tag, .. } = verdict.map_err(|refusal| refusal.to_string())?;
        let opening =
            Opening { request: &hello, reply: &reply, sender: (local, port).into(), receiver: to };
        let handshake =
            Handshake::new(Side::Sender, &self.credentials, &opening, SystemTime::now())
                .map_err(|goodbye| goodbye.to_string())?;
        Ok(Accepted { connection: connection.ok_or(CLOSED)?, tag, handshake })
    }

    /// The greeting lists every local address, because the peer may know the link by any of them.
    fn greeting(&self) -> Greeting {
        let end = |(place, &local): (u8, &IpAddr)| RailEnd {
            place,
            endpoint: (local, self.settings.port).into(),
            is_tcp: false,
            is_standby: false,
            is_up: true,
            speed: 0,
        };
        Greeting { ends: (0..).zip(&self.locals).map(end).collect(), ..Greeting::new(0, 0) }
    }
}

/// A connection that the peer has accepted, and whose handshake has not begun.
struct Accepted {
    connection: FabricConnection,
    tag: Tag,
    handshake: Handshake,
}

/// Sends one connection request. Returns the peer's reply, and the connection if the peer accepted.
fn request(
    fabric: &mut AnyFabric,
    to: SocketAddr,
    hello: Vec<u8>,
    terms: ConnectionParams,
) -> Result<(Option<FabricConnection>, Vec<u8>), String> {
    let id = ConnId::outbound(0);
    fabric.connect(id, to, hello, terms).map_err(|fault| fault.to_string())?;
    let deadline = Instant::now() + terms.timeout;
    while Instant::now() < deadline {
        match fabric.event() {
            Some(FabricEvent::Established(it, reply, _)) if it == id => {
                return Ok((fabric.take(id), reply));
            }
            Some(FabricEvent::Refused(it, reply)) if it == id => return Ok((None, reply)),
            Some(FabricEvent::Failed(it, fault)) if it == id => return Err(fault.to_string()),
            Some(_) => {}
            None => std::thread::sleep(POLL_INTERVAL),
        }
    }
    Err(Fault::Timeout.to_string())
}

/// A connection that the peer has accepted, with what is needed to send on it.
struct ProbeConnection {
    queue: AnyQueue,
    driver: Driver<FabricConnection, SharedBuffer>,
    ring: RingId,
    session: SenderProtocol,
    tag: Tag,
    /// There are two send buffers, because a reply may be polled before its message's completion.
    pool: Pool,
    replies: Vec<Buffer>,
}

impl ProbeConnection {
    /// Exchanges flights until the connection is open. Each reply may take up to `timeout`.
    fn shake_hands(
        &mut self,
        mut handshake: Handshake,
        greeting: &Greeting,
        timeout: Duration,
    ) -> Result<(), String> {
        loop {
            let answer = self.exchange_flights(&handshake.next_flight(greeting), timeout)?;
            match handshake.receive(&answer) {
                Ok(None) => {}
                Ok(Some(_)) => {
                    self.session.open(handshake.ciphers());
                    return Ok(());
                }
                Err(goodbye) => {
                    // The reason is for the peer's log, so it does not matter whether it arrives.
                    let _ = self.exchange(&SenderProtocol::goodbye_message(goodbye), timeout);
                    return Err(describe_own_refusal(goodbye));
                }
            }
        }
    }

    /// Sends a flight, and collects the parts of the peer's next flight.
    fn exchange_flights(
        &mut self,
        mut flight: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>, String> {
        loop {
            let reply = self.exchange(&SenderProtocol::flight_message(flight), timeout)?;
            let reply = reply.ok_or("the peer did not answer the handshake")?;
            let whole = self.session.handle_handshake_reply(&reply);
            if let Some(answer) = whole.map_err(|goodbye| goodbye.to_string())? {
                return Ok(answer);
            }
            flight = &[];
        }
    }

    /// Sends one message, and returns the reply. Returns `None` if no reply arrives in time.
    fn exchange(&mut self, body: &[u8], timeout: Duration) -> Result<Option<Vec<u8>>, String> {
        let (mut guard, deadline) = (self.driver.enter(), Instant::now() + timeout);
        let (mut message, reply) = self.pool.take().zip(self.replies.pop()).ok_or(CLOSED)?;
        let trailer = self.session.request(0).ok_or("the peer has given no credit")?;
        message.set_len(0);
        message.extend(&self.tag.emit());
        message.extend(body);
        self.session.seal(&mut message, trailer);
        let mut ring = guard.ring(self.ring).ok_or(CLOSED)?;
        self.queue
            .await_reply(ring.queue(), self.ring, reply)
            .map_err(|error| error.to_string())?;
        ring.map(SharedBuffer::new(message)).map_err(|_| CLOSED)?;

        let mut reply = None;
        while Instant::now() < deadline {
            // On tcp the socket may take a large message in parts, so post on every iteration.
            let ring = guard.ring(self.ring).ok_or(CLOSED)?;
            ring.post_chains(|it, chain| self.queue.post_send(it, &chain)).map_err(|_| CLOSED)?;
            let mut polled = Completions::new();
            self.queue.poll(&mut polled).map_err(|error| error.to_string())?;
            for completion in polled {
                match completion {
                    Completion::Returned { buffer, is_ok: true, .. } => {
                        reply = Some(buffer.to_vec());
                        self.replies.push(buffer);
                    }
                    // The send or the receive failed, so nothing more will arrive.
                    Completion::Returned { .. } | Completion::Sent(_, Err(_)) => return Ok(reply),
                    Completion::Sent(wr_id, Ok(())) => {
                        // A successful completion cannot kill the ring.
                        let _ = guard.handle_tx_wc(wr_id, true, |mut sent| {
                            if let Some(buffer) = sent.take() {
                                self.pool.put(buffer);
                            }
                        });
                    }
                    _ => {}
                }
            }
            if reply.is_some() && self.pool.free() > 0 {
                break;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(reply)
    }
}

/// Says why this end has given the handshake up. The text of a [`Refusal`] would blame this link's
/// own key or certificate.
fn describe_own_refusal(goodbye: Goodbye) -> String {
    match goodbye {
        Goodbye::Refused(Refusal::Certificate(fault)) => PeerError::Certificate(fault).to_string(),
        Goodbye::Refused(Refusal::Key) => {
            "this link does not accept the peer's key; compare `key-file`".into()
        }
        other => other.to_string(),
    }
}
