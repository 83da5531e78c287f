package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// ActionRequest replaces the rules that a program has asked for through the API. Make its Change with [RequestEgress].
const ActionRequest Action = "request"

// The Rules of such a change are those to allow, and then perhaps denyMark and those to deny, or allElse.
const denyMark, allElse = " and deny ", "all else"

// requested is what the last such change did to a policy.
type requested struct {
	rules map[*rule]bool
	// withheld has the allow lists and the mode that it set aside, if it did.
	withheld *settings
}

// RequestEgress turns E2B's allowOut and denyOut into a change. There an allowed entry outweighs a denied one, an
// address stands for all of its ports, and "*." for any depth. Any other entry is read as a rule.
func RequestEgress(allowOut, denyOut []string) (Change, error) {
	c := Change{Action: ActionRequest}
	if len(allowOut) > maxRequested || len(denyOut) > maxRequested {
		return c, fmt.Errorf("allowOut and denyOut have at most %d entries each", maxRequested)
	}
	var allow, deny []string
	var allowed []netip.Prefix
	everything, only := false, false
	for _, entry := range allowOut {
		switch prefix, isRange := addressRange(entry); {
		case isRange && prefix.Bits() == 0:
			allow, everything = append(allow, "**:*"), true
		case isRange:
			allow, allowed = append(allow, spellRange(prefix)+":*"), append(allowed, prefix)
		default:
			allow = append(allow, widenWildcard(entry))
		}
	}
	for _, entry := range denyOut {
		switch prefix, isRange := addressRange(entry); {
		case everything:
		case isRange && prefix.Bits() == 0:
			only = true
		case isRange:
			for _, part := range subtract(prefix, allowed) {
				deny = append(deny, spellRange(part))
			}
		default:
			deny = append(deny, widenWildcard(entry))
		}
		if len(deny) > maxRules {
			return c, fmt.Errorf("denyOut, less allowOut, makes more than %d ranges", maxRules)
		}
	}
	if c.Rules = strings.Join(allow, ","); strings.Contains(c.Rules+" ", denyMark) {
		return c, fmt.Errorf("allowOut has %q, which is no host", trim(denyMark))
	}
	if only {
		deny = []string{allElse}
	}
	if len(deny) > 0 {
		c.Rules += denyMark + strings.Join(deny, ",")
	}
	return c, nil
}

// IsExclusive reports whether a change is an [ActionRequest] that allows nothing but its own rules. That ends
// setup.allow for good.
func (c Change) IsExclusive() bool {
	_, deny, _ := strings.Cut(c.Rules, denyMark)
	return c.Action == ActionRequest && deny == allElse
}

// Denials returns an [ActionRequest] without the rules that it allows.
func (c Change) Denials() Change {
	_, deny, found := strings.Cut(c.Rules, denyMark)
	if c.Rules = ""; found {
		c.Rules = denyMark + deny
	}
	return c
}

const maxRequested = 1000

func addressRange(text string) (netip.Prefix, bool) {
	if addr, err := netip.ParseAddr(trim(text)); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen()), true
	}
	prefix, err := netip.ParsePrefix(trim(text))
	return prefix.Masked(), err == nil
}

func spellRange(p netip.Prefix) string {
	if p.Addr().Is6() {
		return "[" + p.String() + "]"
	}
	return p.String()
}

func widenWildcard(entry string) string {
	if entry = trim(entry); strings.HasPrefix(entry, "*.") {
		return "*" + entry
	}
	return entry
}

// subtract returns the ranges that make up what is in p and in none of holes.
func subtract(p netip.Prefix, holes []netip.Prefix) []netip.Prefix {
	holes = slices.DeleteFunc(slices.Clone(holes), func(hole netip.Prefix) bool { return !hole.Overlaps(p) })
	if len(holes) == 0 {
		return []netip.Prefix{p}
	}
	if slices.ContainsFunc(holes, func(hole netip.Prefix) bool { return hole.Bits() <= p.Bits() }) {
		return nil
	}
	bytes := p.Addr().AsSlice()
	bytes[p.Bits()/8] |= 0x80 >> (p.Bits() % 8)
	upper, _ := netip.AddrFromSlice(bytes)
	return append(subtract(netip.PrefixFrom(p.Addr(), p.Bits()+1), holes), subtract(netip.PrefixFrom(upper, p.Bits()+1), holes)...)
}

// request undoes the last such change, and makes this one.
func (p *Policy) request(c Change) (*Policy, error) {
	allowed, denied, _ := strings.Cut(c.Rules, denyMark)
	if c.IsExclusive() {
		denied = ""
	}
	allow, err := publicList.parse(source{cfg: p.cfg, name: "allowOut"}, allowed)
	if err == nil {
		err = p.checkRules(allow, nil)
	}
	if err != nil {
		return nil, fmt.Errorf("allowOut: %w", err)
	}
	deny, err := denyList.parse(source{cfg: p.cfg, name: "denyOut"}, denied)
	if err != nil {
		return nil, fmt.Errorf("denyOut: %w", err)
	}

	next := *p
	s, last := &next.set, p.requested
	s.allow = without(s.allow, func(r *rule) bool { return last.rules[r] })
	s.deny = without(s.deny, func(r *rule) bool { return last.rules[r] })
	if w := last.withheld; w != nil {
		s.allow, s.allowPrivate, s.mode = slices.Concat(w.allow, s.allow), slices.Concat(w.allowPrivate, s.allowPrivate), w.mode
	}
	next.requested = requested{rules: map[*rule]bool{}}
	if c.IsExclusive() {
		next.requested.withheld = &settings{allow: s.allow, allowPrivate: s.allowPrivate, mode: s.mode}
		s.allow, s.allowPrivate, s.setupAllow, s.mode = nil, nil, nil, modeEnforce
	}
	for _, r := range slices.Concat(allow, deny) {
		next.requested.rules[r] = true
	}
	s.allow, s.deny = slices.Concat(s.allow, allow), slices.Concat(s.deny, deny)
	return next.changed(true)
}
