package policy

import (
	"net/netip"
	"slices"
)

// scope says how well guarded an address is. A greater scope is stricter.
type scope int

const (
	scopePublic  scope = iota
	scopePrivate       // needs egress.allow-private
	scopeHost          // loopback, link-local and cloud metadata
	scopeNone          // not the address of one machine
)

// ranges lists all that is not public. The first match counts.
var ranges = []struct {
	prefix netip.Prefix
	scope  scope
}{
	{netip.MustParsePrefix("0.0.0.0/8"), scopeNone}, // Linux connects 0.0.0.0 to loopback
	{netip.MustParsePrefix("224.0.0.0/4"), scopeNone},
	{netip.MustParsePrefix("255.255.255.255/32"), scopeNone},
	{netip.MustParsePrefix("127.0.0.0/8"), scopeHost},
	{netip.MustParsePrefix("169.254.0.0/16"), scopeHost},
	{netip.MustParsePrefix("100.100.100.200/32"), scopeHost}, // Alibaba Cloud's metadata
	{netip.MustParsePrefix("168.63.129.16/32"), scopeHost},   // Azure's platform address
	{netip.MustParsePrefix("192.0.0.0/24"), scopeHost},       // the gateway's own, and Oracle Cloud's metadata
	{netip.MustParsePrefix("10.0.0.0/8"), scopePrivate},
	{netip.MustParsePrefix("172.16.0.0/12"), scopePrivate},
	{netip.MustParsePrefix("192.168.0.0/16"), scopePrivate},
	{netip.MustParsePrefix("100.64.0.0/10"), scopePrivate},
	{netip.MustParsePrefix("240.0.0.0/4"), scopePrivate}, // reserved, and used for pods by some clouds

	{netip.MustParsePrefix("::1/128"), scopeHost},
	{netip.MustParsePrefix("::/64"), scopeNone},
	{netip.MustParsePrefix("ff00::/8"), scopeNone},
	{netip.MustParsePrefix("fe80::/10"), scopeHost},
	{netip.MustParsePrefix("fd00:ec2::/32"), scopeHost},    // Amazon EC2's metadata and pod identity
	{netip.MustParsePrefix("fd20:ce::254/128"), scopeHost}, // Google Cloud's metadata
	{netip.MustParsePrefix("fc00::/7"), scopePrivate},
	{netip.MustParsePrefix("fec0::/10"), scopePrivate},
	{netip.MustParsePrefix("2001::/32"), scopePrivate}, // Teredo, which tunnels to any IPv4 address
	{localNAT64, scopePrivate},
}

var (
	nat64      = netip.MustParsePrefix("64:ff9b::/96")
	localNAT64 = netip.MustParsePrefix("64:ff9b:1::/48")
	sixToFour  = netip.MustParsePrefix("2002::/16")

	documentation = []netip.Prefix{
		netip.MustParsePrefix("192.0.2.0/24"),
		netip.MustParsePrefix("198.51.100.0/24"),
		netip.MustParsePrefix("203.0.113.0/24"),
		netip.MustParsePrefix("2001:db8::/32"),
	}
)

// canonical returns the IPv4 address of which a is merely another spelling, or
// else a. It drops the zone, with which no prefix would contain a.
func canonical(a netip.Addr) netip.Addr {
	a = a.WithZone("").Unmap()
	if nat64.Contains(a) {
		return netip.AddrFrom4([4]byte(a.AsSlice()[12:]))
	}
	return a
}

// tunnelled returns the IPv4 address to which packets for a may be relayed, or
// else the zero address. It can count against a, but never for it.
func tunnelled(a netip.Addr) netip.Addr {
	switch {
	case sixToFour.Contains(a):
		return netip.AddrFrom4([4]byte(a.AsSlice()[2:]))
	case localNAT64.Contains(a):
		return netip.AddrFrom4([4]byte(a.AsSlice()[12:]))
	}
	return netip.Addr{}
}

// scopeOf classifies a canonical address on a machine whose own are node. The
// zero address is public.
func scopeOf(a netip.Addr, node []netip.Addr) scope {
	if !a.IsValid() {
		return scopePublic
	}
	s := scopeOfRange(netip.PrefixFrom(a, a.BitLen()))
	// No real node has a documentation address, while a test's mock servers do.
	if slices.Contains(node, a) && !slices.ContainsFunc(documentation, func(p netip.Prefix) bool { return p.Contains(a) }) {
		s = max(s, scopePrivate)
	}
	return max(s, scopeOf(tunnelled(a), node))
}

// scopeOfRange returns the scope of the listed range that holds all of p.
func scopeOfRange(p netip.Prefix) scope {
	for _, r := range ranges {
		if r.prefix.Bits() <= p.Bits() && r.prefix.Contains(p.Addr()) {
			return r.scope
		}
	}
	return scopePublic
}

func isLocalhostAddr(a netip.Addr) bool {
	return a == netip.AddrFrom4([4]byte{127, 0, 0, 1}) || a == netip.IPv6Loopback()
}
