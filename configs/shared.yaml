# For Sluice to share its port with other Serve apps, Serve runs a proxy in front of them all.
# The engines are simulated, so no GPU is needed.
http_options: {host: 127.0.0.1, port: 8000}
proxy_location: HeadOnly  # only there is HAProxy's folder made private

# HAProxy, Serve's faster proxy (Linux only). `sluice serve` supplies this block by itself; `serve run`
# and `serve deploy` need it here, and read it only when they start Serve's controller.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      # With splicing, HAProxy misses a waiting client's departure, and needs more open files.
      # Serve has no flag for that alone.
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n  no option splice-request\n  no option splice-response"
      RAY_SERVE_HAPROXY_MAXCONN: "0"  # as many connections as `ulimit -Hn` allows, not 4,096
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"  # or a reload would cut streams after 2 minutes
      RAY_SERVE_PORT_QUARANTINE_S: "300"  # or each restart would use up a port for that whole day
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"  # for HAProxy to reload; at 30, Ctrl-C is slow
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "20"  # or a busy machine fails to start
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"  # three failed checks replace a dead HAProxy
      RAY_worker_niceness: "0"  # at Ray's 15, any other busy process starves the relay
      # Any user who can reach HAProxy's files controls it, so they go in a folder of mode 0700.
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: serving.haproxy.make_private_folder
      RAY_SERVE_HAPROXY_SOCKET_PATH: /tmp/sluice-${USER}/admin
      RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH: /tmp/sluice-${USER}/stats
      RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH: /tmp/sluice-${USER}/log
      RAY_SERVE_HAPROXY_CONFIG_FILE_LOC: /tmp/sluice-${USER}/haproxy.cfg
      RAY_SERVE_HAPROXY_SERVER_STATE_FILE: /tmp/sluice-${USER}/server-state
      RAY_SERVE_HAPROXY_SERVER_STATE_BASE: /tmp/sluice-${USER}

applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      models:
        - {name: chat, roles: [{name: server, engine: simulated}]}
  # - {name: other, route_prefix: /other, import_path: your_module:app}
