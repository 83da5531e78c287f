package cli

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/agentbox/agentbox/internal/sandbox/boxes"
	"github.com/agentbox/agentbox/internal/sandbox/control"
)

// useEmptyHost makes the commands look at directories of the test's own.
func useEmptyHost(t *testing.T) {
	// Not t.TempDir, whose path may be too long for a socket.
	saved, dir := hostDirs, must(os.MkdirTemp("", "host")) //nolint:usetesting // See above.
	hostDirs = boxes.Dirs{Log: dir, State: dir, Run: dir}
	t.Cleanup(func() { hostDirs = saved; os.RemoveAll(dir) })
}

// expect runs a command that must succeed. Its output, with spaces collapsed, must have each phrase, or
// lack one that starts with "!".
func expect(t *testing.T, args string, phrases ...string) {
	t.Helper()
	status, out := runCLI(strings.Fields(args)...)
	if status != 0 {
		t.Errorf("%s exited with %d:\n%s", args, status, out)
	}
	for _, phrase := range phrases {
		text, absent := strings.CutPrefix(phrase, "!")
		if strings.Contains(strings.Join(strings.Fields(out), " "), text) == absent {
			t.Errorf("%s: want %q in\n%s", args, phrase, out)
		}
	}
}

// fullLogDisk is a sandbox that cannot write its log.
type fullLogDisk struct {
	control.Sandbox
	status control.Status
}

func (s fullLogDisk) Status() control.Status { return s.status }
func (fullLogDisk) Flush() error             { return syscall.ENOSPC }

func TestPsAsksTheSandboxWhatItsLogCannotSay(t *testing.T) {
	useEmptyHost(t)
	files := hostDirs.Files("abc.0")
	must(0, os.WriteFile(files.Log, []byte(`{"v":1,"kind":"start","name":"agent","accelerator":"kvm","phase":"setup"}`+"\n"), 0o600))
	for want, status := range map[string]control.Status{
		"agent running kvm sealed":                   {Running: true},
		"agent running kvm setup":                    {Running: true, SetupEnds: time.Now()},
		"agent suspended kvm sealed":                 {Running: true, Suspended: true},
		"agent paused (the disk is full) kvm sealed": {Running: true, Paused: "the disk is full"},
	} {
		server := must(control.Serve(files.Socket, fullLogDisk{status: status}))
		expect(t, "ps", want, "no space left on device")
		if status.Paused != "" {
			expect(t, "ps --json", `"state": "paused", "paused": "the disk is full"`)
			expect(t, "report agent", "phase sealed")
		}
		server.Close()
	}
	expect(t, "ps -a", "agent stopped kvm setup")
	must(0, os.Mkdir(hostDirs.State+"/sandboxes", 0o700))
	must(0, os.WriteFile(files.State, []byte(`{"v":1,"changes":[{"action":"seal"}]}`), 0o600))
	expect(t, "ps -a", "agent stopped kvm sealed")
}
