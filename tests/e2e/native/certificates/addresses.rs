//! A certificate decides which addresses a peer may own and send from.

use std::net::UdpSocket;
use std::time::Duration;

use crate::lab::authority::{Authority, Profile};
use crate::lab::{Lab, Lossless, Node, Switch, until};

/// With one queue, a link's datagrams to one peer arrive in the order in which they were sent.
const IN_ORDER: &str = "queues 1";

fn listen(node: &Node<'_>) -> UdpSocket {
    let socket = node.within(|| UdpSocket::bind("0.0.0.0:0"));
    socket.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
    socket
}

/// Whether a datagram with these addresses gets from one link to the other. A second datagram between
/// the links' own addresses follows it, so the answer needs no timeout.
fn is_delivered(from: &Node<'_>, source: &str, to: &Node<'_>, destination: &str) -> bool {
    let receiver = listen(to);
    let port = receiver.local_addr().unwrap().port();
    let tested = from.within(|| UdpSocket::bind((source, 0)));
    let own = from.address();
    let marker = from.within(|| UdpSocket::bind((own, 0)));
    tested.send_to(b"tested", (destination, port)).unwrap();
    marker.send_to(b"marker", (to.address(), port)).unwrap();
    let mut first = [0; 6];
    receiver.recv(&mut first).unwrap();
    &first == b"tested"
}

fn three_members(lab: &Lab) -> [Node<'_>; 3] {
    let authority = Authority::new(lab, "root");
    let settings = [1, 2, 3].map(|n| format!("{} {IN_ORDER}", authority.member(n)));
    let nodes = lab.lan(settings.each_ref().map(String::as_str));
    nodes[0].pings(&nodes[1]);
    nodes[0].pings(&nodes[2]);
    nodes
}

#[track_caller]
fn is_dropped_for_its_source(from: &Node<'_>, source: &str, to: &Node<'_>) {
    let before = to.count("drops", "wrong_source");
    assert!(!is_delivered(from, source, to, &to.address().to_string()));
    until("the drop to be counted", || to.count("drops", "wrong_source") > before);
}

#[test]
#[ignore = "needs root"]
fn a_member_that_configures_anothers_address_neither_gets_its_traffic_nor_can_send_from_it() {
    let lab = Lab::new();
    let [a, b, c] = three_members(&lab);
    let stream = Lossless::start(&a, &b);
    c.run("ip address add 10.9.0.2/32 dev ibt0");
    a.awaits_error(3, &["certificate"]);
    is_dropped_for_its_source(&c, "10.9.0.2", &a);
    stream.has_lost_nothing();
    drop(stream);

    // Both members now answer the question for the address.
    a.ibtun("neigh flush dev ibt0");
    drop(Lossless::start(&a, &b));
    assert_eq!(a.json("neigh show 10.9.0.2")[0]["lladdr"], "198.51.100.2:4755");
}

#[test]
#[ignore = "needs root"]
fn a_permanent_neighbour_gives_a_peer_no_address_that_its_certificate_lacks() {
    let lab = Lab::new();
    let [a, _b, c] = three_members(&lab);
    a.ibtun("neigh replace 10.9.0.2 lladdr 198.51.100.3 dev ibt0");
    let error = a.awaits_error(3, &["certificate"])["last_error"].take();
    assert!(error["message"].as_str().unwrap().contains("10.9.0.2"), "{error}");

    c.run("ip address add 10.9.0.2/32 dev ibt0");
    assert!(!is_delivered(&a, "10.9.0.1", &c, "10.9.0.2"));
    is_dropped_for_its_source(&c, "10.9.0.2", &a);

    // This setting is about sources only.
    a.ibtun("link set ibt0 source-check off");
    until("the source to be accepted", || is_delivered(&c, "10.9.0.2", &a, "10.9.0.1"));
    assert!(!is_delivered(&a, "10.9.0.1", &c, "10.9.0.2"));
}

#[test]
#[ignore = "needs root"]
fn a_source_behind_a_peer_is_accepted_if_it_is_routed_to_that_peer_or_the_check_is_off() {
    let lab = Lab::new();
    let [a, b, c] = three_members(&lab);
    let arrives_from = |node: &Node<'_>| is_delivered(node, "10.20.0.1", &a, "10.9.0.1");
    for node in [&b, &c] {
        node.run("ip address add 10.20.0.1/32 dev lo");
    }
    is_dropped_for_its_source(&c, "10.20.0.1", &a);

    a.run("ip route add 10.20.0.0/16 via 10.9.0.3");
    until("the route to count", || arrives_from(&c));
    a.run("ping -c 1 -W 30 10.20.0.1");
    is_dropped_for_its_source(&b, "10.20.0.1", &a);

    a.ibtun("link set ibt0 source-check off");
    until("the check to end", || arrives_from(&b));
    a.ibtun("link set ibt0 source-check on");
    until("the check to resume", || !arrives_from(&b));
}

#[test]
#[ignore = "needs root"]
fn a_floating_address_that_two_certificates_name_moves() {
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root");
    let [second, third] = [2, 3].map(|n| {
        authority.settings(&authority.issue(&Profile::host(n).with_address("10.9.0.100")))
    });
    let [a, b, c] = lab.lan([&authority.member(1), &second, &third]);
    let is_reached_at = |node: &Node<'_>| {
        let endpoint = format!("198.51.100.{}:4755", node.n);
        until("the move", || a.json("neigh show 10.9.0.100")[0]["lladdr"] == endpoint);
        a.run("ping -c 1 -W 30 10.9.0.100");
    };
    b.run("ip address add 10.9.0.100/24 dev ibt0");
    a.run("ping -c 1 -W 30 10.9.0.100");

    b.run("ip address del 10.9.0.100/24 dev ibt0");
    c.run("ip address add 10.9.0.100/24 dev ibt0");
    is_reached_at(&c);

    // This time its holder fails, and gives nothing up.
    c.freeze();
    b.run("ip address add 10.9.0.100/24 dev ibt0");
    is_reached_at(&b);
}

#[test]
#[ignore = "needs root"]
fn a_host_that_is_listed_at_two_of_its_ports_is_one_peer_and_gets_each_broadcast_once() {
    for has_certificates in [true, false] {
        let lab = Lab::new();
        let (authority, switch) = (Authority::new(&lab, "root"), Switch::new(&lab));
        let [a, b] = [1, 2].map(|n| {
            let issued = authority.issue(&Profile::host(n).with_address(&format!("10.9.0.10{n}")));
            let proof = if has_certificates { authority.settings(&issued) } else { String::new() };
            let node = switch.host(n, 2);
            node.start_on_ports(&format!("local eth1 local eth2 {IN_ORDER} {proof}"));
            node
        });
        b.run("ip address add 10.9.0.102/24 dev ibt0");
        b.ibtun("neigh add 10.9.0.1 lladdr 198.18.1.1 lladdr 198.18.2.1 dev ibt0");
        a.ibtun("neigh add 10.9.0.2 lladdr 198.18.1.2 dev ibt0");
        a.ibtun("neigh add 10.9.0.102 lladdr 198.18.2.2 dev ibt0");
        a.reaches(&b);
        a.reaches_address("10.9.0.102");
        until("one peer", || a.json("peer show").as_array().unwrap().len() == 1);

        let (sender, receiver) = (listen(&a), listen(&b));
        sender.set_broadcast(true).unwrap();
        for number in 0..20 {
            sender
                .send_to(&[number], ("10.9.0.255", receiver.local_addr().unwrap().port()))
                .unwrap();
            let mut datagram = [0];
            receiver.recv(&mut datagram).unwrap();
            assert_eq!(datagram, [number]);
        }
    }
}
