// Package lab is a sealed place to run agentbox for real: a private containerd, images made from the
// host's own programs, and mock servers standing in for the internet.
package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Runtimes, as engines name them.
const (
	Agentbox = "io.containerd.agentbox.v1"
	Runc     = "io.containerd.runc.v2"
)

// ContainerdLog is where the lab's containerd, and so its shims, log.
const ContainerdLog = "/var/log/containerd.log"

// Lab is a running lab.
type Lab struct {
	*World
	containerd *exec.Cmd
}

// Start sets the lab up. Isolate must have returned. It takes containerd and
// agentbox from PATH, and allows emulation unless AGENTBOX_LAB_KVM is set.
func Start() (*Lab, error) {
	for _, program := range []string{"containerd", "ctr", "containerd-shim-agentbox-v1", "agentbox", "busybox", "ip"} {
		if _, err := exec.LookPath(program); err != nil {
			return nil, fmt.Errorf("%w; `make test` installs and builds all that the lab needs", err)
		}
	}
	l := &Lab{}
	var err error
	if l.World, err = StartWorld(); err != nil {
		return nil, err
	}
	err = errors.Join(
		unix.Sethostname([]byte("lab")),
		os.Setenv("CNI_PATH", "/usr/lib/cni"),
		os.RemoveAll("/etc/agentbox"), os.RemoveAll("/etc/cni"), os.RemoveAll("/etc/nerdctl"),
		replaceFile("/etc/hosts", "127.0.0.1 localhost lab\n"),
		replaceFile("/etc/resolv.conf", "nameserver "+Resolver.String()+"\n"),
		replaceFile(systemRoots, string(l.CA.PEM)),
		replaceFile("/etc/agentbox/config.toml", fmt.Sprintf("[vm]\nallow_emulation = %t\n", os.Getenv("AGENTBOX_LAB_KVM") == "")),
		replaceFile("/etc/containerd/config.toml", `version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
# nerdctl's hooks all wait for one lock, which a test may be holding.
timeouts."io.containerd.timeout.shim.cleanup" = "60s"
`),
	)
	if err != nil {
		return nil, err
	}
	if err := l.StartContainerd(); err != nil {
		return nil, err
	}
	return l, l.Import(Image{Name: Busybox})
}

// StartContainerd starts containerd, and waits until it answers.
func (l *Lab) StartContainerd() error {
	log, err := os.OpenFile(ContainerdLog, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	l.containerd = exec.Command("containerd")
	l.containerd.Stdout, l.containerd.Stderr = log, log
	l.containerd.SysProcAttr = &unix.SysProcAttr{Setsid: true}
	if err := l.containerd.Start(); err != nil {
		return err
	}
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if _, err = run("ctr", "version"); err == nil {
			return nil
		}
	}
	output, _ := os.ReadFile(ContainerdLog)
	return fmt.Errorf("containerd did not start: %w\n%s", err, output)
}

// KillContainerd kills containerd, and nothing that it started.
func (l *Lab) KillContainerd() {
	_ = l.containerd.Process.Kill()
	_ = l.containerd.Wait()
}

// replaceFile puts a new file in place of whatever is there, a link or a mount included.
func replaceFile(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	_ = os.Remove(path)
	return os.WriteFile(path, []byte(content), 0o644)
}

func run(argv ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	out, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", strings.Join(argv, " "), err, bytes.TrimSpace(out))
	}
	return string(out), nil
}
