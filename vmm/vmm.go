// Package vmm runs microVMs: QEMU for the machine and virtiofsd for its files, each in a jail.
//
// Every VM has the same devices and the same kernel command line. Whatever is particular to a
// container reaches the guest later, over the control port.
package vmm

import (
	"context"
	"net"
	"os"
	"time"

	"github.com/agentbox/agentbox/vmm/sparse"
)

// Accelerator is what executes the guest's instructions.
type Accelerator string

const (
	// KVM is hardware virtualization.
	KVM Accelerator = "kvm"
	// Emulation is QEMU's translator. It is slower than KVM, and QEMU does not support it as a security boundary.
	Emulation Accelerator = "emulation"
)

// Config describes a VM.
type Config struct {
	Tree        Tree
	Accelerator Accelerator
	CPUs        int
	// Memory and Disk are in bytes. Disk is the size of the scratch disk, which starts empty.
	Memory, Disk int64
	// PCI puts the devices on PCI, where an interrupt reaches a guest on KVM without an exit to QEMU. Otherwise
	// they are virtio-mmio devices, as those of the first release's snapshots are.
	PCI bool `json:",omitempty"`
	// DiskDir is a directory on the file system that is to store the scratch disk. The disk has no
	// name there, so it cannot outlive the VM.
	DiskDir string
	// KeepDisk is for a scratch disk that does outlive it, and so honours the guest's flushes. That is DiskFile,
	// which is used as it is, also with Restore, and stays the caller's to close. Without one, the disk is blank.
	KeepDisk bool     `json:",omitempty"`
	DiskFile *os.File `json:"-"`
	MAC      net.HardwareAddr
	MTU      int
	// NIC is one end of a [SocketPair], and stays the caller's to close. It carries the guest's Ethernet
	// frames, each after its length as 4 big-endian bytes.
	NIC *os.File `json:"-"`
	// Restore, if set, is the directory of a VM that was saved with the same settings.
	Restore string
	// Shared is attached before the guest runs, as that VM had it. The mounts stay the caller's to close.
	Shared map[string]*os.File `json:"-"`
	// OnDiskFull, if set, is called with true when the VM has paused because DiskDir has no room for a write
	// to the scratch disk, and with false when it runs again. It must not block.
	OnDiskFull func(full bool) `json:"-"`
}

// DiskSize returns the scratch disk's exact size.
func (c Config) DiskSize() int64 { return c.Disk &^ (1<<20 - 1) }

// VM is a running virtual machine. It ends with the process that started it, at the latest.
//
// All methods may be called concurrently. Attach, Cover, Detach and Save may fail while it is suspended,
// and once Done is closed.
type VM interface {
	// Control is the host's end of the guest's virtio-serial port.
	Control() net.Conn

	// Attach shows the guest a detached mount, made by open_tree(2), under a name at the top of the
	// share. Whatever is read-only in the mount stays so, whatever the guest does.
	Attach(name string, mount *os.File) error
	// Cover puts a detached mount over a path, which may contain no links, beneath an attached name.
	Cover(name, path string, mount *os.File) error
	// Detach removes a name from the share. Files that the guest has open stay open.
	Detach(name string) error
	// MaxInodes is how many of the share's files and directories the guest can cache at once.
	MaxInodes() uint64

	// Save pauses the VM, writes it to an empty directory and calls meanwhile. The VM then carries on, also
	// after a failure, which may be a [*DeletedFileError]. The files are not yet synced to disk.
	Save(ctx context.Context, dir string, progress sparse.Progress, meanwhile func(context.Context) error) error
	// SaveTree makes a directory a Tree that can restore this VM, whatever has been installed since it started.
	SaveTree(ctx context.Context, dir string, progress sparse.Progress) error
	// Suspend moves the VM's memory to disk and, unless the guest has a deleted file open, ends its
	// processes. Writes to Control then wait. If it fails, the VM carries on.
	Suspend(ctx context.Context) error
	// Resume undoes Suspend. If nic is not nil, it carries the guest's frames from now on.
	Resume() (nic net.Conn, err error)

	// CPUTime returns how much the machine and the share's server have used since they last started. It is
	// valid once the guest has mounted the share.
	CPUTime() (guest, share time.Duration)
	// Pids lists the processes that make up the VM.
	Pids() []int
	// Done is closed once the VM has stopped and its processes are gone.
	Done() <-chan struct{}
	// Err says why the VM stopped. It is nil until Done is closed.
	Err() error
	// Console returns the last lines of the guest's console and its helpers' messages, made safe to print.
	Console() string
	// Close stops the VM at once, without asking the guest, and waits for Done.
	Close()
}
