package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/textproto"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

const (
	defaultSecretTTL = 5 * time.Minute
	defaultGitUser   = "x-access-token"
)

var defaultHeaders = []string{"Authorization", "X-Api-Key", "X-Goog-Api-Key"}

// transportHeaders belong to one hop of a request.
var transportHeaders = []string{
	"Connection", "Content-Length", "Host", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection",
	"Te", "Trailer", "Transfer-Encoding", "Upgrade",
}

// service holds the defaults for a secret that is named after it.
type service struct {
	hosts, env, prefix, header string
	noGit                      bool
}

var services = map[string]service{
	subscriptionSecret: {hosts: "api.anthropic.com", env: "CLAUDE_CODE_OAUTH_TOKEN", prefix: "sk-ant-oat01-", noGit: true},

	"anthropic": {hosts: "api.anthropic.com", env: "ANTHROPIC_API_KEY", prefix: "sk-ant-api03-", noGit: true},
	"openai":    {hosts: "api.openai.com", env: "OPENAI_API_KEY CODEX_API_KEY", prefix: "sk-proj-", noGit: true},
	"gemini":    {hosts: "generativelanguage.googleapis.com", env: "GEMINI_API_KEY", prefix: "AIza", noGit: true},
	"github":    {hosts: "github.com api.github.com", env: "GITHUB_TOKEN GH_TOKEN", prefix: "ghp_"},
	"gitlab":    {hosts: "gitlab.com", env: "GITLAB_TOKEN", prefix: "glpat-", header: "Private-Token"},
}

var (
	variableSyntax = lazyregexp.New(`^[A-Za-z_][A-Za-z0-9_]*$`)
	// tokenSyntax is safe in a header, a URL and a shell command.
	tokenSyntax = lazyregexp.New(`^[A-Za-z0-9_.-]{1,64}$`)
)

func (c *Config) readSecret(name string, v value) error {
	s := &Secret{Name: name, Source: v.doc.name}
	var git *bool
	err := v.table(fields{
		"file":                  scalar(&s.File, parseAbsolutePath),
		"command":               array(&s.Command, verbatim),
		"ttl":                   scalar(&s.TTL, parseDuration),
		"hosts":                 list(&s.hosts, c.parseSecretHosts),
		"env":                   list(&s.Env, some(matching(variableSyntax, "the name of a variable"))),
		"headers":               list(&s.Headers, some(parseHeaderName)),
		"prefix":                scalar(&s.Prefix, matching(tokenSyntax, "a prefix of letters, digits, dots, hyphens and underscores")),
		"git_user":              scalar(&s.GitUser, matching(tokenSyntax, "a user name of letters, digits, dots, hyphens and underscores")),
		"git":                   scalar(&git, parseOptionalBool),
		"kubernetes_namespaces": list(&s.namespaces, each(verbatim)),
	})
	if err != nil {
		return err
	}

	known := services[name]
	if s.hosts == nil {
		if s.hosts, err = c.parseSecretHosts(known.hosts); err != nil {
			return v.errorf("%w", err)
		}
	}
	switch {
	case (s.File == "") == (len(s.Command) == 0):
		return v.errorf("set either file or command")
	case s.File == "" && s.Command[0] == "":
		return v.errorf("command names no program")
	case s.File != "" && s.TTL != 0:
		return v.errorf("ttl is for a command, while a file is read at each use; remove it")
	case git != nil && !*git && s.GitUser != "":
		return v.errorf("git_user has no use with git = false; remove one of them")
	case len(s.hosts) == 0:
		return v.errorf("hosts is missing; list where the secret may be sent")
	}
	s.fillIn(known, git)
	if !variableSyntax.MatchString(s.Env[0]) {
		return v.errorf("env is missing; name the variable that holds the placeholder")
	}
	s.index = newRuleSet(s.hosts)
	c.secrets[name] = s
	return nil
}

// fillIn supplies the defaults, from the service that the secret's name or else
// its variable points to.
func (s *Secret) fillIn(known service, git *bool) {
	if len(s.Env) == 0 {
		s.Env = strings.Fields(cmp.Or(known.env, strings.ToUpper(strings.ReplaceAll(s.Name, "-", "_"))))
	}
	for _, other := range services {
		if known == (service{}) && slices.Contains(strings.Fields(other.env), s.Env[0]) {
			known = other
		}
	}
	s.Prefix, s.TTL = cmp.Or(s.Prefix, known.prefix), cmp.Or(s.TTL, defaultSecretTTL)
	if len(s.Headers) == 0 {
		s.Headers = slices.Concat(defaultHeaders, strings.Fields(known.header))
	}
	if git != nil && *git || git == nil && !known.noGit {
		s.GitUser = cmp.Or(s.GitUser, defaultGitUser)
	}
}

func (c *Config) parseSecretHosts(text string) ([]*rule, error) {
	rules, err := privateList.parse(source{cfg: c, name: "a secret's hosts"}, text)
	for _, r := range rules {
		switch {
		case r.host.kind == hostAny:
			return nil, errors.New(`"**" would let the guest send the secret to anyone; name the hosts`)
		case r.udp || r.isHostOnly() || r.ports[0].first != r.ports[0].last || r.endpoint.ports.first == portHTTP:
			return nil, fmt.Errorf("rule %q: a secret is sent only over TLS, to port 443 or to one other port of a remote host", r.text)
		}
	}
	return rules, err
}

// each turns a parser of one entry into a parser of a list.
func each(parse func(string) (string, error)) func(string) ([]string, error) {
	return func(text string) (entries []string, err error) {
		entries = splitList(text)
		for i := range entries {
			if entries[i], err = parse(entries[i]); err != nil {
				return nil, err
			}
		}
		return entries, nil
	}
}

// some is like each, for a list that has a default and so cannot be empty.
func some(parse func(string) (string, error)) func(string) ([]string, error) {
	return func(text string) ([]string, error) {
		if len(splitList(text)) == 0 {
			return nil, errors.New("the list is empty; leave the key out for the default")
		}
		return each(parse)(text)
	}
}

func matching(syntax *lazyregexp.Regexp, what string) func(string) (string, error) {
	return func(text string) (string, error) {
		if !syntax.MatchString(text) {
			return "", fmt.Errorf("%s is not %s", quote(text), what)
		}
		return text, nil
	}
}

func parseHeaderName(text string) (string, error) {
	if !httpguts.ValidHeaderFieldName(text) {
		return "", fmt.Errorf("%s is not the name of a header", quote(text))
	}
	name := textproto.CanonicalMIMEHeaderKey(text)
	if slices.Contains(transportHeaders, name) {
		return "", fmt.Errorf("a secret in %s never reaches the server, since the gateway writes that header itself; name another", name)
	}
	return name, nil
}
