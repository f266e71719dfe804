//! An engine on a real fabric, with a thread for each worker.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::thread::{self, JoinHandle};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::config::{Settings, cpu_list};
use crate::datapath::{Buffers, Order};
use crate::engine::{Engine, ReaperThreads};
use crate::fabric::{HostFabric, OpenError};
use crate::failure::Failure;
use crate::mail::Bell;
use crate::netdev::Tun;

/// Room for a ring to each peer, and for as many again that are being destroyed.
const MAX_RINGS: u16 = 16384;

pub(super) struct Running<F: HostFabric> {
    pub(super) engine: Engine<F>,
    workers: Vec<JoinHandle<()>>,
}

impl<F: HostFabric> Running<F> {
    pub(super) fn start(settings: &Settings, tun: &Tun, waker: Waker) -> Result<Self, OpenError> {
        let buffers = tun.queues().iter().map(|_| Buffers::new(settings.txring, settings.rxring));
        let buffers = buffers.collect::<io::Result<Vec<_>>>();
        let buffers = buffers.map_err(OpenError::during("map buffers for rings this large"))?;
        let memory: Vec<_> = buffers.iter().map(|each| each.memory.clone()).collect();
        let (fabric, queues) = F::open(settings.endpoint(), &memory)?;
        let cpus = placement(settings, fabric.device())
            .map_err(OpenError::during("run on these `cpus`"))?;

        let engine = Engine::new(fabric, MAX_RINGS, Box::new(ReaperThreads::default()), waker);
        let mut running = Self { engine, workers: Vec::new() };
        for ((queue, device), buffers) in queues.into_iter().zip(tun.queues()).zip(buffers) {
            let spawned = Bell::new().and_then(|bell| {
                let parts = (queue, device.clone(), buffers);
                let mut worker = running.engine.hire(parts, Arc::clone(&bell).into());
                let name = format!("ibtun-queue{}", running.workers.len());
                thread::Builder::new().name(name).spawn(move || {
                    // It is known to have a CPU that this process may use.
                    let _ = cpus.map(|cpus| sched_setaffinity(None, &cpus));
                    worker.run(&bell);
                })
            });
            running.workers.push(spawned.map_err(OpenError::during("start a worker"))?);
        }
        Ok(running)
    }
}

/// Refuses the settings that this machine cannot run.
pub(super) fn check(settings: &Settings) -> Result<(), Failure> {
    let machine = rustix::system::sysinfo();
    fits(settings, machine.totalram.saturating_mul(machine.mem_unit.into()))
}

fn fits(settings: &Settings, memory: u64) -> Result<(), Failure> {
    placement(settings, None)
        .map_err(|error| Failure::mistake(format!("cannot run on these `cpus`: {error}")))?;
    // The OOM killer spares the daemon, so it would end everything else.
    if settings.buffer_bytes() > memory / 2 {
        return Err(Failure::mistake(format!(
            "the buffers would take {} MiB, over half of this machine's memory; \
             lower `queues`, `txring` or `rxring`",
            settings.buffer_bytes() >> 20
        )));
    }
    Ok(())
}

/// Where workers run: on the CPUs that were given, or else on those near the RDMA device.
fn placement(settings: &Settings, device: Option<&str>) -> io::Result<Option<CpuSet>> {
    let near = |name| {
        std::fs::read_to_string(format!("/sys/class/infiniband/{name}/device/local_cpulist")).ok()
    };
    let Some(list) = settings.cpus.clone().or_else(|| device.and_then(near)) else {
        return Ok(None);
    };
    let (usable, mut cpus) = (sched_getaffinity(None)?, CpuSet::new());
    let listed = cpu_list(list.trim()).unwrap_or_default();
    listed.into_iter().filter(|&cpu| usable.is_set(cpu)).for_each(|cpu| cpus.set(cpu));
    match (cpus.count(), &settings.cpus) {
        (0, Some(_)) => Err(io::Error::other("this process may use none of them; see `nproc`")),
        (count, _) => Ok((count > 0).then_some(cpus)),
    }
}

impl<F: HostFabric> Drop for Running<F> {
    fn drop(&mut self) {
        self.engine.order_all(|| Order::Stop);
        for worker in self.workers.drain(..) {
            // A worker that panicked has said so itself.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_may_take_half_of_the_memory() {
        let settings = Settings { queues: 4, ..Settings::default() };
        assert_eq!(fits(&settings, 256 << 20), Ok(()));
        assert!(fits(&settings, 240 << 20).unwrap_err().message.contains("124 MiB, over half"));
    }
}
