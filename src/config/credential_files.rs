//! The settings that name a link's credentials, and the rules for reading each of those files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Once;

use rustix::process::{Resource, Rlimit, geteuid, setrlimit};

use super::file::{self, RawFile};
use super::{Settings, key_permissions};
use crate::util::error::Failure;
use crate::wire::{TlsFile, TlsFiles};

/// One of the files that hold a link's credentials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CredentialFile {
    /// `key-file`.
    Secrets,
    /// `tls-ca`.
    Ca,
    /// `tls-crl`.
    Crl,
    /// `tls-cert`.
    Cert,
    /// `tls-key`.
    Key,
}

/// The paths of some of a link's credential files.
pub type CredentialPaths = BTreeMap<CredentialFile, PathBuf>;

/// For whom the permissions of a secret file are checked.
#[derive(Clone, Copy)]
pub enum Reader {
    /// A daemon that runs as the user of this process.
    ThisUser,
    /// A daemon that runs as this user.
    User(u32),
    /// A command that probes the peers of a running link. The daemon has checked the permissions.
    Probe,
}

impl CredentialFile {
    /// Every kind of file.
    pub const ALL: [Self; 5] = [Self::Secrets, Self::Ca, Self::Crl, Self::Cert, Self::Key];

    /// The name of the setting that holds the file's path.
    pub fn setting(self) -> &'static str {
        match self {
            Self::Secrets => "key-file",
            Self::Ca => "tls-ca",
            Self::Crl => "tls-crl",
            Self::Cert => "tls-cert",
            Self::Key => "tls-key",
        }
    }

    /// The file's path in these settings.
    pub fn path(self, settings: &Settings) -> Option<&PathBuf> {
        match self {
            Self::Secrets => settings.key_file.as_ref(),
            Self::Ca => settings.tls_ca.as_ref(),
            Self::Crl => settings.tls_crl.as_ref(),
            Self::Cert => settings.tls_cert.as_ref(),
            Self::Key => settings.tls_key.as_ref(),
        }
    }

    /// The files that must be replaced together with this file, including itself.
    pub fn group(self) -> &'static [Self] {
        match self {
            Self::Secrets => &[Self::Secrets],
            Self::Ca => &[Self::Ca],
            Self::Crl => &[Self::Crl],
            Self::Cert | Self::Key => &[Self::Cert, Self::Key],
        }
    }

    /// Names the file in a message.
    pub fn describe(self, path: &Path) -> String {
        match self {
            Self::Secrets => format!("the key file {path:?}"),
            _ => format!("the {} file {path:?}", self.setting()),
        }
    }

    /// Reads the file. Fails if it is too large, or if it is secret and open to other users.
    pub fn read(self, path: &Path, reader: Reader) -> Result<Vec<u8>, Failure> {
        if matches!(self, Self::Secrets | Self::Key) {
            forbid_core_files();
        }
        let RawFile { bytes, metadata } = RawFile::read(path, self.max_mebibytes())?;
        // The contents decide, because a private key may be in the certificate's file too.
        let is_secret =
            self == Self::Secrets || String::from_utf8_lossy(&bytes).contains("PRIVATE KEY-----");
        let user = match reader {
            Reader::ThisUser => Some(geteuid().as_raw()),
            Reader::User(user) => Some(user),
            Reader::Probe => None,
        };
        if is_secret && let Some(user) = user {
            key_permissions::check(path, &metadata, user)
                .map_err(|why| Failure::mistake(format!("{} {why}", self.describe(path))))?;
        }
        Ok(bytes)
    }

    /// The `tls-` files are read every few seconds and are kept in memory, so their limits are lower.
    fn max_mebibytes(self) -> u64 {
        match self {
            Self::Secrets => file::MAX_MEBIBYTES,
            // This holds about 50,000 revoked certificates.
            Self::Crl => 4,
            Self::Ca | Self::Cert | Self::Key => 1,
        }
    }

    /// The place of the file's contents among `files`. The key file has none.
    pub(super) fn slot(self, files: &mut TlsFiles) -> Option<&mut Option<Vec<u8>>> {
        match self {
            Self::Secrets => None,
            Self::Ca => Some(&mut files.ca),
            Self::Crl => Some(&mut files.crl),
            Self::Cert => Some(&mut files.cert),
            Self::Key => Some(&mut files.key),
        }
    }
}

impl From<TlsFile> for CredentialFile {
    fn from(file: TlsFile) -> Self {
        match file {
            TlsFile::Ca => Self::Ca,
            TlsFile::Crl => Self::Crl,
            TlsFile::Cert => Self::Cert,
            TlsFile::Key => Self::Key,
        }
    }
}

impl Settings {
    /// The paths of all credential files that are set.
    pub fn credential_paths(&self) -> CredentialPaths {
        let with_path = |file: CredentialFile| Some((file, file.path(self)?.clone()));
        CredentialFile::ALL.into_iter().filter_map(with_path).collect()
    }
}

/// Keeps this process's memory, and so the keys, out of core files. Programs that the process executes
/// inherit this, so it also covers a daemon that is handed the keys at a restart.
fn forbid_core_files() {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        // The kernel pipes a core dump to a handler regardless of the limit, unless the limit is
        // exactly one byte.
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(1), maximum: Some(1) });
        // If the limit cannot be set or is ignored, this filter still leaves all memory out of the
        // dump.
        let _ = std::fs::write("/proc/self/coredump_filter", "0");
    });
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_the_files_with_a_secret_must_be_closed_to_other_users() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::set_permissions(&file, std::fs::Permissions::from_mode(0o604)).unwrap();
        let refused_with = |contents: &str| {
            std::fs::write(&file, contents).unwrap();
            let mut refused = Vec::new();
            for kind in CredentialFile::ALL {
                assert!(kind.read(file.path(), Reader::Probe).is_ok());
                if let Err(Failure { message, .. }) = kind.read(file.path(), Reader::ThisUser) {
                    assert!(message.starts_with(&kind.describe(file.path())), "{message}");
                    assert!(message.contains("chmod 600"), "{message}");
                    refused.push(kind);
                }
            }
            refused
        };
        assert_eq!(refused_with("-----BEGIN CERTIFICATE-----"), [CredentialFile::Secrets]);
        assert_eq!(refused_with("-----BEGIN EC PRIVATE KEY-----"), CredentialFile::ALL);
    }

    #[test]
    fn a_file_that_is_too_large_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for kind in CredentialFile::ALL {
            file.as_file().set_len((kind.max_mebibytes() << 20) + 1).unwrap();
            let error = kind.read(file.path(), Reader::ThisUser).unwrap_err().message;
            assert!(error.contains(&format!("up to {} MiB", kind.max_mebibytes())), "{error}");
        }
    }
}
