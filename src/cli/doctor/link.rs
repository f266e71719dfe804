//! A link that exists: its daemon, its underlay, and each of its peers.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::{Report, Status, host, other_fabric, quoted};
use crate::cli::{Options, Target};
use crate::control::PeerState;
use crate::daemon::status::{LinkStatus, PeerStatus, Pong, unix_seconds};
use crate::daemon::{Client, Failure, Request, Saved, Settings};
use crate::netdev::{LinkInfo, Namespace};

/// How many peers are tried at once.
const AT_ONCE: usize = 32;
/// An error this recent may still be true, even if a handshake works.
const RECENT: Duration = Duration::from_mins(1);

struct Patient<'a> {
    target: &'a Target,
    settings: &'a Settings,
    config: Option<&'a Path>,
    /// How a command for this link begins, and its name for the shell.
    ibtun: String,
    name: String,
    /// Where its daemon runs, and the device under it there.
    home: &'a Namespace,
    wire: Option<LinkInfo>,
}

pub(super) fn examine(
    report: &mut Report,
    target: &Target,
    home: &Namespace,
    is_privileged: bool,
    options: &Options,
) -> Result<(), Failure> {
    let Saved { settings, netns, config, .. } = &target.files.load()?;
    let (dev, name) = (&target.info.name, quoted(&target.info.name));
    let ibtun =
        options.netns.as_deref().map_or("ibtun".into(), |it| format!("ibtun -n {}", quoted(it)));
    let pid = Client::connect(&target.files, dev)?.and_then(|client| client.pid());

    let own = pid.and_then(|pid| Namespace::open(&format!("/proc/{pid}/ns/net")).ok());
    let here = Namespace::current().map_err(Failure::namespace("."))?;
    let home = own.as_ref().unwrap_or(if netns.is_some() { home } else { &here });
    let checks = || Ok(host::underlay(report, Some(settings.local), settings.fabric == "verbs"));
    let wire = home.within(checks).map_err(Failure::cannot("enter the daemon's namespace"))??;

    let status: LinkStatus = match (target.ask(&Request::ShowLink), pid) {
        (Ok(Some(status)), _) => status,
        (Err(_), Some(pid)) => {
            report.fault(
                "daemon",
                format!("the daemon of {dev} does not answer"),
                format!("kill -CONT {pid}"),
            );
            return Ok(());
        }
        _ => {
            let unit =
                config.as_ref().filter(|&it| *it == Path::new(&format!("/etc/ibtun/{dev}.toml")));
            let cure = match netns {
                _ if unit.is_some() && Path::new("/run/systemd/system").exists() => {
                    format!("systemctl restart {}", quoted(&format!("ibtun@{dev}")))
                }
                Some(netns) => format!("ibtun link add {name} netns {}", quoted(netns)),
                None => format!("{ibtun} link add {name}"),
            };
            report.fault("daemon", format!("{dev} has no daemon"), cure);
            if settings.fabric == "verbs" {
                host::locked_memory(report, settings);
            }
            return Ok(());
        }
    };
    if let Some(why) = status.waiting_for {
        // The cause has its own finding, or else names its cure.
        report.add(Status::Fault, "link", format!("{dev} has no carrier: {why}"), None, None);
    } else if !target.info.is_up() {
        report.fault("link", format!("{dev} is down"), format!("{ibtun} link set {name} up"));
    } else {
        report.ok("link", format!("{dev} is up, with the daemon {}", status.pid));
        if is_privileged {
            let config = config.as_deref();
            Patient { target, settings, config, ibtun, name, home, wire }.peers(report)?;
        }
    }
    Ok(())
}

impl Patient<'_> {
    fn peers(&self, report: &mut Report) -> Result<(), Failure> {
        let (dev, settings) = (&self.target.info.name, self.settings);
        let known: Vec<PeerStatus> = self.target.ask(&Request::ShowPeers)?.unwrap_or_default();
        let seeds = settings.seed.iter().map(|seed| seed.or_port(settings.port));
        let mut endpoints: BTreeSet<_> =
            seeds.filter(|&seed| seed != settings.endpoint()).collect();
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
        if endpoints.is_empty() {
            let why = if settings.discover {
                "nobody answers its multicast; give it a `seed`"
            } else {
                "add neighbours, or turn `discover` on"
            };
            report.add(Status::Note, "peer", format!("{dev} has no peers: {why}"), None, None);
        }
        let ping = |&endpoint: &SocketAddr| {
            self.target.demand(&Request::PingPeer { endpoint: endpoint.into() })
        };
        let mut answers: Vec<Pong> = Vec::new();
        for some in Vec::from_iter(endpoints).chunks(AT_ONCE) {
            let some: Result<Vec<_>, _> = std::thread::scope(|scope| {
                let threads: Vec<_> = some.iter().map(|it| scope.spawn(move || ping(it))).collect();
                threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
            });
            answers.extend(some?);
        }
        let has_company = answers.iter().any(|it| it.outcome.is_ok());
        for answer in &answers {
            let peer = known.iter().find(|it| it.endpoint == answer.endpoint);
            self.judge(report, answer, peer, has_company);
        }
        Ok(())
    }

    /// Where this link `has_company`, a peer that differs from it is the one to change.
    fn judge(
        &self,
        report: &mut Report,
        Pong { endpoint, outcome, network_id }: &Pong,
        peer: Option<&PeerStatus>,
        has_company: bool,
    ) {
        let Self { ibtun, name, settings, .. } = self;
        let subject = format!("{}: {endpoint}", self.target.info.name);
        let Err(error) = outcome else { return self.aftermath(report, &subject, peer) };
        let other = || Ok(other_fabric::of(*endpoint, settings.local, &settings.fabric));
        let is_silent =
            matches!(&*error.code, "no_listener" | "closed" | "timeout" | "unreachable");
        let fabric = is_silent.then(|| self.home.within(other).ok().flatten()).flatten();
        let mut message = error.message.clone();
        // A command for the peer, or else one for this link.
        let (is_ours, cure) = match (&*error.code, fabric, network_id) {
            (_, Some(theirs), _) => {
                let ours = &settings.fabric;
                message = format!("the peer is on fabric {theirs}, and this link on {ours}");
                let fabric = if has_company { ours } else { theirs };
                (!has_company, format!("link restart {name} fabric {fabric}"))
            }
            (.., Some(theirs)) => {
                let id = if has_company { settings.network_id } else { *theirs };
                (!has_company, format!("link set {name} network-id {id}"))
            }
            ("unlisted", ..) => {
                let own = quoted(&settings.endpoint().to_string());
                let add = |address| format!("neigh replace {address} lladdr {own} dev {name}");
                let all: Vec<_> =
                    settings.address.iter().map(|net| add(net.addr().to_string())).collect();
                (false, if all.is_empty() { add("ADDRESS".into()) } else { all.join(" && ibtun ") })
            }
            ("key", ..) => {
                message += ". Copy the file first";
                let ours =
                    settings.key_file.as_ref().map(|path| path.to_string_lossy().into_owned());
                let is_ours = ours.is_none();
                let path =
                    ours.unwrap_or_else(|| format!("/etc/ibtun/{}.key", self.target.info.name));
                (is_ours, format!("link set {name} key-file {}", quoted(&path)))
            }
            ("down", ..) => (false, format!("link set {name} up")),
            ("version", ..) => {
                message += ". Install the same release there first";
                (false, format!("link restart {name}"))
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

    /// What may be wrong with a peer that shakes hands.
    fn aftermath(&self, report: &mut Report, subject: &str, peer: Option<&PeerStatus>) {
        let now = unix_seconds(SystemTime::now());
        let error = peer.and_then(|peer| peer.last_error.as_ref());
        match error.filter(|error| now.saturating_sub(error.time) < RECENT.as_secs()) {
            Some(error) if error.code == "duplicate" => {
                report.add(
                    Status::Note,
                    "peer",
                    format!("{subject}: {}", error.message),
                    None,
                    None,
                );
            }
            Some(error) if matches!(&*error.code, "stalled" | "send_failed") => {
                let mtu =
                    self.wire.as_ref().map(|wire| format!(" of {}", wire.mtu)).unwrap_or_default();
                let message = format!(
                    "{subject} answers, but lately {}; if that recurs, check that every host and \
                     switch on the way takes the underlay's mtu{mtu}",
                    error.message
                );
                report.add(Status::Note, "peer", message, None, None);
            }
            _ => report.ok("peer", format!("{subject} answers")),
        }
    }
}
