//! Permanent neighbours: `neigh add`, `neigh del`, and sending changes to the control thread.
//!
//! A command for one neighbour does not reconcile the whole link, so that its cost does not grow
//! with the table.

use std::net::IpAddr;

use super::Reconciler;
use super::neighbour_order::NeighbourOrder;
use crate::config::store::Amendment;
use crate::config::{Endpoint, EndpointLocation, check_row};
use crate::control::{Lladdr, MAX_NEIGHBOURS, NeighbourError};
use crate::daemon::thread_messages::{LinkUpdate, NeighbourChange, Refused};
use crate::util::error::Failure;

/// The most neighbours or peers in one update. This bounds a step of the control thread.
pub(super) const ENTRIES_PER_UPDATE: usize = 128;

impl Reconciler {
    pub(super) fn add_neighbour(
        &mut self,
        address: IpAddr,
        lladdr: Lladdr<Endpoint>,
        replace: bool,
    ) -> Result<(), Failure> {
        let (saved, settings) = (self.saved(), self.settings());
        let old = saved.neighbours.get(&address);
        if old.is_some() && !replace {
            let name = &self.interface.info().name;
            return Err(Failure::refused(format!(
                "{name} has the neighbour {address} already; use `neigh replace`"
            )));
        }
        saved.check_for_mix_up(settings, address, &lladdr).map_err(Failure::mistake)?;
        check_row(settings, address, &lladdr).map_err(Failure::mistake)?;
        if saved.neighbours.len() >= MAX_NEIGHBOURS && old.is_none() {
            return Err(neighbour_failure(&NeighbourError::Full(MAX_NEIGHBOURS, "neighbours")));
        }
        // Within a `subnet`, a row that names this link gives the link its address.
        let place = self.directory().locate(&lladdr, settings);
        if place == EndpointLocation::Here
            && !settings.subnet.iter().any(|net| net.contains(&address))
        {
            return Err(own_endpoint_failure(&lladdr.first));
        }
        let old = old.and_then(|old| self.directory().locate(old, settings).other());

        // The control thread goes first, as only it knows how much room the learned neighbours leave.
        let refused = self.send_neighbours(&[NeighbourChange { address, lladdr: place.other() }]);
        if let Some(error) = refused.values().next() {
            return Err(neighbour_failure(error));
        }
        if let Err(failure) = self.store.amend(Amendment::Neighbour(address, Some(lladdr))) {
            self.send_neighbours(&[NeighbourChange { address, lladdr: old }]);
            return Err(failure);
        }
        self.await_derived_addresses();
        Ok(())
    }

    pub(super) fn delete_neighbour(
        &mut self,
        address: IpAddr,
        is_known: bool,
    ) -> Result<(), Failure> {
        if self.saved().neighbours.contains_key(&address) {
            self.store.amend(Amendment::Neighbour(address, None))?;
        } else if !is_known {
            return Err(Failure::no_neighbour(&self.interface.info().name, address));
        }
        self.send_neighbours(&[NeighbourChange { address, lladdr: None }]);
        self.await_derived_addresses();
        Ok(())
    }

    /// Sends changes to the control thread, and returns the changes that it refused.
    pub(super) fn send_neighbours(&self, changes: &[NeighbourChange]) -> Refused {
        let mut refused = Refused::new();
        for batch in changes.chunks(ENTRIES_PER_UPDATE) {
            refused.extend(self.control.update_link(LinkUpdate::Neighbours(batch.into())));
        }
        refused
    }

    /// Sends the refused additions once more, because later deletions may have made room for them.
    pub(super) fn retry_neighbours(&self, order: &NeighbourOrder, refused: &Refused) {
        let retries: Vec<_> = (order.before_settings.iter().chain(&order.after_settings))
            .filter(|change| change.lladdr.is_some() && refused.contains_key(&change.address))
            .cloned()
            .collect();
        log_refused(&self.send_neighbours(&retries), "neighbours");
    }
}

/// Logs the entries that the control thread has refused. `kind` is "neighbours" or "peers".
pub(super) fn log_refused(refused: &Refused, kind: &str) {
    if let Some((address, error)) = refused.first_key_value() {
        tracing::warn!("cannot add {} {kind}, such as {address}: {error}", refused.len());
    }
}

/// Gives an error its exit status. Only a full table is not the user's mistake.
pub(crate) fn neighbour_failure(error: &NeighbourError) -> Failure {
    match error {
        NeighbourError::Full(..) => Failure::refused(error),
        _ => Failure::mistake(error),
    }
}

pub(super) fn own_endpoint_failure(endpoint: &Endpoint) -> Failure {
    Failure::mistake(format!(
        "{endpoint} is this link's own endpoint; give the peer's `local` address and port"
    ))
}
