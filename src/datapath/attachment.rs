//! A worker's queue on the rail. The rail may stop and start, and the worker runs on without one.

use std::io;

use crate::fabric::{Completions, Purpose, Queue};
use crate::pool::Buffer;
use crate::ring::{Chain, RingId};
use crate::wire::Tag;

/// The queue that a worker has, if any. Without a working one nothing completes, and sends fail.
pub(super) enum RailQueue<Q> {
    Detached,
    Working(Q),
    /// It has failed, and is only kept to be given back.
    Broken(Q),
}

impl<Q> RailQueue<Q> {
    #[inline]
    pub(super) fn working(&mut self) -> Option<&mut Q> {
        match self {
            Self::Working(queue) => Some(queue),
            Self::Detached | Self::Broken(_) => None,
        }
    }

    /// A buffer that is dropped for want of this belongs to a rail that is stopping.
    #[inline]
    fn for_posting(&mut self) -> io::Result<&mut Q> {
        self.working().ok_or(io::ErrorKind::NotConnected.into())
    }

    pub(super) fn detach(&mut self) -> Option<Q> {
        match std::mem::replace(self, Self::Detached) {
            Self::Working(queue) | Self::Broken(queue) => Some(queue),
            Self::Detached => None,
        }
    }

    pub(super) fn mark_broken(&mut self) {
        if let Some(queue) = self.detach() {
            *self = Self::Broken(queue);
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
        if let Self::Working(queue) = self { queue.posted() } else { 0 }
    }

    fn overtaken(&self) -> Option<usize> {
        if let Self::Working(queue) = self { queue.overtaken() } else { None }
    }

    fn rebuild(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        self.working().map_or(Ok(()), |queue| queue.rebuild(buffers))
    }
}
