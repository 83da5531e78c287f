package agent

import (
	"errors"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// usageWindow is how long the use of the CPUs is measured for.
const usageWindow = 200 * time.Millisecond

func (o *operation) usage() error {
	before, err := o.container.cgroup.manager.Stat()
	began := time.Now()
	time.Sleep(usageWindow)
	after, afterErr := o.container.cgroup.manager.Stat()
	elapsed := time.Since(began)
	memory, memoryErr := os.ReadFile("/proc/meminfo")
	var disk unix.Statfs_t
	diskErr := o.inContainer(func(*files) error { return unix.Statfs("/", &disk) })
	if err := errors.Join(err, afterErr, memoryErr, diskErr); err != nil {
		return err
	}
	var total, available, cached uint32 // in KiB
	if !scanAfter(memory, "MemTotal:", &total) || !scanAfter(memory, "MemAvailable:", &available) || !scanAfter(memory, "\nCached:", &cached) {
		return errors.New("/proc/meminfo is not as expected")
	}
	busy := time.Duration(after.GetCPU().GetUsageUsec()-before.GetCPU().GetUsageUsec()) * time.Microsecond
	return o.send(&api.Frame{Usage: &api.Usage{
		CpuPercent:  min(100, 100*busy.Seconds()/elapsed.Seconds()/float64(runtime.NumCPU())),
		MemoryTotal: uint64(total) << 10, MemoryUsed: uint64(total-available) << 10, MemoryCached: uint64(cached) << 10,
		DiskTotal: disk.Blocks * uint64(disk.Bsize), DiskUsed: (disk.Blocks - disk.Bfree) * uint64(disk.Bsize),
	}})
}
