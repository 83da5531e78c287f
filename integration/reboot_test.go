package integration

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

// loseEverythingVolatile does to a sandbox what a loss of power would: nothing gets to clean up, and no
// process, mount or cgroup is left. containerd is then not running.
func loseEverythingVolatile(t *testing.T, b *box) {
	all := slices.DeleteFunc(allPids(), func(pid int) bool {
		groups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
		return !strings.Contains(string(groups), b.id)
	})
	world.KillContainerd()
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		for _, pid := range all {
			_ = syscall.Kill(pid, signal) // Some die with the shim.
		}
	}
	within(t, patience, gone(all...))
	// A process shows as gone once its first thread is, and its last one closes the root that it watched.
	within(t, patience, func() error { return syscall.Unmount(bundlesDir+b.id+"/rootfs", 0) })
	within(t, patience, func() error {
		return exec.Command("find", "/sys/fs/cgroup", "-depth", "-type", "d", "-name", b.id, "-delete").Run()
	})
}

func TestAReboot(t *testing.T) {
	for name, keepsRun := range map[string]bool{"that empties /run": false, "that keeps /run": true} {
		t.Run(name, func(t *testing.T) {
			if keepsRun {
				slow(t)
			}
			ok, setup := newNames()
			newSite(t, lab.Public, ok, setup)
			bystander := exec.Command("sleep", "1000")
			check(t, bystander.Start())
			defer func() { _ = bystander.Process.Kill(); _ = bystander.Wait() }()
			clean, c := leavesNothing(t), newDirectory(t)
			b := startBox(t, lab.Agentbox, "-v", c.dir+":/w", "-p", "8095:80", annotate("setup.allow", setup), annotate("mounts.cache", "/cache"))
			b.sh("echo written | tee /file > /w/file; echo held > /w/.envrc; echo cached > /cache/file; sync").ok(t)
			agentbox("seal", b.name).ok(t)
			agentbox("allow", b.name, ok).ok(t)
			saved, log := save(t, b.name), listed(t, b.id).Log

			loseEverythingVolatile(t, b)
			// Writes that the loss cut short.
			run("sh", "-ec", `printf '{"v":1,"ki' >> "$0"; for f in /var/lib/agentbox/held/$1*/*/journal; do printf '{"path":"Lm' >> $f; done
				mkdir -p $2/.saving-1/vm`, log, b.id, snapshotsDir).ok(t)
			if keepsRun {
				run("sed", "-i", fmt.Sprintf(`s/"shim_pid":[0-9]*/"shim_pid":%d/`, bystander.Process.Pid), bundlesDir+b.id+"/agentbox.json").ok(t)
			} else {
				run("rm", "-r", "--one-file-system", "/run/containerd", "/run/agentbox").ok(t)
			}
			check(t, world.StartContainerd())

			if status, l := b.inspect("{{.State.Status}}"), listed(t, b.id); status == "running" || l.State != "stopped" || l.Held != 1 {
				t.Errorf("the engine says %s, and ps says %+v", status, l)
			}
			run("nerdctl", "start", b.name).ok(t)
			b.sh("echo more > /w/.mcp.json; cat /file /w/file /w/.envrc; wget -qO- "+ok+"; wget -qO- "+setup).
				fails(t, "written\nwritten\nheld\nhello from "+ok, "bad address")
			b.sh("cat /cache/file").prints(t, "cached")
			agentbox("diff", b.name).says(t, ".envrc", ".mcp.json")
			agentbox("log", b.name).says(t, "seal", setup)
			f := fork(t, saved, lab.Busybox, "-v", c.dir+":/w")
			f.sh("cat /w/.envrc").prints(t, "held")

			run("nerdctl", "rm", "-f", b.name, f.name).ok(t)
			agentbox("snapshot", "rm", saved).ok(t)
			agentbox("prune").ok(t)
			clean()
			if !alive(bystander.Process.Pid) {
				t.Error("the process that has the old shim's pid was killed")
			}
		})
	}
}
