package held

import (
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/internal/workspace/gitindex"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
)

// A guest can have its own view of a repository. The store then has a copy of all of git's state, which is
// its refs, indexes and operations in progress, and the guest sees none of the host's. Objects are only ever
// added to, so it sees the host's under its own.

// gitViewMark is the entry of a git directory that says that there is a view.
const gitViewMark = "refs"

// maxPackedBase bounds the packed refs that the journal keeps. Past it, there is a conflict if both sides repack theirs.
const maxPackedBase = 1 << 20

var (
	gitState = lazyregexp.New(`(?s)^(worktrees/[^/]+/)?((refs|logs|reftable|rebase-merge|rebase-apply|sequencer)(/.*)?|` +
		`(index|sharedindex\.[0-9a-f]+|packed-refs(\.new)?|shallow|[A-Z_]+)(\.lock)?)$`)
	// gitNotes are the parts of that state that nothing else depends on.
	gitNotes = lazyregexp.New(`(?s)^(worktrees/[^/]+/)?(logs/.*|FETCH_HEAD|ORIG_HEAD|AUTO_MERGE|[A-Z]+_EDITMSG)$`)
)

// IsGitState reports whether a path in a git directory is part of git's state.
func IsGitState(name string) bool {
	return gitState.MatchString(name) && path.Base(name) != "MERGE_RR"
}

// GitViews returns the git directories of which the guest has its own view.
func (s *Store) GitViews() []string { return slices.Sorted(maps.Keys(s.gitViews)) }

// GitViewOf returns the git directory of a path that is part of a view, as state or as an object.
func (s *Store) GitViewOf(name string) (dir string, ok bool) {
	dir, inside := s.inGitView(name)
	return dir, IsGitState(inside) || strings.HasPrefix(inside, "objects/") && inside != "objects/info/alternates"
}

// inGitView returns the nearest directory above a path that has a view, and the path in it, or nothing.
func (s *Store) inGitView(name string) (dir, inside string) {
	if len(s.gitViews) == 0 {
		return "", ""
	}
	for dir := name; dir != "."; {
		dir = path.Dir(dir)
		if s.gitViews[dir] {
			return dir, strings.TrimPrefix(name, dir+"/")
		}
	}
	return "", ""
}

// isOwnGitState reports whether the guest sees only the store at a path, whether or not that has an entry.
func (s *Store) isOwnGitState(name string) bool {
	_, inside := s.inGitView(name)
	return inside != "" && IsGitState(inside)
}

// HostGitState lists the host's state in a git directory, each directory before its entries.
func (s *Store) HostGitState(dir string) (names []string, err error) {
	prefix := strings.TrimPrefix(dir+"/", "./")
	err = beneath.Walk(s.Host, dir, false, func(name string, kind uint32) error {
		inside := name[len(prefix):]
		if IsGitState(inside) {
			names = append(names, name)
		} else if isWorktree, _ := path.Match("worktrees/*", inside); kind == unix.S_IFDIR && !isWorktree && inside != "worktrees" {
			return fs.SkipDir
		}
		return nil
	})
	return names, err
}

// BeginGitView makes the held copy of a git directory's state, which must be complete, all that the guest sees of it.
func (s *Store) BeginGitView(dir string) error {
	for _, name := range s.Beneath(dir) {
		e := *s.Entry(name)
		isPacked := name == path.Join(dir, "packed-refs")
		if path.Base(name) != "index" && !isPacked || e.Base.Type() != unix.S_IFREG {
			continue
		}
		if isPacked {
			if text, err := s.Host.ReadFile(name, maxPackedBase); err == nil && StateFor(e.Base.Mode, text) == e.Base {
				e.PackedRefs = text
			}
		} else if now, err := StateOf(s.Host, name); err == nil && now == e.Base {
			e.Index = s.IndexDigest(s.Host, dir, name)
		}
		if err := s.Record(name, &e); err != nil {
			return err
		}
	}
	mark := path.Join(dir, gitViewMark)
	if s.Entry(mark) == nil {
		return unix.ENOENT
	}
	e := *s.Entry(mark)
	e.GitView = true
	return s.Record(mark, &e)
}

// IndexDigest returns what stands for the content of an index in a git directory, or nothing if it cannot be read.
func (s *Store) IndexDigest(files beneath.View, dir, name string) string {
	index, err := gitindex.Read(files, name, gitobject.FormatOf(s.Host, dir))
	if err != nil {
		return ""
	}
	return index.Digest()
}

// differsFromBase reports whether one side has changed a file of a view. Directories and refreshing an index do not count.
func (s *Store) differsFromBase(side beneath.View, dir, name string) bool {
	e := s.Entry(name)
	if e == nil {
		e = &Entry{}
	}
	now, err := StateOf(side, name)
	isFile := func(state State) bool { return state.Exists() && !state.IsDir() }
	switch {
	case err != nil:
		return true
	case now.Same(e.Base) || !isFile(now) && !isFile(e.Base):
		return false
	}
	return e.Index == "" || e.Index != s.IndexDigest(side, dir, name)
}

// GitViewChanges lists the state that the guest has changed in its view, locks included.
func (s *Store) GitViewChanges(dir string) []string {
	return slices.DeleteFunc(s.GitViewEntries(dir), func(name string) bool { return !s.isOwnGitState(name) || !s.differsFromBase(s, dir, name) })
}

// HostGitChanges lists the state that the host has changed since a view began, locks included.
func (s *Store) HostGitChanges(dir string) ([]string, error) {
	names, err := s.HostGitState(dir)
	names = slices.Compact(slices.Sorted(slices.Values(append(names, s.GitViewEntries(dir)...))))
	return slices.DeleteFunc(names, func(name string) bool { return !s.isOwnGitState(name) || !s.differsFromBase(s.Host, dir, name) }), err
}

// GitConflict reports whether two sides' changes to the state in a git directory cannot both stand.
func GitConflict(dir string, ours, theirs []string) bool {
	own := func(names []string) map[string]bool {
		set := map[string]bool{}
		for _, name := range names {
			if inside := strings.TrimPrefix(name, dir+"/"); !gitNotes.MatchString(inside) {
				set[inside] = true
			}
		}
		return set
	}
	a, b := own(ours), own(theirs)
	// A ref may be in its own file or in packed-refs, and an index goes with its worktree's HEAD.
	overlaps := func(a, b map[string]bool) bool {
		for name := range a {
			if b[name] || b["packed-refs"] && strings.HasPrefix(name, "refs/") || path.Base(name) == "index" && b[path.Join(path.Dir(name), "HEAD")] {
				return true
			}
		}
		return false
	}
	return overlaps(a, b) || overlaps(b, a)
}

// GitViewEntries lists the overridden paths that are part of a view, each after those above it.
func (s *Store) GitViewEntries(dir string) []string {
	return slices.DeleteFunc(s.Beneath(dir), func(name string) bool {
		of, ok := s.GitViewOf(name)
		return !ok || of != dir
	})
}

// EndGitView drops a view with all of its state and objects, so that the guest sees the host's repository again.
func (s *Store) EndGitView(dir string) error {
	// The mark goes last, so that an interruption leaves a view that can be ended again.
	mark := path.Join(dir, gitViewMark)
	names := slices.DeleteFunc(s.GitViewEntries(dir), func(name string) bool { return name == mark })
	slices.Reverse(names)
	for _, name := range append(names, mark) {
		if err := s.Drop(name); err != nil {
			return err
		}
	}
	return nil
}

// IsGitViewIdle reports whether a view has nothing that the host lacks: no change to git's state, and no object.
func (s *Store) IsGitViewIdle(dir string) bool {
	for _, name := range s.GitViewEntries(dir) {
		_, err := s.Tree.Stat(name)
		removedObject := err != nil && !s.isOwnGitState(name)
		if !removedObject && !s.Entry(name).Private && s.differsFromBase(s, dir, name) {
			return false
		}
	}
	return true
}

// EndGitViewIfIdle ends a view that is idle.
func (s *Store) EndGitViewIfIdle(dir string) error {
	if !s.IsGitViewIdle(dir) {
		return nil
	}
	return s.EndGitView(dir)
}
