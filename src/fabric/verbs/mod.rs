//! The RDMA fabric: reliable connections through libibverbs and librdmacm.
//!
//! Each object has one owner and holds its parents by `Arc`, so it is destroyed once, and before
//! them. Events are copied and acknowledged at once, and carry a [`ConnId`](super::ConnId) where
//! others would put a pointer.
#![allow(unsafe_code)]

mod cm;
mod connection;
mod cq;
mod device;
mod fabric;
mod qp;
mod queue;
mod srq;

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub use connection::Connection;
pub use fabric::Verbs;
pub use queue::VerbsQueue;

/// The result of a call that returns null and sets `errno`.
fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The result of a call that returns an error number, or -1 and sets `errno`.
#[inline]
fn done(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}

fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}

/// Logs the failure of a destructor, which has no one else to tell.
fn released(object: &str, status: c_int) {
    if let Err(error) = done(status) {
        tracing::warn!("cannot destroy a {object}: {error}");
    }
}
