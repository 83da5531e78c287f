package sandbox

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/policy"
)

const (
	// stopGrace is how long a sandbox that has expired has between SIGTERM and the end of its VM.
	stopGrace = 10 * time.Second
	// A VM is idle while it uses less than one part in idleShare of a CPU, over up to idleWindow. Its kernel's
	// timers and the agent never quite rest.
	idleShare  = 20
	idleWindow = 5 * time.Second
)

// expire stops the sandbox when its ttl or its idle time is up. It relies on nothing that the guest says or does.
func (s *Sandbox) expire() {
	g, ttl, limit := s.guest, s.config.Policy.TTL(), s.config.Policy.Idle()
	var deadline, looks <-chan time.Time
	if ttl > 0 {
		deadline = time.After(ttl)
	}
	if limit > 0 {
		looks = time.Tick(min(max(limit/4, 100*time.Millisecond), idleWindow))
	}
	for use := (usage{at: time.Now(), last: time.Now()}); ; {
		select {
		case <-g.life.Done():
			return
		case <-deadline:
			s.stopBecause("its ttl of " + policy.FormatDuration(ttl) + " has passed")
			return
		case <-looks:
			if use.look(s); time.Since(use.last) >= limit {
				s.stopBecause("it has been idle for " + policy.FormatDuration(limit))
				return
			}
		}
	}
}

// usage knows when a sandbox was last in use.
type usage struct {
	last time.Time
	// cpu is what the VM had used at the last look.
	cpu time.Duration
	at  time.Time
}

func (u *usage) look(s *Sandbox) {
	g, was := s.guest, *u
	if u.at = time.Now(); !isClosed(g.ready) {
		u.last = u.at
		return
	}
	machine, share := g.vm.CPUTime()
	u.cpu = machine + share
	// Each is asked, since asking is what clears it.
	streams, network := g.used.Swap(false), s.gateway.InUse()
	if streams || network || len(s.relays.open) > 0 || len(s.changing) > 0 || u.cpu-was.cpu > u.at.Sub(was.at)/idleShare {
		u.last = u.at
	}
}

// stopBecause returns once the VM is stopping.
func (s *Sandbox) stopBecause(reason string) {
	g := s.guest
	s.expired.Store(&reason)
	s.logAction(audit.ActionStop, reason)
	defer time.AfterFunc(stopGrace, func() { g.stop(errShutDown) }).Stop()
	for _, c := range s.liveContainers() {
		// A pod's first container would take the others with it at once.
		if !s.config.Pod || c.id != firstID {
			c.forward(unix.SIGTERM)
		}
	}
	<-g.life.Done()
}
