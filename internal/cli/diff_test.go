package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/escape"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/protect"
	"github.com/agentbox/agentbox/policy"
)

// pastSandbox is one named day, which has stopped.
type pastSandbox struct{ key, workspace, store string }

func newPastSandbox(key string, started int64, workspace string, mode policy.WorkspaceMode) pastSandbox {
	s := pastSandbox{key: key, workspace: workspace}
	s.log(audit.Record{Kind: audit.KindStart, Time: time.Unix(started, 0), Boot: audit.Boot{Name: "day"}})
	s.store = must(held.Create(hostDirs.Files(key).Held, held.Workspace{Mode: mode, Settings: protect.Settings{Root: workspace, Guest: "/w"}}))
	return s
}

func (s pastSandbox) log(r audit.Record) {
	f := must(os.OpenFile(hostDirs.Files(s.key).Log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
	defer f.Close()
	r.Version = audit.Version
	must(0, json.NewEncoder(f).Encode(r))
}

func (s pastSandbox) hold(names ...string) {
	store, _, err := held.OpenPath(s.store)
	must(0, err)
	defer store.Close()
	for _, name := range names {
		must(0, store.Put(name, beneath.Spec{Mode: unix.S_IFREG | 0o644, Content: strings.NewReader("new\n")}))
		must(0, store.Record(name, &held.Entry{}))
	}
}

func TestReviewMentionsTheWritesOfAnEarlierSandbox(t *testing.T) {
	useEmptyHost(t)
	work := t.TempDir()
	newPastSandbox("day.1", 1, work, policy.Direct).hold(".envrc")
	newer := newPastSandbox("day.2", 2, work, policy.Direct)
	mention := "has 1 write waiting for " + work + "; run `agentbox diff day.1`"
	for _, command := range []string{"diff day", "diff --json day", "diff --exit-code day", "apply day", "discard day"} {
		expect(t, command, mention)
	}
	newer.hold(".mcp.json")
	expect(t, "diff day", ".mcp.json", "`agentbox apply day`", mention)
	expect(t, "apply -y day", "applied 1 write", mention)

	newPastSandbox("day.3", 3, t.TempDir(), policy.Direct)
	expect(t, "diff day", "no changes", mention)
	expect(t, "ps -a", "day.1 day stopped")
	expect(t, "diff day.1", ".envrc", "`agentbox apply day.1`", "`agentbox discard day.1`")
	expect(t, "apply -y day.1", "applied 1 write")
	expect(t, "diff day", "!waiting")
}

func TestReviewOfASandboxWithNoGuardMentionsEarlierWrites(t *testing.T) {
	useEmptyHost(t)
	work := filepath.Join(t.TempDir(), "tab\there")
	must(0, os.Mkdir(work, 0o755))
	newPastSandbox("day.1", 1, work, policy.Direct).hold(".envrc")
	raw := pastSandbox{key: "night.2"}
	raw.log(audit.Record{Kind: audit.KindStart, Time: time.Unix(2, 0), Boot: audit.Boot{Name: "night"}})
	expect(t, "diff night", "no changes", "!waiting")

	raw.log(audit.Record{Kind: audit.KindMount, Time: time.Unix(3, 0), Workspace: audit.Printable(work)})
	for _, command := range []string{"diff night", "apply night", "discard night"} {
		expect(t, command, "has 1 write waiting for "+escape.Text(work)+"; run `agentbox diff day.1`")
	}
	expect(t, "log night", escape.Text(work)+", whose files are not logged")
}

func TestANameIsAcceptedAsDiffListsIt(t *testing.T) {
	useEmptyHost(t)
	work := filepath.Join(t.TempDir(), "tab\there")
	must(0, os.Mkdir(work, 0o755))
	s := newPastSandbox("day.1", 1, work, policy.Review)
	for name, listed := range map[string]string{
		"a\nb": `a\nb`, "\x1b[2J": `\x1b[2J`, "caf\xe9": `caf\xe9`, "\u202eexe": `\u202eexe`, `back\slash`: `back\slash`, "d\r/f\\n\n": `d\r/f\n\n`,
	} {
		for _, typed := range []string{listed, "./" + listed, escape.Text(work) + "/" + listed, name} {
			s.hold(name, "other")
			expect(t, "diff day", "add "+listed)
			if status, out := runCLI("discard", "day", typed); status != 0 || !strings.Contains(out, "discarded 1 write") {
				t.Errorf("discard %q: %s", typed, out)
			}
		}
		s.hold(name)
		expect(t, "apply -y day "+listed, "applied 1 write")
		must(os.Stat(filepath.Join(work, name)))
	}
	s.hold("e\t/1", "e\t/2")
	expect(t, `discard day e\t/`, "discarded 2 writes")

	// Two names that are listed alike are not taken for each other.
	s.hold("x\n", `x\n`)
	if status, out := runCLI("apply", "-y", "day", `x\n`); status != 1 || !strings.Contains(out, "could be any of") {
		t.Errorf("got %d and %s", status, out)
	}
	for _, typed := range []string{"x\n", `x\n`} {
		if _, out := runCLI("discard", "day", typed); !strings.Contains(out, "discarded 1 write") {
			t.Errorf("discard %q: %s", typed, out)
		}
	}
	if status, out := runCLI("discard", "day", "no\x1b"); status != 1 || !strings.Contains(out, `nothing is held at no\x1b`) {
		t.Errorf("got %d and %q", status, out)
	}
}

// write changes files as a guest does in direct mode.
func (s pastSandbox) write(content string, names ...string) {
	for _, name := range names {
		must(0, os.MkdirAll(filepath.Dir(filepath.Join(s.workspace, name)), 0o755))
		must(0, os.WriteFile(filepath.Join(s.workspace, name), []byte(content), 0o644))
		s.log(audit.Record{
			Kind: audit.KindFile, Time: time.Unix(9, 0), Workspace: s.workspace, Path: name, Action: audit.ActionCreate, Outcome: audit.Written,
			Flagged: protect.Flagged(name),
		})
	}
}

func numbered(format string, count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprintf(format, i))
	}
	return names
}

// newRepository has a .gitignore as Windows writes one, and tracks a file that this covers.
func newRepository(t *testing.T) string {
	work := t.TempDir()
	must(0, os.WriteFile(work+"/.gitignore", []byte("\ufeffdist/\r\n# logs\r\n*.log \r\n!keep.log\r\n.env\r\n"), 0o644))
	must(exec.Command("sh", "-ec", `cd "$0"; git init -q --template=; mkdir dist; touch dist/tracked.js; git add -f dist`, work).Output())
	return work
}

func TestIgnoredFilesAreCountedButAGuestCannotChooseThem(t *testing.T) {
	useEmptyHost(t)
	work := newRepository(t)
	s := newPastSandbox("day.1", 1, work, policy.Direct)
	counted := slices.Concat(numbered("dist/%d.js", 60), numbered("a/%d.log", 5), numbered(".npm/_cacache/index/%d", 7))
	listed := slices.Concat(numbered("src/%d.go", 5), numbered("dist/%d/Makefile", 45), []string{"dist/tracked.js", "keep.log", ".env", ".gitignore"})
	s.write("*\n", slices.Concat(counted, listed)...)
	s.hold("dist/.envrc")
	must(held.Create(hostDirs.Files(s.key).Held, must(held.Describe(s.store)))) // A restart.

	for _, command := range []string{"diff", "report", "report --html"} {
		expect(t, command+" day", slices.Concat(listed, []string{"60 files that match dist/", "5 files that match *.log", "7 files that match _cacache/"})...)
		expect(t, command+" --all day", slices.Concat(listed, counted, []string{"!files that match"})...)
	}
	for _, command := range []string{"diff", "report"} {
		expect(t, command+" day", "!dist/0.js", "!a/0.log", "!index/0")
		expect(t, command+" --json day", slices.Concat(listed, counted, []string{`"ignored_by": "dist/"`})...)
	}
	expect(t, "diff day", "add dist/.envrc")

	s.write("", numbered(".a%d", 60)...)
	expect(t, "diff day", "add .gitignore", "more, which --all lists")

	// Without the index, any of them could be tracked.
	must(0, os.WriteFile(work+"/.git/index", []byte("damaged"), 0o644))
	expect(t, "diff day", "!files that match", "which --all lists")
}

func TestApplyListsIgnoredFilesThatDiffCounts(t *testing.T) {
	useEmptyHost(t)
	s := newPastSandbox("day.1", 1, newRepository(t), policy.Review)
	s.hold(append(numbered("dist/%d.js", 5), "dist/.envrc", "dist/package.json")...)
	s.write("the host's own", "dist/4.js")
	expect(t, "diff day", "4 files that match dist/ (add 4)", "!dist/0.js", "dist/4.js cannot be applied", "add dist/.envrc", "add dist/package.json")
	expect(t, "discard day dist/4.js")
	expect(t, "apply -y day", "add dist/0.js", "!files that match", "applied 6 writes")
}
