package caller

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// AccessFiles calls f with the caller's rights to files in place of root's: it can open only what they can, and what it
// creates is theirs. That holds for f's own goroutine, and not for any that it starts.
func (c Caller) AccessFiles(f func() error) error {
	if int(c.UID) == os.Geteuid() {
		return f()
	}
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // It is never unlocked, so the thread ends with the goroutine.
		if err := c.takeFileRights(); err != nil {
			done <- fmt.Errorf("act as the user %d: %w", c.UID, err)
			return
		}
		done <- f()
	}()
	return <-done
}

// takeFileRights changes only the calling thread.
func (c Caller) takeFileRights() error {
	groups := make([]int, len(c.Groups))
	for i, id := range c.Groups {
		groups[i] = int(id)
	}
	if err := unix.Setgroups(groups); err != nil {
		return err
	}
	// These calls report no failure, but each returns the value from before it.
	_, _ = unix.SetfsgidRetGid(int(c.GID))
	_, _ = unix.SetfsuidRetUid(int(c.UID))
	gid, _ := unix.SetfsgidRetGid(-1)
	uid, _ := unix.SetfsuidRetUid(-1)
	if uid != int(c.UID) || gid != int(c.GID) {
		return unix.EPERM
	}
	return nil
}
