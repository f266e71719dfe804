//! The Debian package and its units under a real systemd, by the README's commands.

use super::systemd::Systemd;
use super::{CHECKOUT, two_hosts};
use crate::lab::{Lab, Node, quote, until};
use crate::mission::teardown::Stream;

/// The commands of the README's block that has these words.
fn block(words: &str) -> &'static str {
    crate::manual::block(include_str!("../../../README.md"), words)
}

#[test]
#[ignore = "needs a guest"]
fn the_readme_leads_from_a_package_to_a_unit_that_keeps_a_connection_through_everything() {
    let lab = Lab::disposable();
    let ([a, b], wire) = (two_hosts(&lab), &lab.wire);
    // The package is built outside the guest.
    let install = block("tools/deb").strip_prefix("tools/deb\n").unwrap();
    let install = format!("sudo() {{ \"$@\"; }}; cd {}; {install}", quote(CHECKOUT));
    lab.sh.run(&install);
    let systemd = Systemd::boot(&lab);

    b.start("local 192.0.2.2 discover on allow 192.0.2.0/24 up");
    systemd.run(block("ibtun doctor"));
    systemd.run(block("systemctl enable"));
    a.iperf(&b, "-c 10.9.0.2 -t 1");
    let (stream, index) = (Stream::slow(&a, &b), lab.sh.run("cat /sys/class/net/ibt0/ifindex"));

    let pid = systemd.show("MainPID");
    let facts = systemd.run(&format!("grep -h -e CapEff -e NoNewPrivs -e Seccomp: /proc/{pid}/status; cat /proc/{pid}/oom_score_adj; cut -d' ' -f9 /proc/{pid}/stat"));
    let (facts, flags) = facts.trim().rsplit_once('\n').unwrap();
    assert_eq!(facts, "CapEff:\t0000000001003000\nNoNewPrivs:\t1\nSeccomp:\t2\n-1000");
    assert_ne!(flags.parse::<u32>().unwrap() & 0x8_0000, 0, "PF_MEMALLOC_NOIO");

    systemd.run("sed -i 's/^mtu.*/mtu = 9000/' /etc/ibtun/ibt0.toml; systemctl reload ibtun@ibt0; grep -x 9000 /sys/class/net/ibt0/mtu");
    assert_ne!(
        systemd.attempt("echo '[x]' >>/etc/ibtun/ibt0.toml; systemctl reload ibtun@ibt0").0,
        0
    );
    systemd.run("sed -i '$d' /etc/ibtun/ibt0.toml");
    systemd.run(&format!("dpkg -i {}/target/deb/ibtun_*.deb", quote(CHECKOUT)));
    assert_eq!((systemd.show("MainPID"), systemd.show("ActiveState")), (pid, "active".into()));
    stream.flows();

    let is_back =
        |old: &str| systemd.show("MainPID") != old && systemd.show("ActiveState") == "active";
    let carrier_losses = || lab.sh.run("cat /sys/class/net/ibt0/carrier_down_count");
    for (command, keeps_carrier) in [
        ("kill -KILL $MAINPID", false),
        ("systemctl restart ibtun@ibt0", true),
        ("kill -STOP $MAINPID", false),
    ] {
        let (old, losses) = (systemd.show("MainPID"), carrier_losses());
        systemd.run(&command.replace("$MAINPID", &old));
        until("the unit to be back", || is_back(&old));
        stream.flows();
        assert_eq!(carrier_losses() == losses, keeps_carrier, "{command}");
    }

    let said = systemd.run("systemctl stop ibtun@ibt0; ! ibtun doctor");
    until("the carrier to go", || lab.sh.run("cat /sys/class/net/ibt0/carrier") == "0\n");
    let (_, cure) = said.split_once("has no daemon\n").expect(&said);
    systemd.run(cure.lines().next().unwrap().trim().strip_prefix("fix: ").unwrap());
    assert_eq!(systemd.show("ActiveState"), "active");
    stream.flows();

    // As at a boot where the device is late.
    systemd.run(&format!(
        "systemctl stop ibtun@ibt0; rdma link delete {wire}; systemctl start --no-block ibtun@ibt0"
    ));
    until("the wait", || systemd.show("StatusText").contains("Waiting: no RDMA device"));
    assert_eq!(systemd.show("ActiveState"), "activating");
    lab.add_rdma_device();
    until("the unit to be ready", || is_back("0"));
    stream.end();

    assert_eq!(lab.sh.run("cat /sys/class/net/ibt0/ifindex"), index);
    assert!(systemd.show("Before").contains("remote-fs-pre.target"));
    let warnings = systemd.run("journalctl -u ibtun@ibt0 -p warning -o cat");
    assert!(
        warnings.contains("Watchdog timeout")
            && warnings.contains("waiting: no RDMA device")
            && !warnings.contains("listening"),
        "{warnings}"
    );
    serves_metrics_without_privileges(&systemd);
    runs_as_an_ordinary_user(&systemd, &a, &b);
}

fn serves_metrics_without_privileges(systemd: &Systemd<'_>) {
    let recipe = |words| crate::manual::block(include_str!("../../../docs/monitoring.md"), words);
    let answers = |at: &str| {
        let said = systemd.attempt(&format!("curl -s http://{at}:9755/metrics")).1;
        said.contains("ibtun_daemon_up{dev=\"ibt0\"} 1")
    };
    systemd.run("systemctl start ibtun-metrics");
    until("the metrics on loopback", || answers("127.0.0.1"));
    assert!(!answers("192.0.2.1"));
    systemd.run("! grep 'Uid:.0' /proc/$(systemctl show --value -p MainPID ibtun-metrics)/status");
    systemd.run("systemctl stop ibtun-metrics");
    systemd.run(recipe("metrics.env"));
    until("the metrics on the underlay", || answers("192.0.2.1"));
}

/// By the recipe for systemd-networkd, whose own part has another test.
fn runs_as_an_ordinary_user(systemd: &Systemd<'_>, a: &Node<'_>, b: &Node<'_>) {
    let recipe =
        |words| quote(crate::manual::block(include_str!("../../../docs/systemd.md"), words));
    systemd.run(&format!(
        "ibtun link del ibt0; useradd --system ibtun; chmod 666 /dev/net/tun /dev/infiniband/*
         echo {} >/etc/ibtun/ibt0.toml; mkdir /run/units/ibtun@.service.d; echo {} >$_/user.conf
         systemctl daemon-reload; systemctl restart --no-block ibtun@ibt0",
        recipe("adopt = true"),
        recipe("[Service]")
    ));
    until("the wait", || {
        systemd.run("journalctl -u ibtun@ibt0").contains("no device ibt0 to adopt")
    });
    systemd.run(crate::manual::block(include_str!("../../../docs/systemd.md"), "ip tuntap add"));
    a.reaches(b);
    until("the unit to be ready", || systemd.show("ActiveState") == "active");
    systemd.run(&format!("grep 'CapPrm:.0*$' /proc/{}/status", systemd.show("MainPID")));
}
