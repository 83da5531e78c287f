package run

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/internal/host/caller"
	"github.com/agentbox/agentbox/internal/workspace/gittest"
)

func callerAt(home string) caller.Caller {
	return caller.Caller{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid()), Env: append(gittest.Env(), "HOME="+home)}
}

func wantError(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Errorf("want an error with %q, got %v", phrase, err)
	}
}

func TestFindProject(t *testing.T) {
	// The home directory is itself a repository, as for dotfiles.
	home := gittest.New(t, "sha1")
	home.Run(`mkdir -p plain/sub planted; for r in app lib; do git init -q $r; git -C $r commit -qm one --allow-empty; done
		mkdir app/sub; ln -s app/sub link; git -C app worktree add -q ../linked; git -C app worktree add -q ../moved; mv moved elsewhere
		git -C app -c protocol.file.allow=always submodule -q add "$PWD/lib" vendor; echo "gitdir: $PWD/lib/.git" > planted/.git`)
	find := func(dir string) (Project, error) {
		return FindProject(t.Context(), callerAt(home.Path), filepath.Join(home.Path, dir))
	}
	for dir, want := range map[string][3]string{
		"app":        {"app", "app", ""},
		"link":       {"app", "app/sub", ""},
		"linked":     {"linked", "linked", "app/.git"},
		"app/vendor": {"app/vendor", "app/vendor", "app/.git/modules/vendor"},
		"plain/sub":  {"plain/sub", "plain/sub", ""},
	} {
		p, err := find(dir)
		short := func(path string) string { return strings.TrimPrefix(path, home.Path+"/") }
		if got := [3]string{short(p.Root), short(p.Dir), short(p.Repository)}; err != nil || got != want || (p.Head == "") != (dir == "plain/sub") {
			t.Errorf("%s: got %v at %q, %v; want %v", dir, got, p.Head, err, want)
		}
	}
	for dir, phrase := range map[string]string{
		".": "a home directory", "..": "above a home directory", "planted": "has no record of it", "elsewhere": "git worktree repair", "gone": "no such file",
	} {
		_, err := find(dir)
		wantError(t, err, phrase)
	}
	_, err := FindProject(t.Context(), callerAt(home.Path), "/etc")
	wantError(t, err, "a system directory")
}

func TestBaseName(t *testing.T) {
	for dir, want := range map[string]string{
		"my_app.v2": "my_app.v2", "My Project (copy)": "My-Project-copy", ".config": "config", "日本語": "project", "-x": "x",
		strings.Repeat("abc-", 40): strings.Repeat("abc-", 11) + "abc",
	} {
		if got := baseName("/src/" + dir); got != want {
			t.Errorf("%q gives %q, want %q", dir, got, want)
		}
	}
}
