//! A link that exists: its daemon, its underlay, and each of its peers.

use std::collections::BTreeSet;
use std::net::SocketAddr;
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
    let Saved { settings, netns, .. } = &target.files.load()?;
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
            let cure = match netns {
                Some(netns) => format!("ibtun link add {name} netns {}", quoted(netns)),
                None => format!("{ibtun} link add {name}"),
            };
            report.fault("daemon", format!("{dev} has no daemon"), cure);
            return Ok(());
        }
    };
    if let Some(why) = status.waiting_for {
        report.add(Status::Fault, "link", format!("{dev} has no carrier: {why}"), None, None);
    } else if !target.info.is_up() {
        report.fault("link", format!("{dev} is down"), format!("{ibtun} link set {name} up"));
    } else {
        report.ok("link", format!("{dev} is up, with the daemon {}", status.pid));
        if is_privileged {
            Patient { target, settings, ibtun, name, home, wire }.peers(report)?;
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
                // It may well belong elsewhere.
                Some(error) if matches!(&*error.code, "unlisted" | "network_id") => {
                    report.add(
                        Status::Note,
                        "peer",
                        format!("{dev}: {}: {}", peer.endpoint, error.message),
                        None,
                        None,
                    );
                }
                _ => _ = endpoints.insert(peer.endpoint),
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
        for some in Vec::from_iter(endpoints).chunks(AT_ONCE) {
            let answers: Vec<Result<Pong, Failure>> = std::thread::scope(|scope| {
                let threads: Vec<_> = some.iter().map(|it| scope.spawn(move || ping(it))).collect();
                threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
            });
            for answer in answers {
                let answer = answer?;
                self.judge(report, &answer, known.iter().find(|it| it.endpoint == answer.endpoint));
            }
        }
        Ok(())
    }

    fn judge(
        &self,
        report: &mut Report,
        Pong { endpoint, outcome, network_id }: &Pong,
        peer: Option<&PeerStatus>,
    ) {
        let Self { ibtun, name, settings, .. } = self;
        let (subject, there) =
            (format!("{}: {endpoint}", self.target.info.name), Some(endpoint.ip()));
        let Err(error) = outcome else { return self.aftermath(report, &subject, peer) };
        let other = || Ok(other_fabric::of(*endpoint, settings.local, &settings.fabric));
        if matches!(&*error.code, "no_listener" | "closed" | "timeout" | "unreachable")
            && let Ok(Some(fabric)) = self.home.within(other)
        {
            let message = format!(
                "{subject}: the peer is on fabric {fabric}, and this link on {}",
                settings.fabric
            );
            return report.fault(
                "fabric",
                message,
                format!("{ibtun} link restart {name} fabric {fabric}"),
            );
        }
        let default_key = || format!("/etc/ibtun/{}.key", self.target.info.name);
        let (mut hint, mut on) = ("", there);
        let cure = match (&*error.code, network_id) {
            (_, Some(theirs)) => {
                on = None;
                format!("{ibtun} link set {name} network-id {theirs}")
            }
            ("unlisted", _) => {
                let own = quoted(&settings.endpoint().to_string());
                let add =
                    |address| format!("ibtun neigh replace {address} lladdr {own} dev {name}");
                let all: Vec<_> =
                    settings.address.iter().map(|net| add(net.addr().to_string())).collect();
                if all.is_empty() { add("ADDRESS".into()) } else { all.join(" && ") }
            }
            ("key", _) => {
                let ours =
                    settings.key_file.as_ref().map(|path| path.to_string_lossy().into_owned());
                (hint, on) = (". Copy the file first", there.filter(|_| ours.is_some()));
                let ibtun = if ours.is_some() { "ibtun" } else { ibtun };
                format!(
                    "{ibtun} link set {name} key-file {}",
                    quoted(&ours.unwrap_or_else(default_key))
                )
            }
            ("down", _) => format!("ibtun link set {name} up"),
            ("version", _) => {
                hint = ". Install the same release there first";
                format!("ibtun link restart {name}")
            }
            _ => "ibtun doctor".into(),
        };
        report.add(
            Status::Fault,
            "peer",
            format!("{subject}: {}{hint}", error.message),
            Some(cure),
            on,
        );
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
