# An ordering policy of one's own, on the engines of simulated.yaml. Run it from the checkout's root.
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
      flowControl:
        orderingPolicy:
          pluginRef: examples.shortest_first:ShortestFirst
          parameters: {patience: 10}
