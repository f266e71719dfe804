//! Changes that overlap each other, or the end of their daemon.

use std::path::Path;

use ibtun::api::Request;
use serde_json::Value;

use crate::lab::{Lab, Lease, Node, until};

/// A way to give a link commands without waiting for them.
struct Background<'a> {
    node: &'a Node<'a>,
    ask: Box<dyn Fn(&Request) -> Value>,
}

impl<'a> Background<'a> {
    fn new(node: &'a Node<'a>) -> Self {
        Self { node, ask: Box::new(node.hotline()) }
    }

    /// Returns once the daemon has read the request. The result waits for the command's end, and
    /// gives what it printed.
    fn begin(&self, words: &str) -> impl FnOnce() -> String + use<'a> {
        let Node { lab, ns, .. } = self.node;
        let said = lab.file(&words.replace([' ', '/'], "_"));
        let pid = lab.sh.run(&format!("ibtun -n {ns} {words} >{said} 2>&1 & echo $!"));
        let pid: u64 = pid.trim().parse().unwrap();
        let awaits_answer = format!("grep -q unix_stream /proc/{pid}/wchan");
        until("the request", || lab.sh.attempt(&awaits_answer).0 == 0 || !lab.sh.is_running(pid));
        (self.ask)(&Request::ShowLink);
        move || {
            until("the command", || !lab.sh.is_running(pid));
            std::fs::read_to_string(said).unwrap()
        }
    }
}

fn add_neighbour(n: u8) -> String {
    format!("neigh add 10.9.0.{n} lladdr 198.51.100.{n} dev ibt0")
}

fn neighbours(node: &Node<'_>) -> String {
    node.ibtun("-4 neigh | cut -d' ' -f1 | xargs")
}

/// Makes the next small change hang as it is saved.
fn hold_saved_state(node: &Node<'_>) -> Lease {
    let path = Path::new(node.status()["log_file"].as_str().unwrap()).with_extension("json");
    Lease::take(path.to_str().unwrap())
}

#[test]
#[ignore = "needs root"]
fn a_daemon_that_is_stopped_answers_the_change_under_way_and_begins_no_other() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    let (commands, pid, lease) = (Background::new(&a), a.pid(), hold_saved_state(&a));
    let [first, second] = [2, 3].map(|n| commands.begin(&add_neighbour(n)));
    lease.awaits_reader();
    lab.sh.run(&format!("kill {pid}"));
    lab.sh.insist("grep stopping $IBTUN_RUNTIME_DIR/*.log");
    lab.sh.insist(&format!("grep futex /proc/{pid}/wchan"));
    drop(lease);
    assert_eq!(first(), "");
    assert!(second().contains("has no daemon"));
    assert_eq!(neighbours(&a), "10.9.0.2\n");
}

#[test]
#[ignore = "needs root"]
fn a_change_that_waits_behind_a_restart_goes_to_the_new_daemon() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    let (commands, lease) = (Background::new(&a), hold_saved_state(&a));
    let all = [add_neighbour(2), "link restart ibt0".into(), add_neighbour(3)];
    let ends = all.map(|words| commands.begin(&words));
    drop(lease);
    assert_eq!(ends.map(|end| end()), ["", "", ""]);
    assert_eq!(neighbours(&a), "10.9.0.2 10.9.0.3\n");
}

#[test]
#[ignore = "needs root"]
fn a_change_whose_daemon_dies_is_reported_as_in_doubt() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    let (commands, pid, lease) = (Background::new(&a), a.pid(), hold_saved_state(&a));
    let end = commands.begin(&add_neighbour(2));
    lease.awaits_reader();
    lab.sh.run(&format!("kill -KILL {pid}"));
    assert!(end().contains("see whether the change was made"));
}

fn from_file(lab: &Lab) -> (Node<'_>, String) {
    let a = lab.site(1);
    let path = a.config_file("");
    lab.sh.run(&format!("{} ibtun link add ibt0 config {path} up", lab.under));
    (a, path)
}

#[test]
#[ignore = "needs root"]
fn no_sighup_undoes_a_change_that_came_after_it() {
    let lab = Lab::new();
    let (a, path) = from_file(&lab);
    let (commands, pid, lease) = (Background::new(&a), a.pid(), Lease::take(&path));
    for _ in 0..2 {
        lab.sh.run(&format!("kill -HUP {pid}"));
        lease.awaits_reader();
    }
    let end = commands.begin(&add_neighbour(2));
    drop(lease);
    assert_eq!(end(), "");
    until("both reloads", || a.log().matches("reloaded").count() == 2);
    // A machine that has stood still for long has let the change overtake them.
    assert!(neighbours(&a) == "10.9.0.2\n" || a.log().contains("still waiting"));
}

#[test]
#[ignore = "needs root"]
fn a_sighup_during_the_adoption_of_a_config_file_reads_that_file() {
    let lab = Lab::new();
    let (a, old) = from_file(&lab);
    let key = lab.write("key", "a secret that is long enough");
    let text = std::fs::read_to_string(old).unwrap();
    let new = lab.write("new.toml", &format!("{text}key-file = '{key}'"));
    let (commands, lease) = (Background::new(&a), Lease::take(&key));
    let end = commands.begin(&format!("link reload ibt0 config {new}"));
    lease.awaits_reader();
    lab.sh.run(&format!("kill -HUP {}", a.pid()));
    a.status();
    drop(lease);
    assert_eq!(end(), "");
    until("the reload", || a.log().contains("reloaded"));
    assert_eq!(a.status()["config"], new);
}

#[test]
#[ignore = "needs root"]
fn a_slow_reload_does_not_bring_back_keys_that_were_replaced_meanwhile() {
    let lab = Lab::new();
    let key = lab.write("key", "the old secret, which is long enough");
    let new = lab.write("new", "the new secret, which is long enough");
    let [a, b] = lab.mesh([&format!("key-file {key}"), &format!("key-file {new}")]);
    let lease = Lease::take(&key);
    lab.sh.run(&format!("kill -HUP {}", a.pid()));
    lease.awaits_reader();
    lab.sh.run(&format!("cp -p {new} {key}.next; mv {key}.next {key}"));
    a.ibtun(&format!("link set ibt0 key-file {key}"));
    drop(lease);
    until("the reload", || a.log().contains("reloaded"));
    b.reaches(&a);
}

/// Has a link restart, with a key file that hangs from the moment that the old daemon has read it.
/// Returns what the command printed, and the lease on the key file.
fn restart_as_key_file_hangs(node: &Node<'_>, key: &str) -> (String, Lease) {
    // The new state is written here after the keys are read.
    let draft = Path::new(node.status()["log_file"].as_str().unwrap()).with_extension("new");
    std::fs::write(&draft, "").unwrap();
    let (commands, saving) = (Background::new(node), Lease::take(draft.to_str().unwrap()));
    let end = commands.begin("link restart ibt0 txring 16");
    saving.awaits_reader();
    let lease = Lease::take(key);
    drop(saving);
    (end(), lease)
}

#[test]
#[ignore = "needs root"]
fn a_restart_needs_the_key_file_only_while_the_link_still_works() {
    let lab = Lab::new();
    let old = lab.write("old", "the old secret, which is long enough");
    let new = lab.write("new", "the new secret, which is long enough");
    let [a, b] = lab.mesh([&format!("key-file {old}"), &format!("key-file {new}")]);
    lab.sh.run(&format!("cp {new} {old}"));
    let (said, lease) = restart_as_key_file_hangs(&a, &old);
    assert_eq!(said, "");
    a.reaches(&b);
    assert!(lease.is_held());
    assert!(!lab.sh.run(&format!("ls -l /proc/{}/fd", a.pid())).contains("memfd"));
}

#[test]
#[ignore = "needs root"]
fn a_new_daemon_that_was_handed_no_keys_answers_while_its_key_file_hangs() {
    let lab = Lab::new();
    let (a, program) = (lab.site(1), lab.file("ibtun"));
    let key = lab.write("key", "a secret that is long enough");
    lab.sh.run(&format!("install \"$(command -v ibtun)\" {program}"));
    let arguments = a.arguments(&format!("key-file {key} up"));
    lab.sh.run(&format!("{} {program} link add {arguments}", lab.under));
    // The keys are left for this script, and not for what it executes.
    let script = lab.write("script", "#!/bin/sh\nexec ibtun \"$@\"");
    lab.sh.run(&format!("install {script} {program}"));

    let (said, lease) = restart_as_key_file_hangs(&a, &key);
    assert!(said.contains("has no carrier: cannot start without keys: still waiting"), "{said}");
    drop(lease);
    a.ibtun("link wait ibt0 timeout 60");
}
