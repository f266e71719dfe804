//! What a handshake from here does not show: whether this host can be reached, and with how much.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use super::firewall::{self, Needs};
use super::report::{Report, Status};
use super::sizes;
use super::threads::at_once;
use crate::api::{PeerStatus, Pong, Request, unix_seconds};
use crate::cli::probe::{Prober, Route};
use crate::cli::target::Target;
use crate::config::Settings;
use crate::control::PathState;
use crate::netdev::{Namespace, Port};
use crate::util::failure::Failure;

/// How often the daemon is asked whether its peers have called back.
const POLL: Duration = Duration::from_millis(50);
/// Why a firewall has no cure.
const BLOCKS_HOSTS: &str = ". It blocks some hosts by their address, so add the rules after those";

/// A link that runs.
pub(super) struct ReachCheck<'a> {
    pub target: &'a Target,
    pub settings: &'a Settings,
    pub needs: Needs,
    /// Where its daemon runs, and the ports under it there.
    pub home: &'a Namespace,
    pub ports: &'a [Port],
}

impl ReachCheck<'_> {
    /// Reports each firewall here that may be the cause of a `symptom`. False if there is none.
    pub(super) fn blame_firewall(&self, report: &mut Report, symptom: &str) -> bool {
        let suspects = self.home.within(|| Ok(firewall::suspects(&self.needs))).unwrap_or_default();
        for suspect in &suspects {
            let message = format!(
                "{symptom}, and this host's firewall ({}) must let in {}",
                suspect.name, self.needs
            );
            let caution = if suspect.cure.is_some() { "" } else { BLOCKS_HOSTS };
            report.add(Status::Fault, "firewall", message + caution, suspect.cure.clone(), None);
        }
        !suspects.is_empty()
    }

    /// What the network between the hosts must let through, for the end of a sentence.
    pub(super) fn traffic(&self) -> String {
        if self.needs.is_empty() { "RDMA".into() } else { self.needs.to_string() }
    }

    /// Has each of these peers shake hands with this link, on each of its endpoints that works.
    pub(super) fn way_back(
        &self,
        report: &mut Report,
        peers: &[&PeerStatus],
    ) -> Result<(), Failure> {
        let call = |peer: &&PeerStatus| {
            let mut expected = peer.pings?;
            for endpoint in routes(peer).map(|route| route.to).collect::<BTreeSet<_>>() {
                let request = Request::PingPeer { endpoint: endpoint.into(), asks_back: true };
                let pong = self.target.demand::<Pong>(&request);
                expected += u64::from(pong.is_ok_and(|pong| pong.outcome.is_ok()));
            }
            Some((peer.endpoint, expected))
        };
        let (dev, began) = (&self.target.info().name, unix_seconds(SystemTime::now()));
        let mut awaited: BTreeMap<SocketAddr, u64> =
            at_once(peers, call).into_iter().flatten().collect();
        let deadline = Instant::now() + self.settings.ping_timeout() + Duration::from_secs(1);
        while !awaited.is_empty() && Instant::now() < deadline {
            std::thread::sleep(POLL);
            let peers: Vec<PeerStatus> = self.target.demand(&Request::ShowPeers)?;
            // One that this link has refused has reached it.
            for PeerStatus { endpoint, last_error, .. } in &peers {
                let refusal = last_error.as_ref().filter(|it| it.code == "key" && it.time >= began);
                if refusal.is_some() && awaited.remove(endpoint).is_some() {
                    let message = format!(
                        "{dev}: {endpoint} takes this link's key, but gives none that this link takes. \
                         Put the secret first in its key file"
                    );
                    let cure = "ibtun doctor".into();
                    report.add(Status::Fault, "peer", message, Some(cure), Some(endpoint.ip()));
                }
            }
            let counts: BTreeMap<_, _> = peers.iter().map(|it| (it.endpoint, it.pings)).collect();
            awaited
                .retain(|peer, expected| counts.get(peer).is_some_and(|it| *it < Some(*expected)));
        }
        let Some(first) = awaited.keys().next() else { return Ok(()) };
        let others = match awaited.len() {
            1 => String::new(),
            count => format!(" or from {} more", count - 1),
        };
        let symptom =
            format!("{dev} reaches its peers, but cannot be reached from {first}{others}");
        if !self.blame_firewall(report, &symptom) {
            let message = format!(
                "{symptom}. A firewall there or on the way drops {} in that direction, or a NAT hides \
                 this host",
                self.traffic()
            );
            report.add(Status::Fault, "firewall", message, None, None);
        }
        Ok(())
    }

    /// Sends a message of full size on each path to these peers.
    pub(super) fn sizes(&self, report: &mut Report, peers: &[&PeerStatus]) {
        let locals = self.ports.iter().map(|port| port.address.addr()).collect();
        // A key file that cannot be read has a finding of its own.
        let Ok(prober) = Prober::new(self.settings, locals) else { return };
        let port_of = |route: Route| self.ports.iter().find(|it| it.address.addr() == route.local);
        let paths = peers.iter().flat_map(|peer| routes(peer).map(|route| (peer.endpoint, route)));
        let paths: Vec<_> = paths.filter_map(|(peer, it)| Some((peer, it, port_of(it)?))).collect();
        let limit = |&(_, route, port): &(_, Route, &Port)| {
            let limit = self.home.within(|| Ok(sizes::limit(&prober, route, port)));
            limit.map_err(|error| error.to_string())?
        };
        for (&(peer, route, port), limit) in paths.iter().zip(at_once(&paths, limit)) {
            let subject = format!("{}: {peer}", self.target.info().name);
            match limit {
                Ok(None) => {}
                Ok(Some(largest)) => sizes::report(report, &subject, route, port, largest),
                Err(why) => {
                    let message =
                        format!("{subject}: a probe of full size has shown nothing: {why}");
                    report.add(Status::Note, "mtu", message, None, None);
                }
            }
        }
    }
}

/// The paths to a peer, but for those that are known to be dead. One that stalls may only be narrow.
fn routes(peer: &PeerStatus) -> impl Iterator<Item = Route> {
    let may_work = peer.paths.iter().filter(|path| {
        path.state != PathState::Failed
            || peer.paths.len() == 1
            || path.held_back
            || matches!(path.cause.as_deref(), Some("stalled" | "send_failed"))
    });
    may_work.map(|path| Route { fabric: path.fabric, local: path.local, to: path.endpoint })
}
