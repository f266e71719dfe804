//! The simulator: the product's state machine, engine, workers and rings on a simulated fabric, in
//! virtual time.
//!
//! A seed determines the whole run. `IBTUN_SIM_SEEDS=FIRST..END` chooses the seeds,
//! `IBTUN_SIM_SECONDS` limits the running time, and `IBTUN_SIM_TRACE=1` prints each step.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod admission;
mod host;
mod net;
mod packets;
mod provider;
mod queue;
mod topology;
mod world;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use world::{Outcome, run};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

#[test]
fn every_invariant_holds_under_any_fault_and_traffic_resumes() {
    let seeds = variable("IBTUN_SIM_SEEDS").unwrap_or_else(|| "0..60".into());
    let (first, end) = seeds.split_once("..").expect("FIRST..END");
    let (next, end) = (AtomicU64::new(first.parse().unwrap()), end.parse::<u64>().unwrap());
    let limit = variable("IBTUN_SIM_SECONDS").map(|it| Duration::from_secs(it.parse().unwrap()));
    let (start, failed) = (Instant::now(), AtomicBool::new(false));

    let work = || {
        let mut outcomes = Vec::new();
        while !failed.load(Relaxed) && limit.is_none_or(|limit| start.elapsed() < limit) {
            let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(|&seed| seed < end) else {
                break;
            };
            let Ok(outcome) = std::panic::catch_unwind(|| run(seed)) else {
                failed.store(true, Relaxed);
                panic!("replay with IBTUN_SIM_SEEDS={seed}..{} IBTUN_SIM_TRACE=1", seed + 1);
            };
            outcomes.push((outcome.steps, outcome.recovery));
        }
        outcomes
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().unwrap().get();
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a clean run")).collect()
    });
    let steps: u64 = outcomes.iter().map(|(steps, _)| steps).sum();
    let slowest = outcomes.iter().map(|(_, recovery)| recovery).max().expect("at least one seed");
    println!("{} seeds, {steps} steps; traffic resumed within {slowest:.2?}", outcomes.len());
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run(7), run(7));
    assert_ne!(run(7).trace, run(8).trace);
}

/// Two defences are too rare here, so unit tests cover them. A request waits for a closing
/// connection instead of finding its queue full, and a handshake takes so long that the connection
/// which it supersedes has drained by then.
#[test]
fn the_first_seeds_cover_every_fault_and_every_defence() {
    let mut missing = vec![
        "completion twice",
        "completion never",
        "completion after destroy",
        "completion purged",
        "flushes swallowed",
        "drain timed out",
        "meaningless completion",
        "stray event",
        "connect fails",
        "prepare fails",
        "accept fails",
        "lending fails",
        "loans reclaimed",
        "credit returned",
        "sealed",
        "stale reject",
        "post fails",
        "post is partial",
        "receive post fails",
        "destroy fails",
        "destroy is slow",
        "no last receive",
        "half-filled buffer lost",
        "tun write fails",
        "turn inside a guard",
        "straggler",
        "straggler across a reboot",
        "reboot",
        "freeze",
        "vanish",
        "dead_ring",
        "old_generation",
        "invalid",
        "failed",
        "reclaimed",
        "rebuilds",
        "wrapped",
        "replayed",
        "repeated",
        "doubtful",
        "ring_full",
        "unreachable",
        "stalled",
        "limit",
        "datagram lost",
        "datagram replayed",
        "key changes",
        "certificate is renewed",
        "run without credentials",
        "run with a key",
        "encrypted run with a key",
        "run with certificates",
        "encrypted run with certificates",
        "flight in parts",
        "no_neighbour",
        "icmp unreachable",
        "icmp too big",
        "too_big",
        "busy poll",
        "worker is preempted",
        "completion before arming",
        "arming fails",
        "poll fails",
        "rebuild fails",
        "queue breaks",
        "device lost",
        "carrier lost",
        "rail stops",
        "rail stops inside a guard",
        "start fails",
        "start finds no device",
        "copies",
        "rail removed",
        "cable pulled",
        "lossless failover",
        "silent",
        "rail_down",
        "peer_rail_down",
        "back on a path",
        "multicast",
        "early",
        "missed",
        "slow host",
        "run in Ethernet mode",
    ];
    let all_covered = (0..1000).map(run).any(|Outcome { coverage, .. }| {
        missing.retain(|what| coverage.get(what).is_none_or(|&count| count == 0));
        missing.is_empty()
    });
    assert!(all_covered, "no run covered {missing:?}");
}
