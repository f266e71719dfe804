//! Follows the changes that happen outside ibtun: to the device, the underlay and the host names.

use ipnet::IpNet;

use super::Reconciler;
use super::neighbour_order::NeighbourOrder;
use super::neighbours::log_refused;
use crate::config::{HostTable, Saved};
use crate::daemon::thread_messages::LookupResult;
use crate::netdev::{DeviceEvent, Netlink, Port};

impl Reconciler {
    /// Follows what `ip link set` has done to the device. Returns false if the device is gone.
    pub(crate) fn follow_device(&mut self) -> bool {
        let event = self.interface.take_events();
        if event == DeviceEvent::None {
            return true;
        }
        let was_up = self.interface.info().is_up();
        if !self.interface.refresh() {
            return false;
        }
        if event == DeviceEvent::WasDown || was_up != self.interface.info().is_up() {
            self.send_device_state();
            self.interface.restore(self.store.saved().items());
        }
        let mtu = self.interface.info().mtu;
        if mtu == self.settings().mtu {
            self.send_device_state();
        } else {
            // An MTU that was set with `ip` becomes the link's setting.
            self.store.follow_mtu(mtu);
            self.send_settings();
            self.interface.restore(self.store.saved().items());
        }
        true
    }

    /// Follows an underlay address of the link that has appeared, disappeared or moved.
    pub(crate) fn follow_underlay(&mut self, ports: Vec<Port>, lacks_ports: bool) {
        let addresses = ports.iter().map(|port| port.address).collect();
        self.change_directory(|directory| directory.set_underlay(addresses, lacks_ports));
        // The old sockets must be closed before new ones can bind the same addresses.
        let mut remaining = self.discovery.clone();
        remaining.retain(&ports);
        self.set_discovery(remaining);
        self.ports = ports;
        self.open_missing_sockets();
    }

    /// Opens the discovery sockets on each port that lacks them.
    pub(crate) fn open_missing_sockets(&mut self) {
        if self.settings().discover {
            let mut sockets = self.discovery.clone();
            // An error stays in `sockets`. The link's status shows it, and it causes a retry.
            let _ = sockets.open(&self.ports, self.settings().port);
            self.set_discovery(sockets);
        }
    }

    /// Applies the results of name lookups, and saves them in case the daemon crashes.
    pub(crate) fn follow_lookups(&mut self, mut results: Vec<LookupResult>) {
        let networks = self.own_networks();
        results.retain(|LookupResult { name, addresses }| {
            !addresses.as_ref().is_ok_and(|found| self.directory().knows(name, found, &networks))
        });
        if results.is_empty() {
            return;
        }
        self.change_directory(|directory| {
            for result in results {
                directory.set_name(result.name, result.addresses, &networks);
            }
        });
        let (saved, found) = (self.store.saved(), self.resolved.directory.found());
        if found != saved.found
            && let Err(failure) = self.store.replace(Saved { found, ..saved.clone() })
        {
            tracing::warn!("{failure}");
        }
    }

    /// The networks inside the link, including those that were added with `ip`. If the device is in
    /// another namespace there are none, because it may then reuse the underlay's addresses.
    fn own_networks(&self) -> Vec<IpNet> {
        let Some(device) = self.interface.index_in_underlay() else { return Vec::new() };
        let addresses = Netlink::open().and_then(|netlink| netlink.addresses()).unwrap_or_default();
        let on_device = addresses.iter().filter(|it| it.index == device).map(|it| it.net);
        self.settings().networks().chain(on_device).collect()
    }

    /// Changes what is known about this host or about host names. Then it updates the neighbours,
    /// derived addresses, peers and seeds that depend on that.
    pub(crate) fn change_directory(&mut self, change: impl FnOnce(&mut HostTable)) {
        let old = self.directory().clone();
        change(&mut self.resolved.directory);
        let (new, saved) = (self.directory(), self.saved());
        if *new == old {
            return;
        }
        let order = NeighbourOrder::new(&old.neighbours(saved), &new.neighbours(saved), false);
        let changes = [order.before_settings, order.after_settings].concat();
        log_refused(&self.send_neighbours(&changes), "neighbours");
        self.update_derived_addresses();
        self.send_settings();
    }
}
