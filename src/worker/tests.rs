//! A worker in virtual time, between a device and a queue that do only what a test tells them.
//! Only greetings are completed and answered without being told. No peer needs credits.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{
    Admitted, BusyPoll, Device, DeviceError, Forwarding, Loss, Mail, NewRing, Order, SendBuffers,
    Step, Tuning, Worker,
};
use crate::packet::{Checksum, Offload, Offloads, Protocol, Segments, VIRTIO_HEADER};
use crate::pool::{Buffer, Region};
use crate::rail::PeerId;
use crate::rail::{
    Attachment, BATCH, Completion, Completions, ConnId, Purpose, Queue, RailId, Stock,
};
use crate::ring::{self, Chain, Keeper, QueuePair, RingId, WrId};
use crate::wire::{
    BUFFER_SIZE, Greeting, Introduction, MAX_REPLY, MESSAGE_HEADER, RECORDS_FOLLOW, Receiving,
    Sending, TRAILER, Tag, Trailer, frame_header, has_frames,
};

const PEERS: u8 = 17;

#[derive(Default)]
struct Traces {
    /// Whom the packets to be read are for.
    unread: VecDeque<u8>,
    /// What is read before those.
    frames: VecDeque<Vec<u8>>,
    written: Vec<Vec<u8>>,
    /// The messages with frames that have been posted, without their trailers.
    messages: Vec<Vec<u8>>,
    posted: Vec<WrId>,
    completions: VecDeque<Completion>,
    /// The buffers for replies, by the index of the ring that waits.
    awaited: HashMap<u16, (RingId, Buffer)>,
}

impl Traces {
    /// Plays a receiver that takes a ring's greeting and answers it.
    fn answer_greeting(&mut self, wr_id: WrId, body: &[u8]) {
        let (mut receiver, mut reply) = (Receiving::new(introduction(0)), Vec::new());
        receiver.hear(body.strip_prefix(&RECORDS_FOLLOW).unwrap()).expect("a greeting");
        receiver.reply(None, &mut reply);
        let (ring, mut buffer) = self.awaited.remove(&wr_id.index()).unwrap();
        buffer.set_len(0);
        buffer.extend(&reply);
        let reply =
            Completion::Returned { purpose: Purpose::AwaitedReply(ring), buffer, is_ok: true };
        self.completions.extend([Completion::Sent(wr_id, Ok(())), reply]);
    }
}

fn introduction(node: u128) -> Box<Introduction> {
    Box::new(Introduction::new(Greeting::new(node, 1), None, &[], &[]))
}

/// Both the device and the queue.
#[derive(Clone, Default)]
struct Mock(Rc<RefCell<Traces>>);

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
struct Qp;

impl QueuePair for Qp {
    fn halt(&mut self) {}

    fn destroy(self) -> Result<(), (Self, io::Error)> {
        Ok(())
    }
}

impl Queue for Mock {
    type Connection = Qp;
    type Inlet = ();

    fn post_send(&mut self, _: &mut Qp, chain: &Chain<'_, Buffer>) -> io::Result<usize> {
        let traces = &mut *self.0.borrow_mut();
        for request in chain.iter() {
            let message = &request.buffer[..request.buffer.len() - TRAILER];
            let body = &message[MESSAGE_HEADER..];
            if has_frames(body) {
                traces.posted.push(request.wr_id);
                traces.messages.push(message.to_vec());
            } else {
                traces.answer_greeting(request.wr_id, body);
            }
        }
        Ok(chain.len())
    }

    fn await_reply(&mut self, _: &mut Qp, ring: RingId, buffer: Buffer) -> io::Result<()> {
        self.0.borrow_mut().awaited.insert(ring.index(), (ring, buffer));
        Ok(())
    }

    fn post_reply(&mut self, (): &(), tag: Tag, buffer: Buffer) -> io::Result<()> {
        let sent = Completion::Returned { purpose: Purpose::SentReply(tag), buffer, is_ok: true };
        self.0.borrow_mut().completions.push_back(sent);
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
}

/// A worker that has a ring to each peer, on which both ends have greeted.
pub(super) struct Rig {
    worker: Worker<Mock, Mock>,
    mock: Mock,
    keeper: Keeper<Qp, Buffer>,
    rings: Vec<RingId>,
    mail: mpsc::Sender<Mail<Mock>>,
    now: Instant,
    /// The number of the next message on each inbound connection.
    sequences: HashMap<Tag, u64>,
}

impl Rig {
    fn new(slots: u16) -> Self {
        Self::with(slots, Forwarding::new(None))
    }

    pub(super) fn with(slots: u16, forwarding: Forwarding) -> Self {
        let (keeper, driver) = ring::table(PEERS.into());
        let (mail, inbox) = mpsc::channel();
        let reports = crate::util::mailbox::mailbox(Waker::noop().clone()).0;
        let mock = Mock::default();
        let buffers = SendBuffers::new(slots).unwrap();
        let worker = Worker::new(0, (mock.clone(), forwarding), buffers, driver, inbox, reports);
        let replies = || Region::carve(PEERS.into(), MAX_REPLY).unwrap().1;
        let stock =
            Stock { awaited_replies: replies(), sent_replies: replies(), ..Stock::default() };
        let attachment = Attachment { queue: mock.clone(), stock };
        mail.send(Mail::Attach(RailId::default(), Box::new(attachment))).unwrap();
        let rings = (0..PEERS).map(|_| keeper.open(Qp, slots).unwrap()).collect();
        let (now, sequences) = (Instant::now(), HashMap::new());
        let mut rig = Self { worker, mock, keeper, rings, mail, now, sequences };
        for n in 0..PEERS {
            let peer = PeerId(n.into());
            rig.order(Order::AddPeer(peer, [192, 0, 2, n].into(), Arc::default()));
            rig.order(Order::Copies(peer, super::Copies::Sent));
            rig.order(Order::Neighbour([10, 0, 0, n].into(), Some(peer)));
            let (rail, tag) = (RailId::default(), Tag(n.into()));
            let opened = NewRing {
                ring: rig.rings[usize::from(n)],
                rail,
                tag,
                introduction: introduction(1),
            };
            rig.order(Order::Connected(peer, opened));
            rig.run();
        }
        rig
    }

    pub(super) fn order(&self, order: Order) {
        self.mail.send(Mail::Order(order)).unwrap();
    }

    pub(super) fn ring(&self, peer: usize) -> RingId {
        self.rings[peer]
    }

    /// Gives the device a packet for each of these peers.
    fn offer(&self, peers: &[u8]) {
        self.mock.0.borrow_mut().unread.extend(peers);
    }

    fn unread(&self) -> usize {
        self.mock.0.borrow().unread.len()
    }

    /// Runs rounds, in no time, until the worker is idle. Says until when.
    pub(super) fn run(&mut self) -> Option<Instant> {
        loop {
            if let Step::Idle(until) = self.worker.step(self.now) {
                return until;
            }
        }
    }

    /// Completes all that has been posted, and says how much that is.
    pub(super) fn complete(&self) -> usize {
        let Traces { posted, completions, .. } = &mut *self.mock.0.borrow_mut();
        completions.extend(posted.iter().map(|&wr_id| Completion::Sent(wr_id, Ok(()))));
        std::mem::take(posted).len()
    }

    /// Completes sends until no more are posted, and says how many there were.
    fn complete_all(&mut self) -> usize {
        let mut total = 0;
        loop {
            self.run();
            match self.complete() {
                0 => return total,
                count => total += count,
            }
        }
    }

    /// Shows the worker that the path to a peer is fast, so that its ring posts all that it takes.
    /// A ring that has only greeted posts 8 messages at a time.
    fn warm_up(&mut self, peer: u8) {
        self.offer(&[peer; 256]);
        assert_eq!(self.complete_all(), 256);
    }

    /// Completes the oldest send to peer 1, if there is one, so many milliseconds from now.
    pub(super) fn complete_oldest_after(&mut self, milliseconds: u64) -> bool {
        self.now += Duration::from_millis(milliseconds);
        let Traces { posted, completions, .. } = &mut *self.mock.0.borrow_mut();
        let oldest = posted.iter().position(|it| it.index() == self.rings[1].index());
        completions.extend(oldest.map(|at| Completion::Sent(posted.remove(at), Ok(()))));
        !completions.is_empty()
    }

    /// Lets so many milliseconds pass, has the worker read a packet for each of these peers, and
    /// says how many sends came of that. None of them will complete.
    fn send(&mut self, milliseconds: u64, peers: &[u8]) -> usize {
        self.now += Duration::from_millis(milliseconds);
        self.offer(peers);
        while self.unread() > 0 {
            self.now += Duration::from_millis(1);
            self.worker.step(self.now);
        }
        std::mem::take(&mut self.mock.0.borrow_mut().posted).len()
    }

    pub(super) fn offer_frame(&self, frame: Vec<u8>) {
        self.mock.0.borrow_mut().frames.push_back(frame);
    }

    /// The messages that have been posted since the last call. Each begins with its peer's number.
    pub(super) fn messages(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.mock.0.borrow_mut().messages)
    }

    fn admit(&mut self, tag: Tag, replaces: Vec<Tag>) {
        self.admit_from(PeerId(1), tag, replaces);
    }

    /// Opens an inbound connection. Its sender greets as a new node, as it would after a restart.
    pub(super) fn admit_from(&mut self, peer: PeerId, tag: Tag, replaces: Vec<Tag>) {
        let (id, traffic) = (ConnId::inbound(tag.0.into()), Arc::default());
        let admitted = Admitted {
            id,
            tag,
            peer,
            sender_queue: 0,
            traffic,
            replaces,
            introduction: introduction(1),
        };
        self.order(Order::Admit(Box::new(admitted)));
        self.mail.send(Mail::Inlet(id, ())).unwrap();
        self.run();
        let (mut sender, greeting) = Sending::new(introduction(tag.0.into()));
        self.land(tag, &greeting, sender.trailer(0, true).unwrap());
    }

    fn land(&mut self, tag: Tag, body: &[u8], trailer: Trailer) {
        let bytes = [&tag.emit()[..], body, &trailer.emit()].concat();
        let mut message = Region::carve(1, BUFFER_SIZE).unwrap().1.remove(0);
        message.set_len(bytes.len());
        message.copy_from_slice(&bytes);
        self.mock.0.borrow_mut().completions.push_back(Completion::Received(message));
        self.run();
    }

    /// Has the worker receive a message, and says how many writes came of it.
    fn receive(&mut self, tag: Tag, frames: &[u8]) -> usize {
        self.writes_for(tag, frames).len()
    }

    pub(super) fn writes_for(&mut self, tag: Tag, frames: &[u8]) -> Vec<Vec<u8>> {
        let next = self.sequences.entry(tag).or_default();
        let trailer = Trailer { sequence: *next, is_listening: false, has_waited: false };
        *next += 1;
        self.land(tag, frames, trailer);
        std::mem::take(&mut self.mock.0.borrow_mut().written)
    }

    pub(super) fn dropped(&self, reason: Loss) -> u64 {
        self.worker.counters().dropped(reason)
    }
}

#[test]
fn a_ring_that_has_heard_nothing_for_a_while_posts_nothing() {
    let mut rig = Rig::new(128);
    let sends = [rig.send(0, &[1]), rig.send(90, &[1]), rig.send(20, &[1]), rig.send(0, &[2])];
    assert_eq!(sends, [1, 1, 0, 1]);
}

#[test]
fn a_workers_long_rounds_are_not_taken_for_a_slow_path() {
    let mut rig = Rig::new(128);
    rig.offer(&[1]);
    rig.run();
    rig.complete();
    rig.run();
    let mut round = || {
        rig.offer(&[1; 8]);
        rig.worker.step(rig.now);
        rig.now += Duration::from_millis(20);
        rig.complete()
    };
    assert_eq!([(); 6].map(|()| round()), [8; 6]);
}

#[test]
fn sixteen_silent_rings_count_as_one_when_the_pool_is_shared_out() {
    let mut rig = Rig::new(128);
    rig.warm_up(0);
    let flood = (1..PEERS).collect::<Vec<_>>().repeat(20);
    assert_eq!(rig.send(0, &flood), 128);
    assert_eq!(rig.send(200, &flood), 0);
    // Of 240 buffers, half of those that are free beyond the reserve of 60.
    assert_eq!(rig.send(0, &[0; 128]), 26, "a healthy ring's share");
}

#[test]
fn back_pressure_loses_nothing_of_a_burst_that_overfills_a_ring() {
    let mut rig = Rig::new(2);
    rig.offer(&[1; 100]);
    let mut sent = 0;
    for _ in 0..50 {
        rig.run();
        rig.now += Duration::from_millis(1);
        sent += rig.complete();
    }
    assert_eq!(rig.dropped(Loss::RingFull), 0, "a full ring dropped what it could have waited for");
    assert_eq!(sent, 100);
}

#[test]
fn back_pressure_ends_after_100_ms_and_begins_again_once_the_ring_has_moved() {
    let mut rig = Rig::new(2);
    rig.offer(&[1; 10]);
    let until = rig.now + Duration::from_millis(100);
    assert_eq!((rig.run(), rig.unread(), rig.dropped(Loss::RingFull)), (Some(until), 7, 0));
    rig.now = until;
    assert_eq!((rig.run(), rig.unread(), rig.dropped(Loss::RingFull)), (None, 0, 8));
    rig.offer(&[1]);
    assert_eq!((rig.run(), rig.dropped(Loss::RingFull)), (None, 9));

    rig.complete();
    rig.offer(&[1; 10]);
    assert!(rig.run().is_some());
    assert_eq!((rig.unread(), rig.dropped(Loss::RingFull)), (7, 9));
}

#[test]
fn back_pressure_bridges_a_change_of_ring_and_holds_up_nothing_for_one_that_does_not_come() {
    for does_come in [true, false] {
        let mut rig = Rig::new(128);
        rig.run();
        let halted = rig.keeper.kill(rig.rings[1]).unwrap().halt().ok().unwrap();
        rig.order(Order::Reclaimed(halted.destroy().ok().unwrap().unmap()));
        rig.order(Order::Unconfirmed(PeerId(1), rig.rings[1], Vec::new()));
        rig.offer(&[1; 100]);
        let until = rig.run().unwrap();
        assert_eq!((rig.unread(), rig.dropped(Loss::WaitFull)), (67, 0));
        if does_come {
            let (next, rail) = (rig.keeper.open(Qp, 128).unwrap(), RailId::default());
            let opened = NewRing { ring: next, rail, tag: Tag(0), introduction: introduction(1) };
            rig.order(Order::Connected(PeerId(1), opened));
        } else {
            rig.now = until;
        }
        assert_eq!((rig.run(), rig.unread()), (None, 0));
        // The 32 that have waited fill four messages.
        let expected = if does_come { (4 + 68, 0) } else { (0, 68) };
        assert_eq!((rig.complete_all(), rig.dropped(Loss::WaitFull)), expected);
    }
}

#[test]
fn a_destroyed_rings_buffers_are_not_free_until_its_completions_have_been_polled() {
    let mut rig = Rig::new(128);
    let counters = rig.worker.counters();
    let total = u64::from(SendBuffers::count(128));
    rig.warm_up(1);
    rig.offer(&[1; 128]);
    rig.run();
    // The completions are more than one poll takes, and each holds its buffer's entry in the queue.
    assert_eq!(rig.complete(), 2 * BATCH);
    let halted = rig.keeper.kill(rig.rings[1]).unwrap().halt().ok().unwrap();
    rig.order(Order::Reclaimed(halted.destroy().ok().unwrap().unmap()));
    rig.worker.step(rig.now);
    let queued = rig.mock.0.borrow().completions.len() as u64;
    assert!(counters.tx_free.get() + queued <= total, "the completion queue could overrun");
    rig.run();
    assert_eq!(counters.tx_free.get(), total);
}

#[test]
fn an_old_connection_delivers_only_until_its_successor_has() {
    let mut rig = Rig::new(2);
    let (old, new, frame) = (Tag(1), Tag(2), super_packet(20, 100, 100));
    rig.admit(old, Vec::new());
    rig.admit(new, vec![old]);
    let writes = [old, new, old, new].map(|tag| rig.receive(tag, &frame));
    assert_eq!(writes, [1, 1, 0, 1], "a packet arrived after a later one");
    assert_eq!(rig.dropped(Loss::Superseded), 1);
}

/// A frame with a TCP super-packet whose IP header claims to be `header` bytes long.
fn super_packet(header: u16, payload: usize, segment: u16) -> Vec<u8> {
    let mut packet = Vec::new();
    let headers = etherparse::PacketBuilder::ipv4([10, 0, 0, 1], [10, 1, 0, 1], 64);
    headers.tcp(1, 2, 0, 0).write(&mut packet, &vec![0; payload]).unwrap();
    packet.splice(20..20, vec![0; usize::from(header) - 20]);
    let size = segment.try_into().unwrap();
    let offload = Offload {
        checksum: Some(Checksum { start: header, offset: 16 }),
        segments: Some(Segments { protocol: Protocol::Tcp4, ecn: false, size }),
    };
    [&frame_header(packet.len(), offload)[..], &packet].concat()
}

/// Has a worker receive two messages of these frames. Says how many writes each came to, and how
/// many of its frames were counted as bad.
fn receive_twice(offloads: Offloads, frames: &[u8]) -> (usize, u64) {
    let mut rig = Rig::new(2);
    rig.admit(Tag(7), Vec::new());
    let tuning = Tuning {
        offloads,
        merges: offloads,
        mtu: u16::MAX,
        busy_poll: BusyPoll::Auto,
        underlay: Vec::new(),
    };
    rig.order(Order::Configure(tuning));
    let written = rig.receive(Tag(7), frames);
    assert_eq!(rig.receive(Tag(7), frames), written, "each message has a limit of its own");
    (written, rig.dropped(Loss::BadOffload) / 2)
}

#[test]
fn a_run_takes_one_write_and_the_frames_around_it_are_still_delivered() {
    let datagram = |id| {
        let mut ip = etherparse::Ipv4Header::new(0, 64, 17.into(), [1; 4], [2; 4]).unwrap();
        ip.identification = id;
        let ip = etherparse::IpHeaders::Ipv4(ip, etherparse::Ipv4Extensions::default());
        let mut frame = frame_header(32, Offload::default()).to_vec();
        etherparse::PacketBuilder::ip(ip).udp(1, 2).write(&mut frame, b"data").unwrap();
        frame
    };
    let frames = [9, 1, 2, 3, 9, 4, 5].map(datagram).concat();
    assert_eq!(receive_twice(Offloads::TcpAndUdp, &frames), (4, 0));
    assert_eq!(receive_twice(Offloads::None, &frames), (7, 0));
}

#[test]
fn the_smallest_segments_that_linux_sends_all_arrive() {
    assert_eq!(receive_twice(Offloads::None, &super_packet(20, 65_488, 8)), (8186, 0));
    assert_eq!(receive_twice(Offloads::None, &super_packet(20, 64, 8).repeat(564)), (4512, 0));
}

#[test]
fn a_message_cannot_ask_for_unbounded_segmentation() {
    for offloads in [Offloads::None, Offloads::Tcp] {
        let outcome = receive_twice(offloads, &super_packet(20, 65_000, 1));
        assert_eq!(outcome, (0, 1), "segments of one byte, with {offloads:?}");
    }
    // The limit is for the whole message, and a modest frame after the excess still arrives.
    let frames = [super_packet(20, 2000, 1).repeat(30), super_packet(20, 100, 50)].concat();
    assert_eq!(receive_twice(Offloads::None, &frames), (8002, 26));
    // These segments are few enough, but each would have a copy of an enormous header.
    assert_eq!(receive_twice(Offloads::None, &super_packet(60_000, 5000, 1)), (0, 1));
}
