package lab

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

// The lab has a cgroup of its own in each hierarchy, and sees it as the root. So engines make their
// groups inside it, and all of them can be removed in the end.

const (
	cgroupRoot = "/sys/fs/cgroup"
	cgroupsEnv = "AGENTBOX_LAB_CGROUPS"
)

// labCgroups makes the lab's groups.
func labCgroups(name string) (groups []string, err error) {
	if cgroups.IsCgroup2UnifiedMode() {
		// Under cgroup v2 a group with processes cannot hand controllers down, so the caller's will not do.
		group := filepath.Join(cgroupRoot, name)
		delegate(cgroupRoot)
		return []string{group}, os.Mkdir(group, 0o755)
	}
	mounts, err := cgroups.GetCgroupMounts(false)
	if err != nil {
		return nil, err
	}
	for _, m := range mounts {
		controller := m.Subsystems[0]
		if controller == "systemd" {
			controller = "name=systemd"
		}
		own, err := cgroups.GetOwnCgroup(controller)
		if err != nil {
			return nil, err
		}
		parent := filepath.Join(m.Mountpoint, strings.TrimPrefix(own, m.Root))
		groups = append(groups, filepath.Join(parent, name))
		if err := os.Mkdir(filepath.Join(parent, name), 0o755); err != nil {
			return nil, err
		}
		for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
			if value, err := os.ReadFile(filepath.Join(parent, file)); err == nil {
				if err := os.WriteFile(filepath.Join(parent, name, file), value, 0); err != nil {
					return nil, err
				}
			}
		}
	}
	if cgroups.IsCgroup2HybridMode() {
		groups = append(groups, filepath.Join(cgroupRoot, "unified", name))
		return groups, os.Mkdir(groups[len(groups)-1], 0o755)
	}
	return groups, nil
}

// delegate hands down each controller that can be.
func delegate(group string) {
	controllers, _ := os.ReadFile(filepath.Join(group, "cgroup.controllers"))
	for _, controller := range strings.Fields(string(controllers)) {
		_ = os.WriteFile(filepath.Join(group, "cgroup.subtree_control"), []byte("+"+controller), 0)
	}
}

// enterCgroups joins the lab's groups, and makes them the root for this goroutine and its children.
func enterCgroups() error {
	for _, group := range filepath.SplitList(os.Getenv(cgroupsEnv)) {
		if err := cgroups.WriteCgroupProc(group, os.Getpid()); err != nil {
			return err
		}
	}
	runtime.LockOSThread()
	return unix.Unshare(unix.CLONE_NEWCGROUP)
}

// mountCgroups mounts the host's hierarchies again, now rooted in the lab's groups.
func mountCgroups(hierarchies []*mountinfo.Info) error {
	for _, h := range hierarchies {
		data := h.VFSOptions
		if h.FSType != "cgroup" {
			data = ""
		}
		data, _, _ = strings.Cut(data, ",release_agent")
		if err := mountAll([]mount{{h.FSType, h.Mountpoint, h.FSType, 0, data}}); err != nil {
			return err
		}
		if h.Mountpoint == cgroupRoot && h.FSType == "cgroup2" {
			leaf := filepath.Join(cgroupRoot, "init")
			if err := os.Mkdir(leaf, 0o755); err != nil {
				return err
			}
			if err := cgroups.WriteCgroupProc(leaf, os.Getpid()); err != nil {
				return err
			}
			delegate(cgroupRoot)
		}
	}
	return nil
}
