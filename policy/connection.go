package policy

import (
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// Handling is what the gateway does with a TCP connection.
type Handling uint8

// The ways to handle a connection.
const (
	Refuse       Handling = iota
	Relay                 // pass its bytes on, unread
	ReadHTTP              // put each of its requests to [Policy.Decide]
	InterceptTLS          // play the TLS server, and then do as for ReadHTTP
)

// MustRead reports whether the connection r, which d judged, is permitted and has HTTP rules or secrets to
// be applied to it.
func (p *Policy) MustRead(r Request, d Decision) bool {
	return d.Permits() && (d.Inspect || len(p.SecretsFor(r)) > 0)
}

// Handle says what becomes of the connection r, which d judged, once its first bytes have shown whether it
// is TLS. It returns d, or else its own grounds for a refusal.
func (p *Policy) Handle(r Request, d Decision, isTLS bool) (Handling, Decision) {
	switch {
	case !isTLS && (r.Port == portHTTP || d.Inspect):
		return ReadHTTP, d // Each request names its own host.
	case !d.Permits():
		return Refuse, d
	case !isTLS || !p.MustRead(r, d):
		return Relay, d
	case !p.interceptsTLS:
		return Refuse, Decision{Reason: "the host's limits allow only some requests to it; list it as an HTTP rule"}
	}
	return InterceptTLS, d
}

// Target is what a client in the sandbox is told to reach.
type Target struct {
	Request
	// TLS says that the client speaks TLS.
	TLS bool
	// URL says that the client fetches "/" if the request has no method.
	URL bool
}

// ParseTarget reads what [ParseRequest] does. Without a web scheme, only port 443 stands for TLS.
func ParseTarget(text string) (Target, error) {
	r, err := ParseRequest(text)
	if err != nil {
		return Target{}, err
	}
	address := trim(text)
	if _, rest, hasMethod := strings.Cut(address, " "); hasMethod {
		address = trim(rest)
	}
	scheme, _, _ := cutScheme(address)
	if port := schemePorts[scheme]; port != 0 {
		return Target{Request: r, TLS: port == portHTTPS, URL: true}, nil
	}
	return Target{Request: r, TLS: r.Port == portHTTPS}, nil
}

// Check follows a client through the gateway: its lookup, its connection and its request. It returns the
// request that it judged, and the decision on it. It supposes no search domains and no hosts file.
func (p *Policy) Check(t Target) (Request, Decision) {
	if t.Protocol == TCP && (t.Name == localhost || !t.Name.IsValid() && isLocalhostAddr(canonical(t.Addr))) {
		return t.Request, p.checkLoopback(t.Request)
	}
	connection := t.Request
	connection.Method, connection.Path, connection.Operation = "", "", Operation{}
	connection, d := p.checkConnection(connection, t.TLS)
	if !d.Permits() || t.Protocol != TCP {
		return t.Request, d
	}

	handling, d := p.Handle(connection, d, t.TLS)
	if t.URL && t.Method == "" && d.Inspect {
		t.Method, t.Path = "GET", "/"
	}
	switch {
	case handling == Refuse:
	case t.Method == methodConnect && handling == Relay:
		d.Reason = "the gateway does not read this connection's requests, and the host is " + d.Reason
	case t.Method != "" && handling != Relay:
		d = p.checkRequest(t.Request)
	case d.Inspect:
		d.Reason = "each HTTP request is judged by its method and path, and the host is " + d.Reason
	}
	return t.Request, d
}

// checkLoopback judges a connection to the guest's own loopback, which the gateway relays or refuses.
func (p *Policy) checkLoopback(r Request) Decision {
	d := p.Decide(Request{Name: localhost, Addr: netip.AddrFrom4([4]byte{127, 0, 0, 1}), Port: r.Port, Node: r.Node})
	if d.Inspect {
		return Decision{Reason: "an HTTP rule covers it, and requests to localhost cannot be checked"}
	}
	return d
}

// checkConnection judges all that comes before the first request. It returns r without its name, if that cannot count.
func (p *Policy) checkConnection(r Request, isTLS bool) (Request, Decision) {
	if r.Port == portDNS {
		return r, Decision{Reason: "the gateway answers port 53 itself, for the names that are allowed, so no other nameserver is reached"}
	}
	d := p.Decide(r)
	if !d.Permits() || !r.Name.IsValid() {
		return r, d
	}
	lookup := p.Decide(Request{Protocol: DNS, Name: r.Name})
	if !lookup.Permits() {
		lookup.Reason = "the name cannot be looked up: " + lookup.Reason
		if lookup.Fix != (Fix{}) {
			lookup.Fix.Rule = narrowestRule(r)
			if d.Private {
				lookup.Fix.Key = keyAllowPrivate
			}
		}
		return r, lookup
	}

	// The sandbox's nameserver answers for a private name, and the limits do not take its word for a public address.
	unconfirmed := p.PinsPublicNames() && lookup.Private && !d.Private
	nameless := r.Protocol == TCP && r.Port == portHTTPS && !isTLS
	if !unconfirmed && !nameless {
		return r, d
	}
	r.Name = Name{}
	if !r.Addr.IsValid() {
		r.Addr = documentation[0].Addr() // It stands for any public address.
	}
	byAddress := p.Decide(r)
	namesHost := r.Protocol == TCP && (r.Port == portHTTP || r.Port == portHTTPS && isTLS || byAddress.Inspect)
	switch {
	case unconfirmed && (namesHost || !byAddress.Permits()):
		return r, Decision{Reason: "this host limits egress, so a name in " + keyAllowPrivate + " reaches only private addresses"}
	case !byAddress.Permits():
		return r, Decision{Reason: "a connection to port 443 without TLS names no host, and no rule allows its address"}
	}
	return r, byAddress
}

// checkRequest judges a request that the gateway reads.
func (p *Policy) checkRequest(r Request) Decision {
	if _, err := url.ParseRequestURI(r.Path); err != nil {
		return Decision{Reason: `the path is not valid in HTTP; write "%" as "%25"`}
	}
	formats, op := p.Bodies(r), r.Operation
	r.Operation = Operation{}
	d := p.Decide(r)
	format := bodyOf[op.Kind]
	if op.Kind == OpTool {
		format = BodyMCP
	}
	switch {
	case !d.Permits():
		return d
	case slices.Contains(formats, format):
		return p.DecideOperations(r, []Operation{op})
	case formats != nil:
		d.Reason = "what its body asks for is judged too, and the request is " + d.Reason
	}
	if p.ExclusiveSecrets(r) != nil {
		d.Reason = "with no credential but the sandbox's own: " + d.Reason
	}
	return d
}
