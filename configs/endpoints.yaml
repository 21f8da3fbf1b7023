# Flow control in front of a server that is already running.
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: Disabled  # Sluice's gateways take the port; shared.yaml shares it between apps
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      models:
        - name: chat
          model: HuggingFaceTB/SmolLM2-135M-Instruct  # what that server calls it
          endpoints: ["http://127.0.0.1:9001"]
          # apiKey: {fromEnv: UPSTREAM_API_KEY}
