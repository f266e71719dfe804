//! Peers, daemons, devices and addresses that go away, and come back.

use crate::lab::{Lab, Probe, until};
use crate::mission::teardown::Stream;

#[test]
#[ignore = "needs root"]
fn a_stopped_peer_is_noticed_holds_up_no_other_and_is_reached_again() {
    let lab = Lab::new();
    let [a, stopped, healthy] = lab.mesh(["queues 1", "rxring 16", ""]);
    let flood = Probe::start(&a, &stopped);
    flood.flows();
    a.pings(&healthy);
    stopped.freeze();
    // Each of these is sent only once the one before has come back, so none is lost by its own
    // doing, and a single one that the stopped peer costs is missed.
    let mut rounds = 0;
    until("the ring to stall", || {
        a.run("for _ in {1..20}; do ping -c 1 -W 30 10.9.0.3; done");
        rounds += 1;
        ["stalled", "timeout"].iter().any(|code| a.peer(2)["last_error"]["code"] == *code)
    });
    assert_eq!((&a.peer(3)["drops"], &a.peer(3)["reconnects"]), (&0.into(), &0.into()));
    assert!(a.peer(2)["drops"].as_u64() > Some(0), "after {rounds} rounds");
    let probe = Probe::start(&a, &healthy);
    a.run("ibtun link set ibt0 down; ibtun link set ibt0 up");
    probe.finish();
    stopped.thaw();
    flood.finish();
    assert!(a.comes_to_rest()["drops"]["teardown"].as_u64() > Some(0));
    stopped.comes_to_rest();
}

#[test]
#[ignore = "needs root"]
fn attempts_to_reach_a_host_that_never_answers_hold_up_no_other_and_leave_no_thread() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    let threads = || lab.sh.run(&format!("ls /proc/{}/task | wc -l", a.pid()));
    let before = threads();
    // The underlay swallows what is sent there, and TCP would try for two minutes.
    a.ibtun("neigh add 10.9.0.99 lladdr 198.51.100.99 dev ibt0");
    a.tries("ping -c 1 -W 1 10.9.0.99");
    a.awaits_error(99, &["timeout", "unreachable"]);
    a.reaches(&b);
    a.ibtun("neigh del 10.9.0.99 dev ibt0");
    a.comes_to_rest();
    until("the threads to end", || threads() == before);
}

#[test]
#[ignore = "needs root"]
fn a_killed_daemon_is_taken_over_with_its_settings_neighbours_and_tcp_connections() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["mtu 9000 network-id 5 txring 32", "mtu 9000 network-id 5"]);
    a.run("ip route add 10.20.0.0/16 via 10.9.0.2");
    let stream = Stream::start(&a, &b);
    for (node, signal) in [(&a, "KILL"), (&b, "KILL"), (&a, "TERM")] {
        let view = || {
            let status = node.status();
            (status["ifindex"].clone(), status["settings"].clone(), node.ibtun("neigh"))
        };
        let before = view();
        node.kill(signal);
        assert_eq!(view(), before);
        node.take_over();
        assert_eq!(view(), before);
        stream.flows();
    }
    assert!(a.run("ip route").contains("10.20.0.0/16 via 10.9.0.2"));

    // Offloads outlive a daemon, and a new one may have other queues.
    b.kill("KILL");
    b.start("offload off queues 3");
    stream.end();
    assert!(b.run("ethtool -k ibt0").contains("tx-checksumming: off"));
    a.comes_to_rest();
}

#[test]
#[ignore = "needs root"]
fn losing_the_underlay_address_is_a_loss_of_carrier_that_mends_itself() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    let probe = Probe::start(&b, &a);
    b.run("ip route add 10.20.0.0/16 via 10.9.0.1");
    let address = |verb| {
        lab.sh.run(&format!("{} ip address {verb} 198.51.100.2/24 dev {}", lab.under, lab.wire))
    };
    probe.flows();
    let (before, workers) = (b.count("tx_slots", "posted"), b.workers());
    address("del");
    until("no carrier, and the reason", || {
        let shown = b.ibtun("link");
        shown.contains("NO-CARRIER") && shown.contains("waiting: 198.51.100.2 is not an address")
    });
    // The workers and their counters live on.
    assert!(b.count("tx_slots", "posted") >= before && b.workers() == workers);
    address("add");
    probe.finish();
    assert!(b.run("ip route").contains("10.20.0.0/16"));
    b.comes_to_rest();
}

#[test]
#[ignore = "needs root"]
fn deleting_the_device_under_load_ends_the_daemon_with_one_line() {
    let lab = Lab::new();
    let (a, b) = (lab.site(1), lab.link(2, ""));
    let log = lab.file("said");
    let daemon = format!("{} ibtun daemon {}", lab.under, a.arguments(""));
    lab.sh.run(&format!("({daemon} || echo failed; echo ended) >{log} 2>&1 &"));
    until("the link", || a.ibtun("link").contains("pid"));
    crate::lab::introduce(&[&a, &b]);
    let probes = [Probe::start(&a, &b), Probe::start(&b, &a)];
    probes.iter().for_each(Probe::flows);
    a.run("ip link del ibt0");
    until("the daemon to end", || std::fs::read_to_string(&log).unwrap().ends_with("ended\n"));
    let said = std::fs::read_to_string(&log).unwrap();
    let last: Vec<_> = said.lines().skip(1).collect();
    assert!(last.len() == 2 && last[0].ends_with("as the device was deleted"), "{said}");
    assert_eq!(lab.sh.run("ls \"$IBTUN_RUNTIME_DIR\"/*.json | wc -l"), "1\n");
}
