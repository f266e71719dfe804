//! A worker between a device that always has packets and a queue that completes at once.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::{Instant, SystemTime};

use arrayvec::ArrayVec;
use ibtun::packet::VIRTIO_HEADER;
use ibtun::pool::Buffer;
use ibtun::rail::PeerId;
use ibtun::rail::{
    Attachment, BufferCounts, BufferRole, Completion, Completions, ConnId, Origin, Queue,
    RailBuffers, RailId, ReceiveMode, SharedBuffer,
};
use ibtun::ring::{self, Chain, RingId, WrId};
use ibtun::wire::{Ciphers, Credentials, SharedKey, Side, Tag, TlsSession};
use ibtun::worker::{
    Admitted, Answer, Authenticated, Copies, Device, DeviceError, Forwarding, NewRing, OpenedRing,
    Order, SendBuffers, Step, StreamId, Worker, WorkerCommand,
};

/// The source of every packet.
const SOURCE: [u8; 4] = [10, 255, 0, 1];

pub fn address(n: u32) -> IpAddr {
    Ipv4Addr::from(0x0a00_0001 + n).into()
}

/// A UDP packet of `len` bytes for `to`.
pub fn packet(to: IpAddr, len: usize) -> Vec<u8> {
    let (IpAddr::V4(to), mut packet) = (to, Vec::new()) else { unreachable!() };
    let builder = etherparse::PacketBuilder::ipv4(SOURCE, to.octets(), 64).udp(1, 2);
    builder.write(&mut packet, &vec![0; len - 28]).unwrap();
    packet
}

/// How many packets are left to read from the device, and how many have been written to it.
#[derive(Default)]
struct Tally {
    unread: Cell<usize>,
    written: Cell<usize>,
}

/// A device from which the worker reads each of these packets in turn.
struct Source {
    packets: Vec<Vec<u8>>,
    next: usize,
    tally: Rc<Tally>,
}

impl Device for Source {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, DeviceError> {
        let Self { packets, next, tally } = self;
        tally.unread.set(tally.unread.get().checked_sub(1).ok_or(DeviceError::Empty)?);
        *next = (*next + 1) % packets.len();
        let (header, rest) = buffer.split_at_mut(VIRTIO_HEADER);
        header.fill(0);
        rest[..28].copy_from_slice(&packets[*next][..28]);
        Ok(VIRTIO_HEADER + packets[*next].len())
    }

    fn write(&mut self, _: &[u8]) -> Result<(), DeviceError> {
        self.tally.written.set(self.tally.written.get() + 1);
        Ok(())
    }
}

/// A queue that loops back. Each sent message is received by the same worker, and each reply goes
/// to the ring that has its tag.
#[derive(Default)]
struct Mirror {
    sent: Vec<WrId>,
    free: Vec<Buffer>,
    received: Vec<(Origin, Buffer)>,
    awaited: BTreeMap<u32, ArrayVec<(RingId, Buffer), 4>>,
    returned: Vec<(BufferRole, Buffer)>,
}

impl Queue for Mirror {
    type Connection = Tag;
    type InboundHandle = Tag;

    fn post_send(&mut self, tag: &mut Tag, chain: &Chain<'_, SharedBuffer>) -> io::Result<usize> {
        for request in chain.iter() {
            let mut copy = self.free.pop().unwrap();
            copy.set_len(request.buffer.len());
            copy.copy_from_slice(request.buffer);
            self.received.push((Self::origin(tag), copy));
        }
        self.sent.extend(chain.last().map(|request| request.wr_id));
        Ok(chain.len())
    }

    fn await_reply(&mut self, tag: &mut Tag, ring: RingId, buffer: Buffer) -> io::Result<()> {
        self.awaited.entry(tag.0).or_default().push((ring, buffer));
        Ok(())
    }

    fn origin(tag: &Tag) -> Origin {
        Origin(tag.0.into())
    }

    fn post_reply(&mut self, _: &Tag, tag: Tag, reply: Buffer) -> io::Result<()> {
        let (ring, mut copy) = self.awaited.get_mut(&tag.0).and_then(ArrayVec::pop).unwrap();
        copy.set_len(0);
        copy.extend(&reply);
        self.returned
            .extend([(BufferRole::AwaitedReply(ring), copy), (BufferRole::SentReply(tag), reply)]);
        Ok(())
    }

    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        self.free.append(buffers);
        Ok(())
    }

    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        out.extend(self.sent.drain(..).map(|wr_id| Completion::Sent(wr_id, Ok(()))));
        out.extend(self.received.drain(..).map(|(origin, it)| Completion::Received(origin, it)));
        while let Some((purpose, buffer)) = self.returned.pop() {
            out.push(Completion::Returned { purpose, buffer, is_ok: true });
        }
        Ok(true)
    }

    fn posted(&self) -> usize {
        self.free.len()
    }
}

/// The destination of the packets.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "the benchmark and the test of allocations each use some")]
pub enum Traffic {
    /// Each peer in turn.
    Unicast,
    /// Each peer in turn, on encrypted connections.
    Encrypted,
    /// Each peer in turn. The peers have certificates, so the source of each packet is checked.
    Certified,
    /// All peers.
    Broadcast,
    /// All peers, and none of them is ever given a ring.
    BroadcastToDeadPeers,
}

/// The keys of the sender and of the receiver of one connection.
fn ciphers() -> [Option<Box<Ciphers>>; 2] {
    let credentials = Credentials::from_keys(vec![Some(SharedKey::from_bytes([1; 32]))]);
    let [mut sender, mut receiver] = [Side::Sender, Side::Receiver]
        .map(|side| TlsSession::new(&credentials, side, SystemTime::now()).unwrap());
    receiver.receive(&sender.take_flight()).unwrap();
    sender.receive(&receiver.take_flight()).unwrap();
    receiver.receive(&sender.take_flight()).unwrap();
    [sender, receiver].map(|session| Some(session.ciphers().unwrap()))
}

/// Makes a worker, and returns a function that runs one round of it. That function takes the number
/// of packets to send, each of `len` bytes, and returns how many packets have arrived in total.
pub fn worker(peers: u32, len: usize, traffic: Traffic) -> impl FnMut(usize) -> usize {
    let (keeper, driver) = ring::table(1024);
    let (orders, commands) = mpsc::channel();
    let to = |n| match traffic {
        Traffic::Unicast | Traffic::Encrypted | Traffic::Certified => address(n),
        Traffic::Broadcast | Traffic::BroadcastToDeadPeers => [224, 0, 0, 1].into(),
    };
    let tally = Rc::<Tally>::default();
    let packets = (0..peers).map(|n| packet(to(n), len)).collect();
    let rail_buffers = RailBuffers::map(BufferCounts::new(ReceiveMode::Shared, 256)).unwrap().0;
    let rail = RailId::default();
    orders
        .send(WorkerCommand::Attach(
            rail,
            Box::new(Attachment { queue: Mirror::default(), rail_buffers }),
        ))
        .unwrap();
    let device = Source { packets, next: 0, tally: Rc::clone(&tally) };
    let buffers = SendBuffers::new(128).unwrap();
    let reports = ibtun::util::mailbox::mailbox(Waker::noop().clone()).0;
    let mut worker =
        Worker::new(0, (device, Forwarding::new(None)), buffers, driver, commands, reports);
    let now = Instant::now();

    let give = |order| orders.send(WorkerCommand::Order(order)).unwrap();
    for n in 0..peers {
        let (peer, id, tag) = (PeerId(n.into()), ConnId::inbound(n.into()), Tag(n));
        give(Order::AddPeer(peer, address(n), Arc::default()));
        give(Order::Copies(peer, Copies::Sent));
        give(Order::Neighbour(address(n), Some(peer)));
        give(Order::Admit(Admitted { id, tag }));
        orders.send(WorkerCommand::InboundCreated(id, tag)).unwrap();
        while worker.step(now) == Step::Busy {}
        if traffic == Traffic::BroadcastToDeadPeers {
            continue;
        }
        let [sending, receiving] =
            if traffic == Traffic::Encrypted { ciphers() } else { [None, None] };
        let (connection, ring) = (ConnId::outbound(n.into()), keeper.open(tag, 128).unwrap());
        let authenticated = Authenticated {
            flight: b"last".into(),
            ciphers: receiving,
            peer,
            traffic: Arc::default(),
            stream: Some(StreamId { node: n.into(), stream: 1, queue: 0 }),
            messages: Arc::default(),
            certified: (traffic == Traffic::Certified).then(|| [address(n), SOURCE.into()].into()),
        };
        let flight = b"first".into();
        let opened = OpenedRing {
            ring,
            ciphers: sending,
            rank: 0,
            timeout: std::time::Duration::from_secs(5),
            counters: Arc::default(),
        };
        for order in [
            Order::StartHandshake(NewRing { connection, ring, tag, peer: Some(peer), flight }),
            Order::Answer(id, tag, Answer::Open(Box::new(authenticated))),
            Order::Connected(peer, Box::new(opened)),
        ] {
            give(order);
            while worker.step(now) == Step::Busy {}
        }
    }
    move |packets| {
        // A lane that has reached its quota leaves packets unread until its reply comes.
        tally.unread.set(tally.unread.get() + packets);
        worker.step(now);
        tally.written.get()
    }
}
