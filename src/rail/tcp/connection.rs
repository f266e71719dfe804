//! A TCP connection: its socket, and the reading and writing of length-prefixed messages.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrayvec::ArrayVec;

use crate::pool::Buffer;
use crate::rail::{ConnId, Fault, SharedBuffer};
use crate::ring::{MAX_CHAIN, QueuePair, Request};

/// The size of the length that precedes each message.
const PREFIX: usize = 4;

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
        (&self.stream).read(into).map_err(|error| self.remember_timeout(error))
    }

    pub(super) fn read_vectored(&self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        (&self.stream).read_vectored(into).map_err(|error| self.remember_timeout(error))
    }

    pub(super) fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        (&self.stream).write_all(bytes).map_err(|error| self.remember_timeout(error))
    }

    pub(super) fn write_vectored(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        (&self.stream).write_vectored(parts).map_err(|error| self.remember_timeout(error))
    }

    /// Returns the socket's pending error, if it has one.
    pub(super) fn check(&self) -> io::Result<()> {
        self.stream.take_error()?.map_or(Ok(()), |error| Err(self.remember_timeout(error)))
    }

    /// The reason why the connection ended. The caller must know that it has ended.
    pub(super) fn cause_of_end(&self) -> Fault {
        let error = self.check().err();
        let error =
            error.unwrap_or_else(|| self.remember_timeout(io::ErrorKind::BrokenPipe.into()));
        Fault::during("use a connection")(error)
    }

    pub(super) fn shut_down(&self) {
        // This fails only if the connection has ended already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    /// Remembers a timeout, and substitutes it for every later error. The flag publishes no other
    /// data, so it is relaxed.
    fn remember_timeout(&self, error: io::Error) -> io::Error {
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

/// A socket, and how many bytes of its next message have been written.
pub struct TcpConnection {
    socket: Arc<Socket>,
    written: usize,
}

impl TcpConnection {
    pub(super) fn new(socket: TcpStream) -> Self {
        Self { socket: Arc::new(Socket::new(socket)), written: 0 }
    }

    #[inline]
    pub(super) fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    /// Writes as much as the socket has room for, and returns how many messages were completely
    /// written.
    pub(super) fn write(&mut self, chain: &[Request<'_, SharedBuffer>]) -> io::Result<usize> {
        let prefix =
            |send: &Request<'_, SharedBuffer>| u32::try_from(send.buffer.len()).unwrap_or(0);
        let prefixes: ArrayVec<_, MAX_CHAIN> =
            chain.iter().take(MAX_CHAIN).map(|send| prefix(send).to_be_bytes()).collect();
        let parts = prefixes.iter().zip(chain).flat_map(|(len, send)| [&len[..], send.buffer]);
        let mut skip = self.written;
        let unwritten = parts.filter_map(|part| {
            let rest = part.get(skip..);
            skip = skip.saturating_sub(part.len());
            rest.map(IoSlice::new)
        });
        let unwritten: ArrayVec<_, { 2 * MAX_CHAIN }> = unwritten.collect();
        match self.socket.write_vectored(&unwritten) {
            Ok(count) => self.written += count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        let finished = chain.iter().take_while(|send| {
            let rest = self.written.checked_sub(PREFIX + send.buffer.len());
            rest.inspect(|&rest| self.written = rest).is_some()
        });
        Ok(finished.count())
    }
}

impl QueuePair for TcpConnection {
    fn halt(&mut self) {
        self.socket.shut_down();
    }

    fn destroy(self) -> Result<(), (Self, io::Error)> {
        Ok(())
    }

    /// A socket has no completion queue, so there is nothing to drain.
    fn is_drained(&self, _: bool) -> bool {
        true
    }
}

/// A worker's reference to the socket of an inbound connection.
pub struct TcpInbound {
    id: ConnId,
    socket: Arc<Socket>,
}

impl TcpInbound {
    pub(super) fn new(id: ConnId, socket: Arc<Socket>) -> Self {
        Self { id, socket }
    }

    pub(super) fn id(&self) -> ConnId {
        self.id
    }

    pub(super) fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    /// Writes a reply, and returns whether all of it was written. The socket always has room,
    /// unless the sender asks for replies and does not read them.
    pub(super) fn write(&self, reply: &[u8]) -> bool {
        let prefix = u32::try_from(reply.len()).unwrap_or(0).to_be_bytes();
        let written = self.socket.write_vectored(&[&prefix[..], reply].map(IoSlice::new));
        written.is_ok_and(|count| count == PREFIX + reply.len())
    }
}

/// Reads length-prefixed messages from a socket.
pub(super) struct MessageReader {
    socket: Arc<Socket>,
    prefix: [u8; PREFIX],
    prefix_read: usize,
    /// The part of the message that has been read.
    partial: Option<Buffer>,
    /// A copy of that part, while its buffer has been given up for use by another connection.
    spilled: Vec<u8>,
}

impl MessageReader {
    pub(super) fn new(socket: Arc<Socket>) -> Self {
        Self { socket, prefix: [0; PREFIX], prefix_read: 0, partial: None, spilled: Vec::new() }
    }

    /// Continues reading, into a buffer from `free`. Returns a message once it is complete.
    pub(super) fn read(&mut self, free: &mut Vec<Buffer>) -> io::Result<Option<Buffer>> {
        if let Some(missing @ [_, ..]) = self.prefix.get_mut(self.prefix_read..) {
            self.prefix_read += bytes_read(self.socket.read(missing))?;
            if self.prefix_read < PREFIX {
                return Ok(None);
            }
        }
        if self.partial.is_none() {
            self.partial = free.pop().map(|mut buffer| {
                buffer.set_len(self.spilled.len());
                buffer.copy_from_slice(&std::mem::take(&mut self.spilled));
                buffer
            });
        }
        let Some(buffer) = &mut self.partial else { return Ok(None) };

        let (have, len) = (buffer.len(), u32::from_be_bytes(self.prefix) as usize);
        let missing = buffer.whole().get_mut(have..len).filter(|missing| !missing.is_empty());
        let missing = missing.ok_or(io::ErrorKind::InvalidData)?;
        // Read the next message's length in the same system call.
        let mut next = [0; PREFIX];
        let mut parts = [IoSliceMut::new(missing), IoSliceMut::new(&mut next)];
        let have = have + bytes_read(self.socket.read_vectored(&mut parts))?;
        buffer.set_len(have.min(len));
        let Some(beyond) = have.checked_sub(len) else { return Ok(None) };
        (self.prefix, self.prefix_read) = (next, beyond);
        Ok(self.partial.take())
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Shuts the connection down, and returns the buffer of a partly read message.
    pub(super) fn close(self) -> Option<Buffer> {
        self.socket.shut_down();
        self.partial
    }

    /// Whether it holds the buffer of a partly read message.
    pub(super) fn has_buffer(&self) -> bool {
        self.partial.is_some()
    }

    /// Whether the last read showed that another message has begun.
    pub(super) fn has_more(&self) -> bool {
        self.prefix_read == PREFIX
    }

    /// Gives up the buffer of a partly read message, and keeps a copy of its bytes.
    pub(super) fn spill(&mut self) -> Option<Buffer> {
        self.partial.take().inspect(|buffer| self.spilled = buffer.to_vec())
    }
}

/// The number of bytes that a non-blocking read returned. The end of the stream is an error.
pub(super) fn bytes_read(read: io::Result<usize>) -> io::Result<usize> {
    match read {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}
