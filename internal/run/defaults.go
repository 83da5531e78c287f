package run

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/sandbox/launch"
	"github.com/agentbox/agentbox/policy"
	"github.com/agentbox/agentbox/vmm"
)

const (
	gib = policy.Size(1 << 30)
	// agentMemory is what Claude Code asks for.
	agentMemory, maxMemory = 4 * gib, 16 * gib
	memoryStep             = gib / 4
	maxCPUs                = 8
)

// complete adds the defaults, and refuses what the shim would, before anything is pulled or made.
func (p *Plan) complete(ctx context.Context) (err error) {
	if p.policy, err = p.Policy(); err != nil {
		return err
	}
	p.required = maps.Clone(p.Spec.Annotations)
	memory := hostMemory()
	// A guest fills a table of its pages as it boots, which is slow under emulation.
	if p.Config.VM.AllowEmulation {
		if accelerator, _ := p.accelerator(); accelerator == vmm.Emulation {
			memory = min(memory, agentMemory)
		}
	}
	p.offerSize(memory, runtime.NumCPU())
	for _, offer := range p.offers {
		p.consider(offer)
	}
	p.offers = nil
	if err := p.addSafeguards(ctx); err != nil {
		return err
	}
	for _, m := range p.Spec.Mounts {
		if m.Source == p.Project.Root || m.Source == p.Project.Repository {
			if err := p.policy.CheckWorkspace(m.Source, true, p.policy.Workspace().Mode == policy.ReadOnly); err != nil {
				return fmt.Errorf("cannot mount %s: %w", m.Source, err)
			}
		}
	}
	p.addListedPorts()
	for _, port := range p.Ports {
		err = errors.Join(err, p.policy.CheckPublish(port.Guest))
	}
	return err
}

// accelerator returns how the host runs a VM, or why it cannot.
func (p *Plan) accelerator() (vmm.Accelerator, error) {
	host, err := launch.Installed()
	if err != nil {
		return "", err
	}
	host.Config, host.ConfigPath = p.Config, p.Spec.Config
	return host.Accelerator()
}

// consider takes an offer, if the policy is valid with it.
func (p *Plan) consider(offer map[string]string) (taken bool) {
	with := maps.Clone(p.Spec.Annotations)
	for key, value := range offer {
		if _, has := with[key]; has && policy.IsSingleValued(key) {
			return false
		}
		annotate(with, key, value)
	}
	judged, err := p.judge(with)
	if err == nil {
		p.Spec.Annotations, p.policy = with, judged
	}
	return err == nil
}

// addListedPorts publishes the single ports in ingress, since nothing else would open them.
func (p *Plan) addListedPorts() {
	published := map[uint16]bool{}
	for _, port := range p.Ports {
		published[port.Guest] = true
	}
	for entry := range strings.SplitSeq(p.policy.Summary().Ingress, ",") {
		if n, err := strconv.ParseUint(entry, 10, 16); err == nil && !published[uint16(n)] {
			p.Ports = append(p.Ports, Port{Host: uint16(n), Guest: uint16(n)})
		}
	}
}

// offerSize offers the largest VM that suits the host and is within its limits, unless its default is larger.
func (p *Plan) offerSize(memory policy.Size, cpus int) {
	offer := func(key, value string) bool {
		_, err := p.judge(pairs(key, value))
		if err == nil {
			p.Offer(key, value)
		}
		return err == nil
	}
	asked, defaults := p.policy.VM(), p.Config.VM
	// A default that is enough for an agent is the host's own choice, and the one that its pool has.
	if asked.Memory == 0 && defaults.Memory < agentMemory {
		for size := memoryFor(memory); size > defaults.Memory && !offer("vm.memory", size.String()); {
			size -= memoryStep
		}
	}
	if asked.CPUs == 0 && defaults.Pool == 0 {
		for n := min(cpus, maxCPUs); n > defaults.CPUs && !offer("vm.cpus", strconv.Itoa(n)); {
			n--
		}
	}
}

// memoryFor returns half of the host's memory, within bounds. A guest takes it only as it uses it.
func memoryFor(host policy.Size) policy.Size {
	if host < agentMemory {
		return host * 3 / 4 / memoryStep * memoryStep
	}
	return min(max(host/2/gib*gib, agentMemory), maxMemory)
}

func hostMemory() policy.Size {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // It fails only for a bad pointer.
	return policy.Size(info.Totalram) * policy.Size(info.Unit)
}
