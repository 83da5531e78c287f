package services

import (
	"time"

	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/policy"
)

// A VM is idle while it uses less than one part in idleShare of a CPU, over up to idleWindow. Its kernel's
// timers and the agent never quite rest.
const (
	idleShare  = 20
	idleWindow = 5 * time.Second
)

// Expiry is when a sandbox is to be stopped. A zero duration means never.
type Expiry struct {
	TTL, Idle time.Duration
	// Activity defaults to the use of the CPUs alone.
	Activity *Activity
}

// Expire stops the sandbox when its ttl or its idle time is up. It relies on nothing that the guest says or does.
func Expire(s *sandbox.Sandbox, g *guest.Guest, e Expiry) {
	var deadline, checks <-chan time.Time
	if e.TTL > 0 {
		deadline = time.After(e.TTL)
	}
	if e.Idle > 0 {
		checks = time.Tick(min(max(e.Idle/4, 100*time.Millisecond), idleWindow))
	}
	if e.Activity == nil {
		e.Activity = NewActivity(g)
	}
	for {
		select {
		case <-g.Life().Done():
			return
		case <-deadline:
			s.Expire("its ttl of " + policy.FormatDuration(e.TTL) + " has passed")
			return
		case <-checks:
		}
		if e.Activity.IdleFor() >= e.Idle {
			s.Expire("it has been idle for " + policy.FormatDuration(e.Idle))
			return
		}
	}
}

// cpuMeter has the CPU time that a VM had used at some moment.
type cpuMeter struct {
	used time.Duration
	at   time.Time
}

// busy reports whether the VM has done more than idle since the last call.
func (m *cpuMeter) busy(g *guest.Guest) bool {
	before := *m
	machine, share := g.CPUTime()
	m.used, m.at = machine+share, time.Now()
	return m.used-before.used > m.at.Sub(before.at)/idleShare
}
