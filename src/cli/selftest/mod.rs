//! `selftest`: runs two links on this host, over its real adapter, and says whether they work.
//!
//! The daemons run in the caller's namespace, because the adapter is there. Their devices are in
//! unnamed namespaces, and their files are in a file system that is not mounted anywhere. Only this
//! process keeps those alive, and a daemon exits when its device's namespace is abandoned. So
//! nothing is left behind, even if this process is killed.

mod accounting;
mod checks;
mod daemon;
mod link;
mod pair;
mod report;
mod traffic;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rustix::thread::{CapabilitySet, capabilities};

use crate::cli::grammar::Options;
use crate::cli::rdma_ports::{self, RdmaPort};
use crate::cli::target::netlink;
use crate::config::{Changes, FabricChoice, Settings};
use crate::netdev::{LinkInfo, Local};
use crate::packet::is_link_local;
use crate::util::error::Failure;
use pair::{DeferredSignals, Pair};
use report::SelftestReport;

/// Runs the test. Returns the report's text, and a failure if the verdict is FAIL. If the links
/// cannot even start, that is an error and there is no report.
pub(super) fn run(
    changes: &Changes,
    options: &Options,
) -> Result<(String, Option<Failure>), Failure> {
    let settings = Settings::default().with(changes)?;
    let needed = CapabilitySet::NET_ADMIN | CapabilitySet::SYS_ADMIN;
    if !capabilities(None).is_ok_and(|sets| sets.effective.contains(needed)) {
        return Err(Failure::refused(
            "the test needs CAP_NET_ADMIN and CAP_SYS_ADMIN; run as root, for example with sudo",
        ));
    }
    let is_chosen = settings.local.is_empty();
    let local = match settings.local[..] {
        [] => choose_address(settings.fabric, options)?,
        [Local::Address(address)] => address,
        _ => {
            return Err(Failure::mistake(
                "`selftest` tests one adapter at a time; give `local` exactly one IP address",
            ));
        }
    };
    let mut changes = changes.clone();
    changes.retain(|(name, _)| name != "local");

    // This is created before the links, so that it is dropped after them.
    let signals = DeferredSignals::defer().map_err(Failure::cannot("catch signals"))?;
    let pair = Pair::start(local, &changes, &signals)?;
    let [first, _] = pair.links();
    let mut report = SelftestReport::new(first.status().map_err(Failure::refused)?, is_chosen);
    checks::run(&pair, &mut report);
    report.add("daemons", pair.end().map(|()| "both exited cleanly on SIGTERM".into()));
    if report.has_fault() {
        for link in pair.links() {
            report.add_log(link.name(), &link.daemon().log());
        }
    }
    Ok(report.finish(options))
}

/// Chooses the address to test, if the user has given none.
fn choose_address(fabric: FabricChoice, options: &Options) -> Result<IpAddr, Failure> {
    match (fabric, options.ipv6) {
        (FabricChoice::Verbs | FabricChoice::Auto, _) => address_with_active_port(options),
        (FabricChoice::Tcp, Some(true)) => Ok(Ipv6Addr::LOCALHOST.into()),
        (FabricChoice::Tcp, _) => Ok(Ipv4Addr::LOCALHOST.into()),
    }
}

/// An address on an active RDMA port. Hardware is preferred to software, and then IPv4 to IPv6.
fn address_with_active_port(options: &Options) -> Result<IpAddr, Failure> {
    let mut ports = rdma_ports::all();
    if ports.is_empty() {
        return Err(Failure::refused(
            "this host has no RDMA device to test; run `ibtun doctor` to see why, or use `fabric tcp`",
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
    candidates.into_iter().min().map(|(_, ip)| ip).ok_or_else(|| {
        Failure::refused("no address has an active RDMA port; run `ibtun doctor` to see why")
    })
}
