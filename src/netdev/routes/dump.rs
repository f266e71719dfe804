//! Listing the kernel's routes.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_core::{Emitable, NlasIterator, ParseableParametrized};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteLwEnCapType, RouteMessage,
    RouteNextHopFlags, RoutePreference, RouteProtocol, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use crate::netdev::Netlink;

/// One route, as netlink describes it.
pub(in crate::netdev) struct KernelRoute {
    pub prefix: IpNet,
    /// The route's table, or `None` if the route is in the main table and applies to every packet.
    pub policy: Option<u32>,
    pub metric: u32,
    pub kind: RouteType,
    pub protocol: RouteProtocol,
    pub hops: Vec<NextHop>,
    /// The preferred source address.
    pub source: Option<IpAddr>,
    /// Whether it sets an MTU, a TCP parameter or the like.
    pub has_options: bool,
    /// The id of the route's next-hop object. With `nexthop_compat_mode=0`, `hops` is then empty.
    pub next_hop_object: Option<u32>,
    /// The source prefix of a source-specific route.
    pub from: Option<IpNet>,
    /// The type of service that the route applies to, or zero for any.
    pub tos: u8,
    /// Among IPv6 routes with the same metric, the kernel uses the one with the highest preference.
    pub preference: i8,
    /// Whether the kernel skips it, because its device has no carrier.
    pub is_dead: bool,
}

pub(in crate::netdev) struct NextHop {
    pub device: u32,
    pub gateway: Option<IpAddr>,
    pub weight: u16,
    pub is_dead: bool,
}

/// A filter for the routes through one device.
pub(in crate::netdev) fn through_device(index: u32) -> RouteMessage {
    let mut filter = RouteMessage::default();
    filter.attributes.push(RouteAttribute::Oif(index));
    filter
}

/// Calls `each` with every IPv4 and IPv6 route that matches a filter.
pub(in crate::netdev) fn dump_routes(
    netlink: &Netlink,
    filter: &RouteMessage,
    mut each: impl FnMut(KernelRoute),
) -> io::Result<()> {
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        let mut request = filter.clone();
        request.header.address_family = family;
        let dumped = netlink.dump(RouteNetlinkMessage::GetRoute(request), |payload| {
            // A kernel without IPv6 answers with the routes of every family.
            let is_ipv6 = family == AddressFamily::Inet6;
            if let Some(route) = KernelRoute::parse(payload)
                && route.prefix.addr().is_ipv6() == is_ipv6
            {
                each(route);
            }
        });
        match dumped {
            // A table exists only once it has had a route.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => other.map(drop)?,
        }
    }
    Ok(())
}

impl KernelRoute {
    pub(in crate::netdev) fn parse(payload: &[u8]) -> Option<Self> {
        let header = RouteHeader::parse(payload).ok()?;
        // Each attribute is parsed separately, so that one which the netlink crate cannot parse
        // does not hide the route.
        let context = (header.address_family, header.kind, RouteLwEnCapType::None);
        let attributes: Vec<_> = NlasIterator::new(payload.get(header.buffer_len()..)?)
            .filter_map(|raw| RouteAttribute::parse_with_param(&raw.ok()?, context).ok())
            .collect();
        let mut destination = match header.address_family {
            AddressFamily::Inet => IpAddr::from(Ipv4Addr::UNSPECIFIED),
            AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let (mut table, mut metric, mut hops) = (header.table.into(), 0, Vec::new());
        let (mut source, mut next_hop_object, mut from, mut preference) = (None, None, None, 0);
        for attribute in &attributes {
            match attribute {
                RouteAttribute::Destination(prefix) => destination = address(prefix)?,
                RouteAttribute::Table(id) => table = *id,
                RouteAttribute::Priority(priority) => metric = *priority,
                RouteAttribute::PrefSource(preferred) => source = address(preferred),
                RouteAttribute::NhId(id) => next_hop_object = Some(*id),
                RouteAttribute::Source(prefix) => {
                    from = IpNet::new(address(prefix)?, header.source_prefix_length).ok();
                }
                RouteAttribute::Preference(RoutePreference::High) => preference = 1,
                RouteAttribute::Preference(RoutePreference::Low) => preference = -1,
                &RouteAttribute::Oif(device) => {
                    let gateway = gateway(&attributes);
                    hops.push(NextHop { device, gateway, weight: 1, is_dead: false });
                }
                RouteAttribute::MultiPath(paths) => hops.extend(paths.iter().map(|path| NextHop {
                    device: path.interface_index,
                    gateway: gateway(&path.attributes),
                    weight: u16::from(path.hops) + 1,
                    is_dead: path.flags.contains(RouteNextHopFlags::Dead),
                })),
                _ => {}
            }
        }
        let is_for_all = table == u32::from(RouteHeader::RT_TABLE_MAIN)
            && (header.source_prefix_length, header.tos) == (0, 0);
        Some(Self {
            prefix: IpNet::new(destination, header.destination_prefix_length).ok()?,
            policy: (!is_for_all).then_some(table),
            metric,
            kind: header.kind,
            protocol: header.protocol,
            hops,
            source,
            has_options: attributes.iter().any(|it| matches!(it, RouteAttribute::Metrics(_))),
            next_hop_object,
            from,
            tos: header.tos,
            preference,
            is_dead: header.flags.contains(RouteFlags::Dead),
        })
    }
}

fn address(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(v4) => Some(v4.into()),
        RouteAddress::Inet6(v6) => Some(v6.into()),
        _ => None,
    }
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(gateway) => address(gateway),
        RouteAttribute::Via(RouteVia::Inet6(gateway)) => Some((*gateway).into()),
        _ => None,
    })
}
