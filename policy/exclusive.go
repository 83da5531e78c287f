package policy

import (
	"errors"
	"slices"
)

const keyExclusive = "secrets.exclusive"

func parseOptionalBool(text string) (*bool, error) {
	b, err := parseBool(text)
	return &b, err
}

// setExclusive remembers the secrets that the sandbox starts with, since their hosts stay closed to other
// credentials after the seal.
func (p *Policy) setExclusive(own *settings) error {
	if p.set.exclusive == nil || !*p.set.exclusive {
		return nil
	}
	if own.exclusive != nil && !*own.exclusive {
		return errors.New("annotation " + AnnotationPrefix + keyExclusive + ": a profile sets it to true, which an annotation cannot undo")
	}
	p.exclusive = p.Secrets()
	return nil
}

// ExclusiveSecrets returns the secrets whose placeholders are the only credentials that a request to the host of r
// may carry, or nil if it may carry any. The port, method and path play no part, and nor does the seal.
func (p *Policy) ExclusiveSecrets(r Request) (secrets []*Secret) {
	name, addr := hostPattern{name: r.Name}, Request{Addr: r.Addr}.pattern()
	for _, s := range p.exclusive {
		if slices.ContainsFunc(s.hosts, func(h *rule) bool { return h.host.covers(name) || h.host.covers(addr) }) {
			secrets = append(secrets, s)
		}
	}
	return secrets
}

// checksCredentials reports whether the connection r must be read for the sake of secrets.exclusive.
func (p *Policy) checksCredentials(r Request) bool {
	return slices.ContainsFunc(p.ExclusiveSecrets(r), func(s *Secret) bool { return isWebPort(r.Port) || allowing(r, s.index) != nil })
}
