package policy

import (
	"cmp"
	"slices"
)

// ruleSet is a list of rules, indexed by what they apply to.
type ruleSet struct{ tcp, udp, http *index }

func newRuleSet(rules []*rule) ruleSet {
	var tcp, udp, http []*rule
	for _, r := range rules {
		switch {
		case r.isHTTP():
			http = append(http, r)
		case r.udp:
			udp = append(udp, r)
		default:
			tcp = append(tcp, r)
		}
	}
	return ruleSet{newIndex(tcp), newIndex(udp), newIndex(http)}
}

// plain returns a rule that covers all traffic to the destination of r, or nil.
func (s ruleSet) plain(r Request) *rule {
	if r.Protocol == UDP {
		return s.udp.match(r.Name, r.Addr, r.Port)
	}
	return s.tcp.match(r.Name, r.Addr, r.Port)
}

// someHTTP returns one of the HTTP rules for the destination of r, or nil.
func (s ruleSet) someHTTP(r Request) *rule {
	if r.Protocol != TCP {
		return nil
	}
	return s.http.match(r.Name, r.Addr, r.Port)
}

// someFor returns a rule that covers any traffic to name, or nil.
func (s ruleSet) someFor(name Name) *rule {
	return cmp.Or(s.tcp.matchSomePort(name), s.http.matchSomePort(name), s.udp.matchSomePort(name))
}

// allowing returns a rule of the sets that allows r, or nil. For a connection, an
// HTTP rule means that some of its requests may be allowed. For a request, every
// reading of the path must be, though not by the same rule.
func allowing(r Request, sets ...ruleSet) *rule {
	first := func(find func(ruleSet) *rule) *rule {
		for _, s := range sets {
			if found := find(s); found != nil {
				return found
			}
		}
		return nil
	}
	if found := first(func(s ruleSet) *rule { return s.plain(r) }); found != nil {
		return found
	}
	found := first(func(s ruleSet) *rule { return s.someHTTP(r) })
	if found == nil || r.Method == "" {
		return found
	}
	return allowingRequest(r, sets...)
}

// allowingRequest is like allowing, for a request and by the HTTP rules alone.
func allowingRequest(r Request, sets ...ruleSet) (found *rule) {
	for _, path := range slices.Backward(readings(r.Path)) {
		found = nil
		for _, s := range sets {
			if found == nil {
				found = s.http.matchHTTP(r, path, false)
			}
		}
		if found == nil {
			break
		}
	}
	return found
}

// denying returns a rule of s that denies r, or nil. One reading of the path is
// enough, and a path that cannot be read matches any HTTP rule.
func (s ruleSet) denying(r Request) *rule {
	if found := s.plain(r); found != nil {
		return found
	}
	if r.Protocol == UDP {
		// A rule against every port denies the host outright.
		if found := s.tcp.matchEveryPort(r.Name, r.Addr); found != nil {
			return found
		}
	}
	found := s.someHTTP(r)
	if found == nil || r.Method == "" {
		return nil
	}
	for _, path := range readings(r.Path) {
		found = s.http.matchHTTP(r, path, true)
		if found != nil {
			break
		}
	}
	return found
}
