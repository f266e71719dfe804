//! Random faults of one of two ports, under traffic that must lose nothing.

use serde_json::Value;

use super::{Node, Paced, eventually, setting};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortFault {
    /// Nothing that the port sends arrives.
    Silence,
    PulledCable,
    /// The port loses its RDMA device, or on tcp its address.
    Removal,
}

/// Two hosts with two ports each, which can be broken.
pub trait Ports {
    /// Begins or ends a fault of port 0 or 1 of host 0 or 1.
    fn set_fault(&self, host: usize, port: usize, fault: PortFault, is_broken: bool);

    /// Repairs what a fault has broken in the kernel.
    fn mend(&self, _host: usize, _port: usize) {}
}

/// The state of the path that uses this port of both hosts, if the link knows it.
fn path(node: &Node<'_>, subnet: &str) -> Value {
    let is_it = |path: &Value| {
        ["local", "endpoint"].iter().all(|end| path[end].as_str().unwrap().starts_with(subnet))
    };
    node.paths().into_iter().find(is_it).unwrap_or_default()
}

/// Breaks the port that carries the traffic, `IBTUN_TEST_FAILOVERS` times, in a way that is chosen at
/// random. `subnets` has the beginning of each port's addresses.
pub fn outlast_faults(ports: &impl Ports, subnets: [&str; 2], links: &[Node<'_>; 2], paced: Paced) {
    let [a, b] = links;
    let workers = [a.workers(), b.workers()];
    let books = || {
        links.each_ref().map(|it| format!("{} {}", it.status()["drops"], it.status()["messages"]))
    };
    let sent = || subnets.map(|subnet| path(a, subnet)["tx_bytes"].as_u64().unwrap_or(0));
    let (rounds, mut random) = (setting("IBTUN_TEST_FAILOVERS", 8), fastrand::Rng::new());
    let mut kinds = Vec::new();
    for round in 0..rounds {
        // Every four rounds have each kind of fault once. `None` stands for `peer reset`.
        if kinds.is_empty() {
            kinds = vec![
                Some(PortFault::Silence),
                Some(PortFault::PulledCable),
                Some(PortFault::Removal),
                None,
            ];
            random.shuffle(&mut kinds);
        }
        let before = sent();
        assert!(paced.flows(), "before round {round}: {:?}", books());
        let after = sent();
        let port =
            usize::from(after[1].saturating_sub(before[1]) > after[0].saturating_sub(before[0]));
        let (host, fault, subnet) = (random.usize(..2), kinds.pop().unwrap(), subnets[port]);
        let what = format!("round {round}, {fault:?} of port {port} of host {host}");
        let Some(fault) = fault else {
            let peer = links[host].json("peer show dev ibt0")[0]["endpoint"].clone();
            links[host].ibtun(&format!("peer reset {} dev ibt0", peer.as_str().unwrap()));
            assert!(paced.flows(), "{what}: {:?}", books());
            continue;
        };
        ports.set_fault(host, port, fault, true);
        assert!(paced.flows(), "{what}: {:?}", books());
        eventually(|| {
            let path = path(a, subnet);
            (path["state"] != "ACTIVE").then_some(()).ok_or(format!("{what}: a failure in {path}"))
        });
        ports.set_fault(host, port, fault, false);
        // The path need not have proved steady, because it is used as soon as it is the only one.
        eventually(|| {
            ports.mend(host, port);
            // A link tests its failed paths only while it is sending.
            let senders =
                links.iter().filter(|node| node.n == a.n || node.json("peer")[0]["outbound"] != 0);
            let paths: Vec<_> = senders.map(|node| path(node, subnet)).collect();
            let answers = |path: &Value| {
                !path.is_null() && (path["state"] != "FAILED" || path["held_back"] == true)
            };
            paths.iter().all(answers).then_some(()).ok_or(format!("{what}: an answer in {paths:?}"))
        });
    }
    println!("{} datagrams outlasted {rounds} faults: {:?}", paced.finish(), books());
    assert_eq!([a.workers(), b.workers()], workers);
    assert!(a.count("messages", "replayed") > 0, "no fault met a message");
}
