//! An engine on one of the host's fabrics, with a thread for each worker and one for the rail.

use std::io;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::task::Wake;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use rustix::thread::{gettid, sched_setaffinity};

use super::reaper::ReaperThreads;
use super::{Connector, Cpus, Engine, Opened, Opener, Workers};
use crate::datapath::SendBuffers;
use crate::fabric::{HostFabric, OpenError, Plan, ReceiveChoice};
use crate::mail::{self, Bell};
use crate::netdev::TunQueue;
use crate::pool::Region;

/// Room for a ring to each peer, and for as many again that are being destroyed.
const MAX_RINGS: u16 = 16384;
/// How often open RDMA devices on which the rail does not listen are checked for their removal.
const DEVICE_CHECK: Duration = Duration::from_millis(500);

/// The settings that an engine is built for.
pub struct Layout {
    /// Where the rail listens.
    pub local: SocketAddr,
    /// The slots in a ring.
    pub txring: u16,
    /// The receive buffers of a worker.
    pub rxring: u16,
    /// The form of the receive queues.
    pub receive: ReceiveChoice,
    /// The most that the buffers of one worker may take.
    pub max_bytes: u64,
    /// Where the workers run, unless that is left to the RDMA device.
    pub cpus: Option<Cpus>,
}

/// The threads of an engine. Dropping this waits for them, so the engine must be dropped first.
pub struct Threads {
    workers: Vec<JoinHandle<()>>,
    rail: Option<(JoinHandle<Remains>, Arc<Bell>)>,
}

/// The connector of a rail's thread that has ended, with the connections that it still had.
type Remains = Box<dyn Send>;

impl Threads {
    /// Starts a worker for each queue of the device. The rail is stopped. `bell` rings when the
    /// engine needs a turn.
    pub fn start<F: HostFabric>(
        layout: Layout,
        queues: &[TunQueue],
        bell: &Arc<Bell>,
    ) -> io::Result<(Self, Engine<F::Queue>)> {
        // In this order, so that after a failure the workers are told to stop before the wait.
        let mut threads = Self { workers: Vec::new(), rail: None };
        let mut workers = Workers::new(MAX_RINGS, Arc::clone(bell).into());
        let (mut transmit, (id_post, ids)) = (Vec::new(), mpsc::channel());
        for (index, queue) in queues.iter().enumerate() {
            let (buffers, bell) = (SendBuffers::new(layout.txring)?, Bell::new()?);
            transmit.push(buffers.region());
            let mut worker = workers.add(queue.clone(), buffers, Arc::clone(&bell).into());
            let id_post = id_post.clone();
            let work = move || {
                let _ = id_post.send(gettid());
                worker.run(&bell);
            };
            let thread = thread::Builder::new().name(format!("ibtun-queue{index}"));
            threads.workers.push(thread.spawn(work)?);
        }
        let worker_ids = ids.iter().take(queues.len()).collect();
        let opener = HostOpener::<F> { layout, transmit, worker_ids, fabric: PhantomData };
        opener.place_workers(None);

        let rail_bell = Bell::new()?;
        let (engine, connector) = Engine::new(
            workers,
            opener,
            Box::new(ReaperThreads::default()),
            Arc::clone(bell).into(),
            Arc::clone(&rail_bell).into(),
        );
        let bell = Arc::clone(&rail_bell);
        let thread = thread::Builder::new().name("ibtun-rail".into());
        threads.rail = Some((
            thread.spawn(move || Box::new(run_rail(connector, &bell)) as Remains)?,
            rail_bell,
        ));
        Ok((threads, engine))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // A thread that panicked has said so itself.
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
        // Only now, when nothing polls, are the connections that are left destroyed undrained.
        if let Some((thread, bell)) = self.rail.take() {
            bell.wake();
            let _ = thread.join();
        }
    }
}

struct HostOpener<F> {
    layout: Layout,
    /// Each worker's transmit buffers, which outlast the rail.
    transmit: Vec<Arc<Region>>,
    worker_ids: Vec<Pid>,
    fabric: PhantomData<fn() -> F>,
}

impl<F> HostOpener<F> {
    fn place_workers(&self, device: Option<&str>) {
        let cpus = self.layout.cpus.clone().or_else(|| Cpus::near(device?));
        let Some(cpus) = cpus.as_ref().and_then(Cpus::usable) else { return };
        for &id in &self.worker_ids {
            // A worker that is elsewhere is only slower.
            let _ = sched_setaffinity(Some(id), &cpus);
        }
    }
}

impl<F: HostFabric> Opener for HostOpener<F> {
    type Fabric = F;
    type Queue = F::Queue;

    fn open(&mut self) -> Result<Opened<F, F::Queue>, OpenError> {
        let Layout { local, txring, rxring, receive, max_bytes, .. } = self.layout;
        let (transmit, sends) = (self.transmit.clone(), SendBuffers::count(txring));
        let plan = Plan { transmit, sends, txring, rxring, receive, max_bytes };
        let (fabric, queues) = F::open(local, &plan)?;
        let adapter = fabric.adapter().cloned();
        self.place_workers(adapter.as_ref().map(|adapter| adapter.device.as_str()));
        Ok(Opened { adapter, port_is_up: fabric.port_is_up(), queues, fabric })
    }
}

fn run_rail<F: HostFabric>(
    mut connector: Connector<HostOpener<F>>,
    bell: &Bell,
) -> impl Send + use<F> {
    let mut next_check = Instant::now();
    loop {
        bell.silence();
        if !connector.turn(Instant::now()) {
            return connector;
        }
        // The removal of a device hangs for as long as it is open, and only a listener hears of it.
        let now = Instant::now();
        let must_check = F::open_devices() > usize::from(connector.is_listening());
        if must_check && next_check <= now {
            next_check = now + DEVICE_CHECK;
            if !F::close_removed_devices() {
                connector.report_held_device();
            }
        }
        let mut descriptors = connector.watched_fabric().map(F::descriptors).unwrap_or_default();
        descriptors.push(bell.as_fd());
        let deadlines = [connector.deadline(now), must_check.then_some(next_check)];
        mail::sleep(&mut mail::readable(descriptors), deadlines.into_iter().flatten().min());
    }
}
