# Each replica tunes itself for its own node, so each keeps its own state.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: expertd
spec:
  replicas: 1
  serviceName: expertd-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: expertd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: expertd
    spec:
      # The Service would otherwise put EXPERTD_PORT=tcp://... among the settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120 # 5 for preStop, 30 for running requests, 60 to save conversations
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: expertd
          image: expertd
          envFrom:
            - configMapRef: { name: expertd }
            - secretRef: { name: expertd-keys }
          ports:
            - { name: http, containerPort: 8080 }
          resources:
            # Memory must hold the experts. expertd sizes its threads and its pinning by these limits.
            requests: { cpu: 8, memory: 32Gi, nvidia.com/gpu: 1 }
            limits: { cpu: 8, memory: 32Gi, nvidia.com/gpu: 1 }
          startupProbe: # two hours, for a first download
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            failureThreshold: 720
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # expertd restarts its own engine, so this asks only for the front end
            httpGet: { path: /health/live, port: http }
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            preStop: # until the Service has stopped sending requests here
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: models }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 100Gi } }
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 1Gi } }
