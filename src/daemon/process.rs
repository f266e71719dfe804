//! The life of a daemon's process: it claims a device, serves it, and ends or executes its successor.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::control_loop::End;
use super::interface::{Claim, Interface};
use super::launch::{Launch, Mode, OWN_PROGRAM};
use super::logging::Log;
use super::signals::{self, Signals};
use super::start::{Daemon, start};
use super::{descriptors, handover, limits, service};
use crate::config::protection::Waiver;
use crate::config::{Changes, DIRECTORY_VARIABLE, FabricChoice, Saved, Settings, file, keys};
use crate::netdev::{Anchor, Namespace, mark};
use crate::util::failure::Failure;
use crate::util::slow_file;
use crate::wire::Keys;

/// How a daemon tells its successor where the program is installed, which it may no longer be
/// running from.
const PROGRAM_VARIABLE: &str = "IBTUN_PROGRAM";

/// Runs a daemon in this process, until it is stopped or its device is deleted.
pub fn run(launch: &Launch) -> Result<(), Failure> {
    let mode = Mode::of_this_process();
    signals::defer_reload().map_err(Failure::cannot("block SIGHUP"))?;
    let inherited = descriptors::inherited();
    prepare_process(mode);
    let anchor = match mode {
        Mode::Background { .. } => None,
        Mode::Foreground | Mode::Resumed | Mode::Restarted => {
            Anchor::inherit(&inherited, &launch.name)
        }
    };
    if mode == Mode::Foreground && anchor.is_some() {
        service::release_device();
    }
    let claim = claim(launch, mode, anchor)?;
    if let Mode::Background { .. } = mode {
        descriptors::close_unnamed(&inherited, &claim.saved);
    }
    let handed = mode.is_successor().then(|| handover::take(&inherited)).flatten();
    let keys = match (claim.saved.settings.key_file.clone(), handed) {
        (None, _) => Ok(Vec::new()),
        (Some(_), Some(keys)) => Ok(keys),
        (Some(path), None) if mode.is_successor() => load_keys_in_time(path),
        (Some(_), None) => Ok(keys::load_for(&claim.saved.settings, None)?.unwrap_or_default()),
    };
    if claim.saved.settings.fabric == FabricChoice::Verbs && !cfg!(feature = "verbs") {
        return Err(Failure::refused("this ibtun was built without verbs; use `fabric tcp`"));
    }
    serve(claim, keys, mode)
}

/// For a successor that was handed none. Without them it answers commands, and goes on trying.
fn load_keys_in_time(path: PathBuf) -> Result<Keys, String> {
    let slow = format!("still waiting to read {path:?}");
    let load = move || {
        signals::block_stop().map_err(Failure::cannot("block signals"))?;
        keys::load(&path)
    };
    slow_file::read_unless_slow(load).map_err(|failure| failure.message)?.ok_or(slow)
}

/// None of this is needed, so none of it is a reason to fail.
fn prepare_process(mode: Mode) {
    if let Mode::Background { .. } = mode {
        let _ = rustix::process::setsid();
    }
    let _ = rustix::thread::set_name(c"ibtun");
    // The tcp fabric has a descriptor for each connection.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    crate::util::open_files::keep_spares();
    // Storage may run over the link, and must not be waited for in order to find memory.
    let _ = rustix::process::configure_io_flusher_behavior(true);
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
    // Anyone may read the run-time files, and nobody else write them.
    rustix::process::umask(0o022.into());
}

fn claim(launch: &Launch, mode: Mode, anchor: Option<Anchor>) -> Result<Claim, Failure> {
    let file = launch.config.as_deref().map(file::read).transpose()?;
    let netns = launch.netns.clone().or(file.as_ref().and_then(|file| file.netns.clone()));
    let namespace = netns.as_deref().map_or_else(Namespace::current, Namespace::open);
    let namespace = match namespace.map_err(Failure::namespace(netns.as_deref().unwrap_or("."))) {
        // It may yet be made, so a service manager is to try again.
        Err(failure) if mode == Mode::Foreground => return Err(Failure::refused(failure)),
        other => other?,
    };
    Interface::claim(&launch.name, namespace, anchor, |old, device| {
        if mode.is_successor() {
            let gone = || Failure::mistake(format!("the device {} is gone", launch.name));
            return old.cloned().ok_or_else(gone);
        }
        let mut new = Saved { netns, ..plan(file, old, &launch.changes)? };
        if old.is_none() && device.is_some_and(mark::has_key) {
            check_key_stays(&new, launch)?;
        }
        device.iter().try_for_each(|device| new.settings.fit_to(device))?;
        limits::fit(&mut new.settings).map(|_| new)
    })
}

/// Refuses to take over a link that had a key, and whose saved state is gone, without a word about the key.
fn check_key_stays(new: &Saved, launch: &Launch) -> Result<(), Failure> {
    let names_key_file = launch.changes.iter().any(|(name, _)| name == "key-file");
    if new.settings.key_file.is_some() || names_key_file || new.waivers.contains(&Waiver::NoKey) {
        return Ok(());
    }
    Err(Failure::mistake(format!(
        "the link {} had a key, and these settings have none; give its `key-file`, or `key-file none` \
         to let peers in without a key",
        launch.name
    )))
}

/// What the link is to be, given the file that was named and what the last daemon saved.
fn plan(named: Option<Saved>, old: Option<&Saved>, changes: &Changes) -> Result<Saved, Failure> {
    match (named, old) {
        (Some(named), None) => Ok(named),
        (Some(named), Some(old)) => Ok(named.keeping(&old.protection())),
        (None, Some(Saved { config: Some(path), .. })) if changes.is_empty() => {
            plan(Some(file::read(path)?), old, changes)
        }
        (None, Some(old)) => {
            Ok(Saved { settings: old.changed_settings(changes)?, config: None, ..old.clone() })
        }
        (None, None) => Ok(Saved::new(Settings::default().changed(changes)?)),
    }
}

fn serve(claim: Claim, keys: Result<Keys, String>, mode: Mode) -> Result<(), Failure> {
    // Where the program was installed, and where an upgrade puts the next.
    let installed = std::env::var_os(PROGRAM_VARIABLE).map(PathBuf::from);
    let installed = installed.or_else(|| std::env::current_exe().ok()).unwrap_or_default();
    let files = claim.interface.files().clone();
    let signals = Signals::catch().map_err(Failure::cannot("catch signals"))?;
    let log = Log::start(files.log()).map_err(Failure::cannot("start the log"))?;
    let _span = tracing::error_span!("link", name = %claim.interface.info().name).entered();
    // Until the start is over, so that one which fails is one line.
    log.silence();

    let Daemon { mut control, configurator } = start(claim, keys, mode, &log)?;
    let end = control.run(&signals);
    let successor = match end {
        End::Restart => Some(Mode::Restarted),
        End::Alarm(_) => Some(Mode::Resumed),
        End::Signal | End::Deleted(_) => None,
    };
    log_end(end);
    files.mark_restart(successor.is_some());
    control.finish_change();
    if control.owes_reload() {
        signals::pass_reload_on();
    }
    let mut link = control.close(successor.is_some());
    if let End::Deleted(_) = end {
        link.say_goodbye();
    }
    if !matches!(end, End::Alarm(_)) {
        link.close_connections();
    }
    let (mut interface, keys) =
        configurator.join().ok_or_else(|| Failure::refused("a thread has failed"))?;
    log.flush();
    if let Some(mode) = successor.filter(|_| !signals.take_stop()) {
        return Err(execute_successor(&interface, &keys, mode, &installed, &log));
    }
    files.mark_restart(false);
    if let End::Deleted(_) = end {
        interface.give_up();
    } else if let Ok(anchor) = Anchor::leave(interface.tun()) {
        service::store_device(&anchor);
    }
    // In this order, so that the port is free by the time that the lock is.
    drop(link);
    drop(interface);
    Ok(())
}

fn log_end(end: End) {
    match end {
        End::Signal => tracing::info!("stopping; the device stays, without carrier"),
        End::Restart => tracing::info!("restarting"),
        End::Deleted(what) => tracing::info!("stopping, as the {what} was deleted"),
        End::Alarm(alarm) => tracing::warn!("starting anew: {alarm}"),
    }
}

/// Replaces this process with a daemon that takes the interface over. It returns only if it cannot.
fn execute_successor(
    interface: &Interface,
    keys: &Keys,
    mode: Mode,
    installed: &Path,
    log: &Log,
) -> Failure {
    let launch = Launch {
        name: interface.info().name.clone(),
        netns: interface.namespace().path().map(|path| path.to_string_lossy().into_owned()),
        config: None,
        changes: Changes::new(),
    };
    // Without this, the device has no carrier until the successor has started.
    let _anchor = Anchor::leave(interface.tun());
    let execute = |program: &Path| {
        // Without this, the successor reads the key file.
        let _handover = (!keys.is_empty()).then(|| handover::leave(keys, program));
        let mut command = launch.command(program, mode);
        command.env(DIRECTORY_VARIABLE, interface.files().directory());
        command.env(PROGRAM_VARIABLE, installed).exec()
    };
    // This fails only for a set that is not valid.
    let _ = signals::unblock_stop();
    if mode == Mode::Restarted {
        let error = execute(installed);
        tracing::warn!("cannot run {installed:?}, so this program stays: {error}");
        log.flush();
    }
    Failure::cannot("start the daemon anew")(execute(Path::new(OWN_PROGRAM)))
}
