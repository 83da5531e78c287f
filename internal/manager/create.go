package manager

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"time"

	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/errdefs"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/image-spec/identity"

	"github.com/agentbox/agentbox/internal/host/engine"
)

// Snapshotter returns the one that sandboxes' root file systems are made with.
func (m *Manager) Snapshotter() string {
	return cmp.Or(os.Getenv("CONTAINERD_SNAPSHOTTER"), defaults.DefaultSnapshotter)
}

// Create makes a sandbox, and does not start it. It fails with ErrExists if any container has the name.
func (m *Manager) Create(ctx context.Context, spec Spec) (*Sandbox, error) {
	return m.create(ctx, spec, (*Sandbox).prepareRoot)
}

// CreateFresh is Create, from the very image that s was made from, even if its name has since been removed or
// given to another. The new sandbox has none of the files that s has written.
func (s *Sandbox) CreateFresh(ctx context.Context, spec Spec) (*Sandbox, error) {
	spec.Image = s.Spec.Image
	return s.m.create(ctx, spec, func(fresh *Sandbox, ctx context.Context) error {
		fresh.Image, fresh.container.Snapshotter = s.Image, s.container.Snapshotter
		snapshots := s.m.client.SnapshotService(s.container.Snapshotter)
		root, err := snapshots.Stat(ctx, s.container.SnapshotKey)
		if err == nil {
			_, err = snapshots.Prepare(ctx, fresh.container.SnapshotKey, root.Parent)
		}
		return err
	})
}

func (m *Manager) create(ctx context.Context, spec Spec, prepareRoot func(*Sandbox, context.Context) error) (_ *Sandbox, err error) {
	if err := CheckName(spec.Name); err != nil {
		return nil, err
	}
	// If this process is killed, containerd collects the snapshot when the lease expires.
	ctx, release, err := m.client.WithLease(m.Context(ctx), leases.WithRandomID(), leases.WithExpiration(time.Hour))
	if err != nil {
		return nil, fmt.Errorf("create %s: %w", spec.Name, err)
	}
	defer func() { _ = release(context.WithoutCancel(ctx)) }()

	s := &Sandbox{m: m, record: record{Version: recordVersion, Spec: spec}, container: containers.Container{
		ID: spec.Name, Image: spec.Image, Runtime: containers.RuntimeInfo{Name: engine.Runtime("").Type()},
		Snapshotter: m.Snapshotter(), SnapshotKey: spec.Name + "-" + rand.Text(),
	}}
	if spec.Config != "" {
		if s.container.Runtime.Options, err = typeurl.MarshalAny(&runtimeoptions.Options{ConfigPath: spec.Config}); err != nil {
			return nil, err
		}
	}
	if err := prepareRoot(s, ctx); err != nil {
		return nil, fmt.Errorf("prepare the image %s: %w", spec.Image, err)
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, s.removeRoot(context.WithoutCancel(ctx)))
		}
	}()
	if err := s.resolveUser(ctx); err != nil {
		return nil, err
	}
	if err := s.store(ctx, &s.container); err != nil {
		return nil, err
	}
	// If the caller gave up halfway, nobody would know whether the container exists.
	created, err := m.client.ContainerService().Create(context.WithoutCancel(ctx), s.container)
	if errdefs.IsAlreadyExists(err) {
		return nil, fmt.Errorf("%s: %w", spec.Name, ErrExists)
	} else if err != nil {
		return nil, fmt.Errorf("create %s: %w", spec.Name, err)
	}
	return m.load(created)
}

func (s *Sandbox) prepareRoot(ctx context.Context) error {
	client, c := s.m.client, s.container
	image, err := client.GetImage(ctx, c.Image)
	if err != nil {
		return err
	}
	config, err := image.Spec(ctx)
	if err != nil {
		return err
	}
	s.Image = Image{Digest: image.Target().Digest.String(), User: config.Config.User, Dir: config.Config.WorkingDir, Env: config.Config.Env}
	unpacked, err := image.IsUnpacked(ctx, c.Snapshotter)
	if err == nil && !unpacked {
		err = image.Unpack(ctx, c.Snapshotter)
	}
	if err == nil {
		_, err = client.SnapshotService(c.Snapshotter).Prepare(ctx, c.SnapshotKey, identity.ChainID(config.RootFS.DiffIDs).String())
	}
	return err
}

func (s *Sandbox) removeRoot(ctx context.Context) error {
	return ignoreNotFound(s.m.client.SnapshotService(s.container.Snapshotter).Remove(ctx, s.container.SnapshotKey))
}

// Update returns the sandbox with another spec, which its next start uses. Its files, log, held writes and seal
// stay. The name and the image cannot change, and it fails with ErrRunning unless the sandbox is stopped.
func (s *Sandbox) Update(ctx context.Context, spec Spec) (*Sandbox, error) {
	ctx = s.m.Context(ctx)
	if spec.Name != s.Spec.Name || spec.Image != s.Spec.Image {
		return nil, fmt.Errorf("the name and the image of %s cannot change", s.Spec.Name)
	}
	if spec.Config != s.Spec.Config { // containerd cannot change a container's runtime options.
		return nil, fmt.Errorf("%s was made with another --config, which cannot change; pass the same one, or start a second sandbox with --name", s.Spec.Name)
	}
	if running, err := s.Running(ctx); err != nil {
		return nil, err
	} else if running {
		return nil, fmt.Errorf("change %s: %w", spec.Name, ErrRunning)
	}
	next := *s
	next.Spec = spec
	if spec.User != s.Spec.User || spec.Account != s.Spec.Account {
		if err := s.Stop(ctx, 0); err != nil { // A shim may still have the files mounted.
			return nil, err
		}
		if err := next.resolveUser(ctx); err != nil {
			return nil, err
		}
	}
	if err := next.store(ctx, &next.container); err != nil {
		return nil, err
	}
	return next.save(ctx, "spec", "labels", "extensions")
}

// SetLabels returns the sandbox with some labels changed, at any time. An empty value removes one.
func (s *Sandbox) SetLabels(ctx context.Context, labels map[string]string) (*Sandbox, error) {
	if len(labels) == 0 {
		return s, nil
	}
	next, fields := *s, []string{}
	next.container.Labels = labels
	for key := range labels {
		fields = append(fields, "labels."+key)
	}
	return next.save(s.m.Context(ctx), fields...)
}

func (s *Sandbox) save(ctx context.Context, fields ...string) (*Sandbox, error) {
	saved, err := s.m.client.ContainerService().Update(ctx, s.container, fields...)
	if errdefs.IsNotFound(err) {
		return nil, fmt.Errorf("%s: %w", s.Spec.Name, ErrNotFound)
	} else if err != nil {
		return nil, fmt.Errorf("change %s: %w", s.Spec.Name, err)
	}
	return s.m.load(saved)
}

func ignoreNotFound(err error) error {
	if errdefs.IsNotFound(err) {
		return nil
	}
	return err
}
