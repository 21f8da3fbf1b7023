# What `make demo` runs, on a free port and with a stateDir of its own. No model and no GPU.
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: Disabled  # Sluice's gateways take the port; shared.yaml shares it between apps
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      models:
        - name: chat
          autoscaling: {minReplicas: 1, maxReplicas: 2}
          roles:
            # Small and slow, so that a laptop can flood it.
            - {name: server, engine: simulated, engineArgs: {max-num-seqs: 8, speed: 0.06}}
      flowControl: {maxRequestsPerFlow: 30}
      objectives:
        - {name: interactive, priority: 10, ttft: 2s}
      tenants:
        - {name: crawler}
        - {name: reasoner}
        - {name: reports, weight: 2}
        - {name: support}
