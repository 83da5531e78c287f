package held

import (
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/internal/workspace/gitrepo"
)

// git rewrites its files without changing what they say, as when it packs refs or refreshes an index. So changes to a
// repository are told by what its files mean.

// GitPart says what a file is to its repository.
type GitPart int

// The parts.
const (
	GitState  GitPart = iota // an index, a HEAD, the list of stashes, or an operation in progress
	GitRefs                  // a ref, or packed-refs
	GitObject                // a loose object, or a file of a pack
	GitNote                  // a log or the like, which is no change by itself
	GitLitter                // a lock, a temporary file or a cache, which the host never gets
)

var (
	gitObjects = lazyregexp.New(`^objects/([0-9a-f]{2}/([0-9a-f]{38}|[0-9a-f]{62})|pack/[a-z]+-[0-9a-f]+\.(pack|idx|promisor))$`)
	gitLitter  = lazyregexp.New(`(?s)^(objects/.*|info/refs|packed-refs\.new|gc\.(pid|log)|(worktrees/[^/]+/)?config[a-z.]*\.lock)$`)
)

// GitPartOf takes a path in a git directory that is part of git's data.
func GitPartOf(name string) GitPart {
	switch {
	case gitObjects.MatchString(name):
		return GitObject
	case gitLitter.MatchString(name) || strings.HasSuffix(name, ".lock"):
		return GitLitter
	case name == "packed-refs" || beneath.Within(name, "refs"):
		return GitRefs
	case name != gitrepo.StashLog && gitNotes.MatchString(name) || strings.HasPrefix(path.Base(name), "sharedindex."):
		return GitNote
	}
	return GitState
}

// InRepository returns the change's path in its git directory.
func (c Change) InRepository() string { return strings.TrimPrefix(c.Path, c.Repository+"/") }

// Part is for a change that has a Repository.
func (c Change) Part() GitPart { return GitPartOf(c.InRepository()) }

// repositoryOf returns the host's git directory whose data a path is part of, or nothing. isGitDir remembers what it learns.
func (s *Store) repositoryOf(name string, isGitDir map[string]bool) (found string) {
	if dir, ok := s.GitViewOf(name); ok {
		return dir
	}
	for dir := name; dir != "."; {
		dir = path.Dir(dir)
		if _, ok := isGitDir[dir]; !ok {
			isGitDir[dir] = !slices.ContainsFunc([]string{"HEAD", "objects", "refs"}, func(mark string) bool {
				_, err := s.Host.Stat(path.Join(dir, mark))
				return err != nil
			})
		}
		inside := strings.TrimPrefix(name, dir+"/")
		if isGitDir[dir] && (IsGitState(inside) || gitLitter.MatchString(inside) && inside != "objects/info/alternates") {
			found = dir
		}
	}
	return found
}

// isGitChange reports whether the host would be given a change to git's data. It keeps all of its objects, since its
// own refs may have come to need what the guest has pruned.
func (s *Store) isGitChange(c Change) bool {
	switch part := c.Part(); {
	case c.Guest.IsDir() && !c.Host.Exists() || c.Guest.IsDir() && c.Host.IsDir():
		return false
	case part == GitLitter:
		return false
	case part == GitObject:
		return c.Guest.Exists() && !c.Host.Exists()
	case !c.Guest.Exists() && strings.HasPrefix(path.Base(c.Path), "sharedindex."):
		return false
	case part == GitRefs:
		return true
	}
	return s.differsFromBase(s, c.Repository, c.Path) && !s.sidesAgree(c.Repository, c.Path)
}

func (s *Store) sidesAgree(dir, name string) bool {
	guest, guestErr := StateOf(s, name)
	host, hostErr := StateOf(s.Host, name)
	if guestErr != nil || hostErr != nil {
		return false
	}
	if guest.Same(host) || path.Base(name) != "index" {
		return guest.Same(host)
	}
	digest := s.IndexDigest(s, dir, name)
	return digest != "" && digest == s.IndexDigest(s.Host, dir, name)
}

// HostHasChanged reports whether the host has changed a file of git's state since the guest's parted from it, and not
// to what the guest has.
func (s *Store) HostHasChanged(dir, name string) bool {
	return s.differsFromBase(s.Host, dir, name) && !s.sidesAgree(dir, name)
}

// HostHasCaughtUp reports whether the host has made one of the guest's changes to a view too.
func (s *Store) HostHasCaughtUp(dir string) bool {
	return slices.ContainsFunc(s.GitViewChanges(dir), func(name string) bool { return s.sidesAgree(dir, name) })
}

// withoutIdleViews leaves out the views that say what the host's repository does, or did when they began.
func (s *Store) withoutIdleViews(changes []Change) []Change {
	idle := map[string]bool{}
	for _, dir := range s.GitViews() {
		idle[dir] = !slices.ContainsFunc(s.RefChanges(dir), func(r RefChange) bool { return r.ByGuest })
	}
	for _, c := range changes {
		if c.Repository == "" || !c.Guest.Exists() && c.Host.IsDir() {
			continue
		}
		if c.Part() == GitState || c.Guest.Exists() && c.Guest.Type() != unix.S_IFREG {
			idle[c.Repository] = false
		}
	}
	return slices.DeleteFunc(changes, func(c Change) bool { return idle[c.Repository] })
}

// RefChange is a ref that differs between the two sides.
type RefChange struct {
	Name string
	// Guest and Host are as [gitrepo.ReadValues] gives them, and empty for no ref.
	Guest, Host string
	// ByGuest and ByHost say who has changed it. Both are set if that cannot be told.
	ByGuest, ByHost bool
}

// RefChanges compares the refs beneath refs/ in a git directory.
func (s *Store) RefChanges(dir string) (changes []RefChange) {
	guest, host := gitrepo.ReadValues(s, dir), gitrepo.ReadValues(s.Host, dir)
	packed, isKnown := s.packedBase(dir)
	names := maps.Clone(guest)
	maps.Copy(names, host)
	for _, name := range slices.Sorted(maps.Keys(names)) {
		if guest[name] == host[name] {
			continue
		}
		isBase := func(value string) bool {
			if e := s.Entry(path.Join(dir, name)); e != nil && e.Base.Type() == unix.S_IFREG {
				return slices.Contains([]string{StateFor(0, []byte(value+"\n")).Sum, StateFor(0, []byte(value)).Sum}, e.Base.Sum)
			}
			return isKnown && packed[name] == value
		}
		changes = append(changes, RefChange{name, guest[name], host[name], !isBase(guest[name]), !isBase(host[name])})
	}
	return changes
}

// packedBase returns the packed refs as they were when the guest's parted from the host's.
func (s *Store) packedBase(dir string) (refs map[string]string, isKnown bool) {
	name := path.Join(dir, "packed-refs")
	switch e := s.Entry(name); {
	case e == nil:
		return gitrepo.ReadPacked(s, dir), true
	case !e.Base.Exists() || e.PackedRefs != nil:
		return gitrepo.ParsePacked(e.PackedRefs), true
	}
	for _, side := range []beneath.View{s.Tree, s.Host} {
		if now, err := StateOf(side, name); err == nil && now.Same(s.Entry(name).Base) {
			return gitrepo.ReadPacked(side, dir), true
		}
	}
	return nil, false
}

// HeldRepositories returns the host's git directories of whose data anything is held.
func (s *Store) HeldRepositories() []string {
	isGitDir, found := map[string]bool{}, map[string]bool{}
	for _, name := range s.Beneath(".") {
		found[s.repositoryOf(name, isGitDir)] = true
	}
	delete(found, "")
	return slices.Sorted(maps.Keys(found))
}

// DropGitData drops all that is held of a repository's data, whether that is a view or single files.
func (s *Store) DropGitData(dir string) error {
	if s.gitViews[dir] {
		if err := s.EndGitView(dir); err != nil {
			return err
		}
	}
	isGitDir := map[string]bool{}
	for _, name := range slices.Backward(s.Beneath(dir)) {
		if s.repositoryOf(name, isGitDir) != dir || s.Entry(name).Private {
			continue
		}
		if err := s.Drop(name); err != nil {
			return err
		}
	}
	return nil
}
