//! One link in a namespace of its own.

use std::cell::Cell;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use ibtun::api::Request;
use ibtun::netdev::Namespace;
use serde_json::Value;

use super::{Lab, eventually, fabric, quote, receive, until};

pub struct Node<'a> {
    pub lab: &'a Lab,
    pub n: u8,
    pub ns: String,
    /// The daemon, while it is stopped.
    frozen: Cell<Option<u64>>,
}

impl<'a> Node<'a> {
    pub fn new(lab: &'a Lab, n: u8, ns: String) -> Self {
        Self { lab, n, ns, frozen: Cell::new(None) }
    }

    /// What follows `ibtun link add` or `ibtun daemon`. These settings replace the usual ones.
    pub fn arguments(&self, settings: &str) -> String {
        let Self { n, ns, .. } = self;
        let mut usual = vec![
            ("fabric", fabric()),
            ("local", format!("198.51.100.{n}")),
            ("netns", ns.clone()),
            ("queues", "2".into()),
        ];
        usual.extend(receive().map(|form| ("receive", form)));
        let kept = usual.iter().filter(|(name, _)| settings.split(' ').all(|word| word != *name));
        let kept: Vec<_> = kept.map(|(name, value)| format!("{name} {value}")).collect();
        format!("ibt0 {} address 10.9.0.{n}/24 address fd09::{n}/64 {settings}", kept.join(" "))
    }

    /// Writes a config file for its link, which ends with `rest`, and gives its path.
    pub fn config_file(&self, rest: &str) -> String {
        let Self { n, ns, .. } = self;
        let receive = receive().map(|form| format!("receive = '{form}'\n")).unwrap_or_default();
        let text = format!(
            "fabric = '{}'\n{receive}local = '198.51.100.{n}'\nnetns = '{ns}'\n\
             address = ['10.9.0.{n}/24', 'fd09::{n}/64']\n{rest}\n",
            fabric()
        );
        self.lab.write("ibt0.toml", &text)
    }

    /// The command that adds its link.
    pub fn add(&self, settings: &str) -> String {
        format!("{} ibtun link add {}", self.lab.under, self.arguments(settings))
    }

    pub fn start(&self, settings: &str) {
        self.lab.sh.run(&self.add(settings));
    }

    /// Starts the daemon again, with nothing but its saved state.
    pub fn take_over(&self) {
        self.lab.sh.run(&format!("{} ibtun link add ibt0 netns {}", self.lab.under, self.ns));
    }

    /// A command line that runs `command` in its namespace.
    pub fn inside(&self, command: &str) -> String {
        let enter = format!("nsenter --net=/run/netns/{}", self.ns);
        if command.contains([';', '|', '>', '\n']) {
            format!("{enter} bash -eo pipefail -c {}", quote(command))
        } else {
            format!("{enter} {command}")
        }
    }

    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.lab.sh.run(&self.inside(command))
    }

    /// Starts a command that ends with the lab, if not before.
    pub fn spawn(&self, command: &str) {
        self.lab.sh.run(&format!("setsid timeout 3600 {} >/dev/null 2>&1 &", self.inside(command)));
    }

    /// Runs a command as the first process of a PID namespace, as in a container. Once `wait_until_ready` has
    /// returned, the process gets SIGTERM, and must then end.
    #[track_caller]
    pub fn ends_on_sigterm_as_init(&self, command: &str, wait_until_ready: impl FnOnce()) {
        let (sh, command) = (&self.lab.sh, self.inside(&format!("unshare --pid --fork {command}")));
        let parent: u64 =
            sh.run(&format!("{command} &>/dev/null & echo $!")).trim().parse().unwrap();
        wait_until_ready();
        sh.run(&format!("kill $(pgrep --parent {parent})"));
        until("the process to end", || !sh.is_running(parent));
    }

    #[track_caller]
    pub fn ibtun(&self, words: &str) -> String {
        self.lab.sh.run(&format!("ibtun -n {} {words}", self.ns))
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        self.lab.sh.json(&format!("ibtun -n {} -j {words}", self.ns))
    }

    pub fn status(&self) -> Value {
        self.json("-s -d link show ibt0")[0].take()
    }

    pub fn count(&self, group: &str, name: &str) -> u64 {
        self.status()[group][name].as_u64().unwrap()
    }

    pub fn pid(&self) -> u64 {
        self.status()["pid"].as_u64().expect("a daemon")
    }

    /// The threads of its workers, which a daemon that executes itself anew does not keep.
    pub fn workers(&self) -> String {
        self.threads("ibtun-queue")
    }

    /// The directories of its daemon's threads with this name. Others may end while they are read.
    pub fn threads(&self, name: &str) -> String {
        let found = format!("grep -sl {name} /proc/{}/task/*/comm || true", self.pid());
        self.lab.sh.run(&format!("dirname $({found})"))
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.status()["log_file"].as_str().unwrap()).unwrap()
    }

    /// How many netlink requests its daemon makes during `work`.
    pub fn netlink_requests(&self, work: impl FnOnce()) -> usize {
        let (sh, [calls, said]) = (&self.lab.sh, ["calls", "said"].map(|it| self.lab.file(it)));
        let trace = format!("strace -f -e trace=sendto -o {calls} -p {}", self.pid());
        let tracer = sh.run(&format!("timeout 600 {trace} >{said} 2>&1 & echo $!"));
        sh.insist(&format!("grep attached {said}"));
        work();
        sh.run(&format!("kill {tracer}"));
        until("strace to end", || !sh.is_running(tracer.trim().parse().unwrap()));
        std::fs::read_to_string(calls).unwrap().matches("sa_family=AF_NETLINK").count()
    }

    pub fn address(&self) -> IpAddr {
        [10, 9, 0, self.n].into()
    }

    pub fn endpoint(&self) -> SocketAddr {
        let status = self.status();
        let port = status["port"].as_u64().unwrap().try_into().unwrap();
        SocketAddr::new(status["local"].as_str().unwrap().parse().unwrap(), port)
    }

    /// Makes `other` its neighbour, for IPv4 and IPv6.
    pub fn list(&self, other: &Node<'_>) {
        let (n, endpoint) = (other.n, quote(&other.endpoint().to_string()));
        for address in [format!("10.9.0.{n}"), format!("fd09::{n}")] {
            self.ibtun(&format!("neigh add {address} lladdr {endpoint} dev ibt0"));
        }
    }

    /// What `peer show` says about link `n`.
    pub fn peer(&self, n: u8) -> Value {
        let peers = self.json("-s -d peer show dev ibt0");
        let is_it = |peer: &&Value| peer["endpoint"] == format!("198.51.100.{n}:4755");
        peers.as_array().unwrap().iter().find(is_it).unwrap().clone()
    }

    #[track_caller]
    pub fn awaits_error(&self, n: u8, codes: &[&str]) -> Value {
        eventually(|| {
            let peer = self.peer(n);
            let found = codes.iter().any(|code| peer["last_error"]["code"] == *code);
            if found { Ok(peer) } else { Err(format!("{codes:?} in {peer}")) }
        })
    }

    /// Sends one ping, which must be answered.
    #[track_caller]
    pub fn pings(&self, other: &Node<'_>) {
        self.run(&format!("ping -c 1 -W 30 {}", other.address()));
    }

    /// Pings until one is answered.
    #[track_caller]
    pub fn reaches(&self, other: &Node<'_>) {
        self.reaches_address(&other.address().to_string());
    }

    /// The same for any address. An ICMP error would end one long ping.
    #[track_caller]
    pub fn reaches_address(&self, address: &str) {
        self.lab.sh.insist(&self.inside(&format!("ping -n -c 1 -i 0.1 -w 5 {address}")));
    }

    /// Runs a command that may fail, and returns what it printed.
    pub fn tries(&self, command: &str) -> String {
        self.lab.sh.attempt(&self.inside(command)).1
    }

    /// Its daemon's resident memory, in KiB.
    pub fn memory(&self) -> u64 {
        super::resident(self.pid())
    }

    /// Runs an iperf3 client here against a server at `to`, and returns its report.
    pub fn iperf(&self, to: &Node<'_>, options: &str) -> Value {
        to.spawn("iperf3 --server --one-off");
        to.awaits_listener(5201);
        // It ends once its socket has taken the bytes, and then the server may not have read any.
        let is_counted = options.split(' ').any(|word| ["-n", "--bytes"].contains(&word));
        let window = if is_counted { "--window 128K" } else { "" };
        let report = self.lab.sh.json(&self.inside(&format!("iperf3 --json {options} {window}")));
        assert!(report["end"]["sum_received"]["bytes"].as_u64() > Some(0), "{options}: {report}");
        until("iperf3 to end", || to.run("ss -Hltn sport = :5201").is_empty());
        report
    }

    pub fn awaits_listener(&self, port: u16) {
        until("a listener", || !self.run(&format!("ss -Hltn sport = :{port}")).is_empty());
    }

    /// Opens sockets in its namespace.
    pub fn within<T: Send>(&self, open: impl FnOnce() -> io::Result<T> + Send) -> T {
        Namespace::open(&self.ns).unwrap().within(open).unwrap()
    }

    pub fn control_socket(&self) -> PathBuf {
        PathBuf::from(self.status()["log_file"].as_str().unwrap()).with_extension("sock")
    }

    /// A way to ask its daemon that is quicker than a command.
    pub fn hotline(&self) -> impl Fn(&Request) -> Value + use<> {
        let path = self.control_socket();
        move |request| {
            let mut socket = UnixStream::connect(&path).unwrap();
            socket.write_all(format!("{}\n", serde_json::json!(request)).as_bytes()).unwrap();
            let answer: Value = serde_json::from_str(&io::read_to_string(socket).unwrap()).unwrap();
            answer.get("Ok").unwrap_or_else(|| panic!("{request:?}: {answer}")).clone()
        }
    }

    pub fn kill(&self, signal: &str) {
        let pid = self.frozen.take().unwrap_or_else(|| self.pid());
        self.lab.sh.run(&format!("kill -{signal} {pid}"));
        until("the daemon to end", || !self.lab.sh.is_running(pid));
    }

    pub fn freeze(&self) {
        let pid = self.pid();
        self.frozen.set(Some(pid));
        // `kill` returns before the signal has stopped anything, so a worker could still take packets.
        self.lab.sh.run(&format!("kill -STOP {pid}"));
        self.lab
            .sh
            .insist(&format!("! grep -sE '\\(ibtun-queue[0-9]+\\) [^T]' /proc/{pid}/task/*/stat"));
    }

    pub fn thaw(&self) {
        if let Some(pid) = self.frozen.take() {
            self.lab.sh.attempt(&format!("kill -CONT {pid}"));
        }
    }

    /// Waits until nothing is in flight, the books balance and the pools are full.
    #[track_caller]
    pub fn comes_to_rest(&self) -> Value {
        eventually(|| {
            let status = self.status();
            let count = |group: &str, name: &str| status[group][name].as_u64().unwrap();
            let slots = |name| count("tx_slots", name);
            let buffers = |name| count("buffers", name);
            let rests = slots("posted")
                == slots("completed") + slots("failed") + slots("reclaimed")
                && slots("in_flight") + count("connections", "closing") == 0
                && buffers("tx_free") == buffers("tx_total")
                && buffers("rx_posted") + status["buffers"]["rx_spare"].as_u64().unwrap_or(0)
                    == buffers("rx_total")
                && buffers("waiting_bytes") == 0;
            if rests { Ok(status) } else { Err(format!("link {} to rest: {status:#}", self.n)) }
        })
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        self.thaw();
    }
}
