//! What the threads do in each model.

use std::io;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use crate::pool::{Buffer, Pool, Region};
use crate::ring::{self, Driver, Handled, Keeper, Killed, QueuePair, RingId, WrId};

/// A name, a bound on preemptions if there is one, and what to run.
type Model = (&'static str, Option<usize>, fn());

pub const ALL: [Model; 4] = [
    ("transmit_and_completion_against_destroy", None, transmit_and_completion_against_destroy),
    ("kills_from_both_sides_start_one_teardown", None, kills_from_both_sides_start_one_teardown),
    ("a_late_completion_against_reuse_of_the_index", None, late_completion_against_reuse),
    ("two_workers_a_control_thread_and_a_reaper", Some(2), two_workers_and_a_reaper),
];

const BUFFERS: usize = 4;

/// A QP that loom watches: any two uses that are not ordered fail the model.
struct Qp(UnsafeCell<()>);

impl Qp {
    fn new() -> Self {
        Self(UnsafeCell::new(()))
    }

    fn touch(&mut self) {
        self.0.with_mut(|_| ());
    }
}

impl QueuePair for Qp {
    fn halt(&mut self) {
        self.touch();
    }

    fn destroy(mut self) -> Result<(), (Self, io::Error)> {
        self.touch();
        Ok(())
    }
}

struct Worker {
    driver: Driver<Qp, Buffer>,
    pool: Pool,
}

impl Worker {
    /// A worker with one index, and a ring on it.
    fn new() -> (Self, Arc<Keeper<Qp, Buffer>>, RingId) {
        let (keeper, driver) = ring::table(1);
        let ring = keeper.open(Qp::new(), 2).ok().unwrap();
        let pool = Pool::new(Region::carve(BUFFERS, 1).unwrap().1);
        (Self { driver, pool }, Arc::new(keeper), ring)
    }

    /// Sends on whichever ring lives at the index.
    fn send(&mut self) -> Option<WrId> {
        let mut guard = self.driver.enter();
        let mut ring = guard.living(0).ok()?;
        let wr_id = ring.map(self.pool.take().unwrap()).unwrap();
        let posted = ring.post(|qp, chain| {
            qp.touch();
            Ok::<_, ()>(chain.len())
        });
        assert!(posted.is_ok());
        Some(wr_id)
    }

    fn complete(&mut self, wr_id: WrId, success: bool) -> Option<Killed<Qp, Buffer>> {
        match self.driver.enter().handle_tx_wc(wr_id, success, |buffer| self.pool.put(buffer)) {
            Handled::Failed(buffer, killed) => {
                self.pool.put(buffer);
                killed
            }
            Handled::Completed(_) | Handled::Stale(_) => None,
        }
    }

    /// Every buffer is in exactly one place.
    fn check(&self, keeper: &Keeper<Qp, Buffer>, reclaimed: &[Buffer]) {
        let ledger = keeper.ledger();
        assert!(ledger.balances() && ledger.reclaimed == reclaimed.len() as u64, "{ledger:?}");
        let in_flight = usize::try_from(ledger.in_flight).unwrap();
        assert_eq!(self.pool.free() + reclaimed.len() + in_flight, BUFFERS);
        assert_eq!(keeper.busy(), in_flight.min(1));
    }
}

fn destroy(mut killed: Killed<Qp, Buffer>) -> Vec<Buffer> {
    loop {
        match killed.halt() {
            Ok(halted) => return halted.destroy().ok().unwrap().unmap(),
            Err(again) => killed = again,
        }
        thread::yield_now();
    }
}

fn transmit_and_completion_against_destroy() {
    let (mut worker, keeper, ring) = Worker::new();
    let worker = thread::spawn(move || {
        if let Some(wr_id) = worker.send() {
            assert!(worker.complete(wr_id, true).is_none());
        }
        worker
    });
    let reclaimed = destroy(keeper.kill(ring).unwrap());
    worker.join().unwrap().check(&keeper, &reclaimed);
    assert_eq!(keeper.ledger().in_flight, 0);
}

fn kills_from_both_sides_start_one_teardown() {
    let (mut worker, keeper, ring) = Worker::new();
    let sends = [worker.send().unwrap(), worker.send().unwrap()];
    let worker = thread::spawn(move || {
        // An error, and the flush behind it.
        let killed = sends.map(|wr_id| worker.complete(wr_id, false));
        (worker, killed.into_iter().flatten().map(destroy).collect::<Vec<_>>())
    });
    let ours = keeper.kill(ring).map(destroy);
    let (worker, mut teardowns) = worker.join().unwrap();
    teardowns.extend(ours);
    assert_eq!(teardowns.len(), 1);
    worker.check(&keeper, &teardowns[0]);
}

fn late_completion_against_reuse() {
    let (mut worker, keeper, ring) = Worker::new();
    // Two, so that the next life's first slot has the place of the first of these.
    let [late, _] = [worker.send().unwrap(), worker.send().unwrap()];
    let killed = keeper.kill(ring).unwrap();
    let worker = thread::spawn(move || {
        let sent = worker.send();
        assert!(worker.complete(late, false).is_none(), "a late completion killed the next life");
        (worker, sent)
    });
    let reclaimed = destroy(killed);
    let next = keeper.open(Qp::new(), 2).ok().unwrap();
    assert!(keeper.kill(ring).is_none());
    let (worker, sent) = worker.join().unwrap();
    assert_eq!(keeper.progress(next).unwrap().fill(), u64::from(sent.is_some()));
    worker.check(&keeper, &reclaimed);
}

/// One worker fails a send and the other goes on sending, while both rings are killed, destroyed
/// on a fourth thread and opened again.
fn two_workers_and_a_reaper() {
    let (mut failing, first, first_ring) = Worker::new();
    let (mut sending, second, second_ring) = Worker::new();
    let doomed = failing.send().unwrap();
    let failing = thread::spawn(move || (failing.complete(doomed, false), failing));
    let sending = thread::spawn(move || (sending.send(), sending).1);

    let (killed_first, killed_second) = (first.kill(first_ring), second.kill(second_ring).unwrap());
    let reaper = thread::spawn(move || destroy(killed_second));
    let reopened = second.open(Qp::new(), 2).is_ok();
    let (killed_by_worker, failing) = failing.join().unwrap();
    let killed = killed_first.xor(killed_by_worker).expect("exactly one kill wins");
    failing.check(&first, &destroy(killed));

    let reclaimed = reaper.join().unwrap();
    assert_ne!(reopened, second.open(Qp::new(), 2).is_ok());
    sending.join().unwrap().check(&second, &reclaimed);
}
