//! Two guests, each with its own kernel and Soft-RoCE device, and a cable between them.

use std::net::UdpSocket;

use crate::lab::{DISCOVER, Lab, Node, PATIENT, Probe, introduce, until};
use crate::mission::traffic::carries_everything;
use crate::native::adopt;

/// A probe from a link in this guest to one in the other, which sends each datagram back.
pub fn round_trip(from: &Node<'_>, to: &Node<'_>) -> Probe {
    let socket = from.within(|| UdpSocket::bind("0.0.0.0:0"));
    let back = format!("{}:{}", from.address(), socket.local_addr().unwrap().port());
    to.spawn(&format!("socat -u -b 65536 UDP-RECV:7,rcvbuf=200000 UDP-SENDTO:{back}"));
    Probe::between(socket.try_clone().unwrap(), (to.address(), 7).into(), socket)
}

#[test]
#[ignore = "needs two guests"]
fn three_links_in_two_guests_carry_ping_iperf3_and_a_large_transfer() {
    let [near, far] = Lab::two_guests();
    let nodes = [&near.link(1, PATIENT), &far.link(2, PATIENT), &near.link(3, PATIENT)];
    introduce(&nodes);
    carries_everything(nodes);
}

#[test]
#[ignore = "needs two guests"]
fn connections_over_ipv6_carry_their_traffic_class() {
    let [near, far] = Lab::two_guests();
    let (a, b) = (near.link(1, "local 2001:db8::1 tos 0x68"), far.link(2, "local 2001:db8::2"));
    introduce(&[&a, &b]);
    let probe = round_trip(&a, &b);
    probe.flows();
    // RoCE's first byte is the opcode, and 4 is a send in one packet. The last two bits are ECN.
    // Smaller sends may be replies, which have the traffic class of the peer's connection.
    let filter = "src 2001:db8::1 and udp dst port 4791 and ip6[48] = 4 and greater 150";
    let seen =
        near.sh.run(&format!("timeout 60 tcpdump -Z root -nv -c 1 -i {} '{filter}'", near.wire));
    assert!(seen.contains("class 0x68") || seen.contains("class 0x6a"), "{seen}");
    probe.finish();
}

#[test]
#[ignore = "needs two guests"]
fn a_peer_that_loses_power_and_returns_is_reached_unaided_and_its_old_connections_replaced() {
    let [near, far] = Lab::two_guests();
    let (a, b) = (near.link(1, "queues 1"), far.link(2, "queues 1"));
    introduce(&[&a, &b]);
    let probe = round_trip(&a, &b);
    probe.flows();
    let old = a.peer(2)["receivers"].take();

    // With the cable out, the peer's kernel cannot tell us that its connections are gone.
    far.impair("loss 100%");
    b.kill("KILL");
    far.sh.run(&format!("rdma link delete {}", far.wire));
    a.awaits_error(2, &["timeout", "unreachable"]);
    // The old inbound connection stays, unless an acknowledgement was on its way and has failed.
    assert!([&old, &serde_json::json!([])].contains(&&a.peer(2)["receivers"]));
    far.add_rdma_device();
    b.take_over();
    far.impair("");

    probe.finish();
    until("one new connection", || {
        let receivers = a.peer(2)["receivers"].take();
        receivers.as_array().unwrap().len() == 1 && receivers != old
    });
    let status = a.comes_to_rest();
    assert!(status["tx_slots"]["failed"].as_u64() > Some(0), "{status}");
}

#[test]
#[ignore = "needs two guests"]
fn two_adopted_links_of_a_user_with_no_capabilities_carry_iperf3() {
    let labs = Lab::two_guests();
    // Soft-RoCE works only in a guest's first namespace, and this user can enter no other.
    let [a, b] = [(&labs[0], 1), (&labs[1], 2)].map(|(lab, n)| {
        lab.sh.run(&format!(
            "ip address add 198.51.100.{n}/24 dev {}; chmod 666 /dev/infiniband/*
             ip netns attach first $$",
            lab.wire
        ));
        let node = Node::new(lab, n, "first".into());
        adopt::make_device(&node, if n == 1 { "tun" } else { "tun multi_queue" });
        let add = format!("ibtun link add ibt0 adopt on local 198.51.100.{n} {DISCOVER} {PATIENT}");
        lab.sh.run(&adopt::as_nobody(&node, &add));
        node
    });
    a.reaches(&b);
    a.spawn("iperf3 --server --one-off");
    a.awaits_listener(5201);
    b.run("iperf3 -c 10.9.0.1 --bytes 2M");
    for node in [&a, &b] {
        let status = node.lab.sh.json(&adopt::as_nobody(node, "ibtun -d -j link"))[0].take();
        assert_eq!(status["rdma_device"], node.lab.wire);
        node.run(&format!("grep 'CapPrm:.0*$' /proc/{}/status", status["pid"]));
    }
    for node in [&a, &b] {
        node.lab.sh.run(&adopt::as_nobody(node, "ibtun link del ibt0"));
        node.lab.sh.run("ip link del ibt0; ip netns del first");
    }
}

#[test]
#[ignore = "needs two guests"]
fn doctor_finds_a_narrow_path_and_a_firewall_under_soft_roce() {
    let [near, far] = Lab::two_guests();
    let (a, b) = (near.link(1, ""), far.link(2, ""));
    introduce(&[&a, &b]);
    let doctor = format!("ibtun -n {} -j doctor", a.ns);
    let filter = |lab: &Lab, rule: &str| {
        lab.sh.run(&format!(
            "nft add table ip test; nft 'add chain ip test in {{ type filter hook input priority 0; }}'
             nft add rule ip test in udp dport 4791 {rule} drop"
        ));
    };
    filter(&far, "ip length gt 1500");
    filter(&near, "");
    for words in ["must let in udp port 4791", "its MTU is 1500"] {
        near.sh
            .run(crate::native::doctor::finding(&near, &doctor, words)["cure"].as_str().unwrap());
    }
    assert!(!near.sh.insist(&doctor).contains("probe"));
    a.iperf(&b, "-c 10.9.0.2 --bytes 1M");
    for lab in [&near, &far] {
        lab.sh.run("nft delete table ip test");
    }
}
