# expertd, Prometheus and Grafana, on this machine's loopback address. See docs/operations.md.
name: expertd

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  expertd:
    <<: *service
    build:
      context: ..
      target: cuda
    command: ${EXPERTD_ARGS:-demo}
    environment:
      - EXPERTD_METRICS_KEY=${EXPERTD_METRICS_KEY:?choose a key for Prometheus to scrape with}
      # Passed on where they are set. With no API key, expertd makes one in /state/api.key.
      - EXPERTD_API_KEY
      - EXPERTD_NO_API_KEY
      - EXPERTD_ADMIN_KEY
      - HF_TOKEN
    ports: ["127.0.0.1:8080:8080"]
    volumes:
      - ${MODELS:-models}:/models
      - state:/state
    read_only: true
    tmpfs: [/tmp]
    init: true
    ulimits:
      memlock: -1 # the experts in RAM are pinned
      nofile: 65536 # each connection is an open file
    stop_grace_period: 120s # running requests get 30, and saving conversations 60 more
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    secrets: [expertd_metrics_key]

  grafana:
    <<: *service
    image: grafana/grafana:11.6.3
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the Grafana user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/expert-cache.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

secrets:
  expertd_metrics_key:
    environment: EXPERTD_METRICS_KEY

volumes:
  models:
  state:
  prometheus:
  grafana:
