//! A worker's side of the RDMA fabric.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use arrayvec::ArrayVec;

use super::cq::Cq;
use super::device::Device;
use super::mr::{Access, MemoryRegion};
use super::qp::{QpHandle, QpRole};
use super::srq::Srq;
use super::{VerbsConnection, VerbsInbound};
use crate::pool::{Buffer, Region};
use crate::rail::{
    Attachment, BATCH, BufferCounts, BufferRole, Completions, Notify, OpenError, Origin, Queue,
    RailBuffers, SharedBuffer, WorkRequestTable,
};
use crate::ring::{Chain, RingId};
use crate::wire::Tag;

/// The parts of a worker's queue that the rail's thread needs in order to create QPs on it.
pub(super) struct QpResources {
    cq: Arc<Cq>,
    /// Locked only to accept a connection and to replace the shared receive queue.
    srq: Mutex<Option<Arc<Srq>>>,
    /// The depth of a connection's own receive queue.
    window: u16,
}

impl QpResources {
    pub(super) fn cq(&self) -> &Arc<Cq> {
        &self.cq
    }

    /// The role for a new inbound QP, which decides where it gets its receive buffers.
    pub(super) fn receiver(&self) -> QpRole {
        let srq = self.srq.lock().unwrap_or_else(PoisonError::into_inner).clone();
        srq.map_or(QpRole::OwnReceiver { depth: self.window }, QpRole::SharedReceiver)
    }
}

/// A completion queue, a shared receive queue if it has one, and the buffers that are posted.
pub struct VerbsQueue {
    qp_resources: Arc<QpResources>,
    srq: Option<Arc<Srq>>,
    requests: WorkRequestTable,
    sizes: BufferCounts,
    transmit: MemoryRegion,
    messages: Arc<MemoryRegion>,
    replies: MemoryRegion,
    device: Arc<Device>,
    armed: bool,
    /// The error that has ended notifications. The next attempt to arm the queue returns it.
    failure: Option<io::Error>,
}

/// The only step of [`VerbsQueue::open`] that locks no memory.
pub(super) const MAP: &str = "allocate buffers for rings this large";

impl VerbsQueue {
    /// Creates a queue and its buffers, for a worker whose `transmit` region holds `sends` buffers.
    pub(super) fn open(
        device: &Arc<Device>,
        transmit: &Arc<Region>,
        sends: u16,
        sizes: BufferCounts,
        vector: usize,
    ) -> Result<Attachment<Self>, OpenError> {
        let (rail_buffers, [messages, replies]) =
            RailBuffers::map(sizes).map_err(OpenError::during(MAP))?;
        let register = |region, access| {
            MemoryRegion::new(device, region, access)
                .map_err(OpenError::during("register memory with the RDMA device"))
        };
        let transmit = register(transmit, Access::Read)?;
        let messages = Arc::new(register(&messages, Access::Write)?);
        let replies = register(&replies, Access::Write)?;
        let cq = Cq::new(device, sizes.completions(sends), vector);
        let cq = cq.map_err(OpenError::during("create a completion queue for rings this large"))?;
        let srq =
            sizes.own.is_none().then(|| Srq::new(device, Arc::clone(&messages), sizes.messages));
        let srq = srq.transpose().map_err(OpenError::during("create a shared receive queue"))?;
        let srq = srq.map(Arc::new);
        let window = sizes.own.map_or(0, |own| own.window);
        let queue = Self {
            qp_resources: Arc::new(QpResources {
                cq: Arc::new(cq),
                srq: Mutex::new(srq.clone()),
                window,
            }),
            srq,
            requests: WorkRequestTable::new(sizes),
            sizes,
            transmit,
            messages,
            replies,
            device: Arc::clone(device),
            armed: false,
            failure: None,
        };
        Ok(Attachment { queue, rail_buffers })
    }

    pub(super) fn qp_resources(&self) -> Arc<QpResources> {
        Arc::clone(&self.qp_resources)
    }

    pub(super) fn has_relaxed_ordering(&self) -> bool {
        self.messages.is_relaxed()
    }

    /// Posts a lent buffer: a reply is posted as a send, and any other buffer to the QP's own
    /// receive queue.
    #[inline]
    fn lend(&mut self, qp: &QpHandle, purpose: BufferRole, buffer: Buffer) -> io::Result<()> {
        let entry = match purpose {
            BufferRole::Message(_) => self.messages.sge(&buffer, buffer.capacity()),
            BufferRole::AwaitedReply(_) => self.replies.sge(&buffer, buffer.capacity()),
            BufferRole::SentReply(_) => self.replies.sge(&buffer, buffer.len()),
        };
        let wr_id = self.requests.lend(purpose, buffer, qp.outstanding());
        let wr_id = wr_id.ok_or(io::ErrorKind::StorageFull)?;
        if let BufferRole::SentReply(_) = purpose {
            return qp.post_send(wr_id, entry);
        }
        // SAFETY: the table releases the buffer only for its completion, or once this QP is
        // destroyed.
        unsafe { qp.post_receive(wr_id, entry) }
    }
}

impl Queue for VerbsQueue {
    type Connection = VerbsConnection;
    type InboundHandle = VerbsInbound;

    #[inline]
    fn post_send(
        &mut self,
        connection: &mut VerbsConnection,
        chain: &Chain<'_, SharedBuffer>,
    ) -> io::Result<usize> {
        connection.qp()?.handle().post_chain(&self.transmit, chain)
    }

    fn await_reply(
        &mut self,
        connection: &mut VerbsConnection,
        ring: RingId,
        buffer: Buffer,
    ) -> io::Result<()> {
        self.lend(connection.qp()?.handle(), BufferRole::AwaitedReply(ring), buffer)
    }

    fn origin(inbound: &VerbsInbound) -> Origin {
        inbound.origin()
    }

    fn post_reply(&mut self, inbound: &VerbsInbound, tag: Tag, reply: Buffer) -> io::Result<()> {
        self.lend(inbound.qp(), BufferRole::SentReply(tag), reply)
    }

    #[inline]
    fn post_own(&mut self, inbound: &VerbsInbound, tag: Tag, buffer: Buffer) -> io::Result<()> {
        self.lend(inbound.qp(), BufferRole::Message(tag), buffer)
    }

    fn reclaim(&mut self) -> Vec<(BufferRole, Buffer)> {
        self.requests.reclaim_lent()
    }

    #[inline]
    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        let srq = self.srq.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let slots = self.requests.shared_mut();
        while !buffers.is_empty() {
            let mut chain = ArrayVec::new();
            while !chain.is_full()
                && let Some(buffer) = buffers.pop()
            {
                let entry = self.messages.sge(&buffer, buffer.capacity());
                match slots.map(buffer) {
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
            if let Err((taken, error)) = unsafe { srq.post(&mut chain) } {
                buffers.extend(chain.iter().skip(taken).filter_map(|(id, _)| slots.cancel(*id)));
                return Err(error);
            }
        }
        Ok(())
    }

    #[inline]
    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        let each = |wr_id, outcome| out.push(self.requests.complete(wr_id, outcome));
        Ok(self.qp_resources.cq.poll(each)? < BATCH)
    }

    fn posted(&self) -> usize {
        self.requests.shared().mapped()
    }

    fn overtaken(&self) -> Option<usize> {
        Some(self.requests.shared().overtaken())
    }

    fn rebuild(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        let Some(srq) = &mut self.srq else { return Ok(()) };
        let new =
            Arc::new(Srq::new(&self.device, Arc::clone(&self.messages), self.sizes.messages)?);
        *self.qp_resources.srq.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(Arc::clone(&new));
        let old = std::mem::replace(srq, new);
        let unused = Arc::into_inner(old).ok_or(io::ErrorKind::ResourceBusy.into());
        if let Err(error) = unused.and_then(Srq::destroy) {
            // The device may still write to these buffers, so they are dropped and the next rebuild
            // cannot return them. The leaked queue keeps their memory mapped.
            self.requests.shared_mut().reclaim(drop);
            return Err(error);
        }
        self.requests.shared_mut().reclaim(|buffer| buffers.push(buffer));
        Ok(())
    }
}

impl Notify for VerbsQueue {
    fn arm(&mut self) -> io::Result<bool> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        let was_armed = std::mem::replace(&mut self.armed, true);
        if !was_armed {
            self.qp_resources.cq.arm()?;
        }
        Ok(!was_armed)
    }

    fn acknowledge(&mut self) {
        self.failure = self.qp_resources.cq.acknowledge().err();
        self.armed = false;
    }
}

impl AsFd for VerbsQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.qp_resources.cq.as_fd()
    }
}
