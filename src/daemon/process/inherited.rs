//! The descriptors that a daemon inherits, and the handover of keys through one of them.
//!
//! At a restart, the old daemon passes its keys to the new daemon in a file that exists only in
//! memory. The key file itself may be on storage that is reached through the link, and the link stays
//! down until the new daemon has its keys.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::launch::OWN_PROGRAM;
use crate::config::Saved;
use crate::wire::{Key, Keys};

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

/// Closes each descriptor that the link does not use as its namespace, config file or key file. A
/// daemon in the background would otherwise hold its caller's locks and pipes for ever.
pub(super) fn close_unused(inherited: &[RawFd], link: &Saved) {
    let netns = link.netns.as_deref().map(Path::new);
    let paths = [netns, link.config.as_deref(), link.settings.key_file.as_deref()];
    for &fd in inherited {
        let uses_fd =
            |it: &&Path| it.starts_with(format!("/dev/fd/{fd}")) || it.starts_with(proc_path(fd));
        if !paths.iter().flatten().any(uses_fd) {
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

#[derive(Serialize, Deserialize)]
struct KeyHandover {
    /// The only program that may use these keys. If that program ignores the descriptor, a later
    /// program can inherit it, and by then the keys may be out of date.
    program: ProgramId,
    keys: Vec<Option<[u8; 32]>>,
}

/// Writes the keys for `program`, which inherits them if it is executed while the file is open.
pub(super) fn hand_over_keys(keys: &Keys, program: &Path) -> io::Result<File> {
    let keys = keys.iter().map(|key| key.map(Key::to_bytes)).collect();
    let bytes = serde_json::to_vec(&KeyHandover { program: ProgramId::of(program)?, keys })?;
    let mut file = File::from(memfd_create(MEMFD_NAME, MemfdFlags::empty())?);
    file.write_all(&bytes).map(|()| file)
}

/// Returns the keys that were handed to this program, if any. It closes every handover file.
pub(super) fn take_keys(inherited: &[RawFd]) -> Option<Keys> {
    let own = ProgramId::of(Path::new(OWN_PROGRAM)).ok();
    let mut keys = None;
    for &fd in inherited {
        let path = proc_path(fd);
        if fs::read_link(&path).ok() != Some(format!("/memfd:{MEMFD_NAME} (deleted)").into()) {
            continue;
        }
        if let Ok(handover) =
            serde_json::from_slice::<KeyHandover>(&fs::read(path).unwrap_or_default())
            && Some(handover.program) == own
        {
            keys = Some(handover.keys.into_iter().map(|key| key.map(Key::from_bytes)).collect());
        }
        let _ = nix::unistd::close(fd);
    }
    keys
}

#[cfg(test)]
mod tests {
    use std::os::fd::IntoRawFd;

    use super::*;

    #[test]
    fn keys_are_taken_only_by_the_program_that_they_were_left_for() {
        let keys = vec![Some(Key::new(b"one")), None];
        let taken = |program| {
            take_keys(&[hand_over_keys(&keys, Path::new(program)).unwrap().into_raw_fd()])
        };
        assert_eq!([taken(OWN_PROGRAM), taken("/bin/sh")], [Some(keys.clone()), None]);
    }
}
