//! Chooses the underlay address that identifies this host. A link derives its MAC address from it,
//! and also its own address in a `subnet`, unless a row of its config file gives it one.
//!
//! The choice depends only on how the host is configured. Carrier, interface indexes and the age of
//! an address can all differ from one boot to the next, so they are ignored.

use std::io;

use ipnet::IpNet;
use netlink_packet_route::link::{InfoKind, LinkFlags};

use super::{Local, Underlay};
use crate::netdev::{Address, LinkInfo, Netlink};
use crate::packet::is_link_local;

/// The underlay address that identifies this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostAddress {
    /// The address, with the prefix length at which its host part begins.
    pub net: IpNet,
    /// False if the host may still be configuring a port, so that the choice could change.
    pub is_settled: bool,
}

/// What a device is connected to. The earlier the variant, the likelier it is that no other host
/// uses the same address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Connectivity {
    /// The device leads to other hosts.
    Network,
    /// A bridge whose ports are all virtual, as those of containers and VMs are.
    Guests,
    /// A bridge with no port, or a dummy device.
    Nowhere,
}

impl HostAddress {
    /// Chooses among the addresses that `local` matches, and prefers those in `allowed`. Returns
    /// `None` while there is no address to choose.
    pub fn read(
        local: &Local,
        is_ipv6: bool,
        allowed: &[IpNet],
        own_device: Option<u32>,
    ) -> io::Result<Option<Self>> {
        let netlink = Netlink::open()?;
        if local.address().is_some() {
            let underlay = Underlay::read(&netlink, std::slice::from_ref(local), own_device)?;
            let port = underlay.ports(local).first();
            return Ok(port.map(|port| Self { net: port.address, is_settled: true }));
        }
        let (mut devices, mut addresses) = (netlink.links()?, netlink.addresses()?);
        devices.retain(|device| Some(device.index) != own_device);
        addresses.retain(|address| address.net.addr().is_ipv6() == is_ipv6);
        Ok(choose(local, allowed, &devices, &addresses))
    }
}

fn choose(
    local: &Local,
    allowed: &[IpNet],
    devices: &[LinkInfo],
    addresses: &[Address],
) -> Option<HostAddress> {
    let candidates = addresses.iter().filter(|it| it.can_be_chosen() && !it.is_duplicate);
    let candidates = candidates.filter_map(|address| {
        let device = devices.iter().find(|device| device.index == address.index)?;
        let is_selected = match local {
            Local::Device(name) => device.name == *name,
            _ => local.covers(address.net.addr()),
        };
        is_selected.then(|| (connectivity(device, devices), address))
    });
    let (connectivity, best) = candidates.min_by_key(|&(connectivity, address)| {
        let ip = address.net.addr();
        let is_allowed = allowed.iter().any(|net| net.contains(&ip));
        // A floating address, which moves between hosts, is usually a secondary address or a /32 or
        // /128 beside the device's real address.
        let is_alone = address.net.prefix_len() == address.net.max_prefix_len();
        let is_floating = address.is_secondary || is_alone && has_subnet(address.index, addresses);
        (
            connectivity,
            address.is_deprecated,
            is_floating,
            !is_allowed,
            address.is_autoconfigured(),
            ip,
        )
    })?;
    let Local::Subnet(subnet) = local else {
        return Some(HostAddress { net: best.net, is_settled: best.is_usable });
    };
    let mut unconfigured_ports = devices.iter().filter(|it| awaits_address(it, devices, addresses));
    if connectivity != Connectivity::Network && unconfigured_ports.clone().next().is_some() {
        return None;
    }
    let net = IpNet::new(best.net.addr(), subnet.prefix_len()).ok()?;
    // A port without an address may still get one. If it is down, it is usually a spare, unless the
    // subnet in `local` is large enough to include another port's network.
    let has_room = subnet.prefix_len() < best.net.prefix_len();
    let expects_more = unconfigured_ports.any(|port| port.is_up() || has_room);
    Some(HostAddress { net, is_settled: best.is_usable && !expects_more })
}

fn has_subnet(device: u32, addresses: &[Address]) -> bool {
    let mut nets = addresses.iter().filter(|it| it.index == device).map(|it| it.net);
    nets.any(|net| {
        net.prefix_len() < net.max_prefix_len()
            && !net.addr().is_loopback()
            && !is_link_local(net.addr())
    })
}

fn connectivity(device: &LinkInfo, devices: &[LinkInfo]) -> Connectivity {
    match device.kind {
        Some(InfoKind::Dummy) => Connectivity::Nowhere,
        Some(InfoKind::Bridge) => {
            let ports = devices.iter().filter(|port| port.bridge == Some(device.index));
            let through = |port: &LinkInfo| match port.kind {
                Some(InfoKind::Dummy) => Connectivity::Nowhere,
                Some(InfoKind::Veth | InfoKind::Tun) => Connectivity::Guests,
                _ => Connectivity::Network,
            };
            ports.map(through).min().unwrap_or(Connectivity::Nowhere)
        }
        _ => Connectivity::Network,
    }
}

/// Whether a device looks like a port that has yet to be configured: it has no address, and it is
/// not part of a bridge, a bond or another device.
fn awaits_address(device: &LinkInfo, devices: &[LinkInfo], addresses: &[Address]) -> bool {
    use InfoKind::{Bond, Bridge, IpVlan, Ipoib, MacVlan, Veth, Vlan};

    let is_port = match device.kind {
        None => !device.flags.contains(LinkFlags::Loopback),
        Some(Bridge) => connectivity(device, devices) == Connectivity::Network,
        Some(Bond | IpVlan | Ipoib | MacVlan | Veth | Vlan) => true,
        Some(_) => false,
    };
    let serves_another = device.bridge.is_some()
        || device.flags.contains(LinkFlags::Port)
        || devices.iter().any(|upper| upper.lower == Some(device.index));
    let has_address = addresses.iter().any(|it| it.index == device.index && it.can_be_chosen());
    is_port && !serves_another && !has_address
}
