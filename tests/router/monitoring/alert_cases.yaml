# For `promtool test rules`. Each alert has series that must raise it, beside some that must not.
rule_files: [../../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="sluice", instance="down"}', values: 0+0x20}
      - {series: 'up{job="sluice", instance="restarted"}', values: 1+0x18 0 0}
      - {series: sluice_usage_ledger_failing, values: 0+0x9 1+0x10}
    alert_rule_test:
      - alertname: SluiceDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: sluice, instance: down}
            exp_annotations: {summary: Sluice at down does not answer.}
      - {alertname: SluiceLedgerFailing, eval_time: 9m, exp_alerts: []}
      - alertname: SluiceLedgerFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The usage ledger cannot be written, and a restart would lose what waits in memory.
  - interval: 1m
    input_series:
      - {series: 'sluice_ready_replicas{model="stuck"}', values: 0+0x20}
      - {series: 'sluice_queue_size{model="stuck"}', values: 3+0x20}
      - {series: 'sluice_ready_replicas{model="hopeless"}', values: 0+0x20}
      - {series: 'sluice_requests_total{model="hopeless", outcome="rejected-no-endpoints"}', values: 0+5x20}
      - {series: 'sluice_ready_replicas{model="resting"}', values: 0+0x20}
      - {series: 'sluice_queue_size{model="resting"}', values: 0+0x20}
      - {series: 'sluice_ready_replicas{model="busy"}', values: 1+0x20}
      - {series: 'sluice_queue_size{model="busy"}', values: 3+0x20}
    alert_rule_test:
      - alertname: SluiceNoReplica
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model: stuck}
            exp_annotations: {summary: Requests for stuck find no ready replica. See `sluice status`.}
          - exp_labels: {severity: critical, model: hopeless}
            exp_annotations: {summary: Requests for hopeless find no ready replica. See `sluice status`.}
  - interval: 1m
    input_series:
      - {series: 'sluice_requests_total{model="m", tenant="a", priority="0", outcome="completed"}', values: 0+90x20}
      - {series: 'sluice_requests_total{model="m", tenant="a", priority="0", outcome="rejected-ttl-expired"}', values: 0+10x20}
      - {series: 'sluice_requests_total{model="m", tenant="a", priority="0", outcome="engine-error"}', values: 0+5x20}
      - {series: 'sluice_requests_total{model="m", tenant="batch", priority="-1", outcome="rejected-saturated"}', values: 0+50x20}
      - {series: 'sluice_requests_total{model="m", tenant="limited", priority="0", outcome="rejected-rate-limit"}', values: 0+50x20}
      - {series: 'sluice_requests_total{model="sound", tenant="a", priority="0", outcome="completed"}', values: 0+999x20}
      - {series: 'sluice_requests_total{model="sound", tenant="a", priority="0", outcome="engine-error"}', values: 0+1x20}
    alert_rule_test:
      - alertname: SluiceRefusing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, tenant: a}
            exp_annotations: {summary: Over 5% of a's requests for m find no room.}
      - alertname: SluiceEngineErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: Over 1% of requests for m fail at the engine. See `sluice logs`.}
  - interval: 1m
    input_series:
      - {series: 'sluice_queue_wait_seconds_bucket{model="m", priority="0", le="10.0"}', values: 0+90x20}
      - {series: 'sluice_queue_wait_seconds_bucket{model="m", priority="0", le="30.0"}', values: 0+100x20}
      - {series: 'sluice_queue_wait_seconds_bucket{model="m", priority="0", le="+Inf"}', values: 0+100x20}
      - {series: 'sluice_queue_wait_seconds_bucket{model="m", priority="1", le="10.0"}', values: 0+99x20}
      - {series: 'sluice_queue_wait_seconds_bucket{model="m", priority="1", le="30.0"}', values: 0+100x20}
      - {series: 'sluice_queue_wait_seconds_bucket{model="m", priority="1", le="+Inf"}', values: 0+100x20}
      - {series: 'sluice_queue_wait_seconds_bucket{model="m", priority="-1", le="10.0"}', values: 0+0x20}
      - {series: 'sluice_queue_wait_seconds_bucket{model="m", priority="-1", le="30.0"}', values: 0+100x20}
      - {series: 'sluice_queue_wait_seconds_bucket{model="m", priority="-1", le="+Inf"}', values: 0+100x20}
      - {series: 'sluice_limit{tenant="a", limit="tokensPerMonth"}', values: 100+0x20}
      - {series: 'sluice_limit_used{tenant="a", limit="tokensPerMonth"}', values: 95+0x20}
      - {series: 'sluice_limit{tenant="a", limit="tokensPerDay"}', values: 100+0x20}
      - {series: 'sluice_limit_used{tenant="a", limit="tokensPerDay"}', values: 50+0x20}
      - {series: 'sluice_limit{tenant="a", limit="concurrency"}', values: 4+0x20}
      - {series: 'sluice_limit_used{tenant="a", limit="concurrency"}', values: 4+0x20}
    alert_rule_test:
      - alertname: SluiceLongWaits
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, priority: "0"}
            exp_annotations: {summary: Over 5% of band 0 of m waits more than 10 s.}
      - alertname: SluiceBudgetNearlySpent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a, limit: tokensPerMonth}
            exp_annotations: {summary: Tenant a has used over 90% of its tokensPerMonth.}
  - interval: 1m
    input_series:
      - {series: 'sluice_plugin_failures_total{model="m", plugin="often", method="pick"}', values: 1+1x20}
      - {series: 'sluice_plugin_failures_total{model="m", plugin="once", method="pick"}', values: _x15 1+0x5}
      - {series: 'sluice_plugin_failures_total{model="m", plugin="long-ago", method="pick"}', values: 1+0x20}
    alert_rule_test:
      - alertname: SluicePluginFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, plugin: often, method: pick}
            exp_annotations: {summary: often fails in pick for m. See `sluice status`.}
          - exp_labels: {severity: warning, model: m, plugin: once, method: pick}
            exp_annotations: {summary: once fails in pick for m. See `sluice status`.}
  - interval: 1m
    input_series:
      - {series: 'sluice_scheduler_plugins{model="broken", state="failed"}', values: 1+0x20}
      - {series: 'sluice_scheduler_plugins{model="blip", state="failed"}', values: 0+0x19 1}
      - {series: 'sluice_scheduler_plugins{model="without", state="failed"}', values: 0+0x20}
      - {series: 'sluice_scheduler_plugins{model="without", state="off"}', values: 1+0x20}
    alert_rule_test:
      - alertname: SluiceSchedulerPluginFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: broken, state: failed}
            exp_annotations: {summary: The scheduler plugin has failed in an engine of broken. See `sluice status`.}
