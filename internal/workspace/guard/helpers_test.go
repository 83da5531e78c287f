package guard

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/host/jail"
	"github.com/agentbox/agentbox/internal/workspace/guard/fusefs"
	"github.com/agentbox/agentbox/internal/workspace/held"
	"github.com/agentbox/agentbox/internal/workspace/protect"
	"github.com/agentbox/agentbox/internal/workspace/undo"
	"github.com/agentbox/agentbox/policy"
)

// TestMain runs the tests in a mount namespace of their own, so that no mount can outlive them.
func TestMain(m *testing.M) {
	jail.Main(probeName, probe)
	const inside = "AGENTBOX_GUARD_TEST"
	if os.Getenv(inside) != "" {
		unix.Umask(0)
		m.Run()
		return
	}
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: os.Args, Env: append(os.Environ(), inside+"=1"), Stdout: os.Stdout, Stderr: os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL},
	}
	if err := cmd.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "the guard's tests, which need root:", err)
		os.Exit(1)
	}
}

func check(t *testing.T, errs ...error) {
	t.Helper()
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

func globs(t *testing.T, texts ...string) (all []policy.Glob) {
	for _, text := range texts {
		g, err := policy.ParseGlob(text)
		check(t, err)
		all = append(all, g)
	}
	return all
}

// mounted is a guard that this process serves, since the race detector's threads cannot be confined.
type mounted struct {
	t *testing.T
	// host is the workspace, guest its guarded view, and store the directory of the held writes.
	host, guest, store string
	// undo is the directory of what is kept for undo.
	undo    string
	config  Config
	counter *openCounter
	unmount func()
	// nameLife is zero for most tests, in which the guest looks at once at what the host has changed.
	nameLife time.Duration

	mu     sync.Mutex
	events []Event
}

// mount guards a new workspace, which a script has filled.
func mount(t *testing.T, mode policy.WorkspaceMode, fill string, options ...func(*Config)) *mounted {
	m := &mounted{t: t, host: t.TempDir(), guest: t.TempDir()}
	sh(t, m.host, fill)
	m.config = Config{MaxHeld: 1 << 30, MaxUndo: 1 << 30, Workspace: held.Workspace{Mode: mode, Settings: protect.Settings{Root: m.host, Guest: m.guest}}}
	for _, option := range options {
		option(&m.config)
	}
	var err error
	m.store, err = held.Create(t.TempDir(), m.config.Workspace)
	check(t, err)
	m.undo, err = undo.Create(t.TempDir(), undo.Workspace{Root: m.host, File: m.config.File, Guest: m.config.Guest})
	check(t, err)
	m.start()
	return m
}

func (m *mounted) start() {
	t := m.t
	store, _, err := held.OpenPath(m.store)
	check(t, err)
	report := func(e Event) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.events = append(m.events, e)
	}
	keeper, err := keepForUndo(m.config, m.undo, store, report)
	check(t, err)
	f, err := fusefs.New(m.config, store, report)
	check(t, err)
	f.NameLife = m.nameLife
	options := fusefs.MountOptions()
	// The race detector makes the server allocate a buffer of this size for most requests.
	options.DirectMountStrict, options.MaxWrite = true, 16<<10
	m.counter = &openCounter{RawFileSystem: f}
	server, err := fuse.NewServer(m.counter, m.guest, options)
	check(t, err)
	go server.Serve()
	// This opens a file in the mount without O_CLOEXEC. If another test's shell inherited it, the mount would stay busy.
	syscall.ForkLock.RLock()
	err = server.WaitMount()
	syscall.ForkLock.RUnlock()
	check(t, err)
	m.unmount = sync.OnceFunc(func() { check(t, unmountWhenIdle(server), f.Close(), keeper.Close(), store.Close()) })
	t.Cleanup(m.unmount)
}

// unmountWhenIdle allows for another test's shell, which has this process's open files from its fork until its exec.
func unmountWhenIdle(server *fuse.Server) error {
	deadline := time.Now().Add(time.Minute)
	for {
		err := server.Unmount() // It pauses between its own few tries.
		if !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return err
		}
	}
}

// waiting lists the held writes.
func (m *mounted) waiting() string {
	store, _, err := held.OpenPath(m.store)
	check(m.t, err)
	defer store.Close()
	changes, err := store.Changes()
	check(m.t, err)
	var names []string
	for _, c := range held.Significant(changes) {
		names = append(names, c.Path)
	}
	return strings.Join(names, " ")
}

func try(dir, script string) (string, error) {
	// Not cmd.Dir: this process could not serve the chdir while it forks.
	cmd := exec.Command("sh", "-ec", `umask 022; cd "$0"; `+script, dir)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "LC_ALL=C", "GIT_CONFIG_NOSYSTEM=1", "GIT_EDITOR=true",
		"GIT_AUTHOR_NAME=a", "GIT_AUTHOR_EMAIL=a@ok.test", "GIT_COMMITTER_NAME=a", "GIT_COMMITTER_EMAIL=a@ok.test"}
	out, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

func sh(t *testing.T, dir, script string) string {
	t.Helper()
	out, err := try(dir, script)
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return out
}

func equal(t *testing.T, what, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

const repository = "git init -qb main; echo one > file; git add file; git commit -qm one"
