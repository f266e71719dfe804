//! What a link does with a key, an MTU or a file when nothing more is said.

use std::fmt::Write;

use crate::lab::{Lab, Node, introduce, until};
use crate::native::encryption::{SECRET, awaits_encryption, keyed};

/// A link's `key-file` and `encrypt` settings.
fn protection(node: &Node<'_>) -> (bool, String) {
    let settings = node.status()["settings"].take();
    (settings["key-file"].is_string(), settings["encrypt"].as_str().unwrap().into())
}

/// Starts link 1 from a config file that ends with these lines.
fn from_file<'a>(lab: &'a Lab, lines: &str) -> (Node<'a>, String) {
    let node = lab.site(1);
    let add = format!("{} ibtun link add ibt0 config {} up", lab.under, node.config_file(lines));
    lab.sh.run(&add);
    (node, add)
}

#[test]
#[ignore = "needs root"]
fn a_key_brings_encryption_unless_that_is_turned_off_which_doctor_points_out() {
    let lab = Lab::new();
    let [a, b] = lab.mesh([&keyed(&lab, ""), ""]);
    b.ibtun(&format!("link set ibt0 {}", keyed(&lab, "")));
    a.reaches(&b);
    awaits_encryption(&a, &b);
    let is_pointed_out = || a.tries("ibtun doctor").contains("has a key and `encrypt off`");
    assert!(!is_pointed_out());
    a.ibtun("link set ibt0 encrypt off");
    b.ibtun("link set ibt0 encrypt off");
    a.reaches(&b);
    assert!(is_pointed_out());
    let c = lab.link(3, &keyed(&lab, "encrypt off"));
    c.ibtun("link restart ibt0");
    lab.sh.run(&format!("grep -x 00000000 /proc/{}/coredump_filter", c.pid()));
}

#[test]
#[ignore = "needs root"]
fn no_reload_restart_or_takeover_drops_a_key_or_encryption_that_a_command_gave() {
    let key_and_off = "key-file = 'key'\nencrypt = 'off'";
    for lines in ["", "encrypt = 'off'", "key-file = 'none'", key_and_off] {
        let lab = Lab::new();
        let set = format!("ibtun link set ibt0 {} 2>&1", keyed(&lab, "encrypt on"));
        let (a, add) = from_file(&lab, &format!("allow = '198.51.100.2'\n{lines}"));
        assert!(a.run(&set).contains("after a reboot"), "{lines}");
        let steps: [&dyn Fn(); 4] = [
            &|| _ = a.ibtun("link reload ibt0"),
            &|| _ = a.ibtun("link restart ibt0"),
            &|| {
                a.kill("KILL");
                a.take_over();
            },
            &|| {
                a.kill("TERM");
                lab.sh.run(&add);
            },
        ];
        for step in steps {
            step();
            assert_eq!(protection(&a), (true, "on".into()), "{lines}");
        }
        assert!(a.tries("ibtun doctor").contains("FAULT ibt0: the link keeps its"));
        let keyless = lab.link(2, "");
        keyless.list(&a);
        lab.sh.fails(&keyless.inside("ibtun peer ping 198.51.100.1 dev ibt0"), 2, &["key"]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_key_that_was_kept_is_still_rotated_by_a_reload_and_goes_when_the_file_asks_for_that() {
    let lab = Lab::new();
    let (a, _) = from_file(&lab, "[neigh]\n'10.9.0.2' = '198.51.100.2'");
    a.ibtun(&format!("link set ibt0 {}", keyed(&lab, "")));
    let b = lab.link(2, &format!("key-file {}", lab.write("key", "the secret that comes next")));
    b.list(&a);
    a.ibtun("link reload ibt0");
    a.reaches(&b);

    a.config_file("key-file = 'key'\nencrypt = 'off'");
    a.ibtun("link reload ibt0");
    assert_eq!(protection(&a), (true, "off".into()));
    a.config_file("key-file = 'key'");
    assert!(a.tries("ibtun doctor").contains("it will refuse peers that have neither a key"));
    a.config_file("key-file = 'none'");
    assert!(a.ibtun("link reload ibt0").contains("peers need no key"));
    assert_eq!(protection(&a), (false, "off".into()));
    until("the log", || a.log().contains("peers need no key"));
}

#[test]
#[ignore = "needs root"]
fn a_reload_keeps_an_encrypt_on_that_shuts_out_the_keyless_peers_of_the_line_none() {
    let lab = Lab::new();
    lab.write("key", &format!("{SECRET}\nnone"));
    let ((a, _), keyless) =
        (from_file(&lab, "key-file = 'key'\nallow = '198.51.100.2'"), lab.link(2, ""));
    let ping = keyless.inside("ibtun peer ping 198.51.100.1 dev ibt0");
    lab.sh.insist(&ping);
    a.run("ibtun link set ibt0 encrypt on; ibtun link reload ibt0");
    lab.sh.fails(&ping, 2, &["encrypt"]);
}

#[test]
#[ignore = "needs root"]
fn a_daemon_without_the_saved_state_does_not_drop_the_key_either() {
    let lab = Lab::new();
    let (a, add) = from_file(&lab, "");
    a.ibtun(&format!("link set ibt0 {}", keyed(&lab, "")));
    a.kill("KILL");
    lab.sh.run("rm \"$IBTUN_RUNTIME_DIR\"/*");
    lab.sh.fails(&add, 1, &["had a key", "key-file none"]);
    a.config_file("key-file = 'none'");
    lab.sh.run(&add);
    assert_eq!(protection(&a), (false, "off".into()));
    assert!(!a.run("ip link show ibt0").contains("with-key"));
}

#[test]
#[ignore = "needs root"]
fn ensure_adopts_a_config_file_that_changes_no_setting() {
    let lab = Lab::new();
    let (a, add) = from_file(&lab, "");
    lab.sh.run(&format!("cp {} {}", lab.file("ibt0.toml"), lab.file("new.toml")));
    let ensure = add.replace("link add", "link ensure").replace("ibt0.toml", "new.toml");
    assert_eq!([(); 2].map(|()| lab.sh.run(&ensure)), ["changed\n", ""]);
    assert_eq!(a.status()["config"], lab.file("new.toml"));
}

#[test]
#[ignore = "needs root"]
fn a_key_file_is_accepted_wherever_no_other_user_can_read_it() {
    let lab = Lab::new();
    let (directory, program) = (lab.file("secrets"), lab.file("ibtun"));
    let config = lab.write("a.toml", "local = '192.0.2.1'\nkey-file = 'secrets/key'");
    lab.sh.run(&format!("chmod 644 {config}; install \"$(command -v ibtun)\" {program}"));
    let check = |setup: &str, user: &str| {
        let script = format!(
            "mkdir -p {directory}; mount -t tmpfs none {directory}; cd {directory}; echo {SECRET} >key
             {setup}; cd /; mount -o remount,ro {directory}; setpriv {user} {program} config check {config}"
        );
        format!("unshare --mount bash -ec {}", crate::lab::quote(&script))
    };
    let service = "--reuid 61001 --regid 61001 --clear-groups";
    // As systemd's LoadCredential, as a Kubernetes Secret with fsGroup, and in a closed directory.
    lab.sh.run(&check("chmod 400 key; setfacl -m u:61001:r key", service));
    lab.sh.run(&check("chmod 440 key; chgrp 61002 key", "--reuid 61001 --groups 61002"));
    lab.sh.run(&check("mkdir -m 700 data; mv key data; chmod 644 data/key; ln -s data/key", ""));
    for (setup, user) in [
        ("chmod 644 key", ""),
        ("chmod 400 key; setfacl -m u:61001:r,u:61003:r key", service),
        ("chmod 440 key; chgrp 61002 key", ""),
        ("chmod 440 key; chgrp nogroup key", "--groups nogroup"),
    ] {
        lab.sh.fails(&check(setup, user), 1, &["open to other users", "defaultMode: 0400"]);
    }
}

#[test]
#[ignore = "needs root"]
fn in_ethernet_mode_a_large_packet_reaches_a_guest_behind_a_bridge() {
    let lab = Lab::new();
    let ((a, _), b) = (from_file(&lab, "mode = 'ethernet'"), lab.link(2, "mode ethernet"));
    introduce(&[&a, &b]);
    assert_eq!([&a, &b].map(|node| node.status()["mtu"].take()), [1500, 1500]);
    let guest = Node::new(&lab, 9, lab.namespace("guest"));
    b.run(&format!(
        "ip link add br0 up type bridge; ip link set ibt0 master br0
         ip link add port up master br0 type veth peer name eth0 netns {}",
        guest.ns
    ));
    guest.run("ip address add 10.9.0.9/24 dev eth0; ip link set eth0 up");
    a.reaches_address("-s 4000 10.9.0.9");
}

#[test]
#[ignore = "needs root"]
fn showconf_brings_back_what_ip_has_added_or_says_why_it_cannot() {
    let lab = Lab::new();
    let a = lab.site(1);
    a.spawn("sleep 600");
    let pid = lab.sh.insist(&format!("ip netns pids {} | grep -m 1 .", a.ns));
    a.start(&format!("netns {} up", pid.trim()));
    a.run(
        "ip address add 10.8.0.1/24 dev ibt0; ip address add fe80::1/64 dev ibt0
         ip route add 10.20.0.0/16 via 10.8.0.2; ip route add fd20::/64 via fd09::2",
    );
    let view = || {
        a.run(
            "ip -o address show ibt0 | grep -v stable-privacy | awk '{ print $4 }' | sort
             (ip route; ip -6 route) | grep via | cut -d' ' -f1-3",
        )
    };
    let before = view();
    a.run("ip address add 10.7.0.1/24 dev ibt0 valid_lft 600 preferred_lft 600");
    let shown = a.ibtun("link showconf ibt0");
    assert!(shown.contains(&format!("netns = \"{}\"", a.ns)), "{shown}");
    a.ibtun("link del ibt0");
    lab.sh.run(&format!(
        "{} ibtun link add ibt0 config {} up",
        lab.under,
        lab.write("shown", &shown)
    ));
    assert_eq!(view(), before);

    let showconf = a.inside("ibtun link showconf ibt0");
    for (route, why) in [
        ("dev ibt0", "has no gateway"),
        ("via 10.9.0.2 metric 7", "has a metric"),
        ("via 10.9.0.2 mtu 1400", "has options"),
        ("via 10.9.0.2 table 7", "policy routing"),
    ] {
        a.run(&format!("ip route add 10.30.0.0/16 {route}"));
        lab.sh.fails(&showconf, 2, &["10.30.0.0/16", why]);
        a.run(&format!("ip route del 10.30.0.0/16 {route}"));
    }

    a.run("ip address add 10.6.0.1 peer 10.6.0.2 dev ibt0");
    lab.sh.fails(&showconf, 2, &["10.6.0.1 has a `peer`"]);

    let nameless = a.run("unshare --net timeout 600 sleep 600 &>/dev/null & echo $!");
    let nameless = nameless.trim();
    lab.sh.insist(&format!("grep timeout /proc/{nameless}/comm"));
    lab.site(2).start(&format!("netns {nameless}"));
    let (status, said) = lab.sh.attempt(&format!("ibtun -n {nameless} link showconf ibt0"));
    lab.sh.run(&format!("ibtun -n {nameless} link del ibt0; kill {nameless}"));
    assert!(status == 2 && said.contains("ip netns attach"), "{said}");
}

#[test]
#[ignore = "needs root"]
fn a_huge_file_is_refused_within_a_gigabyte_and_a_large_one_is_read() {
    let lab = Lab::new();
    let check = |text: &str| {
        let file = lab.write("a.toml", &format!("local = '192.0.2.1'\n{text}"));
        format!("ulimit -v 1000000; ibtun config check {file}")
    };
    for (unit, why) in [("[],", "too many lists"), ("{},", "too many lists"), ("1,", "too long")] {
        lab.sh.fails(&check(&format!("peer = [{}]", unit.repeat(5_000_000))), 1, &[why]);
    }
    lab.sh.fails(&check(&format!("peer = [{}]", "'a',".repeat(81_920))), 1, &["at most 8192"]);

    let mut text = String::from("address = [");
    for n in 0..2000 {
        write!(text, "'10.{}.{}.1/24',", n / 256, n % 256).unwrap();
    }
    text += "]\n[neigh]\n";
    for n in 0..60_000 {
        writeln!(text, "'11.0.{}.{}' = '192.0.2.2'", n / 256, n % 256).unwrap();
    }
    assert_eq!(lab.sh.run(&check(&text)), "");
}
