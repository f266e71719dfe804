//! Counts the instructions of the packet path with callgrind, because timings are too noisy. Each
//! figure is the difference between a long and a short run, so the cost of setting up cancels out.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod rig;

use std::hint::black_box;
use std::process::Command;
use std::sync::Arc;

use ibtun::packet::routing::{Route, RouteTarget, Routes};
use ibtun::packet::{self, Offload};
use ibtun::pool::{Pool, Region};
use ibtun::rail::PeerId;
use ibtun::ring::{self, Handled, WrId};
use ibtun::worker::NextHops;

/// One figure of the benchmark.
struct Case {
    name: &'static str,
    /// How many of the counted operations one step performs.
    per_step: u64,
    /// Runs this many steps.
    run: fn(u32),
}

impl Case {
    const fn new(name: &'static str, per_step: u64, run: fn(u32)) -> Self {
        Self { name, per_step, run }
    }
}

/// The most instructions that a slot may cost, from being mapped to being unmapped.
const SLOT_TARGET: u64 = 100;

const CASES: [Case; 14] = [
    Case::new("a guard's entry and exit", 1, guard),
    Case::new("a slot mapped, posted and completed, in chains of 8", 8, |steps| slots(steps, 8)),
    Case::new("the same in chains of 1, each under two guards", 1, |steps| slots(steps, 1)),
    Case::new("the next hop of a packet like the last", 1, |steps| next_hop(steps, 10_000, 1)),
    Case::new("the next hop of another packet, among 10 routes", 1, |steps| {
        next_hop(steps, 10, 10);
    }),
    Case::new("the same among 10,000", 1, |steps| next_hop(steps, 10_000, 1000)),
    Case::new("a round that sends and receives one packet, among 10 peers", 1, |steps| {
        rounds(steps, 10, 1);
    }),
    Case::new("the same among 1,000", 1, |steps| rounds(steps, 1000, 1)),
    Case::new("a 64-byte packet sent and received in a batch of 64", 64, |steps| {
        rounds(steps, 1, 64);
    }),
    Case::new("the same with the source check", 64, |steps| {
        rounds_of(rig::Traffic::Certified, steps, 1, 64);
    }),
    Case::new("an idle round", 1, |steps| rounds(steps, 1000, 0)),
    Case::new("a round with a broadcast, among 10 peers that wait for a ring", 1, |steps| {
        broadcasts_to_dead_peers(steps, 10);
    }),
    Case::new("the same among 8,000", 1, |steps| broadcasts_to_dead_peers(steps, 8000)),
    Case::new("a segment of 1,400 bytes, with its checksum", 40, segments),
];

fn main() {
    let mut words = std::env::args().skip(1).filter_map(|word| word.parse::<u32>().ok());
    if let Some((case, steps)) = words.next().zip(words.next()) {
        return (CASES[case as usize].run)(steps);
    }
    for (case, Case { name, per_step, .. }) in CASES.iter().enumerate() {
        let count = |steps: u64| -> u64 {
            let run = Command::new("valgrind")
                .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
                .arg(std::env::current_exe().unwrap())
                .args([case.to_string(), steps.to_string()])
                .output();
            let run = run.expect("valgrind");
            let stderr = String::from_utf8_lossy(&run.stderr);
            assert!(run.status.success(), "{stderr}");
            stderr
                .split("Collected : ")
                .nth(1)
                .and_then(|it| it.lines().next()?.parse().ok())
                .unwrap()
        };
        let figure = (count(4000) - count(2000)) / (2000 * per_step);
        let word = if figure <= SLOT_TARGET { "met" } else { "MISSED" };
        let verdict =
            name.starts_with("a slot").then(|| format!("; at most {SLOT_TARGET}: {word}"));
        println!("{figure:>6} instructions for {name}{}", verdict.unwrap_or_default());
    }
}

fn guard(steps: u32) {
    let (_keeper, mut driver) = ring::table::<(), ()>(1);
    for _ in 0..steps {
        drop(black_box(driver.enter()));
    }
}

fn slots(steps: u32, chain: usize) {
    let ((keeper, mut driver), mut pool) =
        (ring::table(1), Pool::new(Region::carve(128, 64).unwrap().1));
    let id = keeper.open(WrId(0), 128).unwrap();
    for _ in 0..steps {
        let (mut guard, mut last) = (driver.enter(), WrId(0));
        for _ in 0..chain {
            guard.ring(black_box(id)).unwrap().map(pool.take().unwrap()).unwrap();
        }
        let posted = guard.ring(id).unwrap().post(|_, chain| {
            last = black_box(chain).last().unwrap().wr_id;
            Ok::<_, ()>(chain.len())
        });
        drop(guard);
        let handled = driver.enter().handle_tx_wc(black_box(last), true, |buffer| pool.put(buffer));
        assert!(posted.is_ok() && matches!(handled, Handled::Completed(_)));
    }
}

/// Looks up packets for each destination in turn, among routes of ten different prefix lengths.
fn next_hop(steps: u32, routes: u32, destinations: u32) {
    let to = |n: u32| rig::address(n << 10);
    let route = |n: u32| {
        let prefix = ipnet::IpNet::new(to(n), 22 + u8::try_from(n % 10).unwrap()).unwrap().trunc();
        Route {
            prefix,
            policy: None,
            metric: 0,
            way: RouteTarget::Hops(vec![(Some(rig::address(0)), 1)]),
        }
    };
    let mut hops = NextHops::default();
    hops.set_routes(Arc::new(Routes::new((0..routes).map(route).collect())));
    hops.set_neighbour(rig::address(0), Some(PeerId(1)));
    let packets: Vec<_> = (0..destinations).map(|n| rig::packet(to(n), 64)).collect();
    for packet in packets.iter().cycle().take(steps as usize) {
        assert_eq!(hops.of(black_box(packet)), Ok(ibtun::worker::Hop::Peer(PeerId(1))));
    }
}

fn rounds(steps: u32, peers: u32, packets: usize) {
    rounds_of(rig::Traffic::Unicast, steps, peers, packets);
}

fn rounds_of(traffic: rig::Traffic, steps: u32, peers: u32, packets: usize) {
    let mut round = rig::worker(peers, 64, traffic);
    for _ in 0..steps {
        round(packets);
    }
    assert_eq!((0..8).map(|_| round(0)).last().unwrap(), steps as usize * packets);
}

fn broadcasts_to_dead_peers(steps: u32, peers: u32) {
    let mut round = rig::worker(peers, 64, rig::Traffic::BroadcastToDeadPeers);
    for _ in 0..steps {
        assert_eq!(round(1), 0);
    }
}

fn segments(steps: u32) {
    let (packet, mut scratch) = (rig::packet(rig::address(0), 28 + 40 * 1400), Vec::new());
    let Offload { checksum, segments } = Offload::from_fields(1, 5, [1400, 20, 6]).unwrap();
    for _ in 0..steps {
        scratch.clear();
        packet::segment(&packet, checksum.unwrap(), segments.unwrap(), &mut scratch, |it| {
            black_box(it);
        })
        .unwrap();
    }
}
