package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

func mountScratch() error {
	// The disk starts as a hole, so its inode tables are zero already. It does not outlive the VM, so
	// there is nothing for barriers to protect.
	return mount(scratchDevice, scratchDir, "ext4", unix.MS_NOATIME, "noinit_itable,nobarrier,discard,no_prefetch_block_bitmaps")
}

// makeScratch returns the source for a container's scratch path.
func (a *agent) makeScratch(c *container, path string, owner user) (string, error) {
	cache := a.cache.Load()
	if cache == nil {
		if err := a.mountScratch(); err != nil {
			return "", err
		}
	}
	source := filepath.Join(scratchDir, c.name, url.PathEscape(path))
	return source, cache.withRoom(func() error { return makeOwned(source, owner) })
}

// provideScratch returns the sources for all of a container's scratch paths, the cached ones included.
func (a *agent) provideScratch(c *container, r *api.CreateContainerRequest, owner user) (sources map[string]string, err error) {
	sources = map[string]string{}
	if r.Cache != nil {
		if sources, err = a.cache.Load().provide(r.Cache, owner); err != nil {
			return nil, explainCache(err)
		}
	}
	for _, path := range r.Scratch {
		if sources[path] != "" {
			continue
		}
		if sources[path], err = a.makeScratch(c, path, owner); err != nil && r.Cache != nil {
			return nil, explainCache(err)
		} else if err != nil {
			return nil, err
		}
	}
	return sources, nil
}

func explainCache(err error) error {
	return fmt.Errorf("use the disk of mounts.cache: %w; to empty it, stop the sandbox and run `agentbox prune --cache` with its name", err)
}

func makeOwned(dir string, owner user) error {
	var made unix.Stat_t
	if unix.Stat(dir, &made) == nil && made.Mode&unix.S_IFMT == unix.S_IFDIR && int(made.Uid) == owner.uid && int(made.Gid) == owner.gid {
		return nil // The template has it, and the disk stays untouched.
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return os.Chown(dir, owner.uid, owner.gid)
}

// user is a container's user, as the guest numbers it.
type user struct {
	uid, gid int
	groups   []int
	isRoot   bool
}

func userOf(spec *specs.Spec) user {
	u, ids := spec.Process.User, spec.Linux
	outer := user{uid: outerID(u.UID, ids.UIDMappings), gid: outerID(u.GID, ids.GIDMappings), isRoot: u.UID == 0}
	for _, gid := range append([]uint32{u.GID}, u.AdditionalGids...) {
		outer.groups = append(outer.groups, outerID(gid, ids.GIDMappings))
	}
	return outer
}

// outerID returns what a container's user or group is outside its user namespace.
func outerID(id uint32, mappings []specs.LinuxIDMapping) int {
	for _, m := range mappings {
		if id >= m.ContainerID && id-m.ContainerID < m.Size {
			return int(m.HostID + id - m.ContainerID)
		}
	}
	return int(id)
}

// ownerWithin returns whose a new directory in parent should be: the user's, if an ordinary user could
// have made it there, and otherwise the parent's owner's.
func (u user) ownerWithin(parent *unix.Stat_t) (uid, gid int) {
	uid, gid = int(parent.Uid), int(parent.Gid)
	writable := parent.Mode&unix.S_IWOTH != 0 || parent.Mode&unix.S_IWGRP != 0 && slices.Contains(u.groups, gid)
	switch {
	case u.isRoot || uid != u.uid && !writable:
		return uid, gid
	case parent.Mode&unix.S_ISGID != 0:
		return u.uid, gid
	}
	return u.uid, u.gid
}

// missingParents returns the directories that crun will have to make, as root, on the way to the scratch
// paths. Each comes after its own parent, and none has a link in its path.
func missingParents(spec *specs.Spec, scratch []string) (missing []string) {
	if len(scratch) == 0 {
		return nil
	}
	view := mountView{{Destination: "/", Source: spec.Root.Path}}
	for _, m := range spec.Mounts {
		at, err := securejoin.SecureJoinVFS("/", m.Destination, view)
		if err != nil {
			continue // crun will say what is wrong with it.
		}
		for dir := filepath.Dir(at); slices.Contains(scratch, m.Destination) && view.lacks(dir); dir = filepath.Dir(dir) {
			missing = append(missing, dir)
		}
		if m.Type != "bind" && !slices.Contains(m.Options, "bind") && !slices.Contains(m.Options, "rbind") {
			m.Source = ""
		}
		view = append(view, specs.Mount{Destination: at, Source: m.Source})
	}
	slices.Sort(missing)
	return slices.Compact(missing)
}

// mountView shows a container's files before its mounts are made. A mount without a source is empty.
type mountView []specs.Mount

// find returns where the guest has a path, or "" if it is on an empty mount.
func (v mountView) find(path string) (source string, isMountPoint bool) {
	for _, m := range slices.Backward(v) {
		rest, within := strings.CutPrefix(path+"/", strings.TrimSuffix(m.Destination, "/")+"/")
		if within && m.Source != "" {
			source = filepath.Join(m.Source, rest)
		}
		if within {
			break
		}
	}
	return source, slices.ContainsFunc(v, func(m specs.Mount) bool { return m.Destination == path })
}

func (v mountView) lacks(path string) bool {
	source, isMountPoint := v.find(path)
	_, err := os.Lstat(source)
	return !isMountPoint && errors.Is(err, fs.ErrNotExist)
}

// Lstat implements [securejoin.VFS].
func (v mountView) Lstat(path string) (fs.FileInfo, error) {
	source, _ := v.find(path)
	return os.Lstat(source)
}

// Readlink implements [securejoin.VFS].
func (v mountView) Readlink(path string) (string, error) {
	source, _ := v.find(path)
	return os.Readlink(source)
}

// chownParents gives the directories from [missingParents] their owners, once they exist beneath root.
func chownParents(root string, dirs []string, u user) error {
	for _, dir := range dirs {
		// Some file systems have one owner for all, and a later mount may have covered the directory.
		err := chownParent(root, dir, u)
		if err != nil && !slices.Contains([]error{unix.EPERM, unix.EROFS, unix.ENOENT}, err) {
			return fmt.Errorf("set the owner of %s, which leads to a scratch path: %w", dir, err)
		}
	}
	return nil
}

func chownParent(root, dir string, u user) error {
	var parent, made unix.Stat_t
	if err := unix.Stat(root+filepath.Dir(dir), &parent); err != nil {
		return err
	}
	if err := unix.Lstat(root+dir, &made); err != nil {
		return err
	}
	if uid, gid := u.ownerWithin(&parent); uid != int(made.Uid) || gid != int(made.Gid) {
		return unix.Lchown(root+dir, uid, gid)
	}
	return nil
}
