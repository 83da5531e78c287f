package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Summary is the effective policy, for people and for JSON.
type Summary struct {
	Profiles     []string  `json:"profiles,omitempty"`
	Mode         string    `json:"mode"`
	Allow        []Entry   `json:"allow,omitempty"`
	AllowPrivate []Entry   `json:"allow_private,omitempty"`
	Deny         []Entry   `json:"deny,omitempty"`
	SetupAllow   []Entry   `json:"setup_allow,omitempty"`
	Secrets      []string  `json:"secrets,omitempty"`
	SetupSecrets []string  `json:"setup_secrets,omitempty"`
	Ingress      string    `json:"ingress"`
	Workspace    Workspace `json:"workspace"`
	TTL          string    `json:"ttl,omitempty"`
	Idle         string    `json:"idle,omitempty"`
	From         string    `json:"from,omitempty"`
	Warnings     []string  `json:"warnings,omitempty"`
}

// Entry is a rule and where it came from, such as "@github in egress.allow".
type Entry struct {
	Rule   string `json:"rule"`
	Source string `json:"source"`
}

// Summary returns the policy as it stands, with presets and profiles expanded.
func (p *Policy) Summary() Summary {
	return Summary{
		Profiles:     slices.Clone(p.set.profiles),
		Mode:         cmp.Or(p.set.mode, modeEnforce),
		Allow:        entries(p.set.allow),
		AllowPrivate: entries(p.set.allowPrivate),
		Deny:         entries(p.set.deny),
		SetupAllow:   entries(p.set.setupAllow),
		Secrets:      secretNames(p.set.secrets),
		SetupSecrets: secretNames(p.set.setupSecrets),
		Ingress:      p.ingress().String(),
		Workspace:    p.Workspace(),
		TTL:          FormatDuration(p.TTL()),
		Idle:         FormatDuration(p.Idle()),
		From:         p.From(),
		Warnings:     p.Warnings(),
	}
}

func entries(rules []*rule) (all []Entry) {
	for _, r := range rules {
		all = append(all, Entry{r.text, strings.TrimPrefix(r.reason, "listed in ")})
	}
	return all
}

func secretNames(secrets []*Secret) (names []string) {
	for _, s := range sortSecrets(slices.Clone(secrets)) {
		names = append(names, s.Name)
	}
	return names
}

// Warnings describes what is valid but probably not meant.
func (p *Policy) Warnings() []string {
	warnings, allowed := slices.Clone(p.skipped), p.set.allowed()
	allPlain := groupByHost(without(slices.Concat(p.set.allow, p.set.allowPrivate), (*rule).isHTTP))
	for _, r := range allowed {
		if r.endpoint.ports == (portRange{portDNS, portDNS}) && r.host.name != localhost {
			warnings = append(warnings, fmt.Sprintf("the rule %q reaches no nameserver: the gateway answers port 53 itself, for the names that are allowed", r.text))
		}
		if !r.isHTTP() {
			continue
		}
		plain := allPlain.covering(r.host)
		if i := slices.IndexFunc(plain, r.overlaps); i >= 0 {
			warnings = append(warnings, fmt.Sprintf("the rule %q outweighs the HTTP rule %q: every method and path is allowed", plain[i].text, r.text))
		}
	}
	for _, s := range p.Secrets() {
		reachable := slices.ContainsFunc(s.hosts, func(host *rule) bool { return slices.ContainsFunc(allowed, host.overlaps) })
		if !reachable && p.set.mode != modeAudit {
			warnings = append(warnings, fmt.Sprintf("the secret %q grants no egress, and none of its hosts is allowed: %s", s.Name, strings.Join(s.Hosts(), ", ")))
		}
	}
	return warnings
}
