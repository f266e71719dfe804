//! One encrypted stream against a plain one, and against the encrypted tunnels that a user could pick
//! instead. All share one underlay, and each tunnel has the MTU at which it is fastest.
//!
//! Natively those are the tunnels in userspace. Where there is Soft-RoCE, which is mostly in a guest,
//! it is the kernel's WireGuard.

use crate::lab::{Lab, PATIENT, fabric, introduce};
use crate::load::{Job, Path, Place, rounds};
use crate::report::Spread;

const MTUS: [u32; 5] = [1420, 4000, 8900, 24000, 60000];
/// WireGuard in userspace, each with the words that keep it in the foreground.
const WIREGUARDS: [(&str, &str); 3] = [
    ("wireguard-go", "wireguard-go -f"),
    ("gotatun", "gotatun -f --disable-drop-privileges"),
    ("boringtun", "boringtun-cli -f --disable-drop-privileges"),
];

/// Two hosts, whose underlay addresses are 198.18.0.1 and 2. Tunnel `n` has 198.18.`n`.1 and 2.
struct Hosts<'a> {
    lab: &'a Lab,
    ends: [Place<'a>; 2],
}

impl<'a> Hosts<'a> {
    fn path(&self, n: usize) -> Path<'a> {
        Path { ends: self.ends.clone(), address: format!("198.18.{n}.2") }
    }

    /// Does something on each, given its own number and the other's.
    fn on_both<'s, T>(&'s self, work: impl Fn(&'s Place<'a>, usize, usize) -> T) -> [T; 2] {
        [(1, 2), (2, 1)].map(|(own, other)| work(&self.ends[own - 1], own, other))
    }

    fn key(&self) -> String {
        self.lab.write("key", "a secret that is long enough")
    }

    fn ibtun(&self, n: usize, encrypt: &str) {
        let key = self.key();
        self.on_both(|end, own, other| {
            end.run(&format!(
                "ibtun link add ibt{n} fabric tcp local 198.18.0.{own} port 476{n} key-file {key} \
                     encrypt {encrypt} address 198.18.{n}.{own}/30 up
                 ibtun neigh add 198.18.{n}.{other} lladdr 198.18.0.{other} dev ibt{n}"
            ))
        });
    }

    fn openvpn(&self, n: usize, mtu: u32) -> [Job<'_>; 2] {
        let file = self.lab.file("openvpn.pem");
        let fingerprint = self.lab.sh.run(&format!(
            "openssl req -x509 -newkey ed25519 -nodes -subj /CN=bench -keyout {file} -out {file} 2>/dev/null
             openssl x509 -in {file} -noout -fingerprint -sha256 | cut -d= -f2"
        ));
        self.on_both(|end, own, other| {
            let role = ["--tls-client", "--tls-server --dh none"][own - 1];
            let command = format!(
                "openvpn --dev tun {role} --cert {file} --key {file} --peer-fingerprint {} \
                 --data-ciphers AES-256-GCM --disable-dco --fast-io --tun-mtu {mtu} --mssfix 0 \
                 --sndbuf 4194304 --rcvbuf 4194304 --remote 198.18.0.{other} \
                 --ifconfig 198.18.{n}.{own} 198.18.{n}.{other}",
                fingerprint.trim()
            );
            end.spawn(&command, 7200)
        })
    }

    fn wireguard(&self, program: &str, n: usize, mtu: u32) -> [Job<'_>; 2] {
        let daemons =
            self.on_both(|end, own, _| end.spawn(&format!("{program} {}", device(n, own)), 7200));
        self.configure_wireguard(n, mtu);
        daemons
    }

    fn kernel_wireguard(&self, n: usize, mtu: u32) {
        self.on_both(|end, own, _| {
            let device = device(n, own);
            end.run(&format!("ip link del {device} || true; ip link add {device} type wireguard"))
        });
        self.configure_wireguard(n, mtu);
    }

    fn configure_wireguard(&self, n: usize, mtu: u32) {
        let key = |own| self.lab.file(&format!("wireguard{own}"));
        self.on_both(|end, own, _| end.run(&format!("umask 077; wg genkey >{}", key(own))));
        self.on_both(|end, own, other| {
            let device = device(n, own);
            end.sh.insist(&end.line(&format!(
                "wg set {device} private-key {} listen-port 5182{n} peer $(wg pubkey <{}) \
                 endpoint 198.18.0.{other}:5182{n} allowed-ips 198.18.{n}.{other}",
                key(own),
                key(other)
            )));
            end.run(&format!(
                "ip address add 198.18.{n}.{own}/30 dev {device}; ip link set {device} mtu {mtu} up"
            ))
        });
    }
}

/// A daemon's socket is named after its device, in a directory that the whole machine shares.
fn device(n: usize, own: usize) -> String {
    format!("wg{}x{n}{own}", std::process::id())
}

/// Starts a tunnel at the MTU that gives it the fastest stream.
fn at_its_best<T>(name: &str, path: &Path<'_>, start: impl Fn(u32) -> T) -> T {
    let start = |mtu| (start(mtu), path.await_ping()).0;
    let rates = MTUS.map(|mtu| {
        let (_tunnel, client) = (start(mtu), &path.ends[0]);
        // Some take an MTU that their buffers are too small for.
        let ping = client.line(&format!("ping -c 1 -w 2 -s {} {}", mtu - 28, path.address));
        if client.sh.attempt(&ping).0 == 0 { path.stream("").value } else { 0.0 }
    });
    let (mtu, _) = MTUS.into_iter().zip(rates).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    println!("{name}: {rates:.2?} Gb/s at mtu {MTUS:?}");
    start(mtu)
}

/// On tcp, `only` names the `WireGuard` programs to compare with. Without any name, all of them are used.
pub fn run(only: &[&str]) {
    let lab = Lab::new();
    let sites = [lab.site(1), lab.site(2)];
    let ends = sites.each_ref().map(|site| Place { sh: &lab.sh, enter: site.inside("") });
    let hosts = Hosts { lab: &lab, ends };
    hosts.ends[0].run(&format!("ip link add wire type veth peer name wire netns {}", sites[1].ns));
    hosts.on_both(|end, own, _| {
        end.run(&format!("ip address add 198.18.0.{own}/30 dev wire; ip link set wire mtu 9000 up"))
    });

    hosts.ibtun(1, "on");
    hosts.ibtun(2, "off");
    let mut tunnels = vec![("encrypted", hosts.path(1)), ("plain", hosts.path(2))];
    if fabric() == "verbs" {
        at_its_best("wireguard", &hosts.path(3), |mtu| hosts.kernel_wireguard(3, mtu));
        tunnels.push(("wireguard", hosts.path(3)));
        let key = format!("key-file {}", hosts.key());
        for (name, numbers, encrypt) in
            [("encrypted on verbs", [3, 4], "on"), ("plain on verbs", [5, 6], "off")]
        {
            let pair = numbers.map(|n| lab.link(n, &format!("{key} encrypt {encrypt} {PATIENT}")));
            introduce(&pair.each_ref());
            let ends = pair.each_ref().map(|it| Place { sh: &lab.sh, enter: it.inside("") });
            tunnels.push((name, Path { ends, address: pair[1].address().to_string() }));
        }
        return race(&tunnels);
    }
    let mut daemons = vec![at_its_best("openvpn", &hosts.path(3), |mtu| hosts.openvpn(3, mtu))];
    tunnels.push(("openvpn", hosts.path(3)));
    assert!(only.iter().all(|name| WIREGUARDS.iter().any(|it| it.0 == *name)), "unknown: {only:?}");
    let chosen = WIREGUARDS.into_iter().filter(|(name, _)| only.is_empty() || only.contains(name));
    for (n, (name, program)) in (4..).zip(chosen) {
        daemons.push(at_its_best(name, &hosts.path(n), |mtu| hosts.wireguard(program, n, mtu)));
        tunnels.push((name, hosts.path(n)));
    }
    race(&tunnels);
}

/// Prints the rate of each, and that of each encrypted link divided by it in the same round.
fn race(tunnels: &[(&str, Path<'_>)]) {
    let mut rows: Vec<_> = tunnels.iter().map(|(name, path)| (name, path, Vec::new())).collect();
    for (_, path, _) in &rows {
        path.await_ping();
    }
    for _ in 0..rounds() {
        for (_, path, rates) in &mut rows {
            rates.push(path.stream("").value);
        }
        rows.reverse();
    }
    for (name, _, theirs) in &rows {
        println!("{name}: {} Gb/s", Spread::of(theirs.iter().copied()).unwrap());
        for (link, _, ours) in rows.iter().filter(|it| it.0.starts_with("enc") && it.0 != *name) {
            let ratios = ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs);
            println!("    {link} / that: {}", Spread::of(ratios).unwrap());
        }
    }
}
