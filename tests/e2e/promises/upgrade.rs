//! A link that a release started keeps its device, settings and neighbours through an upgrade.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::recorded;
use crate::lab::{Lab, Node};

/// One of the run-time files of a link that has a daemon.
fn runtime_file(node: &Node<'_>, extension: &str) -> PathBuf {
    Path::new(node.status()["log_file"].as_str().unwrap()).with_extension(extension)
}

/// Leaves a device as a killed daemon of `release` would, with this recorded state, and has
/// `start` take it over. Checks that the link then has the settings and neighbours of the recording.
fn take_over(release: &str, state: &str, reads_file: bool, start: impl Fn(&Node<'_>)) {
    let lab = Lab::new();
    let (node, mode) = (lab.site(1), if state.contains("ethernet") { "ethernet" } else { "ip" });
    lab.sh.run(&format!(
        "{} ibtun link add ibt0 fabric tcp local 198.51.100.1 netns {} mode {mode} mtu 9000 up",
        lab.under, node.ns
    ));
    let (device, path) = (node.status()["ifindex"].take(), runtime_file(&node, "json"));
    node.kill("KILL");

    let moved = |name: &str| {
        let text = recorded(&format!("{release}/{name}"));
        text.replace("/etc/ibtun/", &lab.file("")).replace("\"c1\"", &format!("\"{}\"", node.ns))
    };
    let key = lab.write("ibt0.key", &moved("ibt0.key"));
    lab.write("ibt0.toml", &moved("showconf.toml"));
    std::fs::write(path, moved(state)).unwrap();
    start(&node);

    let status = node.status();
    let has = |expected: Value| {
        for (name, value) in expected.as_object().unwrap() {
            assert_eq!(&status["settings"][name], value, "`{name}` of {release}/{state}");
        }
    };
    assert_eq!((&status["ifindex"], &status["mode"]), (&device, &mode.into()));
    if state == "state-defaults.json" {
        let is_auto = release == "d63641b";
        has(json!({"port": 4755, "queues": 1, "encrypt": "off", "busy-poll-auto": is_auto}));
        return;
    }
    has(json!({
        "local": "198.51.100.1", "port": 4756, "fabric": "tcp", "mtu": 9000, "queues": 3,
        "address": ["10.9.0.1/24", "fd09::1/64"], "txring": 32, "rxring": 64, "offload": false,
        "busy-poll": 5, "cpus": "0", "tos": 104, "peer-timeout": 25, "network-id": 12,
        "discover": true, "seed": ["198.51.100.8", "198.51.100.9:9"], "key-file": key,
        "allow": ["198.51.100.0/25", "198.51.100.200/32"], "log": "warn",
    }));
    if release == "d63641b" {
        has(json!({
            "locals": ["198.51.100.1", "198.51.100.11"], "standby": ["198.51.100.21"],
            "subnet": ["10.8.0.0/24"], "receive": "own", "peer": ["198.51.100.7", "node5"],
            // The recording has `prefer`, which is now read as `on`.
            "encrypt": "on",
        }));
        let shown = node.ibtun("link showconf ibt0");
        assert!(shown.contains(r#""10.9.0.6" = ["node6:4756", "198.51.100.16:4756"]"#), "{shown}");
    } else {
        // Saved state keeps its meaning, but a config file that leaves a setting out gets today's default.
        let is_from_file = reads_file && state.contains("from-file");
        has(json!({"encrypt": if is_from_file { "on" } else { "off" }}));
    }
    for (address, endpoint) in [("10.9.0.2", "198.51.100.2:4756"), ("fd09::3", "198.51.100.3:9")] {
        assert_eq!(node.json(&format!("neigh get {address} dev ibt0"))[0]["lladdr"], endpoint);
    }
    assert!(!node.ibtun("neigh show").contains("10.9.0.4"), "it was deleted");
    let shown = node.run("ip address show ibt0; ip route");
    assert!(shown.contains("10.9.0.1/24") && shown.contains("fd09::1/64"), "{shown}");
    assert_eq!(shown.contains("ether 02:00:00:00:00:01"), mode == "ethernet", "{shown}");
    assert_eq!(shown.contains("10.20.0.0/16 via 10.9.0.2"), state.contains("from-file"), "{shown}");
}

/// `reads_file` says whether `start` has the link read its config file again.
fn take_over_each_recorded_state(reads_file: bool, start: impl Fn(&Node<'_>)) {
    for release in ["27c7474", "d63641b"] {
        for state in ["state-defaults.json", "state.json", "state-from-file.json"] {
            take_over(release, state, reads_file, &start);
        }
    }
    take_over("d63641b", "state-ethernet.json", reads_file, &start);
}

#[test]
#[ignore = "needs root"]
fn link_add_takes_over_a_device_from_each_recorded_saved_state() {
    take_over_each_recorded_state(true, |node| {
        node.take_over();
        node.ibtun("link wait ibt0 timeout 60");
    });
}

#[test]
#[ignore = "needs root"]
fn so_does_a_daemon_that_is_executed_as_the_releases_execute_their_successors() {
    take_over_each_recorded_state(false, |node| {
        let (Lab { sh, under, .. }, ns) = (node.lab, &node.ns);
        sh.run(&format!(
            "IBTUN_MODE=restarted setsid {under} ibtun daemon name ibt0 netns /run/netns/{ns} \
             &>\"$IBTUN_RUNTIME_DIR\"/../successor.log &"
        ));
        sh.insist(&format!("ibtun -n {ns} link show ibt0 | grep ' pid '"));
        node.ibtun("link wait ibt0 timeout 60");
    });
}

/// Puts a stand-in for a daemon of 27c7474 in the place of a link's own. It gives that release's
/// recorded status. When it is told to restart, it agrees, and ends if it `is_replaced`.
fn imitate_27c7474(node: &Node<'_>, is_replaced: bool) -> std::thread::JoinHandle<()> {
    let socket = runtime_file(node, "sock");
    node.kill("KILL");
    std::fs::remove_file(&socket).unwrap();
    let listener = UnixListener::bind(socket).unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut request = String::new();
            let _ = BufReader::new(&client).read_line(&mut request);
            let is_restart = request == "{\"restart\":{\"changes\":[]}}\n";
            let answer =
                if is_restart { r#"{"Ok":null}"#.into() } else { recorded("27c7474/status.json") };
            // A client that only asks who listens has gone by now.
            let _ = client.write_all(answer.as_bytes());
            if is_restart && is_replaced {
                return;
            }
        }
    })
}

#[test]
#[ignore = "needs root"]
fn a_command_that_cannot_understand_an_old_daemon_says_to_restart_the_link() {
    let lab = Lab::new();
    let node = lab.link(1, "");
    imitate_27c7474(&node, false);
    let advice = "ibtun link restart ibt0";
    lab.sh.fails(&node.inside("ibtun link show ibt0"), 2, &["another version", advice]);
    let metrics = node.ibtun("metrics");
    let is_up = metrics.contains(r#"ibtun_daemon_up{dev="ibt0"} 1"#);
    assert!(is_up && metrics.contains(advice), "{metrics}");
    let findings = node.tries("ibtun doctor");
    assert!(findings.contains(advice), "{findings}");
    // The stand-in stays, as a daemon does whose program file has not been replaced.
    lab.sh.fails(&node.inside(advice), 2, &["has restarted", "replace that file"]);
}

#[test]
#[ignore = "needs root"]
fn link_restart_works_on_a_daemon_whose_status_it_cannot_understand() {
    let lab = Lab::new();
    let node = lab.link(1, "");
    let (old, outcome) = (imitate_27c7474(&node, true), lab.file("outcome"));
    let restart = format!("ibtun -n {} link restart ibt0", node.ns);
    lab.sh.run(&format!("(set +e; {restart}; echo status $?) &>{outcome} &"));
    let said = || std::fs::read_to_string(&outcome).unwrap_or_default();
    crate::lab::until("the request to restart", || old.is_finished() || !said().is_empty());
    assert!(old.is_finished(), "{}", said());
    node.take_over();
    assert_eq!(lab.sh.insist(&format!("grep status {outcome}")), "status 0\n", "{}", said());
}
