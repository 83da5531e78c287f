//go:build machine

package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/cgroups"

	"github.com/agentbox/agentbox/integration/lab"
	"github.com/agentbox/agentbox/internal/service"
)

// These tests run, in order, in the Debian machine that `make test-kvm` boots, with agentbox's package
// installed. Every VM is slow to boot there, so each does much.

func TestMachineIsARealHost(t *testing.T) {
	run("cat", "/proc/1/comm").prints(t, "systemd")
	run("stat", "-f", "-c", "%T", "/sys/fs/cgroup").prints(t, "cgroup2fs")
	if version := run("containerd", "--version").ok(t); !strings.Contains(version, " 1.7.") {
		t.Fatal(version)
	}
	if _, err := os.Stat("/etc/agentbox/config.toml"); err == nil {
		t.Fatal("there is a configuration, which might allow emulation")
	}
	check(t, os.Remove("/etc/resolv.conf"))
	writeFile(t, "/etc/resolv.conf", "nameserver "+lab.Resolver.String()+"\n")
	writeFile(t, "/etc/hosts", "127.0.0.1 localhost machine\n")
	check(t, world.Import(lab.Image{Name: lab.Busybox}))
}

func TestMachineInstall(t *testing.T) {
	const config = "/etc/containerd/config.toml"
	original := readFile(t, config)
	if out := run("agentbox", "install").ok(t); !strings.Contains(out, "systemctl restart containerd") {
		t.Errorf("install does not say what to restart:\n%s", out)
	}
	if !strings.HasPrefix(readFile(t, config), original) {
		t.Error("install changed what the file had")
	}
	run("systemctl", "restart", "containerd").ok(t)
	criIsUp(t, "ctr")
}

// onKVM requires QEMU to hold that many of KVM's virtual CPUs.
func onKVM(t *testing.T, h helpers, cpus int) {
	t.Helper()
	if got := strings.Count(run("ls", "-l", fmt.Sprintf("/proc/%d/fd", h.qemu)).ok(t), "kvm-vcpu:"); got != cpus {
		t.Fatalf("QEMU has %d KVM CPUs, want %d", got, cpus)
	}
	if got := procStatus(h.qemu, "Cpus_allowed_list"); got != "1-2" {
		t.Fatalf("QEMU may run on the CPUs %s, but a VM on CPU 0 can end the machine: see machine/test.sh", got)
	}
}

func allIn(t *testing.T, h helpers, dir string) {
	t.Helper()
	pids, err := cgroups.GetPids(dir)
	check(t, err)
	for _, pid := range h.all() {
		if !slices.Contains(pids, pid) {
			t.Errorf("%s is not in %s", procStatus(pid, "Name"), dir)
		}
	}
}

func removed(t *testing.T, h helpers, b *box, cgroup string) {
	t.Helper()
	within(t, patience, gone(h.all()...))
	eventually(t, "gone", "sh", "-c", "[ -e "+cgroup+" ] || grep -q "+b.id+" /proc/mounts || systemctl --all | grep -q "+b.id+" || echo gone")
}

func TestMachineUnderSystemd(t *testing.T) {
	withoutNewTemplates(t)
	ok, no := newNames()
	newSite(t, lab.Public, ok)
	forbidden, dir := newSite(t, lab.Public, no), t.TempDir()
	events := watchEvents(t)
	b := startBox(t, lab.Agentbox, "--cgroup-manager", "systemd", "--cpus", "1.5", "-m", "256m", "-v", dir+":/w", allow(ok))
	h, scope := helpersOf(t, b.pid()), "/sys/fs/cgroup/system.slice/nerdctl-"+b.id+".scope"
	onKVM(t, h, 2)
	run("find", "/run/agentbox/kvm.json", "-newer", "/etc/containerd/config.toml").prints(t, "") // Only install probed KVM.
	allIn(t, h, scope)
	guardOf(t, b)
	jailed(t, h)
	run("cat", scope+"/memory.max", scope+"/cpu.max").prints(t, "693108736\n200000 100000")
	// containerd's unit protects itself and its shims from the OOM killer.
	for pid, want := range map[int]string{h.shim: "-998", h.qemu: "0", h.fileServer: "0"} {
		run("cat", fmt.Sprintf("/proc/%d/oom_score_adj", pid)).prints(t, want)
	}

	run(b.ctrExec("nproc; taskset 2 echo second; cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max; echo written > /w/file; wget -qO- "+ok)...).
		prints(t, "2\nsecond\n268435456\n150000 100000\nhello from "+ok)
	run("cat", dir+"/file").prints(t, "written")
	run(b.ctrExec("wget -qO- "+no+" || wget -qO- "+forbidden.Addr.String())...).fails(t, "bad address", "refused")
	untouched(t, forbidden)

	run(b.ctrExec("dd if=/dev/zero of=/dev/shm/held bs=1M count=40")...).ok(t)
	var metrics struct{ Memory struct{ Usage int } }
	check(t, json.Unmarshal([]byte(run("ctr", "task", "metrics", "--format", "json", b.id).ok(t)), &metrics))
	if used := metrics.Memory.Usage >> 20; used < 40 || used > 60 {
		t.Errorf("stats show %d MiB, want about 40", used)
	}
	run(b.ctrExec("exec "+hog)...).exits(t, 137)
	if !slices.Contains(events(b.id), "oom") {
		t.Errorf("the events are %v", events(b.id))
	}

	// Even a unit that kills all of its own processes, and an upgrade, leave the sandbox alone.
	check(t, os.MkdirAll("/run/systemd/system/containerd.service.d", 0o755))
	writeFile(t, "/run/systemd/system/containerd.service.d/kill.conf", "[Service]\nKillMode=control-group\n")
	run("sh", "-c", "systemctl daemon-reload && systemctl restart containerd && dpkg --install /mnt/agentbox.deb").ok(t)
	allIn(t, h, scope)
	run("cat", scope+"/memory.max").prints(t, "693108736")
	run(b.ctrExec("cat /w/file")...).prints(t, "written")

	run("nerdctl", "rm", "-f", b.name).ok(t)
	removed(t, h, b, scope)
}

func TestMachineService(t *testing.T) {
	const socket = service.DefaultSocket
	run("stat", "-c", "%U:%G %a", socket).prints(t, "root:agentbox 660")
	run("systemctl", "is-enabled", "agentbox.socket").prints(t, "enabled")
	run("systemctl", "is-active", "agentbox.service").fails(t, "inactive") // Root has not needed it.
	withoutNewTemplates(t)
	m := newMember(t, socket)
	run(m.command("agentbox", "run", "-d", "--image", lab.Busybox, "-a", "vm.memory=2Gi", "-a", "vm.cpus=2", "--", "sh", "-c", "id -u >mine; sleep 10000")...).ok(t)
	term := openTerminal(t, m.command("agentbox", "exec", m.name, "--", "sh")...)
	term.expect("$ ")
	run("systemctl", "restart", "agentbox.service").ok(t)
	term.send("echo uid=$(cat mine); exit 5\n")
	term.expect("uid=" + memberID)
	term.expectExit(5)
	run("systemctl", "stop", "agentbox.service").ok(t)
	m.sh("agentbox ps").says(t, m.name, "running")
	m.sh("agentbox rm -f " + m.name).ok(t)
}

func TestMachineUnderCgroupfs(t *testing.T) {
	slow(t)
	withoutNewTemplates(t)
	run("ctr", "run", "--rm", "--runtime", lab.Agentbox, "--cpus", "1", lab.Busybox, unique(), "sh", "-c", "exit 42").exits(t, 42)

	b := startBox(t, lab.Agentbox, "--cgroup-manager", "cgroupfs", "--network", "none", "--cpus", "0.5", "-m", "256m")
	h, group := helpersOf(t, b.pid()), "/sys/fs/cgroup/default/"+b.id
	onKVM(t, h, 1)
	allIn(t, h, group)
	run("cat", group+"/memory.max", group+"/cpu.max").prints(t, "693108736\n100000 100000")

	check(t, syscall.Kill(h.shim, syscall.SIGKILL))
	removed(t, h, b, group)
}

// isInStep requires a restored guest to be on KVM, to reach a site, and to know the time.
func isInStep(t *testing.T, b *box, site string) {
	t.Helper()
	began := time.Now().Unix()
	clock, greeting, _ := strings.Cut(run(b.ctrExec("date +%s; wget -qO- "+site)...).ok(t), "\n")
	if now := int64(number(t, clock)); now < began-1 || now > time.Now().Unix() || greeting != "hello from "+site {
		t.Errorf("between %d and %d, the guest's clock said %d, and the site %q", began, time.Now().Unix(), now, greeting)
	}
	h := helpersOf(t, b.pid())
	onKVM(t, h, 2)
	run("grep", "-q", "-e", "-incoming", fmt.Sprintf("/proc/%d/cmdline", h.qemu)).ok(t)
}

func TestMachineRestores(t *testing.T) {
	slow(t)
	run("agentbox", "install").ok(t) // Again, since the files have been upgraded.
	check(t, os.MkdirAll("/etc/agentbox", 0o755))
	ok, _ := newNames()
	newSite(t, lab.Public, ok)
	flags, seen := []string{"--cgroup-manager", "systemd", allow(ok), "-v", t.TempDir() + ":/w"}, map[string]bool{}
	isNew := func(b *box) {
		t.Helper()
		isInStep(t, b, ok)
		allIn(t, helpersOf(t, b.pid()), "/sys/fs/cgroup/system.slice/nerdctl-"+b.id+".scope")
		for _, value := range strings.Fields(run(b.ctrExec("cat /proc/sys/kernel/random/boot_id /proc/sys/kernel/random/uuid")...).ok(t)) {
			seen[value] = true
		}
	}

	// From the template. It fills the pool.
	writeFile(t, "/etc/agentbox/config.toml", "[vm]\npool = 1")
	first := startBox(t, lab.Agentbox, flags...)
	awaitSpare(t)
	isNew(first)
	run("nerdctl", "rm", "-f", first.name).ok(t)

	writeFile(t, "/etc/agentbox/config.toml", "")
	spare := startScript(t, lab.Agentbox, lab.Busybox, counter, flags...)
	run("head", "-c", "14", fmt.Sprintf("/proc/%d/cmdline", parentOf(spare.pid()))).prints(t, "agentbox-spare")
	isNew(spare)
	snapshot := save(t, spare.name)
	countsOn(t, spare)
	run("nerdctl", "rm", "-f", spare.name).ok(t)

	forked := fork(t, snapshot, lab.Busybox, flags...)
	isNew(forked)
	suspend(t, forked)
	isInStep(t, forked, ok)
	countsOn(t, forked)
	if len(seen) != 6 {
		t.Errorf("three sandboxes gave %v", seen)
	}
}

// TestMachineExits logs what a start, an exec and `git status` cost on KVM. It counts, since times mean nothing here.
func TestMachineExits(t *testing.T) {
	slow(t)
	if _, err := os.Stat(earlierBuild); err == nil {
		before, _ := countExits(t, earlierBuild+"/bin/containerd-shim-agentbox-v1")
		t.Run("an earlier snapshot forks", func(t *testing.T) { forksEarlierSnapshot(t, before) })
		removeTask(before.id)
	}
	_, costs := countExits(t, lab.Agentbox)
	if start := costs["start"]; start["pages_2m"]*512 < start["pages_4k"] {
		t.Errorf("most of the guest's memory is not in huge pages: %v", start)
	}
	// With virtio-mmio, the guest would leave KVM twice for each of the share's interrupts.
	if status := costs["git status"]; status["mmio_exits"] > exitsFiles/10 {
		t.Errorf("the guest's devices make it exit to QEMU: %v", status)
	}
}

// A program that is not the package's gets units of its own.
func TestMachineServiceUnits(t *testing.T) {
	slow(t)
	m := newMember(t, service.DefaultSocket)
	run("cp", "/usr/bin/agentbox", "/usr/bin/agentbox-copy").ok(t)
	for _, c := range []struct{ program, units string }{{"agentbox-copy", "/etc"}, {"agentbox", "/usr/lib"}} {
		run(c.program, "uninstall").ok(t)
		m.sh("agentbox ps").fails(t, "no service is listening")
		run(c.program, "install").ok(t)
		m.sh("agentbox ps").says(t, "PHASE")
		run("systemctl", "show", "--value", "-p", "FragmentPath", "agentbox.service").prints(t, c.units+"/systemd/system/agentbox.service")
	}
	check(t, os.Remove("/usr/bin/agentbox-copy"))
}

func TestMachineUninstall(t *testing.T) {
	run("agentbox", "uninstall").ok(t)
	if out := run("dpkg", "--verify", "containerd").stdout; strings.Contains(out, "config.toml") {
		t.Errorf("containerd's configuration is not as its package shipped it:\n%s", out)
	}
	run("dpkg", "--purge", "agentbox").ok(t)
	run("ls", "/usr/lib/agentbox").fails(t, "No such file")
	run("find", "/run", "/etc/systemd", "-name", "agentbox.sock", "-o", "-name", "agentbox.socket").prints(t, "")
}
