package policy

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"net/netip"
)

// networkPolicy is all of a policy that bears on the network.
type networkPolicy struct {
	HostNetwork, InterceptsTLS            bool
	Mode, AskWhen                         string
	Attached                              bool
	Allow, AllowPrivate, Deny, SetupAllow []networkRule
	Secrets                               []networkSecret
	EgressLimit, PrivateLimit             optional[[]networkRule]
	Ingress, IngressLimit                 optional[[][2]uint16]
	Exclusive                             []networkSecret
	Push, Tools                           optional[[]networkGrant]
}

// optional tells an empty list from none, which gob does not.
type optional[T any] struct {
	Present bool
	Value   T
}

type networkRule struct {
	Text, Reason, Name, Path   string
	UDP, Trusted, Mirror, Live bool
	Kind                       hostKind
	Prefix                     netip.Prefix
	WrittenPorts               [2]uint16
	Ports                      [][2]uint16
	Methods                    []string
	Paths                      []pathPattern
	Operation                  operationPattern
}

type networkGrant struct{ Text, Reason string }

type networkSecret struct {
	Name, GitUser string
	Headers       []string
	Hosts         []networkRule
}

// MarshalNetwork encodes what a gateway needs of p, for [UnmarshalNetwork] in another process of the same
// program. It leaves out where secrets come from, and all of the host's configuration but its network limits.
func (p *Policy) MarshalNetwork() ([]byte, error) {
	n := networkPolicy{
		HostNetwork: p.hostNetwork, InterceptsTLS: p.interceptsTLS, Mode: p.set.mode, AskWhen: p.set.askWhen, Attached: p.attached,
		Allow: encodeRules(p.set.allow), AllowPrivate: encodeRules(p.set.allowPrivate),
		Deny: encodeRules(p.set.deny), SetupAllow: encodeRules(p.set.setupAllow),
		EgressLimit: encodeLimit(p.cfg.limits.egress), PrivateLimit: encodeLimit(p.cfg.limits.egressPrivate),
		Ingress: encodePorts(p.set.ingress), IngressLimit: encodePorts(p.cfg.limits.ingress),
		Secrets: encodeSecrets(p.Secrets()), Exclusive: encodeSecrets(p.exclusive),
		Push: encodeGrants(p.set.push), Tools: encodeGrants(p.set.tools),
	}
	var b bytes.Buffer
	err := gob.NewEncoder(&b).Encode(n)
	return b.Bytes(), err
}

// UnmarshalNetwork returns a policy that judges lookups, connections, requests and ports as the one does that
// [Policy.MarshalNetwork] encoded. It is good for nothing else, and data must be trusted.
func UnmarshalNetwork(data []byte) (*Policy, error) {
	var n networkPolicy
	if err := gob.NewDecoder(bytes.NewReader(data)).Decode(&n); err != nil {
		return nil, fmt.Errorf("decode a network policy: %w", err)
	}
	p := &Policy{
		cfg: &Config{limits: limits{
			egress: decodeLimit(n.EgressLimit), egressPrivate: decodeLimit(n.PrivateLimit), ingress: decodePorts(n.IngressLimit),
		}},
		hostNetwork: n.HostNetwork, interceptsTLS: n.InterceptsTLS, attached: n.Attached,
		set: settings{
			allow: decodeRules(n.Allow), allowPrivate: decodeRules(n.AllowPrivate), deny: decodeRules(n.Deny),
			setupAllow: decodeRules(n.SetupAllow), mode: n.Mode, askWhen: n.AskWhen, ingress: decodePorts(n.Ingress),
		},
	}
	p.set.secrets, p.exclusive = decodeSecrets(n.Secrets), decodeSecrets(n.Exclusive)
	var pushErr, toolsErr error
	p.set.push, pushErr = decodeGrants(n.Push, parsePush)
	p.set.tools, toolsErr = decodeGrants(n.Tools, parseTool)
	if err := errors.Join(pushErr, toolsErr); err != nil {
		return nil, fmt.Errorf("decode a network policy: %w", err)
	}
	return p.compile(), nil
}

func encodeSecrets(secrets []*Secret) (encoded []networkSecret) {
	for _, s := range secrets {
		encoded = append(encoded, networkSecret{s.Name, s.GitUser, s.Headers, encodeRules(s.hosts)})
	}
	return encoded
}

func decodeSecrets(encoded []networkSecret) (secrets []*Secret) {
	for _, s := range encoded {
		hosts := decodeRules(s.Hosts)
		secrets = append(secrets, &Secret{Name: s.Name, GitUser: s.GitUser, Headers: s.Headers, hosts: hosts, index: newRuleSet(hosts)})
	}
	return secrets
}

func encodeGrants(grants []*grant) optional[[]networkGrant] {
	encoded := optional[[]networkGrant]{Present: grants != nil}
	for _, g := range grants {
		encoded.Value = append(encoded.Value, networkGrant{g.text, g.reason})
	}
	return encoded
}

func decodeGrants(encoded optional[[]networkGrant], parse func(string) (*grant, error)) ([]*grant, error) {
	if !encoded.Present {
		return nil, nil
	}
	grants := []*grant{}
	for _, e := range encoded.Value {
		g, err := parse(e.Text)
		if err != nil {
			return nil, err
		}
		g.reason = e.Reason
		grants = append(grants, g)
	}
	return grants, nil
}

func encodeRules(rules []*rule) (encoded []networkRule) {
	for _, r := range rules {
		encoded = append(encoded, networkRule{
			Text: r.text, Reason: r.reason, Name: r.host.name.s, Path: r.path,
			UDP: r.udp, Trusted: r.trusted, Mirror: r.mirror, Live: r.live, Kind: r.host.kind, Prefix: r.host.prefix,
			WrittenPorts: [2]uint16{r.endpoint.ports.first, r.endpoint.ports.last}, Ports: encodePorts(r.ports).Value,
			Methods: r.methods, Paths: r.paths, Operation: r.operation,
		})
	}
	return encoded
}

func decodeRules(encoded []networkRule) (rules []*rule) {
	for _, r := range encoded {
		rules = append(rules, &rule{
			text: r.Text, reason: r.Reason, trusted: r.Trusted, mirror: r.Mirror, live: r.Live,
			endpoint: endpoint{
				udp: r.UDP, host: hostPattern{kind: r.Kind, name: Name{r.Name}, prefix: r.Prefix},
				ports: portRange{r.WrittenPorts[0], r.WrittenPorts[1]}, path: r.Path,
			},
			ports: decodePorts(optional[[][2]uint16]{true, r.Ports}), methods: r.Methods, paths: r.Paths, operation: r.Operation,
		})
	}
	return rules
}

func encodeLimit(limit *ruleLimit) (encoded optional[[]networkRule]) {
	if limit == nil {
		return encoded
	}
	return optional[[]networkRule]{true, encodeRules(limit.rules())}
}

func decodeLimit(encoded optional[[]networkRule]) *ruleLimit {
	if !encoded.Present {
		return nil
	}
	rules := decodeRules(encoded.Value)
	return &ruleLimit{ruleSet: newRuleSet(rules), byHost: groupByHost(rules)}
}

func encodePorts(set portSet) optional[[][2]uint16] {
	encoded := optional[[][2]uint16]{Present: set != nil}
	for _, r := range set {
		encoded.Value = append(encoded.Value, [2]uint16{r.first, r.last})
	}
	return encoded
}

func decodePorts(encoded optional[[][2]uint16]) portSet {
	if !encoded.Present {
		return nil
	}
	set := portSet{}
	for _, r := range encoded.Value {
		set = append(set, portRange{r[0], r[1]})
	}
	return set
}
