//! The life of a daemon's process. It claims a device, serves the link, and then exits or executes
//! its successor. A successor is the next daemon in the same process, as after `link restart`.

mod inherited;
pub(super) mod launch;
pub(super) mod logging;
pub(super) mod signals;
mod start;
pub(super) mod systemd;
mod watched_start;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use launch::{Launch, LaunchMode, OWN_PROGRAM};
use logging::Log;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signals::Signals;
use start::{Daemon, start};

use super::configurator::ConfigFollower;
use super::control_thread::ExitReason;
use super::reconcile::interface::{Claim, Interface};
use super::reconcile::{StoppedLink, wanted};
use crate::config::credential_files::Reader;
use crate::config::{
    Changes, DIRECTORY_VARIABLE, FabricChoice, Saved, Settings, credentials, file,
};
use crate::netdev::{CarrierHolder, Namespace};
use crate::util::error::Failure;
use crate::util::read_timeout;
use crate::wire::Credentials;

/// The environment variable that tells a successor where the program is installed. After an
/// upgrade, the running program is no longer at that path.
const PROGRAM_VARIABLE: &str = "IBTUN_PROGRAM";

/// Runs a daemon in this process, until it is stopped or its device is deleted.
pub fn run(launch: &Launch) -> Result<(), Failure> {
    signals::prepare_start().map_err(Failure::cannot("set up signals"))?;
    let mut mode = LaunchMode::of_this_process();
    let may_try_file = launch.watch && !mode.survives_errors();
    let fall_back = may_try_file.then(|| watched_start::prepare_fallback(launch));
    let outcome = claim_and_serve(launch, &mut mode);
    match (outcome, fall_back, mode) {
        (Err(failure), Some(fall_back), LaunchMode::Trial { up }) => Err(fall_back(&failure, up)),
        (outcome, ..) => outcome,
    }
}

/// With `watch`, this may change `mode` to `Trial` or `Fallback`.
fn claim_and_serve(launch: &Launch, mode: &mut LaunchMode) -> Result<(), Failure> {
    let descriptors = inherited::descriptors();
    prepare_process(*mode);
    let anchor = match mode {
        LaunchMode::Background { .. } => None,
        _ => CarrierHolder::inherit(&descriptors, &launch.name),
    };
    if *mode == LaunchMode::Foreground && anchor.is_some() {
        systemd::release_device();
    }
    let claim = claim(launch, mode, anchor)?;
    let mode = *mode;
    if let LaunchMode::Background { .. } = mode {
        inherited::close_unused(&descriptors, &claim.state);
    }
    let handed_over =
        mode.is_successor().then(|| inherited::take_credentials(&descriptors)).flatten();
    let credentials = match handed_over {
        _ if !claim.state.settings.has_credentials() => Ok(Credentials::default()),
        Some(credentials) => Ok(credentials),
        None if mode.survives_errors() => load_credentials_with_timeout(&claim.state.settings),
        None => Ok(credentials::load_for(&claim.state.settings, None)?),
    };
    if claim.state.settings.fabric == FabricChoice::Verbs && !cfg!(feature = "verbs") {
        return Err(Failure::refused("this ibtun was built without verbs; use `fabric tcp`"));
    }
    serve(claim, credentials, mode, launch)
}

/// Reads the credential files for a successor or a fallback. If that fails or is slow, the
/// daemon starts without carrier, answers commands, and keeps trying.
fn load_credentials_with_timeout(settings: &Settings) -> Result<Credentials, String> {
    let paths = settings.credential_paths();
    let names: Vec<_> = paths.values().map(|path| format!("{path:?}")).collect();
    let slow = format!("still waiting to read {}", names.join(" or "));
    let load = move || {
        signals::block_stop().map_err(Failure::cannot("block signals"))?;
        credentials::load(&paths, Reader::ThisUser)
    };
    read_timeout::read_with_timeout(load).map_err(|failure| failure.message)?.ok_or(slow)
}

/// Sets the process's limits and attributes. The daemon works without them, so errors are ignored.
fn prepare_process(mode: LaunchMode) {
    if let LaunchMode::Background { .. } = mode {
        let _ = rustix::process::setsid();
    }
    let _ = rustix::thread::set_name(c"ibtun");
    // The tcp fabric has a descriptor for each connection.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    crate::util::open_files::keep_spares();
    // Storage may be reached through the link. So the daemon must never wait for writeback to free
    // memory, and the OOM killer must not choose it.
    let _ = rustix::process::configure_io_flusher_behavior(true);
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
    // Anyone may read the run-time files, and only their owner may write them.
    rustix::process::umask(0o022.into());
}

/// Claims the device, and works out the link's first state.
fn claim(
    launch: &Launch,
    mode: &mut LaunchMode,
    anchor: Option<CarrierHolder>,
) -> Result<Claim, Failure> {
    // A watched file is read later, when it is known whether the link has a state to fall back on.
    let file = launch.config.as_deref().filter(|_| !launch.watch).map(file::read).transpose()?;
    let netns = launch.netns.clone().or(file.as_ref().and_then(|file| file.netns.clone()));
    let namespace = netns.as_deref().map_or_else(Namespace::current, Namespace::open);
    let namespace = match namespace.map_err(Failure::namespace(netns.as_deref().unwrap_or("."))) {
        // The namespace may be created later, so a service manager should try again.
        Err(failure) if *mode == LaunchMode::Foreground => return Err(Failure::refused(failure)),
        other => other?,
    };
    Interface::claim(&launch.name, namespace, anchor, |previous, device| {
        let gone = || Failure::mistake(format!("the device {} is gone", launch.name));
        if mode.survives_errors() {
            // An earlier daemon has already checked and saved the state for this one.
            return previous.cloned().ok_or_else(gone);
        }
        if mode.is_trial() && previous.is_none() {
            return Err(gone());
        }
        match launch.config.as_deref().filter(|_| launch.watch) {
            Some(path) => watched_start::first_state(launch, path, mode, previous, device),
            None => Ok(Saved { netns, ..wanted::at_start(launch, file, previous, device)? }),
        }
    })
}

fn serve(
    claim: Claim,
    credentials: Result<Credentials, String>,
    mode: LaunchMode,
    launch: &Launch,
) -> Result<(), Failure> {
    // This is the path at which an upgrade puts the new program.
    let installed = std::env::var_os(PROGRAM_VARIABLE).map(PathBuf::from);
    let installed = installed.or_else(|| std::env::current_exe().ok()).unwrap_or_default();
    let files = claim.interface.files().clone();
    let signals = Signals::catch().map_err(Failure::cannot("catch signals"))?;
    let log = Log::start(files.log()).map_err(Failure::cannot("start the log"))?;
    let _span = tracing::error_span!("link", name = %claim.interface.info().name).entered();
    // The log is silent during the start, so that a failed start prints only one line.
    log.silence();

    let follower = launch.watch.then(|| ConfigFollower::new(watched_start::failed_start()));
    let before_trial = mode.is_trial().then(|| claim.previous.clone()).flatten();
    let Daemon { mut control, configurator } = start(claim, credentials, mode, follower, &log)
        .inspect_err(|_| watched_start::restore_state(&files, before_trial))?;
    let reason = control.run(&signals);
    let successor = match reason {
        ExitReason::Restart => Some(LaunchMode::Restarted),
        ExitReason::ConfigChanged => Some(LaunchMode::Trial { up: false }),
        ExitReason::Alarm(_) => Some(LaunchMode::Resumed),
        ExitReason::Signal | ExitReason::Deleted(_) => None,
    };
    log_exit(reason);
    files.mark_restart(successor.is_some());
    control.finish_change();
    if control.has_pending_reload() {
        signals::requeue_reload();
    }
    let mut link = control.close(successor.is_some());
    if let ExitReason::Deleted(_) = reason {
        link.say_goodbye();
    }
    if !matches!(reason, ExitReason::Alarm(_)) {
        link.close_connections();
    }
    let StoppedLink { mut interface, credentials } = configurator
        .join()
        .ok_or_else(|| Failure::refused("the configurator thread has panicked"))?;
    log.flush();
    if let Some(mode) = successor.filter(|_| !signals.take_stop()) {
        let failure =
            execute_successor(&interface, credentials.as_ref(), mode, launch, &installed, &log);
        // The workers must stop before the interface restores an adopted device's header size.
        drop(link);
        return Err(failure);
    }
    files.mark_restart(false);
    if let ExitReason::Deleted(_) = reason {
        interface.remove_at_exit();
    } else if let Ok(anchor) = CarrierHolder::leave(interface.tun()) {
        systemd::store_device(&anchor);
    }
    // The link is dropped first, so that its port is free by the time that the interface's lock is.
    drop(link);
    drop(interface);
    Ok(())
}

fn log_exit(reason: ExitReason) {
    match reason {
        ExitReason::Signal => tracing::info!("stopping; the device stays, without carrier"),
        ExitReason::Restart => tracing::info!("restarting"),
        ExitReason::ConfigChanged => tracing::info!("restarting, to apply the config file"),
        ExitReason::Deleted(what) => tracing::info!("stopping, as the {what} was deleted"),
        ExitReason::Alarm(alarm) => tracing::warn!("restarting the daemon, because {alarm}"),
    }
}

/// Replaces this process with a daemon that takes the interface over. It returns only if it cannot.
fn execute_successor(
    interface: &Interface,
    credentials: Option<&Credentials>,
    mode: LaunchMode,
    own: &Launch,
    installed: &Path,
    log: &Log,
) -> Failure {
    let name = interface.info().name.clone();
    let launch = if own.watch {
        Launch { name, ..own.clone() }
    } else {
        let netns = interface.namespace().path().map(|path| path.to_string_lossy().into_owned());
        Launch { name, netns, config: None, changes: Changes::new(), watch: false }
    };
    // This keeps the device open, and so keeps its carrier, until the successor has started.
    let _anchor = CarrierHolder::leave(interface.tun());
    let execute = |program: &Path| {
        // If the handover fails, the successor reads the credential files.
        let credentials = credentials.filter(|_| mode.is_successor());
        let _handover = credentials.map(|it| inherited::hand_over_credentials(it, program));
        let mut command = launch.command(program, mode);
        command.env(DIRECTORY_VARIABLE, interface.files().directory());
        command.env(PROGRAM_VARIABLE, installed).exec()
    };
    signals::prepare_exec();
    if mode == LaunchMode::Restarted {
        let error = execute(installed);
        tracing::warn!(
            "cannot run {installed:?}, so the daemon restarts with its present program: {error}"
        );
        log.flush();
    }
    Failure::cannot("restart the daemon")(execute(Path::new(OWN_PROGRAM)))
}
