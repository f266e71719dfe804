//! A connected socket, as a worker and the rail's thread share it.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::rail::Fault;

/// The kernel tells of a timeout once, to whoever uses the socket next. To the others it looks
/// closed. This remembers the timeout for them, since the next attempt then needs more time.
pub(super) struct Socket {
    stream: TcpStream,
    has_timed_out: AtomicBool,
}

impl Socket {
    pub(super) fn new(stream: TcpStream) -> Self {
        Self { stream, has_timed_out: AtomicBool::new(false) }
    }

    pub(super) fn read(&self, into: &mut [u8]) -> io::Result<usize> {
        (&self.stream).read(into).map_err(|error| self.recall(error))
    }

    pub(super) fn read_vectored(&self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        (&self.stream).read_vectored(into).map_err(|error| self.recall(error))
    }

    pub(super) fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        (&self.stream).write_all(bytes).map_err(|error| self.recall(error))
    }

    pub(super) fn write_vectored(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        (&self.stream).write_vectored(parts).map_err(|error| self.recall(error))
    }

    /// Fails with the error that the kernel has for the socket, if it has one.
    pub(super) fn check(&self) -> io::Result<()> {
        self.stream.take_error()?.map_or(Ok(()), |error| Err(self.recall(error)))
    }

    /// Why a connection that is known to have ended did so.
    pub(super) fn cause_of_end(&self) -> Fault {
        let error = self.check().err();
        let error = error.unwrap_or_else(|| self.recall(io::ErrorKind::BrokenPipe.into()));
        Fault::during("use a connection")(error)
    }

    pub(super) fn shut_down(&self) {
        // This fails only if the connection has ended already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    /// Notes a timeout, and gives it again in place of each error that follows from it.
    fn recall(&self, error: io::Error) -> io::Error {
        if error.kind() == io::ErrorKind::TimedOut {
            self.has_timed_out.store(true, Relaxed);
        }
        if self.has_timed_out.load(Relaxed) { io::ErrorKind::TimedOut.into() } else { error }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
