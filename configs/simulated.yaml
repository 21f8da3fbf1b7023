# No model and no GPU: two simulated engines, paced like Llama-3.1-8B on an H100.
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: Disabled  # Sluice's gateways take the port; shared.yaml shares it between apps
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      models:
        - name: chat
          replicas: 2
          roles:
            - {name: server, engine: simulated, engineArgs: {max-num-seqs: 32}}
      objectives:
        - {name: interactive, priority: 10, ttft: 1s}
        - {name: batch, priority: -10, ttl: none}
      tenants:
        - {name: search, weight: 2}
