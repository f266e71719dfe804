//! A worker whose only ring leads back to itself, so that it is both ends of a connection. As on
//! iWARP, a message must find a posted receive buffer.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::rig::{authenticated, connected};
use crate::packet::{Offload, VIRTIO_HEADER};
use crate::pool::Buffer;
use crate::rail::PeerId;
use crate::rail::{
    Attachment, BATCH, BufferCounts, BufferRole, Completion, Completions, ConnId, Fault, Origin,
    Queue, RailBuffers, RailId, ReceiveMode, SharedBuffer,
};
use crate::ring::{self, Chain, Keeper, RingId};
use crate::wire::{
    Acknowledgement, Goodbye, MAX_REQUESTS, RECORDS_FOLLOW, Record, Tag, Trailer, frame_header,
};
use crate::worker::{
    Admitted, Answer, Device, DeviceError, Forwarding, Loss, NewRing, Order, Report, SendBuffers,
    Step, Worker, WorkerCommand,
};

const TAG: Tag = Tag(7);

#[derive(Default)]
struct Wire {
    unread: usize,
    written: usize,
    own: VecDeque<(Tag, Buffer)>,
    awaited: Vec<(RingId, Buffer)>,
    replies: Vec<Vec<u8>>,
    completions: VecDeque<Completion>,
    /// While this is set, messages arrive in their buffers but their completions are held here.
    held: Option<Vec<Completion>>,
    /// While this is set, sends neither arrive nor complete.
    is_cut: bool,
    /// While this is set, replies neither arrive nor complete.
    swallows_replies: bool,
}

impl Wire {
    fn land(&mut self, message: &[u8]) {
        let (tag, mut buffer) = self.own.pop_front().expect("a message was sent without a credit");
        buffer.set_len(0);
        buffer.extend(message);
        let completion =
            Completion::Returned { purpose: BufferRole::Message(tag), buffer, is_ok: true };
        match &mut self.held {
            Some(held) => held.push(completion),
            None => self.completions.push_back(completion),
        }
    }
}

/// Acts as both the device and the queue.
#[derive(Clone, Default)]
struct Loopback(Rc<RefCell<Wire>>);

fn packet() -> Vec<u8> {
    let mut packet = Vec::new();
    let headers = etherparse::PacketBuilder::ipv4([10, 1, 0, 1], [10, 0, 0, 1], 64);
    headers.udp(1, 2).write(&mut packet, &[0; 8000]).unwrap();
    packet
}

impl Device for Loopback {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, DeviceError> {
        let unread = &mut self.0.borrow_mut().unread;
        *unread = unread.checked_sub(1).ok_or(DeviceError::Empty)?;
        let packet = [vec![0; VIRTIO_HEADER], packet()].concat();
        buffer[..packet.len()].copy_from_slice(&packet);
        Ok(packet.len())
    }

    fn write(&mut self, _: &[u8]) -> Result<(), DeviceError> {
        self.0.borrow_mut().written += 1;
        Ok(())
    }
}

impl Queue for Loopback {
    type Connection = ();
    type InboundHandle = ();

    fn post_send(&mut self, (): &mut (), chain: &Chain<'_, SharedBuffer>) -> io::Result<usize> {
        let wire = &mut *self.0.borrow_mut();
        for request in chain.iter().take(if wire.is_cut { 0 } else { chain.len() }) {
            wire.land(request.buffer);
            wire.completions.push_back(Completion::Sent(request.wr_id, Ok(())));
        }
        Ok(chain.len())
    }

    fn await_reply(&mut self, (): &mut (), ring: RingId, buffer: Buffer) -> io::Result<()> {
        let awaited = &mut self.0.borrow_mut().awaited;
        awaited.push((ring, buffer));
        assert!(awaited.len() <= MAX_REQUESTS.into(), "a QP has no room for so many receives");
        Ok(())
    }

    fn origin((): &()) -> Origin {
        Origin(0)
    }

    fn post_reply(&mut self, (): &(), tag: Tag, reply: Buffer) -> io::Result<()> {
        let wire = &mut *self.0.borrow_mut();
        if wire.swallows_replies {
            return Ok(());
        }
        let (ring, mut copy) = wire.awaited.pop().expect("a reply was sent unasked");
        copy.set_len(0);
        copy.extend(&reply);
        wire.replies.push(reply.to_vec());
        for (purpose, buffer) in
            [(BufferRole::AwaitedReply(ring), copy), (BufferRole::SentReply(tag), reply)]
        {
            wire.completions.push_back(Completion::Returned { purpose, buffer, is_ok: true });
        }
        Ok(())
    }

    fn post_own(&mut self, (): &(), tag: Tag, buffer: Buffer) -> io::Result<()> {
        self.0.borrow_mut().own.push_back((tag, buffer));
        Ok(())
    }

    fn post_receive(&mut self, _: &mut Vec<Buffer>) -> io::Result<()> {
        unreachable!("it has no shared receive queue")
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

struct LoopbackRig {
    worker: Worker<Loopback, Loopback>,
    wire: Rc<RefCell<Wire>>,
    commands: mpsc::Sender<WorkerCommand<Loopback>>,
    reports: mpsc::Receiver<(usize, Report<Loopback>)>,
    _keeper: Keeper<(), SharedBuffer>,
    ring: RingId,
    now: Instant,
}

impl LoopbackRig {
    fn new() -> Self {
        let mut rig = Self::unconnected();
        rig.connect();
        rig
    }

    fn unconnected() -> Self {
        let ((keeper, driver), (commands, inbox)) = (ring::table(2), mpsc::channel());
        let (report_sender, reports) = crate::util::mailbox::mailbox(Waker::noop().clone());
        let (both, buffers) = (Loopback::default(), SendBuffers::new(128).unwrap());
        let worker = Worker::new(
            0,
            (both.clone(), Forwarding::new(None)),
            buffers,
            driver,
            inbox,
            report_sender,
        );
        let (opened, wire) = (keeper.open((), 128).unwrap(), Rc::clone(&both.0));
        let mut rig = Self {
            worker,
            wire,
            commands,
            reports,
            _keeper: keeper,
            ring: opened,
            now: Instant::now(),
        };
        let rail_buffers = RailBuffers::map(BufferCounts::new(ReceiveMode::Own, 256)).unwrap().0;
        let attachment = Box::new(Attachment { queue: both, rail_buffers });
        rig.commands.send(WorkerCommand::Attach(RailId::default(), attachment)).unwrap();
        rig.order(Order::AddPeer(PeerId(1), [192, 0, 2, 1].into(), Arc::default()));
        rig.order(Order::Neighbour([10, 0, 0, 1].into(), Some(PeerId(1))));
        rig
    }

    /// Sends the first flight from the worker's ring to a new inbound connection of the same worker.
    fn start_handshake(&mut self) -> Admitted {
        let (ring, number) = (self.ring, u32::from(self.ring.index()));
        let (id, tag) = (ConnId::inbound(number.into()), Tag(TAG.0 + number));
        self.order(Order::Admit(Admitted { id, tag }));
        self.commands.send(WorkerCommand::InboundCreated(id, ())).unwrap();
        self.run();
        let (connection, peer) = (ConnId::outbound(number.into()), Some(PeerId(1)));
        let flight = b"first".into();
        self.order(Order::StartHandshake(NewRing { connection, ring, tag, peer, flight }));
        assert!(matches!(self.tick(0)[..], [Report::Ready(_), Report::Flight(..)]));
        Admitted { id, tag }
    }

    /// Makes a handshake of four flights, of which the second needs several replies.
    fn connect(&mut self) {
        let Admitted { id, tag } = self.start_handshake();
        self.order(Order::Answer(id, tag, Answer::Flight(vec![2; 5000])));
        assert!(matches!(&self.tick(0)[..], [Report::Flight(_, it)] if *it == [2; 5000]));
        self.order(Order::SendFlight(self.ring, vec![3; 5000]));
        assert!(matches!(&self.tick(0)[..], [Report::Flight(_, it)] if *it == [3; 5000]));
        self.order(Order::Answer(id, tag, Answer::Open(Box::new(authenticated(PeerId(1), TAG)))));
        assert!(matches!(self.tick(0)[..], [Report::Flight(..)]));
        self.order(connected(PeerId(1), self.ring, 0));
    }

    /// Runs rounds until the worker is idle, without advancing the clock. Returns the worker's next
    /// deadline.
    fn run(&mut self) -> Option<Instant> {
        loop {
            // A completion would wake a real worker.
            if let Step::Idle(until) = self.worker.step(self.now)
                && self.wire.borrow().completions.is_empty()
            {
                return until;
            }
        }
    }

    /// Sends this many packets, and returns how many arrive.
    fn send(&mut self, packets: usize) -> usize {
        self.wire.borrow_mut().unread += packets;
        self.run();
        std::mem::take(&mut self.wire.borrow_mut().written)
    }

    /// Injects a message that the worker's own ring did not send.
    fn inject(&mut self, body: &[u8], sequence: u64, wants_reply: bool) -> usize {
        let trailer = Trailer { sequence, wants_reply, is_oldest: true, ..Trailer::default() };
        self.wire.borrow_mut().land(&[&TAG.emit()[..], body, &trailer.emit()].concat());
        self.send(0)
    }

    fn order(&mut self, order: Order) {
        self.commands.send(WorkerCommand::Order(order)).unwrap();
        self.run();
    }

    /// Lets up to this many ticks pass, and returns the reports.
    fn tick(&mut self, ticks: usize) -> Vec<Report<Loopback>> {
        for _ in 0..ticks {
            self.now = self.run().unwrap_or(self.now);
            self.run();
        }
        self.reports.try_iter().map(|(_, report)| report).collect()
    }

    /// Holds back the completions of arriving messages, as if the receiver had stopped.
    fn stop_receiver(&self) {
        self.wire.borrow_mut().held = Some(Vec::new());
    }

    fn resume_receiver(&self) {
        let wire = &mut *self.wire.borrow_mut();
        wire.completions.extend(wire.held.take().unwrap());
    }

    fn window(&self) -> usize {
        self.wire.borrow().own.len()
    }

    /// The goodbye with which the receiver ended the connection, and the one with which the sender
    /// did.
    fn goodbyes(&self) -> (Option<Goodbye>, Option<Goodbye>) {
        let mut goodbyes = (None, None);
        for (_, report) in self.reports.try_iter() {
            match report {
                Report::Ended(_, goodbye) => goodbyes.0 = goodbye,
                Report::Killed(_, Some(Fault::Goodbye(goodbye))) => goodbyes.1 = Some(goodbye),
                _ => {}
            }
        }
        goodbyes
    }
}

fn records(record: Record<'_>) -> Vec<u8> {
    let mut body = RECORDS_FOLLOW.to_vec();
    record.emit(&mut body);
    body
}

#[test]
fn a_burst_widens_the_window_and_an_idle_sender_gives_the_buffers_back() {
    let mut rig = LoopbackRig::new();
    assert_eq!((0..100).map(|_| rig.send(1)).sum::<usize>(), 100);
    assert_eq!(rig.window(), 2, "single packets need no more");
    assert_eq!((rig.send(1000), rig.window()), (1000, 64));
    for _ in 0..10 {
        rig.now = rig.run().unwrap_or(rig.now);
    }
    assert_eq!(rig.window(), 2, "an idle sender kept its credits");
    assert_eq!(rig.send(1000), 1000);
}

#[test]
fn a_sender_waits_for_a_receiver_that_has_stopped_and_loses_nothing() {
    let mut rig = LoopbackRig::new();
    rig.stop_receiver();
    assert_eq!((rig.send(100), rig.window()), (0, 0));
    // This is long enough for the ring to count as silent.
    rig.now += Duration::from_millis(500);
    assert_eq!(rig.send(1), 0);
    rig.resume_receiver();
    assert_eq!(rig.send(0), 101);
}

#[test]
fn a_silent_ring_does_not_fill_with_messages_that_give_the_same_credits_back() {
    let mut rig = LoopbackRig::new();
    assert_eq!(rig.send(1000), 1000);
    let free = rig.worker.counters().tx_free.get();
    rig.wire.borrow_mut().is_cut = true;
    for _ in 0..20 {
        rig.send(1);
        rig.now += Duration::from_millis(101);
    }
    let taken = free - rig.worker.counters().tx_free.get();
    assert!(taken <= 64 + 20, "{taken} buffers for a window of 64 and 20 packets");
}

#[test]
fn a_goodbye_in_the_handshake_tells_the_receiver_why() {
    let mut rig = LoopbackRig::unconnected();
    let Admitted { id, tag } = rig.start_handshake();
    rig.order(Order::Answer(id, tag, Answer::Flight(b"second".into())));
    rig.order(Order::SendGoodbye(rig.ring, Goodbye::Identity));
    assert_eq!(rig.goodbyes(), (Some(Goodbye::Identity), None));
}

#[test]
fn a_window_does_not_grow_during_the_handshake() {
    let mut rig = LoopbackRig::unconnected();
    let Admitted { id, tag } = rig.start_handshake();
    rig.wire.borrow_mut().swallows_replies = true;
    rig.order(Order::Answer(id, tag, Answer::Flight(vec![2; 5000])));
    let trailer = Trailer { has_waited: true, ..Trailer::default() }.emit();
    rig.wire
        .borrow_mut()
        .land(&[&tag.emit()[..], &records(Record::Flight(&[])), &trailer].concat());
    rig.run();
    assert_eq!(rig.window(), 2);
}

#[test]
fn a_wrong_tag_on_an_own_queue_ends_the_connection() {
    let mut rig = LoopbackRig::new();
    let frame = [&frame_header(packet().len(), Offload::default())[..], &packet()].concat();
    rig.wire.borrow_mut().land(&[&Tag(99).emit()[..], &frame, &[0; 8]].concat());
    assert_eq!((rig.send(0), rig.worker.counters().dropped(Loss::UnknownConnection)), (0, 1));
    assert_eq!(rig.goodbyes().0, Some(Goodbye::Forged));
}

#[test]
fn a_refused_connection_carries_nothing_and_both_ends_say_why() {
    let mut rig = LoopbackRig::unconnected();
    let Admitted { id, tag } = rig.start_handshake();
    rig.order(Order::Answer(id, tag, Answer::Refuse(Goodbye::Handshake)));
    assert_eq!(rig.send(1), 0);
    assert_eq!(rig.goodbyes(), (Some(Goodbye::Handshake), Some(Goodbye::Handshake)));
    let frame = [&frame_header(packet().len(), Offload::default())[..], &packet()].concat();
    assert_eq!(rig.inject(&frame, 1, false), 0);
}

#[test]
fn a_message_whose_number_does_not_grow_is_dropped() {
    let mut rig = LoopbackRig::new();
    let frame = [&frame_header(packet().len(), Offload::default())[..], &packet()].concat();
    assert_eq!([5, 5, 4, 9].map(|sequence| rig.inject(&frame, sequence, false)), [1, 0, 0, 1]);
    let counters = rig.worker.counters();
    assert_eq!((counters.repeated.get(), counters.missed.get()), (2, 8));
}

#[test]
fn a_probe_of_any_size_is_answered_and_a_goodbye_ends_the_connection() {
    for padding in [0, 65_500] {
        let mut rig = LoopbackRig::new();
        rig.inject(&records(Record::Padding(padding)), 0, true);
        let reply = rig.wire.borrow_mut().replies.pop().unwrap();
        let mut rest = &reply[..];
        assert_eq!(Record::take(&mut rest), Ok(Record::Credit(1)));
        assert!(
            matches!(Record::take(&mut rest), Ok(Record::Acknowledgement(it)) if it.count == 2)
        );
    }
    let mut rig = LoopbackRig::new();
    rig.inject(&records(Record::Unknown(200)), 3, false);
    assert_eq!(rig.goodbyes(), (None, None));
    rig.inject(&records(Record::Goodbye(Goodbye::Done)), 4, false);
    assert_eq!(rig.goodbyes().0, Some(Goodbye::Done));
}

#[test]
fn a_connection_whose_goodbye_never_completes_ends_all_the_same() {
    let mut rig = LoopbackRig::new();
    rig.wire.borrow_mut().swallows_replies = true;
    let cut_record = [&RECORDS_FOLLOW[..], &[0xff]].concat();
    rig.inject(&cut_record, 0, true);
    assert_eq!(rig.goodbyes(), (None, None));
    rig.now += Duration::from_secs(1);
    rig.inject(&[], 0, false);
    assert_eq!(rig.goodbyes(), (Some(Goodbye::Protocol), None));
}

#[test]
fn a_ring_that_is_left_without_a_credit_stalls() {
    let mut rig = LoopbackRig::new();
    rig.stop_receiver();
    rig.send(2);
    let mut reply = Vec::new();
    Record::Acknowledgement(Acknowledgement { next: 2, count: 3, window: 0 }).emit(&mut reply);
    let (id, mut buffer) = rig.wire.borrow_mut().awaited.pop().unwrap();
    buffer.set_len(0);
    buffer.extend(&reply);
    let reply = Completion::Returned { purpose: BufferRole::AwaitedReply(id), buffer, is_ok: true };
    rig.wire.borrow_mut().completions.push_back(reply);
    assert!(rig.tick(3000).iter().any(|it| matches!(it, Report::Killed(_, Some(Fault::Stalled)))));
}

#[test]
fn a_ring_that_is_retired_ends_once_its_messages_have_arrived() {
    let mut rig = LoopbackRig::new();
    rig.stop_receiver();
    rig.send(1);
    rig.order(Order::Retire(PeerId(1), rig.ring));
    let is_killed = |report: &Report<_>| matches!(report, Report::Killed(_, None));
    assert!(!rig.tick(5).iter().any(is_killed), "it ended with a message on the way");
    rig.resume_receiver();
    assert_eq!(rig.send(0), 1);
    assert!(rig.tick(0).iter().any(is_killed));
}
