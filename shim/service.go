package shim

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/containerd/containerd/api/events"
	task "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/agentbox/agentbox/internal/version"
)

type empty = emptypb.Empty

// service is the task service for one sandbox.
type service struct {
	namespace string
	// address is the shim's own.
	address  string
	events   eventQueue
	shutdown shutdown.Service

	// lifecycle is held to add or remove a container. Calls about existing containers never take it,
	// so they are answered while a VM boots.
	lifecycle *semaphore.Weighted
	backend   backend

	mu         sync.Mutex
	containers map[string]*container
	// creating has, by the container's id, what aborts a Create that is under way.
	creating map[string]func()
	// used says that there has been a Create.
	used bool
}

// firstCreateTimeout is how long a shim waits to be used. If containerd's client goes away as the shim starts, nothing else ends it.
const firstCreateTimeout = 30 * time.Second

var _ task.TTRPCTaskService = (*service)(nil)

func newService(ctx context.Context, eventsAddress, containerdAddress string, sd shutdown.Service) (*service, error) {
	s := &service{shutdown: sd, lifecycle: semaphore.NewWeighted(1), containers: map[string]*container{}, creating: map[string]func(){}}
	var err error
	if s.namespace, err = namespaces.NamespaceRequired(ctx); err != nil {
		return nil, err
	}
	if s.address, err = shim.ReadAddress(addressFile); err != nil {
		return nil, err
	}
	s.backend = &vmBackend{ctx: ctx, namespace: s.namespace, containerdAddress: containerdAddress}
	if s.events, err = newPublisher(ctx, eventsAddress, s.namespace); err != nil {
		return nil, err
	}
	time.AfterFunc(firstCreateTimeout, s.endIfUnused)
	return s, nil
}

func (s *service) endIfUnused() {
	s.mu.Lock()
	used := s.used
	s.mu.Unlock()
	if !used {
		_, _ = s.Shutdown(context.Background(), nil) // It never fails.
	}
}

// lockLifecycle takes s.lifecycle, and returns what releases it.
func (s *service) lockLifecycle() (unlock func()) {
	_ = s.lifecycle.Acquire(context.Background(), 1) // The context never ends.
	return func() { s.lifecycle.Release(1) }
}

func (s *service) isEmpty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.containers) == 0
}

// method adapts a handler to ttrpc, and turns its errdefs errors into RPC codes.
func method[Request, Reply any](handle func(context.Context, *Request) (Reply, error)) ttrpc.Method {
	return func(ctx context.Context, unmarshal func(any) error) (any, error) {
		request := new(Request)
		if err := unmarshal(request); err != nil {
			return nil, err
		}
		reply, err := handle(ctx, request)
		return reply, errgrpc.ToGRPC(err)
	}
}

func (s *service) container(id string) (*container, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil {
		return c, nil
	}
	return nil, fmt.Errorf("container %s: %w", id, errdefs.ErrNotFound)
}

func (s *service) process(id, execID string) (*container, *process, error) {
	c, err := s.container(id)
	if err != nil {
		return nil, nil, err
	}
	p, err := c.process(execID)
	return c, p, err
}

// Delete removes an exec or a container that is not running.
func (s *service) Delete(ctx context.Context, r *task.DeleteRequest) (*task.DeleteResponse, error) {
	if r.ExecID == "" {
		s.abortCreate(r.ID)
	}
	c, p, err := s.process(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	if p == c.first {
		err = s.deleteContainer(ctx, c)
	} else {
		err = c.deleteExec(p)
	}
	if err != nil {
		return nil, err
	}
	return &task.DeleteResponse{Pid: c.pid, ExitStatus: p.exit.Status, ExitedAt: timestamppb.New(p.exit.At)}, nil
}

func (s *service) deleteContainer(ctx context.Context, c *container) error {
	if err := c.stop(ctx); err != nil {
		return err
	}
	defer s.lockLifecycle()()
	s.mu.Lock()
	present := s.containers[c.id] == c
	if present {
		delete(s.containers, c.id)
	}
	s.mu.Unlock()
	if !present {
		return fmt.Errorf("container %s: %w", c.id, errdefs.ErrNotFound)
	}
	// The container is gone for all purposes. What is left stays in its record, for the delete command.
	if err := s.teardown(ctx, c); err != nil {
		log.G(ctx).WithError(err).Warnf("could not clean up after container %s", c.id)
	}
	e := c.first.exit
	s.events.publish(topicDelete, &events.TaskDelete{ContainerID: c.id, Pid: c.pid, ExitStatus: e.Status, ExitedAt: timestamppb.New(e.At)})
	return nil
}

// Connect identifies the shim, to a containerd that may have restarted.
func (s *service) Connect(_ context.Context, r *task.ConnectRequest) (*task.ConnectResponse, error) {
	reply := &task.ConnectResponse{ShimPid: uint32(os.Getpid()), Version: version.Version}
	if c, err := s.container(r.ID); err == nil {
		reply.TaskPid = c.pid
	}
	return reply, nil
}

// Shutdown ends the shim, unless it still has containers: containerd calls this for each of a pod's.
func (s *service) Shutdown(context.Context, *task.ShutdownRequest) (*empty, error) {
	defer s.lockLifecycle()()
	if s.isEmpty() {
		s.events.flush()
		// At once, so that a container which is restarted under the same id gets a new shim.
		_ = shim.RemoveSocket(s.address)
		s.shutdown.Shutdown()
	}
	return &empty{}, nil
}
