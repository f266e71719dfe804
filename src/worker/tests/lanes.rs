//! Silent lanes, buffer quotas, and which lanes a round visits.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::rig::{PEERS, Rig};
use crate::packet::{Mode, Offload};
use crate::pool::Pool;
use crate::rail::PeerId;
use crate::rail::tcp::TcpQueue;
use crate::wire;
use crate::worker::context::{Reporter, Round};
use crate::worker::tx::lanes::Lanes;
use crate::worker::{Copies, Loss};

#[test]
fn sixteen_silent_lanes_count_as_one_in_the_buffer_quota() {
    let mut rig = Rig::new(128);
    rig.warm_up(0);
    rig.send(&(1..PEERS).collect::<Vec<_>>().repeat(8));
    rig.wait(Duration::from_millis(200));
    let free = rig.worker.counters().tx_free.get();
    // The pool has a reserve of 60 buffers. The lane gets half of those that are free beyond that.
    assert_eq!(rig.send(&[0; 128]) as u64, (free - 60) / 2, "a healthy lane's share");
}

#[test]
fn a_small_packet_for_each_of_many_peers_does_not_use_up_the_pool_until_they_answer() {
    let mut rig = Rig::new(8);
    rig.mock.0.borrow_mut().completes_at_once = true;
    for peer in 0..PEERS {
        rig.offer_small_packet(peer);
        rig.run();
    }
    assert_eq!(rig.messages().len(), usize::from(PEERS), "the pool has only 16 buffers");
}

#[test]
fn a_broadcast_visits_no_lane_that_is_waiting_for_a_ring() {
    let (post, reports) = crate::util::mailbox::mailbox(Waker::noop().clone());
    let reporter = Reporter::<TcpQueue>::new(0, post);
    let (_keeper, mut driver) = crate::ring::table(1);
    let frame = [&wire::frame_header(1, Offload::default())[..], &[0]].concat();
    // Returns how many lanes the round visited, and how many of them asked for a ring.
    let mut round = |lanes: &mut Lanes| {
        let mut round = Round {
            guard: driver.enter(),
            queues: &mut [],
            reporter: &reporter,
            now: Instant::now(),
        };
        lanes.broadcast(&frame, &round);
        let visited = lanes.due_count();
        lanes.post(&mut round);
        (visited, reports.try_iter().count())
    };
    let mut lanes = Lanes::new(Mode::Ip, Pool::new(Vec::new()));
    for n in 0..8000 {
        lanes.add(PeerId(n), Arc::default());
        lanes.set_copies(PeerId(n), Copies::Sent);
    }
    assert_eq!(round(&mut lanes), (8000, 8000));
    assert_eq!(round(&mut lanes), (0, 0));
    lanes.give_up(PeerId(7), Loss::Unreachable, &reporter, |_| ());
    assert_eq!(reporter.counters().dropped(Loss::Multicast), 2);
    assert_eq!(round(&mut lanes), (1, 1));
}
