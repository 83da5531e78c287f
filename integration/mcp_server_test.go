package integration

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

func TestMCPServer(t *testing.T) {
	t.Parallel()
	ok, no := newNames()
	newSite(t, lab.Public, ok)
	denied := newSite(t, lab.Public, no)
	p := newRunProject(t)
	serve := func(end string) (name string, r result) {
		name = unique()
		flags := fmt.Sprintf("--image %s --name %s --allow %s -a vm.memory=2Gi -a vm.cpus=2", lab.Busybox, name, ok)
		r = runNode(t, "mcp.mjs", "PROJECT="+p.dir, "FLAGS="+flags, "NAME="+name, "ASKED="+ok, "OTHER="+no, "END="+end)
		if r.status != 0 {
			t.Fatal(r.stderr)
		}
		within(t, patience, func() error {
			snapshots, _ := filepath.Glob(snapshotsDir + "/mcp.*")
			if left := append(sandboxesOf(t, p.dir), snapshots...); len(left) > 0 {
				return fmt.Errorf("left behind: %q", left)
			}
			return nil
		})
		return name, r
	}

	_, r := serve("close")
	untouched(t, denied)
	// What was written after the restore can be had, though the sandbox and the snapshot are gone.
	fork := r.ok(t)
	agentbox("diff", fork).says(t, "after.txt", "pre-commit")
	agentbox("apply", "--yes", fork, "after.txt").ok(t)
	p.sh("cat after.txt").prints(t, "after")

	serve("kill")
	run(p.command("mcp", "--image", lab.Busybox, "--allow", "*.com")...).fails(t, "anyone can register")
}
