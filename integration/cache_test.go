package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

const cachesDir = "/var/lib/agentbox/caches"

// cacheOf returns the path of a container's disk.
func cacheOf(t *testing.T, id string) string {
	t.Helper()
	found, err := filepath.Glob(cachesDir + "/" + id + ".*/disk")
	if err != nil || len(found) != 1 {
		t.Fatalf("%s has the caches %v: %v", id, found, err)
	}
	return found[0]
}

func awaitFreed(t *testing.T, disk string) {
	t.Helper()
	within(t, patience, func() error {
		if _, err := os.Stat(filepath.Dir(disk)); !os.IsNotExist(err) {
			return fmt.Errorf("%s is still there: %w", disk, err)
		}
		return nil
	})
}

func killVM(t *testing.T, b *box) {
	t.Helper()
	check(t, syscall.Kill(helpersOf(t, b.pid()).qemu, syscall.SIGKILL))
	eventually(t, "exited", "nerdctl", "inspect", "--format", "{{.State.Status}}", b.name)
}

func TestACacheLastsAsLongAsItsContainer(t *testing.T) {
	t.Parallel()
	w := newDirectory(t)
	mount := []string{"-v", w.dir + ":/w"}
	b := startBox(t, lab.Agentbox, append(mount, annotate("mounts.cache", "node_modules,/var/lib/docker"), annotate("mounts.scratch", "/scratch"))...)
	const look = "cat /w/node_modules/file /var/lib/docker/file; find /scratch /var/lib/containerd -type f"
	b.sh("echo unsynced | tee /w/node_modules/file /var/lib/docker/file /scratch/file /var/lib/containerd/file").ok(t)
	run("nerdctl", "stop", b.name).ok(t)
	agentbox("prune").ok(t)
	run("nerdctl", "start", b.name).ok(t)
	b.sh(look).prints(t, "unsynced\nunsynced")

	b.sh("echo synced | tee /w/node_modules/file /scratch/file; sync").ok(t)
	killVM(t, b)
	run("nerdctl", "start", b.name).ok(t)
	b.sh(look).prints(t, "synced\nunsynced")

	f := fork(t, save(t, b.name), lab.Busybox, mount...)
	f.sh("cat /w/node_modules/file; echo fork > /w/node_modules/file").prints(t, "synced")
	b.sh(look).prints(t, "synced\nunsynced")
	w.sh("ls -A").prints(t, "")
	disk := cacheOf(t, b.id)
	run("nerdctl", "rm", "-f", b.name).ok(t)
	awaitFreed(t, disk)
	run("nerdctl", "restart", f.name).ok(t)
	f.sh(look).prints(t, "fork\nunsynced")

	disk = cacheOf(t, f.id)
	run("nerdctl", "rm", "-f", f.name).ok(t)
	awaitFreed(t, disk)
}

func TestACacheThatIsFullChangedOrDamagedStillStarts(t *testing.T) {
	slow(t)
	t.Parallel()
	id, config := unique(), configWith(t, "")
	base := readFile(t, config)
	t.Cleanup(func() { removeTask(id) })
	script := writeFile(t, t.TempDir()+"/script", "")
	configure := func(disk, paths string) {
		writeFile(t, config, base+fmt.Sprintf("[profiles.cached]\nvm.disk = %q\nmounts.cache = %q\n", disk, paths))
	}
	configure("64Mi", "/a,/b")
	run("ctr", "container", "create", "--runtime", lab.Agentbox, "--runtime-config-path", config, "--privileged", annotate("profile", "cached"),
		"--mount=type=bind,dst=/script,options=rbind:ro,src="+script, lab.Busybox, id, "sh", "/script").ok(t)
	start := func(text, want, notice string) {
		t.Helper()
		writeFile(t, script, text)
		r := run("ctr", "task", "start", id)
		r.prints(t, want)
		if lost := strings.Contains(r.stderr, "mounts.cache start empty"); lost != (notice != "") || !strings.Contains(r.stderr, notice) {
			t.Fatalf("want the notice %q, but %v", notice, r)
		}
	}

	start("echo a > /a/file; echo b > /b/file; cat /dev/zero > /b/filling; sync; n=0; while mkdir /b/$n; do n=$((n+1)); done", "", "")
	start("cat /a/file /b/file", "a\nb", "")
	configure("1Gi", "/a,/c")
	start("cat /a/file; ls /c; dd if=/dev/zero of=/c/large bs=1M count=80 2>/dev/null && rm /c/large", "a", "")
	configure("1Gi", "/a,/b")
	start("cat /a/file; ls /b; echo test > /sys/fs/ext4/vdb/trigger_fs_error", "a", "")
	start("ls /a; touch /a/file", "", "ext4 has found it damaged")
	run("dd", "if=/dev/zero", "of="+cacheOf(t, id), "bs=4k", "count=1", "conv=notrunc").ok(t)
	start("ls /a; touch /a/file", "", "could not use their disk")
	agentbox("log", id).says(t, "could not use their disk")
	configure("64Mi", "/a")
	start("ls /a; touch /a/file", "", "cannot shrink")
	agentbox("prune", "--cache", id).says(t, "removed "+cachesDir)
	start("ls /a", "", "")

	disk := cacheOf(t, id)
	configure("64Mi", "")
	start("test ! -e /a/file", "", "")
	awaitFreed(t, disk)
}

func TestACacheFollowsAPodAndEachOfItsContainers(t *testing.T) {
	slow(t)
	t.Parallel()
	uid := unique()
	flags := []string{annotate("mounts.cache", "/cache"), "--annotation=io.kubernetes.cri.sandbox-uid=" + uid, "--label=io.kubernetes.pod.uid=" + uid}
	count := func(p pod, name, want string) {
		t.Helper()
		run(p.member(unique(), "echo -n x >> /cache/runs; cat /cache/runs", "--rm", "--annotation=io.kubernetes.cri.container-name="+name)...).prints(t, want)
	}
	p := startPod(t, flags...)
	count(p, "main", "x")
	count(p, "sidecar", "x")
	count(p, "main", "xx")
	run("ctr", "task", "rm", "-f", p.id).ok(t)
	// As when a VM fails to start: its first container goes, and the pod stays.
	removeTask(startPod(t, flags...).id)
	agentbox("prune").ok(t)
	count(startPod(t, flags...), "main", "xxx")
}

// Not parallel: it covers agentbox's directory.
func TestACacheOutlastsASuspensionAndAFullDisk(t *testing.T) {
	slow(t)
	withoutNewTemplates(t)() // Waits for one that is being made.
	check(t, syscall.Mount("small", "/var/lib/agentbox", "tmpfs", 0, "mode=700,size=256m"))
	t.Cleanup(func() { check(t, syscall.Unmount("/var/lib/agentbox", syscall.MNT_DETACH)) })
	state := smallDisk("/var/lib/agentbox")
	withoutNewTemplates(t)
	clean := leavesNothing(t)
	b := startBox(t, lab.Agentbox, annotate("mounts.cache", "/var/lib/docker"), annotate("vm.disk", "1Gi"))
	const look = "cd /var/lib/docker; cat before after; md5sum -c sum"

	b.sh("echo unsynced > /var/lib/docker/before").ok(t)
	suspend(t, b)
	agentbox("prune").ok(t)
	b.sh("echo resumed > /var/lib/docker/after; sync").ok(t)
	pausesForRoom(t, b, state)
	b.sh("cd /var/lib/docker; md5sum data > sum").ok(t)
	suspend(t, b)
	run("nerdctl", "stop", b.name).ok(t)

	state.fill(t)
	run("nerdctl", "start", b.name).fails(t, cachesDir, "no space left on device")
	state.free(t)
	run("nerdctl", "start", b.name).ok(t)
	b.sh(look).prints(t, "unsynced\nresumed\ndata: OK")

	// The VM is killed while it waits for room, with a write half done.
	state.fill(t)
	writing := begin(b.ctrExec("head -c 8388608 /dev/urandom > /var/lib/docker/lost; sync")...)
	eventually(t, "no space left", "agentbox", "ps")
	killVM(t, b)
	<-writing
	state.free(t)
	run("nerdctl", "start", b.name).ok(t)
	b.sh(look).prints(t, "unsynced\nresumed\ndata: OK")

	// Freeing it needs no room, no further start and no command. Nothing of it is left, not even the process that did it.
	run("nerdctl", "stop", b.name).ok(t)
	disk := cacheOf(t, b.id)
	state.fill(t)
	run("nerdctl", "rm", b.name).ok(t)
	awaitFreed(t, disk)
	state.free(t)
	clean()
}

func TestAPrivateDockerKeepsItsImagesInACache(t *testing.T) {
	slow(t)
	t.Parallel()
	b := startForDocker(t, annotate("mounts.cache", "/var/lib/docker"), "--tmpfs=/run:exec")
	const noNetwork = "--iptables=false --ip6tables=false --bridge=none" // That is most of dockerd's start.
	startDockerIn(t, b, noNetwork)
	b.sh("tar -c /bin | docker import - kept; docker run --name first --network none -v data:/data kept sh -c 'echo volume > /data/file; echo layer > /file'").ok(t)
	run("nerdctl", "stop", b.name).ok(t)
	run("nerdctl", "start", b.name).ok(t)
	startDockerIn(t, b, noNetwork)
	b.sh("docker cp first:/file - | tar -xO; docker run --rm --network none -v data:/data kept cat /data/file").prints(t, "layer\nvolume")
}

func (d docker) testCaches(t *testing.T) {
	slow(t)
	name := d.start(t, "sleep 10000", annotate("mounts.cache", "/cache"))
	run(d.sh(name, "echo kept > /cache/file")...).ok(t)
	disk := cacheOf(t, d.run("inspect", "--format", "{{.Id}}", name).ok(t))
	d.run("kill", name).ok(t)
	run(slices.Concat(d, []string{"agentbox", "prune"})...).ok(t)
	d.run("start", name).ok(t)
	run(d.sh(name, "cat /cache/file")...).prints(t, "kept")
	d.run("rm", "-f", name).ok(t)
	awaitFreed(t, disk)
}
