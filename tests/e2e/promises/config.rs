//! A config file of the release means the same to this build.

use serde_json::Value;

use super::release::{self, THIS_BUILD};
use crate::lab::{Lab, Node, fabric, quote};

/// Has each program make a link from `text`, checks that they agree, and returns what they made.
#[track_caller]
fn opens_whole(node: &Node<'_>, text: &str) -> Value {
    let lab = node.lab;
    let path = lab.write("ibt0.toml", text);
    let [old, new] = [&release::program(), THIS_BUILD].map(|program| {
        assert_eq!(lab.sh.run(&format!("{program} config check {path}")), "");
        release::start_from_file(program, lab, &path);
        let made = release::configuration(program, node);
        node.run(&format!("{program} link del ibt0"));
        made
    });
    release::assert_keeps(&old, &new);
    new
}

#[test]
#[ignore = "needs root and a release"]
fn the_released_example_file_opens_whole_as_it_is_and_with_every_line_in_use() {
    let lab = Lab::new();
    let node = lab.site(1);
    let example = release::file("ibt0.toml");
    assert_eq!(lab.sh.run(&format!("ibtun config check {}", quote(&example))), "");

    lab.sh.run(&format!("{} ip address add 192.0.2.1/24 dev {}", lab.under, lab.wire));
    let mut lines = vec![format!("netns = '{}'", node.ns)];
    for line in std::fs::read_to_string(example).unwrap().lines() {
        let setting = line.strip_prefix("# ").filter(|rest| rest.contains(" = ")).unwrap_or(line);
        lines.push(match setting.split_once(" = ") {
            Some(("fabric", _)) => format!("fabric = '{}'", fabric()),
            Some(("key-file", _)) => format!("key-file = '{}'", release::key_file(&lab)),
            _ => setting.into(),
        });
    }
    let made = opens_whole(&node, &lines.join("\n"));
    assert_eq!(made["neighbours"]["10.9.0.2"], "192.0.2.2:4755");
    assert!(made["routes"].as_str().unwrap().contains("10.20.0.0/16 via 10.9.0.2"), "{made}");
}

#[test]
#[ignore = "needs root and a release"]
fn what_the_released_showconf_prints_for_a_link_with_every_setting_opens_whole() {
    let lab = Lab::new();
    let (node, program) = (lab.site(1), release::program());
    release::start(&program, &node, &release::every_setting(&lab));
    node.run(&format!(
        "{program} neigh add 10.9.0.2 lladdr 198.51.100.2 dev ibt0
         {program} neigh add fd09::3 lladdr 198.51.100.3:9 dev ibt0"
    ));
    let original = release::configuration(&program, &node);
    let shown = node.run(&format!("{program} link showconf ibt0; {program} link del ibt0"));

    let made = opens_whole(&node, &shown);
    for part in ["settings", "neighbours", "addresses"] {
        release::assert_keeps(&original[part], &made[part]);
    }
}
