//! Following what happens in the kernel: to the device, its routes and namespace, and the underlay.

use std::time::{Duration, Instant};

use super::run::{Daemon, End, PATROL};
use crate::fabric::HostFabric;
use crate::netdev::DeviceNews;

/// How often a namespace's name is looked for.
const QUIET_PATROL: Duration = Duration::from_secs(2);

impl<F: HostFabric> Daemon<F> {
    pub(super) fn follow_kernel(&mut self, now: Instant) -> Result<(), End> {
        if let Some(routes) = self.routes.try_iter().last() {
            self.link.set_routes(routes, now);
        }
        while let Ok(port) = self.underlay.try_recv() {
            if port.as_ref().map(|it| it.index) != self.port.as_ref().map(|it| it.index) {
                self.engine.rail_mut().stop();
                self.beacon = None;
                self.next_patrol = now;
            }
            self.port = port;
        }
        self.follow_device(now)?;
        if self.next_patrol <= now { self.patrol(now) } else { Ok(()) }
    }

    fn follow_device(&mut self, now: Instant) -> Result<(), End> {
        let news = self.interface.monitor.news(self.interface.files.index);
        if news == DeviceNews::None {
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
        if news == DeviceNews::WasDown || resized || was_up != self.interface.info.is_up() {
            outcome = outcome.and(self.interface.restore(&self.saved));
        }
        outcome.unwrap_or_else(|failure| tracing::warn!("{failure}"));
        Ok(())
    }

    /// When something must be looked at that no descriptor tells of.
    pub(super) fn next_patrol(&self) -> Option<Instant> {
        let patrols = !self.engine.rail().is_running() || self.interface.namespace.is_anchored();
        patrols.then_some(self.next_patrol)
    }

    fn patrol(&mut self, now: Instant) -> Result<(), End> {
        let is_waiting = !self.engine.rail().is_running();
        self.next_patrol = now + if is_waiting { PATROL } else { QUIET_PATROL };
        if self.interface.namespace.is_abandoned() {
            return Err(End::Deleted("namespace"));
        }
        if self.absence.is_some() || !self.engine.rail().is_running() {
            self.absence = self.prepare_rail().err().map(|error| error.to_string());
            self.spread_settings(now);
        }
        Ok(())
    }
}
