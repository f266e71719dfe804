//! What certificates cost: the time for many hosts to connect all to all, and the source check.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ibtun::api::Request;
use serde_json::{Value, json};

use crate::lab::authority::Authority;
use crate::lab::{DISCOVER, Lab, Node, setting};
use crate::load::rounds;
use crate::receive::{compare, stream};
use crate::report::Spread;

const PORT: u16 = 4757;
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A datagram that has not arrived after this long is sent again.
const RETRANSMIT_INTERVAL: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_mins(2);

pub fn run() {
    all_to_all();
    source_check();
}

/// The seconds that each phase of one run took.
#[derive(Clone, Copy)]
struct Times {
    /// From setting the links up until every host has all the others as peers.
    discovery: f64,
    /// From then until every host has a datagram from every other.
    datagrams: f64,
}

fn all_to_all() {
    let old_program = std::env::var("IBTUN_BENCH_RELEASE").expect("the program to compare with");
    let count = u8::try_from(setting("IBTUN_BENCH_MEMBERS", 100)).unwrap();
    let lab = Lab::new();
    let hosts: Vec<_> = (1..=count).map(|n| lab.site(n)).collect();
    let authority = Authority::new(&lab, "root");
    let certified: Vec<_> = hosts.iter().map(|host| authority.member(host.n)).collect();
    let key = lab.write("key", "a secret that is long enough");
    let keyed = vec![format!("key-file {key} encrypt on"); hosts.len()];

    let (mut new, mut old) = (Vec::new(), Vec::new());
    for round in 0..rounds() {
        // The two take turns at going first.
        for is_new in [round % 2 == 0, round % 2 == 1] {
            if is_new {
                new.push(connect_all("ibtun", &hosts, &certified));
            } else {
                old.push(connect_all(&old_program, &hosts, &keyed));
            }
        }
    }

    println!("{count} hosts, this build with certificates against the old one with a key:");
    let report = |phase: &str, seconds: fn(&Times) -> f64| {
        let ratios = new.iter().zip(&old).map(|(new, old)| seconds(new) / seconds(old));
        let [new, old] = [&new, &old].map(|runs| Spread::of(runs.iter().map(seconds)).unwrap());
        println!("  {phase}: {new} s against {old} s; ratio {}", Spread::of(ratios).unwrap());
    };
    report("from link up until each knows all", |times| times.discovery);
    report("then a datagram from each to each", |times| times.datagrams);
    report("both", |times| times.discovery + times.datagrams);
}

/// Starts a link on each host with `program`, measures, and deletes the links.
fn connect_all(program: &str, hosts: &[Node<'_>], settings: &[String]) -> Times {
    let Lab { sh, under, .. } = hosts[0].lab;
    let mut daemons = Vec::new();
    for (host, settings) in hosts.iter().zip(settings) {
        // Both programs would otherwise give up on handshakes that merely wait for a busy CPU.
        let arguments = host.arguments(&format!("{DISCOVER} queues 1 peer-timeout 60 {settings}"));
        sh.run(&format!("{under} {program} link add {arguments}"));
        let status = sh.json(&format!("{program} -n {} -j -d link show ibt0", host.ns));
        daemons.push(Daemon(PathBuf::from(status[0]["log_file"].as_str().unwrap())));
    }
    let bind = |host: &Node<'_>| host.within(|| UdpSocket::bind(("0.0.0.0", PORT)));
    let sockets: Vec<_> = hosts.iter().map(bind).collect();

    let start = Instant::now();
    for daemon in &daemons {
        daemon.ask(&Request::SetLink { changes: Vec::new(), up: Some(true) });
    }
    for daemon in &daemons {
        while daemon.peers() + 1 < hosts.len() as u64 {
            assert!(start.elapsed() < DEADLINE, "a host has only {} peers", daemon.peers());
            sleep(POLL_INTERVAL);
        }
    }
    let discovery = start.elapsed().as_secs_f64();
    let datagrams = exchange_datagrams(hosts, &sockets).as_secs_f64();

    for host in hosts {
        sh.run(&format!("{program} -n {} link del ibt0", host.ns));
    }
    Times { discovery, datagrams }
}

/// A daemon of either release, by the path of its log. Starting a command to ask it would take CPU
/// time from the handshakes.
struct Daemon(PathBuf);

impl Daemon {
    fn ask(&self, request: &Request) -> Value {
        let mut socket = UnixStream::connect(self.0.with_extension("sock")).unwrap();
        socket.write_all(format!("{}\n", json!(request)).as_bytes()).unwrap();
        let answer: Value = serde_json::from_str(&io::read_to_string(socket).unwrap()).unwrap();
        answer.get("Ok").unwrap_or_else(|| panic!("{request:?}: {answer}")).clone()
    }

    fn peers(&self) -> u64 {
        let status = self.ask(&Request::ShowLink);
        let groups = status["counters"].as_array().unwrap();
        let tables = groups.iter().find(|group| group[0] == "tables").unwrap();
        tables[1]["peers"].as_u64().unwrap()
    }
}

/// Returns the time until every host has received a datagram from every other.
fn exchange_datagrams(hosts: &[Node<'_>], sockets: &[UdpSocket]) -> Duration {
    let mut missing = BTreeSet::new();
    for (from, socket) in sockets.iter().enumerate() {
        socket.set_nonblocking(true).unwrap();
        missing.extend((0..hosts.len()).filter(|&to| to != from).map(|to| (from, to)));
    }
    let start = Instant::now();
    let mut next_send = start;
    while !missing.is_empty() {
        assert!(start.elapsed() < DEADLINE, "{} datagrams never arrived", missing.len());
        if Instant::now() >= next_send {
            for &(from, to) in &missing {
                // A send that fails is repeated like a datagram that is lost.
                let _ = sockets[from].send_to(&from.to_be_bytes(), (hosts[to].address(), PORT));
            }
            next_send = Instant::now() + RETRANSMIT_INTERVAL;
        }
        sleep(POLL_INTERVAL);
        for (to, socket) in sockets.iter().enumerate() {
            let mut from = [0; size_of::<usize>()];
            while socket.recv(&mut from).is_ok() {
                missing.remove(&(usize::from_be_bytes(from), to));
            }
        }
    }
    start.elapsed()
}

fn source_check() {
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root");
    let [a, b] = lab.mesh([&authority.member(1), &authority.member(2)]);
    a.reaches(&b);
    let with = |value: &str| {
        for node in [&a, &b] {
            node.ibtun(&format!("link set ibt0 source-check {value}"));
        }
        stream(&a, &b)
    };
    // In percent, because a ratio with two decimals would hide a small cost.
    let percent = compare(|| 100.0 * with("on"), || with("off"));
    println!("one stream with `source-check on`: {percent} % of its rate with `off`");
}
