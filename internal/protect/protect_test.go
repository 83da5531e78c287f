package protect

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/beneath"
	"github.com/agentbox/agentbox/policy"
)

// fill returns the host's root, and a directory that a script has filled.
func fill(t *testing.T, script string) (beneath.Dir, string) {
	t.Helper()
	dir := t.TempDir()
	if out, err := exec.Command("sh", "-ec", `cd "$0"; `+script, dir).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	host, err := beneath.OpenDir("/")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { host.Close() })
	return host, dir
}

func TestClasses(t *testing.T) {
	host, dir := fill(t, "git init -q; git init -q --bare x/bare; git config core.hooksPath ci/hooks; git config include.path ../team.cfg")
	files, err := host.Sub(dir[1:])
	if err != nil {
		t.Fatal(err)
	}
	defer files.Close()
	r := New(Settings{Root: dir, Known: Survey(host, dir, dir+"/home")}, files)
	r.Scan()
	for want, names := range map[Class]string{
		Protected: `.git/hooks/pre-commit .GIT/Hooks/x x/bare/hooks/update ci/hooks/x team.cfg .husky/pre-push .pre-commit-config.yaml lefthook.yml
			.lefthook-local.yml a/.envrc.local mise.toml .mise.toml .config/mise/config.toml .tool-versions .vscode/tasks.json a.code-workspace
			.idea/x .run/x .devcontainer/x .devcontainer.json .github/hooks/x .claude/settings.json .mcp.json .codex/x .agents/x .cursor/x .gemini/x
			node_modules/p/.envrc .claude/worktrees/w/.claude/x home/.bashrc .git/objects/info/alternates .git/hooks/.git`,
		Ordinary: `Makefile config hooks/useState.js HEAD .git/index .git/hooks/x.sample .git/refs/heads/.envrc .git/refs/heads/config
			node_modules/p/.vscode/x .claude/worktrees/w/x .github/workflows/ci.yml`,
		Config: ".git/config .git/config.worktree x/bare/config", Head: ".git/HEAD", Todo: ".git/rebase-merge/git-rebase-todo",
		GitFile: "sub/.git", CommonDir: ".git/commondir",
	} {
		for _, name := range strings.Fields(names) {
			if got := r.Class(name, unix.S_IFREG); got != want {
				t.Errorf("%s has the class %d, want %d", name, got, want)
			}
		}
	}
}

func TestATrackedFileCannotBeHidden(t *testing.T) {
	for _, index := range []string{"git update-index --index-version 2", "git update-index --index-version 4", "git update-index --split-index", "git add -N later"} {
		host, dir := fill(t, "git init -q; mkdir -p app/config; touch app/config/a app/config/key.pem app/.env later; git add app/config; "+index)
		for text, refused := range map[string]bool{"*.pem": true, "/config": true, ".env": false} {
			glob, _ := policy.ParseGlob(text)
			err := CheckHidden(host, Settings{Root: dir + "/app", Hide: []policy.Glob{glob}})
			if refused != strings.Contains(fmt.Sprint(err), "git tracks it") || !refused && err != nil {
				t.Errorf("after %s, hiding %s gives %v", index, text, err)
			}
		}
	}
}
