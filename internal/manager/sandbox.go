package manager

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	tasks "github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"

	"github.com/agentbox/agentbox/internal/host/cgroup"
	"github.com/agentbox/agentbox/internal/host/engine"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/sandbox/live"
)

// maxNotices is what the pipe for the first process's standard error holds.
const maxNotices = 64 << 10

// Sandbox is a container as it was when it was found. Its fields Spec, Image and User are for reading, and it is
// safe for concurrent use. Callers that could start, stop or change it at the same time take [Manager.Lock].
type Sandbox struct {
	record
	Created time.Time

	m         *Manager
	container containers.Container
}

// Box returns the sandbox's log, held writes and control socket, by which it is sealed, saved and given rules.
func (s *Sandbox) Box() boxes.Box {
	c := engine.Container{Namespace: s.m.options.Namespace, ID: s.container.ID, Created: s.Created.UnixNano()}
	return boxes.Box{Files: boxes.HostDirs.Files(c.Key()), ID: c.ID, Name: c.ID, Namespace: c.Namespace, Key: c.Key(), Created: s.Created}
}

// RunDir is a directory for root alone, which exists from Start until Stop.
func (s *Sandbox) RunDir() string {
	key := s.Box().Key // Its last part is unique, and short enough for the path of a socket.
	return filepath.Join(s.m.runDir(), key[strings.LastIndex(key, ".")+1:])
}

// KeptExtension makes of RunDir the path of a file that a caller may keep until Remove, or a reboot.
const KeptExtension = ".kept"

// Adopt moves a process of the host's into the running sandbox's cgroup, so that it does not end with the terminal or the
// service that started it. When the sandbox stops, the process goes on in containerd's.
func (s *Sandbox) Adopt(pid int) error {
	group, err := cgroup.Find(cgroup.DefaultName(s.m.options.Namespace, s.container.ID))
	if err != nil {
		return err
	}
	return group.Add(pid)
}

func (s *Sandbox) noticesPath() string { return filepath.Join(s.RunDir(), "notices") }

// TakeNotices returns the lines that the shim has had for the user since the last call, such as warnings about the
// policy. The guest can add to them, so escape them.
func (s *Sandbox) TakeNotices() string {
	fd, err := unix.Open(s.noticesPath(), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	text := make([]byte, maxNotices)
	n, _ := unix.Read(fd, text) // There are none.
	return string(text[:max(n, 0)])
}

// task returns nil if there is none.
func (s *Sandbox) task(ctx context.Context) (*tasktypes.Process, error) {
	reply, err := s.m.client.TaskService().Get(s.m.Context(ctx), &tasks.GetRequest{ContainerID: s.container.ID})
	if err = ignoreNotFound(errgrpc.ToNative(err)); err != nil {
		return nil, fmt.Errorf("ask containerd about %s: %w", s.Spec.Name, err)
	}
	return reply.GetProcess(), nil
}

func isRunning(task *tasktypes.Process) bool {
	return task != nil && task.Status != tasktypes.Status_STOPPED && task.Status != tasktypes.Status_CREATED
}

// Running reports whether the sandbox has been started and has not ended. A suspended one counts.
func (s *Sandbox) Running(ctx context.Context) (bool, error) {
	task, err := s.task(ctx)
	return isRunning(task), err
}

// Start boots the sandbox, unless it is running. The error of a policy that is refused is the shim's own.
func (s *Sandbox) Start(ctx context.Context) error {
	return s.StartWith(ctx, func() error { return nil })
}

// StartWith is Start, but calls prepare once the control socket answers, and before any of the sandbox's processes runs.
func (s *Sandbox) StartWith(ctx context.Context, prepare func() error) error {
	ctx = s.m.Context(ctx)
	if running, err := s.Running(ctx); err != nil || running {
		return err
	}
	// Even with no task, a client that was killed may have left a shim.
	if err := s.Stop(ctx, 0); err != nil {
		return err
	}
	if err := s.start(ctx, prepare); err != nil {
		return errors.Join(err, s.Stop(context.WithoutCancel(ctx), 0))
	}
	return nil
}

func (s *Sandbox) start(ctx context.Context, prepare func() error) error {
	c, service := s.container, s.m.client.TaskService()
	mounts, err := s.m.client.SnapshotService(c.Snapshotter).Mounts(ctx, c.SnapshotKey)
	if err != nil {
		return fmt.Errorf("find the files of %s: %w", s.Spec.Name, err)
	}
	request := &tasks.CreateTaskRequest{ContainerID: c.ID, Rootfs: mount.ToProto(mounts), Stderr: s.noticesPath()}
	// A pipe, since the guest could fill the host's memory through a file. The shim waits for a reader.
	if err := errors.Join(os.RemoveAll(s.RunDir()), os.MkdirAll(s.RunDir(), 0o700), unix.Mkfifo(s.noticesPath(), 0o600)); err != nil {
		return fmt.Errorf("prepare %s: %w", s.RunDir(), err)
	}
	reader, err := os.OpenFile(s.noticesPath(), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer reader.Close()
	if err = s.createTask(ctx, request); err == nil {
		if err := prepare(); err != nil {
			return err
		}
		_, err = service.Start(ctx, &tasks.StartRequest{ContainerID: c.ID})
	}
	return shimError(err)
}

// shimError takes containerd's wrapping off an error of the shim's.
func shimError(err error) error {
	if err == nil {
		return nil
	}
	text := strings.TrimPrefix(status.Convert(err).Message(), "failed to create shim task: ")
	if strings.Contains(text, "binary not installed") {
		text += "; run `agentbox install`, and then `agentbox doctor`"
	}
	return errors.New(strings.TrimSuffix(text, ": unknown"))
}

// Stop sends the sandbox's processes SIGTERM, and kills it after grace. Its files stay. It is not an error if it
// has stopped already.
func (s *Sandbox) Stop(ctx context.Context, grace time.Duration) error {
	ctx = s.m.Context(ctx)
	id, service := s.container.ID, s.m.client.TaskService()
	end := func(ctx context.Context, signal unix.Signal) error {
		// If this fails, it is because the task has ended, or else the wait fails too.
		_, _ = service.Kill(ctx, &tasks.KillRequest{ContainerID: id, Signal: uint32(signal), All: true})
		_, err := service.Wait(ctx, &tasks.WaitRequest{ContainerID: id})
		return ignoreNotFound(errgrpc.ToNative(err))
	}
	s.TakeNotices() // The shim would wait for them to be read.
	patient, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	err := end(patient, unix.SIGTERM)
	if err != nil {
		err = end(ctx, unix.SIGKILL)
	}
	if err == nil {
		err = s.deleteTask(ctx)
	}
	if err != nil {
		return fmt.Errorf("stop %s: %w", s.Spec.Name, err)
	}
	return os.RemoveAll(s.RunDir())
}

// Remove kills the sandbox, and removes it with its root file system, its seal and its cache. As with any engine, its
// log, its held writes and what is kept for undo stay until they are pruned.
func (s *Sandbox) Remove(ctx context.Context) error {
	ctx = s.m.Context(ctx)
	if err := s.Stop(ctx, 0); err != nil {
		return err
	}
	sweepMountPoints(s.m.runDir())
	if err := errors.Join(s.m.client.ContainerService().Delete(ctx, s.container.ID), s.removeRoot(ctx)); err != nil && !errdefs.IsNotFound(err) {
		return fmt.Errorf("remove %s: %w", s.Spec.Name, err)
	}
	box := s.Box()
	_, err := boxes.HostDirs.RemoveCache(ctx, box, false)
	return errors.Join(err, ignoreNotExist(live.Remove(box.State)), ignoreNotExist(os.Remove(s.RunDir()+KeptExtension)))
}

// Purge is Remove, for a sandbox of which no trace is wanted: the log and the held writes go too.
func (s *Sandbox) Purge(ctx context.Context) error {
	if err := s.Remove(ctx); err != nil {
		return err
	}
	return ignoreNotExist(s.Box().Remove())
}

func ignoreNotExist(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
