package policy

import "strings"

// byHost is a list of rules that is to be compared with another, at less than the product of their lengths.
type byHost map[hostPattern][]*rule

func groupByHost(rules []*rule) byHost {
	all := byHost{}
	for _, r := range rules {
		all[r.host] = append(all[r.host], r)
	}
	return all
}

// covering returns the rules whose hosts cover h, the narrowest first.
func (all byHost) covering(h hostPattern) (found []*rule) {
	candidates := []hostPattern{h}
	if h.kind == hostRange {
		for bits := h.prefix.Bits() - 1; bits >= 0; bits-- {
			wider, _ := h.prefix.Addr().Prefix(bits) // It fails only for more bits than the address has.
			candidates = append(candidates, hostPattern{kind: hostRange, prefix: wider})
		}
	}
	for name := h.name.s; name != ""; _, name, _ = strings.Cut(name, ".") {
		candidates = append(candidates, hostPattern{kind: hostOneLabel, name: Name{name}}, hostPattern{kind: hostAnyDepth, name: Name{name}})
	}
	for i, wider := range append(candidates, hostPattern{kind: hostAny}) {
		if (i == 0 || wider != h) && wider.covers(h) {
			found = append(found, all[wider]...)
		}
	}
	return found
}

// include reports whether the rules together allow all that r does.
func (all byHost) include(r *rule) bool { return r.within(all.covering(r.host)) }
