//! Links with several ports: how their traffic spreads, and where it goes when one fails.

use serde_json::{Value, json};

use crate::lab::{Flows, Lab, Node, Probe, Switch, eventually, until};
use crate::native::doctor::finding;

const ALL: &str = "local 198.18.0.0/16";
const BOTH: [&str; 2] = ["ACTIVE"; 2];

impl Node<'_> {
    fn rail_states(&self) -> Vec<Value> {
        self.status()["rails"]
            .as_array()
            .unwrap()
            .iter()
            .map(|rail| rail["state"].clone())
            .collect()
    }

    fn sent_on(&self, port: u8) -> u64 {
        let shown = self.lab.sh.json(&format!("ip -n {} -j -s link show eth{port}", self.ns));
        shown[0]["stats64"]["tx"]["bytes"].as_u64().unwrap()
    }

    /// Sends one stream to `to` over ports that it can fill, and checks that each carries a megabyte.
    fn fills_ports(&self, to: &Node<'_>, ports: u8) {
        let before: Vec<_> = (1..=ports).map(|port| self.sent_on(port)).collect();
        let shape = |verb: &str, how: &str| {
            for port in 1..=ports {
                self.run(&format!("tc qdisc {verb} dev eth{port} root {how}"));
            }
        };
        shape("add", "tbf rate 40mbit burst 128k latency 50ms");
        self.iperf(to, &format!("-c {} -t 3", to.address()));
        shape("del", "");
        for (port, before) in (1..).zip(before) {
            assert!(self.sent_on(port) > before + 1_000_000, "eth{port}: {:?}", self.paths());
        }
    }
}

#[test]
#[ignore = "needs root"]
fn one_neighbour_entry_is_enough_for_one_stream_to_use_four_ports_even_on_one_core() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = [1, 2].map(|n| switch.host(n, 4));
    a.run(&format!("taskset -c 0 ibtun link add ibt0 fabric tcp {ALL} address 10.9.0.1/24 up"));
    b.start_on_ports("local eth1 local eth2 local 198.18.3.2 local 198.18.4.0/24");
    a.ibtun("neigh add 10.9.0.2 lladdr 198.18.3.2 dev ibt0");
    b.ibtun("neigh add 10.9.0.1 lladdr 198.18.3.1 dev ibt0");
    let _flows = Flows::start(&a, &b);
    a.awaits_paths(&["ACTIVE"; 4]);
    a.fills_ports(&b, 4);
    b.fills_ports(&a, 4);
    assert_eq!(a.status()["local"], "198.18.1.1");
    assert_eq!([&a, &b].map(|node| node.count("tables", "peers")), [1, 1]);
}

#[test]
#[ignore = "needs root"]
fn traffic_leaves_a_pulled_cable_at_either_host_and_returns_in_order() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(2, ALL);
    let (_flows, probe) = (Flows::start(&a, &b), Probe::start(&a, &b));
    for (host, port, cause) in [(&a, 1, "rail_down"), (&b, 2, "peer_rail_down")] {
        a.awaits_paths(&BOTH);
        switch.plug(host, port, false);
        let (mut states, index) = (BOTH, usize::from(port - 1));
        states[index] = "FAILED";
        assert_eq!(a.awaits_paths(&states)[index]["cause"], cause);
        assert_eq!(host.rail_states()[index], "DOWN");
        assert!(host.ibtun("link").contains("LOWER_UP"));
        probe.flows();
        switch.plug(host, port, true);
    }
    a.awaits_paths(&BOTH);

    for port in [1, 2] {
        switch.plug(&a, port, false);
    }
    until("no carrier", || a.ibtun("link").contains("NO-CARRIER"));
    // The port that the neighbour entries name stays out.
    switch.plug(&a, 2, true);
    probe.finish();
}

#[test]
#[ignore = "needs root"]
fn traffic_leaves_a_silent_path_without_a_timeout_and_returns_to_it() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(2, &format!("{ALL} peer-timeout 10"));
    let (_flows, probe) = (Flows::start(&a, &b), Probe::start(&a, &b));
    for _ in 0..2 {
        a.awaits_paths(&BOTH);
        switch.silence(&b, 1, true);
        assert_eq!(a.awaits_paths(&["FAILED", "ACTIVE"])[0]["cause"], "silent");
        probe.flows();
        switch.silence(&b, 1, false);
    }
    assert_eq!((a.count("drops", "teardown"), b.count("messages", "missed")), (0, 0));
    a.awaits_paths(&BOTH);
    probe.finish();
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_is_stopped_for_a_while_stays_on_its_paths() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(2, &format!("{ALL} queues 1 peer-timeout 60"));
    let (_flows, probe) = (Flows::start(&a, &b), Probe::start(&a, &b));
    a.awaits_paths(&BOTH);
    let connections = || a.count("connections", "outbound");
    until("only the rings", || connections() == 2);
    let reconnects = || a.json("-s peer")[0]["reconnects"].clone();
    let before = reconnects();
    for _ in 0..3 {
        b.freeze();
        let dropped = a.count("drops", "ring_full");
        until("the lanes to fill", || a.count("drops", "ring_full") > dropped);
        b.thaw();
        probe.flows();
        assert_eq!(connections(), 2);
    }
    assert_eq!(reconnects(), before);
    assert!(!a.log().contains("has failed"), "{}", a.log());
}

#[test]
#[ignore = "needs root"]
fn rails_come_and_go_with_the_settings_and_with_the_addresses_in_a_subnet() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(3, "local eth1 queues 3");
    let (_flows, probe) = (Flows::start(&a, &b), Probe::start(&a, &b));
    a.awaits_paths(&["ACTIVE"]);
    let workers = a.workers();
    for node in [&a, &b] {
        node.ibtun(&format!("link set ibt0 {ALL}"));
    }
    a.awaits_paths(&["ACTIVE"; 3]);

    a.run("ip address del 198.18.3.1/24 dev eth3");
    until("two rails", || a.rail_states() == ["UP", "UP"]);
    a.run("ip address add 198.18.3.9/24 dev eth3");
    until("the new address", || {
        a.paths().iter().any(|it| it["local"] == "198.18.3.9" && it["state"] == "ACTIVE")
    });

    // The peer lists this link by the address that goes.
    a.ibtun("link set ibt0 local eth2");
    assert_eq!(a.rail_states(), ["UP"]);
    b.reaches(&a);
    probe.finish();
    lab.sh.insist(&b.inside("ibtun doctor"));
    for name in ["eth9", "ibt0"] {
        lab.sh.fails(&a.inside(&format!("ibtun link set ibt0 standby {name}")), 2, &[name]);
    }
    assert!(a.ibtun("link set ibt0 allow 2001:db8::/32").contains("stands for IPv4 addresses"));
    assert_eq!(a.workers(), workers);
}

#[test]
#[ignore = "needs root"]
fn an_address_that_has_left_a_host_is_no_longer_one_of_its_endpoints() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(2, ALL);
    b.ibtun("link set ibt0 local 198.18.1.2 local 198.18.2.2");
    a.pings(&b);
    let names_it = || a.paths().iter().any(|path| path["endpoint"] == "198.18.2.2:4755");
    until("the endpoint", names_it);
    b.run("ip address flush dev eth2");
    until("the endpoint to go", || !names_it());
    assert_eq!(b.rail_states(), ["UP", "WAITING"]);
}

#[test]
#[ignore = "needs root"]
fn a_standby_rail_carries_traffic_only_while_no_other_does() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(2, "local eth1 standby eth2 queues 2");
    let (_flows, probe) = (Flows::start(&a, &b), Probe::start(&a, &b));
    a.awaits_paths(&["ACTIVE", "STANDBY"]);
    a.fills_ports(&b, 1);
    assert_eq!(a.paths()[1]["tx_bytes"], 0);
    switch.plug(&b, 1, false);
    a.awaits_paths(&["FAILED", "ACTIVE"]);
    probe.flows();
    switch.plug(&b, 1, true);
    a.awaits_paths(&["ACTIVE", "STANDBY"]);
    probe.finish();

    for (settings, standby) in [
        ("local 198.18.0.0/16 standby eth2", "198.18.2.1"),
        ("local eth2 standby 198.18.0.0/16", "198.18.1.1"),
    ] {
        a.ibtun(&format!("link set ibt0 {settings}"));
        let status = a.status();
        let rails = status["rails"].as_array().unwrap().iter().filter(|it| it["standby"] == true);
        assert_eq!(rails.map(|it| &it["local"]).collect::<Vec<_>>(), [standby]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_neighbour_with_two_endpoints_is_reached_though_the_first_has_never_worked() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = [1, 2].map(|n| switch.host(n, 2));
    switch.plug(&b, 1, false);
    for (node, other) in [(&a, 2), (&b, 1)] {
        node.start_on_ports(ALL);
        let lladdrs = format!("lladdr 198.18.1.{other} lladdr 198.18.2.{other}");
        node.ibtun(&format!("neigh add 10.9.0.{other} {lladdrs} dev ibt0"));
    }
    a.kill("KILL");
    a.run("ibtun link add ibt0");
    a.reaches(&b);
    let entry = "10.9.0.2 dev ibt0 lladdr 198.18.1.2:4755 lladdr 198.18.2.2:4755 PERMANENT\n";
    assert_eq!(a.ibtun("-4 neigh"), entry);
    let row = r#""10.9.0.2" = ["198.18.1.2:4755", "198.18.2.2:4755"]"#;
    assert!(a.ibtun("link showconf ibt0").contains(row));
}

#[test]
#[ignore = "needs root"]
fn members_with_different_numbers_of_ports_are_one_peer_each_and_get_a_broadcast_once() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let nodes = [(1, 3), (2, 2), (3, 1)].map(|(n, ports)| switch.host(n, ports));
    for node in &nodes {
        node.start_on_ports(&format!("{ALL} discover on allow 198.18.0.0/16"));
        node.run("sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0");
    }
    for (node, other) in nodes.iter().zip([1, 2, 0]) {
        node.reaches(&nodes[other]);
        until("two peers", || node.count("tables", "peers") == 2);
    }
    let said = nodes[0].run("ping -nb -c 2 -i 0.2 -w 60 10.9.0.255");
    for n in [2, 3] {
        assert!(said.matches(&format!("10.9.0.{n}: icmp_seq=1 ")).count() == 1, "{said}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_rail_that_is_down_and_its_paths_show_in_events_metrics_and_doctor() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(2, ALL);
    let _flows = Flows::start(&a, &b);
    a.awaits_paths(&BOTH);
    let lines = lab.write("lines", "");
    a.spawn(&format!("ibtun -j monitor >{lines}"));
    let hears = |wanted: Value| {
        eventually(|| {
            let lines = std::fs::read_to_string(&lines).unwrap();
            let mut events = lines.lines().filter_map(|it| serde_json::from_str::<Value>(it).ok());
            let is_it = |it: Value| {
                wanted.as_object().unwrap().iter().all(|(key, value)| it[key] == *value)
            };
            events.any(is_it).then_some(()).ok_or(format!("{wanted} in {lines}"))
        });
    };
    hears(json!({"event": "link"}));
    let speed = || a.run("ethtool ibt0 | grep Speed");
    until("the speed of both ports", || speed().contains("20000Mb/s"));
    a.fills_ports(&b, 2);
    for path in a.paths() {
        assert!(path["rate"].as_u64() > Some(0) && path["rtt_us"].as_u64() > Some(0), "{path}");
    }
    let metrics = a.ibtun("metrics");
    for name in ["rate_bytes_per_second", "rtt_seconds", "retransmissions_total"] {
        assert_eq!(metrics.matches(&format!("ibtun_path_{name}{{")).count(), 2, "{metrics}");
    }
    switch.plug(&a, 2, false);
    until("the speed of one port", || speed().contains("10000Mb/s"));
    hears(json!({"event": "rail", "local": "198.18.2.1", "state": "DOWN"}));
    hears(json!({"event": "path", "endpoint": "198.18.2.2:4755", "state": "FAILED"}));

    let shown =
        a.run("ibtun metrics | promtool check metrics; ibtun metrics; ibtun link; ibtun peer");
    for words in [
        r#"ibtun_rail_up{dev="ibt0",local="198.18.1.1",fabric="tcp"} 1"#,
        r#"ibtun_rail_up{dev="ibt0",local="198.18.2.1",fabric="tcp"} 0"#,
        r#"ibtun_path_failed{dev="ibt0",peer="198.18.1.2:4755",local="198.18.2.1",endpoint="198.18.2.2:4755",fabric="tcp"} 1"#,
        "state DOWN: the underlay port eth2 has no carrier",
        "path 198.18.2.1 to 198.18.2.2:4755 fabric tcp state FAILED cause rail_down",
    ] {
        assert!(shown.contains(words), "{words} in {shown}");
    }
    let (status, said) = lab.sh.attempt(&a.inside("ibtun doctor"));
    assert!(status == 2 && said.contains("the rail at 198.18.2.1 on tcp is not up"), "{said}");
    assert_eq!(said.contains("the fixes"), said.contains("  fix"), "{said}");
    b.reaches(&a);
    finding(&lab, &b.inside("ibtun -j doctor"), "the path from 198.18.2.2 to 198.18.2.1:4755");
}

#[test]
#[ignore = "needs root"]
fn an_idle_peer_that_has_gone_silent_does_not_stay_connected() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(1, &format!("{ALL} peer-timeout 1"));
    a.pings(&b);
    switch.silence(&b, 1, true);
    until("the peer to fail", || a.json("peer")[0]["state"] == "FAILED");
}

#[test]
#[ignore = "needs root"]
fn doctor_takes_a_silent_cable_to_an_idle_peer_for_a_fault() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(2, ALL);
    a.pings(&b);
    switch.silence(&b, 2, true);
    let found =
        finding(&lab, &a.inside("ibtun -j doctor"), "the path from 198.18.2.1 to 198.18.2.2:4755");
    assert_eq!(found["status"], "fault");
}

#[test]
#[ignore = "needs root"]
fn doctor_says_that_fabric_auto_has_found_no_rdma_device() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let a = switch.host(1, 1);
    a.ibtun("link add ibt0 fabric auto local eth1 address 10.9.0.1/24 allow 198.18.1.2 up");
    until("the note", || a.ibtun("doctor").contains("none of its ports has an RDMA device"));
}

/// The commands of the manual's block that has these words, as host `n` would type them.
fn recipe(words: &str, n: u8) -> String {
    let block = crate::manual::block(include_str!("../../../docs/rails.md"), words);
    let block = block.replace("link add ibt0", "link add ibt0 fabric tcp");
    ["10.9.0.", "192.0.2.", "192.0.2.10"].iter().fold(block, |block, prefix| {
        [" ", "/"].iter().fold(block, |block, end| {
            block.replace(&format!("{prefix}1{end}"), &format!("{prefix}{n}{end}"))
        })
    })
}

#[test]
#[ignore = "needs root"]
fn the_manuals_recipe_for_two_subnets_uses_both_ports() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = [1, 2]
        .map(|n| switch.host_at(n, &[format!("192.0.2.{n}/24"), format!("198.51.100.{n}/24")]));
    for node in [&a, &b] {
        node.run(&recipe("allow 198.51.100.0/24", node.n));
    }
    let _flows = Flows::start(&a, &b);
    a.awaits_paths(&BOTH);
    a.fills_ports(&b, 2);
    lab.sh.insist(&a.inside("ibtun doctor"));
}

#[test]
#[ignore = "needs root"]
fn two_ports_on_one_subnet_work_by_the_manuals_recipe_or_by_doctors_cures() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = [1, 2]
        .map(|n| switch.host_at(n, &[format!("192.0.2.{n}/24"), format!("192.0.2.10{n}/24")]));
    let doctor = b.inside("ibtun -j doctor local eth1 local eth2");
    let names = [1, 2].map(|port| {
        let found = finding(&lab, &doctor, &format!("eth{port}, which has"));
        found["cure"].as_str().unwrap().split(" type rxe").next().unwrap().to_owned()
    });
    assert_ne!(names[0], names[1], "two RDMA devices would have one name");
    for words in ["eth1 shares", "eth2 shares", "leave by another port"] {
        b.run(&format!("{};", finding(&lab, &doctor, words)["cure"].as_str().unwrap()));
    }
    a.run(&recipe("arp_ignore", 1));
    b.start_on_ports("local 192.0.2.0/24 discover on allow 192.0.2.0/24");
    let (_flows, probe) = (Flows::start(&a, &b), Probe::start(&a, &b));
    let count = |state: &str| a.paths().iter().filter(|path| path["state"] == state).count();
    a.reaches(&b);
    until("two paths", || count("ACTIVE") >= 2);
    for (from, to) in [(&a, &b), (&b, &a)] {
        from.fills_ports(to, 2);
        lab.sh.insist(&from.inside("ibtun doctor"));
    }
    // Each port has a path to both of the other host's.
    for (host, port, failed) in [(&a, 1, 2), (&b, 2, 3)] {
        switch.plug(host, port, false);
        until("its paths to fail", || count("FAILED") == failed);
        probe.flows();
    }
    probe.finish();
}
