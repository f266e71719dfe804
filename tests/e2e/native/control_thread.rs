//! The control thread waits for nothing, and a small change costs little however large the tables.

use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddr};

use ibtun::api::Request;

use crate::lab::{Lab, Lease, Node, Probe, introduce, lladdr, until};

/// Starts link 1 from a file with these settings and tables.
fn from_file<'a>(lab: &'a Lab, rest: &str) -> (Node<'a>, String) {
    let a = lab.site(1);
    let path = a.config_file(rest);
    lab.sh.run(&format!("{} ibtun link add ibt0 config {path} up", lab.under));
    (a, path)
}

#[test]
#[ignore = "needs root"]
fn a_file_that_hangs_holds_up_only_its_reload_which_says_so() {
    let lab = Lab::new();
    let ((a, path), b) = (from_file(&lab, ""), lab.link(2, ""));
    a.config_file("tos = 8\n[neigh]\n'10.9.0.2' = '198.51.100.2'");
    let lease = Lease::take(&path);
    lab.sh.run(&format!("kill -HUP {}", a.pid()));

    introduce(&[&a, &b]);
    b.pings(&a);
    a.ibtun("link set ibt0 tos 4");
    let reload = format!("ibtun -n {} link reload ibt0", a.ns);
    for command in [format!("{reload} config {path}"), reload] {
        lab.sh.fails(&command, 2, &["still waiting to read", "ibt0.toml", "nothing was changed"]);
    }
    until("the log", || a.log().matches("still waiting to read").count() == 2);
    assert_eq!(a.status()["settings"]["tos"], 4);
    drop(lease);
    until("the reload", || a.status()["settings"]["tos"] == 8);

    let lease = Lease::take(&path);
    lab.sh.run(&format!("kill -HUP {}", a.pid()));
    lease.awaits_reader();
    a.kill("TERM");
    assert!(lease.is_held());
}

#[test]
#[ignore = "needs root"]
fn a_log_that_nobody_reads_holds_up_nothing() {
    let lab = Lab::new();
    let (a, b, pipe) = (lab.site(1), lab.link(2, ""), lab.file("pipe"));
    // The daemon has the pipe open for reading too, and it is full.
    lab.sh.run(&format!(
        "mkfifo {pipe}; exec 3<>{pipe}; dd if=/dev/zero of={pipe} oflag=nonblock 2>/dev/null || true
         setsid {} ibtun daemon {} >/dev/null 2>&3 &",
        lab.under,
        a.arguments("log debug")
    ));
    until("the link", || a.ibtun("link").contains("pid"));
    introduce(&[&a, &b]);
    a.pings(&b);
    a.kill("TERM");
}

#[test]
#[ignore = "needs root"]
fn among_a_hundred_thousand_routes_only_those_that_differ_are_applied() {
    let routes = |first: u32| {
        (first..first + 100_000).fold(String::from("[route]\n"), |mut table, n| {
            writeln!(table, "'{}' = '10.9.0.2'", Ipv4Addr::from(0x0b00_0000 + n)).unwrap();
            table
        })
    };
    let lab = Lab::new();
    let (a, _) = from_file(&lab, &routes(0));
    let ends = || a.run("ip route show proto static | sed -n '1p;$p' | cut -d' ' -f1 | xargs");
    assert_eq!(ends(), "11.0.0.0 11.1.134.159\n");

    // Each route that is applied is a request to the kernel.
    let requests = a.netlink_requests(|| {
        a.ibtun("link set ibt0 log info");
        a.config_file(&routes(1));
        a.ibtun("link reload ibt0");
    });
    assert!((2..100).contains(&requests), "{requests}");
    assert_eq!(ends(), "11.0.0.1 11.1.134.160\n");
}

#[test]
#[ignore = "needs root"]
fn ten_times_the_neighbours_cost_ten_times_the_writing_and_none_is_lost_to_a_kill() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    let (ask, pid) = (a.hotline(), a.pid());
    let written = || -> u64 {
        lab.sh.run(&format!("awk '/^wchar/ {{ print $2 }}' /proc/{pid}/io")).trim().parse().unwrap()
    };
    let add = |numbers: std::ops::Range<u32>| {
        for n in numbers {
            let address = Ipv4Addr::from(0x0b00_0000 + n).into();
            let endpoint = lladdr("198.51.100.2");
            ask(&Request::AddNeighbour { address, endpoint, replace: false });
        }
        written()
    };
    let (start, thousand, all) = (written(), add(0..1000), add(1000..10_000));
    assert!(all - start < 13 * (thousand - start), "{start} {thousand} {all}");
    a.ibtun("neigh del 11.0.0.7 dev ibt0");
    a.kill("KILL");
    a.take_over();
    assert_eq!(a.count("tables", "neighbours"), 9999);
}

#[test]
#[ignore = "needs root"]
fn eight_thousand_peers_that_refuse_do_not_keep_a_live_one_from_connecting() {
    let lab = Lab::new();
    let mut table = String::from("queues = 2\n[neigh]\n'10.9.0.2' = '198.51.100.2'\n");
    for port in 10_000..18_000_u16 {
        let address = Ipv4Addr::from(0x0b00_0000 + u32::from(port));
        writeln!(table, "'{address}' = '{}'", SocketAddr::from(([198, 51, 100, 2], port))).unwrap();
    }
    let ((a, _), b) = (from_file(&lab, &table), lab.link(2, ""));
    b.list(&a);
    let probe = Probe::start(&a, &b);
    probe.flows();
    a.spawn("ping -b -i 0.1 10.9.0.255");
    until("each to have refused", || a.ibtun("-br peer").matches("FAILED").count() == 8000);

    let (ask, endpoint) = (a.hotline(), "198.51.100.2".parse().unwrap());
    let reset = Request::ResetPeer { endpoint };
    let attempts = || -> u64 {
        let counter =
            format!("{} nstat -asz TcpActiveOpens | awk 'NR == 2 {{ print $2 }}'", lab.under);
        lab.sh.run(&counter).trim().parse().unwrap()
    };
    let (before, began) = (attempts(), std::time::Instant::now());
    for _ in 0..20 {
        ask(&reset);
        probe.flows();
    }
    // One queue's first attempts may have been left. The retries are limited, and do not crowd.
    let (made, seconds) = (attempts() - before, began.elapsed().as_secs() + 1);
    assert!(made < 8000 + 400 + 100 * seconds, "{made} attempts in {seconds} s");
    probe.finish();
    let peer = a.peer(2);
    assert!(peer["last_error"].is_null() && peer["reconnects"].as_u64() >= Some(20), "{peer}");
}

#[test]
#[ignore = "needs root"]
fn routes_of_other_devices_do_not_wake_a_link_and_those_that_concern_it_do() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    a.run(
        "ip link add other up type veth peer name end; ip link set end up
         ip address add 10.7.0.1/24 dev other; ip address add 10.6.0.1/32 dev end
         ip route add 10.20.0.0/16 via 10.9.0.2
         ip route add 10.21.0.0/16 via 10.9.0.2 src 10.6.0.1
         ip route add 10.22.0.0/16 nexthop via 10.9.0.2 nexthop via 10.7.0.2",
    );
    let mirrors = |count: u64| until("the routes", || a.count("tables", "routes") == count);
    // These three, two subnets, the broadcast address and the link-local prefix.
    let all = 7;
    mirrors(all);

    let wakes = || -> u64 {
        let thread = a.threads("ibtun-routes");
        let count = format!("awk '/^voluntary/ {{ print $2 }}' {}/status", thread.trim());
        lab.sh.run(&count).trim().parse().unwrap()
    };
    let before = wakes();
    a.run("for n in $(seq 100); do ip route add 10.30.$n.0/24 via 10.7.0.2; done");
    let woken = wakes() - before;
    let requests = a.netlink_requests(|| {
        a.run("for n in $(seq 100); do ip route replace 10.30.$n.0/24 via 10.7.0.3; done");
    });
    // What came before may still have had the routes read a few times.
    assert!(woken < 30 && requests < 30, "{woken} {requests}");

    // The kernel tells of none of these as a change to a route of the link.
    a.run("ip route replace 10.20.0.0/16 via 10.7.0.2");
    mirrors(all - 1);
    a.run("ip address del 10.6.0.1/32 dev end");
    mirrors(all - 2);
    a.run("ip link del other");
    mirrors(all - 3);
}
