package e2b

import (
	"context"
	"io/fs"
	"path"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/agentbox/agentbox/internal/e2b/envd"
	"github.com/agentbox/agentbox/internal/fleet"
	"github.com/agentbox/agentbox/internal/sandbox/inside"
)

func newEntry(e inside.Entry) *envd.Entry {
	entry := &envd.Entry{
		Name: path.Base(e.Path), Type: envd.FileType_FILE_TYPE_FILE, Path: e.Path, Size: e.Size, Mode: uint32(e.Mode.Perm()), Permissions: e.Mode.String(),
		Owner: e.Owner, Group: e.Group, ModifiedTime: timestamppb.New(e.Modified), SymlinkTarget: optional(e.LinkTarget),
	}
	switch e.Mode.Type() {
	case fs.ModeDir:
		entry.Type = envd.FileType_FILE_TYPE_DIRECTORY
	case fs.ModeSymlink:
		entry.Type = envd.FileType_FILE_TYPE_SYMLINK
	}
	return entry
}

func entryResponse(e inside.Entry, err error) (*envd.EntryResponse, error) {
	return &envd.EntryResponse{Entry: newEntry(e)}, err
}

func stat(ctx context.Context, s *fleet.Session, r *envd.PathRequest) (*envd.EntryResponse, error) {
	return entryResponse(s.Stat(ctx, r.Path))
}

func makeDir(ctx context.Context, s *fleet.Session, r *envd.PathRequest) (*envd.EntryResponse, error) {
	return entryResponse(s.MakeDir(ctx, r.Path))
}

func move(ctx context.Context, s *fleet.Session, r *envd.MoveRequest) (*envd.EntryResponse, error) {
	return entryResponse(s.Rename(ctx, r.Source, r.Destination))
}

func remove(ctx context.Context, s *fleet.Session, r *envd.PathRequest) (*envd.Empty, error) {
	return &envd.Empty{}, s.Remove(ctx, r.Path)
}

func listDir(ctx context.Context, s *fleet.Session, r *envd.ListDirRequest) (*envd.ListDirResponse, error) {
	entries, err := s.List(ctx, r.Path, max(r.Depth, 1))
	list := &envd.ListDirResponse{}
	for _, e := range entries {
		list.Entries = append(list.Entries, newEntry(e))
	}
	return list, err
}

// eventTypes are as at E2B, where a rename is of the old name, and the new one is created.
var eventTypes = map[uint32]envd.EventType{
	unix.IN_CREATE:     envd.EventType_EVENT_TYPE_CREATE,
	unix.IN_MOVED_TO:   envd.EventType_EVENT_TYPE_CREATE,
	unix.IN_MODIFY:     envd.EventType_EVENT_TYPE_WRITE,
	unix.IN_DELETE:     envd.EventType_EVENT_TYPE_REMOVE,
	unix.IN_MOVED_FROM: envd.EventType_EVENT_TYPE_RENAME,
	unix.IN_ATTRIB:     envd.EventType_EVENT_TYPE_CHMOD,
}

func watchKeepalive() *envd.WatchResponse {
	return &envd.WatchResponse{Event: &envd.WatchResponse_Keepalive{Keepalive: &envd.Empty{}}}
}

func watchDir(ctx context.Context, s *fleet.Session, r *envd.WatchRequest, send func(*envd.WatchResponse) error) error {
	w, err := s.Watch(ctx, r.Path, r.Recursive, r.IncludeEntry)
	if err != nil {
		return err
	}
	defer w.Close()
	if err := send(&envd.WatchResponse{Event: &envd.WatchResponse_Start{Start: &envd.Empty{}}}); err != nil {
		return err
	}
	for {
		event, err := w.Next()
		if err != nil {
			return err
		}
		// One event can have several bits, as that of a truncation which clears the setuid bit has.
		for mask := event.Mask; mask != 0; mask &= mask - 1 {
			change := &envd.WatchResponse_Change{Name: event.Name, Type: eventTypes[mask&-mask]}
			if event.Entry != nil {
				change.Entry = newEntry(*event.Entry)
			}
			if err := send(&envd.WatchResponse{Event: &envd.WatchResponse_Filesystem{Filesystem: change}}); err != nil {
				return err
			}
		}
	}
}
