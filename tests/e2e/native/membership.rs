//! Who may join, and the rotation of keys.

use crate::lab::{DISCOVER, Lab, Node, PATIENT, Probe, until};

#[test]
#[ignore = "needs root"]
fn an_outsider_of_any_kind_gets_no_packet_in_and_both_ends_say_why() {
    let lab = Lab::new();
    let [ours, other] = ["ours", "other"].map(|secret| lab.write(secret, &secret.repeat(4)));
    let members = format!("key-file {ours} discover on allow 198.51.100.0/29 {PATIENT}");
    let (a, b) = (lab.link(1, &members), lab.link(2, &members));
    a.pings(&b);
    b.pings(&a);
    let connections = || ["rings", "receivers"].map(|way| a.peer(2)[way].as_array().unwrap().len());
    let (before, received) = (connections(), a.status()["stats64"]["rx"]["packets"].take());
    for (n, settings, code) in [
        (3, format!("key-file {other}"), "key"),
        (4, String::new(), "key"),
        (5, format!("key-file {ours} network-id 7"), "network_id"),
        (9, format!("key-file {ours}"), "unlisted"),
    ] {
        // By its datagrams, and then by its handshake.
        let outsider = lab.link(n, &format!("{DISCOVER} seed 198.51.100.1 {settings}"));
        until("a refusal", || {
            outsider.ibtun("peer").contains("198.51.100.1:4755 dev ibt0 state REFUSED")
        });
        assert_eq!(a.awaits_error(n, &[code])["state"], "REFUSED");
        outsider.ibtun("link set ibt0 discover off");
        outsider.list(&a);
        let _flood = Probe::start(&outsider, &a);
        outsider.awaits_error(1, &[code]);
        assert!(a.count("refusals", code) > 0);
    }
    assert_eq!((connections(), a.status()["stats64"]["rx"]["packets"].take()), (before, received));
    assert_eq!((a.count("tables", "peers"), &a.peer(2)["reconnects"]), (1, &0.into()));
}

#[test]
#[ignore = "needs root"]
fn keys_rotate_without_the_loss_of_a_ping_and_the_old_one_is_then_useless() {
    let lab = Lab::new();
    let old = lab.sh.run("ibtun genkey");
    let settings = [1, 2, 3].map(|n| format!("key-file {}", lab.write(&format!("key{n}"), &old)));
    change_keys(&lab.lan(settings.each_ref().map(String::as_str)), &old);
}

#[test]
#[ignore = "needs root"]
fn keys_rotate_in_from_none_at_all_without_the_loss_of_a_ping() {
    let lab = Lab::new();
    change_keys(&lab.lan([""; 3]), "none\n");
}

/// Takes the first two links through the manual's steps, from this line of a key file to a new secret.
fn change_keys([a, b, left]: &[Node<'_>; 3], old: &str) {
    let lab = a.lab;
    let new = lab.sh.run("ibtun genkey");
    let report = lab.file("pings");
    a.pings(b);
    left.pings(a);
    a.spawn(&format!("ping -q -i 0.02 10.9.0.2 >{report} & echo $! >{report}.pid; wait"));
    let sent = || a.peer(2)["tx_packets"].as_u64().unwrap();
    let rekey = |node: &Node<'_>, secrets: &str| {
        let file = lab.write(&format!("key{}", node.n), secrets);
        let has_file = node.status()["settings"]["key-file"].is_string();
        let first = format!("link set ibt0 key-file {file}");
        node.ibtun(if has_file { "link reload ibt0" } else { &first });
        let before = sent();
        until("more pings", || sent() > before + 3);
    };
    for secrets in [old.to_owned() + &new, new.clone() + old, new] {
        rekey(a, &secrets);
        rekey(b, &secrets);
    }
    lab.sh.run(&format!("kill -INT $(cat {report}.pid)"));
    until("the report", || lab.sh.run(&format!("cat {report}")).contains("received"));
    // The last may have been on its way.
    lab.sh.run(&format!("cat {report}; awk '/received/ {{ exit $1 - $4 > 1 }}' {report}"));
    assert!(a.peer(2)["reconnects"].as_u64() > Some(0));

    let _flood = Probe::start(left, a);
    left.awaits_error(1, &["key"]);
}

#[test]
#[ignore = "needs root"]
fn a_key_file_that_others_can_read_is_refused() {
    let lab = Lab::new();
    let (site, key) = (lab.site(1), lab.write("key", "a secret that is long enough"));
    lab.sh.run(&format!("chmod 644 {key}"));
    crate::portable::errors::fails_cleanly(
        &site,
        &site.add(&format!("key-file {key}")),
        1,
        &["chmod 600"],
    );
    site.start("");
    let set =
        format!("cd {}; ibtun -n {} link set ibt0 mtu 2000 key-file key", lab.file(""), site.ns);
    lab.sh.fails(&set, 1, &[&key, "chmod 600"]);
    assert_eq!(site.status()["mtu"], 65520);
}
