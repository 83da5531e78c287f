// Package images gets an image into containerd: from Docker if that has it, and otherwise from its registry.
package images

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"strings"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/engine"
)

// Store is containerd's images, in the namespace of the context that each method is given.
type Store struct {
	Client      *containerd.Client
	Snapshotter string
	// Proxy, if set, carries pulls in place of the one that the environment names.
	Proxy *url.URL
	// Progress is told of pulls and copies.
	Progress io.Writer
}

// FullName returns containerd's name for an image: "docker.io/library/node:latest" for "node".
func FullName(ref string) (string, error) {
	named, err := reference.ParseDockerRef(strings.TrimSpace(ref))
	if err != nil {
		return "", fmt.Errorf(`%.200q is not the name of an image: %w; write one like "node:24" or "ghcr.io/acme/dev:1"`, ref, err)
	}
	return named.String(), nil
}

// Ensure returns the full name of an image, which containerd then has. It pulls nothing that is there already, but
// a copy of one of Docker's images follows that when it is rebuilt.
func (s Store) Ensure(ctx context.Context, ref string) (name string, err error) {
	if name, err = FullName(ref); err != nil {
		return "", err
	}
	have, err := s.Client.ImageService().Get(ctx, name)
	present := err == nil
	switch {
	case !present && !errdefs.IsNotFound(err):
		return "", fmt.Errorf("ask containerd for the image %s: %w", name, err)
	case present && have.Labels[dockerIDLabel] == "":
		return name, nil
	}
	switch id, inDocker := engine.DockerImageID(ctx, name); {
	case inDocker && id != have.Labels[dockerIDLabel]:
		err = s.copyFromDocker(ctx, name, id)
	case !present:
		err = s.pull(ctx, name)
	}
	// The error has crossed gRPC, as text.
	if err != nil && strings.Contains(err.Error(), unix.ENOSPC.Error()) {
		return "", fmt.Errorf("containerd's disk has no room for the image %s; free some space, as with `ctr images prune --all`, or choose a smaller image", name)
	}
	if err != nil && errors.Is(ctx.Err(), context.Canceled) {
		return "", context.Cause(ctx)
	}
	return name, err
}
