package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// run returns the exit status and all the output of a command line.
func runCLI(args ...string) (int, string) {
	var out strings.Builder
	status := Run(append([]string{"agentbox"}, args...), &out, &out)
	return status, out.String()
}

func writeConfig(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.toml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestPolicyCheck(t *testing.T) {
	empty, bad := writeConfig(t, ""), writeConfig(t, "\n[vn]")
	for _, c := range []struct {
		args   string
		status int
		want   string
	}{
		{"-a io.agentbox.egress.allow=a.test,*.ok.test https://X.ok.test/", 0, "allow x.ok.test:443: listed in egress.allow (*.ok.test)\n"},
		{"no.test:22", 1, "deny no.test:22: no rule allows it; to allow it, add io.agentbox.egress.allow=no.test:22\n"},
		{"db -a egress.allow=db --resolves-to 10.0.0.2 --json", 1, `"fix": "io.agentbox.egress.allow-private=db"`},
		{"-a egress.allow=a.test -a egress.allow=b.test a.test", 1, "only the last"},
		{"-a egress.allow=ok.test/pub/** post ok.test/pub/a?b", 0, "allow POST ok.test:443/pub/a:"},
		{"-a egress.allow=ok.test/pub/** https://ok.test/", 1, "other methods or paths"},
		{"-a egress.allow=ok.test/pub/** ok.test", 0, "each HTTP request is judged"},
		{"-a egress.mode=audit udp://no.test:123", 0, "would-deny udp://no.test:123"},
		{"-a egress.allow=ok.test CONNECT http://ok.test", 1, "CONNECT would open a tunnel"},
		{"-a egress.allow=ok.test/** CONNECT ok.test", 1, "CONNECT would open a tunnel"},
		{"-a egress.allow=ok.test CONNECT ok.test", 0, "does not read this connection's requests"},
		{"-a egress.allow=**:* udp://ok.test:53", 1, "answers port 53 itself"},
		{"-a egress.allow-private=10.0.0.0/8:5432 --resolves-to 10.0.0.2 db:5432", 1, "cannot be looked up: no rule allows it; to allow it, add io.agentbox.egress.allow-private=db:5432"},
		{"-a egress.allow-private=localhost:5432 127.0.0.1:5432", 0, "(localhost:5432)"},
		{"-a egress.allow=@github-pr -a git.push=github.com/acme/app:agent/* --push agent/x github.com/Acme/app", 0, "listed in git.push (github.com/acme/app:agent/*)"},
		{"-a egress.allow=@github-pr -a git.push=github.com/acme/app:agent/* --push main https://github.com/acme/app.git", 1, "add io.agentbox.git.push=github.com/acme/app:main"},
		{"-a egress.allow=@github-pr -a git.push=github.com/acme/app:* --push :main github.com/acme/app", 1, "deletion"},
		{"-a egress.allow=@github-pr --push main github.com/acme/app", 1, "add io.agentbox.git.push="},
		{"-a egress.allow=@github --push main github.com/acme/app", 0, "listed in @github"},
		{"-a egress.allow=github.com:22 -a git.push=none github.com", 2, "is a way round git.push"},
		{"-a egress.allow=@github-pr --mutation addComment api.github.com", 0, "#mutation=addComment"},
		{"-a egress.allow=@github-pr --mutation mergePullRequest api.github.com/graphql", 1, "no rule allows the mutation mergePullRequest"},
		{"-a egress.allow=@github-pr POST api.github.com/graphql", 0, "what its body asks for is judged too"},
		{"-a egress.allow=ok.test -a mcp.tools=ok.test:search_* --tool search_a ok.test/mcp", 0, "listed in mcp.tools"},
		{"-a egress.allow=ok.test -a mcp.tools=ok.test:search_* --tool drop ok.test", 1, "add io.agentbox.mcp.tools=ok.test:drop"},
		{"--tool a --push b ok.test/a", 2, "only one of"},
		{"--push b ok.test", 2, "names a repository"},
		{"a.test b.test", 2, "not an HTTP method"},
		{"-a egress.alow=ok.test ok.test", 2, "did you mean"},
		{"-a egress.allow ok.test", 2, "KEY=VALUE"},
		{"ok.test --config " + bad, 2, "line 2"},
		{"*.ok.test", 2, "not a pattern"},
		{"--jsn ok.test", 2, "agentbox policy check --help"},
		{"ok.test -a", 2, "needs an argument"},
		{"", 2, "TARGET"},
	} {
		status, out := runCLI(append([]string{"--config", empty, "policy", "check"}, strings.Fields(c.args)...)...)
		if status != c.status || !strings.Contains(out, c.want) {
			t.Errorf("%s: got %d and %q, want %d and %q", c.args, status, out, c.status, c.want)
		}
	}
}

func TestUnknownCommand(t *testing.T) {
	for _, args := range [][]string{{"polcy"}, {"policy", "chek"}} {
		if status, out := runCLI(args...); status != statusUsage || !strings.Contains(out, "unknown command") {
			t.Errorf("%v: got %d and %q", args, status, out)
		}
	}
}
