//! What several ports carry together, and how long traffic stops when one fails. All are on tcp.

use std::thread::sleep;
use std::time::Duration;

use crate::faults::idle_share;
use crate::lab::{Flows, Lab, Node, Switch};
use crate::load::{rounds, seconds};
use crate::report::Spread;

const ALL: &str = "local 198.18.0.0/16";
/// In Mbit/s. Four of them leave two cores some room.
const RATE: u32 = 200;

pub fn run() {
    striping();
    failover();
    let lab = Lab::new();
    let [a, b] = connected(&Switch::new(&lab), 4);
    let share = idle_share(&a, &b);
    println!("an idle link with four rails, all connected: {share:.3}% of one core");
}

/// Two links with a ring each way on each of so many ports.
fn connected<'a>(switch: &Switch<'a>, ports: u8) -> [Node<'a>; 2] {
    let [a, b] = switch.pair(ports, ALL);
    for (from, to) in [(&a, &b), (&b, &a)] {
        let _flows = Flows::start(from, to);
        from.awaits_paths(&vec!["ACTIVE"; ports.into()]);
    }
    [a, b]
}

/// The rate of 16 streams over ports that are shaped to these rates.
fn streams(rates: &[u32]) -> f64 {
    let lab = Lab::new();
    let [a, b] = connected(&Switch::new(&lab), rates.len().try_into().unwrap());
    for (port, rate) in (1..).zip(rates) {
        a.run(&format!(
            "tc qdisc add dev eth{port} root tbf rate {rate}mbit burst 256k latency 20ms"
        ));
    }
    let report = a.iperf(&b, &format!("-c {} -P 16 -O 1 -t {}", b.address(), seconds()));
    assert!(!a.log().contains("has failed"), "a path that was only full was left: {}", a.log());
    report["end"]["sum_received"]["bits_per_second"].as_f64().unwrap() / 1e6
}

fn striping() {
    let round = |_| {
        let [slow, one] = [streams(&[RATE / 4]), streams(&[RATE])];
        let uneven = streams(&[RATE / 4, RATE]) / (slow + one);
        [one / f64::from(RATE), streams(&[RATE; 2]) / one, streams(&[RATE; 4]) / one, uneven]
    };
    let ratios: Vec<_> = (0..rounds()).map(round).collect();
    let names = [
        "one port / its rate",
        "two ports / one",
        "four ports / one",
        "ports of 1 : 4 / their sum",
    ];
    for (column, name) in names.iter().enumerate() {
        println!("{name}: {}", Spread::of(ratios.iter().map(|row| row[column])).unwrap());
    }
}

/// The longest time in milliseconds between two answers to a ping every 5 ms, around a fault.
pub fn longest_gap(from: &Node<'_>, to: &Node<'_>, fault: impl FnOnce()) -> f64 {
    let said = from.lab.file("pings");
    from.spawn(&format!("ping -n -D -i 0.005 -w 2 {} >{said}", to.address()));
    sleep(Duration::from_millis(500));
    fault();
    from.lab.sh.insist(&format!("grep -q transmitted {said}"));
    let said = std::fs::read_to_string(said).unwrap();
    let answers = said.lines().filter(|line| line.contains(" time="));
    let time = |line: &str| line[1..].split(']').next().unwrap().parse().unwrap();
    let times: Vec<f64> = answers.map(time).collect();
    assert!(times[times.len() - 1] - times[0] > 1.8, "the pings have not come back: {said}");
    times.windows(2).map(|pair| (pair[1] - pair[0]) * 1e3).fold(0.0, f64::max)
}

/// Each figure is the worst of a round, in which the fault hits each port at each host.
fn failover() {
    type Fault = fn(&Switch<'_>, &Node<'_>, u8);
    let faults: [(&str, Fault); 3] = [
        ("no fault", |_, _, _| {}),
        ("a cable is pulled", |switch, host, port| switch.plug(host, port, false)),
        ("a path goes silent", |switch, host, port| switch.silence(host, port, true)),
    ];
    for (name, fault) in faults {
        let gap = |(host, port): (usize, u8)| {
            let lab = Lab::new();
            let switch = Switch::new(&lab);
            let hosts = connected(&switch, 2);
            longest_gap(&hosts[0], &hosts[1], || fault(&switch, &hosts[host], port))
        };
        let round = |_| [(0, 1), (0, 2), (1, 1), (1, 2)].map(gap).into_iter().fold(0.0, f64::max);
        println!("{name}: the longest gap is {} ms", Spread::of((0..rounds()).map(round)).unwrap());
    }
}
