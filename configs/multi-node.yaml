# One engine over two nodes of eight GPUs: an entry and a worker, in one rack.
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
          model: meta-llama/Llama-3.1-405B-Instruct
          networkTopology:
            rolePolicy: {highestTierName: rack, mode: soft}
          roles:
            - name: server
              workerReplicas: 1
              engineArgs: {tensor-parallel-size: 8, pipeline-parallel-size: 2}
              resources: {acceleratorType: H100}
              env: {HF_TOKEN: {fromEnv: HF_TOKEN}}
