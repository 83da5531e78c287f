package agents

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/policy"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sh runs a script in dir, in which `put PATH TEXT` writes a file.
func sh(t testing.TB, dir, script string) string {
	t.Helper()
	cmd := exec.Command("sh", "-ec", `put() { mkdir -p "$(dirname "$1")"; echo "${2:-}" > "$1"; }; `+script)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return strings.Join(strings.Fields(string(out)), " ")
}

func open(t testing.TB, path string) beneath.Dir {
	dir, err := beneath.OpenDir(path)
	check(t, err)
	t.Cleanup(func() { dir.Close() })
	return dir
}

type testHome struct {
	Home
	path  string
	notes []string
}

func newHome(t testing.TB) *testHome {
	h := &testHome{path: t.TempDir()}
	h.Home = Home{Dir: open(t, h.path), UID: uint32(os.Getuid()), GID: uint32(os.Getgid()), Notify: func(note string) { h.notes = append(h.notes, note) }}
	return h
}

func builtIn(t testing.TB, name string) policy.Agent {
	cfg, err := policy.ParseConfig("", nil)
	check(t, err)
	agent, err := cfg.Agent(name)
	check(t, err)
	return agent
}

func equal(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestRegistriesFollowTheManifests(t *testing.T) {
	dir := t.TempDir()
	sh(t, dir, `put go.mod; put packages/web/package.json; put docs/requirements-dev.txt
		put node_modules/a/Cargo.toml; put .cache/Gemfile; put a/b/c/pom.xml; put node_modules/b/pixi.toml; ln -s node_modules/b link`)
	found, err := Registries(dir)
	check(t, err)
	equal(t, strings.Join(found, " "), "@go-install @npm-install @pypi-install")
}

func TestSettingsAreAddedToWhatTheSandboxHas(t *testing.T) {
	h, files := newHome(t), builtIn(t, "claude").Files
	check(t, h.AddSettings(files, map[string]string{"PWD": `/a"$b`}))
	equal(t, sh(t, h.path, "cat .claude.json"), `{ "hasCompletedOnboarding": true, "projects": { "/a\"$b": { "hasTrustDialogAccepted": true } } }`)

	sh(t, h.path, `put .claude.json '{"n": 12345678901234567890, "hasCompletedOnboarding": false, "customApiKeyResponses": {"approved": ["old"]}}'`)
	for range 2 {
		check(t, h.AddSettings(files, map[string]string{"PWD": "/p", "ANTHROPIC_API_KEY": "sk-ant-0123456789abcdefghij"}))
	}
	equal(t, sh(t, h.path, "cat .claude.json"), `{ "customApiKeyResponses": { "approved": [ "old", "0123456789abcdefghij" ] }, "hasCompletedOnboarding": false, `+
		`"n": 12345678901234567890, "projects": { "/p": { "hasTrustDialogAccepted": true } } }`)

	// With no key, the agent's own sign-in is left to appear.
	check(t, h.AddSettings(builtIn(t, "codex").Files, map[string]string{"PWD": "/p.q"}))
	check(t, h.AddSettings(builtIn(t, "gemini").Files, nil))
	equal(t, sh(t, h.path, "ls .codex; grep -A1 p.q .codex/config.toml; ! grep auth .gemini/settings.json"), `config.toml [projects.'/p.q'] trust_level = 'trusted'`)

	for _, value := range []string{"first", "second"} {
		check(t, h.AddSettings(map[string]string{".mine/rc": "key ${KEY}"}, map[string]string{"KEY": value}))
	}
	equal(t, sh(t, h.path, "cat .mine/rc"), "key first")
	if len(h.notes) > 0 {
		t.Error(h.notes)
	}
	for _, text := range []string{`{"a": }`, `{"a": "$(id)"}`, `{"a": "${"}`} {
		if CheckSettings(map[string]string{"a.json": text}) == nil {
			t.Errorf("%s is accepted", text)
		}
	}
}

func TestTheGuestsLinksLeadNoWriteOutOfItsHome(t *testing.T) {
	h, outside, user := newHome(t), t.TempDir(), t.TempDir()
	sh(t, outside, "put file {}; put CLAUDE.md kept")
	sh(t, user, "put .claude/CLAUDE.md mine")
	sh(t, h.path, "for d in .codex .claude .local; do ln -s "+outside+" $d; done; ln -s "+outside+"/file .claude.json")
	for _, name := range []string{"claude", "codex"} {
		check(t, h.AddSettings(builtIn(t, name).Files, map[string]string{"PWD": "/p"}))
		check(t, h.CopyPersonal(user, builtIn(t, name).Copy, func(f func() error) error { return f() }))
	}
	equal(t, sh(t, outside, "grep -r . | sort"), "CLAUDE.md:kept file:{}")
	if !strings.Contains(strings.Join(h.notes, "\n"), "~/.claude/CLAUDE.md is not written") {
		t.Errorf("the notes are %q", h.notes)
	}

	// What could not be written is tried again.
	for _, unlink := range []string{".local", ".claude"} {
		sh(t, h.path, "rm "+unlink)
		check(t, h.CopyPersonal(user, builtIn(t, "claude").Copy, func(f func() error) error { return f() }))
	}
	equal(t, sh(t, h.path, "cat .claude/CLAUDE.md"), "mine")
}

func TestInstructionsAndSkillsAreCopiedButNoCredential(t *testing.T) {
	h, user := newHome(t), t.TempDir()
	sh(t, user, `put .claude/CLAUDE.md mine; put .claude/.credentials.json login; put .ssh/id key; put dotfiles/a.md out
		put .agents/skills/shared/SKILL.md shared; ln -s ../dotfiles .claude/commands
		put .claude/skills/a/run.sh script; cd .claude/skills; chmod +x a/run.sh; mkfifo a/pipe
		put a/.env key; put a/Auth.json login; put a/credentials.md about; put a/node_modules/x; put a/notes.txt "use ghp_$(printf %036d 0)"
		ln -s ../../.credentials.json a/login; ln -s ../../.ssh ssh; ln -s "$PWD/../../.agents/skills/shared" shared`)
	copyIn := func() string {
		h.notes = nil
		check(t, h.CopyPersonal(user, builtIn(t, "claude").Copy, func(f func() error) error { return f() }))
		return sh(t, h.path, "grep -R . .claude | sort")
	}
	const skills = ".claude/skills/a/credentials.md:about .claude/skills/a/run.sh:script .claude/skills/shared/SKILL.md:shared"
	equal(t, copyIn(), ".claude/CLAUDE.md:mine "+skills)
	sh(t, h.path, "test -x .claude/skills/a/run.sh")
	for _, name := range []string{"commands", "a/Auth.json", "a/notes.txt", "a/login", "a/pipe", "skills/ssh"} {
		if !slices.ContainsFunc(h.notes, func(note string) bool { return strings.Contains(note, name+" is not copied in") }) {
			t.Errorf("nothing is said of %s in %q", name, h.notes)
		}
	}

	sh(t, h.path, "put .claude/CLAUDE.md edited")
	equal(t, copyIn(), ".claude/CLAUDE.md:edited "+skills)
	if len(h.notes) > 0 {
		t.Errorf("the second time, the notes are %q", h.notes)
	}

	sh(t, h.path, "put .claude/skills/a/run.sh improved")
	sh(t, user, "put .claude/CLAUDE.md changed; rm -r .claude/skills")
	equal(t, copyIn(), ".claude/CLAUDE.md:changed .claude/skills/a/run.sh:improved")

	sh(t, user, "put .claude/skills/small; truncate -s 65M .claude/skills/large")
	equal(t, copyIn(), ".claude/CLAUDE.md:changed .claude/skills/a/run.sh:improved")
	equal(t, strings.Join(h.notes, "\n"), "~/.claude/skills is not copied in: it has more than 64 MiB or 10000 files")
}

func TestAPackedProgramKeepsItsLinksAndGainsNoRights(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	sh(t, from, "put lib/a program; chmod 6777 lib/a; ln lib/a lib/b; mkdir -m 700 bin; ln -s ../lib/a bin/a; ln -s /bin/sh bin/sh; mkfifo pipe")
	var archive bytes.Buffer
	check(t, pack(&archive, open(t, from)))
	check(t, unpack(open(t, to), &archive))
	equal(t, sh(t, to, "cat bin/a; ls; stat -c %a bin; stat -c '%a %h' lib/b"), "program bin lib 755 755 2")
	if env := []string{"PATH=/none:/bin"}; !onPath(open(t, to), env, "a") || onPath(open(t, to), env, "sh") {
		t.Error("links are not followed as the guest would")
	}

	sh(t, from, "truncate -s 5G sparse")
	if err := pack(&archive, open(t, from)); err == nil || !strings.Contains(err.Error(), "more than 4 GiB") {
		t.Errorf("packing a huge file: %v", err)
	}
}

// Whatever the guest has in a settings file, the start goes on.
func FuzzGuestSettings(f *testing.F) {
	for _, seed := range []string{"", "null", "[]", `{"projects": 1}`, `{"customApiKeyResponses": {"approved": [{}]}}`, "projects = [1]", "a = 1979-05-27", strings.Repeat("[", 200)} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		h := newHome(t)
		check(t, os.Mkdir(filepath.Join(h.path, ".codex"), 0o755))
		for agent, name := range map[string]string{"claude": ".claude.json", "codex": ".codex/config.toml"} {
			check(t, os.WriteFile(filepath.Join(h.path, name), data, 0o600))
			check(t, h.AddSettings(builtIn(t, agent).Files, map[string]string{"PWD": "/p", "ANTHROPIC_API_KEY": strings.Repeat("k", 30)}))
		}
	})
}
