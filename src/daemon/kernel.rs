//! Following what happens in the kernel: to the device, its routes and namespace, and the underlay.

use std::time::{Duration, Instant};

use super::beacon::Beacon;
use super::run::{Daemon, End, PATROL};
use crate::fabric::{HostFabric, OpenError, check_local};

/// How often a namespace's name is looked for.
const QUIET_PATROL: Duration = Duration::from_secs(2);

impl<F: HostFabric> Daemon<F> {
    pub(super) fn follow_kernel(&mut self, now: Instant) -> Result<(), End> {
        if let Some(routes) = self.routes.try_iter().last() {
            self.link.set_routes(routes, now);
        }
        let underlay = self.underlay.deleted(self.saved.settings.local);
        // An RDMA listener stays with the device that had the address, wherever that comes back,
        // and so does a place in a multicast group.
        if underlay.it {
            self.engine.rail_mut().stop();
            self.has_address = false;
        }
        if underlay.it || underlay.gap {
            self.beacon = None;
        }
        if underlay.anything {
            // The kernel announces a change of address before it takes effect.
            self.address_checks = 2;
            self.next_patrol = self.next_patrol.min(now + PATROL);
        }
        self.follow_device(now)?;
        if self.next_patrol <= now { self.patrol(now) } else { Ok(()) }
    }

    fn follow_device(&mut self, now: Instant) -> Result<(), End> {
        let heard = self.interface.monitor.went_down(self.interface.files.index);
        if !heard.anything {
            return Ok(());
        }
        let was_up = self.interface.info.is_up();
        if !self.interface.refresh() {
            return Err(End::Deleted("device"));
        }
        let mut outcome = Ok(());
        let resized = self.saved.settings.mtu != self.interface.info.mtu;
        if resized {
            self.saved.settings.mtu = self.interface.info.mtu;
            self.spread_settings(now);
            outcome = self.interface.files.save(&self.saved);
        }
        if heard.it || heard.gap || resized || was_up != self.interface.info.is_up() {
            outcome = outcome.and(self.interface.restore(&self.saved));
        }
        outcome.unwrap_or_else(|failure| tracing::warn!("{failure}"));
        Ok(())
    }

    /// When something must be looked at that no descriptor tells of.
    pub(super) fn next_patrol(&self) -> Option<Instant> {
        let patrols = !self.engine.rail().is_running()
            || self.address_checks > 0
            || self.interface.namespace.is_anchored();
        patrols.then_some(self.next_patrol)
    }

    fn patrol(&mut self, now: Instant) -> Result<(), End> {
        let is_waiting = !self.engine.rail().is_running() || self.address_checks > 1;
        self.next_patrol = now + if is_waiting { PATROL } else { QUIET_PATROL };
        if self.interface.namespace.is_abandoned() {
            return Err(End::Deleted("namespace"));
        }
        let settings = &self.saved.settings;
        if self.address_checks > 0 {
            self.address_checks -= 1;
            self.has_address = !matches!(check_local(settings.local), Err(OpenError::NotLocal(_)));
            if settings.discover && self.has_address && self.beacon.is_none() {
                let opened = Beacon::open(settings.endpoint());
                self.beacon = opened
                    .inspect(Beacon::warn)
                    .inspect_err(|error| tracing::warn!("{error}"))
                    .ok();
            }
        }
        if self.absence.is_some() || !self.engine.rail().is_running() {
            self.absence = self.prepare_rail().err().map(|error| error.to_string());
            self.spread_settings(now);
        }
        Ok(())
    }
}
