//! Launches a daemon's process, and tells that process how it was launched.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::config::{Changes, RuntimeFiles};
use crate::rail::OpenError;
use crate::util::error::Failure;

/// The environment variable that gives a daemon its [`LaunchMode`].
const MODE_VARIABLE: &str = "IBTUN_MODE";
/// The environment variable that tells a [`LaunchMode::Fallback`] why the trial before it failed.
pub(super) const FAILURE_VARIABLE: &str = "IBTUN_FAILED_START";
pub(super) const OWN_PROGRAM: &str = "/proc/self/exe";
/// A daemon in the background writes this to standard error when it is ready, just before it
/// redirects standard error to its log.
const READY: &str = "\0";
/// The prefix of each warning about the link that the daemon writes before [`READY`]. Warnings
/// about the command line lack it, because `link add` has already printed them.
const WARNING: &str = "link warning: ";

/// How a daemon was launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LaunchMode {
    /// By `ibtun daemon`. The daemon sets the device up, and waits for a missing device or address.
    Foreground,
    /// With `watch`, for a link that last ran from the same config file. This is like `Foreground`, but
    /// if the start fails, a `Fallback` follows.
    Trial {
        /// Whether the daemon sets the device up. It does not if it replaces a running daemon.
        up: bool,
    },
    /// With `watch`, when the config file cannot be used. The daemon starts with the saved state.
    Fallback {
        /// Whether the daemon sets the device up.
        up: bool,
    },
    /// By `ibtun link add`. The daemon fails if anything is missing.
    Background {
        /// Whether the daemon sets the device up.
        up: bool,
    },
    /// By a daemon that could not release its RDMA device in any other way. The new daemon waits
    /// for any error to pass.
    Resumed,
    /// By `ibtun link restart`. This is like `Resumed`, but the RDMA device may be opened at once.
    Restarted,
}

impl LaunchMode {
    pub(super) fn of_this_process() -> Self {
        let name = std::env::var(MODE_VARIABLE).unwrap_or_default();
        let others = [
            Self::Background { up: false },
            Self::Background { up: true },
            Self::Resumed,
            Self::Restarted,
            Self::Trial { up: false },
            Self::Fallback { up: false },
            Self::Fallback { up: true },
        ];
        others
            .into_iter()
            .find(|mode| mode.name_in_environment() == name)
            .unwrap_or(Self::Foreground)
    }

    /// A daemon may execute another release of ibtun, so these names must never change.
    fn name_in_environment(self) -> &'static str {
        match self {
            Self::Foreground => "foreground",
            Self::Trial { .. } => "trial",
            Self::Fallback { up: false } => "fallback",
            Self::Fallback { up: true } => "fallback-up",
            Self::Background { up: false } => "background",
            Self::Background { up: true } => "up",
            Self::Resumed => "resumed",
            Self::Restarted => "restarted",
        }
    }

    /// Whether the daemon sets the device up as it starts.
    pub(crate) fn sets_device_up(self) -> bool {
        match self {
            Self::Foreground => true,
            Self::Background { up } | Self::Trial { up } | Self::Fallback { up } => up,
            Self::Resumed | Self::Restarted => false,
        }
    }

    /// Fails, unless a daemon in this mode waits for the error to pass.
    pub(crate) fn tolerate(self, error: &OpenError) -> Result<(), Failure> {
        let waits = self.survives_errors()
            || ((self == Self::Foreground || self.is_trial()) && error.is_missing_resource());
        if waits {
            Ok(())
        } else if error.is_caused_by_settings() {
            // systemd does not start the daemon again after a mistake.
            Err(Failure::mistake(error))
        } else {
            Err(Failure::refused(error))
        }
    }

    /// Opens the log file, if this daemon runs in the background.
    pub(super) fn prepare_log(self, files: &RuntimeFiles) -> Result<Launcher, Failure> {
        let (path, mut log) = (files.log(), None);
        match self {
            Self::Background { .. } => {
                let opened = File::options().create(true).append(true).open(&path);
                log = Some(opened.map_err(Failure::cannot_use("write", &path))?);
            }
            // An earlier daemon's log file would be mistaken for this daemon's.
            Self::Foreground | Self::Trial { .. } | Self::Fallback { .. } => {
                _ = std::fs::remove_file(&path);
            }
            Self::Resumed | Self::Restarted => {}
        }
        Ok(Launcher { log })
    }

    pub(crate) fn is_trial(self) -> bool {
        matches!(self, Self::Trial { .. })
    }

    /// Whether this daemon takes its state and its credentials from the previous one in this process.
    pub(crate) fn is_successor(self) -> bool {
        matches!(self, Self::Resumed | Self::Restarted)
    }

    /// Whether the daemon starts even if its saved settings do not work at the moment. If a successor
    /// failed, nobody would start it again. A fallback must run in order to see the corrected file.
    pub(crate) fn survives_errors(self) -> bool {
        self.is_successor() || matches!(self, Self::Fallback { .. })
    }
}

/// The `link add` command that may be waiting for this daemon, by reading its standard error.
pub(super) struct Launcher {
    /// The file that replaces standard error. This is `None` if no command is waiting.
    log: Option<File>,
}

impl Launcher {
    /// Tells `link add` that the link runs, with these warnings, and redirects standard error to the
    /// log. `commit` runs once `link add` can no longer fail, and before that command returns.
    pub(super) fn report_ready(self, warnings: &[String], commit: impl FnOnce()) {
        let Some(log) = self.log else { return commit() };
        // Errors are ignored, because the link runs whether or not the command is still waiting.
        let _ = std::env::set_current_dir("/");
        for warning in warnings {
            let _ = writeln!(io::stderr(), "{WARNING}{}", crate::util::printable::line(warning));
        }
        let _ = io::stderr().write_all(READY.as_bytes());
        commit();
        let _ = rustix::stdio::dup2_stderr(&log);
    }
}

/// The arguments with which a daemon is launched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// The device's name.
    pub name: String,
    /// The device's namespace, if it differs from the daemon's.
    pub netns: Option<String>,
    /// The link's config file, which overrides saved state.
    pub config: Option<PathBuf>,
    /// The settings to use if there is no config file. Other settings come from saved state, or
    /// else have their defaults.
    pub changes: Changes,
    /// Whether the daemon applies its config file and its key file whenever they change.
    pub watch: bool,
}

impl Launch {
    /// Starts the daemon in the background, and returns its warnings when it is ready.
    pub fn spawn(&self, up: bool) -> Result<Vec<String>, Failure> {
        let mut command = self.child(LaunchMode::Background { up });
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let failed = Failure::cannot("start the daemon");
        let mut child = command.spawn().map_err(&failed)?;
        let mut output = Vec::new();
        if let Some(mut stderr) = child.stderr.take() {
            stderr.read_to_end(&mut output).map_err(&failed)?;
        }
        let output = String::from_utf8_lossy(&output);
        if output.contains(READY) {
            let warnings = output.lines().filter_map(|line| line.strip_prefix(WARNING));
            return Ok(warnings.map(String::from).collect());
        }
        let status = child.wait().map_err(&failed)?;
        // The error is the last line, because a library may have printed warnings before it.
        let line = output.lines().next_back().and_then(|line| line.strip_prefix("ibtun: "));
        Err(match (line, status.code()) {
            (Some(line), Some(1)) => Failure::mistake(line),
            (Some(line), _) => Failure::refused(line),
            (None, _) => Failure::refused(format!("the daemon ended with {status}: {output:?}")),
        })
    }

    /// The command that runs the daemon in the foreground, as a child of this process.
    pub fn foreground(&self) -> Command {
        self.child(LaunchMode::Foreground)
    }

    fn child(&self, mode: LaunchMode) -> Command {
        let mut command = self.command(Path::new(OWN_PROGRAM), mode);
        // These variables belong to the service that runs this command, and not to the new daemon.
        command
            .env_remove("NOTIFY_SOCKET")
            .env_remove("WATCHDOG_USEC")
            .env_remove("JOURNAL_STREAM");
        command
    }

    pub(super) fn command(&self, program: &Path, mode: LaunchMode) -> Command {
        let mut command = Command::new(program);
        command
            .arg0("ibtun")
            .env(MODE_VARIABLE, mode.name_in_environment())
            .env_remove(FAILURE_VARIABLE)
            .args(["daemon", "name", &self.name]);
        command.args(self.netns.iter().flat_map(|netns| ["netns", netns]));
        command.args(self.config.iter().flat_map(|path| [Path::new("config"), path]));
        command.args(self.watch.then_some("watch"));
        command.args(self.changes.iter().flat_map(|(name, value)| [name, value]));
        command
    }
}
