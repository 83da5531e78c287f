package manager

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	tasks "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"
)

// If a client is killed while it creates or deletes a task, containerd says at once that there is none. In the background it
// ends the shim, and then removes the bundle, up to three times. That would hit a new task of the same name, and nothing
// says when it is over.
const (
	cleanupTimeout = time.Minute
	// cleanupTime is ample for what containerd does once the shim has gone.
	cleanupTime = 2 * time.Second
)

// callMarker is the path of a file that exists during such a call.
func (s *Sandbox) callMarker() string { return filepath.Join(s.RunDir(), "calling") }

// markCall does nothing if the sandbox has no RunDir, and so no task.
func (s *Sandbox) markCall() { _ = os.WriteFile(s.callMarker(), nil, 0o600) }

// createTask is not cut short if ctx ends, since containerd would take that as it takes a kill.
func (s *Sandbox) createTask(ctx context.Context, request *tasks.CreateTaskRequest) error {
	s.markCall()
	defer os.Remove(s.callMarker())
	for deadline := time.Now().Add(cleanupTimeout); ; time.Sleep(cleanupTime) {
		_, err := s.m.client.TaskService().Create(context.WithoutCancel(ctx), request)
		// containerd gives this error no code.
		text := status.Convert(err).Message()
		oldBundle := strings.HasPrefix(text, "mkdir ") && strings.HasSuffix(text, "/"+s.container.ID+": "+unix.EEXIST.Error())
		if !oldBundle || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}

// deleteTask also waits for containerd to clean up after a call that was interrupted. The caller removes RunDir.
func (s *Sandbox) deleteTask(ctx context.Context) error {
	_, err := os.Stat(s.callMarker())
	interrupted := err == nil
	s.markCall()
	_, err = s.m.client.TaskService().Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: s.container.ID})
	if err = ignoreNotFound(errgrpc.ToNative(err)); err != nil || !interrupted {
		return err
	}
	address, err := shim.SocketAddress(ctx, s.m.options.Address, s.container.ID, false)
	if err != nil {
		return err
	}
	for deadline := time.Now().Add(cleanupTimeout); shim.CanConnect(address); time.Sleep(50 * time.Millisecond) {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return errors.New("the shim of an interrupted start is still running; try again, or restart containerd")
		}
	}
	time.Sleep(cleanupTime)
	_ = shim.RemoveSocket(address) // It is there only if containerd tired of waiting for the shim, and killed it.
	return nil
}
