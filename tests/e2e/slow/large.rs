//! Many links, many containers, and enough messages to wear out a key.

use std::net::UdpSocket;

use serde_json::Value;

use crate::lab::{Lab, Node, Probe, Switch, introduce, quote};
use crate::native::discovery::all_ping_each_other;
use crate::native::encryption::{PING, capture, keyed, wear_out_a_key};
use crate::native::recipes::{hosts, recipe, with_own};

#[test]
#[ignore = "needs root"]
fn sixty_four_links_find_each_other() {
    all_ping_each_other(&Lab::new(), 64, "");
}

#[test]
#[ignore = "needs root"]
fn a_capture_shows_no_packet_through_resets_failover_and_the_renewal_of_keys() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(2, &keyed(&lab, "local 198.18.0.0/16 queues 1 encrypt off"));
    let tcpdump = b.inside("tcpdump tcp port 4755");
    let pings = || _ = lab.sh.insist(&a.inside(&format!("{PING} -f -c 20")));
    assert_eq!(capture(&a, &tcpdump, pings), [true; 2]);

    for node in [&a, &b] {
        node.ibtun("link set ibt0 encrypt on");
    }
    a.reaches(&b);
    let seen = capture(&a, &tcpdump, || {
        wear_out_a_key(&a);
        let probe = Probe::start(&a, &b);
        for port in [1, 2] {
            a.ibtun("peer reset 198.18.1.2 dev ibt0");
            probe.flows();
            switch.plug(&a, port, false);
            pings();
            switch.plug(&a, port, true);
        }
        probe.finish();
    });
    assert_eq!(seen, [false; 2]);
    assert_eq!([&a, &b].map(|node| node.count("drops", "forged")), [0, 0]);
}

/// A container that a CNI plugin has attached, and its address.
fn container<'a>(host: &Node<'a>, plugin: &str, number: u64) -> (Node<'a>, String) {
    let ns = host.lab.namespace(format!("{}c{number}", host.n));
    // Or each would announce its addresses to all the others.
    host.lab.sh.run(&format!(
        "nsenter --net=/run/netns/{ns} sysctl -qw net.ipv6.conf.default.disable_ipv6=1"
    ));
    let add = format!(
        "CNI_COMMAND=ADD CNI_CONTAINERID={ns} CNI_NETNS=/run/netns/{ns} CNI_IFNAME=eth0 \
         CNI_PATH=/usr/lib/cni /usr/lib/cni/{plugin} <<<{}",
        quote(&recipe(&format!(r#""type": "{plugin}""#), host.n))
    );
    let result = host.lab.sh.json(&with_own(host, "/var/lib", &add));
    let address = result["ips"][0]["address"].as_str().unwrap().split('/').next().unwrap();
    (Node::new(host.lab, host.n, ns), address.into())
}

#[test]
#[ignore = "needs root"]
fn fifty_containers_on_each_of_two_hosts_reach_each_other_and_lock_no_more_memory() {
    let count = 50;
    let lab = Lab::new();
    let [a, b, third] = hosts(&lab);
    let pinned = |host: &Node<'_>| lab.sh.run(&format!("grep VmPin /proc/{}/status", host.pid()));
    let before = [&a, &b].map(pinned);
    a.run(&recipe("master cni0", 1));
    let mut all = Vec::new();
    for number in 0..count {
        all.extend([container(&a, "bridge", number), container(&b, "macvlan", number)]);
    }
    for pair in all.chunks(2) {
        pair[0].0.reaches_address(&pair[1].1);
    }

    // The kernel's one ARP table has no room for every pair, but permanent entries do not count.
    let entry = |(it, address): &(Node<'_>, String)| {
        let link: Value = lab.sh.json(&it.inside("ip -j link show eth0"));
        format!(
            "neigh replace {address} lladdr {} dev eth0\n",
            link[0]["address"].as_str().unwrap()
        )
    };
    let entries = lab.write("entries", &all.iter().map(entry).collect::<String>());
    let open = |(it, _): &(Node<'_>, String)| {
        it.run(&format!("ip -batch {entries}"));
        let socket = it.within(|| UdpSocket::bind("0.0.0.0:7"));
        socket.set_read_timeout(Some(std::time::Duration::from_mins(1))).map(|()| socket).unwrap()
    };
    let sockets: Vec<_> = all.iter().map(open).collect();
    let seen_by_third = || third.status()["stats64"]["rx"]["bytes"].as_u64().unwrap();
    let seen = seen_by_third();
    for (from, (_, source)) in sockets.iter().zip(&all) {
        for (_, address) in &all {
            from.send_to(&[0; 1400], (address.as_str(), 7)).unwrap();
        }
        for to in &sockets {
            assert_eq!(to.recv_from(&mut [0; 1400]).unwrap().1.ip().to_string(), *source);
        }
    }
    // The hosts' own multicast is less than one of those datagrams for each pair would be.
    assert!(seen_by_third() - seen < 1400 * count * count);
    assert_eq!([&a, &b].map(|host| host.count("frames", "flooded")), [0, 0]);
    assert_eq!([&a, &b].map(pinned), before);
    println!("With {} containers, as with none, a link has pinned {}", all.len(), before[0]);
}

#[test]
#[ignore = "needs root"]
fn one_byte_for_each_of_200_ethernet_peers_at_once_is_not_dropped() {
    let lab = Lab::new();
    let hub = lab.link(1, "mode ethernet queues 1");
    let bind = |node: &Node<'_>| {
        let socket = node.within(|| UdpSocket::bind("0.0.0.0:7"));
        socket.set_read_timeout(Some(std::time::Duration::from_mins(1))).unwrap();
        socket
    };
    let join = |n| {
        let peer = lab.link(n, "mode ethernet queues 1");
        introduce(&[&hub, &peer]);
        peer.reaches(&hub);
        (bind(&peer), peer)
    };
    let peers: Vec<_> = (2..=201).map(join).collect();
    let sender = bind(&hub);
    hub.freeze();
    for (_, peer) in &peers {
        sender.send_to(&[1], (peer.address(), 7)).unwrap();
    }
    hub.thaw();
    for (receiver, _) in &peers {
        assert_eq!(receiver.recv(&mut [0; 2]).unwrap(), 1);
    }
    assert_eq!(hub.count("drops", "ring_full"), 0);
}
