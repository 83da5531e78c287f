package agent

import (
	"context"
	"encoding/binary"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// hostEventsDevice is made by guest-kernel/host_events.c.
const hostEventsDevice = "/dev/host-events"

func (a *agent) Announce(_ context.Context, r *api.FileChanges) (*empty, error) {
	device, err := os.OpenFile(hostEventsDevice, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	for _, change := range r.Changes {
		parent, name := path.Split(string(change.Path))
		dir, err := unix.Openat2(unix.AT_FDCWD, parent, how)
		if err != nil {
			continue // The directory is gone, and its own parent's watchers hear of that.
		}
		if change.Mask&(unix.IN_MODIFY|unix.IN_ATTRIB|unix.IN_CLOSE_WRITE) != 0 {
			_ = unix.Fstatat(dir, name, &unix.Stat_t{}, unix.AT_SYMLINK_NOFOLLOW) // The device needs it in the cache, if it exists.
		}
		event := binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(nil, uint32(dir)), change.Mask)
		_, err = device.Write(append(event, name...))
		unix.Close(dir)
		if err != nil {
			return nil, err
		}
	}
	return &empty{}, nil
}
