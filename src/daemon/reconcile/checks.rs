//! Refuses a wanted state that the link could not run with, before anything is changed.

use super::wanted::Trigger;
use super::{Reconciler, host_limits};
use crate::config::{Saved, Settings, credentials};
use crate::rail::OpenError;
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
        match trigger {
            // A starting daemon has already tried these settings by starting its rails.
            Trigger::Start(_) => return Ok(()),
            Trigger::Set { .. } | Trigger::Reload => {
                self.check_needs_no_restart(wanted, trigger)?;
            }
            Trigger::Restart => host_limits::check_adapters(&wanted.settings)?,
        }
        self.check_new_locals(&wanted.settings)?;
        match new_credentials.or(self.resolved.credentials.as_ref().ok()) {
            Some(in_force) => credentials::check(in_force, &wanted.settings),
            None => Ok(()),
        }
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

    /// Refuses a new value of `local` or `standby` that matches no address of this host. A typing
    /// error there would otherwise remove the link's rails.
    fn check_new_locals(&self, wanted: &Settings) -> Result<(), Failure> {
        let is_new = |local: &_| !self.settings().locals().any(|old| old == *local);
        let added: Vec<_> = wanted.locals().filter(is_new).collect();
        if added.is_empty() {
            return Ok(());
        }
        let underlay = host_limits::read_underlay(wanted, self.interface.index_in_underlay())?;
        for local in added {
            if underlay.ports(local).is_empty() {
                let error = OpenError::no_usable_address(local, underlay.unusable(local));
                return Err(Failure::refused(error));
            }
        }
        // More rails need more buffers.
        host_limits::check_cpus_and_memory(wanted)
    }
}
