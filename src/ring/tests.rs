use std::io;

use proptest::prelude::*;

use super::*;

/// A mock queue pair whose destroy fails this many times.
#[derive(Debug, Default)]
struct Qp(u32);

impl QueuePair for Qp {
    fn halt(&mut self) {}

    fn destroy(self) -> Result<(), (Self, io::Error)> {
        match self.0 {
            0 => Ok(()),
            n => Err((Self(n - 1), io::ErrorKind::ResourceBusy.into())),
        }
    }
}

struct Bench {
    keeper: Keeper<Qp, u32>,
    driver: Driver<Qp, u32>,
    ring: RingId,
}

impl Bench {
    fn new(depth: u16) -> Self {
        let (keeper, driver) = table(2);
        let ring = keeper.open(Qp::default(), depth).unwrap();
        Self { keeper, driver, ring }
    }

    /// Maps and posts the buffers. Returns each request's `wr_id`, and whether it was signalled.
    fn send(&mut self, buffers: impl IntoIterator<Item = u32>) -> Vec<(WrId, bool)> {
        let mut guard = self.driver.enter();
        let mut ring = guard.ring(self.ring).unwrap();
        for buffer in buffers {
            ring.map(buffer).unwrap();
        }
        let mut posted = Vec::new();
        let result = ring.post(|_, chain| {
            posted.extend(chain.iter().map(|request| (request.wr_id, request.signalled)));
            Ok::<_, ()>(chain.len())
        });
        assert!(result.is_ok());
        posted
    }

    fn complete(&mut self, wr_id: WrId) -> Result<Vec<u32>, Stale> {
        let mut unmapped = Vec::new();
        match self.driver.enter().handle_tx_wc(wr_id, true, |buffer| unmapped.push(buffer)) {
            Handled::Completed(_) => Ok(unmapped),
            Handled::Stale(cause) if unmapped.is_empty() => Err(cause),
            _ => panic!("neither completed nor harmless"),
        }
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.keeper.ledger().balances());
    }
}

fn tear_down(killed: Killed<Qp, u32>) -> Vec<u32> {
    killed.halt().ok().unwrap().destroy().ok().unwrap().unmap()
}

#[test]
fn an_inserted_buffer_goes_ahead_of_unposted_buffers_only() {
    let mut bench = Bench::new(4);
    bench.send([1]);
    let mut guard = bench.driver.enter();
    let mut ring = guard.ring(bench.ring).unwrap();
    ring.map(2).unwrap();
    let unposted = ring.unposted();
    assert_eq!(ring.unposted_mut(unposted.start - 1), None);
    assert_eq!(ring.insert(unposted.start - 1, 9), Err(9));
    assert_eq!(ring.insert(unposted.end + 1, 9), Err(9));
    assert_eq!([3, 4, 5].map(|it| ring.insert(unposted.start, it)), [Ok(()), Ok(()), Err(5)]);
    drop(guard);
    let (last, _) = bench.send([])[2];
    assert_eq!(bench.complete(last), Ok(vec![1, 4, 3, 2]));
}

#[test]
fn a_halted_ring_is_drained_by_the_completion_of_its_last_send_and_by_no_other() {
    let mut bench = Bench::new(64);
    // Run twice, to cover a reused index and the wraparound of the generations.
    let mut earlier = Vec::new();
    for _ in 0..2 {
        let sent: Vec<_> = bench.send(0..30).into_iter().map(|(wr_id, _)| wr_id).collect();
        let halted = bench.keeper.kill(bench.ring).unwrap().halt().ok().unwrap();
        let (&last, others) = sent.split_last().unwrap();
        for &wr_id in earlier.iter().chain(others).chain(&[WrId(last.0 + 1), WrId(!0)]) {
            assert!(bench.complete(wr_id).is_err() && !halted.is_drained());
        }
        for wr_id in [last, others[0]] {
            assert!(bench.complete(wr_id).is_err() && halted.is_drained());
        }
        assert_eq!(halted.destroy().ok().unwrap().unmap().len(), 30);
        (bench.ring, earlier) = (bench.keeper.open(Qp::default(), 64).unwrap(), sent);
    }
}

#[test]
fn a_ring_whose_device_has_no_send_is_drained_at_once() {
    let mut bench = Bench::new(8);
    let sent = bench.send(0..2);
    bench.complete(sent[1].0).unwrap();
    bench.driver.enter().ring(bench.ring).unwrap().map(2).unwrap();
    let halted = bench.keeper.kill(bench.ring).unwrap().halt().ok().unwrap();
    assert!(halted.is_drained());
    assert_eq!(halted.destroy().ok().unwrap().unmap(), [2]);
}

#[test]
fn one_completion_retires_every_slot_up_to_its_own() {
    let mut bench = Bench::new(8);
    let sent = bench.send(0..5);
    assert_eq!(bench.complete(sent[2].0), Ok(vec![0, 1, 2]));
    assert_eq!(bench.keeper.busy(), 1);
    assert_eq!(bench.complete(sent[4].0), Ok(vec![3, 4]));
    assert_eq!(bench.keeper.busy(), 0);
}

#[test]
fn few_sends_are_signalled_but_the_last_of_each_chain_is() {
    let sent = Bench::new(64).send(0..40);
    assert!(sent[MAX_CHAIN - 1].1 && sent[39].1);
    assert_eq!(sent.iter().filter(|(_, signalled)| *signalled).count(), 7);
}

#[test]
fn a_full_ring_gives_the_buffer_back() {
    let mut bench = Bench::new(2);
    bench.send(0..2);
    assert_eq!(bench.driver.enter().ring(bench.ring).unwrap().map(2), Err(2));
}

#[test]
fn a_repeated_completion_unmaps_nothing_even_across_the_wrap() {
    let mut bench = Bench::new(2);
    let mut history = Vec::new();
    for n in 0..50 {
        let (wr_id, _) = bench.send([n])[0];
        for old in &history {
            assert_eq!(bench.complete(*old), Err(Stale::OldGeneration));
        }
        assert_eq!(bench.complete(wr_id), Ok(vec![n]));
        history.push(wr_id);
    }
    assert!(history[49].generation() < history[0].generation());
}

#[test]
fn a_completion_for_an_earlier_ring_at_the_same_index_leaves_the_new_ring_untouched() {
    let mut bench = Bench::new(2);
    let old = bench.send(0..2);
    assert_eq!(tear_down(bench.keeper.kill(bench.ring).unwrap()), [0, 1]);
    bench.ring = bench.keeper.open(Qp::default(), 2).unwrap();
    let new = bench.send(2..4);
    assert_eq!(new[0].0.index(), old[0].0.index());
    assert_eq!(bench.complete(old[1].0), Err(Stale::OldGeneration));
    assert_eq!(bench.complete(new[1].0), Ok(vec![2, 3]));
}

#[test]
fn a_completion_for_a_killed_ring_leaves_its_slots_to_the_teardown() {
    let mut bench = Bench::new(2);
    let sent = bench.send(0..2);
    let killed = bench.keeper.kill(bench.ring).unwrap();
    assert_eq!(bench.complete(sent[1].0), Err(Stale::DeadRing));
    assert_eq!(tear_down(killed), [0, 1]);
}

#[test]
fn teardown_waits_for_the_guard_that_saw_the_ring_alive() {
    let mut bench = Bench::new(2);
    let mut guard = bench.driver.enter();
    let mut ring = guard.ring(bench.ring).unwrap();
    let killed = bench.keeper.kill(bench.ring).unwrap().halt().err().unwrap();
    ring.map(7).unwrap();
    drop(guard);
    assert_eq!(tear_down(killed), [7]);
}

#[test]
fn an_error_and_the_flushes_behind_it_start_one_teardown() {
    let mut bench = Bench::new(4);
    let sent = bench.send(0..4);
    let mut guard = bench.driver.enter();
    let Handled::Failed(1, Some(killed)) =
        guard.handle_tx_wc(sent[1].0, false, |n| assert_eq!(n, 0))
    else {
        panic!("the first error must win the kill");
    };
    for (wr_id, _) in &sent[2..] {
        let handled = guard.handle_tx_wc(*wr_id, false, |_| panic!("unmapped"));
        assert!(matches!(handled, Handled::Stale(Stale::DeadRing)));
    }
    drop(guard);
    assert!(bench.keeper.kill(bench.ring).is_none());
    assert_eq!(tear_down(killed), [2, 3]);
    let Ledger { completed, failed, reclaimed, dead_ring, .. } = bench.keeper.ledger();
    assert_eq!((completed, failed, reclaimed, dead_ring), (1, 1, 2, 2));
}

#[test]
fn a_late_kill_cannot_hit_a_later_ring_at_the_same_index() {
    let mut bench = Bench::new(2);
    tear_down(bench.keeper.kill(bench.ring).unwrap());
    let new = bench.keeper.open(Qp::default(), 2).unwrap();
    assert!(bench.keeper.kill(bench.ring).is_none());
    assert!(bench.driver.enter().ring(bench.ring).is_none());
    assert!(bench.driver.enter().ring(new).is_some());
}

#[test]
fn the_id_of_another_tables_ring_matches_nothing() {
    let (mut ours, theirs) = (Bench::new(2), Bench::new(2));
    assert_eq!(ours.ring.index(), theirs.ring.index());
    assert!(ours.driver.enter().ring(theirs.ring).is_none());
    assert_eq!(ours.keeper.progress(theirs.ring), None);
    assert!(ours.keeper.kill(theirs.ring).is_none());
    assert!(ours.driver.enter().ring(ours.ring).is_some());
}

#[test]
fn a_failed_post_kills_the_ring_and_leaves_its_slots_mapped() {
    let mut bench = Bench::new(2);
    let mut guard = bench.driver.enter();
    let mut ring = guard.ring(bench.ring).unwrap();
    ring.map(5).unwrap();
    let ((), killed) = ring.post(|_, _| Err(())).err().unwrap();
    drop(guard);
    assert_eq!(tear_down(killed.unwrap()), [5]);
}

#[test]
fn what_the_queue_did_not_take_is_sealed_and_offered_again() {
    let mut bench = Bench::new(4);
    let mut guard = bench.driver.enter();
    let mut ring = guard.ring(bench.ring).unwrap();
    ring.map(0).unwrap();
    let second = ring.map(1).unwrap();
    assert_eq!(ring.newest_unposted(), Some(&mut 1));
    assert!(ring.post(|_, _| Ok::<_, ()>(1)).is_ok());
    assert_eq!(guard.ring(bench.ring).unwrap().newest_unposted(), None);
    drop(guard);
    assert_eq!(bench.complete(second), Err(Stale::Invalid));
    assert_eq!(bench.send([]), [(second, true)]);
}

#[test]
fn a_queue_that_cannot_be_destroyed_keeps_its_buffers_and_its_index() {
    let mut bench = Bench::new(2);
    bench.ring = bench.keeper.open(Qp(1), 2).unwrap();
    bench.send([9]);
    let halted = bench.keeper.kill(bench.ring).unwrap().halt().ok().unwrap();
    let (halted, _) = halted.destroy().err().unwrap();
    assert_eq!(bench.keeper.ledger().in_flight, 1);
    assert!(bench.keeper.open(Qp::default(), 2).is_err());
    assert_eq!(halted.destroy().ok().unwrap().unmap(), [9]);
}

#[test]
fn a_receive_completes_once_and_a_lost_one_shows_as_overtaken() {
    let mut slots = ReceiveSlots::new(2);
    let (lost, first) = (slots.map('a').unwrap(), slots.map('b').unwrap());
    assert_eq!(slots.map('c'), Err('c'));
    assert_eq!(slots.complete(first), Ok('b'));
    slots.map('b').unwrap();
    assert_eq!(slots.complete(first), Err(Stale::OldGeneration));
    assert_eq!((slots.mapped(), slots.overtaken()), (2, 1));
    slots.reclaim(drop);
    assert_eq!(slots.complete(lost), Err(Stale::OldGeneration));
    assert_eq!(slots.mapped(), 0);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_other_wr_id_changes_only_a_counter(kind in 0..4u64, index in 0..4u64, rest: u64) {
        let mut bench = Bench::new(4);
        let sent = bench.send(0..4);
        let wr_id = WrId(kind << 62 | index << 46 | rest >> 18);
        prop_assume!(sent.iter().all(|(real, _)| *real != wr_id));
        prop_assert!(bench.complete(wr_id).is_err());
        let ledger = bench.keeper.ledger();
        prop_assert_eq!(ledger.dead_ring + ledger.old_generation + ledger.invalid, 1);
        prop_assert_eq!(ledger.in_flight, 4);
    }
}
