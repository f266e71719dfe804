//! Checks of the underlay: that this host has each `local` address, and that its port works.

use std::fs;
use std::net::IpAddr;

use super::rdma;
use super::report::Report;
use crate::cli::target::netlink;
use crate::config::{FabricChoice, Settings};
use crate::netdev::{Netlink, Port, Underlay, port_of};
use crate::rail::OpenError;
use crate::util::error::Failure;
use crate::util::shell_quote::quoted;

/// A fix gives a port its own routing table, whose number is this plus the port's interface index.
const FIRST_TABLE: u32 = 1000;

/// Checks the ports that these settings select in this thread's namespace, and returns them.
pub(super) fn check_ports(report: &mut Report, settings: &Settings) -> Result<Vec<Port>, Failure> {
    let netlink = netlink()?;
    let locals: Vec<_> = settings.locals().cloned().collect();
    let underlay =
        Underlay::read(&netlink, &locals, None).map_err(Failure::cannot("list the addresses"))?;
    let mut ports = Vec::new();
    for local in &locals {
        let mut addresses: Vec<_> =
            underlay.ports(local).iter().map(|it| it.address.addr()).collect();
        if addresses.is_empty() {
            match (local.address(), underlay.unusable(local)) {
                // `check_address` reports this case, with a fix.
                (Some(address), None) => addresses.push(address),
                (_, unusable) => {
                    report.fault("address", OpenError::no_usable_address(local, unusable));
                }
            }
        }
        for address in addresses {
            ports.extend(check_address(report, &netlink, address, settings.fabric)?);
        }
    }
    for port in &ports {
        let shares_subnet = |other: &Port| {
            other.index != port.index && port.address.contains(&other.address.addr())
        };
        if ports.iter().any(shares_subnet) {
            check_shared_subnet(report, &netlink, port, &ports);
        }
    }
    Ok(ports)
}

/// Checks one `local` address. Returns its port, unless this host does not have the address.
fn check_address(
    report: &mut Report,
    netlink: &Netlink,
    local: IpAddr,
    fabric: FabricChoice,
) -> Result<Option<Port>, Failure> {
    let Some(port) = port_of(netlink, local).map_err(Failure::cannot("list the addresses"))? else {
        let message =
            format!("{local} is not an address of this host, so a link cannot listen on it");
        report.fault_with_fix("address", message, add_address_command(netlink, local)?);
        return Ok(None);
    };
    let name = &port.name;
    report.ok("address", format!("{local} is on {name}"));
    if fabric == FabricChoice::Verbs {
        rdma::check_address(report, local, &port);
    } else if !port.is_up {
        let message = format!("{name} is down, so no peer can be reached through it");
        report.fault_with_fix("port", message, set_up_command(name));
    }
    if port.is_up && !port.has_carrier {
        report.fault("port", format!("{name} has no carrier; check its cable and the switch"));
    }
    Ok(Some(port))
}

/// The command that adds `local` to the device that is in its subnet.
fn add_address_command(netlink: &Netlink, local: IpAddr) -> Result<String, Failure> {
    let addresses = netlink.addresses().map_err(Failure::cannot("list the addresses"))?;
    let mut arguments = format!("{local}/LENGTH dev DEVICE");
    if let Some(address) = addresses.iter().find(|it| it.net.contains(&local))
        && let Ok(Some(device)) = netlink.link(address.index)
    {
        arguments = format!("{local}/{} dev {}", address.net.prefix_len(), quoted(&device.name));
    }
    // The user may have given another host's address by mistake. Adding it would take that host's
    // traffic, so the command first makes sure that nothing answers there.
    Ok(format!("! ping -c 1 -W 1 {local} && ip address add {arguments}"))
}

/// Checks a port that is in the same subnet as another. By default the kernel uses one port for a
/// whole subnet, whichever source address a packet has.
fn check_shared_subnet(report: &mut Report, netlink: &Netlink, port: &Port, all: &[Port]) {
    let Port { name, address, index, .. } = port;
    let (local, subnet) = (address.addr(), address.trunc());
    let answers_for_others = |scope: &str| {
        let path = format!("/proc/sys/net/ipv4/conf/{scope}/arp_ignore");
        fs::read_to_string(path).is_ok_and(|value| value.trim() == "0")
    };
    if local.is_ipv4() && answers_for_others("all") && answers_for_others(name) {
        let message = format!(
            "{name} shares {subnet} with a second port, and answers ARP for that port's address \
             too. Peers may then send the traffic of both ports to one of them"
        );
        let setting = format!("net/ipv4/conf/{name}/arp_ignore=1");
        report.fault_with_fix("rail", message, format!("sysctl -w {}", quoted(&setting)));
    }

    let is_remote =
        |it: &IpAddr| *it != subnet.addr() && all.iter().all(|port| port.address.addr() != *it);
    if port.has_carrier
        && let Some(remote) = subnet.hosts().find(is_remote)
        && let Ok(Some(output_device)) = netlink.output_device(local, remote)
        && output_device != *index
    {
        let message = format!(
            "packets from {local} leave by another port than {name}, because both ports are in \
             {subnet}. The fix gives {name} a routing table of its own"
        );
        let ip = if local.is_ipv4() { "ip" } else { "ip -6" };
        let (device, table) = (quoted(name), FIRST_TABLE + index);
        let fix = format!(
            "{ip} route replace {subnet} dev {device} table {table} && \
             {ip} rule add from {local} table {table}"
        );
        report.fault_with_fix("rail", message, fix);
    }
}

pub(super) fn set_up_command(netdev: &str) -> String {
    format!("ip link set dev {} up", quoted(netdev))
}
