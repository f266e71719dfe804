//! `link ensure`: a `link add` that may be repeated.

use super::target::Target;
use crate::advice::{self, quoted};
use crate::api::Request;
use crate::config::{Changes, Saved, Settings, store};
use crate::daemon::Launch;
use crate::failure::Failure;
use crate::netdev::Namespace;

/// Adds the link, unless it runs as it is described. Says whether anything has changed.
pub(super) fn run(launch: &Launch, up: bool) -> Result<bool, Failure> {
    let file = launch.config.as_deref().map(super::link::read_config).transpose()?;
    let netns = launch.netns.as_deref().or(file.as_ref().and_then(|file| file.netns.as_deref()));
    let Some(target) = find_running(&launch.name, netns)? else {
        return super::link::add(launch, up).map(|()| true);
    };
    let running = store::load(target.files())?;
    let mut wanted = match &file {
        Some(file) => file.clone().keeping(&running.protection()),
        None => Saved { settings: running.settings.with(&launch.changes)?, ..running.clone() },
    };
    running.settings.check_same_device(&wanted.settings)?;
    wanted.settings.fit_to(target.info())?;
    if let Some(what) = running.first_difference(&wanted) {
        let ibtun = netns.map_or("ibtun".into(), |it| format!("ibtun -n {}", quoted(it)));
        let name = advice::link(&launch.name);
        let needs_restart = running.settings.needs_restart(&Settings {
            queues: wanted.settings.queues.or(running.settings.queues),
            ..wanted.settings.clone()
        });
        let cure = match &launch.config {
            Some(_) if needs_restart.is_some() && wanted.config == running.config => {
                format!("restart {name}")
            }
            Some(path) => format!("reload {name} config {}", quoted(&path.to_string_lossy())),
            None => format!("restart {name} {}", words(&launch.changes)),
        };
        return Err(Failure::refused(format!(
            "the link {} exists, and differs in `{what}`; `{ibtun} link {cure}` changes it",
            launch.name
        )));
    }
    let must_set_up = up && !target.info().is_up();
    if must_set_up {
        target.demand::<()>(&Request::SetLink { changes: Changes::new(), up: Some(true) })?;
    }
    Ok(must_set_up)
}

/// The link, if it has a daemon. Whatever else has the name is left for `link add` to explain.
fn find_running(name: &str, netns: Option<&str>) -> Result<Option<Target>, Failure> {
    let namespace = netns.map_or_else(Namespace::current, Namespace::open);
    let found = namespace.and_then(|it| it.within(|| Ok(Target::named(name).ok())));
    let Some(target) = found.map_err(Failure::namespace(netns.unwrap_or(".")))? else {
        return Ok(None);
    };
    let has_daemon = target.client().pid()?.is_some();
    Ok(has_daemon.then_some(target))
}

fn words(changes: &Changes) -> String {
    let pairs = changes.iter().map(|(name, value)| format!("{name} {}", quoted(value)));
    pairs.collect::<Vec<_>>().join(" ")
}
