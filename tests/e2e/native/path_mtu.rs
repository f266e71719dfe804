//! Peers whose MTUs differ, or change.

use std::net::UdpSocket;

use rustix::net::sockopt::{Ipv4PathMtuDiscovery, set_ip_mtu_discover};

use crate::lab::{Lab, until};
use crate::mission::teardown::Stream;

#[test]
#[ignore = "needs root"]
fn a_packet_that_is_too_big_gets_the_right_error_and_one_that_may_be_fragmented_arrives() {
    let lab = Lab::new();
    let [a, _b] = lab.lan(["", "mtu 4000"]);
    a.run("ping -c 1 -W 30 -M dont -s 30000 10.9.0.2");
    for (address, words) in [
        ("10.9.0.2", "Frag needed and DF set (mtu = 4000)"),
        ("fd09::2", "Packet too big: mtu=4000"),
    ] {
        let said = a.tries(&format!("ping -n -c 1 -W 30 -M do -s 4000 {address}"));
        assert!(said.contains(words), "{said}");
        a.run(&format!(
            "ping -c 1 -W 30 -s 30000 {address}; ip route flush cache; ip -6 route flush cache"
        ));
        let path = a.run(&format!("tracepath -n {address}"));
        assert!(path.contains("reached") && path.contains("Resume: pmtu 4000"), "{path}");
    }
}

#[test]
#[ignore = "needs root"]
fn tcp_carries_on_while_the_mtu_changes_at_either_end() {
    let lab = Lab::new();
    let [a, b] = lab.lan(["mtu 9000", "mtu 9000"]);
    let stream = Stream::start(&a, &b);
    for (node, mtu) in [(&b, 1500), (&a, 1400), (&b, 1300), (&a, 65520)] {
        let before = b.count("drops", "too_big");
        node.run(&format!("ip link set ibt0 mtu {mtu}"));
        until("a super-packet to be refused", || {
            node.n == 1 || b.count("drops", "too_big") > before
        });
        stream.flows();
    }
    stream.end();
}

#[test]
#[ignore = "needs root"]
fn errors_are_limited_in_rate() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["queues 1", "mtu 1300"]);
    b.pings(&a);
    let socket = a.within(|| UdpSocket::bind("0.0.0.0:0"));
    set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE).unwrap();
    let start = std::time::Instant::now();
    until("a flood", || {
        for _ in 0..400 {
            socket.send_to(&[0; 1400], "10.9.0.2:9").unwrap();
        }
        b.count("drops", "too_big") > 3000
    });
    b.comes_to_rest();
    let errors = b.peer(1)["tx_packets"].as_u64().unwrap() - 1;
    assert!((64..=65 + start.elapsed().as_millis() / 10).contains(&errors.into()), "{errors}");
}

/// The kernel chooses a queue by a packet's ports, and a fragment's without them. With several
/// queues, one socket's whole and fragmented datagrams may therefore overtake each other.
#[test]
#[ignore = "needs root"]
fn with_one_queue_whole_and_fragmented_datagrams_stay_in_order() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["queues 1 mtu 1500", "queues 1 mtu 1500"]);
    a.pings(&b);
    let receiver = b.within(|| UdpSocket::bind("0.0.0.0:7"));
    receiver.set_nonblocking(true).unwrap();
    // Each has another port, and so another chance of two queues.
    for _ in 0..16 {
        let sender = a.within(|| UdpSocket::bind("0.0.0.0:0"));
        a.freeze();
        for (number, len) in (0..16).zip([100, 3000].into_iter().cycle()) {
            sender.send_to(&vec![number; len], "10.9.0.2:7").unwrap();
        }
        a.thaw();
        let mut numbers = Vec::new();
        until("the datagrams", || {
            let mut first = [0];
            while receiver.recv(&mut first).is_ok() {
                numbers.extend(first);
            }
            numbers.len() == 16
        });
        assert!(numbers.is_sorted(), "{numbers:?}");
    }
}
