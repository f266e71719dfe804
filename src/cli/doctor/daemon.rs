//! A daemon that does not answer, or that has run out of file descriptors.

use std::fs;

use super::report::{Report, Status};
use crate::util::open_files;

/// A cure raises the limit on open files to at least this, which is what the systemd unit has.
const AMPLE_FILES: u64 = 524_288;

/// Reports why the daemon of `dev` has not answered, as far as the kernel tells.
pub(super) fn silent(report: &mut Report, dev: &str, pid: u32) {
    let symptom = format!("the daemon of {dev} does not answer");
    if field(pid, "status", "State:", 0).as_deref() == Some("T") {
        let message = format!("{symptom}, as a signal has stopped it");
        return report.fault("daemon", message, format!("kill -CONT {pid}"));
    }
    let open = fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
    if let Some(limit) = file_limit(pid, 0).filter(|&limit| open as u64 >= limit) {
        return out_of_descriptors(report, dev, pid, limit);
    }
    let message = format!("{symptom}; see its log, and whether process {pid} gets any CPU time");
    report.add(Status::Fault, "daemon", message, None, None);
}

pub(super) fn out_of_descriptors(report: &mut Report, dev: &str, pid: u32, limit: u64) {
    // Never below the hard limit, since raising that again would need a capability.
    let hard = file_limit(pid, 1).unwrap_or_default();
    let raised = if hard / 2 >= limit { hard } else { AMPLE_FILES.max(limit.saturating_mul(2)) };
    let message = format!(
        "{dev}: {}, so it cannot make or accept connections. Raise the limit where the daemon is \
         started too",
        open_files::shortage(limit)
    );
    report.fault("descriptors", message, format!("prlimit --pid {pid} --nofile={raised}"));
}

/// A process's soft limit on open files, in column 0, or its hard limit, in column 1.
fn file_limit(pid: u32, column: usize) -> Option<u64> {
    field(pid, "limits", "Max open files", column)?.parse().ok()
}

/// A word from the line with this heading in one of a process's files.
fn field(pid: u32, file: &str, heading: &str, column: usize) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(heading))?;
    line.split_whitespace().nth(column).map(String::from)
}
