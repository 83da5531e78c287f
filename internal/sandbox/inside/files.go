package inside

import (
	"context"
	"io"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
)

// Entry describes a file. A symbolic link is not followed.
type Entry struct {
	Path         string
	Mode         fs.FileMode
	Size         int64
	Owner, Group string
	Modified     time.Time
	LinkTarget   string
}

var fileTypes = map[uint32]fs.FileMode{
	unix.S_IFDIR: fs.ModeDir, unix.S_IFLNK: fs.ModeSymlink, unix.S_IFIFO: fs.ModeNamedPipe, unix.S_IFSOCK: fs.ModeSocket,
	unix.S_IFBLK: fs.ModeDevice, unix.S_IFCHR: fs.ModeDevice | fs.ModeCharDevice,
}

func newEntry(e *api.Entry) Entry {
	return Entry{
		Path: e.Path, Mode: fs.FileMode(e.Mode).Perm() | fileTypes[e.Mode&unix.S_IFMT], Size: e.Size, Owner: e.Owner, Group: e.Group,
		Modified: time.Unix(0, e.ModifiedUnixNanos), LinkTarget: e.LinkTarget,
	}
}

func oneEntry(f *api.Frame, err error) (Entry, error) {
	if err != nil {
		return Entry{}, err
	} else if len(f.Entries) != 1 {
		return Entry{}, errMalformed
	}
	return newEntry(f.Entries[0]), nil
}

// Stat describes a file. A relative path starts at the container's working directory, or at the user's home if that is /.
func (s Sandbox) Stat(ctx context.Context, path string) (Entry, error) {
	return oneEntry(s.do(ctx, &api.Operation{Path: path, Kind: &api.Operation_Stat{Stat: &emptypb.Empty{}}}))
}

// List lists depth levels of a directory, in the order of a walk.
func (s Sandbox) List(ctx context.Context, path string, depth uint32) ([]Entry, error) {
	all, err := s.do(ctx, &api.Operation{Path: path, Kind: &api.Operation_List{List: depth}})
	if err != nil {
		return nil, err
	}
	entries := make([]Entry, len(all.Entries))
	for i, e := range all.Entries {
		entries[i] = newEntry(e)
	}
	return entries, nil
}

// MakeDir makes a directory and its parents. It fails with EEXIST if the directory is there.
func (s Sandbox) MakeDir(ctx context.Context, path string) (Entry, error) {
	return oneEntry(s.do(ctx, &api.Operation{Path: path, Kind: &api.Operation_MakeDir{MakeDir: &emptypb.Empty{}}}))
}

// Rename makes the new path's parents.
func (s Sandbox) Rename(ctx context.Context, from, to string) (Entry, error) {
	return oneEntry(s.do(ctx, &api.Operation{Path: from, Kind: &api.Operation_Rename{Rename: to}}))
}

// Remove removes a file, or a directory and all in it, if it is there.
func (s Sandbox) Remove(ctx context.Context, path string) error {
	_, err := s.do(ctx, &api.Operation{Path: path, Kind: &api.Operation_Remove{Remove: &emptypb.Empty{}}})
	return err
}

// Write makes a file and its parents, or overwrites one in place. If it fails, the file may have part of the data.
func (s Sandbox) Write(ctx context.Context, path string, data io.Reader) (Entry, error) {
	c, _, err := s.open(ctx, &api.Operation{Path: path, Kind: &api.Operation_Write{Write: &emptypb.Empty{}}})
	if err != nil {
		return Entry{}, err
	}
	defer c.Close()
	return oneEntry(c.upload(data))
}

// File is a regular file that is being read. Only the whole of it ends in io.EOF.
type File struct {
	Entry Entry
	*call
	unread []byte
	err    error
}

// Open opens a file for reading, until ctx ends.
func (s Sandbox) Open(ctx context.Context, path string) (*File, error) { return s.OpenAt(ctx, path, 0) }

// OpenAt is Open, from an offset on.
func (s Sandbox) OpenAt(ctx context.Context, path string, offset int64) (*File, error) {
	c, first, err := s.open(ctx, &api.Operation{Path: path, Kind: &api.Operation_Read{Read: offset}})
	if err != nil {
		return nil, err
	}
	entry, err := oneEntry(first, nil)
	if err != nil {
		c.Close()
		return nil, err
	}
	return &File{Entry: entry, call: c}, nil
}

func (f *File) Read(b []byte) (int, error) {
	for len(f.unread) == 0 {
		if f.err != nil {
			return 0, f.err
		}
		var frame *api.Frame
		frame, f.err = f.next()
		f.unread = frame.GetData()
	}
	n := copy(b, f.unread)
	f.unread = f.unread[n:]
	return n, nil
}

// Event is a change in a directory that is watched.
type Event struct {
	// Name is relative to the directory.
	Name string
	// Mask is one of inotify's events.
	Mask uint32
	// Entry is nil unless it was asked for, and the file is still there.
	Entry *Entry
}

// Watcher reports changes.
type Watcher struct{ *call }

// Watch returns once the directory is being watched, which it is until ctx ends.
func (s Sandbox) Watch(ctx context.Context, path string, recursive, withEntries bool) (*Watcher, error) {
	c, _, err := s.open(ctx, &api.Operation{Path: path, Kind: &api.Operation_Watch{Watch: &api.Watch{Recursive: recursive, WithEntries: withEntries}}})
	if err != nil {
		return nil, err
	}
	return &Watcher{c}, nil
}

// Next waits for a change.
func (w *Watcher) Next() (Event, error) {
	f, err := w.next()
	if err != nil {
		return Event{}, err
	} else if f.Event == nil {
		return Event{}, errMalformed
	}
	event := Event{Name: f.Event.Name, Mask: f.Event.Mask}
	if f.Event.Entry != nil {
		event.Entry = new(newEntry(f.Event.Entry))
	}
	return event, nil
}
