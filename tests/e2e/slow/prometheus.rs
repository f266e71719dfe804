//! A real Prometheus, with the manual's configuration and the shipped alert rules.

use std::time::Duration;

use serde_json::{Value, json};

use crate::lab::{Lab, Node, Switch, eventually, eventually_within, quote};

/// The labels and the value of each result of a query.
fn query(at: &Node<'_>, expression: &str, label: &str) -> Value {
    let results = format!("[.data.result[] | [.metric.{label}, .value[1]]] | sort");
    let said = at.tries(&format!(
        "curl -s 127.0.0.1:9090/api/v1/query --data-urlencode query={} | jq -c {}",
        quote(expression),
        quote(&results)
    ));
    serde_json::from_str(&said).unwrap_or_default()
}

fn equal(got: &Value, wanted: &Value) -> Result<(), String> {
    (got == wanted).then_some(()).ok_or(format!("{got} to be {wanted}"))
}

#[test]
#[ignore = "needs root"]
fn prometheus_scrapes_two_links_and_an_alert_fires_when_a_daemon_is_killed() {
    let lab = Lab::new();
    let [a, b] = Switch::new(&lab).pair(1, "local eth1");
    a.reaches(&b);
    for node in [&a, &b] {
        node.spawn("ibtun metrics listen 0.0.0.0:9755");
    }
    let config =
        crate::manual::block(include_str!("../../../docs/monitoring.md"), "scrape_configs");
    let config = config.replace("192.0.2.", "198.18.1.").replace(
        "/usr/share/doc/ibtun/examples",
        concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/prometheus"),
    );
    let config = format!("global: {{scrape_interval: 5s, evaluation_interval: 2s}}\n{config}");
    a.spawn(&format!(
        "prometheus --config.file {} --storage.tsdb.path {} --web.listen-address 127.0.0.1:9090",
        lab.write("prometheus.yml", &config),
        lab.file("data")
    ));

    let both = json!([["198.18.1.1:9755", "1"], ["198.18.1.2:9755", "1"]]);
    eventually(|| equal(&query(&a, "ibtun_peer_tx_packets_total > bool 0", "instance"), &both));
    eventually(|| equal(&query(&a, "ALERTS", "alertname"), &json!([])));

    b.kill("KILL");
    let firing = r#"ALERTS{alertstate="firing"}"#;
    // The rule waits for a minute.
    eventually_within(Duration::from_mins(3), || {
        equal(&query(&a, firing, "alertname"), &json!([["IbtunDaemonDown", "1"]]))
    });
    assert_eq!(query(&a, firing, "instance"), json!([["198.18.1.2:9755", "1"]]));
}
