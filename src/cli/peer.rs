//! `peer show` and `peer ping`.

use std::net::SocketAddr;
use std::time::{Instant, SystemTime};

use serde_json::{Value, json};

use super::options::Options;
use super::output::{Row, render, word};
use super::probe::{Prober, Route};
use super::rail_output::{path_keys, path_line};
use super::target::Target;
use crate::api::{LinkStatus, PeerStatus, Pong, RailState, Request, unix_seconds};
use crate::config::{Endpoint, store};
use crate::control::PathState;
use crate::netdev::Namespace;
use crate::rail::Circuit;
use crate::util::failure::Failure;

pub(super) fn show(targets: &[Target], options: &Options) -> Result<String, Failure> {
    let mut rows = Vec::new();
    for target in targets {
        let peers: Vec<PeerStatus> = target.survey(&Request::ShowPeers)?.unwrap_or_default();
        let wanted = peers.iter().filter(|peer| options.wants(peer.endpoint.ip()));
        rows.extend(wanted.map(|peer| row(&target.info().name, peer, options)));
    }
    Ok(render(rows, options))
}

/// The endpoint with an address in place of any name. Of several, it is that of a peer.
pub(super) fn look_up(
    target: &Target,
    endpoint: Endpoint,
    home: &Namespace,
) -> Result<Endpoint, Failure> {
    let Some(name) = endpoint.name() else { return Ok(endpoint) };
    let own = store::load(target.files())?.settings.endpoint();
    let found = home.within(|| Ok(name.look_up(own.ip()))).map_err(Failure::namespace("."))?;
    let found = found.map_err(|why| Failure::mistake(format!("cannot look up {name}: {why}")))?;
    let peers: Vec<PeerStatus> = target.demand(&Request::ShowPeers)?;
    let sockets = found.into_iter().map(|it| SocketAddr::new(it, endpoint.port_or(own.port())));
    let best = sockets.min_by_key(|it| peers.iter().all(|peer| peer.endpoint != *it));
    Ok(best.map_or(endpoint, Endpoint::from))
}

pub(super) fn ping(
    target: &Target,
    endpoint: Endpoint,
    size: Option<u16>,
    options: &Options,
) -> Result<String, Failure> {
    let (dev, start) = (&target.info().name, Instant::now());
    let Pong { endpoint, outcome, .. } =
        target.demand(&Request::PingPeer { endpoint, asks_back: false })?;
    let (version, mtu) = outcome.map_err(|error| {
        let saved = store::load(target.files()).ok();
        let mix_up = saved.and_then(|it| it.check_underlay(&it.settings, endpoint.ip()).err());
        let hint = mix_up.map(|why| format!("; {why}")).unwrap_or_default();
        Failure::refused(format!("{endpoint}: {}{hint}", error.message))
    })?;
    let time = start.elapsed().as_secs_f64();
    size.map(|size| probe(target, endpoint, size)).transpose()?;
    let probed = size.map(|size| format!(" size {size}")).unwrap_or_default();
    let mut row = Row::new(format!(
        "{endpoint} dev {dev} answers: mtu {mtu} version {version} time {:.1} ms{probed}",
        time * 1e3
    ));
    row.keys(
        json!({"endpoint": endpoint, "dev": dev, "mtu": mtu, "version": version, "seconds": time}),
    );
    row.keys(json!({ "size": size }));
    Ok(render(vec![row], options))
}

/// Sends a message of this size from the rail that most likely reaches an endpoint.
fn probe(target: &Target, to: SocketAddr, size: u16) -> Result<(), Failure> {
    let LinkStatus { settings, rails, .. } = target.demand(&Request::ShowLink)?;
    let peers: Vec<PeerStatus> = target.demand(&Request::ShowPeers)?;
    let paths = peers.iter().flat_map(|peer| &peer.paths).filter(|path| path.endpoint == to);
    let best = paths.min_by_key(|path| path.state == PathState::Failed);
    let working = rails.iter().filter(|rail| rail.state == RailState::Up);
    let mut working = working.filter_map(|rail| Some((rail.fabric, rail.local.address()?)));
    let prober = Prober::new(&settings, working.clone().map(|(_, local)| local).collect())?;
    let failed = |why: &str| Failure::refused(format!("{to} answers, but {why}"));
    let (fabric, local) = (best.map(|path| (path.fabric, path.local)).or_else(|| working.next()))
        .ok_or_else(|| failed("the link has no rail to send a probe from"))?;
    let home = target.home()?.map_or_else(Namespace::current, Ok);
    let send = || Ok(prober.probe(Route { fabric, local, to }, size, prober.timeout()));
    match home
        .and_then(|home| home.within(send))
        .map_err(Failure::cannot("enter the daemon's namespace"))?
    {
        Ok(outcome) if outcome.is_answered => Ok(()),
        Ok(_) => Err(failed(&format!(
            "not a message of {size} bytes; `ibtun doctor` finds the largest that passes"
        ))),
        Err(why) => Err(failed(&format!("the probe cannot be sent: {why}"))),
    }
}

fn row(dev: &str, peer: &PeerStatus, options: &Options) -> Row {
    let PeerStatus { endpoint, age, fill: (fill, slots), mtu, version, last_error, .. } = peer;
    let (state, outbound, inbound) = (word(&peer.state), peer.outbound.len(), peer.inbound.len());
    let terms = mtu.zip(*version).map(|(mtu, version)| format!(" mtu {mtu} version {version}"));
    let rings = age.map(|age| format!(" age {age} s fill {fill}/{slots}"));
    let mut row = Row::new(format!(
        "{endpoint} dev {dev} state {state}{} outbound {outbound} inbound {inbound}{}{}",
        terms.unwrap_or_default(),
        rings.unwrap_or_default(),
        if peer.encrypted == Some(true) { " encrypted" } else { "" },
    ));
    row.keys(json!({
        "endpoint": endpoint, "dev": dev, "state": state, "mtu": mtu, "version": version,
        "outbound": outbound, "inbound": inbound, "age": age, "fill": fill, "slots": slots,
        "last_error": last_error, "node": peer.node, "encrypted": peer.encrypted,
        "paths": peer.paths.iter().map(|path| path_keys(path, options.statistics)).collect::<Vec<_>>(),
    }));
    if (peer.paths.len() > 1 || options.details) && !options.brief {
        peer.paths.iter().for_each(|path| row.line(path_line(path, options.statistics)));
    }
    if let Some(error) = last_error.as_ref().filter(|_| !options.brief) {
        let age = unix_seconds(SystemTime::now()).saturating_sub(error.time);
        row.line(format!("last error {age} s ago: {}", error.message));
    }
    if options.statistics && !peer.counters.is_empty() {
        row.counters("", &peer.counters);
        row.keys(Value::Object(peer.counters.clone()));
    }
    if options.details {
        let circuit = |circuit: Option<Circuit>, device: &Option<String>| {
            let device = device.as_deref().or(peer.rdma_device.as_deref()).unwrap_or_default();
            circuit.map_or_else(String::new, |Circuit { qp, remote_qp, path_mtu }| {
                let far = remote_qp.zip(path_mtu);
                let far = far.map(|(qp, mtu)| format!(" remote_qp {qp} path_mtu {mtu}"));
                format!(" {device} qp {qp}{}", far.unwrap_or_default())
            })
        };
        for it in &peer.outbound {
            let ring = format!("ring {} generation {} fill {}", it.ring, it.generation, it.fill);
            row.line(format!(
                "out: queue {} {ring}{}",
                it.queue,
                circuit(it.circuit, &it.rdma_device)
            ));
        }
        for it in &peer.inbound {
            row.line(format!("in:  queue {}{}", it.queue, circuit(it.circuit, &it.rdma_device)));
        }
        row.keys(json!({
            "rdma_device": peer.rdma_device, "rings": peer.outbound, "receivers": peer.inbound,
        }));
    }
    row
}
