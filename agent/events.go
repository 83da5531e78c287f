package agent

import (
	"context"
	"sync"

	"github.com/agentbox/agentbox/agent/api"
)

// events is the queue of events for the host. Adding to it never blocks.
type events struct {
	mu sync.Mutex
	// wake belongs to the present subscriber.
	wake    chan struct{}
	pending []*api.Event
}

func newEvents() *events { return &events{wake: make(chan struct{}, 1)} }

func (e *events) add(event *api.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pending = append(e.pending, event)
	select {
	case e.wake <- struct{}{}:
	default:
	}
}

// reset drops the subscriber, and what it has not been sent.
func (e *events) reset() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.wake, e.pending = make(chan struct{}, 1), nil
}

// take returns nothing to a subscriber that has been dropped.
func (e *events) take(subscriber chan struct{}) (batch []*api.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if subscriber == e.wake {
		batch, e.pending = e.pending, nil
	}
	return batch
}

// backlog returns how many events are waiting to be sent.
func (e *events) backlog() int {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.pending)
}

func (a *agent) Events(ctx context.Context, _ *empty, host api.Agent_EventsServer) error {
	e := a.events
	e.mu.Lock()
	wake := e.wake
	e.mu.Unlock()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-wake:
		}
		for _, event := range e.take(wake) {
			if err := host.Send(event); err != nil {
				return err
			}
		}
	}
}
