//! Reading a file that the user has named.

use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use crate::util::failure::Failure;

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
        Ok((fs::read(path)?, metadata))
    };
    let (bytes, metadata) = read().map_err(|error| unreadable(path, &error))?;
    let text = String::from_utf8(bytes).map_err(|error| {
        let good = error.as_bytes().iter().take(error.utf8_error().valid_up_to());
        let line = good.filter(|&&byte| byte == b'\n').count() + 1;
        Failure::mistake(format!(
            "line {line} of {path:?} is not UTF-8 text; save the file as such"
        ))
    })?;
    Ok((text, metadata))
}

pub(super) fn unreadable(path: &Path, error: &io::Error) -> Failure {
    match error.kind() {
        // A service has no capability that overrides a file's mode.
        io::ErrorKind::PermissionDenied if rustix::process::geteuid().is_root() => {
            Failure::mistake(format!("no permission to read {path:?}; make root its owner"))
        }
        io::ErrorKind::PermissionDenied => Failure::cannot_use("read", path)(error.kind().into()),
        _ => Failure::mistake(format!("cannot read {path:?}: {error}")),
    }
}
