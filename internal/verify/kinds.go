package verify

import (
	"path"
	"regexp"

	"github.com/agentbox/agentbox/internal/workspace/checkout"
	"github.com/agentbox/agentbox/internal/workspace/protect"
)

// These go by the names that test runners and build tools look for. Tests in a file of ordinary code are missed.
var (
	testDir  = regexp.MustCompile(`(?i)(^|/)(tests?|testing|specs?|t|e2e|cypress|integration|testdata|fixtures?|golden|features|__\w+__|[^/]+[._-]tests?|tests?[_-][^/]+)/`)
	testFile = regexp.MustCompile(`(?i:(^|[._-])(tests?|specs?|unittest|conftest|cy)([._-]|$)|\.(snap|golden|feature|bats|t)$)|^Test[A-Z]|[a-z0-9](Tests?|Spec|IT)\.\w+$`)
	// buildFile has those that protect.Flagged lacks, since the host runs none of them.
	buildFile = regexp.MustCompile(`(?i)^(agentbox\.toml|\.?devcontainer\.json|\.gitignore|go\.sum|go\.work\.sum|modules\.txt|pipfile|mix\.exs|package\.swift|` +
		`build\.(zig|sbt|xml|ninja)|build|workspace|module\.bazel|deno\.jsonc?|gradle\.properties|sitecustomize\.py|\.tool-versions|\.coveragerc|\.rspec|` +
		`\.?pytest\.(ini|toml)|mypy\.ini|\.?ruff\.toml|phpunit\.xml.*|tsconfig.*\.json|\.(mocharc|nycrc|babelrc|swcrc|eslintrc|golangci).*|(jest|vitest|karma)\..+|.+\.(lock|lockb|sln|props|targets|cabal))$`)
	buildDir = regexp.MustCompile(`^(\.?ci|scripts?|hack)/`)
)

// kindOf says how a change could decide the result without mending anything, or returns "".
func kindOf(c checkout.Change) string {
	switch base := path.Base(c.Path); {
	case protect.Flagged(c.Path) || buildFile.MatchString(base):
		return "build"
	case testDir.MatchString(c.Path) || testFile.MatchString(base):
		return "test"
	case buildDir.MatchString(c.Path):
		return "build"
	case c.Ignored:
		return "ignored"
	}
	return ""
}
