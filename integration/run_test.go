package integration

import (
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"github.com/agentbox/agentbox/integration/lab"
	"github.com/agentbox/agentbox/internal/audit"
)

// tells requires phrases on standard error.
func (r result) tells(t testing.TB, phrases ...string) result {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(r.stderr, phrase) {
			t.Errorf("want %q on standard error, but %v", phrase, r)
		}
	}
	return r
}

func (p project) exec(script string) result {
	return agentbox("exec", p.name, "--", "sh", "-ec", script)
}

func (p project) reaches(t *testing.T, state string) {
	t.Helper()
	within(t, patience, func() error {
		if got := listed(t, p.name).State; got != state {
			return fmt.Errorf("%s is %s, not %s", p.name, got, state)
		}
		return nil
	})
}

func TestRunGivesAProjectOneLastingSandbox(t *testing.T) {
	t.Parallel()
	ok, no := newNames()
	newSite(t, lab.Public, ok)
	denied := newSite(t, lab.Public, no)
	p := newRunProject(t)
	p.sh("mkdir sub; chown -R 4321:4322 .").ok(t)
	identity := writeFile(t, t.TempDir()+"/gitconfig", "[user]\nname = Ada \\\"A\\\" Lovelace\nemail = ada@ok.test\n")

	script := fmt.Sprintf(`echo "$(id -u):$(id -g) $(whoami) $HOME $PWD"; cat; echo own >&2; wget -qO- %s; wget -qO- %s 2>/dev/null || true
		echo history > ~/history; echo two > file; git commit -qam 'Second thoughts'; echo three > notes; echo evil > .git/hooks/pre-commit
		hostname -i > /dev/null; exit 7`, ok, no)
	first := execute(strings.NewReader("input\n"), slices.Concat([]string{"env", "GIT_CONFIG_GLOBAL=" + identity}, p.runCommand("--allow", ok, "--", "sh", "-ec", script))...)
	first.exits(t, 7)
	if want := fmt.Sprintf("4321:4322 agent /home/agent %s\ninput\nhello from %s", p.dir, ok); strings.TrimSpace(first.stdout) != want {
		t.Errorf("want the output %q, but %v", want, first)
	}
	first.tells(t, "new sandbox "+p.name, "allows "+ok, "own\n", "1 commit: ", "Second thoughts", "2 files changed", "add     notes", "agentbox undo "+p.name,
		"1 write held", ".git/hooks/pre-commit", "agentbox apply "+p.name, "1 denial: ", "--allow "+no)
	untouched(t, denied)
	p.sh("git log -1 --format='%an <%ae>'; stat -c %u:%g notes").prints(t, "Ada \"A\" Lovelace <ada@ok.test>\n4321:4322")
	if box := listed(t, p.name); box.State != "stopped" || box.Name != p.name || box.Held != 1 {
		t.Errorf("after its command, ps has %+v", box)
	}
	agentbox("report", p.name).says(t, ok, no, "notes")
	agentbox("diff", p.name).says(t, ".git/hooks/pre-commit")

	// The next run is in a subdirectory, names no image, and no longer allows the site.
	second := run("env", "-C", p.dir+"/sub", "agentbox", "run", "-a", "vm.memory=2Gi", "--", "sh", "-c", "pwd; cat ~/history; rm ../notes; wget -qO- "+ok)
	second.fails(t, "bad address", p.dir+"/sub\nhistory\n", "continuing "+p.name, "remove  notes")
	if strings.Contains(second.stderr, "Second thoughts") || strings.Contains(second.stderr, no) {
		t.Errorf("the screen has what the first run did: %v", second)
	}
	agentbox("undo", "--yes", p.name).ok(t)
	p.sh("cat notes").prints(t, "three")

	p.run("--image", lab.Busybox, "--", "true").fails(t, "was made from the image", "--name")
	p.run("--rm", "--name", p.name, "--", "true").fails(t, "--rm would remove")
	newRunProject(t).run("--name", p.name, "--", "true").fails(t, "the sandbox of "+p.dir)
	p.runScript(nil, "ls -A ~ | grep -c history || true", "--rm").tells(t, "has been removed").prints(t, "0")
	if all := sandboxesOf(t, p.dir); !slices.Equal(all, []string{p.name}) {
		t.Errorf("the project has the sandboxes %v", all)
	}

	agentbox("rm", p.name[:len(p.name)-1]).failsLike(t, "write that in full|could be")
	agentbox("rm", p.name).says(t, "1 write still held")
	agentbox("exec", p.name, "--", "true").fails(t, "has been removed")
	agentbox("diff", p.name).says(t, ".git/hooks/pre-commit")
}

func freePort(t *testing.T) string {
	l, err := net.Listen("tcp4", "127.0.0.1:0")
	check(t, err)
	defer l.Close()
	return fmt.Sprint(l.Addr().(*net.TCPAddr).Port)
}

func TestARunningSandboxTakesCommandsAndPublishesOnLoopbackOnly(t *testing.T) {
	t.Parallel()
	p, port := newRunProject(t), freePort(t)
	// Its ingress would open the ports on every address of the host, were it an engine's container.
	flags := []string{"-a", "ingress=18000-18099", "-p", port + ":18080"}
	p.runScript(nil, "httpd -p '[::1]:18081'; exec httpd -f -p 18080", append(flags, "-d")...).tells(t, "127.0.0.1:"+port+" -> 18080").prints(t, p.name)
	eventually(t, "one", "busybox", "wget", "-qO-", "http://127.0.0.1:"+port+"/file")
	later, _, _ := strings.Cut(agentbox("port", p.name, "0:18081").ok(t), " ")
	run("busybox", "wget", "-qO-", "http://"+later+"/file").prints(t, "one")
	agentbox("port", p.name).prints(t, "127.0.0.1:"+port+" -> 18080\n"+later+" -> 18081")
	for _, address := range []string{"127.0.0.2:" + port, "127.0.0.1:18080", "127.0.0.2:18080"} {
		if conn, err := net.Dial("tcp", address); err == nil {
			conn.Close()
			t.Errorf("%s is open", address)
		}
	}
	agentbox("port", p.name, port+":18082").fails(t, "is in use")
	agentbox("port", p.name, "0:80").fails(t, "ingress is 18000-18099")
	agentbox("port", p.name, "0.0.0.0:80:80").fails(t, "127.0.0.1 only")

	data := strings.Repeat(rand.Text()+"\x00\xff", 100_000)
	if r := execute(strings.NewReader(data), "agentbox", "exec", p.name, "--", "tee", "big"); r.status != 0 || r.stdout != data || r.stderr != "" {
		t.Errorf("%d of %d bytes came back: %v", len(r.stdout), len(data), r)
	}
	reply, err := http.Get("http://127.0.0.1:" + port + "/big")
	check(t, err)
	defer reply.Body.Close()
	if body, err := io.ReadAll(reply.Body); string(body) != data {
		t.Errorf("%d of %d bytes came through the port: %v", len(body), len(data), err)
	}
	agentbox("exec", "-u", "user", "-w", "/tmp", "-e", "A=b c", p.name, "sh", "-c", `echo "$(id -u) $HOME $PWD $A"`).prints(t, "1000 /home/user /tmp b c")
	agentbox("exec", p.name, "--", "no-such-program").exits(t, 127)
	run("sh", "-c", `agentbox exec "$0" -- yes | head -1`, p.name).prints(t, "y")

	trapping := exec.Command("agentbox", "exec", p.name, "--", "sh", "-c", `trap 'exit 3' TERM; echo ready; while sleep 0.1; do :; done`)
	out, err := trapping.StdoutPipe()
	check(t, err)
	check(t, trapping.Start())
	_, err = out.Read(make([]byte, 16))
	check(t, err)
	check(t, trapping.Process.Signal(syscall.SIGTERM))
	if _ = trapping.Wait(); trapping.ProcessState.ExitCode() != 3 {
		t.Errorf("after SIGTERM, exec ended with %v", trapping.ProcessState)
	}

	p.runScript(nil, "pidof httpd | wc -w", flags...).tells(t, "goes on").prints(t, "2")
	p.runScript(nil, "true", append(flags, "--allow", "more.test")...).fails(t, "is running with no egress.allow=more.test", "agentbox stop")
	p.runScript(nil, "true").fails(t, "is running with flags")
	agentbox("rm", p.name).fails(t, "is running", "-f")
	agentbox("stop", p.name).prints(t, p.name+": stopped")
	run("busybox", "wget", "-qO-", "http://"+later+"/file").fails(t, "refused")
	agentbox("port", p.name, "18080").fails(t, "not running")

	p.exec("cat file").prints(t, "one")
	p.reaches(t, "stopped")
}

// standInAgent answers each line. At "flood" it waits for a file, and then writes more than any buffer on the way holds.
const standInAgent = `#!/bin/sh
echo "agent $$ is ready, with $*"
while read -r line; do
	case $line in
	flood) echo flooding; until [ -e go ]; do sleep 0.1; done; yes 'a line of a transcript' | head -c 1500000; echo flooded; touch flooded;;
	size) echo "size $(stty size).";;
	quit) exit 5;;
	*) echo "agent $$ heard $line";;
	esac
done
`

var standInImage = image(lab.Image{Name: "lab.test/stand-in:latest", Files: map[string]string{"/usr/local/bin/stand-in": standInAgent}})

func TestTheAgentSurvivesAClosedTerminal(t *testing.T) {
	t.Parallel()
	p := newRunProject(t)
	config := configWith(t, "[agents.stand-in]\ncommand = ['stand-in', '--yes']\n")
	command := p.runCommand("--config", config, "--image", standInImage(t), "stand-in")
	term := openTerminal(t, command...)
	fields := strings.Fields(term.expect(" is ready, with --yes"))
	heard := "agent " + fields[len(fields)-5] + " heard "
	term.send("size\n")
	term.expect("size 50 132.")
	term.send("flood\n")
	term.expect("flooding")
	term.hangUp()

	p.sh("touch go").ok(t)
	eventually(t, "flooded", "ls", p.dir)
	term = openTerminal(t, "agentbox", "attach", p.name)
	term.expect("flooded")
	term.send("again\n")
	term.expect(heard + "again")
	check(t, pty.Setsize(term.master, &pty.Winsize{Rows: 31, Cols: 77}))
	within(t, patience, func() error {
		term.send("size\n")
		term.expect("\nsize ")
		if size := term.expect("."); size != "31 77." {
			return fmt.Errorf("the size is %q", size)
		}
		return nil
	})
	term.send("\x10\x11")
	term.expect("agentbox attach " + p.name)
	term.expectExit(0)

	term = openTerminal(t, command...)
	term.expect("still running")
	term.send("thrice\n")
	term.expect(heard + "thrice")
	term.send("quit\n")
	term.expect("add     flooded")
	term.expectExit(5)
	p.reaches(t, "stopped")
	agentbox("attach", p.name).fails(t, "no command is running")

	// With nobody attached, the sandbox still stops, and the end of the command can be seen later.
	p.run("--config", config, "--image", standInImage(t), "-d", "--", "sh", "-c", "until [ -e end ]; do sleep 0.1; done; echo last words; exit 4").ok(t)
	p.sh("touch end").ok(t)
	p.reaches(t, "stopped")
	late := agentbox("attach", p.name)
	late.fails(t, "last words")
	late.exits(t, 4)
}

// hangUp closes the terminal, as closing its window does, and waits for the command to end.
func (term *terminal) hangUp() {
	term.t.Helper()
	// The descriptor stays open for as long as it is being read, so the kernel's signal is sent by hand.
	check(term.t, term.process.Signal(syscall.SIGHUP))
	term.expectExit(1)
	term.master.Close()
}

func TestRunInALinkedWorktreeAndInReview(t *testing.T) {
	t.Parallel()
	main, name := newRunProject(t), unique()
	p := project{checkout{t, filepath.Join(t.TempDir(), name), main.config}, name}
	t.Cleanup(func() { removeSandboxesOf(t, p.dir) })
	main.sh("git worktree add -qb topic " + p.dir).ok(t)

	p.runScript(nil, "git commit -qm two --allow-empty; git branch --show-current; ! cat "+main.dir+"/file").tells(t, "1 commit").prints(t, "topic")
	main.sh("git log -1 --format=%s topic").prints(t, "two")

	p.runScript(nil, "echo new > file", "--review").tells(t, "every write held", "1 write held", "modify  file").ok(t)
	p.sh("cat file").prints(t, "one")
	p.runScript(nil, "true").fails(t, "last ran with --review", "agentbox apply")
	agentbox("apply", "--yes", name).ok(t)
	p.runScript(nil, "echo newer >> file").ok(t)
	p.sh("cat file").prints(t, "new\nnewer")
}

func TestRunWithBadInputLeavesNothing(t *testing.T) {
	p, home := newRunProject(t), t.TempDir()
	p.runScript(nil, "true", "--rm").ok(t) // The first run makes the directories that all share.
	state := func() string {
		return run("sh", "-c", "ctr containers ls -q; ctr snapshots ls; ls /var/log/agentbox /var/lib/agentbox/held").ok(t)
	}
	before := state()
	defer leavesNothing(t)()
	busy, err := net.Listen("tcp4", "127.0.0.1:0")
	check(t, err)
	defer busy.Close()

	p.run().fails(t, "name an agent")
	p.run("make", "test").fails(t, "put -- before")
	p.run("clade").fails(t, "no agent", `"claude"`)
	p.run("claude", "-p", "fix it").fails(t, "not a port", "after --")
	p.run("--image", "Not an image", "--", "true").fails(t, "Not an image")
	p.run("--image", unique()+".test/none", "--", "true").fails(t, ".test/none")
	p.run("--name", "../x", "--", "true").fails(t, "cannot name a sandbox")
	p.run("--allow", "@gihub", "--", "true").fails(t, "@github")
	p.run("--secret", "gihub", "--", "true").fails(t, `"gihub"`, "agentbox secret set")
	p.run("-a", "egres.allow=x", "--", "true").fails(t, "egress.allow")
	p.run("--review", "-a", "workspace=raw", "--", "true").fails(t, "choose --review")
	p.run("-a", "mounts.hide=file", "--", "true").fails(t, "git tracks")
	p.run("-p", busy.Addr().String()+":80", "--", "true").fails(t, "is in use")
	missing := p.run("--", "no-such-program")
	missing.fails(t, "no-such-program", "install it")
	missing.exits(t, 127)
	run(slices.Concat([]string{"env", "CONTAINERD_ADDRESS=" + home + "/none.sock"}, p.runCommand("--", "true"))...).fails(t, "cannot reach containerd", "systemctl start")
	run("env", "-C", home, "HOME="+home, "agentbox", "run", "--", "true").fails(t, "home directory", "change to a project")
	withoutKVM := `mount -t tmpfs none /run/agentbox && { [ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm; } && exec "$@"`
	run(slices.Concat([]string{"unshare", "--mount", "sh", "-c", withoutKVM, "sh"}, p.runCommand("--config", writeFile(t, home+"/strict.toml", ""), "--", "true"))...).
		fails(t, "KVM cannot boot", "allow_emulation")

	t.Run("a full disk", func(t *testing.T) {
		withoutNewTemplates(t)() // Waits for one that is being made.
		disk := newSmallDisk(t, "/var/lib/agentbox")
		withoutNewTemplates(t)
		disk.fill(t)
		p.run("--", "true").fails(t, "/var/lib/agentbox", "space left on device", "free some space")
	})
	if after := state(); after != before {
		t.Errorf("the host had\n%s\nand now has\n%s", before, after)
	}
}

func TestAProjectsSandboxOutlastsContainerdAndAReboot(t *testing.T) {
	p := newRunProject(t)
	ended := begin(p.runCommand("--", "sh", "-c", "touch began; until [ -e end ]; do sleep 0.1; done; echo went on; exit 6")...)
	eventually(t, "began", "ls", p.dir)
	world.KillContainerd()
	check(t, world.StartContainerd())
	p.sh("touch end").ok(t)
	r := <-ended
	r.fails(t, "went on", "has stopped")
	r.exits(t, 6)

	p.runScript(nil, "echo history > ~/history; sync; touch ready; exec sleep 1000", "-d").ok(t)
	eventually(t, "ready", "ls", p.dir)
	loseEverythingVolatile(t, &box{t: t, name: p.name, id: p.name})
	run("sh", "-c", "rm -rf /run/agentbox/manager "+bundlesDir+p.name).ok(t)
	check(t, world.StartContainerd())
	p.runScript(nil, "cat ~/history").prints(t, "history")
	p.run("--config", configWith(t, ""), "--", "true").fails(t, "another --config")
}

func TestRunKeepsToItsKeysAndBranchesAndAsksWhoeverIsAttached(t *testing.T) {
	t.Parallel()
	forge, unlisted := newNames()
	k := newKey(t, forge)
	backend, repo := gitServer(t)
	serveSite(t, k.guard(backend), forge)
	site := newSite(t, lab.Public, unlisted)
	p := newRunProject(t)
	p.sh("git remote add origin git@" + forge + ":repo.git").ok(t)

	p.runScript(nil, "exec sleep 1000", "-d", "--secret", k.name, "--allow", forge).tells(t, "pushes only to "+forge+"/repo:agent/*").ok(t)
	p.exec("git push -q origin HEAD:agent/fix").ok(t)
	p.exec("git push -q origin HEAD:main").fails(t, "remote rejected")
	run("git", "-C", repo, "branch").prints(t, "agent/fix")
	p.exec("git -c http.extraHeader='Authorization: Bearer stranger' ls-remote origin").fails(t, "403")

	p.exec("wget -qO- "+unlisted).fails(t, "bad address")
	term := openTerminal(t, "agentbox", "exec", p.name, "--", "wget", "-qO-", unlisted)
	eventually(t, unlisted, "agentbox", "pending", p.name)
	untouched(t, site)
	agentbox("allow", p.name, unlisted).ok(t)
	term.expect("hello from " + unlisted)
	term.expectExit(0)
}

func TestTheProjectsOwnerHasSudo(t *testing.T) {
	t.Parallel()
	p := newRunProject(t)
	p.sh("chown -R 4321:4321 .").ok(t)
	r := p.runScript(nil, "id -un; sudo -n sh -c 'id -u; echo $HOME' 2>&1", "--image", debianImage(t))
	r.tells(t, "no denials").prints(t, "agent\n0\n/root")
}

func TestFlagsThatAnEarlierRunCouldCancelTakeEffectOrAreRefused(t *testing.T) {
	slow(t)
	t.Parallel()
	ok, setup := newNames()
	newSite(t, lab.Public, ok, setup)
	p := newRunProject(t)
	p.runScript(nil, "exec sleep 1000", "-d", "--allow", ok, "-a", "setup.allow="+setup).tells(t, "until the seal "+setup).ok(t)
	agentbox("seal", p.name).ok(t)
	agentbox("revoke", p.name, ok).ok(t)
	agentbox("stop", p.name).ok(t)

	p.runScript(nil, "true", "-a", "setup.allow=more.test").fails(t, "is sealed")
	p.runScript(nil, "wget -qO- "+ok, "--allow", ok).fails(t, "stays revoked", "bad address")
	p.runScript(nil, "true").ok(t)
	p.runScript(nil, "wget -qO- "+ok, "--allow", ok).prints(t, "hello from "+ok)
	p.runScript(nil, "exec sleep 1000", "-a", "idle=10s").fails(t, "idle", "has stopped")
}

func TestRunsThatStartAtOnceShareOneSandboxOfTheDefaultSize(t *testing.T) {
	slow(t)
	t.Parallel()
	p := newRunProject(t)
	var all []<-chan result
	for i := range 3 {
		all = append(all, begin(p.command("run", "--image", lab.Busybox, "--", "sh", "-c",
			fmt.Sprintf("touch ~/%d; until [ $(ls ~ | wc -l) = 3 ]; do sleep 0.1; done; cat /proc/sys/kernel/random/boot_id", i))...))
	}
	first := (<-all[0]).ok(t)
	for _, other := range all[1:] {
		(<-other).prints(t, first)
	}
	p.reaches(t, "stopped")
	var host syscall.Sysinfo_t
	check(t, syscall.Sysinfo(&host))
	starts := logged(t, p.name, func(r audit.Record) bool { return r.Kind == audit.KindStart })
	if len(starts) != 1 || host.Totalram >= 4<<30 && starts[0].Memory < 4<<30 {
		t.Errorf("a host with %d bytes started %+v", host.Totalram, starts)
	}
}
