//! Choosing the address to test, where the user has given none.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::cli::options::Options;
use crate::cli::rdma_ports::{self, RdmaPort};
use crate::cli::target::netlink;
use crate::config::FabricChoice;
use crate::netdev::LinkInfo;
use crate::packet::is_link_local;
use crate::util::failure::Failure;

pub(super) fn choose(fabric: FabricChoice, options: &Options) -> Result<IpAddr, Failure> {
    match (fabric, options.ipv6) {
        (FabricChoice::Verbs | FabricChoice::Auto, _) => with_active_port(options),
        (FabricChoice::Tcp, Some(true)) => Ok(Ipv6Addr::LOCALHOST.into()),
        (FabricChoice::Tcp, _) => Ok(Ipv4Addr::LOCALHOST.into()),
    }
}

/// Hardware comes before software, and then IPv4 before IPv6.
fn with_active_port(options: &Options) -> Result<IpAddr, Failure> {
    let mut ports = rdma_ports::all();
    if ports.is_empty() {
        return Err(Failure::refused(
            "this host has no RDMA device; see `ibtun doctor`, or use `fabric tcp`",
        ));
    }
    ports.retain(RdmaPort::has_connections);
    if ports.is_empty() {
        return Err(Failure::refused(
            "no RDMA device of this host has reliable connections; use `fabric tcp`",
        ));
    }
    ports.retain(RdmaPort::is_active);
    let netlink = netlink()?;
    let mut candidates = Vec::new();
    for address in netlink.addresses().map_err(Failure::cannot("list the addresses"))? {
        let ip = address.net.addr();
        if !address.is_usable || ip.is_loopback() || is_link_local(ip) || !options.wants(ip) {
            continue;
        }
        let device = netlink.link(address.index).map_err(Failure::cannot("look up a device"))?;
        if let Some(device) = device.filter(LinkInfo::has_carrier)
            && let Some(port) = ports.iter().find(|port| port.netdevs.contains(&device.name))
        {
            candidates.push((!port.is_hardware, ip));
        }
    }
    candidates
        .into_iter()
        .min()
        .map(|(_, ip)| ip)
        .ok_or_else(|| Failure::refused("no address has an active RDMA port; see `ibtun doctor`"))
}
