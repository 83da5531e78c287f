// Package engine asks containerd and Docker about containers.
package engine

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	containers "github.com/containerd/containerd/api/services/containers/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	namespaceHeader = "containerd-namespace"
	dockerLabel     = "com.docker/engine.bundle.path"
	requestTimeout  = 30 * time.Second
)

// ManagedKey is the label and the annotation of the containers that agentbox itself makes, as an engine would.
const ManagedKey = "agentbox.manager"

// Container identifies a container over all of its starts, and tells it from any other that has had
// or will have its id.
type Container struct {
	// Containerd is the path of containerd's socket.
	Containerd string `json:"containerd"`
	Namespace  string `json:"namespace"`
	ID         string `json:"id"`
	// Created is in nanoseconds since 1970. It is zero for Docker, which makes containerd's record
	// anew for each start, but never uses an id twice.
	Created int64 `json:"created,omitempty"`
	Docker  bool  `json:"docker,omitempty"`
}

// Identify asks containerd, at the socket address, which container has an id now, and under which
// name it has asked for agentbox.
func Identify(ctx context.Context, address, namespace, id string) (Container, Runtime, error) {
	c := Container{Containerd: strings.TrimPrefix(address, "unix://"), Namespace: namespace, ID: id}
	var runtime Runtime
	err := c.ask(ctx, id, func(_ context.Context, _ *grpc.ClientConn, record *containers.Container) error {
		_, c.Docker = record.GetLabels()[dockerLabel]
		if !c.Docker {
			c.Created = record.GetCreatedAt().AsTime().UnixNano()
		}
		runtime, _ = ParseRuntime(record.GetRuntime().GetName())
		return nil
	})
	return c, runtime, err
}

func dial(socket string) (*grpc.ClientConn, error) {
	conn, err := grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, fmt.Errorf("connect to containerd: %w", err)
	}
	return conn, nil
}

// request returns the context for one request in the container's namespace.
func (c Container) request(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(metadata.NewOutgoingContext(ctx, metadata.Pairs(namespaceHeader, c.Namespace)), requestTimeout)
}

// ask gets containerd's record of a container in the same namespace.
func (c Container) ask(ctx context.Context, id string, use func(context.Context, *grpc.ClientConn, *containers.Container) error) error {
	conn, err := dial(c.Containerd)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := c.request(ctx)
	defer cancel()
	reply, err := containers.NewContainersClient(conn).Get(ctx, &containers.GetContainerRequest{ID: id})
	if err == nil {
		err = use(ctx, conn, reply.GetContainer())
	}
	if err != nil {
		return fmt.Errorf("ask containerd about the container %s: %w", id, err)
	}
	return nil
}

// Key names the container's files. It is the id, a dot and 16 hexadecimal digits.
func (c Container) Key() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s/%s/%d", c.Namespace, c.ID, c.Created))
	return fmt.Sprintf("%s.%x", c.ID, sum[:8])
}

// Exists reports whether the container could still be started. It fails if its engine cannot say.
func (c Container) Exists(ctx context.Context) (bool, error) {
	if c.Docker {
		names, err := DockerNames(ctx)
		_, ok := names[c.ID]
		return ok, err
	}
	now, _, err := Identify(ctx, c.Containerd, c.Namespace, c.ID)
	if status.Code(err) == codes.NotFound {
		return false, nil
	}
	return now == c, err
}
