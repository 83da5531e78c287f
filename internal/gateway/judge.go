package gateway

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/miekg/dns"

	"github.com/agentbox/agentbox/policy"
)

// decide asks the policy about r. With "corp.example" in the search list,
// "db.corp.example" is also "db": a rule for either spelling allows it, and a
// rule against either denies it.
func (g *Gateway) decide(r policy.Request) ruling {
	var result ruling
	for _, name := range g.network.Load().resolv.Spellings(r.Name) {
		spelled := r
		spelled.Name = name
		d := g.cfg.Policy.Decide(spelled)
		if isExplicitDenial(d) {
			return ruling{r, d}
		}
		if !result.Permits() {
			result = ruling{r, d}
		}
	}
	return result
}

func isExplicitDenial(d policy.Decision) bool { return !d.Permits() && d.Rule != "" }

// newRequest returns a request for an address that has no name yet.
func (g *Gateway) newRequest(proto policy.Protocol, to netip.AddrPort) policy.Request {
	addr := to.Addr().Unmap()
	own := slices.Concat(g.node.list(addr), g.network.Load().addrs)
	return policy.Request{Protocol: proto, Addr: addr, Port: to.Port(), Node: own}
}

// judgeAddress rules on a destination for which the guest claims no name. It is
// judged by the names that led to it, of which one allowed is enough, and only
// failing those as a bare address.
func (g *Gateway) judgeAddress(ctx context.Context, r policy.Request) ruling {
	candidates := g.namesOf(ctx, r.Addr)
	if len(candidates) == 0 {
		return g.decide(r)
	}
	var first ruling
	for i, name := range candidates {
		r.Name = name
		result := g.decide(r)
		if result.Permits() {
			return result
		}
		if i == 0 {
			first = result
		}
	}
	return first
}

// judgeClaim rules on a destination that the guest calls host, in a Host header
// or a TLS server name. That name must be allowed and must lead to the address.
// With no name, only a rule for the address will do.
func (g *Gateway) judgeClaim(ctx context.Context, r policy.Request, host string) ruling {
	r.Name = policy.Name{}
	if _, err := netip.ParseAddr(host); err == nil || host == "" {
		return g.decide(r)
	}
	var err error
	if r.Name, err = policy.ParseName(host); err != nil {
		return ruling{r, invalidName(host)}
	}
	result := g.decide(r)
	if !result.Permits() || g.leadsTo(ctx, r.Name, r.Addr) {
		return result
	}
	// The guest may have had the address from elsewhere, and it may be right.
	if lookup := g.confirm(ctx, r.Name, r.Addr); !lookup.Permits() {
		return ruling{r, lookup.Decision}
	}
	if g.leadsTo(ctx, r.Name, r.Addr) {
		return result
	}
	return ruling{r, policy.Decision{Reason: fmt.Sprintf("%s does not resolve to %s", r.Name, r.Addr)}}
}

func (g *Gateway) leadsTo(ctx context.Context, name policy.Name, addr netip.Addr) bool {
	resolv := g.network.Load().resolv
	return slices.ContainsFunc(g.namesOf(ctx, addr), func(known policy.Name) bool {
		return slices.Contains(resolv.Spellings(known), name)
	})
}

// namesOf returns the names that lead to addr. Some servers resolve a name once
// and for all, so if every answer has expired the latest is checked again.
func (g *Gateway) namesOf(ctx context.Context, addr netip.Addr) []policy.Name {
	fresh, expired := g.answers.Names(addr)
	if len(fresh) == 0 && len(expired) > 0 {
		g.confirm(ctx, expired[0], addr)
		fresh, _ = g.answers.Names(addr)
	}
	return append(fresh, g.network.Load().hosts.Names[addr]...)
}

// confirm looks name up, if that is allowed, to learn whether it leads to addr.
func (g *Gateway) confirm(ctx context.Context, name policy.Name, addr netip.Addr) ruling {
	result := g.decide(policy.Request{Protocol: policy.DNS, Name: name})
	if result.Permits() {
		qtype := dns.TypeA
		if addr.Is6() {
			qtype = dns.TypeAAAA
		}
		_, err := g.resolve(ctx, name, qtype)
		g.observe(KindDNS, result, err)
	}
	return result
}
