//! Sends a message of a chosen size to a peer, to test whether the path carries messages that large.
//!
//! `peer ping` and `doctor` use this. The command opens a connection of its own, and identifies
//! itself as the link. A probe that is never answered therefore blocks none of the link's rings.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use crate::config::{Settings, keys};
use crate::pool::{Buffer, Region};
use crate::rail::{
    AnyFabric, AnyQueue, Attachment, Completion, Completions, ConnId, ConnectionParams, Fabric,
    FabricEvent, FabricKind, FabricParams, Queue,
};
use crate::ring::{self, Driver, RingId};
use crate::util::error::Failure;
use crate::wire::{
    BUFFER_SIZE, Encryption, Greeting, Hello, Introduction, Key, Nonce, PROBE_QUEUE,
    RECORDS_FOLLOW, RailEnd, Record, Refusal, Reply, SEAL, SenderProtocol, Tag, Welcome,
};

/// The size in bytes of a probe message without padding.
pub(super) const MIN_PROBE_SIZE: u16 = 27;
/// How often the fabric is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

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
    /// How long the peer took to answer the greeting, which is sent before the probe.
    pub greeting_time: Duration,
}

/// Sends probes with a link's settings and key, so that the link's peers accept them.
pub(super) struct Prober<'a> {
    settings: &'a Settings,
    key: Option<Key>,
    encryption: Encryption,
    locals: Vec<IpAddr>,
}

impl<'a> Prober<'a> {
    /// A prober for the link with these settings and these underlay addresses.
    pub(super) fn new(settings: &'a Settings, locals: Vec<IpAddr>) -> Result<Self, Failure> {
        let keys =
            settings.key_file.as_deref().map(keys::read_for_probe).transpose()?.unwrap_or_default();
        let encryption = settings.encryption_with(&keys);
        Ok(Self { settings, key: keys.first().copied().flatten(), encryption, locals })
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
        let (connection, tag, introduction) = self.shake_hands(&mut fabric, route)?;

        let (keeper, driver) = ring::table(1);
        let ring = keeper.open(connection, 2).map_err(|_| "there is no room for a ring")?;
        let (session, greeting) = SenderProtocol::new(Box::new(introduction));
        let replies = rail_buffers.awaited_replies;
        let mut connection =
            ProbeConnection { queue, driver, ring, session, tag, buffers, replies };
        let began = Instant::now();
        let outcome = connection.exchange(&greeting, self.timeout()).and_then(|has_greeted| {
            let greeting_time = has_greeted
                .then(|| began.elapsed())
                .ok_or("the peer did not answer the greeting")?;
            let mut probe = RECORDS_FOLLOW.to_vec();
            let seal = if connection.session.is_encrypted() {
                u16::try_from(SEAL).unwrap_or(0)
            } else {
                0
            };
            Record::Probe(1, size.saturating_sub(MIN_PROBE_SIZE + seal)).emit(&mut probe);
            connection.session.note_probe();
            Ok(ProbeOutcome { is_answered: connection.exchange(&probe, timeout)?, greeting_time })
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

    fn shake_hands(
        &self,
        fabric: &mut AnyFabric,
        ProbePath { local, to, .. }: ProbePath,
    ) -> Result<(FabricConnection, Tag, Introduction), String> {
        let Settings { port, network_id, mtu, mode, tos, .. } = *self.settings;
        let encrypt = self.encryption;
        let mut hello =
            Hello::new(port, network_id, mtu, PROBE_QUEUE).in_mode(mode).with_encryption(encrypt);
        if self.key.is_some() {
            hello.proof.salt = u64::from_ne_bytes(keys::random().map_err(|it| it.message)?).max(1);
        }
        let terms = ConnectionParams { queue: 0, depth: 2, tos, timeout: self.timeout() };
        let mut answer = request(fabric, ConnId::outbound(0), to, &hello, terms)?;
        if let (Some(key), Some(nonce)) = (&self.key, challenge(&answer.1)) {
            hello = hello.signed(key, [(local, port).into(), to], nonce);
            answer = request(fabric, ConnId::outbound(1), to, &hello, terms)?;
        }
        let (connection, reply) = answer;
        let verdict =
            Reply::parse(&reply).map_err(|_| "the service at that endpoint is not ibtun")?.0;
        let Welcome { tag, .. } = verdict.map_err(|refusal| refusal.to_string())?;
        // The greeting lists every local address, because the peer may know the link by any of them.
        let end = |(place, &local): (u8, &IpAddr)| RailEnd {
            place,
            endpoint: (local, port).into(),
            is_tcp: false,
            is_standby: false,
            is_up: true,
            speed: 0,
        };
        let ends = (0..).zip(&self.locals).map(end).collect();
        let greeting = Greeting { mode: mode as u8, ..Greeting::new(0, 0) };
        let introduction =
            Introduction::new(greeting, self.key, &hello.emit(), &reply).with_encryption(encrypt);
        Ok((
            connection.ok_or("the peer has closed the connection")?,
            tag,
            introduction.with_rails(ends, None),
        ))
    }
}

/// Sends one connection request. Returns the peer's reply, and the connection if the peer accepted.
fn request(
    fabric: &mut AnyFabric,
    id: ConnId,
    to: SocketAddr,
    hello: &Hello,
    terms: ConnectionParams,
) -> Result<(Option<FabricConnection>, Vec<u8>), String> {
    fabric.connect(id, to, hello.emit(), terms).map_err(|fault| fault.to_string())?;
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
    Err("the peer did not answer in time".into())
}

fn challenge(reply: &[u8]) -> Option<Nonce> {
    if let Ok(Reply(Err(Refusal::Challenge(nonce)))) = Reply::parse(reply) {
        Some(nonce)
    } else {
        None
    }
}

/// A connection that the peer has accepted, with what is needed to send on it.
struct ProbeConnection {
    queue: AnyQueue,
    driver: Driver<FabricConnection, Buffer>,
    ring: RingId,
    session: SenderProtocol,
    tag: Tag,
    /// One send buffer for the greeting, and one for the probe.
    buffers: Vec<Buffer>,
    /// The buffers that receive the replies to those two messages.
    replies: Vec<Buffer>,
}

impl ProbeConnection {
    /// Sends one message with these records. Returns false if no reply arrives in time.
    fn exchange(&mut self, records: &[u8], timeout: Duration) -> Result<bool, String> {
        const CLOSED: &str = "the peer has closed the connection";
        let (mut guard, deadline) = (self.driver.enter(), Instant::now() + timeout);
        let (mut message, reply) = self.buffers.pop().zip(self.replies.pop()).ok_or(CLOSED)?;
        let trailer = self.session.trailer(0, true).ok_or("the peer has given no credit")?;
        message.set_len(0);
        message.extend(&self.tag.emit());
        message.extend(records);
        self.session.seal(&mut message, trailer);
        let mut ring = guard.ring(self.ring).ok_or(CLOSED)?;
        self.queue
            .await_reply(ring.queue(), self.ring, reply)
            .map_err(|error| error.to_string())?;
        ring.map(message).map_err(|_| CLOSED)?;

        while Instant::now() < deadline {
            // On tcp the socket may take a large message in parts, so post on every iteration.
            let ring = guard.ring(self.ring).ok_or(CLOSED)?;
            ring.post_chains(|it, chain| self.queue.post_send(it, &chain)).map_err(|_| CLOSED)?;
            let mut polled = Completions::new();
            self.queue.poll(&mut polled).map_err(|error| error.to_string())?;
            for completion in polled {
                match completion {
                    Completion::Returned { mut buffer, is_ok: true, .. } => {
                        self.session
                            .handle_reply(&mut buffer)
                            .map_err(|goodbye| goodbye.to_string())?;
                        return Ok(true);
                    }
                    // The send or the receive failed, so no reply will arrive.
                    Completion::Returned { .. } | Completion::Sent(_, Err(_)) => return Ok(false),
                    _ => {}
                }
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(false)
    }
}
