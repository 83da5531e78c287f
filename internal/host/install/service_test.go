package install

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestUnitsAreWrittenOnlyWhereThePackageHasNone(t *testing.T) {
	s := initSystem{booted: t.TempDir(), packaged: t.TempDir(), local: t.TempDir()}
	put := func(path, content string) {
		t.Helper()
		if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	// carryOut applies the plan's changes, and returns its other steps and the service's local unit.
	carryOut := func(plan func(*Plan) error) (steps, unit string) {
		t.Helper()
		p := &Plan{}
		if err := plan(p); err != nil {
			t.Fatal(err)
		}
		for _, c := range p.Changes {
			if _, err := c.Apply(); err != nil {
				t.Fatal(err)
			}
		}
		data, _ := os.ReadFile(s.local + "/" + serviceName)
		return fmt.Sprint(p.Notes, p.After), string(data)
	}
	add := func(program string) func(*Plan) error { return func(p *Plan) error { return p.addService(s, program) } }

	if steps, unit := carryOut(add("/opt/100% mine/agentbox")); !strings.Contains(unit, `ExecStart="/opt/100%% mine/agentbox" serve`) || !strings.Contains(steps, "start agentbox.socket") {
		t.Errorf("from a tarball: %s\n%s", steps, unit)
	}
	put(s.packaged+"/"+socketName, socketUnit)
	if steps, unit := carryOut(add(packagedProgram)); unit != "" || !strings.Contains(steps, "daemon-reload") {
		t.Errorf("once the package is there: %s\n%s", steps, unit)
	}
	carryOut(add("/opt/agentbox"))
	put(s.local+"/"+serviceName, "my own")
	if steps, unit := carryOut(func(p *Plan) error { return p.removeService(s) }); unit != "my own" || exists(s.local+"/"+socketName) || !strings.Contains(steps, "did not write it") {
		t.Errorf("after uninstall: %s\n%s", steps, unit)
	}
}
