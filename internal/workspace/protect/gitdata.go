package protect

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// These match folded paths in a git directory.
var (
	// objectFiles are what git takes for the objects that they are named after, without checking.
	objectFiles = lazyregexp.New(`(?s)^objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/[^/]*\.(pack|idx))$`)
	// gitCaches stand in for objects, or for the result of a merge, and cannot be checked.
	gitCaches = lazyregexp.New(`(?s)^(objects/info/commit-graph|objects/pack/multi-pack-index|rr-cache(/|$))`)
	// gitRedirects make git take one object for another, or fetch from somewhere that its configuration does not name.
	gitRedirects = lazyregexp.New(`(?s)^(refs/replace/|info/grafts$|remotes/|branches/)`)
	// notRefs are what git keeps beside its refs. Any other file is a ref to whoever names it.
	notRefs = lazyregexp.New(`(?s)^((objects|info|hooks|lfs|annex)/|description$|[a-z_]+msg$)`)
	// gitNames are the first names of all that matters in a git directory that is not named .git, and so may have
	// worktrees in it.
	gitNames = lazyregexp.New(`^(objects|refs|logs|info|remotes|branches|worktrees|reftable|rr-cache|rebase-merge|rebase-apply|sequencer|` +
		`(index|packed-refs|shallow|[a-z_]*head|auto_merge|merge_autostash)(\.lock)?|sharedindex\..*)$`)
)

// GitPath is a path in a git directory.
type GitPath struct {
	// Dir is the git directory, and Common the one that has its objects and branches. They differ for a linked
	// worktree. Both are empty if that is above the workspace.
	Dir, Common string
	// Name is the rest of the path, folded.
	Name string
}

// InGitDir finds the git directory of a path that git would read there.
func (r *Rules) InGitDir(name string) (GitPath, bool) {
	names := slices.Concat(r.rootNames, foldedNames(name))
	common, dir, ok := r.findGitDir(name, names)
	if !ok {
		return GitPath{}, false
	}
	at := GitPath{Name: strings.Join(names[dir:], "/")}
	if common < len(r.rootNames) {
		return at, true
	}
	at.Dir, at.Common = ancestor(name, len(names)-dir), ancestor(name, len(names)-common)
	if common == dir {
		at.Common = r.commonDir(at.Dir)
	}
	return at, true
}

func ancestor(name string, levels int) string {
	for range levels {
		name = path.Dir(name)
	}
	return name
}

// commonDir returns the directory that has a git directory's objects, or nothing if that is outside the workspace.
func (r *Rules) commonDir(dir string) string {
	common, _ := r.local(path.Clean(from(r.abs(dir), r.readPointer(path.Join(dir, "commondir")))))
	return common
}

func (r *Rules) readPointer(name string) string {
	data, _ := r.files.ReadFile(name, maxPointer) // What cannot be read points nowhere.
	return strings.TrimRight(string(data), "\r\n")
}

// findGitDir returns how many of a host path's names lead to its repository, and to its own git directory in that.
// The outermost counts, or one could be made among another's refs to have them pass for something else.
func (r *Rules) findGitDir(name string, names []string) (common, dir int, ok bool) {
	for i := 0; i < len(names); i++ {
		named := i > 0 && names[i-1] == ".git"
		if !named && (!gitNames.MatchString(names[i]) || !r.isGitDir(name, names, i, "")) {
			continue
		}
		common, dir = i, i
		if names[i] == "worktrees" && len(names) > i+2 {
			dir = i + 2
		}
		if names[dir] != "modules" {
			return common, dir, true
		}
		i = dir
	}
	return 0, 0, false
}

// gitDataClass is for a path that gitClass has found ordinary.
func (r *Rules) gitDataClass(name string, names []string, kind uint32) Class {
	_, dir, ok := r.findGitDir(name, names)
	if !ok {
		if r.Hides() && len(names) > 0 && names[len(names)-1] == ".gitignore" {
			return byKind(kind, Ordinary, Ignore)
		}
		return Ordinary
	}
	switch file := strings.Join(names[dir:], "/"); {
	case gitCaches.MatchString(file):
		return Private
	case kind != unix.S_IFREG:
		return Ordinary
	case gitRedirects.MatchString(file):
		return Protected
	case objectFiles.MatchString(file):
		return Object
	case file == "info/exclude" && r.Hides():
		return Ignore
	case notRefs.MatchString(file):
		return Ordinary
	case strings.HasSuffix(file, ".lock") || file == "packed-refs.new":
		return Lock
	}
	return State
}
