//! The outbound connections whose handshake is under way.
//!
//! The control thread runs each handshake, and the worker only carries its flights. A ring stays in
//! this table until it is handed to its lane, or until it dies. The ring of a ping has no lane.
//!
//! A message that finds no buffer waits here, so a storm of connections is slow but does not fail.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::rings::{ReplyCompletion, cause_of_end, kill_ring, post_ring};
use super::send_pool::SendPool;
use crate::pool::Buffer;
use crate::rail::{ConnId, Fault, PeerId, Queue, RailId};
use crate::ring::RingId;
use crate::wire::{Goodbye, SenderProtocol, Tag};
use crate::worker::context::Round;
use crate::worker::orders::{NewRing, Report};
use crate::worker::rail_queues::RailQueue;

/// How many send buffers the handshakes may hold while the pool is low. Packets cannot starve the
/// handshakes, which have the first choice of free buffers, and this limit protects the packets.
const BUFFERS_OF_A_LOW_POOL: usize = 4;

/// The buffer in which a handshake receives its replies.
///
/// A handshake keeps it from its first message to its end. So a handshake that has begun never
/// waits for a newer one.
enum ReplyBuffer {
    Missing,
    Held(Buffer),
    /// The message that asks for the reply was posted at this time.
    Posted(Instant),
}

/// A ring whose handshake has succeeded, with what its lane needs in order to send on it.
pub struct EstablishedRing {
    pub rail: RailId,
    pub tag: Tag,
    pub session: Box<SenderProtocol>,
    /// The least time that a reply of the handshake took.
    pub round_trip: Duration,
}

struct OutboundHandshake {
    connection: ConnId,
    ring: RingId,
    tag: Tag,
    peer: Option<PeerId>,
    session: Box<SenderProtocol>,
    reply: ReplyBuffer,
    /// The body of the next message, until it has entered the ring.
    unsent: Option<Vec<u8>>,
    round_trip: Option<Duration>,
}

#[derive(Default)]
pub struct Handshakes {
    by_ring_index: FxHashMap<u16, OutboundHandshake>,
    /// The rings that have an unsent message, oldest first.
    waiting: Vec<RingId>,
    /// The rings whose message holds a send buffer.
    sending: Vec<RingId>,
}

impl Handshakes {
    pub fn start<Q>(&mut self, new: NewRing, queues: &mut [RailQueue<Q>]) {
        let NewRing { connection, ring, tag, peer, flight } = new;
        // An index can be used again before the worker has heard that its last ring was halted.
        if let Some(previous) = self.by_ring_index.get(&ring.index()) {
            self.remove(previous.ring, queues);
        }
        let handshake = OutboundHandshake {
            connection,
            ring,
            tag,
            peer,
            session: Box::new(SenderProtocol::new()),
            reply: ReplyBuffer::Missing,
            unsent: None,
            round_trip: None,
        };
        self.by_ring_index.insert(ring.index(), handshake);
        self.send_flight(ring, &flight);
    }

    pub fn send_flight(&mut self, ring: RingId, flight: &[u8]) {
        self.send(ring, SenderProtocol::flight_message(flight));
    }

    pub fn send_goodbye(&mut self, ring: RingId, goodbye: Goodbye) {
        self.send(ring, SenderProtocol::goodbye_message(goodbye));
    }

    fn send(&mut self, ring: RingId, body: Vec<u8>) {
        if self.get(ring).is_some_and(|handshake| handshake.unsent.replace(body).is_none()) {
            self.waiting.push(ring);
        }
    }

    fn get(&mut self, ring: RingId) -> Option<&mut OutboundHandshake> {
        self.by_ring_index.get_mut(&ring.index()).filter(|handshake| handshake.ring == ring)
    }

    /// Whether any message is unsent, or has yet to complete.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.waiting.is_empty() || !self.sending.is_empty()
    }

    /// Posts the unsent messages for which there are buffers. `sequence_of` gives the number of the
    /// next message in a peer's lane.
    #[cold]
    pub fn post<Q: Queue>(
        &mut self,
        pool: &mut SendPool,
        sequence_of: impl Fn(PeerId) -> Option<u64>,
        round: &mut Round<'_, Q>,
    ) {
        self.sending.retain(|&ring| round.guard.ring(ring).is_some_and(|ring| ring.fill() > 0));
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain(|&ring| {
            if pool.is_low() && self.sending.len() >= BUFFERS_OF_A_LOW_POOL {
                return true;
            }
            let Some(handshake) = self.get(ring) else { return false };
            let sequence = handshake.peer.and_then(&sequence_of).unwrap_or(0);
            match handshake.post(sequence, pool, round) {
                Ok(true) => self.sending.push(ring),
                Ok(false) => return true,
                Err(fault) => self.fail(ring, fault, round),
            }
            false
        });
        self.waiting = waiting;
    }

    /// Posts the ring at `index` again, because its connection has room. Returns false if no
    /// handshake has that ring.
    pub fn resume<Q: Queue>(&mut self, index: u16, round: &mut Round<'_, Q>) -> bool {
        let Some(handshake) = self.by_ring_index.get(&index) else { return false };
        if let Err(fault) = post_ring(handshake.ring, handshake.connection.rail(), round) {
            self.fail(handshake.ring, fault, round);
        }
        true
    }

    /// Handles a reply, or the end of a connection. If the ring has no handshake, only the buffer
    /// is taken back.
    #[cold]
    pub fn take_reply<Q: Queue>(&mut self, reply: ReplyCompletion, round: &mut Round<'_, Q>) {
        let ReplyCompletion { ring, rail, buffer, is_ok } = reply;
        let Some(handshake) = self.get(ring) else {
            return free_reply_buffer(buffer, rail, round.queues);
        };
        let outcome = if is_ok {
            handshake.session.handle_handshake_reply(&buffer).map_err(Fault::Goodbye)
        } else {
            Err(cause_of_end(ring, round))
        };
        if let ReplyBuffer::Posted(since) =
            std::mem::replace(&mut handshake.reply, ReplyBuffer::Held(buffer))
        {
            let time = round.now - since;
            handshake.round_trip = Some(handshake.round_trip.map_or(time, |least| least.min(time)));
        }
        match outcome {
            Err(fault) => self.fail(ring, fault, round),
            // The unsent message is a goodbye, so the receiver's flight no longer matters.
            Ok(_) if handshake.unsent.is_some() => {}
            Ok(Some(flight)) => round.reporter.send(Report::Flight(handshake.connection, flight)),
            // An empty flight asks for the next part of the receiver's flight.
            Ok(None) => self.send_flight(ring, &[]),
        }
    }

    fn fail<Q: Queue>(&mut self, ring: RingId, fault: Fault, round: &mut Round<'_, Q>) {
        kill_ring(ring, Some(fault), round);
        self.remove(ring, round.queues);
    }

    /// Takes a ring out of the table, and frees its reply buffer.
    pub fn remove<Q>(
        &mut self,
        ring: RingId,
        queues: &mut [RailQueue<Q>],
    ) -> Option<EstablishedRing> {
        self.get(ring)?;
        let OutboundHandshake { connection, tag, session, reply, round_trip, .. } =
            self.by_ring_index.remove(&ring.index())?;
        self.by_ring_index.shrink_to(4 * self.by_ring_index.len() + 4);
        let rail = connection.rail();
        if let ReplyBuffer::Held(buffer) = reply {
            free_reply_buffer(buffer, rail, queues);
        }
        Some(EstablishedRing { rail, tag, session, round_trip: round_trip.unwrap_or_default() })
    }

    /// Forgets the handshakes of a rail that has stopped. Their reply buffers are dropped, because
    /// they are not registered with the rail's next queue.
    pub fn forget_rail(&mut self, rail: RailId) {
        self.by_ring_index.retain(|_, handshake| handshake.connection.rail() != rail);
    }
}

impl OutboundHandshake {
    /// Posts the reply buffer and then the unsent message. Returns false if the message must wait.
    fn post<Q: Queue>(
        &mut self,
        sequence: u64,
        pool: &mut SendPool,
        round: &mut Round<'_, Q>,
    ) -> Result<bool, Fault> {
        let mut ring = round.guard.ring(self.ring).ok_or(Fault::Closed)?;
        let queue = round.queues.get_mut(self.connection.rail().index()).ok_or(Fault::Closed)?;
        if ring.is_full() || pool.free() == 0 || matches!(self.reply, ReplyBuffer::Posted(_)) {
            return Ok(false);
        }
        let reply = match std::mem::replace(&mut self.reply, ReplyBuffer::Posted(round.now)) {
            ReplyBuffer::Held(buffer) => Some(buffer),
            _ => queue.take_reply_buffer_for_handshake(),
        };
        let Some(reply) = reply else {
            self.reply = ReplyBuffer::Missing;
            return Ok(false);
        };
        queue
            .await_reply(ring.queue(), self.ring, reply)
            .map_err(Fault::during("post a receive"))?;
        // The last reply must have brought a credit, if the receiver uses credits.
        let trailer = self.session.request(sequence).ok_or(Fault::Goodbye(Goodbye::Protocol))?;
        let mut message = pool.take().ok_or(Fault::Limit)?;
        message.set_len(0);
        message.extend(&self.tag.emit());
        message.extend(&self.unsent.take().unwrap_or_default());
        self.session.seal(&mut message, trailer);
        if let Err(message) = ring.map(pool.share(message)) {
            pool.release(message);
            return Err(Fault::Limit);
        }
        post_ring(self.ring, self.connection.rail(), round).map(|()| true)
    }
}

fn free_reply_buffer<Q>(buffer: Buffer, rail: RailId, queues: &mut [RailQueue<Q>]) {
    if let Some(queue) = queues.get_mut(rail.index()) {
        queue.reply_buffers().push(buffer);
    }
}
