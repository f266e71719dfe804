//! Links with several ports, on tcp, beside the kernel's MPTCP on the same ports.

mod fleets;
mod round_trips;
mod streams;

use std::net::IpAddr;

use crate::faults::idle_share;
use crate::lab::{Flows, Lab, Node, Switch};
use crate::load::rounds;
use crate::report::Spread;

const ALL: &str = "local 198.18.0.0/16";

const PARTS: [(&str, fn()); 8] = [
    ("striping", streams::striping),
    ("loss", streams::loss),
    ("retransmission", streams::retransmission),
    ("gaps", round_trips::gaps),
    ("latency", round_trips::latency),
    ("fleet", fleets::all_to_all),
    ("sparse", fleets::sparse),
    ("idle", idle),
];

/// Runs the parts that the command line names, or else all of them.
pub fn run() {
    let names: Vec<_> = std::env::args().skip(2).collect();
    assert!(names.iter().all(|name| PARTS.iter().any(|(part, _)| part == name)), "{names:?}");
    for (name, part) in PARTS {
        if names.is_empty() || names.iter().any(|it| it == name) {
            part();
        }
    }
}

/// What carries the traffic over the ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Carrier {
    Ibtun,
    Mptcp,
}

impl Carrier {
    /// Makes two hosts with this many ports, and returns them with the address of the second.
    fn pair<'a>(self, switch: &Switch<'a>, ports: u8) -> ([Node<'a>; 2], IpAddr) {
        if self == Self::Ibtun {
            let [a, b] = switch.pair(ports, ALL);
            a.pings(&b);
            let address = b.address();
            return ([a, b], address);
        }
        let hosts = [1, 2].map(|n| switch.host(n, ports));
        for host in &hosts {
            host.run("sysctl -qw net.mptcp.enabled=1; ip mptcp limits set subflows 8 add_addr_accepted 8");
        }
        for port in 2..=ports {
            hosts[1].run(&format!("ip mptcp endpoint add 198.18.{port}.2 signal"));
        }
        (hosts, [198, 18, 1, 2].into())
    }
}

/// Prints the spread of a figure over the rounds, for ibtun and for MPTCP.
fn compare(name: &str, figure: impl Fn(Carrier) -> f64) {
    let rows: Vec<_> =
        (0..rounds()).map(|_| [Carrier::Ibtun, Carrier::Mptcp].map(&figure)).collect();
    let [ours, theirs] =
        [0, 1].map(|column| Spread::of(rows.iter().map(|row| row[column])).unwrap());
    println!("{name}: {ours}; MPTCP {theirs}");
}

fn idle() {
    let lab = Lab::new();
    let [a, b] = Switch::new(&lab).pair(4, ALL);
    for (from, to) in [(&a, &b), (&b, &a)] {
        let _flows = Flows::start(from, to);
        from.awaits_paths(&["ACTIVE"; 4]);
    }
    println!("an idle link with four rails: {:.3}% of one core", idle_share(&a, &b));
}
