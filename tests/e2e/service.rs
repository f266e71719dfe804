//! The package and its unit under a real systemd, by the README's commands.

use crate::lab::{Lab, Node, quote, until};
use crate::mission::teardown::Stream;

/// The commands of the README's block that has these words.
fn block(words: &str) -> &'static str {
    crate::manual::block(include_str!("../../README.md"), words)
}

/// A systemd that is the first process of a PID namespace, with few units besides ours.
struct Systemd<'a> {
    lab: &'a Lab,
    pid: String,
}

impl<'a> Systemd<'a> {
    fn boot(lab: &'a Lab) -> Self {
        let outer = lab.sh.run(
            "mkdir /run/units; cd /lib/systemd/system
             cp -P {sysinit,basic,multi-user,network,remote-fs-pre,shutdown}.target modprobe@.service \
                 systemd-journald.{service,socket} /run/units
             ln -s $PWD/ibtun@.service /run/units
             mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
             rm -f /etc/machine-id; systemd-machine-id-setup &>/dev/null
             mkdir /run/none
             env -i container=test SYSTEMD_UNIT_PATH=/run/units SYSTEMD_GENERATOR_PATH=/run/none \
                 setsid unshare --pid --fork --kill-child --mount-proc \
                 /lib/systemd/systemd --unit systemd-journald.service &>/run/systemd.log &
             echo $!",
        );
        let children = format!("cat /proc/{0}/task/{0}/children", outer.trim());
        until("systemd", || !lab.sh.run(&children).is_empty());
        let systemd = Self { lab, pid: lab.sh.run(&children).trim().into() };
        until("the journal", || systemd.attempt("systemctl is-active systemd-journald").0 == 0);
        systemd
    }

    /// Runs commands as its administrator would, with the installed program.
    fn attempt(&self, commands: &str) -> (i32, String) {
        let enter = format!("nsenter --target {} --pid --mount --root --wd", self.pid);
        self.lab.sh.attempt(&format!(
            "{enter} env -i PATH=/usr/sbin:/usr/bin bash -ec {}",
            quote(commands)
        ))
    }

    #[track_caller]
    fn run(&self, commands: &str) -> String {
        let (status, said) = self.attempt(commands);
        assert_eq!(status, 0, "`{commands}`: {said}{}", self.attempt("journalctl -n 40").1);
        said
    }

    fn show(&self, property: &str) -> String {
        self.run(&format!("systemctl show --value -p {property} ibtun@ibt0")).trim().into()
    }
}

impl Drop for Systemd<'_> {
    fn drop(&mut self) {
        self.lab.sh.attempt(&format!("kill -KILL {}; ip link del ibt0", self.pid));
    }
}

pub fn disposable_lab() -> Lab {
    assert!(std::path::Path::new("/run/job/init").exists(), "this would change the machine");
    Lab::new()
}

#[test]
#[ignore = "needs a guest"]
fn the_readme_leads_from_a_package_to_a_unit_that_keeps_a_connection_through_everything() {
    let lab = disposable_lab();
    let (b, wire) = (lab.site(2), &lab.wire);
    lab.sh.run(&format!("for n in 1 2; do ip address add 192.0.2.$n/24 dev {wire}; done; touch /run/netns/host; mount --bind /proc/self/ns/net /run/netns/host"));
    // The package is built outside the guest.
    let install = block("tools/deb").strip_prefix("tools/deb\n").unwrap();
    let install = format!("sudo() {{ \"$@\"; }}; cd {}; {install}", env!("CARGO_MANIFEST_DIR"));
    lab.sh.run(&install);
    let systemd = Systemd::boot(&lab);

    b.start("local 192.0.2.2 discover on allow 192.0.2.0/24 up");
    systemd.run(block("ibtun doctor"));
    systemd.run(block("systemctl enable"));
    let a = Node::new(&lab, 1, "host".into());
    a.iperf(&b, "-c 10.9.0.2 -t 1");
    let (stream, index) = (Stream::start(&a, &b), lab.sh.run("cat /sys/class/net/ibt0/ifindex"));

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
    systemd.run(&format!("dpkg -i {}/target/deb/ibtun_*.deb", env!("CARGO_MANIFEST_DIR")));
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
    runs_as_an_ordinary_user(&systemd, &a, &b);
}

/// By the recipe for systemd-networkd, whose own part has another test.
fn runs_as_an_ordinary_user(systemd: &Systemd<'_>, a: &Node<'_>, b: &Node<'_>) {
    let recipe = |words| quote(crate::manual::block(include_str!("../../docs/systemd.md"), words));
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
    systemd.run(crate::manual::block(include_str!("../../docs/systemd.md"), "ip tuntap add"));
    a.reaches(b);
    until("the unit to be ready", || systemd.show("ActiveState") == "active");
    systemd.run(&format!("grep 'CapPrm:.0*$' /proc/{}/status", systemd.show("MainPID")));
}
