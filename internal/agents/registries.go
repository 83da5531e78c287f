package agents

import (
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// manifests has the names of the files that call for each preset.
var manifests = map[string][]string{
	"@npm-install":      {"package.json", "deno.json", "deno.jsonc"},
	"@pypi-install":     {"pyproject.toml", "requirements*.txt", "requirements*.in", "setup.py", "setup.cfg", "Pipfile"},
	"@go-install":       {"go.mod"},
	"@crates-install":   {"Cargo.toml"},
	"@rubygems-install": {"Gemfile", "*.gemspec"},
	"@maven-install":    {"pom.xml", "build.gradle", "build.gradle.kts", "build.sbt"},
	"@conda-install":    {"environment.yml", "environment.yaml", "pixi.toml"},
}

// notOwn are directories whose manifests are other people's, or examples.
var notOwn = strings.Fields("node_modules vendor third_party venv target build dist testdata fixtures")

const (
	// manifestDepth reaches a monorepo's packages/NAME/package.json.
	manifestDepth = 2
	// maxDirectories bounds the search in a project that is mostly data.
	maxDirectories = 2000
)

// Registries returns the presets that let a project install what its manifests list. It looks only at names.
func Registries(project string) ([]string, error) {
	dir, err := beneath.OpenDir(project)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	found, entered := map[string]bool{}, 0
	err = beneath.Walk(dir, ".", true, func(name string, kind uint32) error {
		base := path.Base(name)
		if kind == unix.S_IFDIR {
			if base[0] == '.' || slices.Contains(notOwn, base) || strings.Count(name, "/") >= manifestDepth || entered == maxDirectories {
				return fs.SkipDir
			}
			entered++
			return nil
		}
		for preset, patterns := range manifests {
			if matchesAny(patterns, base) {
				found[preset] = true
			}
		}
		return nil
	})
	return slices.Sorted(maps.Keys(found)), err
}

func matchesAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matches, _ := path.Match(pattern, name) // The patterns are valid.
		return matches
	})
}
