//! A worker's side of the TCP fabric: a completion queue made from epoll.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use rustc_hash::FxHashMap;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::stream::{Connection, Reader};
use crate::fabric::{BATCH, Completion, Completions, ConnId, Memory, Notify, Queue};
use crate::pool::Buffer;
use crate::ring::{Chain, Kind, WrId};

/// The sockets that one poll serves, and the messages that it takes from each.
const SOCKETS: usize = 8;
const MESSAGES: usize = 4;
/// The room that this leaves for sends.
const SENDS: usize = BATCH - SOCKETS * MESSAGES;

/// The rail thread's way to give a queue an accepted socket.
pub(super) struct Handover {
    sockets: mpsc::Sender<(ConnId, Arc<TcpStream>)>,
    epoll: Arc<OwnedFd>,
}

impl Handover {
    pub(super) fn give(&self, id: ConnId, socket: &Arc<TcpStream>) -> io::Result<()> {
        self.sockets.send((id, Arc::clone(socket))).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(id.0), EventFlags::IN)?)
    }
}

/// Sends complete when their socket has taken them, and receives when a message is whole.
pub struct TcpQueue {
    /// The key of a sending socket is a `wr_id`, and that of a receiving one its [`ConnId`].
    epoll: Arc<OwnedFd>,
    arrivals: mpsc::Receiver<(ConnId, Arc<TcpStream>)>,
    readers: FxHashMap<ConnId, Reader>,
    free: Vec<Buffer>,
    posted: usize,
    sent: VecDeque<WrId>,
}

impl TcpQueue {
    pub(super) fn new(memory: &Memory) -> io::Result<(Handover, Self)> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let (sockets, arrivals) = mpsc::channel();
        let queue = Self {
            epoll: Arc::clone(&epoll),
            arrivals,
            readers: FxHashMap::default(),
            free: Vec::with_capacity(memory.receives.into()),
            posted: 0,
            sent: VecDeque::with_capacity(memory.sends.into()),
        };
        Ok((Handover { sockets, epoll }, queue))
    }

    /// Reads from one socket. True if nothing was left behind.
    fn read(&mut self, id: ConnId, out: &mut Completions) -> bool {
        if !self.readers.contains_key(&id) {
            let arrivals = self.arrivals.try_iter().map(|(id, socket)| (id, Reader::new(socket)));
            self.readers.extend(arrivals);
        }
        let Some(reader) = self.readers.get_mut(&id) else { return true };
        for _ in 0..MESSAGES {
            match reader.read(&mut self.free) {
                Ok(None) => return !self.free.is_empty(),
                Ok(Some(message)) => {
                    self.posted -= 1;
                    out.push(Completion::Received(message));
                    if !reader.has_more() {
                        return true;
                    }
                }
                Err(_) => {
                    // The rail's thread learns of it from the shutdown.
                    let _ = epoll::delete(&self.epoll, reader.socket());
                    if let Some(buffer) = self.readers.remove(&id).and_then(Reader::close) {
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
    type Connection = Connection;

    fn post_send(
        &mut self,
        connection: &mut Connection,
        chain: &Chain<'_, Buffer>,
    ) -> io::Result<usize> {
        let taken = connection.write(chain)?;
        self.sent.extend(chain.iter().take(taken).next_back().map(|send| send.wr_id));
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

    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        self.posted += buffers.len();
        self.free.append(buffers);
        Ok(())
    }

    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        let sends = self.sent.len().min(SENDS);
        out.extend(self.sent.drain(..sends).map(|wr_id| Completion::Sent(wr_id, Ok(()))));
        if self.free.is_empty() {
            // Peers that stopped in the middle of a message must not hold every buffer.
            self.free.extend(self.readers.values_mut().filter_map(Reader::spill));
        }

        let mut events = [const { MaybeUninit::uninit() }; SOCKETS];
        let (events, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        let mut drained = self.sent.is_empty() && events.len() < SOCKETS;
        for key in events.iter().map(|event| event.data.u64()) {
            match WrId(key).kind() {
                Some(Kind::Send) => out.push(Completion::Writable(WrId(key))),
                _ => drained &= self.read(ConnId(key), out),
            }
        }
        Ok(drained)
    }

    fn posted(&self) -> usize {
        self.posted
    }
}

impl Notify for TcpQueue {
    fn arm(&mut self) -> io::Result<bool> {
        Ok(!self.sent.is_empty())
    }

    fn acknowledge(&mut self) {}
}

impl AsFd for TcpQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
