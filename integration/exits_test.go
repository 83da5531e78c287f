//go:build machine

package integration

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

const (
	// earlierBuild is where the machine has the tree that BEFORE names.
	earlierBuild = "/mnt/before"
	// exitsFiles is the size of the checkout.
	exitsFiles = 500
)

var gitImage = image(lab.Image{Name: "lab.test/git:latest", Programs: []string{"/mnt/bin/git"}})

// counters are KVM's for one VM, and the page faults of the sandbox's processes on the host.
type counters map[string]float64

func countersOf(t *testing.T, h helpers) counters {
	dirs, _ := filepath.Glob(fmt.Sprintf("/sys/kernel/debug/kvm/%d-*", h.qemu))
	if len(dirs) != 1 {
		t.Fatalf("KVM has %v for QEMU", dirs)
	}
	c := counters{}
	for _, name := range []string{"exits", "mmio_exits", "io_exits", "halt_exits", "irq_exits", "irq_injections", "pf_taken", "pages_4k", "pages_2m"} {
		c[name] = number(t, readFile(t, dirs[0]+"/"+name))
	}
	for _, pid := range h.all() {
		_, fields, _ := strings.Cut(readFile(t, fmt.Sprintf("/proc/%d/stat", pid)), ") ")
		c["host_faults"] += number(t, strings.Fields(fields)[7])
	}
	return c
}

// countExits starts a sandbox from a template, and returns it with the cost of each thing that it has done.
func countExits(t *testing.T, runtime string) (*box, map[string]counters) {
	w := newDirectory(t)
	w.sh(fmt.Sprintf(`git init -q; for i in $(seq %d); do echo $i > $i; done; touch -d yesterday *
		git add .; git -c user.name=a -c user.email=a@b commit -qm files`, exitsFiles)).ok(t)
	var b *box
	var h helpers
	within(t, 3*patience, func() error {
		if b != nil {
			removeTask(b.id)
			executeWithin(2*patience, nil, "flock", templatesDir+"/.lock", "true").ok(t)
		}
		id, pidFile := unique(), t.TempDir()+"/pid"
		b = &box{t: t, name: id, id: id}
		t.Cleanup(func() { removeTask(id) })
		executeWithin(2*patience, nil, "ctr", "run", "-d", "--null-io", "--runtime", runtime, "--pid-file", pidFile,
			"--mount=type=bind,dst=/w,options=rbind,src="+w.dir, gitImage(t), id, "sleep", "10000").ok(t)
		h = helpersOf(t, atoi(t, readFile(t, pidFile)))
		if !strings.Contains(readFile(t, fmt.Sprintf("/proc/%d/cmdline", h.qemu)), "-incoming") {
			return fmt.Errorf("%s booted", id)
		}
		return nil
	})
	costs := map[string]counters{"start": countersOf(t, h)}
	t.Logf("%s: start: %v", runtime, costs["start"])
	resident, counted := guestMemory(t, h)
	memory, _ := usage(t, h.all()...)
	t.Logf("%s: it takes %.0f MiB, of which %.0f are the guest's", runtime, memory-counted+resident, resident)
	count := func(what string, times int, work func()) {
		before := countersOf(t, h)
		for range times {
			work()
		}
		costs[what] = countersOf(t, h)
		for name, value := range costs[what] {
			costs[what][name] = (value - before[name]) / float64(times)
		}
		t.Logf("%s: %s: %v", runtime, what, costs[what])
	}
	exec, status := taskExec(t, b.id, "true"), taskExec(t, b.id, "/mnt/bin/git", "-C", "/w", "status")
	count("first exec", 1, exec)
	count("exec", 5, exec)
	count("git status", 1, status)
	count("git status again", 1, status)
	return b, costs
}

// forksEarlierSnapshot has the earlier build save its sandbox, and this one fork that.
func forksEarlierSnapshot(t *testing.T, b *box) {
	run(b.ctrExec("echo remembered > /dev/shm/file")...).ok(t)
	name, id := unique(), unique()
	run(earlierBuild+"/bin/agentbox", "snapshot", "save", b.id, name).ok(t)
	removeTask(b.id)
	t.Cleanup(func() { removeTask(id) })
	run("ctr", "run", "-d", "--null-io", sandboxed, annotate("from", name), "--mount=type=bind,dst=/w,options=rbind,src="+t.TempDir(), gitImage(t), id).ok(t)
	run((&box{t: t, id: id}).ctrExec("cat /dev/shm/file /w/7")...).prints(t, "remembered\n7")
}
