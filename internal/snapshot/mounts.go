package snapshot

import (
	"context"
	"os"
	"path"
	"slices"

	"github.com/agentbox/agentbox/internal/beneath"
	"github.com/agentbox/agentbox/vmm/sparse"
)

// MirrorFiles is for a mount's source, or the directory of one that is a file. It leaves out what is hidden.
func (d *Draft) MirrorFiles(m Mount, source beneath.Dir, hidden func(name string, kind uint32) bool, progress sparse.Progress) (*Mirror, error) {
	mirror, err := newMirror(source, d.Files(m), progress)
	if err != nil {
		return nil, err
	}
	mirror.list = func(dir string) ([]beneath.Entry, error) {
		entries, err := source.ReadDir(dir)
		return slices.DeleteFunc(entries, func(e beneath.Entry) bool { return hidden(path.Join(dir, e.Name), e.Type) }), err
	}
	return mirror, nil
}

// MirrorHeld is for the store of a mount's held writes.
func (d *Draft) MirrorHeld(m Mount, store beneath.Dir, progress sparse.Progress) (*Mirror, error) {
	return newMirror(store, d.Held(m), progress)
}

// RestoreHeld makes a fork's store what the mount's was. It does nothing if there was none.
func (s *Snapshot) RestoreHeld(ctx context.Context, m Mount, store string) error {
	from, err := beneath.OpenDir(s.Held(m))
	if os.IsNotExist(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer from.Close()
	mirror, err := newMirror(from, store, nil)
	if err != nil {
		return err
	}
	defer mirror.Close()
	return mirror.Update(ctx)
}
