package agent

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

const watchedEvents = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO

// watcher reports the changes in a directory.
type watcher struct {
	*files
	inotify *os.File
	// dirs has the path of each watch, relative to the first.
	dirs map[int]string
}

func (f *files) watch() error {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return err
	}
	w := &watcher{files: f, inotify: os.NewFile(uintptr(fd), "inotify"), dirs: map[int]string{}}
	defer w.inotify.Close()
	f.stream.closeOnHangup(w.inotify)
	if err := w.add("", false); err != nil {
		return err
	}
	err = f.reply(&api.Frame{})
	for buffer := make([]byte, 16<<10); err == nil; {
		var n int
		err = f.waiting(func() (err error) { n, err = w.inotify.Read(buffer); return err })
		for events := buffer[:n]; err == nil && len(events) > 0; {
			field := func(i int) uint32 { return binary.NativeEndian.Uint32(events[4*i:]) }
			end := unix.SizeofInotifyEvent + int(field(3))
			err = w.handle(int(int32(field(0))), field(1), string(bytes.TrimRight(events[unix.SizeofInotifyEvent:end], "\x00")))
			events = events[end:]
		}
	}
	return err
}

// control calls f with the descriptor, unless a hangup has closed that.
func (w *watcher) control(f func(fd int) error) error {
	return withDescriptor(w.inotify, f)
}

// add watches a directory. What is in one that isNew got there unwatched, so it is reported now.
func (w *watcher) add(dir string, isNew bool) error {
	full := path.Join(w.path, dir)
	err := w.control(func(fd int) error {
		wd, err := unix.InotifyAddWatch(fd, full, watchedEvents|unix.IN_ONLYDIR)
		if err != nil {
			return &fs.PathError{Op: "watch", Path: full, Err: err}
		}
		w.dirs[wd] = dir
		return nil
	})
	if dir != "" && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, unix.ENOTDIR)) {
		return nil
	}
	if err != nil || !w.GetWatch().GetRecursive() {
		return err
	}
	entries, _ := os.ReadDir(full) // If it has gone since, there is an event for that.
	for _, e := range entries {
		name := path.Join(dir, e.Name())
		if isNew {
			err = w.report(name, unix.IN_CREATE)
		}
		if err == nil && e.IsDir() {
			err = w.add(name, isNew)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *watcher) handle(wd int, mask uint32, base string) error {
	dir, known := w.dirs[wd]
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		return errors.New("changes came faster than they were read, and some were lost")
	case known && mask&unix.IN_IGNORED != 0:
		delete(w.dirs, wd)
		if dir == "" {
			return failure{unix.ENOENT, w.path + " has been removed"}
		}
	}
	if !known || base == "" {
		return nil
	}
	name := path.Join(dir, base)
	if err := w.report(name, mask&watchedEvents); err != nil || mask&unix.IN_ISDIR == 0 || !w.GetWatch().GetRecursive() {
		return err
	}
	if mask&unix.IN_MOVED_FROM != 0 {
		for wd, dir := range w.dirs {
			if strings.HasPrefix(dir+"/", name+"/") {
				delete(w.dirs, wd)
				_ = w.control(func(fd int) error { _, err := unix.InotifyRmWatch(fd, uint32(wd)); return err }) // It may have ended.
			}
		}
	}
	if mask&(unix.IN_CREATE|unix.IN_MOVED_TO) != 0 {
		return w.add(name, mask&unix.IN_CREATE != 0)
	}
	return nil
}

func (w *watcher) report(name string, mask uint32) error {
	event := &api.FileEvent{Name: valid(name), Mask: mask}
	if full := path.Join(w.path, name); w.GetWatch().GetWithEntries() && mask&(unix.IN_DELETE|unix.IN_MOVED_FROM) == 0 {
		if info, err := os.Lstat(full); err == nil {
			event.Entry = w.entry(full, info)
		}
	}
	return w.reply(&api.Frame{Event: event})
}
