//! A worker in virtual time, between a mock device and a mock queue that do only what a test tells
//! them. The mock also acts as the peers. It answers flights by itself, and acknowledges a message once
//! a test has let it arrive. No peer needs credits.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::packet::VIRTIO_HEADER;
use crate::pool::{Buffer, Region};
use crate::rail::{
    Attachment, BATCH, BufferRole, Completion, Completions, ConnId, Origin, PeerId, Queue,
    RailBuffers, RailId, SharedBuffer,
};
use crate::ring::{self, Chain, Keeper, QueuePair, RingId, WrId};
use crate::wire::{
    Acknowledgement, BUFFER_SIZE, MAX_REPLY, RECORDS_FOLLOW, Record, SenderProtocol, TRAILER, Tag,
    Trailer, has_frames,
};
use crate::worker::{
    Admitted, Answer, Authenticated, Copies, Device, DeviceError, Forwarding, Loss, NewRing,
    OpenedRing, Order, Report, SendBuffers, Step, StreamId, Worker, WorkerCommand,
};

pub const PEERS: u8 = 17;
/// The size of the shared receive queue.
pub const RECEIVE_BUFFERS: u32 = 8;

/// How many buffers there are for receiving replies.
pub const REPLY_BUFFERS: usize = 128;
pub const PEER_TIMEOUT: Duration = Duration::from_secs(5);

/// A message that has been posted after its ring's handshake.
#[derive(Clone, Copy)]
pub struct Posted {
    pub wr_id: WrId,
    pub trailer: Trailer,
    tag: Tag,
    has_frames: bool,
}

#[derive(Default)]
pub struct Traces {
    /// The peer of each packet that the device has yet to give.
    unread: VecDeque<u8>,
    /// Frames that the device gives before those packets.
    frames: VecDeque<Vec<u8>>,
    written: Vec<Vec<u8>>,
    /// The messages with frames that have been posted, without their trailers.
    messages: Vec<Vec<u8>>,
    /// The messages that have not arrived yet, oldest first.
    pub posted: Vec<Posted>,
    /// The indices of the rings on which nothing arrives.
    pub cut: BTreeSet<u16>,
    /// How many messages have arrived on each ring, by its index.
    counts: HashMap<u16, u64>,
    /// For each peer's tag, the number that it expects next, and the numbers of its early messages.
    streams: HashMap<Tag, (u64, BTreeSet<u64>)>,
    /// While this is set, a send completes before its message arrives, as on tcp.
    pub completes_at_once: bool,
    /// The window that the peers advertise, if it is not ample.
    pub window: Option<u32>,
    /// While this is set, the peers acknowledge no message of their streams.
    pub withholds: bool,
    /// How many of the worker's next replies never complete.
    pub replies_to_lose: u8,
    pub completions: VecDeque<Completion>,
    /// The buffers for replies, by the index of the ring that waits.
    awaited: HashMap<u16, Vec<(RingId, Buffer)>>,
    /// The answers to the next flights. Any further flight gets a whole flight as its answer.
    pub answers: VecDeque<Record<'static>>,
    pub last_flight_trailer: Option<Trailer>,
    pub last_reply: Vec<u8>,
    /// While this is set, the queue takes no send.
    pub is_full: bool,
    pub declined: Option<WrId>,
}

impl Traces {
    /// Acts as the receiver of a ring's flight, and answers it.
    fn answer_flight(&mut self, wr_id: WrId, message: &[u8]) {
        self.last_flight_trailer = Trailer::take(&mut &mut message.to_vec()[..]).ok();
        self.counts.remove(&wr_id.index());
        self.completions.push_back(Completion::Sent(wr_id, Ok(())));
        let answer = self.answers.pop_front().unwrap_or(Record::Flight(b"answer"));
        self.reply(wr_id.index(), answer);
    }

    fn reply(&mut self, ring_index: u16, record: Record<'_>) {
        let mut reply = Vec::new();
        record.emit(&mut reply);
        let awaited = self.awaited.get_mut(&ring_index).and_then(Vec::pop);
        let (ring, mut buffer) =
            awaited.expect("a request was sent without a buffer for its reply");
        buffer.set_len(0);
        buffer.extend(&reply);
        let purpose = BufferRole::AwaitedReply(ring);
        self.completions.push_back(Completion::Returned { purpose, buffer, is_ok: true });
    }

    /// Completes a send, and answers the message if it asks for that.
    fn arrive(&mut self, Posted { wr_id, trailer, tag, has_frames }: Posted) {
        self.completions
            .extend((!self.completes_at_once).then_some(Completion::Sent(wr_id, Ok(()))));
        let count = self.counts.entry(wr_id.index()).or_default();
        *count += 1;
        let (next, early) = self.streams.entry(tag).or_default();
        early.extend(has_frames.then_some(trailer.sequence));
        if trailer.is_oldest {
            *next = trailer.sequence.max(*next);
        }
        while early.remove(next) {
            *next += 1;
        }
        let (next, window) =
            (if self.withholds { 0 } else { *next }, self.window.unwrap_or(u32::MAX));
        let acknowledgement = Acknowledgement { next, count: *count, window };
        if trailer.wants_reply {
            self.reply(wr_id.index(), Record::Acknowledgement(acknowledgement));
        }
    }

    /// Lets each message without frames arrive, unless it is behind one with frames.
    fn carry_empty_messages(&mut self) {
        let mut blocked = self.cut.clone();
        for message in std::mem::take(&mut self.posted) {
            if message.has_frames || blocked.contains(&message.wr_id.index()) {
                blocked.insert(message.wr_id.index());
                self.posted.push(message);
            } else {
                self.arrive(message);
            }
        }
    }
}

/// The order that gives a lane a ring without encryption.
pub fn connected(peer: PeerId, ring: RingId, rank: u8) -> Order {
    let opened =
        OpenedRing { ring, ciphers: None, rank, timeout: PEER_TIMEOUT, counters: Arc::default() };
    Order::Connected(peer, Box::new(opened))
}

/// The id of the inbound connection that has this tag.
pub fn connection(tag: Tag) -> ConnId {
    ConnId::inbound(tag.0.into())
}

pub fn origin(tag: Tag) -> Origin {
    Origin(1000 + u64::from(tag.0))
}

/// The result of a handshake. Each tag has a stream of its own, as if its sender had restarted.
pub fn authenticated(peer: PeerId, tag: Tag) -> Authenticated {
    Authenticated {
        flight: b"last".into(),
        ciphers: None,
        peer,
        traffic: Arc::default(),
        stream: Some(StreamId { node: tag.0.into(), stream: 1, queue: 0 }),
        messages: Arc::default(),
        certified: None,
    }
}

/// Acts as both the device and the queue.
#[derive(Clone, Default)]
pub struct Mock(pub Rc<RefCell<Traces>>);

impl Device for Mock {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, DeviceError> {
        let (mut packet, traces) = (vec![0; VIRTIO_HEADER], &mut *self.0.borrow_mut());
        if let Some(frame) = traces.frames.pop_front() {
            packet.extend(frame);
        } else {
            let peer = traces.unread.pop_front().ok_or(DeviceError::Empty)?;
            let headers = etherparse::PacketBuilder::ipv4([10, 1, 0, 1], [10, 0, 0, peer], 64);
            headers.udp(1, 2).write(&mut packet, &[0; 8000]).unwrap();
        }
        buffer[..packet.len()].copy_from_slice(&packet);
        Ok(packet.len())
    }

    fn write(&mut self, packet: &[u8]) -> Result<(), DeviceError> {
        self.0.borrow_mut().written.push(packet[VIRTIO_HEADER..].to_vec());
        Ok(())
    }
}

#[derive(Debug)]
pub struct Qp;

impl QueuePair for Qp {
    fn halt(&mut self) {}

    fn destroy(self) -> Result<(), (Self, io::Error)> {
        Ok(())
    }
}

impl Queue for Mock {
    type Connection = Qp;
    type InboundHandle = Origin;

    fn post_send(&mut self, _: &mut Qp, chain: &Chain<'_, SharedBuffer>) -> io::Result<usize> {
        let traces = &mut *self.0.borrow_mut();
        if traces.is_full {
            traces.declined = chain.first().map(|request| request.wr_id);
            return Ok(0);
        }
        for request in chain.iter() {
            let message = &request.buffer[..request.buffer.len() - TRAILER];
            let (tag, body) =
                Tag::parse(&mut message.to_vec()).map(|(tag, body)| (tag, body.to_vec())).unwrap();
            if body.starts_with(&RECORDS_FOLLOW) {
                traces.answer_flight(request.wr_id, request.buffer);
                continue;
            }
            let trailer = Trailer::take(&mut &mut request.buffer.to_vec()[..]).unwrap();
            let has_frames = has_frames(&body);
            traces.posted.push(Posted { wr_id: request.wr_id, trailer, tag, has_frames });
            traces.completions.extend(
                traces.completes_at_once.then_some(Completion::Sent(request.wr_id, Ok(()))),
            );
            traces.messages.extend(has_frames.then(|| message.to_vec()));
        }
        traces.carry_empty_messages();
        Ok(chain.len())
    }

    fn await_reply(&mut self, _: &mut Qp, ring: RingId, buffer: Buffer) -> io::Result<()> {
        self.0.borrow_mut().awaited.entry(ring.index()).or_default().push((ring, buffer));
        Ok(())
    }

    fn origin(inbound: &Origin) -> Origin {
        *inbound
    }

    fn post_reply(&mut self, _: &Origin, tag: Tag, buffer: Buffer) -> io::Result<()> {
        let mock = &mut *self.0.borrow_mut();
        mock.last_reply = buffer.to_vec();
        if let Some(fewer) = mock.replies_to_lose.checked_sub(1) {
            mock.replies_to_lose = fewer;
            return Ok(());
        }
        let sent =
            Completion::Returned { purpose: BufferRole::SentReply(tag), buffer, is_ok: true };
        mock.completions.push_back(sent);
        Ok(())
    }

    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        buffers.clear();
        Ok(())
    }

    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        let completions = &mut self.0.borrow_mut().completions;
        out.extend(completions.drain(..BATCH.min(completions.len())));
        Ok(completions.is_empty())
    }

    fn posted(&self) -> usize {
        0
    }

    fn overtaken(&self) -> Option<usize> {
        Some(0)
    }
}

/// A worker that has a ring to each peer, whose handshake has succeeded.
pub struct Rig {
    pub worker: Worker<Mock, Mock>,
    pub mock: Mock,
    pub keeper: Keeper<Qp, SharedBuffer>,
    pub rings: Vec<RingId>,
    commands: mpsc::Sender<WorkerCommand<Mock>>,
    reports: mpsc::Receiver<(usize, Report<Mock>)>,
    pub now: Instant,
    /// The number of the next message on each inbound connection.
    sequences: HashMap<Tag, u64>,
}

impl Rig {
    pub fn new(slots: u16) -> Self {
        Self::with(slots, Forwarding::new(None))
    }

    pub fn with(slots: u16, forwarding: Forwarding) -> Self {
        let (keeper, driver) = ring::table(1024);
        let (commands, inbox) = mpsc::channel();
        let (outbox, reports) = crate::util::mailbox::mailbox(Waker::noop().clone());
        let mock = Mock::default();
        let buffers = SendBuffers::new(slots).unwrap();
        let worker = Worker::new(0, (mock.clone(), forwarding), buffers, driver, inbox, outbox);
        let rail_buffers = RailBuffers {
            messages: Region::carve(RECEIVE_BUFFERS as usize, 1).unwrap().1,
            awaited_replies: Region::carve(REPLY_BUFFERS, MAX_REPLY).unwrap().1,
            sent_replies: Region::carve(PEERS.into(), MAX_REPLY).unwrap().1,
            ..RailBuffers::default()
        };
        let attachment = Attachment { queue: mock.clone(), rail_buffers };
        commands.send(WorkerCommand::Attach(RailId::default(), Box::new(attachment))).unwrap();
        let rings = (0..PEERS).map(|_| keeper.open(Qp, slots).unwrap()).collect();
        let (now, sequences) = (Instant::now(), HashMap::new());
        let mut rig = Self { worker, mock, keeper, rings, commands, reports, now, sequences };
        for n in 0..PEERS {
            let peer = PeerId(n.into());
            rig.order(Order::AddPeer(peer, [192, 0, 2, n].into(), Arc::default()));
            rig.order(Order::Copies(peer, Copies::Sent));
            rig.order(Order::SeveralPaths(peer, true));
            rig.order(Order::Neighbour([10, 0, 0, n].into(), Some(peer)));
            rig.connect(n, rig.rings[usize::from(n)]);
        }
        rig
    }

    /// Starts a handshake. `number` is the number of its connection, and its tag.
    pub fn start_handshake(&self, peer: Option<PeerId>, ring: RingId, number: u8) {
        let (connection, tag) = (ConnId::outbound(number.into()), Tag(number.into()));
        let flight = b"first".into();
        self.order(Order::StartHandshake(NewRing { connection, ring, tag, peer, flight }));
    }

    /// Makes a handshake on a ring, and gives the ring to the lane of peer `n`.
    pub fn connect(&mut self, n: u8, ring: RingId) {
        self.connect_with_rank(n, ring, 0);
    }

    pub fn connect_with_rank(&mut self, n: u8, ring: RingId, rank: u8) {
        self.start_handshake(Some(PeerId(n.into())), ring, n);
        self.run();
        assert!(matches!(self.reports().last(), Some(Report::Flight(..))));
        self.order(connected(PeerId(n.into()), ring, rank));
        self.run();
    }

    /// The reports since the last call.
    pub fn reports(&self) -> Vec<Report<Mock>> {
        self.reports.try_iter().map(|(_, report)| report).collect()
    }

    pub fn order(&self, order: Order) {
        self.commands.send(WorkerCommand::Order(order)).unwrap();
    }

    pub fn ring(&self, peer: usize) -> RingId {
        self.rings[peer]
    }

    /// Gives the device a packet for each of these peers.
    pub fn offer(&self, peers: &[u8]) {
        self.mock.0.borrow_mut().unread.extend(peers);
    }

    pub fn unread(&self) -> usize {
        self.mock.0.borrow().unread.len()
    }

    /// Runs rounds until the worker is idle, without advancing the clock. Returns the worker's next
    /// deadline.
    pub fn run(&mut self) -> Option<Instant> {
        loop {
            if let Step::Idle(until) = self.worker.step(self.now) {
                return until;
            }
        }
    }

    /// Lets every posted message arrive, except on rings that are cut. Returns how many had frames.
    pub fn complete(&self) -> usize {
        let traces = &mut *self.mock.0.borrow_mut();
        let Traces { posted, cut, .. } = traces;
        let carried: Vec<_> =
            posted.extract_if(.., |it| !cut.contains(&it.wr_id.index())).collect();
        for &message in &carried {
            traces.arrive(message);
        }
        carried.iter().filter(|message| message.has_frames).count()
    }

    /// Lets time pass, and runs the worker at each of its deadlines.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(deadline) = self.run().filter(|_| self.now < end) {
            self.now = deadline.min(end);
        }
        self.now = end;
    }

    /// The messages with frames that are on their way on a ring.
    pub fn in_transit(&self, ring: RingId) -> Vec<Trailer> {
        let traces = self.mock.0.borrow();
        let posted =
            traces.posted.iter().filter(|it| it.has_frames && it.wr_id.index() == ring.index());
        posted.map(|message| message.trailer).collect()
    }

    /// Kills a ring as the control thread would, and returns its buffers.
    pub fn destroy(&self, peer: u8, ring: RingId) {
        let halted = self.keeper.kill(ring).unwrap().halt().ok().unwrap();
        self.mock.0.borrow_mut().posted.retain(|it| it.wr_id.index() != ring.index());
        self.order(Order::Killed(PeerId(peer.into()), ring));
        self.order(Order::Reclaimed(halted.destroy().ok().unwrap().unmap()));
    }

    /// Completes sends until no more are posted, and returns their number.
    pub fn complete_all(&mut self) -> usize {
        let mut total = 0;
        loop {
            self.run();
            match self.complete() {
                0 => return total,
                count => total += count,
            }
        }
    }

    /// Shows the worker that the path to a peer is fast, so that the ring posts every message at
    /// once.
    pub fn warm_up(&mut self, peer: u8) {
        self.offer(&[peer; 1024]);
        assert_eq!(self.complete_all(), 1024);
        self.wait(Duration::from_millis(5));
    }

    /// Advances the clock, and completes the oldest send to peer 1 if there is one.
    pub fn complete_oldest_after(&mut self, milliseconds: u64) -> bool {
        self.now += Duration::from_millis(milliseconds);
        let traces = &mut *self.mock.0.borrow_mut();
        let oldest = traces.posted.iter().position(|it| it.wr_id.index() == self.rings[1].index());
        let Some(oldest) = oldest.map(|at| traces.posted.remove(at)) else { return false };
        traces.arrive(oldest);
        traces.carry_empty_messages();
        true
    }

    /// Makes the worker read a packet for each of these peers, however long it pauses. Returns the number
    /// of messages that it posted.
    pub fn send(&mut self, peers: &[u8]) -> usize {
        self.messages();
        self.offer(peers);
        while self.unread() > 0 {
            self.now += Duration::from_millis(1);
            self.worker.step(self.now);
        }
        self.messages().len()
    }

    pub fn offer_small_packet(&self, peer: u8) {
        let mut packet = Vec::new();
        let headers = etherparse::PacketBuilder::ipv4([10, 1, 0, 1], [10, 0, 0, peer], 64);
        headers.udp(1, 2).write(&mut packet, &[0]).unwrap();
        self.offer_frame(packet);
    }

    pub fn offer_frame(&self, frame: Vec<u8>) {
        self.mock.0.borrow_mut().frames.push_back(frame);
    }

    /// The messages that have been posted since the last call. Each begins with its peer's number.
    pub fn messages(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.mock.0.borrow_mut().messages)
    }

    pub fn admit(&mut self, tag: Tag) {
        self.admit_from(PeerId(1), tag);
    }

    pub fn admit_from(&mut self, peer: PeerId, tag: Tag) {
        self.admit_as(tag, authenticated(peer, tag));
    }

    /// Accepts an inbound connection, whose handshake has yet to begin.
    pub fn accept(&mut self, tag: Tag) {
        let id = connection(tag);
        self.order(Order::Admit(Admitted { id, tag }));
        self.commands.send(WorkerCommand::InboundCreated(id, origin(tag))).unwrap();
        self.run();
        assert!(matches!(self.reports().last(), Some(Report::Ready(_))));
    }

    /// Opens an inbound connection, with a handshake that has this result.
    pub fn admit_as(&mut self, tag: Tag, result: Authenticated) {
        self.accept(tag);
        let trailer = SenderProtocol::new().request(0).unwrap();
        self.land(origin(tag), tag, &SenderProtocol::flight_message(b"first"), trailer);
        assert!(matches!(self.reports()[..], [Report::Flight(..)]));
        self.order(Order::Answer(connection(tag), tag, Answer::Open(Box::new(result))));
        self.run();
    }

    pub fn land(&mut self, origin: Origin, tag: Tag, body: &[u8], trailer: Trailer) {
        let bytes = [&tag.emit()[..], body, &trailer.emit()].concat();
        let mut message = Region::carve(1, BUFFER_SIZE).unwrap().1.remove(0);
        message.set_len(bytes.len());
        message.copy_from_slice(&bytes);
        self.mock.0.borrow_mut().completions.push_back(Completion::Received(origin, message));
        self.run();
    }

    /// Makes the worker receive a message, and returns the number of writes to the device.
    pub fn receive(&mut self, tag: Tag, frames: &[u8]) -> usize {
        self.writes_for(tag, frames).len()
    }

    pub fn writes_for(&mut self, tag: Tag, frames: &[u8]) -> Vec<Vec<u8>> {
        let next = self.sequences.entry(tag).or_default();
        let trailer = Trailer { sequence: *next, is_oldest: true, ..Trailer::default() };
        *next += 1;
        self.writes_of(tag, frames, trailer)
    }

    pub fn writes_of(&mut self, tag: Tag, frames: &[u8], trailer: Trailer) -> Vec<Vec<u8>> {
        self.land(origin(tag), tag, frames, trailer);
        std::mem::take(&mut self.mock.0.borrow_mut().written)
    }

    pub fn dropped(&self, reason: Loss) -> u64 {
        self.worker.counters().dropped(reason)
    }
}
