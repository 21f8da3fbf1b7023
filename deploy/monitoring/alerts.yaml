# Prometheus rules. Sheddable bands (priority below 0) are meant to wait, so they are left out.
groups:
  - name: sluice
    rules:
      - alert: SluiceDown
        expr: up{job="sluice"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Sluice at {{ $labels.instance }} does not answer.
      - alert: SluiceNoReplica
        # Fires only while requests arrive, so that a model may rest at zero replicas.
        # Set `for` above your longest cold start.
        expr: >-
          sum by (model) (sluice_ready_replicas) == 0 and (
            sum by (model) (sluice_queue_size) > 0
            or sum by (model) (rate(sluice_requests_total{outcome="rejected-no-endpoints"}[5m])) > 0
          )
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests for {{ $labels.model }} find no ready replica. See `sluice status`.
      - alert: SluiceRefusing
        expr: >-
          sum by (model, tenant) (rate(sluice_requests_total{priority!~"-.*", outcome=~"rejected-(saturated|ttl-expired|deadline)"}[5m]))
          / sum by (model, tenant) (rate(sluice_requests_total{priority!~"-.*"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of {{ $labels.tenant }}'s requests for {{ $labels.model }} find no room.
      - alert: SluiceEngineErrors
        expr: >-
          sum by (model) (rate(sluice_requests_total{outcome="engine-error"}[5m]))
          / sum by (model) (rate(sluice_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests for {{ $labels.model }} fail at the engine. See `sluice logs`.
      - alert: SluiceLongWaits
        expr: >-
          histogram_quantile(0.95, sum by (model, priority, le) (rate(sluice_queue_wait_seconds_bucket{priority!~"-.*"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of band {{ $labels.priority }} of {{ $labels.model }} waits more than 10 s.
      - alert: SluiceBudgetNearlySpent
        expr: sluice_limit_used{limit=~"(tokens|cost)Per(Day|Month)"} / sluice_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tenant {{ $labels.tenant }} has used over 90% of its {{ $labels.limit }}.
      - alert: SluiceLedgerFailing
        expr: sluice_usage_ledger_failing == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The usage ledger cannot be written, and a restart would lose what waits in memory.
      - alert: SluiceSchedulerPluginFailed
        expr: sluice_scheduler_plugins{state="failed"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The scheduler plugin has failed in an engine of {{ $labels.model }}. See `sluice status`.
      - alert: SluicePluginFailing
        # A series begins at its first failure, which `increase` cannot see.
        expr: >-
          increase(sluice_plugin_failures_total[10m]) > 0
          or (sluice_plugin_failures_total unless sluice_plugin_failures_total offset 10m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.plugin }} fails in {{ $labels.method }} for {{ $labels.model }}. See `sluice status`."
