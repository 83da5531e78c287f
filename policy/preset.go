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

// BuiltIn is the source of a preset that no file defines.
const BuiltIn = "built in"

// Preset is a named list of rules, written "@name" in another.
type Preset struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	// Rules is empty for a package registry that has not been detected.
	Rules []string `json:"rules"`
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
		return preset, fmt.Errorf(`the preset %w; run "agentbox preset detect", or define [presets.%s]`, errUndefined, name)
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
	parseAs := list
	if preset.Private && list == publicList {
		parseAs = privateList
	}
	rules, err := parseAs.parse(from, strings.Join(preset.Rules, "\n"))
	for _, r := range rules {
		r.mirror = preset.Private
		if methods != nil && err == nil {
			err = r.narrow(methods, list)
		}
	}
	return rules, err
}

func (c *Config) readPreset(name string, v value) error {
	preset := Preset{Name: name, Description: c.presets[name].Description, Source: v.doc.name}
	err := v.table(fields{
		"description": scalar(&preset.Description, verbatim),
		"private":     scalar(&preset.Private, parseBool),
		"rules": list(&preset.Rules, func(text string) ([]string, error) {
			if slices.ContainsFunc(splitList(text), func(entry string) bool { return entry[0] == '@' }) {
				return nil, errors.New("a preset cannot include another")
			}
			rules, err := privateList.parse(source{cfg: c}, text)
			if err == nil && slices.ContainsFunc(rules, (*rule).isHostOnly) {
				err = errors.New("a preset cannot include localhost")
			}
			return texts(rules), err
		}),
	})
	if err == nil && len(preset.Rules) == 0 {
		err = v.errorf("rules is missing or empty")
	}
	c.presets[name] = preset
	return err
}
