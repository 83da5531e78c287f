package policy

import (
	"errors"
	"fmt"
	"net/netip"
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
	// Node lists the machine's own addresses, which count as private.
	Node []netip.Addr
}

// ParseRequest reads a destination as a person would write it: a URL, or a name
// or address with an optional port, which defaults to 443.
func ParseRequest(target string) (Request, error) {
	e, err := parseEndpoint(trim(target))
	isOneHost := e.host.kind == hostExact || e.host.prefix.IsSingleIP()
	if err == nil && (!isOneHost || e.ports.first != e.ports.last) {
		err = errors.New("name one host and one port, not a pattern")
	}
	if err != nil {
		return Request{}, fmt.Errorf("target %s: %w", quote(target), err)
	}
	r := Request{Name: e.host.name, Addr: e.host.prefix.Addr(), Port: e.ports.first}
	if r.Port == 0 {
		r.Port = portHTTPS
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

// String returns the destination in the form that [ParseRequest] reads.
func (r Request) String() string {
	switch r.Protocol {
	case DNS:
		return r.Name.s
	case UDP:
		return fmt.Sprintf("udp://%s:%d", r.pattern(), r.Port)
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
