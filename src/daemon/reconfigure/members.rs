//! The changes that concern who is in the link: a neighbour, a peer, or what a name stands for.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Configured, neighbour_failure};
use crate::config::store::Amendment;
use crate::config::{Changes, Directory, Endpoint, HostName, Place, Saved, check_row};
use crate::control::{Lladdr, MAX_NEIGHBOURS, NeighbourError};
use crate::daemon::listing::{self, tell_neighbours};
use crate::daemon::messages::{Loaded, Update};
use crate::daemon::neighbour_order::NeighbourOrder;
use crate::netdev::Netlink;
use crate::util::failure::Failure;

impl Configured {
    pub(super) fn add_neighbour(
        &mut self,
        address: IpAddr,
        to: Lladdr<Endpoint>,
        replace: bool,
    ) -> Result<(), Failure> {
        let saved = self.store.saved();
        let old = saved.neighbours.get(&address).map(|old| self.found(old));
        if old.is_some() && !replace {
            let name = &self.interface.info().name;
            return Err(Failure::refused(format!(
                "{name} has the neighbour {address} already; use `neigh replace`"
            )));
        }
        saved.check_for_mix_up(&saved.settings, address, &to).map_err(Failure::mistake)?;
        check_row(&saved.settings, address, &to).map_err(Failure::mistake)?;
        if saved.neighbours.len() >= MAX_NEIGHBOURS && old.is_none() {
            return Err(neighbour_failure(&NeighbourError::Full(MAX_NEIGHBOURS, "neighbours")));
        }
        let is_in_subnet = saved.settings.subnet.iter().any(|subnet| subnet.contains(&address));
        if let (Place::Here, false) = (self.directory.place(&to, &saved.settings), is_in_subnet) {
            return Err(own_endpoint(&to.first));
        }
        // Only the control thread knows whether there is room beside the learnt ones.
        let refused = tell_neighbours(&self.control, [(address, self.found(&to))]);
        if let Some(error) = refused.values().next() {
            return Err(neighbour_failure(error));
        }
        self.store.amend(Amendment::Neighbour(address, Some(to))).inspect_err(|_| {
            tell_neighbours(&self.control, [(address, old.flatten())]);
        })?;
        self.retake_addresses();
        Ok(())
    }

    /// The other link that these endpoints stand for, if they do.
    fn found(&self, lladdr: &Lladdr<Endpoint>) -> Option<Lladdr> {
        self.directory.place(lladdr, self.settings()).other()
    }

    pub(super) fn delete_neighbour(
        &mut self,
        address: IpAddr,
        is_known: bool,
    ) -> Result<(), Failure> {
        if self.store.saved().neighbours.contains_key(&address) {
            self.store.amend(Amendment::Neighbour(address, None))?;
        } else if !is_known {
            return Err(Failure::no_neighbour(&self.interface.info().name, address));
        }
        tell_neighbours(&self.control, [(address, None)]);
        self.retake_addresses();
        Ok(())
    }

    pub(super) fn add_peer(&mut self, endpoint: &Endpoint) -> Result<(), Failure> {
        let (saved, mut new) = (self.store.saved(), self.settings().clone());
        if self.directory.place(&endpoint.clone().into(), &new) == Place::Here {
            return Err(own_endpoint(endpoint));
        }
        let inside = endpoint.address().and_then(|it| saved.check_underlay(&new, it).err());
        inside.map_or(Ok(()), |why| Err(Failure::mistake(why)))?;
        new.change("peer", &endpoint.to_string())?;
        self.store.set(new.changed(&Changes::new())?, saved.taken.clone())?;
        self.take_settings(&Loaded::default(), None);
        Ok(())
    }

    pub(super) fn delete_peer(&mut self, endpoint: &Endpoint) -> Result<(), Failure> {
        let (old, mut new) = (self.settings(), self.settings().clone());
        let sockets = self.directory.sockets(endpoint, old);
        new.peer.retain(|peer| {
            peer.clone().or_port(old.port) != endpoint.clone().or_port(old.port)
                && !self.directory.sockets(peer, old).iter().any(|it| sockets.contains(it))
        });
        let was_listed = new.peer != old.peer;
        self.store.set(new, self.store.saved().taken.clone())?;
        self.take_settings(&Loaded::default(), None);
        let refused = sockets.first().map(|&first| self.control.call(Update::ForgetPeer(first)));
        match refused.as_deref() {
            _ if was_listed => Ok(()),
            Some([]) => Ok(()),
            Some([(_, error), ..]) => Err(Failure::refused(error)),
            None => Err(Failure::refused(format!(
                "no peer was given as {endpoint}; give its address, from `ibtun peer show`"
            ))),
        }
    }

    /// Follows the results of some lookups, and saves them for a daemon that comes after a crash.
    pub(in crate::daemon) fn follow_lookups(
        &mut self,
        mut results: Vec<(HostName, Result<Vec<IpAddr>, String>)>,
    ) {
        let networks = self.networks();
        results.retain(|(name, found)| {
            !found.as_ref().is_ok_and(|found| self.directory.knows(name, found, &networks))
        });
        if results.is_empty() {
            return;
        }
        self.change_directory(|directory| {
            for (name, found) in results {
                directory.set_name(name, found, &networks);
            }
        });
        let (saved, found) = (self.store.saved(), self.directory.found());
        if found != saved.found
            && let Err(failure) = self.store.replace(Saved { found, ..saved.clone() })
        {
            tracing::warn!("{failure}");
        }
    }

    /// The link's own networks, including those that were added with `ip`. There are none if its device
    /// is in another namespace, where the underlay's addresses may be used again.
    fn networks(&self) -> Vec<IpNet> {
        let Some(device) = self.interface.index_in_underlay() else { return Vec::new() };
        let addresses = Netlink::open().and_then(|netlink| netlink.addresses()).unwrap_or_default();
        let added = addresses.iter().filter(|it| it.index == device).map(|it| it.net);
        self.settings().networks().chain(added).collect()
    }

    /// Follows what has been found out about names or about this host.
    pub(in crate::daemon) fn change_directory(&mut self, change: impl FnOnce(&mut Directory)) {
        let old = self.directory.clone();
        change(&mut self.directory);
        if self.directory == old {
            return;
        }
        let saved = self.store.saved();
        let (old, new) = (old.neighbours(saved), self.directory.neighbours(saved));
        let NeighbourOrder { before_settings, after_settings } =
            NeighbourOrder::new(&old, &new, false);
        let changes = before_settings.into_iter().chain(after_settings);
        listing::warn(&tell_neighbours(&self.control, changes), "neighbours");
        self.follow_addresses();
        self.take_settings(&Loaded::default(), None);
    }
}

fn own_endpoint(endpoint: &Endpoint) -> Failure {
    Failure::mistake(format!(
        "{endpoint} is this link's own endpoint; give the peer's `local` address and port"
    ))
}
