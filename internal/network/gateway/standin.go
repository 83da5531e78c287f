package gateway

import (
	"context"
	"hash/fnv"
	"net/netip"
	"slices"
	"sync"

	"github.com/miekg/dns"

	"github.com/agentbox/agentbox/internal/network/gateway/names"
	"github.com/agentbox/agentbox/internal/network/gateway/recent"
	"github.com/agentbox/agentbox/policy"
)

// A resolver gives up within seconds, and no query may leave before a person has answered. So in ask mode an
// unlisted name gets a stand-in address at once, and it is the connection to that which waits.

const maxStandIns = 4096

// The ranges of stand-ins are those for benchmarks, which are not in use on the internet.
var (
	standInRange  = netip.MustParsePrefix("198.18.0.0/15")
	standInRange6 = netip.MustParsePrefix("2001:2::/48")
)

// standIns are the names that the addresses stand for.
type standIns struct {
	mu    sync.Mutex // makes finding a free address and taking it one step
	names recent.Map[netip.Addr, policy.Name]
}

// standInAddr returns the address for name. It starts from a hash, so that an address which a fork remembers
// does not come to mean another name.
func (g *Gateway) standInAddr(name policy.Name, ipv6 bool) netip.Addr {
	hash := fnv.New32()
	hash.Write([]byte(name.String()))
	g.standIns.mu.Lock()
	defer g.standIns.mu.Unlock()
	for n := hash.Sum32(); ; n++ { // The tables are far smaller than the range.
		bytes := standInRange.Addr().AsSlice()
		if ipv6 {
			bytes = standInRange6.Addr().AsSlice()
		}
		last := bytes[len(bytes)-3:]
		last[0], last[1], last[2] = last[0]|byte(n>>16)&1, byte(n>>8), byte(n)
		addr, _ := netip.AddrFromSlice(bytes)
		if other, taken := g.standIns.names.Get(addr); taken && other != name || g.isRealAddr(addr) {
			continue
		}
		g.standIns.names.Put(addr, name)
		return addr
	}
}

// isRealAddr reports whether addr is in use after all, as the range is behind some proxies.
func (g *Gateway) isRealAddr(addr netip.Addr) bool {
	fresh, expired := g.answers.Names(addr)
	n := g.network.Load()
	return len(fresh)+len(expired)+len(n.hosts.Names[addr]) > 0 || n.owns(addr)
}

// standsFor returns the name for which addr is a stand-in, if it is one.
func (g *Gateway) standsFor(addr netip.Addr) (policy.Name, bool) {
	if !standInRange.Contains(addr) && !standInRange6.Contains(addr) {
		return policy.Name{}, false
	}
	name, ok := g.standIns.names.Get(addr)
	return name, ok && !g.isRealAddr(addr)
}

// answerUnlisted fills in the reply for a name that may be asked about.
func (g *Gateway) answerUnlisted(reply *dns.Msg, unlisted ruling, qtype uint16) {
	n, name := g.network.Load(), unlisted.request.Name
	onlyIPv6 := n.hasIPv6() && !n.hasIPv4()
	switch {
	case len(n.resolv.Spellings(name)) > 1:
		// It ends in a search domain, so it is probably a resolver's guess, and must fail for the next to be tried.
		reply.Rcode, unlisted.Ask = dns.RcodeNameError, false
	case qtype == dns.TypeA || qtype == dns.TypeAAAA || n.withholds(qtype):
		reply.Answer = names.Records(name, qtype, []netip.Addr{g.standInAddr(name, onlyIPv6)})
		unlisted.Reason, unlisted.Fix = "no rule allows it, so it has a stand-in address, and a connection to that will wait", policy.Fix{}
	default:
		unlisted.Ask = false
	}
	g.observe(KindDNS, unlisted, nil)
}

// judgeStandIn rules, without blocking, on traffic to the stand-in for name. It never permits it.
func (g *Gateway) judgeStandIn(r policy.Request, name policy.Name) ruling {
	r.Name, r.Addr = name, netip.Addr{}
	if result := g.decide(r); !result.Permits() {
		return result
	}
	return refusal(r, "the address was only a stand-in, so the name must be looked up again")
}

// locate rules on a connection to the stand-in for name, for which the guest claims r.Name. Only if that
// is allowed is it looked up, and the ruling then has its real address.
func (g *Gateway) locate(ctx context.Context, r policy.Request, name policy.Name) ruling {
	claimed := r.Name
	r.Name, r.Addr = name, netip.Addr{}
	if claimed != name {
		return refusal(r, "the client looked this name up, and then did not name it as the host")
	}
	if result := g.decide(r); !result.Permits() {
		return result
	}
	lookup := g.decide(policy.Request{Protocol: policy.DNS, Name: name, AllowedOnce: r.AllowedOnce})
	if !lookup.Permits() {
		return ruling{r, lookup.Decision}
	}
	ctx, cancel := g.whileConnecting(ctx)
	defer cancel()
	qtypes := []uint16{dns.TypeA, dns.TypeAAAA}
	if !g.network.Load().hasIPv4() {
		slices.Reverse(qtypes)
	}
	denied := refusal(r, "no address was found for %s", name)
	for _, qtype := range qtypes {
		found, err := g.resolve(ctx, lookup, qtype)
		g.observe(KindDNS, lookup, err)
		for _, addr := range addrsIn(found) {
			at := g.newRequest(r.Protocol, netip.AddrPortFrom(addr, r.Port))
			r.Addr, r.Node = at.Addr, at.Node
			switch result := g.decide(r); {
			case !result.Permits():
				denied = result
			case g.leadsThere(result):
				return result
			}
		}
	}
	return denied
}

func addrsIn(reply *dns.Msg) (addrs []netip.Addr) {
	if reply == nil {
		return nil
	}
	for _, record := range reply.Answer {
		var ip []byte
		switch record := record.(type) {
		case *dns.A:
			ip = record.A
		case *dns.AAAA:
			ip = record.AAAA
		}
		if addr, ok := netip.AddrFromSlice(ip); ok {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
