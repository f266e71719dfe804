//! `monitor`, `metrics`, `peer ping`, the log and the shell.

use serde_json::{Value, json};

use crate::lab::{Lab, eventually, until};

#[test]
#[ignore = "needs root"]
fn monitor_follows_a_link_through_its_whole_life() {
    let lab = Lab::new();
    let (a, b) = (lab.site(1), lab.link(2, ""));
    let [lines, text] = ["lines", "text"].map(|name| lab.write(name, ""));
    a.spawn(&format!("ibtun -j monitor >{lines}"));
    a.spawn(&format!("ibtun monitor >{text}"));
    let hears = |wanted: Value, words: &str| {
        eventually(|| {
            let [lines, text] = [&lines, &text].map(|path| std::fs::read_to_string(path).unwrap());
            let mut events =
                lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            let is_it = |it: Value| {
                it["dev"] == "ibt0"
                    && wanted.as_object().unwrap().iter().all(|(key, value)| it[key] == *value)
            };
            (events.any(is_it) && text.contains(words))
                .then_some(())
                .ok_or(format!("{wanted} in {lines}{text}"))
        });
    };
    a.start("");
    hears(json!({"event": "link", "state": "DOWN"}), "[LINK] ibt0 state DOWN mtu 65520\n");
    a.run("ip link set ibt0 up");
    hears(json!({"event": "link", "state": "UP"}), "state UP");
    a.list(&b);
    hears(
        json!({"event": "neigh", "dst": "10.9.0.2", "state": ["PERMANENT"]}),
        "[NEIGH] 10.9.0.2 dev ibt0 lladdr 198.51.100.2:4755 PERMANENT\n",
    );
    a.spawn("ping 10.9.0.2");
    hears(
        json!({"event": "error", "code": "unlisted"}),
        "[ERROR] 198.51.100.2:4755 dev ibt0: the peer does not list",
    );
    b.list(&a);
    hears(json!({"event": "connection", "direction": "inbound", "state": "OPEN"}), "inbound queue");
    a.ibtun("peer reset 198.51.100.2 dev ibt0");
    hears(json!({"event": "connection", "direction": "outbound", "state": "CLOSED"}), "CLOSED");
    a.kill("KILL");
    hears(json!({"state": "NO-DAEMON"}), "NO-DAEMON");
    a.start("mtu 2000");
    hears(json!({"state": "UP", "mtu": 2000}), "mtu 2000");
    a.ibtun("link del ibt0");
    hears(json!({"state": "DELETED"}), "DELETED");
}

#[test]
#[ignore = "needs root"]
fn a_stopped_daemon_hides_no_other_link_and_a_monitor_ends_with_a_device_that_has_none() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    a.ibtun("link add other fabric tcp local 127.0.0.1");
    a.freeze();
    let shown = a.run("ibtun -br link 2>&1; ibtun link del other");
    assert!(shown.contains("ibt0 does not answer") && shown.contains("\nother"), "{shown}");
    a.kill("KILL");

    let said = lab.write("said", "");
    a.spawn(&format!("ibtun monitor dev ibt0 >{said}; echo ended >>{said}"));
    // The monitor waits on its channel, in a futex, only once it has found the device.
    lab.sh.insist(&format!("ip netns pids {} | xargs -I@ cat /proc/@/wchan | grep futex", a.ns));
    a.ibtun("link del ibt0");
    let heard = || std::fs::read_to_string(&said).unwrap();
    until("its end", || {
        heard()
            .split_once(' ')
            .is_some_and(|(_, rest)| rest == "[LINK] ibt0 state DELETED mtu 65520\nended\n")
    });
}

#[test]
#[ignore = "needs root"]
fn promtool_accepts_the_metrics_and_they_agree_with_the_counters() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    a.pings(&b);
    a.run(r#"ibtun link add 'a"b\c' fabric tcp local 127.0.0.1"#);
    let metrics = || a.run("ibtun metrics | promtool check metrics; ibtun metrics");
    let (shown, status) = (metrics(), a.comes_to_rest());
    a.ibtun(r#"link del 'a"b\c'"#);
    for line in [
        r#"ibtun_carrier{dev="a\"b\\c"} 0"#,
        r#"ibtun_carrier{dev="ibt0"} 1"#,
        // The greeting, and the ping.
        r#"ibtun_tx_slots_total{dev="ibt0",event="posted"} 2"#,
        r#"ibtun_peer_rx_bytes_total{dev="ibt0",peer="198.51.100.2:4755"} 84"#,
    ] {
        assert!(shown.lines().any(|it| it == line), "{line} in {shown}");
    }
    let groups = status.as_object().unwrap().iter().skip_while(|(key, _)| *key != "tx_slots");
    for name in groups.flat_map(|(_, group)| group.as_object().unwrap().keys()) {
        assert!(shown.contains(name), "{name}");
    }
    a.kill("TERM");
    assert!(metrics().contains("ibtun_daemon_up{dev=\"ibt0\"} 0\n"));
}

#[test]
#[ignore = "needs root"]
fn peer_ping_says_why_a_handshake_fails_and_disturbs_no_connection() {
    let lab = Lab::new();
    let key = format!("key-file {}", lab.write("key", "a secret that is long enough"));
    let [a, b] = lab.mesh([key.as_str(); 2]);
    a.pings(&b);
    assert_eq!(a.json("peer ping 198.51.100.2 dev ibt0")[0]["mtu"], 65520);
    let ping = |endpoint| format!("ibtun -n {} peer ping {endpoint} dev ibt0", a.ns);
    lab.sh.fails(&ping("198.51.100.2:9"), 2, &["198.51.100.2:9: nothing listens"]);
    lab.sh.fails(&ping("2001:db8::2"), 1, &["one IP version"]);
    a.pings(&b);
    let shown = a.ibtun("peer");
    assert!(
        shown.contains("CONNECTED") && shown.contains(" s fill ") && a.peer(2)["reconnects"] == 0,
        "{shown}"
    );
}

#[test]
#[ignore = "needs root"]
fn the_log_level_changes_at_run_time() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    let log = || std::fs::read_to_string(a.status()["log_file"].as_str().unwrap()).unwrap();
    a.pings(&b);
    assert!(log().contains("listening") && !log().contains("DEBUG"));
    a.run("ibtun link set ibt0 log debug; ibtun peer reset 198.51.100.2 dev ibt0");
    until("a line", || log().contains("closed peer=198.51.100.2:4755"));
}

#[test]
#[ignore = "needs root"]
fn a_closed_pipe_is_no_error_and_the_shell_completes_every_word_of_the_help() {
    let lab = Lab::new();
    let a = lab.link(1, "");
    let pipe = lab.file("pipe");
    a.run(&format!("mkfifo {pipe}"));
    for command in ["help", "-s -d link", "monitor", "metrics"] {
        // A pipe opens for writing only while it has a reader, so one is opened and then closed.
        assert_eq!(a.run(&format!("exec 4<>{pipe} 3>{pipe} 4<&-; ibtun {command} >&3")), "");
    }
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/ibtun.bash");
    let complete = |line: &str| {
        a.run(&format!(
        ". {script}; COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _ibtun; echo ${{COMPREPLY[*]}}"
    ))
    };
    assert_eq!(complete("ibtun -s l set ib"), "ibt0\n");
    assert_eq!(complete("ibtun link set ibt0 fabric v"), "verbs\n");
    assert_eq!(complete("ibtun m"), "monitor metrics\n");
    assert_eq!(complete("ibtun link delete ib"), "ibt0\n");
    assert_eq!(complete("ibtun link set ibt0 tx"), "\n");
    assert_eq!(complete("ibtun link restart ibt0 tx"), "txring\n");
    let (offered, help) = (complete("ibtun link add a ''"), a.ibtun("link help"));
    let manual = include_str!("../../../docs/settings.md");
    let page = include_str!("../../../packaging/ibtun.8").replace("\\-", "-");
    for name in ibtun::config::Settings::names() {
        assert!(offered.split_whitespace().any(|word| word == name), "{name} in {offered}");
        assert!(
            help.contains(&format!("    {name} "))
                && manual.contains(&format!("`{name} "))
                && page.contains(name),
            "{name}"
        );
    }
}
