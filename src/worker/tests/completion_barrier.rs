//! Work that waits until the completion queues have been drained.

use super::rig::Rig;
use crate::rail::{BATCH, Completion, PeerId};
use crate::worker::completion_barrier::CompletionBarrier;
use crate::worker::{Loss, Order, SendBuffers};

#[test]
fn a_destroyed_rings_buffers_are_not_free_until_its_completions_have_been_polled() {
    let mut rig = Rig::new(128);
    let counters = rig.worker.counters();
    let total = u64::from(SendBuffers::count(128));
    rig.warm_up(1);
    rig.offer(&[1; 128]);
    rig.run();
    // There are more completions than one poll takes, and each occupies its buffer's entry in the
    // queue.
    assert_eq!(rig.complete(), 2 * BATCH);
    rig.destroy(1, rig.rings[1]);
    rig.order(Order::GiveUp(PeerId(1), Loss::Unreachable));
    rig.worker.step(rig.now);
    let queued = rig
        .mock
        .0
        .borrow()
        .completions
        .iter()
        .filter(|it| matches!(it, Completion::Sent(..)))
        .count() as u64;
    assert!(counters.tx_free.get() + queued <= total, "the completion queue could overrun");
    rig.run();
    assert_eq!(counters.tx_free.get(), total);
}

#[test]
fn work_waits_for_a_later_poll_that_drains_the_queue_or_for_a_whole_queue_of_completions() {
    let mut barrier = CompletionBarrier::new();
    barrier.add_queue(100);
    barrier.note_poll(None);
    barrier.push("first");
    assert_eq!(barrier.pop_due(), None);
    barrier.note_poll(Some(64));
    barrier.push("second");
    assert_eq!(barrier.pop_due(), None);
    barrier.note_poll(Some(36));
    assert_eq!([barrier.pop_due(), barrier.pop_due()], [Some("first"), None]);
    barrier.note_poll(None);
    assert_eq!(barrier.pop_due(), Some("second"));
}
