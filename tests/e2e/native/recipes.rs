//! The manual's recipes, with unmodified programs.

use crate::lab::{Lab, Node, Switch, fabric, quote, until};
use crate::manual;
use crate::native::adopt::as_nobody;

/// The guides that contain the recipes.
const GUIDES: &str = concat!(
    include_str!("../../../docs/containers.md"),
    include_str!("../../../docs/ethernet.md"),
    include_str!("../../../docs/networking.md"),
    include_str!("../../../docs/systemd.md"),
);

/// The block that has these words, for host `n` of a lab.
pub fn recipe(words: &str, n: u8) -> String {
    let block = manual::block(GUIDES, words);
    let own = [
        ("192.0.2.1", "198.51.100.", ""),
        ("10.9.0.1/", "10.9.0.", "/"),
        ("10.9.1.", "10.9.", "."),
    ];
    let block = own.iter().fold(block.to_owned(), |block, (old, before, after)| {
        block.replace(old, &format!("{before}{n}{after}"))
    });
    block.replace("192.0.2.", "198.51.100.")
}

/// Hosts 1 to `N`, with the link that the recipes begin with.
pub fn hosts<const N: usize>(lab: &Lab) -> [Node<'_>; N] {
    let mut numbers = 1..;
    let hosts = [(); N].map(|()| {
        let host = lab.site(numbers.next().unwrap());
        let add = recipe("link add ibt0 mode", host.n);
        lab.sh.run(&format!("{} {} fabric {} netns {}", lab.under, add.trim(), fabric(), host.ns));
        host
    });
    for host in &hosts {
        until("every member", || host.count("tables", "peers") + 1 == N as u64);
    }
    hosts
}

/// A command that runs `script` on a host, whose `directories` are then the test's own.
pub fn with_own(host: &Node<'_>, directories: &str, script: &str) -> String {
    let root = host.lab.file(&format!("root{}", host.n));
    let mounts =
        format!("for it in {directories}; do mkdir -p {root}$it; mount --bind {root}$it $it; done");
    let script = quote(&format!("{mounts}\n{script}"));
    format!("nsenter --net=/run/netns/{} unshare --mount bash -ec {script}", host.ns)
}

/// Starts the recipe's DHCP server.
pub fn serve_dhcp(host: &Node<'_>) {
    let script = recipe("dnsmasq", host.n);
    let script = format!(
        "dnsmasq() {{ command dnsmasq --conf-file=/dev/null --pid-file= \"$@\"; }}\n{script}"
    );
    host.lab.sh.run(&with_own(host, "/var/lib", &format!("mkdir /var/lib/misc; {script}")));
}

#[test]
#[ignore = "needs root"]
fn two_dhcp_clients_get_different_leases() {
    let lab = Lab::new();
    let [server, clients @ ..] = hosts::<3>(&lab);
    serve_dhcp(&server);
    // The client's usual script would also write this machine's resolv.conf.
    let hook = lab.write(
        "hook",
        "#!/bin/sh\n[ $reason != BOUND ] || ip address add $new_ip_address/24 dev $interface\n",
    );
    let leases = clients.each_ref().map(|client| {
        let files = lab.file(&client.ns);
        client.run(&format!(
            "chmod +x {hook}; dhclient() {{ command dhclient -sf {hook} -lf {files}.lease -pf {files}.pid \"$@\"; }}
             {}",
            recipe("dhclient", client.n)
        ));
        client.run("ip -4 -br address show ibt0 | grep -oP '10.9.0.1\\d\\d'")
    });
    assert_ne!(leases[0], leases[1]);
    clients[0].reaches_address(leases[1].trim());
}

#[test]
#[ignore = "needs root"]
fn keepalived_moves_a_virtual_mac_address() {
    const MAC: &str = "00:00:5e:00:01:09";
    let lab = Lab::new();
    let all = hosts::<3>(&lab);
    for host in &all {
        host.run(&format!("ip address add {}/24 dev ibt0", host.address()));
    }
    let [first, second, client] = &all;
    for (host, priority) in [(first, "101"), (second, "100")] {
        let files = lab.write(&host.ns, &recipe("vrrp_instance", host.n).replace("101", priority));
        host.run(&recipe("arp_announce", host.n));
        host.spawn(&format!("keepalived -n -l -P -f {files} -p {files}.pid -r {files}.vrrp"));
    }
    for master in [first, second] {
        let entry = format!("{MAC} dev ibt0 dst 198.51.100.{}", master.n);
        until(&entry, || client.ibtun("fdb").contains(&entry));
        lab.sh.insist(&master.inside("ip address | grep 10.9.0.200"));
        client.reaches_address("10.9.0.200");
        let neighbour = client.run("ip neigh show 10.9.0.200");
        assert!(neighbour.contains(MAC), "{neighbour}");
        master.kill("KILL");
    }
}

#[test]
#[ignore = "needs root"]
fn the_firewall_lets_a_link_work_and_satisfies_doctor() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = [1, 2].map(|n| {
        let host = switch.host_at(n, &[format!("198.51.100.{n}/24")]);
        host.run(&format!("nft -f {}", lab.write("rules", &recipe("policy drop", n))));
        host.start_on_ports("local eth1 discover on allow 198.51.100.0/24");
        host
    });
    a.reaches(&b);
    a.iperf(&b, "-c 10.9.0.2 --bytes 1M");
    lab.sh.insist(&a.inside("ibtun doctor"));
    b.ibtun("link del ibt0");
    let said = lab.sh.attempt(&a.inside("ibtun doctor")).1;
    assert!(said.contains("has no peers") && !said.contains("this host's firewall"), "{said}");
}

#[test]
#[ignore = "needs root"]
fn systemd_networkd_makes_a_device_that_an_ordinary_user_adopts() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = [1, 2].map(|n| {
        let host = switch.host_at(n, &[format!("198.51.100.{n}/24")]);
        let write = |name, words| {
            let text = quote(&recipe(words, n).replace("=ibtun", "=nobody"));
            format!("echo {text} >/etc/systemd/network/{name}")
        };
        // It does not wait for udev if it cannot write to /sys.
        let script = format!(
            "{}; {}; mount -t sysfs -o ro sysfs /sys; mount -t tmpfs none /run; mkdir /run/systemd
             mount -t tmpfs none /dev/net; mknod -m 666 /dev/net/tun c 10 200
             setsid timeout 600 /lib/systemd/systemd-networkd &>{} &",
            write("50-ibt0.netdev", "[NetDev]"),
            write("50-ibt0.network", "[Match]"),
            lab.file(&format!("networkd{n}.log"))
        );
        lab.sh.run(&with_own(&host, "/etc/systemd/network", &script));
        let file = lab
            .write(&format!("{n}.toml"), &format!("fabric = 'tcp'\n{}", recipe("adopt = true", n)));
        lab.sh.run(&format!("chmod 644 {file}"));
        lab.sh.insist(&as_nobody(&host, &format!("ibtun link add ibt0 config {file}")));
        host
    });
    a.reaches(&b);
    a.iperf(&b, "-c 10.9.0.2 --bytes 1M");
    let said = lab.sh.insist(&as_nobody(&a, "ibtun doctor; ibtun link"));
    assert!(said.contains("198.51.100.2:4755 answers") && said.contains("mtu 65520"), "{said}");
}

#[test]
#[ignore = "needs root"]
fn ifupdown_brings_a_link_and_its_bridge_up_and_down() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let run = |host: &Node<'_>, command: &str| {
        let n = host.n;
        let file = format!(
            "fabric = 'tcp'\nmode = 'ethernet'\nlocal = 'eth1'\npeer = '198.18.1.{}'",
            3 - n
        );
        let interfaces = recipe("iface vmbr1", n)
            .replace("/etc/ibtun/ibt0.toml", &lab.write(&format!("{n}.toml"), &file))
            // ifupdown has a path of its own.
            .replace(" ibtun link", &format!(" {} link", lab.sh.run("command -v ibtun").trim()));
        // Of this machine's hooks, it gets only that for bridges.
        let script = format!(
            "mount -t sysfs sysfs /sys; mkdir -p /etc/network/if-{{pre-up,up,down,post-down}}.d
             for when in pre-up post-down; do
                 ln -sf /lib/bridge-utils/ifupdown.sh /etc/network/if-$when.d/bridge
             done
             echo {} >/etc/network/interfaces; (exec -a {command} ifup --state-dir /etc/network -a)",
            quote(&interfaces)
        );
        lab.sh.run(&with_own(host, "/etc/network", &script));
    };
    let [a, b] = [1, 2].map(|n| switch.host(n, 1));
    for host in [&a, &b] {
        run(host, "ifup");
    }
    a.reaches(&b);
    a.run("ip link show ibt0 | grep 'master vmbr1'");
    run(&a, "ifdown");
    assert_eq!(a.run("ip -br link | cut -d' ' -f1 | cut -d@ -f1"), "lo\neth1\n");
}
