apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - statefulset.yaml
  - services.yaml
  - podmonitor.yaml # needs the Prometheus Operator

images:
  - name: expertd
    newName: registry.example.com/expertd # where you pushed the image
    newTag: 0.1.0

configMapGenerator:
  - name: expertd
    literals:
      - EXPERTD_MODEL=ggml-org/gpt-oss-20b-GGUF
      - EXPERTD_LOG_JSON=true
