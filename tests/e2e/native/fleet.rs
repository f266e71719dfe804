//! One config file for many hosts: host names, `subnet` and `peer`.

use std::net::UdpSocket;

use serde_json::json;

use crate::lab::{Lab, Node, Switch, quote, until};

/// Hosts on one switch, which have the names `node1` and so on. They share a file of host names, and
/// their name server is at 198.18.1.53.
pub struct Fleet<'a> {
    lab: &'a Lab,
    switch: Switch<'a>,
    hosts_file: String,
}

impl<'a> Fleet<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        lab.write("resolv.conf", "nameserver 198.18.1.53\noptions timeout:30 attempts:5\n");
        lab.write("nsswitch.conf", "hosts: files dns\n");
        Self { lab, switch: Switch::new(lab), hosts_file: lab.write("hosts", "") }
    }

    pub fn switch(&self) -> &Switch<'a> {
        &self.switch
    }

    pub fn name(&self, lines: &str) {
        std::fs::write(&self.hosts_file, lines).unwrap();
    }

    /// A command line that runs `command` as the host would.
    pub fn on(&self, node: &Node<'_>, command: &str) -> String {
        let script = format!(
            "for file in hosts resolv.conf nsswitch.conf; do mount --bind {}/$file /etc/$file; done
             hostname node{}; {command}",
            self.lab.file(""),
            node.n
        );
        format!(
            "nsenter --net=/run/netns/{} unshare --mount --uts bash -ec {}",
            node.ns,
            quote(&script)
        )
    }

    pub fn start(&self, n: u8, file: &str) -> Node<'a> {
        let node = self.switch.host(n, 1);
        self.lab.sh.run(&self.on(&node, &format!("ibtun link add ibt0 config {file} up")));
        node
    }
}

/// The manual's config file that has these words, on tcp and on the lab's underlay.
pub fn manuals_file(lab: &Lab, words: &str) -> String {
    let text = crate::manual::block(include_str!("../../../docs/fleet.md"), words);
    lab.write("ibt0.toml", &format!("fabric = 'tcp'\n{}", text.replace("192.0.2.", "198.18.1.")))
}

#[test]
#[ignore = "needs root"]
fn eight_hosts_start_from_one_file_of_names() {
    let lab = Lab::new();
    let (fleet, file) = (Fleet::new(&lab), manuals_file(&lab, "[neigh]"));
    // As on Debian, a host's own name leads to a loopback address first.
    let lines = (1..=8).map(|n| format!("127.0.1.1 node{n}\n198.18.1.{} node{n}\n", n + 10));
    fleet.name(&lines.collect::<String>());
    let rows = (4..=8).map(|n| format!("'10.9.0.{n}' = 'node{n}'\n")).collect::<Vec<_>>().concat();
    lab.sh.run(&format!("echo {} >>{file}", quote(&rows)));
    // Their host names are not those in the file, but for that of the first.
    let mut nodes: Vec<_> = (12..=18).map(|n| fleet.start(n, &file)).collect();
    nodes.insert(0, fleet.switch.host_at(1, &["198.18.1.11/24".into()]));
    lab.sh.run(&fleet.on(&nodes[0], &format!("ibtun link add ibt0 config {file} up")));
    for (node, n) in nodes.iter().zip(1..) {
        lab.sh.insist(&node.inside(&format!("ip -br address show ibt0 | grep ' 10.9.0.{n}/24'")));
        (1..=8).for_each(|other| node.reaches_address(&format!("10.9.0.{other}")));
        assert_eq!(node.count("tables", "peers"), 7);
        assert_eq!(node.ibtun("link showconf ibt0"), nodes[0].ibtun("link showconf ibt0"));
    }
    assert!(nodes[0].ibtun("-br link showconf ibt0").contains(r#""10.9.0.2" = "node2:4755""#));
    lab.sh.run(&fleet.on(&nodes[0], "ibtun peer ping node2 dev ibt0; ibtun doctor"));
    let ensure = format!("ibtun link ensure ibt0 config {file} up");
    assert_eq!(lab.sh.run(&fleet.on(&nodes[1], &ensure)), "");
}

#[test]
#[ignore = "needs root"]
fn eight_hosts_start_from_one_file_with_discovery() {
    let lab = Lab::new();
    let (fleet, file) = (Fleet::new(&lab), manuals_file(&lab, "discover"));
    let nodes: Vec<_> = (1..=8).map(|n| fleet.start(n, &file)).collect();
    for node in &nodes {
        for other in &nodes {
            node.reaches(other);
        }
    }
    nodes[0].ibtun("link set ibt0 subnet 10.8.0.0/16 subnet fd08::/64");
    let addresses = nodes[0].run("ip -br address show ibt0 scope global");
    assert!(addresses.trim_end().ends_with(" 10.8.0.1/16 fd08::1/64"), "{addresses}");
    assert!(!addresses.contains("10.9"), "{addresses}");
}

#[test]
#[ignore = "needs root"]
fn a_name_server_that_hangs_delays_nothing_else() {
    let lab = Lab::new();
    let fleet = Fleet::new(&lab);
    let server = fleet.switch.host(53, 1).within(|| UdpSocket::bind("198.18.1.53:53"));
    server.set_nonblocking(true).unwrap();
    fleet.name("198.18.1.1 node1\n198.18.1.2 node2\n");
    let file = manuals_file(&lab, "[neigh]");
    lab.sh.run(&format!("sed -i s/node3/ghost/ {file}"));
    let [a, b] = [1, 2].map(|n| fleet.start(n, &file));
    until("a question", || server.recv(&mut [0; 512]).is_ok());

    a.reaches(&b);
    for words in ["link set ibt0 mtu 9000", "link reload ibt0", "neigh del 10.9.0.3 dev ibt0"] {
        a.ibtun(words);
    }
    a.threads("ibtun-lookup");
    // Now only the last daemon knows where the other host is.
    fleet.name("198.18.1.1 node1\n");
    a.ibtun("link restart ibt0");
    a.reaches(&b);
    until("the lookup", || {
        lab.sh.run(&format!("cat /proc/{}/task/*/comm || true", a.pid())).contains("lookup")
    });
    a.ibtun("link del ibt0");
}

#[test]
#[ignore = "needs root"]
fn a_name_is_looked_up_until_it_has_an_address_and_again_when_that_is_dead() {
    let lab = Lab::new();
    let fleet = Fleet::new(&lab);
    lab.write("nsswitch.conf", "hosts: files\n");
    let file = manuals_file(&lab, "[neigh]");
    lab.sh.run(&format!("sed -i -e /node3/d -e '1i peer-timeout = 1' {file}"));
    let [a, b] = [1, 2].map(|n| fleet.start(n, &file));
    until("the failure", || a.status()["unresolved"]["node2"].is_string());
    assert!(lab.sh.attempt(&a.inside("ibtun doctor")).1.contains("the name node2 has no address"));

    fleet.name("198.18.1.1 node1\n198.18.1.2 node2\n");
    a.reaches(&b);
    assert!(a.status()["unresolved"].is_null());
    b.run("ip address del 198.18.1.2/24 dev eth1; ip address add 198.18.1.22/24 dev eth1");
    fleet.name("198.18.1.1 node1\n198.18.1.22 node2\n");
    a.reaches(&b);
    assert_eq!(a.json("neigh get 10.9.0.2 dev ibt0")[0]["lladdr"], "198.18.1.22:4755");

    fleet.name("198.18.1.1 node1\n198.18.1.23 node2\n");
    a.ibtun("link reload ibt0");
    until("the reload", || a.ibtun("neigh get 10.9.0.2 dev ibt0").contains("198.18.1.23"));
}

#[test]
#[ignore = "needs root"]
fn a_peer_is_reached_at_any_address_of_its_name() {
    let lab = Lab::new();
    let fleet = Fleet::new(&lab);
    fleet.name("198.18.1.1 node1\n198.18.2.1 node1\n198.18.1.2 node2\n198.18.2.2 node2\n");
    let [a, b] = [1, 2].map(|n| {
        let node = fleet.switch.host(n, 2);
        node.run("nft add table netdev dead
             nft 'add chain netdev dead in { type filter hook ingress device eth1 priority 0; policy drop; }'");
        let words = "mode ethernet fabric tcp local 198.18.0.0/16 peer node1 peer node2";
        let add = format!("ibtun link add ibt0 {words} address {}/24 up", node.address());
        lab.sh.run(&fleet.on(&node, &format!("RESOLV_MULTI=on {add}")));
        node
    });
    a.reaches(&b);
    assert_eq!(a.count("tables", "peers"), 1);
}

#[test]
#[ignore = "needs root"]
fn doctor_tries_a_seed_that_has_a_name() {
    let lab = Lab::new();
    let fleet = Fleet::new(&lab);
    fleet.name("198.18.1.2 node2\n");
    let file = manuals_file(&lab, "discover");
    lab.sh.run(&format!("echo \"seed = 'node2'\" >>{file}"));
    let (a, _without_link) = (fleet.start(1, &file), fleet.switch.host(2, 1));
    let found =
        crate::native::doctor::finding(&lab, &a.inside("ibtun -j doctor"), "198.18.1.2:4755");
    assert_eq!(found["on"], "198.18.1.2");
}

#[test]
#[ignore = "needs root"]
fn peers_are_added_and_deleted_without_neighbours() {
    let lab = Lab::new();
    let [a, b] = [1, 2].map(|n| lab.link(n, "mode ethernet peer 198.51.100.1"));
    assert_eq!([&a, &b].map(|node| node.count("tables", "peers")), [0, 1]);
    a.ibtun("peer add 198.51.100.2 dev ibt0");
    a.reaches(&b);
    a.ibtun("link restart ibt0");
    assert_eq!(a.status()["settings"]["peer"], json!(["198.51.100.1", "198.51.100.2"]));
    a.reaches(&b);

    a.ibtun("peer del 198.51.100.2:4755 dev ibt0");
    assert_eq!(a.count("tables", "peers"), 0);
    lab.sh.fails(&b.inside("ibtun peer ping 198.51.100.1 dev ibt0"), 2, &["does not list"]);
    crate::native::doctor::list_as_advised(&b, &a);
    assert_eq!(a.status()["settings"]["peer"][1], "198.51.100.2:4755");
    a.ibtun("peer del 198.51.100.2 dev ibt0");
    a.list(&b);
    for (words, status, said) in [
        ("del 198.51.100.2", 2, "use `ibtun neigh del`"),
        ("del 198.51.100.3", 2, "is not a peer"),
        ("add 198.51.100.1", 1, "own endpoint"),
        ("add 2001:db8::2", 1, "the same IP version"),
    ] {
        lab.sh.fails(&a.inside(&format!("ibtun peer {words} dev ibt0")), status, &[said]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_member_that_has_died_can_be_deleted_at_once() {
    let lab = Lab::new();
    let [a, b] = lab.lan(["", ""]);
    a.pings(&b);
    b.kill("KILL");
    a.ibtun("peer del 198.51.100.2 dev ibt0");
    assert_eq!([a.json("peer"), a.json("neigh")], [json!([]), json!([])]);
}

#[test]
#[ignore = "needs root"]
fn a_member_that_is_deleted_is_gone_at_once_and_one_that_is_stopped_is_not() {
    let lab = Lab::new();
    let key = format!("key-file {}", lab.write("key", "a secret that is long enough"));
    let [a, stopped, deleted, was_down] = lab.lan([key.as_str(); 4]);
    a.pings(&deleted);
    stopped.kill("TERM");
    deleted.ibtun("link del ibt0");
    was_down.run("ibtun link set ibt0 down; ip link del ibt0");
    // A member that only falls silent stays for longer than this waits.
    until("the goodbyes", || a.count("tables", "peers") == 1);
    a.peer(stopped.n);
    assert!(!a.ibtun("neigh").contains("10.9.0.3"));
}

#[test]
#[ignore = "needs root"]
fn the_manuals_routed_container_is_reached_for_as_long_as_it_has_its_proxy_entry() {
    let lab = Lab::new();
    let [a, b] = lab.lan(["", ""]);
    let container = lab.namespace("c1");
    let recipe = crate::manual::block(include_str!("../../../docs/containers.md"), "add proxy");
    a.run(
        &recipe
            .replace("netns c1", &format!("netns {container}"))
            .replace("-n c1", &format!("-n {container}")),
    );
    b.reaches_address("10.9.0.50");
    a.run("ip neigh add proxy fd09::50 dev ibt0; ip neigh add proxy 10.9.0.51 dev c1");
    a.run("ip neigh del proxy 10.9.0.50 dev ibt0");
    until("the changes", || {
        let known = b.ibtun("neigh");
        assert!(!known.contains("10.9.0.51"), "{known}");
        known.contains("fd09::50") && !known.contains("10.9.0.50")
    });
}

#[test]
#[ignore = "needs root"]
fn all_finds_the_links_of_every_namespace_with_or_without_a_name() {
    let lab = Lab::new();
    let [a, b] = lab.lan(["", ""]);
    let (c, events) = (lab.site(3), lab.file("events"));
    c.spawn(&format!("ibtun -all -j monitor >{events}"));
    let holder = lab.sh.run("unshare --net timeout 600 sleep 600 &>/dev/null & echo $!");
    let holder = holder.trim();
    lab.sh.insist(&format!("grep timeout /proc/{holder}/comm"));
    c.start(&format!("netns {holder}"));

    let links = lab.sh.json("ibtun -all -j link show ibt0");
    let found: Vec<_> = links.as_array().unwrap().iter().map(|link| &link["netns"]).collect();
    assert_eq!(found, [&a.ns, &b.ns, holder]);
    assert!(a.run("ibtun -a -br link").starts_with(a.ibtun("-br link").as_str()));
    let metrics = lab.sh.run("ibtun -all metrics");
    assert!(metrics.contains(&format!(r#"ibtun_carrier{{dev="ibt0",netns="{holder}"}} 0"#)));

    let down = crate::native::doctor::finding(&lab, "ibtun -all -j doctor", "ibt0 is down");
    assert_eq!(down["netns"], holder);
    lab.sh.run(down["cure"].as_str().unwrap());
    let event = |state| format!(r#"grep '"state":"{state}".*"netns":"{holder}"' {events}"#);
    lab.sh.insist(&event("UP"));
    lab.sh.run(&format!("kill {holder}"));
    lab.sh.insist(&event("DELETED"));
}
