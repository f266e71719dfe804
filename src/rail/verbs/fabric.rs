//! The rail thread's side of the RDMA fabric: listening, connecting and events.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdma_sys::rdma_cm_event_type as kind;
use rustix::process::{Resource, getrlimit};

use super::async_events::{self, DeviceEvents};
use super::capabilities::Transport;
use super::cm::{CmChannel, CmEvent, CmId};
use super::connect_thread::CallErrors;
use super::device::{AsyncEvent, Device};
use super::path_cache::{PathCache, PathKey, PathSource};
use super::qp::{Qp, QpRole};
use super::queue::{MAP, QpResources};
use super::route_lookup::RouteLookups;
use super::{VerbsConnection, VerbsInbound, VerbsQueue, open_devices};
use crate::rail::{
    Adapter, Attachment, ConnId, ConnectionParams, Fabric, FabricEvent, FabricParams, Fault,
    HostFabric, LockedMemory, OpenError, RailId, ReceiveMode,
};
use crate::ring::QueuePair;

const LISTENER: ConnId = ConnId(0);

/// Reject reasons of the InfiniBand connection manager.
const NO_SUCH_SERVICE: i32 = 8;
const CONSUMER_DEFINED: i32 = 28;

/// How often to query a port that is down, because some drivers send no event when it comes up.
const PORT_CHECK: Duration = Duration::from_millis(500);

/// An outbound connection whose handshake is under way.
struct ConnectAttempt {
    to: PathKey,
    request: Vec<u8>,
    params: ConnectionParams,
    /// Where its path comes from, as long as a failure would be blamed on that source.
    source: Option<PathSource>,
}

/// A listener on one RDMA device, and the connections that no ring or reaper has taken.
pub struct Verbs {
    listener: CmId,
    held: BTreeMap<ConnId, VerbsConnection>,
    /// The outbound connections in `held` whose handshake is in progress.
    connecting: BTreeMap<ConnId, ConnectAttempt>,
    lookups: RouteLookups,
    /// The cache stays empty except on InfiniBand, because other transports have no subnet manager.
    paths: PathCache,
    /// The replies for inbound connections that wait until their worker is ready.
    prepared: BTreeMap<ConnId, Vec<u8>>,
    /// Halted connections that have their own receive queue. The device sends no event for their
    /// last receive, so [`FabricEvent::Flushed`] is reported at once.
    flushed: Vec<ConnId>,
    call_errors: CallErrors,
    queues: Vec<Arc<QpResources>>,
    /// When to query the port next, while it is down.
    port_check: Option<Instant>,
    adapter: Adapter,
    device_events: DeviceEvents,
    device: Arc<Device>,
    channel: Arc<CmChannel>,
    rail: RailId,
    local: IpAddr,
    arrivals: u64,
}

impl HostFabric for Verbs {
    type Queue = VerbsQueue;

    fn open(
        local: SocketAddr,
        plan: &FabricParams,
    ) -> Result<(Self, Vec<Attachment<VerbsQueue>>), OpenError> {
        let unbound = |error: io::Error| match error.raw_os_error() {
            Some(libc::ENODEV | libc::ENOENT | libc::ENOSYS) => OpenError::no_device(local.ip()),
            _ => OpenError::from_bind(local, error),
        };
        let channel = CmChannel::open().map_err(unbound)?;
        let listener = CmId::new(&channel, LISTENER).map_err(unbound)?;
        listener.bind(local).and_then(|()| listener.listen()).map_err(unbound)?;
        // Binding a loopback address succeeds, but selects no device.
        listener.device().ok_or(OpenError::NoDevice(local.ip()))?;
        // A second id keeps the device open. The device may have to outlive the fabric while a QP
        // is being destroyed, but the listener's port number must be released with the fabric.
        let device = CmId::new(&channel, LISTENER).and_then(|bound_id| {
            bound_id.bind(SocketAddr::new(local.ip(), 0))?;
            Device::of(bound_id)
        });
        let device = device.map_err(OpenError::during("open the RDMA device"))?;

        // A bond may have changed port between the two bindings.
        if listener.device().map(|(context, _)| context) != Some(device.context()) {
            return Err(OpenError::NoDevice(local.ip()));
        }

        let no_descriptor = OpenError::during("create an event descriptor");
        // Subscribe before the port is first queried, so that no change is missed in between.
        let device_events = DeviceEvents::of(&device).map_err(&no_descriptor)?;
        let capabilities = device.capabilities();
        let (receive, reason) = capabilities.choose_receive_mode(device.name(), plan)?;
        let sizes = capabilities.buffer_counts(device.name(), receive, plan)?;
        // Starting at the port number also spreads several links over the completion vectors.
        let vectors = usize::from(local.port())..;
        let queues = plan.transmit.iter().zip(vectors).map(|(transmit, vector)| {
            VerbsQueue::open(&device, transmit, plan.sends, sizes, vector)
        });
        // Each rail registers the transmit buffers, and the kernel counts them each time.
        let locked_bytes = plan.transmit.len() as u64 * sizes.bytes(plan.sends);
        let is_software = capabilities.provider.is_software;
        let (all_rails, workers) =
            (u64::from(plan.rails) * locked_bytes, plan.transmit.len() as u64);
        let locked = LockedMemory::new(all_rails, workers, plan.txring, is_software);
        let blame = |error| blame_locked_memory(error, locked);
        let queues: Vec<_> = queues.collect::<Result<_, _>>().map_err(blame)?;
        let adapter = Adapter {
            device: device.name().into(),
            provider: capabilities.provider.name.into(),
            transport: capabilities.transport.name().into(),
            firmware: capabilities.firmware.clone(),
            receive,
            reason: reason.into(),
            relaxed_ordering: queues.iter().all(|it| it.queue.has_relaxed_ordering()),
            locked_bytes,
            software: is_software,
        };
        let fabric = Self {
            listener,
            held: BTreeMap::new(),
            connecting: BTreeMap::new(),
            lookups: RouteLookups::default(),
            paths: PathCache::default(),
            prepared: BTreeMap::new(),
            flushed: Vec::new(),
            call_errors: CallErrors::new().map_err(no_descriptor)?,
            queues: queues.iter().map(|it| it.queue.qp_resources()).collect(),
            port_check: (!device.port_is_active()).then(|| Instant::now() + PORT_CHECK),
            adapter,
            device_events,
            device,
            channel,
            rail: plan.rail,
            local: local.ip(),
            arrivals: 0,
        };
        Ok((fabric, queues))
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        [[self.channel.as_fd(), self.call_errors.as_fd()], self.device_events.descriptors()]
            .concat()
    }

    fn adapter(&self) -> Option<&Adapter> {
        Some(&self.adapter)
    }

    fn port_is_up(&self) -> bool {
        self.port_check.is_none()
    }

    fn has_unwatched_devices() -> bool {
        !open_devices::all().into_iter().all(async_events::is_watched)
    }

    fn close_removed_devices() -> bool {
        open_devices::close_removed()
    }
}

/// The locked-memory limit in KiB, if there is one and it can cause this error.
fn limit_behind(error: &io::Error) -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current?;
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)).then_some(limit / 1024)
}

/// Replaces the error from creating a worker's queue, if the locked-memory limit is its cause.
fn blame_locked_memory(error: OpenError, locked: LockedMemory) -> OpenError {
    match &error {
        OpenError::System(step, cause) if *step != MAP => match limit_behind(cause) {
            Some(limit) if limit < locked.needed_kibibytes(0) => {
                OpenError::LockedMemory { limit, needed: locked.advised_kibibytes(0) }
            }
            _ => error,
        },
        _ => error,
    }
}

/// Adds a hint about the locked-memory limit to an error from creating a QP. On hardware, a QP's
/// work queues count against that limit.
fn explain_qp_failure(error: io::Error) -> io::Error {
    let Some(limit) = limit_behind(&error) else { return error };
    io::Error::other(format!(
        "{error}; the locked-memory limit of {limit} KiB may be used up, and `ibtun doctor` says \
         how to raise it"
    ))
}

impl Verbs {
    /// Creates the QP of a connection in `held`, and returns the connection.
    fn create_qp(
        &mut self,
        id: ConnId,
        params: ConnectionParams,
    ) -> io::Result<&mut VerbsConnection> {
        let connection = self.held.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?;
        let queue = self.queues.get(params.queue).ok_or(io::ErrorKind::InvalidInput)?;
        if connection.id().device().map(|(context, _)| context) != Some(self.device.context()) {
            return Err(io::ErrorKind::NetworkUnreachable.into());
        }
        let role =
            if id.is_inbound() { queue.receiver() } else { QpRole::Sender { depth: params.depth } };
        connection
            .set_qp(Qp::new(&self.device, queue.cq(), id, role).map_err(explain_qp_failure)?)?;
        Ok(connection)
    }

    /// Gives an outbound connection the cached path to its peer, or else starts a lookup.
    fn find_route(&mut self, id: ConnId) -> io::Result<()> {
        let (Some(connection), Some(attempt)) = (self.held.get(&id), self.connecting.get_mut(&id))
        else {
            return Ok(());
        };
        let cm_id = connection.id();
        let cached = self.paths.get(attempt.to, cm_id.peer_gid());
        if cached.is_some_and(|path| cm_id.set_path(path).is_ok()) {
            attempt.source = Some(PathSource::Cache);
            return Ok(());
        }
        attempt.source = Some(PathSource::Lookup);
        self.lookups.start(id, Arc::clone(cm_id), &self.call_errors)
    }

    /// Caches an outbound connection's path, if that is the answer to a lookup.
    fn cache_path(&mut self, id: ConnId) {
        if let Some(attempt) = self.connecting.get_mut(&id)
            && attempt.source.take_if(|source| *source == PathSource::Lookup).is_some()
            && self.device.capabilities().transport == Transport::InfiniBand
            && let Some(path) = self.held.get(&id).and_then(|connection| connection.id().path())
        {
            self.paths.insert(attempt.to, path);
        }
    }

    /// Takes the next step in opening an outbound connection.
    fn advance_connect(&mut self, event: CmEvent) -> Result<Option<FabricEvent>, Fault> {
        let id = event.context;
        let Some(&ConnectAttempt { params, .. }) = self.connecting.get(&id) else {
            return Ok(None);
        };
        if event.kind == kind::RDMA_CM_EVENT_ADDR_RESOLVED {
            return self.find_route(id).map(|()| None).map_err(Fault::during("find a route"));
        }
        if event.kind == kind::RDMA_CM_EVENT_ROUTE_RESOLVED {
            self.cache_path(id);
            self.create_qp(id, params).map_err(Fault::during("create a queue pair"))?;
        }
        let (Some(connection), Some(ConnectAttempt { request, .. })) =
            (self.held.get_mut(&id), self.connecting.get(&id))
        else {
            return Ok(None);
        };
        match event.kind {
            kind::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                let asked = connection.connect(id, request, &self.device, &self.call_errors);
                return asked.map(|()| None).map_err(Fault::during("connect"));
            }
            kind::RDMA_CM_EVENT_CONNECT_RESPONSE => {
                connection
                    .take_reply()
                    .and_then(|()| connection.move_to_rts(&self.device, params.timeout))
                    .map_err(Fault::during("connect a queue pair"))?;
                connection.id().establish().map_err(Fault::during("complete the handshake"))?;
            }
            // On iWARP the driver has moved the QP to RTS, and the reply comes with the last event.
            _ => connection.join_connect_thread(),
        }
        self.connecting.remove(&id);
        Ok(Some(FabricEvent::Established(id, event.data, connection.qp_info())))
    }

    /// Queries the port's state, and schedules another query if it is down.
    fn check_port(&mut self) -> FabricEvent {
        let is_up = self.device.port_is_active();
        self.port_check = (!is_up).then(|| Instant::now() + PORT_CHECK);
        FabricEvent::Carrier(is_up)
    }

    /// Whether the kernel has removed our address from the listener's port.
    ///
    /// When a bond changes port, the kernel announces the change first and moves the address a
    /// moment later. So a rail may have started on the old port.
    fn has_lost_address(&self) -> bool {
        let Ok(trial) = CmId::new(&self.channel, LISTENER) else { return false };
        match trial.bind(SocketAddr::new(self.local, 0)) {
            Ok(()) => trial.device() != self.listener.device(),
            Err(error) => error.raw_os_error() == Some(libc::ENODEV),
        }
    }

    fn on_cm_event(&mut self, mut event: CmEvent) -> Option<FabricEvent> {
        if let Some(mut new_id) = event.new_id.take() {
            let (id, from) = (ConnId::inbound(self.arrivals).on(self.rail), new_id.peer_address()?);
            self.arrivals += 1;
            new_id.set_context(id);
            self.held.insert(id, VerbsConnection::new(new_id, &self.device));
            return Some(FabricEvent::Request(id, from, event.data));
        }
        let id = event.context;
        let fault = match event.kind {
            kind::RDMA_CM_EVENT_ESTABLISHED if id.is_inbound() => {
                return Some(FabricEvent::Established(
                    id,
                    Vec::new(),
                    self.held.get(&id)?.qp_info(),
                ));
            }
            kind::RDMA_CM_EVENT_ADDR_RESOLVED
            | kind::RDMA_CM_EVENT_ROUTE_RESOLVED
            | kind::RDMA_CM_EVENT_CONNECT_RESPONSE
            | kind::RDMA_CM_EVENT_ESTABLISHED => match self.advance_connect(event) {
                Ok(translated) => return translated,
                Err(fault) => fault,
            },
            // On iWARP the status is an error number, which is the same whether a listener refused
            // or there is no listener.
            kind::RDMA_CM_EVENT_REJECTED if self.device.is_iwarp() => match event.status {
                _ if !event.data.is_empty() => return Some(FabricEvent::Refused(id, event.data)),
                status if status == -libc::ECONNRESET => Fault::Closed,
                _ => Fault::NoListener,
            },
            kind::RDMA_CM_EVENT_REJECTED => match event.status {
                // A refusal counts against a cached path, because a stale path may lead to another
                // host.
                CONSUMER_DEFINED => return Some(FabricEvent::Refused(id, event.data)),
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
                    return Some(FabricEvent::DeviceLost);
                }
                Fault::Unreachable
            }
            _ => return None,
        };
        Some(FabricEvent::Failed(id, fault))
    }

    fn on_device_event(&mut self, event: AsyncEvent) -> Option<FabricEvent> {
        match event {
            AsyncEvent::LastReceive(id) | AsyncEvent::QpBroken(id) if id.rail() != self.rail => {
                None
            }
            AsyncEvent::FirstMessage(id) => {
                self.confirm(id);
                None
            }
            AsyncEvent::LastReceive(id) => Some(FabricEvent::Flushed(id)),
            AsyncEvent::QpBroken(id) => {
                Some(FabricEvent::Failed(id, Fault::Send("the queue pair is broken")))
            }
            AsyncEvent::PortChanged => {
                self.paths.suspect_all();
                Some(self.check_port())
            }
            AsyncEvent::SubnetChanged => {
                self.paths.suspect_all();
                None
            }
            AsyncEvent::AddressesChanged if self.has_lost_address() => {
                tracing::info!("{} no longer has the address {}", self.device.name(), self.local);
                Some(FabricEvent::DeviceLost)
            }
            AsyncEvent::Broken => Some(FabricEvent::DeviceLost),
            AsyncEvent::AddressesChanged | AsyncEvent::Other => None,
        }
    }
}

impl Fabric for Verbs {
    type Connection = VerbsConnection;
    type InboundHandle = VerbsInbound;

    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        request: Vec<u8>,
        params: ConnectionParams,
    ) -> Result<(), Fault> {
        let cm_id =
            CmId::new(&self.channel, id).map_err(Fault::during("create a connection id"))?;
        if params.tos != 0 {
            cm_id.set_tos(params.tos).map_err(Fault::during("set the traffic class"))?;
        }
        cm_id.resolve_address(self.local, to).map_err(Fault::during("resolve the peer"))?;
        self.held.insert(id, VerbsConnection::new(cm_id, &self.device));
        let to = PathKey { endpoint: to, tos: params.tos };
        self.connecting.insert(id, ConnectAttempt { to, request, params, source: None });
        Ok(())
    }

    fn prepare(
        &mut self,
        id: ConnId,
        reply: Vec<u8>,
        params: ConnectionParams,
    ) -> Result<VerbsInbound, Fault> {
        let device = Arc::clone(&self.device);
        let connection =
            self.create_qp(id, params).map_err(Fault::during("create a queue pair"))?;
        let inbound =
            connection.move_to_rts(&device, params.timeout).and_then(|()| connection.inbound());
        self.prepared.insert(id, reply);
        inbound.map_err(Fault::during("connect a queue pair"))
    }

    fn accept(&mut self, id: ConnId) -> Result<(), Fault> {
        let reply = self.prepared.remove(&id).ok_or(Fault::Closed)?;
        let connection = self.held.get_mut(&id).ok_or(Fault::Closed)?;
        let has_srq = self.adapter.receive == ReceiveMode::Shared;
        let qp = connection.qp().map(|qp| qp.number());
        qp.and_then(|qp| connection.id().accept(qp, has_srq, &reply))
            .map_err(Fault::during("accept"))
    }

    /// An adapter reports `IBV_EVENT_COMM_EST` only for a QP in the RTR state, and ours is in RTS
    /// from the start. So if the RTU packet is lost, only the worker's report can complete the
    /// handshake.
    fn confirm(&mut self, id: ConnId) {
        if let Some(connection) = self.held.get(&id).filter(|_| !self.device.is_iwarp()) {
            connection.id().notify_established();
        }
    }

    fn reject(&mut self, id: ConnId, reply: &[u8]) {
        if let Some(Err(error)) = self.held.remove(&id).map(|held| held.id().reject(reply)) {
            tracing::debug!("cannot reject a request: {error}");
        }
    }

    fn halt(&mut self, id: ConnId) {
        self.prepared.remove(&id);
        if let Some(connection) = self.held.get_mut(&id) {
            connection.halt();
            self.flushed.extend((self.adapter.receive == ReceiveMode::Own).then_some(id));
        }
    }

    fn take(&mut self, id: ConnId) -> Option<VerbsConnection> {
        if let Some(ConnectAttempt { to, source: Some(source), .. }) = self.connecting.remove(&id) {
            self.paths.note_failure(to, source);
        }
        self.held.remove(&id)
    }

    fn deadline(&self) -> Option<Instant> {
        [self.port_check, self.lookups.deadline()].into_iter().flatten().min()
    }

    fn event(&mut self) -> Option<FabricEvent> {
        if let Some(id) = self.flushed.pop() {
            return Some(FabricEvent::Flushed(id));
        }
        if let Some((id, fault)) = self.call_errors.next() {
            return Some(FabricEvent::Failed(id, fault));
        }
        self.lookups.check(Instant::now());
        if self.port_check.is_some_and(|at| at <= Instant::now()) {
            return Some(self.check_port());
        }
        let is_empty = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        loop {
            let translated = match self.channel.event() {
                Ok(event) => self.on_cm_event(event),
                Err(error) if is_empty(&error) => match self.device_events.next() {
                    Ok(event) => self.on_device_event(event),
                    Err(error) if is_empty(&error) => return None,
                    Err(_) => Some(FabricEvent::DeviceLost),
                },
                Err(_) => Some(FabricEvent::DeviceLost),
            };
            if let Some(FabricEvent::DeviceLost) = translated {
                self.device.note_lost();
                self.device_events.stop();
            }
            if translated.is_some() {
                return translated;
            }
        }
    }
}
