package policy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// errUndefined marks a name that is valid, but that this host has yet to define.
var errUndefined = errors.New("is not set up on this host")

// BuiltIn is the source of a preset that comes with agentbox.
const BuiltIn = "built in"

// Preset is a named list of rules, written "@name" in another.
type Preset struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	// Rules is empty for a package registry that has neither a default nor a mirror.
	Rules []string `json:"rules"`
	// Mirrors are those of Rules that were added as the host's mirrors. They may
	// land on private addresses even if the preset is not Private.
	Mirrors []string `json:"mirrors,omitempty"`
	// Private lets the rules land on private addresses in any list, as a
	// company's own mirror needs.
	Private bool `json:"private"`
	// Source is the file that defines the preset, or [BuiltIn].
	Source string `json:"source"`
}

// Presets returns the presets of the host, built-in ones included, by name.
func (c *Config) Presets() []Preset {
	return slices.SortedFunc(maps.Values(c.presets), func(a, b Preset) int { return strings.Compare(a.Name, b.Name) })
}

// Preset returns the preset of the given name, with or without its "@".
func (c *Config) Preset(name string) (Preset, error) {
	name = strings.ToLower(strings.TrimPrefix(name, "@"))
	preset, ok := c.presets[name]
	switch {
	case !ok:
		return preset, fmt.Errorf("there is no such preset; %s", suggest(name, "@", maps.Keys(c.presets)))
	case len(preset.Rules) == 0:
		return preset, fmt.Errorf(`the preset %w, and this build of agentbox has no default for it; run "agentbox preset detect", or define [presets.%s]`, errUndefined,
			strings.TrimSuffix(name, "-install"))
	}
	return preset, nil
}

// expand returns the rules of a preset, narrowed to methods if there are any.
func (list listKind) expand(from source, name string, methods []string) ([]*rule, error) {
	preset, err := from.cfg.Preset(name)
	if err != nil {
		return nil, err
	}
	from.name = "@" + preset.Name + " in " + from.name
	public, private := preset.Rules[:len(preset.Rules)-len(preset.Mirrors)], preset.Mirrors
	if preset.Private {
		public, private = nil, preset.Rules
	}
	rules, err := list.parse(from, strings.Join(public, "\n"))
	if err != nil {
		return nil, err
	}
	parseAs := list
	if list == publicList {
		parseAs = privateList
	}
	mirrors, err := parseAs.parse(from, strings.Join(private, "\n"))
	for _, r := range mirrors {
		r.mirror = true
	}
	rules = append(rules, mirrors...)
	for _, r := range rules {
		if methods != nil && err == nil {
			err = r.narrow(methods, list)
		}
	}
	return rules, err
}

// readPreset reads one definition. Its rules replace the preset, and its mirrors add to it.
func (c *Config) readPreset(name string, v value) error {
	earlier := c.presets[name]
	preset := Preset{Name: name, Description: earlier.Description, Source: v.doc.name}
	var mirrors []string
	err := v.table(fields{
		"description": scalar(&preset.Description, verbatim),
		"private":     scalar(&preset.Private, parseBool),
		"rules":       list(&preset.Rules, c.parsePresetRules),
		"mirrors":     list(&mirrors, c.parsePresetRules),
	})
	switch {
	case err != nil:
		return err
	case len(preset.Rules) > 0:
	case len(mirrors) == 0:
		return v.errorf("rules is missing or empty")
	case preset.Private:
		return v.errorf("private applies to rules, and there are none; mirrors may always be private")
	default:
		preset.Rules, preset.Mirrors, preset.Private = earlier.Rules, earlier.Mirrors, earlier.Private
	}
	preset.Rules, preset.Mirrors = slices.Concat(preset.Rules, mirrors), slices.Concat(preset.Mirrors, mirrors)
	c.presets[name] = preset
	return nil
}

func (c *Config) parsePresetRules(text string) ([]string, error) {
	if slices.ContainsFunc(splitList(text), func(entry string) bool { return entry[0] == '@' }) {
		return nil, errors.New("a preset cannot include another")
	}
	rules, err := privateList.parse(source{cfg: c}, text)
	if err == nil && slices.ContainsFunc(rules, (*rule).isHostOnly) {
		err = errors.New("a preset cannot include localhost")
	}
	return texts(rules), err
}
