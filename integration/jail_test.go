package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

// rootOf lists a process's root directory.
func rootOf(t *testing.T, pid int) string {
	t.Helper()
	return strings.Join(strings.Fields(run("ls", fmt.Sprintf("/proc/%d/root/", pid)).ok(t)), " ")
}

// jailed checks, from outside, what a sandbox's helpers can do and see.
func jailed(t *testing.T, h helpers) {
	t.Helper()
	namespace := func(pid int, kind string) string {
		return run("readlink", fmt.Sprintf("/proc/%d/ns/%s", pid, kind)).ok(t)
	}

	for _, pid := range []int{h.qemu, h.holder} {
		if uid, caps := procStatus(pid, "Uid"), procStatus(pid, "CapPrm"); strings.HasPrefix(uid, "0") || caps != "0000000000000000" {
			t.Errorf("%s has the user %s and the capabilities %s", procStatus(pid, "Name"), uid, caps)
		}
	}
	for _, pid := range []int{h.qemu, h.fileServer} {
		if procStatus(pid, "Seccomp") != "2" || procStatus(pid, "NoNewPrivs") != "1" {
			t.Errorf("%s has no seccomp filter, or can gain privileges", procStatus(pid, "Name"))
		}
		for _, kind := range []string{"mnt", "net", "pid", "ipc"} {
			if own := namespace(pid, kind); own == namespace(h.shim, kind) || own == namespace(h.holder, kind) {
				t.Errorf("%s shares its %s namespace", procStatus(pid, "Name"), kind)
			}
		}
	}
	if got := rootOf(t, h.qemu); got != "bin firmware guest lib lib64 ram" {
		t.Errorf("QEMU's root holds %s", got)
	}
	run("touch", fmt.Sprintf("/proc/%d/root/x", h.qemu)).fails(t, "Read-only")
	for _, name := range strings.Fields(rootOf(t, h.fileServer)) {
		if !strings.HasPrefix(name, "1-") {
			t.Errorf("virtiofsd's root holds %s", name)
		}
	}
}

func TestTheJail(t *testing.T) {
	t.Parallel()
	b := startBox(t, lab.Agentbox)
	h := helpersOf(t, b.pid())
	jailed(t, h)
	if got, want := rootOf(t, h.holder), strings.Join(strings.Fields(b.sh("ls /").ok(t)), " "); got != want {
		t.Errorf("the holder's root holds %s, and the container's %s", got, want)
	}
}
