//! Handing the keys to the next daemon in this process, in a file that is only in memory.
//!
//! The key file may be on storage behind the link, which is down until that daemon has its keys.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::descriptors;
use super::launch::OWN_PROGRAM;
use crate::wire::{Key, Keys};

const NAME: &str = "ibtun-keys";

/// A program's device, inode and time of modification.
type Identity = (u64, u64, i64, i64);

#[derive(Serialize, Deserialize)]
struct Handover {
    /// Only d63641b writes this, to name its successor. If that was 27c7474, which passes the
    /// descriptor on unread, the keys may be out of date by now and must not be used.
    #[serde(skip_serializing)]
    program: Option<Identity>,
    keys: Vec<Option<[u8; 32]>>,
}

fn identify(program: &Path) -> io::Result<Identity> {
    let file = fs::metadata(program)?;
    Ok((file.dev(), file.ino(), file.mtime(), file.mtime_nsec()))
}

/// Writes the keys to a file, which a program inherits if it is executed while the file is open.
pub(super) fn leave(keys: &Keys) -> io::Result<File> {
    let keys = keys.iter().map(|key| key.map(Key::to_bytes)).collect();
    let bytes = serde_json::to_vec(&Handover { program: None, keys })?;
    let mut file = File::from(memfd_create(NAME, MemfdFlags::empty())?);
    file.write_all(&bytes).map(|()| file)
}

/// The keys that were left for this program, if any. Every handover among `inherited` is closed.
pub(super) fn take(inherited: &[RawFd]) -> Option<Keys> {
    let own = identify(Path::new(OWN_PROGRAM)).ok();
    let mut keys = None;
    for &fd in inherited {
        let path = descriptors::path(fd);
        if fs::read_link(&path).ok() != Some(format!("/memfd:{NAME} (deleted)").into()) {
            continue;
        }
        if let Ok(handover) =
            serde_json::from_slice::<Handover>(&fs::read(path).unwrap_or_default())
            && handover.program.is_none_or(|program| Some(program) == own)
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
    fn the_keys_that_are_left_are_taken() {
        let keys = vec![Some(Key::new(b"one")), None];
        assert_eq!(take(&[leave(&keys).unwrap().into_raw_fd()]), Some(keys));
    }

    #[test]
    fn keys_from_d63641b_are_taken_only_by_the_program_that_they_were_left_for() {
        let taken = |program: &str| {
            let program = identify(Path::new(program)).unwrap();
            let file = File::from(memfd_create(NAME, MemfdFlags::empty()).unwrap());
            let handover = serde_json::json!({"program": program, "keys": [vec![7; 32], null]});
            serde_json::to_writer(&file, &handover).unwrap();
            take(&[file.into_raw_fd()])
        };
        assert_eq!(taken(OWN_PROGRAM), Some(vec![Some(Key::from_bytes([7; 32])), None]));
        assert_eq!(taken("/bin/sh"), None);
    }
}
