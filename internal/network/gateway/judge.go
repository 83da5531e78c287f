package gateway

import (
	"context"
	"net/netip"
	"slices"

	"github.com/miekg/dns"

	"github.com/agentbox/agentbox/policy"
)

// decide asks the policy about r. With "corp.example" in the search list,
// "db.corp.example" is also "db": a rule for either spelling allows it, and a
// rule against either denies it.
func (g *Gateway) decide(r policy.Request) ruling {
	p := g.policy.Load()
	var (
		best    policy.Decision
		inspect bool
	)
	for i, name := range g.network.Load().resolv.Spellings(r.Name) {
		spelled := r
		spelled.Name = name
		d := p.Decide(spelled)
		switch {
		case !d.Permits() && (d.Rule != "" || d.Final):
			return ruling{r, d}
		case i > 0 && d.Permits() && isPinned(p, d):
			continue // the search list is the container's
		case best.Verdict != policy.Allow && (d.Permits() || !best.Permits()):
			best = d
		}
		inspect = inspect || d.Inspect
	}
	best.Inspect = inspect && best.Permits()
	return ruling{r, best}
}

// isPinned reports whether a permitted name counts only as the host resolves it.
func isPinned(p *policy.Policy, d policy.Decision) bool { return p.PinsPublicNames() && !d.Private }

// newRequest returns a request for an address that has no name yet.
func (g *Gateway) newRequest(proto policy.Protocol, to netip.AddrPort) policy.Request {
	addr := to.Addr().Unmap()
	own := slices.Concat(g.node.list(g.host, addr), g.network.Load().addrs)
	return policy.Request{Protocol: proto, Addr: addr, Port: to.Port(), Node: own}
}

// judgeAddress rules, without blocking, on a destination for which the guest
// claims no name. It is judged by the names that led to it, of which one allowed
// is enough, and only failing those as a bare address.
func (g *Gateway) judgeAddress(r policy.Request) ruling {
	if name, ok := g.standsFor(r.Addr); ok {
		return g.judgeStandIn(r, name)
	}
	fresh, _ := g.answers.Names(r.Addr)
	var rulings []ruling
	for _, name := range append(fresh, g.network.Load().hosts.Names[r.Addr]...) {
		named := r
		named.Name = name
		if result := g.decide(named); !result.Permits() || g.leadsThere(result) {
			rulings = append(rulings, result)
		}
	}
	// Where names share an address, one that needs the connection read comes
	// first: the guest will then say which it means.
	for _, prefer := range []func(ruling) bool{g.mustRead, ruling.Permits, func(ruling) bool { return true }} {
		if i := slices.IndexFunc(rulings, prefer); i >= 0 {
			return rulings[i]
		}
	}
	return g.decide(r)
}

// mustRead reports whether a connection is permitted, and has HTTP rules or
// secrets to be applied to it.
func (g *Gateway) mustRead(r ruling) bool {
	return g.policy.Load().MustRead(r.request, r.Decision)
}

// judgeClaim rules on a destination that the guest calls host, in a Host header
// or a TLS server name. That name must be allowed and must lead to the address.
// With no name, only a rule for the address will do.
func (g *Gateway) judgeClaim(ctx context.Context, r policy.Request, host string) ruling {
	var ok bool
	r.Name, ok = claimedName(host)
	if !ok {
		return invalidName(r, host)
	}
	if name, ok := g.standsFor(r.Addr); ok {
		return g.locate(ctx, r, name)
	}
	result := g.decide(r)
	if !result.Permits() || !r.Name.IsValid() || g.leadsThere(result) {
		return result
	}
	// The guest may have had the address from elsewhere, and it may be right.
	if lookup := g.confirm(ctx, r); !lookup.Permits() {
		return ruling{r, lookup.Decision}
	}
	if g.leadsThere(result) {
		return result
	}
	return refusal(r, "%s does not resolve to %s", r.Name, r.Addr)
}

// claimedName parses a Host header or server name. An address is no name.
func claimedName(host string) (name policy.Name, ok bool) {
	if _, err := netip.ParseAddr(host); err == nil || host == "" {
		return policy.Name{}, true
	}
	name, err := policy.ParseName(host)
	return name, err == nil
}

// leadsThere reports whether the name of a permitted request is known to lead to
// its address.
func (g *Gateway) leadsThere(r ruling) bool {
	if isPinned(g.policy.Load(), r.Decision) {
		answered, _ := g.hostAnswers.Names(r.request.Addr)
		return slices.Contains(answered, r.request.Name)
	}
	answered, _ := g.answers.Names(r.request.Addr)
	n := g.network.Load()
	return slices.ContainsFunc(append(answered, n.hosts.Names[r.request.Addr]...), func(known policy.Name) bool {
		return slices.Contains(n.resolv.Spellings(known), r.request.Name)
	})
}

// renew looks the latest name of addr up again if all its names have expired,
// since some servers resolve a name once and for all.
func (g *Gateway) renew(ctx context.Context, addr netip.Addr) {
	if fresh, expired := g.answers.Names(addr); len(fresh) == 0 && len(expired) > 0 {
		g.confirm(ctx, policy.Request{Name: expired[0], Addr: addr})
	}
}

// confirm looks the name of r up, if that is allowed, to learn whether it leads to its address.
func (g *Gateway) confirm(ctx context.Context, r policy.Request) ruling {
	result := g.decide(policy.Request{Protocol: policy.DNS, Name: r.Name, AllowedOnce: r.AllowedOnce})
	if result.Permits() {
		qtype := dns.TypeA
		if r.Addr.Is6() {
			qtype = dns.TypeAAAA
		}
		_, err := g.resolve(ctx, result, qtype)
		g.observe(KindDNS, result, err)
	}
	return result
}
