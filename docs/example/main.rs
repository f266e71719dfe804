//! Sends over a RoCE device with two rings, and destroys one while the worker is using both.
//!
//! ```sh
//! rdma link add rxe0 type rxe netdev eth0    # Soft-RoCE, if the host has no RDMA device
//! cargo run --example rings -- rxe0 1        # the device, and the index of one of its GIDs
//! ```
//!
//! Both ends of each connection are in this process. A worker thread fills the rings and handles
//! their completions. The main thread acts as the two receiving peers, and decides when to destroy
//! a ring.
//!
//! One peer stops receiving, so its ring fills with sends that will never succeed. The main thread
//! destroys that ring without notifying or pausing the worker. At the end, the program checks that
//! every buffer is back in the pool, and that the peers received their messages intact and in
//! order.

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

/// The number of slots in a ring, and of receive buffers of a peer.
const DEPTH: u16 = 16;
/// The first peer stops after this many messages. The second peer gets this many more after the
/// teardown.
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

    // The rings of one table share one completion queue. It has an entry for each buffer of the
    // pool, so it cannot overrun.
    let completions = CompletionQueue::new(&device, buffers.len())?;
    let (keeper, driver) = ring::table::<Qp, Buffer>(2);
    let open_ring = |peer: &mut Peer| -> Result<_> {
        let qp = Qp::new(&completions, DEPTH)?;
        peer.connect(&qp)?;
        Ok(keeper.open(qp, DEPTH).map_err(|_| "the table is full")?)
    };
    let stalling_ring = open_ring(&mut stalling_peer)?;
    let healthy_ring = open_ring(&mut healthy_peer)?;

    // The keeper can read a ring's progress from this thread, as a watchdog would.
    let head = || keeper.progress(stalling_ring).map_or(0, |progress| progress.head);
    let start = head();

    let (give_back, reclaimed) = mpsc::channel();
    let worker = Worker::new(driver, completions, Pool::new(buffers), reclaimed);
    let worker = thread::spawn(move || worker.run([stalling_ring, healthy_ring], MESSAGES));

    while !worker.is_finished() {
        stalling_peer.receive()?;
        healthy_peer.receive()?;
        if stalling_peer.received() == MESSAGES && head() > start + MESSAGES {
            // The ring holds a message that its peer will never receive.
            break;
        }
    }
    // This returns `None` only if a send has failed, and the worker has killed the ring first.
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

/// Takes a killed ring through the rest of its teardown, and returns its buffers.
fn tear_down(mut killed: Killed<Qp, Buffer>) -> Result<Vec<Buffer>> {
    // This succeeds as soon as the worker has left the guard that it held during the kill.
    let halted = loop {
        match killed.halt() {
            Ok(halted) => break halted,
            Err(not_yet) => killed = not_yet,
        }
        thread::yield_now();
    };
    // This can block, so a server would call it on a separate thread, and retry after an error.
    // Some providers cannot poll a destroyed QP's completions. With those, first wait for
    // `halted.is_drained()`. The rings themselves are safe without that wait.
    let destroyed = halted.destroy().map_err(|(_halted, error)| error)?;
    Ok(destroyed.unmap())
}
