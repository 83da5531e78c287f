package agent

import (
	"context"
	"sync"

	"github.com/agentbox/agentbox/agent/api"
)

// events is the queue of events for the host. Adding to it never blocks.
type events struct {
	wake chan struct{}

	mu      sync.Mutex
	pending []*api.Event
}

func newEvents() *events { return &events{wake: make(chan struct{}, 1)} }

func (e *events) add(event *api.Event) {
	e.mu.Lock()
	e.pending = append(e.pending, event)
	e.mu.Unlock()
	select {
	case e.wake <- struct{}{}:
	default:
	}
}

// backlog returns how many events are waiting to be sent.
func (e *events) backlog() int {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.pending)
}

func (a *agent) Events(ctx context.Context, _ *empty, host api.Agent_EventsServer) error {
	e := a.events
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-e.wake:
		}
		e.mu.Lock()
		batch := e.pending
		e.pending = nil
		e.mu.Unlock()
		for _, event := range batch {
			if err := host.Send(event); err != nil {
				return err
			}
		}
	}
}
