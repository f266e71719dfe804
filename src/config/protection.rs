//! Ensures that a link loses a credential or its encryption only if someone explicitly asks for that.
//!
//! A reload, a restart and a takeover all apply the link's config file. A file that does not mention
//! a credential has not asked to remove it. Nor does a line count as a request if it was already in the
//! file when a command gave the link more protection.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::credential_files::{CredentialFile, CredentialPaths};
use super::{Encryption, Settings};
use crate::util::error::Failure;

/// A line of a config file that asks for less than full protection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Waiver {
    /// `key-file = "none"`.
    NoKey,
    /// `tls-ca = "none"`. It also removes the certificate and the revocation lists, which need it.
    NoAuthority,
    /// `tls-crl = "none"`.
    NoRevocationList,
    /// `tls-cert = "none"` or `tls-key = "none"`.
    NoCertificate,
    /// `encrypt = "off"`.
    Encrypt(Encryption),
}

impl Waiver {
    /// The waivers in a config file with these settings. `has_line` says whether the file has a line
    /// for a setting.
    pub(super) fn in_file(settings: &Settings, has_line: impl Fn(&str) -> bool) -> BTreeSet<Self> {
        let is_none = |it: &CredentialFile| has_line(it.setting()) && it.path(settings).is_none();
        let files = CredentialFile::ALL.into_iter().filter(is_none).map(Self::of);
        let encrypt = settings.encrypt.filter(|&it| it == Encryption::Off).map(Self::Encrypt);
        files.chain(encrypt).collect()
    }

    /// The waiver that removes this file.
    pub fn of(file: CredentialFile) -> Self {
        match file {
            CredentialFile::Secrets => Self::NoKey,
            CredentialFile::Ca => Self::NoAuthority,
            CredentialFile::Crl => Self::NoRevocationList,
            CredentialFile::Cert | CredentialFile::Key => Self::NoCertificate,
        }
    }
}

/// The credential files and the encryption that a running link has.
#[derive(Clone, PartialEq, Eq)]
pub struct Protection {
    paths: CredentialPaths,
    encrypt: Option<Encryption>,
    encryption: Encryption,
    /// The waivers that the link's config file had when it was last read.
    known: BTreeSet<Waiver>,
}

impl Protection {
    pub(super) fn new(settings: &Settings, known: BTreeSet<Waiver>) -> Self {
        let (paths, encrypt) = (settings.credential_paths(), settings.encrypt);
        Self { paths, encrypt, encryption: settings.encryption(), known }
    }

    /// Copies the link's credential files and encryption into the settings of a config file that would
    /// weaken them, unless the file has a new waiver that asks for it.
    pub fn keep_in(&self, file: &mut Settings, waivers: &BTreeSet<Waiver>) {
        let asks_for = |waiver| waivers.contains(&waiver) && !self.known.contains(&waiver);
        let has_own_credentials = file.has_credentials();
        let kept = |it| self.paths.get(&it).filter(|_| !asks_for(Waiver::of(it))).cloned();
        file.key_file = file.key_file.take().or_else(|| kept(CredentialFile::Secrets));
        file.tls_ca = file.tls_ca.take().or_else(|| kept(CredentialFile::Ca));
        if file.tls_ca.is_some() {
            file.tls_crl = file.tls_crl.take().or_else(|| kept(CredentialFile::Crl));
            file.tls_cert = file.tls_cert.take().or_else(|| kept(CredentialFile::Cert));
            file.tls_key = file.tls_key.take().or_else(|| kept(CredentialFile::Key));
        }

        let keeps_encrypt = match file.encrypt {
            // The file's `encrypt` line was not written with the kept credentials in mind.
            _ if !has_own_credentials => file.has_credentials(),
            Some(given) => given < self.encryption && !asks_for(Waiver::Encrypt(given)),
            // While the key file has the line `none`, the default admits peers that cannot encrypt. So
            // it is weaker than an explicit `on`.
            None => self.encrypt == Some(Encryption::On),
        };
        if keeps_encrypt {
            file.encrypt = self.encrypt;
        }
    }
}

/// Refuses the result of [`Protection::keep_in`] if the config file has removed the link's last key or
/// certificate, but has not asked to remove its `tls-ca`.
pub fn check_kept(settings: &Settings) -> Result<(), Failure> {
    match &settings.tls_ca {
        Some(path) if !settings.has_credentials() => Err(Failure::mistake(format!(
            "the link keeps its `tls-ca` {path:?}, which needs a certificate or `key-file`; to remove \
             it too, add `tls-ca = \"none\"` to the config file"
        ))),
        _ => Ok(()),
    }
}

/// Describes any protection that a running link has and its config file lacks. Saved state does not
/// survive a reboot, so the link would then start without that protection.
pub fn missing_from_file(running: &Settings, file: &Settings) -> Option<String> {
    let mut missing = Vec::new();
    for (kind, path) in running.credential_paths() {
        if kind.path(file).is_none() {
            missing.push(format!("`{}` {path:?}", kind.setting()));
        }
    }
    if missing.is_empty() && file.encryption() < running.encryption() {
        missing.push("encryption".into());
    }
    let what = missing.join(" and ");
    (!missing.is_empty()).then(|| {
        format!(
            "the link keeps its {what}, which its config file lacks; add that to the file, or the \
             link will start without it after a reboot"
        )
    })
}

/// A warning for each protection that the link had with the `old` settings and lacks now.
pub fn lost(old: &Settings, new: &Settings) -> Vec<String> {
    let mut warnings = Vec::new();
    for (file, path) in old.credential_paths() {
        let effect = match file {
            _ if file.path(new).is_some() => continue,
            // This is the last step of a conversion to certificates, and admits fewer peers.
            CredentialFile::Secrets if new.has_credentials() => continue,
            CredentialFile::Secrets => "peers need no key",
            CredentialFile::Ca if new.has_credentials() => "it accepts no certificates",
            CredentialFile::Ca => "peers need no certificate",
            CredentialFile::Crl => "it does not know which certificates are revoked",
            CredentialFile::Cert => "it presents no certificate",
            CredentialFile::Key => continue,
        };
        let setting = file.setting();
        warnings.push(format!("the link no longer has the `{setting}` {path:?}, so {effect}"));
    }
    if new.encryption() < old.encryption() {
        let effect = if new.has_credentials() { "may be" } else { "is" };
        warnings.push(format!(
            "the link no longer has `encrypt`, so its traffic {effect} in the clear"
        ));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Saved, file};

    const CERTIFIED: &str = "tls-ca = 'ca'\ntls-cert = 'cert'\ntls-key = 'key'\n";

    fn parse(lines: &str) -> Saved {
        file::parse(&format!("local = '192.0.2.1'\n{lines}"), "/a.toml".as_ref()).unwrap()
    }

    fn reload(running: &Saved, lines: &str) -> Settings {
        parse(lines).keeping(&running.protection()).settings
    }

    fn files(settings: &Settings) -> String {
        let names: Vec<_> = settings.credential_paths().keys().map(|it| it.setting()).collect();
        names.join(" ")
    }

    #[test]
    fn a_reload_removes_only_the_credentials_that_the_file_sets_to_none() {
        let running = parse(&format!("{CERTIFIED}tls-crl = 'crl'\nkey-file = 'secrets'"));
        for (lines, left, warnings) in [
            ("", "key-file tls-ca tls-crl tls-cert tls-key", 0),
            (CERTIFIED, "key-file tls-ca tls-crl tls-cert tls-key", 0),
            ("key-file = 'none'", "tls-ca tls-crl tls-cert tls-key", 0),
            ("tls-crl = 'none'", "key-file tls-ca tls-cert tls-key", 1),
            ("tls-cert = 'none'", "key-file tls-ca tls-crl", 1),
            ("tls-ca = 'none'", "key-file", 3),
        ] {
            let new = reload(&running, lines);
            assert_eq!((&*files(&new), new.encryption()), (left, Encryption::On), "{lines}");
            assert_eq!(lost(&running.settings, &new).len(), warnings, "{lines}");
            assert!(missing_from_file(&new, &parse(lines).settings).is_some(), "{lines}");
        }
    }

    #[test]
    fn a_none_that_was_in_the_file_before_a_command_set_the_path_removes_nothing() {
        let lines = format!("{CERTIFIED}tls-crl = 'none'");
        let mut running = parse(&lines);
        running.settings.change("tls-crl", "/crl").unwrap();
        assert_eq!(reload(&running, &lines), running.settings);
    }

    #[test]
    fn a_file_may_not_leave_the_link_with_an_authority_alone() {
        let running = parse(CERTIFIED);
        let error = check_kept(&reload(&running, "tls-cert = 'none'")).unwrap_err().message;
        assert!(error.contains("`tls-ca = \"none\"`"), "{error}");
        assert!(check_kept(&reload(&running, "tls-ca = 'none'")).is_ok());
    }
}
