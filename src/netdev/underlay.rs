//! The kernel's view of the underlay: which devices have a link's addresses, and how they stand.
//!
//! All of it is asked of the kernel. A socket can be bound to an address that the host does not have,
//! and says nothing of carrier.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::route::{RouteHeader, RouteMessage, RouteProtocol, RouteType};

use super::local::{Local, primaries};
use super::route_list::{self, KernelRoute};
use super::{Address, LinkInfo, Netlink};

/// The kernel stacks devices no higher than this.
const MOST_STACKED: usize = 8;

/// The underlay device that has an address.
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
    /// In Mbit/s, if it tells.
    pub speed: Option<u32>,
    /// Whether it is administratively up.
    pub is_up: bool,
    /// Whether it is up and has carrier.
    pub has_carrier: bool,
    /// The bond that it is, or is a VLAN, macvlan or ipvlan on.
    pub bond: Option<Bond>,
}

impl Port {
    fn read(netlink: &Netlink, index: u32, address: IpNet) -> io::Result<Option<Self>> {
        let Some(link) = netlink.link(index)? else { return Ok(None) };
        let (is_up, has_carrier) = (link.is_up(), link.has_carrier());
        let bond = bond_under(netlink, link.clone())?;
        // To ask a port that has just lost its carrier would only delay the news.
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
    /// That of the port that it uses, unless it uses several or none.
    pub active_port: Option<u32>,
}

fn bond_under(netlink: &Netlink, mut link: LinkInfo) -> io::Result<Option<Bond>> {
    for _ in 0..MOST_STACKED {
        if link.is_bond {
            return Ok(Some(Bond { index: link.index, active_port: link.active_port }));
        }
        let Some(index) = link.lower else { break };
        let Some(lower) = netlink.link(index)? else { break };
        link = lower;
    }
    Ok(None)
}

/// The device that has `local`, unless none has or the address cannot be used yet. Of several, it
/// is one with carrier.
pub fn port_of(netlink: &Netlink, local: IpAddr) -> io::Result<Option<Port>> {
    let local = Local::Address(local);
    Ok(Underlay::read(netlink, std::slice::from_ref(&local), None)?.ports(&local).first().cloned())
}

/// An address that a device has, and that IPv6's duplicate address detection has not passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unusable {
    /// The detection has not finished.
    Tentative(IpAddr),
    /// Another host has the address.
    Duplicate(IpAddr),
}

/// The ports that each of a link's `local` and `standby` values stands for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Underlay {
    ports: BTreeMap<Local, Vec<Port>>,
    /// For a value that has no port, an address that it would stand for if that were usable.
    unusable: BTreeMap<Local, Unusable>,
    /// The devices that it was read from, also those that have not been chosen.
    devices: Vec<u32>,
}

impl Underlay {
    /// Reads it. A subnet does not stand for the link's `own_device`.
    pub fn read(netlink: &Netlink, locals: &[Local], own_device: Option<u32>) -> io::Result<Self> {
        let (addresses, mut underlay) = (netlink.addresses()?, Self::default());
        let is_ipv6 = locals.iter().find_map(Local::is_ipv6).unwrap_or(false);
        for local in locals {
            let mut ports = Vec::new();
            let matching = matching(netlink, local, &addresses, is_ipv6)?;
            for (index, address) in holders(netlink, local, &matching)? {
                if local.address().is_some() || Some(index) != own_device {
                    ports.extend(Port::read(netlink, index, address)?);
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

    /// Those of one value, in the order of their addresses.
    pub fn ports(&self, local: &Local) -> &[Port] {
        self.ports.get(local).map_or(&[], Vec::as_slice)
    }

    /// Why a value has no port, if it does match an address of this host.
    pub fn unusable(&self, local: &Local) -> Option<Unusable> {
        self.unusable.get(local).copied()
    }

    /// Those of all values.
    pub fn all_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.values().flatten()
    }

    /// Whether it was read for this value.
    pub fn covers(&self, local: &Local) -> bool {
        self.ports.contains_key(local)
    }

    /// Whether some value stands for no port.
    pub fn lacks_any(&self) -> bool {
        self.ports.values().any(Vec::is_empty)
    }

    /// Whether a change of the device with this index may change it.
    pub(super) fn depends_on(&self, index: u32) -> bool {
        self.devices.contains(&index)
    }

    /// Takes out the ports whose address has been deleted. True if there are any.
    pub(super) fn remove(&mut self, deleted: &[Address]) -> bool {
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

/// The addresses that a value may stand for, whether or not they are usable.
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

/// The devices that a value stands for, each with its address.
fn holders(
    netlink: &Netlink,
    local: &Local,
    matching: &[Address],
) -> io::Result<Vec<(u32, IpNet)>> {
    let found = match local {
        Local::Address(_) => matching.iter().filter(|it| it.is_usable).copied().collect(),
        _ => primaries(matching.iter()),
    };
    match local.address() {
        Some(address) if found.is_empty() => Ok(routed_here(netlink, address)?
            .into_iter()
            .map(|index| (index, address.into()))
            .collect()),
        _ => Ok(found.iter().map(|it| (it.index, it.net)).collect()),
    }
}

/// The devices whose local route covers `local`, as that of 127.0.0.0/8 covers 127.0.0.2.
fn routed_here(netlink: &Netlink, local: IpAddr) -> io::Result<Vec<u32>> {
    const LOCAL_TABLE: u8 = 255;
    let mut filter = RouteMessage::default();
    filter.header =
        RouteHeader { table: LOCAL_TABLE, kind: RouteType::Local, ..RouteHeader::default() };
    let mut indexes = Vec::new();
    route_list::dump(netlink, &filter, |KernelRoute { prefix, protocol, hops, .. }| {
        // An address's own route outlasts the news of its deletion for a moment.
        let is_of_an_address =
            protocol == RouteProtocol::Kernel && prefix.prefix_len() == prefix.max_prefix_len();
        if prefix.contains(&local) && !is_of_an_address {
            indexes.extend(hops.iter().map(|hop| hop.device));
        }
    })?;
    Ok(indexes)
}
