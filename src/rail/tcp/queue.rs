//! A worker's side of the TCP fabric, which emulates a completion queue with epoll.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::connection::{MessageReader, TcpConnection, TcpInbound};
use super::replies::AwaitedReplies;
use crate::pool::Buffer;
use crate::rail::{
    BATCH, BufferCounts, BufferRole, Completion, Completions, ConnId, Fault, Notify, Origin, Queue,
    SharedBuffer,
};
use crate::ring::{Chain, Kind, RingId, WrId};
use crate::wire::Tag;

/// How many sockets one poll serves, and how many messages it reads from each.
const SOCKETS: usize = 8;
const MESSAGES: usize = 4;
/// The entries of a batch that remain for the completions of sends and replies.
const SENDS: usize = BATCH - SOCKETS * MESSAGES;
/// The epoll key of [`AwaitedReplies`]. No connection has this id.
const REPLIES: u64 = 0;

/// A send completes when its socket has taken it, and a receive when the whole message has been
/// read.
pub struct TcpQueue {
    /// The key of a sending socket is a `wr_id`, and that of a receiving one its [`ConnId`].
    epoll: OwnedFd,
    readers: FxHashMap<ConnId, MessageReader>,
    replies: AwaitedReplies,
    free: Vec<Buffer>,
    posted: usize,
    /// The completions of sends and of replies, until they are polled.
    done: VecDeque<Completion>,
}

impl TcpQueue {
    pub(super) fn new(sends: u16, sizes: BufferCounts) -> io::Result<Self> {
        let (epoll, replies) =
            (epoll::create(epoll::CreateFlags::CLOEXEC)?, AwaitedReplies::new()?);
        epoll::add(&epoll, &replies, EventData::new_u64(REPLIES), EventFlags::IN)?;
        Ok(Self {
            epoll,
            readers: FxHashMap::default(),
            replies,
            free: Vec::with_capacity(sizes.messages.into()),
            posted: 0,
            done: VecDeque::with_capacity(sends.into()),
        })
    }

    /// Reads messages from one socket. Returns true if no data is left in it.
    fn read(&mut self, id: ConnId, out: &mut Completions) -> bool {
        let Some(reader) = self.readers.get_mut(&id) else { return true };
        for _ in 0..MESSAGES {
            match reader.read(&mut self.free) {
                Ok(None) => return !self.free.is_empty(),
                Ok(Some(message)) => {
                    self.posted -= 1;
                    out.push(Completion::Received(Origin(id.0), message));
                    if !reader.has_more() {
                        return true;
                    }
                }
                Err(_) => {
                    // The shutdown in `close` wakes the rail's thread, which reports the error.
                    let _ = epoll::delete(&self.epoll, reader.socket());
                    if let Some(buffer) = self.readers.remove(&id).and_then(MessageReader::close) {
                        self.posted -= 1;
                        out.push(Completion::Flushed(buffer));
                    }
                    return true;
                }
            }
        }
        false
    }
}

impl Queue for TcpQueue {
    type Connection = TcpConnection;
    type InboundHandle = TcpInbound;

    fn post_send(
        &mut self,
        connection: &mut TcpConnection,
        chain: &Chain<'_, SharedBuffer>,
    ) -> io::Result<usize> {
        let taken = connection.write(chain)?;
        let last = chain.iter().take(taken).next_back();
        self.done.extend(last.map(|send| Completion::Sent(send.wr_id, Ok(()))));
        if let Some(untaken) = chain.get(taken) {
            let (socket, key) = (connection.socket(), EventData::new_u64(untaken.wr_id.0));
            let once = EventFlags::OUT | EventFlags::ONESHOT;
            match epoll::modify(&self.epoll, socket, key, once) {
                Err(rustix::io::Errno::NOENT) => epoll::add(&self.epoll, socket, key, once),
                other => other,
            }?;
        }
        Ok(taken)
    }

    fn await_reply(
        &mut self,
        connection: &mut TcpConnection,
        ring: RingId,
        buffer: Buffer,
    ) -> io::Result<()> {
        self.done.extend(self.replies.add(connection.socket(), ring, buffer));
        Ok(())
    }

    fn cause_of_end(connection: &TcpConnection) -> Fault {
        connection.socket().cause_of_end()
    }

    fn origin(inbound: &TcpInbound) -> Origin {
        Origin(inbound.id().0)
    }

    fn start_receiving(&mut self, inbound: &TcpInbound) -> io::Result<()> {
        epoll::add(
            &self.epoll,
            inbound.socket(),
            EventData::new_u64(inbound.id().0),
            EventFlags::IN,
        )?;
        self.readers.insert(inbound.id(), MessageReader::new(Arc::clone(inbound.socket())));
        Ok(())
    }

    fn post_reply(&mut self, inbound: &TcpInbound, tag: Tag, buffer: Buffer) -> io::Result<()> {
        let (purpose, is_ok) = (BufferRole::SentReply(tag), inbound.write(&buffer));
        self.done.push_back(Completion::Returned { purpose, buffer, is_ok });
        Ok(())
    }

    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        self.posted += buffers.len();
        self.free.append(buffers);
        Ok(())
    }

    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        out.extend(self.done.drain(..self.done.len().min(SENDS)));
        if self.free.is_empty() {
            // Peers that stall in the middle of a message must not be able to hold every buffer.
            self.free.extend(self.readers.values_mut().filter_map(MessageReader::spill));
        }

        let mut events = [const { MaybeUninit::uninit() }; SOCKETS];
        let (events, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        let mut drained = events.len() < SOCKETS;
        for key in events.iter().map(|event| event.data.u64()) {
            match WrId(key).kind() {
                Some(Kind::Send) => out.push(Completion::Writable(WrId(key))),
                _ if key == REPLIES => self.replies.read(|reply| self.done.push_back(reply))?,
                _ => drained &= self.read(ConnId(key), out),
            }
        }
        Ok(drained && self.done.is_empty())
    }

    fn posted(&self) -> usize {
        self.posted
    }
}

impl Notify for TcpQueue {
    fn arm(&mut self) -> io::Result<bool> {
        Ok(!self.done.is_empty())
    }

    fn acknowledge(&mut self) {}
}

impl AsFd for TcpQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
