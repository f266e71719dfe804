//! Checks of this host's RDMA devices and their ports.

use std::net::IpAddr;
use std::path::Path;

use super::host;
use super::report::{Report, Status};
use super::underlay::set_up_command;
use crate::cli::rdma_ports::{self, RdmaPort, Transport};
use crate::cli::target::netlink;
use crate::config::Settings;
use crate::netdev::{Port, is_gsi_qp_in_error};
use crate::rail::try_adapter;
use crate::util::error::Failure;
use crate::util::shell_quote::quoted;

/// An MTU that fits RoCE's largest packet, of 4096 bytes, with its headers.
const BEST_ROCE_MTU: u32 = 4200;
/// An MTU that fits RoCE's smallest packet, of 256 bytes, with its headers.
const MIN_ROCE_MTU: u32 = 360;

/// Checks that a link could run on some RDMA port of this thread's namespace.
pub(super) fn check_all_ports(report: &mut Report) -> Result<(), Failure> {
    let netlink = netlink()?;
    let addresses = netlink.addresses().map_err(Failure::cannot("list the addresses"))?;
    let ports = usable_ports(report);
    host::check_rdma_cm(report);
    if ports.is_empty() {
        let mut candidates = Vec::new();
        for address in addresses.iter().filter(|it| !it.net.addr().is_loopback()) {
            if let Ok(Some(device)) = netlink.link(address.index)
                && device.is_up()
            {
                candidates.push(device.name);
            }
        }
        candidates.dedup();
        // The fix names a device only if there is no choice. A guess could open Soft-RoCE's UDP
        // port on a public network.
        let netdev = if let [only] = candidates.as_slice() { only.as_str() } else { "DEVICE" };
        let message = "this host has no RDMA device that a link can use, so only `fabric tcp` can \
                       work. The fix adds a software device";
        let fix = add_soft_roce_command(report, netdev);
        report.fault_with_fix("device", message, fix);
    }
    // One active port is enough, so the others are then only worth a note.
    let status = if ports.iter().any(RdmaPort::is_active) { Status::Note } else { Status::Fault };
    for port in &ports {
        check_state(report, port, status, port.netdevs.first().map(String::as_str));
    }
    Ok(())
}

/// Checks the RDMA device that serves the address `local`, which is on the network device `netdev`.
pub(super) fn check_address(report: &mut Report, local: IpAddr, netdev: &Port) {
    let name = &netdev.name;
    let has_rdma_cm = host::check_rdma_cm(report);
    let port = usable_ports(report).into_iter().find(|port| port.netdevs.contains(name));
    let opens =
        has_rdma_cm && try_adapter(local, &Settings::default().trial_plan(u64::MAX)).is_ok();
    // A RoCE port lists every network device that it serves, so an adapter that opens without being
    // listed is not RoCE. If there is no adapter at all, the fix adds Soft-RoCE.
    let is_roce = port.as_ref().map_or(!opens, |port| port.transport == Transport::Roce);
    if let Some(port) = port {
        check_state(report, &port, Status::Fault, Some(name));
        if is_roce && !port.is_hardware {
            check_soft_roce(report, &port, name);
        }
        if has_rdma_cm && port.is_active() && !opens {
            let message = format!(
                "libibverbs cannot open {}. This host may lack the provider, the library that \
                 drives this kind of adapter",
                port.name
            );
            report.fault_with_fix("device", message, "apt-get install ibverbs-providers");
        }
    } else if opens {
        report.ok("device", format!("{local} has an RDMA device"));
    } else {
        let message = format!(
            "{name}, which has the address {local}, has no RDMA device, so only `fabric tcp` can \
             work there. The fix adds a software device"
        );
        let fix = add_soft_roce_command(report, name);
        report.fault_with_fix("device", message, fix);
    }
    if is_roce {
        check_roce_mtu(report, name, netdev.mtu);
    }
}

/// The RDMA ports that a link could run on. Each of the others gets a note.
fn usable_ports(report: &mut Report) -> Vec<RdmaPort> {
    let (usable, others) = rdma_ports::all().into_iter().partition(RdmaPort::has_connections);
    for RdmaPort { name, .. } in others {
        let message =
            format!("the RDMA port {name} has no reliable connections, so a link cannot use it");
        report.note("device", message);
    }
    usable
}

/// Checks that a port is active. If it is not, the finding has this `status`.
fn check_state(report: &mut Report, port: &RdmaPort, status: Status, netdev: Option<&str>) {
    let RdmaPort { name, state, .. } = port;
    if port.is_active() {
        return report.ok("port", format!("the RDMA port {name} is active"));
    }
    let problem = format!("the RDMA port {name} is in state {state}, so it carries no traffic");
    if state == "INIT" {
        // There is no fix. A subnet manager that is started on this host may not know the fabric's
        // partitions, and would then merge them all.
        let advice =
            "The fabric has no subnet manager: start it on the host where it is configured";
        report.add(status, "port", format!("{problem}. {advice}"), None);
    } else {
        let advice = "Check that it is up, and that its cable is connected";
        report.add(status, "port", format!("{problem}. {advice}"), netdev.map(set_up_command));
    }
}

/// If the network device refuses to send one connection management message, Soft-RoCE moves the
/// kernel's GSI QP to the error state, and never recovers.
fn check_soft_roce(report: &mut Report, port: &RdmaPort, netdev: &str) {
    let (device, _port_number) = port.name.rsplit_once('/').unwrap_or_default();
    match is_gsi_qp_in_error(device) {
        Ok(false) => {}
        Ok(true) => {
            let message = format!(
                "Soft-RoCE is stuck on {device}: the kernel's QP for connection management is in \
                 the error state, so no program can connect through the device. The fix creates \
                 the device again, which also ends the connections that are still open on it"
            );
            let (device, netdev) = (quoted(device), quoted(netdev));
            let fix = format!(
                "rdma link delete {device} && rdma link add {device} type rxe netdev {netdev}"
            );
            report.fault_with_fix("device", message, fix);
        }
        Err(error) => {
            let message = format!("cannot check whether Soft-RoCE is stuck on {device}: {error}");
            report.note("device", message);
        }
    }
}

/// Only RoCE derives the size of its packets from the network device's MTU.
fn check_roce_mtu(report: &mut Report, name: &str, mtu: u32) {
    let advice = format!(
        "An MTU of {BEST_ROCE_MTU} or more is best. Raise it on every switch first, and then on \
         every host"
    );
    if mtu < MIN_ROCE_MTU {
        let message = format!("{name} has mtu {mtu}, which is too small for RoCE. {advice}");
        // Every Ethernet carries 1500 bytes. A larger MTU would cut the host off, unless its switch
        // allows that MTU too.
        report.fault_with_fix("mtu", message, format!("ip link set dev {} mtu 1500", quoted(name)));
    } else if mtu < BEST_ROCE_MTU {
        report.note("mtu", format!("{name} has mtu {mtu}, which is slow for RoCE. {advice}"));
    } else {
        report.ok("mtu", format!("{name} has mtu {mtu}"));
    }
}

/// The command that adds a Soft-RoCE device, under a name that no device and no other fix uses.
fn add_soft_roce_command(report: &Report, netdev: &str) -> String {
    let is_free = |name: &String| {
        !report.has_fix_with(name) && !Path::new("/sys/class/infiniband").join(name).exists()
    };
    let name = (0..1000).map(|n| format!("rxe{n}")).find(is_free).unwrap_or_default();
    format!("rdma link add {name} type rxe netdev {}", quoted(netdev))
}
