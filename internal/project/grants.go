package project

import (
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/policy"
)

// Grant is one thing that a project asks for. Its text is printable.
type Grant struct {
	Key   string `json:"key"`
	Value string `json:"value"`
	// Warning says what is at stake, for a grant that is wider than most.
	Warning string `json:"warning,omitempty"`
}

// warnings are by key, or by key and value.
var warnings = map[string]string{
	"egress.allow-private":    "the sandbox reaches your own network",
	"egress.allow **":         "the sandbox reaches every public host",
	"setup.allow **":          "the sandbox reaches every public host",
	"egress.mode audit":       "the sandbox reaches every public host",
	"ingress":                 "other machines can connect to the sandbox",
	"secrets":                 "the sandbox can act with your credential",
	"setup.secrets":           "the sandbox can act with your credential",
	"workspace raw":           "no write is held, so the sandbox can plant what your host runs",
	"git.push":                "the sandbox can push there, if it has your credential",
	"secrets.exclusive false": "the sandbox can send data to a stranger's account on a secret's hosts",
	"from":                    "the sandbox gets another sandbox's memory and files",
}

// Grants lists all that the project asks for, with presets and secrets spelled out as this host defines them.
func (c *Config) Grants(host *policy.Config) ([]Grant, error) {
	p, err := policy.New(host, policy.Sandbox{Annotations: c.Annotations, HostNetwork: true})
	if err != nil {
		return nil, err
	}
	var grants []Grant
	add := func(key, value, detail string) {
		host := value[strings.LastIndexByte(value, ' ')+1:] // A rule may have methods before it, and a port or a path after.
		if end := strings.IndexAny(host, ":/"); end >= 0 {
			host = host[:end]
		}
		warning := warnings[key] + warnings[key+" "+host]
		if value == "none" {
			warning = ""
		}
		grants = append(grants, Grant{key, escape.Text(value + detail), warning})
	}
	if c.Devcontainer != "" {
		add("image", c.Image, ", from "+c.Devcontainer)
	} else if c.Image != "" {
		add("image", c.Image, "")
	}
	for line := range strings.Lines(c.Setup) {
		if line = strings.TrimSpace(line); line != "" {
			add("setup", line, "")
		}
	}
	// What has a parser is shown as parsed, so that no spelling hides its meaning.
	s := p.Summary()
	rules := map[string][]policy.Entry{"egress.allow": s.Allow, "egress.allow-private": s.AllowPrivate, "egress.deny": s.Deny, "setup.allow": s.SetupAllow}
	single := map[string]string{"egress.mode": s.Mode, "workspace": string(s.Workspace.Mode), "ingress": s.Ingress}
	single["secrets.exclusive"] = strconv.FormatBool(s.Exclusive)
	for _, annotation := range slices.Sorted(maps.Keys(c.Annotations)) {
		key, text := strings.TrimPrefix(annotation, policy.AnnotationPrefix), c.Annotations[annotation]
		entries, isRules := rules[key]
		switch {
		case isRules:
			for _, e := range entries { // The host's default profile has some there too.
				if preset, ok := strings.CutSuffix(e.Source, " in "+key); ok {
					add(key, e.Rule, " ("+preset+")")
				} else if e.Source == key {
					add(key, e.Rule, "")
				}
			}
		case key == "secrets" || key == "setup.secrets":
			for _, secret := range p.Secrets() {
				if slices.Contains(secretName.FindAllString(strings.ToLower(text), -1), secret.Name) {
					add(key, secret.Name, ", sent to "+strings.Join(secret.Hosts(), ", "))
				}
			}
		case single[key] != "":
			add(key, single[key], "")
		default:
			add(key, strings.ReplaceAll(text, "\n", ", "), "")
		}
	}
	return grants, nil
}

var secretName = regexp.MustCompile(`[\w-]+`)

// WriteGrants prints grants. If others were accepted before, it marks what is new, and lists what is gone. Warnings
// come last, where a long list cannot push them off the screen.
func WriteGrants(w io.Writer, grants, before []Grant) {
	setOf := func(list []Grant) map[Grant]bool {
		set := map[Grant]bool{}
		for _, g := range list {
			set[g] = true
		}
		return set
	}
	had, has := setOf(before), setOf(grants)
	for _, g := range before {
		if !has[g] {
			fmt.Fprintf(w, "- %-21s %s\n", g.Key, g.Value)
		}
	}
	for _, g := range grants {
		mark := " "
		if len(before) > 0 && !had[g] {
			mark = "+"
		}
		fmt.Fprintf(w, "%s %-21s %s\n", mark, g.Key, g.Value)
	}
	warned := map[string]bool{}
	for _, g := range grants {
		if g.Warning != "" && !warned[g.Key] {
			warned[g.Key] = true
			fmt.Fprintf(w, "Warning: %s: %s.\n", g.Key, g.Warning)
		}
	}
}
