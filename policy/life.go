package policy

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// TTL returns how long the sandbox may run from each start, or zero for no limit.
func (p *Policy) TTL() time.Duration { return cmp.Or(p.set.ttl, p.cfg.limits.maxTTL) }

// Idle returns how long the sandbox may go unused, or zero for no limit.
func (p *Policy) Idle() time.Duration { return p.set.idle }

// From returns the name of the snapshot that the sandbox is a fork of, or "".
func (p *Policy) From() string { return p.set.from }

func (p *Policy) checkTTL() error {
	if most := p.cfg.limits.maxTTL; most != 0 && p.set.ttl > most {
		return fmt.Errorf("a ttl of %s is beyond this host's limits.max_ttl of %s", FormatDuration(p.set.ttl), FormatDuration(most))
	}
	return nil
}

// setForkMode puts a fork's workspaces in review mode. A profile's mode is meant for sandboxes at large,
// and gives way. own are the annotations, which must not be overruled in silence.
func (p *Policy) setForkMode(own *settings) error {
	if p.set.from == "" || p.set.workspace.Mode == ReadOnly {
		return nil
	}
	if mode := own.workspace.Mode; mode != "" && mode != Review {
		return fmt.Errorf("workspace=%s cannot go with from=%s: a fork has a copy of its workspaces, in review mode; remove %sworkspace",
			mode, p.set.from, AnnotationPrefix)
	}
	p.set.workspace.Mode = Review
	return nil
}

var snapshotName = lazyregexp.New(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$`)

// ParseSnapshotName returns a name that is safe as a file's.
func ParseSnapshotName(text string) (string, error) {
	text = trim(text)
	if !snapshotName.MatchString(text) {
		return "", fmt.Errorf(`%s is not the name of a snapshot; use up to 128 letters, digits, ".", "_" and "-", and start with a letter or digit`, quote(text))
	}
	return text, nil
}

// FormatDuration writes a duration without its units of zero, as in "1h30m". Zero gives "".
func FormatDuration(d time.Duration) string {
	if d == 0 {
		return ""
	}
	text := d.String()
	for _, zero := range []string{"m0s", "h0m"} {
		if rest, ok := strings.CutSuffix(text, zero); ok {
			text = rest + zero[:1]
		}
	}
	return text
}
