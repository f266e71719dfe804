//! `ibtun cert`, for operators who have no authority of their own.

use crate::lab::{Lab, Lossless};

#[test]
#[ignore = "needs root"]
fn the_cert_command_makes_an_authority_and_certificates_that_work_until_they_are_revoked() {
    let lab = Lab::new();
    let ca = lab.file("ca");
    lab.sh.run(&format!("ibtun cert init {ca}"));
    let settings = [1, 2, 3].map(|n| {
        lab.sh.run(&format!(
            "ibtun cert issue host{n} address 10.9.0.{n} address fd09::{n} ca {ca} days 90"
        ));
        format!(
            "tls-ca {ca}/ca.crt tls-crl {ca}/ca.crl \
             tls-cert {ca}/host{n}.crt tls-key {ca}/host{n}.key"
        )
    });
    assert_eq!(lab.sh.run(&format!("stat -c %a {ca}/ca.key {ca}/host1.key")), "600\n600\n");
    let shown = lab.sh.run(&format!("ibtun cert show {ca}/host3.crt"));
    assert!(["host3", "10.9.0.3", "fd09::3"].iter().all(|it| shown.contains(it)), "{shown}");
    let verify = format!("openssl verify -crl_check -CAfile {ca}/ca.crt -CRLfile {ca}/ca.crl");
    lab.sh.run(&format!("{verify} {ca}/host3.crt"));

    // A second `init` would orphan every certificate.
    assert_ne!(lab.sh.attempt(&format!("ibtun cert init {ca}")).0, 0);
    lab.sh.run(&format!("{verify} {ca}/host3.crt"));

    let [a, b, c] = lab.lan(settings.each_ref().map(String::as_str));
    a.pings(&c);
    assert_eq!(a.peer(3)["certificate"]["name"], "host3");
    let streams = Lossless::both_ways(&a, &b);

    lab.sh.run(&format!("ibtun cert revoke host3 ca {ca}"));
    assert!(lab.sh.attempt(&format!("{verify} {ca}/host3.crt")).1.contains("revoked"));
    a.awaits_error(3, &["revoked"]);
    streams.iter().for_each(Lossless::has_lost_nothing);
}
