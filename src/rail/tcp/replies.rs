//! Reads the replies that arrive on a worker's outbound connections.

use std::collections::hash_map::Entry;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::connection::{MessageReader, Socket};
use crate::pool::Buffer;
use crate::rail::{BufferRole, Completion};
use crate::ring::RingId;

/// The most sockets that one call reads.
const SOCKETS: usize = 16;

/// A socket on which replies are expected, with a buffer for each.
struct Awaited {
    ring: RingId,
    reader: MessageReader,
    buffers: Vec<Buffer>,
}

/// The sockets on which a reply is expected. Its descriptor is readable while any of them is.
///
/// A socket stays here between replies, which saves two system calls for each. It leaves when it is
/// readable and has no buffer, as it is once its connection has been halted.
pub(super) struct AwaitedReplies {
    /// A separate epoll instance, because the queue's instance may be watching the same sockets for
    /// room to write.
    epoll: OwnedFd,
    /// The key is the socket's descriptor, which the reader keeps open.
    sockets: FxHashMap<u64, Awaited>,
}

impl AwaitedReplies {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, sockets: FxHashMap::default() })
    }

    /// Starts to wait for one reply. If the socket cannot be watched, it returns a failed
    /// completion.
    pub(super) fn add(
        &mut self,
        socket: &Arc<Socket>,
        ring: RingId,
        buffer: Buffer,
    ) -> Option<Completion> {
        let key = socket.as_fd().as_raw_fd().unsigned_abs().into();
        let awaited = match self.sockets.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                if epoll::add(&self.epoll, socket, EventData::new_u64(key), EventFlags::IN).is_err()
                {
                    return Some(returned(ring, buffer, false));
                }
                let reader = MessageReader::new(Arc::clone(socket));
                new.insert(Awaited { ring, reader, buffers: Vec::new() })
            }
        };
        awaited.buffers.push(buffer);
        None
    }

    /// Reads from the sockets that are ready. A whole reply, or the end of a connection, gives a
    /// completion.
    pub(super) fn read(&mut self, mut each: impl FnMut(Completion)) -> io::Result<()> {
        let mut events = [const { MaybeUninit::uninit() }; SOCKETS];
        let (events, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        for key in events.iter().map(|event| event.data.u64()) {
            let Some(Awaited { ring, reader, buffers }) = self.sockets.get_mut(&key) else {
                continue;
            };
            if !buffers.is_empty() || reader.has_buffer() {
                match reader.read(buffers) {
                    Ok(Some(reply)) => {
                        each(returned(*ring, reply, true));
                        continue;
                    }
                    Ok(None) => continue,
                    Err(_) => {}
                }
            }
            let Some(Awaited { ring, reader, buffers }) = self.sockets.remove(&key) else {
                continue;
            };
            self.sockets.shrink_to(4 * self.sockets.len());
            epoll::delete(&self.epoll, reader.socket())?;
            for buffer in reader.close().into_iter().chain(buffers) {
                each(returned(ring, buffer, false));
            }
        }
        Ok(())
    }
}

fn returned(ring: RingId, buffer: Buffer, is_ok: bool) -> Completion {
    Completion::Returned { purpose: BufferRole::AwaitedReply(ring), buffer, is_ok }
}

impl AsFd for AwaitedReplies {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
