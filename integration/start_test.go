package integration

import (
	"testing"
	"time"

	"github.com/agentbox/agentbox/integration/lab"
)

// BenchmarkStart times `ctr run --rm … true` under each runtime in turn, and reports the medians.
func BenchmarkStart(b *testing.B) {
	seconds := map[string][]float64{}
	for b.Loop() {
		for _, runtime := range []string{lab.Runc, lab.Agentbox} {
			start := time.Now()
			if r := run("ctr", "run", "--rm", "--runtime", runtime, lab.Busybox, unique(), "true"); r.status != 0 {
				b.Fatal(r)
			}
			seconds[runtime] = append(seconds[runtime], time.Since(start).Seconds())
		}
	}
	runc, agentbox := median(seconds[lab.Runc]), median(seconds[lab.Agentbox])
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(runc, "runc-s")
	b.ReportMetric(agentbox, "agentbox-s")
	b.ReportMetric(agentbox/runc, "x-runc")
}
