package policy

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

const (
	keyPush  = "git.push"
	branches = "refs/heads/"
	// maxGrants bounds git.push and mcp.tools.
	maxGrants = 1000
)

// grant is one entry of git.push or mcp.tools. It is immutable.
type grant struct {
	server
	repository string // for a push: the path without its first slash and ".git", with wildcards
	name       string // of a ref in full, or of a tool, with wildcards
	text       string // the canonical spelling
	reason     string // "listed in" and its source
}

// server is one host, and its port if that is written.
type server struct {
	host hostPattern
	port uint16
}

func (s server) String() string {
	if s.port == 0 {
		return s.host.String()
	}
	return fmt.Sprintf("%s:%d", s.host, s.port)
}

// hasPort reports whether the server answers on port. One that is on either web port is on both.
func (s server) hasPort(port uint16) bool {
	return port == s.port || isWebPort(port) && isWebPort(cmp.Or(s.port, portHTTPS))
}

func isWebPort(port uint16) bool { return port == portHTTP || port == portHTTPS }

// serverOf returns the server of r as a person would write it.
func serverOf(r Request) server {
	if isWebPort(r.Port) {
		return server{host: r.pattern()}
	}
	return server{r.pattern(), r.Port}
}

// parseServer reads the URL of one server, whose scheme is optional, and returns its path too.
func parseServer(text string) (server, string, error) {
	if scheme, _, found := cutScheme(text); !found {
		text = "https://" + text // so that nothing after an address is read as a prefix length
	} else if schemePorts[scheme] == 0 {
		return server{}, "", fmt.Errorf("the gateway reads only HTTP, so the scheme cannot be %s", quote(scheme))
	}
	e, err := parseEndpoint(text, true)
	switch {
	case err != nil:
		return server{}, "", err
	case e.host.kind != hostExact && !e.host.prefix.IsSingleIP() || e.ports.first != e.ports.last:
		return server{}, "", errors.New("name one host and at most one port, not a pattern")
	case e.host.name.isLocalhost() || e.host.prefix.Addr().IsLoopback():
		return server{}, "", errors.New("requests to localhost cannot be checked; reach the server by a name or address of its own")
	case impliedWebPort(text) != 0:
		return server{host: e.host}, e.path, nil
	}
	return server{e.host, e.ports.first}, e.path, nil
}

// grantsByHost is a list of grants, indexed.
type grantsByHost map[hostPattern][]*grant

func indexGrants(grants []*grant) grantsByHost {
	all := grantsByHost{}
	for _, g := range grants {
		all[g.host] = append(all[g.host], g)
	}
	return all
}

// of returns the grants for the name or the address of r, on any port.
func (all grantsByHost) of(r Request) []*grant {
	if len(all) == 0 {
		return nil
	}
	return slices.Concat(all[hostPattern{name: r.Name}], all[Request{Addr: r.Addr}.pattern()])
}

// addGrants joins two lists. The result is nil only if both are.
func addGrants(a, b []*grant) []*grant {
	if a == nil && b == nil {
		return nil
	}
	seen := map[string]bool{}
	return slices.DeleteFunc(append(append([]*grant{}, a...), b...), func(g *grant) bool {
		again := seen[g.text]
		seen[g.text] = true
		return again
	})
}

func (from source) grants(entries []string, parse func(string) (*grant, error)) ([]*grant, error) {
	if len(entries) > maxGrants {
		return nil, fmt.Errorf("the list has too many rules; the limit is %d", maxGrants)
	}
	grants := []*grant{}
	for _, entry := range entries {
		g, err := parse(entry)
		if err != nil {
			// Not the entry's user and password, which a pasted URL may have.
			return nil, fmt.Errorf("rule %s: %w", quote(entry[strings.LastIndexByte(entry, '@')+1:]), err)
		}
		g.reason = "listed in " + from.name
		grants = append(grants, g)
	}
	return grants, nil
}

// pushes reads git.push. The result is empty, but not nil, where nothing may be pushed.
func (from source) pushes(text string) ([]*grant, error) {
	entries := splitList(text)
	if len(entries) == 1 && strings.EqualFold(entries[0], "none") {
		entries = nil
	}
	return from.grants(entries, parsePush)
}

var (
	// scpSyntax is git's short form of an SSH remote, up to the path.
	scpSyntax  = lazyregexp.New(`^[\w.-]+@([^/:@]+):/?`)
	portSyntax = lazyregexp.New(`:\d+$`)
)

func parsePush(entry string) (*grant, error) {
	entry = scpSyntax.ReplaceAllString(entry, "$1/")
	_, address, _ := cutScheme(entry)
	slash, colon := strings.IndexByte(address, '/'), strings.LastIndexByte(address, ':')
	if slash < 0 || colon < slash {
		return nil, errors.New(`name a repository and its branches, as in "github.com/acme/app:agent/*"; ":*" is every branch`)
	}
	ref := address[colon+1:]
	at, path, err := parseServer(strings.TrimSuffix(entry, ":"+ref))
	if err != nil {
		return nil, err
	}
	patterns, err := parsePathPatterns(path)
	if err != nil {
		return nil, err
	}
	g := &grant{server: at, repository: repositoryName(at.host.name, patterns[0]), name: ref}
	if !strings.HasPrefix(ref, "refs/") {
		g.name = branches + ref
	}
	_, err = parsePathPatterns("/" + escape(g.repository, "%?#"))
	switch {
	case g.repository == "" || err != nil:
		return nil, errors.New(`name a repository, as in "github.com/acme/app:agent/*"`)
	case !ValidRef(strings.ReplaceAll(g.name, "*", "x")):
		return nil, fmt.Errorf(`%s matches no name that git accepts; write a branch such as "main" or "agent/*", or a ref such as "refs/tags/v*"`, quote(ref))
	}
	g.text = spellPush(at, g.repository, g.name)
	return g, nil
}

// PushRule returns the entry of git.push for some branches of the remote that git knows by url. An SSH remote
// stands for the same path over HTTPS, as it does for a sandbox with that host's secret.
func PushRule(url, branches string) (string, error) {
	scheme, rest, hasScheme := cutScheme(trim(url))
	separator := "/"
	if !hasScheme {
		separator = ":"
	}
	authority, path, found := strings.Cut(rest, separator)
	if !found || authority == "" || strings.Contains(authority, "/") {
		return "", errors.New("the remote is not on a server")
	}
	authority = authority[strings.LastIndexByte(authority, '@')+1:]
	if schemePorts[scheme] == 0 {
		authority = portSyntax.ReplaceAllString(authority, "")
	}
	for _, f := range forges {
		if strings.EqualFold(authority, f.ssh) {
			authority = f.host
		}
	}
	g, err := parsePush(authority + "/" + escape(strings.TrimPrefix(path, "/"), ",;:*") + ":" + branches)
	if err != nil {
		return "", err
	}
	return g.text, nil
}

// repositoryName returns the one spelling of a repository's path. Only the known forges are sure to ignore case.
func repositoryName(host Name, path []string) string {
	name := strings.Join(path, "/")
	if forgeOf(host) != nil {
		name = strings.ToLower(name)
	}
	return strings.TrimSuffix(strings.TrimSuffix(name, ".git"), "/")
}

func spellPush(at server, repository, ref string) string {
	if short := strings.TrimPrefix(ref, branches); !strings.HasPrefix(short, "refs/") {
		ref = short
	}
	if strings.HasSuffix(repository, ".git") {
		repository += ".git"
	}
	return at.String() + "/" + escape(repository, "%:?#"+shellSpecial) + ":" + ref
}

// ValidRef reports whether git accepts name as the full name of a ref.
func ValidRef(name string) bool {
	return strings.HasPrefix(name, "refs/") && !strings.HasSuffix(name, ".") && !strings.Contains(name, "..") && !strings.Contains(name, "@{") &&
		!strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r == 0x7f || strings.ContainsRune(`~^:?*[\`, r) }) &&
		!slices.ContainsFunc(strings.Split(name, "/"), func(part string) bool {
			return part == "" || part[0] == '.' || strings.HasSuffix(part, ".lock")
		})
}

const receivePack = "git-receive-pack"

func isRead(method string) bool { return method == "GET" || method == "HEAD" || method == "OPTIONS" }

// isPush reports whether some server might take r for a push.
func isPush(r Request) bool {
	if isRead(r.Method) {
		return false
	}
	all := readings(r.Path)
	return all == nil || slices.ContainsFunc(all, func(path []string) bool {
		return len(path) > 0 && strings.Contains(strings.ToLower(path[len(path)-1]), receivePack)
	})
}

// pushedRepository returns the repository that r pushes to, or "" if servers might differ on that.
func pushedRepository(r Request) string {
	all := readings(r.Path)
	if all == nil || slices.ContainsFunc(all, func(path []string) bool { return !slices.Equal(path, all[0]) }) {
		return ""
	}
	last := len(all[0]) - 1
	if last < 1 || all[0][last] != receivePack {
		return ""
	}
	return repositoryName(r.Name, all[0][:last])
}

// pushesTo returns the entries of git.push for the repository that r pushes to.
func (p *Policy) pushesTo(r Request) []*grant {
	repository := pushedRepository(r)
	return slices.DeleteFunc(p.push.of(r), func(g *grant) bool {
		return repository == "" || !g.hasPort(r.Port) || !pathPattern(strings.Split(g.repository, "/")).matches(strings.Split(repository, "/"), false)
	})
}

// ListsRepository reports whether git.push names any ref of the repository that r pushes to.
func (p *Policy) ListsRepository(r Request) bool { return len(p.pushesTo(r)) > 0 }

// decidePush judges the update of one ref.
func (p *Policy) decidePush(r Request) Decision {
	op, repository := r.Operation, pushedRepository(r)
	switch {
	case repository == "":
		return Decision{Reason: "servers may differ on which repository the path names"}
	case !ValidRef(op.Name):
		return Decision{Reason: "git does not accept that name for a ref"}
	case strings.Trim(op.New, "0") == "":
		return Decision{Reason: "no rule can allow the deletion of a ref"}
	}
	for _, g := range p.pushesTo(r) {
		if segmentMatches(g.name, op.Name) {
			return Decision{Verdict: Allow, Rule: g.text, Reason: g.reason}
		}
	}
	d := Decision{Reason: "no rule allows a push to " + escape(op.Name, "")}
	// The names are the guest's, and people paste the rule into a list in a shell.
	text := spellPush(serverOf(r), repository, op.Name)
	if g, err := parsePush(text); err == nil && g.name == op.Name && g.repository == repository && !strings.Contains(text, "*") && isPlainText(op.Name) {
		d.Fix = Fix{keyPush, text}
	}
	return d
}

// isPlainText reports whether s stays one word, and the same, in a list, a shell and a terminal.
func isPlainText(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool {
		return !unicode.In(r, unicode.Letter, unicode.Digit) && !strings.ContainsRune("._-/+=@#%", r)
	})
}
