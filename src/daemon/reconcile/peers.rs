//! The `peer` setting: `peer add`, `peer del`, and keeping the control thread's list up to date.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::Reconciler;
use super::neighbours::{ENTRIES_PER_UPDATE, log_refused, own_endpoint_failure};
use crate::config::{Changes, Endpoint, EndpointLocation};
use crate::control::Lladdr;
use crate::daemon::thread_messages::{LinkUpdate, Refused, UpdateSender};
use crate::util::error::Failure;

impl Reconciler {
    pub(super) fn add_peer(&mut self, endpoint: &Endpoint) -> Result<(), Failure> {
        let (saved, mut new) = (self.store.saved(), self.settings().clone());
        if self.directory().locate(&endpoint.clone().into(), &new) == EndpointLocation::Here {
            return Err(own_endpoint_failure(endpoint));
        }
        if let Some(address) = endpoint.address() {
            saved.check_underlay(&new, address).map_err(Failure::mistake)?;
        }
        new.change("peer", &endpoint.to_string())?;
        // Applying no further changes checks the settings as a whole.
        self.store.set(new.changed(&Changes::new())?, saved.taken.clone())?;
        self.send_settings();
        Ok(())
    }

    /// Removes the peer from the `peer` setting, and has the control thread forget it. The peer may
    /// be given by another name or address than the one in the setting.
    pub(super) fn delete_peer(&mut self, endpoint: &Endpoint) -> Result<(), Failure> {
        let (old, mut new) = (self.settings(), self.settings().clone());
        let sockets = self.directory().sockets(endpoint, old);
        new.peer.retain(|peer| {
            peer.clone().or_port(old.port) != endpoint.clone().or_port(old.port)
                && !self.directory().sockets(peer, old).iter().any(|it| sockets.contains(it))
        });
        let was_listed = new.peer != old.peer;
        self.store.set(new, self.store.saved().taken.clone())?;
        self.send_settings();

        let forget = |&socket| self.control.update_link(LinkUpdate::ForgetPeer(socket));
        match sockets.first().map(forget) {
            _ if was_listed => Ok(()),
            Some(refused) => refused.values().next().map_or(Ok(()), |it| Err(Failure::refused(it))),
            None => Err(Failure::refused(format!(
                "no `peer` is listed as {endpoint}; give the address that `ibtun peer show` prints"
            ))),
        }
    }
}

/// Peers, each under its first endpoint.
type PeersByEndpoint = BTreeMap<SocketAddr, Lladdr>;

/// The peers from the `peer` setting that the control thread has accepted.
#[derive(Default)]
pub(super) struct ListedPeers(PeersByEndpoint);

impl ListedPeers {
    pub(super) fn remove_unwanted(&mut self, wanted: &PeersByEndpoint, control: &UpdateSender) {
        let removed = self.0.extract_if(.., |first, _| !wanted.contains_key(first));
        let removed: Vec<_> = removed.map(|(_, peer)| peer).collect();
        for batch in removed.chunks(ENTRIES_PER_UPDATE) {
            control.update_link(LinkUpdate::UnlistPeers(batch.into()));
        }
    }

    /// Adds the wanted peers that are not listed, or are listed with other endpoints.
    pub(super) fn add_missing(&mut self, wanted: &PeersByEndpoint, control: &UpdateSender) {
        let missing = wanted.values().filter(|&peer| self.0.get(&peer.first) != Some(peer));
        let missing: Vec<_> = missing.cloned().collect();
        let mut refused = Refused::new();
        for batch in missing.chunks(ENTRIES_PER_UPDATE) {
            refused.extend(control.update_link(LinkUpdate::ListPeers(batch.into())));
        }
        log_refused(&refused, "peers");
        for peer in missing {
            if !refused.contains_key(&peer.first.ip()) {
                self.0.insert(peer.first, peer);
            }
        }
    }
}
