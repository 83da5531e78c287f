package integration

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/agentbox/agentbox/integration/lab"
)

// save makes a snapshot that lasts until the test ends, and returns its name.
func save(t testing.TB, box string) string {
	t.Helper()
	name := unique()
	t.Cleanup(func() { agentbox("snapshot", "rm", name) })
	agentbox("snapshot", "save", box, name).ok(t)
	return name
}

// fork starts a container whose own command would end it at once.
func fork(t testing.TB, snapshot, image string, flags ...string) *box {
	t.Helper()
	return startScript(t, lab.Agentbox, image, "exit 99", append(flags, annotate("from", snapshot))...)
}

// newVolume makes an empty volume that lasts until the test ends, and returns its name.
func newVolume(t testing.TB) string {
	t.Helper()
	name := unique()
	run("nerdctl", "volume", "create", name).ok(t)
	t.Cleanup(func() { run("nerdctl", "volume", "rm", name) })
	return name
}

// counter has its count only in memory, and writes each to a file that it keeps open.
const counter = `trap "exit 0" TERM; exec 3>>/w/counts; n=0; while :; do n=$((n+1)); echo $n >&3; echo "count $n"; sleep 0.5; done`

// countsOn requires the file of a counter to grow, with no count lost or repeated.
func countsOn(t *testing.T, b *box) {
	t.Helper()
	b.sh(`n=$(wc -l </w/counts); until [ $(wc -l </w/counts) -gt $((n+1)) ]; do sleep 0.2; done; awk '$1 != NR { print NR, $1 }' /w/counts`).prints(t, "")
}

func TestFiveForksResumeAndShareNothing(t *testing.T) {
	t.Parallel()
	w := newDirectory(t)
	mount := "-v=" + w.dir + ":/w"
	original := startScript(t, lab.Agentbox, lab.Busybox, counter, mount)
	countsOn(t, original)
	seen := map[string]bool{original.address(): true, original.sh("cat /proc/sys/kernel/random/boot_id").ok(t): true}
	name := unique()
	t.Cleanup(func() { agentbox("snapshot", "rm", name) })
	if r := agentbox("snapshot", "save", original.name, name); !strings.Contains(r.stderr, "saving memory") || !strings.Contains(r.ok(t), "saved as "+name) {
		t.Errorf("want progress and a result, but %v", r)
	}
	agentbox("snapshot", "ls").says(t, name, original.name, "MiB", lab.Busybox)
	original.sh("echo later > /w/later; echo later > /later").ok(t)
	countsOn(t, original)

	forks := make([]*box, 5)
	var starts sync.WaitGroup
	for i := range forks {
		starts.Go(func() { forks[i] = fork(t, name, lab.Busybox, mount) })
	}
	starts.Wait()
	if t.Failed() {
		t.FailNow()
	}
	agentbox("snapshot", "rm", name).says(t, "when its last fork stops")
	for _, f := range forks {
		countsOn(t, f)
		f.sh("ls /later /w/later /own /w/own /var/lib/docker/own 2>/dev/null; touch /own /w/own /var/lib/docker/own").prints(t, "")
		began := time.Now().Unix()
		facts := strings.Fields(f.sh(`date +%s; hostname; ip -o -4 addr show eth0 | awk '{ print $4 }' | cut -d/ -f1
			cat /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | md5sum | cut -c-32`).ok(t))
		if clock := int64(number(t, facts[0])); len(facts) != 5 || clock < began-1 || clock > time.Now().Unix() || facts[1] != f.id[:12] || facts[2] != f.address() {
			t.Errorf("%s at %s, at %d, says %v", f.id, f.address(), began, facts)
		}
		for _, fact := range facts[1:] {
			if seen[fact] {
				t.Errorf("two sandboxes have %s", fact)
			}
			seen[fact] = true
		}
		// Its log starts where the snapshot was.
		if log := run("nerdctl", "logs", f.name).ok(t); !strings.HasPrefix(log, "count ") || strings.HasPrefix(log, "count 1\n") {
			t.Errorf("the fork's log is %q", log)
		}
		agentbox("diff", f.name).says(t, "own", "counts")
		run("nerdctl", "stop", f.name).ok(t)
		if status := f.inspect("{{.State.ExitCode}}"); status != "0" {
			t.Errorf("the fork exited with %s", status)
		}
	}
	original.sh("ls /own /w/own /var/lib/docker/own 2>/dev/null; true").prints(t, "")
	countsOn(t, original)
}

func TestAForkHasTheFilesOfThatInstant(t *testing.T) {
	t.Parallel()
	c, volume, other := newCheckout(t), newVolume(t), newDirectory(t)
	c.sh("echo hush > .env; mkdir team; chgrp 4000 team; chmod 770 team; chmod 755 .").ok(t)
	other.sh("echo then > fixed; echo then > single").ok(t)
	mounts := []string{"-v", volume + ":/data", "-v", other.dir + ":/ro:ro", "-v", other.dir + "/single:/single"}
	b := c.start(append(mounts, annotate("mounts.hide", ".env"), annotate("mounts.scratch", "/scratch"))...)
	b.sh(`set -e; rm /bin/vi; rm -r /usr/share/git-core; mkdir /usr/share/git-core; echo new > /usr/share/git-core/only
		echo changed >> /etc/gitconfig.old; cp /bin/busybox /setuid; chown 7:8 /setuid; chmod 4755 /setuid; ln /setuid /linked; ln -s nowhere /dangling
		mkfifo /pipe; truncate -s 20G /sparse; echo disk > /scratch/file; echo volume > /data/file; echo held > .git/hooks/pre-commit; echo two > file
		socat UNIX-LISTEN:/tmp/socket,fork EXEC:'echo answered' >/dev/null 2>&1 &
		mkfifo /scratch/sql; sqlite3 -cmd '.timeout 60000' /w/db <>/scratch/sql >/dev/null 2>&1 &
		echo 'create table t(x); insert into t values (1);' > /scratch/sql
		until [ -S /tmp/socket ] && [ "$(sqlite3 db 'select x from t' 2>&1)" = 1 ]; do sleep 0.2; done`).ok(t)
	const look = `ls /bin/vi /w/.env 2>/dev/null; ls /usr/share/git-core; stat -c '%n %a %u:%g %h %s %Y %F' /setuid /linked /dangling /pipe /sparse /w/file
		cat /scratch/file /data/file /ro/fixed /single .git/hooks/pre-commit; git status --short; socat -u UNIX:/tmp/socket -`
	then, name := b.sh(look).ok(t), save(t, b.name)
	run("grep", "-rlx", "hush", snapshotsDir+"/"+name+"/share", "--exclude=sparse", "--devices=skip").exits(t, 1)
	b.sh("echo now > /data/file; echo now > /scratch/file").ok(t)
	other.sh("echo now > fixed; echo now > single").ok(t)
	c.sh("echo host > later").ok(t)

	mounts = append(mounts, "-v", c.dir+":/w", "-w", "/w")
	f := fork(t, name, devImage(t), mounts...)
	f.sh(look).prints(t, then)
	f.sh(`echo 'insert into t values (2);' > /scratch/sql; until [ "$(sqlite3 db 'select sum(x) from t' 2>&1)" = 3 ]; do sleep 0.2; done`).ok(t)
	f.sh("echo fork > /data/file; echo three > file; echo fork > /kept; touch /ro/x").fails(t, "Read-only")
	f.sh("echo team:x:4000:user >> /etc/group; su user -c 'touch team/mine'").ok(t) // By way of a supplementary group.
	b.sh("cat /data/file file").prints(t, "now\ntwo")
	agentbox("diff", f.name).says(t, "pre-commit", "file")
	agentbox("apply", "--yes", f.name, c.dir+"/file").ok(t)
	c.sh("cat file; ls .git/hooks/pre-commit").fails(t, "three", "No such file")
	// The fork keeps what has been applied, and goes on from there.
	agentbox("discard", f.name).ok(t)
	f.sh("sleep 2; echo fork > /data/file; cat file; echo four > file").prints(t, "three")
	agentbox("apply", "--yes", f.name, c.dir+"/file").ok(t)
	c.sh("cat file").prints(t, "four")

	// A fork can be saved in turn. Restarted, it boots on the files that it left.
	second := fork(t, save(t, f.name), devImage(t), mounts...)
	second.sh("cat /kept /data/file file /single; socat -u UNIX:/tmp/socket -").prints(t, "fork\nfork\nfour\nthen\nanswered")
	run("nerdctl", "restart", f.name).ok(t)
	f.sh("cat /kept /data/file /ro/fixed file; pidof socat sqlite3; ls later /scratch/file").fails(t, "fork\nfork\nthen\nfour\n", "later", "/scratch/file")
}

func TestASnapshotHasTheFilesThatWereMountedWhereverTheirPathsNowLead(t *testing.T) {
	t.Parallel()
	c, private, volume := newDirectory(t), newDirectory(t), newVolume(t)
	c.sh("mkdir conf; echo mounted > conf/settings").ok(t)
	private.sh("echo private > settings").ok(t)
	mounts := []string{"-v", c.dir + ":/w", "-v", c.dir + "/conf/settings:/settings:ro", "-v", volume + ":/a", "-v", volume + ":/b"}
	b := startBox(t, lab.Agentbox, mounts...)
	b.sh("mv /w/conf /w/moved; ln -s " + private.dir + " /w/conf").ok(t)
	name := save(t, b.name)
	c.sh("rm conf; mv moved conf").ok(t)
	f := fork(t, name, lab.Busybox, mounts...)
	f.sh("cat /settings; echo shared > /a/file").prints(t, "mounted")
	fork(t, save(t, f.name), lab.Busybox, mounts...).sh("cat /settings /b/file").prints(t, "mounted\nshared")
}

func TestAForkHasItsOwnNetworkAndInheritsTheSealAndCA(t *testing.T) {
	t.Parallel()
	ok, setup := newNames()
	k := newKey(t, ok)
	serveSite(t, k.greet, ok)
	newSite(t, lab.Public, setup)
	streamSite(t, "stream."+ok)
	setting := []string{allow(ok, "stream."+ok), annotate("setup.allow", setup), k.flag()}
	b := startTools(t, setting...)
	b.sh("echo served > /tmp/index.html; httpd -h /tmp; echo $TOKEN > /token").ok(t)
	during := save(t, b.name)
	agentbox("seal", b.name).ok(t)
	b.sh("(curl -sSN stream." + ok + "/stream >/streamed 2>&1; touch /cut) >/dev/null 2>&1 & until [ -s /streamed ]; do sleep 0.2; done").ok(t)
	after := save(t, b.name)
	run("grep", "-rlF", k.value, snapshotsDir+"/"+after+"/share", snapshotsDir+"/"+after+"/snapshot.json").exits(t, 1)
	if holds(t, snapshotsDir+"/"+after+"/vm/memory", k.value) {
		t.Error("the snapshot's memory has the secret")
	}

	sealed := fork(t, after, toolsImage(t), append(setting, "-p", "8093:80")...)
	eventually(t, "served", "curl", "-s", "127.0.0.1:8093")
	eventually(t, "/cut", sealed.exec("ls /cut")...)
	b.sh("ls /cut").fails(t, "No such file")
	sealed.get(`-H "Authorization: Bearer $(cat /token)" https://`+ok).prints(t, "welcome")
	for range 2 {
		sealed.refused(setup)
		if listed(t, sealed.name).Phase != "sealed" {
			t.Error("the fork of a sealed sandbox is in setup")
		}
		run("nerdctl", "restart", sealed.name).ok(t)
	}

	// The policy is the fork's own, and grants only what it says.
	unsealed := fork(t, during, toolsImage(t), allow(ok), annotate("setup.allow", setup))
	unsealed.get(setup).ok(t)
	unsealed.get(`-H "Authorization: Bearer $(cat /token)" https://`+ok).prints(t, "stranger")
	unsealed.refused("stream." + ok)

	// A snapshot that has no CA can still be given a secret.
	plain := startTools(t)
	fork(t, save(t, plain.name), toolsImage(t), allow(ok), k.flag()).get(`-H "Authorization: Bearer $TOKEN" https://`+ok).prints(t, "welcome")
}

func TestAForkOfATerminalAndOfAPausedContainer(t *testing.T) {
	t.Parallel()
	b := startScript(t, lab.Agentbox, lab.Busybox, "kept=remembered; export kept; exec sh", "-t")
	run("nerdctl", "pause", b.name).ok(t)
	name := save(t, b.name)
	if status := b.inspect("{{.State.Status}}"); status != "paused" {
		t.Errorf("the original is %s", status)
	}
	terminal, output := background(t, "nerdctl", "run", "--rm", "-it", sandboxed, annotate("from", name), lab.Busybox)
	fmt.Fprintln(terminal, "echo $kept; exit 5")
	eventually(t, "exited with 5", "cat", output)
	run("grep", "-q", "^remembered", output).ok(t)
}

func TestAForkBringsItsOwnReadOnlyVolume(t *testing.T) {
	t.Parallel()
	volume := func(token string) string {
		name := newVolume(t)
		writeFile(t, run("nerdctl", "volume", "inspect", "--format", "{{.Mountpoint}}", name).ok(t)+"/token", token)
		return "-v=" + name + ":/v:ro"
	}
	b := startBox(t, lab.Agentbox, "--net=none", volume("the original's"))
	b.sh("cat /v/token").prints(t, "the original's")
	name := save(t, b.name)
	run("find", snapshotsDir+"/"+name, "-name", "token", "-size", "+0").prints(t, "")

	type entry struct {
		Name   string
		Mounts []string
	}
	var listed []entry
	check(t, json.Unmarshal([]byte(agentbox("snapshot", "ls", "--json").ok(t)), &listed))
	if !slices.ContainsFunc(listed, func(e entry) bool { return e.Name == name && slices.Equal(e.Mounts, []string{"/v"}) }) {
		t.Errorf("%s is not listed as needing /v alone: %v", name, listed)
	}
	fork(t, name, lab.Busybox, "--net=none", volume("the fork's")).sh("cat /v/token").prints(t, "the fork's")
}

func TestWhatAForkCannotHaveIsRefusedByName(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	mounts := []string{"-v", dir + ":/w", "-v", dir + ":/ro:ro"}
	name := save(t, startBox(t, lab.Agentbox, mounts...).name)
	try := func(image string, flags ...string) result {
		return run(slices.Concat([]string{"nerdctl", "run", "--rm", "--net=none", sandboxed, annotate("from", name)}, flags, []string{image, "true"})...)
	}
	try(toolsImage(t), mounts...).fails(t, name, "needs the image "+lab.Busybox, toolsImage(t))
	try(lab.Busybox, mounts[2:]...).fails(t, name, "needs a mount at /w")
	for flag, cause := range map[string]string{
		"-v=" + dir + ":/more": "no such mount at /more", "--privileged": "--privileged", annotate("vm.memory", "1Gi"): "cannot be resized",
		annotate("workspace", "direct"): "in review mode", annotate("mounts.scratch", "/cache"): "no such mount at /cache", "-m=8g": "cannot grow",
		annotate("mounts.cache", "/var/lib/docker"): "it has no cache",
		"-v=" + dir + ":/.agentbox/seal":            "no such mount at /.agentbox/seal",
		annotate("from", "nonesuch"):                `no snapshot \"nonesuch\"`, annotate("from", "../held"): "not the name of a snapshot",
	} {
		try(lab.Busybox, append(mounts, flag)...).fails(t, cause)
	}
	try(lab.Busybox, "-v", dir+":/w", "-v", dir+":/ro").fails(t, "/ro is read-only")

	run("ctr", "-n", "elsewhere", "images", "import", busyboxArchive(t)).ok(t)
	run("ctr", "-n", "elsewhere", "run", "--rm", sandboxed, annotate("from", name), lab.Busybox, unique()).fails(t, name, "namespace", "default", "elsewhere")
}

func TestAPodWithOneContainerCanBeForked(t *testing.T) {
	t.Parallel()
	in := func(namespace string) string { return "--annotation=io.kubernetes.cri.sandbox-namespace=" + namespace }
	add := func(p pod, name, script string) (*box, result) {
		b := &box{t: t, id: unique()}
		t.Cleanup(func() { removeTask(b.id) })
		return b, run(p.member(b.id, script, "-d", "--null-io", "--annotation=io.kubernetes.cri.container-name="+name)...)
	}
	p := startPod(t, in("team"))
	app, r := add(p, "app", "echo served > /tmp/index.html; exec httpd -f -h /tmp")
	r.ok(t)
	eventually(t, "served", app.ctrExec("wget -qO- 127.0.0.1")...)
	name := save(t, p.id)
	_, r = add(p, "sidecar", idle)
	r.ok(t)
	agentbox("snapshot", "save", p.id, unique()).fails(t, "several containers")

	id := unique()
	run("ctr", "run", "--rm", sandboxed, annotate("from", name), in("rival"), "--annotation=io.kubernetes.cri.container-type=sandbox",
		"--annotation=io.kubernetes.cri.sandbox-id="+id, lab.Busybox, id).fails(t, "Kubernetes namespace", "team", "rival")
	run(ctrRun(lab.Agentbox, "true", annotate("from", name))...).fails(t, "of a pod")
	removeTask(startPod(t, in("team"), annotate("from", name)).id) // It never gets a VM.

	forked := startPod(t, in("team"), annotate("from", name))
	run("ctr", "task", "metrics", forked.id).ok(t)
	_, r = add(forked, "init", "true")
	r.fails(t, "no container", "init", "app")
	app, r = add(forked, "app", "exit 99")
	r.ok(t)
	run(app.ctrExec("wget -qO- 127.0.0.1")...).prints(t, "served")
	run(forked.member(unique(), "wget -qO- 127.0.0.1", "--rm")...).prints(t, "served")
}
