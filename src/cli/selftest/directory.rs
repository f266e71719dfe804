//! A run-time directory that goes with this process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

use crate::netdev::path_of_descriptor;

/// The root of a tmpfs that is mounted nowhere, and so is reached only through its descriptor.
pub(super) struct Directory {
    path: PathBuf,
    _root: OwnedFd,
}

impl Directory {
    pub(super) fn create() -> io::Result<Self> {
        let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "mode", "700")?;
        mount::fsconfig_create(&context)?;
        let root =
            mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        Ok(Self { path: path_of_descriptor(root.as_fd())?, _root: root })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }
}
