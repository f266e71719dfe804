//! A daemon on Soft-RoCE under valgrind.

use crate::lab::{Lab, Node, eventually, introduce, until};
use crate::mission::traffic::transfer;
use crate::rxe::faulty::{SMALL, faulty};

fn under_valgrind(site: &Node<'_>, prefix: &str, settings: &str) -> String {
    let log = site.lab.file("valgrind");
    format!(
        "{prefix} valgrind --log-file={log} --leak-check=full --fair-sched=yes \
         --errors-for-leak-kinds=definite,indirect --read-inline-info=no ibtun daemon {}",
        site.arguments(&format!("{SMALL} peer-timeout 30 {settings}"))
    )
}

#[track_caller]
fn valgrind_found_nothing(lab: &Lab) {
    let report = eventually(|| {
        let report = lab.sh.run(&format!("cat {}", lab.file("valgrind")));
        if report.contains("ERROR SUMMARY") { Ok(report) } else { Err(report) }
    });
    assert!(report.contains("ERROR SUMMARY: 0 errors"), "{report}");
    println!("{}", report.lines().last().unwrap());
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn the_verbs_path_is_clean_under_valgrind() {
    let lab = Lab::new();
    let (a, b) = (lab.site(1), lab.link(2, "txring 16 rxring 16 peer-timeout 30"));
    let last_step = faulty(&lab, "ibv_create_srq", 2);
    lab.sh.fails(&under_valgrind(&a, &last_step, ""), 2, &["shared receive queue"]);
    valgrind_found_nothing(&lab);

    lab.sh.run(&format!(
        "setsid {} >/dev/null 2>&1 &",
        under_valgrind(&a, "", "offload off mtu 9000")
    ));
    until("the link", || a.ibtun("link").contains("pid"));
    introduce(&[&a, &b]);
    // A flood would keep the control thread from running, as valgrind runs one thread at a time.
    b.spawn("ping -i 0.2 -s 30000 10.9.0.1");
    for _ in 0..3 {
        a.reaches(&b);
        a.ibtun("peer reset 198.51.100.2 dev ibt0");
        b.ibtun("peer reset 198.51.100.1 dev ibt0");
    }
    transfer(&b, &a, "10.9.0.1", 1);
    a.ibtun("neigh add 10.9.0.3 lladdr 198.51.100.2:9 dev ibt0");
    lab.sh.attempt(&a.inside("ping -c 1 -W 0.1 10.9.0.3"));
    b.kill("KILL");
    b.take_over();
    a.reaches(&b);
    a.kill("TERM");
    valgrind_found_nothing(&lab);
}
