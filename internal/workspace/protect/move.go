package protect

import (
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/internal/workspace/gitconfig"
)

// parentReference finds ".." in a path, or in a command that has paths.
var parentReference = lazyregexp.New(`(^|[^\w.])\.\.($|[^\w.])`)

// Move is the rename of a directory that has repositories in it. Its methods read them at their old paths.
type Move struct {
	rules    *Rules
	from, to string
}

// PrepareMove protects beneath a directory's new path what links and git's configuration protect beneath its old one.
// It returns false, and does nothing, if more is protected there: a checkout could then write what was never judged.
func (r *Rules) PrepareMove(from, to string) (Move, bool) {
	old, now := key(r.abs(from)), key(r.abs(to))
	for k := range r.Known.Targets {
		if beneath.Within(k, now) && !r.Known.Targets.covers(old+k[len(now):]) {
			return Move{}, false
		}
	}
	_, wasWay := r.matches(foldedNames(from), unix.S_IFDIR)
	if _, isWay := r.matches(foldedNames(to), unix.S_IFDIR); isWay && !wasWay || r.inGitDir(to) {
		return Move{}, false
	}
	for _, s := range []set{r.Known.Targets, r.Known.Ways, r.Known.GitDirs} {
		for _, k := range slices.Collect(maps.Keys(s)) {
			if beneath.Within(k, old) {
				s[now+k[len(old):]] = true
			}
		}
	}
	return Move{r, from, to}, true
}

// NewName returns where a path beneath the directory goes.
func (m Move) NewName(name string) string { return m.to + name[len(m.from):] }

func (m Move) keepsParent() bool { return path.Dir(m.from) == path.Dir(m.to) }

// keepsPath reports whether a path that is read in dir will lead to the same file, or else to the place that it has left.
func (m Move) keepsPath(dir, p string) bool {
	return path.IsAbs(p) || m.keepsParent() || filepath.IsLocal(path.Join("."+dir[len(m.from):], p))
}

// KeepsLink is keepsPath for a symbolic link.
func (m Move) KeepsLink(name string) bool {
	target, err := m.rules.files.Readlink(name)
	return err == nil && m.keepsPath(path.Dir(name), target)
}

// KeepsGitDir reports whether a git directory that moves will use the same hooks, programs, objects and remotes.
func (m Move) KeepsGitDir(dir string) bool {
	for _, pointer := range []string{"commondir", "objects/info/alternates"} {
		name := path.Join(dir, pointer)
		for line := range strings.Lines(m.rules.readPointer(name)) {
			if !m.keepsPath(path.Dir(name), strings.TrimSpace(line)) || strings.HasPrefix(line, `"`) {
				return false
			}
		}
	}
	return m.keepsConfig(dir) && !m.bringsRemotes(dir)
}

// bringsRemotes reports whether the fetch of a repository around a git directory could newly go to that one's remotes.
func (m Move) bringsRemotes(gitDir string) bool {
	text, _ := m.rules.files.ReadFile(path.Join(gitDir, "config"), gitconfig.MaxSize) // What cannot be read has none.
	for k := range gitconfig.Parse(text).All() {
		if k.Section == "remote" {
			return m.rules.mayBeEntered(m.NewName(gitDir)) && !m.rules.mayBeEntered(gitDir)
		}
	}
	return false
}

// keepsConfig takes any value with ".." in it for a path, and an included file to have one.
func (m Move) keepsConfig(gitDir string) bool {
	if m.keepsParent() {
		return true
	}
	for _, file := range []string{"config", "config.worktree"} {
		text, err := m.rules.files.ReadFile(path.Join(gitDir, file), gitconfig.MaxSize)
		if err != nil && !beneath.Absent(err) {
			return false
		}
		for k, values := range gitconfig.Parse(text).All() {
			leaves := parentReference.MatchString
			if k == worktreeKey {
				leaves = func(value string) bool { return beneath.Within(gitDir, m.from) && !m.keepsPath(gitDir, value) }
			}
			if isInclude(k) || slices.ContainsFunc(values, leaves) {
				return false
			}
		}
	}
	return !slices.ContainsFunc(slices.Collect(maps.Keys(m.rules.Known.Hooks)), parentReference.MatchString)
}

// KeepsGitFile is KeepsGitDir for a .git file. content is what the file needs to lead to the same git directory from
// its new path, or nil if it will as it is.
func (m Move) KeepsGitFile(name string) (content []byte, ok bool) {
	r, dir := m.rules, path.Dir(name)
	pointer, isPointer := strings.CutPrefix(r.readPointer(name), gitFilePrefix)
	if !isPointer || m.keepsParent() {
		return nil, isPointer
	}
	gitDir := r.gitDirAt(dir)
	if gitDir == "" || !r.isFormed(gitDir) {
		return nil, false
	}
	if common := r.commonDir(gitDir); common == "" || !m.keepsConfig(gitDir) || !m.keepsConfig(common) {
		return nil, false
	}
	if m.keepsPath(dir, pointer) {
		return nil, true
	}
	return []byte(gitFilePrefix + relative(r.abs(m.NewName(dir)), r.abs(gitDir)) + "\n"), !beneath.Within(gitDir, m.from)
}

// CarryHooks notes that the guest has had no way to the hooks paths of a worktree that moves, so that git may be pointed
// to its new place.
func (m Move) CarryHooks(worktree string) {
	r := m.rules
	for value := range r.Known.Hooks {
		if filepath.IsLocal(value) && r.Known.Targets.covers(key(r.abs(path.Join(worktree, value)))) {
			r.movedHooks[key(r.abs(path.Join(m.NewName(worktree), value)))] = true
		}
	}
}

// IsBare reports whether a git directory says that it has no worktree, and is not part of another.
func (r *Rules) IsBare(dir string) bool {
	text, _ := r.files.ReadFile(path.Join(dir, "config"), gitconfig.MaxSize) // What cannot be read says nothing.
	return slices.Equal(gitconfig.Parse(text).All()[gitconfig.Key{Section: "core", Name: "bare"}], []string{"true"}) && !r.inGitDir(dir)
}
