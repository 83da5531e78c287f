// Package mirrors finds the package registries that this host uses, by asking its
// own package managers. It contacts none of them.
package mirrors

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/policy"
)

// Finding is what one package manager says.
type Finding struct {
	// Preset is the name of the preset that it feeds.
	Preset string
	// Rules allow its registries. If there are none, Err says why.
	Rules []string
	Err   error
}

// Find asks each package manager that is installed. Under sudo it asks those of the user who ran sudo.
func Find(ctx context.Context) []Finding {
	var findings []Finding
	who, accountErr := caller.Get()
	for _, manager := range managers {
		if accountErr != nil {
			findings = append(findings, Finding{Preset: manager.preset, Err: accountErr})
			continue
		}
		urls, err := manager.registries(ctx, account{who})
		f := Finding{Preset: manager.preset, Rules: rulesFor(urls), Err: err}
		if err == nil && len(f.Rules) == 0 {
			f.Err = errors.New("it is not set to use a remote registry of its own")
		}
		findings = append(findings, f)
	}
	return findings
}

// rulesFor keeps only the host and port of each URL, and so none of its credentials.
func rulesFor(urls []string) (rules []string) {
	for _, text := range urls {
		u, err := url.Parse(text)
		if err != nil || u.Scheme != "http" && u.Scheme != "https" {
			continue
		}
		target, err := policy.ParseRequest(u.Scheme + "://" + u.Host)
		if err != nil || target.Host() == "localhost" || target.Addr.IsLoopback() {
			continue
		}
		rules = append(rules, strings.TrimSuffix(strings.TrimSuffix(target.String(), ":443"), ":80"))
	}
	slices.Sort(rules)
	return slices.Compact(rules)
}
