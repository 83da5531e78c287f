// Package launch chooses a sandbox's VM and starts it, in one of four ways: it boots one, restores a template,
// takes a spare that is running already, or forks a snapshot.
package launch

import (
	"context"
	"fmt"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentbox/agentbox/internal/host/cgroup"
	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/sandbox/cache"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/policy"
	"github.com/agentbox/agentbox/vmm"
)

// These are generous, because an emulated guest on a busy host is slow.
const (
	restoreTimeout = 30 * time.Second
	bootTimeout    = 2 * time.Minute
)

// Request is what decides a VM's size and disk.
type Request struct {
	Policy *policy.Policy
	// Limits size the VM, where the policy does not.
	Limits *specs.LinuxResources
	// Cache, if set, is to be the scratch disk. It is the VM's to use until the guest is ready.
	Cache *cache.Disk
}

// Plan is a VM that the host is willing to start.
type Plan struct {
	Accelerator vmm.Accelerator
	Size        Size

	launcher      guest.Launcher
	hasCache, pci bool
	// spareConfig is what a spare must have been made with to serve instead. It is nil if none can.
	spareConfig *vmm.Config
}

// Plan plans a new VM. If there is no template for it yet, it has one made for the next start, so the
// calling process must not have joined the sandbox's cgroup.
func (h Host) Plan(ctx context.Context, r Request) (*Plan, error) {
	accelerator, err := h.Accelerator()
	if err != nil {
		return nil, err
	}
	size := sizeFor(r.Policy.VM(), r.Limits, h.Config.VM)
	if err := r.Policy.CheckVM(size.charged(r.Policy.VM(), r.Limits)); err != nil {
		return nil, fmt.Errorf("the container's limits size its VM: %w", err)
	}
	if err := size.checkStartable(hostMemory()); err != nil {
		return nil, err
	}
	return h.planFresh(ctx, accelerator, size, r.Cache), nil
}

func (h Host) planFresh(ctx context.Context, accelerator vmm.Accelerator, size Size, disk *cache.Disk) *Plan {
	config, start := h.vmConfig(accelerator, size), starter(boot)
	config.KeepDisk = disk != nil
	if template, ok := findTemplate(log.G(ctx), config); ok {
		start = func(config vmm.Config, handshake guest.Handshake) guest.Launcher {
			return restore(config, template, handshake)
		}
	}
	if disk != nil {
		return &Plan{Accelerator: accelerator, Size: size, launcher: withCache(disk, config, start), hasCache: true, pci: config.PCI}
	}
	return &Plan{Accelerator: accelerator, Size: size, launcher: start(config, initialize(config)), spareConfig: &config, pci: config.PCI}
}

// Start returns while the VM starts. The calling process must be in the sandbox's cgroup.
func (p *Plan) Start(group *cgroup.Group) (*guest.Guest, error) {
	if g := takeSpare(p.spareConfig, group); g != nil {
		return g, nil
	}
	return guest.Start(p.launcher)
}

func initialize(config vmm.Config) guest.Handshake { return guest.Initialize(maxInodes(config.Memory)) }

func boot(config vmm.Config, handshake guest.Handshake) guest.Launcher {
	return func(life context.Context, slot guest.Slot) (*guest.Conn, error) {
		return guest.Connect(life, slot, config, bootTimeout, handshake)
	}
}

// restore restores a VM from a template, and boots one if that fails.
func restore(config vmm.Config, template vmm.Template, handshake guest.Handshake) guest.Launcher {
	return func(life context.Context, slot guest.Slot) (*guest.Conn, error) {
		restored := config
		restored.Restore = template.Dir
		intact := make(chan error, 1)
		go func() { intact <- template.Check(life) }()
		conn, fault := guest.Connect(life, slot, restored, restoreTimeout, func(life context.Context, c *guest.Conn) error {
			if err := <-intact; err != nil {
				return err
			}
			return handshake(life, c)
		})
		if fault == nil || life.Err() != nil {
			return conn, fault
		}
		log.L.WithError(fault).Warn("could not restore the template, so the VM boots afresh")
		conn, err := boot(config, handshake)(life, slot)
		if err == nil { // Otherwise the trouble is this sandbox's own.
			template.Reject(fault)
		}
		return conn, err
	}
}

// stopOnFullDisk is for a VM that has nobody's work in it. A sandbox's waits for room instead.
func stopOnFullDisk(g *guest.Guest) (cancel func()) {
	stop := func(full bool) {
		if full {
			g.Stop(fmt.Errorf("write to the scratch disk in %s: no space left on device", paths.State))
		}
	}
	cancel = g.Subscribe(guest.Events{DiskFull: stop})
	stop(g.DiskFull())
	return cancel
}
