package engine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	containers "github.com/containerd/containerd/api/services/containers/v1"
	"google.golang.org/grpc"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// podExtension is where containerd's CRI keeps all that the kubelet said of a pod.
const podExtension = "io.cri-containerd.sandbox.metadata"

// dockerFile matches the files that Docker mounts from a container's directory.
var dockerFile = lazyregexp.New(`^(/.*containers)/[0-9a-f]{64}/(?:hostname|hosts|resolv\.conf)$`)

// Metadata is what the user told an engine about a container, and the engine need not tell its runtime.
type Metadata struct {
	Labels map[string]string
	// Annotations are all of a pod's. They are nil for any other container.
	Annotations map[string]string
}

// Metadata returns the container's. mounts are the sources of its bind mounts.
func (c Container) Metadata(ctx context.Context, mounts []string) (m Metadata, err error) {
	if c.Docker {
		return dockerMetadata(c.ID, mounts)
	}
	err = c.ask(ctx, c.ID, func(_ context.Context, _ *grpc.ClientConn, record *containers.Container) error {
		pod := record.GetExtensions()[podExtension]
		if pod == nil {
			m.Labels = record.GetLabels()
			return nil
		}
		var stored struct{ Metadata struct{ Config Metadata } }
		err := json.Unmarshal(pod.GetValue(), &stored)
		m = stored.Metadata.Config
		return err
	})
	return m, err
}

// DockerDir returns the directory that Docker keeps for as long as it has the container, or "" if that is not known.
// mounts are the sources of its bind mounts.
func (c Container) DockerDir(mounts []string) string {
	for _, source := range mounts {
		if match := dockerFile.FindStringSubmatch(source); c.Docker && match != nil {
			dir := filepath.Join(match[1], c.ID)
			if _, err := os.Stat(filepath.Join(dir, "config.v2.json")); err == nil {
				return dir
			}
		}
	}
	return ""
}

// dockerMetadata reads Docker's own record, since Docker tells containerd neither its labels nor the address
// of its API. It finds nothing if the container has none of Docker's files mounted.
func dockerMetadata(id string, mounts []string) (Metadata, error) {
	for _, source := range mounts {
		match := dockerFile.FindStringSubmatch(source)
		if match == nil {
			continue
		}
		data, err := os.ReadFile(filepath.Join(match[1], id, "config.v2.json"))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		var stored struct {
			Config struct{ Labels map[string]string }
		}
		if err == nil {
			err = json.Unmarshal(data, &stored)
		}
		if err != nil {
			return Metadata{}, fmt.Errorf("read the labels of the container %s: %w", id, err)
		}
		return Metadata{Labels: stored.Config.Labels}, nil
	}
	return Metadata{}, nil
}
