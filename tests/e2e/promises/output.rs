//! A script that reads the JSON or the metrics of a release can read this build's.
//!
//! What the program prints is reduced to facts, such as `link show: [].pid is an integer`. No fact
//! that was recorded from a release may be missing. `tests/recorded/README.md` says how to record.

use std::collections::BTreeSet;

use serde_json::Value;

use super::recorded;
use crate::lab::authority::Authority;
use crate::lab::{Flows, Lab, Node, PATIENT, Switch, eventually, fabric, until};

/// The labels whose values are names of counters. The values of other labels depend on the network.
const NAMING_LABELS: [&str; 5] = ["event", "cause", "reason", "kind", "table"];

#[derive(Default)]
struct Facts(BTreeSet<String>);

impl Facts {
    /// Notes the path and the type of each value within `value`.
    fn note_json(&mut self, path: &str, value: &Value) {
        // The command reference says that these may change.
        if path.contains(".rings") || path.contains(".receivers") {
            return;
        }
        self.0.insert(format!("{path} is there"));
        let kind = match value {
            // It stands for a value of any type.
            Value::Null => return,
            Value::Bool(_) => "a boolean",
            Value::Number(number) if number.is_f64() => "a fraction",
            Value::Number(_) => "an integer",
            Value::String(_) => "a string",
            Value::Array(items) => {
                for item in items {
                    self.note_json(&format!("{path}[]"), item);
                }
                "an array"
            }
            Value::Object(members) => {
                for (key, member) in members {
                    self.note_json(&format!("{path}.{key}"), member);
                }
                "an object"
            }
        };
        self.0.insert(format!("{path} is {kind}"));
    }

    /// Notes the type of each metric, and each of its labels with their values.
    fn note_metrics(&mut self, text: &str) {
        for line in text.lines() {
            if let Some((name, kind)) =
                line.strip_prefix("# TYPE ").and_then(|it| it.split_once(' '))
            {
                self.0.insert(format!("metrics: {name} is a {kind}"));
            } else if !line.starts_with('#') {
                let (name, rest) = line.split_once('{').unwrap();
                for label in rest.split_once('}').unwrap().0.split(',') {
                    let key = label.split_once('=').unwrap().0;
                    let label = if NAMING_LABELS.contains(&key) { label } else { key };
                    self.0.insert(format!("metrics: {name} has {label}"));
                }
            }
        }
    }

    /// Runs a command in the namespace of `node`, and notes its JSON.
    fn note_command(&mut self, node: &Node<'_>, words: &str) {
        let printed = node.lab.sh.json(&node.inside(&format!("ibtun -j {words}")));
        self.note_json(&format!("{words}: "), &printed);
    }

    fn note_events(&mut self, path: &str, kinds: &[&str]) {
        for event in events(path, kinds) {
            if let Some(kind) = kinds.iter().find(|kind| event["event"] == **kind) {
                self.note_json(&format!("monitor, {kind}: "), &event);
            }
        }
    }

    /// Checks that each fact in these recorded files holds, or else records the facts.
    #[track_caller]
    fn assert_include(&self, files: &[&str]) {
        if let Ok(path) = std::env::var("IBTUN_TEST_RECORD") {
            // A key that has a type is also there.
            let is_implied = |fact: &str| {
                let start = fact.strip_suffix("there").map(|start| format!("{start}a"));
                start.is_some_and(|start| self.0.iter().any(|it| it.starts_with(&start)))
            };
            let lines = self.0.iter().filter(|fact| !is_implied(fact));
            std::fs::write(path, lines.flat_map(|fact| [fact, "\n"]).collect::<String>()).unwrap();
            return;
        }
        for file in files {
            let promised = recorded(file);
            let broken: Vec<_> = promised.lines().filter(|fact| !self.0.contains(*fact)).collect();
            assert!(!promised.is_empty() && broken.is_empty(), "not true of {file}: {broken:#?}");
        }
    }
}

/// The events in a monitor's file, once there is one of each of these kinds.
fn events(path: &str, kinds: &[&str]) -> Vec<Value> {
    eventually(|| {
        let text = std::fs::read_to_string(path).unwrap();
        let events: Vec<Value> = text.lines().flat_map(serde_json::from_str).collect();
        let is_heard = |kind: &&str| events.iter().any(|event| event["event"] == *kind);
        if kinds.iter().all(is_heard) { Ok(events) } else { Err(format!("{kinds:?} in {text}")) }
    })
}

#[test]
#[ignore = "needs root"]
fn the_json_keys_and_metrics_of_a_link_in_ip_mode_stay() {
    let lab = Lab::new();
    let key = lab.write("key", "a secret that is long enough");
    let a = lab.site(1);
    let settings = format!(
        "local = '198.51.100.1'\nfabric = '{}'\nnetns = '{}'\naddress = '10.9.0.1/24'\nqueues = 1
         cpus = '0'\npeer-timeout = 25\nseed = '198.51.100.2'\nallow = '198.51.100.9'
         key-file = '{key}'",
        fabric(),
        a.ns
    );
    let file = lab.write("ibt0.toml", &settings);
    lab.sh.run(&format!("{} ibtun link add ibt0 config {file} up", lab.under));
    let heard = lab.write("events", "");
    a.spawn(&format!("ibtun -j monitor dev ibt0 >{heard}"));
    events(&heard, &["link"]);

    // One peer works. The other does not list this link, which gives errors to show and to cure.
    let [working, refusing] = [2, 3].map(|n| lab.link(n, &format!("{PATIENT} key-file {key}")));
    a.list(&working);
    a.list(&refusing);
    working.list(&a);
    a.pings(&working);
    a.tries("ping -c 1 -W 0.1 10.9.0.3");
    a.awaits_error(3, &["unlisted"]);

    let mut facts = Facts::default();
    for object in ["link", "peer"] {
        for options in ["", "-s ", "-d "] {
            facts.note_command(&a, &format!("{options}{object} show"));
        }
    }
    for words in ["neigh show", "neigh get 10.9.0.2 dev ibt0", "peer ping 198.51.100.2 dev ibt0"] {
        facts.note_command(&a, words);
    }
    facts.note_metrics(&a.run("ibtun metrics"));
    facts.note_events(&heard, &["link", "neigh", "connection", "error"]);
    let (status, findings) =
        lab.sh.attempt(&format!("{} ibtun -n {} -j doctor 2>/dev/null", lab.under, a.ns));
    assert_eq!(status, 2, "{findings}");
    facts.note_json("doctor: ", &serde_json::from_str(&findings).unwrap());

    // No host has this address, so the link says what it waits for.
    a.spawn("ibtun daemon waiting fabric tcp local 198.51.100.77");
    let show = a.inside("ibtun -j link show waiting");
    until("the waiting link", || lab.sh.attempt(&show).1.contains("198.51.100.77 "));
    facts.note_command(&a, "link show waiting");
    facts.assert_include(&["27c7474/output.txt", "d63641b/output.txt"]);
}

#[test]
#[ignore = "needs root"]
fn the_json_keys_and_metrics_of_rails_and_ethernet_mode_stay() {
    let lab = Lab::new();
    let switch = Switch::new(&lab);
    let [a, b] = switch.pair(2, "local eth1 local eth2 mode ethernet queues 2");
    let heard = lab.write("events", "");
    a.spawn(&format!("ibtun -j monitor dev ibt0 >{heard}"));
    events(&heard, &["link"]);
    let _flows = Flows::start(&a, &b);
    a.awaits_paths(&["ACTIVE"; 2]);

    let mut facts = Facts::default();
    facts.note_command(&a, "peer ping 198.18.1.2 dev ibt0 size 1000");
    switch.plug(&a, 2, false);
    a.awaits_paths(&["ACTIVE", "FAILED"]);
    facts.note_events(&heard, &["rail", "path"]);
    a.ibtun("neigh add 10.9.0.3 lladdr 198.18.1.3 lladdr 198.18.2.3 dev ibt0");
    // This host has no route to a name server.
    a.ibtun("link set ibt0 peer nobody.invalid");
    until("the failed lookup", || a.status()["unresolved"].is_object());
    for words in ["-d link show", "-s peer show", "neigh show", "-s fdb show"] {
        facts.note_command(&a, words);
    }
    facts.note_metrics(&a.run("ibtun metrics"));

    let links = lab.sh.json(&a.inside("ibtun -j -all link show"));
    let netns = links.as_array().unwrap().iter().find_map(|link| link.get("netns"));
    facts.note_json("-all link show: [].netns", netns.unwrap());
    facts.assert_include(&["d63641b/output-rails.txt"]);
}

#[test]
#[ignore = "needs root"]
fn the_json_keys_and_metrics_of_a_link_with_a_certificate_stay() {
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root");
    let [a, b] = lab.mesh([&authority.member(1), &authority.member(2)]);
    a.pings(&b);

    let mut facts = Facts::default();
    for words in ["link show", "-s -d link show", "peer show"] {
        facts.note_command(&a, words);
    }
    facts.note_metrics(&a.run("ibtun metrics"));
    let shown = lab.sh.json(&format!("ibtun -j cert show {}", authority.root));
    facts.note_json("cert show: ", &shown);
    facts.assert_include(&["unreleased/output-certificates.txt"]);
}

#[test]
#[ignore = "needs root"]
fn the_json_keys_of_selftest_stay() {
    let lab = Lab::new();
    let mut facts = Facts::default();
    let report = lab.sh.json(&format!("{} ibtun -j selftest fabric tcp queues 1", lab.under));
    facts.note_json("selftest: ", &report);
    facts.assert_include(&["d63641b/output-selftest.txt"]);
}
