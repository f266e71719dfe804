//! One simulated host: the product's control logic, rails and workers. Each thread runs only when
//! it has been woken or its deadline has come.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Wake;
use std::time::{Duration, Instant};

use ibtun::control::{Config, ConnectionCounts, Link, Notice, Outgoing, PathState, PeerError};
use ibtun::daemon::engine::{Engine, Workers};
use ibtun::packet::Mode;
use ibtun::packet::routing::{Route, RouteTarget, Routes};
use ibtun::rail::Rail;
use ibtun::rail::{BufferCounts, Fault, OwnLimits};
use ibtun::rail::{PortState, RailConfig, RailThread};
use ibtun::wire::IDLE_CREDITS;
use ibtun::worker::{
    Device, DeviceError, Fdb, Forwarding, Loss, Next, Order, SendBuffers, Tuning, Worker,
};

use crate::admission::{AdmissionSetup, wall_clock};
use crate::net::{Notification, QueueState, net};
use crate::packets::inner_address;
use crate::provider::{SimOpener, SimReaper};
use crate::queue::SimQueue;
use crate::topology::{HOSTS, RAILS, endpoint, port_at, rail_of};

#[derive(Default)]
pub struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub struct Control {
    host: usize,
    pub link: Link,
    pub engine: Engine<SimQueue>,
    woken: Arc<WakeFlag>,
    due: Option<Instant>,
    epoch: Instant,
}

impl Control {
    pub fn set_up(&mut self, is_up: bool) {
        self.engine.set_up(&mut self.link, is_up, self.epoch + net(|net| net.now));
        self.turn();
    }

    /// Sets the state of a port. `None` removes its rail from the settings.
    pub fn set_rail(&mut self, port: usize, state: Option<PortState>) {
        let site =
            state.map(|state| RailConfig { port: state, ..net(|net| net.topology.site(port)) });
        self.engine.change_rail(rail_of(port), |rail| rail.set_config(site));
        self.turn();
    }

    pub fn configure(&self, tuning: &Tuning) {
        self.engine.workers().order_all(|| Order::Configure(tuning.clone()));
        net(|net| net.hosts[self.host].mtu = Some(tuning.mtu));
    }

    pub fn turn(&mut self) {
        let now = self.epoch + net(|net| net.now);
        self.woken.0.store(false, Relaxed);
        self.link.set_wall_clock(wall_clock(now - self.epoch), now);
        for (from, at, bytes) in net(|net| std::mem::take(&mut net.hosts[self.host].datagrams)) {
            self.link.handle_datagram(from, at, &bytes, now);
        }
        self.engine.turn(&mut self.link, now).expect("no alarm");
        while let Some(Outgoing { from, to, bytes }) = self.link.next_datagram() {
            net(|net| net.post(port_at(from).unwrap(), to, &bytes));
        }
        while let Some(notice) = self.link.next_notice() {
            net(|net| net.trace(format_args!("host {} notifies {notice:?}", self.host)));
            let Notice::Path(_, path) = notice else { continue };
            let what = match path.cause.as_deref() {
                Some("silent") => "silent",
                Some("rail_down") => "rail_down",
                Some("peer_rail_down") => "peer_rail_down",
                None if path.state == PathState::Idle => "back on a path",
                _ => continue,
            };
            net(|net| net.count_event(what, 1));
        }
        self.due = self.engine.deadline(&self.link, now);
    }
}

/// A TUN queue. The worker uses it inside its guard, so this is where the simulator lets the
/// control thread interrupt a worker.
struct Tun {
    host: usize,
    index: usize,
    control: Rc<OnceCell<Rc<RefCell<Control>>>>,
}

impl Tun {
    fn maybe_run_control_thread(&self) {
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
        self.maybe_run_control_thread();
        net(|net| {
            let packet = net.hosts[self.host].tuns[self.index].pop_front();
            let packet = packet.ok_or(DeviceError::Empty)?;
            net.assert_unused(buffer.as_ptr() as u64);
            buffer[..packet.len()].copy_from_slice(&packet);
            Ok(packet.len())
        })
    }

    fn write(&mut self, packet: &[u8]) -> Result<(), DeviceError> {
        if let Some(code) = net(|net| net.flows.icmp_code(packet)) {
            net(|net| {
                net.count_event(if code == 4 { "icmp too big" } else { "icmp unreachable" }, 1);
            });
            return Ok(());
        }
        self.maybe_run_control_thread();
        net(|net| {
            if net.fault("tun write fails", 0.02) {
                return Err(if net.random.bool() {
                    DeviceError::Down
                } else {
                    DeviceError::Failed
                });
            }
            let mtu = net.hosts[self.host].mtu.unwrap_or(u16::MAX);
            assert!(!net.flows.is_too_big(packet, mtu), "a packet above the MTU was delivered");
            net.flows.deliver(self.host, packet);
            Ok(())
        })
    }
}

struct WorkerThread {
    worker: Worker<SimQueue, Tun>,
    woken: Arc<WakeFlag>,
    next: Next,
    /// The worker does not run before this time, while the other threads and the device continue.
    preempted_until: Instant,
}

struct SimRailThread {
    connector: RailThread<SimOpener>,
    woken: Arc<WakeFlag>,
    due: Option<Instant>,
}

/// One of a host's threads.
#[derive(Clone, Copy, Debug, Hash)]
pub enum Thread {
    Control,
    Rail(usize),
    Worker(usize),
}

/// The settings and sizes of one host.
#[derive(Clone, Copy)]
pub struct HostSetup {
    pub config: Config,
    pub sizes: BufferCounts,
    pub max_rings: u16,
    pub admission: AdmissionSetup,
}

pub struct Host {
    pub index: usize,
    pub setup: HostSetup,
    pub control: Rc<RefCell<Control>>,
    workers: Vec<WorkerThread>,
    rails: Vec<SimRailThread>,
    /// None of the host's threads runs before this time.
    pub frozen_until: Instant,
}

impl Host {
    /// Starts a host with no state from an earlier boot.
    pub fn boot(index: usize, setup: HostSetup, epoch: Instant) -> Self {
        let (now, seed) = net(|net| (epoch + net.now, net.random.u128(..)));
        let (woken, mut link) = (Arc::<WakeFlag>::default(), Link::new(setup.config, seed, now));
        let own = Route {
            prefix: inner_address(index).into(),
            policy: None,
            metric: 0,
            way: RouteTarget::Local,
        };
        link.set_routes(Arc::new(Routes::new(vec![own])), now);
        link.set_wall_clock(wall_clock(now - epoch), now);
        link.set_membership(setup.admission.membership(index, 0), now);
        setup.admission.list_neighbours(index, &mut link, now);

        let mut handles = Workers::new(setup.max_rings, Arc::clone(&woken).into());
        let (slot, mut workers) = (Rc::new(OnceCell::new()), Vec::new());
        let fdb = (setup.config.mode == Mode::Ethernet).then(|| Arc::new(Fdb::new(1, now)));
        for queue in 0..setup.config.queues.into() {
            let credits = setup.sizes.completions(SendBuffers::count(setup.config.txring));
            net(|net| {
                net.hosts[index].tuns.push(VecDeque::new());
                for port in net.topology.ports(index) {
                    net.ports[port].queues.push(QueueState { credits, ..QueueState::default() });
                }
            });
            let tun = Tun { host: index, index: queue, control: Rc::clone(&slot) };
            let (buffers, woken) =
                (SendBuffers::new(setup.config.txring).unwrap(), Arc::<WakeFlag>::default());
            let worker = handles.add(
                (tun, Forwarding::new(fdb.clone())),
                buffers,
                Arc::clone(&woken).into(),
            );
            workers.push(WorkerThread { worker, woken, next: Next::Round, preempted_until: now });
        }
        let (mut engine, mut rails) = (Engine::new(handles, Arc::clone(&woken).into()), Vec::new());
        for port in net(|net| net.topology.ports(index)) {
            let opener = SimOpener { port, queues: workers.len(), sizes: setup.sizes };
            let woken = Arc::<WakeFlag>::default();
            let parts = (opener, Box::new(SimReaper(port)) as _, Arc::clone(&woken).into());
            let Ok(connector) = engine.add_rail(parts, Ok::<_, std::convert::Infallible>);
            rails.push(SimRailThread { connector, woken, due: None });
            engine.change_rail(rail_of(port), |rail| {
                rail.set_config(Some(net(|net| net.topology.site(port))));
            });
        }
        let control = Control { host: index, link, engine, woken, due: None, epoch };
        let control = Rc::clone(slot.get_or_init(|| Rc::new(RefCell::new(control))));
        control.borrow_mut().set_up(true);
        let mut host = Self { index, setup, control, workers, rails, frozen_until: now };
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

    /// Reports when each thread can next run, if nothing else happens.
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
                // A socket reports that it is writable without being armed.
                let is_readable = |queue: &QueueState| {
                    !queue.is_abandoned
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
                    Next::Yield => net(|net| net.count_event("busy poll", 1)),
                    Next::Stop => panic!("a worker has stopped"),
                    Next::Round | Next::Sleep(_) => {}
                }
            }
        }
    }

    /// Records which defences have acted, for the test that checks that every defence is exercised.
    pub fn tally_faults(&self) {
        for peer in self.control.borrow().link.peers() {
            if let Some(fault @ (PeerError::Stalled | PeerError::Fabric(Fault::Limit))) =
                peer.last_error.as_ref().map(|last| &last.error)
            {
                net(|net| net.count_event(fault.code(), 1));
            }
        }
    }

    /// Adds the host's counters to the run's coverage.
    pub fn tally_counters(&self) {
        net(|net| {
            for (ledger, counters) in self.control.borrow().engine.workers().accounting() {
                net.count_event("dead_ring", ledger.dead_ring);
                net.count_event("old_generation", ledger.old_generation);
                net.count_event("invalid", ledger.invalid);
                net.count_event("failed", ledger.failed);
                net.count_event("reclaimed", ledger.reclaimed);
                net.count_event("rebuilds", counters.rx_rebuilds.get());
                net.count_event("replayed", counters.replayed.get());
                net.count_event("missed", counters.missed.get());
                net.count_event("repeated", counters.repeated.get());
                for &(loss, name) in Loss::ALL {
                    net.count_event(name, counters.dropped(loss));
                }
            }
        });
    }

    pub fn check_closed(&self) {
        let Control { link, engine, .. } = &*self.control.borrow();
        assert_eq!((link.connections().total(), engine.closing()), (0, 0));
    }

    /// Checks invariants 1 and 5, some time after the link went down. `rails_run` says whether the
    /// rails should be running or stopped.
    pub fn check_at_rest(&self, now: Instant, rails_run: bool) {
        self.ready(now, |thread, _| panic!("thread {thread:?} is not at rest"));
        self.check_closed();
        let engine = &self.control.borrow().engine;
        assert!(engine.rails().all(|(_, rail)| if rails_run {
            rail.is_running()
        } else {
            rail.is_stopped()
        }));
        let sends = u64::from(SendBuffers::count(self.setup.config.txring));
        let of_rail = |count: u16| if rails_run { u64::from(count) } else { 0 };
        let BufferCounts { messages, own, .. } = self.setup.sizes;
        let spare = own.map_or(0, |_| of_rail(messages));
        let receives = of_rail(messages) - spare;
        net(|net| {
            let is_left = net.qps.values().any(|qp| self.ports().contains(&qp.port));
            assert!(!is_left, "invariant 5: a QP was never destroyed");
            for (queue, (ledger, counters)) in engine.workers().accounting().enumerate() {
                let unread = net.hosts[self.index].tuns[queue].len();
                let waiting = counters.waiting.get() + counters.early_bytes.get();
                assert_eq!((ledger.in_flight, waiting, unread), (0, 0, 0));
                assert_eq!(counters.tx_free.get(), sends, "the pool is not full at rest");
                for port in self.ports() {
                    let (state, counters) = (&net.ports[port], counters.rail(rail_of(port)));
                    assert_eq!(
                        state.has_receive_buffers(),
                        rails_run,
                        "receive buffers go with the rail"
                    );
                    // Only a later message reveals a lost buffer, and a queue may get none.
                    let least =
                        receives.saturating_sub(state.queues[queue].unrevealed.len() as u64);
                    let (posted, left) = (counters.rx_posted.get(), state.queues[queue].srq.len());
                    assert!(
                        posted == receives && (least..=receives).contains(&(left as u64)),
                        "the receive queue is not full at rest: queue {queue} of port {port} has {left} of {receives}"
                    );
                    let free = [counters.rx_spare.get(), counters.replies_free.get()];
                    let all = [spare, of_rail(self.setup.sizes.replies())];
                    assert_eq!(free, all, "a buffer that was lent has not come back");
                }
            }
        });
    }

    /// Checks invariants 1, 3, 4, 8 and 13. The network checks the others as it runs.
    pub fn check(&self) {
        let control = self.control.borrow();
        let sends = u64::from(SendBuffers::count(self.setup.config.txring));
        let in_use = net(|net| net.send_credits_in_use(self.index));
        for (queue, (ledger, counters)) in control.engine.workers().accounting().enumerate() {
            assert!(
                ledger.balances() && ledger.in_flight < sends,
                "the slot accounting is wrong: {ledger:?}"
            );
            // The worker may send every free buffer at once, and all of them may then complete.
            let spurious: u64 = net(|net| {
                assert!(
                    counters.tx_free.get() + in_use[queue] <= sends,
                    "a completion queue could overrun"
                );
                self.ports().map(|port| net.ports[port].queues[queue].spurious_polled).sum()
            });
            net(|net| net.count_event("early", (counters.early_bytes.get() > 0).into()));
            let stale = ledger.dead_ring + ledger.old_generation + ledger.invalid;
            assert!(stale >= spurious, "a spurious completion was treated as genuine");
            assert!(counters.waiting.get() <= (HOSTS as u64 - 1) * (1 << 20) + (4 << 20));
        }
        let ConnectionCounts { outbound, inbound } = control.link.connections();
        for peer in control.link.peers() {
            let mut paths = BTreeSet::new();
            assert!(
                peer.connection_paths().all(|it| paths.insert(it)),
                "a lane has two connections on one path"
            );
        }
        // Each path may have two pings at once: a test of the failed path, and an announcement.
        let pings = net(|net| if net.topology.rails == [1; HOSTS] { 0 } else { 2 * RAILS * RAILS });
        assert!(
            outbound <= (HOSTS - 1) * ((4 + RAILS * RAILS) * self.workers.len() + pings)
                && inbound <= 256 * self.rails.len()
        );
    }
}

pub fn random_setup(
    index: usize,
    random: &mut fastrand::Rng,
    admission: AdmissionSetup,
    least_txring: Option<u16>,
) -> HostSetup {
    let config = Config {
        local: endpoint(index),
        mode: net(|net| net.flows.mode),
        queues: random.choice([1, 1, 2, 2, 3]).unwrap(),
        txring: 2 << random.u32(..4),
        mtu: 65520,
        network_id: 0,
        tos: 0,
        peer_timeout: Duration::from_secs(3),
        timeout_after_stall: Duration::from_secs(3),
    };
    let is_own = random.bool();
    if let Some(least_txring) = least_txring {
        // These sizes keep a few packets in quick succession from filling a ring or a receive
        // queue.
        let config = Config { txring: config.txring.max(least_txring), ..config };
        let own = is_own.then_some(OwnLimits { connections: 32, surplus: 16, window: 16 });
        return HostSetup { config, sizes: sizes(64, 32, own), max_rings: 64, admission };
    }
    let own = is_own.then(|| OwnLimits {
        connections: random.u16(8..12),
        surplus: random.u16(..12),
        window: 2 << random.u32(..4),
    });
    let sizes = sizes(2 << random.u32(..4), random.u16(2..6), own);
    HostSetup { config, sizes, max_rings: random.u16(4..12), admission }
}

fn sizes(rxring: u16, replies: u16, own: Option<OwnLimits>) -> BufferCounts {
    let messages = own.map_or(rxring, |own| own.connections * IDLE_CREDITS + own.surplus);
    BufferCounts { messages, awaited_replies: 2 * replies, sent_replies: replies, own }
}
