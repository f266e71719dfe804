//! `peer show`.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::output::{Row, phrases, render};
use super::{Options, Target};
use crate::daemon::status::{PeerStatus, unix_seconds};
use crate::daemon::{Failure, Request};
use crate::fabric::Circuit;

pub(super) fn show(targets: &[Target], options: &Options) -> Result<String, Failure> {
    let mut rows = Vec::new();
    for target in targets {
        let peers: Vec<PeerStatus> = target.ask(&Request::ShowPeers)?.unwrap_or_default();
        let wanted = peers.iter().filter(|peer| options.wants(peer.endpoint.ip()));
        rows.extend(wanted.map(|peer| row(&target.info.name, peer, options)));
    }
    Ok(render(rows, options))
}

fn row(dev: &str, peer: &PeerStatus, options: &Options) -> Row {
    let PeerStatus { endpoint, mtu, version, last_error, .. } = peer;
    let (state, outbound, inbound) = (json!(peer.state), peer.outbound.len(), peer.inbound.len());
    let terms = mtu.zip(*version).map(|(mtu, version)| format!(" mtu {mtu} version {version}"));
    let mut row = Row::default();
    row.text = format!(
        "{endpoint} dev {dev} state {}{} outbound {outbound} inbound {inbound}",
        state.as_str().unwrap_or_default(),
        terms.unwrap_or_default(),
    );
    row.keys(json!({
        "endpoint": endpoint, "dev": dev, "state": state, "mtu": mtu, "version": version,
        "outbound": outbound, "inbound": inbound, "last_error": last_error,
    }));
    if let Some(error) = last_error.as_ref().filter(|_| !options.brief) {
        let age = unix_seconds(SystemTime::now()).saturating_sub(error.time);
        row.line(format!("last error {age} s ago: {}", error.message));
    }
    if options.statistics {
        row.paragraph("", phrases(&peer.counters));
        row.keys(Value::Object(peer.counters.clone()));
    }
    if options.details {
        let device = peer.rdma_device.as_deref().unwrap_or_default();
        let circuit = |circuit: Option<Circuit>| {
            circuit.map_or_else(String::new, |Circuit { qp, remote_qp, path_mtu }| {
                format!(" {device} qp {qp} remote_qp {remote_qp} path_mtu {path_mtu}")
            })
        };
        for it in &peer.outbound {
            let ring = format!("ring {} generation {} fill {}", it.ring, it.generation, it.fill);
            row.line(format!("out: queue {} {ring}{}", it.queue, circuit(it.circuit)));
        }
        for it in &peer.inbound {
            row.line(format!("in:  queue {}{}", it.queue, circuit(it.circuit)));
        }
        row.keys(json!({
            "rdma_device": peer.rdma_device, "rings": peer.outbound, "receivers": peer.inbound,
        }));
    }
    row
}
