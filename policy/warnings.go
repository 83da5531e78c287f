package policy

import (
	"fmt"
	"path"
	"slices"
	"strings"
)

// maxNotices keeps a long list of doubtful rules from burying a program's own output.
const maxNotices = 10

// Words that stand for every host, or for no host, in other tools' lists.
var (
	wordsForAll  = []string{"all", "any", "anything", "everything", "internet", "public", "true", "yes", "on", "allow"}
	wordsForNone = []string{"none", "nothing", "null", "nil", "false", "no", "off", "deny"}
)

// Notices returns the sentences that the user should see when the sandbox starts: the first few
// [Policy.Warnings], and a count of the rest.
func (p *Policy) Notices() []string {
	all := p.Warnings()
	if len(all) <= maxNotices {
		return all
	}
	return append(all[:maxNotices], fmt.Sprintf(`the policy has %d more warnings, which "agentbox policy show" lists`, len(all)-maxNotices))
}

// Warnings describes what is valid but probably not meant.
func (p *Policy) Warnings() []string {
	return slices.Concat(p.skipped, p.nameWarnings(), p.ruleWarnings(), p.pathWarnings(), p.denyWarnings(), p.secretWarnings(), p.grantWarnings(),
		scratchWarnings("mounts.scratch", p.set.expanded.Scratch), scratchWarnings("mounts.cache", p.set.expanded.Cache))
}

// nameWarnings describes the rules that are a bare word. Such a rule is valid, since a container's name
// or a search domain may make a host of it, but it is more often a preset or a keyword gone wrong.
func (p *Policy) nameWarnings() (warnings []string) {
	lists := [][]*rule{publicList: slices.Concat(p.set.allow, p.set.setupAllow), privateList: p.set.allowPrivate, denyList: p.set.deny}
	for list, rules := range lists {
		for _, r := range rules {
			if advice := p.adviseOnWord(r, listKind(list)); advice != "" {
				warnings = append(warnings, fmt.Sprintf("the rule %q, %s, matches only a host named %q; %s", r.text, r.reason, r.host.name, advice))
			}
		}
	}
	return warnings
}

// adviseOnWord returns what to write instead of r, or "" if r is not a doubtful word.
func (p *Policy) adviseOnWord(r *rule, list listKind) string {
	word := r.host.name.s
	if r.host.kind != hostExact || strings.Contains(word, ".") || !r.endpoint.ports.isZero() || r.mirror || r.live {
		return ""
	}
	_, isPreset := p.cfg.presets[word]
	switch {
	case slices.Contains(wordsForAll, word) && list == denyList:
		return `to deny every host, write "**"`
	case slices.Contains(wordsForAll, word):
		return `list the hosts that the sandbox needs, or write "**" for any host`
	case slices.Contains(wordsForNone, word):
		return "for no host, leave the list empty"
	case list == privateList:
		return "" // Containers have names such as "gitlab".
	case isPreset:
		return fmt.Sprintf("for the preset, write %q", "@"+word)
	case list == publicList:
		return "write the host's full name, or move a private host to " + keyAllowPrivate
	}
	return ""
}

// ruleWarnings describes the allow rules that have no effect.
func (p *Policy) ruleWarnings() (warnings []string) {
	allPlain := groupByHost(without(slices.Concat(p.set.allow, p.set.allowPrivate), (*rule).isHTTP))
	for _, r := range p.set.allowed() {
		if r.endpoint.ports == (portRange{portDNS, portDNS}) && r.host.name != localhost {
			warnings = append(warnings, fmt.Sprintf("the rule %q reaches no nameserver: the gateway answers port 53 itself, for the names that are allowed", r.text))
		}
		if !r.isHTTP() {
			continue
		}
		if slices.Contains(r.methods, methodConnect) {
			warnings = append(warnings, fmt.Sprintf("the rule %q allows no CONNECT: %s", r.text, reasonConnect))
		}
		plain := allPlain.covering(r.host)
		if i := slices.IndexFunc(plain, r.overlaps); i >= 0 && !p.narrowsPlainRules(Request{Name: r.host.name, Addr: r.host.prefix.Addr()}) {
			warnings = append(warnings, fmt.Sprintf("the rule %q outweighs the HTTP rule %q: every method and path is allowed", plain[i].text, r.text))
		}
	}
	return warnings
}

// pathWarnings describes the HTTP rules whose path was probably meant to cover the whole host.
func (p *Policy) pathWarnings() (warnings []string) {
	for _, r := range slices.Concat(p.set.allowed(), p.set.deny) {
		switch {
		case r.path == "/*":
			warnings = append(warnings, fmt.Sprintf(`the rule %q, %s, matches only paths of one segment; for every path, leave "/*" out`, r.text, r.reason))
		case r.methods == nil && isProtocolSuffix(r.path):
			warnings = append(warnings, fmt.Sprintf(`the rule %q, %s, is an HTTP rule for the path %s; a protocol follows a port, as in "%s:2222%[3]s"`,
				r.text, r.reason, r.path, r.host))
		}
	}
	return warnings
}

// denyWarnings describes the hosts that are denied on port 80, and that only a wider rule allows on 443.
func (p *Policy) denyWarnings() (warnings []string) {
	for _, r := range p.set.deny {
		if r.live || r.udp || r.isHTTP() || r.host.kind != hostExact || r.endpoint.ports != (portRange{portHTTP, portHTTP}) {
			continue
		}
		if d := p.Decide(Request{Name: r.host.name, Port: portHTTPS}); d.Verdict == WouldDeny || d.Permits() && strings.HasPrefix(d.Rule, "*") {
			warnings = append(warnings, fmt.Sprintf("the rule %q, %s, denies only plain HTTP, and HTTPS is still allowed; to deny the host, write %q",
				r.text, r.reason, r.host))
		}
	}
	return warnings
}

// secretWarnings describes the secrets that can go nowhere.
func (p *Policy) secretWarnings() (warnings []string) {
	allowed := p.set.allowed()
	for _, s := range p.Secrets() {
		reachable := slices.ContainsFunc(s.hosts, func(host *rule) bool { return slices.ContainsFunc(allowed, host.overlaps) })
		if !reachable && !p.isOpenEnded() {
			warnings = append(warnings, fmt.Sprintf("the secret %q grants no egress, and none of its hosts is allowed: %s", s.Name, strings.Join(s.Hosts(), ", ")))
		}
	}
	return warnings
}

// scratchWarnings describes the entries that were read both as one path and as several. What is written to
// a scratch path is lost, so nobody may get one unawares.
func scratchWarnings(setting string, all []string) (warnings []string) {
	for i, entry := range all {
		paths := splitWords(entry)[1:]
		if len(paths) > 1 && i+1 < len(all) && all[i+1] == path.Clean(paths[0]) {
			warnings = append(warnings, fmt.Sprintf(`%s takes %s both as one path and as %d; separate paths with commas, `+
				`and put "\" before a space in a name`, setting, quote(entry), len(paths)))
		}
	}
	return warnings
}

// noteMissingSecrets records each built-in profile that leaves its agent without a key. That is no
// error, since the user may sign in instead.
func (p *Policy) noteMissingSecrets(s Sandbox) {
	for _, profile := range p.set.profiles {
		name := builtinProfiles[profile].secret
		if name == "" || p.cfg.profiles[profile] != nil || p.hasSecretFor(name) {
			continue
		}
		var cause string
		switch secret := p.cfg.secrets[name]; {
		case !p.cfg.limits.secrets.allows(name):
			cause = fmt.Sprintf("the secret %q is not in this host's limits.secrets", name)
		case secret != nil:
			cause = fmt.Sprint(secret.checkPod(s))
		case s.Pod:
			cause = fmt.Sprintf(`the node has no secret %q; set it there with "sudo agentbox secret set %s --kubernetes-namespace %s"`, name, name, escape(s.Namespace, `"`))
		default:
			cause = fmt.Sprintf(`this host has no secret %q; set it with "sudo agentbox secret set %s"`, name, name)
		}
		p.skipped = append(p.skipped, fmt.Sprintf("the profile %q starts with no API key: %s", profile, cause))
	}
}

// hasSecretFor reports whether the sandbox has the secret of a known service, or another for its host.
func (p *Policy) hasSecretFor(service string) bool {
	host, _, _ := strings.Cut(services[service].hosts, " ")
	return slices.Contains(secretNames(p.Secrets()), service) || len(p.SecretsFor(Request{Name: Name{host}, Port: portHTTPS})) > 0
}
