//! What a receiver's firewall, raw sockets and packet steering see of the packets from a link.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use socket2::{Domain, SockFilter, SockRef, Socket, Type};

use crate::lab::{Lab, Node, until};
use crate::mission::traffic::transfer;

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));

/// Makes the kernel divide each later send into datagrams of `size` bytes, or none if that is 0.
#[expect(unsafe_code, reason = "socket2 and rustix lack this option")]
fn set_udp_segment(socket: &UdpSocket, size: libc::c_int) {
    let (fd, value) = (socket.as_raw_fd(), (&raw const size).cast());
    // SAFETY: the option reads one `int` of 4 bytes, and `size` outlives the call.
    assert_eq!(unsafe { libc::setsockopt(fd, libc::SOL_UDP, libc::UDP_SEGMENT, value, 4) }, 0);
}

/// Sends 20 allowed and 20 forbidden datagrams in turn, in one batch or as one super-packet.
/// Returns the first byte of each datagram that passes the firewall.
fn send_through_firewall([a, b]: &[Node<'_>; 2], to: &str, is_super_packet: bool) -> Vec<u8> {
    let receiver = b.within(|| UdpSocket::bind(to));
    receiver.set_read_timeout(TIMEOUT).unwrap();
    let sender = a.within(|| UdpSocket::bind("[::]:0"));
    sender.connect(to).unwrap();
    let datagrams = [[b'A'; 100], [b'F'; 100]].repeat(20);
    a.freeze();
    if is_super_packet {
        set_udp_segment(&sender, 100);
        sender.send(datagrams.as_flattened()).unwrap();
        set_udp_segment(&sender, 0);
    } else {
        for datagram in &datagrams {
            sender.send(datagram).unwrap();
        }
    }
    sender.send(&[b'.'; 101]).unwrap();
    a.thaw();
    let first_byte = || {
        let mut byte = [0];
        receiver.recv(&mut byte).unwrap();
        byte[0]
    };
    std::iter::repeat_with(first_byte).take_while(|&byte| byte != b'.').collect()
}

fn links_with_firewall<'a>(lab: &'a Lab, mode: &str) -> [Node<'a>; 2] {
    let settings = format!("mode {mode}");
    let [a, b] = lab.mesh([&settings, &settings]);
    a.pings(&b);
    a.reaches_address("fd09::2");
    b.run(
        "nft add table inet test
         nft 'add chain inet test in { type filter hook input priority 0; }'
         nft add rule inet test in udp dport 7 @th,64,8 0x46 drop",
    );
    [a, b]
}

#[test]
#[ignore = "needs root"]
fn a_firewall_judges_each_datagram_alone() {
    for mode in ["ip", "ethernet"] {
        let lab = Lab::new();
        let links = links_with_firewall(&lab, mode);
        for to in ["10.9.0.2:7", "[fd09::2]:7"] {
            for is_super_packet in [false, true] {
                let passed = send_through_firewall(&links, to, is_super_packet);
                assert_eq!(passed, [b'A'; 20], "{mode} to {to}, super-packet: {is_super_packet}");
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn merge_udp_changes_while_the_link_runs_and_outlasts_a_restart() {
    let lab = Lab::new();
    let links @ [a, b] = &links_with_firewall(&lab, "ip");
    let passed = || send_through_firewall(links, "10.9.0.2:7", true).len();
    b.ibtun("link set ibt0 merge-udp on");
    // Before Linux 6.2, the sender's kernel divides every UDP super-packet.
    let has_super_packets = a.run("ethtool -k ibt0").contains("tx-udp-segmentation: on");
    until("a whole super-packet", || !has_super_packets || passed() == 40);
    b.ibtun("link restart ibt0");
    assert_eq!(b.status()["settings"]["merge-udp"], true);
    a.reaches(b);
    b.ibtun("link set ibt0 merge-udp off");
    until("single datagrams", || passed() == 20);
}

/// A packet socket, as a DHCP client has.
struct Capture(Socket);

impl Capture {
    fn open(node: &Node<'_>) -> Self {
        let all = i32::from(u16::try_from(libc::ETH_P_ALL).unwrap().to_be());
        let socket = node.within(|| Socket::new(Domain::PACKET, Type::DGRAM, Some(all.into())));
        socket.set_read_timeout(TIMEOUT).unwrap();
        Self(socket)
    }

    /// Returns the payload of the next datagram for port 68, whose checksum must be valid.
    #[track_caller]
    fn next_datagram(&mut self) -> Vec<u8> {
        loop {
            let mut bytes = [0; 9000];
            let len = self.0.read(&mut bytes).unwrap();
            let Ok(packet) = SlicedPacket::from_ip(&bytes[..len]) else { continue };
            let Some(TransportSlice::Udp(udp)) = packet.transport else { continue };
            if udp.destination_port() != 68 {
                continue;
            }
            let (header, payload) = (udp.to_header(), udp.payload());
            let valid = match packet.net.unwrap() {
                NetSlice::Ipv4(ip) => header.calc_checksum_ipv4(&ip.header().to_header(), payload),
                NetSlice::Ipv6(ip) => header.calc_checksum_ipv6(&ip.header().to_header(), payload),
                NetSlice::Arp(_) => continue,
            };
            assert_eq!(header.checksum, valid.unwrap(), "the checksum of {:x?}", &bytes[..len]);
            return payload.to_vec();
        }
    }
}

/// Checks the datagrams of each kind that `reader`, which has the addresses of link 2, gets.
fn assert_valid_checksums(from: &Node<'_>, reader: &Node<'_>) {
    from.reaches_address("10.9.0.2");
    from.reaches_address("fd09::2");
    let mut capture = Capture::open(reader);
    let sender = from.within(|| UdpSocket::bind("[::]:67"));
    sender.set_broadcast(true).unwrap();
    for to in ["10.9.0.2:68", "10.9.0.255:68", "[fd09::2]:68", "[ff02::1]:68"] {
        set_udp_segment(&sender, 0);
        sender.send_to(&[1; 301], to).unwrap();
        assert_eq!(capture.next_datagram(), [1; 301], "to {to}");
        set_udp_segment(&sender, 300);
        sender.send_to(&[2; 401], to).unwrap();
        assert_eq!([capture.next_datagram().len(), capture.next_datagram().len()], [300, 101]);
    }

    // The checksum of a tunnel's datagram is valid only once that of the TCP inside is complete.
    from.run(
        "ip link add vx up type vxlan id 1 remote 10.9.0.2 dstport 68 udpcsum
         ip address add 10.40.0.1/24 dev vx
         ip neigh add 10.40.0.2 lladdr 02:00:00:00:00:02 dev vx",
    );
    let server = ([10, 40, 0, 2], 9).into();
    from.within(|| Ok(TcpStream::connect_timeout(&server, Duration::from_millis(1)).is_ok()));
    // The inner IPv4 protocol field follows the VXLAN and Ethernet headers.
    while capture.next_datagram()[8 + 14 + 9] != 6 {}
}

#[test]
#[ignore = "needs root"]
fn a_raw_socket_sees_valid_checksums() {
    for settings in ["mode ip", "mode ethernet"] {
        let lab = Lab::new();
        let [a, b] = lab.mesh([settings; 2]);
        assert_valid_checksums(&a, &b);
    }
}

#[test]
#[ignore = "needs root"]
fn a_container_behind_a_bridge_sees_valid_checksums() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["mode ethernet mtu 1500"; 2]);
    let container = Node::new(&lab, 2, lab.namespace("container"));
    b.ibtun("link set ibt0 address none");
    b.run(&format!(
        "ip link add br0 up type bridge mcast_snooping 0; ip link set ibt0 master br0
         ip link add port up master br0 type veth peer name eth0 netns {}",
        container.ns
    ));
    container.run(
        "ip address add 10.9.0.2/24 dev eth0; ip address add fd09::2/64 dev eth0 nodad
         ip link set eth0 up",
    );
    assert_valid_checksums(&a, &container);
}

/// The receive queues of `to` on which the kernel records the datagrams of 64 flows.
fn receive_queues(from: &Node<'_>, to: &Node<'_>) -> BTreeSet<usize> {
    from.reaches(to);
    let address = (to.address(), 7);
    let receiver = to.within(|| UdpSocket::bind(address));
    receiver.set_read_timeout(TIMEOUT).unwrap();
    // This filter cuts each payload to the length `queue_mapping`, which is the queue plus one.
    let filter = [
        (libc::BPF_LD | libc::BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_QUEUE).cast_unsigned()),
        (libc::BPF_ALU | libc::BPF_ADD, 8),
        (libc::BPF_RET | libc::BPF_A, 0),
    ];
    let filter = filter.map(|(code, value)| SockFilter::new(code.try_into().unwrap(), 0, 0, value));
    SockRef::from(&receiver).attach_filter(&filter).unwrap();
    let queue_of_a_new_flow = || {
        let sender = from.within(|| UdpSocket::bind("0.0.0.0:0"));
        sender.send_to(&[0; 100], address).unwrap();
        receiver.recv(&mut [0; 100]).unwrap() - 1
    };
    std::iter::repeat_with(queue_of_a_new_flow).take(64).collect()
}

/// With RPS or XDP, a packet on any other queue makes the kernel warn, and perhaps panic.
#[test]
#[ignore = "needs root"]
fn packets_are_received_only_on_queues_that_the_device_has() {
    for (mode, queues) in [("ip", 2), ("ethernet", 3), ("ip", 1)] {
        let lab = Lab::new();
        let settings = format!("mode {mode} queues {queues}");
        let [a, b] = lab.mesh([&settings, &settings]);
        let all: BTreeSet<_> = (0..queues).collect();
        assert_eq!(receive_queues(&a, &b), all);
        b.ibtun("link restart ibt0");
        assert_eq!(receive_queues(&a, &b), all, "after a restart");
        // Only a write through a detached queue leaves the flow's outgoing packets on their queue.
        let device = b.run("ip -d link show ibt0");
        assert!(device.contains(&format!("numqueues {queues} numdisabled {queues}")), "{device}");
    }
}

/// Sends a file through VXLAN inside the link, and returns the mean size of the packets that each link's
/// device has carried.
fn mean_sizes_in_a_tunnel(
    [a, b]: &[Node<'_>; 2],
    outer: &str,
    options: &str,
    inner: &str,
) -> [u64; 2] {
    for (node, other) in [(a, b), (b, a)] {
        node.run(&format!(
            "ip link add vx up mtu 1400 type vxlan id 1 remote {outer}{} dstport 4789 {options}
             ip address add 10.40.0.{1}/24 dev vx; ip address add fd40::{1}/64 dev vx nodad",
            other.n, node.n
        ));
    }
    let totals = || {
        [(a, "tx"), (b, "rx")].map(|(node, way)| {
            let counts = node.status()["stats64"][way].take();
            ["bytes", "packets"].map(|name| counts[name].as_u64().unwrap())
        })
    };
    let before = totals();
    transfer(a, b, inner, 4);
    let after = totals();
    for node in [a, b] {
        node.run("ip link del vx");
        assert_eq!([node.count("drops", "bad_offload"), node.count("drops", "tun_write")], [0, 0]);
    }
    let errors =
        b.run("nstat -asz '*InCsumErrors' | awk '/^[^#]/ { sum += $2 } END { print sum }'");
    assert_eq!(errors.trim(), "0");
    [0, 1].map(|end| (after[end][0] - before[end][0]) / (after[end][1] - before[end][1]))
}

#[test]
#[ignore = "needs root"]
fn a_tunnels_super_packets_cross_the_link_whole_and_are_segmented_if_the_receiver_needs_that() {
    for mode in ["mode ip", "mode ethernet"] {
        let lab = Lab::new();
        let links @ [a, b] = &lab.mesh([mode; 2]);
        a.reaches_address("fd09::2");
        // TCP then gives the device many segments at once, however slow the path.
        a.run("sysctl -qw net.ipv4.tcp_min_tso_segs=16");
        // Before Linux 6.17, the sender's kernel divides every super-packet in a tunnel.
        let has_offload = a.run("ethtool -k ibt0").contains("tx-udp_tnl-segmentation: on");
        let release = a.run("uname -r");
        let version = release.split(['.', '-']).map_while(|word| word.parse::<u32>().ok());
        assert!(has_offload || version.lt([6, 17]), "the offload is not turned on");
        for offload in ["on", "off"] {
            b.ibtun(&format!("link set ibt0 offload {offload}"));
            for (outer, options, inner) in [
                ("10.9.0.", "noudpcsum", "[fd40::2]"),
                ("10.9.0.", "udpcsum", "10.40.0.2"),
                ("fd09::", "", "10.40.0.2"),
            ] {
                let are_whole =
                    mean_sizes_in_a_tunnel(links, outer, options, inner).map(|it| it > 3000);
                let expected = [has_offload, has_offload && offload == "on"];
                assert_eq!(are_whole, expected, "{mode}, offload {offload}, {outer} {options}");
            }
        }
    }
}
