package watch

import (
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

func TestOnlyOthersChangesInsideTheTreeAreReported(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	heard := make(chan Change, 100)
	w, err := New(Config{Helpers: []string{"sh"}, Report: func(changes []Change) {
		for _, c := range changes {
			heard <- c
		}
	}, Warn: func(err error) { t.Error(err) }})
	check(t, err)
	defer w.Close()
	dir, err := beneath.OpenDir(root)
	check(t, err)
	w.Add(&Tree{Dir: dir, As: "/w", Skip: func(name string, _ bool) bool { return strings.HasSuffix(name, "hidden") }})
	expect := func(want ...Change) {
		t.Helper()
		for _, c := range want {
			select {
			case got := <-heard:
				if got != c {
					t.Fatalf("heard %#v, want %#v", got, c)
				}
			case <-time.After(time.Minute):
				t.Fatalf("did not hear %#v", c)
			}
		}
	}

	// A child stands for a helper. It lives on, as they do.
	helper := exec.Command("sh", "-c", `echo x > "$0"/own; echo; read -r _`, root)
	stdin, stdinErr := helper.StdinPipe()
	stdout, err := helper.StdoutPipe()
	check(t, stdinErr, err, helper.Start())
	defer func() { stdin.Close(); _ = helper.Wait() }()
	_, err = stdout.Read(make([]byte, 1))
	check(t, err, os.WriteFile(root+"/hidden", nil, 0o644), os.Mkdir(root+"/a", 0o755))
	expect(Change{"/w/a", unix.IN_CREATE | unix.IN_ISDIR})

	check(t, os.Rename(root+"/a", root+"/b"))
	expect(Change{"/w/a", unix.IN_MOVED_FROM | unix.IN_ISDIR}, Change{"/w/b", unix.IN_MOVED_TO | unix.IN_ISDIR})
	check(t, os.WriteFile(root+"/b/f", []byte("x"), 0o644))
	expect(Change{"/w/b/f", unix.IN_CREATE}, Change{"/w/b/f", unix.IN_MODIFY}, Change{"/w/b/f", unix.IN_CLOSE_WRITE})

	check(t, os.Rename(root+"/b", outside+"/b"), os.WriteFile(outside+"/b/private", nil, 0o644), os.Remove(root+"/own"))
	expect(Change{"/w/b", unix.IN_MOVED_FROM | unix.IN_ISDIR}, Change{"/w/own", unix.IN_DELETE})
}
