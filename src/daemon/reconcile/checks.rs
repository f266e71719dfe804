//! Refuses a wanted state that the link could not run with, before anything is changed.

use super::wanted::Trigger;
use super::{Reconciler, host_limits};
use crate::config::{Changes, FabricChoice, Saved, Settings, credentials};
use crate::daemon::discovery_sockets::DiscoverySockets;
use crate::daemon::thread_messages::LoadedFiles;
use crate::rail::{AnyFabric, OpenError};
use crate::util::error::Failure;
use crate::util::shell_quote;
use crate::wire::Credentials;

impl Reconciler {
    pub(super) fn check(
        &self,
        wanted: &Saved,
        new_credentials: Option<&Credentials>,
        trigger: Trigger,
    ) -> Result<(), Failure> {
        let (present, own_device) = (self.settings(), self.interface.index_in_underlay());
        match trigger {
            // A starting daemon has already tried these settings by starting its rails.
            Trigger::Start(_) => return Ok(()),
            Trigger::Set { .. } | Trigger::Reload => {
                self.check_needs_no_restart(wanted, trigger)?;
                new_locals_exist(present, &wanted.settings, own_device)?;
            }
            Trigger::Restart => can_restart(present, &wanted.settings, own_device)?,
        }
        match new_credentials.or(self.resolved.credentials.as_ref().ok()) {
            Some(in_force) => credentials::check(in_force, &wanted.settings),
            None => Ok(()),
        }
    }

    /// Refuses a watched config file that causes a new warning. Otherwise this returns whether the
    /// daemon must restart to apply the file.
    pub(crate) fn check_watched(&self, config: Option<&Saved>) -> Result<bool, Failure> {
        let Some(config) = config else { return Ok(false) };
        let mut wanted = Saved { netns: self.saved().netns.clone(), ..config.clone() };
        no_new_warnings(self.saved(), &wanted)?;
        wanted.settings.fit_to(self.interface.info())?;
        wanted.settings.queues = wanted.settings.queues.or(self.settings().queues);
        Ok(self.settings().needs_restart(&wanted.settings).is_some())
    }

    /// Makes the checks of a restart with these files, and changes nothing.
    pub(crate) fn check_restart(&self, files: LoadedFiles) -> Result<(), Failure> {
        let wanted = self.wanted_by_restart(&Changes::new(), files)?;
        let credentials = self.credentials_for(&wanted.state.settings, wanted.credentials)?;
        self.check(&wanted.state, credentials.as_ref(), wanted.trigger)
    }

    /// Refuses a setting that only a new daemon can apply, and names the command that applies it.
    fn check_needs_no_restart(&self, wanted: &Saved, trigger: Trigger) -> Result<(), Failure> {
        let Some(setting) = self.settings().needs_restart(&wanted.settings) else { return Ok(()) };
        let restart =
            format!("ibtun link restart {}", shell_quote::link(&self.interface.info().name));
        let fix = if trigger == Trigger::Reload && wanted.config == self.saved().config {
            format!("run `{restart}`, which reads the config file")
        } else {
            let value = wanted.settings.words().into_iter().find(|(name, _)| name == setting);
            let value = value.map_or("none".into(), |(_, value)| value);
            format!("run `{restart} {setting} {}`", shell_quote::quoted(&value))
        };
        Err(Failure::refused(format!("`{setting}` cannot change while the link runs; {fix}")))
    }
}

/// Refuses settings with which the next daemon could not start, or would lose the link's rails.
/// `own_device` is the index of the link's device, if that is in the underlay's namespace.
pub(crate) fn can_restart(
    present: &Settings,
    wanted: &Settings,
    own_device: Option<u32>,
) -> Result<(), Failure> {
    present.check_same_device(wanted)?;
    new_locals_exist(present, wanted, own_device)?;
    let underlay = host_limits::read_underlay(wanted, own_device)?;
    let ports: Vec<_> = underlay.all_ports().cloned().collect();
    // The running daemon occupies its own port number. With 0, the kernel chooses a free one.
    let is_new_port = wanted.port != present.port;
    let number = if is_new_port { wanted.port } else { 0 };
    let plan = wanted.trial_plan(host_limits::max_buffer_bytes());

    let (mut has_rail, mut other_error) = (false, None);
    for port in &ports {
        for &kind in wanted.fabric.kinds() {
            match AnyFabric::open(kind, (port.address.addr(), number).into(), &plan) {
                Ok(_) => has_rail = true,
                Err(error) if error.is_caused_by_settings() => return Err(Failure::mistake(error)),
                Err(error) if error.is_caused_by_port() => return Err(Failure::refused(error)),
                Err(error) => other_error = Some(error),
            }
        }
    }
    // A link that is already on verbs may restart while it waits for its adapter.
    if wanted.fabric == FabricChoice::Verbs && present.fabric != FabricChoice::Verbs && !has_rail {
        return Err(match other_error {
            Some(error) => Failure::refused(error),
            None => Failure::refused(
                "`fabric verbs` cannot be tried until the link has a `local` address",
            ),
        });
    }
    if is_new_port
        && wanted.discover
        && let Err(error) = DiscoverySockets::default().open(&ports, number)
        && error.is_caused_by_port()
    {
        return Err(Failure::refused(error));
    }
    Ok(())
}

/// Refuses a new value of `local` or `standby` that matches no address of this host. A typing
/// error there would otherwise remove the link's rails.
fn new_locals_exist(
    present: &Settings,
    wanted: &Settings,
    own_device: Option<u32>,
) -> Result<(), Failure> {
    let is_new = |local: &_| !present.locals().any(|old| old == *local);
    let added: Vec<_> = wanted.locals().filter(is_new).collect();
    if added.is_empty() {
        return Ok(());
    }
    let underlay = host_limits::read_underlay(wanted, own_device)?;
    for local in added {
        if underlay.ports(local).is_empty() {
            let error = OpenError::no_usable_address(local, underlay.unusable(local));
            return Err(Failure::refused(error));
        }
    }
    // More rails need more buffers.
    host_limits::check_cpus_and_memory(wanted)
}

/// Refuses a watched file that causes a new warning. A command would print the warning and continue,
/// but a watched file is applied with nobody present to read it.
pub(crate) fn no_new_warnings(present: &Saved, wanted: &Saved) -> Result<(), Failure> {
    match wanted.warnings_since(present).first() {
        Some(warning) => Err(Failure::mistake(warning)),
        None => Ok(()),
    }
}
