//! The link commands that do more than ask the daemon.

use std::path::Path;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::target::{Target, enter, netlink};
use super::warnings;
use crate::api::{LinkStatus, MissingState, Request};
use crate::config::{self, Saved, Settings, protection};
use crate::daemon::Launch;
use crate::netdev::Namespace;
use crate::util::failure::Failure;
use crate::util::{shell_quote, slow_file};

/// A daemon may need seconds to let go of dead peers.
const EXIT_PATIENCE: Duration = Duration::from_secs(15);

/// How long `link add` waits for the lookups and the duplicate check of a derived address.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(3);

/// Polls `check` until it has a result or the time is up.
fn poll<T>(
    timeout: Option<Duration>,
    mut check: impl FnMut() -> Result<Option<T>, Failure>,
) -> Result<Option<T>, Failure> {
    let start = Instant::now();
    loop {
        let found = check()?;
        if found.is_some() || timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
            return Ok(found);
        }
        std::thread::sleep(
            (start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(50)),
        );
    }
}

/// Starts a daemon. If the link is about to take an address in a `subnet`, this waits for that.
pub(super) fn add(launch: &Launch, up: bool) -> Result<(), Failure> {
    warnings::print(&launch.spawn(up)?);
    let file = launch.config.as_deref().filter(|path| path.is_file());
    let file = file.and_then(|path| read_config(path).ok());
    let netns = launch.netns.clone().or(file.and_then(|file| file.netns));
    let namespace = netns.as_deref().map_or_else(Namespace::current, Namespace::open);
    let find = || Ok(Target::named(&launch.name).ok());
    // The link runs, so nothing that goes wrong from here on fails the command.
    let Ok(Some(target)) = namespace.and_then(|it| it.within(find)) else { return Ok(()) };
    let outcome = poll(Some(ADDRESS_PATIENCE), || {
        let missing = target.demand::<LinkStatus>(&Request::ShowLink)?.missing_addresses;
        Ok(missing.iter().all(|it| it.state != MissingState::Checking).then_some(missing))
    });
    let faults = outcome.into_iter().flatten().flatten().filter(|it| it.state.is_fault());
    warnings::print(&faults.map(|it| format!("{} has {it}", launch.name)).collect::<Vec<_>>());
    Ok(())
}

/// Deletes the device, which ends its daemon, and then whatever files are left. An adopted device
/// stays, so its daemon is asked to end.
pub(super) fn delete(name: &str) -> Result<(), Failure> {
    let target = Target::named(name)?;
    let (info, files) = (target.info(), target.files());
    if config::store::load(files).is_ok_and(|saved| saved.settings.adopt) {
        target.ask::<()>(&Request::DeleteLink)?;
    } else {
        netlink()?.delete(info.index).map_err(Failure::cannot(format!("delete {name}")))?;
    }
    let _lock = poll(Some(EXIT_PATIENCE), || files.lock())?.ok_or_else(|| {
        Failure::refused(format!(
            "{name} is deleted, but its daemon has not ended; see whether it is stopped"
        ))
    })?;
    files.remove();
    Ok(())
}

pub(super) fn wait(name: &str, timeout: Option<Duration>) -> Result<(), Failure> {
    let ready = || {
        let target = Target::named(name)?;
        let lacks_address = |saved: Saved| saved.taken.len() < saved.settings.subnet.len();
        let is_ready = target.info().has_carrier()
            && !config::store::load(target.files()).is_ok_and(lacks_address);
        Ok(is_ready.then_some(()))
    };
    poll(timeout, ready)?.ok_or_else(|| {
        Failure::refused(format!(
            "{name} is down or has no carrier, or lacks its address in a `subnet`; see `ibtun link show {}`",
            shell_quote::link(name)
        ))
    })
}

/// Has the daemon make a change, and warns if new settings mix up the link and its underlay.
pub(super) fn change(target: &Target, request: &Request) -> Result<(), Failure> {
    target.demand::<()>(request)?;
    let Request::SetLink { changes, .. } = request else { return Ok(()) };
    let state_if_any_of = |names: &[&str]| {
        let is_changed = changes.iter().any(|(name, _)| names.contains(&name.as_str()));
        is_changed.then(|| config::store::load(target.files()).ok()).flatten()
    };
    if let Some(saved) =
        state_if_any_of(&["address", "subnet", "seed", "peer", "local", "standby", "allow"])
    {
        warnings::print(&saved.warnings());
    }
    if let Some(saved) = state_if_any_of(&["key-file", "encrypt"]) {
        warn_if_file_lacks_protection(&saved);
    }
    Ok(())
}

/// Only a link with a key can have protection that its config file lacks.
pub(super) fn warn_if_file_lacks_protection(saved: &Saved) {
    let path = saved.config.as_deref().filter(|_| saved.settings.key_file.is_some());
    if let Some(Ok(file)) = path.map(read_config) {
        warnings::print(protection::missing_from_file(&saved.settings, &file.settings).as_slice());
    }
}

/// Has the daemon read its files again. A `file` is its config file from now on.
pub(super) fn reload(name: &str, file: Option<&Path>) -> Result<(), Failure> {
    let (netns, file) =
        file.map(read_config).transpose()?.map_or((None, None), |it| (it.netns, it.config));
    netns.as_deref().map(enter).transpose()?;
    demand_from_files(&Target::named(name)?, &Request::Reload { file })
}

/// The part of a [`LinkStatus`] that the daemons of all releases give. `link restart` is how an old
/// daemon is upgraded, so it must not need more from one.
#[derive(Deserialize)]
struct StatusOfAnyRelease {
    settings: Settings,
}

/// Asks for a change that reads the config file, and warns if that has undone a protection.
pub(super) fn demand_from_files(target: &Target, request: &Request) -> Result<(), Failure> {
    // Not from the saved state, which may hang. Once the daemon has written that, it does not.
    let old: StatusOfAnyRelease = target.demand(&Request::ShowLink)?;
    target.demand::<()>(request)?;
    if let Ok(new) = config::store::load(target.files()) {
        warnings::print(&protection::lost(&old.settings, &new.settings));
        warn_if_file_lacks_protection(&new);
    }
    Ok(())
}

pub(super) fn read_config(path: &Path) -> Result<Saved, Failure> {
    let owned = path.to_owned();
    let saved = slow_file::read_unless_slow(move || config::file::read(&owned))?;
    saved.ok_or_else(|| slow_file::still_waiting(format!("{path:?}")))
}

/// Asks the daemon for a restart, and waits for the new one.
pub(super) fn replace_daemon(target: &Target, restart: &Request) -> Result<(), Failure> {
    let name = &target.info().name;
    // The old one answers nothing after this.
    demand_from_files(target, restart)?;
    let status: Option<LinkStatus> = match poll(Some(EXIT_PATIENCE), || {
        target.ask(&Request::ShowLink)
    }) {
        // The usual advice, to restart the link, has just been followed.
        Err(failure) if failure == target.client().other_version() => {
            return Err(Failure::refused(format!(
                "{name} has restarted, but its program file is another version of ibtun; replace \
                 that file and try again, or stop the daemon and run `ibtun link add {}`",
                shell_quote::new_link(name)
            )));
        }
        other => other?,
    };
    match status.map(|status| status.waiting_for) {
        Some(None) => Ok(()),
        Some(Some(why)) => {
            Err(Failure::refused(format!("{name} has restarted, and has no carrier: {why}")))
        }
        None => Err(Failure::refused(format!(
            "the daemon of {name} has not come back; `ibtun link add {}` says why",
            shell_quote::new_link(name)
        ))),
    }
}
