package fusefs

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// listing is an open directory. Its entries are read at the start, and at each rewind.
type listing struct{ entries []beneath.Entry }

func (f *FS) OpenDir(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lastListing++
	f.listings[f.lastListing], out.Fh = &listing{}, f.lastListing
	return fuse.OK
}

func (f *FS) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return f.list(in, out.AddDirEntry)
}

// ReadDirPlus spares a lookup of each name that may be cached. It gives no node for the others.
func (f *FS) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return f.list(in, func(e fuse.DirEntry) bool {
		entry := out.AddDirLookupEntry(e)
		if entry == nil {
			return false
		}
		at, err := f.nodes.place(in.NodeId, e.Name)
		if err != nil || f.NameLife == 0 || !f.enforcer.MayCache(at.path, e.Mode) {
			return true
		}
		if info, err := f.tree.Stat(at.path); err == nil && info.Type() == e.Mode {
			f.enter(at, &info, entry)
			f.cacheName(entry)
		}
		return true
	})
}

// list calls add with the entries of an open directory, from an offset, until it has no room.
func (f *FS) list(in *fuse.ReadIn, add func(fuse.DirEntry) bool) fuse.Status {
	return f.read(func() error {
		l, n := f.listings[in.Fh], f.nodes.byID[in.NodeId]
		if in.Offset == 0 || l.entries == nil {
			name, _, err := f.locate(n)
			if err != nil {
				return unix.ENOENT
			}
			entries, err := f.tree.List(name)
			if err != nil {
				return err
			}
			l.entries = append([]beneath.Entry{{Name: ".", Type: unix.S_IFDIR, Ino: n.id}, {Name: "..", Type: unix.S_IFDIR}}, entries...)
		}
		for _, e := range l.entries[min(in.Offset, uint64(len(l.entries))):] {
			if child := n.children[e.Name]; child != nil && child.kind == e.Type {
				e.Ino = child.id
			}
			if !add(fuse.DirEntry{Name: e.Name, Mode: e.Type, Ino: e.Ino}) {
				break
			}
		}
		return nil
	})
}

func (f *FS) ReleaseDir(in *fuse.ReleaseIn) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.listings, in.Fh)
}

func (f *FS) FsyncDir(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return f.read(func() error {
		name, _, err := f.locate(f.nodes.byID[in.NodeId])
		if err != nil {
			return nil // Nothing is left of it to keep.
		}
		return f.tree.SyncDir(name)
	})
}
