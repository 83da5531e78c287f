package vmm

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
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
	control, nic net.Conn
	console      tail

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
	q := &qemu{done: make(chan struct{})}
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
	for fd, conn := range map[int]*net.Conn{unix.Stderr: &output, fdMonitor: &monitor, fdConsole: &console, fdControl: &q.control, fdNIC: &q.nic} {
		if *conn, files[fd], err = socketPair(); err != nil {
			return err
		}
		own(func() { (*conn).Close() })
	}
	for _, conn := range []net.Conn{output, console} {
		q.workers.Go(func() { _, _ = io.Copy(&q.console, conn) })
	}
	q.workers.Go(func() { q.watchMonitor(monitor) })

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

	if files[fdScratch], err = newScratchDisk(c); err != nil {
		return fmt.Errorf("make the scratch disk in %s: %w", c.DiskDir, err)
	}
	cell, err := newJail(c.Tree, map[string]string{guestDir: c.Tree.path(guestDir)})
	if err != nil {
		return err
	}
	own(cell.close)
	if err := cell.lockDown(); err != nil {
		return err
	}
	id := uint32(firstUID + os.Getpid())
	machine, err := cell.start(&syscall.Credential{Uid: id, Gid: id}, files[unix.Stderr], files[fdMonitor:], qemuArgs(c)...)
	if err != nil {
		return err
	}
	q.supervise("QEMU", machine)
	return nil
}

// supervise ties a helper's life to the VM's, both ways: without virtiofsd, QEMU would live on with
// every file access hung.
func (q *qemu) supervise(name string, cmd *exec.Cmd) {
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

// watchMonitor stops the VM if QEMU pauses it, which is how QEMU answers an error from KVM.
func (q *qemu) watchMonitor(monitor net.Conn) {
	// The guest may have been paused before events are turned on, so ask as well.
	_, _ = io.WriteString(monitor, `{"execute":"qmp_capabilities"}{"execute":"query-status"}`)
	for lines := bufio.NewScanner(monitor); lines.Scan(); {
		var message struct {
			Event  string
			Return struct{ Status string }
		}
		if json.Unmarshal(lines.Bytes(), &message) == nil && (message.Event == "STOP" || message.Return.Status == "internal-error") {
			q.stop(errAccelerator)
		}
	}
}

func socketPair() (ours net.Conn, theirs *os.File, err error) {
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
func (q *qemu) NIC() net.Conn         { return q.nic }
func (q *qemu) Done() <-chan struct{} { return q.done }
func (q *qemu) Console() string       { return q.console.String() }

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
