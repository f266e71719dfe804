//! Several rails on Soft-RoCE, and `fabric auto`.

use serde_json::Value;

use crate::lab::{Flows, Lab, Node, PATIENT, Probe, introduce, until};

/// Links 1 and 2, with a second rail each on the device `wire`.
fn pair_with_second_rail<'a>(lab: &'a Lab, wire: &str) -> [Node<'a>; 2] {
    let settings = [1, 2].map(|n| {
        lab.sh.run(&format!("ip address add 192.0.2.{n}/24 dev {wire}"));
        format!("local 198.51.100.{n} local 192.0.2.{n} {PATIENT}")
    });
    lab.mesh(settings.each_ref().map(String::as_str))
}

/// The QPs of a link's rings on one RDMA device.
pub(super) fn rings_on(node: &Node<'_>, device: &str) -> Vec<Value> {
    let peer = node.peer(3 - node.n);
    let rings = peer["rings"].as_array().unwrap().iter();
    rings.filter(|ring| ring["rdma_device"] == device).map(|ring| ring["qp"].clone()).collect()
}

/// Checks that a link still has the rings that it had `before` on an RDMA device, and that it had some.
#[track_caller]
pub(super) fn assert_rings_are_kept(node: &Node<'_>, device: &str, before: &[Value]) {
    let after = rings_on(node, device);
    let are_kept = before.iter().all(|ring| after.contains(ring));
    assert!(!before.is_empty() && are_kept, "{before:?} became {after:?}");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn deleting_one_of_two_rdma_devices_returns_and_disturbs_neither_the_daemon_nor_the_other_rail() {
    let (second, lab) = (Lab::new(), Lab::new());
    let [a, b] = pair_with_second_rail(&lab, &second.wire);
    let (_flows, probe, workers) = (Flows::start(&a, &b), Probe::start(&a, &b), a.workers());
    for (gone, kept, states) in
        [(&second, &lab, ["ACTIVE", "FAILED"]), (&lab, &second, ["FAILED", "ACTIVE"])]
    {
        a.awaits_paths(&["ACTIVE"; 2]);
        let before = rings_on(&a, &kept.wire);
        let start = std::time::Instant::now();
        lab.sh.run(&format!("timeout 60 rdma link delete {}", gone.wire));
        println!("the device was gone after {:.2?}", start.elapsed());
        a.awaits_paths(&states);
        probe.flows();
        assert_rings_are_kept(&a, &kept.wire, &before);
        gone.add_rdma_device();
    }
    a.awaits_paths(&["ACTIVE"; 2]);
    probe.finish();
    assert_eq!(a.workers(), workers);
    assert_eq!((a.count("drops", "teardown"), b.count("messages", "missed")), (0, 0));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn two_rails_on_one_rdma_device_each_hear_of_their_own_connections() {
    let lab = Lab::new();
    let [a, b] = pair_with_second_rail(&lab, &lab.wire);
    let flows = Flows::start(&a, &b);
    for _ in 0..3 {
        a.awaits_paths(&["ACTIVE"; 2]);
        a.ibtun("peer reset 198.51.100.2 dev ibt0");
    }
    a.awaits_paths(&["ACTIVE"; 2]);
    // Each of the two queues is busy, and so has a connection on each rail.
    until("only the new connections", || b.count("connections", "inbound") == 4);
    drop(flows);
    // The send buffers are counted for each rail, and take memory only once.
    let pinned = lab.sh.run(&format!("awk '/^VmPin/ {{ print $2 }}' /proc/{}/status", a.pid()));
    let [pinned, stated] =
        [pinned.trim().parse().unwrap(), a.status()["locked_bytes"].as_u64().unwrap() >> 10];
    assert!((stated..stated + 4096).contains(&pinned), "{pinned} KiB, and not {stated}");
    assert!(a.memory() < stated, "{} KiB", a.memory());
    for node in [&a, &b] {
        assert_eq!(node.comes_to_rest()["drains"]["timed_out"], 0);
    }
}

/// The fabrics on which a link has rings to link `n`.
fn fabrics(node: &Node<'_>, n: u8) -> Vec<Value> {
    let peer = node.peer(n);
    let active = peer["paths"].as_array().unwrap().iter().filter(|path| path["state"] == "ACTIVE");
    active.map(|path| path["fabric"].clone()).collect()
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn fabric_auto_uses_verbs_with_those_who_can_and_tcp_with_others_or_while_rdma_is_gone() {
    // With another RDMA device on the host, the daemons need not start anew.
    let (_other, lab) = (Lab::new(), Lab::new());
    let link = |n, fabric| lab.link(n, &format!("fabric {fabric} {PATIENT}"));
    let (a, b, c) = (link(1, "auto"), link(2, "auto"), link(3, "tcp"));
    introduce(&[&a, &b, &c]);
    for (from, to, fabric) in [
        (&a, &b, "verbs"),
        (&b, &a, "verbs"),
        (&a, &c, "tcp"),
        (&c, &a, "tcp"),
        (&b, &c, "tcp"),
        (&c, &b, "tcp"),
    ] {
        from.pings(to);
        until(fabric, || fabrics(from, to.n) == [fabric]);
    }
    let on_tcp = r#"ibtun_peer_on_tcp{dev="ibt0",peer="198.51.100.2:4755"} 1"#;
    let is_told = || {
        let said = a.ibtun("metrics") + &lab.sh.attempt(&format!("ibtun -n {} doctor", a.ns)).1;
        [said.contains(on_tcp), said.contains("198.51.100.2:4755 is reached over tcp")]
    };
    assert_eq!(is_told(), [false; 2]);

    let probe = Probe::start(&a, &b);
    lab.sh.run(&format!("timeout 60 rdma link delete {}", lab.wire));
    until("tcp", || fabrics(&a, 2) == ["tcp"]);
    probe.flows();
    assert_eq!(is_told(), [true; 2]);
    lab.add_rdma_device();
    until("verbs again", || fabrics(&a, 2) == ["verbs"]);
    probe.finish();
}
