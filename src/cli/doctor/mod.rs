//! `doctor`: what is wrong, and the command that cures it.

mod host;
mod link;
mod other_fabric;
mod peers;

use std::fmt::Display;
use std::net::IpAddr;

use serde::Serialize;
use serde_json::json;

use super::output::{Row, render, word};
use super::{Options, Target};
use crate::config::Settings;
use crate::failure::Failure;
use crate::netdev::Namespace;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// It works, but could work better.
    Note,
    Fault,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    message: String,
    /// A command for root, on the host with the address `on`, or else on this one.
    cure: Option<String>,
    on: Option<IpAddr>,
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn add(
        &mut self,
        status: Status,
        check: &'static str,
        message: impl Display,
        cure: Option<String>,
        on: Option<IpAddr>,
    ) {
        let message = message.to_string();
        // Links may share an underlay.
        if self.0.iter().all(|it| it.message != message) {
            self.0.push(Finding { check, status, message, cure, on });
        }
    }

    fn ok(&mut self, check: &'static str, message: impl Display) {
        self.add(Status::Ok, check, message, None, None);
    }

    fn fault(&mut self, check: &'static str, message: impl Display, cure: impl Display) {
        self.add(Status::Fault, check, message, Some(cure.to_string()), None);
    }
}

/// A word as a shell must be given it.
fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into()
}

/// The report, and a failure if it has a fault. `home` is the namespace of the caller, before `-n`.
pub(super) fn run(
    local: Option<IpAddr>,
    home: &Namespace,
    options: &Options,
) -> Result<(String, Option<Failure>), Failure> {
    let (mut report, targets) = (Report::default(), Target::select(None)?);
    let is_privileged = host::privileges(&mut report);
    host::tun(&mut report);
    if local.is_some() || targets.is_empty() {
        host::locked_memory(&mut report, &Settings::default());
        host::underlay(&mut report, local, true)?;
    }
    for target in targets.iter().filter(|_| local.is_none()) {
        link::examine(&mut report, target, home, is_privileged, options)?;
    }

    let faults = report.0.iter().filter(|it| it.status == Status::Fault).count();
    let rows = report.0.iter().map(|finding| {
        let mut row = Row::default();
        let status =
            if finding.status == Status::Fault { "FAULT".into() } else { word(&finding.status) };
        row.text = format!("{status:<5} {}", finding.message);
        if let Some(cure) = &finding.cure {
            let on = finding.on.map(|host| format!(" on {host}")).unwrap_or_default();
            row.line(format!("  cure{on}: {cure}"));
        }
        row.keys(json!(finding));
        row
    });
    let plural = if faults == 1 { "" } else { "s" };
    let failure =
        Failure::refused(format!("{faults} fault{plural}; the cures are to be run as root"));
    Ok((render(rows.collect(), options), (faults > 0).then_some(failure)))
}
