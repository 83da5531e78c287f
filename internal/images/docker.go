package images

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"

	"github.com/agentbox/agentbox/internal/host/engine"
	"github.com/agentbox/agentbox/internal/util/progress"
)

// dockerIDLabel marks an image that was copied from Docker, with the id that it had there.
const dockerIDLabel = "io.agentbox.docker-image"

func (s Store) copyFromDocker(ctx context.Context, name, id string) (err error) {
	var copied counter
	end := progress.Show(s.Progress, "Copying "+name+" from Docker", func() string { return progress.Bytes(copied.Load()) })
	defer func() {
		if end(err); err != nil {
			err = fmt.Errorf("copy the image %s from Docker: %w", name, err)
		}
	}()
	// By its id, the archive has no names, so it moves no other of containerd's.
	archive, err := engine.SaveDockerImage(ctx, id)
	if err != nil {
		return err
	}
	defer archive.Close()
	imported, err := s.Client.Import(ctx, io.TeeReader(archive, &copied),
		containerd.WithIndexName(name), containerd.WithSkipMissing(), containerd.WithImageLabels(map[string]string{dockerIDLabel: id}))
	if err != nil {
		return err
	}
	if err = containerd.NewImage(s.Client, imported[0]).Unpack(ctx, s.Snapshotter); err != nil {
		_ = s.Client.ImageService().Delete(context.WithoutCancel(ctx), name, images.SynchronousDelete()) // The first error is the cause.
	}
	return err
}

// counter counts the bytes that are written to it.
type counter struct{ atomic.Int64 }

func (c *counter) Write(b []byte) (int, error) {
	c.Add(int64(len(b)))
	return len(b), nil
}
