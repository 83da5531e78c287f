package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

const keyTools = "mcp.tools"

// toolSyntax is that of a tool's name, with wildcards.
var toolSyntax = lazyregexp.New(`^[A-Za-z0-9_./*-]{1,256}$`)

func (from source) tools(text string) ([]*grant, error) {
	entries := splitList(text)
	if len(entries) == 0 {
		return nil, errors.New(`the list is empty, and so would limit no server; write "mcp.example.com:search_*", or leave the key out`)
	}
	return from.grants(entries, parseTool)
}

func parseTool(entry string) (*grant, error) {
	colon := strings.LastIndexByte(entry, ':')
	name := entry[colon+1:]
	if colon < 0 || strings.HasPrefix(name, "//") || isNumber(strings.Split(name, "/")[0]) {
		return nil, errors.New(`name a server and a tool in each entry, as in "mcp.example.com:search_*,mcp.example.com:fetch"`)
	}
	at, path, err := parseServer(entry[:colon])
	switch {
	case err != nil:
		return nil, err
	case len(path) > 1:
		return nil, errors.New("the rule covers every path of the server, since another might lead to the same tools; leave the path out")
	case !toolSyntax.MatchString(name):
		return nil, errors.New(`a tool's name has letters, digits, "_", "-", "." and "/", and "*" matches any of them`)
	}
	return &grant{server: at, name: name, text: at.String() + ":" + name}, nil
}

// toolsFor returns the entries of mcp.tools for the destination of r. One without a port is for every port.
func (p *Policy) toolsFor(r Request) []*grant {
	if grants := slices.DeleteFunc(p.tools.of(r), func(g *grant) bool { return g.port != 0 && !g.hasPort(r.Port) }); len(grants) > 0 {
		return grants
	}
	return nil
}

func (p *Policy) decideTool(r Request) Decision {
	name, grants := r.Operation.Name, p.toolsFor(r)
	isValid := toolSyntax.MatchString(name) && !strings.Contains(name, "*")
	for _, g := range grants {
		// Only "*" alone covers an unusual name, which a server might cut or resolve to another.
		if g.name == "*" || isValid && !strings.Contains(name, "..") && segmentMatches(g.name, name) || isValid && g.name == name {
			return Decision{Verdict: Allow, Rule: g.text, Reason: g.reason}
		}
	}
	d := Decision{Reason: "no rule allows the tool " + escape(name, "")}
	if len(grants) > 0 && isValid {
		if g, err := parseTool(fmt.Sprintf("%s:%s", grants[0].server, name)); err == nil {
			d.Fix = Fix{keyTools, g.text}
		}
	}
	return d
}
