//! Policy routing: each packet reaches the gateway that the kernel chose, or is dropped and counted.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::lab::{Lab, Node, eventually, until};

const PORTS: [u16; 2] = [7000, 7001];
/// Addresses that both gateways accept.
const FAR: [&str; 2] = ["10.20.0.1", "fd20::1"];

/// A host with two gateways, which are links 2 and 3. Its main table leads to gateway 2, table 100
/// to gateway 3, and table 200 to another device.
pub struct Site<'a> {
    pub host: Node<'a>,
    /// The sockets of the gateways, each with its link's number.
    receivers: Vec<(u8, UdpSocket)>,
}

/// A datagram to send.
#[derive(Clone, Copy, Debug, Default)]
pub struct Datagram<'a> {
    /// The source is this host number in the link's subnet. Zero leaves the choice to the kernel.
    pub from: u8,
    /// If this is empty, one datagram goes to each address of [`FAR`].
    pub to: &'a str,
    pub uses_second_port: bool,
    pub tos: u32,
    pub mark: u32,
    pub device: Option<&'a str>,
    pub len: usize,
}

impl<'a> Site<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let [host, gateways @ ..] = lab.mesh(["fabric tcp mtu 1500"; 3]);
        let mut receivers = Vec::new();
        for gateway in gateways {
            gateway
                .run("ip route add local 10.20.0.0/16 dev lo; ip route add local fd20::/32 dev lo");
            for port in PORTS {
                let socket = gateway.within(|| UdpSocket::bind(("::", port)));
                socket.set_nonblocking(true).unwrap();
                receivers.push((gateway.n, socket));
            }
        }
        let site = Self { host, receivers };
        site.change(
            "ip link add other up type veth peer name end; ip link set end up
             ip address add 10.9.0.7/24 dev ibt0; ip address add fd09::7/64 dev ibt0 nodad",
        );
        site.change_both(
            "route add $far via ${net}2; route add $far via ${net}3 table 100
             route add default dev other table 200",
        );
        site
    }

    /// Runs commands, and waits until the daemon has read their result. For that it adds and
    /// removes routes in a table that no rule names, and waits until each step has been seen.
    pub fn change(&self, commands: &str) {
        let count = || self.host.count("tables", "routes");
        self.host.run(&format!(
            "{commands}
             seq -f 'route add 10.99.0.%g dev ibt0 table 999' 100 | ip -batch -"
        ));
        until("the added routes", || count() >= 100);
        self.host.run("ip route flush table 999");
        until("the removed routes", || count() < 50);
    }

    /// The same with `route` and `rule` commands, which are run for IPv4 and for IPv6.
    pub fn change_both(&self, commands: &str) {
        self.change(&format!(
            "route() {{ ip $family route \"$@\"; }}; rule() {{ ip $family rule \"$@\"; }}
             both() {{ {commands}; }}
             family=-4 net=10.9.0. far=10.20.0.0/16 near=10.20.0.0/24 both
             family=-6 net=fd09:: far=fd20::/32 near=fd20::/64 both"
        ));
    }

    /// Replaces all rules but the default ones.
    pub fn set_rules(&self, commands: &str) {
        self.change_both(&format!("rule flush; rule add pref 32766 lookup main; {commands}"));
    }

    /// Checks that a datagram reaches this gateway or, with `None`, is counted as `no_gateway`.
    #[track_caller]
    pub fn expect(&self, datagram: Datagram<'_>, gateway: Option<u8>) {
        let dropped = || self.host.status()["drops"]["no_gateway"].as_u64();
        for to in if datagram.to.is_empty() { FAR.to_vec() } else { vec![datagram.to] } {
            let before = dropped();
            self.send(datagram, to.parse().unwrap());
            let outcome = eventually(|| {
                let mut receivers = self.receivers.iter();
                match receivers.find(|(_, socket)| socket.recv(&mut [0]).is_ok()) {
                    Some((n, _)) => Ok(Some(*n)),
                    None if dropped() > before => Ok(None),
                    None => Err(format!("{datagram:?} for {to} to arrive or be dropped")),
                }
            });
            assert_eq!(outcome, gateway, "{datagram:?} for {to}");
        }
    }

    fn send(&self, datagram: Datagram<'_>, to: IpAddr) {
        let to = SocketAddr::new(to, PORTS[usize::from(datagram.uses_second_port)]);
        let socket = self.host.within(|| Socket::new(Domain::for_address(to), Type::DGRAM, None));
        socket.set_mark(datagram.mark).unwrap();
        socket.bind_device(datagram.device.map(str::as_bytes)).unwrap();
        let net = if to.is_ipv4() {
            socket.set_tos_v4(datagram.tos).unwrap();
            "10.9.0."
        } else {
            socket.set_tclass_v6(datagram.tos).unwrap();
            "fd09::"
        };
        if datagram.from != 0 {
            let from = format!("{net}{}", datagram.from).parse().unwrap();
            socket.bind(&SocketAddr::new(from, 0).into()).unwrap();
        }
        socket.send_to(&vec![0; datagram.len + 1], &to.into()).unwrap();
    }

    /// What `doctor` says about rules.
    fn findings(&self) -> Vec<Value> {
        let Node { lab, ns, .. } = &self.host;
        let (_, said) =
            lab.sh.attempt(&format!("{} ibtun -n {ns} -j doctor 2>/dev/null", lab.under));
        let findings: Vec<Value> = serde_json::from_str(&said).unwrap();
        findings.into_iter().filter(|it| it["check"] == "rule").collect()
    }
}

pub fn from(from: u8) -> Datagram<'static> {
    Datagram { from, ..Datagram::default() }
}

fn marked(mark: u32) -> Datagram<'static> {
    Datagram { mark, ..from(1) }
}

#[test]
#[ignore = "needs root"]
fn rules_on_addresses_are_followed_as_they_change() {
    let lab = Lab::new();
    let site = Site::new(&lab);
    for (rules, of_seven, of_one) in [
        ("rule add from ${net}7 table 100", 3, 2),
        ("rule add not from ${net}7 table 100", 2, 3),
        ("rule add pref 9 to $near table 100; rule add pref 8 from ${net}7 table main", 2, 3),
        ("rule add pref 40000 table 100; rule add pref 8 from ${net}7 goto 40000", 3, 2),
        ("rule add pref 9 table 100; rule add pref 8 from ${net}7 goto 77", 3, 3),
        ("rule add table 100 suppress_prefixlength 32", 2, 2),
        ("rule add table 100 suppress_prefixlength 15", 3, 3),
        ("rule add table 100 suppress_ifgroup 0", 2, 2),
    ] {
        site.set_rules(rules);
        site.expect(from(7), Some(of_seven));
        site.expect(from(1), Some(of_one));
    }
    // A change to a rule alone is noticed, and so is one to a route that has no device.
    site.set_rules("true");
    site.expect(from(1), Some(2));
    let arrives_at = |n: u8| {
        until("the other gateway", || {
            site.send(from(1), FAR[0].parse().unwrap());
            site.receivers.iter().any(|(it, socket)| *it == n && socket.recv(&mut [0]).is_ok())
        });
    };
    site.host.run("ip rule add table 100");
    arrives_at(3);
    while site.receivers.iter().any(|(_, socket)| socket.recv(&mut [0]).is_ok()) {}
    site.host.run("ip route add throw 10.20.0.0/24 table 100");
    arrives_at(2);
}

#[test]
#[ignore = "needs root"]
fn rules_on_ports_protocols_and_tos_are_followed_also_for_fragments() {
    let lab = Lab::new();
    let site = Site::new(&lab);
    let second = Datagram { uses_second_port: true, ..from(1) };
    site.set_rules("rule add ipproto udp dport 7001-7009 table 100");
    for to in FAR {
        for len in [0, 4000] {
            site.expect(Datagram { to, len, ..second }, Some(3));
            site.expect(Datagram { to, len, ..from(1) }, Some(2));
        }
    }
    site.set_rules("rule add ipproto tcp table 100; rule add sport 1-9 table 100");
    site.expect(second, Some(2));
    site.set_rules("rule add tos 0x10 table 100");
    site.expect(Datagram { tos: 0x11, ..from(1) }, Some(3));
    site.expect(from(1), Some(2));
    // In IPv4, the kernel ignores the three highest bits.
    site.expect(Datagram { to: FAR[0], tos: 0x30, ..from(1) }, Some(3));
    site.expect(Datagram { to: FAR[1], tos: 0x30, ..from(1) }, Some(2));
}

#[test]
#[ignore = "needs root"]
fn routes_for_a_source_or_tos_throw_routes_and_preferences_are_followed() {
    let lab = Lab::new();
    let site = Site::new(&lab);
    site.change(
        "ip route add 10.20.0.0/16 tos 0x10 via 10.9.0.3
         ip route add fd20::/64 from fd09::7 via fd09::3",
    );
    site.expect(Datagram { tos: 0x10, ..from(7) }, Some(3));
    site.expect(from(1), Some(2));

    site.set_rules("rule add table 100; route add throw $near table 100");
    site.expect(from(1), Some(2));
    for to in ["10.20.1.1", "fd20:0:1::1"] {
        site.expect(Datagram { to, ..from(1) }, Some(3));
    }
    site.change(
        "ip nexthop add id 2 via fd09::2 dev ibt0; ip nexthop add id 3 via fd09::3 dev ibt0
         ip route add fd20:0:2::/64 nhid 3 table 100 pref low
         ip route append fd20:0:2::/64 nhid 2 table 100 pref high",
    );
    site.expect(Datagram { to: "fd20:0:2::1", ..from(1) }, Some(2));
}

#[test]
#[ignore = "needs root"]
fn a_gateway_that_depends_on_what_tun_hides_is_not_guessed_and_doctor_names_the_rule() {
    let lab = Lab::new();
    let site = Site::new(&lab);
    for selector in ["uidrange 5-9", "iif other", "oif ibt0", "fwmark 0x7"] {
        site.set_rules(&format!("rule add pref 50 {selector} table 100"));
        site.expect(marked(7), None);
        site.expect(from(1), None);
    }
    let findings = site.findings();
    assert_eq!(findings.len(), 2, "{findings:?}");
    for finding in findings {
        let message = finding["message"].as_str().unwrap();
        assert!(message.contains("50: from all fwmark 0x7 lookup 100"), "{message}");
        assert!(message.contains("Ethernet mode") && finding["status"] == "fault", "{finding}");
    }
    site.host.run("ping -c 1 -W 30 10.9.0.2");

    site.change_both("route replace $far via ${net}2 table 100");
    site.expect(marked(7), Some(2));
    assert_eq!(site.findings(), [] as [Value; 0]);
}

#[test]
#[ignore = "needs root"]
fn hidden_conditions_cost_no_packet_if_only_one_gateway_is_possible() {
    let lab = Lab::new();
    let site = Site::new(&lab);
    for (rules, datagram, gateway) in [
        // Rules like those of Tailscale and wg-quick, before one that the link must follow.
        (
            "rule add pref 1 fwmark 0x80000/0xff0000 table 52; rule add pref 2 not fwmark 51820 table 200
             rule add pref 3 from ${net}1 table 100",
            marked(51820),
            3,
        ),
        // Unmarked packets leave by another device.
        ("rule add pref 1 fwmark 7 table 100; rule add pref 2 table 200", marked(7), 3),
        ("rule add pref 1 not fwmark 7 prohibit; rule add pref 2 fwmark 7 table 100", marked(7), 3),
        ("rule add pref 1 fwmark 7 table 200; rule add pref 2 fwmark 7 table 100", from(1), 2),
        ("rule add iif absent table 100", from(1), 2),
        // The kernel did not route these by the source that they show.
        ("rule add from ${net}1 table 200; rule add from ${net}7 table 200; rule add from ${net}9 table 100", from(0), 2),
        ("rule add pref 1 table 200; rule add pref 2 table 100", Datagram { device: Some("ibt0"), ..from(1) }, 3),
    ] {
        site.set_rules(rules);
        site.expect(datagram, Some(gateway));
    }
    // A route through another device settles the matter, and its removal is noticed.
    site.set_rules("rule add fwmark 7 table 100; route add $near dev other");
    site.expect(marked(7), Some(3));
    site.change_both("route del $near dev other");
    site.expect(marked(7), None);
}

#[test]
#[ignore = "needs root"]
fn next_hop_objects_are_followed_without_compatibility_mode() {
    let lab = Lab::new();
    let site = Site::new(&lab);
    site.change(
        "sysctl -w net.ipv4.nexthop_compat_mode=0
         ip nexthop add id 4 via 10.9.0.3 dev ibt0; ip nexthop add id 6 via fd09::3 dev ibt0
         ip nexthop add id 7 group 6
         ip route add 10.20.0.0/24 nhid 4; ip route add fd20::/64 nhid 7",
    );
    site.expect(from(1), Some(3));
    site.change("ip nexthop replace id 4 via 10.9.0.2 dev ibt0; ip nexthop replace id 6 via fd09::2 dev ibt0");
    site.expect(from(1), Some(2));
}
