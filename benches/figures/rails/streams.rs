//! What one TCP stream gets of several shaped ports.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::{Carrier, compare};
use crate::lab::{Lab, Node, Switch};
use crate::load::{rounds, seconds};
use crate::report::Spread;

/// In Mbit/s. Four such ports leave two cores some room.
const RATE: u32 = 200;

fn shape(host: &Node<'_>, rates: &[u32]) {
    for (port, rate) in (1..).zip(rates) {
        // Without offloads, a packet that the switch drops is one packet on the wire.
        host.run(&format!(
            "ethtool -K eth{port} tso off gso off >/dev/null
             tc qdisc add dev eth{port} root tbf rate {rate}mbit burst 64k latency 20ms"
        ));
    }
}

/// The rate of one stream in Mbit/s, after its first second.
fn stream(carrier: Carrier, [from, to]: &[Node<'_>; 2], address: IpAddr) -> f64 {
    let iperf = if carrier == Carrier::Mptcp { "mptcpize run iperf3" } else { "iperf3" };
    to.spawn(&format!("{iperf} --server --one-off"));
    to.awaits_listener(5201);
    let client = format!("timeout 60 {iperf} --json -c {address} -O 1 -t {}", seconds());
    let report = from.lab.sh.json(&from.inside(&client));
    report["end"]["sum_received"]["bits_per_second"].as_f64().unwrap() / 1e6
}

/// The rate of a stream over ports with these rates. The switch drops the packets from the last port
/// that match the nftables expression `lost`.
fn rate_over(carrier: Carrier, rates: &[u32], lost: Option<&str>) -> f64 {
    let lab = Lab::new();
    let (switch, ports) = (Switch::new(&lab), rates.len().try_into().unwrap());
    let (hosts, address) = carrier.pair(&switch, ports);
    shape(&hosts[0], rates);
    if lost.is_some() {
        switch.drop_from(&hosts[0], ports, lost);
    }
    stream(carrier, &hosts, address)
}

pub fn striping() {
    for rates in [&[RATE][..], &[RATE; 2], &[RATE; 4], &[RATE, RATE / 4], &[RATE / 4, RATE]] {
        let sum = f64::from(rates.iter().sum::<u32>());
        let name = format!("one stream on ports of {rates:?} Mbit/s / their sum");
        compare(&name, |carrier| rate_over(carrier, rates, None) / sum);
    }
}

pub fn loss() {
    let share = |percent| {
        (format!("{percent}% of its packets"), format!("numgen random mod 100 lt {percent}"))
    };
    let large = ("its large packets".into(), "meta length gt 2000".into());
    for (what, lost) in [share(1), share(5), share(20), large] {
        compare(&format!("one of two ports loses {what} / the sound port's rate"), |carrier| {
            rate_over(carrier, &[RATE; 2], Some(&lost)) / f64::from(RATE)
        });
    }
}

/// The percentage of a stream's bytes that are retransmitted. A starved receiver runs for 5 ms in every 100.
fn retransmitted(is_starved: bool) -> f64 {
    let lab = Lab::new();
    let (hosts, address) = Carrier::Ibtun.pair(&Switch::new(&lab), 2);
    shape(&hosts[0], &[RATE; 2]);
    let receiver = Pid::from_raw(hosts[1].pid().try_into().unwrap()).unwrap();
    let is_over = AtomicBool::new(!is_starved);
    scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                for (signal, milliseconds) in [(Signal::STOP, 95), (Signal::CONT, 5)] {
                    kill_process(receiver, signal).unwrap();
                    sleep(Duration::from_millis(milliseconds));
                }
            }
        });
        stream(Carrier::Ibtun, &hosts, address);
        is_over.store(true, Relaxed);
    });
    let paths = hosts[0].paths();
    let sum = |key: &str| paths.iter().map(|path| path[key].as_f64().unwrap()).sum::<f64>();
    100.0 * sum("retransmitted_bytes") / sum("tx_bytes")
}

pub fn retransmission() {
    for (name, is_starved) in
        [("no fault", false), ("a receiver that runs 5 ms in every 100", true)]
    {
        let shares = (0..rounds()).map(|_| retransmitted(is_starved));
        println!("retransmitted with {name}: {} % of the bytes", Spread::of(shares).unwrap());
    }
}
