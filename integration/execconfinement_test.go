package integration

import (
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

func TestAnExecIsConfinedAsUnderRunc(t *testing.T) {
	t.Parallel()
	// A profile that allows by default shows whether an exec has its rules, and not just some filter.
	profile := writeFile(t, t.TempDir()+"/seccomp.json",
		`{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 28}]}`)
	const describe = `grep -E '^(Uid|Gid|Groups|Cap...|NoNewPrivs|Seccomp|SigBlk):' /proc/self/status; ulimit -n; umask; cat /proc/self/timerslack_ns
		for kind in cgroup ipc mnt net pid user uts; do [ $(readlink /proc/self/ns/$kind) = $(cat /tmp/$kind) ] && echo in $kind; done
		cmp /proc/self/cgroup /tmp/groups; mkdir /tmp/new 2>&1; true`
	const note = `for kind in cgroup ipc mnt net pid user uts; do readlink /proc/self/ns/$kind > /tmp/$kind; done; cat /proc/self/cgroup > /tmp/groups; echo noted; `
	seen := map[string]string{}
	for _, runtime := range []string{lab.Runc, lab.Agentbox} {
		b := startScript(t, runtime, lab.Busybox, note+idle, "--security-opt=seccomp="+profile, "--security-opt=no-new-privileges",
			"--cap-drop=ALL", "--cap-add=KILL", "--ulimit=nofile=777:888", "--group-add=44")
		eventually(t, "noted", "nerdctl", "logs", b.name)
		seen[runtime] = b.sh(describe).ok(t) + "\n" + run("nerdctl", "exec", "--user=1000:1000", b.name, "sh", "-c", describe).ok(t)
	}
	if got, want := seen[lab.Agentbox], seen[lab.Runc]; got != want || strings.Count(got, "No space left") != 2 {
		t.Errorf("under runc:\n%s\nunder agentbox:\n%s", want, got)
	}
}
