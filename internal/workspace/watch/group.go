package watch

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// maxGroups bounds a watcher's share of fs.fanotify.max_user_groups, which all sandboxes draw on.
const maxGroups = 16

// group is a fanotify group: one queue of events. It is kept out of Go's poller, which would wake for each event,
// whether or not anybody was waiting.
type group struct {
	// stop is an eventfd.
	fd, stop int
	// buffer is guarded by the watcher's lock.
	buffer []byte
}

func newGroup() (*group, error) {
	const flags = unix.FAN_CLOEXEC | unix.FAN_NONBLOCK | unix.FAN_REPORT_DFID_NAME | unix.FAN_UNLIMITED_MARKS
	fd, err := unix.FanotifyInit(flags, unix.O_RDONLY)
	if errors.Is(err, unix.EMFILE) {
		return nil, fmt.Errorf("start fanotify: %w; raise the sysctl fs.fanotify.max_user_groups", err)
	} else if err != nil {
		return nil, fmt.Errorf("start fanotify: %w", err)
	}
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("start fanotify: %w", err)
	}
	return &group{fd, stop, make([]byte, 64<<10)}, nil
}

// wait returns once there may be events. It is false after interrupt.
func (g *group) wait() bool {
	fds := []unix.PollFd{{Fd: int32(g.fd), Events: unix.POLLIN}, {Fd: int32(g.stop), Events: unix.POLLIN}}
	_, _ = unix.Poll(fds, -1) // After a failure the caller finds nothing to read, and tries again.
	return fds[1].Revents == 0
}

func (g *group) interrupt() {
	_, _ = unix.Write(g.stop, binary.NativeEndian.AppendUint64(nil, 1)) // An eventfd has room for that.
}

func (g *group) close() {
	unix.Close(g.fd)
	unix.Close(g.stop)
}

func (g *group) mark(dir int) error {
	return unix.FanotifyMark(g.fd, unix.FAN_MARK_ADD, marks, dir, "")
}

func (w *Watcher) addGroup(g *group) {
	w.groups = append(w.groups, g)
	w.workers.Go(func() { w.listen(g) })
}

// markInAnyGroup marks a directory in a group that takes it. Most file systems can share one, but the
// kernel answers EXDEV rather than mix a btrfs subvolume, or a FUSE mount, with anything else.
func (w *Watcher) markInAnyGroup(dir int, fs unix.Fsid) error {
	candidates := w.groups
	if last := w.groupOf[fs]; last != nil {
		candidates = slices.Concat([]*group{last}, candidates)
	}
	for _, g := range candidates {
		if err := g.mark(dir); err == nil {
			w.groupOf[fs] = g
			return nil
		} else if !errors.Is(err, unix.EXDEV) {
			return unsupported(err)
		}
	}
	if len(w.groups) >= maxGroups {
		return fmt.Errorf("only %d btrfs subvolumes or FUSE mounts are watched", maxGroups)
	}
	g, err := newGroup()
	if err != nil {
		return err
	}
	if err := g.mark(dir); err != nil {
		g.close()
		return unsupported(err)
	}
	w.groupOf[fs] = g
	w.addGroup(g)
	return nil
}

func unsupported(err error) error {
	if errors.Is(err, unix.EXDEV) {
		return fmt.Errorf("fanotify needs Linux 6.8 or later to watch a btrfs subvolume: %w", err)
	}
	return fmt.Errorf("the host's file system does not support fanotify: %w", err)
}
