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
    /// Who it is for. Any other program may have inherited the descriptor through one that did not
    /// read it, and by then the keys may be out of date.
    program: Identity,
    keys: Vec<Option<[u8; 32]>>,
}

fn identify(program: &Path) -> io::Result<Identity> {
    let file = fs::metadata(program)?;
    Ok((file.dev(), file.ino(), file.mtime(), file.mtime_nsec()))
}

/// The file for `program`, which inherits it if it is executed while this is open.
pub(super) fn leave(keys: &Keys, program: &Path) -> io::Result<File> {
    let keys = keys.iter().map(|key| key.map(Key::to_bytes)).collect();
    let bytes = serde_json::to_vec(&Handover { program: identify(program)?, keys })?;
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
        let taken = |program| take(&[leave(&keys, Path::new(program)).unwrap().into_raw_fd()]);
        assert_eq!([taken(OWN_PROGRAM), taken("/bin/sh")], [Some(keys.clone()), None]);
    }
}
