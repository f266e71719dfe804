//! The ports of the underlay: which devices have a link's `local` addresses, and what state they
//! are in.
//!
//! All of this is read over netlink. Binding a socket would not do: that can succeed for an address
//! that the host does not have, and it says nothing about carrier.

mod host_address;
mod local;
mod watcher;

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::route::{RouteHeader, RouteMessage, RouteProtocol, RouteType};

use super::routes::{KernelRoute, dump_routes};
use super::{Address, LinkInfo, Netlink};

pub use host_address::HostAddress;
pub use local::Local;
pub use watcher::UnderlayWatcher;

/// The kernel stacks at most this many devices on each other.
const MAX_STACK_DEPTH: usize = 8;

/// A device of the underlay that has one of the link's `local` addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The address, with its prefix length.
    pub address: IpNet,
    /// Its interface index.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// Its MTU.
    pub mtu: u32,
    /// The speed in Mbit/s, if the driver reports one.
    pub speed: Option<u32>,
    /// Whether it is administratively up.
    pub is_up: bool,
    /// Whether it is up and has carrier.
    pub has_carrier: bool,
    /// The bond, if the port is a bond, or is a VLAN, macvlan or ipvlan on a bond.
    pub bond: Option<Bond>,
}

impl Port {
    fn read(netlink: &Netlink, index: u32, address: IpNet) -> io::Result<Option<Self>> {
        let Some(link) = netlink.link(index)? else { return Ok(None) };
        let (is_up, has_carrier) = (link.is_up(), link.has_carrier());
        let bond = bond_under(netlink, link.clone())?;
        // A port without carrier is not asked for its speed, because that would delay the report
        // that it has failed.
        let speed = has_carrier.then(|| netlink.speed(&link.name)).flatten();
        let LinkInfo { name, mtu, .. } = link;
        Ok(Some(Self { address, index, name, mtu, speed, is_up, has_carrier, bond }))
    }
}

/// A bond in the underlay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bond {
    /// Its interface index.
    pub index: u32,
    /// The index of the active port, unless the bond uses several ports or none.
    pub active_port: Option<u32>,
}

fn bond_under(netlink: &Netlink, mut link: LinkInfo) -> io::Result<Option<Bond>> {
    for _ in 0..MAX_STACK_DEPTH {
        if link.is_bond {
            return Ok(Some(Bond { index: link.index, active_port: link.active_port }));
        }
        let Some(index) = link.lower else { break };
        let Some(lower) = netlink.link(index)? else { break };
        link = lower;
    }
    Ok(None)
}

/// The port that has the address `local`, or `None` if there is none or the address is not usable
/// yet. If several devices have the address, one with carrier is preferred.
pub fn port_of(netlink: &Netlink, local: IpAddr) -> io::Result<Option<Port>> {
    let local = Local::Address(local);
    Ok(Underlay::read(netlink, std::slice::from_ref(&local), None)?.ports(&local).first().cloned())
}

/// An address of this host that has not passed IPv6's duplicate address detection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unusable {
    /// The detection has not finished.
    Tentative(IpAddr),
    /// Another host has the address.
    Duplicate(IpAddr),
}

/// The ports that each of a link's `local` and `standby` values selects.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Underlay {
    ports: BTreeMap<Local, Vec<Port>>,
    /// For each value that selects no port, an address that it would select if the address were
    /// usable.
    unusable: BTreeMap<Local, Unusable>,
    /// The indexes of all devices that were examined, including those that were not selected.
    devices: Vec<u32>,
}

impl Underlay {
    /// Finds the ports for these values. Only an explicit address can select the link's
    /// `own_device`.
    pub fn read(netlink: &Netlink, locals: &[Local], own_device: Option<u32>) -> io::Result<Self> {
        let (addresses, mut underlay) = (netlink.addresses()?, Self::default());
        let is_ipv6 = locals.iter().find_map(Local::is_ipv6).unwrap_or(false);
        for local in locals {
            let mut ports = Vec::new();
            let matching = matching(netlink, local, &addresses, is_ipv6)?;
            for Address { index, net, .. } in selected_addresses(netlink, local, &matching)? {
                if local.address().is_some() || Some(index) != own_device {
                    ports.extend(Port::read(netlink, index, net)?);
                }
            }
            if let Some(address) = matching.iter().find(|it| ports.is_empty() && !it.is_usable) {
                let kind =
                    if address.is_duplicate { Unusable::Duplicate } else { Unusable::Tentative };
                underlay.unusable.insert(local.clone(), kind(address.net.addr()));
            }
            for port in &ports {
                underlay.devices.push(port.index);
                underlay.devices.extend(port.bond.map(|bond| bond.index));
            }
            // Of several devices with the same address, one with carrier is chosen.
            ports.sort_by_key(|port| (port.address.addr(), !port.has_carrier, port.index));
            ports.dedup_by_key(|port| port.address.addr());
            underlay.ports.insert(local.clone(), ports);
        }
        Ok(underlay)
    }

    /// The ports that one value selects, sorted by address.
    pub fn ports(&self, local: &Local) -> &[Port] {
        self.ports.get(local).map_or(&[], Vec::as_slice)
    }

    /// Why a value selects no port, although it matches an address of this host.
    pub fn unusable(&self, local: &Local) -> Option<Unusable> {
        self.unusable.get(local).copied()
    }

    /// The ports of all values.
    pub fn all_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.values().flatten()
    }

    /// Whether this value was among those given to [`Self::read`].
    pub fn covers(&self, local: &Local) -> bool {
        self.ports.contains_key(local)
    }

    /// Whether any value selects no port.
    pub fn lacks_any(&self) -> bool {
        self.ports.values().any(Vec::is_empty)
    }

    /// Whether a change to the device with this index can change the ports.
    fn depends_on(&self, index: u32) -> bool {
        self.devices.contains(&index)
    }

    /// Removes the ports whose address has been deleted. Returns false if there are none.
    fn remove(&mut self, deleted: &[Address]) -> bool {
        let before = self.all_ports().count();
        for ports in self.ports.values_mut() {
            ports.retain(|port| {
                deleted
                    .iter()
                    .all(|it| (it.index, it.net.addr()) != (port.index, port.address.addr()))
            });
        }
        self.all_ports().count() != before
    }
}

/// The addresses that match a value, whether or not they are usable.
fn matching(
    netlink: &Netlink,
    local: &Local,
    addresses: &[Address],
    is_ipv6: bool,
) -> io::Result<Vec<Address>> {
    let device = if let Local::Device(name) = local { netlink.index(name)? } else { None };
    let is_meant = |it: &&Address| {
        let is_on_device = Some(it.index) == device && it.net.addr().is_ipv6() == is_ipv6;
        (is_on_device || local.covers(it.net.addr()))
            && (local.address().is_some() || it.can_be_chosen())
    };
    Ok(addresses.iter().filter(is_meant).copied().collect())
}

/// The usable addresses among `matching` that the value selects, each with its device.
fn selected_addresses(
    netlink: &Netlink,
    local: &Local,
    matching: &[Address],
) -> io::Result<Vec<Address>> {
    let Some(address) = local.address() else {
        return Ok(local::primary_addresses(matching.iter()));
    };
    let mut selected: Vec<_> = matching.iter().filter(|it| it.is_usable).copied().collect();
    if selected.is_empty() {
        for index in devices_with_local_route(netlink, address)? {
            selected.push(Address { index, net: address.into(), ..Address::default() });
        }
    }
    Ok(selected)
}

/// The devices that have a local route that covers `local`. For example, 127.0.0.2 is local because
/// of the route to 127.0.0.0/8.
fn devices_with_local_route(netlink: &Netlink, local: IpAddr) -> io::Result<Vec<u32>> {
    const LOCAL_TABLE: u8 = 255;
    let mut filter = RouteMessage::default();
    filter.header =
        RouteHeader { table: LOCAL_TABLE, kind: RouteType::Local, ..RouteHeader::default() };
    let mut indexes = Vec::new();
    dump_routes(netlink, &filter, |KernelRoute { prefix, protocol, hops, .. }| {
        // When an address is deleted, its own local route still exists for a moment after the
        // notification. So such routes do not count.
        let is_of_an_address =
            protocol == RouteProtocol::Kernel && prefix.prefix_len() == prefix.max_prefix_len();
        if prefix.contains(&local) && !is_of_an_address {
            indexes.extend(hops.iter().map(|hop| hop.device));
        }
    })?;
    Ok(indexes)
}
