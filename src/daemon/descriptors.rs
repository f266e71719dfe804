//! The descriptors that a daemon has from whoever started it.

use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use crate::config::Saved;

/// All but the standard three. Call this before the process has opened anything of its own.
pub(super) fn inherited() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut open: Vec<RawFd> =
        entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    // That of the listing itself is closed by now.
    open.retain(|&fd| fd > 2 && path(fd).is_symlink());
    open
}

/// The path by which a descriptor's file can be opened again.
pub(super) fn path(fd: RawFd) -> PathBuf {
    format!("/proc/self/fd/{fd}").into()
}

/// Closes those that the link does not name as its namespace, config file or key file. A daemon in
/// the background would otherwise hold its caller's locks and pipes for good.
pub(super) fn close_unnamed(inherited: &[RawFd], link: &Saved) {
    let netns = link.netns.as_deref().map(Path::new);
    let named = [netns, link.config.as_deref(), link.settings.key_file.as_deref()];
    for &fd in inherited {
        let is_it =
            |it: &&Path| it.starts_with(format!("/dev/fd/{fd}")) || it.starts_with(path(fd));
        if !named.iter().flatten().any(is_it) {
            let _ = nix::unistd::close(fd);
        }
    }
}
