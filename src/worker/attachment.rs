//! A worker's queue on a rail. The rail may stop and start, and the worker runs on without one.

use std::io;

use crate::pool::Buffer;
use crate::rail::{Completions, Purpose, Queue};
use crate::ring::{Chain, RingId};
use crate::wire::Tag;

#[derive(Default)]
enum State<Q> {
    #[default]
    Detached,
    Working(Q),
    /// It has failed, and is only kept to be given back.
    Broken(Q),
}

/// The queue that a worker has on one rail, if any. Without a working one nothing completes, and
/// sends fail.
pub(super) struct RailQueue<Q> {
    state: State<Q>,
    /// For the replies that rings on this rail wait for.
    reply_buffers: Vec<Buffer>,
    /// How many of those are kept for greetings, and so not used for probes.
    reserve: usize,
}

impl<Q> RailQueue<Q> {
    pub(super) fn detached() -> Self {
        Self { state: State::Detached, reply_buffers: Vec::new(), reserve: 0 }
    }

    pub(super) fn new(queue: Q, reply_buffers: Vec<Buffer>) -> Self {
        Self { state: State::Working(queue), reserve: reply_buffers.len() / 2, reply_buffers }
    }

    #[inline]
    pub(super) fn working(&mut self) -> Option<&mut Q> {
        match &mut self.state {
            State::Working(queue) => Some(queue),
            State::Detached | State::Broken(_) => None,
        }
    }

    #[inline]
    pub(super) fn reply_buffers(&mut self) -> &mut Vec<Buffer> {
        &mut self.reply_buffers
    }

    pub(super) fn has_buffer_for_probe(&self) -> bool {
        self.reply_buffers.len() > self.reserve
    }

    /// A buffer that is dropped for want of this belongs to a rail that is stopping.
    #[inline]
    fn for_posting(&mut self) -> io::Result<&mut Q> {
        self.working().ok_or(io::ErrorKind::NotConnected.into())
    }

    pub(super) fn into_inner(self) -> Option<Q> {
        match self.state {
            State::Working(queue) | State::Broken(queue) => Some(queue),
            State::Detached => None,
        }
    }

    pub(super) fn mark_broken(&mut self) {
        if let State::Working(queue) | State::Broken(queue) = std::mem::take(&mut self.state) {
            self.state = State::Broken(queue);
        }
    }
}

impl<Q: Queue> Queue for RailQueue<Q> {
    type Connection = Q::Connection;
    type Inlet = Q::Inlet;

    #[inline]
    fn post_send(
        &mut self,
        connection: &mut Q::Connection,
        chain: &Chain<'_, Buffer>,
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

    fn open_inlet(&mut self, inlet: &Q::Inlet) -> io::Result<()> {
        self.for_posting()?.open_inlet(inlet)
    }

    fn post_reply(&mut self, inlet: &Q::Inlet, tag: Tag, reply: Buffer) -> io::Result<()> {
        self.for_posting()?.post_reply(inlet, tag, reply)
    }

    #[inline]
    fn post_own(&mut self, inlet: &Q::Inlet, tag: Tag, buffer: Buffer) -> io::Result<()> {
        self.for_posting()?.post_own(inlet, tag, buffer)
    }

    fn reclaim(&mut self) -> Vec<(Purpose, Buffer)> {
        self.working().map(Q::reclaim).unwrap_or_default()
    }

    #[inline]
    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        if let Some(queue) = self.working() {
            return queue.post_receive(buffers);
        }
        // They belong to a rail that is stopping.
        buffers.clear();
        Ok(())
    }

    #[inline]
    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        self.working().map_or(Ok(true), |queue| queue.poll(out))
    }

    #[inline]
    fn posted(&self) -> usize {
        if let State::Working(queue) = &self.state { queue.posted() } else { 0 }
    }

    fn overtaken(&self) -> Option<usize> {
        if let State::Working(queue) = &self.state { queue.overtaken() } else { None }
    }

    fn rebuild(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        self.working().map_or(Ok(()), |queue| queue.rebuild(buffers))
    }
}
