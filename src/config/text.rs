//! Reading a file that the user has named.

use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use crate::failure::Failure;

/// The most that a config or key file may hold.
const MAX_TEXT: u64 = 16 << 20;

/// Reads a file that the user has named.
pub(super) fn read_text(path: &Path) -> Result<(String, Metadata), Failure> {
    let read = || {
        let metadata = fs::metadata(path)?;
        // A pipe could hold the daemon up for ever.
        if !metadata.is_file() || metadata.len() > MAX_TEXT {
            return Err(io::Error::other("it is not a regular file of up to 16 MiB"));
        }
        Ok((fs::read_to_string(path)?, metadata))
    };
    read().map_err(|error| unreadable(path, &error))
}

pub(super) fn unreadable(path: &Path, error: &io::Error) -> Failure {
    match error.kind() {
        // A service has no capability that overrides a file's mode.
        io::ErrorKind::PermissionDenied if rustix::process::geteuid().is_root() => {
            Failure::mistake(format!("no permission to read {path:?}; make root its owner"))
        }
        io::ErrorKind::PermissionDenied => Failure::cannot_use("read", path)(error.kind().into()),
        io::ErrorKind::InvalidData => {
            Failure::mistake(format!("{path:?} is not UTF-8 text; save it as such"))
        }
        _ => Failure::mistake(format!("cannot read {path:?}: {error}")),
    }
}
