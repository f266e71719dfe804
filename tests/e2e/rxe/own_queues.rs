//! How many peers `receive own` has room for.

use std::net::SocketAddr;

use ibtun::rail::verbs::Verbs;
use ibtun::rail::{BufferCounts, ConnId, Fabric, FabricEvent, ReceiveMode};
use ibtun::wire::{Hello, Refusal, Reply};
use ibtun::worker::SendBuffers;

use crate::lab::{Lab, eventually, is_helper};
use crate::portable::impostor::{End, TERMS, hello_from};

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
        let verdicts = (0..21).map(|queue| {
            let id = ConnId::outbound(queue.into());
            end.fabric.connect(id, link, Hello { queue, ..hello_from(9) }.emit(), TERMS).unwrap();
            eventually(|| match end.fabric.event() {
                Some(FabricEvent::Established(_, reply, _) | FabricEvent::Refused(_, reply)) => {
                    Ok(Reply::parse(&reply).unwrap().0.err())
                }
                other => Err(format!("a reply, not {other:?}")),
            })
        });
        let mut expected = vec![None; 20];
        expected.push(Some(Refusal::Busy));
        return assert_eq!(verdicts.collect::<Vec<_>>(), expected);
    }
    let lab = Lab::new();
    let [a, b] = lab.mesh(["queues 1 receive own rxring 16", ""]);
    a.ibtun("neigh add 10.9.0.9 lladdr 198.51.100.1:9 dev ibt0");
    lab.run_helper();
    assert_eq!(a.count("refusals", "connections_full"), 1);
    assert!(a.ibtun("peer").contains("raise `rxring`"));
    b.reaches(&a);
}
