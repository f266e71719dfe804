//! Daemons on Soft-RoCE that is made to behave as the source of another provider says it does.
//! These are imitations, and no tests on hardware. `preload/standin.c` describes each habit.

use ibtun::api::Request;

use crate::lab::{Lab, Node, Probe, introduce, until};
use crate::mission::teardown::close_all;
use crate::portable::errors::fails_cleanly;
use crate::preload::{compile, count, preload};

const SMALL: &str = "queues 1 txring 32 rxring 32";
/// One of each kind that `survive_teardowns` has.
const TEARDOWNS: u64 = 4;
/// The status of a command that was aborted.
const CRASHED: i32 = 134;

/// A provider to imitate, with the ids that one of its adapters gives.
#[derive(Clone, Copy)]
struct Standin {
    name: &'static str,
    vendor: u32,
    part: u32,
    habits: &'static str,
}

const BNXT_RE: Standin =
    Standin { name: "bnxt_re", vendor: 0x14e4, part: 0x1750, habits: "srq-crash purge" };
const ERDMA: Standin =
    Standin { name: "erdma", vendor: 0x1ded, part: 0x107f, habits: "no-srq purge" };
const HNS: Standin = Standin {
    name: "hns",
    vendor: 0x19e5,
    part: 0xa222,
    habits: "purge failed-poll no-port-events",
};
const IONIC: Standin =
    Standin { name: "ionic", vendor: 0x1dd8, part: 0x1002, habits: "no-srq purge quiet-flush" };
const IRDMA: Standin =
    Standin { name: "irdma", vendor: 0x8086, part: 0x1592, habits: "no-srq purge" };
const MANA: Standin =
    Standin { name: "mana", vendor: 0x1414, part: 0, habits: "no-srq purge no-flush" };
const MLX5: Standin = Standin { name: "mlx5", vendor: 0x02c9, part: 0x1017, habits: "purge" };
const QEDR: Standin =
    Standin { name: "qedr", vendor: 0x1077, part: 0x8070, habits: "freed-qp no-last-wqe" };

impl Standin {
    /// What to put before a command.
    fn prefix(self, lab: &Lab) -> String {
        let Self { vendor, part, habits, .. } = self;
        format!(
            "{} STANDIN_VENDOR={vendor} STANDIN_PART={part} STANDIN_HABITS='{habits}'",
            preload(lab, "standin")
        )
    }

    /// Two neighbours, which must know this provider and choose this form of receive queue.
    #[track_caller]
    fn pair<'a>(self, lab: &'a Lab, settings: &str, receive: &str) -> [Node<'a>; 2] {
        let links = pair(lab, &self.prefix(lab), &format!("{SMALL} {settings}"));
        let adapter = links[0].status()["adapter"].take();
        assert!(adapter["provider"] == self.name && adapter["receive"] == receive, "{adapter}");
        links
    }
}

pub fn pair<'a>(lab: &'a Lab, prefix: &str, settings: &str) -> [Node<'a>; 2] {
    let links = [1, 2].map(|n| lab.site(n));
    for link in &links {
        lab.sh.run(&format!("{prefix} {} up", link.add(settings)));
    }
    introduce(&links.each_ref());
    links
}

/// Tears down rings and receivers at both ends, under verified traffic both ways. No daemon, worker
/// or rail may start anew, and every buffer must come back.
pub fn survive_teardowns(links: &[Node<'_>; 2], teardowns: u64) {
    let [a, b] = links;
    let identity = || (a.workers(), b.workers(), count(a.lab, "made a completion queue"));
    let before = identity();
    let probes = [Probe::start(a, b), Probe::start(b, a)];
    let hotlines = [a.hotline(), b.hotline()];
    for round in 0..teardowns {
        probes.iter().for_each(Probe::flows);
        let (ask, peer) = if round % 2 == 0 { (&hotlines[0], b) } else { (&hotlines[1], a) };
        if round % 4 < 2 {
            let endpoint = format!("198.51.100.{}", peer.n).parse().unwrap();
            ask(&Request::ResetPeer { endpoint });
        } else {
            ask(&Request::SetLink { changes: Vec::new(), up: Some(false) });
            ask(&Request::SetLink { changes: Vec::new(), up: Some(true) });
        }
    }
    probes.iter().for_each(Probe::flows);
    // A ring that keeps up has nothing to flush. One whose peer has stopped always has.
    let has_flushed = || count(a.lab, "destroyed after a flush") > 0;
    if !has_flushed() {
        until("the last teardown to end", || b.count("connections", "closing") == 0);
        b.freeze();
        until("a flush", has_flushed);
        b.thaw();
    }
    let arrived: u64 = probes.map(Probe::finish).iter().sum();
    close_all(&[a, b]);
    assert_eq!(identity(), before);
    println!("{teardowns} teardowns, {arrived} datagrams checked");
}

/// Checks that no QP had a completion left when its destroy began.
#[track_caller]
pub fn assert_drained(lab: &Lab) {
    assert_eq!((count(lab, "polled late"), count(lab, "purge")), (0, 0));
}

/// Runs a program that destroys a QP without draining it, and gives its status and what its next
/// poll returned. A daemon that drains never meets the habits that this one does.
fn without_a_drain(lab: &Lab, prefix: &str) -> (i32, String) {
    let program = compile(lab, "careless", "-libverbs");
    lab.sh.attempt(&format!("{prefix} {program} {}", lab.wire))
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn as_qedr_no_completion_of_a_freed_qp_is_polled_and_no_last_wqe_is_needed() {
    let lab = Lab::new();
    survive_teardowns(&QEDR.pair(&lab, "", "shared"), TEARDOWNS);
    assert_drained(&lab);
    assert!(count(&lab, "no-last-wqe") > 0);

    assert_eq!(without_a_drain(&lab, &QEDR.prefix(&lab)).0, CRASHED);
    assert_eq!((count(&lab, "polled late"), count(&lab, "freed-qp")), (1, 1));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn as_hns_no_poll_fails_during_a_destroy() {
    let lab = Lab::new();
    survive_teardowns(&HNS.pair(&lab, "", "shared"), TEARDOWNS);
    assert_drained(&lab);
    assert_eq!(without_a_drain(&lab, &HNS.prefix(&lab)), (0, "-1\n".into()));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn as_hns_a_port_that_comes_up_without_an_event_gives_carrier() {
    let lab = Lab::new();
    let down = lab.write("down", "");
    let [a, b] = pair(&lab, &format!("{} STANDIN_PORT_DOWN={down}", HNS.prefix(&lab)), SMALL);
    assert_eq!(a.status()["flags"][0], "NO-CARRIER");
    std::fs::remove_file(down).unwrap();
    a.reaches(&b);

    lab.sh.run(&format!("ip link set {} down", lab.wire));
    until("an event to be withheld", || count(&lab, "no-port-events") > 0);
    until("no carrier", || a.status()["flags"][0] == "NO-CARRIER");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn as_bnxt_re_the_shared_receive_queue_that_would_crash_is_avoided() {
    let lab = Lab::new();
    let links = BNXT_RE.pair(&lab, "", "own");
    survive_teardowns(&links, TEARDOWNS);
    assert_drained(&lab);

    let [a, b] = links;
    b.kill("TERM");
    let insisting = b.add(&format!("{SMALL} receive shared up"));
    lab.sh.run(&format!("{} {insisting}", BNXT_RE.prefix(&lab)));
    let pid = b.pid();
    a.reaches(&b);
    a.ibtun("peer reset 198.51.100.2 dev ibt0");
    until("the crash", || !lab.sh.is_running(pid));
    assert_eq!(count(&lab, "srq-crash"), 1);
}

/// The real one swallows only those of a shared receive queue, of which Soft-RoCE makes none.
#[test]
#[ignore = "needs Soft-RoCE"]
fn as_a_mended_bnxt_re_a_shared_receive_queue_gets_over_swallowed_flushes() {
    let lab = Lab::new();
    let mended = Standin { habits: "purge no-flush", ..BNXT_RE };
    survive_teardowns(&mended.pair(&lab, "receive shared", "shared"), TEARDOWNS);
    assert!(count(&lab, "no-flush") > 0);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn as_irdma_and_erdma_a_link_needs_no_shared_receive_queue() {
    for standin in [IRDMA, ERDMA] {
        let lab = Lab::new();
        survive_teardowns(&standin.pair(&lab, "", "own"), TEARDOWNS);
        assert_drained(&lab);
        assert!(count(&lab, "no-srq") > 0);

        let site = lab.site(3);
        let insisting = format!("{} {}", standin.prefix(&lab), site.add("receive shared"));
        fails_cleanly(&site, &insisting, 1, &["no shared receive queue", "receive auto"]);
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn as_ionic_a_flush_that_wakes_nobody_is_drained_on_an_idle_link_too() {
    let lab = Lab::new();
    let links = IONIC.pair(&lab, "", "own");
    survive_teardowns(&links, TEARDOWNS);
    let [a, b] = &links;
    a.pings(b);
    close_all(&[a, b]);
    assert_drained(&lab);
    assert!(count(&lab, "quiet-flush") > 0);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn as_mana_a_flush_that_never_comes_loses_no_buffer() {
    let lab = Lab::new();
    survive_teardowns(&MANA.pair(&lab, "", "own"), TEARDOWNS);
    assert!(count(&lab, "no-flush") > 0);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn as_mlx5_no_completion_is_left_for_a_destroy_to_purge() {
    let lab = Lab::new();
    survive_teardowns(&MLX5.pair(&lab, "", "shared"), TEARDOWNS);
    assert_drained(&lab);

    assert_eq!(without_a_drain(&lab, &MLX5.prefix(&lab)), (0, "0\n".into()));
    assert_eq!(count(&lab, "purge"), 1);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn rings_beyond_small_limits_are_refused_at_the_start_and_those_within_them_work() {
    let lab = Lab::new();
    let limited = format!("{} STANDIN_MAX_WR=64 STANDIN_MAX_CQE=4096", preload(&lab, "standin"));
    let site = lab.site(3);
    fails_cleanly(&site, &format!("{limited} {}", site.add("rxring 32")), 1, &["txring", "64"]);

    let links = pair(&lab, &limited, SMALL);
    let restart = format!("ibtun -n {} link restart ibt0 txring 128", links[0].ns);
    lab.sh.fails(&restart, 1, &["txring", "64"]);
    survive_teardowns(&links, TEARDOWNS);
    assert_eq!(count(&lab, "beyond STANDIN_MAX_WR") + count(&lab, "beyond STANDIN_MAX_CQE"), 0);
}
