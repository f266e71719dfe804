//! `peer show` and `peer ping`.

use std::net::SocketAddr;
use std::time::Instant;

use serde_json::json;

use super::peer_selection::select;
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

/// `peer show PEER`: shows the one peer that `word` selects on each link. A host name is looked up in
/// `namespace`.
pub(in crate::cli) fn show_one(
    dev: Option<&str>,
    word: &str,
    namespace: &Namespace,
    options: &Options,
) -> Result<String, Failure> {
    // The word `dev` may be left out before the name of a link.
    if dev.is_none()
        && let Ok(target) = Target::named(word)
    {
        return show(&[target], options);
    }
    let mut rows = Vec::new();
    for target in Target::select(dev)? {
        let peers: Vec<PeerStatus> =
            target.ask_for_listing(&Request::ShowPeers)?.unwrap_or_default();
        let found = target.skip_on_error(select(&target, &peers, word, namespace))?.flatten();
        rows.extend(found.map(|peer| output::peer::row(&target.info().name, peer, options)));
    }
    if rows.is_empty() {
        let cause = match dev {
            Some(dev) => format!("{dev} has no peer {word}"),
            None => format!("there is no device {word} that is a link, and no such peer"),
        };
        return Err(Failure::mistake(format!("{cause}; see `ibtun peer show`")));
    }
    Ok(render(rows, options))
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
