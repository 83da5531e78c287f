package integration

import (
	"fmt"
	"testing"
)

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
