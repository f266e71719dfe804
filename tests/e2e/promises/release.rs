//! The released program, and how to compare a link of its with one of this build's.

use serde_json::{Value, json};

use crate::lab::{Lab, Node, quote};

/// The program under test, as the lab's shell finds it.
pub const THIS_BUILD: &str = "ibtun";

/// The path of one of the release's files.
pub fn file(name: &str) -> String {
    let directory = std::env::var("IBTUN_TEST_RELEASE").expect("run `tools/test promises`");
    format!("{directory}/{name}")
}

/// The released program, as a word for the shell.
pub fn program() -> String {
    quote(&file("ibtun"))
}

/// Has `program` add the link of `node`, and bring it up.
#[track_caller]
pub fn start(program: &str, node: &Node<'_>, settings: &str) {
    let (under, arguments) = (&node.lab.under, node.arguments(settings));
    node.lab.sh.run(&format!("{under} {program} link add {arguments} up"));
}

/// Has `program` add a link from a config file, and bring it up.
#[track_caller]
pub fn start_from_file(program: &str, lab: &Lab, path: &str) {
    lab.sh.run(&format!("{} {program} link add ibt0 config {path} up", lab.under));
}

/// Writes a key file that is the same for every link, and gives its path.
pub fn key_file(lab: &Lab) -> String {
    lab.write("key", "a secret that is long enough")
}

/// A value other than the default for each setting that the lab leaves open.
pub fn every_setting(lab: &Lab) -> String {
    format!(
        "port 4756 txring 32 rxring 64 cpus 0 mtu 9000 offload off busy-poll 5 tos 104 \
         peer-timeout 25 network-id 12 discover on seed 198.51.100.8 seed 198.51.100.9:9 \
         allow 198.51.100.0/25 allow 198.51.100.200 key-file {} log warn",
        key_file(lab)
    )
}

/// All that a user has told a link, as `program` and the kernel show it.
pub fn configuration(program: &str, node: &Node<'_>) -> Value {
    let show = |words| node.lab.sh.json(&format!("{program} -n {} -j {words}", node.ns));
    let link = show("-d link show ibt0")[0].take();
    let neighbours = show("neigh show dev ibt0");
    let is_permanent = |neighbour: &&Value| neighbour["state"][0] == "PERMANENT";
    let mut permanent = serde_json::Map::new();
    for neighbour in neighbours.as_array().unwrap().iter().filter(is_permanent) {
        permanent.insert(neighbour["dst"].as_str().unwrap().into(), neighbour["lladdr"].clone());
    }
    assert!(link["settings"].is_object() && link["pid"].is_u64(), "{link}");
    json!({
        "settings": link["settings"],
        "config": link["config"],
        "mtu": link["mtu"],
        "neighbours": permanent,
        "addresses": node.run("ip -o address show ibt0 scope global | awk '{ print $4 }' | sort"),
        "routes": node.run("ip route show proto static; ip -6 route show proto static"),
    })
}

/// Checks that `new` has each of the values in `old`. It may have more keys.
#[track_caller]
pub fn assert_keeps(old: &Value, new: &Value) {
    assert!(keeps(old, new), "the release has {old:#}\nbut this build has {new:#}");
}

fn keeps(old: &Value, new: &Value) -> bool {
    match old {
        Value::Object(members) => members.iter().all(|(key, value)| keeps(value, &new[key])),
        _ => old == new,
    }
}
