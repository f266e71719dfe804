//! Collects the findings of `doctor`, and prints them as text or JSON.

use std::fmt::Display;
use std::net::IpAddr;

use serde::Serialize;
use serde_json::json;

use crate::cli::grammar::Options;
use crate::cli::output::{Row, render, state_name};
use crate::netdev::Namespace;
use crate::util::error::Failure;
use crate::util::shell_quote::quoted;

/// The programs in fixes that act on the network namespace in which they run.
const NETWORK_TOOLS: [&str; 8] =
    ["ip", "sysctl", "rdma", "nft", "iptables", "ip6tables", "ufw", "firewall-cmd"];

/// The fix for a problem whose cause only the peer's own checks can show.
pub(super) const RUN_DOCTOR: &str = "ibtun doctor";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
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
    /// A command to run as root, on the host with the address `on`, or else on this host.
    #[serde(rename = "cure")]
    fix: Option<String>,
    on: Option<IpAddr>,
    /// With `-all`, the namespace of the link that it is about.
    netns: Option<String>,
}

#[derive(Default)]
pub(super) struct Report {
    findings: Vec<Finding>,
    /// The path of the namespace that is being checked, unless it is the caller's.
    fix_namespace: Option<String>,
    netns: Option<String>,
}

impl Report {
    pub(super) fn ok(&mut self, check: &'static str, message: impl Display) {
        self.add(Status::Ok, check, message, None);
    }

    pub(super) fn note(&mut self, check: &'static str, message: impl Display) {
        self.add(Status::Note, check, message, None);
    }

    /// Adds a fault that no single command fixes.
    pub(super) fn fault(&mut self, check: &'static str, message: impl Display) {
        self.add(Status::Fault, check, message, None);
    }

    pub(super) fn fault_with_fix(
        &mut self,
        check: &'static str,
        message: impl Display,
        fix: impl Display,
    ) {
        self.add(Status::Fault, check, message, Some(fix.to_string()));
    }

    /// Adds a finding whose fix, if it has one, is to be run on this host.
    pub(super) fn add(
        &mut self,
        status: Status,
        check: &'static str,
        message: impl Display,
        fix: Option<String>,
    ) {
        let fix = fix.map(|fix| self.in_fix_namespace(fix));
        self.push(Finding {
            check,
            status,
            message: message.to_string(),
            fix,
            on: None,
            netns: self.netns.clone(),
        });
    }

    /// Adds a finding whose fix is to be run on the host with the address `peer`.
    pub(super) fn add_with_fix_at_peer(
        &mut self,
        status: Status,
        check: &'static str,
        message: String,
        fix: &str,
        peer: IpAddr,
    ) {
        let netns = self.netns.clone();
        self.push(Finding { check, status, message, fix: Some(fix.into()), on: Some(peer), netns });
    }

    /// Links may share an underlay, so the same finding can come up again. It is reported once.
    fn push(&mut self, finding: Finding) {
        let is_same = |it: &Finding| it.message == finding.message && it.netns == finding.netns;
        if !self.findings.iter().any(is_same) {
            self.findings.push(finding);
        }
    }

    /// Labels the following findings as being about a link in this other namespace.
    pub(super) fn set_netns(&mut self, netns: Option<&str>) {
        self.netns = netns.map(String::from);
    }

    /// Makes the following fixes act on this namespace, or on the caller's if it is `None`.
    pub(super) fn set_fix_namespace(&mut self, namespace: Option<&Namespace>, caller: &Namespace) {
        let other = namespace.filter(|namespace| namespace.identity() != caller.identity());
        self.fix_namespace =
            other.and_then(Namespace::path).map(|path| path.to_string_lossy().into_owned());
    }

    /// Wraps a fix in `nsenter` if it is meant for another namespace. In the caller's namespace, it
    /// could change a different device that has the same name.
    fn in_fix_namespace(&self, fix: String) -> String {
        let mut programs = fix.split(" && ").filter_map(|command| command.split(' ').next());
        match &self.fix_namespace {
            Some(path) if programs.any(|program| NETWORK_TOOLS.contains(&program)) => {
                let is_compound = fix.contains(" && ");
                let command = if is_compound { format!("sh -c {}", quoted(&fix)) } else { fix };
                format!("nsenter --net={} {command}", quoted(path))
            }
            _ => fix,
        }
    }

    /// Whether any fix so far contains this word.
    pub(super) fn has_fix_with(&self, word: &str) -> bool {
        self.findings
            .iter()
            .filter_map(|it| it.fix.as_ref())
            .any(|it| it.split(' ').any(|it| it == word))
    }

    /// The report's text, and a failure if the report has a fault.
    pub(super) fn finish(&self, options: &Options) -> (String, Option<Failure>) {
        let faults = self.findings.iter().filter(|it| it.status == Status::Fault).count();
        let rows = self.findings.iter().map(|finding| {
            let status = if finding.status == Status::Fault {
                "FAULT".into()
            } else {
                state_name(&finding.status)
            };
            let netns = finding.netns.as_ref().map(|it| format!("[netns {it}] "));
            let mut row =
                Row::new(format!("{status:<5} {}{}", netns.unwrap_or_default(), finding.message));
            if let Some(fix) = &finding.fix {
                let on = finding.on.map(|host| format!(" on {host}")).unwrap_or_default();
                row.command(&format!("  fix{on}: {fix}"));
            }
            row.keys(json!(finding));
            row
        });
        let plural = if faults == 1 { "" } else { "s" };
        let has_fixes = self.findings.iter().any(|it| it.fix.is_some());
        let advice = if has_fixes { "; run the fixes as root" } else { "" };
        let failure = Failure::refused(format!("{faults} fault{plural}{advice}"));
        (render(rows.collect(), options), (faults > 0).then_some(failure))
    }
}
