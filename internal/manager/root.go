package manager

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/mount"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// mountPoints is the pattern of those that mountRoot uses for a moment.
const mountPoints = "root.*.tmp"

// OpenRoot opens the sandbox's root file system on the host, without its mounts. All in it is the image's or the
// guest's, and so hostile. Close it before Start. A running guest may not see a change for a second.
func (s *Sandbox) OpenRoot(ctx context.Context) (root beneath.Dir, err error) {
	ctx = s.m.Context(ctx)
	task, err := s.task(ctx)
	if err != nil {
		return root, err
	}
	if isRunning(task) {
		return beneath.OpenDir(fmt.Sprintf("/proc/%d/root/.", task.Pid))
	}
	// A shim may still have the files mounted, and an overlay cannot be mounted twice.
	if err := s.Stop(ctx, 0); err != nil {
		return root, err
	}
	return s.mountRoot(ctx)
}

// mountRoot is OpenRoot for a sandbox that has no task. Before the container exists, a task with its name is another's.
func (s *Sandbox) mountRoot(ctx context.Context) (root beneath.Dir, err error) {
	mounts, err := s.m.client.SnapshotService(s.container.Snapshotter).Mounts(ctx, s.container.SnapshotKey)
	if err != nil {
		return root, fmt.Errorf("find the files of %s: %w", s.Spec.Name, err)
	}
	for i := range mounts {
		mounts[i].Options = append(mounts[i].Options, "nodev", "nosuid", "noexec")
	}
	if err := os.MkdirAll(s.m.runDir(), 0o700); err != nil {
		return root, err
	}
	sweepMountPoints(s.m.runDir())
	inUse, err := LockDir(s.m.runDir(), unix.LOCK_SH)
	if err != nil {
		return root, err
	}
	defer inUse.Close()
	dir, err := os.MkdirTemp(s.m.runDir(), mountPoints)
	if err != nil {
		return root, err
	}
	defer os.Remove(dir)
	if err := mount.All(mounts, dir); err != nil {
		return root, fmt.Errorf("mount the files of %s: %w", s.Spec.Name, err)
	}
	// From here on only the descriptor keeps the mount, so it ends with this process.
	root, err = beneath.OpenDir(dir)
	return root, errors.Join(err, unix.Unmount(dir, unix.MNT_DETACH))
}

// sweepMountPoints removes what a process that was killed in mountRoot has left. While another is in there, a later call will.
func sweepMountPoints(runDir string) {
	unused, err := LockDir(runDir, unix.LOCK_EX|unix.LOCK_NB)
	if err != nil {
		return
	}
	defer unused.Close()
	left, _ := filepath.Glob(filepath.Join(runDir, mountPoints)) // The pattern is valid.
	for _, dir := range left {
		_ = unix.Unmount(dir, unix.MNT_DETACH) // It need not have got that far.
		_ = unix.Rmdir(dir)
	}
}
