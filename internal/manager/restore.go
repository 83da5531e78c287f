package manager

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"time"

	tasks "github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/leases"

	"github.com/agentbox/agentbox/internal/host/engine"
	"github.com/agentbox/agentbox/internal/sandbox/live"
	"github.com/agentbox/agentbox/policy"
)

// FromAnnotation names the snapshot that a sandbox starts from.
const FromAnnotation = policy.AnnotationPrefix + "from"

// Rewind stops the sandbox, drops its files, and has its next start resume a snapshot. It keeps its name, log, seal
// and live rules. After a failure it can be called again.
func (s *Sandbox) Rewind(ctx context.Context, snapshot string) (*Sandbox, error) {
	if err := s.Stop(ctx, 0); err != nil {
		return nil, err
	}
	ctx, release, err := s.m.client.WithLease(s.m.Context(ctx), leases.WithRandomID(), leases.WithExpiration(time.Hour))
	if err != nil {
		return nil, fmt.Errorf("rewind %s: %w", s.Spec.Name, err)
	}
	defer func() { _ = release(context.WithoutCancel(ctx)) }()

	// The image's name may have moved on to another image, so the layers are those of the old root.
	snapshots := s.m.client.SnapshotService(s.container.Snapshotter)
	old, err := snapshots.Stat(ctx, s.container.SnapshotKey)
	if err != nil {
		return nil, fmt.Errorf("find the files of %s: %w", s.Spec.Name, err)
	}
	next := *s
	next.container.SnapshotKey = s.Spec.Name + "-" + rand.Text()
	if _, err := snapshots.Prepare(ctx, next.container.SnapshotKey, old.Parent); err != nil {
		return nil, fmt.Errorf("prepare the image %s: %w", s.Spec.Image, err)
	}
	next.Spec.Annotations = map[string]string{}
	maps.Copy(next.Spec.Annotations, s.Spec.Annotations)
	next.Spec.Annotations[FromAnnotation] = snapshot
	if err := errors.Join(next.store(ctx, &next.container), live.ForgetResumed(s.Box().State)); err != nil {
		return nil, err
	}
	saved, err := next.save(ctx, "spec", "extensions", "snapshotkey")
	if err != nil {
		return nil, err
	}
	_ = s.removeRoot(ctx) // Nothing refers to it any more, so containerd collects it if this fails.
	return saved, nil
}

// InheritRules gives a sandbox that has never run the seal and the live rules of another.
func (s *Sandbox) InheritRules(from *Sandbox) error {
	owner := engine.Container{Containerd: s.m.options.Address, Namespace: s.m.options.Namespace, ID: s.container.ID, Created: s.Created.UnixNano()}
	return live.Copy(from.Box().State, s.Box().State, owner)
}

// SetNotes returns the sandbox with other [Spec.Notes], at any time.
func (s *Sandbox) SetNotes(ctx context.Context, notes []byte) (*Sandbox, error) {
	ctx, next := s.m.Context(ctx), *s
	next.Spec.Notes = notes
	if err := next.store(ctx, &next.container); err != nil {
		return nil, err
	}
	return next.save(ctx, "extensions")
}

// Freeze stops the sandbox's processes where they are.
func (s *Sandbox) Freeze(ctx context.Context) error {
	_, err := s.m.client.TaskService().Pause(s.m.Context(ctx), &tasks.PauseTaskRequest{ContainerID: s.container.ID})
	return shimError(err)
}

// Thaw undoes Freeze, if the sandbox is frozen.
func (s *Sandbox) Thaw(ctx context.Context) error {
	// The status is not asked first: this waits for the Freeze of a client that has been killed, and that would not.
	_, err := s.m.client.TaskService().Resume(s.m.Context(ctx), &tasks.ResumeTaskRequest{ContainerID: s.container.ID})
	if task, _ := s.task(ctx); task.GetStatus() == tasktypes.Status_RUNNING {
		return nil
	}
	return shimError(err)
}
