//! A worker's inbound connections on one rail, and the buffers that they receive into and reply from.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::attachment::RailQueue;
use super::counters::{Counters, Loss};
use super::inlet::{Connection, Replies};
use super::orders::Admitted;
use super::receive::Destination;
use super::reporter::Reporter;
use super::shared_buffers::SharedBuffers;
use super::streams::Stream;
use super::windows::{Window, Windows};
use crate::packet::is_link_local;
use crate::pool::Buffer;
use crate::rail::PeerId;
use crate::rail::{ConnId, OwnLimits, Queue, RailId};
use crate::wire::{self, Tag};

/// The buffers for messages, in one of the two forms of receiving.
enum Buffers {
    Shared(SharedBuffers),
    Own(Windows),
}

impl Buffers {
    #[inline]
    fn windows(&mut self) -> Option<&mut Windows> {
        if let Self::Own(windows) = self { Some(windows) } else { None }
    }
}

/// A connection that has begun to deliver in place of older ones, which may be on any rail.
pub(super) struct Successor {
    replaced: Vec<Tag>,
    stream: Option<Arc<Stream>>,
}

pub(super) struct Inbound<Q: Queue> {
    rail: RailId,
    connections: FxHashMap<Tag, Box<Connection<Q>>>,
    /// Those whose QP the rail has yet to make.
    unprepared: FxHashMap<ConnId, Tag>,
    /// Those that may need buffers or have a reply due.
    due: Vec<Tag>,
    buffers: Buffers,
    replies: Replies,
    successors: Vec<Successor>,
}

impl<Q: Queue> Inbound<Q> {
    /// With the buffers of a new queue, or none.
    pub(super) fn new(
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
                Some(limits) => Buffers::Own(Windows::new(messages, limits)),
                None => Buffers::Shared(SharedBuffers::new(rail, messages)),
            },
            replies: Replies::new(replies),
        }
    }

    #[inline]
    pub(super) fn rail(&self) -> RailId {
        self.rail
    }

    pub(super) fn admit(&mut self, admitted: Admitted) {
        self.unprepared.insert(admitted.id, admitted.tag);
        let window = self.buffers.windows().map(|_| Window::new());
        self.connections.insert(admitted.tag, Box::new(Connection::new(admitted, window)));
    }

    /// The rail has made a connection's QP, and accepts it once it has buffers.
    pub(super) fn prepared(
        &mut self,
        id: ConnId,
        inlet: Q::Inlet,
        queue: &mut RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        let Some(tag) = self.unprepared.remove(&id) else { return };
        let Some(connection) = self.connections.get_mut(&tag) else { return };
        connection.prepared(inlet, queue, reporter);
        connection.schedule(&mut self.due);
    }

    /// Forgets a connection that is halted and drained.
    pub(super) fn forget(
        &mut self,
        id: ConnId,
        tag: Tag,
        queue: &RailQueue<Q>,
        reporter: &Reporter<Q>,
    ) {
        self.unprepared.remove(&id);
        let connection = self.connections.remove(&tag);
        self.unprepared.shrink_to(4 * self.unprepared.len());
        self.connections.shrink_to(4 * self.connections.len());
        match &mut self.buffers {
            // It has sent nothing, so it cannot have taken a buffer with it.
            Buffers::Shared(_) if connection.as_ref().is_some_and(|it| it.is_ping()) => {}
            Buffers::Shared(shared) => shared.note_close(self.connections.len(), queue, reporter),
            Buffers::Own(windows) => {
                if let Some(window) = connection.as_ref().and_then(|it| it.window()) {
                    windows.close(window);
                }
            }
        }
    }

    /// Delivers a message. It has come on the own receive queue of the connection `owner`, or else on
    /// the shared one.
    #[inline]
    pub(super) fn receive(
        &mut self,
        owner: Option<Tag>,
        mut message: Buffer,
        destination: &mut impl Destination,
        queue: &RailQueue<Q>,
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        self.deliver(owner, &mut message, destination, reporter, now);
        match &mut self.buffers {
            Buffers::Shared(shared) => {
                shared.put(message);
                shared.note_message(self.connections.len(), queue, reporter);
            }
            Buffers::Own(windows) => windows.put(message),
        }
    }

    #[inline]
    fn deliver(
        &mut self,
        owner: Option<Tag>,
        message: &mut [u8],
        destination: &mut impl Destination,
        reporter: &Reporter<Q>,
        now: Instant,
    ) {
        let parsed = Tag::parse(message).ok();
        // On a queue of its own, a connection cannot speak for another.
        let tag = owner.or(parsed.as_ref().map(|(tag, _)| *tag));
        let connection = tag.and_then(|tag| self.connections.get_mut(&tag));
        let (connection, body) = match (connection, parsed) {
            (Some(connection), Some((named, body))) if Some(named) == tag => (connection, body),
            (connection, parsed) => {
                let packets = parsed.map(|(_, body)| wire::count_packets(body));
                let reason = packets.map_or(Loss::BadFrame, |_| Loss::UnknownConnection);
                reporter.count_drops(reason, packets.unwrap_or(1), None);
                if let Some(connection) = connection {
                    connection.note_foreign_message(self.buffers.windows(), &mut self.due);
                }
                return;
            }
        };
        if connection.receive(body, destination, self.buffers.windows(), reporter, now) {
            connection.schedule(&mut self.due);
        }
        let replaced = connection.take_replaced();
        if !replaced.is_empty() {
            let successor = Successor { replaced, stream: connection.stream().cloned() };
            self.supersede(&successor);
            self.successors.push(successor);
        }
    }

    /// Has older connections deliver no more. Those of their successor's stream may go on, since its
    /// numbers keep them in order.
    #[cold]
    pub(super) fn supersede(&mut self, Successor { replaced, stream }: &Successor) {
        for tag in replaced {
            if let Some(older) = self.connections.get_mut(tag)
                && !older
                    .stream()
                    .zip(stream.as_ref())
                    .is_some_and(|(its, new)| Arc::ptr_eq(its, new))
            {
                older.delivery().supersede();
            }
        }
    }

    /// Whether there are any that the other rails have yet to be told of.
    #[inline]
    pub(super) fn has_successors(&self) -> bool {
        !self.successors.is_empty()
    }

    pub(super) fn take_successors(&mut self) -> Vec<Successor> {
        std::mem::take(&mut self.successors)
    }

    /// Takes back a buffer for messages that holds none.
    pub(super) fn put_message_buffer(&mut self, buffer: Buffer) {
        match &mut self.buffers {
            Buffers::Shared(shared) => shared.put(buffer),
            Buffers::Own(windows) => windows.put(buffer),
        }
    }

    /// Takes back the buffer of a connection's reply.
    pub(super) fn replied(&mut self, tag: Tag, buffer: Buffer) {
        self.replies.put(buffer);
        if let Some(connection) = self.connections.get_mut(&tag) {
            connection.replied();
            connection.schedule(&mut self.due);
        }
    }

    /// A request on a connection has failed.
    pub(super) fn failed(&mut self, tag: Tag, reporter: &Reporter<Q>) {
        if let Some(connection) = self.connections.get_mut(&tag) {
            connection.end(reporter);
        }
    }

    /// Posts free buffers, and sends the replies that are due. False if some of that is left for
    /// another try.
    #[inline]
    pub(super) fn serve(&mut self, queue: &mut RailQueue<Q>, reporter: &Reporter<Q>) -> bool {
        let Self { connections, buffers, replies, .. } = self;
        let is_posted = match buffers {
            Buffers::Shared(shared) => shared.repost(queue, reporter.counters()),
            Buffers::Own(_) => true,
        };
        if !self.due.is_empty() {
            self.due.retain(|tag| {
                let Some(connection) = connections.get_mut(tag) else { return false };
                !connection.serve(buffers.windows(), replies, queue, reporter)
            });
        }
        if let Buffers::Own(windows) = buffers {
            windows.publish(reporter.counters().rail(self.rail));
        }
        is_posted && self.due.is_empty()
    }

    /// Replaces the shared receive queue, which gives every buffer back.
    pub(super) fn rebuild(
        &mut self,
        queue: &mut RailQueue<Q>,
        counters: &Counters,
    ) -> io::Result<()> {
        match &mut self.buffers {
            Buffers::Shared(shared) => shared.rebuild(queue, counters),
            Buffers::Own(_) => Ok(()),
        }
    }

    pub(super) fn free_reply_buffers(&self) -> usize {
        self.replies.free()
    }

    /// Has an address reported again when it is next heard from a peer other than its `holder`.
    pub(super) fn listen_for(&mut self, address: IpAddr, holder: Option<PeerId>) {
        if is_link_local(address) {
            for connection in self.connections.values_mut() {
                connection.delivery().listen_for(address, holder);
            }
        }
    }
}
