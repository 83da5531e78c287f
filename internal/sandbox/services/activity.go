package services

import (
	"sync"
	"time"

	"github.com/agentbox/agentbox/internal/sandbox/guest"
)

// minIdleWindow is the shortest time over which the use of a CPU says anything.
const minIdleWindow = 50 * time.Millisecond

// Activity knows when a sandbox was last in use. It relies on nothing that the guest says.
type Activity struct {
	guest *guest.Guest
	inUse []func() bool

	mu   sync.Mutex
	cpu  cpuMeter
	last time.Time
}

// NewActivity takes functions that report whether there has been activity since they were last asked.
func NewActivity(g *guest.Guest, inUse ...func() bool) *Activity {
	return &Activity{guest: g, inUse: inUse, cpu: cpuMeter{at: time.Now()}, last: time.Now()}
}

// IdleFor looks for activity, and returns how long ago it last found some.
func (a *Activity) IdleFor() time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	// One that is waiting for room on the disk has work to do.
	active := time.Since(a.cpu.at) >= minIdleWindow && a.cpu.busy(a.guest) || !a.guest.Ready() || a.guest.DiskFull()
	for _, inUse := range a.inUse {
		active = inUse() || active // Each is asked, since asking is what clears it.
	}
	if active {
		a.last = time.Now()
	}
	return time.Since(a.last)
}
