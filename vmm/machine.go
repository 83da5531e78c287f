package vmm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/jail"
)

const exitGrace = 2 * time.Second

// machine is one run of QEMU and virtiofsd, with their jails and the guest's memory.
type machine struct {
	*share
	qemu, virtiofsd *os.Process
	monitor         *monitor
	ram             *os.File
	// started is closed once the guest runs and the monitor is free for other commands, or the machine has failed.
	started chan struct{}

	// stopping ends with the first reason to stop the machine. Every helper is then killed.
	stopping context.Context
	stop     context.CancelCauseFunc
	// exits brings two helpers' exits together.
	exits chan error
	// workers are the goroutines that wait for the helpers and read what they write.
	workers sync.WaitGroup
	done    chan struct{}
}

// startMachine boots the guest, or resumes it if saved is not zero. That must stay open until the machine has started.
func (q *qemu) startMachine(tree Tree, saved state, shared map[string]*os.File) (*machine, error) {
	m := &machine{started: make(chan struct{}), exits: make(chan error), done: make(chan struct{})}
	m.stopping, m.stop = context.WithCancelCause(q.stopping)
	var owned []func()
	err := m.launch(q, tree, saved, shared, func(release func()) { owned = append(owned, release) })
	context.AfterFunc(m.stopping, func() {
		m.workers.Wait()
		for _, release := range owned {
			release()
		}
		close(m.done)
	})
	if err != nil {
		m.end(err)
		return nil, err
	}
	return m, nil
}

func (m *machine) end(cause error) {
	m.stop(cause)
	<-m.done
}

// explain adds to an error why the machine has stopped, if it has.
func (m *machine) explain(err error) error {
	if cause := context.Cause(m.stopping); err != nil && cause != nil {
		return fmt.Errorf("%w: %w", err, cause)
	}
	return err
}

// launch starts the helpers. It passes own whatever must be released once they are gone.
func (m *machine) launch(q *qemu, tree Tree, saved state, shared map[string]*os.File, own func(release func())) (err error) {
	// These are QEMU's descriptors. Once it has them, or has failed to start, they are closed here.
	files := make([]*os.File, fdKVM+1)
	defer func() { closeAll(files...) }()
	var output, monitor, console net.Conn
	for fd, conn := range map[int]*net.Conn{unix.Stderr: &output, fdMonitor: &monitor, fdConsole: &console} {
		if *conn, files[fd], err = SocketPair(); err != nil {
			return err
		}
		own(func() { (*conn).Close() })
	}
	for _, conn := range []net.Conn{output, console} {
		m.workers.Go(func() { _, _ = io.Copy(&q.console, conn) })
	}
	m.monitor = newMonitor(m.stopping, monitor.(*net.UnixConn))
	m.workers.Go(m.monitor.listen)

	if q.config.Accelerator == KVM {
		if files[fdKVM], err = os.OpenFile(kvmDevice, os.O_RDWR, 0); err != nil {
			return err
		}
	}
	if m.share, err = newShare(tree); err != nil {
		return err
	}
	own(m.jail.Close)
	for name, mount := range shared {
		if err := m.attach(name, mount); err != nil {
			return err
		}
	}
	var server *exec.Cmd
	if server, files[fdShare], err = m.serve(files[unix.Stderr]); err != nil {
		return err
	}
	m.virtiofsd = m.supervise("virtiofsd", server)

	qemuJail, err := tree.newJail(guestDir, tree.path(guestDir))
	if err != nil {
		return err
	}
	own(qemuJail.Close)
	user := jail.QEMUUsers.ID()
	if m.ram, err = newRAM(qemuJail, q.config, user); err != nil {
		return err
	}
	own(func() { m.ram.Close() })
	if err := qemuJail.LockDown(); err != nil {
		return err
	}
	given := slices.Clone(files)
	given[fdControl], given[fdNIC], given[fdScratch], given[fdDevices] = q.port, q.nic, q.disk, saved.devices
	cmd, err := qemuJail.Start(user, files[unix.Stderr], given[fdMonitor:], qemuArgs(q.config, saved.devices != nil)...)
	if err != nil {
		return err
	}
	m.qemu = m.supervise("QEMU", cmd)
	m.workers.Go(func() {
		defer close(m.started)
		if err := m.run(saved, q.disk); err != nil {
			m.stop(err)
		}
	})
	return nil
}

// supervise ties a helper's life to the machine's, both ways: without virtiofsd, QEMU would live on with
// every file access hung.
func (m *machine) supervise(name string, cmd *exec.Cmd) *os.Process {
	context.AfterFunc(m.stopping, func() { _ = cmd.Process.Kill() })
	m.workers.Go(func() {
		// virtiofsd passes on a signal that killed its worker as a status above 127.
		switch err, status := cmd.Wait(), cmd.ProcessState.ExitCode(); {
		case status < 0 || status > 127:
			m.stop(fmt.Errorf("%s died: %w", name, err))
		case status == 0 && name == "QEMU":
			m.stop(errors.New("the guest's kernel panicked or shut down"))
		default:
			m.stopAfterExit(fmt.Errorf("%s exited with status %d", name, status))
		}
	})
	return cmd.Process
}

// stopAfterExit first gives the other helper time to be the cause. Each exits when the other's socket closes,
// and can be gone before the kernel has done with one that was killed.
func (m *machine) stopAfterExit(exit error) {
	select {
	case m.exits <- exit:
	case other := <-m.exits:
		m.stop(fmt.Errorf("%w, and %w", other, exit))
	case <-time.After(exitGrace):
		m.stop(exit)
	case <-m.stopping.Done():
	}
}

func (m *machine) pids() []int { return []int{m.virtiofsd.Pid, m.qemu.Pid, m.worker()} }
