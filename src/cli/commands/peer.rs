//! `peer show` and `peer ping`.

use std::net::SocketAddr;
use std::time::Instant;

use serde_json::json;

use crate::api::{LinkStatus, PeerStatus, PingResult, RailAvailability, Request};
use crate::cli::grammar::Options;
use crate::cli::output::{self, Row, render};
use crate::cli::probe::{ProbePath, Prober};
use crate::cli::target::Target;
use crate::config::{Endpoint, store};
use crate::control::PathState;
use crate::netdev::Namespace;
use crate::util::error::Failure;

/// `peer show`: lists the peers of these links.
pub(in crate::cli) fn show(targets: &[Target], options: &Options) -> Result<String, Failure> {
    let mut rows = Vec::new();
    for target in targets {
        let peers: Vec<PeerStatus> =
            target.ask_for_listing(&Request::ShowPeers)?.unwrap_or_default();
        for peer in &peers {
            if options.wants(peer.endpoint.ip()) {
                rows.push(output::peer::row(&target.info().name, peer, options));
            }
        }
    }
    Ok(render(rows, options))
}

/// If the endpoint is a host name, resolves it in `namespace`. If the name has several addresses,
/// the address of a known peer is preferred.
pub(in crate::cli) fn resolve(
    target: &Target,
    endpoint: Endpoint,
    namespace: &Namespace,
) -> Result<Endpoint, Failure> {
    let Some(name) = endpoint.name() else { return Ok(endpoint) };
    let own = store::load(target.files())?.settings.endpoint();
    let addresses = namespace
        .within(|| Ok(name.look_up(own.ip())))
        .map_err(Failure::namespace("."))?
        .map_err(|why| Failure::mistake(format!("cannot look up {name}: {why}")))?;

    let peers: Vec<PeerStatus> = target.ask_or_fail(&Request::ShowPeers)?;
    let is_unknown = |candidate: &SocketAddr| peers.iter().all(|peer| peer.endpoint != *candidate);
    let port = endpoint.port_or(own.port());
    let candidates = addresses.into_iter().map(|address| SocketAddr::new(address, port));
    Ok(candidates.min_by_key(is_unknown).map_or(endpoint, Endpoint::from))
}

/// `peer ping`: has the daemon try a handshake. With a `size`, this then sends a probe of that size.
pub(in crate::cli) fn ping(
    target: &Target,
    endpoint: Endpoint,
    size: Option<u16>,
    options: &Options,
) -> Result<String, Failure> {
    let start = Instant::now();
    let PingResult { endpoint, outcome } =
        target.ask_or_fail(&Request::PingPeer { endpoint, asks_back: false })?;
    let (version, mtu) = outcome.map_err(|error| ping_failure(target, endpoint, &error.message))?;
    let seconds = start.elapsed().as_secs_f64();

    let dev = &target.info().name;
    let mut line = format!(
        "{endpoint} dev {dev} answers: mtu {mtu} version {version} time {:.1} ms",
        seconds * 1e3
    );
    if let Some(size) = size {
        probe(target, endpoint, size)?;
        line = format!("{line} size {size}");
    }
    let mut row = Row::new(line);
    row.keys(json!({
        "endpoint": endpoint, "dev": dev, "mtu": mtu, "version": version, "seconds": seconds,
        "size": size,
    }));
    Ok(render(vec![row], options))
}

/// The error for a failed handshake. It has a hint if the endpoint is not an underlay address, since
/// pinging an address inside the link is an easy mistake.
fn ping_failure(target: &Target, endpoint: SocketAddr, reason: &str) -> Failure {
    if let Ok(saved) = store::load(target.files())
        && let Err(hint) = saved.check_underlay(&saved.settings, endpoint.ip())
    {
        return Failure::refused(format!("{endpoint}: {reason}; {hint}"));
    }
    Failure::refused(format!("{endpoint}: {reason}"))
}

/// Sends a message of `size` bytes to `to`, from the rail that is most likely to reach it.
fn probe(target: &Target, to: SocketAddr, size: u16) -> Result<(), Failure> {
    let failure = |why: &str| Failure::refused(format!("{to} answers a handshake, but {why}"));
    let LinkStatus { settings, rails, .. } = target.ask_or_fail(&Request::ShowLink)?;
    let peers: Vec<PeerStatus> = target.ask_or_fail(&Request::ShowPeers)?;

    let mut from_each_rail = Vec::new();
    for rail in rails.iter().filter(|rail| rail.state == RailAvailability::Up) {
        if let Some(local) = rail.local.address() {
            from_each_rail.push(ProbePath { fabric: rail.fabric, local, to });
        }
    }
    let prober = Prober::new(&settings, from_each_rail.iter().map(|path| path.local).collect())?;

    // A path that the daemon knows is best, above all if it has not failed.
    let known = peers.iter().flat_map(|peer| &peer.paths).filter(|path| path.endpoint == to);
    let path = match known.min_by_key(|path| path.state == PathState::Failed) {
        Some(path) => ProbePath { fabric: path.fabric, local: path.local, to },
        None => *from_each_rail
            .first()
            .ok_or_else(|| failure("the link has no working rail to send a probe from"))?,
    };

    let underlay = target.daemon_namespace()?.map_or_else(Namespace::current, Ok);
    let outcome = underlay
        .and_then(|underlay| underlay.within(|| Ok(prober.probe(path, size, prober.timeout()))))
        .map_err(Failure::cannot("enter the daemon's namespace"))?;
    match outcome {
        Ok(outcome) if outcome.is_answered => Ok(()),
        Ok(_) => Err(failure(&format!(
            "not a message of {size} bytes; run `ibtun doctor` to find the largest size that works"
        ))),
        Err(why) => Err(failure(&format!("the probe cannot be sent: {why}"))),
    }
}
