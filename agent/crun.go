package agent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// crunState has a directory for each container that crun has created.
const crunState = "/run/crun"

// release lets a created container's process go on to run its program, which is all that `crun start` would do.
func (c *container) release() error {
	path := filepath.Join(crunState, c.name, "exec.fifo")
	fifo, err := unix.Open(path, unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENXIO) {
		return errors.New("the container's process has ended before it was started")
	} else if err != nil {
		return fmt.Errorf("open %s: %w", path, err)
	}
	defer unix.Close(fifo)
	// crun takes the FIFO to mean that the container has not started.
	if err := os.Remove(path); err != nil {
		return err
	}
	_, err = unix.Write(fifo, []byte{0})
	return os.NewSyscallError("write", err)
}

// shortenState takes the seccomp rules out of crun's copy of a created container's configuration. Each `crun exec`
// parses all of that, but installs the filter that `crun create` compiled. Were it ever to compile what is left
// here, the process would be killed at once.
func (c *container) shortenState(spec specs.Spec) error {
	if spec.Linux.Seccomp == nil {
		return nil
	}
	linux := *spec.Linux
	linux.Seccomp = &specs.LinuxSeccomp{DefaultAction: specs.ActKillProcess, Flags: linux.Seccomp.Flags}
	spec.Linux = &linux
	data, err := json.Marshal(&spec)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(crunState, c.name, "config.json"), data, 0o600)
}

// crun runs a crun command to its end. The files become its standard streams, and those of the
// process that it leaves behind; nil stands for /dev/null.
func (a *agent) crun(files [3]*os.File, args ...string) error {
	log, err := os.CreateTemp("/tmp", "crun")
	if err != nil {
		return err
	}
	defer os.Remove(log.Name())
	defer log.Close()

	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	fds := make([]uintptr, len(files))
	for i, f := range files {
		if f == nil {
			f = null
		}
		fds[i] = f.Fd()
	}

	argv := append([]string{"/bin/crun", "--root=" + crunState, "--log-format=json", "--log=" + log.Name()}, args...)
	_, exited, err := a.reaper.launch(func() (int, error) {
		return withUsualTimers(func() (int, error) {
			return syscall.ForkExec(argv[0], argv, &syscall.ProcAttr{Files: fds, Sys: &syscall.SysProcAttr{Setsid: true}})
		})
	})
	if err != nil {
		return fmt.Errorf("run crun: %w", err)
	}
	status := <-exited
	if status == 0 {
		return nil
	}
	if text, err := os.ReadFile(log.Name()); err == nil {
		if messages := loggedErrors(text); len(messages) > 0 {
			return errors.New(strings.Join(messages, "; "))
		}
	}
	return fmt.Errorf("crun %s exited with status %d", args[0], status)
}

func loggedErrors(log []byte) (messages []string) {
	for lines := json.NewDecoder(bytes.NewReader(log)); ; {
		var line struct{ Level, Msg string }
		if lines.Decode(&line) != nil {
			return messages
		}
		if line.Level == "error" {
			messages = append(messages, strings.TrimSpace(line.Msg))
		}
	}
}
