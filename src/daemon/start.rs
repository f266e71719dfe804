//! Starting a daemon: in this process, in the background, or anew in place of this one.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::interface::Interface;
use super::limits;
use super::run::Daemon;
use crate::config::FabricKind;
use crate::config::{self, Changes, DIRECTORY_VARIABLE, Files, Saved, Settings};
use crate::fabric::HostFabric;
use crate::fabric::tcp::Tcp;
use crate::failure::Failure;
use crate::netdev::Namespace;

/// How one ibtun process tells the next which [`Mode`] it is in.
const MODE_VARIABLE: &str = "IBTUN_MODE";
/// And where the program is installed, which it may no longer be running from.
const PROGRAM_VARIABLE: &str = "IBTUN_PROGRAM";
const OWN_PROGRAM: &str = "/proc/self/exe";
/// What a daemon in the background writes last, before it takes standard error for its log.
const READY: &str = "\0";

/// How a daemon came to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// By `ibtun daemon`: it brings the link up, and waits for a missing device or address.
    Foreground,
    /// By `ibtun link add`: it waits for nothing, and brings the link up only if told to.
    Background {
        /// Whether it was.
        up: bool,
    },
    /// In place of one that lost its RDMA device: it waits for anything.
    Resumed,
    /// By `ibtun link restart`: the same, but the device is known to be there.
    Restarted,
}

impl Mode {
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
    /// Runs the daemon in this process, until it is stopped or its device is deleted.
    pub fn run(&self) -> Result<(), Failure> {
        let mode = match std::env::var(MODE_VARIABLE).as_deref() {
            Ok(word @ ("background" | "up")) => Mode::Background { up: word == "up" },
            Ok("resumed") => Mode::Resumed,
            Ok("restarted") => Mode::Restarted,
            _ => Mode::Foreground,
        };
        // None of these is needed, so none is a reason to fail. The tcp fabric has a descriptor
        // for each connection.
        let _ = rustix::thread::set_name(c"ibtun");
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        // Storage may run over the link, and must not be waited for in order to find memory.
        let _ = rustix::process::configure_io_flusher_behavior(true);
        let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
        // Anyone may read the run-time files, and nobody else write them.
        rustix::process::umask(0o022.into());
        if let Mode::Background { .. } = mode {
            let _ = rustix::process::setsid();
        }

        let file = self.config.as_deref().map(config::file::read).transpose()?;
        let netns = self.netns.clone().or(file.as_ref().and_then(|file| file.netns.clone()));
        if let Some(which) = netns.as_deref().filter(|_| mode == Mode::Foreground) {
            // It may yet be made, so a service manager is to try again.
            let opened = Namespace::open(which).map_err(Failure::namespace(which));
            opened.map_err(Failure::refused)?;
        }
        let (interface, saved) = Interface::claim(&self.name, netns.as_deref(), |old| {
            let mut new = self.plan(file, old, mode)?;
            if !mode.is_successor() {
                limits::check(&new.settings)?;
                new.netns.clone_from(&netns);
            }
            Ok(new)
        })?;
        match saved.settings.fabric {
            FabricKind::Tcp => serve::<Tcp>(interface, saved, mode),
            #[cfg(feature = "verbs")]
            FabricKind::Verbs => serve::<crate::fabric::verbs::Verbs>(interface, saved, mode),
            #[cfg(not(feature = "verbs"))]
            FabricKind::Verbs => {
                Err(Failure::refused("this ibtun was built without verbs; use `fabric tcp`"))
            }
        }
    }

    /// What the link is to be, given the file that was named and what the last daemon saved.
    fn plan(&self, file: Option<Saved>, old: Option<Saved>, mode: Mode) -> Result<Saved, Failure> {
        let name = &self.name;
        match (file, old) {
            (Some(file), _) => Ok(file),
            (None, old) if mode.is_successor() => {
                old.ok_or_else(|| Failure::mistake(format!("the device {name} is gone")))
            }
            (None, Some(Saved { config: Some(path), .. })) if self.changes.is_empty() => {
                config::file::read(&path)
            }
            (None, old) => {
                let old = old.unwrap_or_else(|| Saved::new(Settings::default()));
                Ok(Saved { config: None, ..old.changed(&self.changes)? })
            }
        }
    }

    /// Starts the daemon in the background, and returns when it is ready or has failed.
    pub fn spawn(&self, up: bool) -> Result<(), Failure> {
        let mut command =
            self.command(Path::new(OWN_PROGRAM), if up { "up" } else { "background" });
        // Those belong to whatever service is running this command.
        command
            .env_remove("NOTIFY_SOCKET")
            .env_remove("WATCHDOG_USEC")
            .env_remove("JOURNAL_STREAM");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut wait = || {
            let (mut child, mut said) = (command.spawn()?, Vec::new());
            child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?.read_to_end(&mut said)?;
            let said = String::from_utf8_lossy(&said).into_owned();
            if said.ends_with(READY) { Ok(None) } else { Ok(Some((child.wait()?, said))) }
        };
        let Some((status, said)) = wait().map_err(Failure::cannot("start the daemon"))? else {
            return Ok(());
        };
        // A library may have warned of something before.
        let line = said.lines().next_back().and_then(|line| line.strip_prefix("ibtun: "));
        Err(match (line, status.code()) {
            (Some(line), Some(1)) => Failure::mistake(line),
            (Some(line), _) => Failure::refused(line),
            (None, _) => Failure::refused(format!("the daemon ended with {status}: {said:?}")),
        })
    }

    fn command(&self, program: &Path, mode: &str) -> Command {
        let mut command = Command::new(program);
        command.arg0("ibtun").env(MODE_VARIABLE, mode).args(["daemon", "name", &self.name]);
        command.args(self.netns.iter().flat_map(|netns| ["netns", netns]));
        command.args(self.config.iter().flat_map(|path| [Path::new("config"), path]));
        command.args(self.changes.iter().flat_map(|(name, value)| [name, value]));
        command
    }
}

/// Runs a daemon, and then replaces this process if another is to take the interface over. Only so
/// does librdmacm let go of a device, and until it does, the device's removal hangs.
fn serve<F: HostFabric>(interface: Interface, saved: Saved, mode: Mode) -> Result<(), Failure> {
    // Where the program was installed, and where an upgrade puts the next.
    let installed = std::env::var_os(PROGRAM_VARIABLE).map(PathBuf::from);
    let installed = installed.or_else(|| std::env::current_exe().ok()).unwrap_or_default();
    let mut daemon = Daemon::<F>::start(interface, saved, mode)?;
    let Some(next) = daemon.run() else { return Ok(()) };

    let Interface { info, namespace, files, .. } = &daemon.interface;
    let netns = namespace.path().map(|path| path.to_string_lossy().into_owned());
    let launch = Launch { name: info.name.clone(), netns, config: None, changes: Changes::new() };
    let exec = |program: &Path, mode| {
        let mut command = launch.command(program, mode);
        command.env(DIRECTORY_VARIABLE, files.directory()).env(PROGRAM_VARIABLE, &installed).exec()
    };
    let mode = if next == Mode::Restarted { "restarted" } else { "resumed" };
    if next == Mode::Restarted {
        let error = exec(&installed, mode);
        tracing::warn!("cannot run {installed:?}, so this program stays: {error}");
    }
    Err(Failure::cannot("start the daemon anew")(exec(Path::new(OWN_PROGRAM), mode)))
}

/// Opens the log of a daemon in the background. Calling the result tells `link add` that all is well.
pub(super) fn prepare_to_detach(files: &Files) -> Result<impl FnOnce() + use<>, Failure> {
    let log = std::fs::File::options().create(true).append(true).open(files.log());
    let log = log.map_err(Failure::cannot_use("write", &files.log()))?;
    Ok(move || {
        // The link is up and running, whether or not anyone still waits to hear so.
        let _ = std::env::set_current_dir("/");
        let _ = io::stderr().write_all(READY.as_bytes());
        let _ = rustix::stdio::dup2_stderr(&log);
    })
}
