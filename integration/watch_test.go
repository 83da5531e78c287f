package integration

import (
	"debug/buildinfo"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

// tmux is a real terminal, whose screen can be read.
type tmux struct {
	t      *testing.T
	socket string
}

func startTmux(t *testing.T, script string) tmux {
	term := tmux{t, "/run/tmux-" + unique()} // The test's own directory has too long a name for a socket.
	term.do("-f", "/dev/null", "new-session", "-d", "-x", "160", "-y", "50", "sh", "-c", script+`; echo "exited with $?"; stty -a; exec cat`)
	t.Cleanup(func() { run("tmux", "-S", term.socket, "kill-server") })
	return term
}

func (term tmux) do(args ...string) string {
	term.t.Helper()
	return run(append([]string{"env", "LC_ALL=C.UTF-8", "tmux", "-S", term.socket}, args...)...).ok(term.t)
}

// shows waits until the screen matches the pattern, and returns it.
func (term tmux) shows(pattern string) (screen string) {
	term.t.Helper()
	within(term.t, patience, func() error {
		if screen = term.do("capture-pane", "-p"); !regexp.MustCompile("(?m)" + pattern).MatchString(screen) {
			return fmt.Errorf("want %#q on the screen:\n%s", pattern, screen)
		}
		return nil
	})
	return screen
}

// decide selects the row that has the text, and presses a key.
func (term tmux) decide(text, key string) {
	term.t.Helper()
	row := `^[ >] .*` + regexp.QuoteMeta(text)
	term.shows(row)
	rows := regexp.MustCompile(`(?m)^[ >] \S.*$`)
	for i, line := range rows.FindAllString(term.shows(row), -1) {
		if strings.Contains(line, text) {
			term.do(append([]string{"send-keys", "PageUp"}, slices.Repeat([]string{"Down"}, i)...)...)
			break
		}
	}
	term.shows(`^> .*` + regexp.QuoteMeta(text))
	term.do("send-keys", key)
}

func TestTheDashboardDecidesWithAKeyAndShowsTheGuestsTextAsText(t *testing.T) {
	t.Parallel()
	ok, no := newNames()
	site := newSite(t, lab.Public, ok, no)
	w := newDirectory(t)
	b := startBox(t, lab.Agentbox, askMode, annotate("egress.ask-when", "attached"), annotate("workspace", "review"), "-v", w.dir+":/w")

	// With nobody attached, nothing waits.
	b.sh("wget -qO- "+no).fails(t, "bad address")
	hostile := `x\033]2;owned\007\033[2J\342\200\256y`
	b.sh(`echo wanted >/w/keep; echo unwanted >"/w/$(printf '` + hostile + `')"`).ok(t)

	// It shows all sandboxes and is attached to them, so it gets a directory with only this one's log.
	term := startTmux(t, fmt.Sprintf(`unshare -m sh -ec 'only=$1/${0##*/}; touch $only; mount --bind $0 $only; mount --rbind $1 ${0%%/*}; exec agentbox watch' %s %s`,
		listed(t, b.name).Log, t.TempDir()))
	const escaped = `x\x1b]2;owned\a\x1b[2J\u202ey`
	term.shows(`1 running: ` + b.name + `(?s).*Waiting \(0\).*Held writes \(2\).*` + regexp.QuoteMeta(escaped) + `.*Denied.*` + no)

	waiting := begin(b.exec("wget -qO- " + ok)...)
	term.shows(`Waiting \(1\)`)
	term.do("set-buffer", "a")
	term.do("paste-buffer", "-p") // A paste decides nothing.
	untouched(t, site)
	term.decide(ok+":80", "o")
	(<-waiting).prints(t, "hello from "+ok)
	term.shows("allowed once " + ok)

	waiting = begin(b.exec("wget -qO- " + ok + ":9999")...)
	term.decide(ok+":9999", "b")
	(<-waiting).fails(t, "refused")
	term.shows("blocked " + ok)
	b.sh("wget -qO- "+ok+":9999").fails(t, "refused")

	term.decide(no+": no rule", "a")
	term.shows("allowed " + no)
	b.sh("wget -qO- "+no).prints(t, "hello from "+no)

	term.decide("/keep", "a")
	term.shows(`\+wanted(?s).*Write these to the host\?`)
	term.do("send-keys", "y", "Enter")
	term.shows("applied 1 write\nPress Enter")
	term.do("send-keys", "Enter")
	term.shows(`Held writes \(1\)(?s).*apply has finished`)
	term.decide(escaped, "d")
	term.shows(regexp.QuoteMeta(escaped) + `\nDrop that for good\?`)
	term.do("send-keys", "y", "Enter")
	term.shows("discarded 1 write\nPress Enter")
	term.do("send-keys", "Enter")
	term.shows(`Held writes \(0\)`)
	w.sh("cat *").prints(t, "wanted")
	if title := term.do("display-message", "-p", "#{pane_title}"); strings.Contains(title, "owned") {
		t.Errorf("the guest set the title to %q", title)
	}

	term.do("resize-window", "-x", "30", "-y", "5")
	term.shows("too small")
	term.do("resize-window", "-x", "160", "-y", "50")

	// When it ends, the terminal is as it was, and nobody is attached.
	waiting = begin(b.exec("wget -qO- " + ok)...)
	term.shows(`Waiting \(1\)`)
	term.do("send-keys", "q")
	term.shows(`exited with 0(?s).* icanon .* echo `)
	term.do("send-keys", "typed", "Enter")
	term.shows("^typed\ntyped$") // The terminal echoes it, and so does cat.
	(<-waiting).fails(t, "403")
	agentbox("log", b.name).says(t, "nobody is attached")
	agentbox("watch").fails(t, "needs a terminal")
}

func TestTheShimHasNoTerminalLibrary(t *testing.T) {
	t.Parallel()
	for program, want := range map[string]bool{"agentbox": true, "containerd-shim-agentbox-v1": false} {
		path, err := exec.LookPath(program)
		check(t, err)
		info, err := buildinfo.ReadFile(path)
		check(t, err)
		if got := strings.Contains(info.String(), "tcell"); got != want {
			t.Errorf("%s has tcell: %v", program, got)
		}
	}
}
