// Package watch reports the changes that other programs make to trees of files.
//
// It uses fanotify, which unlike inotify says which process made a change. Those of this process's
// own helpers are a guest's writes, and to report them would be an echo.
//
// There are two kinds of report. A [Change] is for a guest's inotify watchers, and may be missed. What a tree's [Cache]
// is told is for a guest that keeps all it has read, and is complete whenever the watcher says that it is.
package watch

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// batchDelay is how long changes wait for more. By then a guard's cache of attributes has expired.
const batchDelay = 60 * time.Millisecond

// Tree is a directory to watch, with all beneath it.
type Tree struct {
	Dir beneath.Dir
	// Skip says which paths are not to be reported or entered.
	Skip func(name string, isDir bool) bool
	// As is what the paths of changes start with. If it is empty, only the Cache hears of them.
	As string
	// Only says that Skip leaves just one file, whose path is As.
	Only bool
	// Cache may be nil.
	Cache Cache

	// walks counts those under way in the background. hasGaps says that some changes cannot be seen.
	walks   int
	hasGaps bool
}

// Cache hears which parts of a tree may have changed. Its methods must not block, or call the watcher.
type Cache interface {
	// SetComplete says that anything may have changed, and whether Invalidate will hear of all changes from now on.
	// That is not so at first.
	SetComplete(bool)
	// Invalidate takes a path in the tree. byOthers is false if it only follows from what the guest has done.
	Invalidate(name string, extent Extent, byOthers bool)
}

// Extent is how much has changed at a path.
type Extent int

// The extents.
const (
	Entry   Extent = iota // the name, or the file that has it
	Listing               // a directory's attributes, or which entries it has
	Subtree               // the name, and all beneath it
)

// Change is one of inotify's events.
type Change struct {
	Path string
	Mask uint32
}

// Config says what a watcher is to do. Its functions are called from the watcher's goroutines, and must not block.
type Config struct {
	Report func([]Change)
	// Warn hears why some of the changes to a tree that has As will be missed.
	Warn func(error)
	// Helpers name the programs through which the guest writes. They count as such if they descend from this process.
	Helpers []string
}

// Watcher watches any number of trees.
type Watcher struct {
	config  Config
	workers sync.WaitGroup

	mu     sync.Mutex
	groups []*group
	// groupOf has the group that last took a directory of each file system or subvolume.
	groupOf map[unix.Fsid]*group
	helpers helpers
	trees   map[*Tree]bool
	dirs    map[handle][]watchedDir
	// changes have yet to be reported. reporting says that a goroutine will do so.
	changes   []Change
	reporting bool
	closed    bool
}

// New starts a watcher.
func New(c Config) (*Watcher, error) {
	w := &Watcher{
		config: c, helpers: helpers{names: c.Helpers, known: map[int]time.Time{}},
		groupOf: map[unix.Fsid]*group{}, trees: map[*Tree]bool{}, dirs: map[handle][]watchedDir{},
	}
	g, err := newGroup()
	if err != nil {
		return nil, err
	}
	w.addGroup(g)
	return w, nil
}

// Add takes over a tree's Dir. It watches the top at once, and the rest of a large tree in the background.
func (w *Watcher) Add(t *Tree) {
	const atOnce = 32
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		t.Dir.Close()
		return
	}
	w.trees[t] = true
	queue := []watchedDir{{t, "."}}
	for n := 0; n < atOnce && len(queue) > 0; n++ {
		queue = append(queue[1:], w.visit(queue[0], nil)...)
	}
	if len(queue) > 0 {
		w.walkInBackground(t, queue...)
	} else {
		t.tellCompleteness()
	}
}

func (t *Tree) tellCompleteness() {
	if t.Cache != nil {
		t.Cache.SetComplete(t.walks == 0 && !t.hasGaps)
	}
}

func (t *Tree) invalidate(name string, extent Extent, byOthers bool) {
	if t.Cache != nil {
		t.Cache.Invalidate(name, extent, byOthers)
	}
}

// Remove ends the reports of a tree.
func (w *Watcher) Remove(t *Tree) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.trees[t] {
		return
	}
	delete(w.trees, t)
	t.Dir.Close()
	for h, dirs := range w.dirs {
		w.dirs[h] = slices.DeleteFunc(dirs, func(d watchedDir) bool { return d.tree == t })
		if len(w.dirs[h]) == 0 {
			delete(w.dirs, h)
		}
	}
}

// Sync returns once each tree's Cache has heard of the changes that were made before the call.
func (w *Watcher) Sync() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, g := range w.groups {
		w.drain(g)
	}
}

// Close ends all reports.
func (w *Watcher) Close() {
	w.mu.Lock()
	for t := range w.trees {
		t.Dir.Close()
	}
	clear(w.trees)
	clear(w.dirs)
	groups := w.groups
	w.changes, w.groups, w.closed = nil, nil, true
	w.mu.Unlock()
	for _, g := range groups {
		g.interrupt()
	}
	w.workers.Wait()
	for _, g := range groups {
		g.close()
	}
}

// report has changes reported after batchDelay. The caller has the lock.
func (w *Watcher) report(changes []Change) {
	w.changes = append(w.changes, changes...)
	if w.reporting {
		return
	}
	w.reporting = true
	w.workers.Go(func() {
		for batch := w.takeChanges(); len(batch) > 0; batch = w.takeChanges() {
			time.Sleep(batchDelay)
			w.config.Report(slices.Compact(batch))
		}
	})
}

func (w *Watcher) takeChanges() (batch []Change) {
	w.mu.Lock()
	defer w.mu.Unlock()
	batch, w.changes, w.reporting = w.changes, nil, len(w.changes) > 0
	return batch
}
