//! Certificates are introduced, renewed and revoked while traffic flows.

use std::time::{Duration, Instant};

use super::{awaits_certificate, awaits_complaint};
use crate::lab::authority::{Authority, DAY, Issued, Profile};
use crate::lab::{Lab, Lossless, Node, PATIENT, until};
use crate::native::encryption::keyed;

/// A certificate for link `n` that can be told from its first by the expiry.
fn renewed(authority: &Authority<'_>, n: u8) -> Issued {
    authority.issue(&Profile { expires_in: 400 * DAY, ..Profile::host(n) })
}

/// Renames both files of `new` over those of `old`.
fn replace(lab: &Lab, old: &Issued, new: &Issued) {
    lab.sh.run(&format!("mv {} {}; mv {} {}", new.key, old.key, new.cert, old.cert));
}

/// Changes a link's settings, and checks that this has cost no datagram.
#[track_caller]
fn change(node: &Node<'_>, settings: &str, streams: &[Lossless]) {
    node.ibtun(&format!("link set ibt0 {settings}"));
    for stream in streams {
        stream.has_lost_nothing();
    }
}

#[test]
#[ignore = "needs root"]
fn a_revoked_host_is_disconnected_within_ten_seconds_and_the_others_lose_no_packet() {
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root");
    let (list, revoked) = (authority.publish_list(365 * DAY), authority.issue(&Profile::host(3)));
    let [first, second] = [1, 2].map(|n| format!("{} tls-crl {list}", authority.member(n)));
    // The revoked host never gets the list, so it does not leave by itself.
    let [a, b, c] = lab.lan([&first, &second, &authority.settings(&revoked)]);
    for node in [&a, &b] {
        c.pings(node);
    }
    let streams = Lossless::both_ways(&a, &b);

    authority.revoke(&revoked);
    authority.publish_list(365 * DAY);
    let published = Instant::now();
    for node in [&a, &b] {
        node.awaits_error(3, &["revoked"]);
        until("the connections to end", || {
            let peer = node.peer(3);
            peer["outbound"] == 0 && peer["inbound"] == 0
        });
    }
    assert!(published.elapsed() < Duration::from_secs(10), "{:?}", published.elapsed());

    let echoes = || a.run("nstat -asz IcmpInEchos");
    let before = echoes();
    assert!(c.tries("ping -c 1 -W 1 10.9.0.1").contains(" 0 received"));
    c.awaits_error(1, &["revoked"]);
    assert_eq!(echoes(), before);
    streams.iter().for_each(Lossless::has_lost_nothing);
}

#[test]
#[ignore = "needs root"]
fn a_renewal_by_a_rename_or_by_a_swapped_symbolic_link_loses_no_packet() {
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root");
    let old = [1, 2].map(|n| authority.issue(&Profile::host(n)));
    let new = [1, 2].map(|n| renewed(&authority, n));
    // Link 2 has its files in the layout of a Kubernetes secret.
    let volume = lab.file("volume");
    let mount = |version: &str, Issued { cert, key, .. }: &Issued| {
        lab.sh.run(&format!(
            "mkdir -p {volume}/{version}; cd {volume}
             cp {cert} {version}/tls.crt; cp {key} {version}/tls.key
             ln -s {version} ..new; mv -T ..new ..data"
        ));
    };
    mount("..first", &old[1]);
    lab.sh.run(&format!("cd {volume}; ln -s ..data/tls.crt ..data/tls.key ."));
    let mounted =
        format!("tls-ca {} tls-cert {volume}/tls.crt tls-key {volume}/tls.key", authority.root);
    let [a, b] = lab.lan([&authority.settings(&old[0]), &mounted]);
    let streams = Lossless::both_ways(&a, &b);
    awaits_certificate(&b, &a, &old[0]);
    awaits_certificate(&a, &b, &old[1]);

    // The links see no revocation list until the end.
    for issued in &old {
        authority.revoke(issued);
    }
    replace(&lab, &old[0], &new[0]);
    awaits_certificate(&b, &a, &new[0]);
    mount("..second", &new[1]);
    awaits_certificate(&a, &b, &new[1]);
    assert_eq!(a.status()["certificate"]["expires"], new[0].expires);
    streams.iter().for_each(Lossless::has_lost_nothing);

    // A connection that still depended on an old certificate would now be closed.
    let list = authority.publish_list(365 * DAY);
    for node in [&a, &b] {
        change(node, &format!("tls-crl {list}"), &streams);
    }
}

#[test]
#[ignore = "needs root"]
fn a_running_cluster_moves_from_a_shared_key_to_certificates_without_loss() {
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root");
    let issued = [1, 2].map(|n| authority.issue(&Profile::host(n)));
    let [a, b] = lab.lan([keyed(&lab, PATIENT).as_str(); 2]);
    let streams = Lossless::both_ways(&a, &b);

    for node in [&a, &b] {
        change(node, &format!("tls-ca {}", authority.root), &streams);
    }
    for (node, other, issued) in [(&a, &b, &issued[0]), (&b, &a, &issued[1])] {
        change(node, &issued.settings(), &streams);
        awaits_certificate(other, node, issued);
    }
    awaits_complaint(&a, &["key", "revoked"]);
    for node in [&a, &b] {
        change(node, "key-file none", &streams);
    }
    assert_eq!(a.count("tables", "peers"), 1);

    let left_behind = lab.link(3, &keyed(&lab, ""));
    left_behind.list(&a);
    assert!(left_behind.tries("ping -c 1 -W 1 10.9.0.1").contains(" 0 received"));
    left_behind.awaits_error(1, &["certificate", "key"]);
    streams.iter().for_each(Lossless::has_lost_nothing);
}

#[test]
#[ignore = "needs root"]
fn a_running_cluster_moves_from_one_authority_to_another_without_loss() {
    let lab = Lab::new();
    let [old, new] = ["old", "new"].map(|name| Authority::new(&lab, name));
    let both = lab.file("both.crt");
    lab.sh.run(&format!("cat {} {} >{both}", old.root, new.root));
    let [a, b] = lab.lan([&old.member(1), &old.member(2)]);
    let streams = Lossless::both_ways(&a, &b);

    for node in [&a, &b] {
        change(node, &format!("tls-ca {both}"), &streams);
    }
    for (node, other) in [(&a, &b), (&b, &a)] {
        let issued = renewed(&new, node.n);
        change(node, &issued.settings(), &streams);
        awaits_certificate(other, node, &issued);
    }
    for node in [&a, &b] {
        change(node, &format!("tls-ca {}", new.root), &streams);
    }

    let left_behind = lab.link(3, &format!("tls-ca {both} {}", renewed(&old, 3).settings()));
    left_behind.list(&a);
    assert!(left_behind.tries("ping -c 1 -W 1 10.9.0.1").contains(" 0 received"));
    left_behind.awaits_error(1, &["certificate"]);
    streams.iter().for_each(Lossless::has_lost_nothing);
}

#[test]
#[ignore = "needs root"]
fn a_link_keeps_its_certificate_and_watches_its_files_after_a_restart_or_a_crash() {
    let lab = Lab::new();
    let authority = Authority::new(&lab, "root");
    let issued = authority.issue(&Profile::host(1));
    let [a, b] = lab.lan([&authority.settings(&issued), &authority.member(2)]);
    a.pings(&b);

    a.kill("KILL");
    a.take_over();
    a.reaches(&b);
    a.ibtun("link restart ibt0");
    b.reaches(&a);
    awaits_certificate(&b, &a, &issued);
    assert_eq!(b.peer(1)["encrypted"], true);
    assert_eq!(b.count("tables", "peers"), 1);

    let new = renewed(&authority, 1);
    replace(&lab, &issued, &new);
    awaits_certificate(&b, &a, &new);
}
