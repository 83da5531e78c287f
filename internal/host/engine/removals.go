package engine

import (
	"context"
	"fmt"

	containers "github.com/containerd/containerd/api/services/containers/v1"
	events "github.com/containerd/containerd/api/services/events/v1"
)

// podUIDLabel is what the kubelet gives each container of a pod, the first included.
const podUIDLabel = "io.kubernetes.pod.uid"

// WatchRemovals calls removed whenever the containerd at a socket has removed a container, in any namespace. It
// returns when ctx or the connection ends. containerd does not say from when on it listens, so a removal in the
// first moments can be missed.
func WatchRemovals(ctx context.Context, socket string, removed func()) error {
	conn, err := dial(socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	stream, err := events.NewEventsClient(conn).Subscribe(ctx, &events.SubscribeRequest{Filters: []string{`topic=="/containers/delete"`}})
	for err == nil {
		if _, err = stream.Recv(); err == nil {
			removed()
		}
	}
	return fmt.Errorf("follow containerd's events: %w", err)
}

// HasPod reports whether the container's namespace has any container of the Kubernetes pod with a UID.
func (c Container) HasPod(ctx context.Context, uid string) (bool, error) {
	conn, err := dial(c.Containerd)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	ctx, cancel := c.request(ctx)
	defer cancel()
	filter := fmt.Sprintf("labels.%q==%q", podUIDLabel, uid)
	reply, err := containers.NewContainersClient(conn).List(ctx, &containers.ListContainersRequest{Filters: []string{filter}})
	if err != nil {
		return false, fmt.Errorf("ask containerd about the pod %s: %w", uid, err)
	}
	return len(reply.GetContainers()) > 0, nil
}
