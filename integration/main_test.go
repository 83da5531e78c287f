// Package integration tests agentbox through real engines and real VMs, in the lab. Run it with
// `make test`. Where runc can run a case, the test runs under both, and runc's result is the right one.
package integration

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/agentbox/agentbox/integration/lab"
)

var world *lab.Lab

// patience bounds waits that are not themselves under test. Emulation on a busy machine is slow.
const patience = 2 * time.Minute

func TestMain(m *testing.M) {
	var err error
	if os.Getenv("AGENTBOX_LAB_MACHINE") != "" {
		// The machine is a sealed lab already, and systemd runs its containerd.
		world = &lab.Lab{}
		if world.World, err = lab.StartWorld(); err != nil {
			fmt.Fprintln(os.Stderr, "lab:", err)
			os.Exit(1)
		}
		m.Run()
		return
	}
	lab.Isolate()
	// Under nohup, every command that a test runs would ignore SIGHUP too. A signal that is caught is not inherited.
	if signal.Ignored(syscall.SIGHUP) {
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	}
	if world, err = lab.Start(); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
	os.Setenv("CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS", "1")
	// The first sandbox probes KVM, and nerdctl's first container makes its network.
	for _, runtime := range []string{lab.Runc, lab.Agentbox} {
		if r := run(nerdctlRun(runtime, "true")...); r.status != 0 {
			fmt.Fprintln(os.Stderr, "the lab cannot run a container:", r)
			os.Exit(1)
		}
	}
	m.Run()
}

var runSlow = os.Getenv("AGENTBOX_LAB_SLOW") == "1"

// slow marks a test that takes long and rarely breaks. It runs in `make test-all`, or with SLOW=1.
func slow(t *testing.T) {
	t.Helper()
	if !runSlow {
		t.Skip("slow; give make SLOW=1 to run it")
	}
}

// promised bounds a wait whose length is itself under test. A stalled machine can break any such bound, so it is
// enforced with the slow tests, and the others require only that the event comes.
func promised(limit time.Duration) time.Duration {
	if runSlow {
		return limit
	}
	return patience
}

// bothRuntimes runs a test under runc and under agentbox.
func bothRuntimes(t *testing.T, test func(t *testing.T, runtime string)) {
	t.Parallel()
	t.Run("runc", func(t *testing.T) { test(t, lab.Runc) })
	t.Run("agentbox", func(t *testing.T) { test(t, lab.Agentbox) })
}

// image returns a function that builds the image the first time that a test needs it, and returns its name.
func image(spec lab.Image) func(testing.TB) string {
	build := sync.OnceValue(func() error { return world.Import(spec) })
	return func(t testing.TB) string {
		t.Helper()
		check(t, build())
		return spec.Name
	}
}

var toolsImage = image(lab.Image{
	Name:     "lab.test/tools:latest",
	Programs: []string{"/usr/bin/curl", "/usr/bin/git", "/usr/bin/ssh", "/usr/bin/socat", "/usr/sbin/setcap", "/usr/sbin/getcap"},
	Paths:    []string{"/usr/share/git-core"},
})

// fromMake returns a variable in which the Makefile says where it has put something.
func fromMake(t testing.TB, variable string) string {
	t.Helper()
	value := os.Getenv(variable)
	if value == "" {
		t.Fatal(variable, "is not set; run the tests with `make test`")
	}
	return value
}

// program returns a function that builds cmd/NAME the first time that a test needs it, and returns its path.
func program(name string) func(testing.TB) string {
	build := sync.OnceValues(func() (string, result) {
		dir, _ := os.MkdirTemp("", name) // Without it, the build fails.
		return dir + "/" + name, goBuild(dir+"/"+name, "./cmd/"+name)
	})
	return func(t testing.TB) string {
		t.Helper()
		path, built := build()
		built.ok(t)
		return path
	}
}

// goBuild compiles as `make build` does, so that most packages are in Go's cache already.
func goBuild(out, pkg string) result {
	return executeWithin(5*patience, nil, "env", "CGO_ENABLED=0", "go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s", "-o", out, pkg)
}

var names atomic.Int32

// unique returns a name that no other test has, for a container or a DNS label.
func unique() string { return fmt.Sprintf("t%04d", names.Add(1)) }

// result is what a command did.
type result struct {
	command        []string
	stdout, stderr string
	status         int
}

func (r result) String() string {
	return fmt.Sprintf("%.300q exited with %d\nstdout: %.2000s\nstderr: %.2000s", r.command, r.status, r.stdout, r.stderr)
}

func execute(stdin io.Reader, argv ...string) result { return executeWithin(patience, stdin, argv...) }

func executeWithin(limit time.Duration, stdin io.Reader, argv ...string) result {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	var stdout, stderr bytes.Buffer
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = stdin, &stdout, &stderr, 10*time.Second
	if err := cmd.Run(); cmd.ProcessState == nil || ctx.Err() != nil {
		return result{argv, stdout.String(), fmt.Sprint(stderr.String(), err, ctx.Err()), -1}
	}
	return result{argv, stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func run(argv ...string) result { return execute(nil, argv...) }

// ok returns the trimmed output of a command that must have succeeded.
func (r result) ok(t testing.TB) string {
	t.Helper()
	if r.status != 0 {
		t.Fatal(r)
	}
	return strings.TrimSpace(r.stdout)
}

// prints requires success, and exactly that trimmed output.
func (r result) prints(t testing.TB, want string) {
	t.Helper()
	if got := r.ok(t); got != want {
		t.Errorf("want the output %q, but %v", want, r)
	}
}

// fails requires a failure, not a timeout, whose output has the cause and each further phrase.
func (r result) fails(t testing.TB, cause string, more ...string) {
	t.Helper()
	for _, phrase := range append([]string{cause}, more...) {
		r.failsLike(t, regexp.QuoteMeta(phrase))
	}
}

// failsLike is fails for a cause that has several wordings, which it takes as a regular expression.
func (r result) failsLike(t testing.TB, pattern string) {
	t.Helper()
	cause := regexp.MustCompile(pattern)
	switch {
	case cause.MatchString(""):
		t.Fatalf("%#q would accept any failure; name the cause", pattern)
	case r.status <= 0:
		t.Fatalf("want a failure, but %v", r)
	case !cause.MatchString(r.stdout + r.stderr):
		t.Errorf("want %#q in the output, but %v", pattern, r)
	}
}

func (r result) exits(t testing.TB, want int) {
	t.Helper()
	if r.status != want {
		t.Errorf("want the status %d, but %v", want, r)
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// within requires the condition to return nil before the time is up.
func within(t testing.TB, limit time.Duration, condition func() error) {
	t.Helper()
	for deadline := time.Now().Add(limit); ; time.Sleep(50 * time.Millisecond) {
		late := time.Now().After(deadline)
		if err := condition(); err == nil {
			return
		} else if late {
			t.Fatalf("after %v: %v", limit, err)
		}
	}
}

// eventually repeats a command until it succeeds with want in its output.
func eventually(t testing.TB, want string, argv ...string) {
	t.Helper()
	within(t, patience, func() error {
		if r := run(argv...); r.status != 0 || !strings.Contains(r.stdout+r.stderr, want) {
			return fmt.Errorf("want %q, but %v", want, r)
		}
		return nil
	})
}

func writeFile(t testing.TB, path, content string) string {
	t.Helper()
	check(t, os.WriteFile(path, []byte(content), 0o755))
	return path
}

func readFile(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return string(data)
}
