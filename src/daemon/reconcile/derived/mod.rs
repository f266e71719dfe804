//! Derived addresses: one in each `subnet`, and in Ethernet mode the MAC address.
//!
//! `selection.rs` chooses the addresses, and `duplicate_check.rs` finds out whether they are free.
//! This file assigns them to the device, and saves them for the next daemon.

mod duplicate_check;
pub(super) mod selection;

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use duplicate_check::{DuplicateCheck, ROUND};
use ipnet::IpNet;

use super::interface::Required;
use super::wanted::Trigger;
use super::{Reconciler, Resolved};
use crate::api::MissingState;
use crate::config::Saved;
use crate::netdev::IpConfigItem;
use crate::util::error::Failure;

/// The most rounds of a duplicate check that a command waits for.
const MAX_ROUNDS: usize = 10;

impl Reconciler {
    /// Adds to a wanted state the addresses that the link derives from it.
    pub(super) fn derive_addresses(&mut self, wanted: &mut Saved, trigger: Trigger) {
        // A starting link cannot run a duplicate check yet. Its state already has the addresses
        // that need none, and the configurator derives the others later.
        if matches!(trigger, Trigger::Start(_)) {
            return;
        }
        wanted.inherit(self.saved());
        wanted.taken = self.select_and_check_addresses(Some(wanted));
        wanted.taken_at = self.resolved.selector.ownership_times(&wanted.taken);
    }

    /// Selects the addresses for the wanted state, or else for the present state. It waits for the
    /// duplicate check of each new address, because a device that has no address for even a moment
    /// loses its routes.
    fn select_and_check_addresses(&mut self, wanted: Option<&Saved>) -> Vec<IpNet> {
        let Self {
            resolved: Resolved { selector, directory, .. }, store, interface, control, ..
        } = self;
        let state = wanted.unwrap_or(store.saved());
        // The first selection starts the checks, and the second uses their results.
        selector.select(directory, state, Instant::now());
        // The control thread still has the present settings, so those decide whether it can ask.
        if DuplicateCheck::is_possible(&store.saved().settings) {
            for _ in 0..MAX_ROUNDS {
                selector.advance_checks(interface, control, state.settings.mode, Instant::now());
                if !selector.is_checking() {
                    break;
                }
                std::thread::sleep(ROUND);
            }
        }
        selector.select(directory, state, Instant::now())
    }

    /// Brings the derived addresses up to date before a command is answered. It waits for checks.
    pub(super) fn await_derived_addresses(&mut self) {
        if self.settings().subnet.is_empty() {
            return;
        }
        let addresses = self.select_and_check_addresses(None);
        if let Err(failure) = self.assign_derived_addresses(addresses) {
            tracing::warn!("{failure}");
        }
    }

    /// Derives the addresses that are missing or out of date, without waiting for checks. The
    /// control thread is told of any change.
    pub(crate) fn update_derived_addresses(&mut self) {
        let Self {
            resolved: Resolved { selector, directory, .. }, store, interface, control, ..
        } = self;
        let (saved, now) = (store.saved(), Instant::now());
        selector.choose_mac_source(directory, &saved.settings, now);
        if let Err(failure) = interface.set_mac(&saved.settings, directory) {
            tracing::warn!("{failure}");
        }
        selector.advance_checks(interface, control, saved.settings.mode, now);
        let addresses = selector.select(directory, saved, now);
        if let Err(failure) = self.assign_derived_addresses(addresses) {
            tracing::warn!("{failure}");
        }
        if *self.resolved.selector.status() != self.sent_derived {
            self.send_settings();
        }
    }

    /// When [`Self::update_derived_addresses`] must be called, even if nothing else happens.
    pub(crate) fn derived_addresses_deadline(&self) -> Option<Instant> {
        self.resolved.selector.deadline()
    }

    /// Gives up an address that a member took before this link did.
    pub(crate) fn give_up_address(&mut self, address: IpAddr, member: SocketAddr) {
        let saved = self.store.saved();
        if saved.taken.iter().any(|net| net.addr() == address) {
            self.resolved.selector.mark_duplicate(address, member, saved.settings.mode);
            self.update_derived_addresses();
        }
    }

    /// Makes these the device's derived addresses, and saves them. An address that the kernel
    /// refuses is reported as missing.
    fn assign_derived_addresses(&mut self, addresses: Vec<IpNet>) -> Result<(), Failure> {
        let Self { resolved: Resolved { selector, directory, .. }, store, interface, .. } = self;
        let saved = store.saved();
        let mut taken = Vec::new();
        for net in addresses {
            if !saved.taken.contains(&net)
                && saved.settings.can_have(net)
                && let Err(failure) = interface.add(&[IpConfigItem::Address(net)], Required::New)
            {
                selector.report_missing(net.trunc(), MissingState::Unavailable, failure.message);
            } else {
                taken.push(net);
            }
        }
        if taken != saved.taken {
            let items = saved.items_with(&saved.settings, &taken);
            interface.add(&items, Required::Nothing)?;
            interface.prune(&items);
        }
        selector.record(saved, &taken);
        let (taken_at, mac_source) = (selector.status().taken_at.clone(), directory.mac_source());
        if taken != saved.taken || taken_at != saved.taken_at || mac_source != saved.mac_source {
            store.replace(Saved { taken, taken_at, mac_source, ..saved.clone() })?;
        }
        Ok(())
    }
}
