package agent

import (
	"context"
	"fmt"
	"strconv"

	"github.com/containerd/errdefs"
)

// inodeLimit is made by guest-kernel/inode_limit.c.
const inodeLimit = "/sys/module/inode_limit/parameters/max"

// limitInodes bounds the share's inodes that the kernel remembers. The host's file server holds a
// descriptor for each, and fails when it has no more.
func limitInodes(limit uint64) error {
	if err := writeValue(inodeLimit, strconv.FormatUint(limit, 10)); err != nil {
		return fmt.Errorf("limit the cached inodes: %w", err)
	}
	return nil
}

func (a *agent) ShareInUse(context.Context, *empty) (*empty, error) {
	return nil, fmt.Errorf("the kernel counts its inodes itself: %w", errdefs.ErrNotImplemented)
}

// dropInodes makes the kernel forget the names and inodes that nothing uses.
func dropInodes() {
	warn("drop cached inodes", writeValue("/proc/sys/vm/drop_caches", "2"))
}
