//! A completion queue, and the channel on which it wakes its worker.

use std::ffi::{CStr, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::{ibv_comp_channel, ibv_cq, ibv_wc, ibv_wc_status};

use super::device::Device;
use super::ffi::{
    check_event_read, check_pointer, check_status, log_destroy_error, set_nonblocking,
};
use crate::rail::{BATCH, Origin, Transfer};
use crate::ring::WrId;

/// The smallest completion queue on software iWARP.
///
/// The siw library mistakes one mmap offset, 576 KiB, for an error, and fails every QP that would
/// be mapped there. The completion queue is mapped first, and at this size it covers that offset.
const SIW_ENTRIES: usize = 32 << 10;

struct CompletionChannel {
    raw: NonNull<ibv_comp_channel>,
    device: Arc<Device>,
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: we own it, and its one completion queue is gone.
        if unsafe { rdma_sys::ibv_destroy_comp_channel(self.raw.as_ptr()) } == libc::EBUSY {
            // The library still counts a queue whose destroy has failed, which happens after a
            // device reset. SAFETY: the library has neither freed the channel nor closed its
            // descriptor, and no call is made on the channel or its queue again.
            drop(unsafe { OwnedFd::from_raw_fd(self.raw.as_ref().fd) });
        }
    }
}

pub(super) struct Cq {
    raw: NonNull<ibv_cq>,
    channel: CompletionChannel,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Cq {}
// SAFETY: as above.
unsafe impl Sync for Cq {}

impl Cq {
    pub(super) fn new(device: &Arc<Device>, entries: usize, vector: usize) -> io::Result<Self> {
        let entries = if device.is_software_iwarp() { entries.max(SIW_ENTRIES) } else { entries };
        let entries = c_int::try_from(entries).map_err(io::Error::other)?;
        let vector = c_int::try_from(vector % device.completion_vectors());
        let (context, vector) = (device.context().as_ptr(), vector.map_err(io::Error::other)?);
        // SAFETY: the context is open.
        let raw = check_pointer(unsafe { rdma_sys::ibv_create_comp_channel(context) })?;
        let channel = CompletionChannel { raw, device: Arc::clone(device) };
        // SAFETY: the context is open, and the channel outlives the queue.
        let raw = check_pointer(unsafe {
            rdma_sys::ibv_create_cq(context, entries, ptr::null_mut(), raw.as_ptr(), vector)
        })?;
        let cq = Self { raw, channel };
        set_nonblocking(cq.as_fd())?;
        Ok(cq)
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }

    pub(super) fn device(&self) -> &Device {
        &self.channel.device
    }

    /// Polls up to [`BATCH`] completions, and returns their number. `each` gets the `wr_id`, and
    /// either what was transferred or a description of the error.
    #[inline]
    pub(super) fn poll(
        &self,
        mut each: impl FnMut(WrId, Result<Transfer, &'static str>),
    ) -> io::Result<usize> {
        let mut entries = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        let room = c_int::try_from(BATCH).map_err(io::Error::other)?;
        // SAFETY: the queue is alive, and `entries` has that much room.
        let count =
            unsafe { rdma_sys::ibv_poll_cq(self.raw.as_ptr(), room, entries.as_mut_ptr().cast()) };
        let count = usize::try_from(count).map_err(|_| rustix::io::Errno::IO)?;
        for entry in entries.iter().take(count).map(MaybeUninit::as_ptr) {
            // SAFETY: every completion has a `wr_id` and a status, and a successful one has a
            // length and the number of its QP.
            unsafe {
                let outcome = match (*entry).status {
                    ibv_wc_status::IBV_WC_SUCCESS => Ok(Transfer {
                        len: (*entry).byte_len as usize,
                        origin: Origin((*entry).qp_num.into()),
                    }),
                    status => Err(describe_status(status)),
                };
                each(WrId((*entry).wr_id), outcome);
            }
        }
        Ok(count)
    }

    pub(super) fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check_status(unsafe { rdma_sys::ibv_req_notify_cq(self.raw.as_ptr(), 0) })
    }

    /// Fetches and acknowledges a notification, if there is one. An error means that the channel
    /// will never deliver another.
    pub(super) fn acknowledge(&self) -> io::Result<()> {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and serves only this queue.
        let status = unsafe {
            rdma_sys::ibv_get_cq_event(self.channel.raw.as_ptr(), &raw mut cq, &raw mut context)
        };
        match check_event_read(status, self.as_fd()) {
            // SAFETY: the event was just fetched, and is acknowledged once.
            Ok(()) => unsafe { rdma_sys::ibv_ack_cq_events(cq, 1) },
            Err(error) if error.raw_os_error() == Some(libc::EIO) => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }
}

impl AsFd for Cq {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is dropped.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw.as_ptr()).fd) }
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: we own it, its QPs held references to us, and its events are acknowledged.
        let status = unsafe { rdma_sys::ibv_destroy_cq(self.raw.as_ptr()) };
        log_destroy_error("completion queue", self.device().check_destroy(status));
    }
}

#[cold]
fn describe_status(status: ibv_wc_status::Type) -> &'static str {
    // SAFETY: it returns a static C string for any value.
    let words = unsafe { CStr::from_ptr(rdma_sys::ibv_wc_status_str(status)) };
    words.to_str().unwrap_or_default()
}
