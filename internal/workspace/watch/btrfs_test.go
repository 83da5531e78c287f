package watch

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

// mountBtrfs returns a new file system with the subvolumes a, a/nested and b.
func mountBtrfs(t *testing.T) string {
	var (
		name         unix.Utsname
		major, minor int
	)
	check(t, unix.Uname(&name))
	_, err := fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor)
	check(t, err)
	if major*100+minor < 608 {
		t.Skip("fanotify cannot watch a subvolume before Linux 6.8")
	}
	t.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin")
	disk, dir := t.TempDir()+"/disk", t.TempDir()
	sh := func(script string) error {
		if out, err := exec.Command("sh", "-ec", script, disk, dir).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", script, err, out)
		}
		return nil
	}
	check(t, sh(`truncate -s 128M "$0"; mkfs.btrfs -q "$0"`))
	if err := sh(`mount -o loop "$0" "$1"`); err != nil {
		t.Skip("this host has no btrfs, or no loop devices:", err)
	}
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	check(t, sh(`for name in a a/nested b; do btrfs subvolume create "$1/$name"; done`))
	return dir
}

func TestEachBtrfsSubvolumeIsWatched(t *testing.T) {
	btrfs, plain := mountBtrfs(t), t.TempDir()
	created := make(chan string, 100)
	w, err := New(Config{Report: func(changes []Change) {
		for _, c := range changes {
			if c.Mask&unix.IN_CREATE != 0 {
				created <- c.Path
			}
		}
	}, Warn: func(err error) { t.Error(err) }})
	check(t, err)
	defer w.Close()

	for _, root := range []string{plain, btrfs + "/a", btrfs + "/b"} {
		dir, err := beneath.OpenDir(root)
		check(t, err)
		tree := &Tree{Dir: dir, As: root, Skip: func(string, bool) bool { return false }}
		w.Add(tree)
	}
	if t.Failed() {
		return
	}
	for _, dir := range []string{plain, btrfs + "/a", btrfs + "/a/nested", btrfs + "/b"} {
		file := filepath.Join(dir, "file")
		check(t, os.WriteFile(file, nil, 0o644))
		select {
		case got := <-created:
			if got != file {
				t.Fatalf("heard of %s, want %s", got, file)
			}
		case <-time.After(time.Minute):
			t.Fatalf("did not hear of %s", file)
		}
	}
}
