package cli

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/workspace/gittest"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/policy"
)

func TestCommitsThatCannotBeAppliedAreFetchedAndMerged(t *testing.T) {
	useEmptyHost(t)
	repo := gittest.New(t, "sha1")
	commit := repo.Run(`git commit -qm one --allow-empty; echo new > .envrc; git add .envrc; git commit -qm envrc; git rev-parse HEAD
		git reset -q --hard HEAD~; rm .git/ORIG_HEAD`)
	s := newPastSandbox("day.1", 1, repo.Path, policy.Direct)
	s.hold(".envrc")
	store, _, err := held.OpenPath(s.store)
	must(0, err)
	const main = ".git/refs/heads/main"
	must(0, store.Put(main, beneath.Spec{Mode: unix.S_IFREG | 0o644, Content: strings.NewReader(commit)}))
	must(0, store.Record(main, must(store.NewEntry(main, false, false))))
	must(0, store.Close())
	repo.Run("git commit -qm host --allow-empty")

	expect(t, "diff day", "modify refs/heads/main", "envrc (.envrc)", "has moved on (refs/heads/main)")
	expect(t, "diff --json day", `"git_dir": ".git"`, `"subject": "envrc"`)
	expect(t, "report day", "flagged: .envrc")
	for command, want := range map[string]string{
		"apply -y day .git/refs": "`agentbox fetch day` imports",
		"discard day .envrc":     "This drops the only copy of 1 commit",
		"fetch day":              "nothing was imported",
	} {
		if status, out := runCLI(strings.Fields(command)...); status != 1 || !strings.Contains(out, want) {
			t.Errorf("%s: got %d and %s", command, status, out)
		}
	}
	expect(t, "fetch -y day", "+new", "the branch agentbox/day is at", "left 1 held write", "git merge agentbox/day", "agentbox discard day "+repo.Path+"/.git/refs")
	repo.Run("git merge -q --no-edit agentbox/day")
	expect(t, "discard day "+repo.Path+"/.git/refs", "discarded 1 write", "!This drops")
	expect(t, "diff --exit-code day", "no changes")
}
