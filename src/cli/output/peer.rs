//! The rows of `peer show`: a peer, its paths, and with `-d` its connections.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::{Row, optional, state_name};
use crate::api::{OutboundStatus, PeerStatus, unix_seconds};
use crate::cli::grammar::Options;
use crate::control::{PathTraffic, PathView};
use crate::rail::QpInfo;

pub(in crate::cli) fn row(dev: &str, peer: &PeerStatus, options: &Options) -> Row {
    let mut row = summary_row(dev, peer, options);
    if !options.brief {
        row.addresses("addresses", &peer.addresses);
        if let Some(program) = &peer.program {
            row.line(format!("program {program}"));
        }
        if let Some(certificate) = &peer.certificate {
            row.certificate(certificate);
        }
        if peer.paths.len() > 1 || options.details {
            for path in &peer.paths {
                row.line(path_line(path, options.statistics));
            }
        }
        if let Some(error) = &peer.last_error {
            let age = unix_seconds(SystemTime::now()).saturating_sub(error.time);
            row.line(format!("last error {age} s ago: {}", error.message));
        }
    }
    if options.statistics {
        row.counters("", &peer.counters);
        row.keys(Value::Object(peer.counters.clone()));
    }
    if options.details {
        add_connections(&mut row, peer);
    }
    row
}

/// The first line, and the JSON keys that need no option.
fn summary_row(dev: &str, peer: &PeerStatus, options: &Options) -> Row {
    let PeerStatus { endpoint, age, fill: (fill, slots), mtu, version, last_error, .. } = peer;
    let state = state_name(&peer.state);
    let outbound = peer.outbound.len();
    let inbound = peer.inbound.len();

    let terms = mtu.zip(*version).map(|(mtu, version)| format!(" mtu {mtu} version {version}"));
    let rings = age.map(|age| format!(" age {age} s fill {fill}/{slots}"));
    let mut row = Row::new(format!(
        "{endpoint} dev {dev} state {state}{} outbound {outbound} inbound {inbound}{}{}",
        terms.unwrap_or_default(),
        rings.unwrap_or_default(),
        if peer.encrypted == Some(true) { " encrypted" } else { "" },
    ));

    let paths: Vec<_> = peer.paths.iter().map(|path| path_json(path, options.statistics)).collect();
    let certificate =
        peer.certificate.as_ref().map(|it| json!({ "name": it.name, "expires": it.expires }));
    row.keys(json!({
        "endpoint": endpoint, "dev": dev, "state": state, "mtu": mtu, "version": version,
        "outbound": outbound, "inbound": inbound, "age": age, "fill": fill, "slots": slots,
        "last_error": last_error, "node": peer.node, "encrypted": peer.encrypted, "paths": paths,
        "addresses": peer.addresses, "program": peer.program, "certificate": certificate,
    }));
    row
}

fn add_connections(row: &mut Row, peer: &PeerStatus) {
    for OutboundStatus { queue, ring, generation, fill, rdma_device, circuit } in &peer.outbound {
        let qp = qp_text(peer, rdma_device.as_deref(), *circuit);
        row.line(format!("out: queue {queue} ring {ring} generation {generation} fill {fill}{qp}"));
    }
    for inbound in &peer.inbound {
        let qp = qp_text(peer, inbound.rdma_device.as_deref(), inbound.circuit);
        row.line(format!("in:  queue {}{qp}", inbound.queue));
    }
    row.keys(json!({
        "rdma_device": peer.rdma_device, "rings": peer.outbound, "receivers": peer.inbound,
    }));
}

/// Describes the QP of a connection. The text is empty on tcp, where there is no QP.
fn qp_text(peer: &PeerStatus, rdma_device: Option<&str>, circuit: Option<QpInfo>) -> String {
    let Some(QpInfo { qp, remote_qp, path_mtu }) = circuit else { return String::new() };
    let device = rdma_device.or(peer.rdma_device.as_deref()).unwrap_or_default();
    match remote_qp.zip(path_mtu) {
        Some((remote, mtu)) => format!(" {device} qp {qp} remote_qp {remote} path_mtu {mtu}"),
        None => format!(" {device} qp {qp}"),
    }
}

/// The JSON of a path. Members that are null or false are left out.
fn path_json(path: &PathView, with_counters: bool) -> Value {
    let (mut object, counters) = (json!(path), json!(path.traffic));
    if let Some(members) = object.as_object_mut() {
        members.retain(|name, value| {
            !value.is_null() && *value != false && (with_counters || counters.get(name).is_none())
        });
    }
    object
}

/// The text of a path, which `monitor` prints too.
pub(super) fn path_line(path: &PathView, with_counters: bool) -> String {
    let PathView { local, endpoint, fabric, state, cause, held_back, traffic } = path;
    format!(
        "path {local} to {endpoint} fabric {fabric} state {}{}{}{}",
        state_name(state),
        optional(" cause ", cause.as_ref()),
        if *held_back { " held_back" } else { "" },
        if with_counters { traffic_text(traffic) } else { String::new() },
    )
}

fn traffic_text(traffic: &PathTraffic) -> String {
    let PathTraffic { tx_bytes, retransmissions, rate, rtt_us, .. } = traffic;
    format!(
        " tx_bytes {tx_bytes} retransmissions {retransmissions}{}{}",
        optional(" rate ", rate.map(|bits| format!("{}Mbit", bits.div_ceil(1_000_000)))),
        optional(" rtt ", rtt_us.map(|time| format!("{time}us"))),
    )
}
