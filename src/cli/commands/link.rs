//! The `link` commands: `add`, `del`, `show`, `wait`, `set`, `reload` and `restart`.

use std::path::Path;
use std::time::{Duration, Instant};

use serde::Deserialize;

use crate::api::{LinkStatus, MissingState, Request};
use crate::cli::grammar::Options;
use crate::cli::namespaces;
use crate::cli::output::{self, Row, print_warnings, render};
use crate::cli::target::{Target, netlink};
use crate::config::{self, Saved, Settings, protection, store};
use crate::daemon::Launch;
use crate::netdev::Namespace;
use crate::util::error::Failure;
use crate::util::{read_timeout, shell_quote};

/// How long a daemon may take to exit. It may need seconds to close connections to dead peers.
const EXIT_TIMEOUT: Duration = Duration::from_secs(15);

/// How long `link add` waits for the name lookups and the duplicate check of a derived address.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(3);

/// After a change to one of these settings, the link's networks and the underlay may overlap.
const ADDRESS_SETTINGS: [&str; 7] =
    ["address", "subnet", "seed", "peer", "local", "standby", "allow"];

/// After a change to one of these settings, the link may be better protected than its config file.
const PROTECTION_SETTINGS: [&str; 6] =
    ["key-file", "tls-ca", "tls-crl", "tls-cert", "tls-key", "encrypt"];

/// `link add`: starts a daemon, and waits briefly for any address that it derives from a `subnet`.
pub(in crate::cli) fn add(launch: &Launch, up: bool) -> Result<(), Failure> {
    print_warnings(&launch.spawn(up)?);
    // The link is running, so no error from here on fails the command.
    if let Some(target) = find_new_link(launch) {
        warn_of_missing_addresses(&target, &launch.name);
    }
    Ok(())
}

/// Looks for the link in the namespace that the command or its config file names.
fn find_new_link(launch: &Launch) -> Option<Target> {
    // A config file that is a pipe has been consumed by the daemon, and cannot be read again.
    let path = launch.config.as_deref().filter(|path| path.is_file());
    let file = path.and_then(|path| read_config(path).ok());
    let netns = launch.netns.clone().or(file.and_then(|file| file.netns));
    let namespace = netns.as_deref().map_or_else(Namespace::current, Namespace::open).ok()?;
    namespace.within(|| Ok(Target::named(&launch.name).ok())).ok()?
}

fn warn_of_missing_addresses(target: &Target, name: &str) {
    let checked = poll(Some(ADDRESS_TIMEOUT), || {
        let missing = target.ask_or_fail::<LinkStatus>(&Request::ShowLink)?.missing_addresses;
        let is_checking = missing.iter().any(|address| address.state == MissingState::Checking);
        Ok((!is_checking).then_some(missing))
    });
    let Ok(Some(missing)) = checked else { return };
    for address in missing {
        if address.state.is_fault() {
            print_warnings(&[format!("{name} has {address}")]);
        }
    }
}

/// `link del`: deletes the device, which makes its daemon exit, and then removes the link's files.
pub(in crate::cli) fn delete(name: &str) -> Result<(), Failure> {
    let target = Target::named(name)?;
    let files = target.files();
    if store::load(files).is_ok_and(|saved| saved.settings.adopt) {
        // An adopted device must stay, so its daemon is asked to exit instead.
        target.ask::<()>(&Request::DeleteLink)?;
    } else {
        let deleted = netlink()?.delete(target.info().index);
        deleted.map_err(Failure::cannot(format!("delete {name}")))?;
    }
    // The daemon holds this lock until it exits.
    let Some(_lock) = poll(Some(EXIT_TIMEOUT), || files.lock())? else {
        return Err(Failure::refused(format!(
            "{name} is deleted, but its daemon has not exited; check whether the process is stopped"
        )));
    };
    files.remove();
    Ok(())
}

/// `link show`: returns the listing of these links, or of those among them that are up.
pub(in crate::cli) fn show(
    targets: &[Target],
    only_up: bool,
    options: &Options,
) -> Result<String, Failure> {
    let mut rows = Vec::new();
    for target in targets {
        if !only_up || target.info().is_up() {
            rows.extend(target.skip_on_error(query_row(target, options))?);
        }
    }
    Ok(render(rows, options))
}

fn query_row(target: &Target, options: &Options) -> Result<Row, Failure> {
    let status: Option<LinkStatus> = target.ask_for_listing(&Request::ShowLink)?;
    let settings = match &status {
        Some(status) => status.settings.clone(),
        None => store::load(target.files())?.settings,
    };
    Ok(output::link::row(target, &settings, status.as_ref(), options))
}

/// `link wait`: waits until the link has carrier, and an address in each `subnet`.
pub(in crate::cli) fn wait(name: &str, timeout: Option<Duration>) -> Result<(), Failure> {
    let check = || {
        let target = Target::named(name)?;
        let lacks_address = |saved: Saved| saved.taken.len() < saved.settings.subnet.len();
        let is_ready =
            target.info().has_carrier() && !store::load(target.files()).is_ok_and(lacks_address);
        Ok(is_ready.then_some(()))
    };
    poll(timeout, check)?.ok_or_else(|| {
        Failure::refused(format!(
            "timed out waiting for {name}: it is down, has no carrier, or lacks its address in a \
             `subnet`; see `ibtun link show {}`",
            shell_quote::link(name)
        ))
    })
}

/// Asks the daemon for a change. After `link set`, this warns about questionable new settings.
pub(in crate::cli) fn change(target: &Target, request: &Request) -> Result<(), Failure> {
    target.ask_or_fail::<()>(request)?;
    let Request::SetLink { changes, .. } = request else { return Ok(()) };
    let sets_any = |names: &[&str]| changes.iter().any(|(name, _)| names.contains(&name.as_str()));
    if sets_any(&ADDRESS_SETTINGS)
        && let Ok(saved) = store::load(target.files())
    {
        print_warnings(&saved.warnings());
    }
    if sets_any(&PROTECTION_SETTINGS)
        && let Ok(saved) = store::load(target.files())
    {
        warn_if_file_lacks_protection(&saved);
    }
    Ok(())
}

/// Warns if the running link has credentials or encryption that its config file does not ask for.
pub(in crate::cli) fn warn_if_file_lacks_protection(saved: &Saved) {
    // A link without credentials has no protection to lose, so its config file need not be read.
    if saved.settings.has_credentials()
        && let Some(path) = &saved.config
        && let Ok(file) = read_config(path)
    {
        print_warnings(protection::missing_from_file(&saved.settings, &file.settings).as_slice());
    }
}

/// `link reload`: makes the daemon read its files again. If `path` is given, that file becomes the
/// link's config file, and also says which namespace the link is in.
pub(in crate::cli) fn reload(name: &str, path: Option<&Path>) -> Result<(), Failure> {
    let mut file = None;
    if let Some(path) = path {
        let saved = read_config(path)?;
        if let Some(netns) = &saved.netns {
            namespaces::enter(netns)?;
        }
        file = saved.config;
    }
    change_from_files(&Target::named(name)?, &Request::Reload { file })
}

/// The part of a [`LinkStatus`] that the daemons of all releases send. `link restart` is how an old
/// daemon is upgraded, so that command must not need more from the old daemon.
#[derive(Deserialize)]
struct StatusOfAnyRelease {
    settings: Settings,
}

/// Asks for a change that makes the daemon read its config file, and warns if the link has lost a
/// credential or its encryption as a result.
pub(in crate::cli) fn change_from_files(target: &Target, request: &Request) -> Result<(), Failure> {
    // The old settings come from the daemon, because the saved state may be on storage that hangs.
    // Once the daemon has answered the request, it has written that state, so it is safe to read.
    let old: StatusOfAnyRelease = target.ask_or_fail(&Request::ShowLink)?;
    target.ask_or_fail::<()>(request)?;
    if let Ok(new) = store::load(target.files()) {
        print_warnings(&protection::lost(&old.settings, &new.settings));
        warn_if_file_lacks_protection(&new);
    }
    Ok(())
}

/// Reads a config file, and fails instead of blocking if its storage hangs.
pub(in crate::cli) fn read_config(path: &Path) -> Result<Saved, Failure> {
    let owned = path.to_owned();
    let saved = read_timeout::read_with_timeout(move || config::file::read(&owned))?;
    saved.ok_or_else(|| read_timeout::timeout_error(format!("{path:?}")))
}

/// `link restart`: asks the daemon to restart, and waits until the new daemon answers.
pub(in crate::cli) fn restart(target: &Target, request: &Request) -> Result<(), Failure> {
    let name = &target.info().name;
    change_from_files(target, request)?;
    // The old daemon answers nothing after that request, so the next answer is the new daemon's.
    match poll(Some(EXIT_TIMEOUT), || target.ask::<LinkStatus>(&Request::ShowLink)) {
        Ok(Some(status)) => match status.waiting_for {
            None => Ok(()),
            Some(why) => {
                Err(Failure::refused(format!("{name} has restarted, but has no carrier: {why}")))
            }
        },
        Ok(None) => Err(Failure::refused(format!(
            "the daemon of {name} did not start again; run `ibtun link add {}` to see the error",
            shell_quote::new_link(name)
        ))),
        // The usual message would advise a restart, which has just been tried.
        Err(failure) if failure == target.client().version_mismatch() => {
            Err(Failure::refused(format!(
                "{name} has restarted, but its program file is another version of ibtun; replace \
                 that file and try again, or stop the daemon and run `ibtun link add {}`",
                shell_quote::new_link(name)
            )))
        }
        Err(failure) => Err(failure),
    }
}

/// Calls `check` at growing intervals until it returns a value. Returns `None` after `timeout`.
fn poll<T>(
    timeout: Option<Duration>,
    mut check: impl FnMut() -> Result<Option<T>, Failure>,
) -> Result<Option<T>, Failure> {
    const MIN_INTERVAL: Duration = Duration::from_millis(2);
    const MAX_INTERVAL: Duration = Duration::from_millis(50);

    let start = Instant::now();
    loop {
        let found = check()?;
        if found.is_some() || timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
            return Ok(found);
        }
        std::thread::sleep((start.elapsed() / 4).clamp(MIN_INTERVAL, MAX_INTERVAL));
    }
}
