package wiring

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/sandbox/holder"
	"github.com/agentbox/agentbox/internal/sandbox/network"
	"github.com/agentbox/agentbox/internal/sandbox/oci"
	"github.com/agentbox/agentbox/internal/workspace/held"
)

// container is the sandbox.Workload of a container that the guest creates afresh.
type container struct {
	*Planned
	box    *Box
	owner  *sandbox.Container
	id     uint32
	holder *holder.Holder
	names  *network.Files
	// join has, for each type of namespace that it joins, the container that has that.
	join    map[string]uint32
	notices []string
}

// Plan opens and judges a container's files. It may precede Start.
func (b *Box) Plan(ctx context.Context, m Member) (*Planned, error) {
	return b.origin.planContainer(ctx, b.config, m)
}

// Add adds a container and gives it a pid on the host, without waiting for the guest. onOOM is as in
// sandbox.ContainerConfig.
func (b *Box) Add(p *Planned, onOOM func()) (*sandbox.Container, error) {
	plan := p.member.Plan
	if !b.network.Is(plan) {
		return nil, errors.New("the containers of a pod share one VM, so they must all join the pod's network namespace")
	}
	join, err := b.resolveJoins(plan)
	if err != nil {
		return nil, err
	}
	root, err := p.mounts.CloneRoot()
	if err != nil {
		return nil, err
	}
	defer root.Close()
	newWorkload := func(owner *sandbox.Container) (sandbox.Workload, error) {
		c := &container{Planned: p, box: b, owner: owner, id: owner.ID(), join: join, names: network.NewFiles(owner.ID(), p.mounts.NetworkFiles())}
		if b.config.Managed {
			c.names.Hostname = plan.Guest.Hostname
		}
		err := b.network.InNamespace(func() (err error) {
			c.holder, err = holder.Start(root, owner.Forward)
			return err
		})
		if err != nil {
			return nil, err
		}
		b.relays.Grant(c.id, p.mounts.Sockets())
		c.notices = slices.Concat(b.config.Policy.Notices(), p.mounts.Notices(),
			boxes.HostDirs.EarlierWrites(b.config.Container.Key(), p.mounts.Workspaces()))
		return p.workload(c), nil
	}
	return b.sandbox.NewContainer(sandbox.ContainerConfig{ID: p.id, Command: plan.Guest.Process.Args, OnOOM: onOOM, NewWorkload: newWorkload})
}

// resolveJoins finds the containers whose namespaces the plan names by way of their holders.
func (b *Box) resolveJoins(plan *oci.Plan) (map[string]uint32, error) {
	join := map[string]uint32{}
	for kind, path := range plan.Join {
		for _, c := range b.containers() {
			if path == fmt.Sprintf("/proc/%d/ns/%s", c.Pid(), kind) {
				join[string(kind)] = c.id
			}
		}
		if join[string(kind)] == 0 {
			return nil, fmt.Errorf("joining the %s namespace %s is not supported: it belongs to another kernel; "+
				"only the containers of one pod can share it", kind, path)
		}
	}
	return join, nil
}

// containers returns those that the guest has, oldest first.
func (b *Box) containers() []*container {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.created)
}

// markCreated notes that the guest has the container.
func (c *container) markCreated() {
	b := c.box
	b.phases.end(c.id, "create")
	b.network.Add(c.names)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.created = append(b.created, c)
}

func (c *container) Prepare(context.Context) (bool, error) {
	defer c.box.phases.end(c.id, "hooks")
	return false, c.box.share.Prepare(c.mounts)
}

func (c *container) Create(ctx context.Context, stdio guest.Stdio) error {
	b := c.box
	b.phases.end(c.id, "vm")
	if err := b.share.Attach(c.mounts, c.id); err != nil {
		return err
	}
	if ca := b.secrets.CA; ca != nil {
		if err := c.mounts.InstallCA(ca.PEM()); err != nil {
			return err
		}
	}
	spec, request, err := c.mounts.ForGuest()
	if err != nil {
		return err
	}
	names, err := c.names.Copies()
	if err != nil {
		return err
	}
	spec.Process = b.network.WithSecrets(spec.Process)
	request.Container, request.Join, request.Privileged = c.id, c.join, c.member.Plan.Privileged
	request.Copies = append(request.Copies, names...)
	if b.cache != nil {
		request.Cache = &api.Cache{Name: c.cacheName(), Paths: c.mounts.Cached()}
	}
	c.reportCache()
	b.share.Watch(c.mounts)
	if err := b.guest.CreateContainer(ctx, request, spec, stdio); err != nil {
		return err
	}
	c.markCreated()
	return nil
}

func (c *container) Start(ctx context.Context) error {
	return c.start(ctx, func() error { return c.box.guest.StartContainer(ctx, c.id) })
}

// start gives the guest the addresses that the engine has by now put in the namespace, and then calls run.
func (c *container) start(ctx context.Context, run func() error) error {
	b := c.box
	if err := b.network.Sync(ctx); err != nil {
		return err
	}
	if err := b.share.Sync(ctx); err != nil {
		return err
	}
	b.phases.end(c.id, "network")
	err := run()
	b.phases.end(c.id, "start")
	if c.id == sandbox.FirstID {
		log.G(ctx).WithFields(log.Fields{"sandbox": b.config.Container.ID, "restored": b.guest.Restored(), "milliseconds": b.phases.String()}).Info("started a sandbox")
	}
	return err
}

func (c *container) Exec(ctx context.Context, process uint32, spec *specs.Process, stdio guest.Stdio) error {
	// So that a command which follows `network connect` finds the network.
	if err := c.box.network.Sync(ctx); err != nil {
		return err
	}
	// Likewise for one that follows an edit on the host.
	if err := c.box.share.Sync(ctx); err != nil {
		return err
	}
	return c.box.guest.Exec(ctx, c.id, process, c.box.network.WithSecrets(spec), stdio)
}

func (c *container) PlanUpdate(r *specs.LinuxResources) (func(context.Context) error, error) {
	b := c.box
	inGuest, err := oci.GuestResources(r)
	if err != nil {
		return nil, err
	}
	if err := b.vm.Size.Admits(r); err != nil {
		return nil, err
	}
	return func(ctx context.Context) error {
		if err := b.guest.UpdateContainer(ctx, c.id, inGuest); err != nil || c.id != sandbox.FirstID {
			return err
		}
		if inGuest.CPU != nil && inGuest.CPU.Quota != nil && *inGuest.CPU.Quota < 0 {
			// The quota is lifted, which leaves the VM's own CPUs as the limit.
			r.CPU.Quota, r.CPU.Period = new(int64(b.vm.Size.CPUs)), new(uint64(1))
		}
		return b.config.Cgroup.Set(b.hostLimits(r))
	}, nil
}

func (c *container) Pid() int               { return c.holder.Pid() }
func (c *container) StartNotices() []string { return c.notices }

func (c *container) ExitNotices() []string {
	count, err := held.Count(c.box.config.Files().Held)
	if err != nil {
		log.L.Warn(err)
	}
	if count == 0 {
		return nil
	}
	writes := fmt.Sprintf("%d writes are", count)
	if count == 1 {
		writes = "1 write is"
	}
	return []string{fmt.Sprintf("%s held for review; run `agentbox diff %s`", writes, c.box.name())}
}

func (c *container) Ended() {
	c.box.relays.Revoke(c.id)
	c.holder.Close()
}

func (c *container) Close() error {
	b := c.box
	c.Ended()
	b.network.Remove(c.names)
	b.mu.Lock()
	b.created = slices.DeleteFunc(b.created, func(other *container) bool { return other == c })
	b.mu.Unlock()
	return b.share.Detach(c.mounts)
}
