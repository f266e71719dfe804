//! Whether a process may lock the memory that a link needs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Pid, Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::report::Report;
use crate::rail::LockedMemory;

/// The kernel gives the initial user namespace this inode number on every host.
const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

/// Checks the limit of a daemon, or with `None` the limit that this shell would give a new daemon.
pub(super) fn check(report: &mut Report, daemon: Option<u32>, locked: LockedMemory, peers: u64) {
    let needed = locked.needed_kibibytes(peers);
    let pid = daemon.and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    let has_capability =
        capabilities(pid).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let is_exempt = has_capability && !is_in_user_namespace(daemon);
    let Some(limit) = limit_kibibytes(daemon).filter(|&limit| limit < needed && !is_exempt) else {
        return report.ok("memlock", format!("a link may lock the {needed} KiB that it needs"));
    };
    let link = if peers > 1 { format!("a link with {peers} peers") } else { "a link".into() };
    let note = if has_capability {
        "; CAP_IPC_LOCK does not lift the limit in a user namespace, and the hard limit can only \
         be raised from outside it"
    } else {
        ""
    };
    let process = daemon.map_or("$$".into(), |pid| pid.to_string());
    report.fault(
        "memlock",
        format!("the locked-memory limit is {limit} KiB, and {link} needs {needed} KiB{note}"),
        format!("prlimit --pid {process} --memlock={}", locked.advised_kibibytes(peers) * 1024),
    );
}

/// `None` if there is no limit, or if it cannot be read.
fn limit_kibibytes(daemon: Option<u32>) -> Option<u64> {
    let bytes = match daemon {
        None => getrlimit(Resource::Memlock).current?,
        Some(pid) => {
            let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
            let row = limits.lines().find_map(|line| line.strip_prefix("Max locked memory"))?;
            row.split_whitespace().next()?.parse().ok()?
        }
    };
    Some(bytes / 1024)
}

fn is_in_user_namespace(daemon: Option<u32>) -> bool {
    let process = daemon.map_or("self".into(), |pid| pid.to_string());
    fs::metadata(format!("/proc/{process}/ns/user"))
        .is_ok_and(|namespace| namespace.ino() != INITIAL_USER_NAMESPACE)
}
