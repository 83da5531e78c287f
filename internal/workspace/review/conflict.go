package review

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gitcheck"
	"github.com/agentbox/agentbox/internal/workspace/gitindex"
	"github.com/agentbox/agentbox/internal/workspace/gitrepo"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/patch"
	"github.com/agentbox/agentbox/internal/workspace/protect"
)

func movedOn(name string) error { return fmt.Errorf("%w (%s)", errMovedOn, name) }

// hostConflict returns why the guest's changes to a repository cannot stand beside those that the host has made since.
func (w *Workspace) hostConflict(r *repository) error {
	if r.isNew {
		return nil
	}
	// These are by path in the git directory, and have only what differs between the sides.
	byGuest, byHost := map[string]bool{}, map[string]bool{}
	for _, ref := range w.store.RefChanges(r.dir) {
		byGuest[ref.Name], byHost[ref.Name] = ref.ByGuest, ref.ByHost || w.mayHaveMoved(r, ref)
	}
	worktrees := []string{"."}
	entries, _ := w.store.Host.ReadDir(path.Join(r.dir, "worktrees")) // There need not be any.
	for _, e := range entries {
		worktrees = append(worktrees, "worktrees/"+e.Name)
	}
	for _, worktree := range worktrees {
		for _, name := range []string{"index", "HEAD"} {
			byHost[path.Join(worktree, name)] = w.hostHasChangedState(r, path.Join(r.dir, worktree, name))
		}
	}
	for name := range r.files {
		if inside := strings.TrimPrefix(name, r.dir+"/"); held.GitPartOf(inside) == held.GitState {
			byGuest[inside], byHost[inside] = true, w.hostHasChangedState(r, name)
		}
	}
	var both []string
	for name := range byGuest {
		if byGuest[name] && byHost[name] {
			both = append(both, name)
		}
	}
	if len(both) > 0 {
		return movedOn(slices.Max(both)) // A ref says more than an index.
	}
	// An index, a HEAD and its branch describe one checkout, so only one side may have changed them.
	for _, worktree := range worktrees {
		head := path.Join(worktree, "HEAD")
		checkout := []string{head, branchOf(w.store.Host, r.dir, head), branchOf(w.store, r.dir, head), path.Join(worktree, "index")}
		i := slices.IndexFunc(checkout, func(name string) bool { return byHost[name] })
		if i >= 0 && slices.ContainsFunc(checkout, func(name string) bool { return byGuest[name] }) {
			return movedOn(checkout[i])
		}
	}
	return w.refInTheWay(r)
}

func branchOf(side beneath.View, dir, head string) string {
	text, _ := side.ReadFile(path.Join(dir, head), patch.MaxSize) // Then it has none.
	return strings.TrimPrefix(strings.TrimSpace(string(text)), gitrepo.SymbolicPrefix)
}

func (w *Workspace) hasView(r *repository) bool { return slices.Contains(w.store.GitViews(), r.dir) }

// mayHaveMoved is for a ref that the host has packed. Without a view, only the tips tell what it was before.
func (w *Workspace) mayHaveMoved(r *repository, ref held.RefChange) bool {
	e := w.store.Entry(path.Join(r.dir, ref.Name))
	return !w.hasView(r) && ref.ByGuest && e != nil && !e.Base.Exists() && ref.Host != "" && !slices.Contains(w.Tips, ref.Host)
}

func (w *Workspace) hostHasChangedState(r *repository, name string) bool {
	e := w.store.Entry(name)
	if e == nil && !w.hasView(r) || !w.store.HostHasChanged(r.dir, name) {
		return false
	}
	if path.Base(name) != "index" || e != nil && e.Index != "" {
		return true
	}
	// It is not known what the index had, so `git status` cannot be told from a commit. The refs show that, though.
	check := gitcheck.NewRepository(w.store.Host, w.filesOf(r), w.classes(), r.dir).Begin(protect.GitPath{Dir: path.Dir(name), Common: r.dir})
	defer check.Close()
	head := gitrepo.ReadRefs(w.store.Host, r.dir)[strings.TrimPrefix(path.Join(path.Dir(name), "HEAD"), r.dir+"/")]
	index, err := gitindex.Read(w.store.Host, name, check.Format())
	return err != nil || !check.MatchesHead(w.store.Host, index) || !slices.Contains(w.Tips, head)
}

// refInTheWay finds a ref whose name would be the directory of another.
func (w *Workspace) refInTheWay(r *repository) error {
	after, added := gitrepo.ReadValues(w.store.Host, r.dir), map[string]bool{}
	for _, ref := range r.refs {
		after[ref.Name], added[ref.Name] = ref.Guest, ref.Guest != ""
	}
	for name, value := range after {
		for dir := path.Dir(name); value != "" && dir != "." && dir != "/"; dir = path.Dir(dir) {
			if after[dir] != "" && (added[name] || added[dir]) {
				return movedOn(dir)
			}
		}
	}
	return nil
}

func (w *Workspace) hiddenConflict(r *repository) error {
	if r.unreadable && w.classes().Hides() {
		return errors.New("its refs are in a reftable, so it cannot be told whether its commits leave hidden files alone")
	}
	for _, f := range r.findings() {
		if f.Hidden {
			return fmt.Errorf("git's %s would overwrite or reveal a hidden file", f.Name)
		}
	}
	return nil
}
