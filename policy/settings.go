package policy

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"
)

const (
	keyProfile      = "profile"
	keyAllow        = "egress.allow"
	keyAllowPrivate = "egress.allow-private"
	keyDeny         = "egress.deny"
	keyIngress      = "ingress"
	keySetupAllow   = "setup.allow"

	modeEnforce = "enforce"
	modeAsk     = "ask"
	modeAudit   = "audit"
)

// settings is what the annotations, or one profile, say. Slices are shared, so
// they are replaced and never changed in place.
type settings struct {
	profiles                              []string
	allow, allowPrivate, deny, setupAllow []*rule
	mode, askWhen                         string
	askTimeout                            time.Duration
	ingress                               portSet
	secrets, setupSecrets                 []*Secret
	exclusive                             *bool
	push, tools                           []*grant // push is nil unless git.push is set
	setupTimeout, ttl, idle               time.Duration
	from                                  string
	vm                                    VMRequest
	workspace                             Workspace
	// expanded has the lists of workspace, with every reading of each entry.
	expanded Workspace
}

// source is where a value was written.
type source struct {
	cfg     *Config
	name    string // for people: "egress.allow of profile team"
	trusted bool   // in the host's configuration
}

// setting is how one annotation is parsed.
type setting struct {
	set    func(s *settings, value string, from source) error
	isList bool
}

// IsSingleValued reports whether an annotation takes one value, and not a list. It is false for an unknown one.
func IsSingleValued(annotation string) bool {
	s := setters[strings.TrimPrefix(annotation, AnnotationPrefix)]
	return s != nil && !s.isList
}

// setters has each setting, by the key of its annotation without the prefix.
var setters = map[string]*setting{
	keyProfile:      setter(func(s *settings) *[]string { return &s.profiles }, source.profileNames),
	keyAllow:        setter(func(s *settings) *[]*rule { return &s.allow }, publicList.parse),
	keyAllowPrivate: setter(func(s *settings) *[]*rule { return &s.allowPrivate }, privateList.parse),
	keyDeny:         setter(func(s *settings) *[]*rule { return &s.deny }, denyList.parse),
	"egress.mode":   setter(func(s *settings) *string { return &s.mode }, anywhere(parseMode)),
	keyAskTimeout:   setter(func(s *settings) *time.Duration { return &s.askTimeout }, anywhere(parseDuration)),
	keyAskWhen:      setter(func(s *settings) *string { return &s.askWhen }, anywhere(parseAskWhen)),
	keyIngress:      setter(func(s *settings) *portSet { return &s.ingress }, anywhere(parsePortSet)),
	"secrets":       setter(func(s *settings) *[]*Secret { return &s.secrets }, source.secrets),
	keySetupAllow:   setter(func(s *settings) *[]*rule { return &s.setupAllow }, publicList.parse),
	"setup.secrets": setter(func(s *settings) *[]*Secret { return &s.setupSecrets }, source.secrets),
	"setup.timeout": setter(func(s *settings) *time.Duration { return &s.setupTimeout }, anywhere(parseDuration)),
	"vm.cpus":       setter(func(s *settings) *int { return &s.vm.CPUs }, anywhere(parseCPUs)),
	"vm.memory":     setter(func(s *settings) *Size { return &s.vm.Memory }, anywhere(parseMemory)),
	"vm.disk":       setter(func(s *settings) *Size { return &s.vm.Disk }, anywhere(parseDisk)),
	"ttl":           setter(func(s *settings) *time.Duration { return &s.ttl }, anywhere(parseDuration)),
	"idle":          setter(func(s *settings) *time.Duration { return &s.idle }, anywhere(parseDuration)),
	"from":          setter(func(s *settings) *string { return &s.from }, anywhere(ParseSnapshotName)),

	keyExclusive: setter(func(s *settings) **bool { return &s.exclusive }, anywhere(parseOptionalBool)),
	keyPush:      setter(func(s *settings) *[]*grant { return &s.push }, source.pushes),
	keyTools:     setter(func(s *settings) *[]*grant { return &s.tools }, source.tools),

	"workspace":      setter(func(s *settings) *WorkspaceMode { return &s.workspace.Mode }, anywhere(parseWorkspaceMode)),
	"mounts.protect": pathSetter(func(w *Workspace) *[]Glob { return &w.Protect }, ParseGlob),
	"mounts.hide":    pathSetter(func(w *Workspace) *[]Glob { return &w.Hide }, ParseGlob),
	"mounts.scratch": pathSetter(func(w *Workspace) *[]string { return &w.Scratch }, parseScratchPath),
	"mounts.cache":   pathSetter(func(w *Workspace) *[]string { return &w.Cache }, parseScratchPath),
}

func setter[T any](field func(*settings) *T, parse func(source, string) (T, error)) *setting {
	return &setting{isList: reflect.TypeFor[T]().Kind() == reflect.Slice, set: func(s *settings, value string, from source) (err error) {
		*field(s), err = parse(from, value)
		return err
	}}
}

func pathSetter[T any](field func(*Workspace) *[]T, parse func(string) (T, error)) *setting {
	return &setting{isList: true, set: func(s *settings, value string, _ source) (err error) {
		if *field(&s.expanded), err = parsePaths(splitWords, parse)(value); err != nil {
			return err
		}
		*field(&s.workspace), err = parsePaths(func(entry string) []string { return []string{trim(entry)} }, parse)(value)
		return err
	}}
}

// anywhere adapts a parser to which the source makes no difference.
func anywhere[T any](parse func(string) (T, error)) func(source, string) (T, error) {
	return func(_ source, text string) (T, error) { return parse(text) }
}

// add lays other over s: lists add up, and other's single values win.
func (s *settings) add(other *settings) {
	s.allow = slices.Concat(s.allow, other.allow)
	s.allowPrivate = slices.Concat(s.allowPrivate, other.allowPrivate)
	s.deny = slices.Concat(s.deny, other.deny)
	s.setupAllow = slices.Concat(s.setupAllow, other.setupAllow)
	s.secrets = slices.Concat(s.secrets, other.secrets)
	s.setupSecrets = slices.Concat(s.setupSecrets, other.setupSecrets)
	s.push, s.tools = addGrants(s.push, other.push), addGrants(s.tools, other.tools)
	if s.exclusive == nil || !*s.exclusive {
		s.exclusive = other.exclusive
	}
	s.ingress = s.ingress.add(other.ingress)
	s.workspace.add(other.workspace)
	s.expanded.add(other.expanded)
	s.mode = cmp.Or(other.mode, s.mode)
	s.askWhen, s.askTimeout = cmp.Or(other.askWhen, s.askWhen), cmp.Or(other.askTimeout, s.askTimeout)
	s.setupTimeout = cmp.Or(other.setupTimeout, s.setupTimeout)
	s.ttl, s.idle, s.from = cmp.Or(other.ttl, s.ttl), cmp.Or(other.idle, s.idle), cmp.Or(other.from, s.from)
	s.vm = VMRequest{cmp.Or(other.vm.CPUs, s.vm.CPUs), cmp.Or(other.vm.Memory, s.vm.Memory), cmp.Or(other.vm.Disk, s.vm.Disk)}
}

func (s *settings) allowed() []*rule { return slices.Concat(s.allow, s.allowPrivate, s.setupAllow) }

func parseMode(text string) (string, error) {
	return parseChoice(text, modeEnforce, modeAsk, modeAudit)
}

// parseChoice reads one of modes, which are in order of safety. Only the safest is ever suggested.
func parseChoice(text string, modes ...string) (string, error) {
	mode := strings.ToLower(trim(text))
	if slices.Contains(modes, mode) {
		return mode, nil
	}
	advice := advise(mode, "", modes, func(word, choice string) bool {
		return choice == modes[0] && (isMisspelling(word, choice) || slices.Contains(modeSynonyms[choice], word))
	})
	return "", fmt.Errorf("%s is not a mode; %s", quote(trim(text)), advice)
}

// modeSynonyms are what other tools call the safest modes.
var modeSynonyms = map[string][]string{
	string(ReadOnly): {"ro", ":ro", "r", "r/o", "read"},
	modeEnforce:      {"enforcing", "block", "deny", "strict"},
}
