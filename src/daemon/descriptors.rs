//! The descriptors that a daemon in the background has from whoever started it.

use std::os::fd::RawFd;
use std::path::Path;

/// Closes all but the standard three and those that the paths in `named` refer to. It would
/// otherwise hold its caller's locks and pipes for good.
///
/// Call this before the process has opened anything of its own.
pub(super) fn close_inherited(named: &[&Path]) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
        let paths = [format!("/dev/fd/{fd}"), format!("/proc/self/fd/{fd}")];
        if !paths.iter().any(|path| named.contains(&Path::new(path))) {
            // That of the listing itself is closed already.
            let _ = nix::unistd::close(fd);
        }
    }
}
