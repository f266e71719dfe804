//! Separate networks that share an underlay, and so hear each other's multicast discovery.

use crate::lab::{DISCOVER, Lab, Node, until};

/// The endpoints that `peer show` lists, which include those that were refused.
fn listed(node: &Node<'_>) -> Vec<String> {
    let peers = node.json("peer show dev ibt0");
    let endpoint = |peer: &serde_json::Value| peer["endpoint"].as_str().unwrap().to_owned();
    peers.as_array().unwrap().iter().map(endpoint).collect()
}

#[test]
#[ignore = "needs root"]
fn tenants_on_different_ports_stay_apart_and_report_no_fault() {
    let lab = Lab::new();
    let key = format!("key-file {}", lab.write("key", &"secret".repeat(4)));
    let tenants = [(4755, ""), (4756, ""), (4757, "network-id 7"), (4758, &key)];
    // The second link of each tenant starts last, so every first link hears its requests.
    let [firsts, seconds] = [10, 20].map(|base| {
        let start = |(n, (port, rest))| lab.link(n, &format!("{DISCOVER} port {port} {rest}"));
        (base..).zip(tenants).map(start).collect::<Vec<_>>()
    });
    for (first, second) in firsts.iter().zip(&seconds) {
        first.pings(second);
    }
    for (node, partner) in firsts.iter().zip(&seconds).chain(seconds.iter().zip(&firsts)) {
        assert_eq!(listed(node), [partner.endpoint().to_string()]);
        let refusals = node.status()["refusals"].take();
        assert!(refusals.as_object().unwrap().values().all(|count| count == 0), "{refusals}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_seed_or_a_listed_peer_joins_links_on_different_ports() {
    let lab = Lab::new();
    let nodes = lab.lan([
        "",
        "port 4756 seed 198.51.100.1:4755",
        "port 4757 peer 198.51.100.1:4755 peer 198.51.100.2:4756",
    ]);
    for node in &nodes {
        until("every address", || node.ibtun("neigh").matches("10.9.0.").count() == 2);
        // The addresses must then be resolved again, which multicast cannot do.
        node.run("ibtun neigh flush dev ibt0; for n in 1 2 3; do ping -c 1 -W 30 10.9.0.$n; done");
    }
}
