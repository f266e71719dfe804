//! Decides which of the `tls-` files that have changed on disk a running link takes.
//!
//! The link takes as many as fit together. So a bad certificate does not delay a revocation, and a bad
//! revocation list does not let the certificate expire.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::credential_files::{CredentialFile, CredentialPaths};
use super::credentials::{assemble, check_replacement};
use crate::wire::Credentials;

/// The contents of `tls-` files on disk, or why they could not be read. A file that is not listed
/// counts as unchanged.
pub type Readings = BTreeMap<CredentialFile, Result<Vec<u8>, String>>;

/// The outcome of comparing the files on disk with those in use.
pub struct Renewal {
    /// The credentials to use from now on.
    pub credentials: Credentials,
    /// The files whose new contents were taken.
    pub taken: Vec<CredentialFile>,
    /// Why other files were not taken.
    pub warning: Option<String>,
}

/// Combines the `present` credentials with the files that have changed.
pub fn renew(
    present: &Credentials,
    paths: &CredentialPaths,
    readings: &Readings,
    now: SystemTime,
) -> Renewal {
    let mut errors: Vec<String> = readings.values().filter_map(|it| it.clone().err()).collect();
    let mut renewal = Renewal { credentials: present.clone(), taken: Vec::new(), warning: None };
    for (attempt, files) in combinations(present, readings).into_iter().enumerate() {
        let mut tls = present.files().clone();
        for file in &files {
            if let (Some(slot), Some(Ok(bytes))) = (file.slot(&mut tls), readings.get(file)) {
                *slot = Some(bytes.clone());
            }
        }
        let checked = assemble(present.keys().to_vec(), tls, paths)
            .and_then(|new| check_replacement(present, &new, paths, now).map(|()| new));
        match checked {
            Ok(credentials) => {
                (renewal.credentials, renewal.taken) = (credentials, files);
                break;
            }
            // Only the first attempt has all files as they are on disk. The later errors may come
            // from mixing old files with new ones.
            Err(failure) if attempt == 0 => errors.push(failure.message),
            Err(_) => {}
        }
    }
    renewal.warning = (!errors.is_empty()).then(|| errors.join(". Also, "));
    renewal
}

/// The sets of changed files to try, best first. The first set has all of them.
fn combinations(present: &Credentials, readings: &Readings) -> Vec<Vec<CredentialFile>> {
    let mut in_use = present.files().clone();
    let mut sets = vec![Vec::new()];
    // A later group has priority, because the sets that include it are put in front.
    for group in [CredentialFile::Cert, CredentialFile::Ca, CredentialFile::Crl] {
        let (mut changed, mut is_readable) = (Vec::new(), true);
        for &file in group.group() {
            match (readings.get(&file), file.slot(&mut in_use)) {
                (Some(Err(_)), _) => is_readable = false,
                (Some(Ok(new)), Some(Some(old))) if new != old => changed.push(file),
                _ => {}
            }
        }
        if is_readable && !changed.is_empty() {
            let with_group = sets.iter().map(|set| [&set[..], &changed[..]].concat());
            sets = with_group.chain(sets.iter().cloned()).collect();
        }
    }
    sets.retain(|set| !set.is_empty());
    sets
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::CredentialFile::{Ca, Cert, Crl, Key};
    use super::*;
    use crate::wire::{Authority, TlsFiles};

    const DAY: Duration = Duration::from_hours(24);

    /// A link whose certificate was issued at `start`, for ten days.
    struct Host {
        authority: Authority,
        serial: Vec<u8>,
        present: Credentials,
        start: SystemTime,
    }

    impl Host {
        fn new() -> Self {
            let start = SystemTime::now();
            let authority = Authority::new(start).unwrap();
            let issued = authority.issue("one", &[], start, 10 * DAY).unwrap();
            let files = TlsFiles {
                ca: Some(authority.certificate_pem().into()),
                crl: Some(authority.revocation_list(&[], start).unwrap().into()),
                cert: Some(issued.cert_pem.into()),
                key: Some(issued.key_pem.into()),
            };
            let present = Credentials::new(Vec::new(), files).unwrap();
            Self { authority, serial: issued.serial, present, start }
        }

        fn crl(&self, serial: &[u8]) -> String {
            self.authority.revocation_list(&[serial.into()], self.start).unwrap()
        }

        fn renew(&self, files: &[(CredentialFile, &str)], day: u32) -> Renewal {
            let readings = files.iter().map(|&(file, text)| (file, Ok(text.into()))).collect();
            renew(&self.present, &CredentialPaths::new(), &readings, self.start + day * DAY)
        }
    }

    #[test]
    fn files_that_have_not_changed_are_not_taken_again() {
        let host = Host::new();
        let renewal = host.renew(&[(Ca, &host.authority.certificate_pem())], 0);
        assert!(renewal.taken.is_empty() && renewal.warning.is_none());
    }

    #[test]
    fn files_that_fit_only_each_other_are_taken_together() {
        let (host, other) = (Host::new(), Host::new());
        let mut files = other.present.files().clone();
        let mut read = |file: CredentialFile| Ok(file.slot(&mut files).unwrap().take().unwrap());
        let readings = [Ca, Crl, Cert, Key].map(|file| (file, read(file))).into();
        let renewal = renew(&host.present, &CredentialPaths::new(), &readings, other.start);
        assert_eq!((renewal.credentials, renewal.warning), (other.present, None));
    }

    #[test]
    fn a_bad_file_does_not_hold_back_the_others() {
        let host = Host::new();
        let new = host.authority.issue("one", &[], host.start, DAY).unwrap();
        let (crl, cert, key) = (host.crl(&[7]), &*new.cert_pem, &*new.key_pem);
        let ca = host.authority.certificate_pem() + &Host::new().authority.certificate_pem();
        for (bad, taken) in [
            (Cert, vec![Ca, Crl]),
            (Key, vec![Ca, Crl]),
            (Ca, vec![Cert, Key, Crl]),
            (Crl, vec![Cert, Key, Ca]),
        ] {
            let files = [(Ca, &*ca), (Crl, &*crl), (Cert, cert), (Key, key), (bad, "")];
            let renewal = host.renew(&files, 0);
            assert_eq!(renewal.taken, taken);
            assert!(renewal.warning.unwrap().contains(bad.setting()), "{bad:?}");
        }
    }

    #[test]
    fn a_certificate_is_not_taken_while_its_key_is_unreadable() {
        let host = Host::new();
        let new = host.authority.issue("one", &[], host.start, DAY).unwrap();
        let readings = Readings::from([
            (Cert, Ok(new.cert_pem.into())),
            (Key, Err("unreadable".into())),
            (Crl, Ok(host.crl(&[7]).into())),
        ]);
        let renewal = renew(&host.present, &CredentialPaths::new(), &readings, host.start);
        assert_eq!((renewal.taken, renewal.warning), (vec![Crl], Some("unreadable".into())));
    }

    #[test]
    fn a_certificate_displaces_a_working_one_only_while_it_is_valid() {
        let host = Host::new();
        let new = host.authority.issue("one", &[], host.start + 4 * DAY, 2 * DAY).unwrap();
        let files = [(Cert, &*new.cert_pem), (Key, &*new.key_pem)];
        // On day 11 the present certificate has expired too.
        for (day, is_taken) in [(0, false), (5, true), (8, false), (11, true)] {
            let renewal = host.renew(&files, day);
            assert_eq!(renewal.credentials != host.present, is_taken, "day {day}");
            assert_eq!(renewal.warning.is_none(), is_taken, "day {day}");
        }
        let crl = host.crl(&new.serial);
        assert_eq!(host.renew(&[files[0], files[1], (Crl, &crl)], 5).taken, [Crl]);
    }

    #[test]
    fn a_list_that_revokes_the_links_own_certificate_is_taken() {
        let host = Host::new();
        let renewal = host.renew(&[(Crl, &host.crl(&host.serial))], 0);
        assert!(renewal.credentials.own_fault(host.start).is_some() && renewal.warning.is_none());
    }
}
