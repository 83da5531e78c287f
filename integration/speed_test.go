package integration

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/agentbox/agentbox/integration/lab"
)

// samples are the figures of a benchmark, by unit.
type samples map[string][]float64

func (s samples) add(unit string, value float64) { s[unit] = append(s[unit], value) }

func (s samples) time(unit string, work func()) {
	start := time.Now()
	work()
	s.add(unit, time.Since(start).Seconds())
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// report gives the medians, and for each "UNIT = A / B" a ratio of two of them.
func (s samples) report(b *testing.B, ratios ...string) {
	b.ReportMetric(0, "ns/op")
	for unit, values := range s {
		b.ReportMetric(median(values), unit)
	}
	for _, ratio := range ratios {
		if words := strings.Fields(ratio); len(s[words[2]]) > 0 && len(s[words[4]]) > 0 {
			b.ReportMetric(median(s[words[2]])/median(s[words[4]]), words[0])
		}
	}
}

// withTemplate returns once sandboxes with the flags are restored.
func withTemplate(t testing.TB, flags ...string) {
	t.Helper()
	within(t, patience, func() error {
		id := unique()
		run(append(append([]string{"ctr", "run", "--rm", "--runtime", lab.Agentbox}, flags...), lab.Busybox, id, "true")...).ok(t)
		if wasRestored(t, id) {
			return nil
		}
		return fmt.Errorf("the sandbox booted: %v", run("flock", templatesDir+"/.lock", "sh", "-c", "cat "+templatesDir+"/.failure-*"))
	})
}

const sandboxed = "--runtime=" + lab.Agentbox

// runTrue takes the flag that chooses a runtime.
func runTrue(runtime string) result {
	return run("ctr", "run", "--rm", runtime, lab.Busybox, unique(), "true")
}

// otherRuntimes returns the flags for runc and, if it runs here, for runsc, by unit.
func otherRuntimes(b *testing.B) map[string]string {
	runsc := "--runc-binary=" + writeFile(b, b.TempDir()+"/runsc", fmt.Sprintf("#!/bin/sh\nexec %s/runsc --network=none \"$@\"", debianEngines(b)))
	runtimes := map[string]string{"runc-s": "--runtime=" + lab.Runc, "runsc-s": runsc}
	if r := runTrue(runsc); r.status != 0 {
		b.Log("runsc does not run here:", r.stderr)
		delete(runtimes, "runsc-s")
	}
	return runtimes
}

// addPhases adds those of the starts that containerd's log has past an offset.
func (s samples) addPhases(b *testing.B, offset int) {
	for _, phase := range regexp.MustCompile(`[",]([a-z]+):(\d+)\b`).FindAllStringSubmatch(readFile(b, lab.ContainerdLog)[offset:], -1) {
		s.add("phase-"+phase[1]+"-ms", number(b, phase[2]))
	}
}

// BenchmarkStart times `ctr run --rm … true` under each runtime in turn, and each phase of agentbox's start.
func BenchmarkStart(b *testing.B) {
	withTemplate(b)
	runtimes := otherRuntimes(b)
	runtimes["agentbox-s"] = sandboxed
	s, before := samples{}, len(readFile(b, lab.ContainerdLog))
	for b.Loop() {
		for unit, runtime := range runtimes {
			s.time(unit, func() { runTrue(runtime).ok(b) })
		}
	}
	s.addPhases(b, before)
	s.report(b, "x-runc = agentbox-s / runc-s", "runsc-x-runc = runsc-s / runc-s")
}

// BenchmarkStartFromThePool gives the pool time to fill before each start.
func BenchmarkStartFromThePool(b *testing.B) {
	pooled, others := withPool(b), otherRuntimes(b)
	s, before := samples{}, len(readFile(b, lab.ContainerdLog))
	for b.Loop() {
		awaitSpare(b)
		for unit, runtime := range others {
			s.time(unit, func() { runTrue(runtime).ok(b) })
		}
		s.time("agentbox-s", func() { run("ctr", "run", "--rm", sandboxed, pooled, lab.Busybox, unique(), "true").ok(b) })
	}
	s.addPhases(b, before)
	s.report(b, "x-runc = agentbox-s / runc-s", "x-runsc = agentbox-s / runsc-s")
}

func number(t testing.TB, text string) (value float64) {
	t.Helper()
	_, err := fmt.Sscan(text, &value)
	check(t, err)
	return value
}

// BenchmarkExec times `true` at the task API, in a container with nerdctl's seccomp profile and in one of ctr's,
// which has none. Each round is ten execs. The last figures have a client's start-up too.
func BenchmarkExec(b *testing.B) {
	s, execs := samples{}, map[string]func(){}
	for name, runtime := range map[string]string{"runc": lab.Runc, "agentbox": lab.Agentbox} {
		box := startBox(b, runtime)
		execs[name+"-s"] = taskExec(b, box.id, "true")
		execs["ctr-"+name+"-s"] = taskExec(b, startWithCtr(b, runtime, nil, "sleep", "10000").id, "true")
		execs["nerdctl-"+name+"-s"] = func() { run("nerdctl", "exec", box.name, "true").ok(b) }
	}
	for b.Loop() {
		for range 10 {
			for unit, exec := range execs {
				s.time(unit, exec)
			}
		}
	}
	s.report(b, "x-runc = agentbox-s / runc-s", "ctr-x-runc = ctr-agentbox-s / ctr-runc-s", "nerdctl-x-runc = nerdctl-agentbox-s / nerdctl-runc-s")
}

func BenchmarkTenStartsAtOnce(b *testing.B) {
	withTemplate(b)
	s := samples{}
	for b.Loop() {
		s.time("one-s", func() { runTrue(sandboxed).ok(b) })
		s.time("ten-s", func() {
			var all sync.WaitGroup
			for range 10 {
				all.Go(func() {
					if r := runTrue(sandboxed); r.status != 0 {
						b.Error(r)
					}
				})
			}
			all.Wait()
		})
	}
	s.report(b, "x-one = ten-s / one-s")
}

// usage adds up the proportional memory, in MiB, and the CPU time, in seconds, of processes.
func usage(t testing.TB, pids ...int) (memory, cpu float64) {
	for _, pid := range pids {
		_, pss, _ := strings.Cut(readFile(t, fmt.Sprintf("/proc/%d/smaps_rollup", pid)), "\nPss:")
		memory += number(t, pss) / 1024
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		check(t, err)
		for _, thread := range threads {
			if stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/schedstat", pid, thread.Name())); err == nil {
				cpu += number(t, string(stat)) / 1e9
			}
		}
	}
	return memory, cpu
}

// guestMemory returns, in MiB, the guest's pages that the host keeps in memory, and the part of those that PSS has counted.
func guestMemory(t testing.TB, h helpers) (resident, counted float64) {
	for _, pid := range h.all() {
		_, pss, _ := strings.Cut(readFile(t, fmt.Sprintf("/proc/%d/smaps_rollup", pid)), "\nPss_Shmem:")
		counted += number(t, pss) / 1024
	}
	return number(t, run("du", "-k", fmt.Sprintf("/proc/%d/root/ram/guest", h.qemu)).ok(t)) / 1024, counted
}

// BenchmarkIdle looks at a sandbox of 1 GiB. PSS leaves out the restored pages that no process has touched, and "all" has them.
func BenchmarkIdle(b *testing.B) {
	size := annotate("vm.memory", "1Gi")
	withTemplate(b, size)
	box, s := startBox(b, lab.Agentbox, size), samples{}
	h := helpersOf(b, box.pid())
	time.Sleep(5 * time.Second)
	for b.Loop() {
		_, before := usage(b, h.all()...)
		time.Sleep(5 * time.Second)
		memory, after := usage(b, h.all()...)
		resident, counted := guestMemory(b, h)
		s.add("cpu-%", (after-before)/5*100)
		s.add("pss-MiB", memory)
		s.add("all-MiB", memory-counted+resident)
	}
	before, _ := guestMemory(b, h)
	box.sh("dd if=/dev/zero of=/dev/null bs=500M count=1").ok(b)
	time.Sleep(10 * time.Second)
	after, _ := guestMemory(b, h)
	s.add("kept-of-500-MiB", after-before)
	s.report(b)
}

// BenchmarkTenIdle gives the memory of one of ten sandboxes of 1 GiB, and its parts. "all" is as in BenchmarkIdle.
func BenchmarkTenIdle(b *testing.B) {
	size := annotate("vm.memory", "1Gi")
	withTemplate(b, size)
	var all []helpers
	for range 10 {
		all = append(all, helpersOf(b, startBox(b, lab.Agentbox, size, "--network=none").pid()))
	}
	s := samples{}
	for b.Loop() {
		time.Sleep(5 * time.Second)
		each := map[string]float64{}
		for _, h := range all {
			resident, counted := guestMemory(b, h)
			each["guest"] += resident
			each["all"] += resident - counted
			for name, pids := range map[string][]int{
				"pss": h.all(), "all": h.all(), "qemu": {h.qemu}, "shim": {h.shim}, "gateway": {h.gateway}, "holder": {h.holder}, "virtiofsd": {h.virtiofsd, h.fileServer},
			} {
				memory, _ := usage(b, pids...)
				each[name] += memory
			}
		}
		for name, sum := range each {
			s.add(name+"-MiB", sum/float64(len(all)))
		}
	}
	s.report(b)
}

// BenchmarkFiftyIdle compares the last ten of fifty sandboxes with the first ten.
func BenchmarkFiftyIdle(b *testing.B) {
	size := annotate("vm.memory", "1Gi")
	withTemplate(b, size)
	s := samples{}
	var pids []int
	for i := range 50 {
		var box *box
		s.time(map[int]string{0: "first-start-s", 4: "last-start-s"}[i/10], func() { box = startBox(b, lab.Agentbox, size, "--network=none") })
		pids = append(pids, helpersOf(b, box.pid()).all()...)
		if i == 9 || i == 49 {
			memory, _ := usage(b, pids...)
			s.add(fmt.Sprintf("each-of-%d-MiB", i+1), memory/float64(i+1))
		}
	}
	for b.Loop() {
		runTrue(sandboxed).ok(b)
	}
	delete(s, "")
	s.report(b, "x-first = last-start-s / first-start-s")
}

// BenchmarkGateway has curl in the guest download 200 MiB, and open 500 connections in turn.
func BenchmarkGateway(b *testing.B) {
	passed, intercepted := newNames()
	chunk := make([]byte, 1<<20)
	serveSite(b, func(w http.ResponseWriter, r *http.Request) {
		for i := 0; i < 200 && r.URL.Path == "/big"; i++ {
			_, _ = w.Write(chunk) // curl says if anything is missing.
		}
	}, passed, intercepted)
	box, s := startTools(b, allow(passed, "GET "+intercepted)), samples{}
	for b.Loop() {
		for unit, url := range map[string]string{"plain-MiB/s": "http://" + passed + ":80", "passed-MiB/s": "https://" + passed, "intercepted-MiB/s": "https://" + intercepted} {
			s.add(unit, number(b, box.sh("curl -fsS --http1.1 -o /dev/null -w %{speed_download} "+url+"/big").ok(b))/(1<<20))
		}
		total := 0.0
		for _, seconds := range strings.Fields(box.sh(`curl -fsS -H 'Connection: close' -w '%{time_total} ' 'http://` + passed + "/[1-500]'").ok(b)) {
			total += number(b, seconds)
		}
		s.add("connections/s", 500/total)
	}
	s.report(b, "intercepted-x-passed = intercepted-MiB/s / passed-MiB/s")
}
