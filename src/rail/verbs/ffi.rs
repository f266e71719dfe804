//! Helpers that translate the error conventions of libibverbs and librdmacm.

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Checks a call that fails by returning null and setting `errno`.
pub(super) fn check_pointer<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Checks a call that fails by returning an error number, or by returning -1 and setting `errno`.
#[inline]
pub(super) fn check_status(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}

/// Checks a non-blocking call that reads an event from `fd`.
///
/// After a device is reset or unplugged, its descriptors poll as an error permanently. This
/// function reports that as `EIO`, whichever error the kernel's read returned.
pub(super) fn check_event_read(status: c_int, fd: BorrowedFd<'_>) -> io::Result<()> {
    check_status(status).map_err(|error| {
        let mut source = [PollFd::from_borrowed_fd(fd, PollFlags::IN)];
        let is_closed = poll(&mut source, Some(&Timespec::default())).is_ok()
            && source.iter().any(|it| it.revents().contains(PollFlags::ERR));
        if is_closed { rustix::io::Errno::IO.into() } else { error }
    })
}

/// Logs an error in a `Drop` implementation, which cannot return it.
pub(super) fn log_destroy_error(object: &str, outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("cannot destroy a {object}: {error}");
    }
}
