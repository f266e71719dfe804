//! A certificate authority that is run with `openssl`, as an operator's own would be.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Lab, quote};

/// The options of `openssl req -newkey` for each kind of key.
pub const RSA: &str = "rsa:2048";
pub const ECDSA: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
pub const ED25519: &str = "ed25519";

pub const DAY: i64 = 24 * 3600;

const AUTHORITY_EXTENSIONS: &str =
    "basicConstraints = critical, CA:true\nkeyUsage = critical, keyCertSign, cRLSign";

/// What a certificate is to say.
pub struct Profile {
    pub name: String,
    pub addresses: Vec<String>,
    pub key: &'static str,
    pub usage: &'static str,
    /// The start of its validity, in seconds from now.
    pub starts_in: i64,
    /// The end of its validity, in seconds from now.
    pub expires_in: i64,
}

impl Profile {
    /// A good certificate for link `n`, with the name `hostN.test`.
    pub fn host(n: u8) -> Self {
        Self {
            name: format!("host{n}.test"),
            addresses: vec![format!("10.9.0.{n}"), format!("fd09::{n}")],
            key: ECDSA,
            usage: "serverAuth, clientAuth",
            starts_in: -DAY,
            expires_in: 365 * DAY,
        }
    }

    pub fn with_address(mut self, address: &str) -> Self {
        self.addresses.push(address.into());
        self
    }
}

/// The paths of a certificate, which includes its intermediates, and of its key.
pub struct Issued {
    pub cert: String,
    pub key: String,
    /// In seconds since 1970.
    pub expires: i64,
}

impl Issued {
    pub fn settings(&self) -> String {
        format!("tls-cert {} tls-key {}", self.cert, self.key)
    }
}

pub struct Authority<'a> {
    lab: &'a Lab,
    directory: String,
    /// The path of the root's certificate, for `tls-ca`.
    pub root: String,
}

fn seconds_from_now(seconds: i64) -> i64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    i64::try_from(now.as_secs()).unwrap() + seconds
}

/// A shell word that gives a time as `openssl ca` reads it.
fn date(unix_seconds: i64) -> String {
    format!("$(date -u -d @{unix_seconds} +%Y%m%d%H%M%SZ)")
}

impl<'a> Authority<'a> {
    /// A root that signs certificates itself.
    pub fn new(lab: &'a Lab, name: &str) -> Self {
        let authority = Self::without_certificate(lab, name, lab.file(&format!("{name}/ca.crt")));
        let extensions = format!("{AUTHORITY_EXTENSIONS}\nsubjectKeyIdentifier = hash");
        authority.run(&format!(
            "openssl req -config /dev/null -newkey {ECDSA} -nodes -subj /CN={name} \
                 -keyout ca.key -out ca.csr
             openssl ca -config ca.cnf -batch -notext -selfsign -in ca.csr -out ca.crt \
                 -startdate {} -days 3650 -extfile <(echo {})",
            date(seconds_from_now(-1000 * DAY)),
            quote(&extensions),
        ));
        authority
    }

    /// An authority that this one has signed.
    pub fn intermediate(&self, name: &str, key: &'static str) -> Self {
        let profile =
            Profile { name: name.into(), key, expires_in: 3000 * DAY, ..Profile::host(0) };
        let Issued { cert, key, .. } = self.sign(&profile, AUTHORITY_EXTENSIONS);
        let authority = Self::without_certificate(self.lab, name, self.root.clone());
        authority.run(&format!("cp {cert} ca.crt; cp {cert} chain; cp {key} ca.key"));
        authority
    }

    fn without_certificate(lab: &'a Lab, name: &str, root: String) -> Self {
        let directory = lab.file(name);
        std::fs::create_dir(&directory).unwrap();
        let config = "[ca]\ndefault_ca = own\n\
             [own]\ncertificate = ca.crt\nprivate_key = ca.key\ndatabase = index\n\
             new_certs_dir = .\nrand_serial = yes\ncrlnumber = crlnumber\ndefault_md = sha256\n\
             unique_subject = no\npolicy = any\n\
             [any]\ncommonName = supplied\n";
        for (file, text) in
            [("ca.cnf", config), ("index", ""), ("chain", ""), ("crlnumber", "01\n")]
        {
            lab.write(&format!("{name}/{file}"), text);
        }
        Self { lab, directory, root }
    }

    fn run(&self, commands: &str) {
        self.lab.sh.run(&format!("cd {}; {commands}", self.directory));
    }

    pub fn issue(&self, profile: &Profile) -> Issued {
        let Profile { name, addresses, usage, .. } = profile;
        let addresses = addresses.join(", IP:");
        let extensions =
            format!("subjectAltName = DNS:{name}, IP:{addresses}\nextendedKeyUsage = {usage}");
        self.sign(profile, &extensions)
    }

    fn sign(&self, profile: &Profile, extensions: &str) -> Issued {
        static ISSUED: AtomicU32 = AtomicU32::new(0);
        let Profile { name, key, .. } = profile;
        let stem = format!("{}/{name}-{}", self.directory, ISSUED.fetch_add(1, Relaxed));
        let expires = seconds_from_now(profile.expires_in);
        self.run(&format!(
            "openssl req -config /dev/null -newkey {key} -nodes -subj /CN={name} \
                 -keyout {stem}.key -out {stem}.csr
             openssl ca -config ca.cnf -batch -notext -in {stem}.csr -out {stem}.crt \
                 -startdate {} -enddate {} -extfile <(echo {})
             cat chain >>{stem}.crt",
            date(seconds_from_now(profile.starts_in)),
            date(expires),
            quote(extensions),
        ));
        Issued { cert: format!("{stem}.crt"), key: format!("{stem}.key"), expires }
    }

    /// A certificate of X.509 version 1 for link `n`.
    pub fn issue_version_1(&self, n: u8) -> Issued {
        let issued = self.issue(&Profile::host(n));
        // OpenSSL 3.2 and later make version 3 unless they get this option, which earlier ones lack.
        self.run(&format!(
            "request='openssl req -config /dev/null -new -key {} -subj /CN=host{n}.test'
             signer='-CA ca.crt -CAkey ca.key -days 365 -out {}'
             $request -x509v1 $signer || $request | openssl x509 -req $signer",
            issued.key, issued.cert,
        ));
        issued
    }

    /// The settings of a link that has this certificate and trusts the root.
    pub fn settings(&self, issued: &Issued) -> String {
        format!("tls-ca {} {}", self.root, issued.settings())
    }

    /// The settings of link `n`, with a new and good certificate.
    pub fn member(&self, n: u8) -> String {
        self.settings(&self.issue(&Profile::host(n)))
    }

    /// Replaces the revocation list by a rename, and returns its path. The list is 30 days old.
    pub fn publish_list(&self, expires_in: i64) -> String {
        self.run(&format!(
            "openssl ca -config ca.cnf -gencrl -crl_lastupdate {} -crl_nextupdate {} -out new.crl
             mv new.crl ca.crl",
            date(seconds_from_now(-30 * DAY)),
            date(seconds_from_now(expires_in)),
        ));
        format!("{}/ca.crl", self.directory)
    }

    /// Revokes a certificate. Links learn of that from the next list.
    pub fn revoke(&self, issued: &Issued) {
        self.run(&format!("openssl ca -config ca.cnf -revoke {}", issued.cert));
    }
}
