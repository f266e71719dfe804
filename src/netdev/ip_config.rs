//! The IP configuration of a link's device: reading its addresses and static routes, and changing
//! them to match the settings.

use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::route::{RouteProtocol, RouteType};

use super::Netlink;
use super::routes::{KernelRoute, dump_routes, through_device};
use crate::packet::is_link_local;

/// An address of a device, or a static route through it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum IpConfigItem {
    /// An address, with its prefix length.
    Address(IpNet),
    /// A route to this prefix, through this gateway.
    Route(IpNet, IpAddr),
}

impl IpConfigItem {
    /// Whether the item needs IPv6 to be enabled on the device.
    pub fn needs_ipv6(self) -> bool {
        match self {
            Self::Address(address) => address.addr().is_ipv6(),
            Self::Route(_, gateway) => gateway.is_ipv6(),
        }
    }
}

impl fmt::Display for IpConfigItem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => write!(out, "address {address}"),
            Self::Route(prefix, gateway) => write!(out, "route to {prefix} via {gateway}"),
        }
    }
}

/// One change to a device's IP configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpConfigChange {
    /// Add this address or route.
    Add(IpConfigItem),
    /// Delete this address or route.
    Delete(IpConfigItem),
}

impl IpConfigChange {
    /// Makes the change. It is not an error if the change has already been made.
    pub fn apply(self, netlink: &Netlink, index: u32) -> io::Result<()> {
        match self {
            Self::Add(IpConfigItem::Address(address)) => netlink.add_address(index, address),
            Self::Add(IpConfigItem::Route(prefix, gateway)) => {
                netlink.add_route(index, prefix, gateway)
            }
            Self::Delete(IpConfigItem::Address(address)) => netlink.delete_address(index, address),
            Self::Delete(IpConfigItem::Route(prefix, gateway)) => {
                netlink.delete_route(index, prefix, gateway)
            }
        }
    }
}

/// The addresses and static routes that the device with this index has.
pub fn present_items(netlink: &Netlink, index: u32) -> io::Result<BTreeSet<IpConfigItem>> {
    let addresses = netlink.addresses()?.into_iter().filter(|address| address.index == index);
    let mut present: BTreeSet<_> =
        addresses.map(|address| IpConfigItem::Address(address.net)).collect();
    let mut filter = through_device(index);
    filter.header.protocol = RouteProtocol::Static;
    dump_routes(netlink, &filter, |route| {
        let hops = route.hops.iter().filter(|hop| hop.device == index && route.policy.is_none());
        present
            .extend(hops.filter_map(|hop| Some(IpConfigItem::Route(route.prefix, hop.gateway?))));
    })?;
    Ok(present)
}

/// Whether the kernel can route packets into a device. That needs an address that is not
/// link-local, or a route that someone has added, as a routing daemon does on an unnumbered link.
pub fn is_in_use(netlink: &Netlink, index: u32) -> io::Result<bool> {
    let addresses = netlink.addresses()?;
    if addresses.iter().any(|it| it.index == index && !is_link_local(it.net.addr())) {
        return Ok(true);
    }
    let mut has_route = false;
    dump_routes(netlink, &through_device(index), |route| {
        has_route |= route.protocol != RouteProtocol::Kernel;
    })?;
    Ok(has_route)
}

/// The changes that bring a device from `present` to `wanted`.
///
/// Missing items are added in the order of `wanted`. An item is deleted only if it is in `given`,
/// the items that ibtun configured earlier, so whatever others have configured is left alone.
/// Additions come first, because a device that has no address even for a moment loses its routes.
pub fn ip_config_changes(
    wanted: &[IpConfigItem],
    given: &BTreeSet<IpConfigItem>,
    present: &BTreeSet<IpConfigItem>,
) -> Vec<IpConfigChange> {
    let missing = wanted.iter().filter(|item| !present.contains(item));
    let kept: BTreeSet<IpConfigItem> = wanted.iter().copied().collect();
    let unwanted = given.difference(&kept);
    missing
        .copied()
        .map(IpConfigChange::Add)
        .chain(unwanted.copied().map(IpConfigChange::Delete))
        .collect()
}

/// The metric that the kernel gives to an IPv6 route by default.
const DEFAULT_IPV6_METRIC: u32 = 1024;

/// The static addresses and routes of a device, whether they were added with ibtun or with `ip`.
///
/// Addresses and routes from the kernel, DHCP or a routing daemon are left out, because their
/// owners add them again.
#[derive(Default)]
pub struct StaticIpConfig {
    /// The addresses and routes that ibtun's settings can express.
    pub items: Vec<IpConfigItem>,
    /// A description of each of the others, such as "route to 10.0.0.0/8 has a metric".
    pub special: Vec<String>,
}

impl StaticIpConfig {
    /// Reads the configuration of the device with this index.
    pub fn read(netlink: &Netlink, index: u32) -> io::Result<Self> {
        let mut inventory = Self::default();
        for address in netlink.addresses()? {
            let ip = address.net.addr();
            // A link-local address that the kernel generates uses all 64 bits of the interface id.
            // One that a person has chosen is usually short.
            let is_generated =
                is_link_local(ip) && matches!(ip, IpAddr::V6(v6) if v6.segments()[4..6] != [0, 0]);
            if address.index != index || !address.is_permanent || is_generated {
                continue;
            }
            if address.has_peer {
                inventory.special.push(format!("address {ip} has a `peer`"));
            } else {
                inventory.items.push(IpConfigItem::Address(address.net));
            }
        }
        dump_routes(netlink, &through_device(index), |route| {
            if matches!(route.protocol, RouteProtocol::Boot | RouteProtocol::Static) {
                match as_item(&route) {
                    Ok(item) => inventory.items.push(item),
                    Err(special) => {
                        inventory.special.push(format!("route to {} {special}", route.prefix));
                    }
                }
            }
        })?;
        Ok(inventory)
    }
}

fn as_item(route: &KernelRoute) -> Result<IpConfigItem, &'static str> {
    let default_metric = if route.prefix.addr().is_ipv6() { DEFAULT_IPV6_METRIC } else { 0 };
    match &route.hops[..] {
        _ if route.kind != RouteType::Unicast => Err("is not a unicast route"),
        _ if route.policy.is_some() => Err("is for policy routing"),
        _ if route.metric != default_metric => Err("has a metric"),
        _ if route.source.is_some() => Err("has a source address"),
        _ if route.next_hop_object.is_some() => Err("uses a next-hop object"),
        _ if route.has_options => Err("has options, such as an MTU"),
        [hop] => {
            hop.gateway.map(|it| IpConfigItem::Route(route.prefix, it)).ok_or("has no gateway")
        }
        _ => Err("has several gateways"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(n: u8) -> IpConfigItem {
        IpConfigItem::Address(IpAddr::from([10, 9, 0, n]).into())
    }

    #[test]
    fn only_what_differs_is_changed_and_what_others_gave_is_left_alone() {
        let [stays, lost, goes, foreign, new] = [5, 4, 3, 2, 1].map(address);
        let (given, present) = ([stays, lost, goes].into(), [stays, goes, foreign].into());
        assert_eq!(
            ip_config_changes(&[stays, lost, new], &given, &present),
            [IpConfigChange::Add(lost), IpConfigChange::Add(new), IpConfigChange::Delete(goes)]
        );
        assert_eq!(ip_config_changes(&[stays], &[stays].into(), &present), []);
    }
}
