//! The files that each release wrote, from `tests/recorded`, keep their meaning.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{RuntimeFiles, Saved, file, keys, store};
use crate::wire::SharedKey;

const CONFIG: &str = "/etc/ibtun/ibt0.toml";

fn recorded(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recorded").join(name))
        .unwrap()
}

/// Reads a recorded config file or saved state, as a daemon would.
fn open(name: &str) -> Saved {
    if Path::new(name).extension().unwrap() == "toml" {
        return file::parse(&recorded(name), CONFIG.as_ref()).unwrap();
    }
    let directory = tempfile::tempdir().unwrap();
    let files = RuntimeFiles::at(directory.path().into(), 1, 1);
    fs::write(files.saved_state(), recorded(name)).unwrap();
    store::load(&files).unwrap()
}

/// Checks the settings and tables of a recorded file against the values in `expected`.
#[track_caller]
fn assert_opens(name: &str, expected: &Value) {
    let saved = open(name);
    let mut found = saved.settings.by_name();
    found.insert("encrypt".into(), json!(saved.settings.encryption()));
    let Saved { neighbours, routes, netns, config, taken, .. } = &saved;
    let rest = json!({
        "neighbours": neighbours, "routes": routes, "netns": netns, "config": config,
        "taken": taken, "found": saved.found,
    });
    found.extend(rest.as_object().unwrap().clone());
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(found.get(key), Some(value), "`{key}` in {name}");
    }
}

fn with(mut base: Value, changes: Value) -> Value {
    let Value::Object(changes) = changes else { panic!("{changes} is not an object") };
    base.as_object_mut().unwrap().extend(changes);
    base
}

/// A link that d63641b started with `local 198.51.100.1 fabric tcp queues 1`.
fn defaults() -> Value {
    json!({
        "local": ["198.51.100.1"], "standby": [], "port": 4755, "fabric": "tcp", "mode": "ip",
        "adopt": false, "mac": null, "address": [], "subnet": [], "mtu": 65520, "queues": 1,
        "txring": 128, "rxring": 256, "receive": "auto", "offload": true, "busy-poll": "auto",
        "cpus": null, "tos": 0, "peer-timeout": 3, "network-id": 0, "discover": false, "seed": [],
        "peer": [], "allow": [], "key-file": null, "encrypt": "off", "log": "info",
        "neighbours": {}, "routes": {}, "netns": null, "config": null, "taken": [], "found": {},
        "merge-udp": false, "tls-ca": null, "tls-cert": null, "tls-key": null, "tls-crl": null,
        "source-check": true,
    })
}

/// A link with a value other than the default for each setting of 27c7474.
fn link_of_27c7474() -> Value {
    let changes = json!({
        "port": 4756, "address": ["10.9.0.1/24", "fd09::1/64"], "mtu": 9000, "queues": 3,
        "txring": 32, "rxring": 64, "offload": false, "busy-poll": 5, "cpus": "0", "tos": 104,
        "peer-timeout": 25, "network-id": 12, "discover": true,
        "seed": ["198.51.100.8", "198.51.100.9:9"],
        "allow": ["198.51.100.0/25", "198.51.100.200/32"],
        "key-file": "/etc/ibtun/ibt0.key", "log": "warn", "netns": "c1",
        "neighbours": {"10.9.0.2": "198.51.100.2:4756", "fd09::3": "198.51.100.3:9"},
    });
    with(defaults(), changes)
}

/// The same link with the settings that d63641b added for IP mode.
fn link_of_d63641b() -> Value {
    let changes = json!({
        "local": ["198.51.100.1", "198.51.100.11"], "standby": ["198.51.100.21"],
        "subnet": ["10.8.0.0/24"], "receive": "own", "peer": ["198.51.100.7", "node5"],
        // The files say `prefer`.
        "encrypt": "on",
        "neighbours": {
            "10.9.0.2": "198.51.100.2:4756",
            "10.9.0.6": ["node6:4756", "198.51.100.16:4756"],
            "fd09::3": "198.51.100.3:9",
        },
    });
    with(link_of_27c7474(), changes)
}

fn from_file(link: Value) -> Value {
    with(link, json!({"config": CONFIG, "routes": {"10.20.0.0/16": "10.9.0.2"}}))
}

fn in_ethernet_mode(link: Value) -> Value {
    with(link, json!({"mode": "ethernet", "mac": "02:00:00:00:00:01"}))
}

#[test]
fn the_example_files_open_whole_with_every_line_in_use() {
    let common = json!({
        "local": ["192.0.2.1"], "fabric": "verbs", "address": ["10.9.0.1/24"], "queues": 4,
        "cpus": "0-3", "discover": true, "allow": ["192.0.2.0/24"], "seed": ["192.0.2.2"],
        "key-file": "/etc/ibtun/ibt0.key", "neighbours": {"10.9.0.2": "192.0.2.2:4755"},
    });
    let common = from_file(with(defaults(), common));
    // A file that has a key and leaves `encrypt` out gets today's default.
    let old = json!({"busy-poll": 0, "encrypt": "on"});
    assert_opens("27c7474/example.toml", &with(common.clone(), old));
    let added = json!({"subnet": ["10.9.0.0/24"], "peer": ["node2", "node3"], "standby": ["eth0"]});
    assert_opens("d63641b/example.toml", &in_ethernet_mode(with(common, added)));
}

#[test]
fn the_output_of_showconf_opens_whole() {
    assert_opens(
        "27c7474/showconf.toml",
        &with(from_file(link_of_27c7474()), json!({"encrypt": "on"})),
    );
    assert_opens("d63641b/showconf.toml", &from_file(link_of_d63641b()));
    let ethernet = with(in_ethernet_mode(link_of_d63641b()), json!({"config": CONFIG}));
    assert_opens("d63641b/showconf-ethernet.toml", &ethernet);
}

#[test]
fn a_setting_that_saved_state_leaves_out_has_the_value_that_it_had_in_that_release() {
    assert_opens("27c7474/state-defaults.json", &with(defaults(), json!({"busy-poll": 0})));
    assert_opens("d63641b/state-defaults.json", &defaults());
}

#[test]
fn saved_state_opens_whole_with_the_changes_that_were_appended() {
    assert_opens("27c7474/state.json", &link_of_27c7474());
    assert_opens("27c7474/state-from-file.json", &from_file(link_of_27c7474()));

    let link = with(link_of_d63641b(), json!({"taken": ["10.8.0.1/24"]}));
    assert_opens("d63641b/state.json", &link);
    assert_opens("d63641b/state-ethernet.json", &in_ethernet_mode(link.clone()));
    let found = json!({"found": {"node5": ["198.51.100.5"], "node6": ["198.51.100.6"]}});
    assert_opens("d63641b/state-from-file.json", &from_file(with(link, found)));
}

#[test]
fn key_files_open_whole() {
    let load = |name: &str| keys::derive(name.as_ref(), recorded(name).into()).unwrap();
    let key = |secret: &str| Some(SharedKey::derive(secret.as_bytes()));
    assert_eq!(
        load("27c7474/ibt0.key"),
        [
            key("d0141bc34f7efa86a11b70c024ab5571e2be1d6c75bd0ea734cf547880495495"),
            key("dcd19f1f846bb9ed3f3e8abd64bfdb7f3fb410823c2c310cb2a1d0aad620410e")
        ]
    );
    assert_eq!(
        load("d63641b/ibt0.key"),
        [
            key("d50da1bd21a36728b48740b37ea7cad22b80d85f8fd381cc1928e02f554cdf28"),
            key("9f82560c40e16f8ff95143fe0bd636407a4b245628cc4205dffbb50321f7e80f"),
            None
        ]
    );
}
