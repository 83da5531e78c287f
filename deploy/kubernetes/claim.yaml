# Takes a sandbox from the pool of warm-pool.yaml. Deleting the claim deletes the sandbox.
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxClaim
metadata:
  name: task
spec:
  warmPoolRef: {name: agent}
  lifecycle:
    shutdownPolicy: Delete
    # shutdownTime: "2030-01-31T18:00:00Z"
