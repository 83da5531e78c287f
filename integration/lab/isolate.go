package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

const (
	stageEnv = "AGENTBOX_LAB_STAGE"
	dirEnv   = "AGENTBOX_LAB_DIR"
)

// Isolate runs the program again in namespaces of its own, and returns only there. Inside, there is
// no route out, and /run, /etc, /var/lib and /var/log are private. Whatever the program leaves
// running ends with it.
func Isolate() {
	var status int
	var err error
	switch os.Getenv(stageEnv) {
	case "":
		status, err = outside()
	case "init":
		status, err = initialize()
	default:
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		status = 1
	}
	os.Exit(status)
}

func again(stage string) *exec.Cmd {
	// Ctrl-C is for the innermost stage. The others wait for it, and then clean up.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	return &exec.Cmd{
		Path: "/proc/self/exe", Args: os.Args, Env: append(os.Environ(), stageEnv+"="+stage),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
	}
}

func outside() (int, error) {
	if os.Geteuid() != 0 {
		return 0, errors.New("the lab runs real containers, so it needs root")
	}
	// On disk, because images and scratch disks can be larger than memory.
	dir, err := os.MkdirTemp("/var/tmp", "agentbox-lab")
	if err != nil {
		return 0, err
	}
	// The lab's mounts exist only in its namespace, so nothing can be reached through them here.
	defer os.RemoveAll(dir)
	if err := os.Chmod(dir, 0o755); err != nil {
		return 0, err
	}
	groups, err := labCgroups(filepath.Base(dir))
	if err != nil {
		return 0, err
	}
	defer func() {
		for _, group := range groups {
			_ = cgroups.RemovePath(group) // An empty group that stays behind does no harm.
		}
	}()

	cmd := again("init")
	cmd.Env = append(cmd.Env, dirEnv+"="+dir, cgroupsEnv+"="+strings.Join(groups, ":"))
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:   unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC,
		Unshareflags: unix.CLONE_NEWNS,
		Pdeathsig:    unix.SIGKILL,
	}
	if err := cmd.Run(); cmd.ProcessState == nil {
		return 0, err
	}
	return cmd.ProcessState.ExitCode(), nil
}

// initialize is the lab's PID 1.
func initialize() (int, error) {
	if err := mountPrivate(os.Getenv(dirEnv)); err != nil {
		return 0, err
	}
	cmd := again("inside")
	cmd.Env = append(cmd.Env, "TMPDIR="+filepath.Join(os.Getenv(dirEnv), "tmp"))
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		if pid == cmd.Process.Pid {
			return status.ExitStatus(), nil
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return 0, err
		}
	}
}

func mountPrivate(dir string) error {
	for _, name := range []string{"etc", "etc.work", "lib", "log", "tmp"} {
		if err := os.Mkdir(filepath.Join(dir, name), 0o755); err != nil {
			return err
		}
	}
	hierarchies, err := mountinfo.GetMounts(mountinfo.PrefixFilter(cgroupRoot))
	if err != nil {
		return err
	}
	if err := mountAll([]mount{{"proc", "/proc", "proc", 0, ""}}); err != nil {
		return err
	}
	if err := enterCgroups(); err != nil {
		return err
	}
	// A fresh sysfs shows the lab's own network interfaces.
	if err := mountAll([]mount{{"sysfs", "/sys", "sysfs", 0, ""}}); err != nil {
		return err
	}
	if err := mountCgroups(hierarchies); err != nil {
		return err
	}
	return mountAll([]mount{
		{"tmpfs", "/run", "tmpfs", 0, "mode=755"},
		{"overlay", "/etc", "overlay", 0, fmt.Sprintf("lowerdir=/etc,upperdir=%[1]s/etc,workdir=%[1]s/etc.work", dir)},
		// `make install` asks dpkg what is installed.
		{"/var/lib/dpkg", dir + "/lib/dpkg", "", unix.MS_BIND, ""},
		{dir + "/lib", "/var/lib", "", unix.MS_BIND | unix.MS_REC, ""},
		{dir + "/log", "/var/log", "", unix.MS_BIND, ""},
		// As systemd leaves a host. Mounts were made private first, so nothing reaches the real one.
		{"", "/", "", unix.MS_REC | unix.MS_SHARED, ""},
	})
}

type mount struct {
	source, target, fs string
	flags              uintptr
	data               string
}

func mountAll(mounts []mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.fs, m.flags, m.data); err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	return nil
}
