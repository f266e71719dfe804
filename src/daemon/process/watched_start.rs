//! The start of a daemon with `watch`, whose config file may have a mistake.
//!
//! If the link last ran from the same file, the daemon checks the file first. If the checks fail, it
//! starts from the saved state. If they pass but the start then fails, the process executes itself again
//! to start from the saved state. It passes on the file's hash, so that the next daemon does not restart
//! for the same file again.

use std::os::unix::process::CommandExt;
use std::path::Path;

use super::launch::{FAILURE_VARIABLE, Launch, LaunchMode, OWN_PROGRAM};
use super::signals;
use crate::config::store::Store;
use crate::config::{RuntimeFiles, Saved, credentials, file};
use crate::daemon::configurator::{FailedStart, config_hash};
use crate::daemon::reconcile::{checks, wanted};
use crate::netdev::LinkInfo;
use crate::util::error::Failure;

/// The link's first state. This also changes `mode` to say where that state comes from.
pub(super) fn first_state(
    launch: &Launch,
    path: &Path,
    mode: &mut LaunchMode,
    previous: Option<&Saved>,
    device: Option<&LinkInfo>,
) -> Result<Saved, Failure> {
    let from_file = || {
        let file = file::read(path)?;
        if file.netns.is_some() && file.netns != launch.netns {
            return Err(Failure::mistake(
                "with `watch`, give `netns` on the command line, so that the link can be found \
                 while its file has a mistake",
            ));
        }
        let state = wanted::at_start(launch, Some(file), previous, device)?;
        Ok(Saved { netns: launch.netns.clone(), ..state })
    };
    let absolute = std::path::absolute(path).ok();
    let Some(previous) = previous.filter(|previous| previous.config == absolute) else {
        return from_file();
    };
    let checked = from_file().and_then(|state| {
        let own_device = device.filter(|_| launch.netns.is_none()).map(|device| device.index);
        checks::no_new_warnings(previous, &state)?;
        checks::can_restart(&previous.settings, &state.settings, own_device)?;
        credentials::load_for(&state.settings, None)?;
        Ok(state)
    });
    // In a trial, the previous daemon has just passed the same checks. A failure here must therefore be
    // recorded as a failed start, or the fallback would pass them too and restart in a loop.
    if mode.is_trial() {
        return checked;
    }
    *mode = if checked.is_ok() {
        LaunchMode::Trial { up: true }
    } else {
        LaunchMode::Fallback { up: true }
    };
    checked.or_else(|_| Ok(previous.clone()))
}

/// Restores the saved state after a failed trial, which may already have overwritten it.
pub(super) fn restore_state(files: &RuntimeFiles, before_trial: Option<Saved>) {
    if let Some(state) = before_trial
        && let Ok(Some(_lock)) = files.lock()
    {
        // If this fails, the fallback fails too, and reports why.
        let _ = Store::new(files.clone(), state, None);
    }
}

/// Returns a function that replaces this process with a daemon that uses the saved state. That
/// function returns only if it fails. Call this before the config file is read.
pub(super) fn prepare_fallback(launch: &Launch) -> impl FnOnce(&Failure, bool) -> Failure {
    let hash = launch.config.as_deref().and_then(|path| config_hash(path).ok()).unwrap_or_default();
    move |failure, up| {
        signals::prepare_exec();
        let failed = FailedStart { hash, reason: failure.message.clone() };
        let mut command = launch.command(Path::new(OWN_PROGRAM), LaunchMode::Fallback { up });
        command.env(FAILURE_VARIABLE, serde_json::json!(failed).to_string());
        Failure::cannot(format!("return to the saved settings after \"{failure}\""))(command.exec())
    }
}

/// The failure that made the previous daemon in this process fall back, if there was one.
pub(super) fn failed_start() -> Option<FailedStart> {
    serde_json::from_str(&std::env::var(FAILURE_VARIABLE).ok()?).ok()
}
