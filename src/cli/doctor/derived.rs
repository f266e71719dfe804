//! The subnets in which a link has no address, and the host names that have none.

use super::report::{Report, Status};
use crate::api::{LinkStatus, MissingAddress};

/// `set` is how a command that changes the link begins.
pub(super) fn examine(report: &mut Report, dev: &str, status: &LinkStatus, set: &str) {
    for (name, why) in &status.unresolved {
        let message =
            format!("{dev}: the name {name} has no address: {why}; check DNS and /etc/hosts");
        report.add(Status::Fault, "name", message, None, None);
    }
    for MissingAddress { subnet, state, reason } in &status.missing_addresses {
        let message = format!("{dev} has no address in {subnet}: {reason}");
        let cure = state.is_fault().then(|| {
            // A setting that is named replaces its whole list, so the other values are repeated.
            let settings = &status.settings;
            let addresses = settings.address.iter().map(|it| format!("address {it}"));
            let others = settings.subnet.iter().filter(|it| *it != subnet);
            let mut subnets: Vec<_> = others.map(|it| format!("subnet {it}")).collect();
            if subnets.is_empty() {
                subnets.push("subnet none".into());
            }
            let kept: Vec<_> = addresses.chain(subnets).collect();
            format!("{set} address ADDRESS/LENGTH {}", kept.join(" "))
        });
        report.add(Status::Fault, "address", message, cure, None);
    }
}
