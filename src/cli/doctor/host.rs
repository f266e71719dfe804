//! Checks of the capabilities and kernel modules that a link needs.

use std::fs;
use std::path::Path;

use rustix::thread::{CapabilitySet, capabilities};

use super::report::Report;

/// The character device through which librdmacm makes connections.
pub(super) const RDMA_CM_NODE: &str = "/dev/infiniband/rdma_cm";

/// Returns false if this user may not create network devices.
pub(super) fn check_privileges(report: &mut Report) -> bool {
    let is_privileged =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_ADMIN));
    if is_privileged {
        report.ok("privileges", "this user may create network devices");
    } else {
        let message = "this user lacks CAP_NET_ADMIN, which is needed to create a link and to test \
                       its peers";
        report.fault_with_fix("privileges", message, "sudo ibtun doctor");
    }
    is_privileged
}

pub(super) fn check_tun(report: &mut Report) {
    check_module(report, "tun", "/dev/net/tun", "create a link");
}

/// Returns false if RDMA's connection manager is not available.
pub(super) fn check_rdma_cm(report: &mut Report) -> bool {
    check_module(report, "rdma_ucm", RDMA_CM_NODE, "make RDMA connections")
}

/// Checks that `node`, the character device of a module, exists. `purpose` says what it is needed
/// for.
fn check_module(report: &mut Report, module: &str, node: &str, purpose: &str) -> bool {
    if Path::new(node).exists() {
        report.ok("modules", format!("{node} exists"));
        return true;
    }
    let (directory, name) = node.rsplit_once('/').unwrap_or_default();
    // sysfs has the device's number as soon as the module is loaded.
    if let Ok(number) = fs::read_to_string(format!("/sys/class/misc/{name}/dev")) {
        let message = format!(
            "{node} is missing, so ibtun cannot {purpose}. If this is a container, pass the device \
             into it"
        );
        let number = number.trim().replace(':', " ");
        let fix = format!("mkdir -p {directory} && mknod -m 666 {node} c {number}");
        report.fault_with_fix("modules", message, fix);
    } else {
        let message =
            format!("the kernel module {module} is not loaded, so ibtun cannot {purpose}");
        report.fault_with_fix("modules", message, format!("modprobe {module}"));
    }
    false
}
