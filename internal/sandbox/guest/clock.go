package guest

import (
	"context"
	"time"

	"github.com/agentbox/agentbox/agent/api"
)

// This file sets the guest's time of day.

// maxDelay is half of the lag that the guest's kernel makes up for by itself: see guest-kernel/host_clock.c.
const maxDelay = time.Second

// tolerance is an error that is not worth a step, which wakes every program that watches the clock.
const tolerance = 50 * time.Millisecond

// initialize gives the guest what makes it unlike any other from its template.
func (c *Conn) initialize(life context.Context, maxInodes uint64) error {
	// The clock is read once the agent answers, or it would be behind by the time that starting takes.
	if _, err := c.agent.StepClock(life, &api.StepClockRequest{}); err != nil {
		return fromGuest(err)
	}
	sent := time.Now()
	reply, err := c.agent.Init(life, &api.InitRequest{UnixNanos: sent.UnixNano(), Entropy: entropy(), MaxInodes: maxInodes})
	if err != nil {
		return fromGuest(err)
	}
	c.kernel = Printable(reply.KernelRelease)
	syncIfDelayed(sent, func(r *api.StepClockRequest) (*api.StepClockResponse, error) { return c.agent.StepClock(life, r) })
	return nil
}

// stepFunc moves the guest's clock, and returns what it then shows.
type stepFunc func(*api.StepClockRequest) (*api.StepClockResponse, error)

func (g *Guest) stepClock(ctx context.Context) stepFunc {
	return func(r *api.StepClockRequest) (*api.StepClockResponse, error) {
		return call(ctx, g, api.AgentClient.StepClock, r)
	}
}

// SyncClock corrects the guest's clock if it is certainly wrong.
func (g *Guest) SyncClock(ctx context.Context) error { return syncClock(g.stepClock(ctx)) }

func syncClock(step stepFunc) error {
	sent := time.Now()
	reading, err := step(&api.StepClockRequest{})
	if err != nil {
		return err
	}
	// The guest read its clock at some moment of the round trip. The step is only as much as it is certainly wrong by:
	// a guess could leave it ahead, which takes half an hour for each second to mend.
	shown := time.Unix(0, reading.GetUnixNanos())
	behind := max(sent.Sub(shown), 0) + min(time.Since(shown), 0)
	if behind.Abs() < tolerance {
		return nil
	}
	_, err = step(&api.StepClockRequest{Nanos: int64(behind), Since: reading})
	return err
}

// syncIfDelayed follows a request that gave the guest the time sent. On a busy host that time may have been old when it arrived.
func syncIfDelayed(sent time.Time, step stepFunc) {
	for range 3 {
		if time.Since(sent) < maxDelay {
			return
		}
		sent = time.Now()
		if syncClock(step) != nil {
			return // The next request finds out what is wrong with the guest.
		}
	}
}
