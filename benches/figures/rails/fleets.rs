//! What a second port costs many hosts, in connections and in packets.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::ALL;
use crate::lab::{Lab, Node, Switch, until};

const PORT: u16 = 9;

/// Hosts that have discovered each other, and whose daemons all share one core. Each has a socket.
fn fleet<'a>(switch: &Switch<'a>, count: u8, ports: u8) -> Vec<(Node<'a>, UdpSocket)> {
    let hosts: Vec<_> = (1..=count).map(|n| switch.host(n, ports)).collect();
    for host in &hosts {
        host.run(&format!(
            "taskset -c 0 ibtun link add ibt0 fabric tcp address {}/24 {ALL} queues 1 discover on \
             allow 198.18.0.0/16 up",
            host.address()
        ));
    }
    let with_socket = |host: Node<'a>| {
        until("all peers", || host.count("tables", "peers") + 1 == u64::from(count));
        let socket = host.within(|| UdpSocket::bind(("0.0.0.0", PORT)));
        socket.set_nonblocking(true).and_then(|()| socket.set_broadcast(true)).unwrap();
        (host, socket)
    };
    hosts.into_iter().map(with_socket).collect()
}

/// The sum over all hosts of a counter that `nstat` names.
fn total(fleet: &[(Node<'_>, UdpSocket)], counter: &str) -> u64 {
    let of =
        |host: &Node<'_>| host.run(&format!("nstat -asz {counter} | awk 'NR == 2 {{ print $2 }}'"));
    fleet.iter().map(|(host, _)| of(host).trim().parse::<u64>().unwrap()).sum()
}

pub fn all_to_all() {
    const HOSTS: u8 = 60;
    for ports in [1, 2] {
        let lab = Lab::new();
        let fleet = fleet(&Switch::new(&lab), HOSTS, ports);
        let (before, start) = (total(&fleet, "TcpActiveOpens"), Instant::now());
        for (from, socket) in &fleet {
            for (to, _) in fleet.iter().filter(|(to, _)| to.n != from.n) {
                socket.send_to(&[0], (to.address(), PORT)).unwrap();
            }
        }
        let mut missing = usize::from(HOSTS) * usize::from(HOSTS - 1);
        while missing > 0 && start.elapsed() < Duration::from_secs(30) {
            sleep(Duration::from_millis(50));
            for (_, socket) in &fleet {
                missing -= std::iter::from_fn(|| socket.recv(&mut [0]).ok()).count();
            }
        }
        let time = start.elapsed();
        sleep(Duration::from_secs(2));
        let connections = total(&fleet, "TcpActiveOpens") - before;
        let failures: usize =
            fleet.iter().map(|(host, _)| host.log().matches("has failed").count()).sum();
        println!(
            "{HOSTS} hosts with {ports} ports, all to all: {missing} datagrams lost after {time:.1?}, \
             {connections} connections, {failures} paths declared failed"
        );
    }
}

pub fn sparse() {
    const HOSTS: u8 = 25;
    let [one, two] = [1, 2].map(|ports| {
        let lab = Lab::new();
        let fleet = fleet(&Switch::new(&lab), HOSTS, ports);
        let broadcast_for = |seconds| {
            for (_, socket) in fleet.iter().cycle().take(seconds * fleet.len()) {
                socket.send_to(&[0], ("10.9.0.255", PORT)).unwrap();
                sleep(Duration::from_secs(1) / u32::from(HOSTS));
            }
        };
        broadcast_for(12);
        let before = total(&fleet, "TcpOutSegs");
        broadcast_for(15);
        total(&fleet, "TcpOutSegs") - before
    });
    println!("{HOSTS} hosts broadcast once a second: {one} packets on one port, and {two} on two");
}
