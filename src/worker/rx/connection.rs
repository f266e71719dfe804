//! One inbound connection in its worker: the messages that arrive on it, its receive buffers, and
//! its replies.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::delivery::{Delivery, Destination};
use super::shared_queue::ClosedConnection;
use super::streams::{Arrival, StreamKey, Streams};
use super::windows::{Demand, Window, Windows};
use crate::pool::Buffer;
use crate::rail::{ConnId, Origin, Queue};
use crate::ring::counter::Counter;
use crate::wire::{
    self, Acknowledgement, Goodbye, MAX_REPLY, RECORDS_FOLLOW, ReceiverProtocol, TRAILER, Tag,
    Trailer,
};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::Loss;
use crate::worker::device::Device;
use crate::worker::orders::{Admitted, Answer, Authenticated, Report};
use crate::worker::rail_queues::RailQueue;

/// How long a connection that is ending may wait to say goodbye.
///
/// The goodbye waits for the previous reply to complete, and the close waits for the goodbye to
/// complete. Either completion may never come, and without a timeout the sender would keep sending
/// for ever.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);

/// The buffers that replies are sent from.
pub struct ReplyBuffers {
    free: Vec<Buffer>,
    /// How many free buffers only authenticated connections may take. Strangers that never read
    /// their replies must not hold up the credits of members.
    reserve: usize,
    records: Vec<u8>,
}

impl ReplyBuffers {
    pub fn new(free: Vec<Buffer>) -> Self {
        Self { reserve: free.len() / 4, free, records: Vec::with_capacity(MAX_REPLY) }
    }

    pub fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// Writes the reply that is due into a buffer. Returns `None` if no buffer is free.
    fn write(
        &mut self,
        session: &mut ReceiverProtocol,
        credit: Option<u16>,
        stream: Acknowledgement,
    ) -> Option<Buffer> {
        let mut buffer = self.free.pop()?;
        self.records.clear();
        session.reply(credit, stream, &mut self.records);
        buffer.set_len(0);
        buffer.extend(&self.records);
        Some(buffer)
    }
}

enum AcceptState<I> {
    /// The rail has not created the QP yet.
    Admitted,
    /// The QP exists. The rail accepts the connection once it has a receive buffer.
    Prepared(I),
    Open(I),
    /// The control thread has been asked to close the connection, and nothing more is posted.
    Ended,
}

/// The send of a connection's last reply.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReplySend {
    Complete,
    Pending,
    /// It was pending at the last [check](InboundConnection::end_if_reply_is_stuck) too.
    Overdue,
}

/// What a connection is used for.
enum Purpose {
    /// The sender is not authenticated yet. `sequence` is the number in its last flight's trailer.
    Handshake { sequence: u64 },
    /// A ping or a probe. It gets replies, but delivers no frames.
    Test,
    /// It carries the packets from one queue of a peer.
    Stream { key: StreamKey, delivery: Delivery, messages: Arc<Counter> },
}

pub struct InboundConnection<Q: Queue> {
    id: ConnId,
    tag: Tag,
    /// It is `None` until the rail has created the QP.
    origin: Option<Origin>,
    state: AcceptState<Q::InboundHandle>,
    session: ReceiverProtocol,
    purpose: Purpose,
    /// The connection's own receive queue, or `None` if it uses the shared queue.
    window: Option<Window>,
    last_reply: ReplySend,
    is_scheduled: bool,
    /// When a message first arrived while the session was ending.
    ending_since: Option<Instant>,
}

impl<Q: Queue> InboundConnection<Q> {
    pub fn new(admitted: &Admitted, window: Option<Window>) -> Self {
        Self {
            id: admitted.id,
            tag: admitted.tag,
            origin: None,
            state: AcceptState::Admitted,
            session: ReceiverProtocol::new(),
            purpose: Purpose::Handshake { sequence: 0 },
            window,
            last_reply: ReplySend::Complete,
            is_scheduled: false,
            ending_since: None,
        }
    }

    pub fn id(&self) -> ConnId {
        self.id
    }

    #[inline]
    pub fn origin(&self) -> Option<Origin> {
        self.origin
    }

    #[inline]
    pub fn delivery(&mut self) -> Option<&mut Delivery> {
        if let Purpose::Stream { delivery, .. } = &mut self.purpose { Some(delivery) } else { None }
    }

    pub fn kind_at_close(&self) -> ClosedConnection {
        match self.purpose {
            Purpose::Stream { .. } => ClosedConnection::Stream,
            Purpose::Handshake { .. } if self.origin.is_some() => ClosedConnection::Unauthenticated,
            Purpose::Handshake { .. } | Purpose::Test => ClosedConnection::Harmless,
        }
    }

    pub fn window(&self) -> Option<&Window> {
        self.window.as_ref()
    }

    /// Puts the connection on the list for [`Self::post_buffers_and_replies`], unless it is already
    /// there.
    #[inline]
    pub fn schedule(&mut self, due: &mut Vec<Tag>) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            due.push(self.tag);
        }
    }

    pub fn prepare(
        &mut self,
        handle: Q::InboundHandle,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        self.origin = Some(Q::origin(&handle));
        match queue.start_receiving(&handle) {
            Ok(()) => self.state = AcceptState::Prepared(handle),
            Err(_) => self.end(reporter),
        }
    }

    pub fn stream(&self) -> Option<StreamKey> {
        if let Purpose::Stream { key, .. } = self.purpose { Some(key) } else { None }
    }

    /// Takes the control thread's answer to a flight.
    pub fn answer(&mut self, answer: Answer, streams: &mut Streams) {
        match (answer, &self.purpose) {
            (Answer::Refuse(goodbye), _) => self.session.refuse(goodbye),
            (Answer::Flight(flight), _) => self.session.answer(flight),
            (Answer::Open(authenticated), &Purpose::Handshake { sequence }) => {
                let Authenticated { flight, ciphers, peer, traffic, messages, stream, certified } =
                    *authenticated;
                self.session.open(flight, ciphers);
                self.purpose = stream.map_or(Purpose::Test, |stream| Purpose::Stream {
                    key: streams.join(peer, stream, sequence),
                    delivery: Delivery::new(peer, traffic, certified.as_deref()),
                    messages,
                });
            }
            (Answer::Open(_), Purpose::Test | Purpose::Stream { .. }) => {}
        }
    }

    fn count_drops(&self, reason: Loss, packets: u64, round: &Round<'_, Q>) {
        match &self.purpose {
            Purpose::Stream { delivery, .. } => delivery.count_drops(reason, packets, round),
            _ => round.reporter.count_drops(reason, packets, None),
        }
    }

    /// Handles the body of a message, which is all that follows the tag. Returns true if the
    /// connection may then need receive buffers, or have a reply to send.
    #[inline]
    pub fn receive(
        &mut self,
        body: &mut [u8],
        destination: &mut Destination<'_, impl Device>,
        windows: Option<&mut Windows>,
        round: &Round<'_, Q>,
    ) -> bool {
        let end = body.last_chunk::<TRAILER>().copied();
        let Ok(mut body) = self.session.decrypt(body) else {
            self.end_if_overdue(round);
            return self.drop_unauthenticated(end, windows, round);
        };
        let trailer = self.session.take_trailer(&mut body).ok();
        let number = trailer.map_or(0, |trailer| trailer.sequence);
        let mut may_owe_reply = trailer.is_some_and(|trailer| trailer.wants_reply);
        let mut demand = match trailer {
            Some(_) if body.is_empty() => Demand::Less,
            Some(trailer) if trailer.has_waited => Demand::More,
            _ => Demand::Steady,
        };
        let takes_frames = self.session.is_open() && self.stream().is_some();
        let rest = match trailer {
            Some(trailer) if takes_frames => self.deliver(body, trailer, destination, round),
            Some(_) => body,
            None => {
                self.count_drops(Loss::BadFrame, wire::count_frames(body).max(1), round);
                &mut []
            }
        };
        // Only a message that could deliver frames may make the window grow.
        if !rest.is_empty() || !takes_frames || self.session.is_ending() {
            self.take_records(rest, number, round);
            self.end_if_overdue(round);
            demand = Demand::Same;
            may_owe_reply = true;
        }
        let Some((windows, window)) = windows.zip(self.window.as_mut()) else {
            return may_owe_reply;
        };
        windows.note_message(window, demand);
        true
    }

    /// Delivers a message if its turn has come, with the early messages that were waiting for it.
    /// Returns what follows the frames that it has delivered.
    #[inline]
    fn deliver<'a>(
        &mut self,
        body: &'a mut [u8],
        trailer: Trailer,
        destination: &mut Destination<'_, impl Device>,
        round: &Round<'_, Q>,
    ) -> &'a mut [u8] {
        let Purpose::Stream { key, delivery, messages } = &mut self.purpose else { return body };
        messages.add(1);
        let counters = round.reporter.counters();
        if trailer.is_oldest {
            destination.streams.skip_to(*key, trailer.sequence);
            deliver_early(*key, delivery, destination, round);
        }
        if !wire::has_frames(body) {
            return body;
        }
        match destination.streams.arrive(*key, trailer, body) {
            Arrival::Next { has_followers } => {
                let rest = delivery.deliver(body, destination, round);
                if has_followers {
                    deliver_early(*key, delivery, destination, round);
                }
                return rest;
            }
            Arrival::Early => {}
            Arrival::Repeated => counters.repeated.add(1),
            Arrival::Dropped(reason) => {
                delivery.count_drops(reason, wire::count_frames(body), round);
                deliver_early(*key, delivery, destination, round);
            }
            // The sender retransmits what a closed connection has carried, so nothing is lost.
            Arrival::NoRoom => self.session.refuse(Goodbye::Protocol),
        }
        &mut []
    }

    /// Counts a message that failed authentication. It may be genuine, and have failed only because
    /// an earlier message was lost. So it counts as the number of packets that its trailer, `end`,
    /// states.
    #[cold]
    fn drop_unauthenticated(
        &mut self,
        end: Option<[u8; TRAILER]>,
        windows: Option<&mut Windows>,
        round: &Round<'_, Q>,
    ) -> bool {
        let packets = end.map_or(0, |end| wire::count_packets(&end));
        self.count_drops(Loss::Forged, packets.max(1), round);
        if let Some((windows, window)) = windows.zip(self.window.as_mut()) {
            windows.note_message(window, Demand::Same);
        }
        true
    }

    #[cold]
    fn end_if_overdue(&mut self, round: &Round<'_, Q>) {
        if self.session.is_ending()
            && round.now - *self.ending_since.get_or_insert(round.now) >= GOODBYE_TIMEOUT
        {
            self.session.skip_goodbye();
            self.end(round.reporter);
        }
    }

    /// Handles what is left of a message after its frames: either records, such as a flight, or
    /// malformed bytes.
    #[cold]
    fn take_records(&mut self, rest: &[u8], number: u64, round: &Round<'_, Q>) {
        if let Some(records) = rest.strip_prefix(&RECORDS_FOLLOW) {
            if let Some(flight) = self.session.handle_records(records)
                && let Purpose::Handshake { sequence } = &mut self.purpose
            {
                *sequence = number;
                round.reporter.send(Report::Flight(self.id, flight));
            }
            return;
        }
        if !self.session.is_open() {
            self.session.handle_records(&[]);
        }
        // The sender retransmits what arrives on a stream's connection while that is ending.
        let is_retransmitted = self.stream().is_some() && self.session.is_ending();
        if !rest.is_empty() && !is_retransmitted {
            self.count_drops(Loss::BadFrame, wire::count_frames(rest).max(1), round);
        }
    }

    /// Begins to end the connection, because a message without its tag has arrived on it.
    pub fn refuse_wrong_tag(&mut self, windows: Option<&mut Windows>, round: &Round<'_, Q>) {
        if let Some((windows, window)) = windows.zip(self.window.as_mut()) {
            windows.note_message(window, Demand::Same);
        }
        self.session.refuse(Goodbye::Forged);
        self.end_if_overdue(round);
    }

    pub fn complete_reply(&mut self) {
        self.last_reply = ReplySend::Complete;
    }

    /// Ends the connection if the same reply was pending at the last call. The reply's buffer then comes
    /// back when the QP is destroyed.
    pub fn end_if_reply_is_stuck(&mut self, reporter: &Reporter<Q>) {
        match self.last_reply {
            ReplySend::Complete => {}
            ReplySend::Pending => self.last_reply = ReplySend::Overdue,
            ReplySend::Overdue => self.end(reporter),
        }
    }

    /// Stops posting to the connection, and asks the control thread to close it.
    pub fn end(&mut self, reporter: &Reporter<Q>) {
        if !matches!(std::mem::replace(&mut self.state, AcceptState::Ended), AcceptState::Ended) {
            reporter.send(Report::Ended(self.id, self.session.goodbye()));
        }
    }

    /// Fills the window, and sends the reply that is due. Returns false if either must wait for a
    /// buffer.
    #[inline]
    pub fn post_buffers_and_replies(
        &mut self,
        windows: Option<&mut Windows>,
        replies: &mut ReplyBuffers,
        streams: &Streams,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) -> bool {
        let outcome = self.fill_window(windows, queue).and_then(|is_filled| {
            let has_replied = self.reply(replies, streams, queue)?;
            Ok(is_filled && has_replied)
        });
        // Our goodbye must have been sent before the connection is halted.
        let is_over = self.last_reply == ReplySend::Complete && self.session.goodbye().is_some();
        if outcome.is_err() || is_over {
            self.end(reporter);
        }
        if self.window.as_ref().is_none_or(|window| !window.is_empty()) {
            self.state = match std::mem::replace(&mut self.state, AcceptState::Ended) {
                AcceptState::Prepared(handle) => {
                    reporter.send(Report::Ready(self.id));
                    AcceptState::Open(handle)
                }
                other => other,
            };
        }
        self.is_scheduled = matches!(outcome, Ok(false));
        !self.is_scheduled
    }

    /// Posts buffers to the connection's own queue. Returns false if too few were free.
    #[inline]
    fn fill_window(
        &mut self,
        windows: Option<&mut Windows>,
        queue: &mut RailQueue<Q>,
    ) -> io::Result<bool> {
        let (AcceptState::Prepared(handle) | AcceptState::Open(handle)) = &self.state else {
            return Ok(true);
        };
        let Some((windows, window)) = windows.zip(self.window.as_mut()) else { return Ok(true) };
        while let Some(buffer) = windows.take(window) {
            queue.post_own(handle, self.tag, buffer)?;
        }
        Ok(window.is_full())
    }

    /// Sends a reply if one is due. Returns false if no reply buffer was free.
    #[inline]
    fn reply(
        &mut self,
        replies: &mut ReplyBuffers,
        streams: &Streams,
        queue: &mut RailQueue<Q>,
    ) -> io::Result<bool> {
        let AcceptState::Open(handle) = &self.state else { return Ok(true) };
        let credit = self.window.as_ref().map(Window::credit);
        let has_buffers = self.window.as_ref().is_none_or(|window| !window.is_empty());
        if self.last_reply != ReplySend::Complete || !self.session.has_reply(has_buffers) {
            return Ok(true);
        }
        if matches!(self.purpose, Purpose::Handshake { .. }) && replies.free() <= replies.reserve {
            return Ok(false);
        }
        let stream = self.stream().map(|key| streams.acknowledgement(key)).unwrap_or_default();
        let Some(reply) = replies.write(&mut self.session, credit, stream) else {
            return Ok(false);
        };
        if let Some(window) = &mut self.window {
            window.note_announced();
        }
        self.last_reply = ReplySend::Pending;
        queue.post_reply(handle, self.tag, reply).map(|()| true)
    }
}

/// Delivers the early messages of a stream whose turn has come.
fn deliver_early<Q: Queue>(
    key: StreamKey,
    delivery: &mut Delivery,
    destination: &mut Destination<'_, impl Device>,
    round: &Round<'_, Q>,
) {
    while let Some(mut frames) = destination.streams.pop_due(key, round.reporter.counters()) {
        let rest = delivery.deliver(&mut frames, destination, round);
        if !rest.is_empty() {
            delivery.count_drops(Loss::BadFrame, wire::count_frames(rest).max(1), round);
        }
    }
}
