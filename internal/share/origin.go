package share

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/moby/sys/mountinfo"

	"github.com/agentbox/agentbox/internal/beneath"
)

var (
	engineRoots = []string{"/var/lib/docker", "/var/lib/nerdctl", "/var/lib/kubelet", "/var/lib/containerd", "/run/containerd", "/run/docker"}
	// ownFile matches what an engine keeps for a container or pod, and gives the engine's directory and the id.
	ownFile = regexp.MustCompile(`^(/.+)/(?:(?:containers|etchosts)(?:/[^/]+)?|io\.containerd\.grpc\.v1\.cri/sandboxes|pods)/([0-9a-f-]{32,64})(?:/|$)`)
	// engineDirs are the parts of such a directory that only the engine uses.
	engineDirs = []string{"containers", "etchosts", "volumes", "io.containerd.grpc.v1.cri", "pods"}
	// initProgram is what --init mounts.
	initProgram = regexp.MustCompile(`^/(usr|s?bin)/(.*/)?(docker-init|tini|tini-static)$`)
)

// Engines tells the files that container engines manage from the user's own.
type Engines struct {
	roots  []string
	mounts []*mountinfo.Info
}

// Engines knows of the usual directories, and the configured ones. It finds those that have been moved
// by the sources of a container's mounts: only the engine knew the ids in time to put them in a path.
func (s *Sensitive) Engines(configured, sources []string, ids ...string) Engines {
	roots := slices.Concat(engineRoots, configured)
	for _, source := range sources {
		if match := ownFile.FindStringSubmatch(filepath.Clean(source)); match != nil && slices.Contains(ids, match[2]) {
			for _, dir := range engineDirs {
				roots = append(roots, filepath.Join(match[1], dir))
			}
		}
	}
	e := Engines{mounts: s.mounts}
	for _, root := range roots {
		if resolved, err := filepath.EvalSymlinks(root); err == nil {
			e.roots = append(e.roots, resolved)
		}
	}
	return e
}

func (e Engines) manage(path string) bool {
	return slices.ContainsFunc(e.roots, func(root string) bool { return beneath.Within(path, root) })
}

// mounted reports whether a mount is one that an engine made.
func (e Engines) mounted(m *mountinfo.Info) bool { return e.manage(filepath.Dir(m.Mountpoint)) }

// Origin returns where a source of the user's own really is, or "" for one that an engine manages.
// A subPath of a hostPath, or a volume with o=bind, is the user's though it is mounted among the engine's.
func (e Engines) Origin(source *Source) string {
	if source.readOnly && initProgram.MatchString(source.Path) {
		return ""
	}
	if !e.manage(source.Path) {
		return source.Path
	}
	var own *mountinfo.Info
	for _, m := range e.mounts {
		if beneath.Within(source.Path, m.Mountpoint) && (own == nil || len(m.Mountpoint) >= len(own.Mountpoint)) {
			own = m
		}
	}
	info, err := source.file.Stat()
	if own == nil || !e.mounted(own) || err != nil {
		return ""
	}
	origin, inFileSystem := "", filepath.Join(own.Root, source.Path[len(own.Mountpoint):])
	for _, m := range e.mounts {
		if m.Major != own.Major || m.Minor != own.Minor || !beneath.Within(inFileSystem, m.Root) || e.mounted(m) {
			continue
		}
		path := filepath.Join(m.Mountpoint, inFileSystem[len(m.Root):])
		if other, err := os.Stat(path); err != nil || !os.SameFile(info, other) {
			continue
		}
		if e.manage(path) {
			return ""
		} else if origin == "" {
			origin = path
		}
	}
	return origin
}
