# What `make demo` runs, on a free port and with a stateDir of its own. No model and no GPU.
http_options: {host: 127.0.0.1, port: 8000}
controller_options:
  runtime_env:
    env_vars: {RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"}  # or a busy machine fails to start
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
