//! Links in Ethernet mode.

use serde_json::Value;

use crate::lab::{Lab, Node, fabric, until};
use crate::mission::teardown::Stream;
use crate::native::doctor::finding;

pub const ETHERNET: &str = "mode ethernet";

/// A macvlan on the link of `host`, in a namespace of its own, with the address `10.9.0.n`.
fn station<'a>(host: &Node<'a>, n: u8, mac: &str) -> Node<'a> {
    let station = Node::new(host.lab, n, host.lab.namespace(format!("{}s{n}", host.n)));
    host.run(&format!(
        "ip link add eth0 link ibt0 address {mac} netns {} type macvlan",
        station.ns
    ));
    station.run(&format!(
        "echo 1 >/proc/sys/net/ipv4/conf/eth0/arp_notify
         ip address add 10.9.0.{n}/24 dev eth0; ip link set eth0 up"
    ));
    station
}

/// Checks that what a link with the MTU 1500 has sent to link 2 was larger than a frame, on average.
#[track_caller]
pub fn has_sent_super_packets(node: &Node<'_>) {
    let peer = node.peer(2);
    let [bytes, packets] = ["tx_bytes", "tx_packets"].map(|it| peer[it].as_u64().unwrap());
    assert!(bytes > 1518 * packets, "{bytes} bytes in {packets} packets");
}

/// The underlay address behind which a link has learnt a MAC address.
fn whereabouts(node: &Node<'_>, mac: &str) -> Value {
    let entries = node.json("fdb show dev ibt0");
    let entry = entries.as_array().unwrap().iter().find(|entry| entry["mac"] == mac);
    entry.map_or(Value::Null, |entry| entry["dst"].clone())
}

#[test]
#[ignore = "needs root"]
fn an_address_follows_a_station_that_moves_and_is_learnt_again_after_a_flush() {
    const MAC: &str = "02:00:00:00:00:09";
    let lab = Lab::new();
    let [a, b, c] = lab.lan([ETHERNET; 3]);
    for host in [&b, &c] {
        let guest = station(host, 9, MAC);
        until("the move", || whereabouts(&a, MAC) == format!("198.51.100.{}", host.n));
        a.reaches(&guest);
        guest.run("ip link del eth0");
    }
    assert_eq!(whereabouts(&c, MAC), Value::Null);
    a.ibtun("fdb flush");
    assert_eq!(whereabouts(&a, MAC), Value::Null);

    let stream = Stream::start(&a, &b);
    until("a frame to be flooded", || {
        a.ibtun("fdb flush dev ibt0");
        stream.flows();
        a.count("frames", "flooded") > 0
    });
    stream.end();
}

#[test]
#[ignore = "needs root"]
fn a_frame_that_is_too_big_for_the_peer_gets_icmp() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["mode ethernet mtu 9000", "mode ethernet mtu 4000"]);
    for (address, words) in [("10.9.0.2", "(mtu = 4000)"), ("fd09::2", "too big: mtu=4000")] {
        a.reaches_address(address);
        let said = a.tries(&format!("ping -n -c 1 -W 30 -M do -s 4000 {address}"));
        assert!(said.contains(words), "{said}");
    }
    assert_eq!(b.count("drops", "too_big"), 2);
    a.run("ping -c 1 -W 30 -M do -s 3972 10.9.0.2");
}

#[test]
#[ignore = "needs root"]
fn a_third_host_does_not_refuse_a_flooded_frame_in_the_name_of_its_station() {
    let lab = Lab::new();
    let [a, b, c] = lab.mesh(["mode ethernet mtu 9000", "mode ethernet mtu 9000", ETHERNET]);
    a.reaches(&b);
    a.reaches(&c);
    until("a flooded ping", || {
        let before = a.count("frames", "flooded");
        a.run("ibtun fdb flush dev ibt0; ping -c 1 -W 30 -M do -s 4000 10.9.0.2");
        a.count("frames", "flooded") > before
    });
    a.pings(&c);
    assert_eq!(c.count("drops", "too_big"), 0);
}

#[test]
#[ignore = "needs root"]
fn links_in_different_modes_refuse_each_other_and_the_mode_of_a_link_is_fixed() {
    let lab = Lab::new();
    let [a, b] = lab.mesh([ETHERNET, ""]);
    for (node, other) in [(&a, &b), (&b, &a)] {
        let ping = format!("ibtun peer ping 198.51.100.{} dev ibt0", other.n);
        lab.sh.fails(&node.inside(&ping), 2, &["the same `mode`"]);
        other.awaits_error(node.n, &["mode"]);
    }
    finding(&lab, &format!("{} ibtun -n {} -j doctor", lab.under, a.ns), "the same `mode`");
    assert_eq!([&a, &b].map(|node| node.status()["mode"].clone()), ["ethernet", "ip"]);

    let reload = format!("link reload ibt0 config {}", a.config_file(""));
    for words in ["link set ibt0 mode ip", "link restart ibt0 mode ip", &reload] {
        lab.sh.fails(&format!("ibtun -n {} {words}", a.ns), 2, &["`mode` cannot change"]);
    }
    lab.sh.fails(&b.inside("ibtun fdb show dev ibt0"), 2, &["is in `mode ip`"]);
    a.kill("TERM");
    lab.sh.fails(&a.add("mode ip"), 2, &["`mode` cannot change"]);
}

#[test]
#[ignore = "needs root"]
fn the_mac_address_is_the_same_for_each_new_link_at_an_endpoint_unless_it_is_given() {
    let lab = Lab::new();
    let [a, b] = lab.mesh([ETHERNET; 2]);
    let mac = || a.status()["address"].clone();
    let usual = mac();
    assert_ne!(usual, b.status()["address"]);
    a.ibtun("link set ibt0 mac 2:0:0:0:0:a");
    a.ibtun("link restart ibt0");
    assert_eq!(mac(), "02:00:00:00:00:0a");
    a.ibtun("link set ibt0 mac none");
    assert_eq!(mac(), usual);

    // As at a boot, where the address comes after the daemon.
    a.ibtun("link del ibt0");
    let (under, wire) = (&lab.under, &lab.wire);
    lab.sh.run(&format!(
        "{under} ip address del 198.51.100.2/24 dev {wire}; {under} ip address del 198.51.100.1/24 dev {wire}
         {under} setsid ibtun daemon ibt0 netns {} fabric {} local {wire} {ETHERNET} &>/dev/null &",
        a.ns,
        fabric()
    ));
    lab.sh.insist(&a.inside("ibtun link show ibt0 | grep waiting"));
    lab.sh.run(&format!("{under} ip address add 198.51.100.1/24 dev {wire}"));
    until("the usual address", || mac() == usual);
}

#[test]
#[ignore = "needs root"]
fn frames_use_both_rails_of_discovered_members_and_outlast_one() {
    let lab = Lab::new();
    let switch = crate::lab::Switch::new(&lab);
    let [a, b] = [1, 2].map(|n| {
        let node = switch.host(n, 2);
        node.start_on_ports("mode ethernet local 198.18.0.0/16 discover on allow 198.18.0.0/16");
        node
    });
    a.reaches(&b);
    until("one peer", || [&a, &b].iter().all(|node| node.count("tables", "peers") == 1));
    a.iperf(&b, "-c 10.9.0.2 -P 16 -t 1");
    a.awaits_paths(&["ACTIVE", "ACTIVE"]);
    let stream = Stream::start(&a, &b);
    for port in [1, 2] {
        switch.plug(&a, port, false);
        stream.flows();
        switch.plug(&a, port, true);
    }
    let said = lab.sh.insist(&a.inside("ping -L -c 20 -i 0.01 ff02::1%ibt0"));
    assert!(!said.contains("duplicates"), "{said}");
    stream.end();
}
