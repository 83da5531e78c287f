package integration

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

// ctrRun returns the command that runs a script in a new container, and removes the container.
func ctrRun(runtime, script string, flags ...string) []string {
	return slices.Concat([]string{"ctr", "run", "--rm", "--runtime", runtime}, flags, []string{lab.Busybox, unique(), "sh", "-c", script})
}

// nerdctlRun is ctrRun for nerdctl.
func nerdctlRun(runtime, script string, flags ...string) []string {
	return slices.Concat([]string{"nerdctl", "run", "--rm", "--runtime", runtime}, flags, []string{lab.Busybox, "sh", "-c", script})
}

// annotate returns the flag that sets io.agentbox.KEY.
func annotate(key, value string) string { return "--annotation=io.agentbox." + key + "=" + value }

func allow(rules ...string) string { return annotate("egress.allow", strings.Join(rules, ";")) }

// box is a container that runs in the background until its test ends.
type box struct {
	t        testing.TB
	name, id string
}

// idle is a script that waits until it is told to stop.
const idle = `trap "exit 0" TERM; sleep 10000 & wait`

// startBox starts an idle busybox container with nerdctl.
func startBox(t testing.TB, runtime string, flags ...string) *box {
	t.Helper()
	return startScript(t, runtime, lab.Busybox, idle, flags...)
}

// startTools starts an idle sandbox that has curl, git and ssh.
func startTools(t testing.TB, flags ...string) *box {
	t.Helper()
	return startScript(t, lab.Agentbox, toolsImage(t), idle, flags...)
}

func startScript(t testing.TB, runtime, image, script string, flags ...string) *box {
	t.Helper()
	b := &box{t: t, name: unique()}
	t.Cleanup(func() { run("nerdctl", "rm", "-f", b.name) })
	b.id = run(slices.Concat([]string{"nerdctl", "run", "-d", "--name", b.name, "--runtime", runtime}, flags, []string{image, "sh", "-c", script})...).ok(t)
	return b
}

// startWithCtr is for what nerdctl cannot ask for, such as a shim by its path.
func startWithCtr(t testing.TB, runtime string, flags []string, command ...string) *box {
	t.Helper()
	id := unique()
	t.Cleanup(func() { removeTask(id) })
	run(slices.Concat([]string{"ctr", "run", "-d", "--runtime", runtime}, flags, []string{lab.Busybox, id}, command)...).ok(t)
	return &box{t: t, name: id, id: id}
}

// exec returns the command that runs a script in the container.
func (b *box) exec(script string) []string {
	return []string{"nerdctl", "exec", b.name, "sh", "-c", script}
}

// ctrExec is exec through ctr, which unlike nerdctl waits for all of the output.
func (b *box) ctrExec(script string, flags ...string) []string {
	return slices.Concat([]string{"ctr", "task", "exec", "--exec-id", unique()}, flags, []string{b.id, "sh", "-c", script})
}

func (b *box) sh(script string) result { return run(b.exec(script)...) }

func (b *box) inspect(template string) string {
	b.t.Helper()
	return run("nerdctl", "inspect", "--format", template, b.name).ok(b.t)
}

func (b *box) pid() int {
	b.t.Helper()
	pid, err := strconv.Atoi(b.inspect("{{.State.Pid}}"))
	check(b.t, err)
	return pid
}

func (b *box) address() string { return b.inspect("{{.NetworkSettings.IPAddress}}") }
