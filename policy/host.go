package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
)

type hostKind uint8

const (
	hostExact    hostKind = iota // example.com
	hostOneLabel                 // *.example.com
	hostAnyDepth                 // **.example.com
	hostRange                    // 203.0.113.0/24, or one address
	hostAny                      // **
)

// hostPattern is the part of a rule that says which hosts it covers.
type hostPattern struct {
	kind   hostKind
	name   Name         // without the wildcard
	prefix netip.Prefix // for hostRange
}

func parseHostPattern(s string) (hostPattern, error) {
	if s == "**" {
		return hostPattern{kind: hostAny}, nil
	}
	if _, err := netip.ParseAddr(s); err == nil || strings.ContainsAny(s, ":/") {
		prefix, err := parseRange(s)
		return hostPattern{kind: hostRange, prefix: prefix}, err
	}
	kind := hostExact
	if rest, ok := strings.CutPrefix(s, "**."); ok {
		kind, s = hostAnyDepth, rest
	} else if rest, ok := strings.CutPrefix(s, "*."); ok {
		kind, s = hostOneLabel, rest
	}
	switch {
	case s == "*":
		return hostPattern{}, errors.New(`write "**" for any public host`)
	case strings.Contains(s, "*"):
		return hostPattern{}, errors.New(`a wildcard must be the whole first label, as in "*.example.com" or "**.example.com"`)
	case kind == hostExact && len(s) > 1 && s[0] == '.' && s[1] != '.':
		return hostPattern{}, fmt.Errorf("write %s for the names under a domain", quote("**"+s))
	}
	name, err := ParseName(s)
	return hostPattern{kind: kind, name: name}, err
}

// parseRange reads an address with an optional prefix length.
func parseRange(s string) (netip.Prefix, error) {
	text, _, hasLength := strings.Cut(s, "/")
	addr, err := netip.ParseAddr(text)
	if err != nil || addr.Zone() != "" {
		return netip.Prefix{}, fmt.Errorf(`%s is not an address; write one like "203.0.113.7:443" or "[2001:db8::1]:443"`, quote(text))
	}
	prefix := netip.PrefixFrom(addr, addr.BitLen())
	if hasLength {
		if prefix, err = netip.ParsePrefix(s); err != nil {
			return netip.Prefix{}, fmt.Errorf("the prefix length must be from 0 to %d", addr.BitLen())
		}
	}
	if prefix != prefix.Masked() {
		return netip.Prefix{}, fmt.Errorf("the address has bits beyond its prefix length; write %q for the range or %q for the one address", prefix.Masked(), addr)
	}
	if v4 := canonical(addr); v4 != addr && prefix.Bits() >= 96 {
		prefix = netip.PrefixFrom(v4, prefix.Bits()-96)
	}
	return prefix, nil
}

func (h hostPattern) String() string {
	switch h.kind {
	case hostAny:
		return "**"
	case hostOneLabel:
		return "*." + h.name.s
	case hostAnyDepth:
		return "**." + h.name.s
	case hostRange:
		s := h.prefix.String()
		if h.prefix.IsSingleIP() {
			s = h.prefix.Addr().String()
		}
		if h.prefix.Addr().Is6() {
			s = "[" + s + "]"
		}
		return s
	default:
		if looksLikeMethods(h.name.s) {
			return h.name.s + "." // a host called "post"
		}
		return h.name.s
	}
}

// covers reports whether h matches every host that other does.
func (h hostPattern) covers(other hostPattern) bool {
	switch {
	case h == other || h.kind == hostAny:
		return true
	case h.kind == hostRange:
		return other.kind == hostRange && h.prefix.Bits() <= other.prefix.Bits() && h.prefix.Contains(other.prefix.Addr())
	case h.kind == hostOneLabel:
		_, parent, _ := strings.Cut(other.name.s, ".")
		return other.kind == hostExact && parent == h.name.s
	case h.kind == hostAnyDepth:
		return strings.HasSuffix(other.name.s, "."+h.name.s) || other.kind == hostOneLabel && other.name == h.name
	}
	return false
}

func (h hostPattern) overlaps(other hostPattern) bool { return h.covers(other) || other.covers(h) }
