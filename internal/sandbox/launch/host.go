package launch

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/network/gateway"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/policy"
	"github.com/agentbox/agentbox/vmm"
)

// Host is this machine's installation of agentbox.
type Host struct {
	Tree   vmm.Tree
	Config *policy.Config
	// ConfigPath is the file that Config was read from, if that was not the default one.
	ConfigPath string
}

// Installed returns the host that the running program is part of, without its configuration.
func Installed() (Host, error) {
	tree, err := vmm.InstalledTree()
	return Host{Tree: tree}, err
}

// KVM returns the probe that tells whether KVM can boot a guest on this host.
func (h Host) KVM() vmm.KVMProbe {
	return vmm.KVMProbe{Tree: h.Tree, Memo: filepath.Join(paths.Run, "kvm.json"), Boot: func() error {
		_, err := h.TryBoot(vmm.KVM)
		return err
	}}
}

// Accelerator returns KVM if it works, and otherwise emulation if the configuration allows it.
func (h Host) Accelerator() (vmm.Accelerator, error) {
	// A broken installation is no fault of KVM's.
	if err := h.Tree.Check(); err != nil {
		return "", err
	}
	err := h.KVM().Result()
	switch {
	case err == nil:
		return vmm.KVM, nil
	case h.Config.VM.AllowEmulation:
		return vmm.Emulation, nil
	}
	file := h.ConfigPath
	if file == "" {
		file = policy.DefaultConfigPath
	}
	return "", fmt.Errorf("KVM cannot boot a guest on this host (%s); fix that and run `agentbox doctor`, or accept "+
		"a slower and weaker sandbox with allow_emulation = true under [vm] in %s", Brief(err), file)
}

// Brief returns the text of an error from a launch, without the console's lines that may follow it.
func Brief(err error) string { return guest.Brief(err) }

// Shim returns the path of the installation's shim.
func (h Host) Shim() string { return h.Program("containerd-shim-agentbox-v1") }

// Program returns the path of one of the installation's programs.
func (h Host) Program(name string) string { return filepath.Join(string(h.Tree), "../../bin", name) }

// TryBoot boots a guest with no container, shuts it down again, and returns its kernel's release.
func (h Host) TryBoot(accelerator vmm.Accelerator) (string, error) {
	config := h.vmConfig(accelerator, Size{CPUs: 1, Memory: 128 * mib, Disk: 64 * mib})
	g, err := guest.Start(boot(config, initialize(config)))
	if err != nil {
		return "", err
	}
	defer g.Close()
	stopOnFullDisk(g)
	if err := g.WaitReady(context.Background()); err != nil {
		return "", err
	}
	return g.Kernel(), nil
}

func (h Host) vmConfig(accelerator vmm.Accelerator, s Size) vmm.Config {
	return vmm.Config{
		Tree: h.Tree, Accelerator: accelerator, CPUs: s.CPUs, Memory: s.Memory, Disk: s.Disk,
		DiskDir: paths.State, MAC: gateway.GuestMAC, MTU: gateway.MTU, PCI: true,
	}
}

func (h Host) defaultVM() (vmm.Config, error) {
	accelerator, err := h.Accelerator()
	return h.vmConfig(accelerator, sizeFor(policy.VMRequest{}, &specs.LinuxResources{}, h.Config.VM)), err
}
