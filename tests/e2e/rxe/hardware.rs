//! What happens on hardware and never on Soft-RoCE: adapter resets, `ibacm`, the subnet manager, lost
//! handshake packets, locked work queues and ECE. All of it is imitated by `preload/standin.c`.

use std::io::Read;
use std::os::unix::net::UnixListener;

use super::rails::{assert_rings_are_kept, rings_on};
use super::standins::pair;
use crate::lab::{Flows, Lab, Node, PATIENT, Probe, introduce, until};
use crate::native::doctor::finding;
use crate::preload::{count, preload, reports};

const SMALL: &str = "queues 1 txring 32 rxring 32";
const MLX5: &str = "STANDIN_VENDOR=0x02c9 STANDIN_PART=0x1017";

/// Starts link `n` with the stand-in, which these variables configure.
fn imitating<'a>(lab: &'a Lab, n: u8, variables: &str, settings: &str) -> Node<'a> {
    let site = lab.site(n);
    lab.sh.run(&format!("{} {variables} {} up", preload(lab, "standin"), site.add(settings)));
    site
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn an_adapter_that_is_unplugged_stops_its_rail_and_disturbs_no_other() {
    let (second, lab) = (Lab::new(), Lab::new());
    let [first_settings, second_settings] = [1, 2].map(|n| {
        lab.sh.run(&format!("ip address add 192.0.2.{n}/24 dev {}", second.wire));
        format!("local 198.51.100.{n} local 192.0.2.{n} txring 32 rxring 32 {PATIENT}")
    });
    let unplug = format!("STANDIN_UNPLUG={} STANDIN_DEVICE={}", lab.file("unplug"), second.wire);
    let (a, b) = (imitating(&lab, 1, &unplug, &first_settings), lab.link(2, &second_settings));
    introduce(&[&a, &b]);
    let (_flows, probe, workers) = (Flows::start(&a, &b), Probe::start(&a, &b), a.workers());
    a.awaits_paths(&["ACTIVE"; 2]);
    let healthy = rings_on(&a, &lab.wire);
    let pipes = || lab.sh.run(&format!("ls -l /proc/{}/fd", a.pid())).matches("pipe:").count();
    let pipes_before = pipes();

    lab.write("unplug", "");
    // The rail tries to start again only after it has destroyed everything.
    until("the rail to stop", || count(&lab, "opened an unplugged device") > 0);
    probe.flows();
    probe.finish();
    assert_eq!(a.workers(), workers);
    assert_rings_are_kept(&a, &lab.wire, &healthy);
    assert!(count(&lab, "destroy failed with EIO") > 0);
    assert!(!a.log().contains("cannot destroy"), "{}", a.log());
    // Each of the two workers finds out once, and does not spin.
    assert!(count(&lab, "read a closed channel") <= 2);
    // The stand-in has made the device's descriptors pipes. Only librdmacm's own one is left.
    assert_eq!(pipes(), pipes_before + 1);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_route_lookup_that_blocks_delays_only_its_own_connection() {
    let lab = Lab::new();
    let a = imitating(&lab, 1, "STANDIN_SLOW_ROUTE=198.51.100.3", SMALL);
    let (b, c) = (lab.link(2, SMALL), lab.link(3, SMALL));
    introduce(&[&a, &b, &c]);
    a.spawn("ping -i 0.2 10.9.0.3");
    until("the lookup", || count(&lab, "slow route") > 0);
    a.reaches(&b);
    a.awaits_error(3, &["timeout"]);
}

/// This runs librdmacm's own client, which holds one lock for the whole process while it waits.
#[test]
#[ignore = "needs Soft-RoCE"]
fn an_ibacm_that_does_not_answer_keeps_no_peer_from_being_reached() {
    let lab = Lab::new();
    let socket = lab.file("ibacm-unix.sock");
    let ibacm = UnixListener::bind(&socket).unwrap();
    let a = imitating(&lab, 1, &format!("STANDIN_IBACM={socket}"), SMALL);
    let (b, c) = (lab.link(2, SMALL), lab.link(3, SMALL));
    introduce(&[&a, &b, &c]);
    a.reaches(&b);
    a.reaches(&c);
    ibacm.set_nonblocking(true).unwrap();
    assert!(ibacm.accept().unwrap().0.read(&mut [0; 16]).unwrap() > 0);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_connection_whose_rtu_packet_is_lost_is_established_by_its_first_message() {
    let lab = Lab::new();
    let prefix = format!("{} STANDIN_HABITS=lost-rtu", preload(&lab, "standin"));
    let [a, b] = pair(&lab, &prefix, &format!("{SMALL} peer-timeout 5"));
    a.reaches(&b);
    let connections = count(&lab, "lost-rtu");
    // These pings outlast the time that a handshake has.
    a.run("ping -c 14 -i 0.5 -w 60 10.9.0.2");
    assert!(connections >= 2);
    assert_eq!(count(&lab, "lost-rtu"), connections);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn the_advised_locked_memory_limit_covers_the_queue_pairs_of_every_peer() {
    let lab = Lab::new();
    let variables = format!("{MLX5} STANDIN_HABITS=locked-qp setpriv --bounding-set -ipc_lock");
    let (a, b) = (imitating(&lab, 1, &variables, "queues 1"), lab.link(2, SMALL));
    introduce(&[&a, &b]);
    let buffers = a.status()["locked_bytes"].as_u64().unwrap();
    lab.sh.run(&format!("prlimit --pid {} --memlock={buffers}:", a.pid()));
    a.spawn("ping -i 0.2 10.9.0.2");
    until("the limit to be named", || {
        a.peer(2)["last_error"].to_string().contains("locked-memory")
    });

    let found =
        finding(&lab, &format!("ibtun -n {} -j doctor", a.ns), "the locked-memory limit is");
    let cure = found["cure"].as_str().unwrap();
    let advised: u64 = cure.rsplit_once('=').unwrap().1.parse().unwrap();
    assert!(advised >= buffers + 256 * (40 << 10), "{cure}");
    lab.sh.run(cure);
    a.reaches(&b);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_known_peer_is_reconnected_while_the_subnet_manager_is_away() {
    let lab = Lab::new();
    let variables = format!("STANDIN_HABITS=infiniband STANDIN_NO_SM={}", lab.file("no-sm"));
    // With a key, each connection also needs a TLS handshake.
    let settings = crate::native::encryption::keyed(&lab, SMALL);
    let (a, b) = (imitating(&lab, 1, &variables, &settings), lab.link(2, &settings));
    introduce(&[&a, &b]);
    a.reaches(&b);
    lab.write("no-sm", "");
    a.ibtun("peer reset 198.51.100.2 dev ibt0");
    a.reaches(&b);

    // A path that fails may be stale, so it is looked up again. It is kept if there is no answer.
    b.kill("TERM");
    a.spawn("ping -i 0.2 10.9.0.2");
    until("a lookup", || count(&lab, "unanswered lookup") > 0);
    b.take_over();
    a.reaches(&b);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn both_ends_agree_on_ece_options_and_a_peer_without_ece_is_still_reached() {
    let lab = Lab::new();
    let a = imitating(&lab, 1, "STANDIN_ECE=6", SMALL);
    let (b, plain) = (imitating(&lab, 2, "STANDIN_ECE=3", SMALL), lab.link(3, SMALL));
    introduce(&[&a, &b, &plain]);
    a.reaches(&b);
    let options: Vec<_> = reports(&lab).into_iter().filter(|it| it.starts_with("ece")).collect();
    assert!(options.len() >= 4 && options.iter().all(|it| it == "ece 2"), "{options:?}");
    a.reaches(&plain);
    assert!(count(&lab, "ece 0") > 0);
}
