package vmm

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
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

// newRAM makes the only file in a jail that a user can write to.
func (j *jail) newRAM(size int64, user int) (ram *os.File, err error) {
	err = j.do(func() error {
		dir := filepath.Dir(ramFile)
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
		if err := unix.Mount("ram", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, fmt.Sprintf("mode=755,size=%d", size)); err != nil {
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

func fillFrom(to *os.File, path string) error {
	from, err := os.Open(path)
	if err != nil {
		return err
	}
	defer from.Close()
	return fill(to, from)
}

// resume greets QEMU, which is starting meanwhile. If the VM is a saved one, it loads and runs that.
func (q *qemu) resume(saved string) error {
	if saved != "" {
		if err := errors.Join(fillFrom(q.ram, filepath.Join(saved, savedMemory)), fillFrom(q.disk, filepath.Join(saved, savedDisk))); err != nil {
			return err
		}
	}
	if err := q.monitor.run(q.stopping, "qmp_capabilities", ""); err != nil {
		return err
	}
	if saved == "" {
		return q.monitor.run(q.stopping, "query-status", "") // The guest may have been paused before events were on.
	}
	if err := q.monitor.migrate(q.stopping, "migrate-incoming"); err != nil {
		return err
	}
	return q.monitor.run(q.stopping, "cont", "")
}

func (q *qemu) Save(dir string) error {
	if q.devices == nil {
		return errors.New("the VM was not started to be saved")
	}
	<-q.resumed
	q.monitor.pausing.Store(true)
	if err := q.monitor.run(q.stopping, "stop", ""); err != nil {
		return err
	}
	if err := q.monitor.migrate(q.stopping, "migrate"); err != nil {
		return err
	}
	return errors.Join(saveSparse(filepath.Join(dir, savedMemory), q.ram), saveSparse(filepath.Join(dir, savedDisk), q.disk),
		saveSparse(filepath.Join(dir, savedDevices), q.devices))
}
