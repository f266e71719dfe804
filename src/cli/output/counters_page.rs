//! Generates the tables in `docs/counters.md`, and tests that the page is up to date.
//!
//! Only the text between a `<!-- begin NAME -->` and the next `<!-- end -->` is generated. The rest
//! of the page is edited directly.

use std::collections::BTreeSet;
use std::fs;

use super::metrics::{
    AVAILABILITY_METRICS, BUILD_METRICS, CERTIFICATE_METRICS, LINK_METRICS, PATH_METRICS,
    PEER_METRICS, PREFIX, RAIL_METRICS, StatusMetric,
};
use crate::worker::counters::{LINK_COUNTERS, Metric, MetricKind, PEER_COUNTERS};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/counters.md");

/// A metric, and the labels that it has besides those of its link.
struct LabelledMetric {
    metric: Metric,
    labels: Vec<&'static str>,
}

fn labelled<T>(metrics: &[StatusMetric<T>], labels: &[&'static str]) -> Vec<LabelledMetric> {
    metrics.iter().map(|it| LabelledMetric { metric: it.metric, labels: labels.into() }).collect()
}

fn all_metrics() -> Vec<LabelledMetric> {
    let mut all = labelled(AVAILABILITY_METRICS, &[]);
    all.extend(labelled(LINK_METRICS, &[]));
    all.extend(labelled(BUILD_METRICS, &["version"]));
    all.extend(labelled(CERTIFICATE_METRICS, &[]));
    for group in LINK_COUNTERS {
        if let Some(shared) = group.shared_metric {
            all.push(LabelledMetric { metric: shared.metric, labels: vec![shared.label] });
        }
        for metric in group.counters.iter().filter_map(|counter| counter.own_metric) {
            all.push(LabelledMetric { metric, labels: Vec::new() });
        }
    }
    all.extend(labelled(RAIL_METRICS, &["local", "fabric"]));
    all.extend(labelled(PEER_METRICS, &["peer"]));
    for counter in PEER_COUNTERS {
        all.push(LabelledMetric { metric: counter.metric, labels: vec!["peer"] });
    }
    all.extend(labelled(PATH_METRICS, &["peer", "local", "endpoint", "fabric"]));
    all
}

fn link_counter_tables() -> Vec<String> {
    let mut lines = Vec::new();
    for group in LINK_COUNTERS {
        lines.push(format!("### `{}`\n\n{}\n", group.name, group.help));
        lines.push("| Counter | Meaning |\n|---|---|".into());
        for counter in group.counters {
            lines.push(format!("| `{}` | {} |", counter.name, counter.help));
        }
        lines.push(String::new());
    }
    lines
}

fn peer_counter_table() -> Vec<String> {
    let mut lines = vec!["| Counter | Meaning |\n|---|---|".into()];
    for counter in PEER_COUNTERS {
        lines.push(format!("| `{}` | {} |", counter.name, counter.metric.help));
    }
    lines
}

fn metric_table() -> Vec<String> {
    let mut lines = vec!["| Metric | Type | Labels | Meaning |\n|---|---|---|---|".into()];
    for LabelledMetric { metric: Metric { name, kind, help }, labels } in all_metrics() {
        let kind = format!("{kind:?}").to_lowercase();
        let labels: Vec<_> = labels.iter().map(|label| format!("`{label}`")).collect();
        lines.push(format!("| `{PREFIX}{name}` | {kind} | {} | {help} |", labels.join(", ")));
    }
    lines
}

/// Returns the page with new lines between the markers of one section.
fn replace_section(page: &str, name: &str, lines: &[String]) -> String {
    let begin = format!("<!-- begin {name} -->");
    let end = "<!-- end -->";
    let (before, rest) = page.split_once(&begin).expect(&begin);
    let (_, after) = rest.split_once(end).expect(end);
    format!("{before}{begin}\n\n{}\n\n{end}{after}", lines.join("\n").trim_end())
}

#[test]
fn the_page_matches_the_declarations() {
    let page = fs::read_to_string(PAGE).unwrap();
    let mut expected = replace_section(&page, "link counters", &link_counter_tables());
    expected = replace_section(&expected, "peer counters", &peer_counter_table());
    expected = replace_section(&expected, "metrics", &metric_table());
    if std::env::var("IBTUN_REGENERATE").is_ok_and(|value| value == "1") {
        fs::write(PAGE, expected).unwrap();
        return;
    }
    assert!(
        page == expected,
        "docs/counters.md is out of date; run `IBTUN_REGENERATE=1 cargo test --lib counters_page`"
    );
}

#[test]
fn metric_names_are_unique_and_exactly_those_of_counters_end_in_total() {
    let mut names = BTreeSet::new();
    for LabelledMetric { metric: Metric { name, kind, .. }, .. } in all_metrics() {
        assert!(names.insert(name), "{name} is declared twice");
        assert_eq!(name.ends_with("_total"), kind == MetricKind::Counter, "{name} is a {kind:?}");
    }
}
