//! Changing a running link, all or nothing.

use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use super::beacon::Beacon;
use super::run::Daemon;
use crate::config::{self, Saved, keys};
use crate::control::Membership;
use crate::datapath::{Order, Tuning};
use crate::fabric::HostFabric;
use crate::failure::Failure;

impl<F: HostFabric> Daemon<F> {
    /// Tells the state machine, the workers and the log of the current settings.
    pub(super) fn spread_settings(&mut self, now: Instant) {
        let settings = &self.saved.settings;
        self.log.set_level(settings.log);
        self.link.configure(settings.config(), now);
        let seeds = settings.seed.iter().map(|seed| seed.or_port(settings.port)).collect();
        let (discover, allow, keys) =
            (settings.discover, settings.allow.clone(), self.keys.clone());
        self.link.set_membership(Membership { discover, seeds, allow, keys }, now);
        let tuning = Tuning {
            offloads: self.interface.offloads,
            mtu: settings.mtu.try_into().unwrap_or(u16::MAX),
            busy_poll: Duration::from_micros(settings.busy_poll.into()),
            underlay: self.interface.namespace.is_current().then_some(settings.local),
        };
        self.engine.workers().order_all(|| Order::Configure(tuning));
    }

    /// What this file says, or else the link's own. A link that has none stays as it is.
    pub(super) fn reread(&self, file: Option<&Path>) -> Result<Saved, Failure> {
        let Some(path) = file.or(self.saved.config.as_deref()) else {
            return Ok(self.saved.clone());
        };
        let file = config::file::read(path)?;
        if file.netns.is_some() && file.netns != self.saved.netns {
            return Err(Failure::refused(
                "`netns` cannot change; delete the link and add it again",
            ));
        }
        Ok(Saved { netns: self.saved.netns.clone(), ..file })
    }

    /// Makes `new` true of the link, unless that needs a restart.
    pub(super) fn apply_live(
        &mut self,
        new: Saved,
        rekey: bool,
        now: Instant,
    ) -> Result<(), Failure> {
        if let Some(setting) = self.saved.settings.needs_restart(&new.settings) {
            let name = &self.interface.info.name;
            return Err(Failure::refused(format!(
                "`{setting}` cannot change while the link runs; use `ibtun link restart {name}`, \
                 with the new value unless it is in the config file"
            )));
        }
        self.apply(new, rekey, now)
    }

    /// Makes as much of `new` true as can be, and saves it all. `rekey` reads the key file again.
    pub(super) fn apply(&mut self, new: Saved, rekey: bool, now: Instant) -> Result<(), Failure> {
        let (old, settings) = (&self.saved, &new.settings);
        let keys = match &settings.key_file {
            Some(path) if rekey => keys::load(path)?,
            Some(_) => self.keys.clone(),
            None => Vec::new(),
        };
        let opens = settings.discover && self.beacon.is_none() && self.carrier == Some(true);
        let beacon = opens.then(|| Beacon::open(old.settings.endpoint())).transpose();
        let beacon = beacon.map_err(Failure::refused)?;
        if let Err(failure) =
            self.interface.configure(&new).and_then(|()| self.interface.files.save(&new))
        {
            if let Err(failure) = self.interface.configure(old) {
                tracing::warn!("cannot undo a change that failed: {failure}");
            }
            return Err(failure);
        }

        self.beacon =
            beacon.inspect(Beacon::warn).or(self.beacon.take()).filter(|_| settings.discover);
        let old = std::mem::replace(&mut self.saved, new).neighbours;
        self.keys = keys;
        let new = &self.saved.neighbours;
        let added = new.iter().filter(|&(address, to)| old.get(address) != Some(to));
        let added = added.map(|(&address, &endpoint)| (address, Some(endpoint)));
        // These may find room once others have gone.
        let late: Vec<_> = added
            .filter(|&(address, to)| self.link.set_neighbour(address, to, now).is_err())
            .collect();
        let gone: Vec<IpAddr> =
            old.into_keys().filter(|address| !new.contains_key(address)).collect();
        // In this order, so that a peer which stays, in whichever way, keeps its connections.
        self.spread_settings(now);
        gone.into_iter().for_each(|address| _ = self.link.set_neighbour(address, None, now));
        for (address, endpoint) in late {
            if let Err(error) = self.link.set_neighbour(address, endpoint, now) {
                tracing::warn!("cannot add the neighbour {address}: {error}");
            }
        }
        self.interface.refresh();
        Ok(())
    }
}
