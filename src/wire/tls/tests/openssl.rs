//! Certificates and revocation lists as an operator makes them. These tests run `openssl`.

use std::fs;
use std::process::Command;

use rustls::pki_types::CertificateRevocationListDer;
use rustls::pki_types::pem::PemObject;
use tempfile::TempDir;

use super::*;
use crate::wire::tls::pem;

const P256: &str = "ecparam -name prime256v1 -genkey";
const AUTHORITY: &str = "basicConstraints=critical,CA:TRUE";
const HOST: &str = "subjectAltName=DNS:Host,DNS:second,IP:10.0.0.1";

/// A directory with files such as `NAME.crt`, `NAME.key` and `NAME.crl`.
struct Pki(TempDir);

impl Pki {
    /// Makes the authority `root`, and its member `judge`.
    fn new() -> Self {
        let pki = Self(TempDir::new().unwrap());
        pki.root("root", P256);
        pki.sign("judge", "root", HOST);
        pki
    }

    fn run(&self, arguments: &str) {
        let mut command = Command::new("openssl");
        let output = command.args(arguments.split(' ')).current_dir(self.0.path()).output();
        let output = output.expect("these tests need `openssl`");
        assert!(output.status.success(), "{arguments}: {}", output.stderr.escape_ascii());
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    /// Joins the files with these names, or returns `None` if there are no names.
    fn read(&self, names: &str) -> Option<Vec<u8>> {
        let read = |name| fs::read(self.0.path().join(name)).unwrap();
        (!names.is_empty()).then(|| names.split(' ').flat_map(read).collect())
    }

    fn key(&self, name: &str, command: &str) {
        let (tool, options) = command.split_once(' ').unwrap();
        self.run(&format!("{tool} -out {name}.key {options}"));
    }

    /// Makes a root. All roots have the same subject.
    fn root(&self, name: &str, key_command: &str) {
        self.key(name, key_command);
        self.run(&format!("req -x509 -key {name}.key -subj /CN=root -days 30 -out {name}.crt"));
    }

    fn sign(&self, name: &str, issuer: &str, extensions: &str) {
        self.key(name, P256);
        self.sign_key(name, &format!("/CN={name}"), issuer, extensions);
    }

    fn sign_key(&self, name: &str, subject: &str, issuer: &str, extensions: &str) {
        self.write("extensions", extensions);
        self.run(&format!("req -new -utf8 -key {name}.key -subj {subject} -out request"));
        self.run(&format!(
            "x509 -req -in request -CA {issuer}.crt -CAkey {issuer}.key -CAcreateserial -days 9 \
             -extfile extensions -out {name}.crt"
        ));
    }

    /// Writes the issuer's list with one certificate in it.
    fn revoke_with(&self, issuer: &str, name: &str, settings: &str) {
        let common = "[ca]\ndefault_ca=it\n[ids]\nauthorityKeyIdentifier=keyid\n\
                      [it]\ndatabase=index\ndefault_md=default\ndefault_crl_days=1\n";
        self.write("config", &format!("{common}{settings}"));
        self.write("index", "");
        self.write("number", "01\n");
        let ca = format!("ca -config config -cert {issuer}.crt -keyfile {issuer}.key");
        self.run(&format!("{ca} -revoke {name}.crt"));
        self.run(&format!("{ca} -gencrl -out {issuer}.crl"));
    }

    fn revoke(&self, issuer: &str, name: &str) {
        self.revoke_with(issuer, name, "crlnumber=number\ncrl_extensions=ids\n");
    }

    /// The files of a host. Its key is that of the first certificate in `chain`.
    fn files(&self, chain: &str, ca: &str, crl: &str) -> TlsFiles {
        let key = format!("{}.key", chain.split_once('.').unwrap().0);
        TlsFiles {
            ca: self.read(ca),
            crl: self.read(crl),
            cert: self.read(chain),
            key: self.read(&key),
        }
    }

    /// What a member with these authorities and lists finds wrong with a chain.
    fn fault(&self, chain: &str, ca: &str, crl: &str) -> Option<CertificateFault> {
        let judge = load(self.files("judge.crt", ca, crl));
        let chain = pem::certificates(&self.read(chain).unwrap()).unwrap();
        match judge.verifier().identify(&chain, SystemTime::now()) {
            Ok(_) => None,
            Err(Refusal::Certificate(fault)) => Some(fault),
            Err(other) => panic!("{other:?}"),
        }
    }
}

#[test]
fn rsa_ecdsa_and_ed25519_work_in_each_key_format() {
    let pki = Pki::new();
    for command in [
        "genrsa -traditional 2048",
        "genpkey -algorithm RSA",
        "ecparam -name secp384r1 -genkey",
        "ecparam -name secp521r1 -genkey",
        "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256",
        "genpkey -algorithm ED25519",
    ] {
        pki.root("other", command);
        pki.key("host", command);
        pki.sign_key("host", "/CN=ignored", "other", HOST);
        pki.revoke("other", "judge");
        let own = load(pki.files("host.crt", "other.crt", "other.crl"));
        assert_eq!(verdict(&own, &own, SystemTime::now()), Ok(own.own_proof()), "{command}");
        assert_eq!(&*own.certificate().unwrap().name, "host");
    }
}

#[test]
fn the_root_and_the_intermediate_can_each_revoke() {
    let pki = Pki::new();
    pki.sign("middle", "root", AUTHORITY);
    pki.sign("host", "middle", HOST);
    pki.sign("spare", "middle", HOST);
    let chain = "host.crt middle.crt";
    let peer = load(pki.files(chain, "root.crt", ""));
    assert_eq!(
        fault(&load(pki.files("judge.crt", "root.crt", "")), &peer, SystemTime::now()),
        None
    );
    assert_eq!(pki.fault("host.crt", "root.crt", ""), Some(CertificateFault::UnknownAuthority));

    let revoked = Some(CertificateFault::Revoked);
    pki.revoke("middle", "host");
    assert_eq!(pki.fault(chain, "root.crt", "middle.crl"), revoked);
    assert_eq!(pki.fault("spare.crt middle.crt", "root.crt", "middle.crl"), None);
    pki.revoke("root", "middle");
    assert_eq!(pki.fault(chain, "root.crt", "root.crl"), revoked);
    assert_eq!(pki.fault(chain, "middle.crt root.crt", "root.crl"), revoked);
}

#[test]
fn authorities_with_the_same_name_keep_their_own_lists() {
    let pki = Pki::new();
    pki.root("twin", P256);
    for (issuer, names) in [("root", ["a", "b"]), ("twin", ["c", "d"])] {
        for name in names {
            pki.sign(name, issuer, HOST);
        }
        pki.revoke_with(issuer, names[0], "crlnumber=number\n");
    }
    let faults = ["a.crt", "b.crt", "c.crt", "d.crt"]
        .map(|chain| pki.fault(chain, "root.crt twin.crt", "root.crl twin.crl"));
    let revoked = Some(CertificateFault::Revoked);
    assert_eq!(faults, [revoked, None, revoked, None]);
    assert_eq!(pki.fault("d.crt", "root.crt", ""), Some(CertificateFault::UnknownAuthority));
    assert_unusable(pki.files("b.crt", "root.crt", "twin.crl"), TlsFile::Crl, "did not sign");
}

#[test]
fn a_damaged_list_readmits_nobody() {
    let pki = Pki::new();
    pki.sign("middle", "root", AUTHORITY);
    pki.sign("host", "middle", HOST);
    pki.revoke("middle", "host");
    let file = pki.read("middle.crl").unwrap();
    let mut der = CertificateRevocationListDer::from_pem_slice(&file).unwrap().to_vec();
    *der.last_mut().unwrap() ^= 1;
    fs::write(pki.0.path().join("damaged"), der).unwrap();
    pki.run("crl -inform DER -in damaged -out middle.crl");

    let chain = "host.crt middle.crt";
    assert_unusable(pki.files(chain, "root.crt", "middle.crl"), TlsFile::Crl, "did not sign");
    assert_eq!(pki.fault(chain, "root.crt", "middle.crl"), Some(CertificateFault::Invalid));
}

#[test]
fn an_unfit_certificate_is_refused_by_its_owner_and_by_peers() {
    let pki = Pki::new();
    let long = format!("subjectAltName=DNS:{}", "a.".repeat(127));
    let address = "subjectAltName=IP:10.0.0.1";
    pki.key("host", P256);
    for (subject, extensions, fault, cause) in [
        ("/CN=a", "extendedKeyUsage=serverAuth", CertificateFault::Usage, "limited to"),
        ("/CN=a", "extendedKeyUsage=clientAuth", CertificateFault::Usage, "limited to"),
        ("/CN=a", AUTHORITY, CertificateFault::Invalid, "CA:FALSE"),
        ("/O=a", address, CertificateFault::NoName, "neither a DNS name"),
        ("/CN=a\u{1b}b", address, CertificateFault::Invalid, "not printable"),
        ("/CN=a\u{202e}b", address, CertificateFault::Invalid, "not printable"),
        ("/CN=a", &long, CertificateFault::Invalid, "253"),
        ("/CN=a", "1.2.3.4=critical,ASN1:NULL", CertificateFault::Invalid, "CriticalExtension"),
    ] {
        pki.sign_key("host", subject, "root", extensions);
        assert_unusable(pki.files("host.crt", "root.crt", ""), TlsFile::Cert, cause);
        assert_eq!(pki.fault("host.crt", "root.crt", ""), Some(fault), "{cause}");
    }

    pki.sign("middle", "root", &format!("{AUTHORITY}\nextendedKeyUsage=serverAuth"));
    pki.sign("host", "middle", HOST);
    assert_eq!(pki.fault("host.crt middle.crt", "root.crt", ""), Some(CertificateFault::Usage));
    pki.sign("host", "judge", HOST);
    assert!(pki.fault("host.crt judge.crt", "root.crt", "").is_some());
}

#[test]
fn the_common_name_serves_without_a_dns_name() {
    let pki = Pki::new();
    pki.sign("Node7", "root", "extendedKeyUsage=serverAuth,clientAuth");
    let own = load(pki.files("Node7.crt", "root.crt", ""));
    assert_eq!(&*own.certificate().unwrap().name, "node7");
}

#[test]
fn old_and_encrypted_formats_are_named() {
    let pki = Pki::new();
    let good = pki.files("judge.crt", "root.crt", "");
    for tool in ["pkey", "ec"] {
        pki.run(&format!("{tool} -in judge.key -aes128 -passout pass:secret -out locked"));
        assert_unusable(
            TlsFiles { key: pki.read("locked"), ..good.clone() },
            TlsFile::Key,
            "passphrase",
        );
    }
    pki.run("x509 -in judge.crt -outform DER -out binary");
    assert_unusable(TlsFiles { cert: pki.read("binary"), ..good }, TlsFile::Cert, "DER format");
    pki.revoke_with("root", "judge", "");
    assert_unusable(pki.files("judge.crt", "root.crt", "root.crl"), TlsFile::Crl, "version 1");
}

#[test]
fn a_certificate_of_version_1_is_named() {
    // OpenSSL 3.2 and later no longer make version 1 by default, so this one is stored.
    let pki = Pki::new();
    pki.write("old.crt", include_str!("version1.crt"));
    let files = TlsFiles { cert: pki.read("old.crt"), ..pki.files("judge.crt", "root.crt", "") };
    assert_unusable(files, TlsFile::Cert, "version 1");
    assert_eq!(pki.fault("old.crt", "root.crt", ""), Some(CertificateFault::Version1));
}

#[test]
fn openssl_accepts_what_the_authority_makes() {
    let (pki, now) = (Pki::new(), SystemTime::now());
    let adopted = Authority::read(&pki.read("root.crt").unwrap(), &pki.read("root.key").unwrap());
    for authority in [Authority::new(now).unwrap(), adopted.unwrap()] {
        pki.write("own.crt", &authority.certificate_pem());
        pki.write("own.crl", &authority.revocation_list(&[vec![9]], now).unwrap());
        let issued = authority.issue("host", &[], now, DAY).unwrap();
        pki.write("host.crt", &issued.cert_pem);
        pki.write("host.key", &issued.key_pem);
        pki.run("pkey -in host.key -noout");
        for purpose in ["sslclient", "sslserver"] {
            pki.run(&format!(
                "verify -CAfile own.crt -CRLfile own.crl -crl_check -purpose {purpose} host.crt"
            ));
        }
    }
}
