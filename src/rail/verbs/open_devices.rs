//! The devices that librdmacm has opened for this process.
//!
//! librdmacm keeps each device open permanently, and the kernel's removal of a device may hang
//! until it is closed. `rdma_get_devices` closes the removed devices. But it also opens all other
//! devices, and does nothing if there are no others.

use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::slice;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rdma_sys::ibv_context;

/// The addresses of the open `ibv_device`s. Each stays allocated while it is open.
static OPENED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

fn opened() -> MutexGuard<'static, BTreeSet<usize>> {
    OPENED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Records the device that an id has been bound to.
///
/// # Safety
///
/// The context must be open.
pub(super) unsafe fn note(context: NonNull<ibv_context>) {
    // SAFETY: the caller says that it is open.
    opened().insert(unsafe { (*context.as_ptr()).device }.addr());
}

pub(super) fn all() -> BTreeSet<usize> {
    opened().clone()
}

/// Makes librdmacm close each removed device as soon as no id is bound to it. Returns false if the
/// library cannot do that.
pub(super) fn close_removed() -> bool {
    // If the devices cannot be listed, nothing is known to have been removed.
    let Some(present) = present() else { return true };
    if opened().is_subset(&present) {
        return true;
    }
    let mut count = 0;
    // SAFETY: `count` is a place for the result.
    let contexts = unsafe { rdma_sys::rdma_get_devices(&raw mut count) };
    if contexts.is_null() {
        return false;
    }
    opened().clear();
    // SAFETY: the list has `count` contexts, which are open until it is freed, once.
    unsafe {
        for &context in slice::from_raw_parts(contexts, count.try_into().unwrap_or(0)) {
            if let Some(context) = NonNull::new(context) {
                note(context);
            }
        }
        rdma_sys::rdma_free_devices(contexts);
    }
    true
}

/// The devices that the kernel has. libibverbs returns the same address for a device as long as it
/// exists.
fn present() -> Option<BTreeSet<usize>> {
    let mut count = 0;
    // SAFETY: `count` is a place for the result.
    let list = NonNull::new(unsafe { rdma_sys::ibv_get_device_list(&raw mut count) })?;
    // SAFETY: the list has `count` entries, and is freed once, after they were read.
    unsafe {
        let devices = slice::from_raw_parts(list.as_ptr(), count.try_into().unwrap_or(0));
        let addresses = devices.iter().map(|device| device.addr()).collect();
        rdma_sys::ibv_free_device_list(list.as_ptr());
        Some(addresses)
    }
}
