//! What a host needs before a link can run on it.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use rustix::thread::{CapabilitySet, capabilities};

use super::memlock;
use super::report::{Report, Status};
use crate::api::LinkStatus;
use crate::cli::rdma_ports::{self, RdmaPort, Transport};
use crate::cli::target::netlink;
use crate::config::Settings;
use crate::netdev::{self, Local, Netlink, port_of};
use crate::rail::{Adapter, LockedMemory, Receive, ReceiveChoice, try_adapter};
use crate::util::failure::Failure;
use crate::util::shell_quote::quoted;

/// RoCE's largest packet, of 4096 bytes, with its headers.
const ROOMY_MTU: u32 = 4200;
/// And its smallest, of 256.
const LEAST_MTU: u32 = 360;
const RDMA_CM: &str = "/dev/infiniband/rdma_cm";

fn has(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}

pub(super) fn privileges(report: &mut Report) -> bool {
    let is_privileged = has(CapabilitySet::NET_ADMIN);
    if is_privileged {
        report.ok("privileges", "this user may create network devices");
    } else {
        let message = "this user lacks CAP_NET_ADMIN, so cannot create a link or try its peers";
        report.fault("privileges", message, "sudo ibtun doctor");
    }
    is_privileged
}

/// Checks that the character device of a module is there.
fn module(report: &mut Report, module: &str, misc: &str, node: &str) -> bool {
    let number = fs::read_to_string(format!("/sys/class/misc/{misc}/dev"));
    match (Path::new(node).exists(), number) {
        (true, _) => {
            report.ok("modules", format!("{node} is there"));
            return true;
        }
        (false, Ok(number)) => {
            let (directory, _) = node.rsplit_once('/').unwrap_or_default();
            let cure = format!(
                "mkdir -p {directory} && mknod -m 666 {node} c {}",
                number.trim().replace(':', " ")
            );
            report.fault(
                "modules",
                format!("{node} is missing; a container must be given it"),
                cure,
            );
        }
        (false, Err(_)) => {
            report.fault(
                "modules",
                format!("the module {module} is not loaded"),
                format!("modprobe {module}"),
            );
        }
    }
    false
}

pub(super) fn tun(report: &mut Report) {
    module(report, "tun", "tun", "/dev/net/tun");
}

/// How much memory a link with these settings locks on this adapter, or on unknown hardware.
fn locked_on(adapter: Option<&Adapter>, settings: &Settings) -> LockedMemory {
    let is_own = settings.receive == ReceiveChoice::Own;
    let guess = if is_own { Receive::Own } else { Receive::Shared };
    let buffers = settings.locked_bytes_with(adapter.map_or(guess, |it| it.receive));
    let is_software = adapter.is_some_and(|it| it.software);
    LockedMemory::new(buffers, settings.queue_count().into(), settings.txring, is_software)
}

/// The adapters that a link would use. Unless `local` gives their addresses, that may be any.
fn adapters(settings: &Settings) -> Vec<Adapter> {
    // To ask an adapter would have the kernel load the module, and `doctor` changes nothing.
    if !Path::new(RDMA_CM).exists() {
        return Vec::new();
    }
    let mut addresses: Vec<_> = settings.locals().filter_map(Local::address).collect();
    if addresses.is_empty() {
        let all = Netlink::open().and_then(|netlink| netlink.addresses()).unwrap_or_default();
        // One address on each device is enough.
        let by_device: BTreeMap<_, _> =
            all.iter().rev().map(|address| (address.index, address.net.addr())).collect();
        addresses = by_device.into_values().collect();
    }
    let adapter = |local| try_adapter(local, &settings.trial_plan(u64::MAX)).ok();
    addresses.into_iter().filter_map(adapter).collect()
}

/// Checks that this shell could start a link with these settings.
pub(super) fn locked_memory(report: &mut Report, settings: &Settings) {
    locked_memory_with_neighbours(report, settings, 0);
}

/// The same for a link that has this many permanent neighbours.
pub(super) fn locked_memory_with_neighbours(
    report: &mut Report,
    settings: &Settings,
    neighbours: usize,
) {
    let peers = (neighbours + settings.peer.len()).max(1) as u64;
    let adapters = adapters(settings);
    let sizes = adapters.iter().map(|adapter| locked_on(Some(adapter), settings));
    let most = sizes.max_by_key(|locked| locked.needed_kibibytes(peers));
    memlock::check(report, None, most.unwrap_or_else(|| locked_on(None, settings)), peers);
}

/// Checks that a daemon can connect to all of its peers. Only on hardware does that lock more memory.
pub(super) fn locked_memory_of_daemon(report: &mut Report, status: &LinkStatus) {
    let LinkStatus { pid, settings, rails, counters, locked_bytes, .. } = status;
    if rails.iter().flat_map(|rail| &rail.adapter).all(|adapter| adapter.software) {
        return;
    }
    let tables = counters.iter().find(|(group, _)| group == "tables");
    let peers = tables.and_then(|(_, numbers)| numbers.get("peers")?.as_u64()).unwrap_or(0);
    let queues = settings.queue_count().into();
    let locked = LockedMemory::new(*locked_bytes, queues, settings.txring, false);
    memlock::check(report, Some(*pid), locked, peers);
}

/// The RDMA ports that a link could run on. Each of the others gets a note.
fn usable_ports(report: &mut Report) -> Vec<RdmaPort> {
    let (usable, others) = rdma_ports::all().into_iter().partition(RdmaPort::has_connections);
    for RdmaPort { name, .. } in others {
        let message =
            format!("the RDMA port {name} has no reliable connections, which a link needs");
        report.add(Status::Note, "device", message, None, None);
    }
    usable
}

/// Checks the underlay in this thread's namespace: for one address, or else for any.
pub(super) fn underlay(
    report: &mut Report,
    local: Option<IpAddr>,
    needs_rdma: bool,
) -> Result<Option<netdev::Port>, Failure> {
    let netlink = netlink()?;
    let addresses = netlink.addresses().map_err(Failure::cannot("list the addresses"))?;
    let device = |index| netlink.link(index).ok().flatten();
    let Some(local) = local else {
        let candidates = addresses.iter().filter(|it| !it.net.addr().is_loopback());
        let candidates: Vec<_> = candidates.filter_map(|it| device(it.index)).collect();
        let ports = usable_ports(report);
        module(report, "rdma_ucm", "rdma_cm", RDMA_CM);
        if ports.is_empty() {
            // A guess could open Soft-RoCE's port on a public network.
            let mut up = candidates.iter().filter(|it| it.is_up()).map(|it| it.name.as_str());
            let name = up.next().filter(|&first| up.all(|it| it == first)).unwrap_or("DEVICE");
            let message = "this host has no RDMA device for a link, so only `fabric tcp` can work";
            report.fault("device", message, add_rxe(report, name));
        }
        // One that works is enough.
        let status =
            if ports.iter().any(RdmaPort::is_active) { Status::Note } else { Status::Fault };
        ports.iter().for_each(|port| examine(port, report, status, port.netdevs.first()));
        return Ok(None);
    };

    let holder = port_of(&netlink, local).map_err(Failure::cannot("list the addresses"))?;
    let Some(holder) = holder else {
        let near = addresses.iter().find(|it| it.net.contains(&local));
        let near = near.and_then(|it| {
            Some((it.net.prefix_len().to_string(), quoted(&device(it.index)?.name)))
        });
        let (length, name) = near.unwrap_or_else(|| ("LENGTH".into(), "DEVICE".into()));
        // It may be another host's address, given by mistake, and adding it would take its traffic.
        let cure =
            format!("! ping -c 1 -W 1 {local} && ip address add {local}/{length} dev {name}");
        report.fault("address", format!("{local} is not an address of this host"), cure);
        return Ok(None);
    };
    report.ok("address", format!("{local} is on {}", holder.name));
    if needs_rdma {
        rdma(report, local, &holder);
    } else if !holder.is_up {
        report.fault("port", format!("{} is down", holder.name), set_up(&holder.name));
    }
    if holder.is_up && !holder.has_carrier {
        let message = format!("{} has no carrier; check its cable and the switch", holder.name);
        report.add(Status::Fault, "port", message, None, None);
    }
    Ok(Some(holder))
}

fn rdma(report: &mut Report, local: IpAddr, netdev::Port { name, mtu, .. }: &netdev::Port) {
    let is_loaded = module(report, "rdma_ucm", "rdma_cm", RDMA_CM);
    let port = usable_ports(report).into_iter().find(|port| port.netdevs.contains(name));
    let opens = is_loaded && try_adapter(local, &Settings::default().trial_plan(u64::MAX)).is_ok();
    // RoCE lists every device that it serves. Where there is no RDMA device, the cure is Soft-RoCE.
    let is_roce = port.as_ref().map_or(!opens, |port| port.transport == Transport::Roce);
    match port {
        Some(port) => {
            examine(&port, report, Status::Fault, Some(name));
            if is_roce && !port.is_hardware {
                soft_roce(report, &port, name);
            }
            if is_loaded && port.is_active() && !opens {
                let message =
                    format!("libibverbs cannot open {}; it may lack the provider", port.name);
                report.fault("device", message, "apt-get install ibverbs-providers");
            }
        }
        None if opens => report.ok("device", format!("{local} has an RDMA device")),
        None => report.fault(
            "device",
            format!("{name}, which has {local}, has no RDMA device"),
            add_rxe(report, name),
        ),
    }
    if is_roce {
        roce_mtu(report, name, *mtu);
    }
}

/// Soft-RoCE never recovers if its network device refuses one connection message.
fn soft_roce(report: &mut Report, port: &RdmaPort, netdev: &str) {
    let device = port.name.rsplit_once('/').unwrap_or_default().0;
    match netdev::rdma::is_jammed(device) {
        Ok(false) => {}
        Ok(true) => {
            let message = format!(
                "Soft-RoCE has jammed on {device}: no program can make a connection there. The cure also \
                 ends the connections that are still open on it"
            );
            let (device, netdev) = (quoted(device), quoted(netdev));
            let cure = format!(
                "rdma link delete {device} && rdma link add {device} type rxe netdev {netdev}"
            );
            report.fault("device", message, cure);
        }
        Err(error) => {
            let message = format!("cannot tell whether Soft-RoCE has jammed on {device}: {error}");
            report.add(Status::Note, "device", message, None, None);
        }
    }
}

/// Only RoCE takes the size of its packets from the network device's MTU.
fn roce_mtu(report: &mut Report, name: &str, mtu: u32) {
    if mtu < ROOMY_MTU {
        // Every Ethernet carries 1500 bytes. More would cut the host off, unless its switch agrees.
        let (status, effect, cure) = if mtu < LEAST_MTU {
            let cure = format!("ip link set dev {} mtu 1500", quoted(name));
            (Status::Fault, "too small for RoCE", Some(cure))
        } else {
            (Status::Note, "slow for RoCE", None)
        };
        let message = format!(
            "{name} has mtu {mtu}, which is {effect}; {ROOMY_MTU} or more is best, on every switch \
             first and then on every host"
        );
        report.add(status, "mtu", message, cure, None);
    } else {
        report.ok("mtu", format!("{name} has mtu {mtu}"));
    }
}

fn set_up(netdev: &str) -> String {
    format!("ip link set dev {} up", quoted(netdev))
}

fn add_rxe(report: &Report, netdev: &str) -> String {
    let is_free = |name: &String| {
        !report.has_cure_with(name) && !Path::new("/sys/class/infiniband").join(name).exists()
    };
    let name = (0..1000).map(|n| format!("rxe{n}")).find(is_free).unwrap_or_default();
    format!("rdma link add {name} type rxe netdev {}", quoted(netdev))
}

fn examine(port: &RdmaPort, report: &mut Report, status: Status, netdev: Option<&String>) {
    let RdmaPort { name, state, .. } = port;
    if port.is_active() {
        return report.ok("port", format!("the RDMA port {name} is active"));
    }
    let (hint, cure) = match state.as_str() {
        // One that is started here may lack the fabric's partitions, and would then join them all.
        "INIT" => ("the fabric has no subnet manager, so start it where it is configured", None),
        _ => ("check its cable too", netdev.map(|netdev| set_up(netdev))),
    };
    let message = format!("the RDMA port {name} is in state {state}; {hint}");
    report.add(status, "port", message, cure, None);
}
