//! Each bad certificate gets a message that names the cause.

use super::{awaits_certificate, awaits_complaint, complaints};
use crate::lab::authority::{Authority, DAY, Issued, Profile};
use crate::lab::{Lab, Lossless, Node, eventually, introduce, until};

/// Files that a link must not use, and the words that say why.
struct BadFiles {
    issued: Issued,
    cause: &'static str,
}

fn expired(n: u8) -> Profile {
    Profile { starts_in: -2 * DAY, expires_in: -DAY, ..Profile::host(n) }
}

fn not_yet_valid(n: u8) -> Profile {
    Profile { starts_in: DAY, ..Profile::host(n) }
}

/// Files for links 2 and up, with the faults that the passing of time cannot fix.
fn unusable_files(lab: &Lab, authority: &Authority<'_>) -> Vec<BadFiles> {
    let good = |n| authority.issue(&Profile::host(n));
    let limited = |n, usage| authority.issue(&Profile { usage, ..Profile::host(n) });
    let malformed = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let cases = [
        (Issued { cert: lab.write("empty", ""), ..good(2) }, "no certificate"),
        (Issued { cert: lab.write("garbled", malformed), ..good(3) }, "malformed"),
        (authority.issue_version_1(4), "version 1"),
        (limited(5, "serverAuth"), "server use"),
        (limited(6, "clientAuth"), "client use"),
        (Issued { key: good(7).key, ..good(7) }, "match"),
        (Authority::new(lab, "other").issue(&Profile::host(8)), "authority"),
    ];
    cases.into_iter().map(|(issued, cause)| BadFiles { issued, cause }).collect()
}

#[test]
#[ignore = "needs root"]
fn a_link_is_not_added_with_a_certificate_that_can_never_work() {
    let lab = Lab::new();
    let (authority, a) = (Authority::new(&lab, "root"), lab.site(1));
    let mut cases = unusable_files(&lab, &authority);
    let issued = Issued { cert: lab.file("absent"), ..authority.issue(&Profile::host(1)) };
    cases.push(BadFiles { issued, cause: "No such file" });
    for BadFiles { issued, cause } in cases {
        let (status, said) = lab.sh.attempt(&a.add(&authority.settings(&issued)));
        assert!(status != 0 && said.contains(cause), "{cause:?} in {said}");
        assert!(said.contains(&issued.cert) || said.contains(&issued.key), "{said}");
        assert!(a.tries("ip link show ibt0").contains("does not exist"));
    }
}

#[test]
#[ignore = "needs root"]
fn a_bad_replacement_changes_nothing_and_the_log_and_doctor_say_why() {
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root");
    let mut cases = unusable_files(&lab, &authority);
    cases.push(BadFiles { issued: authority.issue(&expired(9)), cause: "expired" });
    cases.push(BadFiles { issued: authority.issue(&not_yet_valid(10)), cause: "not yet valid" });
    let a = lab.link(1, &authority.member(1));

    // Each case has a link of its own, so that all of them notice their files at the same time.
    let mut members = Vec::new();
    for (n, bad) in (2..).zip(&cases) {
        let good = authority.issue(&Profile::host(n));
        let node = lab.link(n, &authority.settings(&good));
        introduce(&[&a, &node]);
        members.push((node, good, bad));
    }
    let streams = Lossless::both_ways(&a, &members[0].0);
    for (_, good, BadFiles { issued, .. }) in &members {
        lab.sh.run(&format!("mv {} {}; mv {} {}", issued.key, good.key, issued.cert, good.cert));
    }
    for (node, good, BadFiles { cause, .. }) in &members {
        eventually(|| Some(node.log()).filter(|log| log.contains(cause)).ok_or_else(|| node.log()));
        awaits_complaint(node, &[cause]);
        assert_eq!(node.status()["certificate"]["expires"], good.expires);
    }
    streams.iter().for_each(Lossless::has_lost_nothing);
    drop(streams);

    // New connections also use the old certificate.
    for (node, good, _) in &members {
        node.ibtun("peer reset 198.51.100.1 dev ibt0");
        node.reaches(&a);
        awaits_certificate(&a, node, good);
    }
}

/// Waits until `node` blames this cause for its failure with `other`, in `peer show` and in `doctor`.
#[track_caller]
fn names_the_cause(node: &Node<'_>, other: &Node<'_>, code: &str, cause: &str) {
    eventually(|| {
        let error = node.peer(other.n)["last_error"].take();
        let is_named = error["message"].as_str().is_some_and(|message| message.contains(cause));
        let is_it = is_named && error["code"] == code;
        if is_it { Ok(()) } else { Err(format!("{cause:?} at link {} in {error}", node.n)) }
    });
    awaits_complaint(node, &[cause]);
}

#[test]
#[ignore = "needs root"]
fn both_ends_and_doctor_say_why_a_certificate_is_refused() {
    let lab = Lab::new();
    let [authority, other] = ["root", "other"].map(|name| Authority::new(&lab, name));
    let both = lab.file("both.crt");
    lab.sh.run(&format!("cat {} {} >{both}", authority.root, other.root));
    let revoked = authority.issue(&Profile::host(2));
    authority.revoke(&revoked);
    let foreign = other.issue(&Profile::host(2));
    let strict = format!("{} tls-crl {}", authority.member(1), authority.publish_list(365 * DAY));
    let [a, b] = [1, 2].map(|n| lab.site(n));

    for (settings, code, cause) in [
        (String::new(), "certificate", "is missing"),
        (authority.settings(&authority.issue(&expired(2))), "expired", "expired"),
        (authority.settings(&authority.issue(&not_yet_valid(2))), "expired", "not yet valid"),
        (authority.settings(&revoked), "revoked", "revoked"),
        (format!("tls-ca {both} {}", foreign.settings()), "certificate", "not trusted"),
    ] {
        a.start(&format!("{strict} up"));
        b.start(&format!("{settings} up"));
        introduce(&[&a, &b]);
        b.run("echo >/dev/udp/10.9.0.1/9");
        names_the_cause(&b, &a, code, cause);
        names_the_cause(&a, &b, code, cause);
        // The cause is the same when the good link is the one that connects.
        let said = a.tries("ibtun peer ping 198.51.100.2 dev ibt0");
        assert!(said.contains(cause), "{cause:?} in {said}");
        assert_eq!(a.run("nstat -asz UdpNoPorts | awk 'NR == 2 { print $2 }'"), "0\n");
        for node in [&a, &b] {
            node.ibtun("link del ibt0");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn doctor_warns_well_before_a_certificate_or_a_revocation_list_expires() {
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root");
    let list = authority.publish_list(365 * DAY);
    let a = lab.link(1, &format!("{} tls-crl {list}", authority.member(1)));
    let mentions_expiry = || serde_json::Value::from(complaints(&a)).to_string().contains("expire");
    assert!(!mentions_expiry());

    let old = Profile { starts_in: -360 * DAY, expires_in: 5 * DAY, ..Profile::host(1) };
    authority.publish_list(DAY);
    a.ibtun(&format!("link set ibt0 {}", authority.issue(&old).settings()));
    for subject in ["certificate", "revocation list"] {
        assert_eq!(awaits_complaint(&a, &[subject, "expires"])["status"], "note");
    }

    authority.publish_list(-DAY);
    until("a fault", || awaits_complaint(&a, &["revocation list", "expire"])["status"] == "fault");
}
