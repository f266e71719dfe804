//! A script that reads the release's JSON or metrics can read this build's.
//!
//! Each program is put through the same events. What it prints is reduced to facts, such as
//! `link show: .drops.loop is an integer`, and no fact of the release may be missing.

use std::collections::BTreeSet;

use serde_json::Value;

use super::release::{self, THIS_BUILD};
use crate::lab::{Lab, Node, PATIENT, eventually, fabric, until};

#[derive(Default)]
struct Facts(BTreeSet<String>);

impl Facts {
    /// Notes the path and the type of each value within `value`.
    fn note_json(&mut self, path: &str, value: &Value) {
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
                    self.0.insert(format!("metrics: {name} has {label}"));
                }
            }
        }
    }

    /// Runs a command in the namespace of `node`, and notes its JSON.
    fn note_command(&mut self, node: &Node<'_>, cli: &str, words: &str) {
        let printed = node.lab.sh.json(&node.inside(&format!("{cli} -j {words}")));
        self.note_json(&format!("{words}: "), &printed);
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

/// What the program `cli` prints about links that the program `daemon` runs.
fn observe(daemon: &str, cli: &str) -> Facts {
    let lab = Lab::new();
    let key = release::key_file(&lab);
    let a = lab.site(1);
    let settings = format!(
        "local = '198.51.100.1'\nfabric = '{}'\nnetns = '{}'\naddress = '10.9.0.1/24'\nqueues = 1
         cpus = '0'\npeer-timeout = 25\nseed = '198.51.100.9'\nallow = '198.51.100.9'
         key-file = '{key}'",
        fabric(),
        a.ns
    );
    release::start_from_file(daemon, &lab, &lab.write("ibt0.toml", &settings));
    let heard = lab.write("events", "");
    a.spawn(&format!("{cli} -j monitor dev ibt0 >{heard}"));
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
    for object in ["link", "neigh", "peer"] {
        for options in ["", "-s ", "-d ", "-s -d "] {
            facts.note_command(&a, cli, &format!("{options}{object} show"));
        }
    }
    facts.note_command(&a, cli, "neigh get 10.9.0.2 dev ibt0");
    facts.note_command(&a, cli, "peer ping 198.51.100.2 dev ibt0");
    facts.note_metrics(&a.run(&format!("{cli} metrics")));
    for event in events(&heard, &["link", "neigh", "connection", "error"]) {
        facts.note_json(&format!("monitor, {}: ", event["event"]), &event);
    }
    let (status, findings) =
        lab.sh.attempt(&format!("{} {cli} -n {} -j doctor 2>/dev/null", lab.under, a.ns));
    assert_eq!(status, 2, "{findings}");
    facts.note_json("doctor: ", &serde_json::from_str(&findings).unwrap());

    // No host has this address, so the link says what it waits for.
    a.spawn(&format!("{daemon} daemon waiting fabric tcp local 198.51.100.77"));
    let show = a.inside(&format!("{cli} -j link show waiting"));
    until("the waiting link", || lab.sh.attempt(&show).1.contains("198.51.100.77 "));
    facts.note_command(&a, cli, "-s -d link show waiting");
    facts
}

#[test]
#[ignore = "needs root and a release"]
fn every_json_key_and_metric_of_the_release_is_still_printed_with_its_type() {
    let released = release::program();
    let Facts(promised) = observe(&released, &released);
    // These appear only if the events have had their effect.
    for fact in [
        "-d link show: [].config is a string",
        "-s -d link show waiting: [].waiting_for is a string",
        "peer show: [].last_error.code is a string",
        "-d peer show: [].receivers[].queue is an integer",
        "monitor, \"connection\": .direction is a string",
        "doctor: [].on is a string",
        "metrics: ibtun_drops_total has reason=\"ring_full\"",
    ] {
        assert!(promised.contains(fact), "{fact} is not among {promised:#?}");
    }

    // An upgrade restarts no link, so the new commands also meet the old daemon.
    for daemon in [THIS_BUILD, &released] {
        let Facts(kept) = observe(daemon, THIS_BUILD);
        let broken: Vec<_> = promised.difference(&kept).collect();
        assert!(broken.is_empty(), "with {daemon} as the daemon, no longer true: {broken:#?}");
    }
}
