package gitcheck

import (
	"bytes"
	"errors"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/internal/workspace/gitobject"
)

// ErrReflog says that a reflog can reach the host only as [Check.TrimReflog] leaves it.
var ErrReflog = errors.New("it remembers a commit that the host must not get")

var (
	// reflogLine has the commits before and after, which HEAD@{1} and its like stand for.
	reflogLine = lazyregexp.New(`^([0-9a-f]+) ([0-9a-f]+) [^\x00]*\n$`)
	// movingFrom has what `git checkout -` checks out.
	movingFrom = lazyregexp.New(`checkout: moving from (.*?) to `)
	// notABranch matches what git could take for an abbreviated hash, an expression, or a file that is not judged.
	notABranch = lazyregexp.New(`(?i)(^|-g)[0-9a-f]{4,}$|[\x00-\x20~^:?*\[\\]|@\{|\.\.|^-|` +
		`^((objects|info|hooks|lfs|annex|rr-cache|modules|worktrees|main-worktree)/|description$|[a-z_]+msg$)`)
)

// isReflog leaves out the stash's, each line of which is somebody's work.
func isReflog(name string) bool { return strings.HasPrefix(name, "logs/") && name != stashLog }

// TrimReflog returns a reflog without the new lines that lead to a commit which cannot reach the host.
func (c *Check) TrimReflog(before, now []byte) []byte {
	kept, had := make([]byte, 0, len(now)), map[string]bool{}
	if added, ok := bytes.CutPrefix(now, before); ok && bytes.HasSuffix(before, []byte("\n")) {
		kept, now = append(kept, before...), added
	} else {
		for line := range strings.Lines(string(before)) {
			had[line] = true
		}
	}
	for line := range strings.Lines(string(now)) {
		if !had[line] {
			line = c.safeReflogLine(line)
		}
		kept = append(kept, line...)
	}
	return kept
}

// safeReflogLine returns nothing for a line that cannot be kept. A doubtful branch is replaced with its commit.
func (c *Check) safeReflogLine(line string) string {
	ids := reflogLine.FindStringSubmatch(line)
	if ids == nil || !c.passes(ids[1]) || !c.passes(ids[2]) {
		return ""
	}
	return movingFrom.ReplaceAllStringFunc(line, func(move string) string {
		if from := movingFrom.FindStringSubmatch(move)[1]; !notABranch.MatchString(from) || c.passes(from) {
			return move
		}
		return "checkout: moving from " + ids[1] + " to "
	})
}

// passes reports whether a whole hash stands for no object, or for one that can reach the host.
func (c *Check) passes(hash string) bool {
	id, ok := gitobject.ParseID(hash)
	return ok && len(id) == int(c.format) && (strings.Trim(hash, "0") == "" || c.object(id) == nil)
}
