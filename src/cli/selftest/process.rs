//! A daemon as a child process, so that how it ends can be seen.

use std::cell::RefCell;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::config::DIRECTORY_VARIABLE;
use crate::daemon::Launch;
use crate::util::failure::Failure;

/// How long a daemon that was killed is waited for. One that hangs in a driver never ends.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

/// It is killed when this is dropped.
pub(super) struct Process {
    child: RefCell<Child>,
    log: PathBuf,
}

impl Process {
    /// Starts one with this run-time directory, and does not wait for it.
    pub(super) fn spawn(launch: &Launch, directory: &Path) -> Result<Self, Failure> {
        let (mut command, log) = (launch.foreground(), directory.join(&launch.name));
        command.env(DIRECTORY_VARIABLE, directory).stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(File::create(&log).map_err(Failure::cannot_use("create", &log))?);
        let child = command.spawn().map_err(Failure::cannot("start a daemon"))?;
        Ok(Self { child: child.into(), log })
    }

    /// What it has written to standard error.
    pub(super) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    /// How much of its memory is in transparent huge pages.
    pub(super) fn huge_page_bytes(&self) -> Option<u64> {
        let path = format!("/proc/{}/smaps_rollup", self.child.borrow().id());
        let counts = fs::read_to_string(path).ok()?;
        let (_, rest) = counts.split_once("AnonHugePages:")?;
        rest.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
    }

    /// Tells it to end.
    pub(super) fn terminate(&self) {
        // Until it has been waited for, its id cannot be another's.
        if self.exit_status().is_none() {
            let _ = kill_process(Pid::from_child(&self.child.borrow()), Signal::TERM);
        }
    }

    pub(super) fn exit_status(&self) -> Option<ExitStatus> {
        self.child.borrow_mut().try_wait().ok().flatten()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.get_mut().kill();
        let deadline = Instant::now() + KILL_PATIENCE;
        while self.exit_status().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
