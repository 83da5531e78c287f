package watch

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// recorder is a Cache that keeps what it hears, as text.
type recorder struct {
	mu    sync.Mutex
	heard []string
}

func (r *recorder) add(text string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.heard = append(r.heard, text)
}

func (r *recorder) SetComplete(complete bool) { r.add(fmt.Sprint("complete=", complete)) }

func (r *recorder) Invalidate(name string, extent Extent, _ bool) {
	r.add(name + map[Extent]string{Listing: "/.", Subtree: "/"}[extent])
}

func (r *recorder) take() (heard []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	heard, r.heard = r.heard, nil
	return heard
}

func watchForCache(t *testing.T, root string) (*Watcher, *recorder) {
	w, err := New(Config{})
	check(t, err)
	t.Cleanup(w.Close)
	dir, err := beneath.OpenDir(root)
	check(t, err)
	r := &recorder{}
	w.Add(&Tree{Dir: dir, Cache: r, Skip: func(name string, _ bool) bool { return strings.HasSuffix(name, "hidden") }})
	return w, r
}

func TestTheCacheHasHeardOfEachChangeAfterSync(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	w, r := watchForCache(t, root)
	expect := func(want ...string) {
		t.Helper()
		w.Sync()
		if got := slices.Compact(slices.Sorted(slices.Values(r.take()))); !slices.Equal(got, want) {
			t.Fatalf("heard %q, want %q", got, want)
		}
	}
	expect("complete=true")
	check(t, os.WriteFile(root+"/f", nil, 0o644), os.WriteFile(root+"/hidden", nil, 0o644))
	expect("f")
	check(t, os.MkdirAll(outside+"/d/e", 0o755), os.WriteFile(outside+"/d/e/f", nil, 0o644), os.Rename(outside+"/d", root+"/d"))
	expect("d/", "d/.", "d/e", "d/e/.", "d/e/f")
	check(t, os.Chmod(root+"/d/e", 0o700))
	expect("d/e/.")
	check(t, os.Link(root+"/f", root+"/d/link"))
	expect("./", "d/link")
	check(t, os.Rename(root+"/d", outside+"/d"), os.WriteFile(outside+"/d/private", nil, 0o644))
	expect("d/")
}

func TestAnOverflowLeavesTheTreeIncompleteUntilItIsWalked(t *testing.T) {
	root := t.TempDir()
	w, r := watchForCache(t, root)
	text, err := os.ReadFile("/proc/sys/fs/fanotify/max_queued_events")
	check(t, err)
	queue, err := strconv.Atoi(strings.TrimSpace(string(text)))
	check(t, err, os.WriteFile(root+"/0", nil, 0o644))
	w.mu.Lock() // Nothing is read meanwhile.
	for i := 0; i <= queue && err == nil; i++ {
		err = os.Rename(fmt.Sprint(root, "/", i), fmt.Sprint(root, "/", i+1))
	}
	mkdirErr := os.Mkdir(root+"/unheard", 0o755)
	r.take()
	w.mu.Unlock()
	check(t, err, mkdirErr)

	var heard []string
	for deadline := time.Now().Add(time.Minute); !slices.Contains(heard, "complete=true"); heard = append(heard, r.take()...) {
		if time.Sleep(time.Millisecond); time.Now().After(deadline) {
			t.Fatal("the tree was not walked again")
		}
	}
	if !slices.Contains(heard, "complete=false") || slices.Contains(heard, "unheard/") {
		t.Fatalf("the last that was heard: %q", heard[max(0, len(heard)-5):])
	}
	check(t, os.WriteFile(root+"/unheard/f", nil, 0o644))
	w.Sync()
	if heard := r.take(); !slices.Contains(heard, "unheard/f") {
		t.Errorf("heard %q of a directory that was made during the overflow", heard)
	}
}

func TestAnUnknownFileSystemLeavesTheTreeIncomplete(t *testing.T) {
	root := t.TempDir()
	check(t, os.Mkdir(root+"/inner", 0o755), unix.Mount("ramfs", root+"/inner", "ramfs", 0, ""))
	t.Cleanup(func() { check(t, unix.Unmount(root+"/inner", unix.MNT_DETACH)) })
	_, r := watchForCache(t, root)
	if heard := r.take(); len(heard) == 0 || slices.Contains(heard, "complete=true") {
		t.Errorf("heard %q", heard)
	}
}
