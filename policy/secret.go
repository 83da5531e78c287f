package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// Secret is a [secrets.NAME] table: where a credential comes from and where it
// may go. It never holds the value, and must not be modified.
type Secret struct {
	Name string
	// File or Command gives the value. A command's output is good for TTL.
	File    string
	Command []string
	TTL     time.Duration
	// Env lists the guest's variables that hold the placeholder, which starts
	// with Prefix.
	Env    []string
	Prefix string
	// Headers lists, in canonical form, those in which the placeholder is swapped.
	Headers []string
	// GitUser is the user name that git sends with the secret. It is empty if
	// git has no use for the secret.
	GitUser string
	// Source is the file that defines the secret.
	Source string

	hosts      []*rule
	index      ruleSet
	namespaces []string
}

// Hosts returns the rules that say where the secret may be sent.
func (s *Secret) Hosts() []string { return texts(s.hosts) }

// Endpoints returns each single host and port among the secret's hosts.
func (s *Secret) Endpoints() []Request {
	var all []Request
	for _, r := range s.hosts {
		one := Request{Name: r.host.name, Addr: r.host.prefix.Addr(), Port: r.ports[len(r.ports)-1].last}
		isSingle := r.host.kind == hostExact || r.host.prefix.IsSingleIP()
		if isSingle && !slices.ContainsFunc(all, func(other Request) bool { return other.String() == one.String() }) {
			all = append(all, one)
		}
	}
	return all
}

// Secrets returns the secrets that the host defines, by name.
func (c *Config) Secrets() []*Secret { return sortSecrets(slices.Collect(maps.Values(c.secrets))) }

// Secrets returns the secrets that the sandbox has now, by name.
func (p *Policy) Secrets() []*Secret {
	return sortSecrets(slices.Concat(p.set.secrets, p.set.setupSecrets))
}

// SecretsFor returns the sandbox's secrets that may be sent in an HTTP request,
// or in some request on a connection. The caller vouches that it has verified
// the destination's certificate.
func (p *Policy) SecretsFor(r Request) []*Secret {
	r.Addr = canonical(r.Addr)
	return slices.DeleteFunc(p.Secrets(), func(s *Secret) bool { return allowing(r, s.index) == nil })
}

func sortSecrets(secrets []*Secret) []*Secret {
	slices.SortFunc(secrets, func(a, b *Secret) int { return strings.Compare(a.Name, b.Name) })
	return slices.Compact(secrets)
}

func (from source) secrets(text string) ([]*Secret, error) {
	var secrets []*Secret
	for _, name := range splitNames(text) {
		secret := from.cfg.secrets[name]
		if secret == nil {
			return nil, fmt.Errorf(`the secret %s %w (%s); add it with "agentbox secret set"`,
				quote(name), errUndefined, suggest(name, "", maps.Keys(from.cfg.secrets)))
		}
		secrets = append(secrets, secret)
	}
	return secrets, nil
}

func (s *Secret) checkPod(sandbox Sandbox) error {
	if sandbox.Pod && !slices.Contains(s.namespaces, sandbox.Namespace) {
		return fmt.Errorf("the secret %q is not for pods in the namespace %q; add that to its kubernetes_namespaces", s.Name, sandbox.Namespace)
	}
	return nil
}

func (p *Policy) checkSecrets(sandbox Sandbox) error {
	owners := map[string]string{}
	for _, s := range p.Secrets() {
		if !p.cfg.limits.secrets.allows(s.Name) {
			return fmt.Errorf("the secret %q is not in this host's limits.secrets", s.Name)
		}
		if err := s.checkPod(sandbox); err != nil {
			return err
		}
		for _, variable := range s.Env {
			if other, taken := owners[variable]; taken && other != s.Name {
				return fmt.Errorf("the secrets %q and %q both set %s; give the sandbox one of them", other, s.Name, variable)
			}
			owners[variable] = s.Name
		}
	}
	return nil
}
