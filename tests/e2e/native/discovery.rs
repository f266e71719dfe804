//! Links that find each other.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::json;

use crate::lab::{DISCOVER, Lab, Node, PATIENT, fabric, until};

/// Starts links that have nothing but an address and these settings, and has each ping all others.
pub fn all_ping_each_other(lab: &Lab, count: u8, settings: &str) {
    let start = |n| {
        let site = lab.site(n);
        lab.sh.run(&format!(
            "{} ibtun link add ibt0 fabric {} local 198.51.100.{n} netns {} \
             address 10.9.0.{n}/24 {DISCOVER} {settings} up",
            lab.under,
            fabric(),
            site.ns
        ));
        site
    };
    let nodes: Vec<_> = (1..=count).map(start).collect();
    for node in &nodes {
        node.run(&format!("for n in {{1..{count}}}; do ping -nq -c 1 -W 30 10.9.0.$n; done"));
    }
    for node in &nodes {
        assert_eq!(node.comes_to_rest()["tables"]["peers"], count - 1);
    }
}

/// Lets no socket on the underlay join a group, until it is dropped.
struct NoMulticast<'a>(&'a Lab);

impl NoMulticast<'_> {
    fn limit(&self, groups: u32) {
        self.0
            .sh
            .run(&format!("{} sysctl -w net.ipv4.igmp_max_memberships={groups}", self.0.under));
    }
}

impl Drop for NoMulticast<'_> {
    fn drop(&mut self) {
        self.limit(20);
    }
}

#[test]
#[ignore = "needs root"]
fn eight_links_find_each_other_through_one_seed_where_there_is_no_multicast() {
    let lab = Lab::new();
    let block = NoMulticast(&lab);
    block.limit(0);
    all_ping_each_other(&lab, 8, "seed 198.51.100.3");
    let logs = lab.sh.run("cat \"$IBTUN_RUNTIME_DIR\"/*.log");
    assert_eq!(logs.matches("cannot join the multicast group").count(), 8);
}

#[test]
#[ignore = "needs root"]
fn the_underlay_may_be_ipv6_and_with_a_network_id_the_ports_may_differ() {
    let lab = Lab::new();
    let [a, b] = lab.lan([
        "local 2001:db8::1 allow 2001:db8::/64 network-id 7",
        "local 2001:db8::2 allow 2001:db8::/64 network-id 7 port 9",
    ]);
    a.pings(&b);
    b.run("ping -c 1 -W 30 fd09::1");
}

fn holder(node: &Node<'_>, address: &str) -> serde_json::Value {
    node.json(&format!("neigh show {address}"))[0]["lladdr"].take()
}

#[test]
#[ignore = "needs root"]
fn an_address_is_asked_for_follows_its_move_and_is_reported_if_two_have_it() {
    let lab = Lab::new();
    let [a, b, c] = lab.lan(["", "", ""]);
    a.run("ibtun neigh flush dev ibt0; ping -c 1 -W 30 10.9.0.2");
    let entry = json!({"dst": "10.9.0.2", "dev": "ibt0", "lladdr": "198.51.100.2:4755", "state": ["REACHABLE"]});
    assert_eq!(a.json("neigh get 10.9.0.2 dev ibt0"), json!([entry]));

    b.run("ip address add 10.9.0.100/24 dev ibt0");
    a.run("ping -c 1 -W 30 10.9.0.100");
    // Its old holder says no goodbye.
    b.freeze();
    c.run("ip address add 10.9.0.100/24 dev ibt0");
    until("the move", || holder(&a, "10.9.0.100") == "198.51.100.3:4755");
    a.run("ping -c 1 -W 30 10.9.0.100");
    b.thaw();
    for (node, other) in [(&a, 2), (&b, 3), (&c, 2)] {
        let error = node.awaits_error(other, &["duplicate"])["last_error"].take();
        assert!(error["message"].as_str().unwrap().contains("10.9.0.100"), "{error}");
    }

    a.ibtun("neigh add 10.9.0.100 lladdr 198.51.100.2 dev ibt0");
    c.run("ip address add 10.9.0.101/24 dev ibt0");
    until("the new address", || holder(&a, "10.9.0.101").is_string());
    assert_eq!(holder(&a, "10.9.0.100"), "198.51.100.2:4755");
}

#[test]
#[ignore = "needs root"]
fn an_address_that_nobody_has_and_a_peer_that_is_gone_are_unreachable() {
    let lab = Lab::new();
    let (a, b) = (lab.link(1, DISCOVER), lab.link(2, "peer-timeout 1"));
    b.ibtun("neigh add 10.9.0.3 lladdr 198.51.100.2:9 dev ibt0");
    for (node, address) in [(&a, "10.9.0.7"), (&a, "fd09::7"), (&b, "10.9.0.7"), (&b, "10.9.0.3")] {
        let said = node.tries(&format!("ping -n -c 1 -W 30 {address}"));
        assert!(
            said.contains("Host Unreachable") || said.contains("Address unreachable"),
            "{said}"
        );
    }
    assert_eq!(a.comes_to_rest()["drops"]["no_neighbour"], 2);
}

#[test]
#[ignore = "needs root"]
fn a_scan_of_an_empty_network_leaves_memory_bounded_and_members_reachable() {
    let lab = Lab::new();
    let [a, b] = lab.lan(["", ""]);
    a.run("ip route add 10.8.0.0/16 dev ibt0");
    a.pings(&b);
    let (socket, before) = (a.within(|| UdpSocket::bind("0.0.0.0:0")), a.memory());
    let (scanned, done) = (AtomicBool::new(false), AtomicBool::new(false));
    let most = std::thread::scope(|scope| {
        scope.spawn(|| {
            let start = std::time::Instant::now();
            let hosts = (0..=u16::MAX)
                .cycle()
                .take_while(|_| !done.load(Relaxed) && start.elapsed().as_secs() < 200);
            for host in hosts {
                socket
                    .send_to(&[0; 200], (Ipv4Addr::from(0x0a08_0000 + u32::from(host)), 9))
                    .unwrap();
                scanned.fetch_or(host == u16::MAX, Relaxed);
            }
        });
        until("the limit", || a.count("drops", "unresolved_full") > 0);
        a.reaches(&b);
        a.reaches(&lab.link(3, DISCOVER));
        let mut most = 0;
        until("the whole scan", || {
            most = a.memory().max(most);
            scanned.load(Relaxed) && a.count("drops", "no_neighbour") >= 4096
        });
        done.store(true, Relaxed);
        most
    });
    assert!(most < before + (16 << 10), "{before} KiB grew to {most}");
    a.comes_to_rest();
}

#[test]
#[ignore = "needs root"]
fn discovery_can_be_turned_on_and_off_and_outlasts_a_restart_of_either_end() {
    let lab = Lab::new();
    let (a, b) = (lab.link(1, PATIENT), lab.link(2, DISCOVER));
    a.ibtun(&format!("link set ibt0 {DISCOVER}"));
    a.pings(&b);
    b.kill("KILL");
    b.take_over();
    a.reaches(&b);
    a.ibtun("link set ibt0 discover off allow none");
    assert_eq!((a.json("neigh"), a.count("tables", "peers")), (json!([]), 0));
}
