# Five models that take turns on the GPUs, and sleep in between. The engines are simulated, so with no
# GPU, have Ray count two:  RAY_OVERRIDE_RESOURCES='{"GPU": 2}' sluice serve configs/many-models.yaml
# For vLLM, replace `roles` with a `model` on each line.
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: Disabled  # Sluice's gateways take the port; shared.yaml shares it between apps
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      models:
        - &sleeper
          name: chat
          sleep: true
          autoscaling: {minReplicas: 0, maxReplicas: 2}
          roles:
            - {engine: simulated, resources: {gpus: 1}}
        - {<<: *sleeper, name: code}
        - {<<: *sleeper, name: legal}
        - {<<: *sleeper, name: support}
        - {<<: *sleeper, name: translate}
