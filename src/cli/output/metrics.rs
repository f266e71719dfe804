//! The Prometheus text that `metrics` prints.
//!
//! The metrics of counters are declared with those counters, in `worker/counters.rs`. This file
//! declares the remaining metrics, which are computed from the status of a link, rail, peer or path.

use std::collections::BTreeMap;

use prometheus::{TextEncoder, proto};
use serde_json::Value;

use crate::api::{
    CertificateStatus, CounterValues, LinkStatus, PeerStatus, RailAvailability, RailStatus,
};
use crate::control::{PathState, PathView, PeerState};
use crate::util::error::Failure;
use crate::util::printable;
use crate::worker::counters::{LINK_COUNTERS, Metric, MetricKind, PEER_COUNTERS};

/// What the name of every metric begins with.
pub(super) const PREFIX: &str = "ibtun_";

/// A metric whose value is computed from a `T`.
pub(super) struct StatusMetric<T> {
    pub metric: Metric,
    read: fn(&T) -> u64,
    /// How many of the units that `read` returns make one unit of the metric.
    per_unit: u32,
}

const fn gauge<T>(name: &'static str, help: &'static str, read: fn(&T) -> u64) -> StatusMetric<T> {
    StatusMetric { metric: Metric { name, kind: MetricKind::Gauge, help }, read, per_unit: 1 }
}

const fn counter<T>(
    name: &'static str,
    help: &'static str,
    read: fn(&T) -> u64,
) -> StatusMetric<T> {
    StatusMetric { metric: Metric { name, kind: MetricKind::Counter, help }, read, per_unit: 1 }
}

/// What is known about a link even if its daemon sends no status.
pub(in crate::cli) struct Availability {
    pub daemon_answers: bool,
    pub has_carrier: bool,
}

pub(super) const AVAILABILITY_METRICS: &[StatusMetric<Availability>] = &[
    gauge("daemon_up", "1 if the link's daemon answers.", |link| link.daemon_answers.into()),
    gauge("carrier", "1 if the link is up and has carrier.", |link| link.has_carrier.into()),
];

pub(super) const LINK_METRICS: &[StatusMetric<LinkStatus>] = &[
    gauge("locked_bytes", "Bytes of memory that are registered with RDMA devices.", |link| {
        link.locked_bytes
    }),
    gauge("out_of_descriptors", "1 while the daemon is at its limit on open files.", |link| {
        link.out_of_descriptors.is_some().into()
    }),
    gauge(
        "file_refused",
        "1 while the daemon cannot use a changed `tls-` file, or a changed file that it watches.",
        |link| (link.credential_warning.is_some() || link.config_warning.is_some()).into(),
    ),
];

pub(super) const BUILD_METRICS: &[StatusMetric<()>] =
    &[gauge("build_info", "Always 1. The label is the version of the link's daemon.", |()| 1)];

pub(super) const CERTIFICATE_METRICS: &[StatusMetric<CertificateStatus>] = &[gauge(
    "certificate_expiry_timestamp_seconds",
    "When this host's certificate expires, in seconds since 1970.",
    |certificate| certificate.expires,
)];

pub(super) const RAIL_METRICS: &[StatusMetric<RailStatus>] =
    &[gauge("rail_up", "1 if the rail is `UP`, so that it can carry connections.", |rail| {
        (rail.state == RailAvailability::Up).into()
    })];

pub(super) const PEER_METRICS: &[StatusMetric<PeerStatus>] = &[
    gauge("peer_connected", "1 if the peer is `CONNECTED`: a ring to it is open.", |peer| {
        (peer.state == PeerState::Connected).into()
    }),
    gauge(
        "peer_failed",
        "1 if the peer is `FAILED`: the last attempt or connection failed.",
        |peer| (peer.state == PeerState::Failed).into(),
    ),
    gauge("peer_on_tcp", "1 while a ring to the peer is open on the tcp fabric.", |peer| {
        peer.is_on_tcp().into()
    }),
    gauge("peer_in_clear", "1 while a connection with the peer is not encrypted.", |peer| {
        (peer.encrypted == Some(false)).into()
    }),
];

pub(super) const PATH_METRICS: &[StatusMetric<PathView>] = &[
    gauge("path_active", "1 if the path is `ACTIVE`: a ring is open on it, and answers.", |path| {
        (path.state == PathState::Active).into()
    }),
    gauge("path_failed", "1 if the path is `FAILED`: it is unused because of a fault.", |path| {
        (path.state == PathState::Failed).into()
    }),
    counter("path_tx_bytes_total", "Bytes of the packets that were sent on the path.", |path| {
        path.traffic.tx_bytes
    }),
    counter(
        "path_retransmissions_total",
        "Messages that were retransmitted on the path.",
        |path| path.traffic.retransmissions,
    ),
    counter(
        "path_retransmitted_bytes_total",
        "Bytes of the messages that were retransmitted on the path.",
        |path| path.traffic.retransmitted_bytes,
    ),
    StatusMetric {
        per_unit: 8,
        ..gauge(
            "path_rate_bytes_per_second",
            "The measured rate of the path, or 0 if it is unknown.",
            |path: &PathView| path.traffic.rate.unwrap_or(0),
        )
    },
    StatusMetric {
        per_unit: 1_000_000,
        ..gauge(
            "path_rtt_seconds",
            "The round-trip time of the path, or 0 if no ring is open on it.",
            |path: &PathView| path.traffic.rtt_us.unwrap_or(0),
        )
    },
];

/// The labels of one sample, in the order in which they are printed.
#[derive(Clone, Default)]
pub(in crate::cli) struct Labels(Vec<proto::LabelPair>);

impl Labels {
    /// The labels that every sample of a link has.
    pub(in crate::cli) fn of_link(dev: &str, netns: Option<&str>) -> Self {
        let labels = Self::default().with("dev", &dev);
        match netns {
            Some(netns) => labels.with("netns", &netns),
            None => labels,
        }
    }

    /// A copy with one more label.
    fn with(&self, name: &str, value: &impl ToString) -> Self {
        let mut label = proto::LabelPair::default();
        label.set_name(name.into());
        label.set_value(printable::escape(&value.to_string()));
        let mut labels = self.clone();
        labels.0.push(label);
        labels
    }
}

/// The samples of all links. Prometheus requires the samples of one metric to be printed together,
/// so they are collected by metric name first.
#[derive(Default)]
pub(in crate::cli) struct MetricsPage {
    families: BTreeMap<&'static str, proto::MetricFamily>,
}

impl MetricsPage {
    pub(in crate::cli) fn add_availability(&mut self, link: &Labels, availability: &Availability) {
        self.add_all(AVAILABILITY_METRICS, link, availability);
    }

    pub(in crate::cli) fn add_link(&mut self, link: &Labels, status: &LinkStatus) {
        self.add_all(LINK_METRICS, link, status);
        if let Some(version) = &status.program {
            self.add_all(BUILD_METRICS, &link.with("version", version), &());
        }
        if let Some(certificate) = &status.certificate {
            self.add_all(CERTIFICATE_METRICS, link, certificate);
        }
        for rail in &status.rails {
            let labels = link.with("local", &rail.local).with("fabric", &rail.fabric);
            self.add_all(RAIL_METRICS, &labels, rail);
        }
        for (group, values) in &status.counters {
            self.add_counter_group(link, group, values);
        }
    }

    pub(in crate::cli) fn add_peer(&mut self, link: &Labels, peer: &PeerStatus) {
        let labels = link.with("peer", &peer.endpoint);
        self.add_all(PEER_METRICS, &labels, peer);
        for counter in PEER_COUNTERS {
            if let Some(value) = peer.counters.get(counter.name) {
                self.add(&counter.metric, &labels, value);
            }
        }
        // The metrics of a single path would only repeat those of the peer.
        if peer.paths.len() > 1 {
            for path in &peer.paths {
                let labels = labels
                    .with("local", &path.local)
                    .with("endpoint", &path.endpoint)
                    .with("fabric", &path.fabric);
                self.add_all(PATH_METRICS, &labels, path);
            }
        }
    }

    pub(in crate::cli) fn encode(self) -> Result<String, Failure> {
        let families: Vec<_> = self.families.into_values().collect();
        TextEncoder::new().encode_to_string(&families).map_err(Failure::refused)
    }

    /// The daemon may belong to another release, and have other counters. A counter that is not
    /// declared here is still reported, if its group has a shared metric.
    fn add_counter_group(&mut self, link: &Labels, group: &str, values: &CounterValues) {
        let Some(group) = LINK_COUNTERS.iter().find(|known| known.name == group) else { return };
        for (name, value) in values {
            let counter = group.counters.iter().find(|known| known.name == name);
            if let Some(metric) = counter.and_then(|counter| counter.own_metric) {
                self.add(&metric, link, value);
            } else if let Some(shared) = group.shared_metric {
                self.add(&shared.metric, &link.with(shared.label, name), value);
            }
        }
    }

    fn add_all<T>(&mut self, metrics: &[StatusMetric<T>], labels: &Labels, subject: &T) {
        for StatusMetric { metric, read, per_unit } in metrics {
            let value = Value::from(read(subject)).as_f64().unwrap_or_default();
            self.add(metric, labels, &(value / f64::from(*per_unit)).into());
        }
    }

    fn add(&mut self, metric: &Metric, labels: &Labels, value: &Value) {
        let family = self.families.entry(metric.name).or_default();
        family.set_name(format!("{PREFIX}{}", metric.name));
        family.set_help(metric.help.into());

        let value = value.as_f64().unwrap_or_default();
        let mut sample = proto::Metric::default();
        sample.set_label(labels.0.clone());
        match metric.kind {
            MetricKind::Counter => {
                let mut counter = proto::Counter::default();
                counter.set_value(value);
                sample.set_counter(counter);
                family.set_field_type(proto::MetricType::COUNTER);
            }
            MetricKind::Gauge => {
                let mut gauge = proto::Gauge::default();
                gauge.set_value(value);
                sample.set_gauge(gauge);
                family.set_field_type(proto::MetricType::GAUGE);
            }
        }
        family.mut_metric().push(sample);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::counters::LinkSources;

    #[test]
    fn every_counter_of_a_link_becomes_one_sample_and_those_of_the_last_release_stay() {
        let groups = LinkStatus::read_counters(&LinkSources::default());
        let mut page = MetricsPage::default();
        for (group, values) in &groups {
            page.add_counter_group(&Labels::of_link("ibt0", None), group, values);
        }
        let text = page.encode().unwrap();
        let samples: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        let declared: usize = LINK_COUNTERS.iter().map(|group| group.counters.len()).sum();
        assert_eq!(samples.len(), declared);

        // Such a fact reads: `metrics: ibtun_drops_total has reason="loop"`.
        let recorded = include_str!("../../../tests/recorded/d63641b/output.txt");
        let facts = recorded.lines().filter(|fact| fact.ends_with('"'));
        let mut checked = 0;
        for fact in facts.filter_map(|fact| fact.strip_prefix("metrics: ")) {
            let (name, label) = fact.split_once(" has ").unwrap();
            let sample = format!("{name}{{dev=\"ibt0\",{label}}} 0");
            assert!(samples.contains(&sample.as_str()), "{sample} is not in {text}");
            checked += 1;
        }
        assert!(checked > 0);
    }
}
