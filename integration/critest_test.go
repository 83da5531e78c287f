//go:build k8s

package integration

import (
	"cmp"
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"
)

// TestCRI runs critest. A case may fail only if docs/compatibility.md lists it, and one that is listed must.
func TestCRI(t *testing.T) {
	startCRI(t)
	agentbox("install").ok(t)
	restartContainerd(t)
	report := t.TempDir() + "/report.json"
	ran := executeWithin(25*time.Minute, nil, "critest", "-runtime-endpoint=unix://"+criSocket, "-ginkgo.no-color", "-ginkgo.json-report="+report,
		"-runtime-handler="+cmp.Or(os.Getenv("AGENTBOX_LAB_HANDLER"), "agentbox"), "-ginkgo.focus="+os.Getenv("AGENTBOX_LAB_FOCUS"))
	var suites []struct {
		SpecReports []struct {
			LeafNodeType, LeafNodeText, State string
			Failure                           struct{ Message string }
		}
	}
	if err := json.Unmarshal([]byte(readFile(t, report)), &suites); err != nil || len(suites) != 1 {
		t.Fatal(err, ran)
	}
	manual, counts := readFile(t, "../docs/compatibility.md"), map[string]int{}
	for _, spec := range suites[0].SpecReports {
		if spec.LeafNodeType != "It" {
			continue
		}
		counts[spec.State]++
		name := strings.TrimSuffix(spec.LeafNodeText, " [Conformance]")
		if listed := strings.Contains(manual, "`"+name+"`"); spec.State != "skipped" && listed == (spec.State == "passed") {
			t.Errorf("%s: %s, and listed is %t: %.600s", name, spec.State, listed, spec.Failure.Message)
		}
	}
	if t.Log(counts); counts["passed"] < 98 {
		t.Error("want at least 98 to pass")
	}
}
