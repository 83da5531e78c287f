package agent

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// writeBundle fills in the parts of the spec that only the guest knows, and writes it out for crun.
func (a *agent) writeBundle(c *container, spec *specs.Spec, r *api.CreateContainerRequest) error {
	if err := os.MkdirAll(c.dir, 0o755); err != nil {
		return err
	}
	spec.Linux.CgroupsPath = "/" + c.name
	if err := a.provideMounts(c, spec, r); err != nil {
		return err
	}
	for i, ns := range spec.Linux.Namespaces {
		if owner, ok := r.Join[string(ns.Type)]; ok {
			p, err := a.process(owner)
			if err != nil {
				return fmt.Errorf("join another container's %s namespace: %w", ns.Type, err)
			}
			spec.Linux.Namespaces[i].Path = fmt.Sprintf("/proc/%d/ns/%s", p.pid, ns.Type)
		}
	}
	if r.Privileged {
		devices, err := guestDevices()
		if err != nil {
			return err
		}
		spec.Linux.Devices = devices
	}

	// Containers use the guest's own network namespace, whose sysctls crun refuses to touch.
	network := maps.Clone(spec.Linux.Sysctl)
	maps.DeleteFunc(network, func(key, _ string) bool { return !isNetworkSysctl(key) })
	maps.DeleteFunc(spec.Linux.Sysctl, func(key, _ string) bool { return isNetworkSysctl(key) })
	if err := setSysctls(network); err != nil {
		return err
	}

	data, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(c.dir, "config.json"), data, 0o600)
}

func isNetworkSysctl(key string) bool {
	return strings.HasPrefix(key, "net.") || strings.HasPrefix(key, "net/")
}

// provideMounts makes the sources of the mounts that live in the guest: copies, sockets, shared
// memory and scratch directories.
func (a *agent) provideMounts(c *container, spec *specs.Spec, r *api.CreateContainerRequest) (err error) {
	sources, err := a.provideScratch(c, r, userOf(spec))
	if err != nil {
		return err
	}
	for _, file := range r.Copies {
		if sources[file.Path], err = c.writeCopy(file); err != nil {
			return err
		}
	}
	for _, socket := range r.Sockets {
		if sources[socket.Path], err = a.listenForHost(c, socket); err != nil {
			return err
		}
	}
	for _, memory := range r.SharedMemory {
		if sources[memory.Path], err = mountSharedMemory(memory); err != nil {
			return err
		}
	}
	for i, m := range spec.Mounts {
		if source, ok := sources[m.Destination]; ok && m.Source == "" {
			spec.Mounts[i].Source = source
		}
	}
	return nil
}

// writeCopy writes in place, since the container has this very inode mounted. It never leaves the
// file empty, as truncating first would.
func (c *container) writeCopy(file *api.Copy) (string, error) {
	f, err := os.OpenFile(filepath.Join(c.dir, url.PathEscape(file.Path)), os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return "", err
	}
	defer f.Close()
	if _, err := f.Write(file.Content); err != nil {
		return "", err
	}
	return f.Name(), f.Truncate(int64(len(file.Content)))
}

// guestDevices lists the devices for a privileged container: all but the consoles, the agent's port
// and the disks that the guest itself runs from.
func guestDevices() (devices []specs.LinuxDevice, err error) {
	withheld := []string{"/dev/console", "/dev/ptmx", "/dev/ttyS", "/dev/hvc", "/dev/vport", "/dev/vd", hostEventsDevice, hostCacheDevice}
	err = filepath.WalkDir("/dev", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Type()&fs.ModeDevice == 0 ||
			slices.ContainsFunc(withheld, func(prefix string) bool { return strings.HasPrefix(path, prefix) }) {
			return err
		}
		var st unix.Stat_t
		if err := unix.Stat(path, &st); err != nil {
			return err
		}
		mode, kind := fs.FileMode(st.Mode&0o777), "b"
		if entry.Type()&fs.ModeCharDevice != 0 {
			kind = "c"
		}
		if path == "/dev/fuse" || path == "/dev/net/tun" {
			mode = 0o666 // As udev leaves them on a host.
		}
		devices = append(devices, specs.LinuxDevice{
			Path: path, Type: kind, FileMode: &mode,
			Major: int64(unix.Major(st.Rdev)), Minor: int64(unix.Minor(st.Rdev)),
		})
		return nil
	})
	return devices, err
}
