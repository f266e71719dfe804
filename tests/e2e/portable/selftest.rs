//! `ibtun selftest` on a sound host, and on one where it cannot start.

use serde_json::Value;

use crate::lab::{Lab, Probe, fabric};
use crate::native::selftest::{Run, census};

#[test]
#[ignore = "needs root"]
fn a_sound_host_passes_and_a_running_link_is_untouched() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["peer-timeout 60"; 2]);
    let probe = Probe::start(&a, &b);
    probe.flows();
    probe.finish();
    let state = || [a.pid().into(), b.pid().into(), a.peer(2)["reconnects"].take()];
    let before = state();

    let mut run = Run::start(&lab, "-j selftest");
    a.pings(&b);
    let (status, said) = (run.end(), run.read("out"));
    println!("{said}");
    assert!(status.success() && !run.has_daemons(), "{said}");
    let report = &serde_json::from_str::<Value>(&said).unwrap()[0];
    let checks = report["checks"].as_array().unwrap();
    let names: Vec<_> = checks.iter().map(|it| it["check"].as_str().unwrap()).collect();
    assert_eq!(names, ["datagrams", "stream", "teardowns", "books", "daemons"]);
    assert!(report["verdict"] == "PASS" && checks.iter().all(|it| it["status"] == "ok"));
    assert!(report["bits_per_second"][1].as_f64() > Some(0.0));
    assert!(report["huge_page_bytes"].is_u64());
    assert_eq!(report["protocol"], a.peer(2)["version"]);
    if fabric() == "verbs" {
        assert_eq!(report["local"], "198.51.100.1");
        assert_eq!(report["adapter"]["device"], lab.wire);
    } else {
        assert_eq!((&report["local"], &report["adapter"]), (&"127.0.0.1".into(), &Value::Null));
    }
    a.pings(&b);
    assert_eq!(state(), before);
    assert_eq!(a.peer(2)["last_error"], Value::Null);
}

#[test]
#[ignore = "needs root"]
fn the_report_names_the_settings_given_and_nothing_is_left() {
    let lab = Lab::new();
    lab.site(1);
    let before = census(&lab);
    let mut run = Run::start(&lab, "selftest local 2001:db8::1 queues 1 receive own");
    let (status, said) = (run.end(), run.read("out"));
    println!("{said}");
    assert!(status.success() && said.ends_with("verdict    PASS\n"), "{said}");
    assert!(said.contains("local      2001:db8::1\n") && said.contains("queues 1"));
    assert_eq!(said.contains("receive    own"), fabric() == "verbs");
    assert!(!run.has_daemons());
    assert_eq!(census(&lab), before);
}

#[test]
#[ignore = "needs root"]
fn what_keeps_it_from_starting_is_one_line() {
    let lab = Lab::new();
    let refused = |prefix: &str, words: &str, phrase: &str| {
        let before = census(&lab);
        lab.sh.fails(&format!("{prefix} {} ibtun selftest {words}", lab.under), 2, &[phrase]);
        assert_eq!(census(&lab), before);
    };
    refused("", "local 198.51.100.77", "198.51.100.77 is not an address of this host");
    refused("setpriv --bounding-set -net_admin", "", "run as root");
    if cfg!(feature = "verbs") {
        refused("", "local 127.0.0.1", "no RDMA device has the address 127.0.0.1");
    }
    if fabric() == "verbs" {
        refused("", "", "no address has an active RDMA port");
        lab.site(1);
        refused("ulimit -l 8192; setpriv --bounding-set -ipc_lock", "", "limit is 8192 KiB");
        lab.sh.run(&format!("rdma link delete {}", lab.wire));
        refused("", "", "this host has no RDMA device");
    }
}
