# Installs agentbox on each node that has the label agentbox=enabled.
apiVersion: v1
kind: ConfigMap
metadata:
  name: agentbox
  namespace: kube-system
data:
  # Becomes each node's /etc/agentbox/config.toml. After a change: kubectl -n kube-system rollout restart ds/agentbox
  config.toml: |
    [limits]
    mount_sources = []   # no hostPath volumes
    max_memory = "64Gi"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agentbox
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: agentbox
  template:
    metadata:
      labels:
        app.kubernetes.io/name: agentbox
    spec:
      nodeSelector:
        agentbox: enabled
      tolerations: [{operator: Exists}]
      automountServiceAccountToken: false
      hostPID: true
      initContainers:
        - name: install
          image: agentbox-installer:dev # Built from the Dockerfile here.
          command: [sh, /install-node.sh]
          securityContext:
            privileged: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: opt, mountPath: /node/opt}
            - {name: etc, mountPath: /node/etc/agentbox}
            - {name: config, mountPath: /config}
      containers:
        - name: installed
          image: agentbox-installer:dev
          command: [sh, -c, 'trap exit TERM; sleep 2147483647 & wait']
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
      volumes:
        - {name: opt, hostPath: {path: /opt, type: DirectoryOrCreate}}
        - {name: etc, hostPath: {path: /etc/agentbox, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: agentbox}}
