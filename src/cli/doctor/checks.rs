//! Which checks `doctor` makes.

use std::net::IpAddr;

use super::report::Report;
use super::{host, link};
use crate::cli::options::Options;
use crate::cli::target::Target;
use crate::config::Settings;
use crate::failure::Failure;
use crate::netdev::Namespace;

/// The report, and a failure if it has a fault. `home` is the namespace of the caller, before `-n`.
pub(in crate::cli) fn run(
    local: Option<IpAddr>,
    home: &Namespace,
    options: &Options,
) -> Result<(String, Option<Failure>), Failure> {
    let (mut report, targets) = (Report::default(), Target::select(None)?);
    let is_privileged = host::privileges(&mut report);
    host::tun(&mut report);
    if local.is_some() || targets.is_empty() {
        let mut settings = Settings::default();
        settings.local = local.unwrap_or(settings.local);
        host::locked_memory(&mut report, &settings);
        host::underlay(&mut report, local, true)?;
    }
    for target in targets.iter().filter(|_| local.is_none()) {
        link::examine(&mut report, target, home, is_privileged, options)?;
    }

    Ok(report.finish(options))
}
