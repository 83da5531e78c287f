package mcpserver

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/agentbox/agentbox/internal/manager"
	"github.com/agentbox/agentbox/internal/run"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/internal/sandbox/inside"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
	"github.com/agentbox/agentbox/policy"
)

const maxSnapshots = 16

// Session is a client's sandbox and snapshots. It is safe for concurrent use.
type Session struct {
	m    *manager.Manager
	plan *run.Plan
	// owned is told of all that is made, for [CleanUp].
	owned io.Writer
	// ready is closed once the first sandbox runs. env is set by then.
	ready chan struct{}
	env   map[string]string

	// mu is held to save or replace the sandbox.
	mu  sync.Mutex
	box *run.Hold
	// snapshots has, for each name that the client has given, the one among the host's.
	snapshots map[string]string
}

// NewSession starts nothing. Its tools wait for Open.
func NewSession(m *manager.Manager, plan *run.Plan, owned io.Writer) *Session {
	plan.Temporary = true
	return &Session{m: m, plan: plan, owned: owned, ready: make(chan struct{}), env: map[string]string{}, snapshots: map[string]string{}}
}

// Open starts the sandbox. That can take longer than a client waits for its first answer.
func (s *Session) Open(ctx context.Context, progress io.Writer) (*run.Opened, error) {
	opened, err := s.plan.Open(ctx, s.m, progress)
	if err != nil {
		return nil, err
	}
	if err := s.own(ownedSandbox, opened.Box().Key); err != nil {
		return nil, errors.Join(err, opened.Abandon(ctx))
	}
	for _, variable := range s.plan.Command.Env {
		name, value, _ := strings.Cut(variable, "=")
		s.env[name] = value
	}
	s.box = opened.Hold
	close(s.ready)
	return opened, nil
}

func (s *Session) own(kind, name string) error {
	if _, err := fmt.Fprintln(s.owned, kind, name); err != nil {
		return fmt.Errorf("the process that cleans up has gone: %w", err)
	}
	return nil
}

func (s *Session) lock(ctx context.Context) error {
	select {
	case <-s.ready:
		s.mu.Lock()
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s *Session) inside(ctx context.Context) (inside.Sandbox, error) {
	if err := s.lock(ctx); err != nil {
		return inside.Sandbox{}, err
	}
	defer s.mu.Unlock()
	return inside.Sandbox{Socket: s.box.Box().Socket}, nil
}

func randomWord(n int) string { return strings.ToLower(rand.Text()[:n]) }

func (s *Session) snapshot(ctx context.Context, r snapshotRequest) (result snapshotResult, err error) {
	if result.Name, err = r.name(); err != nil {
		return result, err
	}
	if err := s.lock(ctx); err != nil {
		return result, err
	}
	defer s.mu.Unlock()
	old := s.snapshots[result.Name]
	if old == "" && len(s.snapshots) == maxSnapshots {
		return result, fmt.Errorf("a session has at most %d snapshots; use one of their names again", maxSnapshots)
	}
	stored := "mcp." + randomWord(16)
	if err := s.own(ownedSnapshot, stored); err != nil {
		return result, err
	}
	if _, err := s.box.Box().Socket.Save(stored, func(control.Progress) {}); err != nil {
		return result, err
	}
	if s.snapshots[result.Name] = stored; old != "" {
		_, _ = snapshot.HostStore.Remove(old) // CleanUp tries again.
	}
	return result, nil
}

// restore starts a fork, and ends the old sandbox only once that runs.
func (s *Session) restore(ctx context.Context, r snapshotRequest) (result snapshotResult, err error) {
	if result.Name, err = r.name(); err != nil {
		return result, err
	}
	if err := s.lock(ctx); err != nil {
		return result, err
	}
	defer s.mu.Unlock()
	stored := s.snapshots[result.Name]
	if stored == "" {
		return result, fmt.Errorf("there is no snapshot %q; there are %q", result.Name, slices.Sorted(maps.Keys(s.snapshots)))
	}
	old, fork := s.box, (*run.Hold)(nil)
	if fork, err = s.fork(ctx, stored); err != nil {
		return result, fmt.Errorf("the sandbox is as it was: %w", err)
	}
	s.box = fork
	err = run.Stop(context.WithoutCancel(ctx), s.m, old.Sandbox, 0)
	_, _ = old.Release(ctx) // It has just been removed.
	for _, port := range s.plan.Ports {
		_, failure := fork.Box().Socket.Publish(port.Host, port.Guest)
		err = errors.Join(err, failure)
	}
	result.Note = fmt.Sprintf("The sandbox is now %s. Whatever %s has written to the user's own copy of the project stays, until they run `agentbox undo %[2]s`. "+
		"From now on that copy gets no change until they run `agentbox apply %[1]s`. Tell them.", fork.Spec.Name, old.Spec.Name)
	if err != nil {
		result.Note += " The snapshot is restored, but: " + err.Error()
	}
	return result, nil
}

func (s *Session) fork(ctx context.Context, stored string) (*run.Hold, error) {
	spec := s.box.Spec
	spec.Name = strings.TrimRight(fmt.Sprintf("%.56s", s.plan.Spec.Name), "._-") + "-" + randomWord(6)
	spec.Annotations = maps.Clone(spec.Annotations)
	spec.Annotations[manager.FromAnnotation] = stored
	if p, err := s.plan.Policy(); err != nil || p.Workspace().Mode != policy.ReadOnly {
		delete(spec.Annotations, policy.AnnotationPrefix+"workspace")
	}
	box, err := s.m.Create(ctx, spec)
	if err != nil {
		return nil, err
	}
	// What the user has revoked must not come back at the agent's word.
	var hold *run.Hold
	if err = errors.Join(s.own(ownedSandbox, box.Box().Key), box.InheritRules(s.box.Sandbox)); err == nil {
		hold, err = run.Resume(ctx, s.m, box)
	}
	if err != nil {
		return nil, errors.Join(err, box.Purge(context.WithoutCancel(ctx)))
	}
	return hold, nil
}
