//! What only Soft-RoCE can show.

use ibtun::rail::verbs::Verbs;
use ibtun::rail::{BufferCounts, Queue, ReceiveMode};
use ibtun::worker::SendBuffers;

use crate::lab::{Lab, Probe, is_helper, until};
use crate::native::doctor::finding;
use crate::portable::errors::fails_cleanly;
use crate::portable::impostor::End;

#[test]
#[ignore = "needs Soft-RoCE"]
fn no_rebuild_frees_a_receive_buffer_that_a_connection_can_still_fill() {
    if !is_helper() {
        let lab = Lab::new();
        lab.site(1);
        return lab.run_helper();
    }
    let (mut sender, mut receiver) = (End::<Verbs>::open(1000), End::open(1001));
    let _connection = sender.join(0, &mut receiver);
    let mut freed = Vec::new();
    assert!(receiver.queue.rebuild(&mut freed).is_err());
    // Nothing uses the second receive queue, but the connection still has the first.
    receiver.queue.rebuild(&mut freed).unwrap();
    assert_eq!(freed.len(), 0);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_low_locked_memory_limit_is_named_with_a_cure_that_works() {
    let lab = Lab::new();
    let site = lab.site(1);
    let limited =
        |kib: &str| format!("ulimit -l {kib}; setpriv --bounding-set -ipc_lock {}", site.add(""));
    let pools = 2 * BufferCounts::new(ReceiveMode::Shared, 256).bytes(SendBuffers::count(128));
    let needed = (pools.div_ceil(1024) + 4096).to_string();
    let cure = format!("ulimit -l {needed}");
    fails_cleanly(&site, &limited("8192"), 2, &["limit is 8192 KiB", &cure]);
    lab.sh.run(&limited(&needed));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_link_that_starts_anew_without_its_key_file_keeps_its_keys() {
    let lab = Lab::new();
    let key = lab.write("key", "a secret that is long enough");
    let [a, b] = lab.mesh([format!("key-file {key}").as_str(); 2]);
    lab.sh.run(&format!("rm {key}; rdma link delete {}", lab.wire));
    lab.add_rdma_device();
    a.reaches(&b);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn links_follow_their_addresses_to_another_device_even_if_a_setting_no_longer_applies() {
    let (other, lab) = (Lab::new(), Lab::new());
    let [a, b] = lab.mesh(["", ""]);
    a.pings(&b);
    a.run("sysctl -qw net.ipv6.conf.ibt0.disable_ipv6=1");
    for (verb, wire) in [("del", &lab.wire), ("add", &other.wire)] {
        lab.sh
            .run(&format!("for n in 2 1; do ip address {verb} 198.51.100.$n/24 dev {wire}; done"));
    }
    until("the move", || [&a, &b].iter().all(|it| it.status()["rdma_device"] == other.wire));
    a.reaches(&b);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_port_that_goes_down_is_a_loss_of_carrier_until_it_is_back() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    let probe = Probe::start(&a, &b);
    probe.flows();
    lab.sh.run(&format!("ip link set {} down", lab.wire));
    until("no carrier", || a.status()["flags"][0] == "NO-CARRIER");
    lab.sh.run(&format!("ip link set {} up", lab.wire));
    a.ibtun("link wait ibt0 timeout 60");
    // Soft-RoCE's own management QP does not survive this, whoever uses the device.
    lab.sh.run(&format!("rdma link delete {}", lab.wire));
    lab.add_rdma_device();
    probe.finish();
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn doctor_cures_a_host_step_by_step() {
    let is_in_guest = std::env::var_os("IBTUN_TEST_GUEST").is_some();
    assert!(is_in_guest, "this test unloads kernel modules, so run it under tools/guest");
    let lab = Lab::new();
    let (_site, wire) = (lab.site(1), &lab.wire);
    lab.sh.run(&format!(
        "rdma link delete {wire}; rmmod rdma_ucm; ip link set {wire} mtu 300 down
         release=/lib/modules/$(uname -r); mkdir -p $release
         cp /run/modules/*/{{rdma_ucm,tun}}.ko $release; depmod 2>/dev/null"
    ));
    lab.sh.insist("rmmod tun");
    let doctor = "ibtun -j doctor local 198.51.100.1";
    let cure =
        |doctor: &str, words| finding(&lab, doctor, words)["cure"].as_str().unwrap().to_owned();
    assert!(
        cure("ibtun -j doctor", "this host has no RDMA device").starts_with("rdma link add rxe0")
    );
    for words in [
        "tun is not loaded",
        "rdma_ucm is not loaded",
        "has no RDMA device",
        "is in state DOWN",
        "too small for RoCE",
    ] {
        lab.sh.run(&cure(doctor, words));
    }
    lab.sh.run(doctor);

    let limited = |then: &str| {
        let commands = crate::lab::quote(&format!("ulimit -Sl 8192; {then} {doctor}"));
        format!("setpriv --bounding-set -ipc_lock bash -ec {commands}")
    };
    let raise = cure(&limited(""), "the locked-memory limit is 8192 KiB");
    lab.sh
        .run(&limited(&format!("{raise}; ibtun link add t local 198.51.100.1; ibtun link del t;")));

    // Only InfiniBand has this state, so the port is made up.
    let unmanaged = "unshare --mount bash -ec 'cd /sys/class; mount -t tmpfs none infiniband
                     cd infiniband; mkdir -p ib0/ports/1; echo 2: INIT >ib0/ports/1/state
                     ibtun -j doctor'";
    assert!(lab.sh.attempt(unmanaged).1.contains("has no subnet manager"));
    lab.sh.run("rdma link delete rxe0");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn doctor_sees_that_soft_roce_has_jammed() {
    let lab = Lab::new();
    let ([a, b], wire) = (lab.mesh(["", ""]), &lab.wire);
    let said = a.ibtun("doctor");
    assert!(!said.contains("is stuck"), "{said}");
    // A queue with no room refuses the request.
    lab.sh.run(&format!(
        "ip neigh add 198.51.100.77 lladdr 02:00:00:00:00:77 dev {wire}
         tc qdisc add dev {wire} root pfifo limit 0"
    ));
    lab.sh.attempt(&a.inside("ibtun peer ping 198.51.100.77 dev ibt0"));
    lab.sh.run(&format!("tc qdisc del dev {wire} root"));
    crate::native::doctor::cure(&a, &b, "Soft-RoCE is stuck");
    crate::native::doctor::is_well(&a, &b);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn doctor_sees_a_peer_on_the_other_fabric() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", "fabric tcp"]);
    finding(&lab, &format!("ibtun -n {} -j doctor", a.ns), "the peer is on fabric tcp");
    crate::native::doctor::cure(&b, &a, "the peer is on fabric verbs");
    crate::native::doctor::is_well(&a, &b);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_device_that_is_not_the_last_is_removed_without_a_new_process_even_if_no_link_uses_it() {
    let (other, lab) = (Lab::new(), Lab::new());
    let [a, b] = lab.mesh(["", ""]);
    let (probe, workers) = (Probe::start(&a, &b), a.workers());
    probe.flows();
    let posted = a.count("tx_slots", "posted");
    lab.sh.run(&format!("timeout 60 rdma link delete {}", lab.wire));
    until("the link to wait", || a.ibtun("link").contains("waiting: no RDMA device"));
    assert!(a.count("tx_slots", "posted") >= posted);
    lab.add_rdma_device();
    probe.flows();
    // Closing the first has made librdmacm open this one.
    lab.sh.run(&format!("timeout 60 rdma link delete {}", other.wire));
    probe.finish();
    a.comes_to_rest();
    assert_eq!(a.workers(), workers);

    // A rail that has stopped does not listen for its device's removal.
    lab.sh.run(&format!("ip address flush dev {}", lab.wire));
    until("the link to wait", || a.ibtun("link").contains("is not an address"));
    lab.sh.run(&format!("timeout 60 rdma link delete {}", lab.wire));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn buffers_may_take_half_of_what_the_cgroup_may_use() {
    let lab = Lab::new();
    let site = lab.site(1);
    let limited = |limit: &str, settings: &str| {
        let script = format!(
            "cd /sys/fs/cgroup; mount -t cgroup2 none .; cd $PWD; echo +memory >cgroup.subtree_control
             mkdir -p small; echo {limit} >small/memory.max; echo $$ >small/cgroup.procs; {}",
            site.add(settings)
        );
        format!("unshare --mount bash -ec {}", crate::lab::quote(&script))
    };
    let words = ["over half of the memory that its cgroup may use", "lower `queues`"];
    fails_cleanly(&site, &limited("100M", "queues 4"), 1, &words);
    fails_cleanly(&site, &limited("12M", "fabric tcp"), 1, &words);
    lab.sh.run(&limited("100M", "queues 1"));
}
