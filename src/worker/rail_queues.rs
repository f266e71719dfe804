//! What a worker has on each rail: a queue, the completions polled from it, and the inbound
//! connections. A rail may stop and start while the worker keeps running.

use std::io;
use std::net::IpAddr;

use super::context::Reporter;
use super::counters::Counters;
use super::orders::Report;
use super::rx::connections::InboundConnections;
use crate::pool::Buffer;
use crate::rail::{
    Attachment, BufferRole, Completions, Origin, PeerId, Queue, RailBuffers, RailId, SharedBuffer,
};
use crate::ring::{Chain, RingId};
use crate::wire::Tag;

/// The receiving side of one rail.
pub(super) struct RailReceiver<Q: Queue> {
    pub completions: Completions,
    pub inbound: InboundConnections<Q>,
}

/// The queue and the inbound connections of one rail.
pub(super) struct AttachedRail<'a, Q: Queue> {
    pub queue: &'a mut RailQueue<Q>,
    pub inbound: &'a mut InboundConnections<Q>,
}

/// The result of polling every rail once.
pub(super) struct Polled {
    pub has_completions: bool,
    /// The smallest number of completions that were taken from a queue that still has more. It is
    /// `None` if every queue was emptied.
    pub least_of_undrained: Option<usize>,
}

/// The worker's state on all rails.
///
/// Both lists are indexed by rail, up to the highest rail that has ever started. They are separate
/// because handling a completion from one rail may post a ring on any other.
pub(super) struct RailQueues<Q: Queue> {
    pub queues: Vec<RailQueue<Q>>,
    pub receivers: Vec<RailReceiver<Q>>,
}

impl<Q: Queue> RailQueues<Q> {
    pub(super) fn new() -> Self {
        Self { queues: Vec::new(), receivers: Vec::new() }
    }

    pub(super) fn attach(&mut self, rail: RailId, attachment: Attachment<Q>, counters: &Counters) {
        for missing in RailId::all().take(rail.index() + 1).skip(self.queues.len()) {
            let inbound = InboundConnections::new(missing, Vec::new(), Vec::new(), None, counters);
            self.queues.push(RailQueue::detached());
            self.receivers.push(RailReceiver { completions: Completions::new(), inbound });
        }
        let Attachment { queue, rail_buffers } = attachment;
        let RailBuffers { messages, awaited_replies, sent_replies, own } = rail_buffers;
        let replies = awaited_replies.len() + sent_replies.len();
        counters.rail(rail).replies_total.set(replies as u64);
        if let Some(attached) = self.get(rail) {
            *attached.queue = RailQueue::new(queue, awaited_replies);
            *attached.inbound =
                InboundConnections::new(rail, messages, sent_replies, own, counters);
        }
    }

    /// Drops a rail's buffers, and returns its queue.
    pub(super) fn detach(&mut self, rail: RailId, counters: &Counters) -> Option<Q> {
        let AttachedRail { queue, inbound } = self.get(rail)?;
        *inbound = InboundConnections::new(rail, Vec::new(), Vec::new(), None, counters);
        counters.rail(rail).replies_total.set(0);
        std::mem::replace(queue, RailQueue::detached()).into_inner()
    }

    pub(super) fn get(&mut self, rail: RailId) -> Option<AttachedRail<'_, Q>> {
        let queue = self.queues.get_mut(rail.index())?;
        let inbound = &mut self.receivers.get_mut(rail.index())?.inbound;
        Some(AttachedRail { queue, inbound })
    }

    /// Polls every queue. A queue that fails is not used again, and the control thread restarts its
    /// rail.
    #[inline]
    pub(super) fn poll(&mut self, reporter: &Reporter<Q>) -> Polled {
        let mut polled = Polled { has_completions: false, least_of_undrained: None };
        for (queue, receiver) in self.queues.iter_mut().zip(&mut self.receivers) {
            let outcome = queue.poll(&mut receiver.completions);
            let count = receiver.completions.len();
            polled.has_completions |= count > 0;
            match outcome {
                Ok(true) => {}
                Ok(false) => {
                    let least = polled.least_of_undrained.get_or_insert(count);
                    *least = count.min(*least);
                }
                Err(error) => {
                    queue.mark_broken();
                    reporter.send(Report::Broken(receiver.inbound.rail(), error));
                }
            }
        }
        polled
    }

    /// Makes every peer but `owner` report this link-local address again when it next sends from
    /// it.
    pub(super) fn report_again(&mut self, address: IpAddr, owner: Option<PeerId>) {
        for receiver in &mut self.receivers {
            receiver.inbound.report_again(address, owner);
        }
    }

    /// Updates each rail's counter of free reply buffers.
    #[inline]
    pub(super) fn count_reply_buffers(&mut self, counters: &Counters) {
        for (queue, RailReceiver { inbound, .. }) in self.queues.iter_mut().zip(&self.receivers) {
            let free = queue.reply_buffers().len() + inbound.free_reply_buffers();
            counters.rail(inbound.rail()).replies_free.set(free as u64);
        }
    }
}

#[derive(Default)]
enum QueueState<Q> {
    #[default]
    Detached,
    Working(Q),
    /// The queue has failed, and is kept only so that it can be given back to the rail.
    Broken(Q),
}

/// The worker's queue on one rail. While it is detached or broken, nothing completes and every send
/// fails.
pub(super) struct RailQueue<Q> {
    state: QueueState<Q>,
    /// Free buffers in which the rings on this rail receive replies.
    reply_buffers: Vec<Buffer>,
    /// How many there are in total.
    total: usize,
}

impl<Q> RailQueue<Q> {
    pub(super) fn detached() -> Self {
        Self { state: QueueState::Detached, reply_buffers: Vec::new(), total: 0 }
    }

    pub(super) fn new(queue: Q, reply_buffers: Vec<Buffer>) -> Self {
        Self { state: QueueState::Working(queue), total: reply_buffers.len(), reply_buffers }
    }

    #[inline]
    pub(super) fn working(&mut self) -> Option<&mut Q> {
        match &mut self.state {
            QueueState::Working(queue) => Some(queue),
            QueueState::Detached | QueueState::Broken(_) => None,
        }
    }

    #[inline]
    pub(super) fn reply_buffers(&mut self) -> &mut Vec<Buffer> {
        &mut self.reply_buffers
    }

    /// Whether a ring may post another reply buffer. A posted buffer cannot be taken back, so half of them
    /// are reserved for the rings that have none.
    #[inline]
    pub(super) fn can_spare_reply_buffer(&self, is_rings_first: bool) -> bool {
        self.reply_buffers.len() > if is_rings_first { 0 } else { self.total / 2 }
    }

    /// A handshake leaves the last eighth to the open rings, which cannot continue without replies.
    pub(super) fn take_reply_buffer_for_handshake(&mut self) -> Option<Buffer> {
        (self.reply_buffers.len() > self.total / 8).then(|| self.reply_buffers.pop()).flatten()
    }

    /// The queue, for posting a buffer. If this fails the caller drops the buffer, which is
    /// harmless because the buffer belongs to a rail that is stopping.
    #[inline]
    fn for_posting(&mut self) -> io::Result<&mut Q> {
        self.working().ok_or(io::ErrorKind::NotConnected.into())
    }

    pub(super) fn into_inner(self) -> Option<Q> {
        match self.state {
            QueueState::Working(queue) | QueueState::Broken(queue) => Some(queue),
            QueueState::Detached => None,
        }
    }

    pub(super) fn mark_broken(&mut self) {
        if let QueueState::Working(queue) | QueueState::Broken(queue) =
            std::mem::take(&mut self.state)
        {
            self.state = QueueState::Broken(queue);
        }
    }
}

impl<Q: Queue> Queue for RailQueue<Q> {
    type Connection = Q::Connection;
    type InboundHandle = Q::InboundHandle;

    #[inline]
    fn post_send(
        &mut self,
        connection: &mut Q::Connection,
        chain: &Chain<'_, SharedBuffer>,
    ) -> io::Result<usize> {
        self.for_posting()?.post_send(connection, chain)
    }

    fn await_reply(
        &mut self,
        connection: &mut Q::Connection,
        ring: RingId,
        buffer: Buffer,
    ) -> io::Result<()> {
        self.for_posting()?.await_reply(connection, ring, buffer)
    }

    fn origin(handle: &Q::InboundHandle) -> Origin {
        Q::origin(handle)
    }

    fn start_receiving(&mut self, handle: &Q::InboundHandle) -> io::Result<()> {
        self.for_posting()?.start_receiving(handle)
    }

    fn post_reply(&mut self, handle: &Q::InboundHandle, tag: Tag, reply: Buffer) -> io::Result<()> {
        self.for_posting()?.post_reply(handle, tag, reply)
    }

    #[inline]
    fn post_own(&mut self, handle: &Q::InboundHandle, tag: Tag, buffer: Buffer) -> io::Result<()> {
        self.for_posting()?.post_own(handle, tag, buffer)
    }

    fn reclaim(&mut self) -> Vec<(BufferRole, Buffer)> {
        self.working().map(Q::reclaim).unwrap_or_default()
    }

    #[inline]
    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        if let Some(queue) = self.working() {
            return queue.post_receive(buffers);
        }
        // The buffers belong to a rail that is stopping, so they can be dropped.
        buffers.clear();
        Ok(())
    }

    #[inline]
    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        self.working().map_or(Ok(true), |queue| queue.poll(out))
    }

    #[inline]
    fn posted(&self) -> usize {
        if let QueueState::Working(queue) = &self.state { queue.posted() } else { 0 }
    }

    fn overtaken(&self) -> Option<usize> {
        if let QueueState::Working(queue) = &self.state { queue.overtaken() } else { None }
    }

    fn rebuild(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        self.working().map_or(Ok(()), |queue| queue.rebuild(buffers))
    }
}
