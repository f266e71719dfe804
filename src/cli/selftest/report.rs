//! What `selftest` prints. The names of the fields are the JSON keys.

use std::net::IpAddr;

use serde::Serialize;
use serde_json::json;

use crate::api::{LinkStatus, PeerStatus};
use crate::cli::grammar::Options;
use crate::cli::output::{Row, render};
use crate::config::FabricChoice;
use crate::rail::Adapter;
use crate::util::error::Failure;

/// How many lines of each daemon's log are shown after a fault.
const LOG_LINES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum CheckStatus {
    Ok,
    Fault,
}

#[derive(Serialize)]
struct Outcome {
    check: &'static str,
    status: CheckStatus,
    message: String,
}

#[derive(Serialize)]
pub(super) struct SelftestReport {
    version: &'static str,
    kernel: String,
    local: IpAddr,
    /// Whether the test chose `local`, because the user gave none.
    #[serde(skip)]
    is_chosen: bool,
    fabric: FabricChoice,
    adapter: Option<Adapter>,
    queues: u16,
    protocol: Option<u8>,
    path_mtu: Option<u32>,
    buffer_bytes: u64,
    huge_page_bytes: Option<u64>,
    bits_per_second: Vec<f64>,
    checks: Vec<Outcome>,
    log: Vec<String>,
}

impl SelftestReport {
    /// A report with no checks yet. `status` is that of either link.
    pub(super) fn new(status: LinkStatus, is_chosen: bool) -> Self {
        let adapter = status.adapter().cloned();
        let LinkStatus { settings, locked_bytes, .. } = status;
        let buffer_bytes = if adapter.is_some() { locked_bytes } else { settings.buffer_bytes() };
        let system = rustix::system::uname();
        let [release, machine] =
            [system.release(), system.machine()].map(|it| it.to_string_lossy());
        Self {
            version: env!("CARGO_PKG_VERSION"),
            kernel: format!("{release} {machine}"),
            local: settings.endpoint().ip(),
            is_chosen,
            fabric: settings.fabric,
            adapter,
            queues: settings.queue_count(),
            protocol: None,
            path_mtu: None,
            buffer_bytes,
            huge_page_bytes: None,
            bits_per_second: Vec::new(),
            checks: Vec::new(),
            log: Vec::new(),
        }
    }

    pub(super) fn set_peer(&mut self, peer: &PeerStatus) {
        self.protocol = peer.version;
        self.path_mtu = peer.outbound.iter().find_map(|ring| ring.circuit?.path_mtu);
    }

    pub(super) fn set_huge_pages(&mut self, bytes: Option<u64>) {
        self.huge_page_bytes = bytes;
    }

    pub(super) fn set_rates(&mut self, bits_per_second: Vec<f64>) {
        self.bits_per_second = bits_per_second;
    }

    pub(super) fn add(&mut self, check: &'static str, outcome: Result<String, String>) {
        self.checks.push(match outcome {
            Ok(message) => Outcome { check, status: CheckStatus::Ok, message },
            Err(message) => Outcome { check, status: CheckStatus::Fault, message },
        });
    }

    pub(super) fn add_log(&mut self, link: &str, log: &str) {
        let skipped = log.lines().count().saturating_sub(LOG_LINES);
        self.log.extend(log.lines().skip(skipped).map(|line| format!("{link}: {line}")));
    }

    fn fault(&self) -> Option<&Outcome> {
        self.checks.iter().find(|outcome| outcome.status == CheckStatus::Fault)
    }

    pub(super) fn has_fault(&self) -> bool {
        self.fault().is_some()
    }

    /// The report's text, and a failure if the report has a fault.
    pub(super) fn finish(&self, options: &Options) -> (String, Option<Failure>) {
        let verdict = if self.has_fault() { "FAIL" } else { "PASS" };
        let mut lines = self.setup();
        for Outcome { check, status, message } in &self.checks {
            let status = if *status == CheckStatus::Ok { "ok" } else { "FAULT" };
            lines.push((check, format!("{status}: {message}")));
        }
        lines.extend(self.log.iter().map(|line| ("log", line.clone())));
        lines.push(("verdict", verdict.into()));
        let lines: Vec<_> = lines.iter().map(|(head, rest)| format!("{head:<10} {rest}")).collect();
        let mut row = Row::with_lines(&lines);
        row.keys(json!(self));
        row.keys(json!({ "verdict": verdict }));
        let failure = self.fault().map(|Outcome { check, message, .. }| {
            Failure::refused(format!("the check `{check}` has failed: {message}"))
        });
        (render(vec![row], options), failure)
    }

    /// The lines that say what was tested.
    fn setup(&self) -> Vec<(&str, String)> {
        let Self { version, kernel, local, fabric, queues, .. } = self;
        let how = if self.is_chosen {
            " (chosen automatically; give `local ADDR` to test another)"
        } else {
            ""
        };
        let mut lines = vec![
            ("ibtun", format!("{version} on Linux {kernel}")),
            ("local", format!("{local}{how}")),
        ];
        let mut link = vec![format!("fabric {fabric}"), format!("queues {queues}")];
        link.extend(self.protocol.map(|version| format!("protocol {version}")));
        link.extend(self.path_mtu.map(|mtu| format!("path mtu {mtu}")));
        let mut memory = vec![format!("{} MiB of buffers per link", self.buffer_bytes >> 20)];
        memory.extend(self.huge_page_bytes.map(|it| format!("{} MiB in huge pages", it >> 20)));
        if let Some(adapter) = &self.adapter {
            let Adapter { device, provider, transport, firmware, receive, reason, .. } = adapter;
            let firmware = if firmware.is_empty() { "unknown" } else { firmware };
            let kind = format!("{device}, provider {provider}, {transport}, firmware {firmware}");
            lines.extend([("adapter", kind), ("receive", format!("{receive}: {reason}"))]);
            let ordering = if adapter.relaxed_ordering { "requested" } else { "refused" };
            memory.push(format!("relaxed ordering {ordering}"));
        }
        lines.extend([("link", link.join(", ")), ("memory", memory.join(", "))]);
        lines
    }
}
