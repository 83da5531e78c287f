package run

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/manager"
)

// leftoverGrace is how long background processes get to end, once the last command has.
const leftoverGrace = 3 * time.Second

// Hold keeps a project's sandbox running. The last one to be released stops it, so undo covers one run, and an
// unused VM takes no memory. It is a shared lock on the sandbox's RunDir, so it ends with its process.
type Hold struct {
	*manager.Sandbox
	m   *manager.Manager
	dir *os.File
}

// Join holds a sandbox that is running, or fails with manager.ErrNotRunning.
func Join(ctx context.Context, m *manager.Manager, s *manager.Sandbox) (*Hold, error) {
	unlock, err := m.Lock(ctx, s.Spec.Name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	return hold(m, s)
}

// Resume holds a sandbox, and starts it as it last was if it is a project's and has stopped.
func Resume(ctx context.Context, m *manager.Manager, s *manager.Sandbox) (*Hold, error) {
	unlock, err := m.Lock(ctx, s.Spec.Name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if s.Spec.Labels[ProjectLabel] != "" {
		if err := s.Start(ctx); err != nil {
			return nil, explain(err)
		}
	}
	return hold(m, s)
}

// hold needs the name's lock.
func hold(m *manager.Manager, s *manager.Sandbox) (*Hold, error) {
	dir, err := manager.LockDir(s.RunDir(), unix.LOCK_SH)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, manager.ErrNotRunning
	} else if err != nil {
		return nil, err
	}
	return &Hold{Sandbox: s, m: m, dir: dir}, nil
}

// isHeld needs the name's lock.
func isHeld(s *manager.Sandbox) bool {
	dir, err := os.Open(s.RunDir())
	if err != nil {
		return false
	}
	defer dir.Close()
	return unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil
}

// IsTemporary reports whether a sandbox is removed when it stops.
func IsTemporary(s *manager.Sandbox) bool { return s.Spec.Labels[temporaryLabel] != "" }

// Release lets go, whether or not ctx has ended. It reports whether others are still using the sandbox.
func (h *Hold) Release(ctx context.Context) (inUse bool, err error) {
	ctx = context.WithoutCancel(ctx)
	unlock, err := h.m.Lock(ctx, h.Spec.Name)
	if err != nil {
		h.dir.Close()
		return true, err
	}
	defer unlock()
	return h.release(ctx)
}

// release needs the name's lock.
func (h *Hold) release(ctx context.Context) (inUse bool, err error) {
	h.dir.Close()
	if h.Spec.Labels[ProjectLabel] == "" || isHeld(h.Sandbox) {
		return true, nil
	}
	// It may have been removed meanwhile, and its name given to another.
	now, err := h.m.Find(ctx, h.Spec.Name)
	if errors.Is(err, manager.ErrNotFound) || err == nil && !now.Created.Equal(h.Created) {
		return false, nil
	} else if err != nil {
		return true, err
	}
	return false, stop(ctx, now, leftoverGrace)
}

func stop(ctx context.Context, s *manager.Sandbox, grace time.Duration) error {
	if err := s.Stop(ctx, grace); err != nil || !IsTemporary(s) {
		return err
	}
	return s.Remove(ctx)
}

// Stop stops a sandbox, whoever holds it.
func Stop(ctx context.Context, m *manager.Manager, s *manager.Sandbox, grace time.Duration) error {
	unlock, err := m.Lock(ctx, s.Spec.Name)
	if err != nil {
		return err
	}
	defer unlock()
	return stop(ctx, s, grace)
}

// Remove removes a sandbox. Unless force is set, it fails with manager.ErrRunning if that is running.
func Remove(ctx context.Context, m *manager.Manager, s *manager.Sandbox, force bool) error {
	unlock, err := m.Lock(ctx, s.Spec.Name)
	if err != nil {
		return err
	}
	defer unlock()
	if running, err := s.Running(ctx); err != nil {
		return err
	} else if running && !force {
		return manager.ErrRunning
	}
	return s.Remove(ctx)
}
