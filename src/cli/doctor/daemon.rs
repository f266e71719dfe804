//! Checks of a link's daemon: whether it runs, answers, and has file descriptors left.

use std::fs;
use std::path::Path;

use super::link::CheckedLink;
use super::memlock;
use super::report::Report;
use crate::api::{LinkStatus, Request};
use crate::config::FabricChoice;
use crate::util::error::Failure;
use crate::util::open_files;
use crate::util::shell_quote::{self, quoted};

/// The limit on open files that the systemd unit sets. A fix that must raise the hard limit raises
/// it to at least this.
const UNIT_FILE_LIMIT: u64 = 524_288;

/// Asks the daemon, whose process id is `pid`, for the link's status. Returns `None` if the daemon
/// has a fault that makes further checks pointless.
pub(super) fn check(
    report: &mut Report,
    link: &CheckedLink<'_>,
    pid: Option<u32>,
) -> Result<Option<LinkStatus>, Failure> {
    let dev = link.dev;
    match (link.target.ask::<LinkStatus>(&Request::ShowLink), pid) {
        (Ok(Some(status)), _) => match status.out_of_descriptors {
            None => return Ok(Some(status)),
            // Every handshake would fail, and further checks would blame the peers for that.
            Some(limit) => report_out_of_descriptors(report, dev, pid.unwrap_or(status.pid), limit),
        },
        (Err(failure), _) if failure == link.target.client().version_mismatch() => {
            let message = format!(
                "the daemon of {dev} runs another version of ibtun, so this program cannot talk to it"
            );
            report.fault_with_fix("daemon", message, link.command("restart"));
        }
        (Err(_), Some(pid)) => report_unresponsive(report, dev, pid),
        _ => report_missing(report, link)?,
    }
    Ok(None)
}

fn report_missing(report: &mut Report, link: &CheckedLink<'_>) -> Result<(), Failure> {
    let CheckedLink { dev, saved, settings, ibtun, .. } = link;
    let unit_config = format!("/etc/ibtun/{dev}.toml");
    let is_systemd_unit = saved.config.as_deref() == Some(Path::new(&unit_config))
        && Path::new("/run/systemd/system").exists();
    let fix = if is_systemd_unit {
        format!("systemctl restart {}", quoted(&format!("ibtun@{dev}")))
    } else if let Some(netns) = &saved.netns {
        format!("ibtun link add {} netns {}", shell_quote::new_link(dev), quoted(netns))
    } else {
        format!("{ibtun} link add {}", shell_quote::new_link(dev))
    };
    let message = format!("{dev} carries no traffic, because it has no daemon");
    report.fault_with_fix("daemon", message, fix);
    if settings.fabric == FabricChoice::Tcp {
        return Ok(());
    }
    // The fix would fail if a new daemon could not lock its buffers.
    let check = || {
        memlock::check_shell(report, settings, saved.neighbours.len());
        Ok(())
    };
    link.daemon_namespace.within(check).map_err(Failure::cannot("enter the daemon's namespace"))
}

/// Reports a daemon that runs but does not answer, with the cause if `/proc` shows one.
fn report_unresponsive(report: &mut Report, dev: &str, pid: u32) {
    let symptom = format!("the daemon of {dev} does not answer");
    if proc_row(pid, "status", "State:").first().is_some_and(|state| state == "T") {
        let message = format!("{symptom}, because a signal has stopped it");
        return report.fault_with_fix("daemon", message, format!("kill -CONT {pid}"));
    }
    let open = fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
    if let Some(limit) = ProcessLimit::read(pid, "Max open files").soft
        && open as u64 >= limit
    {
        return report_out_of_descriptors(report, dev, pid, limit);
    }
    let advice = format!("Read its log, and check whether process {pid} gets any CPU time");
    report.fault("daemon", format!("{symptom}. {advice}"));
}

fn report_out_of_descriptors(report: &mut Report, dev: &str, pid: u32, limit: u64) {
    // The fix sets the hard limit too. It must not lower that, because only a privileged process
    // could raise it again.
    let hard = ProcessLimit::read(pid, "Max open files").hard.unwrap_or_default();
    let raised =
        if hard / 2 >= limit { hard } else { UNIT_FILE_LIMIT.max(limit.saturating_mul(2)) };
    let message = format!(
        "{dev}: {}, so it cannot make or accept connections. The fix raises the limit of the \
         running daemon. Also raise it in the service or shell that starts the daemon",
        open_files::shortage(limit)
    );
    report.fault_with_fix("descriptors", message, format!("prlimit --pid {pid} --nofile={raised}"));
}

/// A resource limit of another process. A value is `None` if it is unlimited or cannot be read.
pub(super) struct ProcessLimit {
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

impl ProcessLimit {
    /// Reads the limit that has this name in `/proc/PID/limits`.
    pub(super) fn read(pid: u32, name: &str) -> Self {
        let mut values = proc_row(pid, "limits", name).into_iter().map(|word| word.parse().ok());
        Self { soft: values.next().flatten(), hard: values.next().flatten() }
    }
}

/// The words that follow `heading` on a line of one of a process's files in `/proc`.
fn proc_row(pid: u32, file: &str, heading: &str) -> Vec<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let row = text.lines().find_map(|line| line.strip_prefix(heading)).unwrap_or_default();
    row.split_whitespace().map(String::from).collect()
}
