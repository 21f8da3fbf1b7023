kind: ModelServing
metadata: {name: chat}
spec:
  replicas: 2
  recoveryPolicy: ServingGroupRecreate
  rolloutStrategy: {rollingUpdateConfiguration: {maxUnavailable: 25%, partition: 0}}
  plugins:
    - name: demo-pod-tweaks
      config: {env: [{name: A, value: b}], annotations: {c: d}}
      scope: {roles: [p], target: Entry}
  template:
    restartGracePeriodSeconds: 60
    gangPolicy: {minRoleReplicas: {p: 1}}
    networkTopology: {groupPolicy: {highestTierName: rack, mode: soft}}
    roles:
      - name: p
        workerReplicas: 1
        entryTemplate:
          metadata: {labels: {stage: p}}
          spec:
            initContainers: [{args: [--source, "hf://org/model", --output-dir, /models]}]
            volumes: [{name: scripts, configMap: {name: files, items: [{key: run, path: run.sh}]}}]
            containers:
              - name: engine
                image: vllm-openai:latest
                command: [bash, /scripts/run.sh]
                volumeMounts: [{name: scripts, mountPath: /scripts}]
                envFrom: [{configMapRef: {name: settings}, prefix: MY_}]
                env:
                  - {name: SIZE, value: "2"}
                  - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: s, key: k}}}
                  - {name: LEN, valueFrom: {configMapKeyRef: {name: settings, key: LEN}}}
                resources: {limits: {nvidia.com/gpu: 1, cpu: 1500m}}
              - {name: sidecar, image: runtime}
        workerTemplate: {spec: {containers: [{image: vllm, args: [/models, --headless]}]}}
      - name: d
        replicas: 2
        entryTemplate:
          metadata: {labels: {stage: d}}
          spec:
            containers:
              - command: [sh, -c]
                args: ["exec vllm serve org/model --served-model-name base --lora-modules a=org/a"]
---
kind: ModelServing
metadata: {name: other}
spec:
  rolloutStrategy: {type: RoleRollingUpdate}
  template:
    roles:
      - name: server
        maxUnavailable: 1
        entryTemplate:
          spec:
            containers:
              - command: [python, -m, other.server]
                args: [--port, "8000", --rank, $(WORKER_INDEX), --api-key, the-secret]
---
kind: ConfigMap
metadata: {name: files}
data:
  run: |
    export LEVEL="${LEVEL:-info}"  # a comment
    if [ -n "$HF_TOKEN" ]; then echo 'has one' > /dev/null; fi
    python3 -m vllm.entrypoints.openai.api_server --model /models -tp $SIZE \
      --max-model-len=$LEN --no-enable-prefix-caching --compilation-config '{"level": 1}' 2>&1
---
kind: List
items:
  - {kind: ConfigMap, metadata: {name: settings}, data: {LEN: "2048"}}
  - kind: ModelServer
    metadata: {name: server}
    spec:
      model: base
      workloadSelector:
        matchLabels: {modelserving.volcano.sh/name: chat}
        pdGroup: {prefillLabels: {stage: p}, decodeLabels: {stage: d}}
  - kind: ModelRoute
    metadata: {name: route}
    spec:
      modelName: default
      loraAdapters: [a]
      rules: [{targetModels: [{modelServerName: server, weight: 70}]}]
  - kind: AutoscalingPolicy
    metadata: {name: scale}
    spec:
      tolerancePercent: 10
      metrics: [{name: "vllm:num_requests_waiting", targetValue: 800m}]
      behavior: {scaleDown: {stabilizationWindow: 1m}}
      disaggregatedTarget: {targetRef: {name: chat}, roles: {d: {minReplicas: 1, maxReplicas: 4}}}
  - kind: AutoscalingPolicyBinding
    metadata: {name: binding}
    spec:
      policyRef: {name: scale}
      homogeneousTarget: {target: {targetRef: {name: other}}, minReplicas: 0, maxReplicas: 2}
