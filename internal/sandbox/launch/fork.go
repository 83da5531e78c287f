package launch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
	"github.com/agentbox/agentbox/policy"
	"github.com/agentbox/agentbox/vmm"
)

// slowestRestore, in bytes a second, adds to the time that a fork's guest has to answer.
const slowestRestore = 20 * mib

// PlanFork plans to restore a snapshot's VM, with the programs that it was saved by. A restored guest needs all of
// its mounts at once, so the VM starts only when those arrive on shared. They stay the caller's to close.
func (h Host) PlanFork(r Request, from *snapshot.Snapshot, shared <-chan map[string]*os.File) (*Plan, error) {
	best, size, err := h.checkFork(r, from)
	if err != nil {
		return nil, err
	}
	accelerator, err := h.savedAccelerator(from.Machine, best)
	if err != nil {
		return nil, from.Refuse(err)
	}
	config := h.vmConfig(accelerator, size)
	config.Tree, config.Restore, config.PCI = vmm.Tree(from.Tree()), from.VM(), from.Machine.PCI
	launcher := func(life context.Context, slot guest.Slot) (*guest.Conn, error) {
		if r.Cache != nil {
			if err := r.Cache.Replace(func(f *os.File) error { return vmm.CopyDisk(life, config, f) }); err != nil {
				return nil, err
			}
			config.KeepDisk, config.DiskFile = true, r.Cache.File()
		}
		select {
		case config.Shared = <-shared:
		case <-life.Done():
			return nil, context.Cause(life)
		}
		patience := bootTimeout + time.Duration(from.Size/slowestRestore)*time.Second
		conn, err := guest.Connect(life, slot, config, patience, guest.Reconnect(from.ResetToken))
		if err != nil {
			return nil, from.Refuse(err)
		}
		return conn, nil
	}
	return &Plan{Accelerator: accelerator, Size: size, launcher: launcher, hasCache: r.Cache != nil, pci: config.PCI}, nil
}

// PlanRestart plans a new VM of a snapshot's size, for a fork that has run before. Its files have moved on from
// the snapshot's memory.
func (h Host) PlanRestart(ctx context.Context, r Request, from *snapshot.Snapshot) (*Plan, error) {
	best, size, err := h.checkFork(r, from)
	if err != nil {
		return nil, err
	}
	return h.planFresh(ctx, best, size, r.Cache), nil
}

// checkFork returns the host's best accelerator and the saved VM's size, unless the request is for what that does not have.
func (h Host) checkFork(r Request, from *snapshot.Snapshot) (vmm.Accelerator, Size, error) {
	best, err := h.Accelerator()
	if err != nil {
		return "", Size{}, err
	}
	own, asked := Size{from.Machine.CPUs, from.Machine.Memory, from.Machine.Disk}, r.Policy.VM()
	wanted := sizeFor(asked, r.Limits, h.Config.VM)
	if asked.CPUs != 0 && wanted.CPUs != own.CPUs || asked.Memory != 0 && wanted.Memory != own.Memory || asked.Disk != 0 && wanted.Disk != own.Disk {
		err = fmt.Errorf("its VM has %d CPUs, %v of memory and a disk of %v, and cannot be resized; remove the %svm.* settings",
			own.CPUs, policy.Size(own.Memory), policy.Size(own.Disk), policy.AnnotationPrefix)
	} else {
		err = errors.Join(own.Admits(r.Limits), r.Policy.CheckVM(policy.VMRequest{CPUs: own.CPUs, Memory: own.withoutReserve(), Disk: policy.Size(own.Disk)}))
	}
	if err != nil {
		return "", Size{}, from.Refuse(err)
	}
	return best, own, nil
}

// savedAccelerator returns a saved VM's, if the host, whose best is given, can and may use it.
func (h Host) savedAccelerator(saved snapshot.Machine, best vmm.Accelerator) (vmm.Accelerator, error) {
	offered := vmm.Instructions()
	lost := slices.DeleteFunc(slices.Clone(saved.Instructions), func(name string) bool { return slices.Contains(offered, name) })
	own := vmm.Accelerator(saved.Accelerator)
	switch {
	case saved.Processor != vmm.Processor():
		return "", fmt.Errorf("it was saved on a %s, and this host has a %s", saved.Processor, vmm.Processor())
	case len(lost) > 0:
		return "", fmt.Errorf("its programs may use %v, which this host's CPU does not offer; look at the microcode and the kernel's options, or save it anew", lost)
	case own == vmm.KVM && best != vmm.KVM:
		return "", errors.New("it was saved under KVM, which cannot boot a guest here now; run `agentbox doctor`")
	case own != vmm.KVM && !h.Config.VM.AllowEmulation:
		return "", errors.New("it was saved under emulation, which needs allow_emulation = true under [vm]")
	}
	return own, nil
}

// Machine describes the VM for a snapshot.
func (p *Plan) Machine() snapshot.Machine {
	m := snapshot.Machine{Accelerator: string(p.Accelerator), Processor: vmm.Processor(), CPUs: p.Size.CPUs, Memory: p.Size.Memory, Disk: p.Size.Disk, Cache: p.hasCache, PCI: p.pci}
	if p.Accelerator == vmm.KVM {
		m.Instructions = vmm.Instructions()
	}
	return m
}
