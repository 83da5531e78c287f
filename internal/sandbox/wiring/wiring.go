// Package wiring puts a sandbox together from its parts, and takes it apart again.
//
// A sandbox's processes, mounts, sockets and disk all end with the calling process. Only its cgroup
// and the file of its control socket can outlive a crash, besides the log, state and cache that are meant to.
package wiring

import (
	"context"
	"net"
	"slices"
	"sync"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/host/cgroup"
	"github.com/agentbox/agentbox/internal/network/ask"
	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/sandbox/cache"
	"github.com/agentbox/agentbox/internal/sandbox/control"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/sandbox/launch"
	"github.com/agentbox/agentbox/internal/sandbox/live"
	"github.com/agentbox/agentbox/internal/sandbox/mounts"
	"github.com/agentbox/agentbox/internal/sandbox/network"
	"github.com/agentbox/agentbox/internal/sandbox/services"
	"github.com/agentbox/agentbox/internal/version"
	"github.com/agentbox/agentbox/policy"
)

// Box is a sandbox with all of its parts. The caller keeps its methods from running at once.
type Box struct {
	config Config
	origin origin
	phases phases

	// Start sets these.
	vm        *launch.Plan
	secrets   network.Secrets
	policy    *live.Policy
	audit     *audit.Log
	guest     *guest.Guest
	sandbox   *sandbox.Sandbox
	share     *mounts.Share
	network   *network.Network
	relays    *services.Relays
	questions *ask.Queue
	hook      *ask.Hook
	// activity is shared, since looking for it clears it.
	activity *services.Activity
	// cache is nil unless the VM's disk outlasts it.
	cache *cache.Disk
	// cleanups undo what has been set up, and are run last first.
	cleanups []func()

	mu sync.Mutex
	// created has the containers that the guest has, oldest first.
	created []*container
}

// Open prepares a sandbox, and starts nothing. If it is a fork, it checks the snapshot.
func Open(ctx context.Context, c Config) (*Box, error) {
	b := &Box{config: c, origin: image{}, phases: phases{last: c.Began}}
	if c.Policy.From() == "" {
		return b, nil
	}
	f, err := openFork(ctx, c)
	if err != nil {
		return nil, err
	}
	b.origin = f
	b.onClose(f.close)
	return b, nil
}

// Config returns what the sandbox was opened with.
func (b *Box) Config() Config { return b.config }

func (b *Box) onClose(cleanup func()) { b.cleanups = append(b.cleanups, cleanup) }

// Close stops the VM at once, and releases all else. Processes that were running get the status of a SIGKILL.
func (b *Box) Close() {
	for _, cleanup := range slices.Backward(b.cleanups) {
		cleanup()
	}
	b.cleanups = nil
}

// Start returns while the VM boots. It moves the calling process into the sandbox's cgroup, which the caller must
// remove in the end, also if Start fails.
func (b *Box) Start(ctx context.Context) (err error) {
	c := b.config
	if err := b.openCache(ctx); err != nil {
		return err
	}
	if err := watchCaches(); err != nil {
		log.G(ctx).WithError(err).Warn("the caches of removed containers stay until `agentbox prune`")
	}
	if b.vm, err = b.origin.planVM(ctx, c.Host, launch.Request{Policy: c.Policy, Limits: c.Limits, Cache: b.cache}); err != nil {
		return err
	}
	if b.secrets, err = b.origin.secrets(c.Policy); err != nil {
		return err
	}
	for _, warning := range c.Policy.Warnings() {
		log.G(ctx).Warn(warning)
	}
	log.G(ctx).WithFields(log.Fields{"accelerator": b.vm.Accelerator, "cpus": b.vm.Size.CPUs, "memory": policy.Size(b.vm.Size.Memory)}).Info("starting a VM")
	b.phases.end(sandbox.FirstID, "plan")
	if err := c.Cgroup.Join(b.hostLimits(&c.Plan.Resources)); err != nil {
		return err
	}
	if err := b.openRecords(log.G(ctx)); err != nil {
		return err
	}
	b.phases.end(sandbox.FirstID, "cgroup")
	return b.startGuest()
}

func (b *Box) hostLimits(r *specs.LinuxResources) cgroup.Limits {
	limits := b.vm.Size.HostLimits(r)
	if b.config.Pod {
		limits.CPUs, limits.Spec = 0, &specs.LinuxResources{}
	}
	return limits
}

// openRecords restores the policy and opens the log. A sandbox does not run without either.
func (b *Box) openRecords(logger *log.Entry) (err error) {
	c := b.config
	if b.policy, err = live.Restore(c.Files().State, c.Container, b.origin.policy(c.Policy)); err != nil {
		return err
	}
	b.onClose(func() {
		if err := b.policy.Close(); err != nil {
			logger.Warn(err)
		}
	})
	b.audit, err = audit.Open(audit.Config{
		Path: c.Files().Log, Sandbox: c.Container.ID, Sink: c.Host.Config.Audit.Sink,
		Warn: func(err error) { logger.Warn(err) },
	})
	if err != nil {
		return err
	}
	b.onClose(func() {
		if err := b.audit.Close(); err != nil {
			logger.Warn(err)
		}
	})
	phase := audit.Sealed
	if b.policy.Current().InSetup() {
		phase = audit.Setup
	}
	b.audit.Add(audit.Record{Source: audit.Host, Kind: audit.KindStart, Boot: audit.Boot{
		Name: c.Name, Namespace: c.Container.Namespace, Docker: c.Container.Docker, Accelerator: string(b.vm.Accelerator),
		CPUs: b.vm.Size.CPUs, Memory: b.vm.Size.Memory, Phase: phase, Release: version.Version, From: c.Policy.From(),
	}})
	return nil
}

// startGuest starts the VM, and connects it to all else.
func (b *Box) startGuest() (err error) {
	c := b.config
	if b.guest, err = b.vm.Start(c.Cgroup); err != nil {
		return err
	}
	b.sandbox = sandbox.New(b.guest, sandbox.Config{Name: b.name(), Pod: c.Pod, LastID: b.origin.lastID(), Cache: b.cache != nil, Log: b.audit.Add})
	b.openQuestions()
	b.network, err = network.Open(network.Config{
		Sandbox: b.sandbox, Guest: b.guest, Plan: c.Plan, Policy: b.policy.Current, Host: c.Host.Config.Network, Secrets: b.secrets, Log: b.audit.Add,
		PublishOnly: c.Managed,
		Ask:         b.questions.Ask,
	})
	if err != nil {
		b.guest.Close()
		return err
	}
	b.onClose(b.network.Close)
	b.share = mounts.NewShare(b.guest, c.Files().Held, b.audit.Add)
	b.relays = services.NewRelays(b.sandbox, b.guest, b.audit.Add)
	b.activity = services.NewActivity(b.guest, b.sandbox.InUse, b.network.InUse, b.relays.InUse)
	b.sandbox.Run(peripherals{b})

	// The control socket answers until the held writes and the log are complete.
	var server *control.Server
	var workers sync.WaitGroup
	b.onClose(func() {
		b.sandbox.Close()
		workers.Wait()
		b.relays.Wait()
		b.share.Close()
		if server != nil {
			server.Close()
		}
	})
	b.policy.Attach(b.questions.SetPolicy, b.audit.Add)
	if err := services.SealIfOverdue(b.policy); err != nil {
		return err
	}
	if server, err = control.Serve(c.Files().Socket, controlled{b}); err != nil {
		return err
	}
	b.startServices(&workers)
	return nil
}

func (b *Box) startServices(workers *sync.WaitGroup) {
	s, g, seals := b.sandbox, b.guest, services.SealRequests(b.guest)
	expiry := services.Expiry{TTL: b.config.Policy.TTL(), Idle: b.config.Policy.Idle(), Activity: b.activity}
	services.LogPrograms(g, b.audit.Add)
	workers.Go(func() { services.SyncLoop(s, g, b.network.Sync) })
	workers.Go(func() { services.AnnounceEdits(s, g, b.share.Edits(), b.share.Invalidate) })
	workers.Go(func() { services.InvalidateCache(s, g, b.share.Stale(), b.share.Invalidate) })
	workers.Go(func() { services.SealOnTime(g, b.policy) })
	workers.Go(func() { services.AnswerSeals(s, g, b.policy, seals) })
	workers.Go(func() { services.Expire(s, g, expiry) })
	workers.Go(func() { b.hook.Run(g.Life(), b.questions.List) })
	workers.Go(func() { services.FreeStartGarbage(g) })
	if b.cache != nil {
		// An engine can keep the shim of a container that has stopped.
		workers.Go(func() { <-g.Done(); b.cache.Close() })
	}
}

// name is how the agentbox command is told of the sandbox.
func (b *Box) name() string {
	return boxes.Box{ID: b.config.Container.ID, Name: b.config.Name}.String()
}

// peripherals implements sandbox.Peripherals.
type peripherals struct{ *Box }

func (p peripherals) ReplaceNIC(nic net.Conn) { p.network.ReplaceNIC(nic) }
func (p peripherals) CloseWorkspaces()        { p.share.CloseGuards() }

func (p peripherals) Drain(ctx context.Context) {
	var both sync.WaitGroup
	both.Go(func() { p.relays.Drain(ctx) })
	p.network.Drain(ctx)
	both.Wait()
}

func (p peripherals) CloseNetwork() {
	p.relays.Disconnect()
	p.network.Disconnect()
}
