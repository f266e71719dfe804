//! The command line against a running link, and the link as an ordinary interface.

use serde_json::{Value, json};

use crate::lab::{Lab, eventually, fabric, until};

#[test]
#[ignore = "needs root"]
fn link_show_says_what_ip_says() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    a.pings(&b);
    let agree = || {
        // The two are not run at the same instant.
        eventually(|| {
            let ours = a.json("-s link show ibt0")[0].take();
            let Value::Object(theirs) = lab.sh.json(&a.inside("ip -j -s link show ibt0"))[0].take()
            else {
                panic!("no object")
            };
            let first = |command: &str| a.run(command).lines().next().unwrap().to_owned();
            let words = |text: String| text.split_whitespace().collect::<Vec<_>>().join(" ");
            let same = theirs.iter().all(|(key, value)| ours[key] == *value)
                && first("ibtun link show ibt0") == first("ip link show ibt0")
                && words(a.run("ibtun -br link")) == words(a.run("ip -br link show ibt0"));
            if same { Ok(()) } else { Err(format!("{ours} to agree with {theirs:?}")) }
        });
    };
    agree();
    a.ibtun("link set ibt0 down");
    agree();
    a.ibtun("link set ibt0 up");
    a.kill("TERM");
    agree();
    let status = a.status();
    assert_eq!((&status["fabric"], &status["port"]), (&fabric().into(), &4755.into()));
    assert!(status.get("pid").is_none() && status["flags"][0] == "NO-CARRIER");
}

#[test]
#[ignore = "needs root"]
fn neighbours_are_added_replaced_listed_and_deleted() {
    let lab = Lab::new();
    let (a, b) = (lab.link(1, ""), lab.link(2, "port 4756"));
    b.list(&a);
    assert_eq!((a.ibtun("-j neigh"), a.ibtun("-j peer")), ("[]\n".into(), "[]\n".into()));
    let fails = |words: &str, status, phrase| {
        lab.sh.fails(&format!("ibtun -n {} neigh {words} dev ibt0", a.ns), status, &[phrase]);
    };
    a.ibtun("neigh add 10.9.0.2 lladdr 198.51.100.2 dev ibt0");
    fails("add 10.9.0.2 lladdr 198.51.100.2:4756", 2, "use `neigh replace`");
    fails("add 10.9.0.3 lladdr 198.51.100.1", 1, "own endpoint");
    fails("add 10.9.0.3 lladdr 2001:db8::3", 1, "one IP version");
    fails("add 10.9.0.1 lladdr 198.51.100.3", 1, "own address");
    fails("add 224.0.0.1 lladdr 198.51.100.3", 1, "not the address of one host");
    a.ibtun("neigh replace 10.9.0.2 lladdr 198.51.100.2:4756 dev ibt0");
    a.ibtun("neigh add fd09::2 lladdr 198.51.100.2:4756 dev ibt0");
    a.ibtun("neigh flush dev ibt0");
    a.pings(&b);

    let entry = json!({"dst": "10.9.0.2", "dev": "ibt0", "lladdr": "198.51.100.2:4756", "state": ["PERMANENT"]});
    assert_eq!(a.json("-4 neigh"), json!([entry]));
    assert_eq!(
        a.ibtun("n get fd09::2 dev ibt0"),
        "fd09::2 dev ibt0 lladdr 198.51.100.2:4756 PERMANENT\n"
    );
    let peers = a.json("peer show");
    assert_eq!(peers.as_array().unwrap().len(), 1);
    assert_eq!((&peers[0]["mtu"], &peers[0]["version"]), (&65520.into(), &3.into()));

    a.run("for a in 10.9.0.2 fd09::2; do ibtun neigh del $a dev ibt0; done");
    fails("del 10.9.0.2", 2, "no neighbour 10.9.0.2");
    assert_eq!(a.json("peer show"), json!([]));
    until("its connections to close", || b.count("connections", "outbound") == 0);
}

#[test]
#[ignore = "needs root"]
fn link_set_changes_all_or_nothing_and_leaves_other_addresses_alone() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    let addresses =
        || a.run("ip -o address show ibt0 scope global | awk '{ print $4 }' | sort | xargs");
    // It is in the subnet of the address that goes.
    a.run("sysctl -qw net.ipv4.conf.{all,ibt0}.promote_secondaries=0; ip address add 10.9.0.7/24 dev ibt0");
    a.ibtun("link set ibt0 mtu 9000 address 10.8.0.1/24 offload off tos 0x68");
    assert_eq!(addresses(), "10.8.0.1/24 10.9.0.7/24\n");
    let settings = a.status()["settings"].take();
    assert_eq!((&settings["mtu"], &settings["tos"]), (&9000.into(), &104.into()));

    let set = |words: &str| format!("ibtun -n {} link set ibt0 {words}", a.ns);
    lab.sh.fails(&set("mtu 1400 queues 3"), 2, &["`queues` cannot change"]);
    a.run("sysctl -qw net.ipv6.conf.ibt0.disable_ipv6=1");
    lab.sh.fails(&set("down mtu 1400 address 10.6.0.1/24 address fd06::1/64"), 2, &["IPv6 is off"]);
    let status = a.status();
    assert_eq!((&status["mtu"], &status["settings"]), (&9000.into(), &settings));
    assert!(status["flags"].as_array().unwrap().contains(&"UP".into()));
    assert_eq!(addresses(), "10.8.0.1/24 10.9.0.7/24\n");
}

#[test]
#[ignore = "needs root"]
fn routes_outlast_a_new_address_and_a_small_mtu_stands_in_the_way_of_nothing() {
    let lab = Lab::new();
    let a = lab.link(1, "queues 1");
    a.run("ip route add 10.66.0.0/24 via 10.9.0.2");
    a.ibtun("link set ibt0 address 10.9.0.3/24 address 10.9.0.3/24 address fd09::1/64");
    assert!(a.run("ip route").contains("10.66.0.0/24"));
    assert_eq!(a.status()["settings"]["address"], json!(["10.9.0.3/24", "fd09::1/64"]));

    a.run("ip link set ibt0 mtu 1000");
    a.ibtun("link set ibt0 tos 1");
    a.kill("KILL");
    a.take_over();
    a.run("ip link set ibt0 mtu 8000");
    until("the IPv6 address", || a.run("ip -6 address").contains("fd09::1/64"));

    // The files of a device that is deleted behind a dead daemon's back go at the next start.
    a.kill("TERM");
    a.run("ip link del ibt0");
    a.start("queues 1");
    assert_eq!(lab.sh.run("ls \"$IBTUN_RUNTIME_DIR\" | wc -l"), "4\n");
}

#[test]
#[ignore = "needs root"]
fn an_endpoint_inside_the_link_is_refused() {
    let lab = Lab::new();
    let a = lab.site(1);
    a.ibtun("link add ibt0 fabric tcp local 127.0.0.1 address 10.9.0.1/24");
    let swapped = format!("ibtun -n {} neigh add 127.0.0.2 lladdr 10.9.0.2 dev ibt0", a.ns);
    lab.sh.fails(&swapped, 1, &["10.9.0.2 is inside this link"]);
}

#[test]
#[ignore = "needs root"]
fn the_daemon_follows_ip() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    a.pings(&b);
    a.run("ip link set ibt0 down; ip link set ibt0 name other mtu 4000");
    until("the connections to close", || b.count("connections", "inbound") == 0);
    a.run("ip link set other up; ibtun link wait other timeout 60");
    until("the IPv6 address", || a.run("ip -6 address").contains("fd09::1/64"));
    b.reaches_address("fd09::1");
    assert_eq!(b.peer(1)["mtu"], 4000);
    lab.sh.fails(&format!("ibtun -n {} link show ibt0", a.ns), 1, &["no device ibt0"]);
    lab.sh.fails(&format!("ibtun -n {} link del lo", a.ns), 1, &["not an ibtun link"]);
    a.ibtun("link del other");
}

#[test]
#[ignore = "needs root"]
fn link_del_removes_everything_whether_the_daemon_lives_or_not() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    a.pings(&b);
    b.kill("KILL");
    lab.sh.fails(&format!("ibtun -n {} link set ibt0 down", b.ns), 2, &["no daemon", "link add"]);
    let pid = a.pid();
    for node in [&a, &b] {
        node.ibtun("link del ibt0");
        assert!(!node.run("ip link").contains("ibt0"));
    }
    assert_eq!(lab.sh.run("ls \"$IBTUN_RUNTIME_DIR\""), "");
    // The port is free by the time that the command returns.
    a.start("");
    until("the daemon to end", || !lab.sh.is_running(pid));
}

#[test]
#[ignore = "needs root"]
fn a_daemon_in_the_foreground_waits_for_its_address_and_comes_up() {
    let lab = Lab::new();
    let (a, b) = (lab.site(1), lab.link(2, ""));
    let (under, wire) = (&lab.under, &lab.wire);
    let arguments = a.arguments("local 198.51.100.9");
    lab.sh.run(&format!("setsid {under} ibtun daemon {arguments} >/dev/null 2>&1 &"));
    until("the link", || a.ibtun("link").contains("waiting: 198.51.100.9 is not an address"));
    lab.sh.fails(&format!("ibtun -n {} link wait ibt0 timeout 0", a.ns), 2, &["no carrier"]);
    crate::lab::introduce(&[&a, &b]);
    lab.sh.run(&format!("{under} ip address add 198.51.100.9/24 dev {wire}"));
    a.ibtun("link wait ibt0 timeout 60");
    a.reaches(&b);
}
