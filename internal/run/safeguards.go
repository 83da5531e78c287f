package run

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/policy"
)

// agentBranches are those of the project's remote that a sandbox may push.
const agentBranches = "agent/*"

// forgePresets has, for each known forge, what lets an agent fetch, push and open a pull request there.
var forgePresets = map[string]string{"github.com": "@github-pr", "gitlab.com": "@gitlab-mr"}

// addSafeguards turns on the rules that an engine's containers have to ask for. What the user has set stays.
func (p *Plan) addSafeguards(ctx context.Context) error {
	if len(p.policy.Secrets()) > 0 {
		p.consider(pairs("secrets.exclusive", "true"))
	}
	if p.policy.Summary().Mode == "enforce" {
		if p.consider(pairs("egress.mode", "ask")) {
			p.consider(pairs("egress.ask-when", "attached"))
		}
	}
	return p.limitPushes(ctx)
}

// limitPushes acts on a secret that is for a known forge, or for the host of the project's remote.
func (p *Plan) limitPushes(ctx context.Context) error {
	var hosts []string
	for _, secret := range p.policy.Secrets() {
		for _, endpoint := range secret.Endpoints() {
			if secret.GitUser != "" || forgePresets[endpoint.Host()] != "" {
				hosts = append(hosts, endpoint.Host())
			}
		}
	}
	if len(hosts) == 0 {
		return nil
	}
	// A remote that is a path, or that no secret is for, gets no rule.
	rule, _ := policy.PushRule(p.Project.remote(ctx), agentBranches)
	if host := rule[:max(strings.IndexAny(rule, ":/"), 0)]; !slices.Contains(hosts, host) {
		if rule = "none"; !slices.ContainsFunc(hosts, func(host string) bool { return forgePresets[host] != "" }) {
			return nil
		}
	}
	// On a host that takes no annotations, its profiles decide.
	if _, refused := p.judge(pairs("git.push", "none")); refused == nil && len(p.policy.Summary().Push) == 0 {
		p.Annotate("git.push", rule)
		var err error
		if p.policy, err = p.Policy(); err != nil {
			return fmt.Errorf("with a forge's secret, a sandbox may push only %s to the project's remote (git.push=%s): %w", agentBranches, rule, err)
		}
	}
	for _, host := range hosts {
		if preset := forgePresets[host]; preset != "" && len(p.policy.Summary().Push) > 0 {
			p.consider(pairs("egress.allow", preset))
		}
	}
	return nil
}
