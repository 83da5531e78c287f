package agent

import (
	"context"
	"fmt"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

const (
	cgroupRoot    = "/sys/fs/cgroup"
	containersDir = "/run/containers"
	scratchDir    = "/run/scratch"

	// These two are fixed by how package vmm lays out a VM's devices.
	shareTag      = "share"
	scratchDevice = "/dev/vdb"
)

var sysctls = map[string]string{
	// The interface's MTU is 65520, and the default buffer holds too few such segments to keep data flowing.
	"net.ipv4.tcp_rmem": "4096 1048576 6291456",
	// The host assigns the addresses, and there are no neighbours to discover.
	"net.ipv6.conf.eth0.addr_gen_mode": "1",
	"net.ipv6.conf.eth0.accept_ra":     "0",
	// The kernel scales these to memory, which leaves a small guest less than editors and compilers expect.
	"fs.inotify.max_user_watches":   "524288",
	"fs.inotify.max_user_instances": "1024",
	"fs.file-max":                   "9223372036854775807",
	"vm.max_map_count":              "1048576",
	// By default no allocation may exceed the machine's memory. On a host that is far above a
	// container's limit, so programs count on reserving more than they will ever touch.
	"vm.overcommit_memory": "1",
	// The console is slow, so it gets only what explains the death of the guest.
	"vm.oom_dump_tasks": "0",
	"kernel.printk":     "2",
}

// setUpSystem does all that is the same for every guest.
func setUpSystem() error {
	const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	for _, m := range []struct {
		fs, dir string
		flags   uintptr
		data    string
	}{
		{"proc", "/proc", restricted, ""},
		{"sysfs", "/sys", restricted, ""},
		// Without favordynmods, moving a process to a cgroup waits for a grace period of RCU.
		{"cgroup2", cgroupRoot, restricted, "nsdelegate,favordynmods"},
		{"tmpfs", "/run", unix.MS_NODEV, "mode=755"},
		{"tmpfs", "/tmp", unix.MS_NODEV, ""},
	} {
		if err := mount(m.fs, m.dir, m.fs, m.flags, m.data); err != nil {
			return err
		}
	}
	if err := writeValue(cgroupRoot+"/cgroup.subtree_control", "+cpu +cpuset +io +memory +pids"); err != nil {
		return err
	}
	if err := setSysctls(sysctls); err != nil {
		return err
	}
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 20, Max: 1 << 20}); err != nil {
		return fmt.Errorf("raise the limit on open files: %w", err)
	}
	return raiseLoopback()
}

func (a *agent) Init(_ context.Context, r *api.InitRequest) (*api.InitResponse, error) {
	if err := setClock(r.UnixNanos); err != nil {
		return nil, err
	}
	if err := reseed(r.Entropy); err != nil {
		return nil, fmt.Errorf("seed the random number generator: %w", err)
	}
	if err := mount(shareTag, api.ShareDir, "virtiofs", 0, ""); err != nil {
		return nil, err
	}
	if err := limitInodes(r.MaxInodes); err != nil {
		return nil, err
	}

	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		return nil, err
	}
	return &api.InitResponse{KernelRelease: unix.ByteSliceToString(name.Release[:])}, nil
}

// reseed makes all later random numbers depend on entropy. A plain write to /dev/urandom would only
// count from the kernel's next reseeding.
func reseed(entropy []byte) error {
	f, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	var pool struct {
		bits, size int32
		data       [256]byte
	}
	pool.size = int32(copy(pool.data[:], entropy))
	pool.bits = 8 * pool.size
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&pool))); errno != 0 {
		return errno
	}
	return unix.IoctlSetInt(int(f.Fd()), unix.RNDRESEEDCRNG, 0)
}

func mount(source, dir, fs string, flags uintptr, data string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, dir, fs, flags, data); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, dir, err)
	}
	return nil
}

func setSysctls(values map[string]string) error {
	for key, value := range values {
		path := key
		if !strings.Contains(key, "/") {
			path = strings.ReplaceAll(key, ".", "/")
		}
		if err := writeValue("/proc/sys/"+path, value); err != nil {
			return fmt.Errorf("set sysctl %s: %w", key, err)
		}
	}
	return nil
}

// writeValue writes to one of the kernel's control files.
func writeValue(path, value string) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.WriteString(value)
	return err
}
