package share

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

var (
	engineRoots = []string{"/var/lib/docker", "/var/lib/nerdctl", "/var/lib/kubelet", "/var/lib/containerd", "/run/containerd", "/run/docker"}
	// ownFile matches what an engine keeps for a container or pod, and gives the engine's directory and the id.
	ownFile = lazyregexp.New(`^(/.+)/(?:(?:containers|etchosts)(?:/[^/]+)?|io\.containerd\.grpc\.v1\.cri/sandboxes|pods)/([0-9a-f-]{32,64})(?:/|$)`)
	// engineDirs are the parts of such a directory that only the engine uses.
	engineDirs = []string{"containers", "etchosts", "volumes", "io.containerd.grpc.v1.cri", "pods"}
	// volume matches those of Docker and nerdctl, and peerFile what they mount from a container whose network is shared.
	volume   = lazyregexp.New(`/volumes/([^/]+/)?[^/]+/_data(/|$)`)
	peerFile = lazyregexp.New(`/[0-9a-f]{64}/(hosts|hostname|resolv\.conf)$`)
	// initProgram is what --init mounts.
	initProgram = lazyregexp.New(`^/(usr|s?bin)/(.*/)?(docker-init|tini|tini-static)$`)
)

// Owner is the container that mounts are opened for.
type Owner struct {
	// IDs are those that its engine has given to it, and to its pod.
	IDs []string
	Pod bool
}

// Engines tells the files that container engines manage from the user's own.
type Engines struct {
	// roots include the configured ones.
	roots, configured []string
	owner             Owner
	mounts            []*mountinfo.Info
}

// Engines knows of the usual directories, and the configured ones. It finds those that have been moved
// by the sources of a container's mounts: only the engine knew the ids in time to put them in a path.
func (s *Sensitive) Engines(configured, sources []string, owner Owner) Engines {
	roots := slices.Concat(engineRoots, configured)
	for _, source := range sources {
		if match := ownFile.FindStringSubmatch(filepath.Clean(source)); match != nil && slices.Contains(owner.IDs, match[2]) {
			for _, dir := range engineDirs {
				roots = append(roots, filepath.Join(match[1], dir))
			}
		}
	}
	return Engines{roots: resolveAll(roots), configured: resolveAll(configured), owner: owner, mounts: s.mounts}
}

func resolveAll(paths []string) (existing []string) {
	for _, path := range paths {
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			existing = append(existing, resolved)
		}
	}
	return existing
}

func withinAny(path string, dirs []string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return beneath.Within(path, dir) })
}

func (e Engines) manage(path string) bool { return withinAny(path, e.roots) }

// provide reports whether an engine would give this container one of its paths. Any other, such as
// another pod's Secrets, was named by whoever made the container, and is judged as a workspace.
func (e Engines) provide(path string) bool {
	return withinAny(path, e.configured) || !e.owner.Pod && (volume.MatchString(path) || peerFile.MatchString(path)) ||
		slices.ContainsFunc(strings.Split(path, "/"), func(name string) bool { return len(name) >= 32 && slices.Contains(e.owner.IDs, name) })
}

// mounted reports whether a mount is one that an engine made.
func (e Engines) mounted(m *mountinfo.Info) bool { return e.manage(filepath.Dir(m.Mountpoint)) }

// Origin returns where a source of the user's own really is, or "" for one that an engine manages.
// A subPath of a hostPath, or a volume with o=bind, is the user's though it is mounted among the engine's.
func (e Engines) Origin(source *Source) string {
	if source.readOnly && initProgram.MatchString(source.Path) {
		return ""
	}
	path := source.Path
	if e.manage(path) {
		path = e.boundFrom(source)
	}
	if e.manage(path) && e.provide(path) {
		return ""
	}
	return path
}

// boundFrom returns the path from which an engine has mounted a source, or else the source's own.
func (e Engines) boundFrom(source *Source) string {
	var own *mountinfo.Info
	for _, m := range e.mounts {
		if beneath.Within(source.Path, m.Mountpoint) && (own == nil || len(m.Mountpoint) >= len(own.Mountpoint)) {
			own = m
		}
	}
	info, err := source.file.Stat()
	if own == nil || !e.mounted(own) || err != nil {
		return source.Path
	}
	origin, inFileSystem := source.Path, filepath.Join(own.Root, source.Path[len(own.Mountpoint):])
	for _, m := range e.mounts {
		if m.Major != own.Major || m.Minor != own.Minor || !beneath.Within(inFileSystem, m.Root) || e.mounted(m) {
			continue
		}
		path := filepath.Join(m.Mountpoint, inFileSystem[len(m.Root):])
		if other, err := os.Stat(path); err != nil || !os.SameFile(info, other) {
			continue
		}
		if e.manage(path) {
			return path
		} else if origin == source.Path {
			origin = path
		}
	}
	return origin
}
