package vmm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// firstUID starts a range that neither people nor systemd's containers use. QEMU runs as this plus
// its parent's pid, so no two sandboxes share a user.
const firstUID = 0x7000_0000

var (
	errClosed      = errors.New("the VM was shut down")
	errAccelerator = errors.New("the accelerator could not run the guest")
)

// qemu implements VM.
type qemu struct {
	*share
	control net.Conn
	console tail
	monitor *monitor
	helpers []int
	// resumed is closed once the monitor is free for other commands.
	resumed chan struct{}
	// devices is where QEMU writes their state, if the VM is to be saved.
	ram, disk, devices *os.File

	// stopping ends with the first reason to stop the VM. Every helper is then killed.
	stopping context.Context
	stop     context.CancelCauseFunc
	// workers are the goroutines that wait for the helpers and read what they write.
	workers sync.WaitGroup
	done    chan struct{}
}

// Start starts a VM, and returns without waiting for the guest to boot.
func Start(c Config) (VM, error) {
	if err := c.Tree.Check(); err != nil {
		return nil, err
	}
	q := &qemu{done: make(chan struct{}), resumed: make(chan struct{})}
	q.stopping, q.stop = context.WithCancelCause(context.Background())
	var owned []func()
	err := q.launch(c, func(release func()) { owned = append(owned, release) })
	go func() {
		<-q.stopping.Done()
		q.workers.Wait()
		for _, release := range owned {
			release()
		}
		close(q.done)
	}()
	if err != nil {
		q.Close()
		return nil, err
	}
	return q, nil
}

// launch starts the helpers. It passes own whatever must be released once they are gone.
func (q *qemu) launch(c Config, own func(release func())) (err error) {
	// These are QEMU's descriptors. Once it has them, or has failed to start, they are closed here.
	files := make([]*os.File, fdKVM+1)
	defer func() {
		for _, f := range files {
			f.Close()
		}
	}()
	var output, monitor, console net.Conn
	for fd, conn := range map[int]*net.Conn{unix.Stderr: &output, fdMonitor: &monitor, fdConsole: &console, fdControl: &q.control} {
		if *conn, files[fd], err = SocketPair(); err != nil {
			return err
		}
		own(func() { (*conn).Close() })
	}
	for _, conn := range []net.Conn{output, console} {
		q.workers.Go(func() { _, _ = io.Copy(&q.console, conn) })
	}
	q.monitor = newMonitor(monitor)
	q.workers.Go(func() { q.monitor.listen(q.stop) })

	if c.Accelerator == KVM {
		if files[fdKVM], err = os.OpenFile(kvmDevice, os.O_RDWR, 0); err != nil {
			return err
		}
	}
	if q.share, err = newShare(c.Tree); err != nil {
		return err
	}
	own(q.jail.close)
	var server *exec.Cmd
	if server, files[fdShare], err = q.serve(files[unix.Stderr]); err != nil {
		return err
	}
	q.supervise("virtiofsd", server)

	if q.disk, err = newScratchDisk(c); err != nil {
		return fmt.Errorf("make the scratch disk in %s: %w", c.DiskDir, err)
	}
	own(func() { q.disk.Close() })
	if c.Restore != "" {
		files[fdDevices], err = os.Open(filepath.Join(c.Restore, savedDevices))
	} else if c.ToBeSaved {
		q.devices, files[fdDevices], err = newStateFile(c)
		own(func() { q.devices.Close() })
	}
	if err != nil {
		return err
	}
	cell, err := newJail(c.Tree, map[string]string{guestDir: c.Tree.path(guestDir)})
	if err != nil {
		return err
	}
	own(cell.close)
	id := uint32(firstUID + os.Getpid())
	if q.ram, err = cell.newRAM(c.Memory, int(id)); err != nil {
		return err
	}
	own(func() { q.ram.Close() })
	if err := cell.lockDown(); err != nil {
		return err
	}
	given := slices.Clone(files)
	given[fdNIC], given[fdScratch] = c.NIC, q.disk
	machine, err := cell.start(&syscall.Credential{Uid: id, Gid: id}, files[unix.Stderr], given[fdMonitor:], qemuArgs(c)...)
	if err != nil {
		return err
	}
	q.supervise("QEMU", machine)
	q.workers.Go(func() {
		defer close(q.resumed)
		if err := q.resume(c.Restore); err != nil {
			q.stop(err)
		}
	})
	return nil
}

// supervise ties a helper's life to the VM's, both ways: without virtiofsd, QEMU would live on with
// every file access hung.
func (q *qemu) supervise(name string, cmd *exec.Cmd) {
	q.helpers = append(q.helpers, cmd.Process.Pid)
	context.AfterFunc(q.stopping, func() { _ = cmd.Process.Kill() })
	q.workers.Go(func() {
		switch err := cmd.Wait(); {
		case err != nil:
			q.stop(fmt.Errorf("%s died: %w", name, err))
		case name == "QEMU":
			q.stop(errors.New("the guest's kernel panicked or shut down"))
		default:
			q.stop(fmt.Errorf("%s exited", name))
		}
	})
}

// SocketPair returns a connection, and its other end as a file for a VM.
func SocketPair() (ours net.Conn, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("make a socket pair: %w", err)
	}
	for _, fd := range fds {
		// Room for several of the NIC's 64 KiB frames. The default works too, more slowly.
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 1<<20)
	}
	f, theirs := os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket")
	defer f.Close()
	if ours, err = net.FileConn(f); err != nil {
		theirs.Close()
		return nil, nil, err
	}
	return ours, theirs, nil
}

func (q *qemu) Control() net.Conn     { return q.control }
func (q *qemu) Done() <-chan struct{} { return q.done }
func (q *qemu) Console() string       { return q.console.String() }

func (q *qemu) Pids() []int { return append(slices.Clone(q.helpers), q.worker()) }

func (q *qemu) Err() error {
	select {
	case <-q.done:
		return context.Cause(q.stopping)
	default:
		return nil
	}
}

func (q *qemu) Close() {
	q.stop(errClosed)
	<-q.done
}
