package policy

import "cmp"

const (
	reasonAllowed        = "listed in " + keyAllow
	reasonAllowedPrivate = "listed in " + keyAllowPrivate
	reasonDenied         = "listed in " + keyDeny
	reasonUnlisted       = "no rule allows it"
	reasonPrivate        = "the address is private"
	reasonHostOnly       = "loopback, link-local and cloud metadata addresses cannot be allowed by an annotation"
	reasonNotUnicast     = "unspecified, multicast and broadcast addresses are never reachable"
	reasonUDP            = "UDP is denied, except for DNS"
	reasonIncomplete     = "the request names no destination"
)

// Decide judges a request. Deny rules always win, and whatever no rule allows
// is denied.
func (p *Policy) Decide(r Request) Decision {
	switch {
	case r.Protocol == DNS && r.Name.IsValid():
		return p.decideLookup(r.Name)
	case r.Protocol == DNS || r.Port == 0 || !r.Name.IsValid() && !r.Addr.IsValid():
		return Decision{Reason: reasonIncomplete}
	}

	addr := canonical(r.Addr)
	denied := p.deny.match(r.Name, addr, r.Port)
	if inner := tunnelled(addr); denied == nil && inner.IsValid() {
		denied = p.deny.match(Name{}, inner, r.Port)
	}
	if denied != nil {
		return Decision{Rule: denied.text, Reason: reasonDenied}
	}

	scope := scopeOf(addr, r.Node)
	switch {
	case scope == scopeNone:
		return Decision{Reason: reasonNotUnicast}
	case scope == scopeHost || r.Name.isLocalhost():
		return Decision{Reason: reasonHostOnly}
	case r.Protocol != TCP:
		return Decision{Reason: reasonUDP}
	}

	if scope == scopePublic {
		if rule := p.allow.match(r.Name, addr, r.Port); rule != nil {
			return Decision{Verdict: Allow, Rule: rule.text, Reason: reasonAllowed}
		}
	}
	if rule := p.allowPrivate.match(r.Name, addr, r.Port); rule != nil {
		return Decision{Verdict: Allow, Rule: rule.text, Reason: reasonAllowedPrivate}
	}
	if scope == scopePrivate {
		return Decision{Reason: reasonPrivate, Fix: Fix{keyAllowPrivate, narrowestRule(r)}}
	}
	return Decision{Reason: reasonUnlisted, Fix: Fix{keyAllow, narrowestRule(r)}}
}

// decideLookup lets a name be looked up if some port of it may be allowed.
func (p *Policy) decideLookup(name Name) Decision {
	if name.isLocalhost() {
		return Decision{Reason: reasonHostOnly}
	}
	if rule := p.deny.matchEveryPort(name); rule != nil {
		return Decision{Rule: rule.text, Reason: reasonDenied}
	}
	public := p.allow.matchSomePort(name)
	rule := cmp.Or(public, p.allowPrivate.matchSomePort(name))
	switch {
	case public != nil:
		return Decision{Verdict: Allow, Rule: rule.text, Reason: reasonAllowed}
	case rule != nil:
		return Decision{Verdict: Allow, Rule: rule.text, Reason: reasonAllowedPrivate}
	}
	return Decision{Reason: reasonUnlisted, Fix: Fix{keyAllow, name.s}}
}

// narrowestRule returns the rule that a person would write to allow r.
func narrowestRule(r Request) string {
	if r.Protocol == TCP && (r.Port == portHTTP || r.Port == portHTTPS) {
		return r.pattern().String()
	}
	return r.String()
}
