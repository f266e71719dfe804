//! The rail thread's side of the TCP fabric: listening, connecting and the handshake.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use socket2::{Domain, SockRef, Type};

use super::connection::{Socket, bytes_read};
use super::{TcpConnection, TcpInbound, TcpQueue};
use crate::rail::{
    Attachment, ConnId, ConnectionParams, Fabric, FabricEvent, FabricParams, Fault, HostFabric,
    OpenError, RailBuffers, RailId, ReceiveMode,
};
use crate::ring::QueuePair;
use crate::util::open_files;

const LISTENER: ConnId = ConnId(0);
const BACKLOG: i32 = 4096;
/// How long to wait before accepting again after an error, such as a lack of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// A socket accepts no more data while it has this much unsent. The rest stays in the ring, where a
/// small packet can still go ahead of it.
const UNSENT_BYTES: u32 = 32 << 10;
const HANDSHAKE_BYTES: usize = 64;
const ACCEPTED: u8 = 1;

enum HandshakeStage {
    /// Outbound, with the request to send once connected.
    Connecting(Vec<u8>),
    /// Reading the peer's reply, or on an inbound connection the request from this address. The
    /// bytes are those read so far.
    Reading(Vec<u8>, Option<IpAddr>),
    /// Inbound, with the reply to send once the worker is ready.
    Prepared(Vec<u8>),
    /// The handshake is over, and the socket is only watched for the end of the connection.
    Done,
}

/// A listening socket, and the connections that no ring or reaper has taken.
pub struct Tcp {
    /// Each socket is armed for one event at a time, and stays registered after it is taken.
    epoll: OwnedFd,
    listener: TcpListener,
    held: BTreeMap<ConnId, (TcpConnection, HandshakeStage)>,
    /// The sockets that a ring or reaper has taken, so that the cause of their end can be reported.
    taken: FxHashMap<ConnId, Weak<Socket>>,
    events: Vec<FabricEvent>,
    rail: RailId,
    local: IpAddr,
    arrivals: u64,
    accept_again: Option<Instant>,
}

impl HostFabric for Tcp {
    type Queue = TcpQueue;

    fn open(
        local: SocketAddr,
        plan: &FabricParams,
    ) -> Result<(Self, Vec<Attachment<TcpQueue>>), OpenError> {
        let listener = socket(local).and_then(|socket| {
            socket.set_reuse_address(true)?;
            socket.bind(&local.into())?;
            socket.listen(BACKLOG)?;
            Ok(TcpListener::from(socket))
        });
        let listener = listener.map_err(|error| OpenError::from_bind(local, error))?;
        let watch = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            // Edge-triggered, so that running out of descriptors does not make the daemon spin.
            let key = EventData::new_u64(LISTENER.0);
            epoll::add(&epoll, &listener, key, EventFlags::IN | EventFlags::ET)?;
            Ok(epoll)
        };
        let epoll = watch().map_err(OpenError::during("register sockets with epoll"))?;
        // TCP has its own flow control, so a shared queue without credits is enough.
        let sizes = plan.sizes(ReceiveMode::Shared);
        let mut queues = Vec::new();
        for _ in &plan.transmit {
            let (rail_buffers, _) = RailBuffers::map(sizes)
                .map_err(OpenError::during("allocate buffers for rings this large"))?;
            let queue = TcpQueue::new(plan.sends, sizes);
            queues.push(Attachment {
                queue: queue.map_err(OpenError::during("register sockets with epoll"))?,
                rail_buffers,
            });
        }
        let fabric = Self {
            epoll,
            listener,
            held: BTreeMap::new(),
            taken: FxHashMap::default(),
            events: Vec::new(),
            rail: plan.rail,
            local: local.ip(),
            arrivals: 0,
            accept_again: None,
        };
        Ok((fabric, queues))
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.epoll.as_fd()]
    }
}

fn socket(address: SocketAddr) -> io::Result<socket2::Socket> {
    socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

fn set_socket_options(
    socket: &socket2::Socket,
    local: IpAddr,
    params: ConnectionParams,
) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(UNSENT_BYTES)?;
    socket.set_tcp_user_timeout(Some(params.timeout))?;
    match local {
        IpAddr::V4(_) => socket.set_tos_v4(params.tos.into()),
        IpAddr::V6(_) => socket.set_tclass_v6(params.tos.into()),
    }
}

/// Writes one handshake message, padded with zeros. A new socket always has room for it.
fn write_handshake(socket: &Socket, parts: &[&[u8]]) -> io::Result<()> {
    let mut padded = parts.concat();
    padded.resize(HANDSHAKE_BYTES, 0);
    socket.write_all(&padded)
}

impl Tcp {
    fn hold(&mut self, id: ConnId, socket: TcpStream, handshake: HandshakeStage) -> io::Result<()> {
        epoll::add(&self.epoll, &socket, EventData::new_u64(id.0), interest(&handshake))?;
        self.held.insert(id, (TcpConnection::new(socket), handshake));
        Ok(())
    }

    fn next_arrival(&mut self) -> Option<FabricEvent> {
        let arrival = self.accept_next();
        // The listener is edge-triggered, so connections that are already waiting cause no further
        // event.
        if arrival.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            self.accept_again = Some(Instant::now() + ACCEPT_RETRY);
        }
        arrival.ok()
    }

    fn accept_next(&mut self) -> io::Result<FabricEvent> {
        open_files::check_room_for_connection()?;
        let (socket, from) = self.listener.accept()?;
        // Re-arm the listener, so that it reports again if more connections are waiting.
        let key = EventData::new_u64(LISTENER.0);
        epoll::modify(&self.epoll, &self.listener, key, EventFlags::IN | EventFlags::ET)?;
        let id = ConnId::inbound(self.arrivals).on(self.rail);
        self.arrivals += 1;
        socket.set_nonblocking(true)?;
        self.hold(id, socket, HandshakeStage::Reading(Vec::new(), Some(from.ip())))?;
        Ok(FabricEvent::Arrived(id))
    }

    /// Takes the next step on a socket that epoll has reported.
    fn advance(&mut self, id: ConnId) -> io::Result<Option<FabricEvent>> {
        let (connection, handshake) = self.held.get_mut(&id).ok_or(io::ErrorKind::BrokenPipe)?;
        let socket = &**connection.socket();
        socket.check()?;
        let mut event = None;
        match handshake {
            HandshakeStage::Connecting(request) => {
                write_handshake(socket, &[request])?;
                *handshake = HandshakeStage::Reading(Vec::new(), None);
            }
            HandshakeStage::Reading(so_far, from) => {
                let mut more = vec![0; HANDSHAKE_BYTES - so_far.len()];
                let count = bytes_read(socket.read(&mut more))?;
                so_far.extend(more.iter().take(count));
                if so_far.len() == HANDSHAKE_BYTES {
                    event = Some(match *from {
                        Some(from) => FabricEvent::Request(id, from, std::mem::take(so_far)),
                        None if so_far.remove(0) == ACCEPTED => {
                            FabricEvent::Established(id, std::mem::take(so_far), None)
                        }
                        None => FabricEvent::Refused(id, std::mem::take(so_far)),
                    });
                    *handshake = HandshakeStage::Done;
                }
            }
            HandshakeStage::Prepared(_) | HandshakeStage::Done => {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
        }
        epoll::modify(&self.epoll, socket, EventData::new_u64(id.0), interest(handshake))?;
        Ok(event)
    }
}

fn interest(handshake: &HandshakeStage) -> EventFlags {
    EventFlags::ONESHOT
        | match handshake {
            HandshakeStage::Connecting(_) => EventFlags::OUT,
            HandshakeStage::Reading(..) => EventFlags::IN,
            HandshakeStage::Prepared(_) | HandshakeStage::Done => EventFlags::RDHUP,
        }
}

impl Fabric for Tcp {
    type Connection = TcpConnection;
    type InboundHandle = TcpInbound;

    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        params: ConnectionParams,
    ) -> Result<(), Fault> {
        let opened = open_files::check_room_for_connection().and_then(|()| socket(to));
        let started = opened.and_then(|socket| {
            set_socket_options(&socket, self.local, params)?;
            // The peer identifies us by our source address.
            socket.bind(&SocketAddr::new(self.local, 0).into())?;
            match socket.connect(&to.into()) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
                _ => self.hold(id, socket.into(), HandshakeStage::Connecting(request)),
            }
        });
        started.map_err(Fault::during("connect"))
    }

    fn prepare(
        &mut self,
        id: ConnId,
        reply: Vec<u8>,
        params: ConnectionParams,
    ) -> Result<TcpInbound, Fault> {
        let (connection, handshake) = self.held.get_mut(&id).ok_or(Fault::Closed)?;
        let socket = connection.socket();
        set_socket_options(&SockRef::from(&**socket), self.local, params)
            .map_err(Fault::during("accept"))?;
        *handshake = HandshakeStage::Prepared(reply);
        Ok(TcpInbound::new(id, Arc::clone(socket)))
    }

    fn accept(&mut self, id: ConnId) -> Result<(), Fault> {
        let (connection, handshake) = self.held.get_mut(&id).ok_or(Fault::Closed)?;
        let HandshakeStage::Prepared(reply) = std::mem::replace(handshake, HandshakeStage::Done)
        else {
            return Err(Fault::Closed);
        };
        write_handshake(connection.socket(), &[&[ACCEPTED], &reply])
            .map_err(Fault::during("accept"))?;
        self.events.push(FabricEvent::Established(id, Vec::new(), None));
        Ok(())
    }

    fn reject(&mut self, id: ConnId, reply: &[u8]) {
        if let Some((connection, _)) = self.held.remove(&id) {
            // The write fails only if the peer has gone, and then it needs no answer.
            let _ = write_handshake(connection.socket(), &[&[0], reply]);
        }
    }

    fn halt(&mut self, id: ConnId) {
        if let Some((connection, _)) = self.held.get_mut(&id) {
            connection.halt();
            self.events.push(FabricEvent::Flushed(id));
        }
    }

    fn take(&mut self, id: ConnId) -> Option<TcpConnection> {
        let (connection, _) = self.held.remove(&id)?;
        if self.taken.len() == self.taken.capacity() {
            // Remove the entries of sockets that were closed before their end was reported.
            self.taken.retain(|_, socket| socket.strong_count() > 0);
            self.taken.reserve(self.taken.len());
        }
        self.taken.insert(id, Arc::downgrade(connection.socket()));
        Some(connection)
    }

    fn deadline(&self) -> Option<Instant> {
        self.accept_again
    }

    fn event(&mut self) -> Option<FabricEvent> {
        if self.accept_again.take_if(|at| *at <= Instant::now()).is_some() {
            let arrival = self.next_arrival();
            self.events.extend(arrival);
        }
        loop {
            if let Some(event) = self.events.pop() {
                return Some(event);
            }
            let mut events = [MaybeUninit::uninit()];
            let (events, _) =
                epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())).ok()?;
            let event = match ConnId(events.first()?.data.u64()) {
                LISTENER => self.next_arrival(),
                id => match self.taken.remove(&id).and_then(|socket| socket.upgrade()) {
                    Some(socket) => Some(FabricEvent::Failed(id, socket.cause_of_end())),
                    None => self.advance(id).unwrap_or_else(|error| {
                        Some(FabricEvent::Failed(id, Fault::during("connect")(error)))
                    }),
                },
            };
            self.events.extend(event);
        }
    }
}
