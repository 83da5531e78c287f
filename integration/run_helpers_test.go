package integration

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// project is a checkout in which a test types `agentbox run`.
type project struct {
	checkout
	// name is that of its own sandbox.
	name string
}

// newRunProject returns a checkout with one commit. Its sandboxes are removed when the test ends.
func newRunProject(t testing.TB) project {
	t.Helper()
	c, name := newDirectory(t), unique()
	c.dir = filepath.Join(c.dir, name)
	check(t, os.Mkdir(c.dir, 0o755))
	c.sh("git init -q; echo one > file; git add file; git commit -qm one").ok(t)
	t.Cleanup(func() { removeSandboxesOf(t, c.dir) })
	return project{c, name}
}

// sandboxesOf lists those that containerd has for a project.
func sandboxesOf(t testing.TB, dir string) []string {
	t.Helper()
	return strings.Fields(run("ctr", "containers", "ls", "-q", `labels."agentbox.run.project"=="`+dir+`"`).ok(t))
}

func removeSandboxesOf(t testing.TB, dir string) {
	for _, name := range sandboxesOf(t, dir) {
		agentbox("rm", "-f", name) // One that was started with --rm may be on its way out.
	}
}

// command returns the command line for agentbox with args, in the project's directory.
func (p project) command(args ...string) []string {
	return slices.Concat([]string{"env", "-C", p.dir, "agentbox"}, args)
}

// runCommand returns the command line for `agentbox run`, in the image with git unless args name another. The VM
// has the host's default size, for which there is a template.
func (p project) runCommand(args ...string) []string {
	return p.command(slices.Concat([]string{"run", "--image", devImage(p.t), "-a", "vm.memory=2Gi", "-a", "vm.cpus=2"}, args)...)
}

func (p project) run(args ...string) result { return run(p.runCommand(args...)...) }

// runScript runs a shell script in the project's sandbox.
func (p project) runScript(stdin io.Reader, script string, flags ...string) result {
	return execute(stdin, p.runCommand(slices.Concat(flags, []string{"--", "sh", "-ec", script})...)...)
}
