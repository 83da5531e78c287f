package integration

import (
	"fmt"
	"testing"
)

// BenchmarkGuard times work in a guarded workspace and in a raw one in turn, by the guest's clock.
func BenchmarkGuard(b *testing.B) {
	const uncached = "echo 3 > /proc/sys/vm/drop_caches"
	for _, work := range []struct{ name, fill, before, timed string }{
		{"create-5000", "", "rm -rf d; mkdir d", "for i in $(seq 5000); do echo $i > d/$i; done"},
		{"git-status-20000", manyFiles(20_000) + "; git add .; git commit -qm many", "git status", "git status"},
		{"write-512MiB", "", "rm -f big", "dd if=/dev/zero of=big bs=1M count=512"},
		{"read-512MiB", "head -c 512M /dev/zero > big", uncached, "dd if=big of=/dev/null bs=1M"},
	} {
		b.Run(work.name, func(b *testing.B) {
			boxes, s := map[string]*box{}, samples{}
			for _, mode := range []string{"raw", "direct"} {
				c := newCheckout(b)
				c.sh(work.fill).ok(b)
				boxes[mode] = c.start("--privileged", annotate("workspace", mode))
			}
			for b.Loop() {
				for mode, box := range boxes {
					var start, end, idle float64
					out := box.sh(fmt.Sprintf("set -e; %s >/dev/null; cat /proc/uptime; %s >/dev/null; cat /proc/uptime", work.before, work.timed)).ok(b)
					_, err := fmt.Sscan(out, &start, &idle, &end)
					check(b, err)
					s.add(mode+"-s", end-start)
				}
			}
			s.report(b, "x-raw = direct-s / raw-s")
		})
	}
}

// BenchmarkGuardMemory reports the guard's peak while a guest that is large enough to remember them all
// looks at 100,000 files.
func BenchmarkGuardMemory(b *testing.B) {
	c := newDirectory(b)
	c.sh(manyFiles(100_000)).ok(b)
	box := c.start(annotate("vm.memory", "8Gi"))
	for b.Loop() {
		box.sh("find . -type f -size 0 | wc -l").prints(b, "100000")
	}
	var kib float64
	_, err := fmt.Sscan(procStatus(guardOf(b, box), "VmHWM"), &kib)
	check(b, err)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(kib/1024, "peak-MiB")
}

// manyFiles returns a script that makes empty files, 200 to a directory.
func manyFiles(count int) string {
	return fmt.Sprintf("for d in $(seq %d); do mkdir $d; seq -f $d/%%g 200 | xargs touch; done", count/200)
}
