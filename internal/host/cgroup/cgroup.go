// Package cgroup accounts a sandbox's host processes to the control group that the engine named,
// under cgroup v1 or v2, directly or through systemd.
//
// The shim itself joins the group. Its helpers then start inside it, the gateway's work is charged
// to the sandbox that causes it, and stopping containerd's systemd unit reaches none of them.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// Group is a control group that need not exist yet. It can be stored, to be removed after a crash.
type Group struct {
	// Name is an OCI cgroupsPath: a path, or systemd's "slice:prefix:name".
	Name string `json:"name"`
	// Dirs are the group's directories, and Homes those that the shim came from, by controller.
	Dirs  map[string]string `json:"dirs"`
	Homes map[string]string `json:"homes"`
}

// Limits are the host's limits on a sandbox.
type Limits struct {
	Memory int64
	// CPUs is a quota, or zero for none.
	CPUs float64
	// Spec supplies the CPU weight, the CPU set and the block I/O settings.
	Spec *specs.LinuxResources
}

// DefaultName returns the name of the group for a container whose engine names none.
func DefaultName(namespace, id string) string { return filepath.Join("/agentbox", namespace, id) }

// Find works out where the named group is, and makes nothing.
func Find(name string) (*Group, error) {
	g := &Group{Name: name, Homes: map[string]string{}}
	m, err := g.manager()
	if err != nil {
		return nil, err
	}
	g.Dirs = m.GetPaths()
	own, err := cgroups.ParseCgroupFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	for controller, dir := range g.Dirs {
		if controller != "" {
			g.Homes[controller], _ = cgroups.GetOwnCgroupPath(controller) // Without one, evict uses the root.
		} else {
			g.Homes[controller] = filepath.Join(hierarchyRoot(dir), own[""])
		}
	}
	return g, nil
}

func (g *Group) manager() (cgroups.Manager, error) {
	// Device rules apply in the guest. On the host the jail holds no device.
	config := &cgroups.Cgroup{Path: g.Name, Resources: &cgroups.Resources{SkipDevices: true, SkipFreezeOnSet: true}}
	if parts := strings.Split(g.Name, ":"); len(parts) == 3 {
		config.Path, config.Systemd = "", true
		config.Parent, config.ScopePrefix, config.Name = parts[0], parts[1], parts[2]
	}
	m, err := manager.NewWithPaths(config, g.Dirs)
	if err != nil {
		return nil, fmt.Errorf("cgroup %s: %w", g.Name, err)
	}
	return m, nil
}

// Join makes the group, and moves the calling process into it.
func (g *Group) Join(limits Limits) error {
	m, err := g.manager()
	if err != nil {
		return err
	}
	if err := m.Apply(os.Getpid()); err != nil {
		return fmt.Errorf("join cgroup %s: %w", g.Name, err)
	}
	return g.Set(limits)
}

// Add moves more processes into a group that has been joined. Memory that they have already stays
// charged where it was.
func (g *Group) Add(pids ...int) (err error) {
	for _, dir := range g.Dirs {
		for _, pid := range pids {
			if cgroups.PathExists(dir) {
				err = errors.Join(err, cgroups.WriteCgroupProc(dir, pid))
			}
		}
	}
	return err
}

// Set changes the limits. Those that are zero stay as they are.
func (g *Group) Set(limits Limits) error {
	m, err := g.manager()
	if err != nil {
		return err
	}
	if err := m.Set(limits.resources()); err != nil {
		return fmt.Errorf("set the limits of cgroup %s: %w", g.Name, err)
	}
	return nil
}

// LimitsAbove reports whether the group above this one limits memory, and CPU time.
func (g *Group) LimitsAbove() (memory, cpu bool) {
	limits := func(files ...string) bool {
		for _, dir := range g.Dirs {
			for _, file := range files {
				var limit int64 // "max" is not a number, and cgroup v1 has a huge or a negative one for it.
				text, _ := os.ReadFile(filepath.Join(filepath.Dir(dir), file))
				if _, err := fmt.Sscan(string(text), &limit); err == nil && limit > 0 && limit < 1<<62 {
					return true
				}
			}
		}
		return false
	}
	return limits("memory.max", "memory.limit_in_bytes"), limits("cpu.max", "cpu.cfs_quota_us")
}

// Contains reports whether a process is in the group.
func (g *Group) Contains(pid int) bool {
	for _, dir := range g.Dirs {
		if pids, _ := cgroups.GetPids(dir); slices.Contains(pids, pid) {
			return true
		}
	}
	return false
}

// Remove removes the group, if it exists. What is still inside is moved out, not killed: that is the
// shim, a logger that is finishing, or a daemon that a hook started.
func (g *Group) Remove() error {
	m, err := g.manager()
	if err != nil {
		return err
	}
	for controller, dir := range g.Dirs {
		if err := evict(dir, g.Homes[controller]); err != nil {
			return fmt.Errorf("empty cgroup %s: %w", dir, err)
		}
	}
	if err := m.Destroy(); err != nil {
		return fmt.Errorf("remove cgroup %s: %w", g.Name, err)
	}
	return nil
}

func evict(dir, home string) error {
	pids, err := cgroups.GetPids(dir)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	for _, pid := range pids {
		if home != "" && cgroups.WriteCgroupProc(home, pid) == nil {
			continue
		}
		// The home is gone if containerd's unit has stopped.
		if moveErr := cgroups.WriteCgroupProc(hierarchyRoot(dir), pid); !errors.Is(moveErr, unix.ESRCH) {
			err = errors.Join(err, moveErr)
		}
	}
	return err
}

// hierarchyRoot returns the topmost group above dir, which need not exist.
func hierarchyRoot(dir string) (root string) {
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if cgroups.PathExists(filepath.Join(dir, "cgroup.procs")) {
			root = dir
		}
	}
	return root
}
