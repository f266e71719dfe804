//! Makes a link's [`Credentials`] from its key file and its `tls-` files.
//!
//! Reading can block, and deriving a shared key is slow on purpose. So nothing here may be called
//! from the control loop.

use std::time::SystemTime;

use super::credential_files::{CredentialFile, CredentialPaths, Reader};
use super::{Encryption, Settings, keys};
use crate::util::error::Failure;
use crate::wire::{CertificateFault, Credentials, Keys, TlsFiles};

/// The contents of some of a link's credential files.
#[derive(Default)]
pub struct LoadedCredentials {
    /// The files that were read.
    paths: CredentialPaths,
    keys: Keys,
    tls: TlsFiles,
}

impl LoadedCredentials {
    /// Reads these files.
    pub fn read(paths: CredentialPaths, reader: Reader) -> Result<Self, Failure> {
        let (mut keys, mut tls) = (Keys::new(), TlsFiles::default());
        for (&file, path) in &paths {
            let bytes = file.read(path, reader)?;
            match file.slot(&mut tls) {
                Some(slot) => *slot = Some(bytes),
                None => keys = keys::derive(path, bytes)?,
            }
        }
        Ok(Self { paths, keys, tls })
    }

    /// Whether each of these files was read.
    pub fn covers(&self, paths: &CredentialPaths) -> bool {
        paths.iter().all(|(file, path)| self.paths.get(file) == Some(path))
    }

    /// The credentials of a link that has the files at `paths`. A file that was not read keeps the
    /// contents that it has in `present`.
    pub fn into_credentials(
        mut self,
        paths: &CredentialPaths,
        present: &Credentials,
    ) -> Result<Credentials, Failure> {
        let (mut keys, mut tls) = (present.keys().to_vec(), present.files().clone());
        for file in CredentialFile::ALL {
            if paths.contains_key(&file) && !self.paths.contains_key(&file) {
                continue;
            }
            let is_set = paths.contains_key(&file);
            match (file.slot(&mut tls), file.slot(&mut self.tls)) {
                (Some(slot), Some(loaded)) => *slot = loaded.take().filter(|_| is_set),
                _ if is_set => keys = std::mem::take(&mut self.keys),
                _ => keys.clear(),
            }
        }
        if keys == present.keys() && tls == *present.files() {
            return Ok(present.clone());
        }
        assemble(keys, tls, paths)
    }
}

/// Checks that the contents of the files fit together. `paths` is for the error message.
pub(super) fn assemble(
    keys: Keys,
    tls: TlsFiles,
    paths: &CredentialPaths,
) -> Result<Credentials, Failure> {
    Credentials::new(keys, tls).map_err(|error| {
        Failure::mistake(format!("{} {}", describe(error.file.into(), paths), error.message))
    })
}

fn describe(file: CredentialFile, paths: &CredentialPaths) -> String {
    paths.get(&file).map_or_else(|| format!("`{}`", file.setting()), |path| file.describe(path))
}

/// Reads all these files, and checks that they fit together.
pub fn load(paths: &CredentialPaths, reader: Reader) -> Result<Credentials, Failure> {
    LoadedCredentials::read(paths.clone(), reader)?.into_credentials(paths, &Credentials::default())
}

/// Reads and checks the credentials of a link with these settings. `user` is the user that its daemon
/// runs as, or `None` for the user of this process.
pub fn load_for(settings: &Settings, user: Option<u32>) -> Result<Credentials, Failure> {
    let reader = user.map_or(Reader::ThisUser, Reader::User);
    let credentials = load(&settings.credential_paths(), reader)?;
    check(&credentials, settings)?;
    Ok(credentials)
}

/// Reads the credentials of a running link, for a command that probes the link's peers.
pub fn read_for_probe(settings: &Settings) -> Result<Credentials, Failure> {
    load(&settings.credential_paths(), Reader::Probe)
}

/// Refuses credentials with which a link that has these settings could not send anything.
pub fn check(credentials: &Credentials, settings: &Settings) -> Result<(), Failure> {
    let sends_without_tls =
        credentials.certificate().is_none() && credentials.keys().first() == Some(&None);
    if settings.encrypt == Some(Encryption::On) && sends_without_tls {
        return Err(Failure::mistake(
            "`encrypt on` needs a secret on the first line of the key file, but that line is `none`; \
             swap the lines, and reload the link",
        ));
    }
    Ok(())
}

/// Refuses a new certificate or authority with which peers would not accept the link now, if it has a
/// certificate or a key that they do accept. A revocation of the present certificate is not refused.
pub fn check_replacement(
    present: &Credentials,
    new: &Credentials,
    paths: &CredentialPaths,
    now: SystemTime,
) -> Result<(), Failure> {
    let is_working = present.can_answer_tls() && present.own_fault(now).is_none();
    let Some(why) = own_fault(new, paths, now).filter(|_| is_working) else { return Ok(()) };
    if new.files().cert != present.files().cert {
        return Err(Failure::mistake(why));
    }
    if new.files().ca != present.files().ca && new.own_fault(now) != Some(CertificateFault::Revoked)
    {
        return Err(Failure::mistake(format!(
            "{} has no authority for this host's certificate that is valid now; check its dates with \
             `ibtun cert show`",
            describe(CredentialFile::Ca, paths)
        )));
    }
    Ok(())
}

/// Says why peers refuse the link's own certificate at this time, if they do.
pub fn own_fault(
    credentials: &Credentials,
    paths: &CredentialPaths,
    now: SystemTime,
) -> Option<String> {
    let fault = credentials.own_fault(now)?;
    let advice = match fault {
        CertificateFault::Revoked => "get a new certificate",
        _ => "check this host's clock, or get a new certificate",
    };
    let file = describe(CredentialFile::Cert, paths);
    Some(format!("the certificate in {file} {fault}, so peers refuse it; {advice}"))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;
    use std::time::Duration;

    use super::*;
    use crate::wire::Authority;

    /// Writes the files of a link that has both a key file and a certificate.
    fn link_in(directory: &tempfile::TempDir, secrets: &str) -> Settings {
        let now = SystemTime::now();
        let authority = Authority::new(now).unwrap();
        let issued = authority.issue("one", &[], now, Duration::from_hours(1)).unwrap();
        let mut settings = Settings::default();
        for (name, text) in [
            ("key-file", secrets),
            ("tls-ca", &authority.certificate_pem()),
            ("tls-cert", &issued.cert_pem),
            ("tls-key", &issued.key_pem),
        ] {
            let path = directory.path().join(name);
            fs::write(&path, text).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
            settings.change(name, path.to_str().unwrap()).unwrap();
        }
        settings
    }

    #[test]
    fn a_file_that_was_not_read_keeps_its_contents_and_one_that_is_unset_loses_them() {
        let directory = tempfile::tempdir().unwrap();
        let mut settings = link_in(&directory, "a secret that is long enough");
        let present = load_for(&settings, None).unwrap();
        assert!(present.keys().len() == 1 && present.certificate().is_some());

        settings.key_file = None;
        let new =
            LoadedCredentials::default().into_credentials(&settings.credential_paths(), &present);
        assert_eq!(new.unwrap(), Credentials::new(Keys::new(), present.files().clone()).unwrap());
    }

    #[test]
    fn the_error_for_a_bad_file_names_its_setting_and_its_path() {
        let directory = tempfile::tempdir().unwrap();
        let settings = link_in(&directory, "a secret that is long enough");
        let path = settings.tls_cert.as_ref().unwrap();
        fs::write(path, "no PEM").unwrap();
        let error = load_for(&settings, None).unwrap_err().message;
        assert!(error.starts_with(&format!("the tls-cert file {path:?} ")), "{error}");
    }

    #[test]
    fn encrypt_on_with_none_as_the_first_key_needs_a_certificate() {
        let directory = tempfile::tempdir().unwrap();
        let mut settings = link_in(&directory, "none\na secret that is long enough");
        settings.encrypt = Some(Encryption::On);
        assert!(load_for(&settings, None).is_ok());
        (settings.tls_cert, settings.tls_key) = (None, None);
        assert!(load_for(&settings, None).unwrap_err().message.contains("on the first line"));
    }
}
