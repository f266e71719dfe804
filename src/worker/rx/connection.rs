//! One inbound connection in its worker: the messages that arrive on it, its receive buffers, and
//! its replies.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::delivery::{Delivery, Destination};
use super::sequence_numbers::{Arrival, SequenceTracker, StreamId};
use super::windows::{Demand, Window, Windows};
use crate::pool::Buffer;
use crate::rail::{ConnId, Queue};
use crate::wire::{
    self, MAX_REPLY, PING_QUEUE, PROBE_QUEUE, RECORDS_FOLLOW, ReceiverProtocol, TRAILER, Tag,
};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::Loss;
use crate::worker::device::Device;
use crate::worker::orders::{Admitted, Report};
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
    records: Vec<u8>,
}

impl ReplyBuffers {
    pub fn new(free: Vec<Buffer>) -> Self {
        Self { free, records: Vec::with_capacity(MAX_REPLY) }
    }

    pub fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// Writes the reply that is due into a buffer. Returns `None` if no buffer is free.
    fn write(&mut self, session: &mut ReceiverProtocol, credit: Option<u16>) -> Option<Buffer> {
        let mut buffer = self.free.pop()?;
        self.records.clear();
        session.reply(credit, &mut self.records);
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

pub struct InboundConnection<Q: Queue> {
    id: ConnId,
    tag: Tag,
    sender_queue: u16,
    state: AcceptState<Q::InboundHandle>,
    session: ReceiverProtocol,
    /// It is `None` until the sender has greeted.
    tracker: Option<Arc<SequenceTracker>>,
    delivery: Delivery,
    /// The connection's own receive queue, or `None` if it uses the shared queue.
    window: Option<Window>,
    /// Whether the send of the last reply has yet to complete.
    is_replying: bool,
    is_scheduled: bool,
    /// When a message first arrived while the session was ending.
    ending_since: Option<Instant>,
}

impl<Q: Queue> InboundConnection<Q> {
    pub fn new(admitted: Admitted, window: Option<Window>) -> Self {
        let Admitted { id, tag, peer, sender_queue, traffic, replaces, introduction } = admitted;
        Self {
            id,
            tag,
            sender_queue,
            state: AcceptState::Admitted,
            session: ReceiverProtocol::new(introduction),
            tracker: None,
            delivery: Delivery::new(peer, traffic, replaces),
            window,
            is_replying: false,
            is_scheduled: false,
            ending_since: None,
        }
    }

    #[inline]
    pub fn delivery(&mut self) -> &mut Delivery {
        &mut self.delivery
    }

    /// Takes the tags of the older connections that must stop delivering, because this one has
    /// received a message. A greeting does not count, as their last messages may still be waiting
    /// in a queue.
    #[inline]
    pub fn take_replaced(&mut self) -> Vec<Tag> {
        if self.session.is_open() { self.delivery.take_replaced() } else { Vec::new() }
    }

    pub fn is_ping(&self) -> bool {
        self.sender_queue == PING_QUEUE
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
        match queue.start_receiving(&handle) {
            Ok(()) => self.state = AcceptState::Prepared(handle),
            Err(_) => self.end(reporter),
        }
    }

    pub fn tracker(&self) -> Option<&Arc<SequenceTracker>> {
        self.tracker.as_ref()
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
        let mut demand = Demand::Steady;
        let mut may_owe_reply = false;
        let mut number = 0;
        let end = body.last_chunk::<TRAILER>().copied();
        let Ok(mut body) = self.session.decrypt(body) else {
            self.end_if_overdue(round);
            return self.drop_unauthenticated(end, windows, round);
        };
        let takes_frames = self.session.is_open();
        if let Ok(trailer) = self.session.take_trailer(&mut body) {
            may_owe_reply = trailer.is_listening;
            if body.is_empty() {
                demand = Demand::Less;
            } else if trailer.has_waited {
                demand = Demand::More;
            }
            number = trailer.sequence;
            if let Some(tracker) = self.tracker.as_ref().filter(|_| wire::has_frames(body)) {
                match tracker.arrive(number) {
                    Arrival::New { missed: 0 } => {}
                    other => body = self.delivery.handle_out_of_sequence(other, body, round),
                }
            }
        } else {
            self.delivery.count_drops(Loss::BadFrame, wire::count_frames(body).max(1), round);
            body = &mut [];
        }
        let rest =
            if takes_frames { self.delivery.deliver(body, destination, round) } else { body };
        if !rest.is_empty() || !takes_frames {
            self.take_records(rest, number, destination, round);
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
        self.delivery.count_drops(Loss::Forged, packets.max(1), round);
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

    /// Handles what is left of a message after its frames: either records, such as a greeting, or
    /// malformed bytes.
    #[cold]
    fn take_records(
        &mut self,
        rest: &[u8],
        number: u64,
        destination: &mut Destination<'_, impl Device>,
        round: &Round<'_, Q>,
    ) {
        if let Some(records) = rest.strip_prefix(&RECORDS_FOLLOW) {
            // A probe comes from a command and not from the peer's daemon, so its greeting says
            // nothing about that daemon.
            if let Some(greeted) =
                self.session.handle_records(records).filter(|_| self.sender_queue != PROBE_QUEUE)
            {
                let id = StreamId {
                    node: greeted.greeting.node,
                    stream: greeted.greeting.stream,
                    queue: self.sender_queue,
                };
                self.tracker = Some(destination.tracker_for(self.delivery.peer(), id, number));
                round.reporter.send(Report::InboundGreeted(self.id, Box::new(greeted)));
            }
            return;
        }
        if !self.session.is_open() {
            self.session.handle_records(&[]);
        }
        if !rest.is_empty() {
            self.delivery.count_drops(Loss::BadFrame, wire::count_frames(rest).max(1), round);
        }
    }

    /// Accounts for a buffer of the connection's own queue that was used by a message without the
    /// connection's tag.
    pub fn note_foreign_message(&mut self, windows: Option<&mut Windows>, due: &mut Vec<Tag>) {
        if let Some((windows, window)) = windows.zip(self.window.as_mut()) {
            windows.note_message(window, Demand::Same);
            self.schedule(due);
        }
    }

    pub fn complete_reply(&mut self) {
        self.is_replying = false;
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
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) -> bool {
        let outcome = self.fill_window(windows, queue).and_then(|is_filled| {
            let has_replied = self.reply(replies, queue)?;
            Ok(is_filled && has_replied)
        });
        // Our goodbye must have been sent before the connection is halted.
        let is_over = !self.is_replying && self.session.goodbye().is_some();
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
    fn reply(&mut self, replies: &mut ReplyBuffers, queue: &mut RailQueue<Q>) -> io::Result<bool> {
        let AcceptState::Open(handle) = &self.state else { return Ok(true) };
        let credit = self.window.as_ref().map(Window::credit);
        let are_enough = self.window.as_ref().is_some_and(Window::has_enough_credit);
        if self.is_replying || !self.session.has_reply(credit, are_enough) {
            return Ok(true);
        }
        let Some(reply) = replies.write(&mut self.session, credit) else { return Ok(false) };
        if let Some(window) = &mut self.window {
            window.note_announced();
        }
        self.is_replying = true;
        queue.post_reply(handle, self.tag, reply).map(|()| true)
    }
}
