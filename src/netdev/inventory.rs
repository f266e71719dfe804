//! All that someone has configured on a device for good, whether with ibtun or with `ip`.

use std::io;

use netlink_packet_route::route::{RouteProtocol, RouteType};

use super::route_list::{self, KernelRoute};
use super::{Item, Netlink};
use crate::packet::is_link_local;

/// The metric that the kernel gives an IPv6 route for which none was named.
const DEFAULT_IPV6_METRIC: u32 = 1024;

/// The lasting addresses and routes of a device. Those that the kernel, DHCP or a routing daemon
/// maintains are left out, since they come back by themselves.
#[derive(Default)]
pub struct Inventory {
    /// The addresses, and the routes that have nothing but a gateway.
    pub items: Vec<Item>,
    /// Whatever else there is, each with what is special about it, as in "route to … has a metric".
    pub special: Vec<String>,
}

impl Inventory {
    /// Reads that of the device with this index.
    pub fn read(netlink: &Netlink, index: u32) -> io::Result<Self> {
        let mut inventory = Self::default();
        for address in netlink.addresses()? {
            let ip = address.net.addr();
            // The kernel makes up 64 bits for its own link-local address. People choose short ones.
            let is_generated = is_link_local(ip)
                && matches!(ip, std::net::IpAddr::V6(v6) if v6.segments()[4..6] != [0, 0]);
            if address.index != index || !address.is_permanent || is_generated {
                continue;
            }
            if address.has_peer {
                inventory.special.push(format!("address {ip} has a `peer`"));
            } else {
                inventory.items.push(Item::Address(address.net));
            }
        }
        route_list::dump(netlink, &route_list::through(index), |route| {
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

fn as_item(route: &KernelRoute) -> Result<Item, &'static str> {
    let default_metric = if route.prefix.addr().is_ipv6() { DEFAULT_IPV6_METRIC } else { 0 };
    match &route.hops[..] {
        _ if route.kind != RouteType::Unicast => Err("is not a unicast route"),
        _ if route.policy.is_some() => Err("is for policy routing"),
        _ if route.metric != default_metric => Err("has a metric"),
        _ if route.source.is_some() => Err("has a source address"),
        _ if route.next_hop_object.is_some() => Err("uses a next-hop object"),
        _ if route.has_options => Err("has options, such as an MTU"),
        [hop] => hop.gateway.map(|it| Item::Route(route.prefix, it)).ok_or("has no gateway"),
        _ => Err("has several gateways"),
    }
}
