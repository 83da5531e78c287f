package policy

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// Agent is an [agents.NAME] table: a program that "agentbox run" knows how to install and start. It grants
// nothing by itself, since it becomes annotations. It must not be modified.
type Agent struct {
	Name string
	// Command starts it. The user's arguments follow.
	Command []string
	// Package is the npm package that has the command's program, or empty if the image must have it.
	Package string
	// Check has arguments with which a sound install of the program exits with 0, or none.
	Check []string
	Env   map[string]string
	// Files are the settings that it needs on its first run, by their paths in the home directory.
	Files map[string]string
	// Copy lists the user's own instructions and skills, by their paths in the home directory.
	Copy []string
	// Allow has the rules for its API. Telemetry has those that are denied without a word.
	Allow, Telemetry []string
	// Optional has rules that it can do without, and so gets only if the host's limits admit them.
	Optional []string
	// Secrets are the credentials that it can use, the preferred one first. It gets one of them.
	Secrets []string
	// Source is the file that last defined it, or [BuiltIn].
	Source string
}

// Agents returns the host's agents, built-in ones included, by name.
func (c *Config) Agents() []Agent {
	all := builtinAgents()
	maps.Copy(all, c.agents)
	return slices.SortedFunc(maps.Values(all), func(a, b Agent) int { return strings.Compare(a.Name, b.Name) })
}

// Agent returns the agent of the given name.
func (c *Config) Agent(name string) (Agent, error) {
	var names []string
	for _, a := range c.Agents() {
		if strings.EqualFold(a.Name, name) {
			return a, nil
		}
		names = append(names, a.Name)
	}
	return Agent{}, fmt.Errorf("there is no agent %s; %s", quote(name), suggest(name, "", slices.Values(names)))
}

// SecretFor returns which of the agent's secrets a credential is, by how it starts. If that does not tell, it is the last.
func (a Agent) SecretFor(value string) string {
	for _, name := range a.Secrets {
		if prefix := services[name].prefix; prefix != "" && strings.HasPrefix(value, strings.TrimRight(prefix, "0123456789-")) {
			return name
		}
	}
	return a.Secrets[len(a.Secrets)-1]
}

// KeyOf returns the sandbox's secret that an agent would use, or nil: one that the agent lists, or another in the same variable.
func (p *Policy) KeyOf(a Agent) *Secret {
	for _, name := range a.Secrets {
		variables := strings.Fields(services[name].env)
		if defined := p.cfg.secrets[name]; defined != nil {
			variables = defined.Env
		}
		for _, s := range p.Secrets() {
			if slices.ContainsFunc(s.Env, func(variable string) bool { return slices.Contains(variables, variable) }) {
				return s
			}
		}
	}
	return nil
}

// packageSyntax is an npm package's name, with a version, range or tag if any.
var packageSyntax = lazyregexp.New(`^(@[a-z0-9][\w.-]*/)?[a-z0-9][\w.-]*(@[\w.^~*+<>=-]+)?$`)

// readAgent reads one definition. Its keys replace those of an earlier one, except that env and files add to them.
func (c *Config) readAgent(name string, v value) error {
	a, defined := c.agents[name]
	if !defined {
		a = builtinAgents()[name]
	}
	a.Name, a.Source = name, v.doc.name
	err := v.table(fields{
		"command":   array(&a.Command, verbatim),
		"package":   scalar(&a.Package, parsePackage),
		"check":     array(&a.Check, verbatim),
		"env":       textTable(&a.Env, matching(variableSyntax, "the name of a variable")),
		"files":     textTable(&a.Files, parseHomePath),
		"copy":      array(&a.Copy, parseHomePath),
		"allow":     list(&a.Allow, c.ruleTexts(publicList)),
		"optional":  list(&a.Optional, c.ruleTexts(publicList)),
		"telemetry": list(&a.Telemetry, c.ruleTexts(denyList)),
		"secrets":   list(&a.Secrets, each(parseSecretName)),
	})
	switch {
	case err != nil:
		return err
	case len(a.Command) == 0 || a.Command[0] == "":
		return v.errorf(`command is missing; write one like ["my-agent", "--yes"]`)
	case strings.ContainsAny(a.Command[0], " \t="):
		return v.errorf(`%s is not the name of a program; write each word apart, as in ["my-agent", "--yes"], and variables in env`, quote(a.Command[0]))
	case a.Package != "" && strings.Contains(a.Command[0], "/"):
		return v.errorf(`with a package, command starts with the bare name of one of its programs; for a program of the image, write package = ""`)
	}
	c.agents[name] = a
	return nil
}

var imageSyntax = lazyregexp.New(`^[\w\[][\w.:/@\]-]*$`)

func parseImage(text string) (string, error) {
	return matching(imageSyntax, `the name of an image, such as "node:24"`)(trim(text))
}

func parsePackage(text string) (string, error) {
	if text = trim(text); text == "" {
		return "", nil
	}
	return matching(packageSyntax, `an npm package, such as "@acme/agent" or "@acme/agent@1.2.3"`)(text)
}

func parseSecretName(text string) (string, error) {
	return matching(labelSyntax, "the name of a secret")(strings.ToLower(text))
}

func parseHomePath(text string) (string, error) {
	name := path.Clean(strings.TrimPrefix(text, "~/"))
	if !fs.ValidPath(name) || name == "." || name == "~" {
		return "", fmt.Errorf(`%s is not a path inside the home directory; write one like ".my-agent/skills"`, quote(text))
	}
	return name, nil
}

// ruleTexts returns a parser that checks a list of rules, and keeps its presets unexpanded.
func (c *Config) ruleTexts(kind listKind) func(string) ([]string, error) {
	return func(text string) (entries []string, err error) {
		// A preset that the host has yet to detect fails only the agent that needs it.
		if _, err := kind.parse(source{cfg: c}, text); err != nil && !errors.Is(err, errUndefined) {
			return nil, err
		}
		methods := ""
		for _, entry := range splitList(text) {
			if looksLikeMethods(entry) {
				methods += entry + " "
			} else {
				entries, methods = append(entries, methods+entry), ""
			}
		}
		return entries, nil
	}
}

// textTable returns a function that adds a table of strings to dst.
func textTable(dst *map[string]string, parseKey func(string) (string, error)) func(value) error {
	return func(v value) error {
		if *dst == nil {
			*dst = map[string]string{}
		}
		return v.each(func(key string, entry value) (err error) {
			if key, err = parseKey(key); err != nil {
				return entry.errorf("%w", err)
			}
			(*dst)[key], err = entry.text()
			return err
		})
	}
}
