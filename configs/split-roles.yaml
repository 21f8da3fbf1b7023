# Prefill and decode on separate GPUs. vLLM's NIXL connector needs the `nixl` package on each node.
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: Disabled  # Sluice's gateways take the port; shared.yaml shares it between apps
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      device: gpu
      models:
        - name: chat
          model: Qwen/Qwen2.5-7B-Instruct
          gangPolicy: {minRoleReplicas: {prefill: 1, decode: 1}}
          roles:
            - {name: prefill, replicas: 1}
            - {name: decode, replicas: 2}
