package integration

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/creack/pty"
)

// member is a user who is not root, with a checkout in their home directory.
type member struct {
	t *testing.T
	// name is that of the checkout, and so of its sandbox.
	home, dir, name string
	// groups is a list for setpriv, and socket where the service is.
	groups, socket string
}

const memberID = "2001"

// newMember returns a member of the group agentbox, which must exist. Their git and their configuration note who runs them.
func newMember(t *testing.T, socket string) member {
	t.Helper()
	group, err := user.LookupGroup("agentbox")
	check(t, err)
	home, err := os.MkdirTemp("", "home") //nolint:usetesting // Only root can reach the test's own directories.
	check(t, err)
	m := member{t: t, home: home, name: unique(), groups: group.Gid, socket: socket}
	m.dir = filepath.Join(home, m.name)
	t.Cleanup(func() { removeSandboxesOf(t, m.dir); os.RemoveAll(home) })
	run("sh", "-ec", `cd "$0"; mkdir bin "$1"; cp "$(command -v agentbox)" bin
		printf '#!/bin/sh\nid -u >>%s/ran\nexec /usr/bin/git "$@"\n' "$0" >bin/git; chmod +x bin/git; : >ran; chown -R "$2:$2" .`, home, m.name, memberID).ok(t)
	return m
}

// command returns the command line that runs argv as the member, in their checkout.
func (m member) command(argv ...string) []string {
	return slices.Concat([]string{
		"setpriv", "--reuid", memberID, "--regid", memberID, "--groups", m.groups,
		"env", "-i", "-C", m.dir, "HOME=" + m.home, "PATH=" + m.home + "/bin:/usr/bin:/bin", "TERM=dumb", "AGENTBOX_SOCKET=" + m.socket,
	}, argv)
}

func (m member) sh(script string) result { return run(m.command("sh", "-ec", script)...) }

// startService runs `agentbox serve` until stop is called, or the test ends.
func startService(t *testing.T, socket string) (stop func(syscall.Signal)) {
	t.Helper()
	cmd := exec.Command("agentbox", "serve", "--socket", socket)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	check(t, cmd.Start())
	stop = func(signal syscall.Signal) {
		_ = cmd.Process.Signal(signal)
		_ = cmd.Wait()
	}
	t.Cleanup(func() { stop(syscall.SIGTERM) })
	eventually(t, "PHASE", newMember(t, socket).command("agentbox", "ps")...)
	return stop
}

var addGroup = sync.OnceValue(func() result { return run("groupadd", "--system", "--force", "agentbox") })

func serviceSocket(t *testing.T) string {
	t.Helper()
	addGroup().ok(t)
	return shortDir(t) + "/socket"
}

func TestAMemberOfTheGroupNeedsNoSudo(t *testing.T) {
	t.Parallel()
	socket := serviceSocket(t)
	stop := startService(t, socket)
	m := newMember(t, socket)
	m.sh(`git init -q; git config --global user.name Member; git config --global user.email m@ok.test; echo one >file; git add file; git commit -qm one
		git config core.fsmonitor "id -u >>$HOME/ran; false"; echo 'egress.deny = "no.test"' >agentbox.toml; agentbox trust --yes`).ok(t)

	term := openTerminal(t, m.command("agentbox", "run", "--image", devImage(t), "-a", "vm.memory=2Gi", "-a", "vm.cpus=2", "shell")...)
	term.expect("$ ")
	term.send(sizeIs("50 132"))
	term.expect("size 50 132.")
	check(t, pty.Setsize(term.master, &pty.Winsize{Rows: 31, Cols: 77}))
	term.send(sizeIs("31 77"))
	term.expect("size 31 77.")

	// Neither the sandbox nor its terminal depends on the service.
	stop(syscall.SIGKILL)
	m.sh("agentbox ps").fails(t, "no service is listening", "sudo")
	startService(t, socket)
	term.send("echo two >file; echo x >.envrc; git add file; git commit -qm two; echo \"$(id -u) $(git log -1 --format=%an).\"\n")
	term.expect(memberID + " Member.")

	r := execute(strings.NewReader("typed"), m.command("agentbox", "exec", m.name, "--", "sh", "-c", `cat; echo "$0" >&2; exit 42`, "a b")...)
	if r.status != 42 || r.stdout != "typed" || r.stderr != "a b\n" {
		t.Errorf("the streams or the status did not pass: %v", r)
	}
	argv := m.command("agentbox", "exec", m.name, "--", "sh", "-c", `trap 'exit 7' TERM; touch ready; while :; do sleep 0.1; done`)
	trapping := exec.Command(argv[0], argv[1:]...)
	check(t, trapping.Start())
	eventually(t, "ready", "ls", m.dir)
	check(t, trapping.Process.Signal(syscall.SIGTERM))
	if _ = trapping.Wait(); trapping.ProcessState.ExitCode() != 7 {
		t.Errorf("after SIGTERM the command ended with %v", trapping.ProcessState)
	}
	m.sh("agentbox allow "+m.name+" late.test; agentbox policy show "+m.name).says(t, "late.test", "no.test")
	testJobControl(t, m)

	term.send("exit 3\n")
	term.expectExit(3)
	m.sh("agentbox diff --exit-code "+m.name).exits(t, 1)
	m.sh("echo y | agentbox apply "+m.name+"; agentbox report --html "+m.name+" >report.html; cat .envrc").says(t, "applied")
	m.sh("agentbox undo --yes "+m.name+" >/dev/null; cat file").prints(t, "one")
	run("find", m.home, "!", "-uid", memberID).prints(t, "")
	run("sort", "-u", m.home+"/ran").prints(t, memberID)
	m.sh("agentbox rm " + m.name).ok(t)
}

// testJobControl needs the member's sandbox to be running.
func testJobControl(t *testing.T, m member) {
	follower := func() (pid int) {
		for _, pid := range allPids() {
			args, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
			if bytes.HasSuffix(args, []byte("log\x00-f\x00"+m.name+"\x00")) && strings.HasPrefix(procStatus(pid, "Uid"), "0") {
				return pid
			}
		}
		return 0
	}
	isStopped := func(want bool) func() error {
		return func() error {
			if state := procStatus(follower(), "State"); state == "" || strings.HasPrefix(state, "T") != want {
				return fmt.Errorf("root's command is in the state %q", state)
			}
			return nil
		}
	}
	shell := openTerminal(t, m.command("PS1=ready> ", "bash", "--norc", "-i")...)
	shell.expect("ready> ")
	shell.send("agentbox log -f " + m.name + "\n")
	shell.expect("late.test")
	shell.send("\x1a")
	shell.expect("Stopped")
	within(t, patience, isStopped(true))
	shell.send("fg\n")
	within(t, patience, isStopped(false))
	shell.send("\x03")
	shell.expect("ready> ")
	shell.send("echo status=$?\n")
	shell.expect("status=130")

	// A command does not outlive a client that is killed.
	shell.send("agentbox log -f " + m.name + " &\n")
	shell.expect("late.test")
	pid := follower()
	shell.send("kill -KILL $!\n")
	within(t, patience, gone(pid))
}

func TestTheServiceRunsNothingOfTheCallersAsRoot(t *testing.T) {
	t.Parallel()
	socket := serviceSocket(t)
	m := newMember(t, socket)
	m.sh("agentbox policy check -a egress.allow=ok.test ok.test").says(t, "allow") // It needs no service.
	// With a mistake in its configuration, doctor boots nothing.
	doctor := []string{"agentbox", "doctor", "--config", writeFile(t, t.TempDir()+"/config.toml", "mistake")}
	examine := func(env ...string) result {
		return run(slices.Concat([]string{"env", "AGENTBOX_SOCKET=" + socket}, env, doctor)...)
	}
	examine().fails(t, "there is no socket at "+socket, "agentbox serve")
	startService(t, socket)
	examine().fails(t, socket+" runs commands for the group")
	examine("SUDO_UID="+memberID, "SUDO_GID="+memberID).fails(t, "you are not in the group")

	outsider := m
	outsider.groups = memberID
	outsider.sh("agentbox ps").fails(t, "usermod -aG agentbox")
	check(t, os.Chmod(socket, 0o666))
	outsider.sh("agentbox ps").fails(t, "usermod -aG agentbox")
	outsider.sh("agentbox verify box -- true").exits(t, 2)

	// With a configuration of their own, a command is theirs too.
	m.sh(": >own.toml; echo value | agentbox secret set own --config own.toml --host ok.test; agentbox serve").fails(t, "start it with sudo")
	m.sh("agentbox secret ls --config own.toml").says(t, "ok.test")
	run("find", m.home, "!", "-uid", memberID).prints(t, "")
	run("env", "AGENTBOX_SERVED=", "agentbox", "uninstall", "--dry-run").fails(t, "the service runs neither")

	// The kernel names the caller, and the caller's files are read with the caller's rights.
	writeFile(t, m.dir+"/agentbox.toml", "egress.allow = 'root.test'")
	check(t, os.Chmod(m.dir+"/agentbox.toml", 0o600))
	m.sh("SUDO_UID=0 SUDO_GID=0 AGENTBOX_CALLER_GROUPS=0 agentbox trust --yes").fails(t, "permission denied")
	check(t, os.Remove(m.dir+"/agentbox.toml"))
	m.sh("git init -q; : >../ran; SUDO_UID=0 SUDO_GID=0 agentbox trust").says(t, "nothing to accept")
	run("sort", "-u", m.home+"/ran").prints(t, memberID)

	// Root's command has the caller's variables only under other names.
	term := openTerminal(t, m.command("LANG=/tmp/locale", "LC_TIME=C", "GIT_DIR=/tmp", "agentbox", "secret", "set", m.name, "--host", "ok.test")...)
	term.expect("Value of")
	pid := strings.TrimSpace(run("pgrep", "-u", "root", "-f", "secret set "+m.name).ok(t))
	env := "\x00" + readFile(t, "/proc/"+pid+"/environ")
	for entry, want := range map[string]bool{"LC_TIME=C": true, "SUDO_UID=" + memberID: true, "LANG=/tmp": false, "GIT_DIR=": false, "PATH=" + m.home: false, "HOME=" + m.home: false} {
		if strings.Contains(env, "\x00"+entry) != want {
			t.Errorf("that root's command has %s is %v", entry, !want)
		}
	}
	term.send("\x03")
	term.expectExit(1)
}
