//! Daemons on Soft-RoCE whose verbs calls are made to fail, are recorded, or are under valgrind.

use std::collections::BTreeSet;

use crate::lab::{Lab, Probe, introduce, until};
use crate::mission::teardown::{close_all, holdings};
use crate::portable::errors::fails_cleanly;
use crate::preload::{preload, reports};

pub const SMALL: &str = "txring 16 rxring 16";

/// What to put before a command so that every `period`th call of each of `calls` fails.
pub fn faulty(lab: &Lab, calls: &str, period: u32) -> String {
    let (library, hold) = (preload(lab, "faulty"), lab.file("hold"));
    format!("{library} FAULTY_HOLD={hold} FAULTY_CALLS='{calls}' FAULTY_PERIOD={period}")
}

/// The lines that were reported, sorted, and each once.
fn recorded(lab: &Lab) -> String {
    let lines: BTreeSet<_> = reports(lab).into_iter().map(|line| line + "\n").collect();
    lines.into_iter().collect()
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_failure_at_any_step_of_the_start_is_named_at_once_and_leaves_nothing() {
    let lab = Lab::new();
    let site = lab.site(1);
    for (call, period, step) in [
        ("rdma_create_id", 1, "listen"),
        ("rdma_bind_addr", 1, "listen"),
        ("rdma_listen", 1, "listen"),
        // The first is librdmacm's own.
        ("ibv_alloc_pd", 2, "open the RDMA device"),
        ("ibv_reg_mr", 4, "register memory"),
        ("ibv_create_comp_channel", 2, "completion queue"),
        ("ibv_create_cq", 2, "completion queue"),
        ("ibv_create_srq", 2, "shared receive queue"),
    ] {
        let command = format!("{} {}", faulty(&lab, call, period), site.add(SMALL));
        fails_cleanly(&site, &command, 2, &[step, "Input/output error"]);
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_passing_failure_at_any_step_of_a_connection_is_retried_and_leaks_nothing() {
    let calls = [
        "rdma_create_id",
        "rdma_resolve_addr",
        "rdma_resolve_route",
        "rdma_connect",
        "rdma_accept",
        "rdma_establish",
        "ibv_create_qp",
        "ibv_modify_qp",
        "ibv_destroy_qp",
    ];
    let lab = Lab::new();
    let [a, b] = [1, 2].map(|n| {
        let site = lab.site(n);
        lab.sh.run(&format!("{} {}", faulty(&lab, &calls.join(" "), 17), site.add(SMALL)));
        site.ibtun("link set ibt0 up");
        site
    });
    introduce(&[&a, &b]);
    let (fresh, pid) = (holdings(&a).0, a.pid());
    let probe = Probe::start(&a, &b);
    until("every call to fail once", || {
        probe.flows();
        a.ibtun("peer reset 198.51.100.2 dev ibt0");
        let recorded = recorded(&lab);
        calls.iter().all(|call| recorded.contains(&format!("failed {call}\n")))
    });
    probe.finish();
    close_all(&[&a, &b]);
    until("all to be given back", || holdings(&a).0 == fresh && holdings(&b).0 == fresh);
    assert_eq!(a.pid(), pid);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn queues_are_spread_timers_are_tuned_ordering_is_relaxed_and_nothing_is_open_to_remote_access() {
    let lab = Lab::new();
    let (a, b) = (lab.site(1), lab.link(2, SMALL));
    lab.sh.run(&format!("{} {}", faulty(&lab, "", 1), a.add(SMALL)));
    a.ibtun("link set ibt0 up");
    introduce(&[&a, &b]);
    a.pings(&b);
    // Access 0x1 is local write, and 0x100000 is relaxed ordering. An RNR timer of 27 is 123 ms,
    // and the default would be 655 ms.
    let expected = "memory access 0x100000\nmemory access 0x100001\nqp access 0\n\
                    retries 6 timeout 15\nrnr timer 27\nvector 0\nvector 1\n";
    assert_eq!(recorded(&lab), expected);
    assert_eq!(a.status()["adapter"]["relaxed_ordering"], true);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn the_hosts_traffic_class_is_left_alone_until_tos_is_set() {
    let lab = Lab::new();
    let (a, b) = (lab.site(1), lab.link(2, SMALL));
    lab.sh.run(&format!("{} {} up", faulty(&lab, "", 1), a.add(SMALL)));
    introduce(&[&a, &b]);
    a.pings(&b);
    assert!(!recorded(&lab).contains("tos"), "{}", recorded(&lab));
    a.run("ibtun link set ibt0 tos 104; ibtun peer reset 198.51.100.2 dev ibt0");
    a.reaches(&b);
    assert!(recorded(&lab).contains("tos 104\n"), "{}", recorded(&lab));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_verbs_call_that_takes_long_delays_no_timer_and_no_command() {
    let lab = Lab::new();
    let (a, b) = (lab.site(1), lab.link(2, SMALL));
    lab.sh.run(&format!("{} {}", faulty(&lab, "ibv_create_qp", 1_000_000), a.add(SMALL)));
    a.ibtun("link set ibt0 up");
    introduce(&[&a, &b]);
    let hold = lab.write("hold", "");
    a.spawn("ping -i 0.2 10.9.0.2");
    until("the call", || recorded(&lab).contains("held ibv_create_qp"));
    a.awaits_error(2, &["timeout"]);
    a.ibtun("link set ibt0 tos 4");
    std::fs::remove_file(hold).unwrap();
    a.reaches(&b);
}
