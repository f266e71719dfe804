//! `ibtun daemon … watch`: the link follows its files, and outlasts a mistake in them.

use std::net::{TcpListener, UdpSocket};

use serde_json::Value;

use crate::lab::{Lab, Lease, Node, Switch, eventually, until};
use crate::mission::teardown::Stream;

const SECRET: &str = "a secret that is long enough";
const USUAL: &str = "fabric = 'tcp'\nlocal = 'eth1'\naddress = '10.9.0.1/24'\ndiscover = true\n\
    key-file = 'key'\nqueues = 1\n";

/// Host A with a daemon that watches its files, and its peer.
fn hosts(lab: &Lab) -> [Node<'_>; 2] {
    let switch = Switch::new(lab);
    let [a, b] = [1, 2].map(|n| switch.host(n, 1));
    let key = lab.write("key", SECRET);
    b.run(&format!(
        "ibtun link add ibt0 fabric tcp local eth1 address 10.9.0.2/24 discover on key-file {key} up"
    ));
    replace(lab, "ibt0.toml", USUAL);
    start(&a);
    a.reaches(&b);
    [a, b]
}

fn start(a: &Node<'_>) {
    let (config, log) = (a.lab.file("ibt0.toml"), a.lab.file("watch.log"));
    a.spawn(&format!("ibtun daemon ibt0 config {config} watch 2>>{log}"));
    a.lab.sh.insist(&a.inside("ibtun -j link show ibt0 | jq -e '.[0].pid'"));
}

/// Replaces a file by swapping a symbolic link, as Kubernetes does.
fn replace(lab: &Lab, name: &str, text: &str) {
    let version = lab.write(&blake3::hash(text.as_bytes()).to_string(), text);
    lab.sh.run(&format!("ln -s {version} {0}.new; mv {0}.new {0}", lab.file(name)));
}

#[track_caller]
fn awaits(a: &Node<'_>, holds: impl Fn(&Value) -> bool) {
    eventually(|| {
        let status = a.status();
        if holds(&status) { Ok(()) } else { Err(format!("{status:#}")) }
    });
}

#[track_caller]
fn awaits_refusal(a: &Node<'_>, words: &str) {
    awaits(a, |status| status["config_warning"].as_str().is_some_and(|why| why.contains(words)));
}

#[test]
#[ignore = "needs root"]
fn a_changed_file_is_applied_and_the_daemon_restarts_only_if_it_must() {
    let lab = Lab::new();
    let [a, b] = hosts(&lab);
    let (stream, workers) = (Stream::start(&a, &b), a.workers());
    let carrier_changes =
        || a.run("ip -j -s -s link show ibt0 | jq -e '.[0].stats64.tx.carrier_changes'");
    let losses = carrier_changes();

    replace(&lab, "ibt0.toml", &format!("{USUAL}mtu = 9000"));
    awaits(&a, |status| status["mtu"] == 9000);
    assert_eq!(a.workers(), workers);
    replace(&lab, "ibt0.toml", &format!("{USUAL}txring = 64"));
    awaits(&a, |status| status["settings"]["txring"] == 64);
    // The daemon that has taken over watches too.
    replace(&lab, "ibt0.toml", &format!("{USUAL}txring = 64\nmtu = 8000"));
    awaits(&a, |status| status["mtu"] == 8000);
    stream.end();
    assert_eq!(carrier_changes(), losses);
}

#[test]
#[ignore = "needs root"]
fn a_changed_key_file_is_applied_even_while_the_config_file_has_a_mistake() {
    let lab = Lab::new();
    let [a, b] = hosts(&lab);
    replace(&lab, "key", "short");
    awaits_refusal(&a, "key");
    a.pings(&b);
    for (round, config) in [USUAL, "mut = 9000"].into_iter().enumerate() {
        let secret = format!("{SECRET} {round}");
        b.ibtun(&format!("link set ibt0 key-file {}", lab.write("other.key", &secret)));
        until("the hosts to differ", || a.tries("ping -c 1 -W 1 10.9.0.2").contains(" 0 received"));
        replace(&lab, "ibt0.toml", config);
        replace(&lab, "key", &secret);
        a.reaches(&b);
    }
}

#[test]
#[ignore = "needs root"]
fn a_file_that_lacks_the_links_key_is_reported_and_no_other_file_may_replace_it() {
    let lab = Lab::new();
    let [a, b] = hosts(&lab);
    replace(&lab, "ibt0.toml", &USUAL.replace("key-file = 'key'", "allow = '198.18.0.0/16'"));
    awaits_refusal(&a, "which its config file lacks");
    a.pings(&b);
    let reload = format!("ibtun link reload ibt0 config {}", lab.write("other.toml", USUAL));
    lab.sh.fails(&a.inside(&reload), 2, &["the daemon watches"]);
}

#[test]
#[ignore = "needs root"]
fn a_key_that_was_added_between_two_daemons_is_required_from_the_first_packet() {
    let lab = Lab::new();
    let [a, b] = hosts(&lab);
    b.ibtun("link set ibt0 key-file none allow 198.18.0.0/16");
    replace(&lab, "ibt0.toml", &USUAL.replace("'key'", "'none'\nallow = '198.18.0.0/16'"));
    awaits(&a, |status| status["settings"]["key-file"].is_null());
    b.reaches(&a);
    b.spawn("ping -i 0.005 10.9.0.1");
    a.kill("TERM");
    let received = a.status()["stats64"]["rx"]["packets"].take();
    replace(&lab, "ibt0.toml", USUAL);
    start(&a);
    until("the refusal", || a.count("refusals", "key") > 0);
    assert_eq!(a.status()["stats64"]["rx"]["packets"].take(), received);
}

#[test]
#[ignore = "needs root"]
fn a_file_with_which_the_daemon_cannot_start_is_tried_once_and_undone() {
    let lab = Lab::new();
    let [a, b] = hosts(&lab);
    let log = lab.file("watch.log");
    // No check foresees either failure. The limit stays in force when the daemon executes itself.
    lab.sh.run(&format!("prlimit --pid {} --nofile=100:100", a.pid()));
    replace(
        &lab,
        "ibt0.toml",
        &USUAL.replace("queues = 1", "queues = 64\ntxring = 2\nrxring = 64"),
    );
    awaits_refusal(&a, "Too many open files");
    assert_eq!(a.status()["settings"]["queues"], 1);
    a.reaches(&b);
    lab.sh.fails(&a.inside("ibtun link restart ibt0"), 2, &["cannot start with", "Too many"]);
    assert_eq!(lab.sh.run(&format!("grep -c restarting {log}")), "1\n");

    a.run("sysctl -w net.ipv6.conf.ibt0.disable_ipv6=1");
    let addresses = "['10.9.0.1/24', '10.8.0.1/24', 'fd08::1/64']\ntxring = 64\nmtu = 1400";
    replace(&lab, "ibt0.toml", &USUAL.replace("'10.9.0.1/24'", addresses));
    awaits_refusal(&a, "fd08::1");
    assert!(a.status()["mtu"] == 65520 && !a.run("ip address").contains("10.8.0.1"));
    a.reaches(&b);

    replace(&lab, "ibt0.toml", &format!("{USUAL}txring = 64"));
    awaits(&a, |status| status["settings"]["txring"] == 64 && status["config_warning"].is_null());
}

#[test]
#[ignore = "needs root"]
fn a_mistake_changes_nothing_also_for_the_next_daemon() {
    let lab = Lab::new();
    let [a, b] = hosts(&lab);
    let settings = a.status()["settings"].take();
    let _taken =
        a.within(|| Ok((TcpListener::bind("0.0.0.0:81")?, UdpSocket::bind("0.0.0.0:82")?)));
    for (file, words) in [
        (format!("{USUAL}mut = 9000"), "did you mean `mtu`?"),
        (USUAL.replace("eth1", "eht1"), "no device \"eht1\""),
        (USUAL.replace("'key'", "'kye'"), "kye"),
        (USUAL.replace("tcp", "verbs"), "no RDMA device"),
        (format!("{USUAL}port = 81"), ":81 is in use"),
        (format!("{USUAL}port = 82"), ":82 is in use"),
        (format!("{USUAL}mode = 'ethernet'"), "`mode` cannot change"),
        (format!("{USUAL}netns = 'other'"), "`netns` cannot change"),
        (format!("{USUAL}seed = '10.9.0.2'"), "the seed 10.9.0.2"),
        (String::new(), "local"),
    ] {
        replace(&lab, "ibt0.toml", &file);
        awaits_refusal(&a, words);
        a.kill("TERM");
        start(&a);
        awaits_refusal(&a, words);
        assert_eq!(a.status()["settings"], settings, "{file}");
        a.reaches(&b);
    }
    assert!(a.ibtun("metrics").contains("ibtun_file_refused{dev=\"ibt0\"} 1"));
    assert!(a.tries("ibtun doctor").contains("ibt0: the link keeps its previous settings"));
    replace(&lab, "ibt0.toml", USUAL);
    awaits(&a, |status| status["config_warning"].is_null());
}

#[test]
#[ignore = "needs root"]
fn a_file_is_applied_once_what_it_needs_has_appeared() {
    let lab = Lab::new();
    let [a, _b] = hosts(&lab);
    replace(&lab, "ibt0.toml", &format!("{USUAL}standby = '198.18.9.1'\nmtu = 9000"));
    awaits_refusal(&a, "198.18.9.1");
    a.run("ip address add 198.18.9.1/24 dev eth1");
    awaits(&a, |status| status["mtu"] == 9000 && status["config_warning"].is_null());
}

#[test]
#[ignore = "needs root"]
fn a_daemon_whose_saved_settings_do_not_work_either_waits_for_the_corrected_file() {
    let lab = Lab::new();
    let [a, b] = hosts(&lab);
    a.kill("KILL");
    lab.sh.run(&format!("mv {0} {0}2", lab.file("key")));
    start(&a);
    replace(&lab, "ibt0.toml", &USUAL.replace("'key'", "'key2'"));
    a.reaches(&b);
}

#[test]
#[ignore = "needs root"]
fn a_first_start_with_a_mistake_fails() {
    let lab = Lab::new();
    let (a, config) = (lab.site(1), lab.write("ibt0.toml", "mut = 9000"));
    lab.sh.fails(&a.inside(&format!("ibtun daemon ibt0 config {config} watch")), 1, &["`mtu`"]);
}

#[test]
#[ignore = "needs root"]
fn the_link_outlasts_a_trial_that_fails_at_any_step_for_lack_of_descriptors() {
    let lab = Lab::new();
    let [a, b] = hosts(&lab);
    let larger =
        |n| USUAL.replace("queues = 1", &format!("queues = 8\ntxring = 2\nrxring = 64\n# {n}"));
    replace(&lab, "ibt0.toml", &larger(0));
    awaits(&a, |status| status["settings"]["queues"] == 8);
    let needed = std::fs::read_dir(format!("/proc/{}/fd", a.pid())).unwrap().count();
    replace(&lab, "ibt0.toml", USUAL);
    awaits(&a, |status| status["settings"]["queues"] == 1);
    a.kill("TERM");

    // The last descriptors are opened after the trial has saved its state.
    let config = lab.file("ibt0.toml");
    let mut failures = 0;
    for limit in (needed - 20..needed).step_by(2) {
        replace(&lab, "ibt0.toml", &larger(limit));
        a.spawn(&format!("prlimit --nofile={limit} ibtun daemon ibt0 config {config} watch"));
        awaits(&a, |status| status["pid"].is_number());
        let has_fallen_back = a.status()["settings"]["queues"] == 1;
        a.kill("TERM");
        if !has_fallen_back {
            break;
        }
        failures += 1;
    }
    assert!(failures > 0);
    start(&a);
    a.reaches(&b);
}

#[test]
#[ignore = "needs root"]
fn a_restart_leaves_the_link_down_and_a_signal_does_not_override_a_refusal() {
    let lab = Lab::new();
    let [a, _b] = hosts(&lab);
    a.ibtun("link set ibt0 down");
    replace(&lab, "ibt0.toml", &format!("{USUAL}txring = 64"));
    awaits(&a, |status| status["settings"]["txring"] == 64);
    assert_eq!(a.ibtun("link show up"), "");

    replace(&lab, "ibt0.toml", &format!("{USUAL}txring = 64\nseed = '10.9.0.2'"));
    lab.sh.run(&format!("kill -HUP {}", a.pid()));
    lab.sh.insist(&format!("grep 'not reloaded: the seed' {}", lab.file("watch.log")));
}

#[test]
#[ignore = "needs root"]
fn a_trial_does_not_bring_back_a_link_that_was_deleted() {
    let lab = Lab::new();
    let (a, config) = (lab.site(1), lab.write("ibt0.toml", "fabric = 'tcp'\nlocal = '127.0.0.1'"));
    // This is how a daemon executes itself for a changed file.
    let trial = format!("env IBTUN_MODE=trial timeout 30 ibtun daemon ibt0 config {config} watch");
    lab.sh.fails(&a.inside(&trial), 1, &["is gone"]);
}

#[test]
#[ignore = "needs root"]
fn the_first_process_of_a_container_ends_on_sigterm_while_it_is_still_starting() {
    let lab = Lab::new();
    let (a, config) = (lab.site(1), lab.write("ibt0.toml", USUAL));
    let lease = Lease::take(&config);
    let daemon = format!("ibtun daemon ibt0 config {config} watch");
    a.ends_on_sigterm_as_init(&daemon, || lease.awaits_reader());
    assert!(lease.is_held());
}

/// cert-manager's CSI driver gives each pod a new name, no address, and a key file of mode 0440.
#[test]
#[ignore = "needs root"]
fn in_ethernet_mode_the_next_daemon_may_have_a_certificate_with_another_name() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let ([a, b], directory) = ([1, 2].map(|n| switch.host(n, 1)), lab.file(""));
    let issue = |name: &str, file: &str| {
        lab.sh.run(&format!(
            "cd {directory}; ibtun cert issue {name} address 192.0.2.99 ca ca
             install -m 440 ca/{name}.crt {file}.crt; install -m 440 ca/{name}.key {file}.key"
        ));
        format!(
            "fabric = 'tcp'\nlocal = 'eth1'\nmode = 'ethernet'\nsubnet = '10.9.0.0/24'\ndiscover = true\n\
             tls-ca = 'ca/ca.crt'\ntls-cert = '{file}.crt'\ntls-key = '{file}.key'"
        )
    };
    lab.sh.run(&format!("ibtun cert init {directory}/ca"));
    b.run(&format!("ibtun link add ibt0 config {} up", lab.write("b.toml", &issue("other", "b"))));
    replace(&lab, "ibt0.toml", &issue("first", "a"));
    start(&a);
    a.reaches(&b);
    let stream = Stream::start(&a, &b);
    a.kill("TERM");
    issue("second", "a");
    start(&a);
    stream.end();
}
