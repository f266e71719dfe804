//! One inbound connection, as its worker has it: what arrives on it, the buffers that it needs, and
//! its replies.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attachment::RailQueue;
use super::counters::Loss;
use super::orders::{Admitted, Report};
use super::receive::{Delivery, Destination};
use super::reporter::Reporter;
use super::streams::{Arrival, Stream};
use super::windows::{Demand, Window, Windows};
use crate::pool::Buffer;
use crate::rail::{ConnId, Queue};
use crate::wire::{
    self, MAX_REPLY, PING_QUEUE, PROBE_QUEUE, RECORDS_FOLLOW, Receiving, TRAILER, Tag,
};

/// A goodbye waits for the completion of the reply before it, and the end for its own. Either may never
/// come, and the sender would then go on for ever.
const GOODBYE_PATIENCE: Duration = Duration::from_secs(1);

/// The buffers that replies are sent from.
pub(super) struct Replies {
    free: Vec<Buffer>,
    records: Vec<u8>,
}

impl Replies {
    pub(super) fn new(free: Vec<Buffer>) -> Self {
        Self { free, records: Vec::with_capacity(MAX_REPLY) }
    }

    pub(super) fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    pub(super) fn free(&self) -> usize {
        self.free.len()
    }

    /// A buffer with the reply that is due, unless none is free.
    fn write(&mut self, session: &mut Receiving, credit: Option<u16>) -> Option<Buffer> {
        let mut buffer = self.free.pop()?;
        self.records.clear();
        session.reply(credit, &mut self.records);
        buffer.set_len(0);
        buffer.extend(&self.records);
        Some(buffer)
    }
}

enum State<I> {
    /// The rail has yet to make its QP.
    Admitted,
    /// The rail accepts it once it has a buffer.
    Prepared(I),
    Open(I),
    /// The control thread has been told to close it, and nothing more is posted.
    Ended,
}

pub(super) struct Connection<Q: Queue> {
    id: ConnId,
    tag: Tag,
    sender_queue: u16,
    state: State<Q::Inlet>,
    session: Receiving,
    /// It has its stream once the sender has greeted.
    stream: Option<Arc<Stream>>,
    delivery: Delivery,
    /// Its own receive queue, if it has one.
    window: Option<Window>,
    /// Whether the device has its last reply still.
    is_replying: bool,
    is_scheduled: bool,
    /// When a message first found that it delivers no more.
    ending_since: Option<Instant>,
}

impl<Q: Queue> Connection<Q> {
    pub(super) fn new(admitted: Admitted, window: Option<Window>) -> Self {
        let Admitted { id, tag, peer, sender_queue, traffic, replaces, introduction } = admitted;
        Self {
            id,
            tag,
            sender_queue,
            state: State::Admitted,
            session: Receiving::new(introduction),
            stream: None,
            delivery: Delivery::new(peer, traffic, replaces),
            window,
            is_replying: false,
            is_scheduled: false,
            ending_since: None,
        }
    }

    #[inline]
    pub(super) fn delivery(&mut self) -> &mut Delivery {
        &mut self.delivery
    }

    /// The older connections that must deliver no more, now that this one has had a message. A
    /// greeting is not enough: their last messages may be waiting still.
    #[inline]
    pub(super) fn take_replaced(&mut self) -> Vec<Tag> {
        if self.session.is_open() { self.delivery.take_replaced() } else { Vec::new() }
    }

    pub(super) fn is_ping(&self) -> bool {
        self.sender_queue == PING_QUEUE
    }

    pub(super) fn window(&self) -> Option<&Window> {
        self.window.as_ref()
    }

    /// Puts it on the list of those that [`Self::serve`] is due for.
    #[inline]
    pub(super) fn schedule(&mut self, due: &mut Vec<Tag>) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            due.push(self.tag);
        }
    }

    pub(super) fn prepared(
        &mut self,
        inlet: Q::Inlet,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        match queue.open_inlet(&inlet) {
            Ok(()) => self.state = State::Prepared(inlet),
            Err(_) => self.end(reporter),
        }
    }

    pub(super) fn stream(&self) -> Option<&Arc<Stream>> {
        self.stream.as_ref()
    }

    /// Takes what follows a message's tag. True if it may now need buffers or have a reply due.
    #[inline]
    pub(super) fn receive(
        &mut self,
        body: &mut [u8],
        destination: &mut impl Destination,
        windows: Option<&mut Windows>,
        reporter: &Reporter<Q>,
        now: Instant,
    ) -> bool {
        let mut demand = Demand::Steady;
        let mut may_owe_reply = false;
        let mut number = 0;
        let end = body.last_chunk::<TRAILER>().copied();
        let Ok(mut body) = self.session.open(body) else {
            self.end_if_overdue(reporter, now);
            return self.refuse(end, windows, reporter);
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
            if let Some(stream) = self.stream.as_ref().filter(|_| wire::has_frames(body)) {
                match stream.arrive(number) {
                    Arrival::New { missed: 0 } => {}
                    other => body = self.delivery.sort_out(other, body, reporter),
                }
            }
        } else {
            self.delivery.count_drops(Loss::BadFrame, wire::count_frames(body).max(1), reporter);
            body = &mut [];
        }
        let rest =
            if takes_frames { self.delivery.deliver(body, destination, reporter) } else { body };
        if !rest.is_empty() || !takes_frames {
            self.take_records(rest, number, destination, reporter);
            self.end_if_overdue(reporter, now);
            demand = Demand::Same;
            may_owe_reply = true;
        }
        let Some((windows, window)) = windows.zip(self.window.as_mut()) else {
            return may_owe_reply;
        };
        windows.note_message(window, demand);
        true
    }

    /// A message has not opened. It may be sound, and only follow one that was lost, so it counts as
    /// the packets that its `end` names.
    #[cold]
    fn refuse(
        &mut self,
        end: Option<[u8; TRAILER]>,
        windows: Option<&mut Windows>,
        reporter: &Reporter<Q>,
    ) -> bool {
        let packets = end.map_or(0, |end| wire::count_packets(&end));
        self.delivery.count_drops(Loss::Forged, packets.max(1), reporter);
        if let Some((windows, window)) = windows.zip(self.window.as_mut()) {
            windows.note_message(window, Demand::Same);
        }
        true
    }

    #[cold]
    fn end_if_overdue(&mut self, reporter: &Reporter<Q>, now: Instant) {
        if self.session.is_ending()
            && now - *self.ending_since.get_or_insert(now) >= GOODBYE_PATIENCE
        {
            self.session.leave_unsaid();
            self.end(reporter);
        }
    }

    /// Takes what follows the frames that were delivered.
    #[cold]
    fn take_records(
        &mut self,
        rest: &[u8],
        number: u64,
        destination: &mut impl Destination,
        reporter: &Reporter<Q>,
    ) {
        if let Some(records) = rest.strip_prefix(&RECORDS_FOLLOW) {
            // A probe is not sent by the peer's daemon, so its greeting is no news of that.
            if let Some(greeted) =
                self.session.hear(records).filter(|_| self.sender_queue != PROBE_QUEUE)
            {
                let id = ((greeted.greeting.node, greeted.greeting.stream), self.sender_queue);
                self.stream = Some(destination.stream(self.delivery.peer(), id, number));
                reporter.send(Report::Met(self.id, Box::new(greeted)));
            }
            return;
        }
        if !self.session.is_open() {
            self.session.hear(&[]);
        }
        if !rest.is_empty() {
            self.delivery.count_drops(Loss::BadFrame, wire::count_frames(rest).max(1), reporter);
        }
    }

    /// One of its own buffers has come back with a message that lacks its tag.
    pub(super) fn note_foreign_message(
        &mut self,
        windows: Option<&mut Windows>,
        due: &mut Vec<Tag>,
    ) {
        if let Some((windows, window)) = windows.zip(self.window.as_mut()) {
            windows.note_message(window, Demand::Same);
            self.schedule(due);
        }
    }

    pub(super) fn replied(&mut self) {
        self.is_replying = false;
    }

    /// Stops posting to it, and has the control thread close it.
    pub(super) fn end(&mut self, reporter: &Reporter<Q>) {
        if !matches!(std::mem::replace(&mut self.state, State::Ended), State::Ended) {
            reporter.send(Report::Ended(self.id, self.session.goodbye()));
        }
    }

    /// Fills its window, and sends the reply that is due. False if it must wait for a buffer.
    #[inline]
    pub(super) fn serve(
        &mut self,
        windows: Option<&mut Windows>,
        replies: &mut Replies,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) -> bool {
        let outcome = self.fill_window(windows, queue).and_then(|is_filled| {
            let has_replied = self.reply(replies, queue)?;
            Ok(is_filled && has_replied)
        });
        // A goodbye of ours must be on its way before the connection is halted.
        let is_over = !self.is_replying && self.session.goodbye().is_some();
        if outcome.is_err() || is_over {
            self.end(reporter);
        }
        if self.window.as_ref().is_none_or(|window| !window.is_empty()) {
            self.state = match std::mem::replace(&mut self.state, State::Ended) {
                State::Prepared(inlet) => {
                    reporter.send(Report::Ready(self.id));
                    State::Open(inlet)
                }
                other => other,
            };
        }
        self.is_scheduled = matches!(outcome, Ok(false));
        !self.is_scheduled
    }

    #[inline]
    fn fill_window(
        &mut self,
        windows: Option<&mut Windows>,
        queue: &mut RailQueue<Q>,
    ) -> io::Result<bool> {
        let (State::Prepared(inlet) | State::Open(inlet)) = &self.state else { return Ok(true) };
        let Some((windows, window)) = windows.zip(self.window.as_mut()) else { return Ok(true) };
        while let Some(buffer) = windows.take(window) {
            queue.post_own(inlet, self.tag, buffer)?;
        }
        Ok(window.is_full())
    }

    #[inline]
    fn reply(&mut self, replies: &mut Replies, queue: &mut RailQueue<Q>) -> io::Result<bool> {
        let State::Open(inlet) = &self.state else { return Ok(true) };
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
        queue.post_reply(inlet, self.tag, reply).map(|()| true)
    }
}
