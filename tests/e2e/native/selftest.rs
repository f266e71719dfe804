//! `ibtun selftest`: its verdict on a sound host and on one with a fault, and what it leaves.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};

use ibtun::netdev::Namespace;
use serde_json::Value;

use crate::lab::{Lab, eventually, fabric, until};

/// A test that is under way, and its two daemons.
pub struct Run<'a> {
    lab: &'a Lab,
    child: Child,
    daemons: Vec<u64>,
}

impl<'a> Run<'a> {
    /// Starts `ibtun {words}` with no other program on the path, and waits until data flows.
    pub fn start(lab: &'a Lab, words: &str) -> Self {
        let program = lab.sh.run("command -v ibtun");
        let [runtime, out, err] = ["run", "out", "err"].map(|name| lab.file(name));
        let line = format!(
            "exec {} env --default-signal PATH= IBTUN_RUNTIME_DIR={runtime} {} {words} fabric {} \
             >{out} 2>{err}",
            lab.under,
            program.trim(),
            fabric()
        );
        let child = Command::new("bash").args(["-c", &line]).spawn().unwrap();
        let children = format!("pgrep --parent {} || true", child.id());
        let mut run = Self { lab, child, daemons: Vec::new() };
        until("a socket in the test's namespace", || {
            assert_eq!(run.child.try_wait().unwrap(), None, "{}", run.read("err"));
            run.daemons = lab.sh.run(&children).lines().map(|pid| pid.parse().unwrap()).collect();
            let sockets = format!("{} ss -Hautn | grep -q .", run.enter());
            run.daemons.len() == 2 && lab.sh.attempt(&sockets).0 == 0
        });
        run
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.lab.file(name)).unwrap_or_default()
    }

    /// What follows `mark` in the command line or the environment of a daemon.
    fn word(&self, file: &str, mark: &str) -> Option<String> {
        let words = fs::read_to_string(format!("/proc/{}/{file}", self.daemons.first()?)).ok()?;
        Some(words.split_once(mark)?.1.split('\0').next()?.into())
    }

    /// The namespace of that daemon's device.
    fn namespace(&self) -> String {
        self.word("cmdline", "netns\0").unwrap_or("/none".into())
    }

    fn enter(&self) -> String {
        format!("nsenter --net={}", self.namespace())
    }

    fn device(&self) -> String {
        self.word("cmdline", "name\0").unwrap()
    }

    fn signal(&self, signal: &str) {
        self.lab.sh.run(&format!("kill -{signal} {}", self.child.id()));
    }

    pub fn end(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().unwrap().ok_or("the test to end".into()))
    }

    pub fn has_daemons(&self) -> bool {
        self.daemons.iter().any(|&pid| self.lab.sh.is_running(pid))
    }

    /// Waits for a verdict of failure, and gives the report.
    #[track_caller]
    fn fails_with(&mut self, words: &str) -> Value {
        let (status, said) = (self.end().code(), self.read("out"));
        let report = serde_json::from_str::<Value>(&said).unwrap()[0].take();
        assert!(status == Some(2) && report["verdict"] == "FAIL", "{said}");
        let checks = report["checks"].as_array().unwrap();
        let mut faults = checks.iter().filter(|check| check["status"] == "fault");
        assert!(faults.any(|it| it["message"].as_str().unwrap().contains(words)), "{said}");
        assert!(!self.has_daemons());
        report
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What a test could leave: devices, listeners, run-time files and RDMA objects.
pub fn census(lab: &Lab) -> String {
    let rdma = if fabric() == "verbs" { "rdma resource show" } else { "" };
    lab.sh.run(&format!(
        "{0} ip -o link; {0} ss -Hltun; ls -A \"$IBTUN_RUNTIME_DIR\" 2>&1 || true; {rdma}",
        lab.under
    ))
}

#[test]
#[ignore = "needs root"]
fn no_signal_leaves_anything() {
    let lab = Lab::new();
    lab.site(1);
    let before = census(&lab);
    for (name, number) in [("INT", 2), ("TERM", 15), ("KILL", 9)] {
        let mut run = Run::start(&lab, "selftest");
        let directory = run.word("environ", "IBTUN_RUNTIME_DIR=").unwrap();
        assert!(fs::exists(&directory).unwrap());
        run.signal(name);
        assert_eq!(run.end().signal(), Some(number));
        assert!(name == "KILL" || !run.has_daemons(), "{name}");
        until("the daemons to end", || !run.has_daemons());
        assert!(!fs::exists(&directory).unwrap());
        until("all to be as before", || census(&lab) == before);
    }
}

#[test]
#[ignore = "needs root"]
fn a_daemon_that_dies_starts_anew_or_loses_carrier_fails_it() {
    let lab = Lab::new();
    lab.site(1);
    let start = || Run::start(&lab, "-j selftest local 198.51.100.1");

    let mut run = start();
    lab.sh.run(&format!("kill -KILL {}", run.daemons[1]));
    let report = run.fails_with("signal: 9");
    assert!(report["log"][0].as_str().unwrap().starts_with("selftest1: "));

    let mut run = start();
    let directory = run.word("environ", "IBTUN_RUNTIME_DIR=").unwrap();
    // Or it would end the daemon, and its own namespace, before the command is answered.
    run.signal("STOP");
    let (enter, device) = (run.enter(), run.device());
    lab.sh.run(&format!("IBTUN_RUNTIME_DIR={directory} {enter} ibtun link restart {device}"));
    run.signal("CONT");
    run.fails_with("exited or restarted");

    let mut run = start();
    lab.sh.run(&format!(
        "for verb in del add; do {} ip address $verb 198.51.100.1/24 dev {}; done",
        lab.under, lab.wire
    ));
    run.fails_with("has lost its carrier");
}

#[test]
#[ignore = "needs root"]
fn a_datagram_that_is_not_as_it_was_sent_fails_it() {
    let lab = Lab::new();
    lab.site(1);
    let mut run = Run::start(&lab, "-j selftest");
    let namespace = Namespace::open(&run.namespace()).unwrap();
    let socket = namespace.within(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let list = format!("{} ss -Haun | awk '{{ print $4 }}'", run.enter());
    lab.sh.run(&format!("{} ip link set lo up", run.enter()));
    until("the test to end", || {
        for target in lab.sh.attempt(&list).1.lines().filter(|it| it.starts_with("198.18.")) {
            let _ = socket.send_to(&[1; 100], target);
        }
        run.child.try_wait().unwrap().is_some()
    });
    run.fails_with("a datagram of 100 bytes is corrupt");
}

#[test]
#[ignore = "needs root"]
fn a_link_that_stops_carrying_fails_it() {
    let lab = Lab::new();
    lab.site(1);
    let mut run = Run::start(&lab, "-j selftest");
    lab.sh.run(&format!("{} tc qdisc add dev {} root pfifo limit 0", run.enter(), run.device()));
    run.fails_with("timed out after 20 s");
}
