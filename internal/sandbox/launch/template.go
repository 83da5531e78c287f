package launch

import (
	"context"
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
	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/sandbox/mounts"
	"github.com/agentbox/agentbox/vmm"
)

const (
	templates = vmm.Templates(paths.State + "/templates")
	// makerName is the argv[0] of the process that makes a template in the background.
	makerName = "agentbox-template"
)

// findTemplate returns the template to restore a VM from. If there is none yet, it has one made for
// the next start. The calling process must not have joined the sandbox's cgroup.
func findTemplate(logger *log.Entry, config vmm.Config) (_ vmm.Template, ok bool) {
	// The maker is outside every sandbox's limits, and its cost grows with a size that an annotation can choose.
	if config.Memory > hostMemory() {
		return vmm.Template{}, false
	}
	t, err := templates.For(config)
	if err == nil && t.Use() {
		return t, true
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
	return t, false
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
	return Detach(lock, []string{}, makerName, string(described))
}

// Detach starts this program again, to outlive the caller, with the lock as its descriptor 3.
func Detach(lock *os.File, env []string, args ...string) error {
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: args, Env: env, Dir: "/",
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
	config, err := h.defaultVM()
	if err != nil {
		return err
	}
	return awaitTemplate(config)
}

// awaitTemplate is makeTemplate, for a caller that does not have the lock.
func awaitTemplate(config vmm.Config) error {
	lock, err := templates.Lock(true)
	if err != nil {
		return err
	}
	defer lock.Close()
	return makeTemplate(config)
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
		config.NIC = theirs
		vm, err := vmm.Start(config)
		if err != nil {
			return err
		}
		defer vm.Close()
		defer time.AfterFunc(bootTimeout, vm.Close).Stop()
		container := warmUpSpec()
		if config.KeepDisk {
			container.Annotations = map[string]string{api.WarmUpWithoutDisk: ""}
		} else {
			for _, path := range mounts.DefaultScratch() {
				container.Mounts = append(container.Mounts, specs.Mount{Type: "bind", Destination: path, Options: []string{"rbind"}})
			}
		}
		spec, _ := json.Marshal(container) // It has nothing that could fail to encode.
		_, err = vm.Control().Write(fmt.Appendf(nil, "%c%s\n", api.WarmUp, spec))
		if err == nil {
			_, err = io.ReadFull(vm.Control(), make([]byte, 1))
		}
		if err == nil {
			err = vm.Save(context.Background(), dir, nil, func(context.Context) error { return nil })
		}
		if err != nil {
			return guest.WithConsole(fmt.Errorf("make a template: %w", err), vm)
		}
		return nil
	})
}

// warmUpSpec describes a container that is like most: it has the capabilities and the seccomp profile
// that containerd's clients give by default.
func warmUpSpec() *specs.Spec {
	var usual []string
	for _, name := range []string{
		"CHOWN", "DAC_OVERRIDE", "FSETID", "FOWNER", "MKNOD", "NET_RAW", "SETGID", "SETUID", "SETFCAP", "SETPCAP", "NET_BIND_SERVICE", "SYS_CHROOT", "KILL", "AUDIT_WRITE",
	} {
		usual = append(usual, "CAP_"+name)
	}
	spec := &specs.Spec{
		Version: specs.Version, Root: &specs.Root{Path: api.WarmUpRoot}, Hostname: "warm",
		Process: &specs.Process{
			Args: []string{"/bin/crun", "--version"}, Cwd: "/", NoNewPrivileges: true,
			Capabilities: &specs.LinuxCapabilities{Bounding: usual, Effective: usual, Permitted: usual},
		},
		Linux: &specs.Linux{
			Resources:   &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Access: "rwm"}}},
			MaskedPaths: []string{"/proc/keys", "/sys/dev"}, ReadonlyPaths: []string{"/proc/sys"},
		},
	}
	for _, m := range [][2]string{{"proc", "/proc"}, {"tmpfs", "/dev"}, {"devpts", "/dev/pts"}, {"mqueue", "/dev/mqueue"}, {"sysfs", "/sys"}, {"tmpfs", "/run"}, {"tmpfs", "/var"}} {
		spec.Mounts = append(spec.Mounts, specs.Mount{Type: m[0], Source: m[0], Destination: m[1]})
	}
	for _, kind := range []specs.LinuxNamespaceType{specs.MountNamespace, specs.PIDNamespace, specs.IPCNamespace, specs.UTSNamespace, specs.CgroupNamespace} {
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: kind})
	}
	spec.Linux.Seccomp = seccomp.DefaultProfile(spec)
	return spec
}
