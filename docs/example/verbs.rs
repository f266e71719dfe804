//! A minimal wrapper around libibverbs for the example. Only [`Qp::post_sends`] and the
//! [`QueuePair`] trait concern the rings. The rest is ordinary verbs setup.
//!
//! Each object holds its parent by `Arc`, so it is destroyed before that parent.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::sync::Arc;
use std::{io, mem, ptr};

use ibtun::pool::{Buffer, Region};
use ibtun::ring::{Chain, QueuePair, WrId};
use rdma_sys::{
    ibv_access_flags, ibv_context, ibv_cq, ibv_gid, ibv_mr, ibv_mtu, ibv_pd, ibv_qp, ibv_qp_attr,
    ibv_qp_attr_mask as Mask, ibv_qp_init_attr, ibv_qp_state, ibv_qp_type, ibv_recv_wr,
    ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wc, ibv_wc_status, ibv_wr_opcode,
};

use crate::Result;

const PORT: u8 = 1;

/// Checks a call that fails by returning null and setting `errno`.
fn non_null<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}

/// Checks a call that fails by returning an error number, or by returning -1 and setting `errno`.
fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// An open device, with one registered region.
pub struct Device {
    context: *mut ibv_context,
    domain: *mut ibv_pd,
    registration: *mut ibv_mr,
    local_key: u32,
    gid: ibv_gid,
    gid_index: u8,
    _region: Arc<Region>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Opens a device and registers `region` with it. An error ends the program, so this does not
    /// clean up after one.
    pub fn open(name: &str, gid_index: u8, region: Arc<Region>) -> Result<Arc<Self>> {
        let context = open_context(name)?;
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0.cast_signed();
        let mut gid = ibv_gid { raw: [0; 16] };
        // SAFETY: each call gets objects that were just made, and we keep the region mapped.
        unsafe {
            check(rdma_sys::ibv_query_gid(context, PORT, gid_index.into(), &raw mut gid))?;
            let domain = non_null(rdma_sys::ibv_alloc_pd(context))?;
            let (start, size) = (region.as_ptr().cast(), region.size());
            let registration = non_null(rdma_sys::ibv_reg_mr(domain, start, size, access))?;
            let local_key = (*registration).lkey;
            let device =
                Self { context, domain, registration, local_key, gid, gid_index, _region: region };
            Ok(Arc::new(device))
        }
    }

    fn describe(&self, address: u64, length: usize) -> Result<ibv_sge> {
        Ok(ibv_sge { addr: address, length: length.try_into()?, lkey: self.local_key })
    }
}

fn open_context(name: &str) -> Result<*mut ibv_context> {
    let mut count = 0;
    // SAFETY: the list has `count` devices, each with a C string for a name, until it is freed.
    unsafe {
        let list = non_null(rdma_sys::ibv_get_device_list(&raw mut count))?;
        let devices = std::slice::from_raw_parts(list, count.try_into()?);
        let device = devices.iter().find(|&&device| {
            CStr::from_ptr(rdma_sys::ibv_get_device_name(device)).to_bytes() == name.as_bytes()
        });
        let context = device.map(|&device| non_null(rdma_sys::ibv_open_device(device)));
        rdma_sys::ibv_free_device_list(list);
        Ok(context.ok_or(format!("no RDMA device is named {name}; see `rdma link`"))??)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: we own these objects, and every other object on the device held a reference to
        // us.
        unsafe {
            rdma_sys::ibv_dereg_mr(self.registration);
            rdma_sys::ibv_dealloc_pd(self.domain);
            rdma_sys::ibv_close_device(self.context);
        }
    }
}

pub struct Completion {
    pub wr_id: WrId,
    pub succeeded: bool,
    /// The length of a received message.
    pub length: usize,
}

pub struct CompletionQueue {
    raw: *mut ibv_cq,
    device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, entries: usize) -> Result<Arc<Self>> {
        let entries = entries.try_into()?;
        // SAFETY: the device is open, and we keep it so.
        let raw = non_null(unsafe {
            rdma_sys::ibv_create_cq(device.context, entries, ptr::null_mut(), ptr::null_mut(), 0)
        })?;
        Ok(Arc::new(Self { raw, device: Arc::clone(device) }))
    }

    pub fn poll(&self) -> Result<Option<Completion>> {
        // SAFETY: the struct is plain data.
        let mut entry: ibv_wc = unsafe { mem::zeroed() };
        // SAFETY: the queue is alive, and there is room for one entry.
        match unsafe { rdma_sys::ibv_poll_cq(self.raw, 1, &raw mut entry) } {
            0 => Ok(None),
            1 => Ok(Some(Completion {
                wr_id: WrId(entry.wr_id),
                succeeded: entry.status == ibv_wc_status::IBV_WC_SUCCESS,
                length: entry.byte_len.try_into()?,
            })),
            _ => Err("cannot poll the completion queue".into()),
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: we own it, and its queue pairs held references to us.
        unsafe { rdma_sys::ibv_destroy_cq(self.raw) };
    }
}

/// One end of a reliable connection.
pub struct Qp {
    /// Null only between `destroy` and the drop that follows it.
    raw: *mut ibv_qp,
    completions: Arc<CompletionQueue>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Qp {}

impl Qp {
    pub fn new(completions: &Arc<CompletionQueue>, depth: u16) -> Result<Self> {
        // SAFETY: the struct is plain data.
        let mut init: ibv_qp_init_attr = unsafe { mem::zeroed() };
        init.qp_type = ibv_qp_type::IBV_QPT_RC;
        init.send_cq = completions.raw;
        init.recv_cq = completions.raw;
        init.cap.max_send_wr = depth.into();
        init.cap.max_recv_wr = depth.into();
        init.cap.max_send_sge = 1;
        init.cap.max_recv_sge = 1;
        // SAFETY: we hold the completion queue, and through it the domain.
        let raw = unsafe { rdma_sys::ibv_create_qp(completions.device.domain, &raw mut init) };
        Ok(Self { raw: non_null(raw)?, completions: Arc::clone(completions) })
    }

    /// Moves the queue pair through INIT and RTR to RTS, connected to `other` on the same device.
    pub fn connect(&self, other: &Self) -> io::Result<()> {
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        self.move_to(ibv_qp_state::IBV_QPS_INIT, mask, |attr| attr.port_num = PORT)?;

        let mask = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.move_to(ibv_qp_state::IBV_QPS_RTR, mask, |attr| {
            attr.ah_attr.port_num = PORT;
            attr.ah_attr.is_global = 1;
            attr.ah_attr.grh.dgid = self.completions.device.gid;
            attr.ah_attr.grh.sgid_index = self.completions.device.gid_index;
            attr.ah_attr.grh.hop_limit = 1;
            attr.path_mtu = ibv_mtu::IBV_MTU_1024;
            // SAFETY: the other queue pair is alive.
            attr.dest_qp_num = unsafe { (*other.raw).qp_num };
            // A sender that finds no receive buffer waits 0.64 ms.
            attr.min_rnr_timer = 12;
        })?;

        let mask = Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.move_to(ibv_qp_state::IBV_QPS_RTS, mask, |attr| {
            // The sender waits about a second for an acknowledgement, and without limit for a
            // receive buffer.
            attr.timeout = 18;
            attr.retry_cnt = 6;
            attr.rnr_retry = 7;
        })
    }

    /// Changes the queue pair's state. An attribute in `mask` is zero unless `set` changes it.
    fn move_to(
        &self,
        state: ibv_qp_state::Type,
        mask: Mask,
        set: impl FnOnce(&mut ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: the struct is plain data.
        let mut attr: ibv_qp_attr = unsafe { mem::zeroed() };
        attr.qp_state = state;
        set(&mut attr);
        let mask = (mask | Mask::IBV_QP_STATE).0.cast_signed();
        // SAFETY: the queue pair is alive.
        check(unsafe { rdma_sys::ibv_modify_qp(self.raw, &raw mut attr, mask) })
    }

    /// Posts a ring's chain, and returns how many of its sends were taken. A faster program would
    /// link the requests through `next`, and post them all with one call.
    pub fn post_sends(&mut self, chain: &Chain<'_, Buffer>) -> Result<usize> {
        for send in chain.iter() {
            let (address, length) = (send.buffer.address(), send.buffer.len());
            let mut memory = self.completions.device.describe(address, length)?;
            // SAFETY: the struct is plain data.
            let mut request: ibv_send_wr = unsafe { mem::zeroed() };
            request.wr_id = send.wr_id.0;
            request.opcode = ibv_wr_opcode::IBV_WR_SEND;
            request.sg_list = &raw mut memory;
            request.num_sge = 1;
            if send.signalled {
                request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            let mut refused = ptr::null_mut();
            // SAFETY: the queue pair is alive, and the ring keeps the buffer until the send has
            // completed or the queue pair is destroyed.
            check(unsafe {
                rdma_sys::ibv_post_send(self.raw, &raw mut request, &raw mut refused)
            })?;
        }
        Ok(chain.len())
    }

    /// # Safety
    ///
    /// No one may touch this memory until the receive completes or the queue pair is destroyed.
    pub unsafe fn post_receive(&self, wr_id: WrId, address: u64, length: usize) -> Result<()> {
        let mut memory = self.completions.device.describe(address, length)?;
        let mut request = ibv_recv_wr {
            wr_id: wr_id.0,
            next: ptr::null_mut(),
            sg_list: &raw mut memory,
            num_sge: 1,
        };
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair is alive, and the caller guarantees that the memory is not
        // touched.
        Ok(check(unsafe { rdma_sys::ibv_post_recv(self.raw, &raw mut request, &raw mut refused) })?)
    }
}

/// These two operations are all that a ring's teardown needs from verbs.
impl QueuePair for Qp {
    fn halt(&mut self) {
        // If this fails, the queue pair keeps running until it is destroyed. That is safe, because
        // its buffers are not released before then.
        let _ = self.move_to(ibv_qp_state::IBV_QPS_ERR, Mask::IBV_QP_STATE, |_| ());
    }

    fn destroy(mut self) -> std::result::Result<(), (Self, io::Error)> {
        // SAFETY: we own it, and after a success the pointer is not used again.
        if let Err(error) = check(unsafe { rdma_sys::ibv_destroy_qp(self.raw) }) {
            return Err((self, error));
        }
        self.raw = ptr::null_mut();
        Ok(())
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: we own it, and it has not been destroyed.
            unsafe { rdma_sys::ibv_destroy_qp(self.raw) };
        }
    }
}
