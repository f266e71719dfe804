//! The table of a worker's inbound connections on one rail, with their receive and reply buffers.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::connection::{InboundConnection, ReplyBuffers};
use super::delivery::Destination;
use super::shared_queue::{ClosedConnection, SharedBuffers};
use super::streams::Streams;
use super::windows::{Window, Windows};
use crate::packet::is_link_local;
use crate::pool::Buffer;
use crate::rail::{ConnId, Origin, OwnLimits, PeerId, Queue, RailId};
use crate::wire::{self, Tag};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::{Counters, Loss};
use crate::worker::device::Device;
use crate::worker::orders::{Admitted, Answer};
use crate::worker::rail_queues::RailQueue;

/// While connections wait for buffers, the pending replies are checked at this interval. A reply whose
/// completion is lost would otherwise keep its buffer for as long as its connection lasts.
const REPLY_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The receive buffers: either one shared queue, or a window for each connection.
enum ReceiveBuffers {
    Shared(SharedBuffers),
    Own(Windows),
}

impl ReceiveBuffers {
    #[inline]
    fn windows(&mut self) -> Option<&mut Windows> {
        if let Self::Own(windows) = self { Some(windows) } else { None }
    }
}

/// Where a message arrived. This decides its connection, and its tag only has to agree.
#[derive(Clone, Copy)]
pub enum ReceivedOn {
    /// On the own receive queue of the connection with this tag.
    Own(Tag),
    /// On the shared receive queue, from this QP or socket.
    Shared(Origin),
}

pub struct InboundConnections<Q: Queue> {
    rail: RailId,
    connections: FxHashMap<Tag, Box<InboundConnection<Q>>>,
    /// The admitted connections whose QP the rail has not created yet.
    unprepared: FxHashMap<ConnId, Tag>,
    /// The connection of each QP or socket. It is needed only for a message with a wrong tag.
    origins: FxHashMap<Origin, Tag>,
    /// The connections that may need receive buffers, or have a reply to send.
    due: Vec<Tag>,
    buffers: ReceiveBuffers,
    replies: ReplyBuffers,
    next_reply_check: Option<Instant>,
}

impl<Q: Queue> InboundConnections<Q> {
    /// Makes an empty table with the buffers of a new queue. A detached rail has no buffers.
    pub fn new(
        rail: RailId,
        messages: Vec<Buffer>,
        replies: Vec<Buffer>,
        own: Option<OwnLimits>,
        counters: &Counters,
    ) -> Self {
        let counters = counters.rail(rail);
        counters.rx_total.set(messages.len() as u64);
        for counter in [&counters.rx_posted, &counters.rx_spare, &counters.rx_lost] {
            counter.set(0);
        }
        Self {
            rail,
            connections: FxHashMap::default(),
            unprepared: FxHashMap::default(),
            origins: FxHashMap::default(),
            due: Vec::new(),
            buffers: match own {
                Some(limits) => ReceiveBuffers::Own(Windows::new(messages, limits)),
                None => ReceiveBuffers::Shared(SharedBuffers::new(rail, messages)),
            },
            replies: ReplyBuffers::new(replies),
            next_reply_check: None,
        }
    }

    #[inline]
    pub fn rail(&self) -> RailId {
        self.rail
    }

    pub fn admit(&mut self, admitted: &Admitted) {
        self.unprepared.insert(admitted.id, admitted.tag);
        let window = self.buffers.windows().map(|_| Window::new());
        self.connections.insert(admitted.tag, Box::new(InboundConnection::new(admitted, window)));
    }

    /// Takes the control thread's answer to a flight.
    pub fn answer(&mut self, id: ConnId, tag: Tag, answer: Answer, streams: &mut Streams) {
        if let Some(connection) = self.connections.get_mut(&tag).filter(|it| it.id() == id) {
            connection.answer(answer, streams);
            connection.schedule(&mut self.due);
        }
    }

    /// Takes the QP that the rail has created for a connection. The rail accepts the connection
    /// once it has receive buffers.
    pub fn prepare(
        &mut self,
        id: ConnId,
        handle: Q::InboundHandle,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        let Some(tag) = self.unprepared.remove(&id) else { return };
        let Some(connection) = self.connections.get_mut(&tag) else { return };
        self.origins.insert(Q::origin(&handle), tag);
        connection.prepare(handle, queue, reporter);
        connection.schedule(&mut self.due);
    }

    /// Removes a connection that is halted and drained.
    pub fn remove(
        &mut self,
        id: ConnId,
        tag: Tag,
        streams: &mut Streams,
        queue: &RailQueue<Q>,
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        self.unprepared.remove(&id);
        let connection = self.connections.remove(&tag);
        if let Some(key) = connection.as_ref().and_then(|it| it.stream()) {
            streams.leave(key);
        }
        // A newer connection may have the same origin by now.
        if let Some(origin) = connection.as_ref().and_then(|it| it.origin())
            && self.origins.get(&origin) == Some(&tag)
        {
            self.origins.remove(&origin);
        }
        self.origins.shrink_to(4 * self.origins.len());
        self.unprepared.shrink_to(4 * self.unprepared.len());
        self.connections.shrink_to(4 * self.connections.len());
        match &mut self.buffers {
            ReceiveBuffers::Shared(shared) => {
                let closed = connection.map_or(ClosedConnection::Harmless, |it| it.kind_at_close());
                shared.note_close(closed, self.connections.len(), queue, reporter, now);
            }
            ReceiveBuffers::Own(windows) => {
                if let Some(window) = connection.as_ref().and_then(|it| it.window()) {
                    windows.close(window);
                }
            }
        }
    }

    /// Delivers a message, and frees its buffer.
    #[inline]
    pub fn receive(
        &mut self,
        received_on: ReceivedOn,
        mut message: Buffer,
        destination: &mut Destination<'_, impl Device>,
        round: &Round<'_, Q>,
    ) {
        self.deliver(received_on, &mut message, destination, round);
        match &mut self.buffers {
            ReceiveBuffers::Shared(shared) => {
                shared.put(message);
                shared.note_message(self.connections.len(), round);
            }
            ReceiveBuffers::Own(windows) => windows.put(message),
        }
    }

    #[inline]
    fn deliver(
        &mut self,
        received_on: ReceivedOn,
        message: &mut [u8],
        destination: &mut Destination<'_, impl Device>,
        round: &Round<'_, Q>,
    ) {
        let Ok((tag, body)) = Tag::parse(message) else {
            round.reporter.count_drops(Loss::BadFrame, 1, None);
            return self.end_for_wrong_tag(received_on, round);
        };
        // A tag is no secret, so it must not let one connection send in the name of another.
        let connection = self.connections.get_mut(&tag).filter(|connection| match received_on {
            ReceivedOn::Own(owner) => owner == tag,
            ReceivedOn::Shared(origin) => connection.origin() == Some(origin),
        });
        let Some(connection) = connection else {
            round.reporter.count_drops(Loss::UnknownConnection, wire::count_packets(body), None);
            return self.end_for_wrong_tag(received_on, round);
        };
        if connection.receive(body, destination, self.buffers.windows(), round) {
            connection.schedule(&mut self.due);
        }
    }

    /// Ends the connection on which a message without that connection's tag has arrived.
    #[cold]
    fn end_for_wrong_tag(&mut self, received_on: ReceivedOn, round: &Round<'_, Q>) {
        let tag = match received_on {
            ReceivedOn::Own(tag) => Some(tag),
            ReceivedOn::Shared(origin) => self.origins.get(&origin).copied(),
        };
        if let Some(connection) = tag.and_then(|tag| self.connections.get_mut(&tag)) {
            connection.refuse_wrong_tag(self.buffers.windows(), round);
            connection.schedule(&mut self.due);
        }
    }

    /// Takes back a receive buffer that holds no message.
    pub fn put_message_buffer(&mut self, buffer: Buffer) {
        match &mut self.buffers {
            ReceiveBuffers::Shared(shared) => shared.put(buffer),
            ReceiveBuffers::Own(windows) => windows.put(buffer),
        }
    }

    /// Takes back the buffer of a reply whose send has completed.
    pub fn complete_reply(&mut self, tag: Tag, buffer: Buffer) {
        self.replies.put(buffer);
        if let Some(connection) = self.connections.get_mut(&tag) {
            connection.complete_reply();
            connection.schedule(&mut self.due);
        }
    }

    /// Ends a connection on which a work request has failed.
    pub fn fail(&mut self, tag: Tag, round: &Round<'_, Q>) {
        if let Some(connection) = self.connections.get_mut(&tag) {
            connection.end(round.reporter);
        }
    }

    /// Posts the free buffers of the shared receive queue. Returns false if that must be tried again later.
    #[inline]
    pub fn repost(&mut self, queue: &mut RailQueue<Q>, counters: &Counters) -> bool {
        match &mut self.buffers {
            ReceiveBuffers::Shared(shared) => shared.repost(queue, counters),
            ReceiveBuffers::Own(_) => true,
        }
    }

    /// Fills the connections' own receive queues, and sends the replies that are due. Returns false if some of
    /// them must be tried again later.
    #[inline]
    pub fn post_buffers_and_replies(
        &mut self,
        streams: &Streams,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
        now: Instant,
    ) -> bool {
        let Self { connections, buffers, replies, .. } = self;
        if !self.due.is_empty() {
            self.due.retain(|tag| {
                let Some(connection) = connections.get_mut(tag) else { return false };
                !connection.post_buffers_and_replies(
                    buffers.windows(),
                    replies,
                    streams,
                    queue,
                    reporter,
                )
            });
        }
        if let ReceiveBuffers::Own(windows) = buffers {
            windows.publish(reporter.counters().rail(self.rail));
        }
        if !self.due.is_empty() {
            self.end_stuck_connections(reporter, now);
        }
        self.due.is_empty()
    }

    #[cold]
    fn end_stuck_connections(&mut self, reporter: &Reporter<Q>, now: Instant) {
        if self.next_reply_check.is_none_or(|at| at <= now) {
            self.next_reply_check = Some(now + REPLY_CHECK_INTERVAL);
            for connection in self.connections.values_mut() {
                connection.end_if_reply_is_stuck(reporter);
            }
        }
    }

    /// Replaces the shared receive queue, which recovers all of its buffers.
    pub fn rebuild(&mut self, queue: &mut RailQueue<Q>, counters: &Counters) -> io::Result<()> {
        match &mut self.buffers {
            ReceiveBuffers::Shared(shared) => shared.rebuild(queue, counters),
            ReceiveBuffers::Own(_) => Ok(()),
        }
    }

    pub fn free_reply_buffers(&self) -> usize {
        self.replies.free()
    }

    /// Makes every peer but `owner` report this link-local address again when it next sends from
    /// it.
    pub fn report_again(&mut self, address: IpAddr, owner: Option<PeerId>) {
        if is_link_local(address) {
            for delivery in self.connections.values_mut().filter_map(|it| it.delivery()) {
                delivery.report_again(address, owner);
            }
        }
    }
}
