//! How long `link restart` stops the traffic of a link in Ethernet mode, in a bridge with STP.

use crate::lab::{Lab, Node};
use crate::load::rounds;
use crate::rails::longest_gap;
use crate::report::Spread;

pub fn run() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["mode ethernet"; 2]);
    // With the shortest forward delay, a port that loses its carrier still blocks for 4 s.
    a.ibtun("link set ibt0 address none");
    a.run(&format!(
        "ip link add br0 up type bridge stp_state 1 forward_delay 200
         ip link set ibt0 master br0; ip address add {}/24 dev br0",
        a.address()
    ));
    a.reaches(&b);

    let report = |name: &str, from: &Node<'_>, to: &Node<'_>, restarts: bool| {
        let round = |_| {
            let gap = longest_gap(from, to, || _ = restarts.then(|| a.ibtun("link restart ibt0")));
            // Or the next round would take these answers for its own.
            std::fs::remove_file(lab.file("pings")).unwrap();
            gap
        };
        println!("{name}: the longest gap is {} ms", Spread::of((0..rounds()).map(round)).unwrap());
    };
    report("no restart", &a, &b, false);
    report("the host that pings restarts", &a, &b, true);
    report("the host that answers restarts", &b, &a, true);
}
