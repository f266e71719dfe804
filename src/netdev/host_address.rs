//! Which underlay address stands for this host. A link derives its MAC address from that address,
//! and its address in a `subnet` unless a row gives it one.
//!
//! The choice depends only on how the host is configured. Carrier, interface indexes and the age of
//! an address all vary from one boot to the next, so none of them counts.

use std::io;

use ipnet::IpNet;
use netlink_packet_route::link::{InfoKind, LinkFlags};

use super::{Address, LinkInfo, Local, Netlink, Underlay};
use crate::packet::is_link_local;

/// The address that stands for this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostAddress {
    /// The address, with the prefix length at which its host part begins.
    pub net: IpNet,
    /// False if the host may still be configuring a port, so that the choice could change.
    pub is_settled: bool,
}

/// How likely it is that a device's address is this host's alone. The first is the likeliest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    /// It leads to other hosts.
    Network,
    /// A bridge whose ports are all virtual, as those of containers and VMs are.
    Guests,
    /// A bridge with no port, or a dummy device.
    Nowhere,
}

impl HostAddress {
    /// Chooses among the addresses that `local` stands for. Those in `allowed` are preferred.
    /// Returns `None` while there is no address to choose.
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
        let is_meant = match local {
            Local::Device(name) => device.name == *name,
            _ => local.covers(address.net.addr()),
        };
        is_meant.then(|| (reach(device, devices), address))
    });
    let (reach, best) = candidates.min_by_key(|&(reach, address)| {
        let ip = address.net.addr();
        let is_allowed = allowed.iter().any(|net| net.contains(&ip));
        // A floating address is usually a secondary, or has no subnet of its own.
        let is_alone = address.net.prefix_len() == address.net.max_prefix_len();
        let is_floating = address.is_secondary || is_alone && has_subnet(address.index, addresses);
        (reach, address.is_deprecated, is_floating, !is_allowed, address.is_autoconfigured(), ip)
    })?;
    let Local::Subnet(subnet) = local else {
        return Some(HostAddress { net: best.net, is_settled: best.is_usable });
    };
    let mut bare_ports = devices.iter().filter(|it| awaits_address(it, devices, addresses));
    if reach != Reach::Network && bare_ports.clone().next().is_some() {
        return None;
    }
    let net = IpNet::new(best.net.addr(), subnet.prefix_len()).ok()?;
    // A port that is down is usually a spare, unless `local` has room for another port's network.
    let has_room = subnet.prefix_len() < best.net.prefix_len();
    let expects_more = bare_ports.any(|port| port.is_up() || has_room);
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

fn reach(device: &LinkInfo, devices: &[LinkInfo]) -> Reach {
    match device.kind {
        Some(InfoKind::Dummy) => Reach::Nowhere,
        Some(InfoKind::Bridge) => {
            let ports = devices.iter().filter(|port| port.bridge == Some(device.index));
            let through = |port: &LinkInfo| match port.kind {
                Some(InfoKind::Dummy) => Reach::Nowhere,
                Some(InfoKind::Veth | InfoKind::Tun) => Reach::Guests,
                _ => Reach::Network,
            };
            ports.map(through).min().unwrap_or(Reach::Nowhere)
        }
        _ => Reach::Network,
    }
}

/// Whether a device is a port that has no address, and no other use that would explain that.
fn awaits_address(device: &LinkInfo, devices: &[LinkInfo], addresses: &[Address]) -> bool {
    use InfoKind::{Bond, Bridge, IpVlan, Ipoib, MacVlan, Veth, Vlan};

    let is_port = match device.kind {
        None => !device.flags.contains(LinkFlags::Loopback),
        Some(Bridge) => reach(device, devices) == Reach::Network,
        Some(Bond | IpVlan | Ipoib | MacVlan | Veth | Vlan) => true,
        Some(_) => false,
    };
    let serves_another = device.bridge.is_some()
        || device.flags.contains(LinkFlags::Port)
        || devices.iter().any(|upper| upper.lower == Some(device.index));
    let has_address = addresses.iter().any(|it| it.index == device.index && it.can_be_chosen());
    is_port && !serves_another && !has_address
}
