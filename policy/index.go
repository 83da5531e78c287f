package policy

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"
	"strings"
)

// index finds the rules that cover a destination, at a cost that depends on the
// length of its name and not on the number of rules.
type index struct {
	hosts   map[hostPattern]*hostRules
	lengths []int // the prefix lengths in use, longest first
}

// hostRules holds the rules that share a host pattern.
type hostRules struct {
	first  *rule
	byPort map[uint16]*rule // a rule for each single port
	wide   []*rule          // a rule for each range of ports
	// byPath holds the HTTP rules, by the segments before their first wildcard,
	// of which there are at most depth.
	byPath map[string][]*rule
	depth  int
}

func newIndex(rules []*rule) *index {
	// Sorted, so that the order in which rules were written does not even
	// affect which of them is reported.
	rules = slices.SortedFunc(slices.Values(rules), func(a, b *rule) int { return strings.Compare(a.text, b.text) })
	x := &index{hosts: make(map[hostPattern]*hostRules, len(rules))}
	for _, r := range rules {
		h := x.hosts[r.host]
		if h == nil {
			h = &hostRules{first: r, byPort: map[uint16]*rule{}, byPath: map[string][]*rule{}}
			x.hosts[r.host] = h
		}
		h.add(r)
		if bits := r.host.prefix.Bits(); r.host.kind == hostRange && !slices.Contains(x.lengths, bits) {
			x.lengths = append(x.lengths, bits)
		}
	}
	slices.SortFunc(x.lengths, func(a, b int) int { return b - a })
	return x
}

func (h *hostRules) add(r *rule) {
	for _, ports := range r.ports {
		if ports.first == ports.last {
			h.byPort[ports.first] = cmp.Or(h.byPort[ports.first], r)
		} else if !slices.ContainsFunc(h.wide, func(other *rule) bool { return other.ports[0] == ports }) {
			h.wide = append(h.wide, r)
		}
	}
	if r.isHTTP() {
		for _, pattern := range r.paths {
			literal := pattern.literalPrefix()
			h.byPath[pathKey(literal)] = append(h.byPath[pathKey(literal)], r)
			h.depth = max(h.depth, len(literal))
		}
	}
}

// covering yields the rules for name or addr, the narrowest pattern first.
// Either may be the zero value.
func (x *index) covering(name Name, addr netip.Addr) iter.Seq[*hostRules] {
	return func(yield func(*hostRules) bool) {
		try := func(p hostPattern) bool {
			h := x.hosts[p]
			return h == nil || yield(h)
		}
		if len(x.hosts) == 0 || !try(hostPattern{kind: hostExact, name: name}) {
			return
		}
		_, parent, _ := strings.Cut(name.s, ".")
		if !try(hostPattern{kind: hostOneLabel, name: Name{parent}}) {
			return
		}
		for ; parent != ""; _, parent, _ = strings.Cut(parent, ".") {
			if !try(hostPattern{kind: hostAnyDepth, name: Name{parent}}) {
				return
			}
		}
		for _, bits := range x.lengths {
			if prefix, err := addr.Prefix(bits); err == nil && !try(hostPattern{kind: hostRange, prefix: prefix}) {
				return
			}
		}
		try(hostPattern{kind: hostAny})
	}
}

// match returns a rule that covers the port of name or addr, or nil.
func (x *index) match(name Name, addr netip.Addr, port uint16) *rule {
	for h := range x.covering(name, addr) {
		if r := h.byPort[port]; r != nil {
			return r
		}
		for _, r := range h.wide {
			if r.ports[0].contains(port) {
				return r
			}
		}
	}
	return nil
}

// matchHTTP returns a rule that covers one reading of an HTTP request, or nil.
// A loose match ignores letter case, as many servers do.
func (x *index) matchHTTP(r Request, path []string, loose bool) *rule {
	for h := range x.covering(r.Name, r.Addr) {
		for depth := min(len(path), h.depth); depth >= 0; depth-- {
			for _, candidate := range h.byPath[pathKey(path[:depth])] {
				if candidate.ports.covers(portRange{r.Port, r.Port}) && candidate.matchesRequest(r, path, loose) {
					return candidate
				}
			}
		}
	}
	return nil
}

func pathKey(segments []string) string { return strings.ToLower(strings.Join(segments, "/")) }

// matchSomePort returns a rule that covers any port of name, or nil.
func (x *index) matchSomePort(name Name) *rule {
	for h := range x.covering(name, netip.Addr{}) {
		return h.first
	}
	return nil
}

// matchEveryPort returns a rule that covers all ports of name or addr, or nil.
func (x *index) matchEveryPort(name Name, addr netip.Addr) *rule {
	for h := range x.covering(name, addr) {
		for _, r := range h.wide {
			if r.ports[0] == allPorts {
				return r
			}
		}
	}
	return nil
}
