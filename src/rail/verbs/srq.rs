//! A shared receive queue.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use arrayvec::ArrayVec;
use rdma_sys::{ibv_recv_wr, ibv_sge, ibv_srq, ibv_srq_attr, ibv_srq_init_attr};

use super::device::Device;
use super::ffi::{check_pointer, check_status, log_destroy_error};
use super::mr::MemoryRegion;
use crate::rail::BATCH;
use crate::ring::WrId;

pub(super) struct Srq {
    raw: NonNull<ibv_srq>,
    /// Keeps the buffers mapped for as long as this queue or a QP that uses it exists.
    memory: Arc<MemoryRegion>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Srq {}
// SAFETY: as above.
unsafe impl Sync for Srq {}

impl Srq {
    pub(super) fn new(device: &Device, memory: Arc<MemoryRegion>, depth: u16) -> io::Result<Self> {
        let attr = ibv_srq_attr { max_wr: depth.into(), max_sge: 1, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the domain is alive, and `memory` keeps it so.
        let raw = check_pointer(unsafe {
            rdma_sys::ibv_create_srq(device.protection_domain(), &raw mut init)
        })?;
        Ok(Self { raw, memory })
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_srq {
        self.raw.as_ptr()
    }

    /// Posts a chain of receives. An error comes with the number of requests that were posted
    /// before it.
    ///
    /// # Safety
    ///
    /// No one may touch a posted buffer until it completes or this queue is destroyed.
    #[inline]
    pub(super) unsafe fn post(
        &self,
        chain: &mut ArrayVec<(WrId, ibv_sge), BATCH>,
    ) -> Result<(), (usize, io::Error)> {
        let request = |(wr_id, sge): &mut (WrId, ibv_sge)| ibv_recv_wr {
            wr_id: wr_id.0,
            next: ptr::null_mut(),
            sg_list: sge,
            num_sge: 1,
        };
        let mut requests: ArrayVec<_, BATCH> = chain.iter_mut().map(request).collect();
        let first = requests.iter_mut().rev().fold(ptr::null_mut(), |next, request| {
            request.next = next;
            ptr::from_mut(request)
        });
        let mut bad = ptr::null_mut();
        // SAFETY: the queue is alive, and the list and its entries outlive the call.
        let status = unsafe { rdma_sys::ibv_post_srq_recv(self.raw.as_ptr(), first, &raw mut bad) };
        check_status(status).map_err(|error| {
            // If the provider does not set `bad`, assume that it has taken every request.
            (requests.iter().take_while(|&request| !ptr::eq(request, bad)).count(), error)
        })
    }

    /// Destroys the queue. Only after a success has the device stopped using the queue's buffers.
    pub(super) fn destroy(self) -> io::Result<()> {
        let mut this = std::mem::ManuallyDrop::new(self);
        // SAFETY: this value owns the queue, and its `drop` will not run.
        let status = unsafe { rdma_sys::ibv_destroy_srq(this.raw.as_ptr()) };
        this.memory.device().check_destroy(status)?;
        // SAFETY: the field is not used again. After a failure it is leaked with the queue.
        unsafe { ptr::drop_in_place(&raw mut this.memory) };
        Ok(())
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        // SAFETY: we own it, and its QPs held references to us.
        let status = unsafe { rdma_sys::ibv_destroy_srq(self.raw.as_ptr()) };
        log_destroy_error("receive queue", self.memory.device().check_destroy(status));
    }
}
