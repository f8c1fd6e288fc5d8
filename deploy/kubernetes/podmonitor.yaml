apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: expertd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: expertd
  jobLabel: app.kubernetes.io/name # the alerts expect job="expertd"
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: { name: expertd-keys, key: EXPERTD_METRICS_KEY }
      relabelings: # a pod's address changes at each start, and its name does not
        - { action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance }
