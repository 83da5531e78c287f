package integration

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/creack/pty"

	"github.com/agentbox/agentbox/integration/lab"
)

// terminal is a command running under a 50x132 terminal, as a person would run it.
type terminal struct {
	t       *testing.T
	master  *os.File
	process *os.Process
	exited  chan int

	mu     sync.Mutex
	screen bytes.Buffer
}

func openTerminal(t *testing.T, argv ...string) *terminal {
	t.Helper()
	cmd := exec.Command(argv[0], argv[1:]...)
	master, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 50, Cols: 132})
	check(t, err)
	term := &terminal{t: t, master: master, process: cmd.Process, exited: make(chan int, 1)}
	t.Cleanup(func() { _ = cmd.Process.Kill(); master.Close() })
	go func() {
		for buf := make([]byte, 4096); ; {
			n, err := master.Read(buf)
			term.mu.Lock()
			term.screen.Write(buf[:n])
			term.mu.Unlock()
			if err != nil {
				break
			}
		}
		_ = cmd.Wait()
		term.exited <- cmd.ProcessState.ExitCode()
	}()
	return term
}

func (term *terminal) send(keys string) {
	term.t.Helper()
	_, err := term.master.WriteString(keys)
	check(term.t, err)
}

// expect waits for text, and returns all that came up to its end.
func (term *terminal) expect(text string) (seen string) {
	term.t.Helper()
	within(term.t, patience, func() error {
		term.mu.Lock()
		defer term.mu.Unlock()
		at := strings.Index(term.screen.String(), text)
		if at < 0 {
			return fmt.Errorf("want %q on the screen, which shows %q", text, term.screen.String())
		}
		seen = string(term.screen.Next(at + len(text)))
		return nil
	})
	return seen
}

func (term *terminal) expectExit(want int) {
	term.t.Helper()
	select {
	case got := <-term.exited:
		if got != want {
			term.t.Errorf("exit status %d, want %d; the screen shows %q", got, want, term.screen.String())
		}
	case <-time.After(patience):
		term.t.Fatal("the command did not exit")
	}
}

// sizeIs waits until the terminal in the container has a size. Clients set it only after the start.
func sizeIs(size string) string {
	return `until [ "$(stty size)" = "` + size + `" ]; do sleep 0.1; done; echo "size $(stty size)."` + "\n"
}

func TestTerminalSizeResizeAndInterrupt(t *testing.T) {
	bothRuntimes(t, func(t *testing.T, runtime string) {
		for _, argv := range [][]string{
			{"nerdctl", "run", "--rm", "-it", "--runtime", runtime, lab.Busybox, "sh"},
			{"nerdctl", "exec", "-it", startBox(t, runtime).name, "sh"},
		} {
			term := openTerminal(t, argv...)
			term.expect("/ #")
			term.send(sizeIs("50 132"))
			term.expect("size 50 132.")
			check(t, pty.Setsize(term.master, &pty.Winsize{Rows: 31, Cols: 77}))
			term.send(sizeIs("31 77"))
			term.expect("size 31 77.")

			term.send("sh -c 'echo wait$((1+1)); exec sleep 10000'\n")
			term.expect("wait2")
			term.send("\x03")
			term.expect("/ #")
			term.send("echo status=$?\n")
			term.expect("status=130")
			term.send("exit\n")
			term.expectExit(0)
		}
	})
}

func TestDetachAndAttachLoseNothing(t *testing.T) {
	bothRuntimes(t, func(t *testing.T, runtime string) {
		name, dir := unique(), t.TempDir()
		t.Cleanup(func() { run("nerdctl", "rm", "-f", name) })
		first := openTerminal(t, "nerdctl", "run", "-it", "--name", name, "--log-driver", "none", "--runtime", runtime, "-v", dir+":/w", lab.Busybox,
			"sh", "-c", "echo ready; until [ -e /w/go ]; do sleep 0.1; done; seq 300; touch /w/done; read line; echo got $line; exit 7")
		first.expect("ready")
		first.send("\x10\x11")
		first.expectExit(0)

		writeFile(t, dir+"/go", "")
		eventually(t, "done", "ls", dir)
		second := openTerminal(t, "nerdctl", "attach", name)
		if got, want := strings.Fields(second.expect("300")), strings.Fields(run("seq", "300").ok(t)); fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("after attaching: %v", got)
		}
		second.send("more\n")
		second.expect("got more")
		second.expectExit(7)
	})
}

// The README's command, typed by a person.
func TestAShellInASandbox(t *testing.T) {
	t.Parallel()
	okSite, noSite, dir := newSite(t, lab.Public, "ok.test"), newSite(t, lab.Public, "no.test"), t.TempDir()
	term := openTerminal(t, "nerdctl", "run", "--rm", "-it", "--runtime", lab.Agentbox, "-v", dir+":/w", "-p", "8080:80",
		"--annotation", "io.agentbox.egress.allow=ok.test", lab.Busybox, "sh")
	term.expect("/ #")

	term.send("uname -r\n")
	term.expect("-agentbox")
	term.send("echo served-$((6*7)) > /w/index.html; httpd -h /w\n")
	eventually(t, "served-42", "curl", "-sS", "http://127.0.0.1:8080/")
	if got := readFile(t, dir+"/index.html"); got != "served-42\n" {
		t.Errorf("the host's file holds %q", got)
	}
	term.send("wget -qO- http://ok.test/\n")
	term.expect("hello from ok.test")
	term.send("wget -qO- http://no.test/; wget -qO- http://" + noSite.Addr.String() + "/; echo status=$?\n")
	term.expect("status=1")
	term.send("exit 3\n")
	term.expectExit(3)
	if okSite.Connections() != 1 || noSite.Connections() != 0 {
		t.Errorf("ok.test saw %d connections and no.test %d, want 1 and 0", okSite.Connections(), noSite.Connections())
	}
}
