//! The shipped workers, rings and TUN devices over a fabric that costs nothing: the receiver is shown
//! the sender's own buffer. An adapter too moves bytes without the CPU, so this is the most that a core
//! could carry. It is no result on hardware.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Barrier, Mutex, MutexGuard};
use std::task::{Wake, Waker};

use ibtun::netdev::{Namespace, Tun, safe_to_merge};
use ibtun::packet::Mode;
use ibtun::pool::Buffer;
use ibtun::rail::PeerId;
use ibtun::rail::{
    Attachment, BATCH, BufferCounts, BufferRole, Completion, Completions, ConnId, Notify, Origin,
    Queue, RailBuffers, RailId, ReceiveMode, SharedBuffer,
};
use ibtun::ring::{self, Chain, RingId, WrId};
use ibtun::util::mailbox::{EventFd, mailbox};
use ibtun::wire::Tag;
use ibtun::worker::{
    Admitted, Answer, Authenticated, BusyPoll, Forwarding, NewRing, OpenedRing, Order, Report,
    SendBuffers, StreamId, Tuning, Worker, WorkerCommand,
};

const SLOTS: u16 = 128;
const PEER: PeerId = PeerId(0);
const TAG: Tag = Tag(0);
const ORIGIN: Origin = Origin(0);
/// The workers carry a handshake's flights without reading them.
const FLIGHT: [u8; 1] = [0];

/// What has come for one end.
#[derive(Default)]
struct Inbox {
    completions: VecDeque<Completion>,
    /// The other end's sends whose buffers this one has not given back, oldest first.
    shown: VecDeque<WrId>,
    awaited_replies: Vec<(RingId, Buffer)>,
    is_armed: bool,
}

struct End {
    inbox: Mutex<Inbox>,
    bell: Arc<EventFd>,
}

impl End {
    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap()
    }

    fn complete(&self, completions: impl IntoIterator<Item = Completion>) {
        let mut inbox = self.inbox();
        inbox.completions.extend(completions);
        if std::mem::take(&mut inbox.is_armed) {
            drop(inbox);
            self.bell.wake_by_ref();
        }
    }
}

struct Ideal {
    own: Arc<End>,
    other: Arc<End>,
}

impl Queue for Ideal {
    type Connection = ();
    type InboundHandle = ();

    fn origin((): &()) -> Origin {
        ORIGIN
    }

    fn post_send(&mut self, (): &mut (), chain: &Chain<'_, SharedBuffer>) -> io::Result<usize> {
        self.other.inbox().shown.extend(chain.iter().map(|send| send.wr_id));
        // SAFETY: the copy of the handle is forgotten in `post_receive`, and only then does the send
        // complete. Until that its ring leaves the bytes alone, as it would for a device.
        let show = |shared: &SharedBuffer| unsafe { std::ptr::read(shared.buffer().unwrap()) };
        self.other
            .complete(chain.iter().map(|send| Completion::Received(ORIGIN, show(send.buffer))));
        Ok(chain.len())
    }

    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        let last = self.own.inbox().shown.drain(..buffers.len()).next_back();
        buffers.drain(..).for_each(std::mem::forget);
        self.other.complete(last.map(|wr_id| Completion::Sent(wr_id, Ok(()))));
        Ok(())
    }

    fn await_reply(&mut self, (): &mut (), ring: RingId, buffer: Buffer) -> io::Result<()> {
        self.own.inbox().awaited_replies.push((ring, buffer));
        Ok(())
    }

    fn post_reply(&mut self, (): &(), tag: Tag, reply: Buffer) -> io::Result<()> {
        let (ring, mut copy) = self.other.inbox().awaited_replies.pop().unwrap();
        copy.set_len(0);
        copy.extend(&reply);
        let returned = |purpose, buffer| [Completion::Returned { purpose, buffer, is_ok: true }];
        self.other.complete(returned(BufferRole::AwaitedReply(ring), copy));
        self.own.complete(returned(BufferRole::SentReply(tag), reply));
        Ok(())
    }

    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        let completions = &mut self.own.inbox().completions;
        out.extend(completions.drain(..completions.len().min(BATCH)));
        Ok(completions.is_empty())
    }

    fn posted(&self) -> usize {
        0
    }
}

impl Notify for Ideal {
    fn arm(&mut self) -> io::Result<bool> {
        Ok(!std::mem::replace(&mut self.own.inbox().is_armed, true))
    }

    fn acknowledge(&mut self) {
        self.own.bell.clear();
    }
}

impl AsFd for Ideal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.own.bell.as_fd()
    }
}

/// Joins two namespaces by devices named `ideal`, which are to get these addresses.
pub fn start(namespaces: [&str; 2], addresses: [IpAddr; 2]) {
    let ends =
        [(); 2].map(|()| Arc::new(End { inbox: Mutex::default(), bell: EventFd::new().unwrap() }));
    let both_listen = Barrier::new(2);
    std::thread::scope(|scope| {
        for n in [0, 1] {
            let queue = Ideal { own: Arc::clone(&ends[n]), other: Arc::clone(&ends[1 - n]) };
            let both_listen = &both_listen;
            scope.spawn(move || start_worker(namespaces[n], queue, addresses[1 - n], both_listen));
        }
    });
}

/// Starts a worker, and plays its control thread until its connections in both directions are open.
fn start_worker(namespace: &str, queue: Ideal, neighbour: IpAddr, both_listen: &Barrier) {
    let create = || Tun::create("ideal", Mode::Ip, 1);
    let tun = Namespace::open(namespace).unwrap().within(create).unwrap();
    let offloads = tun.set_offloads(true).unwrap();
    let (bell, (keeper, driver)) = (EventFd::new().unwrap(), ring::table(1));
    let (mail, inbox) = mailbox(Waker::from(Arc::clone(&bell)));
    let (reports, reported) = mailbox(Waker::noop().clone());
    let (device, buffers) = (tun.queues()[0].clone(), SendBuffers::new(SLOTS).unwrap());
    std::thread::spawn(move || {
        Worker::new(0, (device, Forwarding::new(None)), buffers, driver, inbox, reports).run(&bell);
    });

    let rail_buffers = RailBuffers {
        messages: Vec::new(),
        ..RailBuffers::map(BufferCounts::new(ReceiveMode::Shared, 2)).unwrap().0
    };
    mail.send(WorkerCommand::Attach(
        RailId::default(),
        Box::new(Attachment { queue, rail_buffers }),
    ));
    let (merges, busy_poll) = (safe_to_merge(offloads), BusyPoll::default());
    let id = ConnId::inbound(0);
    for order in [
        Order::Configure(Tuning {
            offloads,
            merges,
            mtu: u16::MAX,
            busy_poll,
            underlay: Vec::new(),
            source_check: true,
        }),
        Order::AddPeer(PEER, [192, 0, 2, 1].into(), Arc::default()),
        Order::Neighbour(neighbour, Some(PEER)),
        Order::Admit(Admitted { id, tag: TAG }),
    ] {
        mail.send(WorkerCommand::Order(order));
    }
    mail.send(WorkerCommand::InboundCreated(id, ()));
    assert!(reported.iter().any(|(_, report)| matches!(report, Report::Ready(_))));
    both_listen.wait();

    let (connection, ring) = (ConnId::outbound(1), keeper.open((), SLOTS).unwrap());
    let new_ring = NewRing { connection, ring, tag: TAG, peer: Some(PEER), flight: FLIGHT.into() };
    mail.send(WorkerCommand::Order(Order::StartHandshake(new_ring)));
    let answers = reported.iter().filter_map(|(_, report)| match report {
        Report::Flight(from, _) if from == id => Some(Order::Answer(id, TAG, acceptance())),
        Report::Flight(..) => {
            let timeout = std::time::Duration::from_secs(5);
            let opened =
                OpenedRing { ring, ciphers: None, rank: 0, timeout, counters: Arc::default() };
            Some(Order::Connected(PEER, Box::new(opened)))
        }
        _ => None,
    });
    for order in answers.take(2) {
        mail.send(WorkerCommand::Order(order));
    }
}

/// The answer that opens an inbound connection from the other worker.
fn acceptance() -> Answer {
    Answer::Open(Box::new(Authenticated {
        flight: FLIGHT.into(),
        ciphers: None,
        peer: PEER,
        traffic: Arc::default(),
        stream: Some(StreamId { node: 1, stream: 1, queue: 0 }),
        messages: Arc::default(),
        certified: None,
    }))
}
