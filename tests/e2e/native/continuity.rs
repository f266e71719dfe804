//! What a link has and knows carries over to its next daemon.

use serde_json::Value;

use crate::lab::{DISCOVER, Lab, Node, Probe, Switch, until};
use crate::native::adopt::{as_nobody, make_device};
use crate::native::ethernet::ETHERNET;

/// The probe checks the order of large and small datagrams, and the kernel gives fragments another
/// queue than whole packets.
const UNFRAGMENTED_ETHERNET: &str = "mode ethernet mtu 65520";

/// How often the carrier of the link's device has come or gone.
fn carrier_changes(node: &Node<'_>) -> u64 {
    let device = node.lab.sh.json(&format!("ip -n {} -j -s -s link show ibt0", node.ns));
    device[0]["stats64"]["tx"]["carrier_changes"].as_u64().unwrap()
}

fn lose_runtime_directory(lab: &Lab) {
    lab.sh.run("rm -r \"$IBTUN_RUNTIME_DIR\"");
}

/// Waits until some daemon has saved that it has learnt this address.
fn await_saved(lab: &Lab, address: &str) {
    lab.sh.insist(&format!("grep -F '{address}' \"$IBTUN_RUNTIME_DIR\"/*.learnt"));
}

#[test]
#[ignore = "needs root"]
fn a_working_link_has_operstate_up() {
    let lab = Lab::new();
    for node in [lab.link(1, ""), lab.link(2, ETHERNET)] {
        assert_eq!(node.status()["operstate"], "UP");
        node.ibtun("link restart ibt0");
        assert_eq!(node.status()["operstate"], "UP");
        node.kill("TERM");
        until("DOWN", || node.status()["operstate"] == "DOWN");
        node.take_over();
        until("UP", || node.status()["operstate"] == "UP");
    }
}

#[test]
#[ignore = "needs root"]
fn a_restart_keeps_the_carrier_and_the_order_of_a_flow_with_any_number_of_queues() {
    for mode in ["", UNFRAGMENTED_ETHERNET] {
        let lab = Lab::new();
        let [a, b] = lab.mesh([mode; 2]);
        // Datagrams that wait for ARP can be passed by later ones when the answer comes.
        a.pings(&b);
        let (changes, probe) = (carrier_changes(&a), Probe::start(&a, &b));
        for queues in [2, 5, 1] {
            probe.flows();
            a.ibtun(&format!("link restart ibt0 queues {queues}"));
            assert_eq!(carrier_changes(&a), changes);
            a.run(&format!("ip -d link show ibt0 | grep 'numqueues {queues} '"));
        }
        probe.finish();
        a.kill("KILL");
        until("the carrier to go", || carrier_changes(&a) == changes + 1);
    }
}

#[test]
#[ignore = "needs root"]
fn a_restart_gives_no_sender_an_icmp_error() {
    for mode in ["", UNFRAGMENTED_ETHERNET] {
        let lab = Lab::new();
        let [a, b] = lab.lan([mode; 2]);
        a.run("ip route add 10.20.0.2 via 10.9.0.2");
        b.run("ip address add 10.20.0.2 dev lo");
        // Datagrams that wait for ARP can be passed by later ones when the answer comes.
        a.pings(&b);
        a.spawn("ping -q -i 0 -l 64 10.20.0.2");
        let probe = Probe::start(&a, &b);
        for _ in 0..10 {
            probe.flows();
            a.ibtun("link restart ibt0");
        }
        let counters = lab.sh.json(&a.inside("nstat -asjz IcmpInDestUnreachs"));
        assert_eq!(counters["kernel"]["IcmpInDestUnreachs"], 0);
        probe.finish();
    }
}

#[test]
#[ignore = "needs root"]
fn a_restart_keeps_the_carrier_of_each_kind_of_adopted_device() {
    let lab = Lab::new();
    let a = Switch::new(&lab).host(1, 1);
    for kind in ["tun", "tun vnet_hdr", "tun multi_queue"] {
        make_device(&a, kind);
        lab.sh.run(&as_nobody(&a, "ibtun link add ibt0 adopt on fabric tcp local eth1"));
        let changes = carrier_changes(&a);
        lab.sh.run(&as_nobody(&a, "ibtun link restart ibt0; ibtun link restart ibt0"));
        assert_eq!(carrier_changes(&a), changes, "{kind}");
        lab.sh.run(&as_nobody(&a, "ibtun link del ibt0"));
        a.run("ip link del ibt0");
    }
}

#[test]
#[ignore = "needs root"]
fn a_restart_keeps_the_learnt_mac_addresses() {
    let lab = Lab::new();
    let [a, b] = lab.mesh([ETHERNET; 2]);
    a.reaches(&b);
    let mac = b.status()["address"].take();
    b.freeze();
    a.ibtun("link restart ibt0");
    assert_eq!(a.json("fdb show dev ibt0")[0]["mac"], mac);
}

#[test]
#[ignore = "needs root"]
fn a_mac_address_that_someone_else_has_set_stays_until_the_mac_setting_changes() {
    const FOREIGN: &str = "02:00:00:00:00:77";
    for settings in ["mode ethernet", "mode ethernet mac 02:00:00:00:00:01"] {
        let lab = Lab::new();
        let a = lab.link(1, settings);
        let mac = || a.status()["address"].take();
        a.run(&format!("ip link set ibt0 address {FOREIGN}"));
        for words in ["", "port 9"] {
            a.ibtun(&format!("link restart ibt0 {words}"));
            assert_eq!(mac(), FOREIGN);
        }
        a.kill("KILL");
        a.take_over();
        assert_eq!(mac(), FOREIGN);
        a.kill("TERM");
        lose_runtime_directory(&lab);
        a.start(settings);
        assert_eq!(mac(), FOREIGN);
        a.ibtun("link set ibt0 mac 02:00:00:00:00:02");
        assert_eq!(mac(), "02:00:00:00:00:02");
    }
}

#[test]
#[ignore = "needs root"]
fn members_find_each_other_after_any_kind_of_restart_without_seed_or_multicast() {
    for mode in ["", ETHERNET] {
        let lab = Lab::new();
        lab.sh.run(&format!("{} sysctl -w net.ipv4.igmp_max_memberships=0", lab.under));
        let settings = format!("seed 198.51.100.1 {mode}");
        let [seed, b, c] = lab.lan([settings.as_str(); 3]);
        seed.kill("KILL");
        for signal in ["TERM", "KILL"] {
            b.kill(signal);
            c.kill(signal);
            b.take_over();
            assert_eq!(b.count("tables", "peers"), 2);
            if mode.is_empty() {
                assert_eq!(b.json("neigh get 10.9.0.3 dev ibt0")[0]["lladdr"], "198.51.100.3:4755");
            }
            c.take_over();
            b.pings(&c);
        }
        b.ibtun("link restart ibt0");
        c.ibtun("link restart ibt0");
        c.pings(&b);
    }
}

#[test]
#[ignore = "needs root"]
fn what_a_killed_daemon_had_learnt_admits_nobody_whom_the_new_settings_refuse() {
    let lab = Lab::new();
    let [old, new] = ["old", "new"].map(|it| lab.write(it, &format!("a long and {it} secret key")));
    let keyed = format!("key-file {old}");
    let [a, b] = lab.lan([keyed.as_str(); 2]);
    let cases = [
        ("log warn", 1),
        ("allow 198.51.100.9", 0),
        ("discover off", 0),
        ("network-id 7", 0),
        (&format!("key-file {new}"), 0),
    ];
    for (change, peers) in cases {
        await_saved(&lab, "10.9.0.2");
        b.freeze();
        a.kill("KILL");
        lab.sh.run(&format!("{} ibtun link add ibt0 netns {} {change}", lab.under, a.ns));
        assert_eq!(a.count("tables", "peers"), peers, "{change}");
        assert_eq!(a.ibtun("neigh show").contains("10.9.0.2"), peers == 1, "{change}");
        a.ibtun("link del ibt0");
        b.thaw();
        a.start(&format!("{DISCOVER} {keyed} up"));
    }
}

#[test]
#[ignore = "needs root"]
fn a_peer_is_reached_after_a_restart_at_the_other_endpoints_that_it_has_named() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(2, "local eth1 local eth2");
    a.pings(&b);
    b.pings(&a);
    // Each host is now listed only at an endpoint that it no longer has.
    for node in [&a, &b] {
        node.ibtun("link set ibt0 local eth2");
    }
    until("one path", || [&a, &b].iter().all(|node| node.paths().len() == 1));
    for node in [&a, &b] {
        node.ibtun("link restart ibt0");
    }
    a.reaches(&b);
    b.reaches(&a);
}

#[test]
#[ignore = "needs root"]
fn a_restarted_link_connects_to_a_peer_that_it_only_allows_and_drops_it_if_it_is_gone() {
    let lab = Lab::new();
    let (hub, spoke) = (lab.link(1, "allow 198.51.100.0/24"), lab.link(2, ""));
    spoke.list(&hub);
    spoke.tries("ping -c 1 -W 0.1 10.9.0.1");
    until("the greeting", || hub.json("peer show")[0]["node"].is_string());
    hub.ibtun("link restart ibt0 peer-timeout 1");
    until("a connection", || hub.json("peer show")[0]["state"] == "CONNECTED");
    spoke.freeze();
    hub.ibtun("link restart ibt0");
    until("the peer to go", || hub.count("tables", "peers") == 0);
}

#[test]
#[ignore = "needs root"]
fn a_daemon_with_an_empty_runtime_directory_takes_over_only_a_device_that_ibtun_has_left() {
    let lab = Lab::new();
    let [a, b] = lab.mesh([""; 2]);
    let index = a.status()["ifindex"].take();
    let elsewhere = |node: &Node<'_>, settings| {
        format!("IBTUN_RUNTIME_DIR={} {}", lab.file("other"), node.add(settings))
    };
    lab.sh.fails(&elsewhere(&a, "port 9"), 2, &["another program has ibt0 open"]);
    a.pings(&b);

    a.run("ip link set ibt0 alias storage");
    let state = a.status()["log_file"].as_str().unwrap().replace(".log", ".*");
    a.kill("KILL");
    lab.sh.run(&format!("rm {state}"));
    lab.sh.fails(&a.add(ETHERNET), 2, &["`mode` cannot change"]);
    a.start("");
    assert_eq!(a.status()["ifindex"], index);
    a.list(&b);
    a.reaches(&b);

    let c = lab.site(3);
    c.run("ip tuntap add ibt0 mode tun multi_queue vnet_hdr user root");
    lab.sh.fails(&c.add(""), 2, &["another device is named ibt0"]);
}

#[test]
#[ignore = "needs root"]
fn a_link_add_that_fails_for_lack_of_memory_leaves_no_device() {
    let lab = Lab::new();
    let a = lab.site(1);
    // The search ends with the limits under which only the last steps of the start fail.
    let (mut too_little, mut enough) = (0, 1 << 20);
    while enough - too_little > 8 {
        let limit = u64::midpoint(too_little, enough);
        let add = format!("export MALLOC_ARENA_MAX=1; ulimit -c 0 -v {limit}; {}", a.add("up"));
        let (status, said) = lab.sh.attempt(&add);
        if status == 0 {
            enough = limit;
            a.tries("ibtun link del ibt0");
        } else {
            too_little = limit;
            let devices = lab.sh.json(&a.inside("ip -j link show type tun"));
            let has_name = |device: &Value| device["ifname"] == "ibt0";
            assert!(!devices.as_array().unwrap().iter().any(has_name), "{limit} KiB: {said}");
        }
    }
    assert!(too_little > 0 && enough < 1 << 20);
}
