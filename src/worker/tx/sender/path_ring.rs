//! One ring of a lane: it seals and posts messages, requests replies, and learns from the answers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::estimate::{Estimate, Sample};
use super::lateness::Lateness;
use super::unacknowledged::RingBit;
use crate::pool::Buffer;
use crate::rail::{Fault, Queue, RailId, SharedBuffer};
use crate::ring::RingId;
use crate::util::timers::earliest;
use crate::wire::{
    self, Acknowledgement, FRAME_HEADER, Goodbye, MAX_REQUESTS, MESSAGE_HEADER, SenderProtocol,
    Tag, Trailer,
};
use crate::worker::context::Round;
use crate::worker::counters::RingCounters;
use crate::worker::orders::OpenedRing;
use crate::worker::tx::handshakes::EstablishedRing;
use crate::worker::tx::rings::{ReplyCompletion, cause_of_end, post_ring};
use crate::worker::tx::send_pool::SendPool;

/// A message asks for a reply if the last request is this old. If none follows a message that did
/// not ask, an empty one does so after this time.
const REQUEST_INTERVAL: Duration = Duration::from_millis(5);
/// The same if the peer has only one path. There is then no hurry to notice that the path is late.
const REQUEST_INTERVAL_OF_ONE_PATH: Duration = Duration::from_millis(50);
/// At most this many messages go without a request.
const MESSAGES_PER_REQUEST: usize = 32;
/// How often unused credits are given back.
const CREDIT_INTERVAL: Duration = Duration::from_millis(100);

/// A position in what a ring has sent.
#[derive(Clone, Copy, Default)]
struct Position {
    messages: u64,
    bytes: u64,
}

/// A message that has asked for a reply.
struct Request {
    /// The position just after it.
    end: Position,
    sent_at: Instant,
    /// The bytes that were in flight with it, and since when they have been awaited.
    in_flight: u64,
    flight_since: Instant,
}

/// What the trailer says about a message's place in the stream, and how urgent its acknowledgement is.
#[derive(Clone, Copy)]
pub struct Numbering {
    pub sequence: u64,
    pub is_oldest: bool,
    pub is_retransmission: bool,
    /// Whether no message follows at once.
    pub is_last: bool,
}

/// A reply that has been checked.
pub struct Answer {
    pub acknowledgement: Acknowledgement,
    /// When the newest request that it answers was sent.
    pub asked: Instant,
}

pub struct PathRing {
    pub id: RingId,
    pub bit: RingBit,
    /// A ring is used only while no ring of a better rank works. A lower number is better.
    pub rank: u8,
    /// Whether it takes no more messages, and is to be killed once they have all arrived.
    pub is_retiring: bool,
    pub estimate: Estimate,
    pub lateness: Lateness,
    pub session: Box<SenderProtocol>,
    /// When it last carried frames, or else when it was opened.
    pub last_used: Instant,
    rail: RailId,
    tag: Tag,
    /// How many slots it has.
    slots: usize,
    counters: Arc<RingCounters>,
    sent_bytes: u64,
    /// How far the newest request reaches, and how far the peer has acknowledged.
    requested: Position,
    acknowledged: Position,
    flight_since: Instant,
    /// When it last answered after it had been abandoned.
    resumed: Instant,
    /// The unanswered requests, oldest first. At least as many buffers are posted for replies.
    requests: ArrayVec<Request, { MAX_REQUESTS as usize }>,
    reply_buffers: usize,
    last_request: Option<Instant>,
    request_interval: Duration,
    /// When an empty message is to ask for a reply, unless another message has done so by then.
    request_at: Option<Instant>,
    credits_at: Option<Instant>,
    /// Whether it has slots that have not been offered to the connection.
    has_unposted: bool,
}

impl PathRing {
    pub fn new(
        established: EstablishedRing,
        opened: OpenedRing,
        bit: RingBit,
        slots: usize,
        now: Instant,
    ) -> Self {
        let EstablishedRing { rail, tag, mut session, round_trip } = established;
        let OpenedRing { ring: id, ciphers, rank, timeout, counters } = opened;
        session.open(ciphers);
        Self {
            id,
            bit,
            rank,
            is_retiring: false,
            estimate: Estimate::new(round_trip),
            lateness: Lateness::new(timeout, now),
            session,
            last_used: now,
            rail,
            tag,
            slots,
            counters,
            sent_bytes: 0,
            requested: Position::default(),
            acknowledged: Position::default(),
            flight_since: now,
            resumed: now,
            requests: ArrayVec::new(),
            reply_buffers: 0,
            last_request: None,
            request_interval: REQUEST_INTERVAL,
            // This measures the path, if no frames are waiting to do so.
            request_at: Some(now),
            credits_at: None,
            has_unposted: false,
        }
    }

    pub fn set_several_paths(&mut self, has_several: bool) {
        self.request_interval =
            if has_several { REQUEST_INTERVAL } else { REQUEST_INTERVAL_OF_ONE_PATH };
    }

    #[inline]
    pub fn in_flight(&self) -> u64 {
        self.sent_bytes - self.acknowledged.bytes
    }

    /// Whether the message at this place in the ring's count has arrived.
    pub fn has_delivered(&self, count: u64) -> bool {
        count <= self.acknowledged.messages
    }

    /// Whether every message that it has sent has arrived.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.requests.is_empty() && self.in_flight() == 0
    }

    /// Makes the ring ask for a reply in this round, unless it is waiting for one.
    pub fn request_now(&mut self, now: Instant) {
        if self.requests.is_empty() {
            self.request_at = Some(now);
        }
    }

    pub fn last_request(&self) -> Option<Instant> {
        self.last_request
    }

    /// Whether it can take a message with frames.
    #[inline]
    pub fn has_room<Q: Queue>(&mut self, round: &mut Round<'_, Q>) -> bool {
        self.in_flight() < self.estimate.limit() && self.can_send(round)
    }

    /// Whether it has a slot and a credit for a message.
    #[inline]
    fn can_send<Q: Queue>(&mut self, round: &mut Round<'_, Q>) -> bool {
        let has_credit = match self.session.credits() {
            Some(0) => false,
            Some(1) => self.can_request(round),
            _ => true,
        };
        if !has_credit {
            self.session.note_wait();
        }
        has_credit && round.guard.ring(self.id).is_some_and(|ring| !ring.is_full())
    }

    fn can_request<Q: Queue>(&self, round: &Round<'_, Q>) -> bool {
        let has_free_buffer = || {
            let queue = round.queues.get(self.rail.index());
            queue.is_some_and(|queue| queue.can_spare_reply_buffer(self.reply_buffers == 0))
        };
        !self.requests.is_full() && (self.reply_buffers > self.requests.len() || has_free_buffer())
    }

    /// Whether the next message, of `len` bytes, should ask for a reply. Each limit on what is in flight
    /// gets about four replies, so that the ring need never wait for one.
    #[inline]
    fn is_request_due(&self, len: u64, is_last: bool, pool: &SendPool, now: Instant) -> bool {
        let (count, limit) = (self.session.count(), self.estimate.limit());
        let unrequested = count + 1 - self.requested.messages;
        let window = self
            .session
            .credits()
            .map_or(u64::MAX, |credits| u64::from(credits) + count - self.acknowledged.messages);
        let is_overdue = || self.last_request.is_none_or(|at| now - at >= self.request_interval);
        unrequested >= (window / 4).min(MESSAGES_PER_REQUEST.min(self.slots / 4) as u64)
            || self.sent_bytes + len - self.requested.bytes >= limit / 4
            || is_last && self.requests.is_empty() && (is_overdue() || pool.is_quarter_used())
    }

    /// Seals a message with frames, and maps it into the ring, which must [have room](Self::has_room).
    /// Returns the lane's share of its buffer.
    #[inline]
    pub fn send<Q: Queue>(
        &mut self,
        message: Buffer,
        numbering: Numbering,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) -> (SharedBuffer, Result<(), Fault>) {
        let len = message.len() as u64;
        let is_due = self.is_request_due(len, numbering.is_last, pool, round.now);
        if self.is_settled() {
            self.flight_since = round.now;
        }
        self.sent_bytes += len;
        self.last_used = round.now;
        self.request_at = Some(round.now + self.request_interval);
        if numbering.is_retransmission {
            self.counters.retransmissions.add(1);
            self.counters.retransmitted_bytes.add(len);
        } else {
            let frames = wire::count_frames(message.get(MESSAGE_HEADER..).unwrap_or_default());
            self.counters
                .tx_bytes
                .add(len.saturating_sub(MESSAGE_HEADER as u64 + frames * FRAME_HEADER as u64));
        }
        self.map(message, numbering, is_due, pool, round)
    }

    /// The message is sealed even if the ring has failed, so that the lane can treat it like any other.
    #[inline]
    fn map<Q: Queue>(
        &mut self,
        mut message: Buffer,
        Numbering { sequence, is_oldest, is_retransmission, .. }: Numbering,
        is_request_due: bool,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) -> (SharedBuffer, Result<(), Fault>) {
        let wants_reply =
            (is_request_due || self.session.credits() == Some(1)) && self.can_request(round);
        let is_empty = message.len() == MESSAGE_HEADER;
        let has_credit = self.session.spend_credit(is_empty);
        if let Some(header) = message.first_chunk_mut() {
            *header = self.tag.emit();
        }
        let trailer =
            Trailer { sequence, wants_reply, has_waited: false, is_oldest, is_retransmission };
        self.session.seal(&mut message, trailer);
        let message = pool.share(message);
        let mut outcome = if has_credit { Ok(()) } else { Err(Fault::Limit) };
        if wants_reply {
            outcome = outcome.and_then(|()| self.note_request(round));
        }
        let outcome = outcome.and_then(|()| {
            let mut ring = round.guard.ring(self.id).ok_or(Fault::Closed)?;
            self.has_unposted = true;
            ring.map(message.clone()).map(drop).map_err(|_| Fault::Limit)
        });
        (message, outcome)
    }

    /// Records that the newest message asks for a reply, and posts a buffer for it if need be.
    fn note_request<Q: Queue>(&mut self, round: &mut Round<'_, Q>) -> Result<(), Fault> {
        if self.reply_buffers == self.requests.len() {
            self.post_reply_buffer(round)?;
        }
        if self.requests.is_empty() {
            self.lateness.wait(self.estimate.patience(self.in_flight()), round.now);
        }
        self.requested = Position { messages: self.session.count(), bytes: self.sent_bytes };
        (self.last_request, self.request_at) = (Some(round.now), None);
        let request = Request {
            end: self.requested,
            sent_at: round.now,
            in_flight: self.in_flight(),
            flight_since: self.flight_since,
        };
        self.requests.try_push(request).map_err(|_| Fault::Limit)
    }

    fn post_reply_buffer<Q: Queue>(&mut self, round: &mut Round<'_, Q>) -> Result<(), Fault> {
        let mut ring = round.guard.ring(self.id).ok_or(Fault::Closed)?;
        let queue = round.queues.get_mut(self.rail.index()).ok_or(Fault::Closed)?;
        let buffer = queue.reply_buffers().pop().ok_or(Fault::Limit)?;
        self.reply_buffers += 1;
        queue.await_reply(ring.queue(), self.id, buffer).map_err(Fault::during("post a receive"))
    }

    /// Sends the empty messages that are due, and offers all new slots to the connection. `oldest` is
    /// the number of the lane's oldest unacknowledged message.
    #[inline]
    pub fn post<Q: Queue>(
        &mut self,
        oldest: u64,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) -> Result<(), Fault> {
        if self.requests.is_empty() && self.request_at.is_some_and(|at| at <= round.now) {
            self.request_at = Some(round.now + REQUEST_INTERVAL);
            if self.can_request(round) {
                self.send_empty(oldest, true, pool, round)?;
            }
            // No reply will bring the missing slot or credit, so this ring must be able to stall.
            let is_full = round.guard.ring(self.id).is_some_and(|ring| ring.is_full());
            if self.lateness.is_idle() && (is_full || self.session.credits() == Some(0)) {
                self.lateness.wait(self.estimate.patience(0), round.now);
            }
        }
        if self.credits_at.is_some_and(|at| at <= round.now) {
            self.return_credits(oldest, pool, round)?;
        }
        if std::mem::take(&mut self.has_unposted) { self.offer_slots(round) } else { Ok(()) }
    }

    /// Offers the connection the slots that it has not taken yet.
    #[inline]
    pub fn offer_slots<Q: Queue>(&self, round: &mut Round<'_, Q>) -> Result<(), Fault> {
        post_ring(self.id, self.rail, round)
    }

    /// Sends a message without frames, if there is a slot, a credit and a buffer for it.
    fn send_empty<Q: Queue>(
        &mut self,
        oldest: u64,
        wants_reply: bool,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) -> Result<(), Fault> {
        let message = self.can_send(round).then(|| pool.take_with(&[])).flatten();
        let Some(message) = message else { return Ok(()) };
        let numbering = Numbering {
            sequence: oldest,
            is_oldest: true,
            is_retransmission: false,
            is_last: true,
        };
        let (message, outcome) = self.map(message, numbering, wants_reply, pool, round);
        pool.release(message);
        outcome
    }

    /// Gives back the credits that the ring has not needed lately, by spending each on an empty message.
    #[cold]
    fn return_credits<Q: Queue>(
        &mut self,
        oldest: u64,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) -> Result<(), Fault> {
        let unused = self.session.take_unused_credits();
        // A ring at its limit has messages waiting, which have not spent their credits yet.
        if self.in_flight() < self.estimate.limit() && self.lateness.is_timely() {
            for _ in 0..unused {
                self.send_empty(oldest, false, pool, round)?;
            }
        }
        self.credits_at = self.session.has_spare_credits().then(|| round.now + CREDIT_INTERVAL);
        Ok(())
    }

    /// Takes back a reply buffer, and handles the reply in it.
    pub fn take_reply<Q: Queue>(
        &mut self,
        reply: ReplyCompletion,
        round: &mut Round<'_, Q>,
    ) -> Result<Answer, Fault> {
        let ReplyCompletion { mut buffer, is_ok, .. } = reply;
        let parsed = if is_ok {
            self.session.handle_reply(&mut buffer).map_err(Fault::Goodbye)
        } else {
            Err(cause_of_end(self.id, round))
        };
        let queue = round.queues.get_mut(self.rail.index()).ok_or(Fault::Closed)?;
        let is_plentiful = queue.can_spare_reply_buffer(false);
        queue.reply_buffers().push(buffer);
        self.reply_buffers = self.reply_buffers.saturating_sub(1);
        let acknowledgement = parsed?;
        let asked = self.acknowledge(acknowledgement.count, round.now).ok_or(Goodbye::Protocol)?;
        if self.session.has_spare_credits() {
            self.credits_at.get_or_insert(round.now + CREDIT_INTERVAL);
        }
        // With a buffer posted, the ring learns at once when its connection ends, and other rings
        // cannot leave it without one.
        if self.reply_buffers == 0 && (is_plentiful || !self.is_settled()) {
            self.post_reply_buffer(round)?;
        }
        Ok(Answer { acknowledgement, asked })
    }

    /// Ends the requests among the first `count` messages. Returns when the newest of them was sent, or
    /// `None` if there is none.
    fn acknowledge(&mut self, count: u64, now: Instant) -> Option<Instant> {
        let answered = self.requests.iter().take_while(|it| it.end.messages <= count).count();
        let request = self.requests.drain(..answered).next_back()?;
        self.acknowledged = Position { messages: count, bytes: request.end.bytes };
        if count == self.session.count() {
            self.acknowledged.bytes = self.sent_bytes;
            (self.requested, self.request_at) = (self.acknowledged, None);
        }
        if self.lateness.is_abandoned() {
            self.estimate.restart(now - request.sent_at);
            self.resumed = now;
        }
        // A request that waited through an outage says nothing about the path's usual times, and would
        // make the next outage take longer to notice.
        if request.sent_at >= self.resumed {
            self.estimate.learn(Sample {
                round_trip: now - request.sent_at,
                bytes: request.in_flight,
                interval: now - request.flight_since.min(request.sent_at),
            });
        }
        self.flight_since = now;
        self.lateness.note_answer(now);
        if let Some(next) = self.requests.first() {
            let bytes = next.end.bytes - self.acknowledged.bytes;
            self.lateness.wait(self.estimate.patience(bytes), now);
        }
        self.counters.rate.set(self.estimate.rate());
        self.counters
            .round_trip_ns
            .set(self.estimate.round_trip().as_nanos().try_into().unwrap_or(u64::MAX));
        Some(request.sent_at)
    }

    /// When the ring must next be visited, even if nothing arrives.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let request_at = self.request_at.filter(|_| self.requests.is_empty());
        earliest([request_at, self.credits_at, self.lateness.deadline()])
    }
}
