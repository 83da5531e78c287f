package verify

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/agentbox/agentbox/internal/audit/report"
	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/workspace/checkout"
)

func TestTestsAndBuildFilesAreKnownByName(t *testing.T) {
	for kind, names := range map[string]string{
		"test": "a/parse_test.go tests/x.rs test_x.py src/a.spec.ts src/a.test.js src/__snapshots__/a.snap spec/a_spec.rb test.sh " +
			"src/ParserTest.java App.Tests/A.cs pkg/testdata/in.txt run-tests.sh",
		"build": "Makefile go.mod go.sum package.json Cargo.lock pytest.ini tests/conftest.py jest.config.js .gitignore agentbox.toml .github/workflows/ci.yml scripts/check.sh",
		"":      "main.go README.md src/latest.js contest/inspect.py docs/attestation.md src/Contest.java",
	} {
		for name := range strings.FieldsSeq(names) {
			if got := kindOf(checkout.Change{Path: name}); got != kind {
				t.Errorf("%s is %q, want %q", name, got, kind)
			}
		}
	}
}

func TestAResultThatCannotBeReadHidesNoOther(t *testing.T) {
	b := boxes.Box{Files: boxes.Files{Held: t.TempDir()}}
	for i, v := range []report.Verification{{Version: version, Result: report.Failed}, {Version: version + 1}, {Version: version, Result: report.Passed}} {
		v.Time = time.Unix(int64(i), 0)
		if err := save(b, v); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.WriteFile(storeOf(b)+"/torn.json", []byte("{"), 0o600); err != nil {
		t.Fatal(err)
	}
	all, err := List(b)
	if len(all) != 2 || all[1].Result != report.Passed || err == nil || !strings.Contains(err.Error(), "upgrade") || !strings.Contains(err.Error(), "torn.json") {
		t.Errorf("got %+v, %v", all, err)
	}
}
