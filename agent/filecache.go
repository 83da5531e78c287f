package agent

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// hostCacheDevice is made by guest-kernel/host_cache.c, which says what the values below mean.
const hostCacheDevice = "/dev/host-cache"

const (
	reportFlags = iota
	reportAll
	reportPaths
	reportSaving
)

type cacheReport struct{ Kind, Flags, MaxAgeMs uint32 }

func (a *agent) Invalidate(_ context.Context, r *api.Invalidations) (_ *empty, err error) {
	for _, m := range r.Mounts {
		report := cacheReport{Kind: reportPaths}
		if c := m.Caching; c != nil {
			report = cacheReport{Kind: reportFlags, MaxAgeMs: c.MaxAgeMs}
			for bit, set := range []bool{c.Watched, c.Guarded, c.Private, c.LogsOpens} {
				if set && c.Watched {
					report.Flags |= 1 << bit
				}
			}
		}
		// A mount that is gone has been detached since.
		if failure := reportToCache(m.Mount, report, m.Paths); !errors.Is(failure, unix.ENOENT) {
			err = errors.Join(err, failure)
		}
	}
	return &empty{}, err
}

func reportToCache(dir string, report cacheReport, paths [][]byte) error {
	flags := unix.O_PATH | unix.O_CLOEXEC
	if report.Flags != 0 {
		flags |= unix.O_DIRECTORY // This mounts it, if nothing has yet.
	}
	top, err := unix.Open(dir, flags, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", dir, err)
	}
	defer unix.Close(top)
	device, err := unix.Open(hostCacheDevice, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %s", hostCacheDevice, err.Error())
	}
	defer unix.Close(device)

	var message []byte
	for _, field := range []uint32{uint32(top), report.Kind, report.Flags, report.MaxAgeMs} {
		message = binary.NativeEndian.AppendUint32(message, field)
	}
	for _, path := range paths {
		message = append(append(message, path...), 0)
	}
	if _, err := unix.Write(device, message); err != nil {
		return fmt.Errorf("invalidate the cache of %s: %w", dir, err)
	}
	return nil
}
