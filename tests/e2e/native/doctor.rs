//! Each fault that `doctor` knows is staged, and cured by the command that it prints.

use std::io::{Read, Write};

use ibtun::netdev::Namespace;
use ibtun::wire::{Refusal, Reply};
use serde_json::Value;

use crate::lab::{Lab, Node, eventually, quote, until};

/// Waits until `doctor`, a command line, has a finding with these words and a cure.
#[track_caller]
pub fn finding(lab: &Lab, doctor: &str, words: &str) -> Value {
    eventually(|| {
        let (status, said) = lab.sh.attempt(&format!("{doctor} 2>/dev/null"));
        let findings: Vec<Value> = serde_json::from_str(&said).unwrap();
        assert_eq!(status == 2, findings.iter().any(|it| it["status"] == "fault"), "{said}");
        let is_it =
            |it: &Value| it["message"].as_str().unwrap().contains(words) && it["cure"].is_string();
        findings.into_iter().find(is_it).ok_or(format!("{words:?} in {said}"))
    })
}

pub fn doctor(node: &Node<'_>) -> String {
    format!("{} ibtun -n {} -j doctor", node.lab.under, node.ns)
}

/// Runs the cure for a fault of `node`, on `peer` if it says so.
#[track_caller]
pub fn cure(node: &Node<'_>, peer: &Node<'_>, words: &str) {
    let found = finding(node.lab, &doctor(node), words);
    let cure = found["cure"].as_str().unwrap();
    if found["on"].is_string() {
        assert_eq!(found["on"], format!("198.51.100.{}", peer.n));
        peer.run(&format!("{cure};"));
    } else {
        node.lab.sh.run(&format!("{} bash -c {}", node.lab.under, quote(cure)));
    }
}

/// Has `peer` list `node`, by the command that is in the message about its refusal.
#[track_caller]
pub fn list_as_advised(node: &Node<'_>, peer: &Node<'_>) {
    let found = finding(node.lab, &doctor(node), "does not list this endpoint");
    peer.run(found["message"].as_str().unwrap().split('`').nth(1).unwrap());
}

#[track_caller]
pub fn is_well(node: &Node<'_>, peer: &Node<'_>) {
    node.lab.sh.insist(&doctor(node));
    node.reaches(peer);
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_disagrees_or_is_down() {
    let lab = Lab::new();
    let (a, b) = (lab.link(1, ""), lab.link(2, "network-id 7"));
    a.list(&b);
    let key = quote(&lab.write("a key", "a secret that is long enough"));
    a.ibtun(&format!("link set ibt0 down key-file {key}"));
    b.ibtun("link set ibt0 down");
    cure(&a, &b, "ibt0 is down");
    list_as_advised(&a, &b);
    // Whether the two belong in one network is not for `doctor` to decide.
    finding(&lab, &doctor(&a), "is in network 7");
    b.ibtun("link set ibt0 network-id 0");
    finding(&lab, &doctor(&a), "does not accept this link's key");
    b.ibtun(&format!("link set ibt0 key-file {key}"));
    cure(&a, &b, "the peer's link is down");
    is_well(&a, &b);
}

#[test]
#[ignore = "needs root"]
fn a_host_that_was_missed_on_the_way_to_the_first_key_is_told_to_catch_up() {
    let lab = Lab::new();
    let secret = "a secret that is long enough";
    let files = [lab.write("done", secret), lab.write("missed", &format!("none\n{secret}"))];
    let [a, b] = lab.mesh(files.map(|it| format!("key-file {it}")).each_ref().map(String::as_str));
    assert_eq!(
        finding(&lab, &doctor(&a), "presents no key that this link accepts")["on"],
        "198.51.100.2"
    );
    assert!(!lab.sh.attempt(&doctor(&a)).1.contains("firewall there"));
    let own = finding(&lab, &doctor(&b), "Put the secret before `none`");
    lab.write("missed", secret);
    lab.sh.run(&format!("{} {}", lab.under, own["cure"].as_str().unwrap()));
    is_well(&a, &b);
}

#[test]
#[ignore = "needs root"]
fn an_address_on_a_port_of_a_bridge() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["mode ethernet"; 2]);
    a.run("ip link add br0 up type bridge; ip link set ibt0 master br0");
    cure(&a, &b, "Give them to br0");
    is_well(&a, &b);
}

#[test]
#[ignore = "needs root"]
fn a_listed_peer_of_another_network_is_a_fault_and_a_stranger_is_no_fault() {
    let lab = Lab::new();
    let [a, b, c] = lab.mesh(["", "", "network-id 7"]);
    let stranger =
        lab.link(4, &format!("key-file {}", lab.write("key", "a secret that is long enough")));
    stranger.list(&a);
    a.ibtun("link set ibt0 allow 198.51.100.4");
    lab.sh.attempt(&stranger.inside("ibtun peer ping 198.51.100.1 dev ibt0"));
    assert_eq!(finding(&lab, &doctor(&a), "is in network 7")["status"], "fault");
    c.ibtun("link set ibt0 network-id 0");
    is_well(&a, &b);
    assert!(lab.sh.run(&doctor(&a)).contains("198.51.100.4:4755"));
}

#[test]
#[ignore = "needs root"]
fn a_lost_address_a_spoilt_key_file_and_a_link_that_everyone_refuses() {
    let lab = Lab::new();
    let key = lab.write("key", "a secret that is long enough");
    let [a, b] = lab.lan([format!("key-file {key}").as_str(); 2]);
    a.run("ip -4 address flush dev ibt0");
    cure(&a, &b, "has lost its address 10.9.0.1/24");
    is_well(&a, &b);
    let fails_with = |words| {
        until(words, || {
            let (status, said) = lab.sh.attempt(&doctor(&a));
            status == 2 && said.contains(words)
        });
    };
    lab.sh.run(&format!("chmod 644 {key}"));
    fails_with("run `chmod 600` on it");
    lab.sh.run(&format!("chmod 600 {key}"));
    is_well(&a, &b);
    a.ibtun("link set ibt0 network-id 7");
    fails_with("every endpoint that it knows has a refusal");
}

#[test]
#[ignore = "needs root"]
fn a_link_without_an_address_unless_it_has_routes() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    a.ibtun("link set ibt0 address none");
    let found = finding(&lab, &doctor(&a), "has no address and no route");
    a.run("ip route add 10.20.0.0/16 via inet6 fe80::2 dev ibt0");
    lab.sh.insist(&doctor(&a));
    a.run("ip route del 10.20.0.0/16");
    lab.sh.run(&found["cure"].as_str().unwrap().replace("ADDRESS/LENGTH", "10.9.0.1/24"));
    is_well(&a, &b);
}

#[test]
#[ignore = "needs root"]
fn a_route_that_leads_the_link_into_itself() {
    let lab = Lab::new();
    let (a, b) = (lab.site(1), lab.site(2));
    a.run(&format!("ip link add wire up type veth peer name wire netns {}", b.ns));
    for (node, n, other) in [(&a, 1, 2), (&b, 2, 1)] {
        node.run(&format!(
            "ip link set wire up; ip address add 192.0.2.{n}/24 dev wire
             ibtun link add ibt0 fabric tcp local 192.0.2.{n} address 10.9.0.{n}/24 up
             ibtun neigh add 10.9.0.{other} lladdr 192.0.2.{other} dev ibt0"
        ));
    }
    a.run("ip route add 192.0.2.2 dev ibt0");
    a.run(finding(&lab, &doctor(&a), "back into the link")["cure"].as_str().unwrap());
    is_well(&a, &b);
}

#[test]
#[ignore = "needs root"]
fn an_underlay_that_is_down() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["fabric tcp"; 2]);
    lab.sh.run(&format!("{} ip link set {} down", lab.under, lab.wire));
    cure(&a, &b, &format!("{} is down", lab.wire));
    is_well(&a, &b);
}

#[test]
#[ignore = "needs root"]
fn a_peer_whose_daemon_is_dead_or_stopped_or_has_lost_its_address() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["peer-timeout 1", ""]);
    let refers_to_peer = || {
        let found = finding(&lab, &doctor(&a), "198.51.100.2:4755");
        assert_eq!(
            (&found["cure"], &found["on"]),
            (&"ibtun doctor".into(), &"198.51.100.2".into())
        );
    };
    b.kill("KILL");
    refers_to_peer();
    cure(&b, &a, "has no daemon");
    b.freeze();
    refers_to_peer();
    cure(&b, &a, "does not answer");
    lab.sh.run(&format!("{} ip address del 198.51.100.2/24 dev {}", lab.under, lab.wire));
    refers_to_peer();
    cure(&b, &a, "198.51.100.2 is not an address of this host");
    is_well(&a, &b);
}

#[test]
#[ignore = "needs root"]
fn a_peer_with_no_version_in_common() {
    let lab = Lab::new();
    let (a, b) = (lab.link(1, "fabric tcp"), lab.site(2));
    a.ibtun("neigh add 10.9.0.2 lladdr 198.51.100.2 dev ibt0");
    // There is no such release, so the test answers in its place.
    let underlay =
        Namespace::open(lab.under.strip_prefix("nsenter --net=").unwrap_or("/proc/self/ns/net"));
    let listener =
        underlay.unwrap().within(|| std::net::TcpListener::bind("198.51.100.2:4755")).unwrap();
    let other = std::thread::spawn(move || {
        let (mut socket, mut bytes) = (listener.accept().unwrap().0, [0; 64]);
        socket.read_exact(&mut bytes).unwrap();
        let mut refusal = [&[0][..], &Reply(Err(Refusal::Version)).emit()].concat();
        refusal.resize(64, 0);
        socket.write_all(&refusal).unwrap();
    });
    let found = finding(&lab, &doctor(&a), "upgrade the older one");
    other.join().unwrap();
    assert_eq!(found["on"], "198.51.100.2");

    let program = lab.file("ibtun");
    let install = format!("rm -f {program}; install \"$(command -v ibtun)\" {program}");
    lab.sh.run(&format!(
        "{install}; PATH={}:$PATH {}; {install}",
        lab.file(""),
        b.add("fabric tcp up")
    ));
    b.list(&a);
    let running = || lab.sh.run(&format!("readlink /proc/{}/exe", b.pid()));
    assert_eq!(running(), format!("{program} (deleted)\n"));
    b.run(found["cure"].as_str().unwrap());
    assert_eq!(running(), format!("{program}\n"));
    is_well(&a, &b);
}

#[test]
#[ignore = "needs root"]
fn missing_privileges_and_a_missing_device_node() {
    let lab = Lab::new();
    let a = lab.link(1, "fabric tcp allow 198.51.100.2");
    let powerless = format!("setpriv --bounding-set -net_admin {}", doctor(&a));
    assert_eq!(finding(&lab, &powerless, "lacks CAP_NET_ADMIN")["cure"], "sudo ibtun doctor");

    let hidden = |then: &str| {
        format!(
            "unshare --mount bash -ec {}",
            quote(&format!("mount -t tmpfs none /dev/net; {then} {}", doctor(&a)))
        )
    };
    let found = finding(&lab, &hidden(""), "/dev/net/tun is missing");
    lab.sh.run(&hidden(&format!("{};", found["cure"].as_str().unwrap())));
}

#[test]
#[ignore = "needs root"]
fn advice_fits_the_kind_of_adapter() {
    let lab = Lab::new();
    lab.site(1);
    lab.sh.run(&format!("{} ip link set {} mtu 1500", lab.under, lab.wire));
    // There is no such hardware here, so its files in sysfs are made up.
    let said = |node_type: &str, link_layer: &str, command: &str| {
        let script = format!(
            "mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/made0; cd $_
             mkdir -p ports/1 device/net/{}; echo {node_type} >node_type
             echo 4: ACTIVE >ports/1/state; echo {link_layer} >ports/1/link_layer; ibtun {command}",
            lab.wire
        );
        lab.sh.attempt(&format!("{} unshare --mount bash -ec {}", lab.under, quote(&script))).1
    };
    let doctor = "doctor local 198.51.100.1";
    assert!(said("1: CA", "Ethernet", doctor).contains("slow for RoCE"));
    for (node_type, link_layer) in [("1: CA", "InfiniBand"), ("4: RNIC", "Ethernet")] {
        let said = said(node_type, link_layer, doctor);
        assert!(said.contains("made0/1 is active") && !said.contains("RoCE"), "{said}");
    }

    let efa = |command| said("7: unspecified", "Unknown", command);
    let found = efa("doctor");
    assert!(found.contains("made0/1 has no reliable connections"), "{found}");
    assert!(found.contains("FAULT this host has no RDMA device") && !found.contains("is active"));
    assert!(efa("selftest").contains("has reliable connections; use `fabric tcp`"));
}

#[test]
#[ignore = "needs root"]
fn the_port_of_an_adapter_with_two_is_the_one_of_the_address() {
    let lab = Lab::new();
    lab.site(1);
    // This too is made up. As on mlx4, both ports are one PCI function.
    let script = format!(
        "mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/made0; cd $_
         mkdir -p ports/{{1,2}} device/net/{0}; echo 1 >device/net/{0}/dev_port
         echo 1: DOWN >ports/1/state; echo 4: ACTIVE >ports/2/state
         echo InfiniBand | tee ports/{{1,2}}/link_layer; ibtun doctor local 198.51.100.1",
        lab.wire
    );
    let said =
        lab.sh.attempt(&format!("{} unshare --mount bash -ec {}", lab.under, quote(&script))).1;
    assert!(said.contains("made0/2 is active") && !said.contains("made0/1"), "{said}");
}
