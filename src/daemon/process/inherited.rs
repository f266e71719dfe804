//! The descriptors that a daemon inherits, and the handover of credentials through one of them.
//!
//! At a restart, the old daemon passes its credentials to the new daemon in a file that exists only in
//! memory. Their own files may be on storage that is reached through the link, and the link stays down
//! until the new daemon has them. Those files may also have been replaced with unusable ones.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::launch::OWN_PROGRAM;
use crate::config::Saved;
use crate::wire::{Credentials, SharedKey, TlsFiles};

/// All releases use this name, so that each closes a handover that it cannot read.
const MEMFD_NAME: &str = "ibtun-keys";

/// Lists the open descriptors, except the standard three. Call this before the process has opened
/// anything itself.
pub(super) fn descriptors() -> Vec<RawFd> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut open: Vec<RawFd> =
        entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    // The list includes the descriptor that read the directory, which is closed by now.
    open.retain(|&fd| fd > 2 && proc_path(fd).is_symlink());
    open
}

/// The path by which a descriptor's file can be opened again.
fn proc_path(fd: RawFd) -> PathBuf {
    format!("/proc/self/fd/{fd}").into()
}

/// Closes each descriptor that the link does not use as its namespace, config file or credential
/// file. A daemon in the background would otherwise hold its caller's locks and pipes for ever.
pub(super) fn close_unused(inherited: &[RawFd], link: &Saved) {
    let netns = link.netns.as_deref().map(Path::new);
    let credentials = link.settings.credential_paths();
    let mut paths: Vec<&Path> = credentials.values().map(PathBuf::as_path).collect();
    paths.extend(netns.into_iter().chain(link.config.as_deref()));
    for &fd in inherited {
        let uses_fd =
            |it: &&Path| it.starts_with(format!("/dev/fd/{fd}")) || it.starts_with(proc_path(fd));
        if !paths.iter().any(uses_fd) {
            let _ = nix::unistd::close(fd);
        }
    }
}

/// A program file's device, inode and modification time in seconds and nanoseconds. It has no named
/// fields because other releases read it as a JSON array.
#[derive(PartialEq, Serialize, Deserialize)]
struct ProgramId(u64, u64, i64, i64);

impl ProgramId {
    fn of(program: &Path) -> io::Result<Self> {
        let file = fs::metadata(program)?;
        Ok(Self(file.dev(), file.ino(), file.mtime(), file.mtime_nsec()))
    }
}

/// Releases before protocol 3 have a field `keys` instead, whose keys are derived differently. That
/// name must not be used again.
#[derive(Serialize, Deserialize)]
struct Handover {
    /// The only program that may use these credentials. If that program ignores the descriptor, a later
    /// program can inherit it, and by then the credentials may be out of date.
    program: ProgramId,
    shared_keys: Vec<Option<[u8; 32]>>,
    tls_files: TlsFiles,
}

/// Writes the credentials for `program`, which inherits them if it is executed while the file is open.
pub(super) fn hand_over_credentials(credentials: &Credentials, program: &Path) -> io::Result<File> {
    write_memfd(&serde_json::to_vec(&Handover {
        program: ProgramId::of(program)?,
        shared_keys: credentials.keys().iter().map(|key| key.map(SharedKey::to_bytes)).collect(),
        tls_files: credentials.files().clone(),
    })?)
}

fn write_memfd(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(MEMFD_NAME, MemfdFlags::empty())?);
    file.write_all(bytes).map(|()| file)
}

/// Returns the credentials that were handed to this program, if any. It closes every handover file.
pub(super) fn take_credentials(inherited: &[RawFd]) -> Option<Credentials> {
    let own = ProgramId::of(Path::new(OWN_PROGRAM)).ok();
    let mut credentials = None;
    for &fd in inherited {
        let path = proc_path(fd);
        if fs::read_link(&path).ok() != Some(format!("/memfd:{MEMFD_NAME} (deleted)").into()) {
            continue;
        }
        if let Ok(handover) =
            serde_json::from_slice::<Handover>(&fs::read(path).unwrap_or_default())
            && Some(handover.program) == own
        {
            let keys = handover.shared_keys.into_iter().map(|key| key.map(SharedKey::from_bytes));
            credentials = Credentials::new(keys.collect(), handover.tls_files).ok();
        }
        let _ = nix::unistd::close(fd);
    }
    credentials
}

#[cfg(test)]
mod tests {
    use std::os::fd::IntoRawFd;
    use std::time::{Duration, SystemTime};

    use super::*;
    use crate::wire::Authority;

    #[test]
    fn credentials_are_taken_only_by_the_program_that_they_were_left_for() {
        let now = SystemTime::now();
        let authority = Authority::new(now).unwrap();
        let issued = authority.issue("one", &[], now, Duration::from_mins(1)).unwrap();
        let files = TlsFiles {
            ca: Some(authority.certificate_pem().into()),
            crl: Some(authority.revocation_list(&[], now).unwrap().into()),
            cert: Some(issued.cert_pem.into()),
            key: Some(issued.key_pem.into()),
        };
        let keys = vec![Some(SharedKey::from_bytes([1; 32])), None];
        let credentials = Credentials::new(keys, files).unwrap();
        let taken = |program| {
            let file = hand_over_credentials(&credentials, Path::new(program)).unwrap();
            take_credentials(&[file.into_raw_fd()])
        };
        assert_eq!([taken(OWN_PROGRAM), taken("/bin/sh")], [Some(credentials.clone()), None]);
    }

    #[test]
    fn the_handover_of_an_earlier_release_is_ignored() {
        let (program, key) = (ProgramId::of(Path::new(OWN_PROGRAM)).unwrap(), [1; 32]);
        let text = serde_json::json!({"program": program, "keys": [key]}).to_string();
        assert_eq!(take_credentials(&[write_memfd(text.as_bytes()).unwrap().into_raw_fd()]), None);
    }
}
