//! A worker's side of the RDMA fabric.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use arrayvec::ArrayVec;

use super::Connection;
use super::cq::Cq;
use super::device::{Device, Registration};
use super::srq::Srq;
use crate::fabric::{BATCH, Completion, Completions, Notify, Queue};
use crate::pool::Buffer;
use crate::ring::{Chain, ReceiveSlots};

/// What the rail's thread needs of a queue in order to make QPs on it.
pub(super) struct Shared {
    cq: Arc<Cq>,
    /// Locked only to accept a connection and to rebuild.
    srq: Mutex<Arc<Srq>>,
}

impl Shared {
    pub(super) fn cq(&self) -> &Arc<Cq> {
        &self.cq
    }

    pub(super) fn srq(&self) -> Arc<Srq> {
        Arc::clone(&self.srq.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// A completion queue, and a shared receive queue with the buffers that are posted to it.
pub struct VerbsQueue {
    shared: Arc<Shared>,
    srq: Arc<Srq>,
    slots: ReceiveSlots<Buffer>,
    depth: u16,
    transmit: Registration,
    device: Arc<Device>,
    armed: bool,
}

impl VerbsQueue {
    pub(super) fn new(
        device: Arc<Device>,
        cq: Cq,
        srq: Srq,
        depth: u16,
        transmit: Registration,
    ) -> Self {
        let srq = Arc::new(srq);
        let shared = Arc::new(Shared { cq: Arc::new(cq), srq: Mutex::new(Arc::clone(&srq)) });
        Self { shared, srq, slots: ReceiveSlots::new(depth), depth, transmit, device, armed: false }
    }

    pub(super) fn shared(&self) -> Arc<Shared> {
        Arc::clone(&self.shared)
    }
}

impl Queue for VerbsQueue {
    type Connection = Connection;

    #[inline]
    fn post_send(
        &mut self,
        connection: &mut Connection,
        chain: &Chain<'_, Buffer>,
    ) -> io::Result<usize> {
        connection.qp()?.post(&self.transmit, chain)
    }

    #[inline]
    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        while !buffers.is_empty() {
            let mut chain = ArrayVec::new();
            while !chain.is_full()
                && let Some(buffer) = buffers.pop()
            {
                let entry = self.srq.memory().describe(&buffer, buffer.capacity());
                match self.slots.map(buffer) {
                    Ok(wr_id) => chain.push((wr_id, entry)),
                    Err(buffer) => {
                        buffers.push(buffer);
                        break;
                    }
                }
            }
            if chain.is_empty() {
                return Err(io::ErrorKind::StorageFull.into());
            }
            // SAFETY: the slots give a buffer back only for its completion, for a request that
            // was not taken, or after the queue is destroyed.
            if let Err((taken, error)) = unsafe { self.srq.post(&mut chain) } {
                buffers
                    .extend(chain.iter().skip(taken).filter_map(|(id, _)| self.slots.cancel(*id)));
                return Err(error);
            }
        }
        Ok(())
    }

    #[inline]
    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        let count = self.shared.cq.poll(|wr_id, outcome| {
            out.push(Completion::new(wr_id, outcome, &mut self.slots));
        })?;
        Ok(count < BATCH)
    }

    fn posted(&self) -> usize {
        self.slots.mapped()
    }

    fn overtaken(&self) -> Option<usize> {
        Some(self.slots.overtaken())
    }

    fn rebuild(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        let new = Arc::new(Srq::new(&self.device, Arc::clone(self.srq.memory()), self.depth)?);
        *self.shared.srq.lock().unwrap_or_else(PoisonError::into_inner) = Arc::clone(&new);
        let old = std::mem::replace(&mut self.srq, new);
        let unused = Arc::into_inner(old).ok_or(io::ErrorKind::ResourceBusy.into());
        if let Err(error) = unused.and_then(Srq::destroy) {
            // The device may still write to these, so the next rebuild must not find them. The old
            // queue keeps their memory mapped.
            self.slots.reclaim(drop);
            return Err(error);
        }
        self.slots.reclaim(|buffer| buffers.push(buffer));
        Ok(())
    }
}

impl Notify for VerbsQueue {
    fn arm(&mut self) -> io::Result<bool> {
        let was_armed = std::mem::replace(&mut self.armed, true);
        if !was_armed {
            self.shared.cq.arm()?;
        }
        Ok(!was_armed)
    }

    fn acknowledge(&mut self) {
        self.shared.cq.acknowledge();
        self.armed = false;
    }
}

impl AsFd for VerbsQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.cq.as_fd()
    }
}
