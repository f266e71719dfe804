//! A connected socket, as a worker and the rail's thread share it.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::rail::Fault;

/// A connected socket, which a worker and the rail's thread share.
///
/// The kernel reports a timeout only once, to the next caller. To later callers the socket merely
/// looks closed. This type remembers the timeout for them, because the next connection is given
/// more time after a timeout.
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

    /// Returns the socket's pending error, if it has one.
    pub(super) fn check(&self) -> io::Result<()> {
        self.stream.take_error()?.map_or(Ok(()), |error| Err(self.recall(error)))
    }

    /// The reason why the connection ended. The caller must know that it has ended.
    pub(super) fn cause_of_end(&self) -> Fault {
        let error = self.check().err();
        let error = error.unwrap_or_else(|| self.recall(io::ErrorKind::BrokenPipe.into()));
        Fault::during("use a connection")(error)
    }

    pub(super) fn shut_down(&self) {
        // This fails only if the connection has ended already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    /// Remembers a timeout, and substitutes it for every later error. The flag publishes no other
    /// data, so it is relaxed.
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
