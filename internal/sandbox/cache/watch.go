package cache

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/engine"
)

// An event only says when to look: what decides is the engine's answer, as in any sweep. Further looks follow at
// pauses that double, for a VM that was still ending, an engine that was away, and an event that was missed.
const (
	shortestPause = time.Second
	longestPause  = 10 * time.Minute
)

// WatchLock returns the lock that [Store.Watch] needs. That is nil if there are no caches, or another has it.
func (s Store) WatchLock() (*os.File, error) {
	if dirs, err := s.dirs(); len(dirs) == 0 {
		return nil, err
	}
	lock, err := tryLock(string(s), os.O_RDONLY)
	if errors.Is(err, errInUse) || errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return lock, err
}

// Watch frees each cache when its container is removed. It closes the lock, and returns when ctx ends or there is
// no cache left whose container it could see go.
func (s Store) Watch(ctx context.Context, lock *os.File) error {
	for {
		err := s.watch(ctx)
		lock.Close()
		// Whoever made a cache just now found the lock taken, and relies on this process.
		if err != nil || len(s.watchable()) == 0 {
			return err
		}
		if lock, err = s.WatchLock(); lock == nil {
			return err
		}
	}
}

// watchable returns the owners whose removal a sweep would notice.
func (s Store) watchable() (owners []Owner) {
	dirs, _ := s.dirs() // Then there are none.
	for _, dir := range dirs {
		if o, err := readOwner(dir); err == nil && (!o.Container.Docker || o.DockerDir != "") {
			owners = append(owners, o)
		}
	}
	return owners
}

func (s Store) watch(ctx context.Context) error {
	changes, err := newChanges(ctx)
	if err != nil {
		return err
	}
	defer changes.close()
	for pause := shortestPause; ; {
		changes.followDir(string(s), unix.IN_CREATE|unix.IN_DELETE|unix.IN_DELETE_SELF)
		for _, o := range s.watchable() {
			if o.Container.Docker {
				changes.followDir(filepath.Dir(o.DockerDir), unix.IN_DELETE)
			} else {
				changes.followContainerd(o.Container.Containerd)
			}
		}
		_, _ = s.Sweep(ctx, Sweep{}) // What it cannot judge it keeps, and `agentbox prune` says why.
		if len(s.watchable()) == 0 {
			return nil
		}
		select {
		case <-changes.wake:
			pause = shortestPause
		case <-time.After(pause):
			pause = min(2*pause, longestPause)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// changes brings together the events after which a container may be gone.
type changes struct {
	wake    chan struct{}
	inotify *os.File
	fd      int
	// containerds has the sockets whose events are being followed.
	containerds sync.Map

	life    context.Context
	end     context.CancelFunc
	readers sync.WaitGroup
}

func newChanges(ctx context.Context) (*changes, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("inotify_init1", err)
	}
	c := &changes{wake: make(chan struct{}, 1), inotify: os.NewFile(uintptr(fd), "inotify"), fd: fd}
	c.life, c.end = context.WithCancel(ctx)
	c.readers.Go(func() {
		for events := make([]byte, 4096); ; c.note() {
			if _, err := c.inotify.Read(events); err != nil {
				return
			}
		}
	})
	return c, nil
}

func (c *changes) note() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *changes) followDir(dir string, mask uint32) {
	_, _ = unix.InotifyAddWatch(c.fd, dir, mask) // The next look tries again.
}

func (c *changes) followContainerd(socket string) {
	if _, followed := c.containerds.LoadOrStore(socket, nil); followed {
		return
	}
	c.readers.Go(func() {
		began := time.Now()
		_ = engine.WatchRemovals(c.life, socket, c.note) // The next look tries again.
		c.containerds.Delete(socket)
		if time.Since(began) > shortestPause {
			c.note() // It was there, and is likely to be back soon.
		}
	})
}

func (c *changes) close() {
	c.end()
	c.inotify.Close()
	c.readers.Wait()
}
