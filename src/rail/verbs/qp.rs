//! A reliable-connection queue pair.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, mem};

use arrayvec::ArrayVec;
use rdma_sys::{
    ibv_ece, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_cap, ibv_qp_init_attr, ibv_qp_state,
    ibv_qp_type, ibv_recv_wr, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode,
};

use super::cq::Cq;
use super::device::Device;
use super::ffi::{check_pointer, check_status};
use super::mr::MemoryRegion;
use super::srq::Srq;
use crate::rail::{ConnId, OutstandingWrs, SharedBuffer};
use crate::ring::{MAX_CHAIN, Request, WrId};
use crate::wire::MAX_REQUESTS;

/// Which end of a connection a QP is. A connection carries data in one direction, and one reply at
/// a time in the other.
pub(super) enum QpRole {
    Sender { depth: u16 },
    SharedReceiver(Arc<Srq>),
    OwnReceiver { depth: u16 },
}

/// The `ibv_qp`, which a worker may share. It can be destroyed only through the last reference.
pub(super) struct QpHandle {
    /// Null once the QP is destroyed.
    raw: *mut ibv_qp,
    outstanding: Arc<OutstandingWrs>,
    role: QpRole,
    cq: Arc<Cq>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QpHandle {}
// SAFETY: as above.
unsafe impl Sync for QpHandle {}

impl QpHandle {
    #[inline]
    fn alive(&self) -> io::Result<*mut ibv_qp> {
        NonNull::new(self.raw).map(NonNull::as_ptr).ok_or(io::ErrorKind::NotConnected.into())
    }

    #[inline]
    pub(super) fn outstanding(&self) -> &Arc<OutstandingWrs> {
        &self.outstanding
    }

    /// Posts up to [`MAX_CHAIN`] sends with one doorbell, and returns their number.
    #[inline]
    pub(super) fn post_chain(
        &self,
        memory: &MemoryRegion,
        chain: &[Request<'_, SharedBuffer>],
    ) -> io::Result<usize> {
        let sge = |send: &Request<'_, SharedBuffer>| memory.send_sge(send.buffer);
        let mut entries: ArrayVec<_, MAX_CHAIN> = chain.iter().take(MAX_CHAIN).map(sge).collect();
        let requests = chain.iter().zip(&mut entries);
        let mut requests: ArrayVec<_, MAX_CHAIN> =
            requests.map(|(send, entry)| send_request(send.wr_id, entry, send.signalled)).collect();
        let first = requests.iter_mut().rev().fold(ptr::null_mut(), |next, request| {
            request.next = next;
            ptr::from_mut(request)
        });
        let mut bad = ptr::null_mut();
        // SAFETY: the QP is alive, and the list outlives the call. The device only reads the
        // buffers, and only through a registration, which keeps them mapped.
        check_status(unsafe { rdma_sys::ibv_post_send(self.alive()?, first, &raw mut bad) })?;
        Ok(requests.len())
    }

    /// Posts one signalled send.
    pub(super) fn post_send(&self, wr_id: WrId, mut entry: ibv_sge) -> io::Result<()> {
        let (mut request, mut bad) = (send_request(wr_id, &mut entry, true), ptr::null_mut());
        // SAFETY: as in `post_chain`.
        check_status(unsafe {
            rdma_sys::ibv_post_send(self.alive()?, &raw mut request, &raw mut bad)
        })
    }

    /// Posts one buffer to the QP's own receive queue.
    ///
    /// # Safety
    ///
    /// No one may touch the buffer until it completes or the QP is destroyed.
    #[inline]
    pub(super) unsafe fn post_receive(&self, wr_id: WrId, mut entry: ibv_sge) -> io::Result<()> {
        if matches!(self.role, QpRole::SharedReceiver(_)) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let (sg_list, mut bad) = (&raw mut entry, ptr::null_mut());
        let mut request =
            ibv_recv_wr { wr_id: wr_id.0, next: ptr::null_mut(), sg_list, num_sge: 1 };
        // SAFETY: the QP is alive and has a receive queue, and the request outlives the call.
        check_status(unsafe {
            rdma_sys::ibv_post_recv(self.alive()?, &raw mut request, &raw mut bad)
        })
    }

    fn destroy(&mut self) -> io::Result<()> {
        if !self.raw.is_null() {
            // SAFETY: we own it, and its events are acknowledged as they are fetched.
            self.cq.device().check_destroy(unsafe { rdma_sys::ibv_destroy_qp(self.raw) })?;
            self.raw = ptr::null_mut();
            self.outstanding.note_destroyed();
        }
        Ok(())
    }
}

impl Drop for QpHandle {
    fn drop(&mut self) {
        if let Err(error) = self.destroy() {
            tracing::warn!("cannot destroy a queue pair: {error}");
        }
    }
}

#[inline]
fn send_request(wr_id: WrId, entry: &mut ibv_sge, signalled: bool) -> ibv_send_wr {
    ibv_send_wr {
        wr_id: wr_id.0,
        sg_list: entry,
        num_sge: 1,
        opcode: ibv_wr_opcode::IBV_WR_SEND,
        send_flags: if signalled { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 },
        // SAFETY: the struct is plain data.
        ..unsafe { mem::zeroed() }
    }
}

/// The owning handle to a QP, through which its state is changed.
pub(super) struct Qp {
    handle: Arc<QpHandle>,
    number: u32,
    /// Whether the QP has left the RESET state, from which it cannot move to the error state.
    started: bool,
}

impl Qp {
    pub(super) fn new(
        device: &Device,
        cq: &Arc<Cq>,
        conn_id: ConnId,
        role: QpRole,
    ) -> io::Result<Self> {
        let (sends, receives, srq) = match &role {
            QpRole::Sender { depth } => (*depth, MAX_REQUESTS, ptr::null_mut()),
            QpRole::SharedReceiver(srq) => (1, 1, srq.as_ptr()),
            QpRole::OwnReceiver { depth } => (1, *depth, ptr::null_mut()),
        };
        let mut init = ibv_qp_init_attr {
            qp_context: conn_id.0 as *mut c_void,
            send_cq: cq.as_ptr(),
            recv_cq: cq.as_ptr(),
            srq,
            cap: ibv_qp_cap {
                max_send_wr: sends.into(),
                max_recv_wr: receives.into(),
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            // siw passes the pages of an unsignalled send to TCP without copying them, and TCP may
            // read them after a later send has completed. It does copy a signalled send.
            sq_sig_all: device.is_software_iwarp().into(),
        };
        // SAFETY: we hold the queues, and through them the domain, until the QP is destroyed.
        let raw = check_pointer(unsafe {
            rdma_sys::ibv_create_qp(device.protection_domain(), &raw mut init)
        })?;
        // SAFETY: it was just made.
        let number = unsafe { raw.as_ref().qp_num };
        let handle =
            QpHandle { raw: raw.as_ptr(), outstanding: Arc::default(), role, cq: Arc::clone(cq) };
        Ok(Self { handle: Arc::new(handle), number, started: false })
    }

    pub(super) fn number(&self) -> u32 {
        self.number
    }

    #[inline]
    pub(super) fn handle(&self) -> &Arc<QpHandle> {
        &self.handle
    }

    pub(super) fn modify(&mut self, attr: &mut ibv_qp_attr, mask: c_int) -> io::Result<()> {
        // SAFETY: the QP is alive.
        check_status(unsafe { rdma_sys::ibv_modify_qp(self.handle.alive()?, attr, mask) })?;
        self.started = true;
        Ok(())
    }

    /// The QP's ECE options, if the provider has any.
    pub(super) fn ece(&self) -> Option<ibv_ece> {
        let mut ece = ibv_ece { vendor_id: 0, options: 0, comp_mask: 0 };
        // SAFETY: the QP is alive, and `ece` is a place for the result.
        let status = unsafe { rdma_sys::ibv_query_ece(self.handle.alive().ok()?, &raw mut ece) };
        (status == 0 && ece.vendor_id != 0).then_some(ece)
    }

    pub(super) fn set_ece(&self, mut ece: ibv_ece) -> io::Result<()> {
        // SAFETY: the QP is alive, and `ece` outlives the call.
        check_status(unsafe { rdma_sys::ibv_set_ece(self.handle.alive()?, &raw mut ece) })
    }

    pub(super) fn move_to_error(&mut self) -> io::Result<()> {
        if !self.started {
            return Ok(());
        }
        // SAFETY: the struct is plain data.
        let mut attr =
            ibv_qp_attr { qp_state: ibv_qp_state::IBV_QPS_ERR, ..unsafe { mem::zeroed() } };
        self.modify(&mut attr, ibv_qp_attr_mask::IBV_QP_STATE.0.cast_signed())
    }

    /// Destroys the QP, which can take seconds. This fails while a worker still has a reference to
    /// it. The call can be retried after a failure.
    pub(super) fn destroy(&mut self) -> io::Result<()> {
        Arc::get_mut(&mut self.handle).ok_or(io::ErrorKind::ResourceBusy)?.destroy()
    }
}
