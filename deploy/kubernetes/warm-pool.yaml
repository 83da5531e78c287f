# Sandboxes that are started and set up before anyone asks for one. It needs the controller of
# sigs.k8s.io/agent-sandbox, with its extensions. docs/kubernetes.md explains each choice.
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxTemplate
metadata:
  name: agent
spec:
  # The annotations are the network's policy. The controller's own would also replace the cluster's DNS.
  networkPolicyManagement: Unmanaged
  podTemplate:
    metadata:
      # No ttl or idle: they would run while the pod waits. A claim's shutdownTime ends it.
      annotations:
        io.agentbox.egress.allow: "@github"
        io.agentbox.setup.allow: "@npm"
        io.agentbox.ingress: none
    spec:
      runtimeClassName: agentbox
      initContainers:
        # The pod is not ready until this has sealed it, so no claim gets setup's rules.
        - name: setup
          image: my-dev-image
          workingDir: /work
          command: [sh, -ec, 'npm install typescript && /.agentbox/seal']
          resources:
            limits: {cpu: "1", memory: 1Gi}
            requests: {cpu: 100m}
          volumeMounts:
            - {name: work, mountPath: /work}
      containers:
        - name: agent
          image: my-dev-image
          workingDir: /work
          command: [sh, -c, 'trap exit TERM; sleep infinity & wait']
          env:
            # Change this with the annotations. The pool replaces its pods only when their spec changes.
            - {name: POLICY_REVISION, value: "1"}
          resources:
            limits: {cpu: "1", memory: 1Gi}
            requests: {cpu: 100m}
          volumeMounts:
            - {name: work, mountPath: /work}
      volumes:
        - {name: work, emptyDir: {}}
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxWarmPool
metadata:
  name: agent
spec:
  replicas: 2
  sandboxTemplateRef: {name: agent}
  updateStrategy: {type: Recreate}
