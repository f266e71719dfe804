//! Sends over a RoCE device with two rings, and destroys one while the worker is using both.
//!
//! ```sh
//! rdma link add rxe0 type rxe netdev eth0    # Soft-RoCE, if the host has no RDMA device
//! cargo run --example rings -- rxe0 1        # the device, and the index of one of its GIDs
//! ```
//!
//! Both ends of each connection are in this process. A worker thread fills the rings and handles
//! their completions. The main thread plays the two peers, and decides when a ring must go.
//!
//! One peer stops receiving, so its ring fills with sends that will never succeed. The main thread
//! destroys that ring without asking or pausing the worker. In the end every buffer must be back
//! in the pool, and every message must have arrived whole and in order.

mod peer;
mod verbs;
mod worker;

use std::error::Error;
use std::sync::mpsc;
use std::thread;

use ibtun::pool::{Buffer, Pool, Region};
use ibtun::ring::{self, Killed};

use peer::Peer;
use verbs::{CompletionQueue, Device, Qp};
use worker::Worker;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The slots in a ring, and the receive buffers of a peer.
const DEPTH: u16 = 16;
/// The first peer stops after this many messages. The second gets as many after the teardown.
const MESSAGES: u64 = 1000;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [device, gid_index] = arguments.as_slice() else {
        return Err("usage: rings DEVICE GID_INDEX".into());
    };

    // All buffers come from one region, so the device needs one registration.
    let depth = usize::from(DEPTH);
    let (region, mut buffers) = Region::carve(4 * depth, peer::LONGEST_MESSAGE)?;
    let device = Device::open(device, gid_index.parse()?, region)?;
    let mut stalling_peer = Peer::new(&device, buffers.split_off(3 * depth), MESSAGES)?;
    let mut healthy_peer = Peer::new(&device, buffers.split_off(2 * depth), u64::MAX)?;

    // The rings of one table share one completion queue. With an entry for each buffer of the
    // pool, it cannot overrun.
    let completions = CompletionQueue::new(&device, buffers.len())?;
    let (keeper, driver) = ring::table::<Qp, Buffer>(2);
    let open_ring = |peer: &mut Peer| -> Result<_> {
        let qp = Qp::new(&completions, DEPTH)?;
        peer.connect(&qp)?;
        Ok(keeper.open(qp, DEPTH).map_err(|_| "the table is full")?)
    };
    let stalling_ring = open_ring(&mut stalling_peer)?;
    let healthy_ring = open_ring(&mut healthy_peer)?;

    // The keeper can follow a ring from this thread, as a watchdog would.
    let head = || keeper.progress(stalling_ring).map_or(0, |progress| progress.head);
    let start = head();

    let (give_back, reclaimed) = mpsc::channel();
    let worker = Worker::new(driver, completions, Pool::new(buffers), reclaimed);
    let worker = thread::spawn(move || worker.run([stalling_ring, healthy_ring], MESSAGES));

    while !worker.is_finished() {
        stalling_peer.receive()?;
        healthy_peer.receive()?;
        if stalling_peer.received() == MESSAGES && head() > start + MESSAGES {
            // The ring holds a message that its peer will never take.
            break;
        }
    }
    // If a send had failed, the worker would have killed the ring first.
    if let Some(killed) = keeper.kill(stalling_ring) {
        give_back.send(tear_down(killed)?)?;
    }

    while !worker.is_finished() {
        healthy_peer.receive()?;
    }
    let [_, sent] = worker.join().map_err(|_| "the worker panicked")??;
    while healthy_peer.received() < sent {
        healthy_peer.receive()?;
    }

    let ledger = keeper.ledger();
    println!("{} and {sent} messages arrived whole and in order", stalling_peer.received());
    println!("{ledger:#?}");
    assert!(ledger.balances(), "each slot is unmapped exactly once");
    assert_eq!(ledger.in_flight, 0);
    assert!(ledger.reclaimed > 0, "the ring was destroyed with sends outstanding");
    assert!(ledger.completed <= MESSAGES + sent, "only what arrived has completed");
    Ok(())
}

/// Takes a ring from its kill to the return of its buffers.
fn tear_down(mut killed: Killed<Qp, Buffer>) -> Result<Vec<Buffer>> {
    // This succeeds as soon as the worker has left the guard that it held during the kill.
    let halted = loop {
        match killed.halt() {
            Ok(halted) => break halted,
            Err(not_yet) => killed = not_yet,
        }
        thread::yield_now();
    };
    // This can block, so a server would do it on a thread of its own, and retry after an error.
    // Some providers cannot poll a destroyed QP's completions. For those, wait here until the
    // worker has polled the flushed sends; the rings themselves do not need that.
    let destroyed = halted.destroy().map_err(|(_halted, error)| error)?;
    Ok(destroyed.unmap())
}
