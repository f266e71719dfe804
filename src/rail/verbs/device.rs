//! An RDMA device: its protection domain, its port and its asynchronous events.

use std::ffi::{CStr, c_int};
use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rdma_sys::{ibv_async_event, ibv_context, ibv_event_type, ibv_pd, ibv_port_attr};

use super::capabilities::{Capabilities, Transport};
use super::cm::CmId;
use super::ffi::{
    check_event_read, check_pointer, check_status, log_destroy_error, set_nonblocking,
};
use crate::rail::ConnId;

/// `IBV_TRANSPORT_IWARP` and `IBV_LINK_LAYER_ETHERNET`.
const TRANSPORT_IWARP: i32 = 1;
const LINK_ETHERNET: u8 = 2;

pub(super) struct Device {
    context: NonNull<ibv_context>,
    pd: NonNull<ibv_pd>,
    name: String,
    capabilities: Capabilities,
    port: u8,
    /// Whether the rail has been told that the device has failed or is being removed.
    is_lost: AtomicBool,
    /// Keeps the context open. The context belongs to librdmacm, which keeps it for as long as an
    /// id is bound to it.
    _bound_id: CmId,
}

// SAFETY: libibverbs is thread-safe, and the bound id is not used again until it is dropped.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// A copy of an asynchronous event. The original has been acknowledged.
#[derive(Clone, Copy)]
pub(super) enum AsyncEvent {
    FirstMessage(ConnId),
    LastReceive(ConnId),
    QpBroken(ConnId),
    PortChanged,
    /// A subnet manager has configured the port again.
    SubnetChanged,
    AddressesChanged,
    Broken,
    Other,
}

impl Device {
    /// Opens the device that `bound_id` is bound to, and allocates a protection domain on it.
    pub(super) fn of(bound_id: CmId) -> io::Result<Arc<Self>> {
        let (context, port) = bound_id.device().ok_or(rustix::io::Errno::NODEV)?;
        // SAFETY: the context is open, and its device's name is a C string.
        let name =
            unsafe { CStr::from_ptr(rdma_sys::ibv_get_device_name((*context.as_ptr()).device)) };
        let name = name.to_string_lossy().into_owned();
        // SAFETY: the struct is plain data.
        let mut attr: rdma_sys::ibv_device_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and `attr` is a place for the result.
        check_status(unsafe { rdma_sys::ibv_query_device(context.as_ptr(), &raw mut attr) })?;
        // SAFETY: the context is open, and the type is a C enum, which is 32 bits wide.
        let transport = unsafe {
            (&raw const (*(*context.as_ptr()).device).transport_type).cast::<i32>().read()
        };
        let transport = match transport {
            TRANSPORT_IWARP => Transport::Iwarp,
            _ if query_port(context, port)?.link_layer == LINK_ETHERNET => Transport::Roce,
            _ => Transport::InfiniBand,
        };
        let capabilities = Capabilities::new(&attr, transport);
        // SAFETY: the context is open.
        let pd = check_pointer(unsafe { rdma_sys::ibv_alloc_pd(context.as_ptr()) })?;
        let is_lost = AtomicBool::new(false);
        let device = Self { context, pd, name, capabilities, port, is_lost, _bound_id: bound_id };
        set_nonblocking(device.as_fd())?;
        Ok(Arc::new(device))
    }

    pub(super) fn context(&self) -> NonNull<ibv_context> {
        self.context
    }

    /// The address of its `ibv_device`, which identifies the device across rails.
    pub(super) fn address(&self) -> usize {
        // SAFETY: the context is open.
        unsafe { (*self.context.as_ptr()).device }.addr()
    }

    pub(super) fn protection_domain(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.capabilities.transport == Transport::Iwarp
    }

    pub(super) fn is_software_iwarp(&self) -> bool {
        self.is_iwarp() && self.capabilities.provider.is_software
    }

    pub(super) fn completion_vectors(&self) -> usize {
        // SAFETY: the context is open.
        let vectors = unsafe { (*self.context.as_ptr()).num_comp_vectors };
        usize::try_from(vectors).unwrap_or(0).max(1)
    }

    pub(super) fn port_is_active(&self) -> bool {
        query_port(self.context, self.port)
            .is_ok_and(|attr| attr.state == rdma_sys::ibv_port_state::IBV_PORT_ACTIVE)
    }

    pub(super) fn note_lost(&self) {
        // Relaxed, because the flag publishes no other data. A destroy that misses it is retried.
        self.is_lost.store(true, Ordering::Relaxed);
    }

    /// Checks the result of a call that destroys one of this device's objects.
    ///
    /// When an adapter is reset or unplugged, the kernel destroys every object itself, and each
    /// call fails with `EIO`. That counts as success only on two conditions:
    ///
    /// - The loss has been reported. Calls begin to fail while the QPs still exist, and the report
    ///   comes after they are gone.
    ///
    /// - A query of the port fails with `EIO` too. A rail can also lose a device that still works,
    ///   as when a bond changes port. In that case `EIO` is a firmware error, and the QP may still
    ///   exist.
    ///
    /// libibverbs can do the same if `RDMAV_ALLOW_DISASSOC_DESTROY` is set, but it then forbids
    /// fetching events while another thread destroys something.
    pub(super) fn check_destroy(&self, status: c_int) -> io::Result<()> {
        check_status(status).or_else(|error| {
            let is_eio = |error: &io::Error| error.raw_os_error() == Some(libc::EIO);
            let is_gone = is_eio(&error)
                && self.is_lost.load(Ordering::Relaxed)
                && query_port(self.context, self.port).is_err_and(|error| is_eio(&error));
            if is_gone { Ok(()) } else { Err(error) }
        })
    }

    pub(super) fn event(&self) -> io::Result<AsyncEvent> {
        use ibv_event_type as kind;

        // The event is only read through a pointer, because a newer kernel may send a type that the
        // enum lacks.
        let mut event = MaybeUninit::<ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the context is open, and `event` is a place for the result.
        let status = unsafe { rdma_sys::ibv_get_async_event(self.context.as_ptr(), event) };
        check_event_read(status, self.as_fd())?;
        // SAFETY: the type is a C enum, which is 32 bits wide.
        let code = unsafe { (&raw const (*event).event_type).cast::<u32>().read() };
        let is = |kinds: &[kind]| kinds.iter().any(|&kind| kind as u32 == code);
        // SAFETY: this is called for QP events only, and `ibv_destroy_qp` on another thread waits
        // for the acknowledgement below.
        let connection = || ConnId(unsafe { (*(*event).element.qp).qp_context } as u64);

        let copy = if is(&[kind::IBV_EVENT_COMM_EST]) {
            AsyncEvent::FirstMessage(connection())
        } else if is(&[kind::IBV_EVENT_QP_LAST_WQE_REACHED]) {
            AsyncEvent::LastReceive(connection())
        } else if is(&[
            kind::IBV_EVENT_QP_FATAL,
            kind::IBV_EVENT_QP_REQ_ERR,
            kind::IBV_EVENT_QP_ACCESS_ERR,
        ]) {
            AsyncEvent::QpBroken(connection())
        } else if is(&[kind::IBV_EVENT_PORT_ACTIVE, kind::IBV_EVENT_PORT_ERR]) {
            AsyncEvent::PortChanged
        } else if is(&[
            kind::IBV_EVENT_LID_CHANGE,
            kind::IBV_EVENT_PKEY_CHANGE,
            kind::IBV_EVENT_SM_CHANGE,
            kind::IBV_EVENT_CLIENT_REREGISTER,
        ]) {
            AsyncEvent::SubnetChanged
        } else if is(&[kind::IBV_EVENT_GID_CHANGE]) {
            AsyncEvent::AddressesChanged
        } else if is(&[
            kind::IBV_EVENT_DEVICE_FATAL,
            kind::IBV_EVENT_CQ_ERR,
            kind::IBV_EVENT_SRQ_ERR,
        ]) {
            AsyncEvent::Broken
        } else {
            AsyncEvent::Other
        };
        // SAFETY: the event was fetched above, and is acknowledged once.
        unsafe { rdma_sys::ibv_ack_async_event(event) };
        Ok(copy)
    }
}

/// The context must belong to a [`Device`], or to the bound id from which one is being created.
fn query_port(context: NonNull<ibv_context>, port: u8) -> io::Result<ibv_port_attr> {
    // SAFETY: the struct is plain data.
    let mut attr: ibv_port_attr = unsafe { mem::zeroed() };
    // SAFETY: the bound id keeps the context open, and the call fills in only the first, older part
    // of the struct.
    check_status(unsafe {
        rdma_sys::ibv_query_port(context.as_ptr(), port, (&raw mut attr).cast())
    })?;
    Ok(attr)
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
        let status = unsafe { rdma_sys::ibv_dealloc_pd(self.pd.as_ptr()) };
        log_destroy_error("protection domain", self.check_destroy(status));
    }
}
