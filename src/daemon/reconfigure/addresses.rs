//! Gives the device the addresses that the link derives, and saves them for the next daemon.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use ipnet::IpNet;

use super::Configured;
use crate::api::MissingState;
use crate::config::{Saved, Settings};
use crate::daemon::duplicate_check::{DuplicateCheck, ROUND};
use crate::daemon::interface::Required;
use crate::daemon::messages::Loaded;
use crate::netdev::Item;
use crate::util::failure::Failure;

/// The most rounds of a duplicate check that a command waits for.
const MOST_ROUNDS: usize = 10;

impl Configured {
    /// When [`Self::follow_addresses`] is due, even if nothing happens.
    pub(in crate::daemon) fn address_deadline(&self) -> Option<Instant> {
        self.derivation.deadline()
    }

    /// The addresses that the link is to have after a change to these settings, and to a `new` state if
    /// there is one. It waits for the check of a new address, as a device that is without an address
    /// for a moment loses its routes.
    pub(super) fn addresses_after(
        &mut self,
        new: Option<&Saved>,
        settings: &Settings,
    ) -> Vec<IpNet> {
        let Self { derivation, directory, store, interface, control, .. } = self;
        let saved = new.unwrap_or(store.saved());
        // This starts the checks.
        derivation.addresses(directory, saved, settings, Instant::now());
        let can_ask = DuplicateCheck::is_possible(&store.saved().settings);
        for _ in 0..if can_ask { MOST_ROUNDS } else { 0 } {
            derivation.advance_checks(interface, control, settings.mode, Instant::now());
            if !derivation.is_checking() {
                break;
            }
            std::thread::sleep(ROUND);
        }
        derivation.addresses(directory, saved, settings, Instant::now())
    }

    /// Gives up an address that a member took before the link did.
    pub(in crate::daemon) fn concede(&mut self, address: IpAddr, member: SocketAddr) {
        let saved = self.store.saved();
        if saved.taken.iter().any(|net| net.addr() == address) {
            self.derivation.concede(address, member, saved.settings.mode);
            self.follow_addresses();
        }
    }

    /// Derives what is missing or no longer right, and tells the control thread of any change.
    pub(in crate::daemon) fn follow_addresses(&mut self) {
        let Self { derivation, directory, store, interface, control, .. } = self;
        let (saved, now) = (store.saved(), Instant::now());
        derivation.choose_mac_source(directory, &saved.settings, now);
        if let Err(failure) = interface.set_mac(&saved.settings, directory) {
            tracing::warn!("{failure}");
        }
        derivation.advance_checks(interface, control, saved.settings.mode, now);
        let taken = derivation.addresses(directory, saved, &saved.settings, now);
        if let Err(failure) = self.take_addresses(taken) {
            tracing::warn!("{failure}");
        }
        if *self.derivation.derived() != self.told {
            self.take_settings(&Loaded::default(), None);
        }
    }

    /// Gives the link the addresses that it is to have after a command, before that is answered.
    pub(super) fn retake_addresses(&mut self) {
        if self.settings().subnet.is_empty() {
            return;
        }
        let taken = self.addresses_after(None, &self.settings().clone());
        if let Err(failure) = self.take_addresses(taken) {
            tracing::warn!("{failure}");
        }
    }

    fn take_addresses(&mut self, mut taken: Vec<IpNet>) -> Result<(), Failure> {
        let Self { derivation, directory, store, interface, .. } = self;
        let saved = store.saved();
        taken.retain(|&net| {
            if saved.taken.contains(&net) || !saved.settings.can_have(net) {
                return true;
            }
            let added = interface.add(&[Item::Address(net)], Required::New);
            added
                .map_err(|it| derivation.lack(net.trunc(), MissingState::Unavailable, it.message))
                .is_ok()
        });
        if taken != saved.taken {
            let items = saved.items_with(&saved.settings, &taken);
            interface.add(&items, Required::Nothing)?;
            interface.prune(&items);
        }
        derivation.record(saved, &taken);
        let (taken_at, mac_source) = (&derivation.derived().tenures, directory.first());
        if (&taken, taken_at, mac_source) != (&saved.taken, &saved.taken_at, saved.mac_source) {
            store.replace(Saved {
                taken,
                taken_at: taken_at.clone(),
                mac_source,
                ..saved.clone()
            })?;
        }
        Ok(())
    }
}
