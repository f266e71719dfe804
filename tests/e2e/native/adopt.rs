//! Links on devices that someone else has made, run by a user with no capabilities.

use crate::lab::{Lab, Node, Switch, quote, until};

/// A command line that runs `command` on a host as `nobody`, with the program and a directory of its own.
pub fn as_nobody(node: &Node<'_>, command: &str) -> String {
    let home = node.lab.file(&format!("nobody{}", node.n));
    let user = "setpriv --reuid nobody --regid nogroup --clear-groups --bounding-set -all";
    // Here and in a guest, only root may open the usual nodes.
    node.inside(&format!(
        "unshare --mount bash -ec {}",
        quote(&format!(
            "[ -d {home} ] || {{ install -d -o nobody {home}; install \"$(command -v ibtun)\" {home}; }}
             mount -t tmpfs none /dev/net; mknod -m 666 /dev/net/tun c 10 200
             IBTUN_RUNTIME_DIR={home}/run PATH={home}:$PATH {user} bash -ec {}",
            quote(command)
        ))
    ))
}

pub fn make_device(node: &Node<'_>, kind: &str) {
    node.run(&format!(
        "ip tuntap add ibt0 user nobody mode {kind}
         ip address add {}/24 dev ibt0; ip link set ibt0 mtu 9000 up",
        node.address()
    ));
}

#[test]
#[ignore = "needs root"]
fn each_kind_of_device_is_adopted_without_a_capability_and_stays_when_the_link_is_deleted() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = [1, 2].map(|n| switch.host(n, 1));
    let run = |node: &Node<'_>, command: &str| lab.sh.run(&as_nobody(node, command));
    for (kinds, mode) in [(["tun", "tun multi_queue"], "ip"), (["tap", "tap vnet_hdr"], "ethernet")]
    {
        for (node, kind) in [&a, &b].into_iter().zip(kinds) {
            make_device(node, kind);
            if kind.contains("vnet_hdr") {
                // As QEMU leaves it: TUNSETIFF, and then TUNSETVNETHDRSZ.
                node.run(
                    r#"perl -e 'open T, "+<", "/dev/net/tun"; $size = pack "i", 12;
                    $name = pack "a16 s x22", "ibt0", 0x5002;
                    ioctl(T, 0x400454ca, $name) and ioctl(T, 0x400454d8, $size) or die $!'"#,
                );
            }
            let settings = "adopt on fabric tcp local eth1 discover on allow 198.18.1.0/24";
            run(node, &format!("ibtun link add ibt0 mode {mode} {settings} up"));
        }
        let status = lab.sh.json(&as_nobody(&a, "ibtun -d -j link"))[0].take();
        lab.sh.run(&format!("grep 'CapPrm:.0*$' /proc/{}/status", status["pid"]));
        assert_eq!((&status["mtu"], &status["settings"]["queues"]), (&9000.into(), &1.into()));
        let again =
            format!("ibtun link add ibt0 mode {mode} adopt on fabric tcp local eth1 port 9");
        lab.sh.fails(&b.inside(&again), 2, &["another program has ibt0 open"]);
        a.reaches(&b);
        // The plain device is sent super-packets, which it cannot take whole.
        b.iperf(&a, "-c 10.9.0.1 --bytes 4M");
        run(&a, "ibtun link restart ibt0; ibtun link ensure ibt0 adopt on up");
        a.iperf(&b, "-c 10.9.0.2 --bytes 4M");
        lab.sh.fails(&as_nobody(&a, "ibtun link set ibt0 mtu 1500"), 2, &["no permission"]);
        a.run("ip link set ibt0 mtu 1400");
        until("the MTU", || run(&a, "ibtun link showconf ibt0").contains("mtu = 1400"));

        for node in [&a, &b] {
            assert_eq!(run(node, "ibtun link del ibt0; ibtun link; ls $IBTUN_RUNTIME_DIR"), "");
            node.run("ethtool -k ibt0 | grep 'tcp-segmentation-offload: off'");
            if mode == "ethernet" {
                // TUNSETIFF, and then TUNGETVNETHDRSZ.
                let size = node.run(
                    r#"perl -e 'open T, "+<", "/dev/net/tun"; $size = pack "i", 0;
                    $name = pack "a16 s x22", "ibt0", 0x5002;
                    ioctl(T, 0x400454ca, $name) and ioctl(T, 0x800454d7, $size) or die $!;
                    print unpack "i", $size'"#,
                );
                assert_eq!(size, "10", "the next program would misread the device's packets");
            }
            node.run("ip -4 address show ibt0 | grep 10.9.0; ip link del ibt0");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_device_that_does_not_fit_is_named_and_what_the_link_gave_one_is_taken_back() {
    let lab = Lab::new();
    let a = Switch::new(&lab).host(1, 1);
    let add = |words: &str| format!("ibtun link add {words} fabric tcp local eth1 adopt on");
    lab.sh.fails(&a.inside(&add("ibt0")), 2, &["no device ibt0 to adopt"]);
    lab.sh.fails(&a.inside(&add("eth1")), 1, &["not a TUN or TAP device"]);
    a.run("ip tuntap add ibt0 mode tap user root");
    lab.sh.fails(&a.inside(&add("ibt0")), 1, &["`mode ethernet`"]);
    lab.sh.fails(&a.inside(&add("ibt0 mode ethernet queues 2")), 1, &["`multi_queue`"]);
    lab.sh.fails(&as_nobody(&a, &add("ibt0 mode ethernet")), 2, &["no permission to adopt"]);

    let mac = a.run("ip -br link show ibt0 | awk '{ print $3 }'");
    a.run(&add("ibt0 mode ethernet address 10.9.0.1/24 mtu 4000 up"));
    assert_eq!((&a.status()["address"], &a.status()["mtu"]), (&mac.trim().into(), &4000.into()));
    lab.sh.fails(&a.inside("ibtun link restart ibt0 adopt off"), 2, &["`adopt` cannot change"]);
    a.run("ip -4 address show ibt0 | grep 10.9.0.1; ibtun link del ibt0");
    assert_eq!(a.run("ip -4 address show ibt0"), "");
}

#[test]
#[ignore = "needs root"]
fn a_start_that_fails_leaves_the_addresses_of_an_adopted_devices_owner() {
    let lab = Lab::new();
    let a = Switch::new(&lab).host(1, 1);
    make_device(&a, "tun");
    a.run("echo 1 >/proc/sys/net/ipv6/conf/ibt0/disable_ipv6");
    let add = "ibtun link add ibt0 adopt on fabric tcp local eth1 address 10.9.0.1/24";
    lab.sh.fails(&a.inside(&format!("{add} address fd00::1/64")), 2, &["fd00::1"]);
    a.run("ip -4 address show ibt0 | grep 10.9.0.1");
}

#[test]
#[ignore = "needs root"]
fn doctor_as_root_accepts_a_key_that_only_the_daemons_user_was_given() {
    let lab = Lab::new();
    let a = Switch::new(&lab).host(1, 1);
    let key = lab.write("key", "a secret that is long enough");
    lab.sh.run(&format!("chmod 400 {key}; setfacl -m u:nobody:r {key}"));
    make_device(&a, "tun");
    let add = format!("ibtun link add ibt0 adopt on fabric tcp local eth1 key-file {key} up");
    lab.sh.run(&as_nobody(&a, &add));
    let doctor = format!("env IBTUN_RUNTIME_DIR={}/run ibtun doctor dev ibt0", lab.file("nobody1"));
    let findings = || lab.sh.attempt(&a.inside(&doctor)).1;
    assert!(!findings().contains("open to other users"), "{}", findings());
    lab.sh.run(&format!("setfacl -m u:61003:r {key}"));
    assert!(findings().contains("open to other users"), "{}", findings());
    lab.sh.run(&as_nobody(&a, "ibtun link del ibt0"));
}
