//! Runs of packets that a receiver gives its kernel as one.

use std::net::UdpSocket;
use std::time::Duration;

use ibtun::packet::Offloads;

use crate::lab::{Lab, Node};
use crate::mission::traffic::transfer;

fn writes(node: &Node<'_>) -> u64 {
    node.status()["stats64"]["rx"]["packets"].as_u64().unwrap()
}

#[test]
#[ignore = "needs root"]
fn a_socket_gets_each_datagram_of_a_run_as_it_was_sent() {
    let sizes = [[1200; 40].as_slice(), &[7], &[64; 20], &[0]].concat();
    for (mode, offload, address) in [
        ("ip", "on", "10.9.0.2:7"),
        ("ip", "off", "[fd09::2]:7"),
        ("ethernet", "off", "10.9.0.2:7"),
    ] {
        let lab = Lab::new();
        let [a, b] = lab.mesh([
            &format!("mode {mode} offload {offload} queues 1"),
            &format!("mode {mode} merge-udp on"),
        ]);
        a.pings(&b);
        let receiver = b.within(|| UdpSocket::bind(address));
        receiver.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
        let sender = a.within(|| UdpSocket::bind(address.replace("2:", "1:").replace("2]", "1]")));
        sender.connect(address).unwrap();

        let before = writes(&b);
        a.freeze();
        for (number, &size) in (0..).zip(&sizes) {
            sender.send(&vec![number; size]).unwrap();
        }
        a.thaw();
        for (number, &size) in (0..).zip(&sizes) {
            let mut datagram = [0; 2000];
            let len = receiver.recv(&mut datagram).unwrap();
            assert_eq!(datagram[..len], vec![number; size]);
        }
        let writes = writes(&b) - before;
        if ibtun::netdev::safe_to_merge(Offloads::ALL).udp {
            assert!(writes < 16, "{writes} writes for {} datagrams", sizes.len());
        } else {
            assert!(writes >= sizes.len() as u64);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn the_segments_of_a_sender_with_offload_off_arrive_whole_in_fewer_writes() {
    let lab = Lab::new();
    let [off, on] = lab.mesh(["mtu 1500 offload off", "mtu 1500"]);
    // TCP then gives the device many segments at once, however slow the path.
    off.run("sysctl -qw net.ipv4.tcp_min_tso_segs=16");
    transfer(&off, &on, "10.9.0.2", 4);
    transfer(&off, &on, "[fd09::2]", 4);
    let segments = on.json("-s peer")[0]["rx_packets"].as_u64().unwrap();
    assert!(segments > 5600 && writes(&on) < segments * 9 / 10, "{segments} in {}", writes(&on));
}
