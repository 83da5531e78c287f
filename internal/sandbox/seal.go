package sandbox

import (
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentbox/agentbox/agent/api"
)

const reasonTimeout = "setup.timeout has passed"

// addSealCommand gives the container the agent's own program, which is static and so runs in any image.
func (f *Files) addSealCommand() {
	spec := f.plan.Guest
	spec.Mounts = append(spec.Mounts, specs.Mount{Type: "bind", Source: api.AgentPath, Destination: api.SealPath, Options: []string{"bind", "ro"}})
}

// sealIfOverdue ends a setup phase whose time ran out while the container was stopped.
func (s *Sandbox) sealIfOverdue() error {
	if ends := s.policy.SetupEnds(); ends.IsZero() || time.Now().Before(ends) {
		return nil
	}
	return s.policy.Seal(reasonTimeout)
}

// askToSeal never blocks. One answer serves all that the guest has asked so far.
func (s *Sandbox) askToSeal() {
	select {
	case s.sealRequests <- struct{}{}:
	default:
	}
}

// sealOnTime ends the setup phase at its deadline. It is apart from answerSeals, which a guest can
// hold up by not taking its answer.
func (s *Sandbox) sealOnTime(logger *log.Entry) {
	ends := s.policy.SetupEnds()
	if ends.IsZero() {
		return
	}
	select {
	case <-s.guest.life.Done():
	case <-time.After(time.Until(ends)):
		if err := s.policy.Seal(reasonTimeout); err != nil {
			logger.WithError(err).Error("could not record the seal")
		}
	}
}

// answerSeals seals the sandbox when the guest asks, and tells it once that is in force.
func (s *Sandbox) answerSeals(logger *log.Entry) {
	g := s.guest
	for {
		select {
		case <-g.life.Done():
			return
		case <-s.sealRequests:
		}
		result := &api.SealResult{}
		if err := s.policy.Seal("the guest asked"); err != nil {
			logger.WithError(err).Debug("could not record the seal")
			result.Error = "the sandbox is sealed, but the host could not record that for its next start"
		}
		if err := tell(unhurried(g.life), g, g.agent.Sealed, result); err != nil && g.life.Err() == nil {
			logger.WithError(err).Debug("could not tell the guest of the seal")
		}
	}
}
