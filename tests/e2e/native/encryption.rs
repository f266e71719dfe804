//! The setting `encrypt`.

use ibtun::wire::{Credentials, SharedKey};

use crate::lab::{Lab, Node, PATIENT, Probe, Switch, until};
use crate::native::doctor::{doctor, finding};

/// A ping whose payload is the word "secret", over and over.
pub const PING: &str = "ping -q -p 736563726574 10.9.0.2";
pub const SECRET: &str = "a secret that is long enough";

pub fn keyed(lab: &Lab, rest: &str) -> String {
    format!("key-file {} {rest}", lab.write("key", SECRET))
}

/// The credentials of a link with the settings from [`keyed`].
pub fn credentials() -> Credentials {
    Credentials::from_keys(vec![Some(SharedKey::derive(SECRET.as_bytes()))])
}

/// Whether a capture of `work` has the payload of [`PING`], and the addresses of an inner header.
/// `tcpdump` is the command with its filter, for the machine of link 1.
pub fn capture(first: &Node<'_>, tcpdump: &str, work: impl FnOnce()) -> [bool; 2] {
    let (sh, file) = (&first.lab.sh, first.lab.file("capture"));
    let pid = sh.run(&format!(
        "setsid timeout 3000 {tcpdump} -U -Z root -i any -w {file} >{file}.log 2>&1 & echo $!"
    ));
    sh.insist(&format!("grep listening {file}.log"));
    work();
    sh.insist(&first.inside(&format!("{PING} -c 1 && [ $(stat -c %s {file}) -gt 2000 ]")));
    sh.run(&format!("rm {file}.log; kill {pid}"));
    ["secretsecret", r"\x0a\x09\x00\x01\x0a\x09\x00\x02"]
        .map(|what| sh.attempt(&format!("perl -0777 -ne 'exit !/{what}/' {file}")).0 == 0)
}

/// Pings until one connection has outlasted its first key.
pub fn wear_out_a_key(first: &Node<'_>) {
    let reconnects = || first.json("-s peer")[0]["reconnects"].take();
    until("one connection that outlasts its first key", || {
        let before = reconnects();
        // Each waits for its answer, and so is a message of its own.
        let is_whole = |_| first.run(&format!("{PING} -f -c 10000")).contains(" 10000 received");
        (0..7).all(is_whole) && reconnects() == before
    });
}

pub fn awaits_encryption(node: &Node<'_>, other: &Node<'_>) {
    until("encryption", || node.peer(other.n)["encrypted"] == true);
}

#[test]
#[ignore = "needs root"]
fn a_changed_message_delivers_nothing_and_ends_only_its_connection() {
    let lab = Lab::new();
    let [a, b] = Switch::new(&lab).pair(1, &keyed(&lab, "local eth1 queues 1 encrypt on"));
    a.reaches(&b);
    // No flight of the next handshake is long enough to be changed too.
    b.run(
        "nft add table ip harm
         nft 'add chain ip harm in { type filter hook input priority 0; }'
         nft add rule ip harm in tcp dport 4755 ip length gt 3000 @th,4000,64 set 7",
    );
    assert!(a.tries(&format!("{PING} -c 1 -W 1 -s 4000")).contains(" 0 received"));
    until("the error", || b.json("peer")[0]["last_error"]["code"] == "forged");
    assert!(b.count("drops", "forged") > 0);
    a.reaches(&b);
    assert_eq!([&a, &b].map(|node| node.json("-s peer")[0]["reconnects"] != 0), [true, false]);
}

#[test]
#[ignore = "needs root"]
fn a_link_with_encrypt_off_goes_along_with_a_peer_that_has_it_on() {
    let lab = Lab::new();
    let [a, b] = lab.mesh([&keyed(&lab, "encrypt on"), &keyed(&lab, "encrypt off")]);
    a.reaches(&b);
    assert_eq!([&a.peer(2)["encrypted"], &b.peer(1)["encrypted"]], [true; 2]);
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_cannot_encrypt_is_refused_and_both_ends_say_why() {
    let lab = Lab::new();
    let ahead = format!("key-file {}", lab.write("ahead", &format!("{SECRET}\nnone")));
    let behind = format!("key-file {}", lab.write("behind", &format!("none\n{SECRET}")));
    let [a, b] = lab.mesh([&ahead, &behind]);
    a.reaches(&b);
    assert!(a.ibtun("metrics").contains(r#"peer_in_clear{dev="ibt0",peer="198.51.100.2:4755"} 1"#));
    assert!(a.tries("ibtun doctor").contains("has a connection that is not encrypted"));

    a.ibtun("link set ibt0 encrypt on");
    // Only the connection from the peer lacks TLS.
    until("the end of its connection", || a.count("connections", "inbound") == 0);
    until("the other end to notice", || b.count("connections", "outbound") == 0);
    let received = || a.status()["stats64"]["rx"]["packets"].take();
    let before = received();
    let said = b.tries(&format!("ping -c 1 -W 60 {}", a.address()));
    assert!(said.contains("Host Unreachable"), "{said}");
    b.awaits_error(1, &["encrypt"]);
    a.awaits_error(2, &["encrypt"]);
    assert_eq!(received(), before);
    finding(&lab, &doctor(&a), "accepts this link's connections, but has this error");
    let found = finding(&lab, &doctor(&b), "has `encrypt on`");
    lab.write("behind", SECRET);
    lab.sh.run(found["cure"].as_str().unwrap());
    a.reaches(&b);
    awaits_encryption(&b, &a);
}

#[test]
#[ignore = "needs root"]
fn a_live_cluster_is_converted_without_the_loss_of_a_ping() {
    let lab = Lab::new();
    let [a, b] = lab.lan([keyed(&lab, &format!("encrypt off {PATIENT}")).as_str(); 2]);
    a.reaches(&b);
    let report = lab.file("pings");
    a.spawn(&format!("ping -i 0.01 10.9.0.2 >{report} & echo $! >{report}.pid; wait"));
    let answers = || {
        let said = std::fs::read_to_string(&report).unwrap_or_default();
        let numbers = said.split("icmp_seq=").skip(1).filter_map(|it| it.split_once(' '));
        numbers.map(|(number, _)| number.parse().unwrap()).collect::<Vec<usize>>()
    };
    for node in [&a, &b] {
        node.ibtun("link set ibt0 encrypt on");
        awaits_encryption(&a, &b);
        awaits_encryption(&b, &a);
        let before = answers().len();
        until("more answers", || answers().len() > before + 5);
    }
    lab.sh.run(&format!("kill $(cat {report}.pid)"));
    let answers = answers();
    assert!(answers.iter().copied().eq(1..=answers.len()), "{answers:?}");
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_only_sends_learns_that_it_must_encrypt() {
    let lab = Lab::new();
    let [a, b] = lab.mesh([keyed(&lab, "encrypt off").as_str(); 2]);
    // Not even a router solicitation goes back.
    b.run("sysctl -w net.ipv6.conf.ibt0.disable_ipv6=1");
    let probe = Probe::start(&a, &b);
    probe.flows();
    assert_eq!(a.peer(2)["encrypted"], false);
    b.ibtun("link set ibt0 encrypt on");
    awaits_encryption(&a, &b);
    probe.finish();
}

#[test]
#[ignore = "needs root"]
fn a_reload_that_weakens_encryption_says_so() {
    let lab = Lab::new();
    let a = lab.link(1, &keyed(&lab, "encrypt on"));
    let file = lab.file("ibt0.toml");
    let said = a.run(&format!(
        "ibtun link showconf ibt0 | sed '/^encrypt/s/on/off/' >{file}
         ibtun link reload ibt0 config {file} 2>&1"
    ));
    assert!(said.contains("warning: the link no longer has `encrypt"), "{said}");
}

#[test]
#[ignore = "needs root"]
fn encrypt_on_is_refused_with_a_key_file_that_begins_with_none() {
    let lab = Lab::new();
    let keyless = format!("key-file {}", lab.write("keyless", &format!("none\n{SECRET}")));
    let refuses = |command: &str| lab.sh.fails(command, 1, &["a secret on the first line"]);
    refuses(&lab.site(1).add(&format!("{keyless} encrypt on")));
    let [b, c] = [lab.link(2, &keyless), lab.link(3, &keyed(&lab, "encrypt on"))];
    refuses(&b.inside("ibtun link set ibt0 encrypt on"));
    refuses(&b.inside("ibtun link restart ibt0 encrypt on"));
    refuses(&c.inside(&format!("ibtun link set ibt0 {keyless}")));
    lab.write("key", &format!("none\n{SECRET}"));
    refuses(&c.inside("ibtun link reload ibt0"));
}
