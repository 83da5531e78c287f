package vmm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/jail"

	"github.com/agentbox/agentbox/vmm/sparse"
)

// A saved VM is a directory with these files. All are sparse.
const (
	savedMemory  = "memory"
	savedDisk    = "disk"
	savedDevices = "devices"
)

// ramFile is the guest's memory, in QEMU's jail. Because the caller has it too, saving and restoring
// touch only the pages in use: QEMU would read, and so allocate, every one.
const ramFile = "/ram/guest"

// hugePageSettings exists if the host's kernel has transparent huge pages.
const hugePageSettings = "/sys/kernel/mm/transparent_hugepage"

// newRAM makes the only file in a jail that a user can write to.
func newRAM(j *jail.Thread, c Config, user int) (ram *os.File, err error) {
	size := c.Memory
	options := fmt.Sprintf("mode=755,size=%d", size)
	// On KVM, the first touch of each page is an exit. An emulator would gain too little for the memory that this takes.
	if _, err := os.Stat(hugePageSettings); err == nil && c.Accelerator == KVM {
		options += ",huge=always"
	}
	err = j.Do(func() error {
		dir := filepath.Dir(ramFile)
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
		if err := unix.Mount("ram", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, options); err != nil {
			return err
		}
		if ram, err = os.OpenFile(ramFile, os.O_RDWR|os.O_CREATE, 0o600); err != nil {
			return err
		}
		return errors.Join(ram.Chown(user, user), ram.Truncate(size))
	})
	if err != nil {
		ram.Close()
		return nil, fmt.Errorf("make the guest's memory: %w", err)
	}
	return ram, nil
}

// state is a VM that is not running. A suspended one has no disk here, since it keeps its own.
type state struct{ memory, disk, devices *os.File }

func openState(dir string) (state, error) { return stateIn(dir, os.O_RDONLY) }

func stateIn(dir string, flags int) (s state, err error) {
	for name, file := range map[string]**os.File{savedMemory: &s.memory, savedDisk: &s.disk, savedDevices: &s.devices} {
		if *file, err = os.OpenFile(filepath.Join(dir, name), flags, 0o600); err != nil {
			s.close()
			return state{}, err
		}
	}
	return s, nil
}

func (s state) close() { closeAll(s.memory, s.disk, s.devices) }

// fill copies a file, unless that is nil, into one of the same size that is all hole.
func fill(ctx context.Context, to, from *os.File) error {
	if from == nil {
		return nil
	}
	toInfo, toErr := to.Stat()
	fromInfo, err := from.Stat()
	if err := errors.Join(toErr, err); err != nil {
		return err
	}
	if toInfo.Size() != fromInfo.Size() {
		return errors.New(from.Name() + " is truncated")
	}
	return sparse.Copy(ctx, to, from, nil)
}

// run greets QEMU, which is starting meanwhile. If the VM is a saved one, it loads and runs that.
func (m *machine) run(saved state, disk *os.File) error {
	if err := errors.Join(fill(m.stopping, m.ram, saved.memory), fill(m.stopping, disk, saved.disk)); err != nil {
		return err
	}
	if err := m.monitor.run("qmp_capabilities", ""); err != nil {
		return err
	}
	if saved.devices == nil {
		return nil
	}
	if err := m.monitor.migrate("migrate-incoming", "file:/dev/fdset/3"); err != nil {
		return err
	}
	return m.monitor.run("cont", "")
}

func (q *qemu) Save(ctx context.Context, dir string, progress sparse.Progress, meanwhile func(context.Context) error) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	ctx, cancel := q.whileRunning(ctx)
	defer cancel()
	to, err := stateIn(dir, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return err
	}
	defer to.close()
	m, err := q.pause(ctx)
	if err != nil {
		return err
	}
	defer q.unpause(m)
	if err := m.checkOpenFiles(); err != nil {
		return err
	}
	if err := m.monitor.saveDevices(to.devices); err != nil {
		return err
	}
	others := make(chan error, 1)
	go func() { others <- meanwhile(ctx) }()
	if err = sparse.Compact(ctx, to.memory, m.ram, progress); err == nil {
		err = sparse.Copy(ctx, to.disk, q.disk, progress)
	}
	return cmp.Or(err, <-others)
}

// whileRunning returns a context that also ends with the VM.
func (q *qemu) whileRunning(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	forget := context.AfterFunc(q.stopping, func() { cancel(context.Cause(q.stopping)) })
	return ctx, func() { forget(); cancel(nil) }
}

// pause stops the guest's CPUs, and all that could still write to its memory.
func (q *qemu) pause(ctx context.Context) (*machine, error) {
	m := q.machine.Load()
	<-m.started
	if m.stopping.Err() != nil {
		return nil, context.Cause(m.stopping)
	}
	// QEMU passes on what it reads from the port even while the guest is paused.
	if err := q.control.blockWrites(ctx); err != nil {
		return nil, err
	}
	if err := m.monitor.run("stop", ""); err != nil {
		q.unpause(m)
		return nil, err
	}
	return m, nil
}

// unpause undoes pause. A VM that cannot run again is stopped.
func (q *qemu) unpause(m *machine) {
	err := m.monitor.run("cont", "")
	// QEMU reports that a save has failed a moment before it is willing to go on.
	for tries := 0; err != nil && strings.Contains(err.Error(), "not finalized") && tries < 500; tries++ {
		time.Sleep(10 * time.Millisecond)
		err = m.monitor.run("cont", "")
	}
	if err != nil {
		q.stop(err)
	}
	q.control.unblockWrites()
}

func (q *qemu) SaveTree(ctx context.Context, dir string, progress sparse.Progress) error {
	return q.tree.copyTo(ctx, dir, progress)
}
