# For `promtool test rules`. Each host has one fault from the second minute on, and "sound" has none.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="ibtun",instance="sound"}', values: 1x70}
      - {series: 'ibtun_daemon_up{job="ibtun",instance="sound",dev="ibt0"}', values: 1x70}
      - {series: 'ibtun_carrier{job="ibtun",instance="sound",dev="ibt0"}', values: 1x70}
      - {series: 'ibtun_rail_up{job="ibtun",instance="sound",dev="ibt0",local="192.0.2.1",fabric="verbs"}', values: 1x70}
      - {series: 'ibtun_peer_failed{job="ibtun",instance="sound",dev="ibt0",peer="a"}', values: 0x70}
      - {series: 'ibtun_table_entries{job="ibtun",instance="sound",dev="ibt0",table="peers"}', values: 1x70}
      - {series: 'ibtun_table_entries{job="ibtun",instance="sound",dev="ibt0",table="routes"}', values: 0x70}
      - {series: 'ibtun_file_refused{job="ibtun",instance="sound",dev="ibt0"}', values: 0x70}
      - {series: 'ibtun_certificate_expiry_timestamp_seconds{job="ibtun",instance="sound",dev="ibt0"}', values: 1300000x70}

      - {series: 'up{job="ibtun",instance="gone"}', values: _ 0x69}
      - {series: 'up{job="ibtun",instance="linkless"}', values: _ 1x69}
      - {series: 'up{job="other",instance="unrelated"}', values: 0x70}

      - {series: 'ibtun_daemon_up{job="ibtun",instance="killed",dev="ibt0"}', values: 1 0x69}
      - {series: 'ibtun_carrier{job="ibtun",instance="killed",dev="ibt0"}', values: 1 0x69}

      - {series: 'ibtun_daemon_up{job="ibtun",instance="unplugged",dev="ibt0"}', values: 1x70}
      - {series: 'ibtun_carrier{job="ibtun",instance="unplugged",dev="ibt0"}', values: 1 0x69}
      - {series: 'ibtun_rail_up{job="ibtun",instance="unplugged",dev="ibt0",local="192.0.2.2",fabric="verbs"}', values: 1 0x69}

      - {series: 'ibtun_carrier{job="ibtun",instance="halved",dev="ibt0"}', values: 1x70}
      - {series: 'ibtun_rail_up{job="ibtun",instance="halved",dev="ibt0",local="192.0.2.3",fabric="verbs"}', values: 1 0x69}

      - {series: 'ibtun_peer_failed{job="ibtun",instance="lonely",dev="ibt0",peer="a"}', values: 0 1x69}
      - {series: 'ibtun_peer_failed{job="ibtun",instance="lonely",dev="ibt0",peer="b"}', values: 0 1x69}

      - {series: 'ibtun_table_entries{job="ibtun",instance="alone",dev="ibt0",table="peers"}', values: 1 0x69}

      - {series: 'ibtun_file_refused{job="ibtun",instance="mistyped",dev="ibt0"}', values: 0 1x69}

      - {series: 'ibtun_certificate_expiry_timestamp_seconds{job="ibtun",instance="old",dev="ibt0"}', values: 1200000x70}

    promql_expr_test:
      # A fault that has only just appeared raises no alert.
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 1m, exp_samples: []}

    alert_rule_test:
      - alertname: IbtunMetricsMissing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: ibtun, instance: gone}
            exp_annotations: {summary: "gone cannot be scraped, or has no link."}
          - exp_labels: {severity: warning, job: ibtun, instance: linkless}
            exp_annotations: {summary: "linkless cannot be scraped, or has no link."}
      - alertname: IbtunDaemonDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: ibtun, instance: killed, dev: ibt0}
            exp_annotations: {summary: "No daemon answers for ibt0 on killed."}
      - alertname: IbtunNoCarrier
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: ibtun, instance: unplugged, dev: ibt0}
            exp_annotations: {summary: "ibt0 on unplugged is down, or has no carrier."}
      - alertname: IbtunRailDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: ibtun, instance: halved, dev: ibt0, local: 192.0.2.3, fabric: verbs}
            exp_annotations: {summary: "ibt0 on halved cannot use verbs at 192.0.2.3."}
      - alertname: IbtunNoPeers
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: ibtun, instance: alone, dev: ibt0, table: peers}
            exp_annotations: {summary: "ibt0 on alone has found no other host."}
      - alertname: IbtunPeersFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: ibtun, instance: lonely, dev: ibt0}
            exp_annotations: {summary: "ibt0 on lonely cannot reach 2 of its peers."}
      - alertname: IbtunFileRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: ibtun, instance: mistyped, dev: ibt0}
            exp_annotations: {summary: "ibt0 on mistyped cannot use a changed file."}
      - alertname: IbtunCertificateExpiring
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, job: ibtun, instance: old, dev: ibt0}
            exp_annotations: {summary: "The certificate of ibt0 on old expires within two weeks."}
