package guard

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/policy"
)

// cacheNames serves the workspace again, letting the kernel keep names for a time.
func (m *mounted) cacheNames(life time.Duration) {
	m.unmount()
	m.nameLife = life
	m.start()
}

func TestOnlyOrdinaryNamesAreCached(t *testing.T) {
	t.Parallel()
	m := mount(t, policy.Direct, repository+"; git branch other; echo key > .env; echo {} > .mcp.json",
		func(c *Config) { c.Hide = globs(t, ".env") })
	m.cacheNames(time.Hour)
	sh(t, m.guest, "ls -A . .git .git/refs/heads; touch made; mkdir dir")
	before := m.counter.lookups.Load()
	for _, name := range []string{"file", "made", "dir"} {
		_, err := os.Lstat(filepath.Join(m.guest, name))
		check(t, err)
	}
	if n := m.counter.lookups.Load() - before; n != 0 {
		t.Errorf("names that were just listed or made took %d lookups", n)
	}

	sh(t, m.host, "rm .git/index .git/refs/heads/other .mcp.json")
	for _, name := range []string{".git/index", ".git/refs/heads/other", ".mcp.json", ".env"} {
		if _, err := os.Lstat(filepath.Join(m.guest, name)); !errors.Is(err, unix.ENOENT) {
			t.Errorf("%s: got %v, want it to be missing", name, err)
		}
	}
}

// This does what virtiofsd does for a guest: it opens what it has looked up, and after ESTALE looks it up once more.
func TestSecondLookupFindsTheFileThatReplacedACachedOne(t *testing.T) {
	t.Parallel()
	m := mount(t, policy.Direct, "echo old > file; echo new > next")
	m.cacheNames(time.Second)
	read := func(between func()) (string, error) {
		fd, err := unix.Open(filepath.Join(m.guest, "file"), unix.O_PATH|unix.O_CLOEXEC, 0)
		check(t, err)
		defer unix.Close(fd)
		between()
		return try(m.host, "cat /proc/"+strconv.Itoa(os.Getpid())+"/fd/"+strconv.Itoa(fd))
	}
	sh(t, m.guest, "ls")
	out, _ := read(func() { sh(t, m.host, "mv next file") })
	if !strings.Contains(out, "Stale file handle") {
		t.Fatalf("got %q from the file that was replaced", out)
	}
	out, err := read(func() {})
	check(t, err)
	equal(t, "the second read", out, "new")
}
