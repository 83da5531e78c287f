package gitcheck

import (
	"bytes"
	"cmp"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/internal/workspace/gitindex"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
)

const (
	stashLog    = "logs/refs/stash"
	shallowFile = "shallow"
)

var symbolicRef = lazyregexp.New(`^ref: refs/[^\x00-\x20\x7f~^:?*\[\\]+\n?$`)

// Refs judges a file of git's state that is not an index, by its folded path in the git directory. before is what the
// host has there, and now is nil for a removal.
func (c *Check) Refs(name string, before, now []byte) error {
	text := string(now)
	switch {
	case name == shallowFile:
		return c.deepening(before, now)
	case now == nil:
		return nil
	case isReflog(name):
		if !bytes.Equal(c.TrimReflog(before, now), now) {
			return ErrReflog
		}
		return nil
	case strings.HasPrefix(name, "reftable/"):
		return errors.New("a reftable cannot be checked")
	case strings.HasPrefix(name, "sharedindex."):
		if !gitindex.VerifyShared(path.Base(name), now) {
			return errors.New("it is not the shared index that it is named after")
		}
		return nil
	case strings.HasPrefix(strings.TrimSpace(text), "ref:") && (!symbolicRef.MatchString(text) || strings.Contains(text, "..")):
		return errors.New("it is a symbolic ref to something other than a ref")
	case name == "packed-refs" && !slices.Equal(replacements(text), replacements(string(before))):
		return errors.New("it changes which objects replace others")
	}
	had := setOf(c.namedBy(name, before))
	for _, id := range c.namedBy(name, now) {
		if had[id] {
			continue
		}
		if err := c.object(id); err != nil {
			return err
		}
	}
	return nil
}

func replacements(packed string) (lines []string) {
	for line := range strings.Lines(packed) {
		if strings.Contains(strings.ToLower(line), "refs/replace/") {
			lines = append(lines, line)
		}
	}
	return lines
}

// deepening judges the parents of the commits that are no longer taken to have none.
func (c *Check) deepening(before, now []byte) error {
	still := setOf(c.namedBy(shallowFile, now))
	var pruned []gitobject.ID
	for _, id := range c.namedBy(shallowFile, before) {
		if still[id] {
			continue
		}
		if !c.objects.Has(id) {
			pruned = append(pruned, id)
			continue
		}
		content, err := c.readAs(gitobject.Commit, id)
		if err != nil {
			return err
		}
		info, err := gitobject.ParseCommit(c.format, content)
		for _, parent := range info.Parents {
			err = cmp.Or(err, c.object(parent))
		}
		if err != nil {
			return err
		}
	}
	return c.requireUnreachable(pruned)
}

// requireUnreachable is for commits whose parents cannot be judged. One that has only been put aside could come back.
func (c *Check) requireUnreachable(ids []gitobject.ID) error {
	if len(ids) > 0 {
		c.history, c.hasTips = newHistory(), false
		clear(c.accepted)
	}
	for _, id := range ids {
		if c.inHistory(id, 0) || c.history.damaged || len(c.history.frontier)+len(c.history.unread) > 0 {
			return MissingError{id}
		}
	}
	return nil
}

// namedBy returns the objects that git could find in a file: one at the start of each line, or two in a log.
func (c *Check) namedBy(name string, content []byte) (ids []gitobject.ID) {
	size, perLine := 2*int(c.format), 1
	if name == stashLog {
		perLine = 2
	}
	for line := range strings.Lines(string(content)) {
		words := strings.Fields(line)
		for _, word := range words[:min(len(words), perLine)] {
			word = strings.ToLower(strings.TrimPrefix(word, "^"))
			if len(word) < size || word[:size] == strings.Repeat("0", size) {
				continue
			}
			if id, ok := gitobject.ParseID(word[:size]); ok {
				ids = append(ids, id)
			}
		}
	}
	return ids
}

func setOf(ids []gitobject.ID) map[gitobject.ID]bool {
	set := make(map[gitobject.ID]bool, len(ids))
	for _, id := range ids {
		set[id] = true
	}
	return set
}
