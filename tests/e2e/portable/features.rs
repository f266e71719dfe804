//! One test each of discovery, encryption and Ethernet mode. The others do not depend on the fabric.

use serde_json::json;

use crate::lab::{Lab, PATIENT};
use crate::native::discovery::all_ping_each_other;
use crate::native::encryption::{awaits_encryption, keyed};
use crate::native::ethernet::{ETHERNET, has_sent_super_packets};

#[test]
#[ignore = "needs root"]
fn eight_links_find_each_other_by_multicast() {
    all_ping_each_other(&Lab::new(), 8, "");
}

#[test]
#[ignore = "needs root"]
fn packets_of_any_size_cross_in_both_modes_and_with_either_form_of_receive_queue() {
    for mode in ["ip", "ethernet"] {
        let lab = Lab::new();
        let settings = keyed(&lab, &format!("encrypt on mode {mode} mtu 65520 {PATIENT}"));
        let [a, b] = lab.mesh([&settings, &format!("{settings} receive own")]);
        a.reaches(&b);
        a.run(
            "ping -c 1 -W 30 -s 65492 10.9.0.2; ibtun peer ping 198.51.100.2 dev ibt0 size 65535",
        );
        a.iperf(&b, "-c 10.9.0.2 -n 4M");
        b.iperf(&a, "-c 10.9.0.1 -n 4M");
        for (node, other) in [(&a, &b), (&b, &a)] {
            awaits_encryption(node, other);
            let status = node.comes_to_rest();
            assert_eq!([&status["drops"]["forged"], &status["drops"]["bad_frame"]], [0, 0]);
        }
        lab.sh.run(&format!("grep -x 00000000 /proc/{}/coredump_filter", a.pid()));
    }
}

#[test]
#[ignore = "needs root"]
fn frames_cross_with_any_offloads_and_unicast_does_not_reach_a_third_host() {
    let lab = Lab::new();
    let [a, b, c] =
        lab.lan(["mode ethernet mtu 1500", "mode ethernet mtu 1500 offload off", ETHERNET]);
    a.reaches(&b);
    a.reaches_address("fd09::2");
    let seen_by_third = || c.status()["stats64"]["rx"]["bytes"].as_u64().unwrap();
    let before = seen_by_third();
    a.iperf(&b, "-c 10.9.0.2 --bytes 4M");
    has_sent_super_packets(&a);
    a.iperf(&b, "-c fd09::2 --bytes 4M --reverse");
    assert!(seen_by_third() - before < 20_000);
    assert_eq!([&a, &b].map(|node| node.count("frames", "flooded")), [0, 0]);
    assert_eq!(b.count("drops", "bad_offload"), 0);

    let mac = b.status()["address"].clone();
    let entry = json!({"mac": mac, "ifname": "ibt0", "dst": "198.51.100.2", "port": 4755});
    assert!(a.json("fdb").as_array().unwrap().contains(&entry));
    assert!(a.ibtun("metrics").contains(r#"ibtun_frames_total{dev="ibt0",event="flooded"} 0"#));
    lab.sh.insist(&format!("{} ibtun -n {} doctor", lab.under, a.ns));
    a.comes_to_rest();
}
