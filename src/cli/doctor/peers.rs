//! Tests each peer of a running link: a handshake with it, its paths, and a handshake in the
//! opposite direction.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use super::firewall::{self, RequiredPorts};
use super::link::{CheckedLink, counter};
use super::report::{RUN_DOCTOR, Report, Status};
use super::{handshake, parallel_map, path_mtu};
use crate::api::{LastError, LinkStatus, PeerStatus, PingResult, Request, unix_seconds};
use crate::config::{Encryption, FabricChoice};
use crate::control::{PathState, PathView, PeerState};
use crate::util::error::Failure;
use crate::util::shell_quote::quoted;

/// How long a link that has just started may need to discover its first member.
const DISCOVERY_TIME: Duration = Duration::from_secs(2);
/// The cause of an error this recent may still exist, even if a handshake succeeds.
const RECENT: Duration = Duration::from_mins(1);
/// How often the daemon is asked whether its peers have connected back.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) fn check(
    report: &mut Report,
    link: &CheckedLink<'_>,
    status: &LinkStatus,
) -> Result<(), Failure> {
    let required = RequiredPorts::of(status);
    let known = known_peers(link)?;
    let find_peer = |endpoint| known.iter().find(|peer| peer.endpoint == endpoint);
    let before: LinkStatus = link.target.ask_or_fail(&Request::ShowLink)?;
    // The list of seeds may include this link itself.
    let seeds: BTreeSet<SocketAddr> =
        before.seeds.iter().copied().filter(|&seed| link.endpoint_toward(seed) != seed).collect();

    let mut endpoints = seeds.clone();
    for peer in &known {
        match &peer.last_error {
            Some(error) if peer.state == PeerState::Refused && !seeds.contains(&peer.endpoint) => {
                handshake::report_stranger(report, link, peer.endpoint, error);
            }
            _ => _ = endpoints.insert(peer.endpoint),
        }
    }
    let ping = |&endpoint: &SocketAddr| {
        let working =
            find_peer(endpoint).and_then(PeerStatus::working_endpoint).unwrap_or(endpoint);
        let request = Request::PingPeer { endpoint: working.into(), asks_back: false };
        link.target.ask_or_fail(&request).map(|pong| PingResult { endpoint, ..pong })
    };
    let pongs = parallel_map(&Vec::from_iter(endpoints), ping);
    let pongs = pongs.into_iter().collect::<Result<Vec<PingResult>, _>>()?;
    // This counter rises when the link's own underlay packets are routed into the link.
    let after: LinkStatus = link.target.ask_or_fail(&Request::ShowLink)?;
    let is_looping = counter(&after, "drops", "loop") > counter(&before, "drops", "loop");

    let mut has_peers = false;
    let mut answered = BTreeSet::new();
    for PingResult { endpoint, outcome, .. } in pongs {
        let peer = find_peer(endpoint);
        let is_listed = seeds.contains(&endpoint) || peer.is_some_and(|it| it.listed);
        match &outcome {
            Ok(_) => {
                answered.insert(endpoint);
                report_answer(report, link, endpoint, peer);
            }
            // Discovery also finds links of other networks, and remembers hosts that were excluded.
            Err(error) if !is_listed && handshake::is_stranger(link, error) => {
                handshake::report_stranger(report, link, endpoint, error);
                continue;
            }
            Err(error) if is_looping && matches!(&*error.code, "timeout" | "unreachable") => {
                report_routing_loop(report, link, endpoint);
            }
            Err(error) => handshake::report_failure(report, link, &required, endpoint, error),
        }
        has_peers = true;
    }
    if !has_peers && known.is_empty() {
        report_no_peers(report, link, &required);
    } else if !has_peers {
        let message = format!(
            "{} has no peers: every endpoint that it knows has a refusal, as noted above",
            link.dev
        );
        report.fault("peer", message);
    }

    let reached: Vec<_> = known.iter().filter(|peer| answered.contains(&peer.endpoint)).collect();
    path_mtu::check(report, link, &reached);
    check_reverse_direction(report, link, &required, &reached)
}

/// The link's peers. If it has none yet, this waits briefly for discovery to find one.
fn known_peers(link: &CheckedLink<'_>) -> Result<Vec<PeerStatus>, Failure> {
    let began = Instant::now();
    loop {
        let known: Vec<_> = link.target.ask(&Request::ShowPeers)?.unwrap_or_default();
        if !known.is_empty() || !link.settings.discover || began.elapsed() > DISCOVERY_TIME {
            return Ok(known);
        }
        std::thread::sleep(DISCOVERY_TIME / 20);
    }
}

fn report_no_peers(report: &mut Report, link: &CheckedLink<'_>, required: &RequiredPorts) {
    let settings = link.settings;
    let symptom = format!("{} has no peers", link.dev);
    let set = link.command("set");
    if !settings.discover && !settings.allow.is_empty() {
        report.note("peer", format!("{symptom}. It is waiting for a host in `allow` to connect"));
    } else if !settings.discover {
        let message =
            format!("{symptom}, and is not looking for any. List some, or turn `discover` on");
        report.fault_with_fix("peer", message, format!("{set} discover on allow CIDR"));
    } else if !firewall::report_suspects(report, link, required, &symptom) {
        let message = format!(
            "{symptom}: nobody answers its multicast discovery requests. Start a second member with \
             the same key and `network-id`, or name one as a seed. Every firewall on the way \
             must let in {required}"
        );
        // Naming `seed` replaces the whole list, so the fix repeats the existing seeds.
        let kept: Vec<_> =
            settings.seed.iter().map(|it| format!(" seed {}", quoted(&it.to_string()))).collect();
        report.fault_with_fix("peer", message, format!("{set}{} seed ENDPOINT", kept.concat()));
    }
}

fn report_routing_loop(report: &mut Report, link: &CheckedLink<'_>, endpoint: SocketAddr) {
    let message = format!(
        "{}: {endpoint} does not answer, and a route sends the link's own underlay traffic back \
         into the link. If the peer is behind a router, add `via` and the router's address to the \
         fix",
        link.dev
    );
    let port = link.port_toward(endpoint).map_or("DEVICE".into(), |port| quoted(&port.name));
    report.fault_with_fix(
        "route",
        message,
        format!("ip route replace {} dev {port}", endpoint.ip()),
    );
}

/// Reports a successful handshake, and anything that is still wrong with that peer.
fn report_answer(
    report: &mut Report,
    link: &CheckedLink<'_>,
    endpoint: SocketAddr,
    peer: Option<&PeerStatus>,
) {
    let subject = format!("{}: {endpoint}", link.dev);
    let now = unix_seconds(SystemTime::now());
    if let Some(error) = peer.and_then(|peer| peer.last_error.as_ref())
        && let age = now.saturating_sub(error.time)
        && age < RECENT.as_secs()
        && matches!(&*error.code, "duplicate" | "stalled" | "send_failed")
    {
        report.note(
            "peer",
            format!("{subject} answers, but had an error {age} s ago: {}", error.message),
        );
    } else {
        report.ok("peer", format!("{subject} answers"));
    }

    let Some(peer) = peer else { return };
    for PathView { local, endpoint, fabric, state, cause, held_back, .. } in &peer.paths {
        // If our own rail is down, that has a finding of its own.
        if *state == PathState::Failed
            && peer.paths.len() > 1
            && let Some(cause) = cause
            && cause != "rail_down"
        {
            let message = format!(
                "{subject}: the path from {local} to {endpoint} on {fabric} has failed: {cause}"
            );
            // A path that is held back answers again.
            let status = if *held_back { Status::Note } else { Status::Fault };
            report.add_with_fix_at_peer(status, "path", message, RUN_DOCTOR, endpoint.ip());
        }
    }
    if link.settings.fabric == FabricChoice::Auto && peer.is_on_tcp() {
        report.note(
            "fabric",
            format!("{subject} is reached over tcp, because no RDMA path to it works"),
        );
    }
    if link.settings.encryption() != Encryption::Off && peer.encrypted == Some(false) {
        report.note("encrypt", format!("{subject} has a connection that is not encrypted"));
    }
}

/// Checks that these peers can connect to this link. Each is asked to do so, once for each of its
/// endpoints that works.
fn check_reverse_direction(
    report: &mut Report,
    link: &CheckedLink<'_>,
    required: &RequiredPorts,
    peers: &[&PeerStatus],
) -> Result<(), Failure> {
    let dev = link.dev;
    let ask_to_connect = |peer: &&PeerStatus| {
        let mut expected = peer.pings?;
        for endpoint in path_mtu::paths_to_test(peer).map(|path| path.to).collect::<BTreeSet<_>>() {
            let request = Request::PingPeer { endpoint: endpoint.into(), asks_back: true };
            let pong = link.target.ask_or_fail::<PingResult>(&request);
            expected += u64::from(pong.is_ok_and(|pong| pong.outcome.is_ok()));
        }
        Some((peer.endpoint, expected))
    };
    let began = unix_seconds(SystemTime::now());
    // For each peer, the value that its count of pings has once all of its connections have
    // arrived.
    let mut awaited: BTreeMap<SocketAddr, u64> =
        parallel_map(peers, ask_to_connect).into_iter().flatten().collect();

    let deadline = Instant::now() + link.settings.ping_timeout() + Duration::from_secs(1);
    while !awaited.is_empty() && Instant::now() < deadline {
        std::thread::sleep(POLL_INTERVAL);
        let peers: Vec<PeerStatus> = link.target.ask_or_fail(&Request::ShowPeers)?;
        for PeerStatus { endpoint, last_error, .. } in &peers {
            // If this link has refused the peer, the peer has reached it: no firewall is at fault.
            if let Some(error) = last_error.as_ref().filter(|it| it.time >= began)
                && let Some(cause) = explain_reverse_refusal(error)
                && awaited.remove(endpoint).is_some()
            {
                let message = format!("{dev}: {endpoint} {cause}");
                report.add_with_fix_at_peer(
                    Status::Fault,
                    "peer",
                    message,
                    RUN_DOCTOR,
                    endpoint.ip(),
                );
            }
        }
        let counts: BTreeMap<_, _> = peers.iter().map(|it| (it.endpoint, it.pings)).collect();
        awaited.retain(|peer, expected| counts.get(peer).is_some_and(|it| *it < Some(*expected)));
    }

    let Some(first) = awaited.keys().next() else { return Ok(()) };
    let mut symptom = format!("{dev} reaches its peers, but cannot be reached from {first}");
    if awaited.len() > 1 {
        symptom = format!("{symptom} or from {} more", awaited.len() - 1);
    }
    if !firewall::report_suspects(report, link, required, &symptom) {
        let message = format!(
            "{symptom}. A firewall there or on the way drops {required} in that direction, or this \
             host is behind NAT"
        );
        report.fault("firewall", message);
    }
    Ok(())
}

/// Why a peer that accepts this link's connections is refused when it connects, if the error says so.
fn explain_reverse_refusal(error: &LastError) -> Option<String> {
    if error.code == "key" {
        let cause = "accepts this link's key, but presents no key that this link accepts, so it \
                     cannot connect here. Put the secret first in the peer's key file";
        return Some(cause.into());
    }
    (error.code == "encrypt" || handshake::is_about_certificate(error))
        .then(|| format!("accepts this link's connections, but has this error: {}", error.message))
}
