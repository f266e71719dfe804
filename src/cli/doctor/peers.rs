//! A handshake with each peer of a link that runs.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use super::reach::ReachCheck;
use super::report::{Report, Status};
use super::threads::at_once;
use super::{other_fabric, rails, refusals};
use crate::api::{LastError, LinkStatus, PeerStatus, Pong, Request, unix_seconds};
use crate::cli::target::Target;
use crate::config::{Settings, keys};
use crate::control::PeerState;
use crate::netdev::{Namespace, Port};
use crate::util::failure::Failure;
use crate::util::shell_quote::{self, quoted};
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
        let seeds: BTreeSet<_> =
            seeds.into_iter().filter(|&seed| self.endpoint_toward(seed) != seed).collect();
        let note_stranger = |report: &mut Report, endpoint: SocketAddr, error: &LastError| {
            let message = format!("{dev}: {endpoint}: {}", refusals::of_stranger(error));
            report.add(Status::Note, "peer", message, None, None);
        };
        let mut endpoints = seeds.clone();
        for peer in &known {
            let error = peer.last_error.as_ref().filter(|_| peer.state == PeerState::Refused);
            match error.filter(|_| !seeds.contains(&peer.endpoint)) {
                Some(error) => note_stranger(report, peer.endpoint, error),
                None => _ = endpoints.insert(peer.endpoint),
            }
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
        let is_looping = self.loops()? > loops;
        let mut has_peers = false;
        for answer in &answers {
            let peer = known.iter().find(|it| it.endpoint == answer.endpoint);
            let is_listed = seeds.contains(&answer.endpoint) || peer.is_some_and(|it| it.listed);
            // Discovery also finds the links of other networks, and remembers hosts that were shut out.
            if let Err(error) = &answer.outcome
                && !is_listed
                && refusals::is_about_membership(error)
                && !(error.code == "key" && self.gives_no_key_yet())
            {
                note_stranger(report, answer.endpoint, error);
                continue;
            }
            has_peers = true;
            if is_looping
                && answer
                    .outcome
                    .as_ref()
                    .is_err_and(|it| matches!(&*it.code, "timeout" | "unreachable"))
            {
                self.routing_loop(report, answer.endpoint);
                continue;
            }
            self.judge(report, answer, peer);
        }
        if !has_peers && known.is_empty() {
            self.isolation(report);
        } else if !has_peers {
            let message = format!("{dev} has no peers, only the refusals above");
            report.add(Status::Fault, "peer", message, None, None);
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
        let keys = self.settings.key_file.as_deref().map(keys::read_for_probe);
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
            let cure =
                format!("{ibtun} link set {} discover on allow CIDR", shell_quote::link(dev));
            report.fault("peer", format!("{symptom}: list some, or turn `discover` on"), cure);
        } else if !reach.blame_firewall(report, &symptom) {
            let message = format!(
                "{symptom}: nobody answers its multicast. Start another member, or give one as a seed. \
                 Every firewall must let in {}",
                reach.traffic()
            );
            // The command replaces the whole list.
            let kept = settings.seed.iter().map(|it| format!(" seed {}", quoted(&it.to_string())));
            let (name, kept) = (shell_quote::link(dev), kept.collect::<Vec<_>>().concat());
            report.fault("peer", message, format!("{ibtun} link set {name}{kept} seed ENDPOINT"));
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

    /// Reports how the handshake with a peer has ended.
    fn judge(&self, report: &mut Report, pong: &Pong, peer: Option<&PeerStatus>) {
        let (endpoint, settings) = (pong.endpoint, self.settings);
        let subject = format!("{}: {endpoint}", self.target.info().name);
        let Err(error) = &pong.outcome else {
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
        let own = self.endpoint_toward(endpoint);
        let other = || Ok(other_fabric::of(endpoint, own.ip(), settings.fabric));
        let is_silent =
            matches!(&*error.code, "no_listener" | "closed" | "timeout" | "unreachable");
        let fabric = is_silent.then(|| self.home.within(other).ok().flatten()).flatten();
        let (check, (message, cure)) = match fabric {
            Some(theirs) => {
                let ours = settings.fabric;
                let message = format!("the peer is on fabric {theirs}, and this link on {ours}");
                // `auto` has both fabrics, so the link keeps the peers that it reaches now.
                let name = shell_quote::link(&self.target.info().name);
                ("fabric", (message, Cure::Here(format!("link restart {name} fabric auto"))))
            }
            None => ("peer", self.diagnose(report, error, own)),
        };
        let lasting = self.config.filter(|_| matches!(cure, Cure::Here(_)));
        let lasting = lasting.map(|path| format!(". To keep the cure, put it in {path:?} too"));
        let message = format!("{subject}: {message}{}", lasting.unwrap_or_default());
        let (cure, on) = match cure {
            Cure::Here(words) => (format!("{} {words}", self.ibtun), None),
            // A link on another port is likely to have another name, and ours may be a third link's.
            Cure::AtPeer(words) if endpoint.port() == settings.port => {
                (format!("ibtun {words}"), Some(endpoint.ip()))
            }
            Cure::AtPeer(_) | Cure::Unknown => ("ibtun doctor".into(), Some(endpoint.ip())),
        };
        report.add(Status::Fault, check, message, Some(cure), on);
    }

    /// Explains a handshake that has failed. `own` is this link's endpoint toward the peer.
    fn diagnose(&self, report: &mut Report, error: &LastError, own: SocketAddr) -> (String, Cure) {
        let (dev, settings, message) = (&self.target.info().name, self.settings, &error.message);
        let name = shell_quote::link(dev);
        match (&*error.code, &settings.key_file) {
            ("key" | "encrypt", Some(path)) if self.gives_no_key_yet() => {
                // A reload would also undo whatever `link set` has changed.
                let path = quoted(&path.to_string_lossy());
                let advice = "Put the secret before `none` in this link's key file, once every \
                              member has the secret";
                let cure = Cure::Here(format!("link set {name} key-file {path}"));
                (format!("{message}. {advice}"), cure)
            }
            _ if refusals::is_about_membership(error) => {
                (refusals::of_listed_peer(error, dev, settings, own), Cure::Unknown)
            }
            // Only the end that does not encrypt is changed, and `prefer` keeps its other peers.
            ("encrypt", Some(_)) if settings.encryption() == Encryption::Off => {
                (message.clone(), Cure::Here(format!("link set {name} encrypt prefer")))
            }
            ("down", _) => (message.clone(), Cure::AtPeer(format!("link set {name} up"))),
            ("version", _) => (
                format!("{message}. If that is the peer, install the new release there first"),
                Cure::AtPeer(format!("link restart {name}")),
            ),
            ("timeout" | "unreachable", _) => {
                self.reach.blame_firewall(report, &format!("{dev}: a peer does not answer"));
                let message = format!(
                    "{message}. If its own check finds only that this host is silent too, the network \
                     between them drops {}",
                    self.reach.traffic()
                );
                (message, Cure::Unknown)
            }
            _ => (message.clone(), Cure::Unknown),
        }
    }
}

/// The words of an `ibtun` command that repairs a handshake, and where to run it.
enum Cure {
    Here(String),
    AtPeer(String),
    /// The peer's own `doctor` may know more.
    Unknown,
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
