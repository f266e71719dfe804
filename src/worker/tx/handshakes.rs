//! The outbound connections whose handshake is under way.
//!
//! The control thread runs each handshake, and the worker only carries its flights. A ring stays in
//! this table until it is handed to its lane, or until it dies. The ring of a ping has no lane.
//!
//! A message that finds no buffer waits here, so a storm of connections is slow but does not fail.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::lane::ReplyCompletion;
use crate::pool::{Buffer, Pool};
use crate::rail::{ConnId, Fault, PeerId, Queue, RailId};
use crate::ring::{Live, RingId};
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
/// waits for a newer one, and its lane is sure to get a buffer for the first credits.
enum ReplyBuffer {
    Missing,
    Held(Buffer),
    Posted,
}

/// A ring whose handshake has succeeded, with what its lane needs in order to send on it.
pub struct EstablishedRing {
    pub ring: RingId,
    pub rail: RailId,
    pub tag: Tag,
    pub session: Box<SenderProtocol>,
    /// The least time that a send of the handshake took to complete.
    pub path_delay: Option<Duration>,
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
    path_delay: Option<Duration>,
}

/// A message that is in its ring, and holds a send buffer.
struct PendingSend {
    ring: RingId,
    since: Instant,
}

#[derive(Default)]
pub struct Handshakes {
    by_ring_index: FxHashMap<u16, OutboundHandshake>,
    /// The rings that have an unsent message, oldest first.
    waiting: Vec<RingId>,
    sending: Vec<PendingSend>,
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
            path_delay: None,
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
        pool: &mut Pool,
        sequence_of: impl Fn(PeerId) -> Option<u64>,
        round: &mut Round<'_, Q>,
    ) {
        self.note_completed_sends(round);
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain(|&ring| {
            if pool.is_low() && self.sending.len() >= BUFFERS_OF_A_LOW_POOL {
                return true;
            }
            let Some(handshake) = self.get(ring) else { return false };
            let sequence = handshake.peer.and_then(&sequence_of).unwrap_or(0);
            match handshake.post(sequence, pool, round) {
                Ok(true) => self.sending.push(PendingSend { ring, since: round.now }),
                Ok(false) => return true,
                Err(fault) => self.fail(ring, fault, round),
            }
            false
        });
        self.waiting = waiting;
    }

    /// Times the sends that have completed, and forgets them.
    fn note_completed_sends<Q: Queue>(&mut self, round: &mut Round<'_, Q>) {
        self.sending.retain(|send| {
            let handshake = self.by_ring_index.get_mut(&send.ring.index());
            let Some((handshake, ring)) = handshake.zip(round.guard.ring(send.ring)) else {
                return false;
            };
            if ring.fill() == 0 {
                let time = round.now - send.since;
                handshake.path_delay = Some(handshake.path_delay.map_or(time, |it| it.min(time)));
            }
            ring.fill() > 0
        });
    }

    /// Posts the ring at `index` again, because its connection has room. Returns false if no
    /// handshake has that ring.
    pub fn resume<Q: Queue>(&mut self, index: u16, round: &mut Round<'_, Q>) -> bool {
        let Some(handshake) = self.by_ring_index.get(&index) else { return false };
        if let Err(fault) = handshake.post_ring(round) {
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
            let ring = round.guard.ring(ring);
            Err(ring.map_or(Fault::Closed, |mut ring| Q::cause_of_end(ring.queue())))
        };
        handshake.reply = ReplyBuffer::Held(buffer);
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
        if let Some(killed) = round.guard.ring(ring).and_then(Live::kill) {
            round.reporter.send(Report::Killed(killed, Some(fault)));
        }
        self.remove(ring, round.queues);
    }

    /// Takes a ring out of the table, and frees its reply buffer.
    pub fn remove<Q>(
        &mut self,
        ring: RingId,
        queues: &mut [RailQueue<Q>],
    ) -> Option<EstablishedRing> {
        self.get(ring)?;
        let OutboundHandshake { connection, tag, session, reply, path_delay, .. } =
            self.by_ring_index.remove(&ring.index())?;
        self.by_ring_index.shrink_to(4 * self.by_ring_index.len() + 4);
        let rail = connection.rail();
        if let ReplyBuffer::Held(buffer) = reply {
            free_reply_buffer(buffer, rail, queues);
        }
        Some(EstablishedRing { ring, rail, tag, session, path_delay })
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
        pool: &mut Pool,
        round: &mut Round<'_, Q>,
    ) -> Result<bool, Fault> {
        let mut ring = round.guard.ring(self.ring).ok_or(Fault::Closed)?;
        let queue = round.queues.get_mut(self.connection.rail().index()).ok_or(Fault::Closed)?;
        if ring.is_full() || pool.free() == 0 {
            return Ok(false);
        }
        let reply = match std::mem::replace(&mut self.reply, ReplyBuffer::Posted) {
            ReplyBuffer::Posted => return Ok(false),
            ReplyBuffer::Held(buffer) => Some(buffer),
            ReplyBuffer::Missing => queue.reply_buffers().pop(),
        };
        let Some(reply) = reply else {
            self.reply = ReplyBuffer::Missing;
            return Ok(false);
        };
        queue
            .await_reply(ring.queue(), self.ring, reply)
            .map_err(Fault::during("post a receive"))?;
        // The last reply must have brought a credit, if the receiver uses credits.
        let trailer =
            self.session.trailer(sequence, true).ok_or(Fault::Goodbye(Goodbye::Protocol))?;
        let mut message = pool.take().ok_or(Fault::Limit)?;
        message.set_len(0);
        message.extend(&self.tag.emit());
        message.extend(&self.unsent.take().unwrap_or_default());
        self.session.seal(&mut message, trailer);
        if let Err(message) = ring.map(message) {
            pool.put(message);
            return Err(Fault::Limit);
        }
        self.post_ring(round).map(|()| true)
    }

    /// Offers the ring's message to the connection. On tcp a socket may take it in parts.
    fn post_ring<Q: Queue>(&self, round: &mut Round<'_, Q>) -> Result<(), Fault> {
        let ring = round.guard.ring(self.ring).ok_or(Fault::Closed)?;
        let queue = round.queues.get_mut(self.connection.rail().index()).ok_or(Fault::Closed)?;
        let posted = ring.post_chains(|connection, chain| queue.post_send(connection, &chain));
        posted.map_err(|(error, killed)| {
            if let Some(killed) = killed {
                let fault = Fault::during("post a send")(error);
                round.reporter.send(Report::Killed(killed, Some(fault)));
            }
            Fault::Closed
        })
    }
}

fn free_reply_buffer<Q>(buffer: Buffer, rail: RailId, queues: &mut [RailQueue<Q>]) {
    if let Some(queue) = queues.get_mut(rail.index()) {
        queue.reply_buffers().push(buffer);
    }
}
