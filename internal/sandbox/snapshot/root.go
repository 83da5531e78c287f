package snapshot

import (
	"context"
	"errors"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/vmm/sparse"
)

// MirrorRoot is for a container's root file system. Of an overlay, it keeps only how that differs from the
// image. Of any other it keeps all.
func (d *Draft) MirrorRoot(m Mount, root beneath.Dir, progress sparse.Progress) (*Mirror, error) {
	mirror, err := newMirror(root, d.Files(m), progress)
	if err != nil {
		return nil, err
	}
	c := &changes{root: root}
	if upper, ok := UpperLayer(root); ok {
		c.upper, mirror.release = &upper, func() { upper.Close() }
	}
	mirror.list = c.list
	mirror.finish = func() error { return os.WriteFile(d.removed(m), c.removed, 0o600) }
	return mirror, nil
}

// UpperLayer returns the directory in which an overlay keeps what has been written to it.
func UpperLayer(root beneath.Dir) (upper beneath.Dir, ok bool) {
	var st unix.Statx_t
	err := root.At(".", func(dir int, base string) error { return unix.Statx(dir, base, 0, unix.STATX_MNT_ID, &st) })
	if err != nil || st.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 {
		return upper, false
	}
	mounts, _ := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { // Then all is kept.
		return uint64(m.ID) != st.Mnt_id || m.FSType != "overlay" || m.Root != "/", false
	})
	for _, m := range mounts {
		for option := range strings.SplitSeq(m.VFSOptions, ",") {
			if dir, found := strings.CutPrefix(option, "upperdir="); found && filepath.IsAbs(dir) {
				upper, err = beneath.OpenDir(dir)
				return upper, err == nil
			}
		}
	}
	return upper, false
}

// changes finds out where a root differs from its image. The upper layer only gives the names: content
// is read through the overlay, whichever way that has of storing it.
type changes struct {
	root  beneath.Dir
	upper *beneath.Dir
	// whole has the directories that owe nothing to what the image has at their paths.
	whole   map[string]bool
	removed []byte
}

// list is called for each directory before those beneath it, and for "." anew in each update.
func (c *changes) list(dir string) ([]beneath.Entry, error) {
	if dir == "." {
		c.whole, c.removed = map[string]bool{}, nil
	}
	inherited := c.whole[path.Dir(dir)]
	c.whole[dir] = inherited || c.upper == nil || c.replacesLower(dir)
	if c.whole[dir] && !inherited {
		c.noteRemoval(dir)
	}
	if c.whole[dir] {
		return c.root.ReadDir(dir)
	}
	entries, err := c.upper.ReadDir(dir)
	for _, e := range entries {
		if _, err := c.root.Stat(path.Join(dir, e.Name)); beneath.Absent(err) {
			c.noteRemoval(path.Join(dir, e.Name))
		}
	}
	return entries, err
}

func (c *changes) noteRemoval(name string) { c.removed = append(append(c.removed, name...), 0) }

// replacesLower reports whether a directory was made anew, or moved here from elsewhere in the image.
func (c *changes) replacesLower(dir string) bool {
	fd, err := c.upper.OpenFD(dir, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return true
	}
	defer unix.Close(fd)
	for _, key := range []string{"trusted.overlay.opaque", "trusted.overlay.redirect", "user.overlay.opaque", "user.overlay.redirect"} {
		if _, err := unix.Fgetxattr(fd, key, nil); err == nil {
			return true
		}
	}
	return false
}

// RestoreRoot makes a new container's root file system, of the same image, what the saved one was.
func (s *Snapshot) RestoreRoot(ctx context.Context, m Mount, root beneath.Dir) error {
	removed, err := os.ReadFile(s.removed(m))
	if err != nil {
		return err
	}
	from, err := beneath.OpenDir(s.Files(m))
	if err != nil {
		return err
	}
	defer from.Close()
	mirror := &Mirror{from: from, to: root, list: from.ReadDir, merging: true, copied: map[string]stamp{}}
	for name := range strings.SplitSeq(string(removed), "\x00") {
		if name == "." {
			mirror.merging = false
		} else if name != "" {
			err = errors.Join(err, mirror.remove(name))
		}
	}
	if err != nil {
		return err
	}
	return mirror.Update(ctx)
}
