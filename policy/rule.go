package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
)

// rule is one entry of an egress list.
type rule struct {
	text  string // the canonical spelling
	host  hostPattern
	ports []portRange
}

var (
	webPorts    = []portRange{{portHTTP, portHTTP}, {portHTTPS, portHTTPS}}
	schemePorts = map[string]uint16{"http": portHTTP, "https": portHTTPS}
)

// endpoint is a rule or a target, split into its parts.
type endpoint struct {
	host  hostPattern
	ports portRange // as written, or else the scheme's
	path  string
}

// parseEndpoint reads [scheme://]host[:ports][/path].
func parseEndpoint(s string) (endpoint, error) {
	var e endpoint
	if scheme, rest, ok := strings.Cut(s, "://"); ok {
		port, known := schemePorts[strings.ToLower(scheme)]
		if !known {
			return e, fmt.Errorf(`the scheme %s is not supported; write "host:port" for any TCP service`, quote(scheme))
		}
		e.ports, s = portRange{port, port}, rest
	}
	authority, path := cutPath(s)
	if strings.Contains(authority, "@") {
		return e, errors.New(`a host cannot have a user or password; remove all up to the "@"`)
	}
	host, ports, hasPorts := cutPorts(authority)
	var err error
	if e.host, err = parseHostPattern(host); err != nil {
		return e, err
	}
	if hasPorts {
		e.ports, err = parsePortRange(ports)
	}
	e.path = path
	return e, err
}

// cutPath splits s at the slash that starts its path. After an address, "/24"
// is a prefix length and belongs to the authority.
func cutPath(s string) (authority, path string) {
	host, rest, found := strings.Cut(s, "/")
	if !found {
		return s, ""
	}
	if _, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
		length, _, _ := strings.Cut(rest, "/")
		if digits, _, _ := strings.Cut(strings.Replace(length, "]", "", 1), ":"); digits != "" && isNumber(digits) {
			host += "/" + length
		}
	}
	return host, s[len(host):]
}

// cutPorts splits an authority at the colon before its ports, and takes the
// brackets off an IPv6 address or range.
func cutPorts(s string) (host, ports string, found bool) {
	i := strings.LastIndexByte(s, ':')
	if found = i >= 0 && (strings.Count(s, ":") == 1 || strings.ContainsAny(s[:i], "]/")); found {
		s, ports = s[:i], s[i+1:]
	}
	if inner, ok := strings.CutPrefix(s, "["); ok && strings.Contains(inner, ":") && strings.Contains(inner, "]") {
		s = strings.Replace(inner, "]", "", 1)
	}
	return s, ports, found
}

// parseRule reads one entry of a list of the given kind.
func parseRule(s string, list listKind) (*rule, error) {
	if strings.HasPrefix(s, "@") {
		return nil, errors.New("presets are not supported; list the hosts")
	}
	e, err := parseEndpoint(s)
	if err != nil {
		return nil, err
	}
	if e.path != "" && e.path != "/" {
		return nil, fmt.Errorf("paths are not supported; write %q for the whole host", e.host)
	}
	r := &rule{text: e.host.String(), host: e.host}
	switch {
	case !e.ports.isZero():
		r.text += ":" + e.ports.String()
		r.ports = []portRange{e.ports}
	case list == denyList:
		// Whoever denies a host does not mean to leave its port 22 open.
		r.ports = []portRange{allPorts}
	default:
		r.ports = webPorts
	}
	return r, list.admits(r)
}
