package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
)

var schemePorts = map[string]uint16{"http": portHTTP, "ws": portHTTP, "https": portHTTPS, "wss": portHTTPS}

// endpoint is a rule or a target, split into its parts.
type endpoint struct {
	udp   bool
	host  hostPattern
	ports portRange // as written, or else the scheme's
	path  string
}

// parseEndpoint reads [scheme://]host[:ports][/path].
func parseEndpoint(s string) (endpoint, error) {
	var e endpoint
	if scheme, rest, ok := strings.Cut(s, "://"); ok && !strings.Contains(scheme, "/") {
		scheme, s = strings.ToLower(scheme), rest
		port := schemePorts[scheme]
		if port == 0 && scheme != "udp" && scheme != "tcp" {
			return e, fmt.Errorf(`the scheme %s is not supported; write "host:port" for any TCP service`, quote(scheme))
		}
		e.udp, e.ports = scheme == "udp", portRange{port, port}
	}
	authority, path := cutPath(s, !e.ports.isZero())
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
// is a prefix length and belongs to the authority, except in a URL.
func cutPath(s string, isURL bool) (authority, path string) {
	host, rest, found := strings.Cut(s, "/")
	if !found {
		return s, ""
	}
	if _, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil && !isURL {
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
