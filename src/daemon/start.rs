//! Starting a daemon: in this process, in the background, or anew in place of this one.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::files::{self, DIRECTORY_VARIABLE};
use super::interface::Interface;
use super::run::Daemon;
use super::{Changes, Failure, Files};
use crate::fabric::tcp::Tcp;

/// How one ibtun process tells the next which [`Mode`] it is in.
const MODE_VARIABLE: &str = "IBTUN_MODE";
/// What a daemon in the background writes last, before it takes standard error for its log.
const READY: &str = "\0";

/// How a daemon came to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// By `ibtun daemon`: it brings the link up, and waits for a missing device or address.
    Foreground,
    /// By `ibtun link add`: it leaves the link as it is, and waits for nothing.
    Background,
    /// In place of one that lost its RDMA device: it waits for anything.
    Resumed,
}

/// What to start.
#[derive(Debug, PartialEq, Eq)]
pub struct Launch {
    /// The device's name.
    pub name: String,
    /// Its namespace, if that is not the daemon's.
    pub netns: Option<String>,
    /// Its settings. For the rest, saved state comes before the defaults.
    pub changes: Changes,
}

impl Launch {
    /// Runs the daemon in this process, until it is stopped or its device is deleted.
    pub fn run(&self) -> Result<(), Failure> {
        let mode = match std::env::var(MODE_VARIABLE).as_deref() {
            Ok("background") => Mode::Background,
            Ok("resumed") => Mode::Resumed,
            _ => Mode::Foreground,
        };
        // None of these is needed, so none is a reason to fail. The tcp fabric has a descriptor
        // for each connection.
        let _ = rustix::thread::set_name(c"ibtun");
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        if mode == Mode::Background {
            let _ = rustix::process::setsid();
        }

        let (name, netns) = (&self.name, self.netns.as_deref());
        let (interface, saved) =
            Interface::claim(name, netns, &self.changes, mode != Mode::Resumed)?;
        match saved.settings.fabric.as_str() {
            "tcp" => Daemon::<Tcp>::start(interface, saved, mode)?.run(),
            #[cfg(feature = "verbs")]
            _ => Daemon::<crate::fabric::verbs::Verbs>::start(interface, saved, mode)?.run(),
            #[cfg(not(feature = "verbs"))]
            _ => Err(Failure::refused("this ibtun was built without verbs; use `fabric tcp`")),
        }
    }

    /// Starts the daemon in the background, and returns when it is ready or has failed.
    pub fn spawn(&self) -> Result<(), Failure> {
        let mut command = self.command("background");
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

    /// Replaces this process with a daemon that takes the interface over. Only so does librdmacm
    /// let go of a device, and until it does, the device's removal hangs.
    pub(super) fn resume(interface: &Interface) -> Failure {
        let netns = interface.namespace.path().map(|path| path.to_string_lossy().into_owned());
        let launch = Self { name: interface.info.name.clone(), netns, changes: Changes::new() };
        let error =
            launch.command("resumed").env(DIRECTORY_VARIABLE, interface.files.directory()).exec();
        Failure::cannot("start the daemon anew")(error)
    }

    fn command(&self, mode: &str) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("ibtun").env(MODE_VARIABLE, mode).args(["daemon", "name", &self.name]);
        command.args(self.netns.iter().flat_map(|netns| ["netns", netns]));
        command.args(self.changes.iter().flat_map(|(name, value)| [name, value]));
        command
    }
}

/// Opens the log of a daemon in the background. Calling the result tells `link add` that all is well.
pub(super) fn prepare_to_detach(files: &Files) -> Result<impl FnOnce() + use<>, Failure> {
    let log = std::fs::File::options().create(true).append(true).open(files.log());
    let log = log.map_err(files::cannot("write", &files.log()))?;
    Ok(move || {
        // The link is up and running, whether or not anyone still waits to hear so.
        let _ = std::env::set_current_dir("/");
        let _ = io::stderr().write_all(READY.as_bytes());
        let _ = rustix::stdio::dup2_stderr(&log);
    })
}
