# Alert rules for Prometheus. List this file under `rule_files`, and name the scrape job "ibtun".
groups:
  - name: ibtun
    rules:
      - alert: IbtunMetricsMissing
        expr: up{job="ibtun"} unless on (job, instance) ibtun_daemon_up
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped, or has no link."

      # The delay is longer than the replacement of a pod or a restart by systemd's watchdog.
      - alert: IbtunDaemonDown
        expr: ibtun_daemon_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No daemon answers for {{ $labels.dev }} on {{ $labels.instance }}."

      - alert: IbtunNoCarrier
        expr: ibtun_carrier == 0 and ibtun_daemon_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.dev }} on {{ $labels.instance }} is down, or has no carrier."

      - alert: IbtunRailDown
        expr: ibtun_rail_up == 0 and ignoring (local, fabric) ibtun_carrier == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dev }} on {{ $labels.instance }} cannot use {{ $labels.fabric }} at {{ $labels.local }}."

      - alert: IbtunNoPeers
        expr: ibtun_table_entries{table="peers"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dev }} on {{ $labels.instance }} has found no other host."

      # There is one alert for each link, and not one for each pair of hosts.
      - alert: IbtunPeersFailed
        expr: sum without (peer) (ibtun_peer_failed) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dev }} on {{ $labels.instance }} cannot reach {{ $value }} of its peers."

      - alert: IbtunFileRefused
        expr: ibtun_file_refused == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dev }} on {{ $labels.instance }} cannot use a changed file."

      - alert: IbtunCertificateExpiring
        expr: ibtun_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.dev }} on {{ $labels.instance }} expires within two weeks."
