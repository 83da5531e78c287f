package policy

import (
	"errors"
	"slices"
	"strings"
)

// pathPattern is the segments of a rule's path, decoded. Within a segment "*"
// matches any text, and the segment "**" matches any number of segments.
type pathPattern []string

var anyPath = pathPattern{"**"}

// parsePathPatterns reads a rule's path. One with an encoded slash gives two
// patterns, since a request for it has two readings and both must be allowed.
func parsePathPatterns(text string) ([]pathPattern, error) {
	if strings.ContainsAny(text, "?#") {
		return nil, errors.New("a rule cannot match a query or fragment; remove it")
	}
	if strings.Contains(strings.ToLower(text), "%2a") {
		return nil, errors.New(`a path cannot match a literal "*"`)
	}
	var patterns []pathPattern
	for _, spelling := range slices.Compact([]string{text, strings.NewReplacer("%2f", "/", "%2F", "/").Replace(text)}) {
		pattern := pathPattern(segments(spelling))
		for _, segment := range pattern {
			switch {
			case segment == "" || segment == "." || segment == "..":
				return nil, errors.New(`a path cannot have "//", "." or ".." in it`)
			case segment != "**" && strings.Contains(segment, "**"):
				return nil, errors.New(`"**" must be a whole segment of the path, as in "/repos/**"`)
			}
		}
		patterns = append(patterns, pattern)
	}
	return patterns, nil
}

// literalPrefix returns the segments before the first wildcard.
func (p pathPattern) literalPrefix() []string {
	if i := slices.IndexFunc(p, func(s string) bool { return strings.Contains(s, "*") }); i >= 0 {
		return p[:i]
	}
	return p
}

func (p pathPattern) matches(path []string, ignoreCase bool) bool {
	return wildcardMatch(p, path, "**", func(pattern, segment string) bool {
		if ignoreCase {
			pattern, segment = strings.ToLower(pattern), strings.ToLower(segment)
		}
		return segmentMatches(pattern, segment)
	})
}

// covers reports whether p matches every path that other does. A "*" of other's
// is taken as a character, which only a "*" of p's can match.
func (p pathPattern) covers(other pathPattern) bool {
	return wildcardMatch(p, other, "**", func(pattern, segment string) bool {
		return segment != "**" && segmentMatches(pattern, segment)
	})
}

// mayOverlap reports whether some path may match both patterns, in any letter
// case. Where both have wildcards it errs towards yes.
func (p pathPattern) mayOverlap(other pathPattern) bool {
	a, b := p.literalPrefix(), other.literalPrefix()
	switch {
	case len(a) == len(p):
		return other.matches(a, true)
	case len(b) == len(other):
		return p.matches(b, true)
	}
	n := min(len(a), len(b))
	return pathKey(a[:n]) == pathKey(b[:n])
}

// intersects reports whether some path matches both patterns, in any letter case. Where both have wildcards in one
// segment it errs towards yes.
func (p pathPattern) intersects(other pathPattern) bool {
	// rest[j] says whether p[i:] and other[j:] intersect, and after says the same of p[i+1:].
	var after []bool
	for i := len(p); i >= 0; i-- {
		rest := make([]bool, len(other)+1)
		for j := len(other); j >= 0; j-- {
			mine, theirs := i < len(p), j < len(other)
			switch {
			case mine && p[i] == "**" || theirs && other[j] == "**":
				rest[j] = mine && after[j] || theirs && rest[j+1]
			case mine && theirs:
				rest[j] = after[j+1] && segmentsMayOverlap(p[i], other[j])
			default:
				rest[j] = mine == theirs
			}
		}
		after = rest
	}
	return after[0]
}

func segmentsMayOverlap(a, b string) bool {
	a, b = strings.ToLower(a), strings.ToLower(b)
	return a == b || strings.Contains(a, "*") && strings.Contains(b, "*") || segmentMatches(a, b) || segmentMatches(b, a)
}

func segmentMatches(pattern, segment string) bool {
	return segment != "" && wildcardMatch([]byte(pattern), []byte(segment), '*', func(a, b byte) bool { return a == b })
}

// wildcardMatch matches input against a pattern in which star stands for any run
// of elements. It goes back only to the last star, so it is at worst quadratic.
func wildcardMatch[T comparable](pattern, input []T, star T, equal func(pattern, input T) bool) bool {
	p, lastStar, resume := 0, -1, 0
	for i := 0; i < len(input); {
		switch {
		case p < len(pattern) && pattern[p] == star:
			lastStar, resume = p, i
			p++
		case p < len(pattern) && equal(pattern[p], input[i]):
			p, i = p+1, i+1
		case lastStar >= 0:
			resume++
			p, i = lastStar+1, resume
		default:
			return false
		}
	}
	return !slices.ContainsFunc(pattern[p:], func(rest T) bool { return rest != star })
}
