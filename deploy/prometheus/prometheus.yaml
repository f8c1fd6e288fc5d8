global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: expertd # the alerts know it by this name
    authorization:
      credentials_file: /run/secrets/expertd_metrics_key # holds expertd's --metrics-key
    static_configs:
      - targets: ["expertd:8080"]
