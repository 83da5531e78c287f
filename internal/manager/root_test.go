package manager

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyMountPointsThatNobodyUsesAreSwept(t *testing.T) {
	dir := t.TempDir()
	left := filepath.Join(dir, strings.Replace(mountPoints, "*", "1", 1))
	check(t, os.Mkdir(left, 0o700))
	check(t, os.Mkdir(filepath.Join(dir, "root"), 0o700))
	inUse, err := LockDir(dir, unix.LOCK_SH)
	check(t, err)
	sweepMountPoints(dir)
	if _, err := os.Stat(left); err != nil {
		t.Errorf("one that may be in use: %v", err)
	}
	inUse.Close()
	sweepMountPoints(dir)
	if entries, _ := os.ReadDir(dir); len(entries) != 1 || entries[0].Name() != "root" {
		t.Errorf("the directory has %v", entries)
	}
}
