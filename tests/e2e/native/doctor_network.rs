//! The faults of the network around a link, each staged and then cured by what `doctor` prints.

use crate::lab::{Lab, Node, Switch};
use crate::mission::traffic::transfer;
use crate::native::doctor::finding;

const DISCOVER: &str = "local eth1 discover on allow 198.18.0.0/16 peer-timeout 1";
/// What a host with a default-deny firewall has at the least.
const DENY: &str = "nft add table inet guard
    nft 'add chain inet guard in { type filter hook input priority 0; policy drop; }'
    nft add rule inet guard in ct state established,related accept";

fn doctor(node: &Node<'_>) -> String {
    node.inside("ibtun -j doctor")
}

/// Runs the cure of a finding that is about this host, and returns its message.
#[track_caller]
fn cure(node: &Node<'_>, words: &str) -> String {
    let found = finding(node.lab, &doctor(node), words);
    assert!(found["status"] == "fault" && found["on"].is_null(), "{found}");
    node.run(&format!("{};", found["cure"].as_str().unwrap()));
    found["message"].as_str().unwrap().into()
}

#[track_caller]
fn are_well(nodes: &[&Node<'_>]) {
    for node in nodes {
        let findings = node.lab.sh.insist(&doctor(node));
        assert!(!findings.contains("probe"), "{findings}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_healthy_cluster_has_no_fault_even_just_after_a_member_has_left() {
    let lab = Lab::new();
    let key = lab.write("key", "a secret that is long enough");
    let switch = Switch::new(&lab);
    let nodes = [1, 2, 3, 4].map(|n| {
        let node = switch.host(n, 2);
        node.start_on_ports(&format!("local 198.18.0.0/16 discover on key-file {key}"));
        node
    });
    for node in &nodes {
        for other in &nodes {
            node.reaches(other);
        }
    }
    let before = nodes[1].json("peer");
    let (left, stay) = nodes.split_last().unwrap();
    left.ibtun("link del ibt0");
    // Probes on two paths to one peer overlap only now and then.
    are_well(&stay.iter().collect::<Vec<_>>().repeat(10));
    // A probe must not pass for the link whose name it uses.
    assert_eq!(nodes[1].json("peer")[0]["node"], before[0]["node"]);
    assert_eq!(nodes[0].json("peer ping 198.18.2.2 dev ibt0 size 65535")[0]["size"], 65535);
}

#[test]
#[ignore = "needs root"]
fn a_switch_with_a_smaller_mtu_than_the_hosts() {
    let lab = Lab::new();
    let [a, b] = Switch::new(&lab).pair(1, "local eth1 peer-timeout 1");
    for node in [&a, &b] {
        // A switch in software would take a super-packet whole.
        node.run(
            "ethtool -K eth1 tso off gso off >/dev/null; nft add table netdev narrow
             nft 'add chain netdev narrow in { type filter hook ingress device eth1 priority 0; }'
             nft add rule netdev narrow in ip length gt 1500 drop",
        );
    }
    let ping = |size| a.inside(&format!("ibtun peer ping 198.18.1.2 dev ibt0 size {size}"));
    lab.sh.run(&ping(1444));
    lab.sh.fails(&ping(1445), 2, &["not a message of 1445 bytes"]);
    assert!(cure(&a, "more than 1444 bytes").contains("its MTU is 1500, while eth1 has mtu 9000"));
    are_well(&[&a, &b]);
    transfer(&a, &b, "10.9.0.2", 1);
}

#[test]
#[ignore = "needs root"]
fn a_firewall_here_that_drops_the_links_port() {
    let lab = Lab::new();
    let [a, b] = Switch::new(&lab).pair(1, "local eth1 peer-timeout 1");
    let nft = format!("{DENY}; nft add rule inet guard in tcp dport 4755 drop");
    for (rules, name) in
        [(&*nft, "nftables"), ("iptables -A INPUT -p tcp --dport 4755 -j DROP", "iptables")]
    {
        a.run(rules);
        assert_eq!(finding(&lab, &doctor(&b), "198.18.1.1:4755")["on"], "198.18.1.1");
        let message = cure(&a, "cannot be reached from 198.18.1.2:4755");
        assert!(message.contains(name) && message.ends_with("let in tcp port 4755"), "{message}");
        are_well(&[&a, &b]);
        a.reaches(&b);
    }
}

#[test]
#[ignore = "needs root"]
fn a_firewall_on_the_way_is_not_taken_for_one_here() {
    let lab = Lab::new();
    let [a, b] = Switch::new(&lab).pair(1, "local eth1 peer-timeout 1");
    let block = |node: &Node<'_>| node.run("iptables -A OUTPUT -p tcp --dport 4755 -j DROP");
    block(&b);
    let (status, said) = lab.sh.attempt(&doctor(&a));
    assert!(status == 2 && said.contains("or on the way drops tcp port 4755"), "{said}");
    block(&a);
    let said = lab.sh.attempt(&doctor(&a)).1;
    assert!(
        said.contains("between them drops tcp port 4755") && !said.contains("firewall"),
        "{said}"
    );
}

#[test]
#[ignore = "needs root"]
fn a_host_that_is_isolated_by_its_firewall_or_has_nobody_to_talk_to() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = [1, 2].map(|n| switch.host(n, 1));
    b.start_on_ports("local eth1");
    let found = finding(&lab, &doctor(&b), "has no peers");
    b.run(&found["cure"].as_str().unwrap().replace("CIDR", "198.18.0.0/16"));
    assert_eq!(finding(&lab, &doctor(&b), "nobody answers its multicast")["status"], "fault");

    a.run(DENY);
    a.start_on_ports(DISCOVER);
    let message = cure(&a, "has no peers, and this host's firewall");
    assert!(message.ends_with("tcp port 4755, udp port 4755"), "{message}");
    a.reaches(&b);
    are_well(&[&a, &b]);
}

#[test]
#[ignore = "needs root"]
fn a_host_that_finds_no_free_address_in_its_subnet() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = [255, 2].map(|n| switch.host_at(n, &[format!("198.18.1.{n}/16")]));
    for node in [&a, &b] {
        node.run(&format!("ibtun link add ibt0 fabric tcp subnet 10.9.0.0/24 {DISCOVER} up"));
    }
    let found = finding(&lab, &doctor(&a), "has no address in 10.9.0.0/24");
    a.run(&found["cure"].as_str().unwrap().replace("ADDRESS/LENGTH", "10.9.0.1/24"));
    a.reaches(&b);
    are_well(&[&a, &b]);
}
