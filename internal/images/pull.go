package images

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"sync"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/remotes/docker/config"
	remoteerrors "github.com/containerd/containerd/v2/core/remotes/errors"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"

	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/util/progress"
)

// hostsDir has the host's mirrors and certificates for registries, as for nerdctl and Kubernetes.
const hostsDir = "/etc/containerd/certs.d"

func (s Store) pull(ctx context.Context, name string) (err error) {
	quiet := logrus.New() // The resolver logs each host that it gives up on, and then returns the error too.
	quiet.SetOutput(io.Discard)
	ctx = log.WithLogger(ctx, logrus.NewEntry(quiet))

	// The lease keeps what has arrived until the image does. If this process is killed, it expires.
	lease, err := s.Client.LeasesService().Create(ctx, leases.WithRandomID(), leases.WithExpiration(24*time.Hour))
	if err != nil {
		return fmt.Errorf("pull %s: %w", name, err)
	}
	defer func() {
		_ = s.Client.LeasesService().Delete(context.WithoutCancel(ctx), lease, leases.SynchronousDelete)
	}()

	d := &download{store: s.Client.ContentStore(), layers: map[string]ocispec.Descriptor{}}
	end := progress.Show(s.Progress, "Pulling "+name, func() string { return d.status(ctx) })
	_, err = s.Client.Pull(leases.WithLease(ctx, lease.ID), name, containerd.WithResolver(s.resolver(ctx)),
		containerd.WithImageHandlerWrapper(d.watch), containerd.WithPullUnpack, containerd.WithPullSnapshotter(s.Snapshotter))
	end(err)
	if err == nil {
		return nil
	}
	fix := "check the name and this host's way to the registry, or name another with --image"
	switch answer, _ := errors.AsType[remoteerrors.ErrUnexpectedStatus](err); {
	case errors.Is(err, docker.ErrInvalidAuthorization) || answer.StatusCode == http.StatusUnauthorized || answer.StatusCode == http.StatusForbidden:
		fix = "check the name; if the image is private, pull it with docker or nerdctl first"
	case errdefs.IsNotFound(err):
		fix = "check its name and tag, or name another with --image"
	}
	return fmt.Errorf("cannot pull the image %s: %s; %s", name, escape.Text(err.Error()), fix)
}

func (s Store) resolver(ctx context.Context) remotes.Resolver {
	return docker.NewResolver(docker.ResolverOptions{Hosts: config.ConfigureHosts(ctx, config.HostOptions{
		HostDir: config.HostDirFromRoot(hostsDir),
		UpdateClient: func(client *http.Client) error {
			if transport, ok := client.Transport.(*http.Transport); ok && s.Proxy != nil {
				transport.Proxy = http.ProxyURL(s.Proxy)
			}
			return nil
		},
	})})
}

// download follows the layers of one pull.
type download struct {
	store content.Store

	mu sync.Mutex
	// layers are by the name that the store has for each while it arrives.
	layers map[string]ocispec.Descriptor
}

// watch learns of the layers from their manifest.
func (d *download) watch(next images.Handler) images.Handler {
	return images.HandlerFunc(func(ctx context.Context, parent ocispec.Descriptor) ([]ocispec.Descriptor, error) {
		children, err := next.Handle(ctx, parent)
		d.mu.Lock()
		defer d.mu.Unlock()
		for _, child := range children {
			if images.IsLayerType(child.MediaType) {
				d.layers[remotes.MakeRefKey(ctx, child)] = child
			}
		}
		return children, err
	})
}

func (d *download) status(ctx context.Context) string {
	d.mu.Lock()
	layers := maps.Clone(d.layers)
	d.mu.Unlock()
	if len(layers) == 0 {
		return "asking the registry"
	}
	var arrived, total int64
	for ref, layer := range layers {
		total += layer.Size
		if partial, err := d.store.Status(ctx, ref); err == nil {
			arrived += partial.Offset
		} else if _, err := d.store.Info(ctx, layer.Digest); err == nil {
			arrived += layer.Size
		}
	}
	return progress.Bytes(arrived) + " of " + progress.Bytes(total)
}
