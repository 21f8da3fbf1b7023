# Nearly every key, so that each gets mutated.
device: gpu
models:
  - name: chat
    model: org/model
    replicas: 2
    adapters: [{name: support, source: org/lora}]
    autoscaling:
      minReplicas: 0
      maxReplicas: 4
      scaleDownDelay: 5m
      scalingPolicy:
        pluginRef: target-metric
        parameters: {metrics: [{name: queued, targetValue: 4}], tolerancePercent: 10, lookBack: 30s}
    rolloutStrategy: {rollingUpdateConfiguration: {maxUnavailable: 25%, maxSurge: 1, partition: 0}}
    gangPolicy: {minRoleReplicas: {decode: 1}}
    networkTopology: {groupPolicy: {highestTierName: rack, mode: soft}}
    recoveryPolicy: ServingGroupRecreate
    restartGracePeriodSeconds: 5
    startupTimeout: 30m
    plugins:
      - {name: replica-tweaks, config: {env: {A: b}, labels: {c: d}}, scope: {roles: [decode], target: Entry}}
    roles:
      - name: prefill
        workerReplicas: 1
        engineArgs: {tensor-parallel-size: 2, max-num-seqs: 8, compilation-config: {level: 1}}
        resources: {gpus: 1, cpus: 2, acceleratorType: H100, nodeLabels: {zone: a}}
        env: {HF_TOKEN: {fromEnv: HF_TOKEN}, LEVEL: 1}
        runtimeEnv: {env_vars: {A: b}}
        worker: {resources: {cpus: 1}, env: {B: c}}
      - {name: decode, replicas: 2, autoscaling: {minReplicas: 1, maxReplicas: 3}}
    objectives: [{name: batch, priority: -5}]
    tokenWeights: {input: 1, output: 4}
  - name: small
    rolloutStrategy: {type: RoleRollingUpdate}
    roles:
      - {name: one, engine: simulated, engineArgs: {speed: 2, max-model-len: 512}, maxSurge: 50%}
      - {name: two, command: [never-run, --port, "{port}"]}
    flowControl:
      saturationController:
        pluginRef: static-threshold
        parameters: {queueDepthThreshold: 5, kvCacheUtilThreshold: 0.8, metricsStalenessThreshold: 200ms}
  - name: existing
    endpoints: ["http://127.0.0.1:9"]
    apiKey: written-out
    stallTimeout: 1m
    flowControl: {saturationController: {pluginRef: concurrency-limit, parameters: {maxConcurrency: 4}}}
aliases: [{name: default, targets: [{model: existing, weight: 90}, {model: support, weight: 10}]}]
flowControl:
  saturationController: {pluginRef: token-budget, parameters: {targetTimeBetweenTokens: 50ms}}
  fairnessPolicy: {pluginRef: virtual-token-count, parameters: {costPerInputToken: 1, costPerOutputToken: 2}}
  orderingPolicy: {pluginRef: fcfs}
  replicaPicker: {pluginRef: least-work}
  maxRequests: 10k
  maxBytes: 1Gi
  maxRequestsPerFlow: 100
  defaultRequestTTL: 60s
  maxPause: 10m
  unlistedBands: floor
  priorityBands:
    - {priority: 10, fairnessPolicy: {pluginRef: round-robin}, maxRequests: 500}
    - {priority: -10, ceiling: 0.8, minShare: 0.1}
objectives:
  - {name: interactive, priority: 10, ttft: 1s, onMiss: shed}
  - {name: batch, priority: -10, ttl: none}
tenants:
  - name: default
    weight: 2
    objectives: [interactive, batch]
    models: [existing, default]
    limits:
      concurrency: 64
      requestsPerMinute: 600k
      tokensPerMinute: 1M
      tokensPerMonth: 2G
      objectives: [{name: batch, tokensPerDay: 1M}]
allowedMediaDomains: [media.example]
isolatePrefixCaches: true
maxBodyBytes: 64Mi
monitoring: {eppMetrics: llm_d_epp, requestLog: false}
usage: {keepDays: 31, maxRows: 2M}
