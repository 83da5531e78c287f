# A coding agent that can reach its model and clone from GitHub, and nothing else.
apiVersion: batch/v1
kind: Job
metadata:
  name: agent
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations:
        io.agentbox.profile: claude # Also gives the node's secret "anthropic", if that lists this namespace.
        io.agentbox.egress.allow: "@github"
    spec:
      runtimeClassName: agentbox
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: agent
          image: my-dev-image
          workingDir: /work
          command: [sh, -ec, 'git clone "$REPOSITORY" . && claude -p "$TASK"']
          env:
            - {name: REPOSITORY, value: "https://github.com/acme/app"}
            - {name: TASK, value: Find out why the tests fail.}
          resources:
            limits: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: work, mountPath: /work}
      volumes:
        - {name: work, emptyDir: {}}
