package mounts

import (
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/sandbox/snapshot"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/protect"
	"github.com/agentbox/agentbox/internal/workspace/share"
	"github.com/agentbox/agentbox/internal/workspace/watch"
)

// maxEditBatches may wait for a slow guest's inotify watchers. Later ones are dropped, as inotify's own would be. The
// guest's cache does not depend on them.
const maxEditBatches = 64

// edits collects the host's changes to shared files.
type edits struct {
	start, warned sync.Once
	// watcher is nil until there is something to watch, or if err says why that cannot be done.
	watcher atomic.Pointer[watch.Watcher]
	err     error
	queue   chan []watch.Change
}

// Edits has the host's changes to the files in the share, by their paths in the guest.
func (s *Share) Edits() <-chan []watch.Change { return s.edits.queue }

// Watch watches those of a container's mounts that are not watched yet. They must be in the share.
func (s *Share) Watch(p *Plan) {
	root := p.attachments[0]
	s.watchRoot(root, p.root)
	fresh := []*attachment{root}
	for _, b := range p.binds {
		if a := b.attachment; a.source == nil {
			a.source, fresh = b, append(fresh, a)
			s.watchBind(a, b)
		}
		for _, other := range s.allAttachments() {
			if other.source != nil && other != b.attachment && p.hasTwice(b, other.source) {
				b.attachment.cache.addGap()
				other.cache.addGap()
			}
		}
	}
	for _, a := range fresh {
		a.cache.place(a.inGuest())
	}
}

// hasTwice reports whether the guest can write files through one of two mounts, and find them in the other. It expects to
// at once, which no report is quick enough for. A mount that hides its own source in the other gives no second way.
func (p *Plan) hasTwice(own, other *bind) bool {
	if own.isSaved() || other.isSaved() || !own.Writable() && !other.Writable() {
		return false
	}
	inner, outer := own, other
	if !beneath.Within(inner.Path, outer.Path) {
		inner, outer = outer, inner
	}
	if !beneath.Within(inner.Path, outer.Path) {
		return false
	}
	for _, b := range p.binds {
		if b == other {
			return inner.destination != filepath.Join(outer.destination, inner.Path[len(outer.Path):])
		}
	}
	return true
}

func skipNothing(string, bool) bool { return false }

// watchRoot is for what `nerdctl cp` and hooks write. That is rare, so it invalidates all.
func (s *Share) watchRoot(a *attachment, root *share.Source) {
	dir, err := upperLayer(root)
	if err != nil {
		dir, err = a.openAsShared(root)
	}
	s.addTree(a, &watch.Tree{Dir: dir, Skip: skipNothing, Cache: a.cache.forTree(true)}, err)
}

// upperLayer opens the directory that gets an overlay's changes. It has far fewer directories to watch than the image.
func upperLayer(root *share.Source) (beneath.Dir, error) {
	var name unix.Utsname
	var major, minor int
	if err := unix.Uname(&name); err != nil {
		return beneath.Dir{}, err
	}
	// Before that, a write through the overlay raised no event there.
	if _, err := fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor); err != nil || major*1000+minor < 6005 {
		return beneath.Dir{}, unix.ENOTSUP
	}
	merged, err := root.Dir()
	if err != nil {
		return merged, err
	}
	defer merged.Close()
	if upper, ok := snapshot.UpperLayer(merged); ok {
		return upper, nil
	}
	return beneath.Dir{}, unix.ENOENT
}

// openAsShared opens a directory with just those mounts beneath it that the guest has, whatever the host mounts later.
func (a *attachment) openAsShared(source *share.Source) (beneath.Dir, error) {
	mount, err := source.CloneReadOnly()
	if err != nil {
		return beneath.Dir{}, err
	}
	a.unwatch = append(a.unwatch, func() { mount.Close() })
	return beneath.OpenDir(beneath.ProcPath(int(mount.Fd())))
}

func (s *Share) watchBind(a *attachment, b *bind) {
	if b.guarded != nil && b.IsDir {
		// `agentbox apply` and `discard` change what the guest sees, and need not touch the workspace for that.
		store, err := beneath.OpenDir(b.guarded.Dir(s.heldDir))
		skip := func(name string, _ bool) bool { return !held.IsJournal(name) }
		s.addTree(a, &watch.Tree{Dir: store, Only: true, Skip: skip, Cache: a.cache.forTree(true)}, err)
	}
	if b.origin == "" && !b.IsDir || b.isSaved() {
		return // An engine's own files, such as /etc/hostname, are not worth a watcher. A snapshot's never change.
	}
	tree := &watch.Tree{As: b.inGuest(), Skip: skipNothing, Cache: a.cache.forTree(false)}
	var err error
	if file := filepath.Base(b.Path); b.IsDir {
		tree.Dir, err = a.openAsShared(b.Source)
	} else {
		tree.Dir, err = b.Dir()
		tree.Only, tree.Skip = true, func(name string, isDir bool) bool { return name != file || isDir }
	}
	if b.IsDir && b.guarded != nil {
		rules := protect.New(b.guarded.Settings, nil)
		tree.Skip = func(name string, isDir bool) bool {
			return rules.IsHidden(name, map[bool]uint32{true: unix.S_IFDIR, false: unix.S_IFREG}[isDir])
		}
	}
	s.addTree(a, tree, err)
}

// addTree watches a tree, unless err says that its Dir could not be opened. If it does not, the tree stays incomplete.
func (s *Share) addTree(a *attachment, tree *watch.Tree, err error) {
	e := &s.edits
	e.start.Do(func() {
		var w *watch.Watcher
		w, e.err = watch.New(watch.Config{Report: e.add, Warn: s.warnOfEdits, Helpers: []string{"virtiofsd", "agentbox-guard"}})
		e.watcher.Store(w)
	})
	w := e.watcher.Load()
	if err == nil && w == nil {
		tree.Dir.Close()
		err = e.err
	}
	switch {
	case err == nil:
		w.Add(tree)
		a.unwatch = append(a.unwatch, func() { w.Remove(tree) })
	case tree.As != "":
		s.warnOfEdits(err)
	default:
		log.L.WithError(err).Debug("the guest will cache a mount only briefly")
	}
}

func (s *Share) warnOfEdits(err error) {
	s.edits.warned.Do(func() {
		s.log(audit.Record{Source: audit.Host, Kind: audit.KindPolicy, Action: audit.ActionWarning,
			Reason: "watchers in the guest may not hear of the host's edits", Error: err.Error()})
	})
}

func (a *attachment) stopWatching() {
	a.cache.place("")
	for _, undo := range a.unwatch {
		undo()
	}
	a.unwatch = nil
}

func (e *edits) add(changes []watch.Change) {
	select {
	case e.queue <- changes:
	default:
	}
}

func (e *edits) close() {
	e.start.Do(func() { e.err = unix.ESHUTDOWN })
	if w := e.watcher.Load(); w != nil {
		w.Close()
	}
}
