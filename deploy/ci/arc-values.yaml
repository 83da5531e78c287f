# Untested: Actions Runner Controller has not been run with agentbox. RuntimeClasses like this one's have.
# Values for its gha-runner-scale-set chart, on nodes that have had `agentbox install --profile ci`.
githubConfigUrl: https://github.com/acme
githubConfigSecret: runner-credentials
template:
  spec:
    runtimeClassName: agentbox-ci # A copy of ../kubernetes/runtimeclass.yaml with this name and handler.
    containers:
      - name: runner
        image: ghcr.io/actions/actions-runner:latest
        command: [/home/runner/run.sh]
        resources:
          limits: {cpu: "2", memory: 2Gi}
