//! `metrics`: asks each daemon for its status and its peers, and reports them for Prometheus.

pub(in crate::cli) mod server;

use std::thread;
use std::time::Duration;

use crate::api::{LinkStatus, PeerStatus, Request};
use crate::cli::output::metrics::{Availability, Labels, MetricsPage};
use crate::cli::output::print_warnings;
use crate::cli::target::Target;
use crate::control::PeerState;
use crate::util::error::Failure;

/// How long a daemon may take for each of its two answers. Prometheus gives up a whole scrape after
/// 10 s by default, and the metrics of the other links would then be lost too.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);

/// What one link's daemon has answered.
#[derive(Default)]
struct DaemonReport {
    daemon_answers: bool,
    /// This is `None` also if the daemon's version is one that this program cannot understand.
    status: Option<LinkStatus>,
    peers: Vec<PeerStatus>,
}

/// Returns the metrics of these links. A daemon that fails does not fail the command, because its
/// failure is exactly what monitoring has to report.
pub(in crate::cli) fn show(targets: &[Target]) -> Result<String, Failure> {
    let mut page = MetricsPage::default();
    for (target, report) in targets.iter().zip(ask_all(targets, ask_for_status_and_peers)?) {
        let DaemonReport { daemon_answers, status, peers } = report;
        let labels = Labels::of_link(&target.info().name, target.netns());
        let has_carrier = target.info().has_carrier();
        page.add_availability(&labels, &Availability { daemon_answers, has_carrier });
        if let Some(status) = &status {
            page.add_link(&labels, status);
        }
        for peer in peers.iter().filter(|peer| peer.state != PeerState::Refused) {
            page.add_peer(&labels, peer);
        }
    }
    page.encode()
}

/// Returns `ok` if there are links and all their daemons answer. Otherwise the error says what is
/// wrong.
fn health(targets: &[Target]) -> Result<String, Failure> {
    if targets.is_empty() {
        return Err(Failure::refused("there is no link"));
    }
    let mut silent = Vec::new();
    for (target, report) in targets.iter().zip(ask_all(targets, ask_for_status)?) {
        if !report.daemon_answers {
            let netns = target.netns().map(|netns| format!(" in netns {netns}"));
            silent.push(format!("{}{}", target.info().name, netns.unwrap_or_default()));
        }
    }
    if silent.is_empty() {
        Ok("ok\n".into())
    } else {
        Err(Failure::refused(format!("no daemon answers for {}", silent.join(", "))))
    }
}

/// Asks all daemons at the same time, so that the timeouts of those that hang do not add up.
fn ask_all(
    targets: &[Target],
    ask: fn(&Target) -> DaemonReport,
) -> Result<Vec<DaemonReport>, Failure> {
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for target in targets {
            let thread = thread::Builder::new().spawn_scoped(scope, move || ask(target));
            threads.push(thread.map_err(Failure::cannot("start a thread"))?);
        }
        Ok(threads.into_iter().map(|thread| thread.join().unwrap_or_default()).collect())
    })
}

fn ask_for_status(target: &Target) -> DaemonReport {
    let client = target.client().with_timeout(ANSWER_TIMEOUT);
    match client.ask::<LinkStatus>(&Request::ShowLink) {
        Ok(status) => DaemonReport { daemon_answers: status.is_some(), status, peers: Vec::new() },
        Err(failure) if failure == client.version_mismatch() => {
            print_warnings(&[failure.to_string()]);
            DaemonReport { daemon_answers: true, ..DaemonReport::default() }
        }
        Err(_) => DaemonReport::default(),
    }
}

fn ask_for_status_and_peers(target: &Target) -> DaemonReport {
    let mut report = ask_for_status(target);
    if report.status.is_some() {
        match target.client().with_timeout(ANSWER_TIMEOUT).ask(&Request::ShowPeers) {
            Ok(peers) => report.peers = peers.unwrap_or_default(),
            Err(why) => print_warnings(&[format!("the metrics of peers are left out: {why}")]),
        }
    }
    report
}
