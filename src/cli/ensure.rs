//! `link ensure`: makes a link match a command or a config file, whether or not the link exists.

use super::target::Target;
use crate::api::{LinkStatus, Request};
use crate::cli::commands::link;
use crate::config::{Changes, Saved, Setting, Settings, store};
use crate::daemon::Launch;
use crate::netdev::Namespace;
use crate::util::error::Failure;

/// Adds the link or changes it, and sets it up or down if `up` says so. Returns whether anything
/// has changed.
pub(super) fn run(launch: &Launch, up: Option<bool>) -> Result<bool, Failure> {
    let file = launch.config.as_deref().map(link::read_config).transpose()?;
    let netns = launch.netns.as_deref().or(file.as_ref().and_then(|file| file.netns.as_deref()));
    let Some(target) = find_running(&launch.name, netns)? else {
        return link::add(launch, up == Some(true)).map(|()| true);
    };
    let has_changed = apply(&target, file.as_ref(), &launch.changes)?;
    let up = up.filter(|&up| up != target.info().is_up());
    if up.is_some() {
        target.ask_or_fail::<()>(&Request::SetLink { changes: Changes::new(), up })?;
    }
    Ok(has_changed || up.is_some())
}

/// Applies the config file to a running link, or the changes if there is no file. The daemon is
/// restarted only for a setting that cannot change while it runs. Returns whether anything has changed.
fn apply(target: &Target, file: Option<&Saved>, changes: &Changes) -> Result<bool, Failure> {
    let old = store::load(target.files())?;
    let mut wanted = match file {
        Some(file) => file.clone().keeping(&old.protection()),
        None => Saved { settings: old.settings.with(changes)?, ..old.clone() },
    };
    old.settings.check_same_device(&wanted.settings)?;
    wanted.settings.fit_to(target.info())?;
    wanted.settings.queues = wanted.settings.queues.or(old.settings.queues);
    let path = file.and_then(|file| file.config.clone());

    if old.settings.needs_restart(&wanted.settings).is_some() {
        let request = match path {
            Some(file) => Request::RestartFrom { file },
            None => Request::Restart { changes: changes.clone() },
        };
        return link::restart(target, &request).map(|()| true);
    }
    let key_changes =
        || target.ask_or_fail::<LinkStatus>(&Request::ShowLink).map(|it| it.key_changes);
    let old_key_changes = key_changes()?;
    let is_same_file = (&old.config, &old.waivers) == (&wanted.config, &wanted.waivers);
    if is_same_file && old.first_difference(&wanted).is_none() {
        // The settings are the same, but a file that they name, such as the key file, may have new
        // contents. Setting its path again makes the daemon read it.
        let given =
            file.map(|file| &file.settings).map_or_else(|| changes.clone(), Settings::words);
        let is_file = |name: &str| Setting::named(name).is_some_and(Setting::is_file);
        let changes: Changes = given.into_iter().filter(|(name, _)| is_file(name)).collect();
        if !changes.is_empty() {
            target.ask_or_fail::<()>(&Request::SetLink { changes, up: None })?;
        }
        link::warn_if_file_lacks_protection(&old);
    } else if path.is_some() {
        link::change_from_files(target, &Request::Reload { file: path })?;
    } else {
        link::change(target, &Request::SetLink { changes: changes.clone(), up: None })?;
    }
    // The daemon may adjust a request, so only the new saved state shows whether anything has changed.
    let new = store::load(target.files())?;
    Ok(old.first_difference(&new).is_some()
        || old.config != new.config
        || key_changes()? != old_key_changes)
}

/// Finds the link if it has a daemon. If some other device has the name, `link add` will report that.
fn find_running(name: &str, netns: Option<&str>) -> Result<Option<Target>, Failure> {
    let namespace = netns.map_or_else(Namespace::current, Namespace::open);
    let found = namespace.and_then(|it| it.within(|| Ok(Target::named(name).ok())));
    let Some(target) = found.map_err(Failure::namespace(netns.unwrap_or(".")))? else {
        return Ok(None);
    };
    let has_daemon = target.client().pid()?.is_some();
    Ok(has_daemon.then_some(target))
}
