package policy

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
)

// rule is one entry of an egress list. It is immutable once its list is parsed.
type rule struct {
	text string // the canonical spelling
	endpoint
	ports portSet // with the default filled in
	// methods and paths are nil where the rule does not narrow them, except that
	// an HTTP rule always has paths.
	methods []string
	paths   []pathPattern
	// operation narrows an HTTP rule by what a request's body asks for.
	operation operationPattern

	reason  string // "listed in" and its source
	trusted bool   // the host's configuration has it
	mirror  bool   // it may land on a private address, whichever list has it
	live    bool   // a live change made it
}

var webPorts = portSet{{portHTTP, portHTTP}, {portHTTPS, portHTTPS}}

// parseRule reads one entry of a list, and the methods that came before it.
func parseRule(s string, methods []string, list listKind) (*rule, error) {
	e, err := parseEndpoint(s, methods != nil)
	if err != nil {
		return nil, err
	}
	r := &rule{endpoint: e}
	if r.path, r.operation, err = cutOperation(r.path); err != nil {
		return nil, err
	}
	if r.path == "/" {
		r.path = ""
	}
	if methods == nil && !r.endpoint.ports.isZero() && isProtocolSuffix(r.path) {
		r.path += "/" // or its spelling, which has no scheme, would be read as a protocol
	}
	if r.path != "" {
		if r.paths, err = parsePathPatterns(r.path); err != nil {
			return nil, err
		}
	}
	return r, r.narrow(methods, list)
}

// narrow restricts r to those of its methods that are among the given ones, and
// derives its ports and spelling.
func (r *rule) narrow(methods []string, list listKind) error {
	if r.methods != nil {
		methods = slices.DeleteFunc(slices.Clone(methods), func(m string) bool { return !slices.Contains(r.methods, m) })
		if len(methods) == 0 {
			return errors.New("the methods leave nothing of " + quote(r.text))
		}
	}
	r.methods = methods
	if methods != nil && r.paths == nil {
		r.paths = []pathPattern{anyPath}
	}
	switch {
	case r.udp && r.isHTTP():
		return errors.New("a UDP rule has no methods or path")
	case !r.endpoint.ports.isZero():
		r.ports = portSet{r.endpoint.ports}
	case list == denyList && !r.isHTTP():
		// Whoever denies a host does not mean to leave its port 22 open.
		r.ports = portSet{allPorts}
	case r.udp:
		return errors.New(`a UDP rule needs a port, as in "udp://time.example.com:123"`)
	default:
		r.ports = webPorts
	}
	r.text = r.spell()
	return nil
}

// onPort returns a rule that is like r, for another port.
func (r *rule) onPort(port uint16) *rule {
	other := *r
	other.endpoint.ports = portRange{port, port}
	other.ports = portSet{other.endpoint.ports}
	other.text = other.spell()
	return &other
}

func (r *rule) spell() string {
	s := r.host.String()
	switch {
	case !r.endpoint.ports.isZero():
		s += ":" + r.endpoint.ports.String()
	case r.host.prefix.IsSingleIP() && len(r.path) > 1 && '0' <= r.path[1] && r.path[1] <= '9':
		s = r.host.prefix.String() // or the path would be read as a prefix length
	}
	if r.udp {
		s = "udp://" + s
	}
	if r.methods != nil {
		s = strings.Join(r.methods, "|") + " " + s
	}
	return s + r.path + r.operation.String()
}

func (r *rule) isHTTP() bool { return r.paths != nil }

// isHostOnly reports whether r names what no wider rule ever reaches.
func (r *rule) isHostOnly() bool {
	return r.host.name == localhost || r.host.prefix != netip.Prefix{} && scopeOfRange(r.host.prefix) == scopeHost
}

func (r *rule) matchesHTTP(method string, path []string, loose bool) bool {
	if loose {
		method = strings.ToUpper(method)
	}
	return (r.methods == nil || slices.Contains(r.methods, method)) &&
		slices.ContainsFunc(r.paths, func(p pathPattern) bool { return p.matches(path, loose) })
}

// within reports whether the rules, between them, match all that r does.
func (r *rule) within(rules []*rule) bool {
	methods := r.methods
	if methods == nil {
		methods = []string{"any"} // which only a rule without methods has
	}
	for _, method := range methods {
		var ports portSet
		for _, wider := range rules {
			if wider.udp == r.udp && wider.host.covers(r.host) && wider.operation.covers(r.operation) && wider.coversRequests(method, r.paths) {
				ports = append(ports, wider.ports...)
			}
		}
		if slices.ContainsFunc(r.ports, func(want portRange) bool { return !ports.covers(want) }) {
			return false
		}
	}
	return true
}

func (r *rule) coversRequests(method string, paths []pathPattern) bool {
	if !r.isHTTP() {
		return true
	}
	return paths != nil && (r.methods == nil || slices.Contains(r.methods, method)) &&
		!slices.ContainsFunc(paths, func(path pathPattern) bool {
			return !slices.ContainsFunc(r.paths, func(wider pathPattern) bool { return wider.covers(path) })
		})
}

// overlaps reports whether some connection matches both rules.
func (r *rule) overlaps(other *rule) bool {
	return r.udp == other.udp && r.host.overlaps(other.host) &&
		slices.ContainsFunc(r.ports, func(p portRange) bool { return slices.ContainsFunc(other.ports, p.overlaps) })
}

// mayDeny reports whether r, as a deny rule, may match something that allowed does.
func (r *rule) mayDeny(allowed *rule) bool {
	switch {
	case !r.isHTTP() && !r.udp && r.ports.covers(allPorts): // which denies UDP too
		return r.host.overlaps(allowed.host)
	case !r.isHTTP() || !allowed.isHTTP():
		return r.overlaps(allowed)
	}
	sharesMethod := r.methods == nil || allowed.methods == nil ||
		slices.ContainsFunc(r.methods, func(m string) bool { return slices.Contains(allowed.methods, m) })
	return sharesMethod && r.overlaps(allowed) && r.operation.mayOverlap(allowed.operation) &&
		slices.ContainsFunc(r.paths, func(p pathPattern) bool { return slices.ContainsFunc(allowed.paths, p.mayOverlap) })
}

func texts(rules []*rule) []string {
	all := make([]string, len(rules))
	for i, r := range rules {
		all[i] = r.text
	}
	return all
}
