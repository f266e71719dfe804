//! Sending a message of any size to a peer, to see whether its path takes that.
//!
//! The probe has a connection of its own, which this process makes in the link's name. So one that is
//! never answered holds up none of the link's rings.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use crate::config::{Settings, keys};
use crate::pool::{Buffer, Region};
use crate::rail::{
    Attachment, Completion, Completions, ConnId, EitherFabric, EitherQueue, Event, Fabric,
    FabricKind, Plan, Queue, Terms,
};
use crate::ring::{self, Driver, RingId};
use crate::util::failure::Failure;
use crate::wire::{
    BUFFER_SIZE, Encryption, End, Greeting, Hello, Introduction, Key, Nonce, PROBE_QUEUE,
    RECORDS_FOLLOW, Record, Refusal, Reply, SEAL, Sending, Tag, Welcome,
};

/// The bytes of a message that has a probe with no padding.
pub(super) const SMALLEST: u16 = 27;
/// How often the fabric is looked at.
const POLL: Duration = Duration::from_millis(1);

type Connection = <EitherFabric as Fabric>::Connection;

/// A path from this host to a peer.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub fabric: FabricKind,
    pub local: IpAddr,
    pub to: SocketAddr,
}

/// What has come of a probe. Either way the peer has greeted, which took so long.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    pub is_answered: bool,
    pub greeting_time: Duration,
}

/// What a link would say of itself.
pub(super) struct Prober<'a> {
    settings: &'a Settings,
    key: Option<Key>,
    encryption: Encryption,
    locals: Vec<IpAddr>,
}

impl<'a> Prober<'a> {
    /// For a link with these settings and these underlay addresses.
    pub(super) fn new(settings: &'a Settings, locals: Vec<IpAddr>) -> Result<Self, Failure> {
        let keys =
            settings.key_file.as_deref().map(keys::read_for_probe).transpose()?.unwrap_or_default();
        let encryption = settings.encryption_with(&keys);
        Ok(Self { settings, key: keys.first().copied().flatten(), encryption, locals })
    }

    /// Sends `size` bytes from this thread's namespace, and waits for the answer for as long as
    /// `patience`. An error says why the probe could not be sent.
    pub(super) fn probe(
        &self,
        route: Route,
        size: u16,
        patience: Duration,
    ) -> Result<Outcome, String> {
        let (region, buffers) = Region::carve(2, BUFFER_SIZE).map_err(|error| error.to_string())?;
        let opened =
            EitherFabric::open(route.fabric, (route.local, 0).into(), &Plan::small(region, 2));
        let (mut fabric, mut queues) = opened.map_err(|error| error.to_string())?;
        let Attachment { queue, stock } = queues.pop().ok_or("the fabric has no queue")?;
        let (connection, tag, introduction) = self.shake_hands(&mut fabric, route)?;

        let (keeper, driver) = ring::table(1);
        let ring = keeper.open(connection, 2).map_err(|_| "there is no room for a ring")?;
        let (session, greeting) = Sending::new(Box::new(introduction));
        let replies = stock.awaited_replies;
        let mut talk = Talk { queue, driver, ring, session, tag, buffers, replies };
        let began = Instant::now();
        let outcome = talk.exchange(&greeting, self.timeout()).and_then(|has_greeted| {
            let greeting_time =
                has_greeted.then(|| began.elapsed()).ok_or("the peer did not greet")?;
            let mut probe = RECORDS_FOLLOW.to_vec();
            let seal =
                if talk.session.is_encrypted() { u16::try_from(SEAL).unwrap_or(0) } else { 0 };
            Record::Probe(1, size.saturating_sub(SMALLEST + seal)).emit(&mut probe);
            talk.session.note_probe();
            Ok(Outcome { is_answered: talk.exchange(&probe, patience)?, greeting_time })
        });
        // This thread has left the ring, and polls no more. So neither step has anything to wait for.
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
        fabric: &mut EitherFabric,
        Route { local, to, .. }: Route,
    ) -> Result<(Connection, Tag, Introduction), String> {
        let Settings { port, network_id, mtu, mode, tos, .. } = *self.settings;
        let encrypt = self.encryption;
        let mut hello =
            Hello::new(port, network_id, mtu, PROBE_QUEUE).in_mode(mode).with_encryption(encrypt);
        if self.key.is_some() {
            hello.proof.salt = u64::from_ne_bytes(keys::random().map_err(|it| it.message)?).max(1);
        }
        let terms = Terms { queue: 0, depth: 2, tos, timeout: self.timeout() };
        let mut answer = request(fabric, ConnId::outbound(0), to, &hello, terms)?;
        if let (Some(key), Some(nonce)) = (&self.key, challenge(&answer.1)) {
            hello = hello.signed(key, [(local, port).into(), to], nonce);
            answer = request(fabric, ConnId::outbound(1), to, &hello, terms)?;
        }
        let (connection, reply) = answer;
        let verdict = Reply::parse(&reply).map_err(|_| "what answers there is not ibtun")?.0;
        let Welcome { tag, .. } = verdict.map_err(|refusal| refusal.to_string())?;
        // The peer may know the link by another of these.
        let end = |(place, &local): (u8, &IpAddr)| End {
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
        Ok((connection.ok_or("the peer has hung up")?, tag, introduction.with_rails(ends, None)))
    }
}

/// Makes one request. Returns the connection if that is accepted, and the reply in any case.
fn request(
    fabric: &mut EitherFabric,
    id: ConnId,
    to: SocketAddr,
    hello: &Hello,
    terms: Terms,
) -> Result<(Option<Connection>, Vec<u8>), String> {
    fabric.connect(id, to, hello.emit(), terms).map_err(|fault| fault.to_string())?;
    let deadline = Instant::now() + terms.timeout;
    while Instant::now() < deadline {
        match fabric.event() {
            Some(Event::Established(it, reply, _)) if it == id => {
                return Ok((fabric.take(id), reply));
            }
            Some(Event::Refused(it, reply)) if it == id => return Ok((None, reply)),
            Some(Event::Failed(it, fault)) if it == id => return Err(fault.to_string()),
            Some(_) => {}
            None => std::thread::sleep(POLL),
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

/// A connection that has been accepted.
struct Talk {
    queue: EitherQueue,
    driver: Driver<Connection, Buffer>,
    ring: RingId,
    session: Sending,
    tag: Tag,
    /// One for each message, and one for each reply.
    buffers: Vec<Buffer>,
    replies: Vec<Buffer>,
}

impl Talk {
    /// Sends records, and says whether they were answered in time.
    fn exchange(&mut self, records: &[u8], patience: Duration) -> Result<bool, String> {
        const CLOSED: &str = "the peer has closed the connection";
        let (mut guard, deadline) = (self.driver.enter(), Instant::now() + patience);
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
            // A socket takes a large message in parts.
            let ring = guard.ring(self.ring).ok_or(CLOSED)?;
            ring.post_chains(|it, chain| self.queue.post_send(it, &chain)).map_err(|_| CLOSED)?;
            let mut polled = Completions::new();
            self.queue.poll(&mut polled).map_err(|error| error.to_string())?;
            for completion in polled {
                match completion {
                    Completion::Returned { mut buffer, is_ok: true, .. } => {
                        self.session.hear(&mut buffer).map_err(|goodbye| goodbye.to_string())?;
                        return Ok(true);
                    }
                    // The fabric has given up on the message.
                    Completion::Returned { .. } | Completion::Sent(_, Err(_)) => return Ok(false),
                    _ => {}
                }
            }
            std::thread::sleep(POLL);
        }
        Ok(false)
    }
}
