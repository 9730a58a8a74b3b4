# Valkey, Jaeger and workers. Make the secret first; see docs/operations.md.
#
#   kubectl create secret generic stoker \
#     --from-literal=secret="$(openssl rand -hex 32)" --from-literal=queue-password="$(openssl rand -hex 16)"
#   kubectl apply -f ops/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker-queue
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: stoker-queue}
  template:
    metadata:
      labels: {app: stoker-queue}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: valkey/valkey:9.0
          # All that it holds can be made again, so it saves nothing and drops old entries when it is full.
          command: [valkey-server, --save, "", --maxmemory, 2gb, --maxmemory-policy, volatile-lru]
          args: [--requirepass, $(QUEUE_PASSWORD)]
          env:
            - name: QUEUE_PASSWORD
              valueFrom:
                secretKeyRef: {name: stoker, key: queue-password}
          ports:
            - {name: queue, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: queue}
          resources:
            requests: {cpu: 250m, memory: 3Gi}
            limits: {memory: 3Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 999
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
---
apiVersion: v1
kind: Service
metadata:
  name: stoker-queue
spec:
  selector: {app: stoker-queue}
  ports:
    - {name: queue, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker-jaeger
spec:
  selector:
    matchLabels: {app: stoker-jaeger}
  template:
    metadata:
      labels: {app: stoker-jaeger}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: jaeger
          image: jaegertracing/all-in-one:1.76.0
          env:
            - {name: COLLECTOR_OTLP_HTTP_HOST_PORT, value: ":4318"}
            - {name: MEMORY_MAX_TRACES, value: "50000"}
          ports:
            - {name: otlp-http, containerPort: 4318}
            - {name: page, containerPort: 16686}
          readinessProbe:
            httpGet: {path: /, port: page}
          resources:
            requests: {cpu: 100m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
---
apiVersion: v1
kind: Service
metadata:
  name: stoker-jaeger
spec:
  selector: {app: stoker-jaeger}
  ports:
    - {name: otlp-http, port: 4318}
    - {name: page, port: 16686}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: stoker-worker}
  template:
    metadata:
      labels: {app: stoker-worker}
    spec:
      automountServiceAccountToken: false
      # Longer than build_timeout, so that a worker can finish its job.
      terminationGracePeriodSeconds: 130
      containers:
        - name: worker
          # Built from ops/Dockerfile, at the same release as the trainers.
          image: stoker-worker:0.1.0
          env:
            - name: STOKER_SECRET
              valueFrom:
                secretKeyRef: {name: stoker, key: secret}
            - name: QUEUE_PASSWORD
              valueFrom:
                secretKeyRef: {name: stoker, key: queue-password}
            - {name: STOKER_QUEUE_URL, value: "redis://:$(QUEUE_PASSWORD)@stoker-queue:6379"}
            - {name: STOKER_BUILD_JOBS, value: "4"}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://stoker-jaeger:4318"}
            # Jaeger takes no metrics.
            - {name: OTEL_METRICS_EXPORTER, value: none}
          resources:
            requests: {cpu: "4", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: 1Gi}
