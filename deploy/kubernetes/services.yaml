apiVersion: v1
kind: Service
metadata:
  name: expertd
spec:
  selector:
    app.kubernetes.io/name: expertd
  sessionAffinity: ClientIP # a conversation's prefix is on the replica that last served it
  ports:
    - { name: http, port: 8080, targetPort: http }
---
# Names each replica, as expertd-0.expertd-replicas, for the admin routes.
apiVersion: v1
kind: Service
metadata:
  name: expertd-replicas
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: expertd
  ports:
    - { name: http, port: 8080, targetPort: http }
