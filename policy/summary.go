package policy

import (
	"cmp"
	"slices"
	"strings"
)

// Summary is the effective policy, for people and for JSON.
type Summary struct {
	Profiles     []string `json:"profiles,omitempty"`
	Mode         string   `json:"mode"`
	AskWhen      string   `json:"ask_when,omitempty"`
	AskTimeout   string   `json:"ask_timeout,omitempty"`
	Allow        []Entry  `json:"allow,omitempty"`
	AllowPrivate []Entry  `json:"allow_private,omitempty"`
	Deny         []Entry  `json:"deny,omitempty"`
	SetupAllow   []Entry  `json:"setup_allow,omitempty"`
	Secrets      []string `json:"secrets,omitempty"`
	SetupSecrets []string `json:"setup_secrets,omitempty"`
	Exclusive    bool     `json:"secrets_exclusive,omitempty"`
	// Push has the one rule "none" where git.push is set and lists nothing.
	Push      []Entry   `json:"git_push,omitempty"`
	Tools     []Entry   `json:"mcp_tools,omitempty"`
	Ingress   string    `json:"ingress"`
	Workspace Workspace `json:"workspace"`
	TTL       string    `json:"ttl,omitempty"`
	Idle      string    `json:"idle,omitempty"`
	From      string    `json:"from,omitempty"`
	Warnings  []string  `json:"warnings,omitempty"`
}

// Entry is a rule and where it came from, such as "@github in egress.allow".
type Entry struct {
	Rule   string `json:"rule"`
	Source string `json:"source"`
}

// Summary returns the policy as it stands, with presets and profiles expanded.
func (p *Policy) Summary() Summary {
	s := Summary{
		Profiles:     slices.Clone(p.set.profiles),
		Mode:         cmp.Or(p.set.mode, modeEnforce),
		Allow:        entries(p.set.allow),
		AllowPrivate: entries(p.set.allowPrivate),
		Deny:         entries(p.set.deny),
		SetupAllow:   entries(p.set.setupAllow),
		Secrets:      secretNames(p.set.secrets),
		SetupSecrets: secretNames(p.set.setupSecrets),
		Exclusive:    p.set.exclusive != nil && *p.set.exclusive,
		Push:         grantEntries(p.set.push),
		Tools:        grantEntries(p.set.tools),
		Ingress:      p.ingress().String(),
		Workspace:    p.Workspace(),
		TTL:          FormatDuration(p.TTL()),
		Idle:         FormatDuration(p.Idle()),
		From:         p.From(),
		Warnings:     p.Warnings(),
	}
	if p.set.mode == modeAsk {
		s.AskWhen, s.AskTimeout = cmp.Or(p.set.askWhen, askAlways), FormatDuration(p.AskTimeout())
	}
	return s
}

func entries(rules []*rule) (all []Entry) {
	for _, r := range rules {
		all = append(all, Entry{r.text, strings.TrimPrefix(r.reason, "listed in ")})
	}
	return all
}

func grantEntries(grants []*grant) (all []Entry) {
	if grants != nil && len(grants) == 0 {
		return []Entry{{"none", keyPush}}
	}
	for _, g := range grants {
		all = append(all, Entry{g.text, strings.TrimPrefix(g.reason, "listed in ")})
	}
	return all
}

func secretNames(secrets []*Secret) (names []string) {
	for _, s := range sortSecrets(slices.Clone(secrets)) {
		names = append(names, s.Name)
	}
	return names
}
