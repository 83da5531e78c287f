package undo

import (
	"io/fs"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/internal/workspace/gitindex"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
)

// The files of a repository make sense only together. If the host commits on top of the guest's commit, it relies on
// objects that the guest made, though it has changed none of them. So all of a repository's state is watched, and when
// the host turns out to have changed any, it adopts as much of the guest's work as it may have built on.

// scanRest is how long a repository is not read again, for each file that it has. It keeps the share of time small, and
// is still less than any git command of the host's takes.
const scanRest = 15 * time.Microsecond

// role is what a path is to its repository.
type role int

const (
	otherFile  role = iota // such as a hook
	objectFile             // one too many does no harm
	refFile                // a ref of its own, or its log
	stateFile              // anything else that names objects, such as HEAD or the index
)

// gitPath is a path in a git directory. The zero gitPath is in none.
type gitPath struct {
	// dir is the outermost git directory, which has those of submodules and worktrees in it.
	dir  string
	role role
	// rest is the path in the innermost.
	rest string
}

func (p gitPath) isState() bool { return p.role >= refFile }

var (
	// gitNames are the names by which git's files begin.
	gitNames = lazyregexp.New(`^(objects|refs|logs|reftable|rebase-merge|rebase-apply|sequencer|index|sharedindex\..*|packed-refs|shallow|` +
		`commondir|gitdir|[A-Z_]*HEAD|(MERGE|BISECT)_[A-Z_]+|AUTO_MERGE|hooks|info|lfs|rr-cache|config|description)$`)
	otherNames = map[string]bool{"hooks": true, "info": true, "lfs": true, "rr-cache": true, "config": true, "description": true}
)

// inGitDir goes by names alone, since it must give the same answer when half of the directory is gone.
func (h *history) inGitDir(name string) gitPath {
	if !strings.Contains(name, ".git/") && !strings.HasSuffix(h.rootName, ".git") {
		return gitPath{}
	}
	names := strings.Split(h.rootName+"/"+name, "/")
	for i, own := range names[:len(names)-1] {
		next := names[i+1]
		isNested := next == "modules" || next == "worktrees"
		if own != ".git" && (!strings.HasSuffix(own, ".git") || !gitNames.MatchString(next)) {
			continue
		}
		at, rest := gitPath{dir: path.Join(".", path.Join(names[1:i+1]...))}, names[i+1:]
		if isNested { // A submodule's name may have slashes.
			rest = rest[min(2, len(rest)):]
			for len(rest) > 0 && !gitNames.MatchString(rest[0]) {
				rest = rest[1:]
			}
		}
		at.rest = strings.Join(rest, "/")
		switch {
		case len(rest) == 0 || otherNames[rest[0]] || !gitNames.MatchString(rest[0]) || isTemporary(name):
		case rest[0] == "objects" || strings.HasPrefix(rest[0], "sharedindex."):
			at.role = objectFile
		case strings.HasPrefix(at.rest, "refs/") || strings.HasPrefix(at.rest, "logs/refs/") || at.rest == "FETCH_HEAD":
			at.role = refFile
		default:
			at.role = stateFile
		}
		return at
	}
	return gitPath{}
}

// isTemporary is for a path in a git directory.
func isTemporary(name string) bool {
	base := path.Base(name)
	return strings.HasSuffix(base, ".lock") || base[0] == '.' || strings.HasPrefix(base, "tmp_") && strings.Contains(name, "objects/")
}

// indexDigest returns nothing for a file that is no index.
func (h *history) indexDigest(name string, now stamp) string {
	at := h.inGitDir(name)
	if at.rest != "index" {
		return ""
	}
	if e := h.entries[name]; e != nil && e.After.same(now) {
		return e.After.Index
	}
	index, err := gitindex.Read(h.host, name, gitobject.FormatOf(h.host, at.dir))
	if err != nil {
		return ""
	}
	return index.Digest()
}

// repository has the paths of a repository's state that have entries.
type repository struct {
	names    map[string]bool
	nextScan time.Time
}

func (h *history) countState(dir, name string, present bool) {
	if h.repositories[dir] == nil {
		h.repositories[dir] = &repository{names: map[string]bool{}}
	}
	r := h.repositories[dir]
	if present {
		r.names[name] = true
		return
	}
	delete(r.names, name)
	if len(r.names) == 0 {
		delete(h.repositories, dir)
	}
}

// scanState returns the files of a repository's state, and those that it is known to have had.
func (h *history) scanState(dir string) map[string]stamp {
	files := map[string]stamp{}
	_ = beneath.Walk(h.host, dir, true, func(name string, kind uint32) error {
		switch at := h.inGitDir(name); {
		case at.dir != dir || kind == unix.S_IFDIR && at.rest != "" && !at.isState():
			return fs.SkipDir
		case kind != unix.S_IFDIR && at.isState():
			files[name] = h.look(name).stamp
		}
		return nil
	})
	if r := h.repositories[dir]; r != nil {
		for name := range r.names {
			if _, ok := files[name]; !ok {
				files[name] = h.look(name).stamp
			}
		}
	}
	return files
}

// noticeHost looks for changes that the host has made to a repository since the last call, unless that was a moment ago
// and nothing is suspected. It returns the paths whose entries it has changed.
func (h *history) noticeHost(dir string, suspected bool) (changed []string) {
	r := h.repositories[dir]
	if r != nil && !suspected && time.Now().Before(r.nextScan) {
		return nil
	}
	var found hostChanges
	files := h.scanState(dir)
	for name, now := range files {
		e, at := h.entries[name], h.inGitDir(name)
		switch {
		case e == nil && h.otherCost > maxOtherCost:
		case e == nil:
			h.set(name, &entry{After: now})
			changed = append(changed, name)
			found.add(at, nil)
		case h.isAsLeft(name, e, now):
		case e.Before != nil && !e.Adopted && e.Before.resembles(now): // An undo has got this far.
		case now.isDir() || e.After.isDir() && !now.exists(): // git makes and removes them as it goes.
		default:
			found.add(at, e)
			e.After, e.Holds, e.Adopted = now, 0, e.Before != nil
			changed = append(changed, name)
		}
	}
	if r != nil && found.any {
		changed = append(changed, h.adopt(dir, found)...)
	}
	if r = h.repositories[dir]; r != nil {
		r.nextScan = time.Now().Add(time.Duration(len(files)) * scanRest)
	}
	return changed
}

// hostChanges sums up what the host has done to a repository.
type hostChanges struct {
	any bool
	// collides is false if it has done no more than fetch, or make and move branches of its own.
	collides bool
}

func (c *hostChanges) add(at gitPath, e *entry) {
	c.any = true
	c.collides = c.collides || at.role == stateFile || strings.HasPrefix(at.rest, "refs/heads/") && e != nil && e.isChanged()
}

// adopt marks the guest's changes to a repository that must stay, and returns their paths.
func (h *history) adopt(dir string, c hostChanges) (changed []string) {
	isMade := h.entries[dir] != nil && h.entries[dir].isMade()
	packed := packedRefs{}
	for name, e := range h.entries {
		if e.Before == nil || e.Adopted || !beneath.Within(name, dir) {
			continue
		}
		switch at, isGone := h.inGitDir(name), !e.After.exists(); {
		case isMade || at.role == objectFile:
			e.Adopted = !e.Before.exists() && !isGone
		case at.role == refFile && isGone && !packed.has(h.host, name, at): // A branch that the guest has deleted is in nobody's way.
		case at.isState() && !e.Before.isDir():
			e.Adopted = c.collides
		}
		if e.Adopted {
			changed = append(changed, name)
		}
	}
	return changed
}

// commonDir returns the directory that has the objects and the packed refs for a file of git's state.
func commonDir(name string, at gitPath) string {
	dir := path.Clean(strings.TrimSuffix(name, at.rest))
	if path.Base(path.Dir(dir)) == "worktrees" {
		return path.Dir(path.Dir(dir))
	}
	return dir
}

// packedRefs has, by git directory, the names in its packed-refs as true, and the directories above them as false.
type packedRefs map[string]map[string]bool

// has reports whether the ref of a file or a log is packed, or has a name that clashes with one that is.
func (p packedRefs) has(host beneath.Dir, name string, at gitPath) bool {
	dir := commonDir(name, at)
	if p[dir] == nil {
		p[dir] = map[string]bool{}
		text, _ := host.ReadFile(path.Join(dir, "packed-refs"), gitindex.MaxSize) // There may be none.
		for line := range strings.Lines(string(text)) {
			_, ref, _ := strings.Cut(strings.TrimSpace(line), " ")
			for above := path.Clean(ref); strings.HasPrefix(above, "refs/"); above = path.Dir(above) {
				p[dir][above] = p[dir][above] || above == ref
			}
		}
	}
	ref := strings.TrimPrefix(at.rest, "logs/")
	_, clashes := p[dir][ref]
	for ; !clashes && ref != "."; ref = path.Dir(ref) {
		clashes = p[dir][ref]
	}
	return clashes
}
