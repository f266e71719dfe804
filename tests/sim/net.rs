//! The simulated RDMA devices and the network between them. They show every behaviour that some
//! real provider shows.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ibtun::pool::Region;
use ibtun::rail::ReaperJob;
use ibtun::rail::{ConnId, FabricEvent, Fault, Origin, OutstandingWrs, QpInfo};
use ibtun::ring::{Kind, WrId};
use ibtun::wire::{
    MESSAGE_HEADER, RECORDS_FOLLOW, Record, TRAILER, Trailer, count_packets, has_frames,
};

use crate::packets::Flows;
use crate::topology::{HOSTS, QUEUES, RAILS, Topology, host_of, port_at, port_endpoint, rail_of};

thread_local!(static NET: RefCell<Net> = RefCell::default());

/// Gives access to this thread's network.
pub fn net<T>(with: impl FnOnce(&mut Net) -> T) -> T {
    NET.with_borrow_mut(with)
}

/// Runs the next scheduled task.
pub fn perform_next_task() {
    let job = net(|net| net.tasks.pop_first().and_then(|(_, task)| net.perform(task)));
    if let Some(job) = job {
        job();
    }
}

pub type QpId = u64;

#[derive(Clone, Copy, Debug)]
pub struct Cqe {
    pub wr_id: WrId,
    pub outcome: Result<usize, &'static str>,
    /// `None` for a spurious completion, which belongs to no request.
    pub qp: Option<QpId>,
    pub origin: Origin,
    pub packets: u64,
}

/// As with verbs, only a completion that comes after the arming makes the descriptor readable.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Notification {
    #[default]
    Unarmed,
    Armed,
    Readable,
}

#[derive(Default)]
pub struct QueueState {
    pub cq: VecDeque<Cqe>,
    pub notification: Notification,
    /// Whether the queue has failed, so that it can never be polled again.
    pub is_broken: bool,
    /// Whether the worker has noticed the failure, or has returned the queue.
    pub is_abandoned: bool,
    pub credits: usize,
    /// Posted receives, with their addresses.
    pub srq: VecDeque<(WrId, u64)>,
    /// The receives that were taken after the last one that completed with a message. If any of them is lost,
    /// the worker cannot know that yet.
    pub unrevealed: Vec<WrId>,
    /// Sends that a partial post did not take. The next poll reports them as writable.
    pub untaken: Vec<WrId>,
    pub spurious_polled: u64,
}

impl QueueState {
    pub fn push(&mut self, cqe: Cqe) {
        self.cq.push_back(cqe);
        self.notify();
    }

    pub fn notify(&mut self) {
        if self.notification == Notification::Armed {
            self.notification = Notification::Readable;
        }
    }

    /// The completions that belong to a request.
    pub fn genuine(&self) -> impl Iterator<Item = &Cqe> {
        self.cq.iter().filter(|cqe| cqe.qp.is_some())
    }
}

/// A port's RDMA device.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Adapter {
    #[default]
    Up,
    PortDown,
    Missing,
}

/// The state of a host, apart from its ports.
#[derive(Default)]
pub struct HostState {
    /// The MTU that the host's workers were last given.
    pub mtu: Option<u16>,
    /// The datagrams that have arrived, each with its source and its destination.
    pub datagrams: VecDeque<(SocketAddr, SocketAddr, Vec<u8>)>,
    pub tuns: Vec<VecDeque<Vec<u8>>>,
}

/// The device under one rail.
#[derive(Default)]
pub struct Port {
    /// Counts the starts of the port's rail. A completion from before the last start is discarded.
    pub incarnation: u32,
    pub adapter: Adapter,
    pub is_listening: bool,
    /// Whether the port's inbound QPs have their own receive queues.
    pub has_own_queues: bool,
    /// The memory of the receive buffers with which the rail was last started.
    pub receive_memory: Vec<Weak<Region>>,
    pub events: VecDeque<FabricEvent>,
    pub queues: Vec<QueueState>,
    pub held: BTreeMap<ConnId, QpId>,
    pub arrivals: u64,
    pub unplugged: bool,
}

impl Port {
    pub fn has_receive_buffers(&self) -> bool {
        self.receive_memory.iter().any(|region| region.strong_count() > 0)
    }

    /// Queues an event for the port's fabric, if that is open.
    pub fn announce(&mut self, event: FabricEvent) {
        if self.is_listening {
            self.events.push_back(event);
        }
    }
}

pub struct Send {
    pub wr_id: WrId,
    pub address: u64,
    /// What the buffer held when it was posted.
    pub bytes: Vec<u8>,
    pub signalled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QpState {
    New,
    Ready,
    Error,
}

#[expect(clippy::struct_excessive_bools, reason = "they record independent events")]
pub struct Qp {
    pub port: usize,
    pub id: ConnId,
    /// The QP's number on its port.
    pub origin: Origin,
    pub queue: usize,
    pub peer: Option<QpId>,
    pub state: QpState,
    pub sends: VecDeque<Send>,
    pub is_transmitting: bool,
    flushed: bool,
    /// When the QP's owner first halted it.
    halted_at: Option<Duration>,
    /// Whether a stray event has falsely told the owner that the QP has taken its last receive
    /// buffer.
    pub got_false_flush: bool,
    /// Whether a completion was lost, so that its worker may miscount the buffers that it has posted.
    has_lost_a_completion: bool,
    /// The number of transmissions that the peer has not acknowledged.
    pub unanswered: u32,
    /// The receive buffer into which a message is being written.
    pub filling: Option<(WrId, u64)>,
    /// The QP's own receive queue, or `None` if it uses a shared one.
    pub receives: Option<VecDeque<(WrId, u64)>>,
    pub loans: Arc<OutstandingWrs>,
    pub inlet: std::rc::Weak<QpId>,
    /// The reply that is sent when the connection is accepted.
    pub reply: Option<Vec<u8>>,
}

impl Qp {
    pub fn new(port: usize, id: ConnId, queue: usize, peer: Option<QpId>) -> Self {
        let (state, sends) = (QpState::New, VecDeque::new());
        Self {
            port,
            id,
            origin: Origin(0),
            queue,
            peer,
            state,
            sends,
            is_transmitting: false,
            flushed: false,
            halted_at: None,
            got_false_flush: false,
            has_lost_a_completion: false,
            unanswered: 0,
            filling: None,
            receives: Some(VecDeque::new()),
            loans: Arc::default(),
            inlet: std::rc::Weak::new(),
            reply: None,
        }
    }
}

pub enum Task {
    Request {
        from: QpId,
        to: usize,
        bytes: Vec<u8>,
    },
    Reply {
        from: QpId,
        to: QpId,
        bytes: Vec<u8>,
    },
    Event(QpId, Box<dyn FnOnce(ConnId) -> FabricEvent>),
    Datagram {
        from: usize,
        to: usize,
        bytes: Vec<u8>,
    },
    Transmit(QpId),
    /// A message that was on the wire to this QP when its sender was halted.
    Straggler(QpId, Vec<u8>),
    /// The QP has finished moving to the error state.
    Flush(QpId),
    DuplicateCompletion {
        port: usize,
        incarnation: u32,
        queue: usize,
        cqe: Cqe,
    },
    Reap {
        port: usize,
        job: ReaperJob,
    },
}

#[derive(Default)]
pub struct Net {
    pub now: Duration,
    pub random: fastrand::Rng,
    /// The factor by which the rate of each kind of fault is multiplied. Zero turns faults off.
    pub fault_factor: f64,
    pub is_tracing: bool,
    pub has_multicast: bool,
    /// A host that has rebooted, and when its last message from before the reboot arrives.
    pub straggling: Option<(usize, Duration)>,
    /// In a run that requires encryption, the number of sealed messages posted to each QP.
    pub sealed: Option<BTreeMap<QpId, u32>>,
    pub topology: Topology,
    pub hosts: [HostState; HOSTS],
    pub ports: [Port; HOSTS * RAILS],
    pub qps: BTreeMap<QpId, Qp>,
    pub tasks: BTreeMap<(Duration, u64), Task>,
    pub serial: u64,
    pub flows: Flows,
    /// The sequence numbers that each QP has sent.
    pub numbers: BTreeSet<(QpId, u64)>,
    /// Packets that a provider lost after their sender was told that they had arrived.
    pub swallowed: u64,
    /// How often each fault and each defence has occurred.
    pub coverage: BTreeMap<&'static str, u64>,
}

/// The memory at an address that was posted.
fn memory<'a>(address: u64, len: usize) -> &'a mut [u8] {
    // SAFETY: a host keeps its regions mapped until its QPs are gone, and the device runs only
    // between calls into the code under test, or on buffers that it has been given.
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) }
}

/// The record in a message that has nothing but a flight or a goodbye.
fn handshake_record(message: &[u8]) -> Option<Record<'_>> {
    let body = &message[MESSAGE_HEADER..message.len() - TRAILER];
    let mut records = body.strip_prefix(&RECORDS_FOLLOW)?;
    let record = Record::take(&mut records).ok()?;
    let is_handshake = matches!(record, Record::Flight(_) | Record::Goodbye(_));
    (is_handshake && records.is_empty()).then_some(record)
}

impl Send {
    /// Reads the buffer as the device would, and checks that it is unchanged since it was posted
    /// (invariant 2).
    pub fn read_unchanged(&self) -> &[u8] {
        let now = memory(self.address, self.bytes.len());
        assert!(*now == *self.bytes, "a buffer was reused while the device could read it");
        now
    }
}

impl Net {
    pub fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.is_tracing {
            println!("{:>14.6?} {what}", self.now);
        }
    }

    pub fn count_event(&mut self, what: &'static str, count: u64) {
        *self.coverage.entry(what).or_default() += count;
    }

    /// Decides at random whether a fault happens, and counts it if so.
    pub fn fault(&mut self, what: &'static str, rate: f64) -> bool {
        let happens = self.random.f64() < rate * self.fault_factor;
        if happens {
            self.count_event(what, 1);
        }
        happens
    }

    pub fn next_task_at(&self) -> Option<Duration> {
        self.tasks.first_key_value().map(|((at, _), _)| *at)
    }

    pub fn after(&mut self, delay: Duration, task: Task) {
        self.serial += 1;
        self.tasks.insert((self.now + delay, self.serial), task);
    }

    /// Schedules a task after a short delay, or now and then after a long one.
    pub fn soon(&mut self, task: Task) {
        let longest = if self.fault("delay", 0.03) { 400_000 } else { 300 };
        let delay = Duration::from_micros(self.random.u64(..longest));
        self.after(delay, task);
    }

    pub fn schedule_event(
        &mut self,
        qp: QpId,
        event: impl FnOnce(ConnId) -> FabricEvent + 'static,
    ) {
        self.soon(Task::Event(qp, Box::new(event)));
    }

    /// Sends a datagram, by multicast if there is no endpoint. It may be lost or replayed.
    pub fn post(&mut self, from: usize, endpoint: Option<SocketAddr>, bytes: &[u8]) {
        for to in 0..HOSTS * RAILS {
            let is_for = endpoint.map_or(self.has_multicast, |it| port_at(it) == Some(to));
            if is_for && self.joined(from, to) && !self.fault("datagram lost", 0.1) {
                self.soon(Task::Datagram { from, to, bytes: bytes.into() });
                if self.fault("datagram replayed", 0.1) {
                    let delay = Duration::from_micros(1 << self.random.u32(..23));
                    self.after(delay, Task::Datagram { from, to, bytes: bytes.into() });
                }
            }
        }
    }

    /// Adds a QP. It gets the lowest free number, so the number of a destroyed QP is reused at once.
    pub fn add(&mut self, mut qp: Qp) -> QpId {
        while self.qps.values().any(|other| (other.port, other.origin) == (qp.port, qp.origin)) {
            qp.origin.0 += 1;
        }
        self.serial += 1;
        self.ports[qp.port].held.insert(qp.id, self.serial);
        self.qps.insert(self.serial, qp);
        self.serial
    }

    /// The QP at the other end, if it exists and is reachable.
    pub fn reachable_peer(&self, qp: QpId) -> Option<QpId> {
        let near = self.qps.get(&qp)?;
        let far = self.qps.get(&near.peer?)?;
        near.peer.filter(|_| self.joined(near.port, far.port))
    }

    fn joined(&self, one: usize, other: usize) -> bool {
        let is_on_wire = |port: &Port| !port.unplugged && port.adapter == Adapter::Up;
        self.topology.joins(one, other)
            && is_on_wire(&self.ports[one])
            && is_on_wire(&self.ports[other])
    }

    /// How many of each worker's transmit buffers are posted to a device, or have a completion
    /// queued.
    pub fn send_credits_in_use(&self, host: usize) -> [u64; QUEUES] {
        let mut in_use = [0; QUEUES];
        for qp in self.qps.values().filter(|qp| !qp.sends.is_empty() && host_of(qp.port) == host) {
            if !qp.id.is_inbound() && !self.ports[qp.port].queues[qp.queue].is_broken {
                in_use[qp.queue] += qp.sends.len() as u64;
            }
        }
        for port in &self.ports[self.topology.ports(host)] {
            for (in_use, queue) in
                in_use.iter_mut().zip(&port.queues).filter(|(_, it)| !it.is_broken)
            {
                *in_use +=
                    queue.genuine().filter(|cqe| cqe.wr_id.kind() == Some(Kind::Send)).count()
                        as u64;
            }
        }
        in_use
    }

    /// Leaves only one host in this network, with its QPs and their tasks. Returns the rest of the
    /// network, from which the host has vanished without closing its connections.
    pub fn isolate(&mut self, host: usize) -> Self {
        let alone =
            Self { now: self.now, serial: self.serial, topology: self.topology, ..Self::default() };
        let mut rest = std::mem::replace(self, alone);
        self.random = rest.random.fork();
        self.take_tallies(&mut rest);
        self.hosts[host] = std::mem::take(&mut rest.hosts[host]);
        for port in self.topology.ports(host) {
            let Port { incarnation, unplugged, adapter, .. } = rest.ports[port];
            let blank = Port { incarnation, adapter, unplugged, ..Port::default() };
            self.ports[port] = std::mem::replace(&mut rest.ports[port], blank);
            self.ports[port].unplugged = true;
        }
        self.qps = rest.qps.extract_if(.., |_, qp| host_of(qp.port) == host).collect();
        let belongs_to_host = |task: &Task| match task {
            Task::Event(qp, _) | Task::Transmit(qp) | Task::Flush(qp) => self.qps.contains_key(qp),
            Task::Reap { port, .. } => host_of(*port) == host,
            _ => false,
        };
        self.tasks = rest.tasks.extract_if(.., |_, task| belongs_to_host(task)).collect();
        rest
    }

    /// Delays the next message with packets on each connection from a host that is about to reboot,
    /// for long enough that the host may reconnect first. Returns false if there is no such
    /// message.
    pub fn delay_last_messages(&mut self, host: usize) -> bool {
        let mut messages = Vec::new();
        for (&id, qp) in &self.qps {
            if host_of(qp.port) == host
                && !qp.id.is_inbound()
                && qp.state == QpState::Ready
                && let (Some(send), Some(far)) = (qp.sends.front(), self.reachable_peer(id))
                && count_packets(&send.read_unchanged()[MESSAGE_HEADER..]) > 0
            {
                messages.push(Task::Straggler(far, send.read_unchanged().to_vec()));
            }
        }
        let has_any = !messages.is_empty();
        let delay = Duration::from_millis(self.random.u64(..2000));
        for message in messages {
            self.straggling = Some((host, self.now + delay));
            self.after(delay, message);
        }
        has_any
    }

    /// Returns to the network that [`Self::isolate`] returned, and keeps the counts that were made
    /// since.
    pub fn resume(&mut self, mut rest: Self) {
        rest.take_tallies(self);
        *self = rest;
    }

    fn take_tallies(&mut self, from: &mut Self) {
        self.flows = std::mem::take(&mut from.flows);
        self.coverage = std::mem::take(&mut from.coverage);
        self.swallowed = from.swallowed;
    }

    /// Removes a port's RDMA device, which halts its QPs.
    pub fn remove_adapter(&mut self, port: usize) {
        self.ports[port].adapter = Adapter::Missing;
        let working =
            self.qps.iter().filter(|(_, qp)| qp.port == port && qp.state == QpState::Ready);
        for id in working.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.halt(id);
        }
        self.ports[port].announce(FabricEvent::DeviceLost);
    }

    /// Checks invariant 2 for a buffer that is about to be written or posted.
    pub fn assert_unused(&self, address: u64) {
        let mut sends = self.qps.values().flat_map(|qp| &qp.sends);
        let used = sends.any(|send| (send.address..send.address + 64).contains(&address));
        assert!(!used, "a buffer was reused while the device could read it");
    }

    /// Checks invariant 11 for a message that is being posted. Only the messages of the handshake
    /// may be unencrypted, and they precede all others.
    pub fn assert_sealed(&mut self, qp: QpId, message: &[u8]) {
        let record = handshake_record(message);
        self.count_event("flight in parts", (record == Some(Record::Flight(&[]))).into());
        let Some(counts) = &mut self.sealed else { return };
        let count = counts.entry(qp).or_default();
        let is_packet = |bytes: &[u8]| bytes == [64, 253, 0, 0, 10, 9, 0];
        assert!(!message.windows(7).take(800).any(is_packet), "a packet is in the clear");
        let [number @ .., _, _, 0, 0x80] = *message.last_chunk::<8>().unwrap() else {
            return assert!(*count == 0 && record.is_some(), "a message is not sealed");
        };
        assert_eq!(u32::from_be_bytes(number), *count, "a nonce is out of sequence");
        *count += 1;
        self.count_event("sealed", 1);
    }

    /// Checks invariant 13: no message is sent twice on one connection. The numbers of encrypted
    /// messages cannot be read.
    pub fn assert_new_on(&mut self, qp: QpId, message: &[u8]) {
        let mut copy = message[MESSAGE_HEADER..].to_vec();
        let mut body = &mut copy[..];
        let trailer = Trailer::take(&mut body).unwrap();
        if self.sealed.is_none() && has_frames(body) {
            assert!(
                self.numbers.insert((qp, trailer.sequence)),
                "a message is repeated on its connection"
            );
        }
    }

    /// Checks that a buffer is not already posted to a receive queue.
    pub fn assert_unposted(&self, address: u64) {
        let shared = self.ports.iter().flat_map(|port| &port.queues).flat_map(|queue| &queue.srq);
        let own = self.qps.values().flat_map(|qp| qp.receives.iter().flatten().chain(&qp.filling));
        let is_posted = shared.chain(own).any(|&(_, posted)| posted == address);
        assert!(!is_posted, "a buffer was posted while the device could write it");
    }

    fn complete(
        &mut self,
        qp: QpId,
        wr_id: WrId,
        outcome: Result<usize, &'static str>,
        packets: u64,
    ) {
        let Qp { port, queue, origin, .. } = self.qps[&qp];
        let cqe = Cqe { wr_id, outcome, qp: Some(qp), origin, packets };
        if self.fault("completion never", 0.01) && outcome.is_ok() {
            self.swallowed += packets;
            self.qps.get_mut(&qp).unwrap().has_lost_a_completion = true;
            return;
        }
        let state = &mut self.ports[port].queues[queue];
        state.push(cqe);
        if let Some(at) = state.unrevealed.iter().position(|&it| it == wr_id) {
            state.unrevealed.drain(if outcome.is_ok() { 0 } else { at }..=at);
        }
        // Invariant 4.
        let fits = state.is_broken || state.genuine().count() <= state.credits;
        assert!(fits, "a completion queue has overrun");
        if self.fault("completion twice", 0.05) {
            let (incarnation, cqe) =
                (self.ports[port].incarnation, Cqe { qp: None, packets: 0, ..cqe });
            let delay = Duration::from_micros(1 << self.random.u32(..21));
            self.after(delay, Task::DuplicateCompletion { port, incarnation, queue, cqe });
        }
    }

    /// Runs a task. A reaper's job is returned instead, because it must run while the network is
    /// not borrowed.
    fn perform(&mut self, task: Task) -> Option<ReaperJob> {
        match task {
            Task::Request { from, to, bytes } => self.request(from, to, bytes),
            Task::Reply { from, to, bytes } => self.reply(from, to, bytes),
            Task::Event(qp, event) => {
                let qp = self.qps.get(&qp)?;
                self.ports[qp.port].events.push_back(event(qp.id));
            }
            Task::Datagram { from, to, bytes } => {
                self.hosts[host_of(to)].datagrams.push_back((
                    port_endpoint(from),
                    port_endpoint(to),
                    bytes,
                ));
            }
            Task::Transmit(qp) => self.transmit(qp),
            Task::Straggler(to, bytes) => {
                let qp = self.qps.get_mut(&to).filter(|qp| qp.state == QpState::Ready)?;
                let buffer = qp.filling.take().or_else(|| self.next_buffer(to))?;
                self.receive_message(to, buffer, &bytes);
            }
            Task::Flush(qp) => self.flush(qp),
            Task::DuplicateCompletion { port, incarnation, queue, cqe }
                if self.ports[port].incarnation == incarnation =>
            {
                self.ports[port].queues[queue].push(cqe);
            }
            Task::DuplicateCompletion { .. } => {}
            Task::Reap { job, .. } => return Some(job),
        }
        None
    }

    fn request(&mut self, from: QpId, to: usize, bytes: Vec<u8>) {
        let Some(sender) = self.qps.get(&from).map(|qp| qp.port) else { return };
        if !self.joined(sender, to) {
            return;
        }
        if !self.ports[to].is_listening
            || self.topology.site(to).fabric != self.topology.site(sender).fabric
        {
            return self.schedule_event(from, |id| FabricEvent::Failed(id, Fault::NoListener));
        }
        if self.fault("stale reject", 0.05) {
            return self.schedule_event(from, |id| FabricEvent::Failed(id, Fault::Rejected(10)));
        }
        let id = ConnId::inbound(self.ports[to].arrivals).on(rail_of(to));
        self.ports[to].arrivals += 1;
        self.add(Qp::new(to, id, 0, Some(from)));
        let announced = self.random.bool().then_some(FabricEvent::Arrived(id));
        self.ports[to].events.extend(announced);
        self.ports[to].events.push_back(FabricEvent::Request(
            id,
            port_endpoint(sender).ip(),
            bytes,
        ));
    }

    fn reply(&mut self, from: QpId, to: QpId, bytes: Vec<u8>) {
        if self.reachable_peer(from).is_none() {
            return;
        }
        let Some(qp) = self.qps.get_mut(&to).filter(|qp| qp.state == QpState::New) else {
            return self.schedule_event(from, |id| FabricEvent::Failed(id, Fault::Closed));
        };
        (qp.state, qp.peer) = (QpState::Ready, Some(from));
        // QP numbers are reused at once.
        let circuit = Some(QpInfo {
            qp: (to % 2) as u32,
            remote_qp: Some((from % 2) as u32),
            path_mtu: None,
        });
        self.ports[qp.port].events.push_back(FabricEvent::Established(qp.id, bytes, circuit));
        // If the handshake never ends, the old connection stays open, and a straggler on it can
        // arrive after the messages of its successor.
        let sender = host_of(self.qps[&to].port);
        if self.straggling.is_some_and(|(host, until)| host == sender && self.now < until) {
            return;
        }
        let has_straggler = self.tasks.values().any(|task| matches!(task, Task::Straggler(..)));
        if !self.fault("handshake never ends", if has_straggler { 0.7 } else { 0.15 }) {
            self.schedule_event(from, move |id| FabricEvent::Established(id, Vec::new(), circuit));
        }
    }

    /// Makes the device process the requests that have just been posted.
    pub fn start(&mut self, id: QpId) {
        if self.qps[&id].state == QpState::Ready {
            self.schedule_transmit(id);
        } else {
            self.soon(Task::Flush(id));
        }
    }

    fn schedule_transmit(&mut self, id: QpId) {
        let qp = self.qps.get_mut(&id).unwrap();
        if !qp.sends.is_empty() && !std::mem::replace(&mut qp.is_transmitting, true) {
            self.soon(Task::Transmit(id));
        }
    }

    /// Advances a QP's oldest send by one step. The first step takes a receive buffer, and the
    /// second fills it.
    fn transmit(&mut self, id: QpId) {
        let far = self.reachable_peer(id).filter(|far| self.qps[far].state == QpState::Ready);
        let Some(qp) = self.qps.get_mut(&id).filter(|qp| !qp.sends.is_empty()) else { return };
        let Some(far) = far else {
            qp.unanswered += 1;
            if qp.unanswered < 7 {
                return self.after(Duration::from_millis(134), Task::Transmit(id));
            }
            let failed = qp.sends.pop_front().unwrap();
            qp.state = QpState::Error;
            failed.read_unchanged();
            self.complete(id, failed.wr_id, Err("retry exceeded"), 0);
            return self.flush(id);
        };
        qp.unanswered = 0;
        let receiver = self.qps.get_mut(&far).unwrap();
        let Some(buffer) = receiver.filling.take() else {
            let buffer = self.next_buffer(far);
            self.qps.get_mut(&far).unwrap().filling = buffer;
            return match buffer {
                Some(_) => self.soon(Task::Transmit(id)),
                None => self.after(Duration::from_millis(20), Task::Transmit(id)),
            };
        };
        let qp = self.qps.get_mut(&id).unwrap();
        qp.is_transmitting = false;
        let send = qp.sends.pop_front().unwrap();
        self.receive_message(far, buffer, send.read_unchanged());
        if self.fault("acknowledgement lost", 0.005) {
            self.qps.get_mut(&id).unwrap().state = QpState::Error;
            self.complete(id, send.wr_id, Err("retry exceeded"), 0);
            return self.flush(id);
        }
        if send.signalled {
            self.complete(id, send.wr_id, Ok(0), 0);
        }
        self.schedule_transmit(id);
    }

    /// Takes the buffer for a message that has reached this QP.
    fn next_buffer(&mut self, id: QpId) -> Option<(WrId, u64)> {
        let qp = self.qps.get_mut(&id)?;
        let Some(receives) = &mut qp.receives else {
            let queue = &mut self.ports[qp.port].queues[qp.queue];
            return queue.srq.pop_front().inspect(|&(wr_id, _)| queue.unrevealed.push(wr_id));
        };
        // On iWARP this would end the connection.
        let is_excused = qp.has_lost_a_completion && !qp.id.is_inbound();
        assert!(
            !receives.is_empty() || is_excused,
            "a message was sent to {:?} without a credit",
            qp.id
        );
        receives.pop_front()
    }

    fn receive_message(&mut self, qp: QpId, (wr_id, address): (WrId, u64), bytes: &[u8]) {
        memory(address, bytes.len()).copy_from_slice(bytes);
        let (to, end) = (&self.qps[&qp], &bytes[bytes.len().saturating_sub(24)..]);
        self.trace(format_args!(
            "{:?} on port {} receives {} bytes that end in {end:?}",
            to.id,
            to.port,
            bytes.len()
        ));
        let mut packets = 0;
        if self.qps[&qp].id.is_inbound() {
            packets = count_packets(&bytes[MESSAGE_HEADER..]);
            self.count_event("credit returned", (bytes.len() == MESSAGE_HEADER + TRAILER).into());
        }
        self.complete(qp, wr_id, Ok(bytes.len()), packets);
    }

    /// Moves a QP to the error state. The device may go on reading send buffers until the flush
    /// that this schedules.
    pub fn halt(&mut self, id: QpId) {
        let Some(qp) = self.qps.get_mut(&id) else { return };
        qp.state = QpState::Error;
        qp.halted_at.get_or_insert(self.now);
        let rate = if qp.sends.is_empty() { 0.3 } else { 0.7 };
        if let Some(far) = self.reachable_peer(id).filter(|_| !self.fault("goodbye lost", rate)) {
            self.schedule_event(far, |id| FabricEvent::Failed(id, Fault::Closed));
        }
        self.soon(Task::Flush(id));
    }

    /// Completes every send with an error, whether or not it is signalled. A partly filled receive
    /// buffer may be completed too, or may be lost.
    fn flush(&mut self, id: QpId) {
        let Some(qp) = self.qps.get_mut(&id) else { return };
        let (sends, filling) = (std::mem::take(&mut qp.sends), qp.filling.take());
        let is_shared = qp.receives.is_none();
        let receives = qp.receives.as_mut().map(std::mem::take).unwrap_or_default();
        // Only the first flush can leave a message on the wire, since a reliable connection
        // delivers nothing after a gap.
        let first = !std::mem::replace(&mut qp.flushed, true);
        if let (Some(send), Some(far)) = (sends.front(), self.reachable_peer(id))
            && first
            && self.fault("straggler", 0.5)
        {
            let delay = Duration::from_micros(1 << self.random.u32(6..22));
            self.after(delay, Task::Straggler(far, send.read_unchanged().to_vec()));
        }
        let swallows =
            !(sends.is_empty() && receives.is_empty()) && self.fault("flushes swallowed", 0.1);
        for send in sends {
            send.read_unchanged();
            if !swallows {
                self.complete(id, send.wr_id, Err("flushed"), 0);
            }
        }
        if let Some((wr_id, _)) = filling.filter(|_| !self.fault("half-filled buffer lost", 0.5)) {
            self.complete(id, wr_id, Err("flushed"), 0);
        }
        for (wr_id, _) in receives.into_iter().filter(|_| !swallows) {
            self.complete(id, wr_id, Err("flushed"), 0);
        }
        if is_shared && !self.fault("no last receive", 0.1) {
            for _ in 0..self.random.u8(1..4) {
                self.schedule_event(id, FabricEvent::Flushed);
            }
        }
    }

    /// Checks invariant 9.
    fn assert_drained(&mut self, id: QpId) {
        let Some(qp) = self.qps.get(&id) else { return };
        let queue = &self.ports[qp.port].queues[qp.queue];
        let is_drained = qp.sends.is_empty()
            && qp.receives.as_ref().is_none_or(VecDeque::is_empty)
            && queue.genuine().all(|cqe| cqe.qp != Some(id));
        let has_waited = qp.halted_at.is_some_and(|at| self.now >= at + Duration::from_secs(1));
        let is_excused = has_waited || queue.is_broken || qp.got_false_flush;
        assert!(is_drained || is_excused, "invariant 9: a QP was destroyed before it was drained");
        self.count_event("drain timed out", (!is_drained && has_waited).into());
    }

    pub fn destroy(&mut self, id: QpId) {
        self.assert_drained(id);
        if self.qps.get(&id).is_some_and(|qp| qp.state != QpState::Error) {
            self.halt(id);
        }
        let qp = self.qps.get(&id).expect("invariant 5: a QP is destroyed once");
        let (port, queue) = (qp.port, qp.queue);
        for send in &qp.sends {
            send.read_unchanged();
        }
        if self.random.bool() {
            self.flush(id);
        }
        let cq = &mut self.ports[port].queues[queue].cq;
        let (count, packets) = cq
            .iter()
            .filter(|cqe| cqe.qp == Some(id))
            .fold((0, 0), |(count, packets), cqe| (count + 1, packets + cqe.packets));
        if self.random.bool() {
            // The duplicates of a purged completion are purged too. Otherwise a duplicate would be
            // the first completion that the worker sees, and would rightly be accepted.
            let purged: Vec<_> =
                cq.iter().filter(|it| it.qp == Some(id)).map(|it| it.wr_id).collect();
            cq.retain(|cqe| !purged.contains(&cqe.wr_id));
            self.tasks.retain(|_, task| {
                !matches!(task, Task::DuplicateCompletion { port: at, queue: on, cqe, .. } if (*at, *on) == (port, queue) && purged.contains(&cqe.wr_id))
            });
            self.swallowed += packets;
            self.count_event("completion purged", count);
        } else {
            self.count_event("completion after destroy", count);
        }
        self.qps.remove(&id).unwrap().loans.note_destroyed();
    }
}
