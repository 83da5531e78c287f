package policy

import (
	"errors"
	"fmt"
	"regexp"

	"golang.org/x/net/publicsuffix"
)

// maxRules bounds each list.
const maxRules = 20000

// listKind says what a list of rules is for, which limits what it may hold.
type listKind int

const (
	publicList listKind = iota
	privateList
	denyList
)

// methodSyntax matches "GET|HEAD", which must not pass for a host's name.
var methodSyntax = regexp.MustCompile(`^(?i:GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS|TRACE|CONNECT)(\||$)`)

func parseRules(text string, list listKind) ([]*rule, error) {
	entries := splitList(text)
	if len(entries) > maxRules {
		return nil, fmt.Errorf("the list has %d rules and the limit is %d", len(entries), maxRules)
	}
	rules := make([]*rule, 0, len(entries))
	for _, entry := range entries {
		if methodSyntax.MatchString(entry) {
			return nil, fmt.Errorf("rule %s: HTTP methods are not supported; name the host alone", quote(entry))
		}
		r, err := parseRule(entry, list)
		if err != nil {
			return nil, fmt.Errorf("rule %s: %w", quote(entry), err)
		}
		rules = append(rules, r)
	}
	return rules, nil
}

// admits refuses a rule that could never take effect in this kind of list, or
// that is far wider than it looks.
func (list listKind) admits(r *rule) error {
	if list == denyList {
		return nil
	}
	if r.host.name.isLocalhost() {
		return errors.New("localhost is the sandbox's own loopback, which needs no rule")
	}
	switch r.host.kind {
	case hostOneLabel, hostAnyDepth:
		// Asking about a name below the domain also catches suffixes that are
		// listed by a wildcard, such as *.ck.
		if suffix, icann := publicsuffix.PublicSuffix("x." + r.host.name.s); icann && len(suffix) >= len(r.host.name.s) {
			return fmt.Errorf(`anyone can register a name under %q; name a domain, or write "**" for any public host`, r.host.name)
		}
	case hostRange:
		switch s := scopeOfRange(r.host.prefix); {
		case s == scopeNone:
			return errors.New(reasonNotUnicast)
		case s == scopeHost:
			return errors.New(reasonHostOnly)
		case s == scopePrivate && list == publicList:
			return errors.New("the address is private; move the rule to " + keyAllowPrivate)
		}
	}
	return nil
}
