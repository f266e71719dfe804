//! Starts and joins the threads of an engine: one for each worker, and one for each rail.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::task::Wake;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use rustix::thread::{gettid, sched_setaffinity};

use super::{Engine, Workers};
use crate::netdev::TunQueue;
use crate::pool::Region;
use crate::rail::{
    AnyFabric, AnyQueue, FabricOpener, FabricParams, OpenError, OpenedFabric, RailConfig, RailId,
    RailPosition, RailThread, ReaperThreads, ReceiveChoice,
};
use crate::util::mailbox::{self, EventFd};
use crate::util::timers::earliest;
use crate::worker::{Cpus, Fdb, Forwarding, SendBuffers};

/// The most rings of one worker: one for each peer, and as many again that are being destroyed.
const MAX_RINGS: u16 = 16384;
/// How often to check whether an open RDMA device with no listening rail is being removed.
const DEVICE_CHECK: Duration = Duration::from_millis(500);

/// The settings that are fixed when an engine starts.
#[derive(Default)]
pub struct EngineSettings {
    /// The number of slots in a ring.
    pub txring: u16,
    /// The number of receive buffers of a worker.
    pub rxring: u16,
    /// The form of the receive queues.
    pub receive: ReceiveChoice,
    /// The most memory that one worker's buffers may take.
    pub max_bytes: u64,
    /// The CPUs for the workers. With `None`, they run near the RDMA device.
    pub cpus: Option<Cpus>,
    /// In Ethernet mode, the table of MAC addresses.
    pub fdb: Option<Arc<Fdb>>,
}

/// The threads of an engine. Dropping this joins them, so the engine must be dropped first.
pub struct EngineThreads {
    workers: Vec<JoinHandle<()>>,
    /// Each worker waits to start until its sender in this list is dropped.
    start_gates: Vec<mpsc::Sender<()>>,
    rails: Vec<RailThreadHandle>,
    context: Arc<RailContext>,
}

struct RailThreadHandle {
    thread: JoinHandle<EndedRail>,
    wakeup: Arc<EventFd>,
}

/// What a rail's thread returns when it ends: its state, with any connections that it still had.
/// They are destroyed when the thread is joined.
type EndedRail = Box<dyn Send>;

impl EngineThreads {
    /// Starts a worker for each queue of the device. `wakeup` becomes readable when the engine
    /// needs a turn. The workers wait for [`Self::release_workers`].
    pub fn start(
        layout: EngineSettings,
        queues: &[TunQueue],
        wakeup: &Arc<EventFd>,
    ) -> io::Result<(Self, Engine<AnyQueue>)> {
        // `threads` is declared before `workers`, so it is dropped after them. If this function
        // fails, the workers are therefore told to stop before they are joined.
        let mut threads = Self {
            workers: Vec::new(),
            start_gates: Vec::new(),
            rails: Vec::new(),
            context: Arc::default(),
        };
        let mut workers = Workers::new(MAX_RINGS, Arc::clone(wakeup).into());
        let (mut transmit, mut ids) = (Vec::new(), Vec::new());
        for (index, queue) in queues.iter().enumerate() {
            let (buffers, wakeup) = (SendBuffers::new(layout.txring)?, EventFd::new()?);
            transmit.push(buffers.region());
            let device = (queue.clone(), Forwarding::new(layout.fdb.clone()));
            let mut worker = workers.add(device, buffers, Arc::clone(&wakeup).into());
            let (id_sender, id) = mpsc::channel();
            let (gate, released) = mpsc::channel();
            threads.start_gates.push(gate);
            let work = move || {
                let _ = id_sender.send(gettid());
                let _ = released.recv();
                worker.run(&wakeup);
            };
            let thread = thread::Builder::new().name(format!("ibtun-queue{index}"));
            threads.workers.push(thread.spawn(work)?);
            ids.extend(id.recv());
        }
        threads.context = Arc::new(RailContext { layout, transmit, worker_ids: ids });
        threads.context.set_worker_affinity(None, RailPosition::WHOLE);
        Ok((threads, Engine::new(workers, Arc::clone(wakeup).into())))
    }

    /// Lets the workers run. Until then, packets wait in the device's queues.
    pub fn release_workers(&mut self) {
        self.start_gates.clear();
    }

    /// The workers' table of MAC addresses, in Ethernet mode.
    pub fn fdb(&self) -> Option<&Fdb> {
        self.context.layout.fdb.as_deref()
    }

    /// Adds a rail to the engine and starts its thread. Returns `None` if there is no room for
    /// another rail.
    pub fn add_rail(&mut self, engine: &mut Engine<AnyQueue>) -> io::Result<Option<RailId>> {
        let Some(rail) = engine.next_rail_id() else { return Ok(None) };
        let (opener, wakeup) =
            (HostOpener { rail, context: Arc::clone(&self.context) }, EventFd::new()?);
        let thread_wakeup = Arc::clone(&wakeup);
        let spawn = |rail_thread| {
            let thread = thread::Builder::new().name(format!("ibtun-rail{}", rail.number()));
            thread.spawn(move || Box::new(run_rail(rail_thread, &thread_wakeup)) as EndedRail)
        };
        let reaper = Box::new(ReaperThreads::default());
        let thread = engine.add_rail((opener, reaper, Arc::clone(&wakeup).into()), spawn)?;
        self.rails.push(RailThreadHandle { thread, wakeup });
        Ok(Some(rail))
    }
}

impl Drop for EngineThreads {
    fn drop(&mut self) {
        self.release_workers();
        // A thread that panicked has already printed its message.
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
        // The remaining connections are destroyed without a drain. That is safe only here, after
        // the workers have stopped polling.
        for RailThreadHandle { thread, wakeup } in self.rails.drain(..) {
            wakeup.wake();
            let _ = thread.join();
        }
    }
}

/// What all rails of an engine need in order to open their fabrics.
#[derive(Default)]
struct RailContext {
    layout: EngineSettings,
    /// The region of each worker's transmit buffers. The regions outlive the rails.
    transmit: Vec<Arc<Region>>,
    worker_ids: Vec<Pid>,
}

impl RailContext {
    /// Sets the CPU affinity of the workers that send on one rail while all rails are up. They run
    /// on the configured CPUs, or else near the rail's device.
    fn set_worker_affinity(
        &self,
        device: Option<&str>,
        RailPosition { rank, rails }: RailPosition,
    ) {
        let cpus = self.layout.cpus.clone().or_else(|| Cpus::near(device?));
        let Some(cpus) = cpus.as_ref().and_then(Cpus::usable) else { return };
        for &id in self.worker_ids.iter().skip(rank.into()).step_by(rails.max(1).into()) {
            // An error is harmless: a worker on another CPU is only slower.
            let _ = sched_setaffinity(Some(id), &cpus);
        }
    }
}

struct HostOpener {
    rail: RailId,
    context: Arc<RailContext>,
}

impl FabricOpener for HostOpener {
    type Fabric = AnyFabric;
    type Queue = AnyQueue;

    fn open(&mut self, site: &RailConfig) -> Result<OpenedFabric<AnyFabric, AnyQueue>, OpenError> {
        let EngineSettings { txring, rxring, receive, max_bytes, .. } = self.context.layout;
        let (transmit, sends) = (self.context.transmit.clone(), SendBuffers::count(txring));
        let (rail, rails) = (self.rail, site.share.rails);
        let plan =
            FabricParams { rail, rails, transmit, sends, txring, rxring, receive, max_bytes };
        let (fabric, queues) = AnyFabric::open(site.fabric, site.endpoint, &plan)?;
        let adapter = fabric.adapter().cloned();
        self.context.set_worker_affinity(adapter.as_ref().map(|it| it.device.as_str()), site.share);
        Ok(OpenedFabric { adapter, port_is_up: fabric.port_is_up(), queues, fabric })
    }
}

fn run_rail(mut rail_thread: RailThread<HostOpener>, wakeup: &EventFd) -> impl Send + use<> {
    let mut next_check = Instant::now();
    loop {
        wakeup.clear();
        if !rail_thread.turn(Instant::now()) {
            return rail_thread;
        }
        // The removal of a device hangs for as long as the device is open, and only a listener gets
        // an event for it. So devices without a listener are polled.
        let (now, must_check) = (Instant::now(), AnyFabric::has_unwatched_devices());
        if must_check && next_check <= now {
            next_check = now + DEVICE_CHECK;
            if !AnyFabric::close_removed_devices() {
                rail_thread.report_held_device();
            }
        }
        let descriptors = rail_thread.watched_fabric().map(AnyFabric::descriptors);
        let descriptors = descriptors.into_iter().flatten().chain([wakeup.as_fd()]);
        let deadline = earliest([rail_thread.deadline(now), must_check.then_some(next_check)]);
        mailbox::sleep(&mut mailbox::readable(descriptors), deadline);
    }
}
