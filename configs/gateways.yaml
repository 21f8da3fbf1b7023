# Two gateways carry the requests, and one Router decides which goes next.
# The engines are simulated, so no GPU is needed.
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: Disabled  # Sluice's gateways take the port; shared.yaml shares it between apps
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      gateways: 2  # each can use a core of the head node
      models:
        - name: chat
          replicas: 2
          roles:
            - {name: server, engine: simulated}
