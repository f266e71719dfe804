//! Checks that a process may lock as much memory as a link needs.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Pid, Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::daemon::ProcessLimit;
use super::host::RDMA_CM_NODE;
use super::link::counter;
use super::report::Report;
use crate::api::LinkStatus;
use crate::config::Settings;
use crate::netdev::{Local, Netlink};
use crate::rail::{Adapter, LockedMemory, ReceiveChoice, ReceiveMode, try_adapter};

/// The kernel gives the initial user namespace this inode number on every host.
const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

/// Checks that this shell could start a link with these settings and this many permanent
/// neighbours.
pub(super) fn check_shell(report: &mut Report, settings: &Settings, neighbours: usize) {
    let peers = (neighbours + settings.peer.len()).max(1) as u64;
    let adapters = adapters(settings);
    let sizes = adapters.iter().map(|adapter| locked_on(Some(adapter), settings));
    let largest = sizes.max_by_key(|locked| locked.needed_kibibytes(peers));
    check_limit(report, None, largest.unwrap_or_else(|| locked_on(None, settings)), peers);
}

/// Checks that a running daemon can connect to all of its peers.
pub(super) fn check_daemon(report: &mut Report, status: &LinkStatus) {
    let LinkStatus { pid, settings, rails, locked_bytes, .. } = status;
    // A connection locks more memory only on hardware.
    if rails.iter().flat_map(|rail| &rail.adapter).all(|adapter| adapter.software) {
        return;
    }
    let queues = settings.queue_count().into();
    let locked = LockedMemory::new(*locked_bytes, queues, settings.txring, false);
    check_limit(report, Some(*pid), locked, counter(status, "tables", "peers"));
}

/// How much memory a link with these settings locks on this adapter, or on unknown hardware.
fn locked_on(adapter: Option<&Adapter>, settings: &Settings) -> LockedMemory {
    let guess =
        if settings.receive == ReceiveChoice::Own { ReceiveMode::Own } else { ReceiveMode::Shared };
    let buffers = settings.locked_bytes_with(adapter.map_or(guess, |it| it.receive));
    let is_software = adapter.is_some_and(|it| it.software);
    LockedMemory::new(buffers, settings.queue_count().into(), settings.txring, is_software)
}

/// The adapters that a link might use. If `local` names no explicit address, that is all of them.
fn adapters(settings: &Settings) -> Vec<Adapter> {
    // Opening an adapter would make the kernel load the module, and `doctor` must change nothing.
    if !Path::new(RDMA_CM_NODE).exists() {
        return Vec::new();
    }
    let mut addresses: Vec<_> = settings.locals().filter_map(Local::address).collect();
    if addresses.is_empty() {
        // One address on each device is enough.
        let mut by_device = BTreeMap::new();
        for address in Netlink::open().and_then(|netlink| netlink.addresses()).unwrap_or_default() {
            by_device.entry(address.index).or_insert(address.net.addr());
        }
        addresses = by_device.into_values().collect();
    }
    let adapter = |local| try_adapter(local, &settings.trial_plan(u64::MAX)).ok();
    addresses.into_iter().filter_map(adapter).collect()
}

/// Checks the limit of a daemon, or with `None` the limit that a new daemon would inherit.
fn check_limit(report: &mut Report, daemon: Option<u32>, locked: LockedMemory, peers: u64) {
    let needed = locked.needed_kibibytes(peers);
    let pid = daemon.and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    let has_capability =
        capabilities(pid).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let is_exempt = has_capability && !is_in_user_namespace(daemon);
    let Some(limit) = limit_kibibytes(daemon).filter(|&limit| limit < needed && !is_exempt) else {
        return report.ok("memlock", format!("a link may lock the {needed} KiB that it needs"));
    };
    let link = if peers > 1 { format!("a link with {peers} peers") } else { "a link".into() };
    let mut message = format!(
        "the locked-memory limit is {limit} KiB, but {link} needs {needed} KiB for its RDMA \
         buffers and connections"
    );
    if has_capability {
        message += ". CAP_IPC_LOCK does not lift this limit in a user namespace, and the hard \
                    limit can be raised only from outside the namespace";
    }
    let process = daemon.map_or("$$".into(), |pid| pid.to_string());
    let bytes = locked.advised_kibibytes(peers) * 1024;
    report.fault_with_fix("memlock", message, format!("prlimit --pid {process} --memlock={bytes}"));
}

/// `None` if there is no limit, or if it cannot be read.
fn limit_kibibytes(daemon: Option<u32>) -> Option<u64> {
    let bytes = match daemon {
        None => getrlimit(Resource::Memlock).current?,
        Some(pid) => ProcessLimit::read(pid, "Max locked memory").soft?,
    };
    Some(bytes / 1024)
}

fn is_in_user_namespace(daemon: Option<u32>) -> bool {
    let process = daemon.map_or("self".into(), |pid| pid.to_string());
    fs::metadata(format!("/proc/{process}/ns/user"))
        .is_ok_and(|namespace| namespace.ino() != INITIAL_USER_NAMESPACE)
}
