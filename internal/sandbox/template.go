package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/policy"
	"github.com/agentbox/agentbox/vmm"
)

const (
	templates = vmm.Templates(StateDir + "/templates")
	// makerName is the argv[0] of the process that makes a template in the background.
	makerName = "agentbox-template"
)

// findTemplate returns the template to restore a VM from. If there is none yet, it has one made for
// the next start. The calling process must not have joined the sandbox's cgroup.
func findTemplate(logger *log.Entry, config vmm.Config) *vmm.Template {
	t, err := templates.For(config)
	if err == nil && t.Use() {
		return &t
	}
	if err == nil {
		err = t.RecentFailure()
	}
	if err == nil {
		err = startMaker(config)
	}
	if err != nil && !errors.Is(err, unix.EWOULDBLOCK) {
		logger.WithError(err).Warn("there is no template, so the VM boots afresh")
	}
	return nil
}

// startMaker starts a process that may outlive this one, as a short container's shim would not see it through.
func startMaker(config vmm.Config) error {
	lock, err := templates.Lock(false)
	if err != nil {
		return err
	}
	defer lock.Close()
	described, err := json.Marshal(config)
	if err != nil {
		return err
	}
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{makerName, string(described)}, Env: []string{}, Dir: "/",
		ExtraFiles: []*os.File{lock}, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	go cmd.Wait() //nolint:errcheck // It leaves word of a failure for the next start.
	return nil
}

// Main never returns if this process was started to make a template, and does nothing otherwise.
func Main() {
	if len(os.Args) != 2 || os.Args[0] != makerName {
		return
	}
	syscall.CloseOnExec(3)
	var config vmm.Config
	if json.Unmarshal([]byte(os.Args[1]), &config) != nil || makeTemplate(config) != nil {
		os.Exit(1)
	}
	os.Exit(0)
}

// MakeTemplate makes the template for a sandbox of the host's default size, unless there is one.
func (h Host) MakeTemplate() error {
	accelerator, err := h.Accelerator()
	if err != nil {
		return err
	}
	lock, err := templates.Lock(true)
	if err != nil {
		return err
	}
	defer lock.Close()
	return makeTemplate(h.vmConfig(accelerator, sizeFor(policy.VMRequest{}, &specs.LinuxResources{}, h.Config.VM)))
}

func makeTemplate(config vmm.Config) error {
	t, err := templates.For(config)
	if err != nil {
		return err
	}
	return t.Make(func(dir string) error {
		nic, theirs, err := vmm.SocketPair()
		if err != nil {
			return err
		}
		defer nic.Close()
		defer theirs.Close()
		config.NIC, config.ToBeSaved = theirs, true
		vm, err := vmm.Start(config)
		if err != nil {
			return err
		}
		defer vm.Close()
		defer time.AfterFunc(bootTimeout, vm.Close).Stop()
		if _, err = vm.Control().Write(warmUpRequest()); err == nil {
			_, err = io.ReadFull(vm.Control(), make([]byte, 1))
		}
		if err == nil {
			err = vm.Save(dir)
		}
		if err != nil {
			return withConsole(fmt.Errorf("make a template: %w", err), vm)
		}
		return nil
	})
}

// warmUpRequest describes a container that is like most: it has the capabilities and the seccomp profile
// that containerd's clients give by default.
func warmUpRequest() []byte {
	var usual []string
	for _, name := range []string{
		"CHOWN", "DAC_OVERRIDE", "FSETID", "FOWNER", "MKNOD", "NET_RAW", "SETGID", "SETUID", "SETFCAP", "SETPCAP", "NET_BIND_SERVICE", "SYS_CHROOT", "KILL", "AUDIT_WRITE",
	} {
		usual = append(usual, "CAP_"+name)
	}
	spec := &specs.Spec{
		Version: specs.Version, Root: &specs.Root{Path: "root"},
		Process: &specs.Process{Args: []string{"/bin/crun", "--version"}, Cwd: "/", Capabilities: &specs.LinuxCapabilities{Bounding: usual}},
		Mounts:  []specs.Mount{{Type: "proc", Source: "proc", Destination: "/proc"}, {Type: "tmpfs", Source: "dev", Destination: "/dev"}, {Type: "tmpfs", Source: "run", Destination: "/run"}},
		Linux:   &specs.Linux{Namespaces: []specs.LinuxNamespace{{Type: specs.MountNamespace}, {Type: specs.PIDNamespace}}},
	}
	spec.Linux.Seccomp = seccomp.DefaultProfile(spec)
	text, _ := json.Marshal(spec) // It has nothing that could fail to encode.
	return fmt.Appendf(nil, "%c%s\n", api.WarmUp, text)
}
