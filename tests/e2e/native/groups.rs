//! Broadcast and multicast.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use crate::lab::{DISCOVER, Lab, Node, until};

fn listener(node: &Node<'_>, address: &str) -> UdpSocket {
    let socket = node.within(|| UdpSocket::bind(address));
    socket.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
    socket
}

#[test]
#[ignore = "needs root"]
fn broadcast_and_multicast_reach_every_member_at_the_senders_full_mtu() {
    let lab = Lab::new();
    let [a, b, c] = lab.lan(["", "", "mtu 4000"]);
    let index = a.status()["ifindex"].clone();
    a.run("ip route add default dev ibt0");
    let sender = a.within(|| UdpSocket::bind("[::]:0"));
    sender.set_broadcast(true).unwrap();
    let members = [&b, &c].map(|node| listener(node, "[::]:7"));
    for member in &members {
        member
            .join_multicast_v4(&Ipv4Addr::new(239, 1, 2, 3), &Ipv4Addr::new(10, 9, 0, 2))
            .or_else(|_| {
                member.join_multicast_v4(&Ipv4Addr::new(239, 1, 2, 3), &Ipv4Addr::new(10, 9, 0, 3))
            })
            .unwrap();
    }
    let all_nodes = format!("[ff02::1%{index}]:7");
    for (group, headers) in
        [("10.9.0.255:7", 28), ("255.255.255.255:7", 28), ("239.1.2.3:7", 28), (&all_nodes, 48)]
    {
        let datagram: Vec<_> = group.bytes().cycle().take(65520 - headers).collect();
        sender.send_to(&datagram, group).unwrap();
        for member in &members {
            let mut got = vec![0; 65536];
            let len = member.recv(&mut got).unwrap();
            assert!(got[..len] == datagram, "{group}");
        }
    }
    assert_eq!(a.run("nstat -asz | awk '/FragCreates/ && $2 > 0'"), "");
    a.comes_to_rest();
}

#[test]
#[ignore = "needs root"]
fn socat_sends_to_a_group_and_link_local_addresses_answer_without_discovery() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    let heard = lab.write("heard", "");
    b.spawn(&format!("socat -u UDP4-RECV:5000,ip-add-membership=239.1.2.3:ibt0 OPEN:{heard}"));
    until("the group to hear", || {
        a.run("echo hello | socat -u - UDP4-DATAGRAM:239.1.2.3:5000,ip-multicast-if=10.9.0.1");
        std::fs::read_to_string(&heard).unwrap().starts_with("hello\n")
    });
    a.reaches_address("-L ff02::1%ibt0");
    let learnt = a.json("-6 neigh")[1]["dst"].take();
    a.run(&format!(
        "ibtun neigh flush dev ibt0; ping -c 1 -W 30 {}%ibt0",
        learnt.as_str().unwrap()
    ));
    // The peer still takes no part.
    a.ibtun(&format!("link set ibt0 {DISCOVER}"));
    a.run(&format!(
        "ibtun neigh flush dev ibt0; ping -c 1 -W 30 {}%ibt0",
        learnt.as_str().unwrap()
    ));
}

#[test]
#[ignore = "needs root"]
fn a_stopped_member_holds_up_no_other() {
    let lab = Lab::new();
    let [a, stopped, healthy] = lab.mesh(["queues 1 peer-timeout 3600", "rxring 4", ""]);
    a.pings(&stopped);
    stopped.freeze();
    let (sender, member) =
        (a.within(|| UdpSocket::bind("10.9.0.1:0")), listener(&healthy, "0.0.0.0:7"));
    sender.set_broadcast(true).unwrap();
    // More than the stopped one's socket, ring and backlog hold between them.
    for number in 0..500_u16 {
        let mut got = [0; 2];
        sender.send_to(&number.to_be_bytes().repeat(30_000), "10.9.0.255:7").unwrap();
        member.recv(&mut got).unwrap();
        assert_eq!(u16::from_be_bytes(got), number);
    }
    assert!(a.peer(2)["drops"].as_u64() > Some(0) && a.peer(3)["drops"] == 0);
    a.pings(&healthy);
    stopped.thaw();
    a.comes_to_rest();
}
