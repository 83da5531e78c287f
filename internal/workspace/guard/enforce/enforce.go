// Package enforce decides what becomes of each change that a guest makes to a workspace: whether it is
// written through, held or refused. It works on paths and knows nothing of FUSE.
//
// A change is first routed by its path (route.go). One that is held is then reconciled with the host's
// file (reconcile.go), which writes through as much as is safe of git's own files (git.go), its refs and
// index (gitstate.go), its objects (gitobjects.go) and the protected files that it checks out (gitfiles.go).
package enforce

import (
	"path"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/guard/overlay"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/protect"
	"github.com/agentbox/agentbox/policy"
)

// scanShare is the inverse of the share of time that may go into reading the workspace again, to
// learn of changes that the host has made to git's configuration.
const scanShare = 50

// Config describes a guarded workspace.
type Config struct {
	held.Workspace
	// Scratch are directories that the guest mounts over. They exist for it alone.
	Scratch []string `json:"scratch,omitempty"`
	// MaxHeld caps the held writes, in bytes.
	MaxHeld int64 `json:"max_held"`
	// MaxUndo caps what is kept for undo, in bytes. With zero, nothing is.
	MaxUndo int64 `json:"max_undo,omitempty"`
	// Reads has files that are opened for reading reported too.
	Reads bool `json:"reads,omitempty"`
	// Overrides asks for the events that have [Event.Override].
	Overrides bool `json:"overrides,omitempty"`
}

// Enforcer applies a workspace's rules. It is not safe for concurrent use. Call what reads from within
// [Enforcer.View], and what may change anything from within [Enforcer.Update].
//
// A method that changes names takes a function, done, which it calls once the change has been made and
// before it is reconciled. The caller updates its own record of names there, since reconciling asks
// [overlay.OpenFiles] about paths.
type Enforcer struct {
	config Config
	rules  *protect.Rules
	store  *held.Store
	tree   *overlay.Overlay
	open   overlay.OpenFiles
	emit   func(Event)

	nextScan time.Time
	// guestMade are the git directories and .git files that the guest has made.
	guestMade map[beneath.ID]bool
	// checkedOut are the protected files that have been written through to worktrees that the guest has made.
	checkedOut map[string]held.State
	newFiles   newFiles
	// newGitDirs are the git directories whose files are being reconciled for the first time.
	newGitDirs map[string]bool
	// locks has the files that stand in on the host for the guest's locks.
	locks map[string]beneath.ID
	// These are by git directory. dueViews are those that may be able to end.
	repositories map[string]repository
	obstacles    map[string]obstacle
	dueViews     map[string]bool
	// awaitingIndex has, by index, the protected files that were written while it was pending.
	awaitingIndex map[string]map[string]bool
	// seen has, for a held file that is merged by key, the version that was last merged.
	seen map[string][]byte
}

// New returns the enforcer for a store's workspace. report gets each event in turn.
func New(c Config, store *held.Store, open overlay.OpenFiles, report func(Event)) (*Enforcer, error) {
	rules := protect.New(c.Settings, store.Host)
	e := &Enforcer{
		config: c, rules: rules, store: store, tree: overlay.New(store, rules, open, c.MaxHeld), open: open, emit: report,
		guestMade: map[beneath.ID]bool{}, newGitDirs: map[string]bool{}, locks: map[string]beneath.ID{},
		repositories: map[string]repository{}, obstacles: map[string]obstacle{}, dueViews: map[string]bool{},
		awaitingIndex: map[string]map[string]bool{}, seen: map[string][]byte{}, checkedOut: map[string]held.State{},
	}
	if err := store.Lock(); err != nil {
		return nil, err
	}
	defer store.Unlock()
	e.DropLeftovers()
	for _, name := range c.Scratch {
		if parent, err := e.tree.Stat(path.Dir(name)); err == nil && parent.IsDir() && !e.tree.IsHeld(name) {
			if err := e.tree.Hold(overlay.Path{Name: name, Private: true}, beneath.Spec{Mode: unix.S_IFDIR | 0o755}); err != nil {
				return nil, err
			}
		}
	}
	return e, nil
}

// Tree is the part of an [overlay.Overlay] that needs no decision.
type Tree interface {
	Stat(name string) (beneath.Info, error)
	IsHeld(name string) bool
	List(dir string) ([]beneath.Entry, error)
	Readlink(name string) (string, error)
	// Open is for O_PATH, and for following a file that is open already. All else goes through the Enforcer.
	Open(name string, flags int) (overlay.File, error)
	CopyUpAgain(name string, fd int, copied *beneath.Info) error
	StatFS(name string) (unix.Statfs_t, error)
	SyncDir(name string) error
	Sync() error
}

// Tree returns the files as the guest sees them.
func (e *Enforcer) Tree() Tree { return e.tree }

// View runs a request that changes nothing.
func (e *Enforcer) View(request func() error) error {
	if e.store.Len() > 0 { // Other processes only take away.
		if err := e.store.Refresh(); err != nil {
			return err
		}
	}
	if e.store.Foreign {
		return e.Locked(request)
	}
	return request()
}

// Update runs a request that may change something.
func (e *Enforcer) Update(request func() error) error {
	return e.Locked(func() error {
		e.scanIfDue()
		return request()
	})
}

// Locked is Update without the scan, for finishing what has been allowed already. The lock keeps out the
// agentbox command, and the guards of the sandbox's other mounts, which may overlap this one: what was
// true when a request was judged must still be so when it is carried out.
func (e *Enforcer) Locked(request func() error) error {
	if err := e.store.Lock(); err != nil {
		return err
	}
	defer e.store.Unlock()
	if e.store.Foreign {
		e.store.Foreign, e.nextScan = false, time.Time{} // What has been applied may protect other paths.
		if e.store.Len() > 0 {
			e.scanIfDue() // After a restart, nothing may be reconciled before the first scan.
		}
		e.reconcileBeneath(".", unchanged)
		for _, dir := range e.store.GitViews() {
			e.dueViews[dir] = true
		}
		e.endDueViews()
	}
	defer e.resumeTracked()
	defer e.endDueViews()
	return request()
}

func (e *Enforcer) scanIfDue() {
	if start := time.Now(); start.After(e.nextScan) && e.config.Mode == policy.Direct {
		e.rules.Scan()
		e.nextScan = time.Now().Add(scanShare * time.Since(start))
	}
}
