//! How many peers `receive own` has room for.

use std::net::SocketAddr;

use ibtun::rail::verbs::Verbs;
use ibtun::rail::{BufferCounts, ReceiveMode};
use ibtun::wire::{Credentials, Goodbye, Hello, Refusal};
use ibtun::worker::SendBuffers;

use crate::lab::{Lab, is_helper};
use crate::portable::impostor::{End, Rebuff, hello_from};

#[test]
#[ignore = "needs verbs"]
fn own_queues_serve_256_peers_in_twice_the_locked_memory_of_a_shared_one() {
    if is_helper() {
        return crate::native::scale::play::<Verbs>();
    }
    let lab = Lab::new();
    // A peer with as many queues as we have makes one connection to each, so one stands for all.
    let a = lab.link(1, "queues 1 receive own address none address 10.9.0.1/16 peer-timeout 120");
    crate::native::scale::visit(&a, 10_000, 256);
    assert_eq!(a.count("refusals", "connections_full"), 0);
    let locked = lab.sh.run(&format!("awk '/^VmPin/ {{ print $2 }}' /proc/{}/status", a.pid()));
    let locked: u64 = locked.trim().parse().unwrap();
    let shared = BufferCounts::new(ReceiveMode::Shared, 256).bytes(SendBuffers::count(128)) / 1024;
    assert!((shared..=2 * shared).contains(&locked), "{locked} KiB against {shared}");
}

#[test]
#[ignore = "needs verbs"]
fn past_the_limit_of_own_queues_a_peer_gets_a_counted_refusal() {
    if is_helper() {
        let (mut end, link) = (End::<Verbs>::open(9), SocketAddr::from(([198, 51, 100, 1], 4755)));
        // Each handshake is completed, or the next request would wait for the quota of handshakes.
        let call = |queue: u16| {
            end.call(queue.into(), link, &Hello { queue, ..hello_from(9) }, &Credentials::default())
        };
        let mut lines: Vec<_> = (0..21).map(call).collect();
        // The link always keeps room for a handshake, so it refuses only after the greeting.
        let refusal = Rebuff::Handshake(Goodbye::Refused(Refusal::Busy));
        assert_eq!(lines.pop().unwrap().err(), Some(refusal));
        return assert!(lines.iter().all(Result::is_ok));
    }
    let lab = Lab::new();
    let [a, b] = lab.mesh(["queues 1 receive own rxring 16", ""]);
    a.ibtun("neigh add 10.9.0.9 lladdr 198.51.100.1:9 dev ibt0");
    lab.run_helper();
    assert_eq!(a.count("refusals", "connections_full"), 1);
    assert!(a.ibtun("peer").contains("raise `rxring`"));
    b.reaches(&a);
}
