//! A certificate for each host. The tests that depend on the fabric are in `portable`.

mod addresses;
mod command;
mod faults;
mod lifecycle;

use serde_json::Value;

use crate::lab::authority::Issued;
use crate::lab::{Node, eventually};

/// Waits until `node` shows that the certificate of its peer `other` is this one.
#[track_caller]
fn awaits_certificate(node: &Node<'_>, other: &Node<'_>, issued: &Issued) {
    eventually(|| {
        let peer = node.peer(other.n);
        let is_shown = peer["certificate"]["expires"] == issued.expires;
        if is_shown { Ok(()) } else { Err(format!("the expiry {} in {peer}", issued.expires)) }
    });
}

/// What `doctor` finds wrong with a link, or warns of.
fn complaints(node: &Node<'_>) -> Vec<Value> {
    let command = format!("{} ibtun -n {} -j doctor 2>/dev/null", node.lab.under, node.ns);
    let findings: Vec<Value> = serde_json::from_str(&node.lab.sh.attempt(&command).1).unwrap();
    findings.into_iter().filter(|finding| finding["status"] != "ok").collect()
}

/// Waits until `doctor` has a complaint with all of these phrases, and returns it.
#[track_caller]
fn awaits_complaint(node: &Node<'_>, phrases: &[&str]) -> Value {
    eventually(|| {
        let complaints = complaints(node);
        let is_it = |finding: &&Value| {
            phrases.iter().all(|phrase| finding["message"].as_str().unwrap().contains(phrase))
        };
        let found = complaints.iter().find(is_it).cloned();
        found
            .ok_or_else(|| format!("{phrases:?} at link {} in {}", node.n, Value::from(complaints)))
    })
}
