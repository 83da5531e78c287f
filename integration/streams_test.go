package integration

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

// This and the next are not run under runc, whose shim can report an exit before ctr has read the last of the output.
func TestEveryLineIsDelivered(t *testing.T) {
	t.Parallel()
	want := run("seq", "200000").stdout
	b := startBox(t, lab.Agentbox)
	for range 3 {
		for name, argv := range map[string][]string{
			"run":  ctrRun(lab.Agentbox, "seq 200000; seq 200000 >&2"),
			"exec": b.ctrExec("seq 200000; seq 200000 >&2"),
		} {
			if r := run(argv...); r.status != 0 || r.stdout != want || r.stderr != want {
				t.Errorf("%s: status %d, %d bytes on stdout and %d on stderr, want %d", name, r.status, len(r.stdout), len(r.stderr), len(want))
			}
		}
	}
}

func TestASlowReaderGetsEverything(t *testing.T) {
	t.Parallel()
	// ctr drops what it has not read when it hears of the exit. The shorter output would block the
	// writer under runc, but fits in the buffers between guest and host.
	for _, lines := range []string{"60000", "200000"} {
		argv := append([]string{"sh", "-c", `"$@" | { sleep 8; wc -l; }`, "sh"}, ctrRun(lab.Agentbox, "seq "+lines)...)
		run(argv...).prints(t, lines)
	}
}

func TestStandardInput(t *testing.T) {
	bothRuntimes(t, func(t *testing.T, runtime string) {
		b := startBox(t, runtime)
		run("nerdctl", "exec", b.name, "cat").prints(t, "")

		data := make([]byte, 50<<20)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		execute(bytes.NewReader(data), "nerdctl", "exec", "-i", b.name, "sha256sum").prints(t, fmt.Sprintf("%x  -", sha256.Sum256(data)))
		execute(strings.NewReader("one\ntwo\n"), nerdctlRun(runtime, "wc -l", "-i")...).prints(t, "2")
	})
}

func TestLogs(t *testing.T) {
	bothRuntimes(t, func(t *testing.T, runtime string) {
		b := startScript(t, runtime, lab.Busybox, "echo out; echo err >&2; exit 5")
		run("nerdctl", "wait", b.name).prints(t, "5")
		within(t, patience, func() error {
			if r := run("nerdctl", "logs", b.name); r.stdout != "out\n" || r.stderr != "err\n" {
				return fmt.Errorf("%v", r)
			}
			return nil
		})

		log := filepath.Join(t.TempDir(), "new", "log")
		run(ctrRun(runtime, "echo out; echo err >&2", "--log-uri", "file://"+log)...).prints(t, "")
		run("sort", log).prints(t, "err\nout")
	})
}

func TestExitStatus(t *testing.T) {
	bothRuntimes(t, func(t *testing.T, runtime string) {
		run(ctrRun(runtime, "exit 42")...).exits(t, 42)

		b := startBox(t, runtime)
		run(b.ctrExec("exit 42")...).exits(t, 42)
		run(b.ctrExec("kill -SEGV $$")...).exits(t, 128+11)
		run("nerdctl", "kill", b.name).ok(t)
		run("nerdctl", "wait", b.name).prints(t, "137")
	})
}

func TestAnExecEndsThoughItsChildKeepsItsOutputOpen(t *testing.T) {
	bothRuntimes(t, func(t *testing.T, runtime string) {
		b := startBox(t, runtime)
		term := openTerminal(t, b.ctrExec("trap '' HUP; sleep 10000 & echo started; exit 4", "-t")...)
		term.expect("started")
		term.expectExit(4)
	})
}
