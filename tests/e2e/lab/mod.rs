//! A network that a test makes for itself: an underlay with no way out, and links on it.

pub mod authority;
mod flows;
mod lease;
mod lossless;
mod node;
mod paced;
mod port_faults;
mod probe;
mod shell;
mod switch;

use std::os::unix::fs::PermissionsExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub use flows::Flows;
pub use lease::Lease;
pub use lossless::Lossless;
pub use node::Node;
pub use paced::Paced;
pub use port_faults::{PortFault, Ports, outlast_faults};
pub use probe::Probe;
pub use shell::{Reach, Shell, eventually, eventually_within, quote, setting, until};
pub use switch::Switch;

/// The other guest's root shell, on a cable of its own.
const OTHER_GUEST: &str = "203.0.113.2:7";

/// Settings for a link that finds its neighbours.
pub const DISCOVER: &str = "discover on allow 198.51.100.0/24";
/// For links that must lose no ping: a handshake between busy guests can take over three seconds.
pub const PATIENT: &str = "peer-timeout 25";

pub fn fabric() -> String {
    std::env::var("IBTUN_TEST_FABRIC").unwrap_or_else(|_| "tcp".into())
}

/// The kernel's driver under the verbs fabric: `rxe` for Soft-RoCE, or `siw` for software iWARP.
/// On siw, a link's listener also takes the TCP port of the same number.
pub fn provider() -> String {
    std::env::var("IBTUN_TEST_PROVIDER").unwrap_or_else(|_| "rxe".into())
}

/// The `receive` setting of every link that does not give its own.
pub fn receive() -> Option<String> {
    std::env::var("IBTUN_TEST_RECEIVE").ok().filter(|form| !form.is_empty())
}

/// An endpoint, as a request for a neighbour has it.
pub fn lladdr(endpoint: &str) -> ibtun::control::Lladdr<ibtun::config::Endpoint> {
    endpoint.parse::<ibtun::config::Endpoint>().unwrap().into()
}

/// A process's resident memory, in KiB.
pub fn resident(pid: u64) -> u64 {
    let counts = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    counts.split("Rss:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

/// Whether this process was started by [`Lab::run_helper`].
pub fn is_helper() -> bool {
    std::env::var_os("IBTUN_TEST_HELPER").is_some()
}

fn require_guest() {
    let is_guest = std::env::var_os("IBTUN_TEST_GUEST").is_some();
    assert!(is_guest, "this test would change the machine; run it with tools/guest");
}

/// One machine's part of the network. Link `n` has the underlay addresses `198.51.100.n` and
/// `2001:db8::n`, and inside the addresses `10.9.0.n` and `fd09::n`.
pub struct Lab {
    pub sh: Shell,
    /// The underlay's device, and the RDMA device on it.
    pub wire: String,
    /// What puts a command on the underlay: its namespace on tcp, and nothing on verbs, as
    /// Soft-RoCE works only in a machine's first namespace.
    pub under: String,
    namespaces: Mutex<Vec<String>>,
    directory: tempfile::TempDir,
}

impl Lab {
    /// An underlay that swallows what is not for this machine.
    pub fn new() -> Self {
        // Not every host has dummy devices, but the guest does.
        let veth = "arp off type veth peer name end mtu 9000; $under ip link set end up";
        Self::on(Reach::Here, if fabric() == "tcp" { veth } else { "type dummy" })
    }

    /// The same, for a test that changes the machine beyond its own namespaces.
    pub fn disposable() -> Self {
        require_guest();
        Self::new()
    }

    /// This guest and the other, with an underlay on the first cable between them.
    pub fn two_guests() -> [Self; 2] {
        Self::two_guests_on("eth0")
    }

    /// The same on the cable at this device.
    pub fn two_guests_on(cable: &str) -> [Self; 2] {
        require_guest();
        let machines = [Reach::Here, Reach::Guest(OTHER_GUEST.parse().unwrap())];
        // Or that device, which has no RDMA device, would answer ARP for the underlay.
        let kind = format!(
            "link {cable} type macvlan; echo 1 >/proc/sys/net/ipv4/conf/{cable}/arp_ignore"
        );
        let labs = machines.map(|machine| Self::on(machine, &kind));
        // A device refuses packets while it is given a qdisc, and Soft-RoCE never recovers from
        // the refusal of a connection message. Changing the qdisc later refuses none.
        for lab in &labs {
            lab.impair("");
        }
        labs
    }

    /// Sets what the cable does to this guest's RDMA packets.
    pub fn impair(&self, netem: &str) {
        self.sh.run(&format!("tc qdisc replace dev {} root netem limit 10000 {netem}", self.wire));
    }

    fn on(reach: Reach, kind: &str) -> Self {
        static LABS: AtomicU32 = AtomicU32::new(0);
        let wire = format!("w{}x{}", std::process::id(), LABS.fetch_add(1, Relaxed));
        let directory = tempfile::tempdir().unwrap();
        let runtime = directory.path().join("run");
        let mut lab = Self {
            sh: Shell::new(reach, &runtime),
            wire: wire.clone(),
            under: String::new(),
            namespaces: Mutex::default(),
            directory,
        };
        if fabric() == "tcp" {
            lab.under = format!("nsenter --net=/run/netns/{}", lab.namespace("under"));
        }
        lab.sh.run(&format!(
            "under={}; mkdir -p {}; chmod 755 \"$_\"; $under ip link add {wire} mtu 9000 up {kind}",
            quote(&lab.under),
            quote(runtime.parent().unwrap().to_str().unwrap()),
        ));
        if fabric() == "verbs" {
            lab.add_rdma_device();
        }
        lab
    }

    /// Runs the current test again, as a helper on the underlay. It needs a process of its own,
    /// because an RDMA device cannot be deleted while a process that has used it lives.
    pub fn run_helper(&self) {
        let (program, test) = (std::env::current_exe().unwrap(), std::thread::current());
        let (program, test) = (quote(program.to_str().unwrap()), test.name().unwrap());
        let command =
            format!("IBTUN_TEST_HELPER=1 {} {program} --ignored --exact {test}", self.under);
        assert!(self.sh.run(&command).contains("1 passed"));
    }

    /// A path for a file of the test's own.
    pub fn file(&self, name: &str) -> String {
        self.directory.path().join(name).to_str().unwrap().into()
    }

    /// Writes a file that only root can read, and gives its path.
    pub fn write(&self, name: &str, text: &str) -> String {
        let path = self.file(name);
        std::fs::write(&path, text).unwrap();
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600)).unwrap();
        path
    }

    pub fn add_rdma_device(&self) {
        self.sh.run(&format!("rdma link add {0} type {1} netdev {0}", self.wire, provider()));
    }

    /// Makes the RDMA device of a port anew if Soft-RoCE has jammed, and says whether it had.
    ///
    /// A connection message may be refused just after a port has lost carrier or its address. The
    /// kernel's own QP for those messages then stays in error.
    pub fn mend_rdma_device(&self, port: &str) -> bool {
        let queue_pairs = self.sh.run(&format!("rdma resource show qp link {port}/1"));
        let is_jammed = queue_pairs.contains("type GSI state ERR");
        if is_jammed {
            self.sh.run(&format!(
                "timeout 150 rdma link delete {port}; rdma link add {port} type rxe netdev {port}"
            ));
        }
        is_jammed
    }

    pub fn namespace(&self, suffix: impl std::fmt::Display) -> String {
        let name = format!("{}-{suffix}", self.wire);
        // Router solicitations would open connections that a test has not asked for.
        self.sh.run(&format!(
            "ip netns add {name}; nsenter --net=/run/netns/{name} bash -ec \
             'ip link set lo up; echo 0 >/proc/sys/net/ipv6/conf/default/router_solicitations'"
        ));
        self.namespaces.lock().unwrap().push(name.clone());
        name
    }

    /// The place for link `n`: its underlay addresses and its namespace.
    pub fn site(&self, n: u8) -> Node<'_> {
        let Self { wire, under, .. } = self;
        self.sh.run(&format!(
            "{under} ip address add 198.51.100.{n}/24 dev {wire}
             {under} ip address add 2001:db8::{n}/64 dev {wire} nodad"
        ));
        Node::new(self, n, self.namespace(n))
    }

    /// Link `n`, up and without neighbours.
    pub fn link(&self, n: u8, settings: &str) -> Node<'_> {
        let node = self.site(n);
        node.start(&format!("{settings} up"));
        node
    }

    /// Links 1 to `N`, which have found each other.
    pub fn lan<const N: usize>(&self, settings: [&str; N]) -> [Node<'_>; N] {
        let mut numbers = 1..;
        let link = |it| self.link(numbers.next().unwrap(), &format!("{DISCOVER} {it}"));
        let nodes = settings.map(link);
        for node in &nodes {
            until("every member", || node.count("tables", "peers") + 1 == N as u64);
        }
        nodes
    }

    /// Links 1 to `N`, each the neighbour of all others.
    pub fn mesh<const N: usize>(&self, settings: [&str; N]) -> [Node<'_>; N] {
        let mut numbers = 1..;
        let nodes = settings.map(|settings| self.link(numbers.next().unwrap(), settings));
        introduce(&nodes.each_ref());
        nodes
    }
}

/// Makes each link the neighbour of all others.
pub fn introduce(nodes: &[&Node<'_>]) {
    for node in nodes {
        nodes.iter().filter(|other| other.n != node.n).for_each(|other| node.list(other));
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs =
                self.sh.attempt("tail -n 30 \"$IBTUN_RUNTIME_DIR\"/{,../}*.log 2>/dev/null").1;
            eprintln!("{logs}");
        }
        // Each process in these namespaces, and each daemon of a link in them, is this test's.
        let namespaces = self.namespaces.lock().unwrap().join(" ");
        let rest = format!("rdma link delete {0}; ip link del {0}", self.wire);
        self.sh.attempt(&format!(
            "set +e; for ns in {namespaces}; do ip netns pids $ns | xargs -r kill -KILL; done
             for ns in {namespaces}; do ibtun -n $ns link del ibt0; ip netns del $ns; done
             {}",
            if fabric() == "verbs" { &rest } else { "" }
        ));
    }
}
