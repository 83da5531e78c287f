package policy

import (
	"fmt"
	"slices"
)

// subscriptionSecret is the token of a Claude subscription, as "claude setup-token" prints it.
const subscriptionSecret = "claude-code"

// preferSubscription leaves a sandbox only one of Claude Code's two credentials, since it uses an API key, and
// so bills for it, whenever it sees one. The token stays, unless the sandbox's own annotations name only the key.
func (p *Policy) preferSubscription(own *settings) {
	keep, drop := p.cfg.secrets[subscriptionSecret], p.cfg.secrets["anthropic"]
	if all := p.Secrets(); !slices.Contains(all, keep) || !slices.Contains(all, drop) {
		return
	}
	named := slices.Concat(own.secrets, own.setupSecrets)
	switch {
	case slices.Contains(named, drop) && slices.Contains(named, keep):
		p.skipped = append(p.skipped, fmt.Sprintf("the secret %q is left out, since Claude Code would use it in place of %q; name only one of them", drop.Name, keep.Name))
	case slices.Contains(named, drop):
		drop = keep
	}
	isDropped := func(s *Secret) bool { return s == drop }
	p.set.secrets, p.set.setupSecrets = slices.DeleteFunc(p.set.secrets, isDropped), slices.DeleteFunc(p.set.setupSecrets, isDropped)
}
