package watch

import (
	"errors"
	"path"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// readDelay lets events gather. It is short, since what a guest makes in a directory before that is watched has to be
	// invalidated.
	readDelay = 4 * time.Millisecond
	// maxReads empties a full queue of events with long names. More could never end.
	maxReads = 256

	arrivals   = unix.FAN_CREATE | unix.FAN_MOVED_TO
	departures = unix.FAN_DELETE | unix.FAN_MOVED_FROM
	marks      = arrivals | departures | unix.FAN_MODIFY | unix.FAN_ATTRIB | unix.FAN_CLOSE_WRITE | unix.FAN_DELETE_SELF |
		unix.FAN_ONDIR | unix.FAN_EVENT_ON_CHILD
)

func (w *Watcher) listen(g *group) {
	for g.wait() {
		w.mu.Lock()
		w.drain(g)
		w.mu.Unlock()
		time.Sleep(readDelay)
	}
}

// drain deals with the events that are queued. The caller has the lock.
func (w *Watcher) drain(g *group) {
	for range maxReads {
		n, err := unix.Read(g.fd, g.buffer)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if errors.Is(err, unix.EAGAIN) {
			break
		}
		if err != nil {
			w.overflow() // The event that could not be read is lost.
			break
		}
		w.interpret(parse(g.buffer[:n]))
		if n < len(g.buffer)/2 {
			break
		}
	}
}

// overflow follows the loss of events, among which may be those of new directories.
func (w *Watcher) overflow() {
	for t := range w.trees {
		w.walkInBackground(t, watchedDir{t, "."})
	}
}

func (w *Watcher) interpret(events []event) {
	var arrived []arrival
	inPlace, isHelper := map[watchedDir]handle{}, map[int]bool{}
	for _, e := range events {
		if e.mask&unix.FAN_Q_OVERFLOW != 0 {
			w.overflow()
			continue
		} else if e.mask&unix.FAN_DELETE_SELF != 0 && e.name == "." {
			delete(w.dirs, e.dir)
		}
		if _, ok := isHelper[e.pid]; !ok {
			isHelper[e.pid] = w.helpers.has(e.pid)
		}
		byOthers, isDir, dirs := !isHelper[e.pid], e.mask&unix.FAN_ONDIR != 0, w.dirs[e.dir]
		// What the guest writes through one mount is news to another.
		isNews := byOthers || len(dirs) > 1
		if !isNews && !isDir {
			continue
		}
		trees := showing(dirs, e.name, isDir)
		for _, at := range trees {
			name := path.Join(at.name, e.name)
			if isDir && e.mask&arrivals != 0 {
				arrived = append(arrived, arrival{watchedDir{at.tree, name}, byOthers})
			}
			if !byOthers && len(trees) == 1 {
				continue
			}
			// The names in a directory that has been moved out of the tree must not be reported.
			if inPlace[at] != e.dir && !at.hasHandle(e.dir) {
				at.tree.invalidate(at.name, Subtree, byOthers)
				continue
			}
			inPlace[at] = e.dir
			at.tree.invalidate(name, e.extent(), byOthers)
			if byOthers && !isDir && e.mask&arrivals != 0 {
				at.tree.checkLinks(name)
			}
			if byOthers && at.tree.As != "" && e.name != "." {
				w.report(at.tree.changes(name, e.mask))
			}
		}
	}
	w.walkArrivals(arrived) // Whoever learns of a new directory will look into it, and must miss nothing after that.
}

// checkLinks follows the arrival of a file. If that is a new name for an old one, no event says which.
func (t *Tree) checkLinks(name string) {
	if t.Cache == nil {
		return
	}
	if info, err := t.Dir.Stat(name); err == nil && info.Nlink > 1 {
		t.invalidate(".", Subtree, true)
	}
}

// showing returns those of a directory's places whose trees do not skip an entry of it.
func showing(dirs []watchedDir, base string, isDir bool) (some []watchedDir) {
	for _, at := range dirs {
		if base == "." && !at.tree.Only || base != "." && !at.tree.Skip(path.Join(at.name, base), isDir) {
			some = append(some, at)
		}
	}
	return some
}

func (e event) extent() Extent {
	switch {
	case e.name == ".":
		return Listing
	case e.mask&unix.FAN_ONDIR != 0 && e.mask&(arrivals|departures) != 0:
		return Subtree
	}
	return Entry
}

// changes takes apart the events that the kernel has merged. inotify has the same bits.
func (t *Tree) changes(name string, merged uint32) (changes []Change) {
	as := path.Join(t.As, name)
	if t.Only {
		as, merged = t.As, merged&^(arrivals|departures) // A mounted file stays, whatever becomes of its name.
	}
	order := []uint32{unix.IN_CREATE, unix.IN_MOVED_TO, unix.IN_MODIFY, unix.IN_ATTRIB, unix.IN_CLOSE_WRITE}
	gone := []uint32{unix.IN_MOVED_FROM, unix.IN_DELETE}
	if _, err := t.Dir.Stat(name); err == nil {
		order = append(gone, order...)
	} else {
		order = append(order, gone...)
	}
	for _, mask := range order {
		if merged&mask != 0 {
			changes = append(changes, Change{as, mask | merged&unix.IN_ISDIR})
		}
	}
	return changes
}
