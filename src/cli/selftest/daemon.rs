//! The daemons of the test, and their run-time directory. They are child processes, so that the
//! test can see their exit status.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::process::{Pid, Signal, kill_process};

use crate::config::DIRECTORY_VARIABLE;
use crate::daemon::Launch;
use crate::netdev::path_of_descriptor;
use crate::util::error::Failure;

/// How long to wait for a daemon that was killed. One that hangs in a driver never exits.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// A running daemon. It is killed when this value is dropped.
pub(super) struct DaemonProcess {
    child: RefCell<Child>,
    log: PathBuf,
}

impl DaemonProcess {
    /// Starts a daemon with this run-time directory, without waiting for it to be ready.
    pub(super) fn spawn(launch: &Launch, directory: &Path) -> Result<Self, Failure> {
        let (mut command, log) = (launch.foreground(), directory.join(&launch.name));
        command.env(DIRECTORY_VARIABLE, directory).stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(File::create(&log).map_err(Failure::cannot_use("create", &log))?);
        let child = command.spawn().map_err(Failure::cannot("start a daemon"))?;
        Ok(Self { child: child.into(), log })
    }

    /// Everything that the daemon has written to standard error.
    pub(super) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    /// How much of the daemon's memory is in transparent huge pages.
    pub(super) fn huge_page_bytes(&self) -> Option<u64> {
        let path = format!("/proc/{}/smaps_rollup", self.child.borrow().id());
        let counts = fs::read_to_string(path).ok()?;
        let (_, rest) = counts.split_once("AnonHugePages:")?;
        rest.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
    }

    /// Sends SIGTERM to the daemon.
    pub(super) fn terminate(&self) {
        // Once the child has been reaped, another process may get its id.
        if self.exit_status().is_none() {
            let _ = kill_process(Pid::from_child(&self.child.borrow()), Signal::TERM);
        }
    }

    pub(super) fn exit_status(&self) -> Option<ExitStatus> {
        self.child.borrow_mut().try_wait().ok().flatten()
    }
}

impl Drop for DaemonProcess {
    fn drop(&mut self) {
        let _ = self.child.get_mut().kill();
        let deadline = Instant::now() + KILL_TIMEOUT;
        while self.exit_status().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// A run-time directory that disappears with this process. It is the root of a tmpfs that is not
/// mounted anywhere, and can be reached only through its descriptor.
pub(super) struct RuntimeDirectory {
    path: PathBuf,
    _root: OwnedFd,
}

impl RuntimeDirectory {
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
