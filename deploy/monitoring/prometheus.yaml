global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: sluice
    # Copy this file here from ~/.local/state/sluice/sluice/. For an app with no keys, drop the line.
    authorization: {credentials_file: metrics-token}
    # One address, since every gateway gives the whole app's figures.
    static_configs:
      - targets: ["127.0.0.1:8000"]
