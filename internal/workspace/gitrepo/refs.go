// Package gitrepo reads a repository that a guest has written to, without running any of its hooks
// or obeying any of its configuration.
package gitrepo

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

const (
	maxRef = 4096
	// MaxPackedRefs bounds a file that lists refs.
	MaxPackedRefs = 256 << 20
	// SymbolicPrefix starts a ref that names another.
	SymbolicPrefix = "ref: "
	// StashLog is the list of stashes in a git directory.
	StashLog = "logs/refs/stash"
)

var (
	objectID   = lazyregexp.New(`^([0-9a-f]{40}|[0-9a-f]{64})$`)
	badRefName = lazyregexp.New(`[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|/[./]|\.lock(/|$)|[./]$`)
)

// Find returns the git directory at the top of a workspace, which may be the workspace itself.
func Find(files beneath.View) (dir string, ok bool) {
	for _, dir := range []string{".git", "."} {
		objects, err := files.Stat(path.Join(dir, "objects"))
		if _, headErr := files.Stat(path.Join(dir, "HEAD")); err == nil && headErr == nil && objects.IsDir() {
			return dir, true
		}
	}
	return "", false
}

// Refs has the object that each ref names. That includes "HEAD" and "worktrees/NAME/HEAD".
type Refs map[string]string

// ReadRefs reads the refs of a git directory, leaving out what is malformed. It finds none in a reftable.
func ReadRefs(files beneath.View, dir string) Refs {
	values := ReadValues(files, dir)
	readValue(values, files, dir, "HEAD")
	worktrees, _ := files.ReadDir(path.Join(dir, "worktrees"))
	for _, e := range worktrees {
		readValue(values, files, dir, path.Join("worktrees", e.Name, "HEAD"))
	}
	refs := Refs{}
	for name, value := range values {
		if target, ok := strings.CutPrefix(value, SymbolicPrefix); ok {
			value = values[target]
		}
		if objectID.MatchString(value) {
			refs[name] = value
		}
	}
	return refs
}

// ReadValues returns what each ref beneath refs/ says: an object, SymbolicPrefix and another ref, or something malformed.
func ReadValues(files beneath.View, dir string) map[string]string {
	values := ReadPacked(files, dir)
	_ = beneath.Walk(files, path.Join(dir, "refs"), true, func(file string, kind uint32) error {
		if kind == unix.S_IFREG && !strings.HasSuffix(file, ".lock") && path.Base(file)[0] != '.' {
			readValue(values, files, dir, strings.TrimPrefix(file, dir+"/"))
		}
		return nil
	})
	return values
}

func readValue(values map[string]string, files beneath.View, dir, name string) {
	if data, err := files.ReadFile(path.Join(dir, name), maxRef); !beneath.Absent(err) {
		values[name] = cmp.Or(strings.TrimSpace(string(data)), "malformed")
	}
}

// ReadPacked returns the refs in a git directory's packed-refs.
func ReadPacked(files beneath.View, dir string) map[string]string {
	packed, _ := files.ReadFile(path.Join(dir, "packed-refs"), MaxPackedRefs) // There need not be any.
	return ParsePacked(packed)
}

// ParsePacked returns the refs in the text of packed-refs.
func ParsePacked(text []byte) map[string]string {
	values := map[string]string{}
	for line := range strings.Lines(string(text)) {
		if id, name, _ := strings.Cut(strings.TrimSpace(line), " "); objectID.MatchString(id) && strings.HasPrefix(name, "refs/") {
			values[name] = id
		}
	}
	return values
}

// WithoutPacked returns the text of packed-refs without some of them.
func WithoutPacked(text []byte, names map[string]bool) (rest []byte) {
	omit := false
	for line := range strings.Lines(string(text)) {
		if line[0] != '^' { // That gives the target of the tag in the line before.
			_, name, _ := strings.Cut(strings.TrimSpace(line), " ")
			omit = names[name]
		}
		if !omit {
			rest = append(rest, line...)
		}
	}
	return rest
}

// IsValid reports whether git could have given a ref beneath refs/ a value. The rules are git-check-ref-format(1)'s.
func IsValid(name, value string) bool {
	isName := func(name string) bool { return strings.HasPrefix(name, "refs/") && !badRefName.MatchString(name) }
	target, symbolic := strings.CutPrefix(value, SymbolicPrefix)
	return isName(name) && (symbolic && isName(target) || objectID.MatchString(value))
}

// ReadStashes returns the commits in a git directory's list of stashes, oldest first.
func ReadStashes(files beneath.View, dir string) (ids []string) {
	log, _ := files.ReadFile(path.Join(dir, StashLog), MaxPackedRefs) // There need not be one.
	for line := range strings.Lines(string(log)) {
		if words := strings.Fields(line); len(words) > 1 && objectID.MatchString(words[1]) {
			ids = append(ids, words[1])
		}
	}
	return ids
}

// Tips returns the objects that the refs name.
func (r Refs) Tips() []string { return slices.Compact(slices.Sorted(maps.Values(r))) }
