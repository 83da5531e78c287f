package checkout

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gittest"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/protect"
	"github.com/agentbox/agentbox/policy"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// rig is a checkout, and a sandbox that starts on it. The integration tests have real ones, in both modes.
type rig struct {
	gittest.Repo
	t   *testing.T
	box Sandbox
}

func newRig(t *testing.T, format, script string) *rig {
	if os.Geteuid() != 0 {
		t.Skip("running git as a repository's owner needs root")
	}
	r := &rig{Repo: gittest.New(t, format), t: t}
	r.Run(script)
	r.start(r.Path, "")
	return r
}

func (r *rig) start(root, repository string) {
	now := time.Now()
	r.box = Sandbox{
		Root: root, Repository: repository, Held: r.t.TempDir(), Created: now, Log: []audit.Record{{Kind: audit.KindStart, Time: now}},
		Start: strings.TrimSpace(r.Run("git -C " + root + " rev-parse -q --verify HEAD || true")),
	}
	for _, dir := range []string{root, cmp.Or(repository, root)} {
		settings := protect.Settings{Root: dir, Guest: dir, Hide: []policy.Glob{must(policy.ParseGlob("*.pem"))}}
		must(held.Create(r.box.Held, held.Workspace{Mode: policy.Direct, Settings: settings}))
	}
}

// guest runs a script, and logs writes to some paths as the guard would.
func (r *rig) guest(script, paths string) {
	r.Run("cd " + r.box.Root + "; " + script)
	for name := range strings.FieldsSeq(paths) {
		r.box.Log = append(r.box.Log, audit.Record{Kind: audit.KindFile, Outcome: audit.Written, Workspace: r.box.Root, Path: name})
	}
}

func (r *rig) write() (string, Result, error) {
	dir := r.t.TempDir()
	to := must(beneath.OpenDir(dir))
	defer to.Close()
	result, err := Write(r.t.Context(), r.box, to, 0, 0)
	return dir, result, err
}

// expect checks each line of each file of a copy, its changes and what is left out.
func (r *rig) expect(lines, changes, leftOut string) (string, Result) {
	r.t.Helper()
	dir, result, err := r.write()
	if err != nil {
		r.t.Fatal(err)
	}
	for what, pair := range map[string][2]string{
		"files":   {strings.Join(strings.Fields(r.Run("cd "+dir+"; grep -r --exclude-dir=.git --exclude=.git* . | sort")), " "), lines},
		"changes": {strings.Trim(fmt.Sprint(result.Changes), "[]"), changes}, "paths left out": {strings.Join(result.LeftOut, " "), leftOut},
	} {
		if pair[0] != pair[1] {
			r.t.Errorf("the %s are\n%s\nwant\n%s", what, pair[0], pair[1])
		}
	}
	return dir, result
}

const commit = "git add -A; git commit -qm commit; "

func TestTheCopyIsWhatGitWouldCommit(t *testing.T) {
	for _, format := range gittest.Formats {
		r := newRig(t, format, "mkdir a d; for f in a.b a/b a0 d/f gone run; do echo 1 >$f; done; echo '*.o' >.gitignore; "+commit)
		r.guest("echo 2 >a/b; git rm -q gone; "+commit+"chmod +x run; rm -r d; ln -s /etc d; echo 3 >new; echo 4 >a/x.o; mkfifo pipe; mkdir empty",
			"a/b gone run d/f d new a/x.o pipe")
		dir, result := r.expect("a.b:1 a/b:2 a0:1 new:3 run:1",
			"{modify a/b false} {add d false} {remove d/f false} {remove gone false} {add new false} {modify run false}", "")
		if got, want := r.Run("cd "+dir+"; git fsck --no-dangling; git status --short; git log --format=%H"), r.Run("git status --short; git rev-parse HEAD"); got != want {
			t.Errorf("git in the copy says\n%s\nand in the checkout\n%s", got, want)
		}
		if want := r.Run("git add -A; git write-tree"); result.Tree+"\n" != want {
			t.Errorf("the tree is %s, and git's is %s", result.Tree, want)
		}
	}
}

func TestUncommittedChangesOfTheHostsAreLeftOut(t *testing.T) {
	r := newRig(t, "sha1", `for f in edited removed crlf aliased; do echo 1 >$f; done; echo big >big; `+
		`printf 'version 1\noid sha256:%s\nsize 4\n' $(sha256sum <big | cut -c-64) >lfs; `+commit+
		`cp big lfs; echo 2 >edited; rm removed; printf '1\r\n' >crlf; echo 2 >notes`)
	r.guest("echo 3 >own; ln aliased alias; echo 3 >alias", "own alias")
	r.expect("alias:3 aliased:3 big:big crlf:1 edited:1 lfs:big own:3 removed:1", "{add alias false} {modify aliased false} {add own false}", "edited notes removed")
}

func TestWhatTheLogMayLackCountsAsTheSandboxs(t *testing.T) {
	r := newRig(t, "sha1", "echo 1 >f; echo 1 >gone; echo 1 >old.pem; "+commit)
	r.guest("echo 2 >f; rm gone; echo 3 >key.pem", "")
	r.box.Crashed = true
	r.expect("f:2", "{modify f false} {remove gone false}", "")
	r.box.Log, r.box.Crashed = append(r.box.Log, audit.Record{Kind: audit.KindFile, Outcome: audit.Written, Folded: true}), false
	r.expect("f:2", "{modify f false} {remove gone false}", "")
	r.box.Log, r.box.Held = nil, ""
	r.expect("f:2 key.pem:3 old.pem:1", "{modify f false} {remove gone false} {add key.pem false}", "")
}

func TestNoEditOfThePatternsBringsAnIgnoredFileAlong(t *testing.T) {
	r := newRig(t, "sha1", "printf 'deps/\n*.o\n' >.gitignore; mkdir sub; echo 1 >sub/f; "+commit)
	r.box.Excludes = []byte("personal")
	r.guest(`mkdir deps .git/info; for f in deps/a deps/forced sub/x.o personal late excluded; do echo 2 >$f; done; git add -f deps/forced; git commit -qm forced
		echo late >.gitignore; echo '!*.o' >sub/.gitignore; echo excluded >.git/info/exclude`,
		"deps/a deps/forced sub/x.o personal late excluded .gitignore sub/.gitignore")
	r.expect("deps/forced:2 sub/f:1", "{modify .gitignore false} {add deps/forced true} {add sub/.gitignore false}", "")
}

func TestTheGuestsGitStateHidesNothingAndRunsNothing(t *testing.T) {
	r := newRig(t, "sha1", "echo 1 >test; echo 1 >other; "+commit)
	ran := t.TempDir() + "/ran"
	r.guest(`echo 2 >test; git commit -qam weak; git replace `+r.box.Start+` HEAD
		git update-index --skip-worktree other; echo 2 >other; echo '* filter=x' >.gitattributes
		mkdir .git/hooks; for h in post-checkout reference-transaction post-index-change; do printf '#!/bin/sh\ntouch `+ran+`' >.git/hooks/$h; chmod +x .git/hooks/$h; done
		for k in filter.x.clean filter.x.smudge core.fsmonitor uploadpack.packObjectsHook core.alternateRefsCommand; do git config $k 'touch `+ran+`'; done`,
		"test other .gitattributes")
	dir, _ := r.expect("other:2 test:2", "{add .gitattributes false} {modify other false} {modify test false}", "")
	if _, err := os.Stat(ran); err == nil {
		t.Error("a command of the guest's has run")
	}
	if got := r.Run("cd " + dir + "/.git; ls; find refs -type f; grep touch config || true"); got != "HEAD\nconfig\nindex\nobjects\nrefs\nshallow\n" {
		t.Errorf("the copy's git directory has:\n%s", got)
	}
}

func TestHostileTreesAreRefused(t *testing.T) {
	const onTree = "; git update-ref HEAD $(git commit-tree -m x $t)"
	outside := gittest.New(t, "sha1")
	for cause, script := range map[string]string{
		"would not check out":        `t=$(printf '100644 blob %s\t.Git\n' $(git rev-parse :f) | git mktree)` + onTree,
		"too many files":             `n=$(printf %0200d 0); t=$(git mktree </dev/null); for i in $(seq 15); do t=$(for j in 1 2 3 4; do printf '40000 tree %s\t%s\n' $t $j$n; done | git mktree); done` + onTree,
		"over the limit of 16 GiB":   "truncate -s 17G f",
		"over the limit of 256 KiB":  "seq 100000 >.gitignore",
		"that the sandbox started":   "git commit -q --amend -m other; git reflog expire --expire=now --all; git gc -q --prune=now",
		"outside the sandbox":        "rm -r .git; echo gitdir: " + outside.Path + "/.git >.git",
		"it is not a git checkout, ": "rm -r .git; ln -s " + outside.Path + "/.git .git",
	} {
		r := newRig(t, "sha1", "echo 1 >f; "+commit)
		r.guest(script, "f")
		if _, _, err := r.write(); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %q, got %.300v", cause, err)
		}
	}
}

func TestSubmodulesLinkedWorktreesAndEmptyRepositories(t *testing.T) {
	library := gittest.New(t, "sha1")
	library.Run("echo 1 >lib_test; " + commit)
	r := newRig(t, "sha1", "git -c protocol.file.allow=always submodule -q add "+library.Path+" lib; echo 1 >f; "+commit)
	want := strings.TrimSpace(r.Run("git rev-parse HEAD^{tree}"))
	if _, result := r.expect("f:1 lib/lib_test:1", "", ""); result.Tree != want {
		t.Errorf("the tree is %s, and git's is %s", result.Tree, want)
	}
	r.guest("echo 2 >lib/lib_test", "lib/lib_test")
	if _, result := r.expect("f:1 lib/lib_test:2", "{modify lib/lib_test false}", ""); result.Tree == want {
		t.Error("a change in a submodule leaves the tree's ID as it was")
	}

	linked := t.TempDir() + "/linked"
	r.Run("git worktree add -q " + linked)
	r.start(linked, r.Path+"/.git")
	r.guest("echo 2 >f; "+commit, "")
	if _, result := r.expect("f:2", "{modify f false}", ""); result.Tree+"\n" != r.Run("git rev-parse linked^{tree}") {
		t.Errorf("the linked worktree's tree is %s", result.Tree)
	}

	r = newRig(t, "sha1", "true")
	r.guest("echo 1 >first", "first")
	r.expect("first:1", "{add first false}", "")
}
