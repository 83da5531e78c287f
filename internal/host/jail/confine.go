package jail

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// setupVariable has a helper's setup, in JSON.
	setupVariable = "AGENTBOX_JAIL"
	// confined is what a helper writes to its status pipe, unless that is an error.
	confined = "\x00"
)

// setup is a Spec as the helper gets it, with descriptors for files.
type setup struct {
	Status, Root                  int
	Mounts                        []mount
	User, Umask                   int
	Capabilities                  uint32
	Syscalls                      []Syscall
	TimerSlack                    time.Duration
	ProcSelfFD, KeepOOMProtection bool
}

// Main does nothing unless this process was started as the named helper. Then it confines the process,
// calls run, and exits. An error from run goes to standard error.
func Main(name string, run func() error) {
	if len(os.Args) != 1 || os.Args[0] != name {
		return
	}
	err := enter(name)
	if err == nil {
		err = run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// enter confines the process, and tells the parent how that went.
func enter(name string) error {
	var s setup
	if err := json.Unmarshal([]byte(os.Getenv(setupVariable)), &s); err != nil {
		return fmt.Errorf("%s is for agentbox's shim to start: %w", name, err)
	}
	status := os.NewFile(uintptr(s.Status), "status")
	defer status.Close()
	for _, step := range []struct {
		what string
		do   func() error
	}{
		{"name itself", func() error { return os.WriteFile("/proc/self/comm", []byte(name), 0) }},
		{"give up the shim's protection from the OOM killer", s.dropOOMProtection},
		{"make its root", s.enterRoot},
		{"set its umask", func() error { unix.Umask(s.Umask); return nil }},
		{"set its timer slack", s.setTimerSlack},
		{"drop privileges", s.dropPrivileges},
		{"filter system calls", func() error { return filter(s.Syscalls) }},
	} {
		if err := step.do(); err != nil {
			err = fmt.Errorf("%s: %w", step.what, err)
			fmt.Fprint(status, err)
			return err
		}
	}
	_, err := status.WriteString(confined)
	return err
}

func (s setup) dropOOMProtection() error {
	if s.KeepOOMProtection {
		return nil
	}
	_, err := dropOOMProtection()
	return err
}

func (s setup) setTimerSlack() error {
	if s.TimerSlack == 0 {
		return nil
	}
	// Later threads inherit it.
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(s.TimerSlack), 0); errno != 0 {
		return errno
	}
	return nil
}

func (s setup) enterRoot() error {
	const base, descriptors = "/proc", "/proc/self/fd" // Any directory would do as the base.
	if s.Root != 0 {
		if err := (mount{FD: s.Root}).attach(base); err != nil {
			return err
		}
		if err := errors.Join(unix.Fchdir(s.Root), unix.Close(s.Root)); err != nil {
			return err
		}
		return pivot()
	}
	if s.ProcSelfFD {
		fd, err := unix.OpenTree(unix.AT_FDCWD, descriptors, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err != nil {
			return fmt.Errorf("open %s: %w", descriptors, err)
		}
		s.Mounts = append(s.Mounts, mount{Path: []byte(descriptors), FD: fd})
	}
	defer closeMounts(s.Mounts)
	if err := enterNewRoot(base, s.Mounts); err != nil {
		return err
	}
	return MakeReadOnly("/")
}

func (s setup) dropPrivileges() error {
	if s.User != 0 {
		if err := errors.Join(syscall.Setgroups(nil), syscall.Setgid(s.User), syscall.Setuid(s.User)); err != nil {
			return err
		}
	}
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(header, &sets[0]); err != nil {
		return err
	}
	if sets[0].Permitted|sets[1].Permitted == 0 { // Changing the user has taken them.
		return nil
	}
	kept := sets[0].Permitted & s.Capabilities
	sets = [2]unix.CapUserData{{Effective: kept, Permitted: kept}}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(header)), uintptr(unsafe.Pointer(&sets[0])), 0); errno != 0 {
		return errno
	}
	return nil
}

// dropOOMProtection ends this process's protection from the OOM killer, if it has any, until restore is called.
func dropOOMProtection() (restore func(), err error) {
	const file = "/proc/self/oom_score_adj"
	score, err := os.ReadFile(file)
	if err != nil || score[0] != '-' {
		return func() {}, err
	}
	// Going without protection is no reason to fail.
	return func() { _ = os.WriteFile(file, score, 0) }, os.WriteFile(file, []byte("0"), 0)
}
