//! Routes through a link, and ordinary programs that use them.

use crate::lab::{Lab, Node, PATIENT, until};
use crate::mission::traffic::transfer;

impl Node<'_> {
    fn link_local(&self) -> String {
        let show = "ip -o -6 address show ibt0 scope link | grep -oP 'fe80[^/]+'";
        self.lab.sh.insist(&self.inside(show)).trim().into()
    }

    fn received(&self) -> u64 {
        self.status()["stats64"]["rx"]["packets"].as_u64().unwrap()
    }

    /// Runs commands, and waits until its daemon has this many more prefixes.
    fn routes(&self, more: u64, commands: &str) {
        let before = self.count("tables", "routes");
        self.run(commands);
        until("the routes", || self.count("tables", "routes") >= before + more);
    }
}

#[test]
#[ignore = "needs root"]
fn gateways_of_every_kind_carry_traffic() {
    let lab = Lab::new();
    let [a, b, c] = lab.lan(["", "", ""]);
    b.run("for a in 10.20.0.1 10.21.0.1 10.22.0.1 10.23.0.1 fd20::1 fd21::1; do ip address add $a dev lo; done");
    c.run("for a in 10.20.1.1 192.0.2.77 2001:db8:77::1; do ip address add $a dev lo; done");
    let link_local = b.link_local();
    a.routes(9, &format!(
        "ip route add default via 10.9.0.3; ip route add default via fd09::3
         ip route add 10.20.0.0/16 via 10.9.0.2; ip route add 10.20.1.0/24 via 10.9.0.3
         ip route add 10.21.0.0/16 via inet6 {link_local} dev ibt0
         ip nexthop add id 7 via 10.9.0.2 dev ibt0; ip route add 10.22.0.0/16 nhid 7
         ip route add 10.23.0.0/16 via 10.9.0.3 metric 9; ip route add 10.23.0.0/16 via 10.9.0.2 metric 5
         ip route add fd20::/64 via fd09::2; ip route add fd21::/64 via {link_local} dev ibt0"
    ));
    for address in [
        "10.20.0.1",
        "10.20.1.1",
        "10.21.0.1",
        "10.22.0.1",
        "10.23.0.1",
        "192.0.2.77",
        "fd20::1",
        "fd21::1",
        "2001:db8:77::1",
    ] {
        a.reaches_address(address);
    }
    // A deletion is followed too, and so is a table that only a rule leads to.
    a.run("ip route flush exact 0/0; ip route del 10.20.0.0/16; ip rule add table 9; ip route add default via 10.9.0.2 table 9");
    a.reaches_address("10.20.0.1");
}

#[test]
#[ignore = "needs root"]
fn several_gateways_share_a_route() {
    let lab = Lab::new();
    let [a, b, c] = lab.lan(["", "", ""]);
    for node in [&b, &c] {
        node.run("ip route add local 10.20.0.0/16 dev lo; ip route add local fd20::/64 dev lo");
    }
    for (prefix, gateway, length) in [("10.20.0.", "10.9.0.", "0/16"), ("fd20::", "fd09::", "/64")]
    {
        a.routes(
            1,
            &format!(
                "ip route add {prefix}{length} nexthop via {gateway}2 nexthop via {gateway}3;"
            ),
        );
        let before = [b.received(), c.received()];
        a.run(&format!("for n in {{1..20}}; do ping -nq -c 1 -W 30 {prefix}$n; done"));
        assert!(b.received() >= before[0] + 3 && c.received() >= before[1] + 3);
    }
}

#[test]
#[ignore = "needs root"]
fn a_route_avoids_a_gateway_that_has_failed_and_uses_it_again_when_it_returns() {
    let lab = Lab::new();
    let [a, b, c] = lab.mesh(["queues 1"; 3]);
    for node in [&b, &c] {
        node.run("ip route add local 10.20.0.0/16 dev lo");
    }
    a.routes(1, "ip route add 10.20.0.0/16 nexthop via 10.9.0.2 nexthop via 10.9.0.3");
    let pings = a.inside("for n in {1..20}; do ping -nq -c 1 -W 2 10.20.0.$n; done");
    let carries_some = |gateway: &Node<'_>| {
        let before = gateway.received();
        lab.sh.attempt(&pings).0 == 0 && gateway.received() >= before + 3
    };
    until("both gateways", || carries_some(&b) && carries_some(&c));
    b.kill("KILL");
    lab.sh.insist(&pings);
    b.take_over();
    until("the gateway to be used again", || carries_some(&b));
}

#[test]
#[ignore = "needs root"]
fn a_host_is_a_gateway_to_ethernet_for_http_rsync_and_a_tunnel_with_offloads_on() {
    let lab = Lab::new();
    let [a, gateway] = lab.lan(["", ""]);
    let far = lab.site(3);
    // Without offloads on the cable, the gateway must finish what came over the link, and the far
    // host checks every sum. With GRO, it merges what goes the other way.
    gateway.run(&format!(
        "sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
         ip link add eth0 up type veth peer name eth0 netns {}; ethtool -K eth0 tx off gro on
         ip address add 10.30.0.1/24 dev eth0; ip address add fd30::1/64 dev eth0 nodad",
        far.ns
    ));
    far.run(
        "ip link set eth0 up; ethtool -K eth0 tx off rx off
         ip address add 10.30.0.2/24 dev eth0; ip address add fd30::2/64 dev eth0 nodad
         ip route add default via 10.30.0.1; ip route add default via fd30::1",
    );
    a.routes(2, "ip route add default via 10.9.0.2; ip route add default via fd09::2");
    a.reaches_address("fd30::2");

    let files = lab.file("files");
    lab.sh.run(&format!("mkdir {files}; head -c 4M /dev/urandom >{files}/a"));
    let modules = lab
        .write("rsyncd.conf", &format!("[m]\npath = {files}\nread only = no\nuid = 0\ngid = 0\n"));
    far.spawn(&format!("busybox httpd -f -h {files}"));
    far.spawn(&format!("rsync --daemon --no-detach --config {modules}"));
    far.awaits_listener(80);
    far.awaits_listener(873);
    a.run(&format!(
        "for host in 10.30.0.2 [fd30::2]; do curl -sS --noproxy '*' http://$host/a | cmp - {files}/a; done
         rsync {files}/a rsync://10.30.0.2/m/b; cmp {files}/a {files}/b"
    ));
    transfer(&a, &far, "[fd30::2]", 4);

    for (node, n, remote) in [(&a, 1, "10.30.0.2"), (&far, 2, "10.9.0.1")] {
        node.run(&format!(
            "ip link add vx mtu 1400 up type vxlan id 1 remote {remote} dstport 4789 udpcsum
             ip address add 10.40.0.{n}/24 dev vx"
        ));
    }
    transfer(&a, &far, "10.40.0.2", 4);
    transfer(&far, &a, "10.40.0.1", 4);
    for node in [&a, &far] {
        assert_eq!(node.run("nstat -asz | awk '/CsumErrors/ && $2 > 0'"), "");
    }
}

#[test]
#[ignore = "needs root"]
fn bird_forms_ospf_adjacencies_without_discovery_and_its_routes_carry_traffic() {
    let lab = Lab::new();
    let nodes = lab.mesh([PATIENT; 3]);
    for node @ Node { n, .. } in &nodes {
        let config = lab.write(&format!("bird{n}"), &format!(
            "router id 0.0.0.{n}; protocol device {{ }}; protocol kernel {{ ipv6 {{ export all; }}; }};
             protocol ospf v3 {{ area 0 {{ stubnet fd5{n}::1/128;
                 interface \"ibt0\" {{ type broadcast; hello 1; wait 2; retransmit 2; dead 30; }}; }}; }};"
        ));
        node.run(&format!("ip address add fd5{n}::1/128 dev lo"));
        node.spawn(&format!(
            "bird -d -c {config} -s {config}.sock >\"$IBTUN_RUNTIME_DIR/bird{n}.log\" 2>&1"
        ));
    }
    for (node, other) in nodes.iter().zip([2, 3, 1]) {
        node.reaches_address(&format!("-I fd5{}::1 fd5{other}::1", node.n));
        assert!(node.run(&format!("ip -6 route show fd5{other}::1")).contains("via fe80::"));
    }
}

#[test]
#[ignore = "needs root"]
fn ten_thousand_routes_at_once_overflow_the_socket_and_are_mirrored_and_then_it_is_idle() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    b.run("ip address add 10.100.39.15 dev lo");
    let line = |n: u16| format!("route add 10.100.{}.{} via 10.9.0.2\n", n >> 8, n & 255);
    let batch = lab.write("batch", &(0..10_000).map(line).collect::<String>());
    let pid = a.pid();
    a.routes(10_000, &format!("kill -STOP {pid}; ip -batch {batch} || true; kill -CONT {pid}"));
    assert_ne!(a.run("awk '$2 == 0 && $9 > 0' /proc/net/netlink;"), "", "nothing overflowed");
    a.run("ping -c 1 -W 30 10.100.39.15");
    let mirror = a.threads("ibtun-routes");
    let activity = || lab.sh.run(&format!("cat {0}/schedstat {0}/wchan", mirror.trim()));
    until("the mirror to sleep through a ping", || {
        let before = activity();
        a.pings(&b);
        before.contains("poll") && activity() == before
    });
}

#[test]
#[ignore = "needs root"]
fn a_route_that_leads_a_peers_underlay_into_the_link_is_no_loop() {
    let lab = Lab::new();
    let a = lab.site(1);
    a.run(
        "ip address add 192.0.2.1 dev lo
         ibtun link add ibt0 fabric tcp local 192.0.2.1 address 10.9.0.1/24 peer-timeout 1 up
         ibtun neigh add 10.9.0.2 lladdr 192.0.2.2 dev ibt0; ip route add default via 10.9.0.2",
    );
    assert!(a.tries("ping -c 1 -W 30 10.9.0.2").contains("Unreachable"));
    let status = a.comes_to_rest();
    assert!(status["drops"]["loop"].as_u64() > Some(0) && status["drops"]["unreachable"] == 1);
}
