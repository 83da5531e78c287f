package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// This file keeps the egress rules from leading round git.push and mcp.tools.

const (
	reasonUnreadable = "the gateway could not see a push or a tool call in it, so it is closed while "
	reasonOnlyReads  = "beside " + keyPush + ", a rule for the whole host allows only reads and git's own requests"
)

// guardsPushes reports whether git.push applies to all traffic to the host of r. It does for the known forges
// even if it lists none of their repositories.
func (p *Policy) guardsPushes(r Request) bool {
	return p.set.push != nil && (forgeOf(r.Name) != nil || len(p.push.of(r)) > 0)
}

// narrowsPlainRules reports whether the host of r may have an API that writes refs.
func (p *Policy) narrowsPlainRules(r Request) bool {
	f := forgeOf(r.Name)
	return p.set.push != nil && (f != nil && (r.Name.s == f.host || r.Name.s == f.api) || len(p.push.of(r)) > 0)
}

// closedFor returns the setting that forbids the connection r because it cannot be read, or "".
func (p *Policy) closedFor(r Request) string {
	if p.guardsPushes(r) {
		f := forgeOf(r.Name)
		isHTTP := isWebPort(r.Port) || slices.ContainsFunc(p.push.of(r), func(g *grant) bool { return g.port == r.Port })
		if r.Protocol == UDP || !isHTTP && p.toolsFor(r) == nil || f != nil && r.Name.s == f.ssh {
			return keyPush
		}
	}
	if r.Protocol == UDP && p.toolsFor(r) != nil {
		return keyTools
	}
	return ""
}

// restrict applies git.push, mcp.tools and secrets.exclusive to d, which is what the egress rules make of r.
func (p *Policy) restrict(r Request, scope scope, d Decision) Decision {
	if key := p.closedFor(r); key != "" {
		return Decision{Reason: reasonUnreadable + key + " is set", Final: true}
	}
	if r.Method == "" {
		d.Inspect = d.Inspect || r.Protocol == TCP && (p.guardsPushes(r) || p.toolsFor(r) != nil || p.checksCredentials(r))
		return d
	}
	if !d.Permits() && d.Rule != "" {
		return d
	}
	if p.narrowsPlainRules(r) {
		d = p.narrowPlainRule(r, scope, d)
	}
	var own Decision
	switch r.Operation.Kind {
	case OpPush:
		own = p.decidePush(r)
		own.Final = !own.Permits() && p.guardsPushes(r)
	case OpTool:
		own = p.decideTool(r)
		own.Final = !own.Permits() && p.toolsFor(r) != nil
	default:
		return d
	}
	if own.Permits() && !d.Permits() {
		return d
	}
	own.Private = d.Private && own.Permits()
	return own
}

// narrowPlainRule refuses a write that only a rule for the whole host allows. So neither a forge's API nor git's
// older protocol over WebDAV writes a ref.
func (p *Policy) narrowPlainRule(r Request, scope scope, d Decision) Decision {
	looksLikeGit, isGit := readAsGit(r)
	switch {
	case isRead(r.Method) || isGit || isGraphQL(r) && (r.Operation.Kind == "" || r.Operation.Kind == OpQuery):
		return d
	case looksLikeGit:
		return Decision{Reason: "the request ends like one of git's, but a server may take it for another", Final: true}
	case !d.Permits():
		d.Final = true
		return d
	}
	sets, key := []ruleSet{p.public, p.private}, keyAllow
	switch scope {
	case scopeHost:
		sets, key = []ruleSet{p.hostOnly}, keyAllowPrivate
	case scopePrivate:
		sets, key = sets[1:], keyAllowPrivate
	}
	if found := allowingRequest(r, sets...); found != nil {
		d.Rule, d.Reason = found.text, found.reason
		return d
	}
	d = Decision{Reason: reasonOnlyReads, Final: true}
	if rule := narrowestHTTPRule(r); rule != "" {
		d.Fix = Fix{key, rule}
	}
	return d
}

// checkBypasses refuses a policy under which a push or a tool call could leave unread. A person who changes a
// running sandbox's policy may still allow one write by its exact path or name, such as the merge of a pull request.
func (p *Policy) checkBypasses(live bool) error {
	if p.set.push == nil && p.set.tools == nil {
		return nil
	}
	key := keyPush
	if p.set.push == nil {
		key = keyTools
	}
	if p.set.mode == modeAudit {
		return fmt.Errorf("egress.mode=audit is a way round %s, since it lets any connection through; remove one of them", key)
	}
	denials := groupByHost(without(p.set.deny, func(r *rule) bool { return r.live }))
	guarded := slices.Concat(p.set.push, p.set.tools)
	if p.set.push != nil {
		for _, f := range forges {
			for _, name := range []string{f.host, f.ssh, f.api} {
				guarded = append(guarded, &grant{server: server{host: hostPattern{name: Name{name}}}})
			}
		}
	}
	for _, r := range p.set.allowed() {
		if err := p.checkTunnel(r, key, guarded, denials); err != nil {
			return fmt.Errorf("the rule %q, %s, %w", r.text, r.reason, err)
		}
	}
	writers := groupByHost(without(p.set.allowed(), func(r *rule) bool {
		onlyReads := r.methods != nil && !slices.ContainsFunc(r.methods, func(method string) bool { return !isRead(method) })
		return !r.isHTTP() || onlyReads || isGitEndpoint(r.path) || live && r.isExact() || denials.include(r)
	}))
	for _, host := range p.pushHosts() {
		writes := slices.Concat(apiWrites(host.name), p.webDAVWrites(host))
		for _, r := range writers.covering(host) {
			for _, write := range writes {
				if write.mayMatch(r) && (write.operation.Kind != OpText || r.operation.Kind != OpText) {
					return fmt.Errorf("the rule %q, %s, is a way round %s, since it allows writes to %s%s%s; %s",
						r.text, r.reason, keyPush, host, write.path, write.operation, adviseOnAPI(host))
				}
			}
		}
	}
	return nil
}

// isExact reports whether r allows writes to one path only, and there to one mutation if that is GraphQL's.
func (r *rule) isExact() bool {
	return r.path != "" && !strings.Contains(r.path+r.operation.Name, "*") &&
		(r.operation.Kind != "" || !slices.ContainsFunc(r.paths, func(path pathPattern) bool { return isGraphQLPath(path) }))
}

// mayMatch reports whether some request matches both HTTP rules, wherever it goes.
func (r *rule) mayMatch(other *rule) bool {
	sharesMethod := other.methods == nil || slices.ContainsFunc(r.methods, func(m string) bool { return slices.Contains(other.methods, m) })
	return sharesMethod && r.operation.mayOverlap(other.operation) && slices.ContainsFunc(other.paths, r.paths[0].intersects)
}

func adviseOnAPI(host hostPattern) string {
	if f := forgeOf(host.name); f != nil && f.preset != "" {
		return "use " + f.preset + ", or name narrower paths"
	}
	return "name narrower paths"
}

// pushHosts returns the hosts for which narrowsPlainRules holds.
func (p *Policy) pushHosts() (hosts []hostPattern) {
	if p.set.push == nil {
		return nil
	}
	for _, f := range forges {
		hosts = append(hosts, hostPattern{name: Name{f.api}}, hostPattern{name: Name{f.host}})
	}
	for _, g := range p.set.push {
		if !slices.Contains(hosts, g.host) {
			hosts = append(hosts, g.host)
		}
	}
	return slices.Compact(hosts)
}

// webDAVWrites returns the requests by which git's older protocol moves a ref, which no known forge serves.
func (p *Policy) webDAVWrites(host hostPattern) (rules []*rule) {
	if forgeOf(host.name) != nil {
		return nil
	}
	for _, g := range p.push[host] {
		for _, path := range []string{"/" + g.repository + ".git/refs/**", "/" + g.repository + "/refs/**"} {
			rules = append(rules, &rule{
				endpoint: endpoint{host: host, path: path}, ports: webPorts, methods: []string{"PUT"}, paths: []pathPattern{strings.Split(path[1:], "/")},
			})
		}
	}
	return rules
}

// checkTunnel refuses an allow rule that may reach a guarded server over a connection that is not read.
func (p *Policy) checkTunnel(r *rule, key string, guarded []*grant, denials byHost) error {
	if r.isHTTP() || denials.include(r) {
		return nil
	}
	if r.host.kind == hostAny {
		return fmt.Errorf("is a way round %s, since it reaches any server by its address; list the hosts that the sandbox needs", key)
	}
	if r.host.kind == hostExact {
		return p.checkPorts(r, r.host, denials)
	}
	for _, g := range guarded {
		switch {
		case r.host.covers(g.host):
			if err := p.checkPorts(r, g.host, denials); err != nil {
				return err
			}
		case r.host.kind == hostRange && g.host.kind == hostExact && p.mayBeAddressOf(r, g):
			return fmt.Errorf("is a way round %s, since it may reach %s by its address; name the host that it is for, or narrow its ports", key, g.host)
		}
	}
	return nil
}

// checkPorts refuses a rule for host that has a port which is closed.
func (p *Policy) checkPorts(r *rule, host hostPattern, denials byHost) error {
	request := Request{Name: host.name, Addr: host.prefix.Addr()}
	if r.udp {
		request.Protocol = UDP
	}
	for _, ports := range r.ports {
		// The ports that git is known on come first, so that a range is refused for the likeliest reason.
		for _, port := range append([]uint16{22, 9418, portHTTPS}, ports.first, ports.last) {
			request.Port = port
			one := *r
			one.host, one.ports = host, portSet{{port, port}}
			if key := p.closedFor(request); key != "" && ports.contains(port) && !denials.include(&one) {
				return errors.New("is a way round " + key + ", since the gateway cannot read what goes to " + request.String() +
					"; remove it, and use HTTPS. If that port serves HTTPS, name it in " + key)
			}
		}
	}
	return nil
}

// mayBeAddressOf reports whether an address rule may reach a server whose name is all that is known of it.
func (p *Policy) mayBeAddressOf(r *rule, g *grant) bool {
	if s := scopeOfRange(r.host.prefix); s == scopeHost || s == scopePrivate && p.private.someFor(g.host.name) == nil {
		return false
	}
	ports := []uint16{portHTTP, portHTTPS, g.port}
	if isPushHost := g.repository != "" || g.name == ""; isPushHost {
		ports = append(ports, 22, 9418)
	} else if g.port == 0 {
		for _, port := range r.ports {
			if allowing(Request{Name: g.host.name, Port: port.first}, p.public, p.private) != nil {
				return true
			}
		}
	}
	return slices.ContainsFunc(ports, func(port uint16) bool { return port != 0 && r.ports.covers(portRange{port, port}) })
}

// grantWarnings describes the entries of git.push and mcp.tools that lead nowhere, and the rules that git.push narrows.
func (p *Policy) grantWarnings() (warnings []string) {
	if len(p.set.push)+len(p.set.tools) > 0 {
		allowed := groupByHost(p.set.allowed())
		for _, g := range slices.Concat(p.set.push, p.set.tools) {
			if allowed.covering(g.host) == nil {
				warnings = append(warnings, fmt.Sprintf("the rule %q, %s, grants no egress, and its host is not allowed", g.text, g.reason))
			}
		}
	}
	for _, f := range forges {
		api := Request{Name: Name{f.api}, Port: portHTTPS}
		if r := p.public.plain(api); p.set.push != nil && r != nil && f.preset != "" && p.public.someHTTP(api) == nil {
			warnings = append(warnings, fmt.Sprintf("beside %s, the rule %q, %s, allows only reads of the API; for pull requests, add %s", keyPush, r.text, r.reason, f.preset))
		}
	}
	return warnings
}
