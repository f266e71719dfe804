//! Config files, and changing a link that runs.

use crate::lab::{Lab, Node, fabric, until};
use crate::mission::teardown::Stream;

/// A file for link 1, whose tables a fleet could share.
fn file(site: &Node<'_>, settings: &str, neighbours: &[u8], routes: &str) -> String {
    let line = |n| format!("'10.9.0.{n}' = '198.51.100.{n}'\n");
    site.lab.write("ibt0.toml", &format!(
        "\u{feff}local = '198.51.100.1'\r\nfabric = '{}'\r\nnetns = '{}'\r\naddress = '10.9.0.1/24'\r\n\
         {settings}\n[neigh]\n{}[route]\n{routes}",
        fabric(),
        site.ns,
        neighbours.iter().map(line).collect::<String>()
    ))
}

#[test]
#[ignore = "needs root"]
fn a_reload_applies_the_difference_and_a_bad_file_changes_nothing() {
    let lab = Lab::new();
    let (a, b, c) = (lab.site(1), lab.link(2, ""), lab.link(3, ""));
    let path = file(&a, "", &[1, 2], "'10.20.0.0/16' = '10.9.0.2'");
    assert_eq!(
        lab.sh.run(&format!(
            "ibtun config check {path}; {} ibtun link add ibt0 config {path} up",
            lab.under
        )),
        ""
    );
    b.list(&a);
    c.list(&a);
    let stream = Stream::start(&a, &b);
    let routes = || a.run("ip route show proto static | cut -d' ' -f1-3");
    assert_eq!(routes(), "10.20.0.0/16 via 10.9.0.2\n");

    file(&a, "mtu = 9000", &[1, 2, 3], "default = '10.9.0.3'");
    a.ibtun("link reload ibt0");
    a.pings(&c);
    assert_eq!((routes(), &a.status()["mtu"]), ("default via 10.9.0.3\n".into(), &9000.into()));

    let (before, reload) =
        (a.ibtun("link showconf ibt0"), format!("ibtun -n {} link reload ibt0", a.ns));
    for (settings, status, words) in [
        ("mtu = 1500\ntso = 1", 1, "ibt0.toml:6: \"tso\" is not a key; did you mean `tos`?"),
        ("mtu = 1500\nrxring = 8", 2, "link runs; run `ibtun link restart ibt0`, which reads"),
        ("mtu = 1500\nkey-file = 'absent'", 1, "absent\": No such file"),
    ] {
        file(&a, settings, &[], "");
        lab.sh.fails(&reload, status, &[words]);
        assert_eq!(a.ibtun("link showconf ibt0"), before);
    }

    // This fails only after the MTU has changed.
    a.run("sysctl -qw net.ipv6.conf.ibt0.disable_ipv6=1");
    let set =
        format!("ibtun -n {} link set ibt0 mtu 1500 address 10.9.0.1/24 address fd09::1/64", a.ns);
    lab.sh.fails(&set, 2, &["IPv6 is off"]);
    assert_eq!((a.ibtun("link showconf ibt0"), &a.status()["mtu"]), (before, &9000.into()));

    file(&a, "", &[2], "");
    lab.sh.run(&format!("kill -HUP {}", a.pid()));
    until("the reload", || a.status()["mtu"] == 65520);
    assert_eq!((routes(), a.count("tables", "peers")), (String::new(), 1));
    assert_eq!(a.peer(2)["reconnects"], 0);
    stream.end();
}

#[test]
#[ignore = "needs root"]
fn a_file_wins_over_saved_state_and_its_routes_outlast_going_down() {
    let lab = Lab::new();
    let a = lab.site(1);
    let path = file(&a, "tos = 4", &[2], "'10.20.0.0/16' = 'fe80::2'\n'fd20::/64' = 'fe80::2'");
    lab.sh.run(&format!("{} ibtun link add ibt0 config {path}", lab.under));
    for _ in 0..2 {
        a.run("ip link set ibt0 down; ip link set ibt0 up");
        until("the routes", || a.run("ip route; ip -6 route").matches("fe80::2").count() == 2);
    }
    a.run("ibtun link set ibt0 tos 8; ibtun neigh add 10.9.0.3 lladdr 198.51.100.3 dev ibt0");
    a.kill("KILL");
    a.take_over();
    assert_eq!((&a.status()["settings"]["tos"], a.count("tables", "neighbours")), (&4.into(), 1));
}

#[test]
#[ignore = "needs root"]
fn showconf_makes_the_same_link_again() {
    let lab = Lab::new();
    let a = lab
        .link(1, "mtu 9000 offload off cpus 0 discover on allow 198.51.100.7 seed 198.51.100.7:9");
    a.ibtun("neigh add fd09::2 lladdr 198.51.100.2:9 dev ibt0");
    let view = || (a.status()["settings"].take(), a.ibtun("neigh"));
    let before = view();
    for (option, has_defaults) in [("", true), ("-br", false)] {
        let shown = a.ibtun(&format!("{option} link showconf ibt0"));
        assert_eq!(shown.contains("busy-poll"), has_defaults, "{shown}");
        a.ibtun("link del ibt0");
        let path = lab.write("shown", &shown);
        lab.sh.run(&format!("{} ibtun link add ibt0 config {path}", lab.under));
        assert_eq!(view(), before);
    }
    let workers = format!(
        "grep -l queue /proc/{}/task/*/comm | sed s/comm/status/ | xargs grep -h Cpus_allowed_list",
        a.pid()
    );
    until("the workers", || lab.sh.attempt(&workers).1 == "Cpus_allowed_list:\t0\n".repeat(2));
}

#[test]
#[ignore = "needs root"]
fn a_restart_changes_what_cannot_change_live_and_can_be_taken_back() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    let (stream, pid) = (Stream::start(&a, &b), a.pid());
    let set = format!("ibtun -n {} link set ibt0 txring 16", a.ns);
    lab.sh.fails(&set, 2, &["cannot change", "`ibtun link restart ibt0 txring 16`"]);
    a.ibtun("link restart ibt0 queues 3 txring 16");
    assert_eq!((&a.status()["settings"]["queues"], a.pid()), (&3.into(), pid));
    let restart = |words| format!("ibtun -n {} link restart ibt0 {words}", a.ns);
    lab.sh.fails(&restart("local 2001:db8::1"), 2, &["does not suit"]);
    lab.sh.fails(&restart("local 198.51.100.77"), 2, &["not an address"]);
    lab.sh.fails(&restart("cpus 1023"), 1, &["may use none of them"]);
    lab.sh.fails(&restart("address 10.9.0.2/24"), 1, &["the neighbour 10.9.0.2 would not fit"]);
    stream.flows();
    let _other = lab.link(3, "");
    lab.sh.fails(&restart("local 198.51.100.3"), 2, &["has no carrier", "is in use"]);
    lab.sh.run(&restart("local 198.51.100.1"));
    stream.end();
}

#[test]
#[ignore = "needs root"]
fn a_change_of_address_that_fails_leaves_the_routes_that_others_have_added() {
    let lab = Lab::new();
    let a = lab.site(1);
    let path = file(&a, "", &[], "");
    lab.sh.run(&format!("{} ibtun link add ibt0 config {path} up", lab.under));
    a.run("sysctl -qw net.ipv6.conf.ibt0.disable_ipv6=1; ip route add 10.20.0.0/16 via 10.9.0.2");
    let before = a.run("ip route");
    lab.sh.run(&format!("sed -i s,10.9.0.1/24,fd09::1/64, {path}"));
    for words in ["set ibt0 address fd09::1/64", "reload ibt0", "restart ibt0"] {
        lab.sh.fails(&format!("ibtun -n {} link {words}", a.ns), 2, &["IPv6 is off"]);
        assert_eq!(a.run("ip route"), before, "{words}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_most_addresses_and_neighbours_are_checked_without_comparing_each_pair() {
    let lab = Lab::new();
    let addresses = (0..8192).map(|n| format!("'10.{}.{}.1/24'", n / 256, n % 256));
    let row = |n: u32| {
        let [.., high, low] = n.to_be_bytes();
        format!("'10.{}.{low}.{}' = '198.18.0.1'\n", high % 32, high / 32 + 2)
    };
    let text = format!(
        "fabric = 'tcp'\nlocal = '192.0.2.1'\naddress = [{}]\n[neigh]\n{}",
        addresses.collect::<Vec<_>>().join(","),
        (0..65536).map(row).collect::<String>()
    );
    // The limit is on CPU time, and is some fifty times what the check needs.
    lab.sh.run(&format!("prlimit --cpu=15 ibtun config check {}", lab.write("a.toml", &text)));
}
