# Two models on the GPU nodes of cluster.yaml. Each scales up from no replica, and back to none.
# See docs/deploying.md. Only the head itself can reach this address, so use an SSH tunnel.
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: Disabled  # Sluice's gateways take the port; shared.yaml shares it between apps
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      device: gpu  # `auto` would look at the head, which has none
      stateDir: /mnt/sluice/state
      models:
        - name: chat
          model: Qwen/Qwen2.5-7B-Instruct
          autoscaling: {minReplicas: 0, maxReplicas: 4, scaleDownDelay: 5m}
          roles:
            - name: server
              engineArgs: {max-model-len: 8192}
              resources: {cpus: 4, acceleratorType: L4}
        - name: large
          model: Qwen/Qwen2.5-32B-Instruct
          autoscaling: {minReplicas: 0, maxReplicas: 4, scaleDownDelay: 5m}
          roles:
            - name: server
              engineArgs: {max-model-len: 16384, tensor-parallel-size: 2}
              resources: {cpus: 8, acceleratorType: L40S}
      objectives:
        - {name: interactive, priority: 10, ttft: 2s}
        - {name: batch, priority: -10, ttl: none}
