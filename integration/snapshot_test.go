package integration

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
	"github.com/agentbox/agentbox/vmm/sparse"
)

const snapshotsDir = "/var/lib/agentbox/snapshots"

// holds reports whether a large sparse file has the text in it.
func holds(t *testing.T, path, text string) (found bool) {
	t.Helper()
	f, err := os.Open(path)
	check(t, err)
	defer f.Close()
	var window []byte
	check(t, sparse.Data(t.Context(), f, func(_ int64, run []byte) error {
		window = append(window[:copy(window, window[max(len(window)-len(text), 0):])], run...)
		found = found || bytes.Contains(window, []byte(text))
		return nil
	}))
	return found
}

// useAgent gives an installation a guest image with another program for its agent.
func useAgent(t *testing.T, prefix string, pkg string) {
	t.Helper()
	dir := t.TempDir()
	goBuild(dir+"/agent", pkg).ok(t)
	run("../rootfs/guest-image.sh", dir+"/agent", dir).ok(t)
	run("mv", dir+"/image.erofs", prefix+"/lib/agentbox/guest/image.erofs").ok(t)
}

func TestSnapshotsAndSuspendedSandboxesOutliveTheirRelease(t *testing.T) {
	slow(t)
	t.Parallel()
	prefix := copyOfInstallation(t)
	b := startWithCtr(t, shimIn(prefix), []string{"--null-io"}, "sh", "-c", "mkdir /w; "+counter)
	countsOn(t, b)
	before := save(t, b.name)
	agentbox("suspend", b.name).ok(t)

	// Every file is replaced. The new agent is at other places in its image, so an old guest could not run on that.
	run("sh", "-ec", `cp -a "$0/lib" "$0/new"; rm -r "$0/lib"; mv "$0/new" "$0/lib"; cd "$0/lib/agentbox"; echo >> guest/vmlinux; echo >> vmm/bin/qemu-system-x86_64`, prefix).ok(t)
	useAgent(t, prefix, "../cmd/agentbox-agent")
	countsOn(t, b)
	for _, name := range []string{before, save(t, b.name)} {
		f := startWithCtr(t, shimIn(prefix), []string{"--null-io", annotate("from", name)}, "false")
		countsOn(t, f)
		root := fmt.Sprintf("/proc/%d/root", helpersOf(t, f.pid()).qemu)
		for inJail, installed := range map[string]string{"guest/image.erofs": "guest/image.erofs", "guest/vmlinux": "guest/vmlinux", "bin/qemu-system-x86_64": "vmm/bin/qemu-system-x86_64"} {
			run("cmp", "-s", root+"/"+inJail, prefix+"/lib/agentbox/"+installed).exits(t, 1)
		}
	}
}

func TestADamagedSnapshotIsRefusedWithTheCause(t *testing.T) {
	slow(t)
	t.Parallel()
	b := startBox(t, lab.Agentbox, "--net=none")
	b.sh("echo mine > /file").ok(t)
	name := save(t, b.name)
	dir := filepath.Join(snapshotsDir, name)
	run("stat", "-c", "%a %U", snapshotsDir, dir).prints(t, "700 root\n700 root")
	agentbox("snapshot", "save", b.name, name).fails(t, "already", "snapshot rm")

	const flip = `printf '\252' | dd of="$0" bs=1 seek=4097 conv=notrunc`
	for _, c := range []struct{ file, damage, cause string }{
		{"vm/memory", flip, "damaged: vm/memory does not match its checksum"},
		{"vm/devices", `truncate -s -1 "$0"`, "damaged: vm/devices does not match"},
		{"vm/disk", `rm "$0"`, "damaged: vm/disk is missing"},
		{"tree/guest/vmlinux", flip, "damaged: tree/guest does not match"},
		{"share/1-root/files/file", `echo nine > "$0"`, "damaged: share/1-root does not match"},
		{"snapshot.json", `sed -i 's/"sealed": true/"sealed": false/' "$0"`, "damaged: snapshot.json does not match"},
		{"snapshot.json", `sed -i 's/"v": [0-9]/"v": 99/' "$0"`, "upgrade agentbox"},
		{"snapshot.json", `truncate -s 100 "$0"`, "damaged: snapshot.json"},
	} {
		file, kept := filepath.Join(dir, c.file), t.TempDir()+"/kept"
		run("cp", "-a", "--sparse=always", file, kept).ok(t)
		run("sh", "-c", c.damage, file).ok(t)
		run(nerdctlRun(lab.Agentbox, "true", "--net=none", annotate("from", name))...).fails(t, name, c.cause)
		agentbox("snapshot", "ls").says(t, name)
		run("mv", kept, file).ok(t)
	}
	fork(t, name, lab.Busybox, "--net=none").sh("cat /file").prints(t, "mine")
}

// The rest compare the store before and after, so they run alone.

func TestASaveThatFailsLeavesTheSandboxRunningAndNothingElse(t *testing.T) {
	slow(t)
	b := startScript(t, lab.Agentbox, lab.Busybox, counter, "-v", t.TempDir()+":/w")
	countsOn(t, b)
	for _, dir := range []string{"/tmp", "/w"} {
		pid := b.sh(fmt.Sprintf("exec 4>%[1]s/gone; rm %[1]s/gone; sleep 1000 >/dev/null 2>&1 & echo $!", dir)).ok(t)
		agentbox("snapshot", "save", b.name, "failed").fails(t, dir+"/gone", "deleted", "mounts.scratch")
		run("ls", "-A", snapshotsDir).prints(t, "")
		b.sh("kill " + pid).ok(t)
	}
	countsOn(t, b)

	// One disk fills while the sandbox runs, and the other while it is paused.
	tree := atoi(t, run("sh", "-c", `du -sk --exclude=doc "$(dirname "$(which agentbox)")/../lib/agentbox" | cut -f1`).ok(t))
	for _, kib := range []int{tree / 2, tree + 10_000} {
		check(t, syscall.Mount("full", snapshotsDir, "tmpfs", 0, fmt.Sprintf("mode=700,size=%dk", kib)))
		r, left := agentbox("snapshot", "save", b.name, "failed"), run("ls", "-A", snapshotsDir)
		check(t, syscall.Unmount(snapshotsDir, syscall.MNT_DETACH))
		r.fails(t, "no space left on device", map[bool]string{true: "copying files", false: "saving memory"}[kib < tree])
		left.prints(t, "")
		countsOn(t, b)
	}
	save(t, b.name)
}

func TestKillingTheShimInASaveLosesNoEarlierSnapshot(t *testing.T) {
	clean := leavesNothing(t)
	b := startScript(t, lab.Agentbox, lab.Busybox, "mkdir /w; "+counter)
	countsOn(t, b)
	earlier, h := save(t, b.name), helpersOf(t, b.pid())

	// With QEMU stopped, the save gets as far as the pause, and no further.
	check(t, syscall.Kill(h.qemu, syscall.SIGSTOP))
	_, output := background(t, "sh", "-c", "agentbox snapshot save "+b.name+" torn 2>&1")
	eventually(t, "saving memory", "cat", output)
	check(t, syscall.Kill(h.shim, syscall.SIGKILL))
	eventually(t, "exited with 1", "cat", output)
	awaitBundleGone(t, b)
	run("ls", "-A", snapshotsDir).prints(t, earlier)

	f := fork(t, earlier, lab.Busybox)
	countsOn(t, f)
	agentbox("snapshot", "rm", earlier).ok(t)
	agentbox("snapshot", "rm", earlier).fails(t, "no snapshot")
	run("nerdctl", "rm", "-f", b.name, f.name).ok(t)
	clean()
}

func TestASignalOutlastsASaveThatTheEngineDoesNotWaitFor(t *testing.T) {
	t.Parallel()
	b := startScript(t, lab.Agentbox, lab.Busybox, "trap 'echo heard' TERM; echo ready; while :; do sleep 1000 & wait; done", "--net=none")
	eventually(t, "ready", "nerdctl", "logs", b.name)
	name, qemu := unique(), helpersOf(t, b.pid()).qemu
	t.Cleanup(func() { agentbox("snapshot", "rm", name) })

	check(t, syscall.Kill(qemu, syscall.SIGSTOP))
	_, output := background(t, "sh", "-c", "agentbox snapshot save "+b.name+" "+name+" 2>&1")
	eventually(t, "saving memory", "cat", output)
	run("ctr", "task", "kill", b.id).ok(t)
	check(t, syscall.Kill(qemu, syscall.SIGCONT))
	eventually(t, "exited with 0", "cat", output)
	eventually(t, "heard", "nerdctl", "logs", b.name)
}

// BenchmarkSnapshot has a sandbox of 1 GiB that uses 200 MiB.
func BenchmarkSnapshot(b *testing.B) {
	size := annotate("vm.memory", "1Gi")
	withTemplate(b, size)
	original, s := startBox(b, lab.Agentbox, size, "--shm-size=300m"), samples{}
	original.sh("yes memory | head -c 200000000 > /dev/shm/used").ok(b)
	for b.Loop() {
		name := unique()
		var mib, paused float64
		s.time("save-s", func() {
			_, err := fmt.Sscanf(agentbox("snapshot", "save", original.name, name).ok(b), original.name+": saved as "+name+", %g MiB; it was paused for %g s", &mib, &paused)
			check(b, err)
		})
		s.add("size-MiB", mib)
		s.add("paused-s", paused)
		for unit, flag := range map[string]string{"fresh-s": size, "fork-s": annotate("from", name)} {
			var started *box
			s.time(unit, func() { started = startBox(b, lab.Agentbox, flag); started.sh("true").ok(b) })
			run("nerdctl", "rm", "-f", started.name).ok(b)
		}
		agentbox("snapshot", "rm", name).ok(b)
		s.time("suspend-s", func() { agentbox("suspend", original.name).ok(b) })
		memory, _ := usage(b, original.pid(), parentOf(original.pid()))
		s.add("suspended-MiB", memory)
		s.time("resume-s", func() { original.sh("true").ok(b) })
	}
	s.report(b, "x-fresh = fork-s / fresh-s")
}
