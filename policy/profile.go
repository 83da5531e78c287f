package policy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// profile is a named set of settings.
type profile struct {
	settings
	namespaces nameLimit
	// unusable is why no sandbox can have the profile yet. It must not stop the
	// host's other sandboxes, so it waits until one asks.
	unusable error
}

// builtinProfiles gives each coding agent its vendor's hosts, and the secret of
// that name if the host has one.
var builtinProfiles = map[string]struct{ allow, secret string }{
	"claude":  {"@anthropic @claude-code", "anthropic"},
	"codex":   {"@openai @codex", "openai"},
	"gemini":  {"@gemini @gemini-cli", "gemini"},
	NoProfile: {},
}

// NoProfile is the built-in profile that grants nothing. A sandbox that names it goes without the default profile's grants.
const NoProfile = "none"

func (from source) profileNames(text string) ([]string, error) {
	names := splitNames(text)
	for _, name := range names {
		if _, builtin := builtinProfiles[name]; !builtin && from.cfg.profiles[name] == nil {
			all := slices.AppendSeq(slices.Collect(maps.Keys(from.cfg.profiles)), maps.Keys(builtinProfiles))
			return nil, fmt.Errorf("there is no profile %s; %s", quote(name), suggest(name, "", slices.Values(all)))
		}
	}
	return names, nil
}

// addProfiles adds the profiles that a sandbox names, or else the default one.
func (p *Policy) addProfiles(names []string, s Sandbox) error {
	for _, name := range names {
		// Where annotations are refused, the default profile's single values are binding, and the empty one would shed them.
		isEmpty := name == NoProfile && p.cfg.profiles[name] == nil && !p.cfg.limits.onlyProfiles
		if name != p.cfg.defaultProfile && !isEmpty && !p.cfg.limits.profiles.allows(name) {
			return fmt.Errorf("the profile %q is not in this host's limits.profiles", name)
		}
		if own := p.cfg.profiles[name]; own != nil && s.Pod && !own.namespaces.allows(s.Namespace) {
			return fmt.Errorf("the profile %q is not for pods in the namespace %q; add that to its kubernetes_namespaces", name, s.Namespace)
		}
	}
	implied := len(names) == 0 && p.cfg.defaultProfile != ""
	if implied {
		names = []string{p.cfg.defaultProfile}
	} else if standard := p.cfg.profiles[p.cfg.defaultProfile]; standard != nil && !slices.Contains(names, p.cfg.defaultProfile) {
		p.set.deny, p.set.push, p.set.tools, p.set.exclusive = standard.deny, standard.push, standard.tools, standard.exclusive
		p.set.workspace = Workspace{Protect: standard.workspace.Protect, Hide: standard.workspace.Hide}
		p.set.expanded = Workspace{Protect: standard.expanded.Protect, Hide: standard.expanded.Hide}
	}

	for _, name := range names {
		set, err := p.cfg.profile(name, s)
		if err != nil {
			return err
		}
		p.set.add(set)
	}
	p.set.profiles = names
	if implied {
		// A pod that asked for nothing must start, though it gets no secret.
		p.set.secrets, p.set.setupSecrets = p.keepGranted(p.set.secrets, s), p.keepGranted(p.set.setupSecrets, s)
	}
	return nil
}

func (p *Policy) keepGranted(secrets []*Secret, s Sandbox) []*Secret {
	return slices.DeleteFunc(slices.Clone(secrets), func(secret *Secret) bool {
		err := secret.checkPod(s)
		if err != nil {
			p.skipped = append(p.skipped, err.Error())
		}
		return err != nil
	})
}

// profile returns the settings of a profile that is known to exist.
func (c *Config) profile(name string, s Sandbox) (*settings, error) {
	if own := c.profiles[name]; own != nil {
		return &own.settings, own.unusable
	}
	builtin := builtinProfiles[name]
	allow, err := publicList.parse(source{cfg: c, name: keyAllow + " of profile " + name}, builtin.allow)
	set := &settings{allow: allow}
	names := []string{builtin.secret}
	if name == "claude" {
		names = append(names, subscriptionSecret) // preferSubscription keeps one of the two.
	}
	for _, name := range names {
		if secret := c.secrets[name]; secret != nil && secret.checkPod(s) == nil && c.limits.secrets.allows(name) {
			set.secrets = append(set.secrets, secret)
		}
	}
	return set, err
}

func (c *Config) readProfile(name string, v value) error {
	p := new(profile)
	c.profiles[name] = p
	known := fields{"kubernetes_namespaces": list(&p.namespaces, parseNameLimit)}
	for key, setting := range setters {
		if key == keyProfile {
			continue
		}
		known[key] = func(v value) error {
			text, err := v.joined()
			if err != nil {
				return err
			}
			if err = setting.set(&p.settings, text, source{c, key + " of profile " + name, true}); err == nil {
				return nil
			}
			// A deny list that is missing would fail open, so it cannot wait.
			if errors.Is(err, errUndefined) && key != keyDeny {
				p.unusable = v.errorf("%w", err)
				return nil
			}
			return v.errorf("%w", err)
		}
	}
	return v.dottedTable("", known)
}

// dottedTable is like table, for keys such as "egress.allow" that TOML may have
// made into nested tables.
func (v value) dottedTable(prefix string, known fields) error {
	return v.each(func(key string, entry value) error {
		key = prefix + key
		// "secrets" is both a list and the start of another key.
		if _, isTable := entry.raw.(map[string]any); isTable && key == "secrets" {
			return entry.dottedTable(key+".", known)
		}
		if read, ok := known[key]; ok {
			delete(known, key) // or a quoted "egress.deny" could replace a nested one
			return read(entry)
		}
		if table, ok := entry.raw.(map[string]any); ok && len(table) > 0 && !strings.Contains(key, ".") {
			return entry.dottedTable(key+".", known)
		}
		return entry.errorf("unknown or repeated key; %s", suggest(key, "", maps.Keys(known)))
	})
}
