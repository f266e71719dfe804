//! The conventions of the C libraries' calls.

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

/// The result of a call that returns null and sets `errno`.
pub(super) fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The result of a call that returns an error number, or -1 and sets `errno`.
#[inline]
pub(super) fn done(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}

/// Logs the failure of a destructor, which has no one else to tell.
pub(super) fn released(object: &str, status: c_int) {
    if let Err(error) = done(status) {
        tracing::warn!("cannot destroy a {object}: {error}");
    }
}
