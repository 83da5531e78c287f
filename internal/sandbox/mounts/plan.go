// Package mounts decides how a container's files reach the guest, and puts them in the VM's share. A [Plan] is
// one container's, and is made before anything boots. A [Share] is the sandbox's.
package mounts

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/host/paths"
	"github.com/agentbox/agentbox/internal/sandbox/oci"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/share"
	"github.com/agentbox/agentbox/policy"
)

// resolvedConf is where systemd-resolved lists the resolvers behind it.
const resolvedConf = "/run/systemd/resolve/resolv.conf"

// Config is what a container's mounts are judged by.
type Config struct {
	Policy *policy.Policy
	Host   *policy.Config
	// Sensitive are the places that the container may not have. Engine are more, in which its root file system may be.
	Sensitive, Engine []share.Place
	// Owner is the container or pod whose files the engine manages.
	Owner share.Owner
	// Saved is the container's counterpart in Snapshot, if it is a fork.
	Saved    *snapshot.Container
	Snapshot *snapshot.Snapshot
}

// Plan is a container's root and bind mounts, opened and judged.
type Plan struct {
	// spec is the configuration for the guest. Its root and mounts are the plan's own, and nothing else changes them.
	spec *specs.Spec
	root *share.Source
	// binds are by their place among the guest's mounts.
	binds map[int]*bind
	// sockets and networkFiles are by their paths in the container.
	sockets, networkFiles map[string]*share.Source
	copies                []*api.Copy
	sharedMemory          []*api.SharedMemory
	// scratch has all paths on the VM's disk, and cache those of them that outlast the VM.
	scratch, cache []string
	covers         []cover
	notices        []string
	// attachments are the container's in the share. They start with the root's.
	attachments []*attachment
}

// Open opens the files of a container whose root file system is mounted at rootfs.
func Open(c Config, container *oci.Plan, rootfs string) (_ *Plan, err error) {
	sensitive, err := share.NewSensitive(c.Sensitive...)
	if err != nil {
		return nil, err
	}
	spec := *container.Guest
	spec.Root, spec.Mounts = new(*spec.Root), slices.Clone(spec.Mounts)
	p := &Plan{spec: &spec, binds: map[int]*bind{}, sockets: map[string]*share.Source{}, networkFiles: map[string]*share.Source{}}
	if p.root, err = sensitive.Open(rootfs, spec.Root.Readonly, true); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			p.Close()
		}
	}()
	if err := p.root.CheckUnguarded(); err != nil {
		return nil, err
	}
	if err := p.openBinds(c, container, sensitive); err != nil {
		return nil, err
	}
	writable := unix.Access(rootfs, unix.W_OK) == nil
	if err := p.planDisk(c, writable); err != nil {
		return nil, err
	}
	if writable {
		p.addSealCommand()
	}
	if c.Saved != nil {
		if err := p.matchMounts(c.Saved.Mounts); err != nil {
			return nil, c.Snapshot.Refuse(err)
		}
	}
	p.covers = p.findCovers()
	if err := p.planGuards(c); err != nil {
		return nil, err
	}
	if err := p.useSavedFiles(c.Snapshot); err != nil {
		return nil, err
	}
	if spec.Root.Readonly {
		return p, p.makeMountPoints()
	}
	return p, nil
}

func (p *Plan) openBinds(c Config, container *oci.Plan, sensitive *share.Sensitive) (err error) {
	sensitive.Add(c.Engine...)
	engines, named := sensitive.Engines(append([]string{paths.Volumes}, c.Host.Mounts.EngineRoots...), Sources(container), c.Owner), map[string]*share.Source{}
	for _, m := range container.Binds {
		if named[m.Source], err = sensitive.Open(m.Source, m.ReadOnly, m.Recursive); err != nil {
			return err
		}
		b := &bind{Source: named[m.Source], named: m.Source, destination: m.Destination, origin: engines.Origin(named[m.Source]), readOnlyInGuest: m.ReadOnly}
		if err := p.add(m.Index, b, c.Policy); err != nil {
			return fmt.Errorf("cannot mount %s: %w", m.Source, err)
		}
	}
	if err := p.planVolumes(); err != nil {
		return err
	}
	for name, source := range named {
		if err := p.checkLinks(name, source); err != nil {
			return err
		}
	}
	return p.checkNetworkFiles()
}

// Sources returns those of a container's binds, as the engine named them.
func Sources(container *oci.Plan) (paths []string) {
	for _, m := range container.Binds {
		paths = append(paths, m.Source)
	}
	return paths
}

// CloneRoot returns a detached mount of the root file system.
func (p *Plan) CloneRoot() (*os.File, error) { return p.root.Clone() }

// Sockets returns the host's sockets that the container is granted, by their paths in it.
func (p *Plan) Sockets() map[string]*share.Source { return p.sockets }

// NetworkFiles returns the container's hosts file and resolv.conf, where it has them, by their paths in it.
func (p *Plan) NetworkFiles() map[string]*share.Source { return p.networkFiles }

// Cached returns the container's paths that outlast the VM.
func (p *Plan) Cached() []string { return p.cache }

// Workspaces returns where the container's workspaces are on the host.
func (p *Plan) Workspaces() (paths []string) {
	for _, i := range slices.Sorted(maps.Keys(p.binds)) {
		if b := p.binds[i]; b.origin != "" {
			paths = append(paths, b.origin)
		}
	}
	return paths
}

// ForGuest returns the container's configuration with the guest's paths, and the part of the request to create it that
// concerns its files. The plan must have been attached.
func (p *Plan) ForGuest() (*specs.Spec, *api.CreateContainerRequest, error) {
	spec := *p.spec
	spec.Mounts = p.inMountOrder(spec.Mounts)
	request := &api.CreateContainerRequest{Scratch: p.scratch, Copies: slices.Clone(p.copies), SharedMemory: p.sharedMemory}
	for path, source := range p.sockets {
		// So that those users can connect who could on the host.
		info, err := source.Stat()
		if err != nil {
			return nil, nil, err
		}
		request.Sockets = append(request.Sockets, &api.Socket{Path: path, Mode: uint32(info.Mode), Uid: info.Uid, Gid: info.Gid})
	}
	return &spec, request, nil
}

// addSealCommand gives the container the agent's own program, which is static and so runs in any image.
func (p *Plan) addSealCommand() {
	p.spec.Mounts = append(p.spec.Mounts, specs.Mount{Type: "bind", Source: api.AgentPath, Destination: api.SealPath, Options: []string{"bind", "ro"}})
}

// add takes over a source, and judges it by the host's limits.
func (p *Plan) add(index int, b *bind, rules *policy.Policy) error {
	switch {
	case b.IsSocket:
		p.sockets[b.destination] = b.Source
		return rules.CheckSocket(b.realPath())
	case !b.IsDir && (b.destination == "/etc/hosts" || b.destination == "/etc/resolv.conf"):
		// The gateway decides by these two files, so the guest gets copies and never the host's own.
		if covered := p.networkFiles[b.destination]; covered != nil {
			covered.Close()
		}
		p.networkFiles[b.destination] = b.Source
		// These are what engines mount into a container on the host's network.
		if resolved, _ := filepath.EvalSymlinks(b.destination); resolved == b.Path || b.Path == resolvedConf {
			return nil
		}
		b.MakeReadOnly()
	default:
		p.binds[index] = b
	}
	if b.origin == "" {
		return nil
	}
	if rules.Workspace().Mode == policy.ReadOnly {
		b.MakeReadOnly()
	}
	return rules.CheckWorkspace(b.origin, b.IsDir, !b.Writable())
}

// addGuestMount adds a mount whose source the agent provides.
func (p *Plan) addGuestMount(path string) {
	p.spec.Mounts = append(p.spec.Mounts, specs.Mount{Type: "bind", Destination: path, Options: []string{"bind"}})
}

// addFile covers a path with a file of agentbox's own, which the guest keeps in its memory.
func (p *Plan) addFile(path string, content []byte) {
	p.addGuestMount(path)
	p.copies = append(p.copies, &api.Copy{Path: path, Content: content})
}

// makeMountPoints makes what crun would make in a root file system that it could write to.
func (p *Plan) makeMountPoints() error {
	spec := p.spec
	points := append(slices.Clone(spec.Mounts), specs.Mount{Destination: spec.Process.Cwd})
	for i, m := range points {
		if slices.ContainsFunc(points[:i], func(earlier specs.Mount) bool { return beneath.Within(m.Destination, earlier.Destination) }) {
			continue
		}
		isDir := true
		if source, ok := p.binds[i]; ok {
			isDir = source.IsDir
		} else if m.Type == "bind" || slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind") {
			isDir = slices.Contains(p.scratch, m.Destination) // Otherwise it is a copy, a socket or a device.
		}
		if err := p.root.MakeMountPoint(m.Destination, isDir); err != nil {
			return err
		}
	}
	return nil
}

// Close closes the files. It may be called more than once.
func (p *Plan) Close() {
	p.root.Close()
	for _, source := range p.binds {
		source.Close()
	}
	for _, source := range p.sockets {
		source.Close()
	}
	for _, source := range p.networkFiles {
		source.Close()
	}
}
