// Package checkout writes a clean copy of what a sandbox has made of a git checkout: the commit that it is on, with the
// uncommitted changes that are its own. Ignored and hidden files stay behind, and so do its git configuration and hooks.
//
// The files and the repository are hostile. No link is followed, every object is checked against its hash, and git
// runs only in a copy of the repository.
package checkout

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gitrepo"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/protect"
)

// Sandbox says where a sandbox's work is.
type Sandbox struct {
	// Root is the checkout, and Repository another mount, if it has one, in which its git directory is.
	Root, Repository string
	// Held is the sandbox's directory of held writes, or "" if its workspaces have no guard.
	Held string
	// Start is the commit that it started from, or "" if there was none yet.
	Start   string
	Created time.Time
	Log     []audit.Record
	// Crashed says that one of its starts ended in a way that may have kept the last writes out of the log.
	Crashed bool
	// Excludes are the user's own patterns of files to ignore.
	Excludes []byte
}

// mount is a directory as the guest sees it.
type mount struct {
	gitrepo.Files
	// store and rules are nil if it has no guard.
	store *held.Store
	rules *protect.Rules
}

func openMount(root, heldDir string) (*mount, error) {
	if heldDir == "" {
		return openUnguarded(root)
	}
	dirs, err := held.List(heldDir)
	i := slices.IndexFunc(dirs, func(dir string) bool { w, err := held.Describe(dir); return err == nil && w.Path() == root })
	if i < 0 {
		return nil, errors.Join(fmt.Errorf("there is no record of the sandbox's writes to %s, which `agentbox prune` may have removed; run it once more", root), err)
	}
	store, w, err := held.OpenPath(dirs[i])
	if err != nil {
		return nil, err
	}
	return &mount{gitrepo.Files{Root: root, Host: store.Host, Held: store.Tree, Guest: store}, store, protect.New(w.Settings, store)}, nil
}

func openUnguarded(root string) (*mount, error) {
	top, err := beneath.OpenDir("/")
	if err != nil {
		return nil, err
	}
	defer top.Close()
	empty, err := os.MkdirTemp("", "agentbox-")
	if err != nil {
		return nil, err
	}
	defer os.Remove(empty)
	m := &mount{Files: gitrepo.Files{Root: root}}
	if m.Host, err = top.Sub(path.Join(".", root)); err != nil {
		return nil, err
	}
	if m.Held, err = beneath.OpenDir(empty); err != nil {
		return nil, errors.Join(err, m.Host.Close())
	}
	m.Guest = m.Host
	return m, nil
}

func (m *mount) close() {
	if m.store != nil {
		m.store.Close()
		return
	}
	m.Host.Close()
	m.Held.Close()
}

func (m *mount) isHidden(name string, kind uint32) bool {
	return m.rules != nil && m.rules.IsHidden(name, kind)
}

const (
	// longPath is a length from which the log may have cut a path short.
	longPath = 1024
	// timestampStep is the coarsest step in which a file system keeps time.
	timestampStep = 2 * time.Second
	// startDelay is more than a sandbox takes from its creation to its first record.
	startDelay = 10 * time.Minute
)

// authorship tells the sandbox's changes to a working tree from those that were made on the host. Where it cannot, they
// count as the sandbox's.
type authorship struct {
	*mount
	// logged has the paths that the log names, in its spelling. complete says that it names all.
	logged   map[string]bool
	complete bool
	since    int64
	// recent remembers answers of changedSince for directories.
	recent map[string]bool
}

func newAuthorship(m *mount, s Sandbox) *authorship {
	a := &authorship{mount: m, logged: map[string]bool{}, recent: map[string]bool{".": false}, since: s.Created.Add(-timestampStep).Unix()}
	a.complete = m.store != nil && !s.Crashed && len(s.Log) > 0 && s.Log[0].Time.Before(s.Created.Add(startDelay))
	workspace := audit.Printable(m.Root)
	for _, r := range s.Log {
		switch {
		case r.Kind != audit.KindFile || r.Outcome != audit.Written && r.Outcome != audit.Held:
		case r.Folded:
			a.complete = false
		case r.Workspace == workspace:
			a.logged[r.Path] = true
		}
	}
	return a
}

func (a *authorship) bySandbox(name string) bool {
	shown := audit.Printable(name)
	if a.logged[shown] || a.store != nil && a.store.Entry(name) != nil {
		return true
	}
	// The log has only the name by which a file was written, and ends a path at a question mark.
	info, err := a.Guest.Stat(name)
	if a.complete && len(shown) < longPath && !strings.Contains(name, "?") && (err != nil || info.Nlink == 1) {
		return false
	}
	return a.changedSince(name)
}

// changedSince goes by the time that no guest can set. A file may also have come with a directory that was renamed.
func (a *authorship) changedSince(name string) bool {
	changed, known := a.recent[name]
	if !known {
		info, err := a.Guest.Stat(name)
		changed = err != nil || info.Ctime.Sec >= a.since || a.changedSince(path.Dir(name))
		if info.IsDir() {
			a.recent[name] = changed
		}
	}
	return changed
}
