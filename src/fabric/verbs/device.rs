//! An RDMA device: its protection domain, its registered memory and its asynchronous events.

use std::ffi::{CStr, c_int};
use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_sys::{ibv_async_event, ibv_context, ibv_event_type, ibv_mr, ibv_pd, ibv_sge};

use super::calls::{done, made, released, set_nonblocking};
use super::cm::CmId;
use crate::fabric::ConnId;
use crate::pool::{Buffer, Region};

/// What Soft-RoCE gives in place of a vendor.
const NO_VENDOR: u32 = 0xff_ffff;

pub(super) struct Device {
    context: NonNull<ibv_context>,
    pd: NonNull<ibv_pd>,
    name: String,
    is_software: bool,
    port: u8,
    /// The context belongs to librdmacm, which keeps it for as long as an id is bound to it.
    _anchor: CmId,
}

// SAFETY: libibverbs is thread-safe, and the anchor is not used again until it is dropped.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// An asynchronous event that has been acknowledged.
pub(super) enum DeviceEvent {
    FirstMessage(ConnId),
    LastReceive(ConnId),
    QpBroken(ConnId),
    PortChanged,
    Broken,
    Other,
}

impl Device {
    /// The device that `anchor` is bound to.
    pub(super) fn of(anchor: CmId) -> io::Result<Arc<Self>> {
        let (context, port) = anchor.device().ok_or(rustix::io::Errno::NODEV)?;
        // SAFETY: the context is open, and its device's name is a C string.
        let name =
            unsafe { CStr::from_ptr(rdma_sys::ibv_get_device_name((*context.as_ptr()).device)) };
        let name = name.to_string_lossy().into_owned();
        // SAFETY: the struct is plain data, and the context is open.
        let is_software = unsafe {
            let mut attr: rdma_sys::ibv_device_attr = mem::zeroed();
            done(rdma_sys::ibv_query_device(context.as_ptr(), &raw mut attr))?;
            attr.vendor_id == NO_VENDOR
        };
        // SAFETY: the context is open.
        let pd = made(unsafe { rdma_sys::ibv_alloc_pd(context.as_ptr()) })?;
        let device = Self { context, pd, name, is_software, port, _anchor: anchor };
        set_nonblocking(device.as_fd())?;
        Ok(Arc::new(device))
    }

    pub(super) fn context(&self) -> NonNull<ibv_context> {
        self.context
    }

    pub(super) fn protection_domain(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is Soft-RoCE.
    pub(super) fn is_software(&self) -> bool {
        self.is_software
    }

    pub(super) fn completion_vectors(&self) -> usize {
        // SAFETY: the context is open.
        let vectors = unsafe { (*self.context.as_ptr()).num_comp_vectors };
        usize::try_from(vectors).unwrap_or(0).max(1)
    }

    pub(super) fn port_is_active(&self) -> bool {
        // SAFETY: the struct is plain data, and the call fills in its first, older part.
        unsafe {
            let mut attr: rdma_sys::ibv_port_attr = mem::zeroed();
            rdma_sys::ibv_query_port(self.context.as_ptr(), self.port, (&raw mut attr).cast()) == 0
                && attr.state == rdma_sys::ibv_port_state::IBV_PORT_ACTIVE
        }
    }

    pub(super) fn event(&self) -> io::Result<DeviceEvent> {
        use ibv_event_type as kind;

        // It stays behind a pointer: a newer kernel may send a type that the enum does not have.
        let mut event = MaybeUninit::<ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the context is open, and `event` is a place for the result.
        done(unsafe { rdma_sys::ibv_get_async_event(self.context.as_ptr(), event) })?;
        // SAFETY: the type is a C enum, which is 32 bits wide.
        let code = unsafe { (&raw const (*event).event_type).cast::<u32>().read() };
        let is = |kinds: &[kind]| kinds.iter().any(|&kind| kind as u32 == code);
        // SAFETY: this is called for QP events only, and `ibv_destroy_qp` on another thread waits
        // for the acknowledgement below.
        let connection = || ConnId(unsafe { (*(*event).element.qp).qp_context } as u64);

        let copy = if is(&[kind::IBV_EVENT_COMM_EST]) {
            DeviceEvent::FirstMessage(connection())
        } else if is(&[kind::IBV_EVENT_QP_LAST_WQE_REACHED]) {
            DeviceEvent::LastReceive(connection())
        } else if is(&[
            kind::IBV_EVENT_QP_FATAL,
            kind::IBV_EVENT_QP_REQ_ERR,
            kind::IBV_EVENT_QP_ACCESS_ERR,
        ]) {
            DeviceEvent::QpBroken(connection())
        } else if is(&[kind::IBV_EVENT_PORT_ACTIVE, kind::IBV_EVENT_PORT_ERR]) {
            DeviceEvent::PortChanged
        } else if is(&[
            kind::IBV_EVENT_DEVICE_FATAL,
            kind::IBV_EVENT_CQ_ERR,
            kind::IBV_EVENT_SRQ_ERR,
        ]) {
            DeviceEvent::Broken
        } else {
            DeviceEvent::Other
        };
        // SAFETY: the event was fetched above, and is acknowledged once.
        unsafe { rdma_sys::ibv_ack_async_event(event) };
        Ok(copy)
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: we own it, and all that was made in it held a reference to us.
        released("protection domain", unsafe { rdma_sys::ibv_dealloc_pd(self.pd.as_ptr()) });
    }
}

/// What the device may do with a region. No peer is ever given access.
#[derive(Clone, Copy)]
pub(super) enum Access {
    Read = 0,
    Write = 1,
}

/// A registered region.
pub(super) struct Registration {
    raw: NonNull<ibv_mr>,
    lkey: u32,
    _region: Arc<Region>,
    _device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe, and the pointer is used only to deregister.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    pub(super) fn new(
        device: &Arc<Device>,
        region: &Arc<Region>,
        access: Access,
    ) -> io::Result<Self> {
        let (pd, start) = (device.pd.as_ptr(), region.as_ptr().cast());
        // SAFETY: the region stays mapped for as long as we hold it.
        let raw = made(unsafe { rdma_sys::ibv_reg_mr(pd, start, region.size(), access as c_int) })?;
        // SAFETY: it was just made.
        let lkey = unsafe { raw.as_ref().lkey };
        Ok(Self { raw, lkey, _region: Arc::clone(region), _device: Arc::clone(device) })
    }

    /// Describes the first `len` bytes of a buffer. The device refuses one from another region.
    #[inline]
    pub(super) fn describe(&self, buffer: &Buffer, len: usize) -> ibv_sge {
        ibv_sge { addr: buffer.address(), length: u32::try_from(len).unwrap_or(0), lkey: self.lkey }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: we own it.
        released("memory region", unsafe { rdma_sys::ibv_dereg_mr(self.raw.as_ptr()) });
    }
}
