package share

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Place is a host path that a guest must not reach. A mount of it, or of a directory above it, is refused.
type Place struct {
	Path string
	// What finishes the phrase "Path, which is ...".
	What string
	// Beneath refuses mounts of what lies beneath Path too.
	Beneath bool
	// ReadOnlyOK refuses only mounts that can be written to.
	ReadOnlyOK bool
}

const (
	engineSocket = "a container engine's socket"
	engineState  = "a container engine's state"
	engineConfig = "a container engine's configuration"
)

// builtIn are the places that give control of the host. What is beneath an engine's state is not
// refused, because the engine keeps volumes and root file systems there.
var builtIn = []Place{
	{Path: "/", What: "the host's root"},
	{Path: "/dev", What: "the host's devices"},
	{Path: "/run/containerd/containerd.sock", What: engineSocket},
	{Path: "/run/containerd/containerd.sock.ttrpc", What: engineSocket},
	{Path: "/run/k3s/containerd/containerd.sock", What: engineSocket},
	{Path: "/run/docker.sock", What: engineSocket},
	{Path: "/var/run/docker.sock", What: engineSocket},
	{Path: "/run/docker/containerd/containerd.sock", What: engineSocket},
	{Path: "/run/podman/podman.sock", What: engineSocket},
	{Path: "/run/crio/crio.sock", What: engineSocket},
	{Path: "/run/buildkit/buildkitd.sock", What: engineSocket},
	{Path: "/var/lib/containerd", What: engineState},
	{Path: "/var/lib/docker", What: engineState},
	{Path: "/var/lib/nerdctl", What: engineState},
	{Path: "/var/lib/kubelet", What: engineState},
	// These hold each container's annotations, and so its policy after a restart.
	{Path: "/var/lib/containerd/io.containerd.metadata.v1.bolt", What: engineState, Beneath: true},
	{Path: "/var/lib/docker/containers", What: engineState, ReadOnlyOK: true},
	{Path: "/etc/containerd", What: engineConfig, Beneath: true, ReadOnlyOK: true},
	{Path: "/etc/docker", What: engineConfig, Beneath: true, ReadOnlyOK: true},
	{Path: "/etc/nerdctl", What: engineConfig, Beneath: true, ReadOnlyOK: true},
	{Path: "/etc/cni", What: engineConfig, Beneath: true, ReadOnlyOK: true},
}

// kernelFileSystems are the host kernel's controls, wherever they are mounted.
var kernelFileSystems = map[int64]string{
	unix.PROC_SUPER_MAGIC: "proc", unix.SYSFS_MAGIC: "sysfs", unix.CGROUP_SUPER_MAGIC: "cgroup",
	unix.CGROUP2_SUPER_MAGIC: "cgroup2", unix.DEBUGFS_MAGIC: "debugfs", unix.TRACEFS_MAGIC: "tracefs",
	unix.SECURITYFS_MAGIC: "securityfs", unix.BPF_FS_MAGIC: "bpf", unix.BINFMTFS_MAGIC: "binfmt_misc",
	unix.EFIVARFS_MAGIC: "efivarfs", unix.PSTOREFS_MAGIC: "pstore", unix.SELINUX_MAGIC: "selinuxfs",
	unix.DEVPTS_SUPER_MAGIC: "devpts", 0x62656570: "configfs",
}

// Sensitive is the list of places that are never shared, as the host's files stood when it was made.
type Sensitive struct {
	places []located
	mounts []*mountinfo.Info
}

// located is a Place with the files that lead to it. Comparing files rather than names sees through
// bind mounts.
type located struct {
	Place
	// self is nil if the place does not exist. A guest could still create it from a directory above.
	self  fs.FileInfo
	above []fs.FileInfo
}

// NewSensitive returns the built-in list with more places added.
func NewSensitive(more ...Place) (*Sensitive, error) {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return nil, fmt.Errorf("list the host's mounts: %w", err)
	}
	s := &Sensitive{mounts: mounts}
	s.Add(slices.Concat(builtIn, more)...)
	stores, _ := filepath.Glob("/var/lib/nerdctl/*/containers") // One for each containerd. It fails only on a bad pattern.
	for _, store := range stores {
		s.Add(Place{Path: store, What: engineState})
	}
	return s, nil
}

// Add adds places to the list.
func (s *Sensitive) Add(places ...Place) {
	for _, place := range places {
		l := located{Place: place}
		l.self, _ = os.Stat(place.Path)
		// Both the name and what it resolves to matter: a guest could replace a link on the way.
		for path := place.Path; path != filepath.Dir(path); path = filepath.Dir(path) {
			l.above = append(l.above, statAll(filepath.Dir(path))...)
			if target, err := filepath.EvalSymlinks(path); err == nil && target != path {
				l.above = append(l.above, statAll(parents(target)...)...)
			}
		}
		s.places = append(s.places, l)
	}
}

// judge returns an error if the source, or a mount that comes with it, exposes a sensitive place.
func (s *Sensitive) judge(source *Source, info fs.FileInfo) error {
	if err := s.judgeOne(source.procPath(), info, statAll(parents(source.Path)...), source.readOnly); err != nil {
		return err
	}
	if !source.recursive {
		return nil
	}
	for _, m := range s.mounts {
		if !strings.HasPrefix(m.Mountpoint, source.Path+"/") {
			continue
		}
		// A mount point that cannot be reached by name is covered by another mount.
		if info, err := os.Stat(m.Mountpoint); err == nil {
			if err := s.judgeOne(m.Mountpoint, info, nil, source.readOnly); err != nil {
				return fmt.Errorf("through the mount at %s, %w", m.Mountpoint, err)
			}
		}
	}
	return nil
}

func (s *Sensitive) judgeOne(path string, info fs.FileInfo, above []fs.FileInfo, readOnly bool) error {
	var st unix.Statfs_t
	if err := unix.Statfs(path, &st); err != nil {
		return err
	}
	if name, ok := kernelFileSystems[st.Type]; ok {
		return fmt.Errorf("it would expose the host kernel's %s file system; remove the mount", name)
	}
	for _, place := range s.places {
		if place.ReadOnlyOK && readOnly {
			continue
		}
		inside := place.self != nil && (os.SameFile(place.self, info) || place.Beneath && includes(above, place.self))
		if !inside && !includes(place.above, info) {
			continue
		}
		fix := "mount a narrower directory"
		if place.ReadOnlyOK {
			fix = "mount it read-only"
		} else if inside {
			fix = "remove the mount"
		}
		return fmt.Errorf("it would expose %s, which is %s; %s", place.Path, place.What, fix)
	}
	return nil
}

func includes(files []fs.FileInfo, file fs.FileInfo) bool {
	return slices.ContainsFunc(files, func(f fs.FileInfo) bool { return os.SameFile(f, file) })
}

func parents(path string) (dirs []string) {
	for ; path != filepath.Dir(path); path = filepath.Dir(path) {
		dirs = append(dirs, filepath.Dir(path))
	}
	return dirs
}

// statAll returns those of the files that exist.
func statAll(paths ...string) (files []fs.FileInfo) {
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			files = append(files, info)
		}
	}
	return files
}
