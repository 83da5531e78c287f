package policy

import (
	"errors"
	"fmt"
	"slices"
)

// Action is what a [Change] does.
type Action string

// The actions.
const (
	ActionAllow        Action = "allow"
	ActionAllowPrivate Action = "allow-private"
	ActionRevoke       Action = "revoke"
	// ActionAllowPush and ActionAllowTools add to git.push and mcp.tools.
	ActionAllowPush  Action = "allow-push"
	ActionAllowTools Action = "allow-tools"
)

// Change is a change to a running sandbox's egress. To restore a sandbox's
// policy, apply its changes again in order.
type Change struct {
	Action Action `json:"action"`
	// Rules is a list, as in an annotation.
	Rules string `json:"rules"`
}

// ErrNotAllowed is the error for revoking what is not allowed anyway.
var ErrNotAllowed = errors.New("no rule allows it")

// Apply returns the policy with a live change, which must be within the host's
// limits and outlasts sealing.
//
// Revoking removes the rules that it covers. If another rule or the mode would
// still let any of it through, it is denied until it is allowed again.
func (p *Policy) Apply(c Change) (*Policy, error) {
	if c.Action == ActionAllowPush || c.Action == ActionAllowTools {
		return p.grant(c)
	}
	if c.Action == ActionRequest {
		return p.request(c)
	}
	kind, ok := map[Action]listKind{ActionAllow: publicList, ActionAllowPrivate: privateList, ActionRevoke: denyList}[c.Action]
	if !ok {
		return nil, fmt.Errorf("%s is not an action", quote(string(c.Action)))
	}
	rules, err := kind.parse(source{cfg: p.cfg, name: "a live " + string(c.Action)}, c.Rules)
	if err == nil && len(rules) == 0 {
		err = errors.New("the change has no rule")
	}
	if err != nil {
		return nil, err
	}

	next := *p
	if kind == denyList {
		err = next.revoke(rules)
	} else {
		err = next.allow(rules, kind)
	}
	if err != nil {
		return nil, err
	}
	return next.changed(kind != denyList)
}

// changed checks and compiles a policy that has just been changed, and is not yet shared.
func (p *Policy) changed(allows bool) (*Policy, error) {
	switch {
	case len(p.set.allow) > maxRules || len(p.set.allowPrivate) > maxRules || len(p.set.deny) > maxRules:
		return nil, fmt.Errorf("a list would have too many rules; the limit is %d", maxRules)
	case !p.interceptsTLS && slices.ContainsFunc(slices.Concat(p.set.allowed(), p.set.deny), (*rule).isHTTP):
		return nil, errors.New("an HTTP rule needs the sandbox's CA, which it has only if it started with an HTTP rule or a secret")
	}
	if p.compile(); allows {
		if err := p.checkBypasses(true); err != nil {
			return nil, err
		}
	}
	return p, nil
}

// grant adds to git.push or mcp.tools. The first entry for a server also closes the rest of it.
func (p *Policy) grant(c Change) (*Policy, error) {
	next := *p
	list, parse := &next.set.push, source.pushes
	if c.Action == ActionAllowTools {
		list, parse = &next.set.tools, source.tools
	}
	added, err := parse(source{cfg: p.cfg, name: "a live " + string(c.Action)}, c.Rules)
	*list = addGrants(*list, added)
	switch {
	case err != nil:
		return nil, err
	case len(added) == 0:
		return nil, errors.New("the change has no rule")
	case len(*list) > maxGrants:
		return nil, fmt.Errorf("the list would have too many rules; the limit is %d", maxGrants)
	case !p.interceptsTLS:
		return nil, errors.New("the rule needs the sandbox's CA, which it has only if it started with an HTTP rule or a secret")
	}
	if err := next.compile().checkBypasses(true); err != nil {
		return nil, err
	}
	return &next, nil
}

func (p *Policy) allow(rules []*rule, kind listKind) error {
	list, err := &p.set.allow, p.checkRules(rules, nil)
	if kind == privateList {
		list, err = &p.set.allowPrivate, p.checkRules(nil, rules)
	}
	if err != nil {
		return err
	}
	added, isAdded := groupByHost(rules), map[string]bool{}
	rules = without(rules, func(r *rule) bool {
		again := isAdded[r.text]
		isAdded[r.text] = true
		return again
	})
	// A revocation is lifted whole, which brings back all that the wider rule
	// allows. A narrower rule than the revoked one must not do that.
	p.set.deny = without(p.set.deny, func(denied *rule) bool { return denied.live && (isAdded[denied.text] || added.include(denied)) })
	denials := groupByHost(p.set.deny)
	for _, r := range rules {
		for _, denied := range denials.covering(r.host) {
			switch {
			case !r.within([]*rule{denied}):
			case denied.live:
				return fmt.Errorf("%q is part of what has been revoked; allow %q first, and then revoke what it must not reach", r.text, denied.text)
			default:
				return fmt.Errorf("%q would have no effect: %q, %s, denies it", r.text, denied.text, denied.reason)
			}
		}
	}
	*list = append(without(*list, func(old *rule) bool { return isAdded[old.text] }), rules...)
	return nil
}

func (p *Policy) revoke(rules []*rule) error {
	changed := false
	for _, r := range rules {
		covered := func(old *rule) bool {
			asTCP := *old
			asTCP.udp = false
			return old.within([]*rule{r}) || r.ports.covers(allPorts) && asTCP.within([]*rule{r})
		}
		// Whoever revokes a "**" that is listed means that rule, not all that it covers.
		sameHost := func(old *rule) bool { return old.host == r.host }
		listed := slices.ContainsFunc(p.set.allowed(), sameHost)
		if listed {
			wide := covered
			covered = func(old *rule) bool { return sameHost(old) && wide(old) }
		}
		changed = changed || slices.ContainsFunc(p.set.allowed(), covered)
		p.set.allow, p.set.allowPrivate, p.set.setupAllow = without(p.set.allow, covered), without(p.set.allowPrivate, covered), without(p.set.setupAllow, covered)

		remains := slices.ContainsFunc(p.set.allowed(), func(old *rule) bool {
			return (!listed || old.host.covers(r.host)) && r.mayDeny(old)
		})
		if remains || p.isOpenEnded() {
			r.live, changed = true, true
			p.set.deny = append(without(p.set.deny, func(old *rule) bool { return old.live && old.text == r.text }), r)
		}
	}
	if !changed {
		return fmt.Errorf("revoke %q: %w", rules[0].text, ErrNotAllowed)
	}
	return nil
}

// without returns a copy of rules that lacks the unwanted ones.
func without(rules []*rule, unwanted func(*rule) bool) []*rule {
	return slices.DeleteFunc(slices.Clone(rules), unwanted)
}
