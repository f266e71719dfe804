//! What a link carries, and for whom.

use std::net::{SocketAddr, UdpSocket};

use crate::lab::{Lab, Node, PATIENT, Probe, fabric, lladdr, until};

/// Pings with no payload, with the most that the MTU takes, and around each boundary between.
pub fn ping_every_size(from: &Node<'_>, to: &Node<'_>) {
    let mtu = from.status()["mtu"].as_u64().unwrap();
    for (address, headers) in [(format!("10.9.0.{}", to.n), 28), (format!("fd09::{}", to.n), 48)] {
        let lengths = [headers, headers + 1, 1500, 2036, 2037, 4080, 4081, 32768, mtu - 1, mtu];
        let sizes =
            lengths.iter().filter(|&&len| len <= mtu).map(|len| format!("{} ", len - headers));
        let said = from.run(&format!(
            "for size in {}; do ping -n -c 1 -W 30 -M do -s $size {address}; done",
            sizes.collect::<String>()
        ));
        assert!(!said.contains("wrong data") && !said.contains("DUP"), "{said}");
    }
}

fn iperf_every_way(from: &Node<'_>, to: &Node<'_>) {
    let n = to.n;
    from.iperf(to, &format!("-c 10.9.0.{n} -t 1"));
    from.iperf(to, &format!("-c fd09::{n} -t 1 --reverse"));
    let streams = from.iperf(to, &format!("-c 10.9.0.{n} -t 2 --parallel 4"));
    let streams = streams["end"]["streams"].as_array().unwrap();
    assert_eq!(streams.iter().filter(|it| it["receiver"]["bytes"].as_u64() > Some(0)).count(), 4);
    let udp = from.iperf(to, &format!("-c 10.9.0.{n} -t 1 --udp -b 5M -l 1200 --reverse"));
    assert_eq!(udp["end"]["streams"][0]["udp"]["out_of_order"], 0);
}

/// Sends random bytes over TCP, and compares the hashes at the two ends.
pub fn transfer(from: &Node<'_>, to: &Node<'_>, address: &str, mebibytes: u32) {
    let sum = "\"$IBTUN_RUNTIME_DIR/sum\"";
    to.spawn(&format!("socat -b 262144 -u TCP6-LISTEN:9000,reuseaddr - | b2sum >{sum}"));
    to.awaits_listener(9000);
    let sent = from.run(&format!(
        "head -c {mebibytes}M /dev/urandom | tee >(socat -b 262144 -u - TCP:{address}:9000) | b2sum"
    ));
    until("the transfer to end", || !to.run(&format!("cat {sum}")).is_empty());
    assert_eq!(to.run(&format!("cat {sum}; rm {sum}")), sent);
}

/// All that a network must do: ping and iperf3 among three links, and a large transfer.
pub fn carries_everything(nodes: [&Node<'_>; 3]) {
    let [a, b, c] = nodes;
    for (from, to) in [(a, b), (b, c), (c, a)] {
        ping_every_size(from, to);
        iperf_every_way(from, to);
    }
    // An emulated CPU hashes slowly. The smaller size still goes round every ring twice.
    transfer(a, b, "10.9.0.2", if fabric() == "tcp" { 256 } else { 32 });
    for node in nodes {
        let drops = node.comes_to_rest()["drops"].take();
        for reason in ["malformed", "oversize", "bad_frame", "bad_offload", "tun_read", "tun_write"]
        {
            assert_eq!(drops[reason], 0, "{drops}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn three_links_carry_ping_iperf3_and_a_large_transfer() {
    let lab = Lab::new();
    carries_everything(lab.mesh([PATIENT, PATIENT, &format!("{PATIENT} queues 1")]).each_ref());
}

#[test]
#[ignore = "needs root"]
fn the_underlay_may_be_ipv6() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["local 2001:db8::1", "local 2001:db8::2 port 4756"]);
    ping_every_size(&a, &b);
    transfer(&b, &a, "10.9.0.1", 8);
    assert_eq!(a.json("peer show")[0]["endpoint"], "[2001:db8::2]:4756");
    a.comes_to_rest();
}

#[test]
#[ignore = "needs root"]
fn super_packets_cross_whole_and_are_divided_for_a_link_with_offload_off() {
    let lab = Lab::new();
    let [on, off] = lab.mesh(["mtu 1500", "mtu 1500 offload off"]);
    assert!(off.run("ethtool -k ibt0").contains("tcp-segmentation-offload: off"));
    // TCP would make its super-packets as small as two segments on a slow path.
    on.run("sysctl -qw net.ipv4.tcp_min_tso_segs=16");
    // The kernel at `off` checks every checksum, as none is marked as offloaded.
    transfer(&on, &off, "10.9.0.2", 8);
    transfer(&on, &off, "[fd09::2]", 8);
    let packets = |node: &Node<'_>, way: &str| node.status()["stats64"][way]["packets"].as_u64();
    let (whole, divided) = (packets(&on, "tx").unwrap(), packets(&off, "rx").unwrap());
    assert!(whole < 5_000 && divided > 11_000, "{whole} packets became {divided}");
    transfer(&off, &on, "10.9.0.1", 8);

    let receiver = off.within(|| UdpSocket::bind("10.9.0.2:7"));
    let sender = on.within(|| UdpSocket::bind("0.0.0.0:0"));
    sender.send_to(b"checksummed", "10.9.0.2:7").unwrap();
    receiver.set_read_timeout(Some(std::time::Duration::from_mins(1))).unwrap();
    assert_eq!(receiver.recv(&mut [0; 64]).unwrap(), 11);
    assert_eq!(off.comes_to_rest()["drops"]["bad_offload"], 0);
    assert!(!off.run("nstat -az | awk '/CsumErrors/ && $2 > 0'").contains("Csum"));
}

#[test]
#[ignore = "needs root"]
fn small_packets_of_one_round_share_a_message_and_keep_their_order() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["queues 1", ""]);
    a.pings(&b);
    let receiver = b.within(|| UdpSocket::bind("10.9.0.2:7"));
    receiver.set_read_timeout(Some(std::time::Duration::from_mins(1))).unwrap();
    let sender = a.within(|| UdpSocket::bind("0.0.0.0:0"));
    let before = a.count("tx_slots", "posted");
    a.freeze();
    for number in 0..128_u8 {
        sender.send_to(&[number], SocketAddr::new(b.address(), 7)).unwrap();
    }
    a.thaw();
    for number in 0..128 {
        let mut datagram = [0];
        receiver.recv(&mut datagram).unwrap();
        assert_eq!(datagram, [number]);
    }
    // Two rounds of 64, or three if the kernel had a packet of its own to send.
    assert!((2..=3).contains(&(a.count("tx_slots", "posted") - before)));
}

#[test]
#[ignore = "needs root"]
fn the_first_packet_waits_for_a_peer_that_is_not_up_yet() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["peer-timeout 60", ""]);
    b.ibtun("link set ibt0 down");
    let receiver = b.within(|| UdpSocket::bind("0.0.0.0:7"));
    receiver.set_read_timeout(Some(std::time::Duration::from_mins(1))).unwrap();
    a.within(|| UdpSocket::bind("0.0.0.0:0")).send_to(b"first", "10.9.0.2:7").unwrap();
    assert_eq!(a.awaits_error(2, &["down"])["state"], "FAILED");
    b.ibtun("link set ibt0 up");
    assert_eq!(receiver.recv(&mut [0; 64]).unwrap(), 5);
    assert_eq!(a.peer(2)["state"], "CONNECTED");
}

#[test]
#[ignore = "needs root"]
fn an_unlisted_endpoint_or_another_network_gets_no_packet_in() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", "network-id 7"]);
    let stranger = lab.link(3, "");
    stranger.list(&a);
    for (node, code) in [(&b, "network_id"), (&stranger, "unlisted")] {
        let _flood = Probe::start(node, &a);
        node.awaits_error(1, &[code]);
    }
    let status = a.status();
    assert_eq!(status["stats64"]["rx"]["packets"], 0);
    assert_eq!(status["connections"]["inbound"], 0);

    b.ibtun("link set ibt0 network-id 0");
    b.reaches(&a);
    a.ibtun("neigh del 10.9.0.2 dev ibt0");
    a.ibtun("neigh del fd09::2 dev ibt0");
    let _flood = Probe::start(&b, &a);
    b.awaits_error(1, &["unlisted"]);
}

#[test]
#[ignore = "needs root"]
fn a_packet_with_nowhere_to_go_is_counted_under_its_reason() {
    let lab = Lab::new();
    let a = lab.link(1, "peer-timeout 1");
    // Nothing listens at the first, and the second is swallowed by the underlay.
    a.ibtun("neigh add 10.9.0.2 lladdr 198.51.100.1:9 dev ibt0");
    a.ibtun("neigh add 10.9.0.3 lladdr 198.51.100.3 dev ibt0");
    let socket = a.within(|| UdpSocket::bind("0.0.0.0:0"));
    for host in 2..=4 {
        socket.send_to(b"lost", format!("10.9.0.{host}:7")).unwrap();
    }
    until("both to be given up", || a.count("drops", "unreachable") == 2);
    assert_eq!(a.comes_to_rest()["drops"]["no_neighbour"], 1);
    let peers = a.json("-s peer show");
    assert_eq!(peers[0]["last_error"]["code"], "no_listener");
    assert_eq!(peers[1]["last_error"]["code"], "timeout");
    assert_eq!((&peers[0]["drops"], &peers[1]["drops"]), (&1.into(), &1.into()));
}

#[test]
#[ignore = "needs root"]
fn packets_that_wait_for_dead_peers_do_not_keep_a_live_one_from_connecting() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["queues 1 peer-timeout 600", ""]);
    let (ask, sender) = (a.hotline(), a.within(|| std::net::UdpSocket::bind("0.0.0.0:0")));
    for n in 100..240 {
        let address = [10, 9, 0, n].into();
        let endpoint = lladdr(&format!("198.51.100.2:{}", 5000 + u16::from(n)));
        ask(&ibtun::api::Request::AddNeighbour { address, endpoint, replace: false });
        sender.send_to(&vec![0; 65_000], (address, 9)).unwrap();
    }
    until("no room to wait", || a.count("drops", "wait_full") > 0);
    a.run("ping -c 1 -i 0.2 -w 60 -s 65000 10.9.0.2");
    drop(b);
}
