//! The findings of `doctor`.

use std::fmt::Display;
use std::net::IpAddr;

use serde::Serialize;
use serde_json::json;

use crate::cli::options::Options;
use crate::cli::output::{Row, render, word};
use crate::netdev::Namespace;
use crate::util::failure::Failure;
use crate::util::shell_quote::quoted;

/// The programs in cures that act on the network namespace in which they run.
const NETWORK_TOOLS: [&str; 8] =
    ["ip", "sysctl", "rdma", "nft", "iptables", "ip6tables", "ufw", "firewall-cmd"];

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
    /// A command for root, on the host with the address `on`, or else on this one.
    cure: Option<String>,
    on: Option<IpAddr>,
    /// With `-all`, the namespace of the link that it is about.
    netns: Option<String>,
}

#[derive(Default)]
pub(super) struct Report {
    findings: Vec<Finding>,
    /// The path of the namespace that is being checked, unless it is the caller's.
    cure_namespace: Option<String>,
    netns: Option<String>,
}

impl Report {
    pub(super) fn add(
        &mut self,
        status: Status,
        check: &'static str,
        message: impl Display,
        cure: Option<String>,
        on: Option<IpAddr>,
    ) {
        let (message, netns) = (message.to_string(), self.netns.clone());
        let cure = cure.map(|cure| if on.is_none() { self.in_cure_namespace(cure) } else { cure });
        // Links may share an underlay.
        if self.findings.iter().all(|it| (&it.message, &it.netns) != (&message, &netns)) {
            self.findings.push(Finding { check, status, message, cure, on, netns });
        }
    }

    /// The findings from now on are about a link in this other namespace.
    pub(super) fn set_netns(&mut self, netns: Option<&str>) {
        self.netns = netns.map(String::from);
    }

    /// The cures from now on are for the devices in this namespace, or else in the caller's.
    pub(super) fn set_cure_namespace(&mut self, namespace: Option<&Namespace>, caller: &Namespace) {
        let other = namespace.filter(|namespace| namespace.identity() != caller.identity());
        self.cure_namespace =
            other.and_then(Namespace::path).map(|path| path.to_string_lossy().into_owned());
    }

    /// In the caller's namespace, the cure could change another device that has the same name.
    fn in_cure_namespace(&self, cure: String) -> String {
        let mut programs = cure.split(" && ").filter_map(|command| command.split(' ').next());
        match &self.cure_namespace {
            Some(path) if programs.any(|program| NETWORK_TOOLS.contains(&program)) => {
                let is_compound = cure.contains(" && ");
                let command = if is_compound { format!("sh -c {}", quoted(&cure)) } else { cure };
                format!("nsenter --net={} {command}", quoted(path))
            }
            _ => cure,
        }
    }

    pub(super) fn ok(&mut self, check: &'static str, message: impl Display) {
        self.add(Status::Ok, check, message, None, None);
    }

    pub(super) fn fault(&mut self, check: &'static str, message: impl Display, cure: impl Display) {
        self.add(Status::Fault, check, message, Some(cure.to_string()), None);
    }

    /// Whether a cure has this word.
    pub(super) fn has_cure_with(&self, word: &str) -> bool {
        self.findings
            .iter()
            .filter_map(|it| it.cure.as_ref())
            .any(|it| it.split(' ').any(|it| it == word))
    }

    /// Its text, and a failure if it has a fault.
    pub(super) fn finish(&self, options: &Options) -> (String, Option<Failure>) {
        let faults = self.findings.iter().filter(|it| it.status == Status::Fault).count();
        let rows = self.findings.iter().map(|finding| {
            let status = if finding.status == Status::Fault {
                "FAULT".into()
            } else {
                word(&finding.status)
            };
            let netns = finding.netns.as_ref().map(|it| format!("[netns {it}] "));
            let mut row =
                Row::new(format!("{status:<5} {}{}", netns.unwrap_or_default(), finding.message));
            if let Some(cure) = &finding.cure {
                let on = finding.on.map(|host| format!(" on {host}")).unwrap_or_default();
                row.command(&format!("  cure{on}: {cure}"));
            }
            row.keys(json!(finding));
            row
        });
        let plural = if faults == 1 { "" } else { "s" };
        let has_cures = self.findings.iter().any(|it| it.cure.is_some());
        let advice = if has_cures { "; the cures are to be run as root" } else { "" };
        let failure = Failure::refused(format!("{faults} fault{plural}{advice}"));
        (render(rows.collect(), options), (faults > 0).then_some(failure))
    }
}
