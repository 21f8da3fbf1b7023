global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: sluice
    # One address, since every gateway gives the whole app's figures.
    static_configs:
      - targets: ["127.0.0.1:8000"]
