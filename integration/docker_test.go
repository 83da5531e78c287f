package integration

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

// docker is a running Docker daemon, as the start of a command line that has its clients on PATH.
type docker []string

func (d docker) command(args ...string) []string { return slices.Concat(d, []string{"docker"}, args) }

func (d docker) run(args ...string) result { return run(d.command(args...)...) }

func (d docker) sh(container, script string) []string {
	return d.command("exec", container, "sh", "-c", script)
}

// start starts a sandbox that lasts until the test ends, and returns its name.
func (d docker) start(t *testing.T, script string, flags ...string) string {
	t.Helper()
	name := unique()
	t.Cleanup(func() { d.run("rm", "-f", name) })
	d.run(slices.Concat([]string{"run", "-d", "--name", name, "--runtime", "agentbox"}, flags, []string{lab.Busybox, "sh", "-c", script})...).ok(t)
	return name
}

// startDocker starts Docker, with its files in an unusual place, and registers agentbox and agentbox-claude.
func startDocker(t *testing.T) docker {
	bin, dir := debianEngines(t), shortDir(t)
	config := writeFile(t, dir+"/daemon.json", fmt.Sprintf(`{
	"data-root": "%[1]s/data", "exec-root": "%[1]s/exec", "pidfile": "%[1]s/pid", "hosts": ["unix://%[1]s/docker.sock"],
	"containerd": "%[1]s/containerd.sock", "iptables": false, "ip6tables": false, "default-address-pools": [{"base": "10.77.0.0/16", "size": 24}]
}`, dir))
	run("agentbox", "install", "--profile", "claude", "--docker-config", config, "--containerd-config", dir+"/unused.toml", "--link-dir", dir).ok(t)
	// Without Docker's firewall rules there is no NAT, so the world needs a route back.
	run("ip", "-n", "world", "route", "replace", "10.77.0.0/16", "via", "192.0.2.1").ok(t)

	d := docker{"env", "PATH=" + bin + ":" + dir + ":" + os.Getenv("PATH"), "DOCKER_HOST=unix://" + dir + "/docker.sock", "HOME=" + dir, "TMPDIR=" + dir}
	startDaemon(t, slices.Concat(d, []string{"containerd", "--address", dir + "/containerd.sock", "--root", dir + "/root", "--state", dir + "/state"})...)
	eventually(t, "Server", bin+"/ctr", "--address", dir+"/containerd.sock", "version")
	startDaemon(t, slices.Concat(d, []string{"dockerd", "--config-file", config})...)
	eventually(t, "agentbox", d.command("info", "--format", "{{.Runtimes}}")...)
	d.run("load", "--input", busyboxArchive(t)).ok(t)
	return d
}

func TestDocker(t *testing.T) {
	t.Parallel()
	d := startDocker(t)
	for name, test := range map[string]func(*testing.T){
		"host network": d.testHostNetwork, "networks": d.testNetworks, "commands": d.testCommands, "out of memory": d.testOutOfMemory,
		"install check": d.testInstallCheck, "profile": d.testProfile, "compose": d.testCompose, "devcontainer": d.testDevcontainer, "forks": d.testForks,
		"labels": d.testLabels, "caches": d.testCaches, "images for run": d.testRunUsesItsImages,
	} {
		t.Run(name, test)
	}
}

func (d docker) testHostNetwork(t *testing.T) {
	ok, no := newNames()
	newSite(t, lab.Public, ok, no)
	r := d.run("run", "--rm", "--runtime", "agentbox", "--network", "host", allow(ok), lab.Busybox, "sh", "-c", "uname -r; wget -qO- "+ok+"; wget -qO- "+no+" || exit 9")
	r.exits(t, 9)
	r.fails(t, "-agentbox", "hello from "+ok, "bad address")
}

const serveTmp = "echo served > /tmp/index.html; exec httpd -f -h /tmp"

func (d docker) testForks(t *testing.T) {
	mount, name := "-v="+t.TempDir()+":/w", unique()
	original := d.start(t, "rm /bin/vi; "+serveTmp, mount)
	eventually(t, "served", d.sh(original, "wget -qO- 127.0.0.1")...)
	t.Cleanup(func() { agentbox("snapshot", "rm", name) })
	run(slices.Concat(d, []string{"agentbox", "snapshot", "save", original, name})...).ok(t)
	forked := d.start(t, "exit 99", mount, annotate("from", name))
	run("curl", "-fsS", d.run("inspect", "--format", "{{.NetworkSettings.IPAddress}}", forked).ok(t)).prints(t, "served")
	run(slices.Concat(d, []string{"agentbox", "suspend", forked})...).ok(t)
	run(d.sh(forked, "cat /tmp/index.html /bin/vi")...).fails(t, "served", "No such file")

	d.run("commit", original, "other").ok(t)
	d.run("run", "--rm", "--runtime", "agentbox", mount, annotate("from", name), "other").fails(t, "needs the image "+lab.Busybox, "has other")
}

func (d docker) testNetworks(t *testing.T) {
	ok, _ := newNames()
	newSite(t, lab.Public, ok)
	d.run("network", "create", "first").ok(t)
	d.run("network", "create", "later").ok(t)
	d.start(t, serveTmp, "--runtime=runc", "--network=later", "--network-alias=peer")
	name := d.start(t, serveTmp, "--network=first", "-p", "127.0.0.1:8083:80", allow(ok), annotate("egress.allow-private", "peer"))

	eventually(t, "served", "curl", "-sS", "127.0.0.1:8083")
	run(d.sh(name, "wget -qO- "+ok+"; wget -qO- peer")...).fails(t, "hello from "+ok, "bad address")
	d.run("network", "connect", "later", name).ok(t)
	eventually(t, "served", d.sh(name, "wget -qO- peer")...)
	d.run("rm", "-f", name).ok(t)
	run("curl", "-sS", "127.0.0.1:8083").exits(t, 7)
}

func (d docker) testCommands(t *testing.T) {
	dir := t.TempDir()
	name := d.start(t, "while :; do echo >> /ticks; sleep 0.1; done", "--init", "-m", "256m", "-v", unique()+":/volume",
		"--health-cmd=test -e /copied", "--health-interval=2s", "--health-retries=1000")
	d.run("cp", writeFile(t, dir+"/in", "from the host"), name+":/copied").ok(t)
	run(d.sh(name, "cat /proc/1/comm /copied; echo kept > /written; mkdir /volume/.vscode; touch /volume/.vscode/x")...).prints(t, "docker-init\nfrom the host")
	eventually(t, "[healthy]", d.command("inspect", "--format", "[{{.State.Health.Status}}]", name)...)
	d.run("stats", "--no-stream", "--format", "{{.MemUsage}}", name).says(t, "/ 256MiB")
	// None of Docker's own files was taken for a workspace.
	run(slices.Concat(d, []string{"agentbox", "diff", "--json", name})...).prints(t, "[]")

	d.run("pause", name).ok(t)
	d.run("cp", name+":/ticks", dir+"/before").ok(t)
	d.run("commit", name, "committed").ok(t)
	d.run("run", "--rm", "committed", "cat", "/written").prints(t, "kept")
	d.run("cp", name+":/ticks", dir+"/after").ok(t)
	run("cmp", dir+"/before", dir+"/after").ok(t)
	d.run("unpause", name).ok(t)
	d.run("restart", name).ok(t)
	run(d.sh(name, "cat /written")...).prints(t, "kept")
	d.run("stop", name).ok(t)
	d.run("wait", name).prints(t, "143")
}

func (d docker) testOutOfMemory(t *testing.T) {
	name := d.start(t, "exec "+hog, "-m", "128m")
	d.run("wait", name).prints(t, "137")
	d.run("inspect", "--format", "{{.State.OOMKilled}}", name).prints(t, "true")
}

func (d docker) testProfile(t *testing.T) {
	name := d.start(t, idle, "--runtime=agentbox-claude")
	run(slices.Concat(d, []string{"agentbox", "policy", "show", name})...).says(t, "api.anthropic.com")
	agentbox("install", "--dry-run", "--profile", "cluade").fails(t, `did you mean "claude"?`)
}

func (d docker) testCompose(t *testing.T) {
	sandboxed := "image: " + lab.Busybox + ", init: true, runtime: agentbox, command: [sleep, '1000']"
	file := writeFile(t, t.TempDir()+"/compose.yaml", fmt.Sprintf(`name: app
services:
  db: {image: %s, init: true, command: [sh, -c, "httpd -p 127.0.0.1:81 -h /tmp; %s"]}
  listed: {%s, annotations: {io.agentbox.egress.allow-private: db}}
  unlisted: {%[3]s}
  beside: {%[3]s, network_mode: "service:db", annotations: {io.agentbox.egress.allow-private: "localhost:81"}}
`, lab.Busybox, serveTmp, sandboxed))
	compose := func(args ...string) []string { return slices.Concat(d, []string{"docker-compose", "-f", file}, args) }
	t.Cleanup(func() { run(compose("down")...).ok(t) })
	run(compose("up", "-d")...).ok(t)
	eventually(t, "served", compose("exec", "-T", "listed", "wget", "-qO-", "db")...)
	run(compose("exec", "-T", "unlisted", "wget", "-qO-", "db")...).fails(t, "bad address")
	run(compose("exec", "-T", "beside", "sh", "-c", "wget -qO- localhost:81; wget -qO- localhost:80")...).fails(t, "served", "refused")
}

func (d docker) testDevcontainer(t *testing.T) {
	slow(t)
	folder := t.TempDir() + "/project"
	run("cp", "-r", "../deploy/devcontainer", folder).ok(t)
	writeFile(t, folder+"/.env", "secret")
	d.run("tag", lab.Busybox, "mcr.microsoft.com/devcontainers/base:debian").ok(t)
	cli := func(command string, args ...string) []string {
		return slices.Concat(d, []string{"devcontainer", command, "--workspace-folder", folder}, args)
	}
	t.Cleanup(func() {
		d.run("rm", "-f", d.run("ps", "-aq", "--filter", "label=devcontainer.local_folder").ok(t))
		agentbox("prune") // Its cache, while this Docker's files are still there to show that it is gone.
	})
	up := run(cli("up")...)
	up.stdout += up.stderr
	up.says(t, "-agentbox", "set up in /workspaces/project", "started", `"outcome":"success"`)
	run(cli("exec", "ls", "-A")...).prints(t, ".devcontainer\nnode_modules")

	// None of them ends until all have begun.
	const count = 20
	var execs sync.WaitGroup
	for i := range count {
		execs.Go(func() {
			script := fmt.Sprintf("mkdir -p /tmp/in/%d; until set -- /tmp/in/*; [ $# = %d ]; do sleep 1; done; echo %[1]d", i, count)
			if r := run(cli("exec", "sh", "-c", script)...); r.status != 0 || strings.TrimSpace(r.stdout) != fmt.Sprint(i) {
				t.Error(r)
			}
		})
	}
	execs.Wait()
}

// startForDocker starts a sandbox that has Docker's programs, and the privilege to run them.
func startForDocker(t *testing.T, flags ...string) *box {
	return startClients(t, append(flags, "--privileged", "-v", debianEngines(t)+":/engines:ro", "-e", "PATH=/bin:/engines:/usr/sbin:/usr/bin")...)
}

// startDockerIn returns once a dockerd with the flags answers in the sandbox.
func startDockerIn(t *testing.T, b *box, flags string) {
	// The second step is what the entry point of docker:dind does.
	b.sh(`ln -sf /usr/sbin/xtables-nft-multi /bin/iptables; ln -sf /usr/sbin/xtables-nft-multi /bin/ip6tables
		cd /sys/fs/cgroup; mkdir init; for pid in $(cat cgroup.procs); do echo $pid > init/cgroup.procs; done 2>/dev/null
		sed 's/[a-z]*/+&/g' cgroup.controllers > cgroup.subtree_control; rm -f /tmp/log; containerd > /tmp/log 2>&1 &`).ok(t)
	// dockerd would give a containerd of its own 15 seconds, which is too few for a busy emulator.
	eventually(t, "successfully booted", b.exec("cat /tmp/log")...)
	b.sh("dockerd --containerd /run/containerd/containerd.sock " + flags + " > /tmp/log 2>&1 &").ok(t)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(b.sh("tail /tmp/log").stdout)
		}
	})
	// It waits in the guest: one exec after another would take half of the CPU that dockerd's many calls of iptables need.
	executeWithin(3*patience, nil, b.exec("until grep -q 'API listen' /tmp/log; do sleep 2; done; docker info --format {{.Driver}}")...).prints(t, "overlay2")
}

func TestAPrivateDockerInsideASandbox(t *testing.T) {
	slow(t)
	t.Parallel()
	ok, no := newNames()
	serveSite(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "reached") }, ok)
	denied := newSite(t, lab.Public, no)
	b := startForDocker(t, allow("GET "+ok))
	startDockerIn(t, b, "")

	b.sh(`mkdir /tmp/context; cd /tmp/context; cp -a /bin .
		printf 'FROM scratch\nCOPY bin /bin\nRUN wget -qO /built ` + ok + `\n' > Dockerfile; DOCKER_BUILDKIT=0 docker build -qt built .`).ok(t)
	const withCurl = "-v /usr:/usr -v /lib:/lib -v /lib64:/lib64 -v /.agentbox/ca.pem:/ca.pem:ro -e CURL_CA_BUNDLE=/ca.pem"
	b.sh(fmt.Sprintf("docker run --rm -m 64m %s built sh -c 'cat /sys/fs/cgroup/memory.max /built; curl -sS https://%s; /bin/wget -qO- %s; /bin/wget -qO- %s'", withCurl, ok, no, denied.Addr)).
		fails(t, "67108864\nreached\nreached", "bad address", "refused")
	if denied.Connections() > 0 {
		t.Error("a nested container reached a site that is not allowed")
	}
}

// Docker from version 28 does it this way too.
func TestANetworkThatIsAttachedBetweenCreateAndStart(t *testing.T) {
	t.Parallel()
	ok, _ := newNames()
	newSite(t, lab.Public, ok)
	run(append([]string{"unshare", "--mount", "sh", "-ec", `mount -t tmpfs none /opt; mkdir /opt/cni; ln -s "$CNI_PATH" /opt/cni/bin; exec "$@"`, "sh"},
		ctrRun(lab.Agentbox, "wget -qO- "+ok, "--cni", allow(ok), "--mount=type=bind,src=/etc/resolv.conf,dst=/etc/resolv.conf,options=rbind:ro")...)...).prints(t, "hello from "+ok)
}
