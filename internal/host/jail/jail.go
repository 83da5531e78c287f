// Package jail starts helper processes that have their own namespaces and root, and little else.
//
// [Command] runs the calling program again as a helper, which confines itself in [Main] before any of
// the helper's own code runs. [Thread] is for other programs, such as QEMU, which inherit a root that
// is made for them and install their own seccomp filters. Both need root.
package jail

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The ranges of user ids for helpers, which neither people nor systemd's containers use. Each has room
// for every pid.
const (
	QEMUUsers UserRange = 0x7000_0000 + iota<<22
	HolderUsers
	GatewayUsers
)

// UserRange is the first of the user ids of one kind of helper.
type UserRange int

// ID returns the id for this process's helpers, so that no two sandboxes share a user.
func (r UserRange) ID() int { return int(r) + os.Getpid() }

// Spec is all that a helper has. By default that is an empty, read-only root; empty mount, PID, network,
// IPC and UTS namespaces; no capabilities; and the system calls that Go's runtime needs.
type Spec struct {
	// Name is the helper's argv[0] and its name in ps. It selects the call of Main that runs.
	Name string
	// User is its user and group id. With zero it stays root, and has only Capabilities.
	User int
	// Umask is its umask. Zero masks nothing.
	Umask int
	// Capabilities is a mask of 1<<unix.CAP_*. Only root can have any, and only in a build without cgo.
	Capabilities uint32
	// Syscalls are allowed besides the runtime's, which include read, write and close. Others fail with EPERM.
	Syscalls []Syscall
	// Network is a network namespace for the helper to be in.
	Network *os.File
	// Mounts are detached mounts, of directories or files, by their absolute paths in the helper's root.
	// None may be beneath another.
	Mounts map[string]*os.File
	// ProcSelfFD gives the helper /proc/self/fd, and no more of /proc.
	ProcSelfFD bool
	// Root is a detached mount to be the whole root. It excludes Mounts and ProcSelfFD.
	Root *os.File
	// Files become the helper's descriptors from 3 on.
	Files []*os.File
	// MaxProcs is its GOMAXPROCS. Zero means the number of processors.
	MaxProcs int
	// TimerSlack is how late its timers may be, in a build without cgo. Zero means the kernel's default.
	TimerSlack time.Duration
	// Env is its environment, which has nothing of the caller's.
	Env []string
	// KeepOOMProtection lets it inherit a shim's protection from the OOM killer.
	KeepOOMProtection bool
}

// Cmd is a helper. Set its standard streams, call Start, and then use it as any [exec.Cmd].
//
// The kernel does not kill it with its parent: it should exit when a pipe or socket from the parent ends.
type Cmd struct {
	*exec.Cmd
	spec Spec
}

// Command prepares a helper. The program must call Main with the same name, first thing.
func Command(spec Spec) *Cmd {
	attr := isolated(spec.Network == nil)
	attr.Unshareflags = unix.CLONE_NEWNS
	return &Cmd{spec: spec, Cmd: &exec.Cmd{Path: "/proc/self/exe", Args: []string{spec.Name}, Dir: "/", SysProcAttr: attr}}
}

// isolated makes a process the leader of a session, and PID 1 of empty namespaces.
func isolated(newNetwork bool) *syscall.SysProcAttr {
	attr := &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS, Setsid: true}
	if newNetwork {
		attr.Cloneflags |= unix.CLONE_NEWNET
	}
	return attr
}

// Start returns once the helper is confined. After an error there is no process to wait for. The caller
// keeps the files in the Spec.
func (c *Cmd) Start() error {
	if err := c.start(); err != nil {
		return fmt.Errorf("start %s: %w", c.spec.Name, err)
	}
	return nil
}

func (c *Cmd) start() error {
	status, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	defer status.Close()
	if err = c.prepare(theirs); err == nil {
		err = inNetwork(c.spec.Network, c.Cmd.Start)
	}
	theirs.Close()
	if err != nil {
		return err
	}
	text, err := io.ReadAll(status)
	if string(text) == confined {
		return nil
	}
	_ = c.Process.Kill() // It fails only if the helper is gone.
	return fmt.Errorf("%s (%w)", text, errors.Join(err, c.Wait()))
}

// prepare turns the Spec into the helper's descriptors and environment.
func (c *Cmd) prepare(status *os.File) error {
	spec := c.spec
	switch {
	case spec.User != 0 && spec.Capabilities != 0:
		return errors.New("only root can keep capabilities")
	case spec.Root != nil && (len(spec.Mounts) > 0 || spec.ProcSelfFD):
		return errors.New("nothing can be mounted in a root that is given whole")
	}
	c.ExtraFiles = slices.Clone(spec.Files)
	pass := func(f *os.File) (fd int) {
		c.ExtraFiles = append(c.ExtraFiles, f)
		return unix.Stderr + len(c.ExtraFiles)
	}
	s := setup{
		Status: pass(status), User: spec.User, Umask: spec.Umask, Capabilities: spec.Capabilities, Syscalls: spec.Syscalls,
		ProcSelfFD: spec.ProcSelfFD, KeepOOMProtection: spec.KeepOOMProtection, TimerSlack: spec.TimerSlack,
	}
	if spec.Root != nil {
		s.Root = pass(spec.Root)
	}
	for path, f := range spec.Mounts {
		s.Mounts = append(s.Mounts, mount{Path: []byte(path), FD: pass(f)})
	}
	encoded, err := json.Marshal(s)
	// Without this setting, Go's runtime keeps the host's cgroup files open.
	c.Env = append([]string{"GODEBUG=containermaxprocs=0", setupVariable + "=" + string(encoded)}, spec.Env...)
	if spec.MaxProcs > 0 {
		c.Env = append(c.Env, "GOMAXPROCS="+strconv.Itoa(spec.MaxProcs))
	}
	return err
}

// inNetwork runs f on a thread that is in a network namespace, if one is given.
func inNetwork(namespace *os.File, f func() error) error {
	if namespace == nil {
		return f()
	}
	result := make(chan error, 1)
	onDisposableThread(func() {
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			result <- fmt.Errorf("enter the network namespace: %w", err)
			return
		}
		result <- f()
	})
	return <-result
}
