package shim

import (
	"context"
	"errors"
	"fmt"

	"github.com/containerd/containerd/api/events"
	task "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// Create makes a container, and for the first one a sandbox. Whatever can be refused is refused
// before anything boots.
func (s *service) Create(ctx context.Context, r *task.CreateTaskRequest) (*task.CreateTaskResponse, error) {
	if r.Checkpoint != "" {
		return nil, errors.New("restoring a CRIU checkpoint is not supported: the container's processes are not the host's")
	}
	ctx, created := s.beginCreate(ctx, r.ID)
	defer created()
	defer s.lockLifecycle()()
	if _, err := s.container(r.ID); err == nil {
		return nil, fmt.Errorf("container %s: %w", r.ID, errdefs.ErrAlreadyExists)
	}
	c := &container{id: r.ID, events: s.events, record: newRecord(r.Bundle, r.ID), execs: map[string]*process{}}
	c.first = newProcess("", stdioPaths{r.Stdin, r.Stdout, r.Stderr, r.Terminal})
	if err := s.create(ctx, c, r); err != nil {
		if err := s.teardown(ctx, c); err != nil {
			log.G(ctx).WithError(err).Warn("could not clean up after a failed Create")
		}
		// As plain text, since containerd takes some codes as a cue to try again.
		return nil, errors.New(err.Error())
	}

	s.mu.Lock()
	s.containers[c.id] = c
	s.mu.Unlock()
	s.events.publish(topicCreate, &events.TaskCreate{
		ContainerID: r.ID, Bundle: r.Bundle, Rootfs: r.Rootfs, Pid: c.pid,
		IO: &events.TaskIO{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal},
	})
	go c.watch(c.first)
	return &task.CreateTaskResponse{Pid: c.pid}, nil
}

// beginCreate returns a context that abortCreate can end, and what to call when the Create is over.
func (s *service) beginCreate(ctx context.Context, id string) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	over := make(chan struct{})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used, s.creating[id] = true, func() { cancel(); <-over }
	return ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.creating, id)
		cancel()
		close(over)
	}
}

// abortCreate returns once the container is not being created. When containerd's client goes away during a Create, a
// Delete is the only word that the shim gets of it.
func (s *service) abortCreate(id string) {
	s.mu.Lock()
	abort := s.creating[id]
	s.mu.Unlock()
	if abort != nil {
		abort()
	}
}

// create leaves in c whatever it has made, for teardown to undo.
func (s *service) create(ctx context.Context, c *container, r *task.CreateTaskRequest) (err error) {
	if c.spec, err = readSpec(r.Bundle); err != nil {
		return err
	}
	onOOM := func() { s.events.publish(topicOOM, &events.TaskOOM{ContainerID: c.id}) }
	if c.box, err = s.backend.add(ctx, c, r, onOOM); err != nil {
		return err
	}

	// The guest boots meanwhile.
	c.pid = uint32(c.box.Pid())
	c.record.Pid, c.record.Hooked = c.pid, true
	if err := c.record.save(); err != nil {
		return err
	}
	//nolint:staticcheck // Deprecated, but Docker attaches the network with one.
	if err := c.record.runHooks(ctx, c.spec, "prestart", c.spec.Hooks.Prestart, specs.StateCreating); err != nil {
		return err
	}
	if err := c.record.runHooks(ctx, c.spec, "createRuntime", c.spec.Hooks.CreateRuntime, specs.StateCreating); err != nil {
		return err
	}
	if c.first.stdio, err = openStdio(ctx, c.first.paths, s.namespace, c.id); err != nil {
		return err
	}
	c.first.guest, err = c.box.Create(ctx, c.first.stdio.IO)
	return err
}

// teardown undoes as much of a container as exists, and the sandbox with its last one. The caller
// holds s.lifecycle, and c is not in s.containers.
func (s *service) teardown(ctx context.Context, c *container) (err error) {
	last := s.isEmpty()
	if last {
		s.backend.close()
	}
	if c.box != nil {
		err = c.box.Close()
	}
	for _, p := range c.processes() {
		p.close()
	}
	if c.files != nil {
		c.files.Close()
	}
	c.recordMu.Lock()
	defer c.recordMu.Unlock()
	c.released = true
	return errors.Join(err, c.record.release(context.WithoutCancel(ctx), last))
}
