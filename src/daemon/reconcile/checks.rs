//! Refuses a wanted state that the link could not run with, before anything is changed.

use super::wanted::Trigger;
use super::{Reconciler, host_limits};
use crate::config::{FabricChoice, Saved, Settings, credentials};
use crate::daemon::discovery_sockets::DiscoverySockets;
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
        match trigger {
            // A starting daemon has already tried these settings by starting its rails.
            Trigger::Start(_) => return Ok(()),
            Trigger::Set { .. } | Trigger::Reload => {
                self.check_needs_no_restart(wanted, trigger)?;
            }
            Trigger::Restart => self.check_rails_can_start(&wanted.settings)?,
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

    /// Tries what the next daemon will open, so that a restart fails while this daemon still runs. An
    /// error that the link may have already, such as a missing adapter, does not prevent a restart.
    fn check_rails_can_start(&self, wanted: &Settings) -> Result<(), Failure> {
        let underlay = host_limits::read_underlay(wanted, self.interface.index_in_underlay())?;
        let ports: Vec<_> = underlay.all_ports().cloned().collect();
        // This daemon occupies its own port number. With 0, the kernel chooses a free one.
        let is_new_port = wanted.port != self.settings().port;
        let number = if is_new_port { wanted.port } else { 0 };
        let plan = wanted.trial_plan(host_limits::max_buffer_bytes());

        let mut missing_devices = Vec::new();
        for port in &ports {
            for &kind in wanted.fabric.kinds() {
                match AnyFabric::open(kind, (port.address.addr(), number).into(), &plan) {
                    Err(error) if error.is_caused_by_settings() => {
                        return Err(Failure::mistake(error));
                    }
                    Err(error) if error.is_caused_by_port() => return Err(Failure::refused(error)),
                    Err(error) if error.is_missing_resource() => missing_devices.push(error),
                    _ => {}
                }
            }
        }
        let gives_up_tcp =
            wanted.fabric == FabricChoice::Verbs && self.settings().fabric != FabricChoice::Verbs;
        if gives_up_tcp
            && missing_devices.len() == ports.len()
            && let Some(error) = missing_devices.first()
        {
            return Err(Failure::refused(error));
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
