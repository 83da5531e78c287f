package cli

import (
	"os"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/internal/sandbox/boxes"
)

func TestCommandsOnASandboxThatIsGone(t *testing.T) {
	saved, dir := hostDirs, t.TempDir()
	hostDirs = boxes.Dirs{Log: dir, State: dir, Run: dir}
	defer func() { hostDirs = saved }()
	log := `{"v":1,"kind":"start","name":"agent","accelerator":"kvm","phase":"setup","memory":1073741824}
{"v":1,"kind":"dns","verdict":"deny","host":"no.test","fix":"io.agentbox.egress.allow=no.test","count":4}
{"v":1,"kind":"process","source":"guest","command":["\u001b[2J\u009b"]}
`
	if err := os.WriteFile(hostDirs.Files("abc.0").Log, []byte(log), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		args         string
		status       int
		want, absent string
	}{
		{"ps", 0, "NAME", "agent"},
		{"ps --json", 0, "[]", "agent"},
		{"ps -a", 0, "abc agent stopped kvm setup 1Gi 4", "\x1b"},
		{"log agent -f", 0, `\x1b[2J\u009b`, "\x1b"},
		{"log --json ab", 0, `"count":4`, "\u009b"},
		{"log --denied agent", 0, "no.test", "process"},
		{"report agent", 0, "4x no.test", "\x1b"},
		{"report agent --html --json", 2, "choose", "no.test"},
		{"policy suggest agent", 0, "left out", "allow="},
		{"policy suggest agent --denied", 0, "io.agentbox.setup.allow=no.test", "left out"},
		{"policy show agent", 1, "not running", "phase"},
		{"seal agent", 1, "not running", "sealed"},
		{"approve agent", 1, "not running", "Waiting"},
		{"revoke agent", 2, "RULE", "revoked"},
		{"log other", 1, "ps -a", "no.test"},
		{"prune --older-than=-1h", 2, "not an age", "removed"},
		{"prune --older-than=1d --json", 0, "[]", "abc"},
		{"prune --older-than=0", 0, "removed", "would"},
	} {
		status, out := runCLI(strings.Fields(c.args)...)
		if status != c.status || !strings.Contains(strings.Join(strings.Fields(out), " "), c.want) || strings.Contains(out, c.absent) {
			t.Errorf("%s: got %d and %q", c.args, status, out)
		}
	}
}
