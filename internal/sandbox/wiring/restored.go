package wiring

import (
	"context"
	"fmt"
	"os"

	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/sandbox/oci"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
)

// restored is the sandbox.Workload of a container that is in a snapshot. The VM is restored with the last of
// those, and their processes stay frozen until that one is started.
type restored struct {
	*container
	fork  *fork
	saved *snapshot.Container
	// shared are the VM's mounts, from Prepare until the VM has them.
	shared map[string]*os.File
}

func (r *restored) Prepare(ctx context.Context) (deferred bool, err error) {
	b, f := r.box, r.fork
	err = b.share.Restore(ctx, r.mounts, f.Snapshot, r.saved)
	if ca := b.secrets.CA; err == nil && ca != nil && f.CA == nil {
		err = r.mounts.WriteCA(ca.PEM())
	}
	if err != nil {
		return false, f.Refuse(err)
	}
	if len(b.containers())+1 < len(f.Containers) {
		r.markCreated()
		return true, nil
	}
	b.phases.end(r.id, "hooks")
	r.shared, f.restoring = b.share.Restored(), false
	f.mounts <- r.shared
	return false, nil
}

func (r *restored) Create(ctx context.Context, stdio guest.Stdio) error {
	b := r.box
	b.phases.end(r.id, "vm")
	for _, mount := range r.shared {
		mount.Close()
	}
	var all []guest.Adopted
	for _, c := range append(b.containers(), r.container) {
		all = append(all, guest.Adopted{Container: c.id, Hostname: c.member.Plan.Guest.Hostname})
	}
	if err := b.guest.Adopt(ctx, all, stdio); err != nil {
		return err
	}
	for _, c := range append(b.containers(), r.container) {
		b.share.Watch(c.mounts)
	}
	if err := r.applyLimits(ctx); err != nil {
		return err
	}
	r.markCreated()
	return nil
}

// applyLimits gives the container those that it has asked for. It keeps the others.
func (r *restored) applyLimits(ctx context.Context) error {
	limits, err := oci.GuestResources(&r.member.Plan.Resources)
	if err != nil || oci.MemoryLimit(limits) <= 0 && oci.CPULimit(limits) <= 0 && limits.Pids == nil {
		return err
	}
	return r.box.guest.UpdateContainer(ctx, r.id, limits)
}

func (r *restored) Start(ctx context.Context) error {
	return r.start(ctx, func() error {
		if err := r.box.policy.NoteResumed(r.fork.ID); err != nil {
			return fmt.Errorf("record that the container has been resumed: %w", err)
		}
		return r.box.guest.Thaw()
	})
}
