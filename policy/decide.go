package policy

import (
	"cmp"
	"net/netip"
	"strconv"
	"strings"
)

const (
	reasonUnlisted     = "no rule allows it"
	reasonUnlistedHTTP = "the host is allowed only for other methods or paths"
	reasonPrivate      = "the address is private"
	reasonHostOnly     = "loopback, link-local and cloud metadata addresses need a profile in the host's configuration"
	reasonNotUnicast   = "unspecified, multicast and broadcast addresses are never reachable"
	reasonLimits       = "it is beyond the host's limits"
	reasonIncomplete   = "the request names no destination"
	reasonConnect      = "CONNECT would open a tunnel that cannot be checked"
)

// Decide judges a request. Deny rules always win, and whatever no rule allows
// is denied.
func (p *Policy) Decide(r Request) Decision {
	switch {
	case r.Protocol == DNS && r.Name.IsValid():
		return p.decideLookup(r)
	case r.Protocol == DNS || r.Port == 0 || !r.Name.IsValid() && !r.Addr.IsValid():
		return Decision{Reason: reasonIncomplete}
	case r.Method == methodConnect:
		return Decision{Reason: reasonConnect}
	}
	r.Addr = canonical(r.Addr)
	if denied := p.denying(r); denied != nil {
		return Decision{Rule: denied.text, Reason: denied.reason}
	}
	scope := scopeOf(r.Addr, r.Node)
	if r.Name.isLocalhost() {
		scope = max(scope, scopeHost)
	}
	if scope == scopeNone {
		return Decision{Reason: reasonNotUnicast}
	}

	d := p.decideAllowed(r, scope)
	// New checks the rules against the limits. Where a name leads, and what
	// audit mode lets through, can be checked only now.
	bound, within := p.cfg.limits.allowing(r, scope)
	if !within {
		return Decision{Reason: reasonLimits}
	}
	if bound != nil && bound.isHTTP() && d.Reason == reasonUnlisted {
		d.Ask = false // The question would be about the whole host.
	}
	if d.Permits() && r.Method == "" {
		d.Inspect = d.Inspect || p.deny.someHTTP(r) != nil || bound != nil && bound.isHTTP()
	}
	return p.askAboutRequest(r, scope, p.restrict(r, scope, d))
}

func (p *Policy) denying(r Request) *rule {
	denied := p.deny.denying(r)
	r.Addr = tunnelled(r.Addr)
	if denied == nil && r.Addr.IsValid() {
		return p.deny.denying(r)
	}
	return denied
}

// decideAllowed judges a request by the allow lists alone.
func (p *Policy) decideAllowed(r Request, scope scope) Decision {
	if scope == scopeHost {
		return p.decideHostOnly(r)
	}
	sets, d := []ruleSet{p.public, p.private}, Decision{Reason: reasonUnlisted, Fix: Fix{Key: keyAllow}}
	switch {
	case scope == scopePrivate:
		sets, d = sets[1:], Decision{Reason: reasonPrivate, Fix: Fix{Key: keyAllowPrivate}}
	case p.PinsPublicNames():
		sets = sets[:1] // the others are resolved by a nameserver that the host did not choose
	}
	if found := allowing(r, sets...); found != nil {
		private := scope == scopePrivate || allowing(r, p.public) == nil
		return Decision{Verdict: Allow, Rule: found.text, Reason: found.reason, Inspect: found.isHTTP() && r.Method == "", Private: private}
	}

	d.Fix.Rule = narrowestRule(r)
	if connection := (Request{Name: r.Name, Addr: r.Addr, Port: r.Port}); r.Method != "" && allowing(connection, sets...) != nil {
		d.Reason, d.Fix.Rule = reasonUnlistedHTTP, narrowestHTTPRule(r)
		if r.Operation.Kind == OpMutation {
			d.Reason = "no rule allows the " + r.Operation.String()
		}
		if d.Fix.Rule == "" {
			d.Reason, d.Fix = d.Reason+", and no narrower rule than the host can cover this request", Fix{d.Fix.Key, narrowestRule(r)}
		}
	}
	if p.set.mode == modeAudit && scope == scopePublic {
		d.Verdict = WouldDeny
	}
	if scope == scopePublic && d.Reason == reasonUnlisted {
		return p.askAboutHost(r, d)
	}
	return d
}

// decideHostOnly judges a request for loopback, a link-local or a metadata
// address. Only a rule that names it counts, never a wildcard or a wider range.
func (p *Policy) decideHostOnly(r Request) Decision {
	named := r.Name == localhost && (!r.Addr.IsValid() || isLocalhostAddr(r.Addr))
	target := r
	target.Name = Name{}
	if named || !r.Name.IsValid() && isLocalhostAddr(r.Addr) {
		target.Name, target.Addr = localhost, netip.Addr{}
	}
	if found := allowing(target, p.hostOnly); found != nil && (named || found.trusted) {
		return Decision{Verdict: Allow, Rule: found.text, Reason: found.reason, Inspect: found.isHTTP() && r.Method == "", Private: true}
	}
	if named && !p.hostNetwork && r.Protocol == TCP {
		return Decision{Reason: reasonUnlisted, Fix: Fix{keyAllowPrivate, "localhost:" + strconv.Itoa(int(r.Port))}}
	}
	return Decision{Reason: reasonHostOnly}
}

// decideLookup lets a name be looked up if some traffic to it may be allowed.
func (p *Policy) decideLookup(r Request) Decision {
	name := r.Name
	if name.isLocalhost() {
		return Decision{Reason: "localhost is not a name for DNS"}
	}
	if denied := p.deny.tcp.matchEveryPort(name, netip.Addr{}); denied != nil {
		return Decision{Rule: denied.text, Reason: denied.reason}
	}
	public := p.public.someFor(name)
	if found := cmp.Or(public, p.private.someFor(name)); found != nil {
		return Decision{Verdict: Allow, Rule: found.text, Reason: found.reason, Private: public == nil}
	}
	if limit := p.cfg.limits.egress; limit != nil && limit.someFor(name) == nil {
		return Decision{Reason: reasonLimits}
	}
	d := Decision{Reason: reasonUnlisted, Fix: Fix{keyAllow, hostPattern{name: name}.String()}}
	if p.set.mode == modeAudit {
		d.Verdict = WouldDeny
	}
	return p.askAboutHost(r, d)
}

// DecideInbound judges whether a port of the guest's may be reached from outside.
func (p *Policy) DecideInbound(port uint16) Decision {
	ports := p.ingress()
	if ports.covers(portRange{port, port}) {
		return Decision{Verdict: Allow, Rule: ports.String(), Reason: "listed in " + keyIngress}
	}
	if limit := p.cfg.limits.ingress; limit != nil && !limit.covers(portRange{port, port}) {
		return Decision{Reason: reasonLimits}
	}
	return Decision{Reason: "the port is not listed in " + keyIngress, Fix: Fix{keyIngress, strconv.Itoa(int(port))}}
}

func (p *Policy) ingress() portSet {
	switch {
	case p.set.ingress != nil || p.hostNetwork:
		return p.set.ingress
	case p.cfg.limits.ingress != nil:
		return p.cfg.limits.ingress
	}
	return portSet{allPorts}
}

// narrowestRule returns the plain rule that a person would write to allow r.
func narrowestRule(r Request) string {
	if r.Protocol == TCP && (r.Port == portHTTP || r.Port == portHTTPS) {
		return r.pattern().String()
	}
	r.Method = ""
	return r.String()
}

// shellSpecial is what means something in a list, or in a shell.
const shellSpecial = ",;\"'`$&|<>(){}[]!"

// narrowestHTTPRule returns an HTTP rule that allows r, or "" if there is none.
func narrowestHTTPRule(r Request) string {
	host := narrowestRule(r)
	if !r.Name.IsValid() {
		host = r.pattern().String() + ":" + strconv.Itoa(int(r.Port)) // so that no path is read as a prefix length
	}
	// The path is the guest's, and people paste the rule into a list in a shell.
	for _, path := range []string{escape(r.Path[:min(len(r.Path), maxPathLength)], shellSpecial), ""} {
		text := r.Method + " " + host + path + r.Operation.ruleSuffix()
		rules, err := privateList.parse(source{cfg: &Config{}, trusted: true}, text)
		if err == nil && len(rules) == 1 && !strings.Contains(path, "*") && allowing(r, newRuleSet(rules)) != nil {
			return rules[0].text
		}
	}
	return ""
}
