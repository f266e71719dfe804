//! Certificates and revocation lists from [`Authority`].

use std::net::IpAddr;
use std::slice;

use super::*;

#[test]
fn a_peer_is_known_by_its_name_in_lower_case_and_its_sorted_addresses() {
    let authority = Authority::new(start()).unwrap();
    let addresses: [IpAddr; 3] = ["fd00::1", "10.0.0.2", "10.0.0.1"].map(|it| it.parse().unwrap());
    let issued = authority.issue("Node1.Example", &addresses, start(), DAY).unwrap();
    let peer = load(files(&authority.certificate_pem(), &issued));
    let Ok(Proof::Certificate(seen)) = verdict(&member(&authority, "a"), &peer, start()) else {
        panic!("the certificate was not accepted");
    };
    assert_eq!(&*seen.name, "node1.example");
    assert_eq!(*seen.addresses, [addresses[2], addresses[1], addresses[0]]);
    assert_eq!(seen.not_after, start() + DAY);
}

#[test]
fn a_certificate_that_was_accepted_is_still_refused_outside_its_dates() {
    let authority = Authority::new(start()).unwrap();
    let ca = authority.certificate_pem();
    let judge = load(files(&ca, &authority.issue("a", &[], start() - DAY, 99 * DAY).unwrap()));
    let peer = member(&authority, "b");
    for (now, expected) in [
        (start(), None),
        (start() + 10 * DAY, Some(CertificateFault::Expired)),
        (start() + 11 * DAY, Some(CertificateFault::Expired)),
        (start() - DAY / 2, Some(CertificateFault::NotYetValid)),
        (start() - DAY / 25, None),
    ] {
        assert_eq!([fault(&judge, &peer, now), peer.own_fault(now)], [expected; 2]);
    }
}

#[test]
fn a_certificate_ends_with_its_authority() {
    let authority = Authority::new(start()).unwrap();
    let issued = authority.issue("a", &[], start(), 20_000 * DAY).unwrap();
    let own = load(files(&authority.certificate_pem(), &issued));
    assert_eq!(own.certificate().unwrap().not_after, authority.not_after());
    assert_eq!(own.own_fault(authority.not_after()), Some(CertificateFault::Expired));
}

#[test]
fn only_the_authorities_in_the_file_are_trusted() {
    let [old, new] = [(); 2].map(|()| Authority::new(start()).unwrap());
    let both = old.certificate_pem() + &new.certificate_pem();
    let peer = load(files(&both, &issue(&new, "b")));
    let refusal = fault(&member(&old, "a"), &peer, start());
    assert_eq!(refusal, Some(CertificateFault::UnknownAuthority));
    assert_eq!(fault(&load(files(&both, &issue(&old, "a"))), &peer, start()), None);
    let foreign = files(&old.certificate_pem(), &issue(&new, "b"));
    assert_unusable(foreign, TlsFile::Cert, "no authority in `tls-ca` signed");
}

#[test]
fn the_newest_list_of_an_issuer_counts_even_after_it_has_expired() {
    let authority = Authority::new(start()).unwrap();
    let issued = issue(&authority, "b");
    let peer_files = files(&authority.certificate_pem(), &issued);
    let own_files = files(&authority.certificate_pem(), &issue(&authority, "a"));
    let revoking = authority.revocation_list(slice::from_ref(&issued.serial), start()).unwrap();
    let older = authority.revocation_list(&[], start() - DAY).unwrap();
    let newer = authority.revocation_list(&[], start() + DAY).unwrap();
    let revoked = Some(CertificateFault::Revoked);
    for (lists, expected) in [
        ([&*older, &revoking], revoked),
        ([&*revoking, &older], revoked),
        ([&*revoking, &newer], None),
    ] {
        let crl = Some(lists.concat().into_bytes());
        let judge = load(TlsFiles { crl: crl.clone(), ..own_files.clone() });
        let peer = load(TlsFiles { crl, ..peer_files.clone() });
        assert_eq!([fault(&judge, &peer, start()), peer.own_fault(start())], [expected; 2]);
        assert_eq!(judge.revocation_lists().len(), 1);
    }

    let later = start() + 40 * 365 * DAY;
    let authority = Authority::new(later).unwrap();
    let issued = authority.issue("a", &[], later, DAY).unwrap();
    let crl = authority.revocation_list(slice::from_ref(&issued.serial), start()).unwrap();
    let own =
        load(TlsFiles { crl: Some(crl.into()), ..files(&authority.certificate_pem(), &issued) });
    assert!(own.revocation_lists()[0].not_after < later);
    assert_eq!(own.own_fault(later), revoked);
}

#[test]
fn pem_may_have_comments_crlf_byte_order_marks_and_no_newline_between_blocks() {
    let [other, authority] = [(); 2].map(|()| Authority::new(start()).unwrap());
    let issued = issue(&authority, "a");
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let ca = other.certificate_pem().trim_end().to_owned() + &windows(&authority.certificate_pem());
    let combined = windows(&format!("{}Subject: a\n{}The end", issued.key_pem, issued.cert_pem));
    let own = load(files(&ca, &Issued { cert_pem: combined.clone(), key_pem: combined, ..issued }));
    assert_eq!(own.authorities().len(), 2);
}

#[test]
fn a_wrong_file_is_named_with_its_cause() {
    let authority = Authority::new(start()).unwrap();
    let good = files(&authority.certificate_pem(), &issue(&authority, "a"));
    let TlsFiles { ca, cert, key, .. } = good.clone();
    let cut = cert.clone().map(|it| it[..200].to_vec());
    let too_long = [cert.clone().unwrap(), ca.clone().unwrap().repeat(80)].concat();
    let other_key = issue(&authority, "a").key_pem.into_bytes();
    for (file, contents, cause) in [
        (TlsFile::Cert, key.clone(), "no certificate, but a private key"),
        (TlsFile::Cert, ca.clone(), "certificate of an authority"),
        (TlsFile::Cert, cut, "cut short"),
        (TlsFile::Cert, Some(Vec::new()), "has no certificate"),
        (TlsFile::Cert, Some(too_long), "24 KiB"),
        (TlsFile::Key, cert.clone(), "no private key, but a certificate"),
        (TlsFile::Key, Some(other_key), "does not match"),
        (TlsFile::Key, key.map(|it| it.repeat(2)), "several"),
        (TlsFile::Ca, cert, "not an authority"),
        (TlsFile::Crl, ca, "no revocation list, but a certificate"),
    ] {
        let mut files = good.clone();
        *match file {
            TlsFile::Ca => &mut files.ca,
            TlsFile::Crl => &mut files.crl,
            TlsFile::Cert => &mut files.cert,
            TlsFile::Key => &mut files.key,
        } = contents;
        assert_unusable(files, file, cause);
    }
    assert_unusable(TlsFiles { ca: None, ..good.clone() }, TlsFile::Cert, "set `tls-ca`");
    assert_unusable(TlsFiles { key: None, ..good.clone() }, TlsFile::Cert, "set `tls-key`");
    assert_unusable(TlsFiles { cert: None, ..good }, TlsFile::Key, "set `tls-cert`");
}

#[test]
fn no_change_to_one_byte_of_a_certificate_is_accepted() {
    let authority = Authority::new(start()).unwrap();
    let own = member(&authority, "a");
    let der = own.certificate().unwrap().chain.0[0].to_vec();
    assert!(own.verifier().identify([&der.clone().into()], start()).is_ok());
    for at in 0..der.len() {
        let mut changed = der.clone();
        changed[at] ^= 0x41;
        assert!(own.verifier().identify([&changed.into()], start()).is_err());
        assert!(own.verifier().identify([&der[..at].into()], start()).is_err());
    }
}
