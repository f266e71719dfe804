//! Tests of the commands on a temporary directory.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use super::*;
use crate::wire::{CertificateFault, Credentials, Keys, Refusal, TlsFiles};

struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        let fixture = Self(TempDir::new().unwrap());
        Directory::create(fixture.0.path(), SystemTime::now()).unwrap();
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A host's credentials, from the files as they are now.
    fn load(&self, name: &str) -> Credentials {
        let file = |name: &str| fs::read(self.path(name)).ok();
        let (cert, key) = (file(&format!("{name}.crt")), file(&format!("{name}.key")));
        let files = TlsFiles { ca: file("ca.crt"), crl: file("ca.crl"), cert, key };
        Credentials::new(Keys::new(), files).unwrap()
    }

    fn issue(&self, name: &str) -> Credentials {
        assert_eq!(issue(self.0.path(), name, &[], 1, SystemTime::now()), Ok(Vec::new()));
        self.load(name)
    }

    fn revoke(&self, name: &str) -> Result<(), Failure> {
        revoke(self.0.path(), name, SystemTime::now())
    }

    fn is_revoked(&self, host: &Credentials) -> bool {
        let verdict = self.load("nobody").check(&host.own_proof(), SystemTime::now());
        assert!(matches!(verdict, Ok(()) | Err(Refusal::Certificate(CertificateFault::Revoked))));
        verdict.is_err()
    }
}

#[test]
fn keys_are_private_and_an_authority_is_never_overwritten() {
    let fixture = Fixture::new();
    let before = fixture.issue("a");
    for name in ["ca.key", "a.key"] {
        assert_eq!(fixture.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    fs::remove_file(fixture.path("ca.key")).unwrap();
    let failure = Directory::create(fixture.0.path(), SystemTime::now()).unwrap_err();
    assert!(failure.message.contains("already exists"), "{failure}");
    assert!(!fixture.path("ca.key").exists());
    assert_eq!(fixture.load("a"), before);
    assert_eq!(before.revocation_lists().len(), 1);
}

#[test]
fn a_renewal_keeps_the_key_unless_it_was_revoked() {
    let fixture = Fixture::new();
    let (first, renewed) = (fixture.issue("a"), fixture.issue("a"));
    assert_ne!(first.files().cert, renewed.files().cert);
    assert_eq!(first.files().key, renewed.files().key);
    fixture.revoke("a").unwrap();
    let replaced = fixture.issue("a");
    assert_ne!(replaced.files().key, first.files().key);
    assert!(!fixture.is_revoked(&replaced));
    assert_eq!(fixture.issue("a").files().key, replaced.files().key);
}

#[test]
fn revoking_covers_every_certificate_of_a_name_and_keeps_earlier_revocations() {
    for lost in [None, Some("ca.crl"), Some("ca.index")] {
        let fixture = Fixture::new();
        let hosts = ["a", "a", "b", "c"].map(|name| fixture.issue(name));
        fixture.revoke("A").unwrap();
        if let Some(name) = lost {
            fs::remove_file(fixture.path(name)).unwrap();
        }
        fixture.revoke("b").unwrap();
        assert_eq!(hosts.map(|host| fixture.is_revoked(&host)), [true, true, true, false]);
        assert!(fixture.revoke("d").is_err());
    }
}

#[test]
fn concurrent_commands_lose_no_record() {
    let fixture = Fixture::new();
    std::thread::scope(|scope| {
        for name in ["a", "b", "c", "d", "e", "f"] {
            scope.spawn(|| fixture.issue(name));
        }
    });
    assert_eq!(fs::read_to_string(fixture.path("ca.index")).unwrap().lines().count(), 6);
}

#[test]
fn a_bad_name_or_lifetime_writes_nothing() {
    let fixture = Fixture::new();
    let attempt = |name, days| issue(fixture.0.path(), name, &[], days, SystemTime::now());
    for name in ["ca", "CA", "", "..", "../a", "a/b", ".a", "a.", "-a", "a b", "*.a", "10.0.0.1"] {
        assert_eq!(attempt(name, 1).unwrap_err().status, 1, "{name}");
    }
    assert!(attempt("a", 0).is_err() && attempt("a", u32::MAX).is_err());
    assert_eq!(fs::read_dir(fixture.0.path()).unwrap().count(), 3);
}

#[test]
fn a_certificate_is_shown_and_dropping_its_address_is_warned_of() {
    let fixture = Fixture::new();
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000);
    issue(fixture.0.path(), "a", &[[10, 0, 0, 1].into()], 1, now).unwrap();

    let text = show(&fixture.path("a.crt"), &Options::default(), SystemTime::now()).unwrap();
    let expected = "certificate a expires 2001-09-10T01:46:40Z (expired)\n    addresses 10.0.0.1\n";
    assert!(text.starts_with(expected), "{text}");
    let options = Options { json: true, ..Options::default() };
    let text = show(&fixture.path("a.crt"), &options, now).unwrap();
    let shown: serde_json::Value = serde_json::from_str(&text).unwrap();
    assert_eq!(shown[0]["expires"], 1_000_086_400);
    assert_eq!(shown[0]["addresses"], json!(["10.0.0.1"]));

    let warnings = issue(fixture.0.path(), "a", &[], 1, now).unwrap();
    assert!(warnings[0].contains("no longer names 10.0.0.1"));
}
