//! The conventions of the C libraries' calls.

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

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

/// The result of a call that has read an event from `fd` without blocking. The descriptors of a
/// device that was reset or unplugged poll as an error for good. That is reported as `EIO`, whether or
/// not the kernel's read says so.
pub(super) fn fetched(status: c_int, fd: BorrowedFd<'_>) -> io::Result<()> {
    done(status).map_err(|error| {
        let mut source = [PollFd::from_borrowed_fd(fd, PollFlags::IN)];
        let is_closed = poll(&mut source, Some(&Timespec::default())).is_ok()
            && source.iter().any(|it| it.revents().contains(PollFlags::ERR));
        if is_closed { rustix::io::Errno::IO.into() } else { error }
    })
}

/// Logs the failure of a destructor, which has no one else to tell.
pub(super) fn released(object: &str, outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("cannot destroy a {object}: {error}");
    }
}
