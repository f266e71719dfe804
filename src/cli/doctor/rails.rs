//! The rails of a link: their ports, what two ports on one subnet need, and the paths over them.

use std::net::IpAddr;

use super::host;
use super::report::{Report, Status};
use crate::api::{LinkStatus, PeerStatus, RailStatus};
use crate::cli::target::netlink;
use crate::config::{FabricChoice, Settings};
use crate::control::{PathState, PathView};
use crate::netdev::{Netlink, Port, Underlay};
use crate::rail::{FabricKind, OpenError};
use crate::util::failure::Failure;
use crate::util::shell_quote::quoted;

/// A cure gives a port the routing table with this number plus its index.
const FIRST_TABLE: u32 = 1000;

/// Checks the ports that a link's settings stand for in this thread's namespace, and returns them.
pub(super) fn ports(report: &mut Report, settings: &Settings) -> Result<Vec<Port>, Failure> {
    let (netlink, locals) = (netlink()?, settings.locals().cloned().collect::<Vec<_>>());
    let underlay =
        Underlay::read(&netlink, &locals, None).map_err(Failure::cannot("list the addresses"))?;
    let mut ports = Vec::new();
    for local in &locals {
        let mut addresses: Vec<_> =
            underlay.ports(local).iter().map(|it| it.address.addr()).collect();
        if addresses.is_empty() {
            let unusable = underlay.unusable(local);
            match local.address().filter(|_| unusable.is_none()) {
                Some(address) => addresses.push(address),
                None => {
                    report.add(
                        Status::Fault,
                        "address",
                        OpenError::absence_of(local, unusable),
                        None,
                        None,
                    );
                }
            }
        }
        for address in addresses {
            ports.extend(host::underlay(
                report,
                Some(address),
                settings.fabric == FabricChoice::Verbs,
            )?);
        }
    }
    for port in &ports {
        let is_twin = |other: &Port| {
            other.index != port.index && port.address.contains(&other.address.addr())
        };
        if ports.iter().any(is_twin) {
            one_subnet(report, &netlink, port, &ports);
        }
    }
    Ok(ports)
}

/// Left to itself, the kernel uses one port for a whole subnet, whichever address a packet has.
fn one_subnet(report: &mut Report, netlink: &Netlink, port: &Port, all: &[Port]) {
    let Port { name, address, index, .. } = port;
    let (local, subnet, device) = (address.addr(), address.trunc(), quoted(name));
    let answers_for_others = |scope: &str| {
        let path = format!("/proc/sys/net/ipv4/conf/{scope}/arp_ignore");
        std::fs::read_to_string(path).is_ok_and(|value| value.trim() == "0")
    };
    if local.is_ipv4() && answers_for_others("all") && answers_for_others(name) {
        report.fault(
            "rail",
            format!("{name} shares {subnet} with another port, and answers ARP for that one too"),
            format!("sysctl -w {}", quoted(&format!("net/ipv4/conf/{name}/arp_ignore=1"))),
        );
    }
    let is_far =
        |it: &IpAddr| *it != subnet.addr() && all.iter().all(|port| port.address.addr() != *it);
    let way_out = subnet.hosts().find(is_far).and_then(|far| netlink.way_out(local, far).ok());
    if port.has_carrier && way_out.flatten().is_some_and(|device| device != *index) {
        let (ip, table) = (if local.is_ipv4() { "ip" } else { "ip -6" }, FIRST_TABLE + index);
        report.fault(
            "rail",
            format!("packets from {local} leave by another port than {name}"),
            format!("{ip} route replace {subnet} dev {device} table {table} && {ip} rule add from {local} table {table}"),
        );
    }
}

/// The rails of a link that has carrier. `restart` is the command that restarts it.
pub(super) fn running(report: &mut Report, dev: &str, status: &LinkStatus, restart: &str) {
    for warning in status.rails.iter().filter_map(RailStatus::warning) {
        report.add(Status::Fault, "rail", format!("{dev}: {warning}"), None, None);
    }
    if status.settings.fabric == FabricChoice::Auto
        && status.rails.iter().all(|rail| rail.fabric == FabricKind::Tcp)
    {
        let message = format!("{dev} runs on tcp alone, as none of its ports has an RDMA device");
        report.add(Status::Note, "fabric", message, None, None);
    }
    let mut addresses: Vec<_> =
        status.rails.iter().filter(|it| !it.standby).map(|it| &it.local).collect();
    addresses.dedup();
    let (rails, queues) = (addresses.len(), status.settings.queue_count());
    if rails > queues.into() {
        let message = format!(
            "{dev} has {rails} addresses but `queues {queues}`, so only {queues} can send to a peer at once"
        );
        report.add(Status::Note, "rail", message, Some(format!("{restart} queues {rails}")), None);
    }
}

/// The paths to a peer that answers. `subject` names it.
pub(super) fn paths(report: &mut Report, subject: &str, peer: &PeerStatus, settings: &Settings) {
    for PathView { local, endpoint, fabric, state, cause, .. } in &peer.paths {
        // A rail of ours that is down has a finding of its own.
        if let Some(cause) =
            cause.as_ref().filter(|it| *state == PathState::Failed && *it != "rail_down")
            && peer.paths.len() > 1
        {
            let message = format!(
                "{subject}: the path from {local} to {endpoint} on {fabric} has failed: {cause}"
            );
            report.add(
                Status::Note,
                "path",
                message,
                Some("ibtun doctor".into()),
                Some(endpoint.ip()),
            );
        }
    }
    if settings.fabric == FabricChoice::Auto && peer.is_on_tcp() {
        let message = format!("{subject} is sent to over tcp, as no RDMA path to it works");
        report.add(Status::Note, "fabric", message, None, None);
    }
}
