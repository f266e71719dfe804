//! Whoever runs every cure that `doctor` prints loses nothing, and lets nobody in.

use serde_json::Value;

use crate::lab::{DISCOVER, Lab, Node, Switch, quote, until};
use crate::native::doctor::finding;

fn doctor(node: &Node<'_>) -> String {
    format!("{} ibtun -n {} -j doctor", node.lab.under, node.ns)
}

fn findings(lab: &Lab, doctor: &str) -> Vec<Value> {
    serde_json::from_str(&lab.sh.attempt(&format!("{doctor} 2>/dev/null")).1).unwrap()
}

/// Checks that `doctor` names a refusal, and that its only cure is to run `doctor` at the peer.
#[track_caller]
fn only_explains(node: &Node<'_>, words: &str) {
    let found = findings(node.lab, &doctor(node));
    let text = Value::from(found.clone()).to_string();
    assert!(text.contains(words) && !text.contains("Copy the file"), "{text}");
    assert!(found.iter().all(|it| it["cure"].is_null() || it["cure"] == "ibtun doctor"), "{text}");
}

#[test]
#[ignore = "needs root"]
fn two_healthy_networks_that_discover_each_other_are_no_fault() {
    let lab = Lab::new();
    let modes = [(1, "ip"), (2, "ip"), (3, "ethernet"), (4, "ethernet")];
    let nodes = modes.map(|(n, mode)| lab.link(n, &format!("{DISCOVER} mode {mode}")));
    for node in &nodes {
        until("every link", || node.json("peer").as_array().unwrap().len() == 3);
    }
    for node in [&nodes[0], &nodes[2]] {
        only_explains(node, "other mode");
        lab.sh.run(&doctor(node));
    }
}

#[test]
#[ignore = "needs root"]
fn no_cure_lets_in_a_host_that_was_shut_out_or_is_of_another_network() {
    let lab = Lab::new();
    let [old, new] = ["old", "new"].map(|it| format!("key-file {}", lab.write(it, &it.repeat(8))));
    let [a, b] = lab.mesh([old.as_str(); 2]);
    for (change, undo, words) in [
        (new.as_str(), old.as_str(), "did not prove a key that this link accepts"),
        ("network-id 7", "network-id 0", "is in network"),
    ] {
        a.ibtun(&format!("link set ibt0 {change}"));
        only_explains(&a, words);
        only_explains(&b, words);
        a.ibtun(&format!("link set ibt0 {undo}"));
    }
    a.run("ibtun neigh del 10.9.0.2 dev ibt0; ibtun neigh del fd09::2 dev ibt0");
    only_explains(&b, "does not list this endpoint");

    let c = lab.link(3, &format!("{old} mode ethernet"));
    crate::lab::introduce(&[&a, &c]);
    only_explains(&a, "the same `mode`");
}

#[test]
#[ignore = "needs root"]
fn no_cure_weakens_the_encryption_of_a_peer() {
    let lab = Lab::new();
    let secret = "a secret that is long enough";
    let strict = format!("key-file {} encrypt on", lab.write("strict", &format!("{secret}\nnone")));
    let behind = format!("key-file {}", lab.write("behind", &format!("none\n{secret}")));
    let [a, b] = lab.mesh([&strict, &behind]);
    let found = finding(&lab, &doctor(&b), "has `encrypt on`");
    assert!(found["on"].is_null(), "{found}");
    lab.write("behind", secret);
    lab.sh.run(found["cure"].as_str().unwrap());
    b.reaches(&a);
    assert_eq!(a.status()["settings"]["encrypt"], "on");
}

#[test]
#[ignore = "needs root"]
fn cures_keep_the_other_values_of_a_list_and_take_no_address_from_another_host() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, _b] = [255, 2].map(|n| switch.host_at(n, &[format!("198.18.1.{n}/16")]));
    a.run(
        "ibtun link add ibt0 fabric tcp local eth1 address 10.7.0.1/24 subnet 10.8.0.0/16 \
         subnet 10.9.0.0/24 allow 198.18.0.0/16 up",
    );
    let found = finding(&lab, &a.inside("ibtun -j doctor"), "has no address in 10.9.0.0/24");
    a.run(&found["cure"].as_str().unwrap().replace("ADDRESS/LENGTH", "10.9.0.1/24"));
    let found = finding(&lab, &a.inside("ibtun -j doctor local 198.18.1.2"), "is not an address");
    a.tries(&format!("{};", found["cure"].as_str().unwrap()));
    let addresses = a.run("ip -4 -br address");
    let has =
        ["10.7.0.1/", "10.8.1.255/", "10.9.0.1/", "198.18.1.2/"].map(|it| addresses.contains(it));
    assert_eq!(has, [true, true, true, false], "{addresses}");
}

#[test]
#[ignore = "needs root"]
fn a_cure_changes_the_device_of_the_namespace_that_was_checked() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = [1, 2].map(|n| switch.host(n, 1));
    a.start_on_ports("local eth1");
    for node in [&a, &b] {
        node.run("ip link set eth1 down");
    }
    let found = finding(&lab, &b.inside(&format!("ibtun -n {} -j doctor", a.ns)), "eth1 is down");
    b.run(&format!("bash -c {}", quote(found["cure"].as_str().unwrap())));
    assert_eq!([&a, &b].map(|node| node.run("ip link show up").contains("eth1")), [true, false]);
}

#[test]
#[ignore = "needs root"]
fn no_cure_overrides_a_firewall_rule_that_blocks_one_host() {
    let lab = Lab::new();
    let [a, _b] = Switch::new(&lab).pair(1, "local eth1 peer-timeout 1");
    a.run(
        "nft add table inet guard
         nft 'add chain inet guard in { type filter hook input priority 0; }'
         nft add rule inet guard in ip saddr 198.18.1.2 drop",
    );
    let found = findings(&lab, &a.inside("ibtun -j doctor"));
    let firewall = found.iter().find(|it| it["check"] == "firewall").unwrap();
    assert!(firewall["cure"].is_null(), "{firewall}");
}
