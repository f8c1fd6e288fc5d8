apiVersion: 1
providers:
  - name: expertd
    type: file
    folder: expertd
    options:
      path: /etc/grafana/dashboards
