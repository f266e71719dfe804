//! Reads the replies that arrive on a worker's outbound connections.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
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

/// The sockets on which a reply is expected. Its descriptor is readable while any of them is.
pub(super) struct AwaitedReplies {
    /// A separate epoll instance, because the queue's instance may be watching the same sockets for
    /// room to write.
    epoll: OwnedFd,
    readers: FxHashMap<u64, (RingId, MessageReader)>,
    last_key: u64,
}

impl AwaitedReplies {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, readers: FxHashMap::default(), last_key: 0 })
    }

    /// Starts to wait for one reply. If the socket cannot be watched, it returns a failed
    /// completion.
    pub(super) fn add(
        &mut self,
        socket: &Arc<Socket>,
        ring: RingId,
        buffer: Buffer,
    ) -> Option<Completion> {
        self.last_key += 1;
        let key = EventData::new_u64(self.last_key);
        if epoll::add(&self.epoll, socket, key, EventFlags::IN).is_err() {
            return Some(returned(ring, buffer, false));
        }
        self.readers.insert(
            self.last_key,
            (ring, MessageReader::for_one_message(Arc::clone(socket), buffer)),
        );
        None
    }

    /// Reads from the sockets that are ready. A whole reply, or the end of a connection, gives a
    /// completion.
    pub(super) fn read(&mut self, mut each: impl FnMut(Completion)) -> io::Result<()> {
        let mut events = [const { MaybeUninit::uninit() }; SOCKETS];
        let (events, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        for key in events.iter().map(|event| event.data.u64()) {
            let Some((_, reader)) = self.readers.get_mut(&key) else { continue };
            let Some(outcome) = reader.read(&mut Vec::new()).transpose() else { continue };
            let Some((ring, reader)) = self.readers.remove(&key) else { continue };
            epoll::delete(&self.epoll, reader.socket())?;
            let is_ok = outcome.is_ok();
            if let Some(buffer) = outcome.ok().or_else(|| reader.close()) {
                each(returned(ring, buffer, is_ok));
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
