//! The rail thread's side of the RDMA fabric: listening, connecting and events.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rdma_sys::rdma_cm_event_type as kind;
use rustix::process::{Resource, getrlimit};

use super::cm::{Channel, CmEvent, CmId};
use super::cq::Cq;
use super::device::{Access, Device, DeviceEvent, Registration};
use super::qp::{Qp, Role};
use super::queue::Shared;
use super::srq::Srq;
use super::{Connection, VerbsQueue, opened};
use crate::fabric::{
    ConnId, Event, Fabric, Fault, HostFabric, Memory, OpenError, Terms, locked_kibibytes,
};
use crate::ring::QueuePair;

const LISTENER: ConnId = ConnId(0);

/// Reasons for a reject, from the InfiniBand connection manager.
const NO_SUCH_SERVICE: i32 = 8;
const CONSUMER_DEFINED: i32 = 28;

/// A listener on one RDMA device, and the connections that no ring or reaper has taken.
pub struct Verbs {
    _listener: CmId,
    held: BTreeMap<ConnId, Connection>,
    /// The outbound ones among them whose handshake is under way, with their requests.
    dialling: BTreeMap<ConnId, (Vec<u8>, Terms)>,
    queues: Vec<Arc<Shared>>,
    device: Arc<Device>,
    channel: Arc<Channel>,
    local: IpAddr,
    arrivals: u64,
}

impl HostFabric for Verbs {
    type Queue = VerbsQueue;

    fn open(local: SocketAddr, memory: &[Memory]) -> Result<(Self, Vec<VerbsQueue>), OpenError> {
        let unbound = |error: io::Error| match error.raw_os_error() {
            Some(libc::ENODEV | libc::ENOENT | libc::ENOSYS) => OpenError::NoDevice(local.ip()),
            _ => OpenError::from_bind(local, error),
        };
        let channel = Channel::open().map_err(unbound)?;
        let listener = CmId::new(&channel, LISTENER).map_err(unbound)?;
        listener.bind(local).and_then(|()| listener.listen()).map_err(unbound)?;
        // A loopback address is bound with no device.
        listener.device().ok_or(OpenError::NoDevice(local.ip()))?;
        // The device may have to outlive us, for a QP that is slow to go. The port must not.
        let device = CmId::new(&channel, LISTENER).and_then(|anchor| {
            anchor.bind(SocketAddr::new(local.ip(), 0))?;
            Device::of(anchor)
        });
        let device = device.map_err(OpenError::during("open the RDMA device"))?;

        // Starting from the port spreads several links over the completion vectors too.
        let queues = (usize::from(local.port())..).zip(memory).map(|(vector, each)| {
            let register = |region, access| {
                Registration::new(&device, region, access).map_err(|e| unregistered(e, memory))
            };
            let transmit = register(&each.transmit, Access::Read)?;
            let receive = Arc::new(register(&each.receive, Access::Write)?);
            let cq = Cq::new(&device, each.credits(), vector);
            let cq =
                cq.map_err(OpenError::during("make a completion queue for rings this large"))?;
            let srq = Srq::new(&device, receive, each.receives);
            let srq = srq.map_err(OpenError::during("make a shared receive queue"))?;
            Ok(VerbsQueue::new(Arc::clone(&device), cq, srq, each.receives, transmit))
        });
        let queues = queues.collect::<Result<Vec<_>, OpenError>>()?;
        let fabric = Self {
            _listener: listener,
            held: BTreeMap::new(),
            dialling: BTreeMap::new(),
            queues: queues.iter().map(VerbsQueue::shared).collect(),
            device,
            channel,
            local: local.ip(),
            arrivals: 0,
        };
        Ok((fabric, queues))
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.channel.as_fd(), self.device.as_fd()]
    }

    fn device(&self) -> Option<&str> {
        Some(self.device.name())
    }

    fn port_is_up(&self) -> bool {
        self.device.port_is_active()
    }

    fn open_devices() -> usize {
        opened::count()
    }

    fn close_removed_devices() -> bool {
        opened::close_removed()
    }
}

fn unregistered(error: io::Error, memory: &[Memory]) -> OpenError {
    let bytes: usize = memory.iter().map(|each| each.transmit.size() + each.receive.size()).sum();
    let needed = locked_kibibytes(bytes as u64);
    match (error.raw_os_error(), getrlimit(Resource::Memlock).current.map(|limit| limit / 1024)) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) if limit < needed => {
            OpenError::LockedMemory { limit, needed }
        }
        _ => OpenError::System("register memory with the RDMA device", error),
    }
}

impl Verbs {
    /// Gives a held connection its QP, and returns the QP's number.
    fn create_qp(&mut self, id: ConnId, terms: Terms, receives: bool) -> io::Result<u32> {
        let connection = self.held.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?;
        let queue = self.queues.get(terms.queue).ok_or(io::ErrorKind::InvalidInput)?;
        if connection.id().device().map(|(context, _)| context) != Some(self.device.context()) {
            return Err(io::ErrorKind::NetworkUnreachable.into());
        }
        let role = if receives {
            Role::Receiver(queue.srq())
        } else {
            Role::Sender { depth: terms.depth }
        };
        let qp = Qp::new(&self.device, queue.cq(), id, role)?;
        let number = qp.number();
        connection.set_qp(qp).map(|()| number)
    }

    /// Takes the next step in opening an outbound connection.
    fn dial(&mut self, event: CmEvent) -> Result<Option<Event>, Fault> {
        let id = event.context;
        let Some(&(_, terms)) = self.dialling.get(&id) else { return Ok(None) };
        let qp = match event.kind {
            kind::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                self.create_qp(id, terms, false).map_err(Fault::during("make a queue pair"))?
            }
            _ => 0,
        };
        let (Some(connection), Some((request, _))) =
            (self.held.get_mut(&id), self.dialling.get(&id))
        else {
            return Ok(None);
        };
        match event.kind {
            kind::RDMA_CM_EVENT_ADDR_RESOLVED => {
                connection.id().resolve_route().map_err(Fault::during("find a route"))?;
            }
            kind::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                connection.id().connect(qp, request).map_err(Fault::during("connect"))?;
            }
            _ => {
                // The reply may have changed the partition key.
                connection
                    .initialise()
                    .and_then(|()| connection.join(&self.device, terms.timeout))
                    .map_err(Fault::during("ready a queue pair"))?;
                connection.id().establish().map_err(Fault::during("end the handshake"))?;
                self.dialling.remove(&id);
                return Ok(Some(Event::Established(id, event.data, connection.circuit())));
            }
        }
        Ok(None)
    }

    fn on_cm_event(&mut self, mut event: CmEvent) -> Option<Event> {
        if let Some(mut newcomer) = event.newcomer.take() {
            let (id, from) = (ConnId::inbound(self.arrivals), newcomer.peer_address()?);
            self.arrivals += 1;
            newcomer.rename(id);
            self.held.insert(id, Connection::new(newcomer));
            return Some(Event::Request(id, from, event.data));
        }
        let id = event.context;
        let fault = match event.kind {
            kind::RDMA_CM_EVENT_ADDR_RESOLVED
            | kind::RDMA_CM_EVENT_ROUTE_RESOLVED
            | kind::RDMA_CM_EVENT_CONNECT_RESPONSE => match self.dial(event) {
                Ok(news) => return news,
                Err(fault) => fault,
            },
            kind::RDMA_CM_EVENT_ESTABLISHED => {
                return Some(Event::Established(id, Vec::new(), self.held.get(&id)?.circuit()));
            }
            kind::RDMA_CM_EVENT_REJECTED => match event.status {
                CONSUMER_DEFINED => return Some(Event::Refused(id, event.data)),
                NO_SUCH_SERVICE => Fault::NoListener,
                reason => Fault::Rejected(reason),
            },
            kind::RDMA_CM_EVENT_ADDR_ERROR
            | kind::RDMA_CM_EVENT_ROUTE_ERROR
            | kind::RDMA_CM_EVENT_UNREACHABLE
            | kind::RDMA_CM_EVENT_CONNECT_ERROR => Fault::Unreachable,
            kind::RDMA_CM_EVENT_DISCONNECTED => Fault::Closed,
            kind::RDMA_CM_EVENT_DEVICE_REMOVAL | kind::RDMA_CM_EVENT_ADDR_CHANGE => {
                if id == LISTENER {
                    return Some(Event::DeviceLost);
                }
                Fault::Unreachable
            }
            _ => return None,
        };
        Some(Event::Failed(id, fault))
    }

    fn on_device_event(&mut self, event: &DeviceEvent) -> Option<Event> {
        match *event {
            DeviceEvent::FirstMessage(id) => {
                self.held.get(&id)?.id().notify_established();
                None
            }
            DeviceEvent::LastReceive(id) => Some(Event::Flushed(id)),
            DeviceEvent::QpBroken(id) => {
                Some(Event::Failed(id, Fault::Send("the queue pair is broken")))
            }
            DeviceEvent::PortChanged => Some(Event::Carrier(self.device.port_is_active())),
            DeviceEvent::Broken => Some(Event::DeviceLost),
            DeviceEvent::Other => None,
        }
    }
}

impl Fabric for Verbs {
    type Connection = Connection;

    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        terms: Terms,
    ) -> Result<(), Fault> {
        let cm_id = CmId::new(&self.channel, id).map_err(Fault::during("make a connection id"))?;
        cm_id.set_tos(terms.tos).map_err(Fault::during("set the traffic class"))?;
        cm_id.resolve_address(self.local, to).map_err(Fault::during("resolve the peer"))?;
        self.held.insert(id, Connection::new(cm_id));
        self.dialling.insert(id, (request, terms));
        Ok(())
    }

    fn accept(&mut self, id: ConnId, reply: &[u8], terms: Terms) -> Result<(), Fault> {
        let qp = self.create_qp(id, terms, true).map_err(Fault::during("make a queue pair"))?;
        let connection = self.held.get_mut(&id).ok_or(Fault::Closed)?;
        connection
            .join(&self.device, terms.timeout)
            .map_err(Fault::during("ready a queue pair"))?;
        connection.id().accept(qp, reply).map_err(Fault::during("accept"))
    }

    fn reject(&mut self, id: ConnId, reply: &[u8]) {
        if let Some(Err(error)) = self.held.remove(&id).map(|held| held.id().reject(reply)) {
            tracing::debug!("cannot reject a request: {error}");
        }
    }

    fn halt(&mut self, id: ConnId) {
        if let Some(connection) = self.held.get_mut(&id) {
            connection.halt();
        }
    }

    fn take(&mut self, id: ConnId) -> Option<Connection> {
        self.dialling.remove(&id);
        self.held.remove(&id)
    }

    fn event(&mut self) -> Option<Event> {
        let is_empty = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        loop {
            let news = match self.channel.event() {
                Ok(event) => self.on_cm_event(event),
                Err(error) if is_empty(&error) => match self.device.event() {
                    Ok(event) => self.on_device_event(&event),
                    Err(error) if is_empty(&error) => return None,
                    Err(_) => Some(Event::DeviceLost),
                },
                Err(_) => Some(Event::DeviceLost),
            };
            if news.is_some() {
                return news;
            }
        }
    }
}
