//! How long `link restart` stops the traffic of a link in Ethernet mode, in a bridge with STP.

use std::thread::sleep;
use std::time::Duration;

use crate::lab::{Lab, Node};
use crate::load::rounds;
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

/// The longest time in milliseconds between two answers to a ping every 5 ms, around a fault.
fn longest_gap(from: &Node<'_>, to: &Node<'_>, fault: impl FnOnce()) -> f64 {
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
