//! A start that fails says why in one line, and leaves nothing behind.

use crate::lab::{Lab, Node};

/// Runs a command that must fail, and checks that the machine is as before.
#[track_caller]
pub fn fails_cleanly(site: &Node<'_>, command: &str, status: i32, phrases: &[&str]) {
    let census = || {
        site.lab.sh.run(&format!(
            "ip -n {0} -o link | cut -d: -f2; ls \"$IBTUN_RUNTIME_DIR\" 2>/dev/null || true
             grep -laP 'daemon\\x00.*{0}' /proc/[0-9]*/cmdline 2>/dev/null || true",
            site.ns
        ))
    };
    let before = census();
    site.lab.sh.fails(command, status, phrases);
    assert_eq!(census(), before);
}

#[test]
#[ignore = "needs root"]
fn an_address_that_this_host_lacks() {
    let lab = Lab::new();
    let site = lab.site(1);
    let phrases = ["198.51.100.77 is not an address of this host", "ip address"];
    fails_cleanly(&site, &site.add("local 198.51.100.77"), 2, &phrases);
    fails_cleanly(&site, &site.add("local 198.51.100.255"), 2, &["not an address of this host"]);
    fails_cleanly(&site, &site.add("local 198.51.100"), 1, &["\"198.51.100\" is not valid"]);
    fails_cleanly(&site, &site.add("netns nowhere"), 1, &["\"nowhere\"", "ip netns list"]);
    fails_cleanly(&site, &site.add("netns /dev/null"), 1, &["not a network namespace"]);
}

#[test]
#[ignore = "needs root"]
#[cfg(feature = "verbs")]
fn an_address_with_no_rdma_device() {
    let lab = Lab::new();
    let site = lab.site(1);
    let phrases = ["no RDMA device", "rdma link add", "fabric tcp"];
    fails_cleanly(&site, &site.add("fabric verbs local 127.0.0.1"), 2, &phrases);
    if crate::lab::fabric() == "verbs" {
        lab.sh.run(&format!("rdma link delete {}", lab.wire));
    }
    fails_cleanly(&site, &site.add("fabric verbs"), 2, &phrases);
}

#[test]
#[ignore = "needs root"]
fn a_port_or_a_name_that_is_taken() {
    let lab = Lab::new();
    let (running, site) = (lab.link(1, ""), lab.site(2));
    let phrases = ["198.51.100.1:4755 is in use", "another `port`"];
    fails_cleanly(&site, &site.add("local 198.51.100.1"), 2, &phrases);
    fails_cleanly(&running, &running.add("port 9"), 2, &["ibt0 exists", "link del ibt0"]);
    site.run("ip tuntap add ibt0 mode tun multi_queue");
    fails_cleanly(&site, &site.add(""), 2, &["another device is named ibt0", "another name"]);
    assert_eq!(running.endpoint().port(), 4755);
}

#[test]
#[ignore = "needs root"]
fn missing_privileges() {
    let lab = Lab::new();
    let site = lab.site(1);
    // A copy, as the checkout may be in a directory that only root can enter.
    let program = lab.file("ibtun");
    lab.sh.run(&format!("mkdir $IBTUN_RUNTIME_DIR; install \"$(command -v ibtun)\" {program}"));
    let nobody =
        |words| site.inside(&format!("setpriv --reuid 65534 --clear-groups {program} {words}"));
    fails_cleanly(
        &site,
        &nobody("link add ibt0 local 127.0.0.1"),
        2,
        &["no permission", "as root"],
    );

    site.start("");
    assert!(lab.sh.run(&nobody("link show")).contains("local 198.51.100.1"));
    for words in ["link set ibt0 up", "link del ibt0", "neigh add ::2 lladdr 198.51.100.2 dev ibt0"]
    {
        fails_cleanly(&site, &nobody(words), 2, &["no permission", "as root"]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_failure_in_the_last_steps() {
    let lab = Lab::new();
    let site = lab.site(1);
    site.run("sysctl -qw net.ipv6.conf.default.disable_ipv6=1");
    fails_cleanly(&site, &site.add(""), 2, &["fd09::1/64", "IPv6 is off"]);
    let no_directory = format!("IBTUN_RUNTIME_DIR=/dev/null/x {}", site.add(""));
    fails_cleanly(&site, &no_directory, 2, &["cannot create \"/dev/null/x\""]);
}

#[test]
#[ignore = "needs root"]
fn an_address_inside_the_link_that_is_given_for_one_underneath_gets_a_hint() {
    let lab = Lab::new();
    let a = lab.site(1);
    let inside = "10.9.0.2 is inside this link; give the peer's `local` address";
    let seed = format!("ibtun: warning: the seed {inside}\n");
    let file =
        lab.write("a.toml", "local = '10.8.0.1'\naddress = '10.9.0.1/24'\nseed = '10.9.0.2'");
    assert_eq!(a.ibtun(&format!("config check {file}")), seed);

    a.run("ip address add 10.8.0.1/32 dev lo");
    let said = a.ibtun("link add ibt0 fabric tcp local 10.8.0.1 address 10.8.0.1/24");
    assert!(
        said.starts_with("ibtun: warning: 10.8.0.1 is both `local` and an `address`"),
        "{said}"
    );
    assert_eq!(a.ibtun("link set ibt0 address 10.9.0.1/24 seed 10.9.0.2 up"), seed);
    a.ibtun("link wait ibt0 timeout 60");
    lab.sh.fails(&format!("ibtun -n {} peer ping 10.9.0.2 dev ibt0", a.ns), 2, &[inside]);
}
