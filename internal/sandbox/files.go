package sandbox

import (
	"regexp"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
	"github.com/agentbox/agentbox/internal/gateway"
	"github.com/agentbox/agentbox/internal/oci"
	"github.com/agentbox/agentbox/internal/share"
)

// The gateway decides by these two files, so the guest gets copies and never the host's own.
const (
	hostsPath      = "/etc/hosts"
	resolvConfPath = "/etc/resolv.conf"
	maxCopySize    = 1 * mib
)

// scratchPaths are kept on the VM's own disk, since a nested engine's overlay cannot be on the share.
var scratchPaths = []string{"/var/lib/docker", "/var/lib/containerd"}

// imageVolume matches the anonymous volumes that engines make for an image's VOLUME.
var imageVolume = regexp.MustCompile(`/volumes/([^/]+/)?[0-9a-f]{64}(/_data)?$`)

// Files are a container's root and bind mounts, opened and judged before anything boots.
type Files struct {
	plan *oci.Plan
	root *share.Source
	// binds are by their place among the guest's mounts.
	binds   map[int]*share.Source
	copies  []*copied
	scratch []string
}

// copied is a host file of which the guest has a copy.
type copied struct {
	path   string
	source *share.Source
	// sent is the content that the copy was made from. Sandbox.syncing guards it.
	sent []byte
}

func (c *copied) forGuest(content []byte) *api.Copy {
	if c.path == resolvConfPath {
		content = gateway.GuestResolvConf(content)
	}
	return &api.Copy{Path: c.path, Content: content}
}

// OpenFiles opens the files of a container whose root file system is mounted at rootfs.
func (h Host) OpenFiles(plan *oci.Plan, rootfs string) (_ *Files, err error) {
	sensitive, err := h.sensitive()
	if err != nil {
		return nil, err
	}
	f := &Files{plan: plan, binds: map[int]*share.Source{}}
	if f.root, err = sensitive.Open(rootfs, plan.Guest.Root.Readonly, true); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			f.Close()
		}
	}()
	sensitive.Add(h.Protected...)
	named := map[string]*share.Source{}
	for _, bind := range plan.Binds {
		if slices.Contains(scratchPaths, bind.Destination) && imageVolume.MatchString(bind.Source) {
			f.scratch = append(f.scratch, bind.Destination)
			continue
		}
		source, err := sensitive.Open(bind.Source, bind.ReadOnly, bind.Recursive)
		if err != nil {
			return nil, err
		}
		named[bind.Source] = source
		if !source.IsDir && (bind.Destination == hostsPath || bind.Destination == resolvConfPath) {
			f.copies = append(f.copies, &copied{path: bind.Destination, source: source})
		} else {
			f.binds[bind.Index] = source
		}
	}
	for name, source := range named {
		if err := f.checkLinks(name, source); err != nil {
			return nil, err
		}
	}
	if err := f.checkCopies(); err != nil {
		return nil, err
	}
	if unix.Access(rootfs, unix.W_OK) == nil {
		f.addScratch()
		f.addSealCommand()
	}
	if plan.Guest.Root.Readonly {
		return f, f.makeMountPoints()
	}
	return f, nil
}

// addScratch mounts scratch directories wherever the container has no mount of its own in the way.
func (f *Files) addScratch() {
	spec := f.plan.Guest
	for _, path := range scratchPaths {
		if !slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool {
			return oci.Within(path, m.Destination) || oci.Within(m.Destination, path)
		}) {
			f.scratch = append(f.scratch, path)
			spec.Mounts = append(spec.Mounts, specs.Mount{Type: "bind", Destination: path, Options: []string{"bind"}})
		}
	}
}

// makeMountPoints makes what crun would make in a root file system that it could write to.
func (f *Files) makeMountPoints() error {
	spec := f.plan.Guest
	points := append(slices.Clone(spec.Mounts), specs.Mount{Destination: spec.Process.Cwd})
	for i, m := range points {
		if slices.ContainsFunc(points[:i], func(earlier specs.Mount) bool { return oci.Within(m.Destination, earlier.Destination) }) {
			continue
		}
		isDir := true
		if source, ok := f.binds[i]; ok {
			isDir = source.IsDir
		} else if m.Type == "bind" || slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind") {
			isDir = slices.Contains(f.scratch, m.Destination) // Otherwise it is a copy or a device.
		}
		if err := f.root.MakeMountPoint(m.Destination, isDir); err != nil {
			return err
		}
	}
	return nil
}

// Close closes the files. It may be called more than once.
func (f *Files) Close() {
	f.root.Close()
	for _, source := range f.binds {
		source.Close()
	}
	for _, file := range f.copies {
		file.source.Close()
	}
}
