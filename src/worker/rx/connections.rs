//! The table of a worker's inbound connections on one rail, with their receive and reply buffers.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::connection::{InboundConnection, ReplyBuffers};
use super::delivery::Destination;
use super::sequence_numbers::SequenceTracker;
use super::shared_queue::SharedBuffers;
use super::windows::{Window, Windows};
use crate::packet::is_link_local;
use crate::pool::Buffer;
use crate::rail::{ConnId, OwnLimits, PeerId, Queue, RailId};
use crate::wire::{self, Tag};
use crate::worker::context::{Reporter, Round};
use crate::worker::counters::{Counters, Loss};
use crate::worker::device::Device;
use crate::worker::orders::Admitted;
use crate::worker::rail_queues::RailQueue;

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

/// A connection that has begun to deliver in place of older ones, which may be on any rail.
pub struct Successor {
    replaced: Vec<Tag>,
    tracker: Option<Arc<SequenceTracker>>,
}

pub struct InboundConnections<Q: Queue> {
    rail: RailId,
    connections: FxHashMap<Tag, Box<InboundConnection<Q>>>,
    /// The admitted connections whose QP the rail has not created yet.
    unprepared: FxHashMap<ConnId, Tag>,
    /// The connections that may need receive buffers, or have a reply to send.
    due: Vec<Tag>,
    buffers: ReceiveBuffers,
    replies: ReplyBuffers,
    successors: Vec<Successor>,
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
            successors: Vec::new(),
            connections: FxHashMap::default(),
            unprepared: FxHashMap::default(),
            due: Vec::new(),
            buffers: match own {
                Some(limits) => ReceiveBuffers::Own(Windows::new(messages, limits)),
                None => ReceiveBuffers::Shared(SharedBuffers::new(rail, messages)),
            },
            replies: ReplyBuffers::new(replies),
        }
    }

    #[inline]
    pub fn rail(&self) -> RailId {
        self.rail
    }

    pub fn admit(&mut self, admitted: Admitted) {
        self.unprepared.insert(admitted.id, admitted.tag);
        let window = self.buffers.windows().map(|_| Window::new());
        self.connections.insert(admitted.tag, Box::new(InboundConnection::new(admitted, window)));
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
        connection.prepare(handle, queue, reporter);
        connection.schedule(&mut self.due);
    }

    /// Removes a connection that is halted and drained.
    pub fn remove(&mut self, id: ConnId, tag: Tag, queue: &RailQueue<Q>, reporter: &Reporter<Q>) {
        self.unprepared.remove(&id);
        let connection = self.connections.remove(&tag);
        self.unprepared.shrink_to(4 * self.unprepared.len());
        self.connections.shrink_to(4 * self.connections.len());
        match &mut self.buffers {
            // A ping sends no message, so the device cannot have lost a buffer to it.
            ReceiveBuffers::Shared(_) if connection.as_ref().is_some_and(|it| it.is_ping()) => {}
            ReceiveBuffers::Shared(shared) => {
                shared.note_close(self.connections.len(), queue, reporter);
            }
            ReceiveBuffers::Own(windows) => {
                if let Some(window) = connection.as_ref().and_then(|it| it.window()) {
                    windows.close(window);
                }
            }
        }
    }

    /// Delivers a message, and frees its buffer. `owner` is the connection on whose own receive
    /// queue the message arrived, or `None` for the shared queue.
    #[inline]
    pub fn receive(
        &mut self,
        owner: Option<Tag>,
        mut message: Buffer,
        destination: &mut Destination<'_, impl Device>,
        round: &Round<'_, Q>,
    ) {
        self.deliver(owner, &mut message, destination, round);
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
        owner: Option<Tag>,
        message: &mut [u8],
        destination: &mut Destination<'_, impl Device>,
        round: &Round<'_, Q>,
    ) {
        let parsed = Tag::parse(message).ok();
        // A message on a connection's own queue belongs to that connection, whatever tag it
        // carries. So one connection cannot impersonate another.
        let tag = owner.or(parsed.as_ref().map(|(tag, _)| *tag));
        let connection = tag.and_then(|tag| self.connections.get_mut(&tag));
        let (connection, body) = match (connection, parsed) {
            (Some(connection), Some((named, body))) if Some(named) == tag => (connection, body),
            (connection, parsed) => {
                let packets = parsed.map(|(_, body)| wire::count_packets(body));
                let reason = packets.map_or(Loss::BadFrame, |_| Loss::UnknownConnection);
                round.reporter.count_drops(reason, packets.unwrap_or(1), None);
                if let Some(connection) = connection {
                    connection.note_foreign_message(self.buffers.windows(), &mut self.due);
                }
                return;
            }
        };
        if connection.receive(body, destination, self.buffers.windows(), round) {
            connection.schedule(&mut self.due);
        }
        let replaced = connection.take_replaced();
        if !replaced.is_empty() {
            let successor = Successor { replaced, tracker: connection.tracker().cloned() };
            self.supersede(&successor);
            self.successors.push(successor);
        }
    }

    /// Stops delivery on the connections that `successor` replaces. A connection of the same stream
    /// may continue, because the sequence numbers keep the two in order.
    #[cold]
    pub fn supersede(&mut self, successor: &Successor) {
        for tag in &successor.replaced {
            let Some(older) = self.connections.get_mut(tag) else { continue };
            let is_same_stream = match (older.tracker(), &successor.tracker) {
                (Some(old), Some(new)) => Arc::ptr_eq(old, new),
                _ => false,
            };
            if !is_same_stream {
                older.delivery().supersede();
            }
        }
    }

    /// Whether there are successors of which the other rails have not been told yet.
    #[inline]
    pub fn has_successors(&self) -> bool {
        !self.successors.is_empty()
    }

    pub fn take_successors(&mut self) -> Vec<Successor> {
        std::mem::take(&mut self.successors)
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

    /// Posts the free receive buffers, and sends the replies that are due. Returns false if some of
    /// them must be tried again later.
    #[inline]
    pub fn post_buffers_and_replies(
        &mut self,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) -> bool {
        let Self { connections, buffers, replies, .. } = self;
        let is_posted = match buffers {
            ReceiveBuffers::Shared(shared) => shared.repost(queue, reporter.counters()),
            ReceiveBuffers::Own(_) => true,
        };
        if !self.due.is_empty() {
            self.due.retain(|tag| {
                let Some(connection) = connections.get_mut(tag) else { return false };
                !connection.post_buffers_and_replies(buffers.windows(), replies, queue, reporter)
            });
        }
        if let ReceiveBuffers::Own(windows) = buffers {
            windows.publish(reporter.counters().rail(self.rail));
        }
        is_posted && self.due.is_empty()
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
            for connection in self.connections.values_mut() {
                connection.delivery().report_again(address, owner);
            }
        }
    }
}
