package audit

import (
	"net/netip"
	"strings"
	"time"

	"golang.org/x/net/publicsuffix"
)

// class is a part of the log with room of its own, which records of another class cannot take.
type class int

const (
	classLife class = iota
	classPolicy
	classExec
	classSecret
	classDenied
	classAllowed
	classGuest
	classFile
	classNotableFile
	classFolded
)

// maxSize bounds a log, over all of a container's starts.
const maxSize = 64 << 20

// classShares divide a log's size, in 64ths.
var classShares = [...]int{
	classLife: 4, classPolicy: 2, classExec: 4, classSecret: 6,
	classDenied: 10, classAllowed: 12, classGuest: 12, classFile: 8, classNotableFile: 2, classFolded: 4,
}

const (
	// groupsPerClass is how many groups it takes to fill a class.
	groupsPerClass = 8
	maxGroups      = 4096
	// An allowance gives up to 1/burstShare of what it has left at once, and after that at a pace
	// which would take horizon to use up the rest.
	burstShare = 4
	horizon    = 24 * time.Hour
)

func (r Record) class() class {
	switch {
	case r.Folded:
		return classFolded
	case r.Kind == KindStart || r.Action == ActionWarning || r.Action == ActionStop || r.Main:
		return classLife
	case r.Kind == KindPolicy:
		return classPolicy
	case r.Kind == KindExec || r.Kind == KindExit || r.Kind == KindMount:
		return classExec
	case r.Source == Guest:
		return classGuest
	case r.Kind == KindFile && (r.Flagged || r.Outcome == Refused || r.Outcome == Failed):
		return classNotableFile
	case r.Kind == KindFile:
		return classFile
	case r.Kind == KindSecret:
		return classSecret
	case r.Denied() || r.Verdict == Ask || r.Kind == KindAsk:
		return classDenied
	}
	return classAllowed
}

// group is the records of a class that concern one site, program or directory.
type group struct {
	class class
	name  string
}

func (r Record) group() group {
	if r.class() == classLife {
		return group{class: classLife}
	}
	if r.Action == ActionPause || r.Action == ActionContinue {
		return group{r.class(), ActionPause} // A disk that keeps filling must not crowd out a seal.
	}
	return group{r.class(), r.Origin()}
}

// Origin returns the program, registered domain, address or top directory that a record is about. The
// records of a flood tend to have it in common.
func (r Record) Origin() string {
	if len(r.Command) > 0 {
		return r.Command[0]
	}
	if r.Kind == KindFile {
		top, _, _ := strings.Cut(r.Path, "/")
		return top
	}
	if _, err := netip.ParseAddr(r.Host); err != nil {
		if domain, err := publicsuffix.EffectiveTLDPlusOne(r.Host); err == nil {
			return domain
		}
	}
	return r.Host
}

// allowance is a number of bytes that is given out ever more slowly, so that however long a flood
// lasts, something is left for what comes after it.
type allowance struct {
	left, ready float64
	at          time.Time
}

func (a *allowance) has(size int, now time.Time) bool {
	if a.at.IsZero() {
		a.ready = a.left
	} else {
		a.ready += a.left * float64(max(now.Sub(a.at), 0)) / float64(horizon)
	}
	a.ready, a.at = min(a.ready, a.left/burstShare), now
	return a.ready >= float64(size)
}

func (a *allowance) spend(size int) {
	a.left -= float64(size)
	a.ready -= float64(size)
}

// budget shares out a log's size.
type budget struct {
	size    int
	classes [len(classShares)]allowance
	groups  map[group]*allowance
}

func newBudget(size int) *budget {
	b := &budget{size: size, groups: map[group]*allowance{}}
	for c := range b.classes {
		b.classes[c].left = b.sizeOf(class(c))
	}
	return b
}

func (b *budget) sizeOf(c class) float64 { return float64(b.size / 64 * classShares[c]) }

// admits reports whether a group and its class have room for size bytes.
func (b *budget) admits(g group, size int, now time.Time) (inGroup, inClass bool) {
	own := b.groups[g]
	return own == nil || own.has(size, now), b.classes[g.class].has(size, now)
}

func (b *budget) spend(g group, size int) {
	b.classes[g.class].spend(size)
	if b.groups[g] == nil && g.name != "" && len(b.groups) < maxGroups {
		b.groups[g] = &allowance{left: b.sizeOf(g.class) / groupsPerClass}
	}
	if own := b.groups[g]; own != nil {
		own.spend(size)
	}
}
