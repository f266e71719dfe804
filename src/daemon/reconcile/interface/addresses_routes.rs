//! Adds and deletes the device's addresses and routes, which are together called items.
//!
//! A change has two halves. [`Interface::add`] can fail and can be rolled back. [`Interface::prune`]
//! cannot be rolled back, so it runs only after the change is saved.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use super::Interface;
use crate::netdev::{IpConfigChange, IpConfigItem, ip_config_changes, present_items};
use crate::util::error::Failure;

/// The items without which a change fails. If any other item cannot be added, that is only logged,
/// because the link was already working without it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Required {
    Nothing,
    /// The items that ibtun has not assigned to the device before.
    New,
    /// The new items, and every address.
    NewAndAddresses,
}

/// An addition or deletion that the kernel refused.
struct FailedStep {
    step: IpConfigChange,
    error: io::Error,
}

impl Interface {
    /// Adds the wanted items that the device lacks. It deletes nothing.
    pub(crate) fn add(
        &mut self,
        wanted: &[IpConfigItem],
        required: Required,
    ) -> Result<(), Failure> {
        let steps = self.missing_items(wanted)?;
        let mut failures = self.run_steps(&steps);
        let failed: BTreeSet<IpConfigItem> = failures.iter().map(FailedStep::item).collect();
        // The kernel may refuse a route whose gateway is still an address of the device. If that
        // address is about to be deleted, `prune` adds the route afterwards.
        let obsolete: BTreeSet<IpAddr> = self.addresses_to_delete(wanted).collect();
        failures.retain(|failure| {
            !matches!(failure.item(), IpConfigItem::Route(_, gateway) if obsolete.contains(&gateway))
        });

        let is_required = |item: IpConfigItem| match (item, required) {
            (_, Required::Nothing) => false,
            (IpConfigItem::Address(_), Required::NewAndAddresses) => true,
            _ => !self.assigned.contains(&item),
        };
        let fatal = failures.iter().find(|failure| is_required(failure.item()));
        self.assigned.extend(steps.into_iter().map(item_of).filter(|item| !failed.contains(item)));
        if let Some(fatal) = fatal {
            return Err(fatal.to_failure());
        }
        log_failures(&failures);
        Ok(())
    }

    /// Deletes the items that ibtun assigned and that are not wanted. It only logs its failures.
    ///
    /// This cannot be undone, because the kernel deletes the user's own routes together with the
    /// device's last address.
    pub(crate) fn prune(&mut self, wanted: &[IpConfigItem]) {
        let deletes_address = self.addresses_to_delete(wanted).next().is_some();
        if deletes_address {
            // If this fails, the kernel deletes the subnet's other addresses too. Those of ibtun are
            // then added again below.
            let _ = self.netlink.promote_secondaries(self.info.index);
        }
        let before = std::mem::replace(&mut self.assigned, wanted.iter().copied().collect());
        let steps: Vec<_> =
            before.difference(&self.assigned).copied().map(IpConfigChange::Delete).collect();
        let failures = self.run_steps(&steps);
        self.assigned.extend(failures.iter().map(FailedStep::item));
        log_failures(&failures);
        if deletes_address {
            // The kernel may have deleted other addresses and routes along with it.
            self.add_or_log(wanted);
        }
    }

    /// Adds the IPv6 addresses and the routes again. The kernel deletes them when the device goes
    /// down, and deletes those for IPv6 when the MTU is too small.
    pub(crate) fn restore(&mut self, mut wanted: Vec<IpConfigItem>) {
        wanted.retain(|item| item.needs_ipv6() || matches!(item, IpConfigItem::Route(..)));
        self.add_or_log(&wanted);
        self.assigned.extend(wanted);
    }

    fn addresses_to_delete(&self, wanted: &[IpConfigItem]) -> impl Iterator<Item = IpAddr> {
        self.assigned.iter().filter_map(|item| match item {
            IpConfigItem::Address(net) if !wanted.contains(item) => Some(net.addr()),
            _ => None,
        })
    }

    fn add_or_log(&self, wanted: &[IpConfigItem]) {
        match self.missing_items(wanted) {
            Ok(steps) => log_failures(&self.run_steps(&steps)),
            Err(failure) => tracing::warn!("{failure}"),
        }
    }

    /// The steps that add the wanted items that the kernel does not have.
    fn missing_items(&self, wanted: &[IpConfigItem]) -> Result<Vec<IpConfigChange>, Failure> {
        let present = present_items(&self.netlink, self.files.index());
        let present = present.map_err(Failure::cannot("list the addresses and routes"))?;
        let mut steps = ip_config_changes(wanted, &BTreeSet::new(), &present);
        // The kernel refuses routes through a device that is down.
        steps.retain(|step| {
            self.info.is_up() || !matches!(step, IpConfigChange::Add(IpConfigItem::Route(..)))
        });
        Ok(steps)
    }

    /// Runs every step, even after one has failed, and returns the failures.
    fn run_steps(&self, steps: &[IpConfigChange]) -> Vec<FailedStep> {
        let mut failures = Vec::new();
        for &step in steps {
            if let Err(error) = step.apply(&self.netlink, self.files.index()) {
                failures.push(FailedStep { step, error });
            }
        }
        failures
    }
}

impl FailedStep {
    fn item(&self) -> IpConfigItem {
        item_of(self.step)
    }

    fn to_failure(&self) -> Failure {
        let code = self.error.raw_os_error();
        let error = code.map_or(self.error.kind().into(), io::Error::from_raw_os_error);
        match self.step {
            IpConfigChange::Add(item) if item.needs_ipv6() && code == Some(libc::EACCES) => {
                Failure::refused(format!(
                    "cannot add the {item}, as IPv6 is off; see `sysctl -a -r disable_ipv6`"
                ))
            }
            IpConfigChange::Add(item) => Failure::cannot(format!("add the {item}"))(error),
            IpConfigChange::Delete(item) => Failure::cannot(format!("delete the {item}"))(error),
        }
    }
}

fn item_of(step: IpConfigChange) -> IpConfigItem {
    let (IpConfigChange::Add(item) | IpConfigChange::Delete(item)) = step;
    item
}

fn log_failures(failures: &[FailedStep]) {
    match failures {
        [] => {}
        [only] => tracing::warn!("{}", only.to_failure()),
        [first, more @ ..] => {
            tracing::warn!("{}; {} more have failed too", first.to_failure(), more.len());
        }
    }
}
