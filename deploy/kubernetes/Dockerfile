# From the top of the checkout, after `make build`:
#   docker build -f deploy/kubernetes/Dockerfile -t REGISTRY/agentbox-installer .
FROM busybox:1.37
COPY build /agentbox
COPY deploy/kubernetes/install-node.sh /install-node.sh
