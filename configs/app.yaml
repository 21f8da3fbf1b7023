# One real model. This file works with a GPU or without one, as `device` defaults to `auto`.
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: Disabled  # Sluice's gateways take the port; shared.yaml shares it between apps
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      models:
        - name: chat
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          roles:
            - name: server
              engineArgs: {max-model-len: 2048}
      objectives:
        - {name: interactive, priority: 10, ttft: 1s}
        - {name: batch, priority: -10, ttl: none}
