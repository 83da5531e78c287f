package watch

import (
	"fmt"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// The functions in this file are called with the watcher's lock taken.

const (
	// maxDirs bounds the directories that a watcher keeps in the kernel's memory. The shallow ones come first.
	maxDirs = 1 << 16
	// maxArrivals bounds the directories that are walked while further events wait.
	maxArrivals = 512
)

// watchedDir is a directory of a tree, by the path that it had when it was last seen.
type watchedDir struct {
	tree *Tree
	name string
}

// arrival is a directory that has been made or moved.
type arrival struct {
	watchedDir
	byOthers bool
}

// walkArrivals watches directories under their new paths. What was done in them until now has gone unreported, or has
// been reported under another path.
func (w *Watcher) walkArrivals(queue []arrival) {
	for n := 0; n < maxArrivals && len(queue) > 0; n++ {
		at := queue[0]
		queue = queue[1:]
		for _, deeper := range w.visit(at.watchedDir, &at) {
			queue = append(queue, arrival{deeper, at.byOthers})
		}
	}
	rest := map[*Tree][]watchedDir{}
	for _, at := range queue {
		rest[at.tree] = append(rest[at.tree], at.watchedDir)
	}
	for t, dirs := range rest {
		w.walkInBackground(t, dirs...)
	}
}

// walkInBackground leaves the tree incomplete until it is done.
func (w *Watcher) walkInBackground(t *Tree, queue ...watchedDir) {
	t.walks++
	t.tellCompleteness()
	w.workers.Go(func() {
		for len(queue) > 0 {
			w.mu.Lock()
			queue = append(queue[1:], w.visit(queue[0], nil)...)
			w.mu.Unlock()
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		t.walks--
		t.tellCompleteness()
	})
}

// visit marks a directory, and returns those in it. If it is an arrival, all that it has is invalidated.
func (w *Watcher) visit(at watchedDir, arrived *arrival) (deeper []watchedDir) {
	t := at.tree
	if !w.trees[t] {
		return nil
	}
	var entries []beneath.Entry
	err := w.mark(at)
	if err == nil && !t.Only {
		entries, err = t.Dir.ReadDir(at.name)
	}
	if err != nil {
		if !beneath.Absent(err) { // Otherwise it has gone again, which is an event of its own.
			t.noteGap()
			if t.As != "" {
				w.config.Warn(err)
			}
		}
		return nil
	}
	if arrived != nil {
		t.invalidate(at.name, Listing, arrived.byOthers)
	}
	for _, e := range entries {
		isDir := e.Type == unix.S_IFDIR
		if !isDir && arrived == nil {
			continue
		}
		name := path.Join(at.name, e.Name)
		if t.Skip(name, isDir) {
			continue
		}
		if arrived != nil {
			t.invalidate(name, Entry, arrived.byOthers)
			if arrived.byOthers && !isDir {
				t.checkLinks(name)
			}
		}
		if isDir {
			deeper = append(deeper, watchedDir{t, name})
		}
	}
	return deeper
}

func (t *Tree) noteGap() {
	if !t.hasGaps {
		t.hasGaps = true
		t.tellCompleteness()
	}
}

func (w *Watcher) mark(at watchedDir) error {
	fd, err := at.tree.Dir.OpenFD(at.name, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	h, err := handleOf(fd)
	if err != nil {
		return unsupported(err)
	}
	if w.dirs[h] == nil && len(w.dirs) >= maxDirs {
		return fmt.Errorf("only %d directories are watched", maxDirs)
	}
	if err := w.markInAnyGroup(fd, h.fs); err != nil {
		return err
	}
	// A directory that is mounted in the tree twice is known by only one of its paths.
	isKnown := func(d watchedDir) bool { return d.tree == at.tree }
	if i := slices.IndexFunc(w.dirs[h], isKnown); !reportsAll(fd) || i >= 0 && w.dirs[h][i] != at && w.dirs[h][i].hasHandle(h) && at.hasHandle(h) {
		at.tree.noteGap()
	}
	w.dirs[h] = append(slices.DeleteFunc(w.dirs[h], isKnown), at)
	return nil
}

// reportsAll reports whether each change to a directory raises an event, under the one name that its entry has.
// On a network file system or a FUSE mount, only this machine's own changes do.
func reportsAll(dir int) bool {
	const (
		zfsMagic = 0x2fc12fc1
		casefold = 0x40000000
	)
	var st unix.Statfs_t
	if unix.Fstatfs(dir, &st) != nil {
		return false
	}
	switch st.Type {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.BCACHEFS_SUPER_MAGIC,
		zfsMagic, unix.TMPFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC:
		flags, err := unix.IoctlGetUint32(dir, unix.FS_IOC_GETFLAGS)
		return err != nil || flags&casefold == 0
	case unix.EROFS_SUPER_MAGIC_V1, unix.SQUASHFS_MAGIC:
		return true
	}
	return false
}

// hasHandle is false for a directory that has been moved or removed.
func (d watchedDir) hasHandle(h handle) bool {
	fd, err := d.tree.Dir.OpenFD(d.name, unix.O_PATH, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	now, err := handleOf(fd)
	return err == nil && now == h
}
