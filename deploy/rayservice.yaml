# Sluice on Kubernetes, with KubeRay 1.7. docs/deploying.md has the steps.
# It suits KubeRay's and Kubernetes' schemas, and has never run on Kubernetes.
# Change the image (built from deploy/Dockerfile), the node selector and the storage class, and
# list a tenant with its key.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sluice-state
spec:
  accessModes: [ReadWriteOncePod]  # a block device: SQLite's write-ahead log is not safe over NFS
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sluice-models
spec:
  storageClassName: shared-files  # one of yours that many nodes can mount
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
# The API. Only the head serves it, and KubeRay sets ray.io/serve there once it does.
apiVersion: v1
kind: Service
metadata:
  name: sluice
spec:
  selector: {app.kubernetes.io/instance: sluice, ray.io/node-type: head, ray.io/serve: "true"}
  ports:
    - {name: serve, port: 8000, targetPort: serve}
---
# The ports of NIXL and torch have no key, and vLLM unpickles what some of them receive.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sluice
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: sluice}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: sluice}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sluice-head
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: sluice, ray.io/node-type: head}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]  # the API, which needs a key
    - ports: [{port: 8265}]  # Ray's dashboard, through which KubeRay deploys the app
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: sluice
spec:
  # By default KubeRay upgrades by starting a second cluster, whose head could not mount the state.
  upgradeStrategy: {type: None}

  # KubeRay's own Service, sluice-serve-svc, selects the GPU pods too, whatever is written here.
  # It sends them nothing because they have no port of this name.
  serveService:
    spec:
      ports:
        - {name: serve, port: 8000, targetPort: serve}

  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    proxy_location: HeadOnly
    # HAProxy; configs/shared.yaml says what each line is for.
    controller_options:
      runtime_env:
        env_vars:
          RAY_SERVE_ENABLE_HA_PROXY: "1"
          RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n  no option splice-request\n  no option splice-response"
          RAY_SERVE_HAPROXY_MAXCONN: "0"
          RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"
          RAY_SERVE_PORT_QUARANTINE_S: "300"
          RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"
          RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "20"
          RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
          RAY_worker_niceness: "0"
          RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: serving.haproxy.make_private_folder
          RAY_SERVE_HAPROXY_SOCKET_PATH: /tmp/sluice-${USER}/admin
          RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH: /tmp/sluice-${USER}/stats
          RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH: /tmp/sluice-${USER}/log
          RAY_SERVE_HAPROXY_CONFIG_FILE_LOC: /tmp/sluice-${USER}/haproxy.cfg
          RAY_SERVE_HAPROXY_SERVER_STATE_FILE: /tmp/sluice-${USER}/server-state
          RAY_SERVE_HAPROXY_SERVER_STATE_BASE: /tmp/sluice-${USER}
    applications:
      - name: sluice
        route_prefix: /
        import_path: serving.app:build
        args:
          device: gpu
          stateDir: /mnt/state
          # Every request gets 401 until a tenant has a key. `sluice key` makes one, and its hash.
          auth: keys
          # tenants:
          #   - {name: my-team, keys: [HASH]}
          models:
            - name: chat
              model: Qwen/Qwen2.5-7B-Instruct
              autoscaling: {minReplicas: 0, maxReplicas: 4, scaleDownDelay: 5m}
              roles:
                - name: server
                  engineArgs: {max-model-len: 8192}
                  resources: {cpus: 4, acceleratorType: L4}

  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}

    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        metadata:
          labels: {app.kubernetes.io/instance: sluice}
          annotations:  # the head has no stand-by, so a node autoscaler must not move it
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          securityContext: &user {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
          enableServiceLinks: false  # or a Service named vllm would set VLLM_PORT
          terminationGracePeriodSeconds: 90
          containers:
            - name: ray-head
              image: &image sluice:0.1.0
              env:
                # How long Ray lets requests go on after SIGTERM. Keep it above `shutdownTimeout`.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "60"}
                # Without these, Sluice makes its own tokens, and keeps them in `stateDir`.
                - name: SLUICE_ADMIN_TOKEN
                  valueFrom: {secretKeyRef: {name: sluice, key: admin-token, optional: true}}
                - name: SLUICE_METRICS_TOKEN
                  valueFrom: {secretKeyRef: {name: sluice, key: metrics-token, optional: true}}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              volumeMounts:
                - {name: state, mountPath: /mnt/state}
          volumes:
            - {name: state, persistentVolumeClaim: {claimName: sluice-state}}

    workerGroupSpecs:
      - groupName: l4
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        # Until the group has a pod, Ray's autoscaler knows only the labels written here.
        labels: {ray.io/accelerator-type: L4}
        template:
          metadata:
            labels: {app.kubernetes.io/instance: sluice}
          spec:
            securityContext: *user
            enableServiceLinks: false
            terminationGracePeriodSeconds: 660
            nodeSelector: {node.kubernetes.io/instance-type: g6.2xlarge}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env:
                  - {name: HF_HUB_CACHE, value: /mnt/models}
                  # The compile cache outlasts the pod. Give each kind of GPU its own.
                  - {name: VLLM_CACHE_ROOT, value: /mnt/models/.vllm/l4}
                  # After SIGTERM the pod stays until its engines have drained, for at most this
                  # long. Keep it above `drainTimeout`.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "630"}
                  - name: HF_TOKEN  # for a gated model
                    valueFrom: {secretKeyRef: {name: sluice, key: hf-token, optional: true}}
                resources:
                  limits: {cpu: "6", memory: 26Gi, nvidia.com/gpu: "1"}
                # KubeRay's own probe asks for a Serve proxy, which these pods do not have.
                readinessProbe:
                  httpGet: {path: /api/healthz, port: 52365}
                  timeoutSeconds: 5
                volumeMounts:
                  - {name: models, mountPath: /mnt/models}
            volumes:
              - {name: models, persistentVolumeClaim: {claimName: sluice-models}}
