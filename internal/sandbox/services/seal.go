package services

import (
	"context"
	"time"

	"github.com/containerd/log"

	"github.com/agentbox/agentbox/internal/sandbox"
	"github.com/agentbox/agentbox/internal/sandbox/guest"
	"github.com/agentbox/agentbox/internal/sandbox/live"
)

const reasonTimeout = "setup.timeout has passed"

// SealIfOverdue ends a setup phase whose time ran out while the container was stopped. It returns at once.
func SealIfOverdue(p *live.Policy) error {
	if ends := p.SetupEnds(); ends.IsZero() || time.Now().Before(ends) {
		return nil
	}
	return p.Seal(reasonTimeout)
}

// SealOnTime ends the setup phase at its deadline. It is apart from AnswerSeals, which a guest can
// hold up by not taking its answer.
func SealOnTime(g *guest.Guest, p *live.Policy) {
	ends := p.SetupEnds()
	if ends.IsZero() {
		return
	}
	select {
	case <-g.Life().Done():
	case <-time.After(time.Until(ends)):
		if err := p.Seal(reasonTimeout); err != nil {
			log.L.WithError(err).Error("could not record the seal")
		}
	}
}

// SealRequests returns the guest's requests for a seal from now on. One answer serves all that it has made so far.
func SealRequests(g *guest.Guest) <-chan struct{} {
	requests := make(chan struct{}, 1)
	g.Subscribe(guest.Events{SealRequest: func() {
		select {
		case requests <- struct{}{}:
		default:
		}
	}})
	return requests
}

// AnswerSeals seals the sandbox when the guest asks, and tells it once that is in force.
func AnswerSeals(s *sandbox.Sandbox, g *guest.Guest, p *live.Policy, requests <-chan struct{}) {
	for {
		select {
		case <-g.Life().Done():
			return
		case <-requests:
		}
		var problem string
		if err := p.Seal("the guest asked"); err != nil {
			log.L.WithError(err).Debug("could not record the seal")
			problem = "the sandbox is sealed, but the host could not record that for its next start"
		}
		_ = background(s, g, "tell the guest of the seal", func(ctx context.Context) error { return g.AnswerSeal(ctx, problem) })
	}
}
