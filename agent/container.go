package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

type container struct {
	id uint32
	// name is what crun and the cgroup tree call the container.
	name string
	// dir holds its OCI bundle and its copies of host files.
	dir    string
	cgroup *cgroup
	// shared lists the places in the share that it uses.
	shared []string
	// sockets stand for the host's.
	sockets []net.Listener
	// commands are those that programs on the host have started.
	commands commands
}

func (a *agent) container(id uint32) (*container, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if c := a.containers[id]; c != nil {
		return c, nil
	}
	return nil, fmt.Errorf("container %d: %w", id, errdefs.ErrNotFound)
}

// CreateContainer leaves what it has made so far to DeleteContainer if it fails.
func (a *agent) CreateContainer(_ context.Context, r *api.CreateContainerRequest) (*empty, error) {
	var spec specs.Spec
	if err := json.Unmarshal(r.Spec, &spec); err != nil {
		return nil, err
	}
	name := fmt.Sprintf("container-%d", r.Container)
	c := &container{id: r.Container, name: name, dir: filepath.Join(containersDir, name), shared: []string{spec.Root.Path}}
	for _, m := range spec.Mounts {
		if inShare, ok := strings.CutPrefix(m.Source, api.ShareDir+"/"); ok {
			top, _, _ := strings.Cut(inShare, "/")
			c.shared = append(c.shared, filepath.Join(api.ShareDir, top))
		}
	}
	// A directory of the share becomes a file system of its own when it is first entered. Were crun the
	// first, the agent would later get another, in which the container has no watchers.
	for _, path := range c.shared {
		_, _ = os.Stat(path + "/.") // It may be a file.
	}
	var err error
	if c.cgroup, err = newCgroup(c, a.events); err != nil {
		return nil, err
	}
	a.mu.Lock()
	a.containers[c.id] = c
	a.mu.Unlock()

	if err := a.writeBundle(c, &spec, r); err != nil {
		return nil, err
	}
	parents := missingParents(&spec, r.Scratch)
	p, err := a.launch(c, c.id, spec.Process.Terminal, r.Stdio, "create", "--bundle="+c.dir)
	if err != nil {
		return nil, err
	}
	if err := c.shortenState(spec); err != nil {
		return nil, err
	}
	return &empty{}, chownParents(fmt.Sprintf("/proc/%d/root", p.pid), parents, userOf(&spec))
}

func (a *agent) StartContainer(_ context.Context, r *api.ContainerRef) (*empty, error) {
	c, err := a.container(r.Container)
	if err != nil {
		return nil, err
	}
	return &empty{}, c.release()
}

func (a *agent) FreezeContainer(_ context.Context, r *api.FreezeContainerRequest) (*empty, error) {
	c, err := a.container(r.Container)
	if err != nil {
		return nil, err
	}
	command := "resume"
	if r.Frozen {
		command = "pause"
	}
	return &empty{}, a.crun([3]*os.File{}, command, c.name)
}

func (a *agent) UpdateContainer(_ context.Context, r *api.UpdateContainerRequest) (*empty, error) {
	c, err := a.container(r.Container)
	if err != nil {
		return nil, err
	}
	file := filepath.Join(c.dir, "resources.json")
	if err := os.WriteFile(file, r.Resources, 0o600); err != nil {
		return nil, err
	}
	return &empty{}, a.crun([3]*os.File{}, "update", "--resources="+file, c.name)
}

func (a *agent) ContainerStats(_ context.Context, r *api.ContainerRef) (*api.ContainerStatsResponse, error) {
	c, err := a.container(r.Container)
	if err != nil {
		return nil, err
	}
	metrics, err := c.cgroup.metrics()
	return &api.ContainerStatsResponse{Metrics: metrics}, err
}

func (a *agent) RefreshCopy(_ context.Context, r *api.RefreshCopyRequest) (*empty, error) {
	c, err := a.container(r.Container)
	if err != nil {
		return nil, err
	}
	_, err = c.writeCopy(r.Copy)
	return &empty{}, err
}

func (a *agent) DeleteContainer(_ context.Context, r *api.ContainerRef) (*empty, error) {
	c, err := a.container(r.Container)
	if err != nil {
		return nil, err
	}
	a.mu.Lock()
	delete(a.containers, c.id)
	unused := slices.Clone(c.shared)
	for _, other := range a.containers {
		unused = slices.DeleteFunc(unused, func(path string) bool { return slices.Contains(other.shared, path) })
	}
	a.mu.Unlock()

	err = errors.Join(a.destroy(c), os.RemoveAll(filepath.Join(scratchDir, c.name)))
	// The host cannot let go of the container's files while the guest remembers any of them.
	for _, path := range unused {
		_ = unix.Unmount(path, unix.MNT_DETACH) // Only directories that were visited are mount points.
	}
	dropInodes()
	return &empty{}, err
}

// destroy ends a container, and removes all that it has in the guest but its scratch directories.
func (a *agent) destroy(c *container) error {
	for _, socket := range c.sockets {
		socket.Close()
	}
	return errors.Join(a.crun([3]*os.File{}, "delete", "--force", c.name), c.cgroup.remove(), os.RemoveAll(c.dir))
}
