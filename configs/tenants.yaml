# Teams that share a model, each with its own keys. Nobody gets in until you add one:
#   sluice key                          # put the hash in a tenant's `keys`
#   sluice apply configs/tenants.yaml
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: Disabled  # Sluice's gateways take the port; shared.yaml shares it between apps
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      auth: keys
      # An app that has had keys goes on requiring them. This one has a state folder of its own,
      # so that the other examples still need none.
      stateDir: ~/.local/state/sluice-tenants
      allowedMediaDomains: [images.example.com]
      models:
        - name: chat
          roles: [{engine: simulated}]
        - name: code
          roles: [{engine: simulated}]
      objectives:
        - {name: interactive, priority: 10, ttft: 1s}
        - {name: batch, priority: -10, ttl: none}
      tenants:
        - name: search
          weight: 2
          keys: []
          objectives: [interactive, batch]  # the first is its default
        - name: research
          keys: []
          objectives: [batch]
          models: [chat]
