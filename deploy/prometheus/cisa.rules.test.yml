# promtool test rules cisa.rules.test.yml
# Each case has a healthy twin, `b`, that must stay quiet.
rule_files: [cisa.rules.yml]
evaluation_interval: 1m

tests:
  - name: a high-severity incident
    interval: 1m
    input_series:
      - {series: 'cisa_incidents_open{instance="a", severity="high"}', values: 0 2 0}
      - {series: 'cisa_incidents_open{instance="b", severity="low"}', values: 30 30 30}
    alert_rule_test:
      - alertname: CisaHighSeverityIncident
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "Open high-severity incidents: 2"
              console: http://a/incidents?severity=high&status=open
      - {alertname: CisaHighSeverityIncident, eval_time: 2m}

  - name: load that lasts, not a burst
    interval: 1m
    input_series:
      - {series: 'cisa_degradation{instance="a"}', values: 3 0 3 2 0 3 3 0 3 2 3}
      - {series: 'cisa_degradation{instance="b"}', values: 0x7 4 0 0}
      - {series: 'cisa_verdict_lag_seconds_bucket{instance="a", le="5.0"}', values: 0+90x10}
      - {series: 'cisa_verdict_lag_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x10}
      - {series: 'cisa_verdict_lag_seconds_bucket{instance="b", le="1.0"}', values: 0+100x10}
      - {series: 'cisa_verdict_lag_seconds_bucket{instance="b", le="+Inf"}', values: 0+100x10}
    alert_rule_test:
      - alertname: CisaDegradedPrecision
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: Verdicts are coarser because of load}
      - alertname: CisaVerdictsLate
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: Over 1% of verdicts take more than 2 seconds}

  - name: a first loss, not thinning or a restart
    interval: 1m
    input_series:
      - {series: 'cisa_records_shed_total{input="a", stage="queue", reason="overload"}', values: 0x15}
      - {series: 'cisa_records_shed_total{input="a", stage="input", reason="kernel"}', values: _x3 70x12}
      - {series: 'cisa_records_shed_total{input="b", stage="queue", reason="overload"}', values: 9 9 0x13}
      - {series: 'cisa_records_shed_total{input="b", stage="flows", reason="sampled"}', values: 0+500x15}
    alert_rule_test:
      - alertname: CisaInputLoss
        eval_time: 5m
        exp_alerts:
          - exp_labels: {input: a, severity: warning}
            exp_annotations: {summary: a is losing records}
      - {alertname: CisaInputLoss, eval_time: 15m}

  - name: a silent input
    interval: 1m
    input_series:
      - {series: 'cisa_input_silence_seconds{input="a"}', values: 0+60x20}
      - {series: 'cisa_input_silence_seconds{input="b"}', values: 0+60x10 0+60x10}
    alert_rule_test:
      - alertname: CisaInputStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {input: a, severity: warning}
            exp_annotations: {summary: a has had no record for 15 minutes}

  - name: algorithms that are cut off, raise or stall
    interval: 1m
    input_series:
      - {series: 'cisa_algorithm_up{algorithm="off"}', values: 1 0 0}
      - {series: 'cisa_algorithm_failures_total{algorithm="off"}', values: 0 1 2}
      - {series: 'cisa_algorithm_failures_total{algorithm="raising"}', values: 0 0 1}
      - {series: 'cisa_algorithm_stalls_total{algorithm="slow"}', values: 0 1 1}
      - {series: 'cisa_algorithm_up{algorithm="b"}', values: 1 1 1}
      - {series: 'cisa_algorithm_failures_total{algorithm="b"}', values: 4 4 4}
    alert_rule_test:
      - alertname: CisaAlgorithmFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {algorithm: "off", severity: warning}
            exp_annotations: {summary: The off algorithm failed or stalled}
          - exp_labels: {algorithm: raising, severity: warning}
            exp_annotations: {summary: The raising algorithm failed or stalled}
          - exp_labels: {algorithm: slow, severity: warning}
            exp_annotations: {summary: The slow algorithm failed or stalled}

  - name: sinks, storage and the daemon itself
    interval: 1m
    input_series:
      - {series: 'cisa_alerts_pending{sink="a"}', values: 0 3x9}
      - {series: 'cisa_alerts_delivered_total{sink="a"}', values: 5x10}
      - {series: 'cisa_alerts_pending{sink="b"}', values: 3x10}
      - {series: 'cisa_alerts_delivered_total{sink="b"}', values: 0+50x10}
      - {series: 'cisa_storage_failures_total{store="checkpoint"}', values: 0+1x10}
      - {series: 'cisa_storage_failures_total{store="b"}', values: 2x10}
      - {series: 'up{job="cisa", instance="a"}', values: 1 0x9}
      - {series: 'up{job="cisa", instance="b"}', values: 1x9 0}
    alert_rule_test:
      - alertname: CisaSinkFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {sink: a, severity: critical}
            exp_annotations: {summary: Alerts are not reaching a}
      - alertname: CisaStorageFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {store: checkpoint, severity: critical}
            exp_annotations: {summary: Cannot write the checkpoint}
      - alertname: CisaDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: cisa, instance: a, severity: critical}
            exp_annotations: {summary: The daemon does not answer}

  - interval: 1m
    input_series:
      - {series: 'cisa_partitions_unassigned{instance="a"}', values: 0 8x9}
      - {series: 'cisa_partitions_unassigned{instance="b"}', values: 0x9 17}
      - {series: 'cisa_bus_connected{instance="a", member="console"}', values: 1 0x9}
      - {series: 'cisa_bus_connected{instance="a", member="worker"}', values: 1 0x9}
      - {series: 'cisa_bus_connected{instance="b", member="console"}', values: 1x10}
      - {series: 'cisa_bus_connected{instance="b", member="retired"}', values: 0x10}
    alert_rule_test:
      - alertname: CisaPartitionUnassigned
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "Partitions without a worker: 8"}
      - alertname: CisaBusDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: The bus is unreachable}
