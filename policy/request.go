package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Protocol is the kind of traffic that a [Request] is about.
type Protocol uint8

// The protocols.
const (
	TCP Protocol = iota
	UDP
	DNS // looking a name up, which involves no address or port
)

// String returns "tcp", "udp" or "dns".
func (p Protocol) String() string {
	switch p {
	case UDP:
		return "udp"
	case DNS:
		return "dns"
	default:
		return "tcp"
	}
}

// Request is something that a sandbox tries to do.
type Request struct {
	Protocol Protocol
	// Name is the destination's name, if it has one. The caller vouches that
	// it leads to Addr.
	Name Name
	// Addr is the address to be dialled. Without one, Name is judged as if it
	// led to a public address.
	Addr netip.Addr
	Port uint16
	// Method and Path are set for one HTTP request. Path is as it is sent, and
	// has no query.
	Method, Path string
	// Node lists the machine's own addresses, which count as private.
	Node []netip.Addr
	// AllowedOnce is set by [Question.AllowOnce]. It is what a person has let through, and leads
	// on to earlier answers. In ask mode, each stands in for a rule that allows just that.
	AllowedOnce *Request
	// Operation is set, once the body of an HTTP request has been read, to judge one thing that it asks for.
	Operation Operation
}

// ParseRequest reads a destination as a person would write it: a URL, or a name
// or address with an optional port, which defaults to 443. After a method and a
// space, or with a path beyond "/", it is an HTTP request; the default is GET.
func ParseRequest(target string) (Request, error) {
	target = trim(target)
	method, rest, hasMethod := strings.Cut(target, " ")
	if !hasMethod {
		method, rest = "", target
	}
	if i := strings.IndexAny(rest, "?#"); i >= 0 {
		rest = rest[:i]
	}
	e, err := parseEndpoint(trim(rest), hasMethod)
	switch {
	case err != nil:
	case hasMethod && (!httpguts.ValidHeaderFieldName(method) || strings.ContainsAny(method, ".|")):
		err = fmt.Errorf("%s is not an HTTP method", quote(method))
	case e.host.kind != hostExact && !e.host.prefix.IsSingleIP() || e.ports.first != e.ports.last:
		err = errors.New("name one host and one port, not a pattern")
	case e.udp && (e.ports.isZero() || hasMethod || len(e.path) > 1):
		err = errors.New("UDP needs a port, and has no method or path")
	}
	if err != nil {
		return Request{}, fmt.Errorf("target %s: %w", quote(target), err)
	}
	r := Request{Name: e.host.name, Addr: e.host.prefix.Addr(), Port: cmp.Or(e.ports.first, portHTTPS)}
	if e.udp {
		r.Protocol = UDP
	}
	if hasMethod || len(e.path) > 1 {
		r.Method, r.Path = strings.ToUpper(cmp.Or(method, "GET")), cmp.Or(e.path, "/")
	}
	return r, nil
}

// Host returns the destination's name, or else its address.
func (r Request) Host() string {
	if r.Name.IsValid() || !r.Addr.IsValid() {
		return r.Name.s
	}
	return r.Addr.String()
}

// String returns the request in the form that [ParseRequest] reads, in
// printable ASCII.
func (r Request) String() string {
	switch {
	case r.Protocol == DNS:
		return r.Name.s
	case r.Protocol == UDP:
		return fmt.Sprintf("udp://%s:%d", r.pattern(), r.Port)
	case r.Method != "" && r.Operation.Kind != "":
		return fmt.Sprintf("%s %s:%d%s (%s)", escape(r.Method, ""), r.pattern(), r.Port, escape(r.Path, ""), r.Operation)
	case r.Method != "":
		return fmt.Sprintf("%s %s:%d%s", escape(r.Method, ""), r.pattern(), r.Port, escape(r.Path, ""))
	default:
		return fmt.Sprintf("%s:%d", r.pattern(), r.Port)
	}
}

// pattern returns the narrowest pattern that covers the destination.
func (r Request) pattern() hostPattern {
	if r.Name.IsValid() || !r.Addr.IsValid() {
		return hostPattern{name: r.Name}
	}
	addr := canonical(r.Addr)
	return hostPattern{kind: hostRange, prefix: netip.PrefixFrom(addr, addr.BitLen())}
}
