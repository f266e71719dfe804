//! `link ensure` applies what has changed, and restarts the daemon only where it must.

use crate::lab::{Lab, Node};

/// Runs a command twice. It must report a change only the first time.
#[track_caller]
fn changes_once(node: &Node<'_>, command: &str) {
    assert_eq!([(); 2].map(|()| node.lab.sh.run(command)), ["changed\n", ""], "{command}");
}

#[test]
#[ignore = "needs root"]
fn ensure_applies_changed_settings() {
    let lab = Lab::new();
    let a = lab.site(1);
    let ensure = |words| a.add(words).replace("link add", "link ensure");
    changes_once(&a, &ensure("mtu 9000"));
    let workers = a.workers();
    for words in ["mtu 9000 up", "mtu 1500", "down"] {
        changes_once(&a, &ensure(words));
    }
    assert_eq!((a.workers(), &a.status()["mtu"]), (workers, &1500.into()));
    changes_once(&a, &ensure("txring 32 tos 4"));
    let settings = a.status()["settings"].take();
    assert!(settings["txring"] == 32 && settings["tos"] == 4 && settings["mtu"] == 1500);
    a.kill("KILL");
    changes_once(&a, &ensure("mtu 1500"));
}

#[test]
#[ignore = "needs root"]
fn ensure_applies_a_changed_file_or_another_one_and_never_replaces_the_device() {
    let lab = Lab::new();
    let a = lab.site(1);
    let ensure = |path: &str| format!("{} ibtun link ensure ibt0 config {path} up", lab.under);
    changes_once(&a, &ensure(&a.config_file("")));
    let (workers, index) = (a.workers(), a.status()["ifindex"].take());
    changes_once(&a, &ensure(&a.config_file("[neigh]\n'10.9.0.2' = '198.51.100.2'")));
    assert_eq!((a.workers(), a.count("tables", "neighbours")), (workers, 1));
    changes_once(&a, &ensure(&a.config_file("txring = 32")));

    let other = lab.file("other.toml");
    std::fs::rename(a.config_file("txring = 16"), &other).unwrap();
    changes_once(&a, &ensure(&other));
    lab.sh.fails(&ensure(&a.config_file("mode = 'ethernet'")), 2, &["`mode` cannot change"]);
    lab.sh.fails(&ensure(&a.config_file("txring = 64\nkey-file = 'missing'")), 1, &["missing"]);
    let status = a.status();
    assert!(status["settings"]["txring"] == 16 && status["config"] == other);
    assert_eq!(status["ifindex"], index);
}

#[test]
#[ignore = "needs root"]
fn ensure_applies_a_new_secret_in_the_same_key_file() {
    let lab = Lab::new();
    let [old, new] = ["old", "new"].map(|it| lab.write(it, &it.repeat(8)));
    let settings = [format!("key-file {old}"), format!("key-file {new}")];
    let [a, b] = lab.mesh(settings.each_ref().map(String::as_str));
    let ensure = a.add(&settings[0]).replace("link add", "link ensure");
    assert_eq!(lab.sh.run(&ensure), "");
    std::fs::copy(new, old).unwrap();
    changes_once(&a, &ensure);
    a.reaches(&b);
}
