//! An engine on a real fabric, with a thread for each worker.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::thread::{self, JoinHandle};

use super::{Engine, Settings, reaper};
use crate::datapath::{Buffers, Order};
use crate::fabric::{OpenError, System};
use crate::mail::Bell;
use crate::netdev::Tun;

/// Room for a ring to each peer, and for as many again that are being destroyed.
const MAX_RINGS: u16 = 16384;

pub(super) struct Running<F: System> {
    pub(super) engine: Engine<F>,
    workers: Vec<JoinHandle<()>>,
}

impl<F: System> Running<F> {
    pub(super) fn start(settings: &Settings, tun: &Tun, waker: Waker) -> Result<Self, OpenError> {
        let buffers = tun.queues().iter().map(|_| Buffers::new(settings.txring, settings.rxring));
        let buffers = buffers.collect::<io::Result<Vec<_>>>();
        let buffers = buffers.map_err(OpenError::during("map buffers for rings this large"))?;
        let memory: Vec<_> = buffers.iter().map(|each| each.memory.clone()).collect();
        let (fabric, queues) = F::open(settings.endpoint(), &memory)?;

        let engine = Engine::new(fabric, MAX_RINGS, Box::new(reaper::Threads::default()), waker);
        let mut running = Self { engine, workers: Vec::new() };
        for ((queue, device), buffers) in queues.into_iter().zip(tun.queues()).zip(buffers) {
            let spawned = Bell::new().and_then(|bell| {
                let parts = (queue, device.clone(), buffers);
                let mut worker = running.engine.hire(parts, Arc::clone(&bell).into());
                let name = format!("ibtun-queue{}", running.workers.len());
                thread::Builder::new().name(name).spawn(move || worker.run(&bell))
            });
            running.workers.push(spawned.map_err(OpenError::during("start a worker"))?);
        }
        Ok(running)
    }
}

impl<F: System> Drop for Running<F> {
    fn drop(&mut self) {
        self.engine.order_all(|| Order::Stop);
        for worker in self.workers.drain(..) {
            // A worker that panicked has said so itself.
            let _ = worker.join();
        }
    }
}
