package integration

import (
	"flag"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/integration/lab"
)

var churnSeed = flag.Int("churn.seed", 1, "chooses what both sides do in TestBothSidesChangeOneTreeAndConverge")

// requestsOf returns how many requests a script makes of virtiofsd when it is run again, after FUSE's own timeouts.
func requestsOf(b *box, script string) int {
	const count = "$(awk '$1 != \"FORGET\" { n += $2 } END { print n }' " + requestCounts + ")"
	out := b.sh(fmt.Sprintf("work() { %s; }; work >/dev/null 2>&1; a=%[2]s; sleep 1.1; a=%[2]s; work >/dev/null 2>&1; echo $((%[2]s - a))", script, count))
	return int(number(b.t, out.ok(b.t)))
}

// awaitCached returns once the guest runs a script without the host. No timeout will make it look again.
func awaitCached(b *box, script string) {
	b.t.Helper()
	within(b.t, patience, func() error {
		if n := requestsOf(b, script); n > 0 {
			return fmt.Errorf("%q still makes %d requests", script, n)
		}
		return nil
	})
}

// whileUnreported runs work while the shim can tell the guest nothing.
func whileUnreported(t *testing.T, shim int, work func()) {
	check(t, syscall.Kill(shim, syscall.SIGSTOP))
	defer func() { check(t, syscall.Kill(shim, syscall.SIGCONT)) }()
	work()
}

func TestTheGuestKeepsFilesUntilTheHostChangesThem(t *testing.T) {
	t.Parallel()
	// Each has a directory of its own, with the file f, the link l to that, and the file d/deep/f.
	edits := []struct{ onHost, inGuest, want string }{
		{"cp -p f ../was; echo new > f; touch -r ../was f", "cat f", "new"},
		{"echo new > t; mv t f", "cat f", "new"},
		{"echo new > missing", "cat missing; ls", "new\nd\nf\nl\nmissing"},
		{"rm f", "test -e f || ls", "d\nl"},
		{"chmod 700 f d", "stat -c %a f d", "700\n700"},
		{"ln -sfn d l", "readlink l", "d"},
		{"mv d e; mkdir -p d/deep; echo new > d/deep/f", "cat d/deep/f e/deep/f", "new\nold"},
		{"rm -r d; echo new > d", "cat d", "new"},
		{"ln f d/other; echo new > d/other", "cat f", "new"},
	}
	const readAll = "for d in /w/*/; do cd $d; ls . d d/deep; cat f l d/deep/f missing; done; cat /etc/passwd /copied"
	for _, mode := range []string{"direct", "raw"} {
		t.Run(mode, func(t *testing.T) {
			c := newDirectory(t)
			for i := range edits {
				c.sh(fmt.Sprintf("mkdir -p %[1]d/d/deep; cd %[1]d; echo old | tee f > d/deep/f; ln -s f l", i)).ok(t)
			}
			b := startBox(t, lab.Agentbox, "-v", c.dir+":/w", annotate("workspace", mode))
			awaitCached(b, readAll)

			// A program that is running hears of an edit by itself.
			b.sh("(until grep -q heard /w/0/d/deep/f; do sleep 0.05; done; touch /w/0/d/heard) >/dev/null 2>&1 &").ok(t)
			c.sh("echo heard > 0/d/deep/f").ok(t)
			within(t, promised(time.Second), func() error { _, err := os.Stat(c.dir + "/0/d/heard"); return err })

			// A command that is started after an edit finds it.
			for i, edit := range edits {
				c.sh(fmt.Sprintf("cd %d; %s", i, edit.onHost)).ok(t)
				b.sh(fmt.Sprintf("cd /w/%d; %s", i, edit.inGuest)).prints(t, edit.want)
			}
			run("nerdctl", "cp", writeFile(t, t.TempDir()+"/copied", "copied"), b.name+":/copied").ok(t)
			b.sh("cat /copied").prints(t, "copied")

			// A file that is read from the cache stays readable when either side removes it.
			c.sh("echo open | tee 0/guests > 0/hosts").ok(t)
			awaitCached(b, "cat /w/0/guests /w/0/hosts")
			b.sh(`cd /w/0; exec 3<guests 4<hosts; rm guests
				(while [ -e hosts ]; do sleep 0.05; done; sleep 1.1; cat - /dev/fd/3 <&4 >read) >/dev/null 2>&1 &`).ok(t)
			c.sh("rm 0/hosts").ok(t)
			eventually(t, "open\nopen", "cat", c.dir+"/0/read")
		})
	}
}

func TestCommandsAndOtherSandboxesInvalidateTheCache(t *testing.T) {
	t.Parallel()
	c := newDirectory(t)
	c.sh("echo host | tee f .envrc > .mcp.json").ok(t)
	flags := []string{"-v", c.dir + ":/w", "-w", "/w"}
	b := startBox(t, lab.Agentbox, flags...)
	const readAll = "cat f .envrc .mcp.json .exrc; ls -A"

	b.sh("echo guest | tee .envrc > .exrc; rm .mcp.json").ok(t)
	awaitCached(b, readAll)
	agentbox("discard", "--yes", b.name, ".envrc", ".mcp.json").ok(t)
	b.sh("cat .envrc .mcp.json").prints(t, "host\nhost")
	agentbox("apply", "--yes", b.name).ok(t)
	awaitCached(b, readAll)
	c.sh("echo edited > .exrc").ok(t)
	b.sh("cat .exrc").prints(t, "edited")

	other := unique()
	run(nerdctlRun(lab.Agentbox, "echo other > f", append(flags, "--name", other)...)...).ok(t)
	b.sh("cat f").prints(t, "other")
	awaitCached(b, readAll)
	agentbox("undo", "--yes", other).ok(t)
	b.sh("cat f").prints(t, "host")
}

func TestAResumeAndAForkInvalidateTheCache(t *testing.T) {
	t.Parallel()
	c := newDirectory(t)
	c.sh("echo old > f").ok(t)
	// An open file stays in the cache when the VM is saved.
	b := startScript(t, lab.Agentbox, lab.Busybox, "exec 3</w/f; "+idle, "-v", c.dir+":/w")
	const readAll = "cat /w/f /copied"
	awaitCached(b, readAll)
	suspend(t, b)
	c.sh("echo new > f").ok(t)
	b.sh("cat /w/f").prints(t, "new")

	awaitCached(b, readAll)
	forked := fork(t, save(t, b.name), lab.Busybox, "-v", c.dir+":/w")
	awaitCached(forked, readAll)
	forked.sh("echo own > /w/f").ok(t)
	awaitCached(forked, readAll)
	agentbox("discard", "--yes", forked.name).ok(t)
	run("nerdctl", "cp", writeFile(t, t.TempDir()+"/copied", "copied"), forked.name+":/copied").ok(t)
	forked.sh(readAll).prints(t, "new\ncopied")
}

func TestWhatCannotBeWatchedIsNotKept(t *testing.T) {
	t.Parallel()
	c, unwatched, twice, outside := newCheckout(t), newDirectory(t), newDirectory(t), t.TempDir()
	check(t, unix.Mount("ramfs", unwatched.dir, "ramfs", 0, "mode=755"))
	t.Cleanup(func() { check(t, unix.Unmount(unwatched.dir, unix.MNT_DETACH)) })
	unwatched.sh("echo old > f").ok(t)
	c.sh("git clone -q --bare --no-hardlinks . bare; echo old > linked; ln linked " + outside).ok(t)
	b := c.start("-v", unwatched.dir+":/unwatched", "-v", twice.dir+":/rw", "-v", twice.dir+":/ro:ro")
	awaitCached(b, "cat file")

	b.sh("cat linked /unwatched/f").prints(t, "old\nold")
	if requestsOf(b, "cat /unwatched/f") == 0 {
		t.Error("the guest keeps the files of a file system that is not known to report all changes")
	}
	writeFile(t, outside+"/linked", "new\n")
	within(t, promised(2*time.Second), func() error {
		if r := b.sh("cat linked"); r.stdout != "new\n" {
			return fmt.Errorf("after an edit through another link, %v", r)
		}
		return nil
	})
	b.sh("sleep 1; for i in 1 2 3; do test ! -e /ro/$i && echo $i > /rw/$i && cat /ro/$i; done").prints(t, "1\n2\n3")

	// git's state is fresh even while no change is reported.
	b.sh(`look() { git log -1 --format=%s; git -C bare log -1 --format=%s main; git ls-files; git tag; find .git -name '*.lock'; }
		for i in 1 2 3; do look; sleep 0.5; done >/dev/null
		(until [ -e /unwatched/asked ]; do sleep 0.1; done; { look; echo end; } >/unwatched/answer 2>&1) >/dev/null 2>&1 &`).ok(t)
	whileUnreported(t, parentOf(b.pid()), func() {
		c.sh("git add linked; git commit -qm two; git tag v2; git push -q bare main; touch .git/index.lock " + unwatched.dir + "/asked").ok(t)
		eventually(t, "end", "cat", unwatched.dir+"/answer")
	})
	unwatched.sh("cat answer").prints(t, "two\ntwo\nfile\nlinked\nv2\n.git/index.lock\nend")
}

// overflow raises more events in a directory than fanotify queues.
func overflow(t *testing.T, dir string) {
	queue := int(number(t, readFile(t, "/proc/sys/fs/fanotify/max_queued_events")))
	name := writeFile(t, dir+"/flood", "")
	for i := range queue + 1 {
		next := fmt.Sprint(dir, "/flood", i)
		check(t, os.Rename(name, next))
		name = next
	}
	check(t, os.Remove(name))
}

func TestBothSidesChangeOneTreeAndConverge(t *testing.T) {
	t.Parallel()
	rounds := 3
	if runSlow {
		rounds = 12
	}
	for _, mode := range []string{"direct", "raw"} {
		t.Run(mode, func(t *testing.T) {
			c := newDirectory(t)
			b := startBox(t, lab.Agentbox, withFscheck(t), "-v", c.dir+":/w", "-w", "/w", annotate("workspace", mode))
			shim := parentOf(b.pid())
			b.sh("cp /bin/fscheck /tmp").ok(t) // A file that is mounted singly is not kept.
			for round := range rounds {
				seed := 2 * (*churnSeed*rounds + round)
				awaitCached(b, "/tmp/fscheck describe /w")
				onHost := func() { run(fscheck(t), "churn", strconv.Itoa(seed), "300", c.dir).ok(t) }
				guest := make(chan result)
				go func() { guest <- b.sh(fmt.Sprintf("touch begun; /tmp/fscheck churn %d 300 /w", seed+1)) }()
				within(t, patience, func() error { return os.Remove(c.dir + "/begun") })
				if round%3 == 1 {
					whileUnreported(t, shim, func() { overflow(t, c.dir); onHost() })
				} else {
					onHost()
				}
				(<-guest).ok(t)

				want := run(fscheck(t), "describe", c.dir).ok(t)
				within(t, promised(2*time.Second), func() error {
					got := b.sh("/tmp/fscheck describe /w").ok(t)
					for line := range strings.Lines(got + "\n") {
						if !strings.Contains("\n"+want+"\n", "\n"+line) {
							return fmt.Errorf("in round %d of -churn.seed=%d, the guest has %q, and the host:\n%s", round, *churnSeed, line, want)
						}
					}
					if got != want {
						return fmt.Errorf("in round %d of -churn.seed=%d, the guest has:\n%s\nand the host:\n%s", round, *churnSeed, got, want)
					}
					return nil
				})
			}
		})
	}
}
