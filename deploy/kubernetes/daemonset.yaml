# One service on each node. First:
#   trunkline keygen cluster.key
#   kubectl create secret generic trunkline-key --from-file=cluster.key
# A pod uses the service by mounting the host's /run/trunkline at the same path. All pods of a job
# need one user id. Metrics name jobs only to a scraper whose bearer token is the output of
#   kubectl exec daemonset/trunkline -- trunkline config --metrics-token
apiVersion: v1
kind: ConfigMap
metadata:
  name: trunkline
data:
  trunkline.toml: |
    metrics_listen = "[::]:9470"
    memory_budget = "512 MiB"
    log_format = "json"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: trunkline
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: trunkline}
  template:
    metadata:
      labels: {app.kubernetes.io/name: trunkline}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9470"}
    spec:
      # The node's addresses and adapters are the service's, and it watches ranks by process id.
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      securityContext: {fsGroup: 7470}
      initContainers:
        - name: socket-folder
          image: trunkline:0.1.0
          command: [chown, "7470:7470", /run/trunkline]
          securityContext:
            runAsUser: 0
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/trunkline}
      containers:
        - name: trunkline
          image: trunkline:0.1.0
          ports:
            - {name: peers, containerPort: 7470}
            - {name: metrics, containerPort: 9470}
          resources:
            requests: {cpu: "1", memory: 768Mi}
            # For RDMA, see rdma.patch.yaml.
            limits: {memory: 768Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [trunkline, status]}
            periodSeconds: 30
            timeoutSeconds: 20
          volumeMounts:
            - {name: socket, mountPath: /run/trunkline}
            - {name: settings, mountPath: /etc/trunkline, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/trunkline, type: DirectoryOrCreate}
        - name: settings
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: trunkline}
              - secret: {name: trunkline-key}
