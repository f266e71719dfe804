//! `metrics`: the counters of `link show` and `peer show`, for Prometheus.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use serde_json::Value;

use super::target::Target;
use super::warnings;
use crate::api::{LinkStatus, PeerStatus, RailState, Request};
use crate::control::{PathState, PeerState};
use crate::util::failure::Failure;
use crate::util::printable;

/// Groups of counters that become one metric each: the group, the metric, its label and its help.
/// As everywhere here, a name that ends in `_total` is a counter.
const GROUPS: [(&str, &str, &str, &str); 9] = [
    ("tx_slots", "tx_slots_total", "event", "Transmit slots, by what has happened to them."),
    ("stale_completions", "stale_completions_total", "cause", "Completions that changed nothing."),
    ("buffers", "buffers", "kind", "Buffers: how many there are, and how many are ready or lost."),
    ("connections", "connections", "kind", "Connections in any state."),
    ("tables", "table_entries", "table", "Neighbours, peers, routes and MAC addresses."),
    (
        "refusals",
        "refusals_total",
        "reason",
        "Handshakes, datagrams and addresses that were refused.",
    ),
    ("messages", "messages_total", "event", "Messages that were sent again, came twice or never."),
    ("frames", "frames_total", "event", "Frames for an unknown station, or from one with no room."),
    ("drops", "drops_total", "reason", "Packets that were dropped."),
];

/// The counters that are of another type or unit than their group, and so a metric of their own.
const SINGLES: [(&str, &str, &str); 6] = [
    (
        "timed_out",
        "drains_timed_out_total",
        "Connections that were destroyed with completions missing.",
    ),
    ("in_flight", "tx_slots_in_flight", "Transmit slots that are mapped."),
    ("rx_rebuilds", "rx_rebuilds_total", "Receive queues that were replaced to get buffers back."),
    ("waiting_bytes", "waiting_bytes", "Bytes that wait for a neighbour, connection or member."),
    ("steps", "control_steps_total", "Turns of the control thread's loop."),
    (
        "longest_step_seconds",
        "control_longest_step_seconds",
        "The CPU time of the longest turn of the control thread's loop.",
    ),
];

#[derive(Default)]
struct Families<'a> {
    by_name: BTreeMap<String, MetricFamily>,
    /// The labels of the link whose metrics are being added.
    link: Vec<(&'a str, &'a str)>,
}

impl Families<'_> {
    fn add(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: impl Into<Value>) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(printable::escape(value));
            pair
        };
        let (mut metric, value) = (Metric::default(), value.into().as_f64().unwrap_or_default());
        metric.set_label(self.link.iter().chain(labels).map(pair).collect());
        let family = self.by_name.entry(name.into()).or_default();
        family.set_name(format!("ibtun_{name}"));
        family.set_help(help.into());
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            family.set_field_type(MetricType::COUNTER);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            family.set_field_type(MetricType::GAUGE);
        }
        family.mut_metric().push(metric);
    }

    fn add_link(&mut self, status: LinkStatus) {
        self.add(
            "locked_bytes",
            "Memory that is registered with the RDMA device.",
            &[],
            status.locked_bytes,
        );
        self.add(
            "out_of_descriptors",
            "Whether the daemon has reached its limit on open files.",
            &[],
            u8::from(status.out_of_descriptors.is_some()),
        );
        for rail in &status.rails {
            let (local, fabric) = (rail.local.to_string(), rail.fabric.to_string());
            let labels = [("local", local.as_str()), ("fabric", &fabric)];
            self.add(
                "rail_up",
                "Whether the rail can carry connections.",
                &labels,
                u8::from(rail.state == RailState::Up),
            );
        }
        for (group, numbers) in status.counters {
            let family = GROUPS.iter().find(|it| it.0 == group);
            for (member, value) in numbers {
                if let Some((_, name, help)) = SINGLES.iter().find(|it| it.0 == member) {
                    self.add(name, help, &[], value);
                } else if let Some((_, name, label, help)) = family {
                    self.add(name, help, &[(label, &member)], value);
                }
            }
        }
    }

    fn add_peer(&mut self, peer: PeerStatus) {
        let endpoint = peer.endpoint.to_string();
        let labels = [("peer", endpoint.as_str())];
        let is = |state| u8::from(peer.state == state);
        self.add(
            "peer_connected",
            "Whether a ring to the peer is open.",
            &labels,
            is(PeerState::Connected),
        );
        self.add(
            "peer_failed",
            "Whether the last attempt to reach it failed.",
            &labels,
            is(PeerState::Failed),
        );
        self.add(
            "peer_on_tcp",
            "Whether a ring to the peer is open on tcp.",
            &labels,
            u8::from(peer.is_on_tcp()),
        );
        self.add(
            "peer_in_clear",
            "Whether a connection with the peer is not encrypted.",
            &labels,
            u8::from(peer.encrypted == Some(false)),
        );
        // The only path to a peer would say no more than the peer does.
        for path in peer.paths.iter().filter(|_| peer.paths.len() > 1) {
            let (local, far, fabric) =
                (path.local.to_string(), path.endpoint.to_string(), path.fabric.to_string());
            let labels = [
                ("peer", endpoint.as_str()),
                ("local", local.as_str()),
                ("endpoint", &far),
                ("fabric", &fabric),
            ];
            let is = |state| u8::from(path.state == state);
            self.add(
                "path_active",
                "Whether a ring is open on the path.",
                &labels,
                is(PathState::Active),
            );
            self.add(
                "path_failed",
                "Whether the path is out of use for a fault.",
                &labels,
                is(PathState::Failed),
            );
            self.add(
                "path_tx_bytes_total",
                "The bytes that were sent on the path.",
                &labels,
                path.tx_bytes,
            );
        }
        for (name, value) in peer.counters {
            self.add(&format!("peer_{name}_total"), &format!("The peer's {name}."), &labels, value);
        }
    }
}

pub(super) fn show(targets: &[Target]) -> Result<String, Failure> {
    let mut families = Families::default();
    for target in targets {
        families.link = vec![("dev", &target.info().name)];
        families.link.extend(target.netns().map(|netns| ("netns", netns)));
        // A daemon that does not answer is a thing to report, and no reason to report nothing.
        let (status, answers) = match target.ask::<LinkStatus>(&Request::ShowLink) {
            Ok(Some(status)) => (Some(status), true),
            Err(failure) if failure == target.client().other_version() => {
                warnings::print(&[failure.message]);
                (None, true)
            }
            Ok(None) | Err(_) => (None, false),
        };
        families.add("daemon_up", "Whether the link's daemon answers.", &[], u8::from(answers));
        families.add(
            "carrier",
            "Whether the link is up and has carrier.",
            &[],
            u8::from(target.info().has_carrier()),
        );
        let Some(status) = status else { continue };
        families.add_link(status);
        let peers = target.ask::<Vec<PeerStatus>>(&Request::ShowPeers).unwrap_or_else(|failure| {
            warnings::print(&[format!("the metrics of peers are left out: {failure}")]);
            None
        });
        let peers = peers.into_iter().flatten().filter(|peer| peer.state != PeerState::Refused);
        peers.for_each(|peer| families.add_peer(peer));
    }
    TextEncoder::new()
        .encode_to_string(&families.by_name.into_values().collect::<Vec<_>>())
        .map_err(Failure::refused)
}
