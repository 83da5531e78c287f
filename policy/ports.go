package policy

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

const (
	portDNS   = 53
	portHTTP  = 80
	portHTTPS = 443
)

// portRange is an inclusive range of ports. The zero value stands for a rule
// that names none.
type portRange struct{ first, last uint16 }

var allPorts = portRange{1, math.MaxUint16}

func parsePortRange(s string) (portRange, error) {
	if s == "*" {
		return allPorts, nil
	}
	from, to, isRange := strings.Cut(s, "-")
	if !isRange {
		to = from
	}
	first, err1 := strconv.ParseUint(from, 10, 16)
	last, err2 := strconv.ParseUint(to, 10, 16)
	switch {
	case err1 != nil || err2 != nil || first == 0 || last == 0:
		return portRange{}, fmt.Errorf(`%s is not a port from 1 to 65535, a range like 8000-8099, or "*"`, quote(s))
	case first > last:
		return portRange{}, fmt.Errorf("the ports are backwards; write %d-%d", last, first)
	}
	return portRange{uint16(first), uint16(last)}, nil
}

func (r portRange) isZero() bool { return r == portRange{} }

func (r portRange) contains(port uint16) bool { return r.first <= port && port <= r.last }

func (r portRange) String() string {
	switch {
	case r == allPorts:
		return "*"
	case r.first == r.last:
		return strconv.Itoa(int(r.first))
	}
	return fmt.Sprintf("%d-%d", r.first, r.last)
}

func (r portRange) overlaps(other portRange) bool {
	return r.first <= other.last && other.first <= r.last
}

// portSet is a list of ports. Nil means that none was given, and empty "none".
type portSet []portRange

func parsePortSet(text string) (portSet, error) {
	entries := splitList(strings.ToLower(text))
	set := portSet{}
	for _, entry := range entries {
		switch {
		case entry == "none" && len(entries) == 1:
		case entry == "all":
			set = append(set, allPorts)
		default:
			ports, err := parsePortRange(entry)
			if err != nil {
				return nil, fmt.Errorf(`%w; or write "all" or "none" alone`, err)
			}
			set = append(set, ports)
		}
	}
	return set, nil
}

// add lays other over s. Lists add up, while "all" and "none" are single values.
func (s portSet) add(other portSet) portSet {
	switch {
	case other == nil:
		return s
	case len(other) == 0 || slices.Contains(s, allPorts):
		return other
	}
	return slices.Concat(s, other)
}

// covers reports whether the ranges of s, between them, hold all of want.
func (s portSet) covers(want portRange) bool {
	for {
		i := slices.IndexFunc(s, func(r portRange) bool { return r.contains(want.first) })
		if i < 0 || s[i].last >= want.last {
			return i >= 0
		}
		want.first = s[i].last + 1
	}
}

func (s portSet) String() string {
	switch {
	case len(s) == 0:
		return "none"
	case s.covers(allPorts):
		return "all"
	}
	parts := make([]string, len(s))
	for i, r := range s {
		parts[i] = r.String()
	}
	return strings.Join(parts, ",")
}
