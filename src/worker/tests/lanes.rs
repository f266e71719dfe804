//! Silent rings, buffer quotas, and which lanes a round visits.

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
fn a_ring_without_a_completion_for_100_ms_posts_nothing() {
    let mut rig = Rig::new(128);
    let sends = [rig.send(0, &[1]), rig.send(90, &[1]), rig.send(20, &[1]), rig.send(0, &[2])];
    assert_eq!(sends, [1, 1, 0, 1]);
}

#[test]
fn a_workers_long_rounds_are_not_taken_for_a_slow_path() {
    let mut rig = Rig::new(128);
    rig.offer(&[1]);
    rig.run();
    rig.complete();
    rig.run();
    let mut round = || {
        rig.offer(&[1; 8]);
        rig.worker.step(rig.now);
        rig.now += Duration::from_millis(20);
        rig.complete()
    };
    assert_eq!([(); 6].map(|()| round()), [8; 6]);
}

#[test]
fn sixteen_silent_rings_count_as_one_in_the_buffer_quota() {
    let mut rig = Rig::new(128);
    rig.warm_up(0);
    let flood = (1..PEERS).collect::<Vec<_>>().repeat(20);
    assert_eq!(rig.send(0, &flood), 128);
    assert_eq!(rig.send(200, &flood), 0);
    // The pool has 240 buffers. The ring gets half of those that are free beyond the reserve of 60.
    assert_eq!(rig.send(0, &[0; 128]), 26, "a healthy ring's share");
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
