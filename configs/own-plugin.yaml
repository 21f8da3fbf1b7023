# A launch plugin of one's own, after a built-in one. Its module must be importable on the head node.
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: Disabled  # Sluice's gateways take the port; shared.yaml shares it between apps
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      models:
        - name: chat
          roles:
            - {name: server, engine: simulated}
          plugins:
            - {name: replica-labels}
            - name: "examples.tracing_plugin:TraceName"
              config: {team: search}
              scope: {roles: [server], target: Entry}
