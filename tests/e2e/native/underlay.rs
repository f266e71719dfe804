//! The daemon's picture of its host: the underlay's port and address, and what the device lacks.

use crate::lab::{DISCOVER, Lab, fabric, until};
use crate::mission::traffic::transfer;
use crate::native::doctor::{cure, is_well};

#[test]
#[ignore = "needs root"]
fn a_port_without_carrier_takes_the_links_and_doctor_names_it() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["fabric tcp"; 2]);
    a.pings(&b);
    let plug = |plugged: bool| {
        let words = match (&*fabric(), plugged) {
            ("tcp", _) => format!("end {}", if plugged { "up" } else { "down" }),
            (_, _) => format!("{} carrier {}", lab.wire, if plugged { "on" } else { "off" }),
        };
        lab.sh.run(&format!("{} ip link set {words}", lab.under));
    };
    plug(false);
    let words = format!("{} has no carrier", lab.wire);
    until("no carrier", || a.ibtun("link").contains("NO-CARRIER"));
    assert!(a.status()["waiting_for"].as_str().unwrap().contains(&words));
    let (status, said) = lab.sh.attempt(&format!("{} ibtun -n {} doctor", lab.under, a.ns));
    assert!(status == 2 && said.contains(&format!("FAULT {words}; check its cable")), "{said}");
    assert!(!said.contains("198.51.100.2"), "{said}");
    plug(true);
    is_well(&a, &b);
}

#[test]
#[ignore = "needs root"]
fn an_address_that_can_be_bound_is_still_waited_for_and_then_discovers() {
    let lab = Lab::new();
    let (a, b, Lab { under, wire, .. }) = (lab.site(1), lab.link(2, DISCOVER), &lab);
    lab.sh.run(&format!("{under} sysctl -qw net.ipv4.ip_nonlocal_bind=1"));
    let settings = format!("local 198.51.100.9 {DISCOVER}");
    lab.sh.fails(&a.add(&settings), 2, &["198.51.100.9 is not an address of this host"]);
    lab.sh
        .run(&format!("setsid {under} ibtun daemon {} >/dev/null 2>&1 &", a.arguments(&settings)));
    until("the link", || a.ibtun("link").contains("waiting: 198.51.100.9 is not an address"));
    assert_eq!(a.status()["flags"][0], "NO-CARRIER");
    lab.sh.run(&format!("{under} ip address add 198.51.100.9/24 dev {wire}"));
    a.reaches(&b);
}

#[test]
#[ignore = "needs root"]
fn an_address_that_only_a_local_route_gives_will_do() {
    let lab = Lab::new();
    let a = lab.site(1);
    a.ibtun("link add ibt0 fabric tcp local 127.0.0.2 up");
    a.ibtun("link wait ibt0 timeout 60");
}

#[test]
#[ignore = "needs root"]
fn an_address_that_cannot_be_restored_keeps_no_route_away_and_doctor_names_what_is_lost() {
    let lab = Lab::new();
    let a = lab.site(1);
    let routes =
        "allow = '198.51.100.2'\n[route]\n'10.20.0.0/16' = '10.9.0.2'\n'fd20::/64' = 'fd09::2'";
    lab.sh.run(&format!("{} ibtun link add ibt0 config {} up", lab.under, a.config_file(routes)));
    a.run(
        "sysctl -qw net.ipv6.conf.ibt0.disable_ipv6=1; ip link set ibt0 down; ip link set ibt0 up",
    );
    until("the route", || a.run("ip route").contains("10.20.0.0/16"));
    a.ibtun("link reload ibt0");
    a.kill("KILL");
    a.take_over();

    cure(&a, &a, "has lost its address fd09::1/64; IPv6 is off");
    a.run("ip route del 10.20.0.0/16; ip route del fd20::/64");
    cure(&a, &a, "has lost its route to 10.20.0.0/16 via 10.9.0.2, its route to fd20::/64");
    lab.sh.run(&format!("{} ibtun -n {} doctor", lab.under, a.ns));
}

#[test]
#[ignore = "needs root"]
fn a_switch_that_drops_large_packets_is_coped_with_where_tcp_probes_the_mtu() {
    let lab = Lab::new();
    let (nodes, switch) = ([lab.site(1), lab.site(2)], lab.namespace("switch"));
    // The narrow hop is inside the switch. A veth refuses a packet that its other end cannot take,
    // and a sender that is refused like that never starts to probe.
    lab.sh.run(&format!("ip -n {switch} link add trunk1 mtu 1500 type veth peer name trunk2"));
    for node in &nodes {
        let (n, other) = (node.n, 3 - node.n);
        node.run(&format!(
            "ip link add cable mtu 9000 up type veth peer name port{n} mtu 9000 netns {switch}
             ip -n {switch} link add bridge{n} up type bridge
             ip -n {switch} link set port{n} master bridge{n} up
             ip -n {switch} link set trunk{n} master bridge{n} up
             ethtool -K cable tso off gso off >/dev/null
             ip address add 203.0.113.{n}/24 dev cable
             sysctl -qw net.ipv4.tcp_mtu_probing=1
             ibtun link add ibt0 fabric tcp local 203.0.113.{n} address 10.9.0.{n}/24 up
             ibtun neigh add 10.9.0.{other} lladdr 203.0.113.{other} dev ibt0"
        ));
    }
    let [a, b] = &nodes;
    a.reaches(b);
    assert!(a.tries("ping -c 1 -W 0.2 -M do -s 4000 203.0.113.2").contains(" 0 received"));
    a.reaches_address("-s 30000 10.9.0.2");
    transfer(a, b, "10.9.0.2", 1);
    // A timeout that is taken for a close gives the next connection no time to probe.
    let logs = a.log() + &b.log();
    assert!(!logs.contains("the peer closed the connection"), "{logs}");
}
