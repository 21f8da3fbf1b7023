kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
  - {type: queue-scorer}
  - {type: edf-ordering-policy}
  - name: fair
    type: weighted-fair-share-fairness-policy
    parameters: {defaultFlowWeight: 2, flowWeights: {search: 4}, costPerOutputToken: 3}
  - {name: slots, type: concurrency-detector, parameters: {maxConcurrency: 32, headroom: 0.1}}
  - {name: use, type: utilization-detector, parameters: {kvCacheUtilThreshold: 0.9, metricsStalenessThreshold: 1s}}
  - {name: both, type: max-saturation-detector, parameters: {detectors: [slots, use]}}
  - {name: hold, type: priority-holdback-policy, parameters: {domain: value, minCeiling: 0.5, maxCeiling: 1}}
schedulingProfiles: [{name: default, plugins: [{pluginRef: queue-scorer}]}]
flowControl:
  saturationDetector: {pluginRef: both}
  usageLimitPolicyPluginRef: hold
  maxBytes: 10Gi
  maxRequests: 1k
  defaultRequestTTL: 30s
  defaultPriorityBand: {maxRequests: 100, fairnessPolicyRef: fair}
  priorityBands:
    - {priority: 10, maxBytes: 1G, orderingPolicyRef: edf-ordering-policy}
    - {priority: -1, maxRequests: 50}
---
kind: InferencePool
metadata: {name: pool, namespace: llm, labels: {tier: gold}}
spec: {selector: {app: vllm}}
---
kind: InferenceObjective
metadata: {name: interactive, namespace: llm}
spec: {priority: 10, poolRef: {name: pool}}
---
kind: InferenceObjective
metadata: {name: batch}
spec:
  priority: -1
  poolSelector: {matchExpressions: [{key: tier, operator: In, values: [gold]}]}
---
kind: InferenceModelRewrite
metadata: {name: canary, creationTimestamp: "2025-01-01T00:00:00Z"}
spec:
  poolRef: {name: pool}
  rules:
    - matches: [{model: {type: Exact, value: default}}]
      targets: [{modelRewrite: base, weight: 90}, {modelRewrite: next, weight: 10}]
---
kind: InferenceModel
metadata: {name: old}
spec: {modelName: old, criticality: Sheddable, poolRef: {name: pool}, targetModels: [{name: base}]}
