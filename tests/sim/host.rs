//! One host: the shipped control logic and workers, each of which runs only when it was woken.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Wake;
use std::time::{Duration, Instant};

use ibtun::control::{Config, Link, Membership, Notice, Outgoing, PathState, PeerError};
use ibtun::daemon::engine::{Engine, Workers};
use ibtun::packet::routing::{Route, Routes, Way};
use ibtun::rail::Rail;
use ibtun::rail::{Connector, PortState, Site};
use ibtun::rail::{Fault, OwnLimits, Sizes};
use ibtun::wire::{Encryption, IDLE_CREDITS, Key};
use ibtun::worker::{
    Device, DeviceError, Forwarding, Loss, Next, Order, SendBuffers, Tuning, Worker,
};

use crate::net::{Notification, QueueState, net};
use crate::packets::{icmp_code, inner_address, is_too_big};
use crate::provider::{SimOpener, SimReaper};
use crate::queue::SimQueue;
use crate::topology::{HOSTS, RAILS, endpoint, port_at, rail_of};

#[derive(Default)]
pub struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub struct Control {
    host: usize,
    pub link: Link,
    pub engine: Engine<SimQueue>,
    woken: Arc<Flag>,
    due: Option<Instant>,
    epoch: Instant,
}

impl Control {
    pub fn set_up(&mut self, is_up: bool) {
        self.engine.set_up(&mut self.link, is_up, self.epoch + net(|net| net.now));
        self.turn();
    }

    /// Says how a port stands, or takes its rail out of the settings.
    pub fn set_rail(&mut self, port: usize, state: Option<PortState>) {
        let site = state.map(|state| Site { port: state, ..net(|net| net.topology.site(port)) });
        self.engine.change_rail(rail_of(port), |rail| rail.set_site(site));
        self.turn();
    }

    pub fn configure(&self, tuning: &Tuning) {
        self.engine.workers().order_all(|| Order::Configure(tuning.clone()));
        net(|net| net.hosts[self.host].mtu = Some(tuning.mtu));
    }

    pub fn turn(&mut self) {
        let now = self.epoch + net(|net| net.now);
        self.woken.0.store(false, Relaxed);
        for (from, at, bytes) in net(|net| std::mem::take(&mut net.hosts[self.host].datagrams)) {
            self.link.datagram(from, at, &bytes, now);
        }
        self.engine.turn(&mut self.link, now).expect("no alarm");
        while let Some(Outgoing { from, to, bytes }) = self.link.outgoing() {
            net(|net| net.post(port_at(from).unwrap(), to, &bytes));
        }
        while let Some(notice) = self.link.notice() {
            net(|net| net.note(format_args!("host {} tells {notice:?}", self.host)));
            let Notice::Path(_, path) = notice else { continue };
            let what = match path.cause.as_deref() {
                Some("silent") => "silent",
                Some("rail_down") => "rail_down",
                Some("peer_rail_down") => "peer_rail_down",
                None if path.state == PathState::Idle => "back on a path",
                _ => continue,
            };
            net(|net| net.meet(what, 1));
        }
        self.due = self.engine.deadline(&self.link, now);
    }
}

/// A TUN queue. As it is used inside the guard, it is where the control thread cuts in.
struct Tun {
    host: usize,
    index: usize,
    control: Rc<OnceCell<Rc<RefCell<Control>>>>,
}

impl Tun {
    fn perhaps_cut_in(&self) {
        if !net(|net| net.fault("turn inside a guard", 0.02)) {
            return;
        }
        let mut control = self.control.get().unwrap().borrow_mut();
        if let Some(peer) = net(|net| net.random.bool().then(|| net.random.usize(..HOSTS))) {
            let now = control.epoch + net(|net| net.now);
            control.link.reset_peer(endpoint(peer), now);
        }
        if net(|net| net.fault("rail stops inside a guard", 0.01)) {
            let port = net(|net| net.random.usize(net.topology.ports(self.host)));
            control.engine.change_rail(rail_of(port), Rail::restart);
        }
        control.turn();
    }
}

impl Device for Tun {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, DeviceError> {
        self.perhaps_cut_in();
        net(|net| {
            let packet = net.hosts[self.host].tuns[self.index].pop_front();
            let packet = packet.ok_or(DeviceError::Empty)?;
            net.assert_unused(buffer.as_ptr() as u64);
            buffer[..packet.len()].copy_from_slice(&packet);
            Ok(packet.len())
        })
    }

    fn write(&mut self, packet: &[u8]) -> Result<(), DeviceError> {
        if let Some(code) = icmp_code(packet) {
            net(|net| net.meet(if code == 4 { "icmp too big" } else { "icmp unreachable" }, 1));
            return Ok(());
        }
        self.perhaps_cut_in();
        net(|net| {
            if net.fault("tun write fails", 0.02) {
                return Err(if net.random.bool() {
                    DeviceError::Down
                } else {
                    DeviceError::Failed
                });
            }
            let mtu = net.hosts[self.host].mtu.unwrap_or(u16::MAX);
            assert!(!is_too_big(packet, mtu), "a packet above the MTU was delivered");
            net.flows.deliver(self.host, packet);
            Ok(())
        })
    }
}

struct WorkerThread {
    worker: Worker<SimQueue, Tun>,
    woken: Arc<Flag>,
    next: Next,
    /// It does not run before this, while the other threads and the device go on.
    preempted_until: Instant,
}

struct RailThread {
    connector: Connector<SimOpener>,
    woken: Arc<Flag>,
    due: Option<Instant>,
}

/// One of a host's threads.
#[derive(Clone, Copy, Debug, Hash)]
pub enum Thread {
    Control,
    Rail(usize),
    Worker(usize),
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub config: Config,
    pub sizes: Sizes,
    pub max_rings: u16,
    pub custom: Custom,
}

/// How the hosts of one run know each other.
#[derive(Clone, Copy)]
pub struct Custom {
    pub discover: bool,
    pub seeded: bool,
    pub keyed: bool,
    pub encryption: Encryption,
}

impl Custom {
    /// Every host has two keys, if any, and proves either.
    pub fn membership(self, first_key: u8) -> Membership {
        let keys = [first_key, 1 - first_key].map(|n| Key::new(&[n]));
        Membership {
            discover: self.discover,
            seeds: self.seeded.then(|| endpoint(0)).into_iter().collect(),
            allow: self.discover.then(|| "198.18.0.0/16".parse().unwrap()).into_iter().collect(),
            keys: if self.keyed { keys.into_iter().map(Some).collect() } else { Vec::new() },
            encryption: self.encryption,
        }
    }

    /// Lists every other host, unless they are to be discovered.
    pub fn introduce(self, host: usize, link: &mut Link, now: Instant) {
        for other in (0..HOSTS).filter(|&other| other != host && !self.discover) {
            link.set_neighbour(inner_address(other), Some(endpoint(other).into()), now).unwrap();
        }
    }
}

pub struct Host {
    pub index: usize,
    pub shape: Shape,
    pub control: Rc<RefCell<Control>>,
    workers: Vec<WorkerThread>,
    rails: Vec<RailThread>,
    /// None of its threads runs before this.
    pub frozen_until: Instant,
}

impl Host {
    /// Starts it with nothing of an earlier life.
    pub fn boot(index: usize, shape: Shape, epoch: Instant) -> Self {
        let (now, seed) = net(|net| (epoch + net.now, net.random.u128(..)));
        let (woken, mut link) = (Arc::<Flag>::default(), Link::new(shape.config, seed));
        let own =
            Route { prefix: inner_address(index).into(), policy: None, metric: 0, way: Way::Local };
        link.set_routes(Arc::new(Routes::new(vec![own])), now);
        link.set_membership(shape.custom.membership(0), now);
        shape.custom.introduce(index, &mut link, now);

        let mut handles = Workers::new(shape.max_rings, Arc::clone(&woken).into());
        let (slot, mut workers) = (Rc::new(OnceCell::new()), Vec::new());
        for queue in 0..shape.config.queues.into() {
            let credits = shape.sizes.completions(SendBuffers::count(shape.config.txring));
            net(|net| {
                net.hosts[index].tuns.push(VecDeque::new());
                for port in net.topology.ports(index) {
                    net.ports[port].queues.push(QueueState { credits, ..QueueState::default() });
                }
            });
            let tun = Tun { host: index, index: queue, control: Rc::clone(&slot) };
            let (buffers, woken) =
                (SendBuffers::new(shape.config.txring).unwrap(), Arc::<Flag>::default());
            let worker =
                handles.add((tun, Forwarding::new(None)), buffers, Arc::clone(&woken).into());
            workers.push(WorkerThread { worker, woken, next: Next::Round, preempted_until: now });
        }
        let (mut engine, mut rails) = (Engine::new(handles, Arc::clone(&woken).into()), Vec::new());
        for port in net(|net| net.topology.ports(index)) {
            let opener = SimOpener { port, queues: workers.len(), sizes: shape.sizes };
            let woken = Arc::<Flag>::default();
            let parts = (opener, Box::new(SimReaper(port)) as _, Arc::clone(&woken).into());
            let Ok(connector) = engine.add_rail(parts, Ok::<_, std::convert::Infallible>);
            rails.push(RailThread { connector, woken, due: None });
            engine.change_rail(rail_of(port), |rail| {
                rail.set_site(Some(net(|net| net.topology.site(port))));
            });
        }
        let control = Control { host: index, link, engine, woken, due: None, epoch };
        let control = Rc::clone(slot.get_or_init(|| Rc::new(RefCell::new(control))));
        control.borrow_mut().set_up(true);
        let mut host = Self { index, shape, control, workers, rails, frozen_until: now };
        // A link is ready only once its rails run.
        for rail in 0..host.rails.len() {
            host.run(Thread::Rail(rail), now);
        }
        host.run(Thread::Control, now);
        host
    }

    pub fn ports(&self) -> Range<usize> {
        self.index * RAILS..self.index * RAILS + self.rails.len()
    }

    /// When each thread can next run, if nothing else happens.
    pub fn ready(&self, now: Instant, mut each: impl FnMut(Thread, Instant)) {
        let mut offer = |thread, woken: bool, due: Option<Instant>| {
            if let Some(at) = woken.then_some(now).or(due) {
                each(thread, at.max(self.frozen_until));
            }
        };
        net(|net| {
            let (control, state) = (self.control.borrow(), &net.hosts[self.index]);
            let woken = control.woken.0.load(Relaxed) || !state.datagrams.is_empty();
            offer(Thread::Control, woken, control.due);
            let ports = &net.ports[self.ports()];
            for (index, (rail, port)) in self.rails.iter().zip(ports).enumerate() {
                let has_event =
                    rail.connector.watched_fabric().is_some() && !port.events.is_empty();
                offer(Thread::Rail(index), rail.woken.0.load(Relaxed) || has_event, rail.due);
            }
            for (index, (thread, tun)) in self.workers.iter().zip(&state.tuns).enumerate() {
                if now < thread.preempted_until {
                    offer(Thread::Worker(index), false, Some(thread.preempted_until));
                    continue;
                }
                let Next::Sleep(sleep) = thread.next else {
                    offer(Thread::Worker(index), true, None);
                    continue;
                };
                // A socket that has room says so without being armed.
                let is_readable = |queue: &QueueState| {
                    !queue.is_given_up
                        && (queue.notification == Notification::Readable
                            || !queue.untaken.is_empty())
                };
                let mut queues = ports.iter().map(|port| &port.queues[index]);
                let woken = thread.woken.0.load(Relaxed)
                    || queues.clone().any(is_readable)
                    || (sleep.on_packet && !tun.is_empty());
                let is_missed =
                    !woken && queues.any(|it| !it.is_broken && it.genuine().next().is_some());
                assert!(!is_missed, "a wake-up was lost: a worker sleeps on a completion");
                offer(Thread::Worker(index), woken, sleep.until);
            }
        });
    }

    pub fn run(&mut self, thread: Thread, now: Instant) {
        match thread {
            Thread::Control => self.control.borrow_mut().turn(),
            Thread::Rail(index) => {
                let rail = &mut self.rails[index];
                rail.woken.0.store(false, Relaxed);
                assert!(rail.connector.turn(now));
                rail.due = rail.connector.deadline(now);
            }
            Thread::Worker(index) if net(|net| net.fault("worker is preempted", 0.05)) => {
                let delay = Duration::from_micros(1 << net(|net| net.random.u32(8..15)));
                self.workers[index].preempted_until = now + delay;
            }
            Thread::Worker(index) => {
                let (ports, thread) = (self.ports(), &mut self.workers[index]);
                if let Next::Sleep(_) = thread.next {
                    thread.woken.0.store(false, Relaxed);
                    for port in ports {
                        if net(|net| net.ports[port].queues[index].notification)
                            == Notification::Readable
                        {
                            thread.worker.acknowledge(rail_of(port));
                        }
                    }
                }
                thread.next = thread.worker.advance(now);
                match thread.next {
                    Next::Yield => net(|net| net.meet("busy poll", 1)),
                    Next::Stop => panic!("a worker has stopped"),
                    Next::Round | Next::Sleep(_) => {}
                }
            }
        }
    }

    /// Notes the defences that have acted, for the test that all of them do.
    pub fn tally_faults(&self) {
        for peer in self.control.borrow().link.peers() {
            if let Some((fault @ (PeerError::Stalled | PeerError::Fabric(Fault::Limit)), _)) =
                &peer.last_error
            {
                net(|net| net.meet(fault.code(), 1));
            }
        }
    }

    /// Adds its counters to what the run has met.
    pub fn tally_counters(&self) {
        net(|net| {
            net.meet("connections_full", self.control.borrow().link.refusals().connections_full);
            for (ledger, counters) in self.control.borrow().engine.workers().books() {
                net.meet("dead_ring", ledger.dead_ring);
                net.meet("old_generation", ledger.old_generation);
                net.meet("invalid", ledger.invalid);
                net.meet("failed", ledger.failed);
                net.meet("reclaimed", ledger.reclaimed);
                net.meet("rebuilds", counters.rx_rebuilds.get());
                net.meet("replayed", counters.replayed.get());
                net.meet("repeated", counters.repeated.get());
                for &(loss, name) in Loss::ALL {
                    net.meet(name, counters.dropped(loss));
                }
            }
        });
    }

    pub fn check_closed(&self) {
        let Control { link, engine, .. } = &*self.control.borrow();
        assert_eq!((link.connections(), engine.closing()), ((0, 0), 0));
    }

    /// Invariants 1 and 5, some time after its link went down. Its rails may run or be stopped.
    pub fn check_at_rest(&self, now: Instant, rails_run: bool) {
        self.ready(now, |thread, _| panic!("thread {thread:?} is not at rest"));
        self.check_closed();
        let engine = &self.control.borrow().engine;
        assert!(engine.rails().all(|(_, rail)| if rails_run {
            rail.is_running()
        } else {
            rail.is_stopped()
        }));
        let sends = u64::from(SendBuffers::count(self.shape.config.txring));
        let of_rail = |count: u16| if rails_run { u64::from(count) } else { 0 };
        let Sizes { messages, own, .. } = self.shape.sizes;
        let spare = own.map_or(0, |_| of_rail(messages));
        let receives = of_rail(messages) - spare;
        net(|net| {
            let is_left = net.qps.values().any(|qp| self.ports().contains(&qp.port));
            assert!(!is_left, "invariant 5: a QP was never destroyed");
            for (queue, (ledger, counters)) in engine.workers().books().enumerate() {
                let unread = net.hosts[self.index].tuns[queue].len();
                assert_eq!((ledger.in_flight, counters.waiting.get(), unread), (0, 0, 0));
                assert_eq!(counters.tx_free.get(), sends, "the pool is not full at rest");
                for port in self.ports() {
                    let (state, counters) = (&net.ports[port], counters.rail(rail_of(port)));
                    assert_eq!(
                        state.has_receive_buffers(),
                        rails_run,
                        "receive buffers go with the rail"
                    );
                    // Only a later message shows a buffer to be lost, and a rail may get none.
                    let is_used = net.topology.rails == [1; HOSTS];
                    let least = if is_used { receives } else { receives.min(1) };
                    let is_full = counters.rx_posted.get() == receives
                        && (least..=receives).contains(&(state.queues[queue].srq.len() as u64));
                    assert!(is_full, "the receive queue is not full at rest");
                    let free = [counters.rx_spare.get(), counters.replies_free.get()];
                    let all = [spare, of_rail(self.shape.sizes.replies())];
                    assert_eq!(free, all, "a buffer that was lent has not come back");
                }
            }
        });
    }

    /// Invariants 1, 3, 4 and 8. The network checks the others as it goes.
    pub fn check(&self) {
        let control = self.control.borrow();
        let sends = u64::from(SendBuffers::count(self.shape.config.txring));
        let in_use = net(|net| net.send_credits_in_use(self.index));
        for (queue, (ledger, counters)) in control.engine.workers().books().enumerate() {
            assert!(
                ledger.balances() && ledger.in_flight < sends,
                "the books are wrong: {ledger:?}"
            );
            // The worker may send every free buffer at once, and all of them may then complete.
            let ghosts: u64 = net(|net| {
                assert!(
                    counters.tx_free.get() + in_use[queue] <= sends,
                    "a completion queue could overrun"
                );
                self.ports().map(|port| net.ports[port].queues[queue].ghosts_polled).sum()
            });
            let stale = ledger.dead_ring + ledger.old_generation + ledger.invalid;
            assert!(stale >= ghosts, "a completion that no request stands behind was believed");
            assert!(counters.waiting.get() <= (HOSTS as u64 - 1) * (1 << 20) + (4 << 20));
        }
        let (outbound, inbound) = control.link.connections();
        // Each path may be under test, and in an inquiry too.
        let pings = net(|net| if net.topology.rails == [1; HOSTS] { 0 } else { 2 * RAILS * RAILS });
        assert!(
            outbound <= (HOSTS - 1) * (5 * self.workers.len() + pings)
                && inbound <= 256 * self.rails.len()
        );
    }
}

pub fn shape(index: usize, random: &mut fastrand::Rng, custom: Custom, roomy: bool) -> Shape {
    let config = Config {
        local: endpoint(index),
        mode: ibtun::packet::Mode::Ip,
        queues: random.choice([1, 1, 2, 2, 3]).unwrap(),
        txring: 2 << random.u32(..4),
        mtu: 65520,
        network_id: 0,
        tos: 0,
        peer_timeout: Duration::from_secs(3),
        timeout_after_stall: Duration::from_secs(3),
    };
    let is_own = random.bool();
    if roomy {
        // So that a few packets in quick succession cannot fill a ring or a receive queue.
        let config = Config { txring: config.txring.max(8), ..config };
        let own = is_own.then_some(OwnLimits { connections: 32, surplus: 16, window: 16 });
        return Shape { config, sizes: sizes(64, 32, own), max_rings: 64, custom };
    }
    let own = is_own.then(|| OwnLimits {
        connections: random.u16(8..12),
        surplus: random.u16(..12),
        window: 2 << random.u32(..4),
    });
    let sizes = sizes(2 << random.u32(..4), random.u16(2..6), own);
    Shape { config, sizes, max_rings: random.u16(4..12), custom }
}

fn sizes(rxring: u16, replies: u16, own: Option<OwnLimits>) -> Sizes {
    let messages = own.map_or(rxring, |own| own.connections * IDLE_CREDITS + own.surplus);
    Sizes { messages, awaited_replies: 2 * replies, sent_replies: replies, own }
}
