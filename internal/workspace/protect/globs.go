package protect

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/policy"
)

// everything is the glob for all of a mount.
const everything = "/*"

var globSyntax = lazyregexp.New(`[][*?\\!:]`)

// Mount is where a workspace is.
type Mount struct {
	// Host is its real path on the host, Named the one that the user gave, and Guest that in the container.
	Host, Named, Guest string
	IsDir              bool
}

// Globs are those of mounts.hide or mounts.protect, for one container.
//
// In gitignore's syntax, a leading slash anchors a glob at the workspace. People also write a file's path in
// the container or on the host, so such a glob is read in all three ways.
type Globs struct {
	written []policy.Glob
	// onHost are the other two readings, as patterns for the host's real paths.
	onHost []policy.Glob
	// Ambiguous are the globs that name both a whole workspace and a path in it, and are taken for the latter.
	Ambiguous []policy.Glob
	// Unmatched are the paths that the absolute globs start with, where no reading leads to a workspace's file.
	Unmatched []string
}

// ResolveGlobs reads globs for a container's workspaces. host is the host's root.
func ResolveGlobs(host beneath.View, written []policy.Glob, mounts []Mount) (*Globs, error) {
	g := &Globs{written: written}
	for _, glob := range written {
		start := literalStart(glob)
		if start == "/" {
			continue
		}
		matched := false
		for _, m := range mounts {
			_, err := host.Stat(path.Join(".", m.Host, start))
			exists, found := err == nil, readings(glob, start, m)
			if exists && slices.ContainsFunc(found, isEverything) { // as "/app" does for a Rails project at /app
				found, g.Ambiguous = slices.DeleteFunc(found, isEverything), append(g.Ambiguous, glob)
			}
			matched = matched || exists || len(found) > 0
			for _, rest := range found {
				onHost, err := m.onHost(rest)
				if err != nil {
					return nil, fmt.Errorf("the glob %q, in %s: %w", glob, m.Host, err)
				}
				g.onHost = append(g.onHost, onHost)
			}
		}
		if !matched {
			g.Unmatched = append(g.Unmatched, start)
		}
	}
	return g, nil
}

// For returns the globs of one workspace, relative to it. A file is covered through every mount that shows it.
func (g *Globs) For(m Mount) []policy.Glob {
	all, seen := slices.Clone(g.written), map[string]bool{}
	for _, glob := range g.onHost {
		for _, rest := range glob.Beneath(m.Host, m.IsDir) {
			if !seen[rest.String()] {
				all, seen[rest.String()] = append(all, rest), true
			}
		}
	}
	return all
}

// literalStart returns the names before an absolute glob's first wildcard, or "/" if there are none.
func literalStart(glob policy.Glob) string {
	text := glob.String()
	if !path.IsAbs(text) {
		return "/"
	}
	if i := strings.IndexAny(text, "*?["); i >= 0 {
		text = path.Dir(text[:i])
	}
	return path.Clean(strings.ReplaceAll(text, `\`, ""))
}

// readings returns what an absolute glob covers in m, as a path in the container or on the host.
func readings(glob policy.Glob, start string, m Mount) []policy.Glob {
	found := glob.Beneath(m.Guest, m.IsDir)
	for _, root := range slices.Compact([]string{m.Host, m.Named}) {
		// "/tmp" and "/var/*" are common in a .gitignore, and do not mean all of a workspace that is under them.
		if strings.Count(start, "/") > 1 || start == root {
			found = append(found, glob.Beneath(root, m.IsDir)...)
		} else {
			found = append(found, slices.DeleteFunc(glob.Beneath(root, m.IsDir), isEverything)...)
		}
	}
	return found
}

func isEverything(glob policy.Glob) bool { return glob.String() == everything }

// onHost turns a glob that is relative to m into one for the host's paths.
func (m Mount) onHost(rest policy.Glob) (policy.Glob, error) {
	text := globSyntax.ReplaceAllString(m.Host, `\$0`)
	if m.IsDir {
		text += rest.String()
	}
	return policy.ParseGlob(text)
}
