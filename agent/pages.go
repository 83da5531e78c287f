package agent

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/agent/api"
)

// withOnlyUsedPages empties the page cache, and lets work fill it page by page. Otherwise every VM from the template
// would have a copy of most of the agent's program, of which it runs a small part.
func withOnlyUsedPages(work func() error) error {
	const readAhead = "/sys/block/vda/queue/read_ahead_kb"
	usual, err := os.ReadFile(readAhead)
	if err != nil {
		return err
	}
	if err := errors.Join(writeValue(readAhead, "0"), dropOwnPages(), writeValue("/proc/sys/vm/drop_caches", "1")); err != nil {
		return err
	}
	return errors.Join(work(), writeValue(readAhead, string(usual)), clearFreePages())
}

// dropOwnPages unmaps the pages of the agent's code and constants, and has them read back one at a time.
func dropOwnPages() error {
	maps, err := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		var start, end uintptr
		var mode string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &mode); err != nil {
			return err
		}
		if strings.Contains(mode, "w") || !strings.HasSuffix(line, " "+api.AgentPath+"\n") {
			continue
		}
		for _, advice := range []uintptr{unix.MADV_RANDOM, unix.MADV_DONTNEED} {
			if _, _, errno := unix.Syscall(unix.SYS_MADVISE, start, end-start, advice); errno != 0 {
				return os.NewSyscallError("madvise", errno)
			}
		}
	}
	return err
}

// clearFreePages fills the pages that were freed last with zeros, which a template leaves out. Those are the ones
// that the kernel hands out first.
func clearFreePages() error {
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return err
	}
	size := int(min(48<<20, system.Freeram*uint64(system.Unit)/2))
	pages, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	return unix.Munmap(pages)
}
