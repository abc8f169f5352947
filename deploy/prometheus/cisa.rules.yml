groups:
  - name: cisa
    rules:
      - alert: CisaHighSeverityIncident
        expr: cisa_incidents_open{severity="high"} > 0
        labels: {severity: critical}
        annotations:
          summary: "Open high-severity incidents: {{ $value }}"
          console: "http://{{ $labels.instance }}/incidents?severity=high&status=open"

      # An average, because the degradation level goes up and down under a load that lasts.
      - alert: CisaDegradedPrecision
        expr: avg_over_time(cisa_degradation[5m]) >= 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Verdicts are coarser because of load

      - alert: CisaVerdictsLate
        expr: histogram_quantile(0.99, rate(cisa_verdict_lag_seconds_bucket[5m])) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of verdicts take more than 2 seconds

      # Summed first: a reason's series begins with its first loss, which increase() alone would miss.
      - alert: CisaInputLoss
        expr: >
          increase(sum without (stage, reason) (cisa_records_shed_total{reason!~"established|sampled"})[5m:15s]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.input }} is losing records"

      - alert: CisaInputStalled
        expr: cisa_input_silence_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.input }} has had no record for 15 minutes"

      - alert: CisaAlgorithmFailing
        expr: >
          cisa_algorithm_up == 0
          or increase(cisa_algorithm_failures_total[10m]) > 0
          or increase(cisa_algorithm_stalls_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.algorithm }} algorithm failed or stalled"

      - alert: CisaSinkFailing
        expr: >
          (min_over_time(cisa_alerts_pending[5m]) > 0 and increase(cisa_alerts_delivered_total[5m]) == 0)
          or increase(cisa_alerts_lost_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Alerts are not reaching {{ $labels.sink }}"

      - alert: CisaStorageFailing
        expr: increase(cisa_storage_failures_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Cannot write the {{ $labels.store }}"

      - alert: CisaPartitionUnassigned
        expr: cisa_partitions_unassigned > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Partitions without a worker: {{ $value }}"

      # A process that has lost the bus reports every member, itself included, as disconnected.
      - alert: CisaBusDown
        expr: max without (member) (cisa_bus_connected) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The bus is unreachable

      - alert: CisaDown
        expr: up{job="cisa"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer
