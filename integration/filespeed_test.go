package integration

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

// nodeImage is a Debian 13 with git, Node.js and ripgrep, and a real node_modules in an archive.
var nodeImage = image(lab.Image{
	Name:   "lab.test/node:latest",
	Base:   os.Getenv("AGENTBOX_LAB_NODE_PROJECT") + "/root.tar",
	Copies: map[string]string{"/node_modules.tar": os.Getenv("AGENTBOX_LAB_NODE_PROJECT") + "/node_modules.tar"},
	Files:  map[string]string{"/etc/gitconfig": gitConfig + "[gc]\nauto = 0\n[maintenance]\nauto = false\n"},
})

// fileWork is a row of the table in docs/performance.md. Each needs what those above it have left in the directory.
type fileWork struct {
	name, before, timed string
	// again has the work done once before it is timed.
	again bool
}

var (
	unpack    = fileWork{name: "tar", before: "cat /node_modules.tar", timed: "tar xf /node_modules.tar"}
	fileWorks = []fileWork{
		unpack,
		{name: "git-add", before: "git init -q", timed: "git add -A; git commit -qm all"},
		{name: "git-status", timed: "git status", again: true},
		{name: "rg", timed: "rg -c createServer node_modules", again: true},
		{name: "node", timed: `node -e 'require("express"); require("eslint")'`, again: true},
	}
	// reinstall is what npm ci does. ext4 can be slow to use the inodes that it has just freed.
	reinstall = fileWork{name: unpack.name, before: "rm -r node_modules", timed: unpack.timed}
	runGit    = fileWork{name: "git-version", before: "git --version", timed: "for i in $(seq 100); do git --version; done"}
)

// BenchmarkFiles does the same work in a guarded workspace, on the root file system and on a scratch path of one VM.
// It reports a line for each kind of work, and with -v logs the requests that the last round made of the host.
func BenchmarkFiles(b *testing.B) {
	fromMake(b, "AGENTBOX_LAB_NODE_PROJECT")
	entries := number(b, run("sh", "-c", `tar tf "$AGENTBOX_LAB_NODE_PROJECT/node_modules.tar" | wc -l`).ok(b))
	rows, requests := map[string]samples{}, map[string]string{}
	var names []string
	for b.Loop() {
		c := newDirectory(b)
		box := startScript(b, lab.Agentbox, nodeImage(b), idle, "-v", c.dir+":/w", annotate("mounts.scratch", "/scratch"), annotate("vm.memory", "2Gi"),
			"--security-opt=systempaths=unconfined") // Otherwise /proc/interrupts is masked.
		m := fileMeter{box, helpersOf(b, box.pid()), guardOf(b, box)}
		onScratch := map[string]float64{unpack.name: m.measure("/scratch", unpack).seconds}
		add := func(name, dir string, work fileWork) {
			if rows[name] == nil {
				rows[name], names = samples{}, append(names, name)
			}
			s, cost := rows[name], m.measure(dir, work)
			s.add("s", cost.seconds)
			s.add("trips", cost.trips)
			s.add("virtiofsd-s", cost.virtiofsd)
			s.add("guard-s", cost.guard)
			s.add("shim-s", cost.shim)
			if scratch, ok := onScratch[work.name]; ok {
				s.add("x-scratch", cost.seconds/scratch)
			}
			if work == unpack {
				s.add("trips/entry", cost.trips/entries)
			}
			requests[name] = cost.requests
		}
		add("tar-root", "/srv", unpack)
		// Where virtiofsd may have few descriptors, the guest would otherwise have to forget these in the next rows.
		box.slowly(5*patience, "rm -r /srv/node_modules").ok(b)
		for _, work := range fileWorks {
			if work != unpack { // The two sides of a ratio are taken close together, since a shared host's speed drifts.
				onScratch[work.name] = m.measure("/scratch", work).seconds
			}
			add(work.name, "/w", work)
		}
		add(runGit.name, "/", runGit)
		add("tar-again", "/scratch", reinstall)
		run("nerdctl", "rm", "-f", box.name).ok(b)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(entries, "entries")
	for _, name := range names {
		line := fmt.Sprintf("%s/%-12s %d", b.Name(), name, b.N)
		for _, unit := range slices.Sorted(maps.Keys(rows[name])) {
			line += fmt.Sprintf(" %9.2f %s", median(rows[name][unit]), unit)
		}
		fmt.Println(line)
		b.Logf("%s: %s", name, requests[name])
	}
}

// fileMeter measures work in a sandbox that has one workspace.
type fileMeter struct {
	box *box
	helpers
	guard int
}

// fileCost is what some work took. The seconds are by the guest's clock, and the host's processes have their CPU time.
type fileCost struct {
	seconds, virtiofsd, guard, shim float64
	// trips are the interrupts of all virtio devices.
	trips    float64
	requests string
}

func (m fileMeter) measure(dir string, work fileWork) (cost fileCost) {
	t := m.box.t
	in := func(script string) string { return m.box.slowly(5*patience, "set -e; cd "+dir+"; "+script).ok(t) }
	if work.again {
		work.before = work.timed
	}
	in("{ " + work.before + "; } >/dev/null")
	cpu := func(sign float64) {
		for pid, total := range map[int]*float64{m.fileServer: &cost.virtiofsd, m.guard: &cost.guard, m.shim: &cost.shim} {
			_, seconds := usage(t, pid)
			*total += sign * seconds
		}
	}
	// The first reading only brings the programs that read into the cache.
	const read = "$(date +%s.%N; grep -sh -e virtio -e '^[A-Z0-9_]* [0-9]*$' /proc/interrupts " + requestCounts + " || true)"
	cpu(-1)
	out := in(fmt.Sprintf(`a=%[1]s; a=%[1]s; { %[2]s; } >/dev/null; b=%[1]s; echo "$a@$b"`, read, work.timed))
	cpu(+1)

	counts := map[string]float64{}
	for i, reading := range strings.Split(out, "@") {
		sign, lines := float64(2*i-1), strings.Split(reading, "\n")
		cost.seconds += sign * number(t, lines[0])
		for _, line := range lines[1:] {
			fields := strings.Fields(line)
			if len(fields) == 2 {
				counts[fields[0]] += sign * number(t, fields[1])
				continue
			}
			for _, field := range fields[1:] { // A column for each CPU, and then words.
				if strings.Trim(field, "0123456789") != "" {
					break
				}
				cost.trips += sign * number(t, field)
			}
		}
	}
	if !strings.Contains(out, "virtio") {
		t.Fatal("the guest shows no interrupts:", out)
	}
	for _, opcode := range slices.Sorted(maps.Keys(counts)) {
		if counts[opcode] > 0 {
			cost.requests += fmt.Sprintf("%s %.0f  ", opcode, counts[opcode])
		}
	}
	return cost
}

// requestCounts is where the guest's kernel counts its requests to virtiofsd, by opcode.
const requestCounts = "/proc/fs/virtio-fs"
