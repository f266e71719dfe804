//! `metrics`: asks each daemon for its status and its peers, and reports them for Prometheus.

use crate::api::{LinkStatus, PeerStatus, Request};
use crate::cli::output::metrics::{Availability, Labels, MetricsPage};
use crate::cli::output::print_warnings;
use crate::cli::target::Target;
use crate::control::PeerState;
use crate::util::error::Failure;

/// Returns the metrics of these links. A daemon that fails does not fail the command, because its
/// failure is exactly what monitoring has to report.
pub(in crate::cli) fn show(targets: &[Target]) -> Result<String, Failure> {
    let mut page = MetricsPage::default();
    for target in targets {
        add_target(&mut page, target);
    }
    page.encode()
}

fn add_target(page: &mut MetricsPage, target: &Target) {
    let labels = Labels::of_link(&target.info().name, target.netns());
    let answer = target.ask::<LinkStatus>(&Request::ShowLink);
    let daemon_answers = match &answer {
        Ok(status) => status.is_some(),
        Err(failure) if *failure == target.client().version_mismatch() => {
            print_warnings(&[failure.to_string()]);
            true
        }
        Err(_) => false,
    };
    let has_carrier = target.info().has_carrier();
    page.add_availability(&labels, &Availability { daemon_answers, has_carrier });

    let Ok(Some(status)) = answer else { return };
    page.add_link(&labels, &status);

    match target.ask::<Vec<PeerStatus>>(&Request::ShowPeers) {
        Ok(peers) => {
            for peer in peers.unwrap_or_default() {
                if peer.state != PeerState::Refused {
                    page.add_peer(&labels, &peer);
                }
            }
        }
        Err(failure) => print_warnings(&[format!("the metrics of peers are left out: {failure}")]),
    }
}
