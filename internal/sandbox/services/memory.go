package services

import (
	"runtime"
	"runtime/debug"
	"time"

	"github.com/agentbox/agentbox/internal/sandbox/guest"
)

// settleTime is how long after the guest's first answer a start is likely to be over.
const settleTime = 3 * time.Second

// FreeStartGarbage gives the host back what only the start needed. An idle shim would keep it for minutes.
func FreeStartGarbage(g *guest.Guest) {
	if g.WaitReady(g.Life()) != nil {
		return
	}
	select {
	case <-g.Life().Done():
	case <-time.After(settleTime):
		runtime.GC() // Pooled buffers outlast one collection.
		debug.FreeOSMemory()
	}
}
