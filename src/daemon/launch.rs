//! Starting a daemon's process, and what that process is told.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::config::{Changes, Files};
use crate::rail::OpenError;
use crate::util::failure::Failure;

/// How one ibtun process tells the next which [`Mode`] it is in.
const MODE_VARIABLE: &str = "IBTUN_MODE";
pub(super) const OWN_PROGRAM: &str = "/proc/self/exe";
/// What a daemon in the background writes last, before it takes standard error for its log.
const READY: &str = "\0";
/// What begins each warning about the link that it writes before that. Those about its command line
/// begin otherwise, as `link add` has given them already.
const WARNING: &str = "link warning: ";

/// How a daemon came to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// By `ibtun daemon`: it brings the link up, and waits for a missing device or address.
    Foreground,
    /// By `ibtun link add`: it waits for nothing, and brings the link up only if told to.
    Background {
        /// Whether it was.
        up: bool,
    },
    /// In place of one that could not let go of its RDMA device: it waits for anything.
    Resumed,
    /// By `ibtun link restart`: the same, but the device is known to be there.
    Restarted,
}

impl Mode {
    pub(super) fn of_this_process() -> Self {
        let word = std::env::var(MODE_VARIABLE).unwrap_or_default();
        let others = [
            Self::Background { up: false },
            Self::Background { up: true },
            Self::Resumed,
            Self::Restarted,
        ];
        others.into_iter().find(|mode| mode.word() == word).unwrap_or(Self::Foreground)
    }

    /// A daemon of one release may start one of another, so these words stay.
    fn word(self) -> &'static str {
        match self {
            Self::Foreground => "foreground",
            Self::Background { up: false } => "background",
            Self::Background { up: true } => "up",
            Self::Resumed => "resumed",
            Self::Restarted => "restarted",
        }
    }

    /// Whether it sets the device up.
    pub(super) fn sets_up(self) -> bool {
        matches!(self, Self::Foreground | Self::Background { up: true })
    }

    /// Fails, unless a daemon in this mode waits for the error to pass.
    pub(super) fn tolerate(self, error: &OpenError) -> Result<(), Failure> {
        let waits = self.is_successor() || (self == Self::Foreground && error.is_absence());
        if waits {
            Ok(())
        } else if error.is_of_settings() {
            // systemd does not start the daemon again after a mistake.
            Err(Failure::mistake(error))
        } else {
            Err(Failure::refused(error))
        }
    }

    /// Opens the log of a daemon in the background. Calling the result turns standard error to it,
    /// and tells `link add` that the link runs, with these warnings. `commit` runs once `link add`
    /// can no longer fail, and before it returns.
    pub(super) fn prepare_log<C: FnOnce()>(
        self,
        files: &Files,
    ) -> Result<impl FnOnce(&[String], C) + use<C>, Failure> {
        let (path, mut log) = (files.log(), None);
        match self {
            Self::Background { .. } => {
                let opened = std::fs::File::options().create(true).append(true).open(&path);
                log = Some(opened.map_err(Failure::cannot_use("write", &path))?);
            }
            // That of an earlier daemon would pass for this one's.
            Self::Foreground => _ = std::fs::remove_file(&path),
            Self::Resumed | Self::Restarted => {}
        }
        Ok(move |warnings: &[String], commit: C| {
            let Some(log) = log else { return commit() };
            // The link is up and running, whether or not anyone still waits to hear so.
            let _ = std::env::set_current_dir("/");
            for warning in warnings {
                let _ =
                    writeln!(io::stderr(), "{WARNING}{}", crate::util::printable::line(warning));
            }
            let _ = io::stderr().write_all(READY.as_bytes());
            commit();
            let _ = rustix::stdio::dup2_stderr(&log);
        })
    }

    /// Whether it took another's place, so that nobody is there to see it fail and start it again.
    pub(super) fn is_successor(self) -> bool {
        matches!(self, Self::Resumed | Self::Restarted)
    }
}

/// What to start.
#[derive(Debug, PartialEq, Eq)]
pub struct Launch {
    /// The device's name.
    pub name: String,
    /// Its namespace, if that is not the daemon's.
    pub netns: Option<String>,
    /// Its config file, which wins over saved state.
    pub config: Option<PathBuf>,
    /// Or else its settings. For the rest, saved state comes before the defaults.
    pub changes: Changes,
}

impl Launch {
    /// Starts the daemon in the background, and returns its warnings when it is ready.
    pub fn spawn(&self, up: bool) -> Result<Vec<String>, Failure> {
        let mut command = self.child(Mode::Background { up });
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut wait = || {
            let (mut child, mut said) = (command.spawn()?, Vec::new());
            child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?.read_to_end(&mut said)?;
            let said = String::from_utf8_lossy(&said).into_owned();
            let status = if said.contains(READY) { None } else { Some(child.wait()?) };
            Ok((status, said))
        };
        let (status, said) = wait().map_err(Failure::cannot("start the daemon"))?;
        let Some(status) = status else {
            let warnings = said.lines().filter_map(|line| line.strip_prefix(WARNING));
            return Ok(warnings.map(String::from).collect());
        };
        // A library may have warned of something before.
        let line = said.lines().next_back().and_then(|line| line.strip_prefix("ibtun: "));
        Err(match (line, status.code()) {
            (Some(line), Some(1)) => Failure::mistake(line),
            (Some(line), _) => Failure::refused(line),
            (None, _) => Failure::refused(format!("the daemon ended with {status}: {said:?}")),
        })
    }

    /// The command that runs the daemon in the foreground, as a child of this process.
    pub fn foreground(&self) -> Command {
        self.child(Mode::Foreground)
    }

    fn child(&self, mode: Mode) -> Command {
        let mut command = self.command(Path::new(OWN_PROGRAM), mode);
        // Those belong to whatever service is running this command.
        command
            .env_remove("NOTIFY_SOCKET")
            .env_remove("WATCHDOG_USEC")
            .env_remove("JOURNAL_STREAM");
        command
    }

    pub(super) fn command(&self, program: &Path, mode: Mode) -> Command {
        let mut command = Command::new(program);
        command.arg0("ibtun").env(MODE_VARIABLE, mode.word()).args(["daemon", "name", &self.name]);
        command.args(self.netns.iter().flat_map(|netns| ["netns", netns]));
        command.args(self.config.iter().flat_map(|path| [Path::new("config"), path]));
        command.args(self.changes.iter().flat_map(|(name, value)| [name, value]));
        command
    }
}
