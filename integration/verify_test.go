package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
	"github.com/agentbox/agentbox/internal/audit/report"
)

// scriptInOwnImage returns the command line that runs a script in the project's sandbox, whose image the project names. What no
// rule allows is denied at once, also on a terminal.
func (p project) scriptInOwnImage(script string, flags ...string) []string {
	return p.command(append(append([]string{"run", "-a", "vm.memory=2Gi", "-a", "vm.cpus=2", "-a", "egress.mode=enforce"}, flags...), "--", "sh", "-ec", script)...)
}

func (p project) verify(args ...string) result {
	return run(p.command(append([]string{"verify", p.name}, args...)...)...)
}

func TestAProjectsPolicyAppliesOnlyOnceItIsTrusted(t *testing.T) {
	t.Parallel()
	p, registry, ok := newRunProject(t), unique()+".test", unique()+".test"
	newSite(t, lab.Public, registry, ok)
	config := fmt.Sprintf("egress.allow = [%q]\n[setup]\nallow = [%q]\ncommand = 'wget -qO- %[2]s >>installed'\n", ok, registry)
	writeFile(t, p.dir+"/agentbox.toml", config)
	writeFile(t, p.dir+"/.devcontainer.json", fmt.Sprintf("{\n// Not this: \"image\": \"other\"\n\"image\": %q,\n}", devImage(t)))

	execute(strings.NewReader("y\n"), p.scriptInOwnImage("true")...).fails(t, "agentbox trust", ok, registry, devImage(t), "wget -qO-")
	run(p.command("trust")...).fails(t, "nothing was accepted")
	if made := sandboxesOf(t, p.dir); len(made) > 0 {
		t.Errorf("an untrusted project has the sandboxes %v", made)
	}
	neverAsked(t, registry)

	term := openTerminal(t, p.scriptInOwnImage("wget -qO- "+ok+"; wget -qO- "+registry+" || echo \"egress.allow = '**'\" >agentbox.toml")...)
	term.expect("Accept this? [y/N]")
	term.send("y\n")
	term.expect("hello from " + ok)
	term.expect("bad address")
	term.expectExit(0)
	if got := readFile(t, p.dir+"/agentbox.toml"); got != config {
		t.Errorf("the sandbox has made the host's file %q", got)
	}
	run(p.scriptInOwnImage("cat installed")...).prints(t, "hello from "+registry) // Once.

	agentbox("apply", "--yes", p.name).ok(t)
	run(p.scriptInOwnImage("true")...).fails(t, "has changed since you accepted it", "+ egress.allow          **", "every public host")
	p.verify("--", "true").exits(t, 2)
	writeFile(t, p.dir+"/agentbox.toml", "vm.cpus = 8")
	run(p.command("trust", "--yes", "--config", configWith(t, "[limits]\nmax_cpus = 4"))...).fails(t, "max_cpus")
}

// newVerifiedProject has a test that fails until the answer is right, and a setup that needs a registry.
func newVerifiedProject(t *testing.T, more string) (p project, registry string) {
	p, registry = newRunProject(t), unique()+".test"
	newSite(t, lab.Public, registry)
	writeFile(t, p.dir+"/agentbox.toml", fmt.Sprintf("image = %q\nsetup = 'mkdir -p deps; wget -qO deps/lib %s'\negress.allow = %[2]q\n%s", devImage(t), registry, more))
	p.sh(`echo deps/ >.gitignore; echo wrong >answer; echo 'test -s deps/lib && grep -q right answer deps/* ~/answer' >test.sh; git add -A; git commit -qm project
		agentbox trust --yes`).ok(t)
	return p, registry
}

func TestVerifyTakesNothingButTheSandboxsChanges(t *testing.T) {
	t.Parallel()
	api := unique() + ".test"
	k := newKey(t, api)
	serveSite(t, func(http.ResponseWriter, *http.Request) {}, api)
	p, registry := newVerifiedProject(t, "")
	p.sh("echo right >draft").ok(t)

	// The agent's tests pass, by files that no checkout has.
	flags := []string{"--allow", api, "--secret", k.name}
	run(p.scriptInOwnImage(`echo right | tee deps/cheat ~/answer; echo 'touch hooked' >.git/hooks/post-checkout; chmod +x .git/hooks/*
		echo 'all:' >Makefile; git add Makefile; git commit -qm build; test -n "$TOKEN"; sh test.sh`, flags...)...).ok(t)
	r := p.verify("--", "sh", "-c", fmt.Sprintf(`echo $(ls . deps ~ .git/hooks 2>/dev/null) "key=$TOKEN"; git status --short; wget -qO- %s || wget -qO- %s; sh test.sh`, registry, api))
	r.exits(t, 1)
	if !strings.HasPrefix(r.stdout, ".: Makefile agentbox.toml answer deps file test.sh /") || !strings.HasSuffix(r.stdout, ": deps: lib key=\n") {
		t.Errorf("the fresh sandbox has more or less than it should: %v", r)
	}
	r.fails(t, "failed", "bad address '"+registry, "bad address '"+api, "build file    add     Makefile", "left out      draft")

	// Now by a real change, and with a test that it has touched.
	run(p.scriptInOwnImage("echo right >answer; echo '# tidied' >>test.sh", flags...)...).ok(t)
	var v report.Verification
	check(t, json.Unmarshal([]byte(p.verify("--json", "--", "sh", "test.sh").ok(t)), &v))
	tree := p.sh("git commit -qam done; git rev-parse HEAD^{tree}").ok(t)
	if v.Result != report.Passed || v.Tree != tree || v.Changed != 3 || fmt.Sprint(v.Notable) != "[{build add Makefile} {test modify test.sh}]" {
		t.Errorf("for the tree %s the result is %+v", tree, v)
	}
	run("ctr", "images", "ls", "name=="+devImage(t)).says(t, v.ImageDigest)
	for _, format := range []string{"--all", "--html", "--json"} {
		agentbox("report", format, p.name).says(t, "failed", "passed", "sh test.sh", tree, v.ImageDigest)
	}
	run("ctr", "containers", "ls", "-q", "id~="+p.name+"-verify").prints(t, "")
	agentbox("verify", unique(), "--", "true").exits(t, 2)
}

func TestVerifyMissesNoWriteOfASandboxThatRunsOrHasCrashed(t *testing.T) {
	t.Parallel()
	p, _ := newVerifiedProject(t, "")
	p.sh("echo mine >draft").ok(t)
	run(p.scriptInOwnImage("sleep 10000", "-d")...).ok(t)

	// The guard reports a write a little later, so verify must ask it.
	guard := guardOf(t, &box{t: t, name: p.name})
	p.exec("echo right >answer").ok(t)
	check(t, syscall.Kill(guard, syscall.SIGSTOP))
	p.verify("--", "true").fails(t, "guard does not answer")
	check(t, syscall.Kill(guard, syscall.SIGCONT))
	p.verify("--", "sh", "test.sh").tells(t, "left out      draft").ok(t)

	p.exec("echo last >answer").ok(t)
	check(t, syscall.Kill(guard, syscall.SIGKILL))
	p.reaches(t, "stopped")
	p.verify("--", "cat", "answer", "draft").prints(t, "last\nmine")
}

func TestVerifyInReviewModeAndWhenItCannotRun(t *testing.T) {
	slow(t)
	t.Parallel()
	private, api := unique()+".test", unique()+".test"
	newSite(t, lab.Private, private)
	newSite(t, lab.Public, api)
	k := newKey(t, api)
	p, _ := newVerifiedProject(t, fmt.Sprintf("egress.allow-private = %q\nmounts.hide = '*.pem'", private))
	p.sh("echo hidden >key.pem").ok(t)
	// The host's default profile is no more for a verification than the agent's flags are.
	config := writeFile(t, t.TempDir()+"/config.toml", fmt.Sprintf("default_profile = 'team'\n%s\n[profiles.team]\negress = {allow = %q, mode = 'audit'}\nsecrets = %q\n",
		readFile(t, "/etc/agentbox/config.toml"), api, k.name))
	check(t, os.Symlink("/etc/agentbox/config.d", strings.TrimSuffix(config, "toml")+"d"))

	// The sandbox is still running, has its own view of the repository, and has rewritten the setup.
	flags := []string{"--review", "--config", config, "-d"}
	run(p.scriptInOwnImage(`echo right >answer; git commit -qam fix; git rm -q file; echo "setup = 'touch forged'" >agentbox.toml; ln -s /etc/shadow link
		echo own >key.pem; touch /tmp/done; sleep 10000`, flags...)...).ok(t)
	eventually(t, "done", "agentbox", "exec", p.name, "--", "ls", "/tmp")
	r := p.verify("--", "sh", "-c", fmt.Sprintf(`echo $(ls; readlink link; git log --format=%%s) "key=$TOKEN"; ! wget -qO- %s && ! wget -qO- %s && sh test.sh`, private, api))
	r.prints(t, "agentbox.toml answer deps link test.sh /etc/shadow fix key=")
	agentbox("report", p.name).says(t, "passed", "build file    modify  agentbox.toml")
	p.sh("cat answer").prints(t, "wrong")
	neverAsked(t, private)

	r = p.verify("--", "no-such-command")
	r.exits(t, 2)
	r.fails(t, "not run", "no-such-command")

	argv := p.command("verify", "--no-project-config", p.name, "--", "sh", "-c", "echo began; sleep 10000")
	interrupted := exec.Command(argv[0], argv[1:]...)
	out, err := interrupted.StdoutPipe()
	check(t, err)
	check(t, interrupted.Start())
	_, err = out.Read(make([]byte, 1))
	check(t, err)
	check(t, interrupted.Process.Signal(syscall.SIGINT))
	if _ = interrupted.Wait(); interrupted.ProcessState.ExitCode() != 2 {
		t.Errorf("after SIGINT it ended with %v", interrupted.ProcessState)
	}

	p.sh("echo \"setup = 'exit 9'\" >agentbox.toml; agentbox trust --yes").ok(t)
	r = p.verify("--", "true")
	r.exits(t, 2)
	r.fails(t, "setup exited with 9")
	run("ctr", "containers", "ls", "-q", "id~="+p.name+"-verify").prints(t, "")
}

func TestVerifyInALinkedWorktreeWhoseImageIsGone(t *testing.T) {
	slow(t)
	t.Parallel()
	main, name := newCheckout(t), "lab.test/"+unique()+":latest"
	p := project{main, unique()}
	p.dir = t.TempDir() + "/" + p.name
	t.Cleanup(func() { removeSandboxesOf(t, p.dir) })
	main.sh("git worktree add -q " + p.dir + "; mkdir " + p.dir + "/sub").ok(t)
	run("ctr", "images", "tag", devImage(t), name).ok(t)
	run(p.scriptInOwnImage("echo two >sub/new; git add sub; git commit -qm two; touch /left-over", "--image", name)...).ok(t)
	run("ctr", "images", "tag", "--force", lab.Busybox, name).ok(t)
	run("env", "-C", p.dir+"/sub", "agentbox", "verify", p.name, "--", "sh", "-ec", "test ! -e /left-over; cat new; git log --format=%s").prints(t, "two\ntwo")
}
