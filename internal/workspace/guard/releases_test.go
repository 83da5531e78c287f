package guard

import (
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// openCounter counts the files that the kernel has yet to release, and its lookups.
type openCounter struct {
	fuse.RawFileSystem
	open, lookups atomic.Int64
}

func (c *openCounter) Lookup(cancel <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	c.lookups.Add(1)
	return c.RawFileSystem.Lookup(cancel, in, name, out)
}

func (c *openCounter) counted(status fuse.Status) fuse.Status {
	if status.Ok() {
		c.open.Add(1)
	}
	return status
}

func (c *openCounter) Open(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return c.counted(c.RawFileSystem.Open(cancel, in, out))
}

func (c *openCounter) Create(cancel <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	return c.counted(c.RawFileSystem.Create(cancel, in, name, out))
}

func (c *openCounter) Release(cancel <-chan struct{}, in *fuse.ReleaseIn) {
	c.RawFileSystem.Release(cancel, in)
	c.open.Add(-1)
}

// awaitReleases waits until the guard has dealt with the files that the guest has closed. The guest must have none open.
func (m *mounted) awaitReleases() {
	for m.counter.open.Load() > 0 {
		time.Sleep(time.Millisecond)
	}
}
