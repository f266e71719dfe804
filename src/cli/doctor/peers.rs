//! A handshake with each peer of a link that runs.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use super::reach::ReachCheck;
use super::report::{Report, Status};
use super::threads::at_once;
use super::{other_fabric, rails};
use crate::advice::{self, quoted};
use crate::api::{LinkStatus, PeerStatus, Pong, Request, unix_seconds};
use crate::cli::target::Target;
use crate::config::{Settings, keys};
use crate::control::PeerState;
use crate::failure::Failure;
use crate::netdev::{Namespace, Port};
use crate::packet::Mode;
use crate::wire::Encryption;

/// How long a link that has just started may need in order to find its first member.
const DISCOVERY_TIME: Duration = Duration::from_secs(2);
/// An error this recent may still be true, even if a handshake works.
const RECENT: Duration = Duration::from_mins(1);

/// A link that runs, and what the checks of its peers need to know of it.
pub(super) struct PeerCheck<'a> {
    pub target: &'a Target,
    pub settings: &'a Settings,
    pub config: Option<&'a Path>,
    /// How a command for this link begins.
    pub ibtun: String,
    /// Where its daemon runs, and the ports under it there.
    pub home: &'a Namespace,
    pub ports: &'a [Port],
    pub reach: ReachCheck<'a>,
}

impl PeerCheck<'_> {
    pub(super) fn run(&self, report: &mut Report) -> Result<(), Failure> {
        let dev = &self.target.info().name;
        let known = self.peers()?;
        let seeds = self.target.demand::<LinkStatus>(&Request::ShowLink)?.seeds;
        let mut endpoints: BTreeSet<_> =
            seeds.into_iter().filter(|&seed| self.endpoint_toward(seed) != seed).collect();
        for peer in &known {
            let error = peer.last_error.as_ref().filter(|_| peer.state == PeerState::Refused);
            match error.filter(|_| !endpoints.contains(&peer.endpoint)) {
                // It may well belong elsewhere, and must not be able to suggest a change here.
                Some(error) => {
                    report.add(
                        Status::Note,
                        "peer",
                        format!("{dev}: {}: {}", peer.endpoint, error.message),
                        None,
                        None,
                    );
                }
                None => _ = endpoints.insert(peer.endpoint),
            }
        }
        if endpoints.is_empty() && !known.is_empty() {
            let message = format!("{dev} has no peers, only the refusals above");
            report.add(Status::Fault, "peer", message, None, None);
        } else if endpoints.is_empty() {
            self.isolation(report);
        }
        let ping = |&endpoint: &SocketAddr| {
            let peer = known.iter().find(|it| it.endpoint == endpoint);
            let at = peer.and_then(PeerStatus::working_endpoint).unwrap_or(endpoint);
            let pong =
                self.target.demand(&Request::PingPeer { endpoint: at.into(), asks_back: false });
            pong.map(|pong| Pong { endpoint, ..pong })
        };
        let loops = self.loops()?;
        let answers = at_once(&Vec::from_iter(endpoints), ping);
        let answers = answers.into_iter().collect::<Result<Vec<Pong>, _>>()?;
        let has_company = answers.iter().any(|it| it.outcome.is_ok());
        let is_looping = self.loops()? > loops;
        for answer in &answers {
            if is_looping
                && answer
                    .outcome
                    .as_ref()
                    .is_err_and(|it| matches!(&*it.code, "timeout" | "unreachable"))
            {
                self.routing_loop(report, answer.endpoint);
                continue;
            }
            let peer = known.iter().find(|it| it.endpoint == answer.endpoint);
            self.judge(report, answer, peer, has_company);
        }
        let answered: BTreeSet<_> =
            answers.iter().filter(|it| it.outcome.is_ok()).map(|it| it.endpoint).collect();
        let reached: Vec<_> = known.iter().filter(|it| answered.contains(&it.endpoint)).collect();
        self.reach.sizes(report, &reached);
        self.reach.way_back(report, &reached)
    }

    fn peers(&self) -> Result<Vec<PeerStatus>, Failure> {
        let began = Instant::now();
        loop {
            let known: Vec<_> = self.target.ask(&Request::ShowPeers)?.unwrap_or_default();
            if !known.is_empty() || !self.settings.discover || began.elapsed() > DISCOVERY_TIME {
                return Ok(known);
            }
            std::thread::sleep(DISCOVERY_TIME / 20);
        }
    }

    /// Whether it is at the first step toward its first key.
    fn gives_no_key_yet(&self) -> bool {
        let keys = self.settings.key_file.as_deref().map(keys::load);
        keys.and_then(Result::ok).is_some_and(|keys| keys.first() == Some(&None))
    }

    /// The link knows of no other.
    fn isolation(&self, report: &mut Report) {
        let Self { ibtun, settings, reach, .. } = self;
        let dev = &self.target.info().name;
        let symptom = format!("{dev} has no peers");
        if !settings.discover && !settings.allow.is_empty() {
            let message = format!("{symptom}, and waits for those that `allow` lets in");
            report.add(Status::Note, "peer", message, None, None);
        } else if !settings.discover {
            let cure = format!("{ibtun} link set {} discover on allow CIDR", advice::link(dev));
            report.fault("peer", format!("{symptom}: list some, or turn `discover` on"), cure);
        } else if !reach.blame_firewall(report, &symptom) {
            let message = format!(
                "{symptom}: nobody answers its multicast. Start another member, or give one as a seed. \
                 Every firewall must let in {}",
                reach.traffic()
            );
            report.fault(
                "peer",
                message,
                format!("{ibtun} link set {} seed ENDPOINT", advice::link(dev)),
            );
        }
    }

    /// The port that most likely reaches an endpoint.
    fn port_toward(&self, to: SocketAddr) -> Option<&Port> {
        self.ports
            .iter()
            .min_by_key(|it| (it.address.addr() != to.ip(), !it.address.contains(&to.ip())))
    }

    /// Where the link listens there.
    fn endpoint_toward(&self, to: SocketAddr) -> SocketAddr {
        let own = self.settings.endpoint();
        self.port_toward(to).map_or(own, |port| SocketAddr::new(port.address.addr(), own.port()))
    }

    /// How many of the link's own packets have been routed into it.
    fn loops(&self) -> Result<u64, Failure> {
        let status: LinkStatus = self.target.demand(&Request::ShowLink)?;
        let mut counters = status.counters.into_iter().flat_map(|(_, group)| group);
        Ok(counters
            .find(|(name, _)| name == "loop")
            .and_then(|(_, count)| count.as_u64())
            .unwrap_or(0))
    }

    fn routing_loop(&self, report: &mut Report, endpoint: SocketAddr) {
        let (dev, host) = (&self.target.info().name, endpoint.ip());
        let wire = self.port_toward(endpoint).map_or("DEVICE".into(), |wire| quoted(&wire.name));
        report.fault(
            "route",
            format!("{dev}: {endpoint} is silent, and a route leads the link into itself. Behind a router, the cure needs `via`"),
            format!("ip route replace {host} dev {wire}"),
        );
    }

    /// Where this link `has_company`, a peer that differs from it is the one to change.
    fn judge(
        &self,
        report: &mut Report,
        Pong { endpoint, outcome, network_id }: &Pong,
        peer: Option<&PeerStatus>,
        has_company: bool,
    ) {
        let Self { ibtun, settings, .. } = self;
        let (name, dev) =
            (advice::link(&self.target.info().name), quoted(&self.target.info().name));
        let subject = format!("{}: {endpoint}", self.target.info().name);
        let Err(error) = outcome else {
            recent_errors(report, &subject, peer);
            if let Some(peer) = peer {
                rails::paths(report, &subject, peer, settings);
                if settings.encryption() != Encryption::Off && peer.encrypted == Some(false) {
                    let message = format!("{subject} has a connection in the clear");
                    report.add(Status::Note, "encrypt", message, None, None);
                }
            }
            return;
        };
        let own = self.endpoint_toward(*endpoint);
        let other = || Ok(other_fabric::of(*endpoint, own.ip(), settings.fabric));
        let is_silent =
            matches!(&*error.code, "no_listener" | "closed" | "timeout" | "unreachable");
        let fabric = is_silent.then(|| self.home.within(other).ok().flatten()).flatten();
        let mut message = error.message.clone();
        // A command for the peer, or else one for this link.
        let (is_ours, cure) = match (&*error.code, fabric, network_id) {
            (_, Some(theirs), _) => {
                let ours = settings.fabric;
                message = format!("the peer is on fabric {theirs}, and this link on {ours}");
                let fabric = if has_company { ours } else { theirs };
                (!has_company, format!("link restart {name} fabric {fabric}"))
            }
            (.., Some(theirs)) => {
                let id = if has_company { settings.network_id } else { *theirs };
                (!has_company, format!("link set {name} network-id {id}"))
            }
            ("unlisted", ..) if settings.mode == Mode::Ethernet => {
                (false, format!("peer add {} dev {dev}", quoted(&own.to_string())))
            }
            ("unlisted", ..) => {
                let own = quoted(&own.to_string());
                let add = |address| format!("neigh replace {address} lladdr {own} dev {dev}");
                let all: Vec<_> =
                    settings.address.iter().map(|net| add(net.addr().to_string())).collect();
                (false, if all.is_empty() { add("ADDRESS".into()) } else { all.join(" && ibtun ") })
            }
            ("key", ..) if self.gives_no_key_yet() => {
                message += ". Put the secret before `none` in this link's key file";
                (true, format!("link reload {name}"))
            }
            ("key", ..) => {
                message += ". Copy the file first";
                let ours =
                    settings.key_file.as_ref().map(|path| path.to_string_lossy().into_owned());
                let is_ours = ours.is_none();
                let path =
                    ours.unwrap_or_else(|| format!("/etc/ibtun/{}.key", self.target.info().name));
                (is_ours, format!("link set {name} key-file {}", quoted(&path)))
            }
            ("mode", ..) => {
                message += ". Then add it again, with the other `mode`";
                (!has_company, format!("link del {name}"))
            }
            ("encrypt", ..) => (
                settings.encryption() == Encryption::Off,
                format!("link set {name} encrypt prefer"),
            ),
            ("down", ..) => (false, format!("link set {name} up")),
            ("version", ..) => {
                message += ". Install the same release there first";
                (false, format!("link restart {name}"))
            }
            ("timeout" | "unreachable", ..) => {
                self.reach.blame_firewall(
                    report,
                    &format!("{}: a peer does not answer", self.target.info().name),
                );
                let traffic = self.reach.traffic();
                message = format!(
                    "{message}. If its own check finds only that this host is silent too, the network \
                     between them drops {traffic}"
                );
                (false, "doctor".into())
            }
            _ => (false, "doctor".into()),
        };
        let lasting = self.config.filter(|_| is_ours);
        let lasting = lasting.map(|path| format!(". To keep the cure, put it in {path:?} too"));
        let message = format!("{subject}: {message}{}", lasting.unwrap_or_default());
        let (ibtun, on) = if is_ours { (&**ibtun, None) } else { ("ibtun", Some(endpoint.ip())) };
        let check = if fabric.is_some() { "fabric" } else { "peer" };
        report.add(Status::Fault, check, message, Some(format!("{ibtun} {cure}")), on);
    }
}

/// What may be wrong with a peer that shakes hands.
fn recent_errors(report: &mut Report, subject: &str, peer: Option<&PeerStatus>) {
    let now = unix_seconds(SystemTime::now());
    let error = peer.and_then(|peer| peer.last_error.as_ref());
    match error.filter(|error| now.saturating_sub(error.time) < RECENT.as_secs()) {
        Some(error) if error.code == "duplicate" => {
            report.add(
                Status::Note,
                "peer",
                format!(
                    "{subject} answers, but {} s ago: {}",
                    now.saturating_sub(error.time),
                    error.message
                ),
                None,
                None,
            );
        }
        Some(error) if matches!(&*error.code, "stalled" | "send_failed") => {
            let message = format!("{subject} answers, but lately {}", error.message);
            report.add(Status::Note, "peer", message, None, None);
        }
        _ => report.ok("peer", format!("{subject} answers")),
    }
}
