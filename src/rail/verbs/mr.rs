//! A memory region that is registered with a device.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_sys::{ibv_mr, ibv_sge};

use super::device::Device;
use super::ffi::{check_pointer, log_destroy_error};
use crate::pool::{Buffer, Region};

/// `IBV_ACCESS_RELAXED_ORDERING`. It lets the device's reads and writes be reordered on the bus,
/// which some processors need for full speed. A completion still follows its data, and ibtun relies
/// on no other ordering.
const RELAXED_ORDERING: c_int = 1 << 20;

/// What the device may do with a region. No peer is ever given access.
#[derive(Clone, Copy)]
pub(super) enum Access {
    Read = 0,
    Write = 1,
}

/// A registered region.
pub(super) struct MemoryRegion {
    raw: NonNull<ibv_mr>,
    lkey: u32,
    is_relaxed: bool,
    _region: Arc<Region>,
    device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe, and the pointer is used only to deregister.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    pub(super) fn new(
        device: &Arc<Device>,
        region: &Arc<Region>,
        access: Access,
    ) -> io::Result<Self> {
        region.prefer_huge_pages();
        let (pd, start) = (device.protection_domain(), region.as_ptr().cast());
        // SAFETY: the region stays mapped for as long as we hold it.
        let register =
            |flags| check_pointer(unsafe { rdma_sys::ibv_reg_mr(pd, start, region.size(), flags) });
        let (raw, is_relaxed) = match register(access as c_int | RELAXED_ORDERING) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => {
                (register(access as c_int)?, false)
            }
            outcome => (outcome?, true),
        };
        // SAFETY: it was just made.
        let lkey = unsafe { raw.as_ref().lkey };
        Ok(Self { raw, lkey, is_relaxed, _region: Arc::clone(region), device: Arc::clone(device) })
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// Whether the provider accepted the flag for relaxed ordering.
    pub(super) fn is_relaxed(&self) -> bool {
        self.is_relaxed
    }

    /// The scatter/gather entry for the first `len` bytes of a buffer. The device rejects a buffer
    /// from another region.
    #[inline]
    pub(super) fn sge(&self, buffer: &Buffer, len: usize) -> ibv_sge {
        ibv_sge { addr: buffer.address(), length: u32::try_from(len).unwrap_or(0), lkey: self.lkey }
    }

    /// The scatter/gather entry for sending a message.
    #[inline]
    pub(super) fn send_sge(&self, message: &[u8]) -> ibv_sge {
        let length = u32::try_from(message.len()).unwrap_or(0);
        ibv_sge { addr: message.as_ptr() as u64, length, lkey: self.lkey }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: we own it.
        let status = unsafe { rdma_sys::ibv_dereg_mr(self.raw.as_ptr()) };
        log_destroy_error("memory region", self.device.check_destroy(status));
    }
}
